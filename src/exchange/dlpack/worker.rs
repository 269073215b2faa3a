//! The thread that calls other libraries' deleters, and the one that finishes the work of our own.
//!
//! A deleter may wait for Python's global lock, whose holder may be waiting for the monitor, the reaper,
//! or a buffer that our own deleter has not yet given back. So deleters have a thread that nothing waits for.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use once_cell::sync::OnceCell;

use crate::base::error::Result;
use crate::base::{os, spawn};

const RETRY_INTERVAL: Duration = Duration::from_millis(1);

/// It returns whether it is done. If it is not, it is called again soon.
type Job = Box<dyn FnMut() -> bool + Send>;

#[derive(Clone, Copy)]
pub(super) struct TensorWorker(&'static Sender<Job>);

impl TensorWorker {
    pub(super) fn for_imports() -> Result<Self> {
        static JOBS: OnceCell<Sender<Job>> = OnceCell::new();
        Self::start(&JOBS, "curail-import")
    }

    pub(super) fn for_exports() -> Result<Self> {
        static JOBS: OnceCell<Sender<Job>> = OnceCell::new();
        Self::start(&JOBS, "curail-export")
    }

    fn start(queue: &'static OnceCell<Sender<Job>>, name: &'static str) -> Result<Self> {
        let start = || {
            let (sender, jobs) = channel();
            spawn::spawn(name, move || serve(&jobs)).map(|()| sender)
        };
        queue.get_or_try_init(start).map(Self)
    }

    pub(super) fn run(self, job: impl FnMut() -> bool + Send + 'static) {
        // The thread never ends, so this cannot fail.
        drop(self.0.send(Box::new(job)));
    }
}

fn serve(jobs: &Receiver<Job>) {
    let mut unfinished = Vec::new();
    loop {
        let limit = if unfinished.is_empty() { Duration::MAX } else { RETRY_INTERVAL };
        unfinished.extend(jobs.recv_timeout(limit).into_iter().chain(jobs.try_iter()));
        // Once the process is exiting, the jobs are kept, since dropping one could call the driver.
        os::unless_exiting(|| unfinished.retain_mut(|job| !job()));
    }
}
