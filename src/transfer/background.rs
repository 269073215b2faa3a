//! The two threads that make the uploads and the downloads that their callers do not wait for.
//!
//! Each thread serves the streams in turn, a step at a time. A step never waits for its own stream, so a
//! stream that is stuck behind a kernel holds up no other.

use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, Sender, channel};

use crate::base::call::{CallSite, FOREIGN_SITE};
use crate::base::error::Result;
use crate::base::sync::Mutex;
use crate::base::wait::Backoff;
use crate::base::{os, spawn};
use crate::memory::staging::Direction;
use crate::objects::stream::Stream;
use crate::schedule::backend::Fence;

/// The work of one asynchronous transfer.
pub(super) trait TransferJob: Send {
    /// Whether a step would not have to wait for the transfer's stream.
    fn is_ready(&mut self) -> bool;

    /// Does the next part of the work, and returns the job unless that was the last.
    fn step(self: Box<Self>) -> Option<Box<dyn TransferJob>>;
}

/// A job of one step, which gets the outcome of the operation that it waits for.
pub(super) struct AfterFence<F>(pub(super) Fence, pub(super) F);

impl<F: FnOnce(Result<()>) + Send> TransferJob for AfterFence<F> {
    fn is_ready(&mut self) -> bool {
        self.0.poll().unwrap_or(true)
    }

    fn step(self: Box<Self>) -> Option<Box<dyn TransferJob>> {
        let Self(fence, then) = *self;
        then(fence.poll().map(drop));
        None
    }
}

struct QueuedJob {
    /// The serial number of its stream.
    stream: u64,
    site: Option<CallSite>,
    job: Box<dyn TransferJob>,
}

static THREADS: Mutex<[Option<Sender<QueuedJob>>; 2]> = Mutex::new([None, None]);

/// The way to hand one call's job to a thread that is running.
pub(super) struct Background {
    jobs: Sender<QueuedJob>,
    stream: u64,
    site: Option<CallSite>,
}

impl Background {
    pub(super) fn new(stream: &Stream, direction: Direction) -> Result<Self> {
        let jobs = match &mut THREADS.lock()[direction as usize] {
            Some(jobs) => jobs.clone(),
            vacant => {
                let (jobs, arriving) = channel();
                let name =
                    if direction == Direction::Up { "curail-upload" } else { "curail-download" };
                spawn::spawn(name, move || serve(&arriving))?;
                vacant.insert(jobs).clone()
            }
        };
        Ok(Self { jobs, stream: stream.backend().label.serial(), site: FOREIGN_SITE.get() })
    }

    /// The job starts when the stream's earlier ones in this direction have ended.
    pub(super) fn run(self, job: impl TransferJob + 'static) {
        let queued = QueuedJob { stream: self.stream, site: self.site, job: Box::new(job) };
        self.jobs.send(queued).expect("the thread never ends");
    }
}

fn serve(arriving: &Receiver<QueuedJob>) {
    let mut queues = BTreeMap::<u64, VecDeque<QueuedJob>>::new();
    let mut backoff = Backoff::new();
    loop {
        let mut has_moved = false;
        queues.retain(|_, queue| {
            // Dropping a job could call the driver, so during the exit the thread keeps them all.
            while !os::unless_exiting(|| has_moved |= step_first(queue)) {
                std::thread::park();
            }
            !queue.is_empty()
        });
        let awaited = if queues.is_empty() {
            arriving.recv().ok()
        } else if has_moved {
            backoff = Backoff::new();
            None
        } else {
            arriving.recv_timeout(backoff.next_sleep()).ok()
        };
        for queued in awaited.into_iter().chain(arriving.try_iter()) {
            backoff = Backoff::new();
            queues.entry(queued.stream).or_default().push_back(queued);
        }
    }
}

/// Takes a step of a stream's first job, and returns whether that was ready for one.
fn step_first(queue: &mut VecDeque<QueuedJob>) -> bool {
    if !queue.front_mut().is_some_and(|first| first.job.is_ready()) {
        return false;
    }
    let Some(QueuedJob { stream, site, job }) = queue.pop_front() else { return false };
    FOREIGN_SITE.set(site);
    // A job has the user's memory, whose own code may panic.
    if let Ok(Some(job)) = catch_unwind(AssertUnwindSafe(|| job.step())) {
        queue.push_front(QueuedJob { stream, site, job });
    }
    true
}
