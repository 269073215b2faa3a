//! The thread that makes the driver's blocking frees.
//!
//! Such a free waits for every running kernel, and meanwhile the driver holds up the launches of
//! all other threads. So the reaper puts it off until the device has no work of ours. A device may
//! never be that quiet, though. If it is only busy, and not stuck in one long kernel, a free that
//! has waited for a second goes ahead.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::stall::Stall;
use super::sweep::Sweep;
use crate::context::Core;
use crate::stream::{Tickets, busy_on};
use crate::sync::{Condvar, Mutex, MutexGuard};
use crate::{os, spawn};

const LOOK_AGAIN: Duration = Duration::from_millis(2);
const PATIENCE: Duration = Duration::from_secs(1);

struct Job {
    /// The serial number of the job's context.
    context: u64,
    added: Instant,
    /// Whether it holds up other threads for as long as kernels run.
    stalls: bool,
    run: Box<dyn FnOnce() + Send>,
}

struct Jobs {
    due: VecDeque<Job>,
    /// By the ordinal of the device that they wait for, oldest first.
    deferred: BTreeMap<usize, VecDeque<Job>>,
    /// The context of each job that some thread is in.
    running: Vec<u64>,
    started: bool,
}

static JOBS: Mutex<Jobs> = Mutex::new(Jobs {
    due: VecDeque::new(),
    deferred: BTreeMap::new(),
    running: Vec::new(),
    started: false,
});
static CHANGED: Condvar = Condvar::new();

/// For a job that may block, but holds up no other thread.
pub(crate) fn soon(context: u64, run: impl FnOnce() + Send + 'static) {
    add(None, Job { context, added: Instant::now(), stalls: false, run: Box::new(run) });
}

/// For a job that would hold up other threads for as long as kernels run.
pub(crate) fn when_quiet(core: &Core, run: impl FnOnce() + Send + 'static) {
    let job =
        Job { context: core.serial(), added: Instant::now(), stalls: true, run: Box::new(run) };
    add(Some(core.device.ordinal()), job);
}

/// Has the reaper do a context's jobs, quiet or not. Returns whether there is a reaper.
pub(crate) fn hurry(context: u64) -> bool {
    let mut jobs = JOBS.lock();
    if jobs.make_due(context) {
        CHANGED.notify_all();
    }
    jobs.started
}

/// Gets a context's jobs done on this thread, quiet or not. A job must not call this.
pub(crate) fn run_now(context: u64) {
    let mut jobs = JOBS.lock();
    jobs.make_due(context);
    loop {
        if let Some(index) = jobs.due.iter().position(|job| job.context == context) {
            jobs = run(jobs, index);
        } else if jobs.running.contains(&context) {
            jobs = CHANGED.wait(jobs, None);
        } else if !jobs.make_due(context) {
            return;
        }
    }
}

impl Jobs {
    /// Stops a context's jobs from waiting for a quiet device. Returns whether there were any.
    fn make_due(&mut self, context: u64) -> bool {
        let before = self.due.len();
        self.deferred.retain(|_, waiting| {
            let (its, others) = waiting.drain(..).partition(|job| job.context == context);
            *waiting = others;
            self.due.extend::<VecDeque<Job>>(its);
            !waiting.is_empty()
        });
        self.due.len() > before
    }
}

fn add(device: Option<usize>, job: Job) {
    if os::is_forked() {
        return std::mem::forget(job);
    }
    let mut jobs = JOBS.lock();
    match device {
        Some(device) => jobs.deferred.entry(device).or_default().push_back(job),
        None => jobs.due.push_back(job),
    }
    jobs.started = jobs.started || spawn::spawn("curail-reaper", serve).is_ok();
    CHANGED.notify_all();
}

/// Runs the due job at `index`, without the lock.
fn run(mut jobs: MutexGuard<'static, Jobs>, index: usize) -> MutexGuard<'static, Jobs> {
    let Some(Job { context, stalls, run, .. }) = jobs.due.remove(index) else { return jobs };
    jobs.running.push(context);
    drop(jobs);
    let stall = stalls.then(Stall::begin);
    run();
    drop(stall);
    let mut jobs = JOBS.lock();
    if let Some(index) = jobs.running.iter().position(|&running| running == context) {
        jobs.running.swap_remove(index);
    }
    CHANGED.notify_all();
    jobs
}

fn serve() {
    let mut overdue = BTreeMap::new();
    loop {
        let mut jobs = JOBS.lock();
        while jobs.due.is_empty() && jobs.deferred.is_empty() {
            overdue.clear();
            jobs = CHANGED.wait(jobs, None);
        }
        let devices: Vec<usize> = jobs.deferred.keys().copied().collect();
        drop(jobs);
        let mut ran = false;
        let served = os::unless_exiting(|| {
            devices.into_iter().for_each(|device| release_deferred(device, &mut overdue));
            let jobs = JOBS.lock();
            ran = !jobs.due.is_empty();
            drop(run(jobs, 0));
        });
        if !served {
            return;
        }
        if !ran {
            let jobs = JOBS.lock();
            if jobs.due.is_empty() {
                drop(CHANGED.wait(jobs, Some(LOOK_AGAIN)));
            }
        }
    }
}

/// Makes due those of a device's jobs that need wait no longer.
///
/// `overdue` has, for each device whose oldest job has waited too long, when that was noticed and
/// what work there was then. Once that work is over, the device has shown that it moves on.
fn release_deferred(device: usize, overdue: &mut BTreeMap<usize, (Instant, Tickets)>) {
    let busy = busy_on(|core| core.device.ordinal() == device);
    // One busy stream settles it, so the others need not be polled.
    let is_quiet =
        busy.iter().all(|work| Sweep::of([work.clone()].into_iter().collect()).is_idle());
    let has_moved_on = overdue.get(&device).filter(|(_, work)| Sweep::of(work.clone()).is_idle());
    let has_moved_on = has_moved_on.map(|&(noticed, _)| noticed);

    let Jobs { due, deferred, .. } = &mut *JOBS.lock();
    let Some(waiting) = deferred.get_mut(&device) else { return };
    // On a quiet device they go one at a time, as work may come at any moment.
    let count = match has_moved_on {
        Some(noticed) => waiting.partition_point(|job| job.added <= noticed),
        None => usize::from(is_quiet && due.is_empty()),
    };
    due.extend(waiting.drain(..count));
    if has_moved_on.is_some() || is_quiet {
        overdue.remove(&device);
    } else if waiting.front().is_some_and(|oldest| oldest.added.elapsed() > PATIENCE) {
        overdue.entry(device).or_insert_with(|| (Instant::now(), busy));
    }
    if waiting.is_empty() {
        deferred.remove(&device);
    }
}
