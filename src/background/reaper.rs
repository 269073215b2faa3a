//! The thread that makes the driver's blocking frees.
//!
//! Such a free waits for every running kernel, and meanwhile the driver holds up the launches of
//! all other threads. So the reaper puts it off until the device has no work of ours.

use std::collections::VecDeque;
use std::time::Duration;

use super::monitor::Sweep;
use crate::context::Core;
use crate::device::Device;
use crate::stream::busy_on;
use crate::sync::{Condvar, Mutex};
use crate::{os, thread};

const LOOK_AGAIN: Duration = Duration::from_millis(2);

struct Job {
    /// The serial number of the job's context.
    context: u64,
    quiet: Option<Device>,
    run: Box<dyn FnOnce() + Send>,
}

struct Jobs {
    waiting: VecDeque<Job>,
    /// The context of the job that the reaper is in.
    running: Option<u64>,
    started: bool,
}

static JOBS: Mutex<Jobs> =
    Mutex::new(Jobs { waiting: VecDeque::new(), running: None, started: false });
static CHANGED: Condvar = Condvar::new();

thread_local! {
    static IS_REAPER: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// For a job that may block, but holds up no other thread.
pub(crate) fn soon(context: u64, run: impl FnOnce() + Send + 'static) {
    add(Job { context, quiet: None, run: Box::new(run) });
}

/// For a job that would hold up other threads for as long as kernels run.
pub(crate) fn when_quiet(core: &Core, run: impl FnOnce() + Send + 'static) {
    add(Job { context: core.serial(), quiet: Some(core.device), run: Box::new(run) });
}

/// Gets a context's jobs done on this thread, quiet or not.
pub(crate) fn run_now(context: u64) {
    let mut jobs = JOBS.lock();
    loop {
        if let Some(job) = take(&mut jobs, |job| job.context == context) {
            drop(jobs);
            (job.run)();
            jobs = JOBS.lock();
        } else if jobs.running == Some(context) && !IS_REAPER.get() {
            jobs = CHANGED.wait(jobs, None);
        } else {
            return;
        }
    }
}

fn add(job: Job) {
    if os::is_forked() {
        return std::mem::forget(job);
    }
    let mut jobs = JOBS.lock();
    jobs.waiting.push_back(job);
    jobs.started = jobs.started || thread::spawn("curail-reaper", serve).is_ok();
    CHANGED.notify_all();
}

fn take(jobs: &mut Jobs, wanted: impl Fn(&Job) -> bool) -> Option<Job> {
    let index = jobs.waiting.iter().position(wanted)?;
    jobs.waiting.remove(index)
}

fn serve() {
    IS_REAPER.set(true);
    loop {
        let mut jobs = JOBS.lock();
        while jobs.waiting.is_empty() {
            jobs = CHANGED.wait(jobs, None);
        }
        drop(jobs);
        let mut ran = false;
        if !os::unless_exiting(|| ran = run_one()) {
            return;
        }
        if !ran {
            drop(CHANGED.wait(JOBS.lock(), Some(LOOK_AGAIN)));
        }
    }
}

fn run_one() -> bool {
    let sweep = Sweep::new();
    let busy: Vec<Device> = (busy_on(|_| true).iter())
        .filter(|ticket| !sweep.is_over(ticket))
        .map(|ticket| ticket.timeline.queue.core.device)
        .collect();
    drop(sweep);
    let mut jobs = JOBS.lock();
    let Some(job) = take(&mut jobs, |job| job.quiet.is_none_or(|device| !busy.contains(&device)))
    else {
        return false;
    };
    jobs.running = Some(job.context);
    drop(jobs);
    (job.run)();
    JOBS.lock().running = None;
    CHANGED.notify_all();
    true
}
