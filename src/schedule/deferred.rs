//! The frees that wait for a quiet device.
//!
//! Such a free waits for every running kernel, and meanwhile the driver holds up the launches of
//! all other threads. So it is put off until the device has no work of ours. A device may never be
//! that quiet, though. If it is only busy, and not stuck in one long kernel, a free that has waited
//! for a second goes ahead.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use curail_order::Held;

use super::backend::{Fences, busy_on};
use super::external_waits;
use super::loans::{self, DestroyedBuffer, Urgency};
use super::poll::PolledWork;
use super::stall::Stall;
use crate::base::error::Result;
use crate::base::sync::Mutex;
use crate::base::wait::Backoff;
use crate::base::{os, thread};
use crate::driver::context::ContextCore;
use crate::driver::memory_kind::MemoryKind;
use crate::driver::reaper;
use crate::driver::reaper::{CleanUp, JobOwner};

const PATIENCE: Duration = Duration::from_secs(1);
/// How long a call waits for a full backlog that it cannot clear, because the work is not over.
const LONGEST_BACKLOG_WAIT: Duration = Duration::from_millis(20);

struct WaitingFree {
    owner: JobOwner,
    added: Instant,
    job: CleanUp,
}

/// By the ordinal of their device, oldest first.
static WAITING: Mutex<BTreeMap<usize, VecDeque<WaitingFree>>> = Mutex::new(BTreeMap::new());
/// For each device whose oldest free has waited too long: when that was noticed, and what is left of
/// the work that the device had then. Once that is over, the device has shown that it moves on.
/// Only the reaper locks it.
static OVERDUE: Mutex<BTreeMap<usize, (Instant, Fences)>> = Mutex::new(BTreeMap::new());

/// Has the reaper run `job`, which would hold up other threads while kernels run.
pub(crate) fn when_quiet(owner: JobOwner, job: impl FnOnce() + Send + 'static) {
    if os::threads_are_gone() {
        return std::mem::forget(job);
    }
    let free = WaitingFree { owner, added: Instant::now(), job: Box::new(job) };
    WAITING.lock().entry(owner.device.ordinal()).or_default().push_back(free);
    reaper::poll_when_idle(release_due);
}

/// For a call that `held` keeps out, and that will try again. A transfer ends by itself, but a loan
/// ends only when it is asked for.
pub(crate) fn ask_for(held: &Held) {
    if loans::ask_for(held.id) {
        reaper::poll_when_idle(release_due);
    }
}

/// For a call that `held` keeps out after the process has begun to exit. Our own threads have stopped by
/// then, so the caller ends a loan itself, and a transfer may never end.
pub(crate) fn end_at_exit(held: &Held) -> Result<()> {
    let mut outcome = os::refuse_waiting_at_exit();
    if let Some((batch, owner)) = loans::batch_of(held.id) {
        let end = || outcome = reaper::run_here(owner, || loans::end(batch));
        external_waits::run_between_waits(owner.device, end);
    }
    outcome
}

/// Releases `buffer` once its loans have ended, and has the reaper see to that.
pub(crate) fn release_after_loans(buffer: DestroyedBuffer) {
    loans::keep(buffer);
    if loans::are_pending() {
        reaper::poll_when_idle(release_due);
    }
}

/// Has the reaper end the loans of a context whose last handle has been dropped, as they keep it open.
pub(crate) fn end_loans_in(core: &ContextCore) {
    if !os::threads_are_gone() && loans::note_dropped(core) {
        reaper::poll_when_idle(release_due);
    }
}

/// Ends the loans that are due, or are `hurried`. Returns whether there were any.
fn release_loans(hurried: impl Fn(JobOwner) -> bool) -> bool {
    let due = loans::escalate(hurried);
    for &(batch, owner, urgency) in &due {
        let end = move || drop(loans::end(batch));
        match urgency {
            Urgency::Now => reaper::soon(owner, end),
            Urgency::Soon => reaper::soon(owner, move || {
                if !external_waits::run_between_waits(owner.device, end) {
                    loans::postpone(batch);
                }
            }),
            _ => when_quiet(owner, end),
        }
    }
    !due.is_empty()
}

/// Gives the `wanted` frees to the reaper, quiet device or not. Returns whether there were any.
pub(crate) fn hurry(wanted: impl Fn(JobOwner) -> bool) -> bool {
    let mut any = release_loans(&wanted);
    for frees in WAITING.lock().values_mut() {
        let (due, others): (VecDeque<_>, _) = frees.drain(..).partition(|free| wanted(free.owner));
        *frees = others;
        any |= !due.is_empty();
        due.into_iter().for_each(WaitingFree::release);
    }
    any
}

/// Runs all the `wanted` clean-up on this thread, quiet device or not. A job must not call this.
pub(crate) fn run_now(wanted: impl Fn(JobOwner) -> bool + Copy) {
    hurry(wanted);
    reaper::finish(wanted);
    // One job may have led to another.
    while hurry(wanted) {
        reaper::finish(wanted);
    }
}

/// For a call that makes something whose free will be put off. Releasing never blocks, so this is
/// where a program that outruns the reaper waits, as it would in the driver's own free.
pub(crate) fn keep_backlog_bounded(core: &ContextCore, kind: MemoryKind) {
    let mut backoff = Backoff::new();
    while core.is_backlog_full(kind)
        && thread::can_wait_for_monitor()
        && backoff.elapsed() < LONGEST_BACKLOG_WAIT
        && external_waits::unfinished().is_empty()
    {
        external_waits::run_unless_waiting(|| run_now(|owner| owner == core.job_owner()));
        backoff.pause();
    }
}

impl WaitingFree {
    fn release(self) {
        reaper::soon(self.owner, move || {
            let _stall = Stall::begin();
            (self.job)();
        });
    }

    /// The same for a free that nobody is waiting for. It goes back to waiting if a semaphore is in the way.
    fn release_unless_waiting(self) {
        let Self { owner, job, .. } = self;
        reaper::soon(owner, move || {
            let _stall = Stall::begin();
            if let Some(job) = external_waits::run_unless_waiting(job) {
                when_quiet(owner, job);
            }
        });
    }
}

/// Releases the frees that need wait no longer, and returns whether any are left.
fn release_due() -> bool {
    release_loans(|_| false);
    let devices: Vec<usize> = WAITING.lock().keys().copied().collect();
    let mut overdue = OVERDUE.lock();
    for device in devices {
        let was = overdue.remove(&device);
        overdue.extend(release_due_on(device, was).map(|still| (device, still)));
    }
    loans::are_pending() || !WAITING.lock().is_empty()
}

/// Takes and returns the device's entry in [`OVERDUE`].
fn release_due_on(device: usize, overdue: Option<(Instant, Fences)>) -> Option<(Instant, Fences)> {
    let busy = busy_on(|core| core.device.ordinal() == device);
    // One busy stream settles it, so the others need not be polled.
    let is_quiet =
        busy.iter().all(|work| PolledWork::of([work.clone()].into_iter().collect()).is_idle());
    let overdue: Option<(_, Fences)> = overdue
        .map(|(noticed, work)| (noticed, PolledWork::of(work).unfinished().cloned().collect()));
    let moved_on =
        overdue.as_ref().filter(|(_, work)| work.is_empty()).map(|&(noticed, _)| noticed);

    let mut waiting = WAITING.lock();
    let frees = waiting.get_mut(&device)?;
    // On a quiet device they go one at a time, as work may come at any moment.
    let due = moved_on.map_or(usize::from(is_quiet), |noticed| {
        frees.partition_point(|free| free.added <= noticed)
    });
    frees.drain(..due.min(frees.len())).for_each(WaitingFree::release_unless_waiting);
    let Some(oldest) = frees.front().map(|free| free.added) else {
        waiting.remove(&device);
        return None;
    };
    // Dropping a fence may release a context, which must not happen under this lock.
    drop(waiting);
    let is_stuck = !is_quiet && moved_on.is_none() && oldest.elapsed() > PATIENCE;
    is_stuck.then(|| overdue.unwrap_or((Instant::now(), busy)))
}
