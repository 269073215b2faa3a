//! The thread that calls other libraries' deleters.
//!
//! A deleter may wait for Python's global lock, whose holder may be waiting for the monitor or the reaper.
//! So deleters have a thread that nothing waits for.

use std::sync::mpsc::{Receiver, Sender, channel};

use once_cell::sync::OnceCell;

use crate::base::error::Result;
use crate::base::{os, spawn};

type Job = Box<dyn FnOnce() + Send>;

#[derive(Clone, Copy)]
pub(super) struct DeleterThread(&'static Sender<Job>);

impl DeleterThread {
    pub(super) fn get() -> Result<Self> {
        static JOBS: OnceCell<Sender<Job>> = OnceCell::new();
        let start = || {
            let (sender, jobs) = channel();
            spawn::spawn("curail-import", move || serve(&jobs)).map(|()| sender)
        };
        JOBS.get_or_try_init(start).map(Self)
    }

    pub(super) fn run(self, job: impl FnOnce() + Send + 'static) {
        // The thread never ends, so this cannot fail.
        drop(self.0.send(Box::new(job)));
    }
}

/// Calls another library's deleter.
///
/// While Python shuts down, it ends any thread that asks for its lock, by `pthread_exit`. That unwinds the
/// stack, which would abort the process when it reached Rust's `catch_unwind`. So the thread stops here.
///
/// # Safety
/// `deleter` must be the tensor's own, and the tensor must not be used again.
pub(super) unsafe fn call_deleter<M>(deleter: unsafe extern "C" fn(*mut M), tensor: *mut M) {
    struct StopOnUnwind;
    impl Drop for StopOnUnwind {
        fn drop(&mut self) {
            os::abandon_job();
        }
    }
    // SAFETY: the two kinds of function are called in the same way.
    let deleter: unsafe extern "C-unwind" fn(*mut M) = unsafe { std::mem::transmute(deleter) };
    let stop = StopOnUnwind;
    // SAFETY: the caller's promise.
    unsafe { deleter(tensor) };
    std::mem::forget(stop);
}

fn serve(jobs: &Receiver<Job>) {
    for job in jobs {
        // Once the process is exiting, a job is forgotten, since dropping it could call the driver.
        let job = std::mem::ManuallyDrop::new(job);
        os::unless_exiting(move || std::mem::ManuallyDrop::into_inner(job)());
    }
}
