//! The two threads that make the uploads and the downloads that their callers do not wait for.
//!
//! A job is handed over only when it has no GPU work to wait for but its own copies. So each thread
//! can do its jobs one at a time, and is never stuck behind a kernel.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, Sender, channel};

use crate::base::call::{CallSite, FOREIGN_SITE};
use crate::base::error::Result;
use crate::base::sync::Mutex;
use crate::base::{os, spawn};
use crate::memory::staging::Direction;

type TransferJob = (Option<CallSite>, Box<dyn FnOnce() + Send>);

static THREADS: Mutex<[Option<Sender<TransferJob>>; 2]> = Mutex::new([None, None]);

/// The way to hand one call's job to a thread that is running.
pub(super) struct Background {
    jobs: Sender<TransferJob>,
    site: Option<CallSite>,
}

impl Background {
    pub(super) fn for_direction(direction: Direction) -> Result<Self> {
        let jobs = match &mut THREADS.lock()[direction as usize] {
            Some(jobs) => jobs.clone(),
            vacant => {
                let (jobs, waiting) = channel();
                let name =
                    if direction == Direction::Up { "curail-upload" } else { "curail-download" };
                spawn::spawn(name, move || serve(&waiting))?;
                vacant.insert(jobs).clone()
            }
        };
        Ok(Self { jobs, site: FOREIGN_SITE.get() })
    }

    pub(super) fn run(self, job: impl FnOnce() + Send + 'static) {
        self.jobs.send((self.site, Box::new(job))).expect("the thread never ends");
    }
}

fn serve(waiting: &Receiver<TransferJob>) {
    while let Ok((site, job)) = waiting.recv() {
        FOREIGN_SITE.set(site);
        let mut job = Some(job);
        // A job has the user's memory, whose own code may panic.
        os::unless_exiting(|| drop(job.take().map(|job| catch_unwind(AssertUnwindSafe(job)))));
        // Dropping a job could call the driver, so during the exit the thread keeps them all.
        while job.is_some() {
            std::thread::park();
        }
    }
}
