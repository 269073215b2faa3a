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

fn serve(jobs: &Receiver<Job>) {
    for job in jobs {
        // Once the process is exiting, a job is forgotten, since dropping it could call the driver.
        let job = std::mem::ManuallyDrop::new(job);
        os::unless_exiting(move || std::mem::ManuallyDrop::into_inner(job)());
    }
}
