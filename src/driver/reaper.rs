//! The thread that makes the driver calls that no `Drop` may make, because they can block.

use std::collections::VecDeque;
use std::time::Duration;

use super::device::Device;
use crate::base::sync::{Condvar, Mutex, MutexGuard};
use crate::base::{os, spawn};

const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// The context that a job cleans up in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct JobOwner {
    /// The context's serial number.
    pub(crate) context: u64,
    pub(crate) device: Device,
}

pub(crate) type CleanUp = Box<dyn FnOnce() + Send>;

struct ReaperQueue {
    jobs: VecDeque<(JobOwner, CleanUp)>,
    /// The owner of each job that some thread is running.
    running: Vec<JobOwner>,
    poll: Option<fn() -> bool>,
    started: bool,
}

static QUEUE: Mutex<ReaperQueue> = Mutex::new(ReaperQueue {
    jobs: VecDeque::new(),
    running: Vec::new(),
    poll: None,
    started: false,
});
static CHANGED: Condvar = Condvar::new();

/// Has the reaper run `job` after those that it has already.
pub(crate) fn soon(owner: JobOwner, job: impl FnOnce() + Send + 'static) {
    if os::threads_are_gone() {
        return std::mem::forget(job);
    }
    change(|queue| queue.jobs.push_back((owner, Box::new(job))));
}

/// Has the reaper call `poll` whenever it has no job, every few milliseconds, until that returns false.
pub(crate) fn poll_when_idle(poll: fn() -> bool) {
    change(|queue| queue.poll = Some(poll));
}

/// Whether the thread runs. The system may have refused to start it.
pub(crate) fn is_started() -> bool {
    QUEUE.lock().started
}

/// Runs the `wanted` jobs on this thread, and waits for those that another is running. A job must
/// not call this.
pub(crate) fn finish(wanted: impl Fn(JobOwner) -> bool) {
    let mut queue = QUEUE.lock();
    loop {
        if let Some(index) = queue.jobs.iter().position(|&(owner, _)| wanted(owner)) {
            queue = run(queue, index);
        } else if queue.running.iter().copied().any(&wanted) {
            queue = CHANGED.wait(queue, None);
        } else {
            return;
        }
    }
}

/// Runs `job` on this thread at once. Meanwhile [`finish`] waits for it, as it does for a queued one.
pub(crate) fn run_here<R>(owner: JobOwner, job: impl FnOnce() -> R) -> R {
    run_for(QUEUE.lock(), owner, job).1
}

fn change(change: impl FnOnce(&mut ReaperQueue)) {
    let mut queue = QUEUE.lock();
    change(&mut queue);
    queue.started = queue.started || spawn::spawn("curail-reaper", serve).is_ok();
    CHANGED.notify_all();
}

/// Runs the job at `index`, without the lock.
fn run(
    mut queue: MutexGuard<'static, ReaperQueue>,
    index: usize,
) -> MutexGuard<'static, ReaperQueue> {
    let Some((owner, job)) = queue.jobs.remove(index) else { return queue };
    run_for(queue, owner, job).0
}

fn run_for<R>(
    mut queue: MutexGuard<'static, ReaperQueue>,
    owner: JobOwner,
    job: impl FnOnce() -> R,
) -> (MutexGuard<'static, ReaperQueue>, R) {
    queue.running.push(owner);
    drop(queue);
    let result = job();
    let mut queue = QUEUE.lock();
    if let Some(index) = queue.running.iter().position(|&running| running == owner) {
        queue.running.swap_remove(index);
    }
    CHANGED.notify_all();
    (queue, result)
}

fn serve() {
    let step = || {
        let mut queue = QUEUE.lock();
        if !queue.jobs.is_empty() {
            return drop(run(queue, 0));
        }
        let poll = queue.poll.take();
        drop(queue);
        if let Some(poll) = poll.filter(|poll| poll()) {
            QUEUE.lock().poll = Some(poll);
        }
    };
    while os::unless_exiting(step) {
        let queue = QUEUE.lock();
        if queue.jobs.is_empty() {
            let limit = queue.poll.map(|_| POLL_INTERVAL);
            drop(CHANGED.wait(queue, limit));
        }
    }
}
