//! Memory that another library has given back, and may still have work queued on, on streams unknown.
//!
//! Only a wait for the whole context makes such memory safe to use. `cuCtxSynchronize` and `cuCtxRecordEvent`
//! would invalidate any capture that another library has open, and the driver cannot be asked whether there
//! is one. `cuMemFree` also waits for all work, and spares captures. It holds up every thread's launches
//! meanwhile, so the loans of a context share one such wait, which is put off until it is needed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::base::error::{ErrorKind, Result};
use crate::base::sync::Mutex;
use crate::driver::context::ContextCore;
use crate::driver::reaper::JobOwner;

/// A context's loans are ended unasked when the oldest is this old, or when they reach either limit.
const LONGEST_DELAY: Duration = Duration::from_secs(1);
const MOST_BYTES: usize = 256 << 20;
const MOST_LOANS: usize = 1024;

/// One for each context that has loans.
static BATCHES: Mutex<Vec<Batch>> = Mutex::new(Vec::new());

/// Keeps some memory from being used or reused, until it is dropped.
pub(crate) trait Loan: Send {
    fn size(&self) -> usize;
    /// Whether anything has been waiting for the memory since this was last asked.
    fn is_wanted(&self) -> bool;
}

/// How soon a context's loans must end.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Urgency {
    NotYet,
    /// As for any deferred free.
    WhenQuiet,
    /// Even on a busy device, as soon as no stream waits for an external semaphore.
    Soon,
    /// As for a trim.
    Now,
}

struct Batch {
    core: Arc<ContextCore>,
    loans: Vec<Box<dyn Loan>>,
    since: Instant,
    /// What [`escalate`] has last returned for it.
    urgency: Urgency,
    /// After a wait has failed, the next is tried only when the delay is over.
    has_failed: bool,
}

pub(super) fn add(core: &Arc<ContextCore>, loan: Box<dyn Loan>) {
    extend(core, vec![loan], false);
}

fn extend(core: &Arc<ContextCore>, loans: Vec<Box<dyn Loan>>, has_failed: bool) {
    let mut batches = BATCHES.lock();
    match batches.iter_mut().find(|batch| batch.core.serial() == core.serial()) {
        Some(batch) => batch.loans.extend(loans),
        None => {
            let (core, since, urgency) = (core.clone(), Instant::now(), Urgency::NotYet);
            batches.push(Batch { core, loans, since, urgency, has_failed });
        }
    }
}

pub(super) fn exist() -> bool {
    !BATCHES.lock().is_empty()
}

/// The contexts whose loans have become more urgent. The caller must have [`end`] run for each. The loans
/// of a context that is `hurried` are needed now.
pub(super) fn escalate(hurried: impl Fn(JobOwner) -> bool) -> Vec<(JobOwner, Urgency)> {
    let escalate_one = |batch: &mut Batch| {
        let (owner, loans) = (batch.core.job_owner(), &batch.loans);
        let is_old = batch.since.elapsed() > LONGEST_DELAY;
        let size = || loans.iter().map(|loan| loan.size()).sum::<usize>();
        let urgency = match () {
            () if batch.has_failed && !is_old => Urgency::NotYet,
            () if hurried(owner) => Urgency::Now,
            () if loans.iter().any(|loan| loan.is_wanted()) => Urgency::Soon,
            () if loans.len() >= MOST_LOANS || size() >= MOST_BYTES => Urgency::Soon,
            () if is_old => Urgency::WhenQuiet,
            () => Urgency::NotYet,
        };
        (urgency > batch.urgency).then(|| {
            batch.urgency = urgency;
            (owner, urgency)
        })
    };
    BATCHES.lock().iter_mut().filter_map(escalate_one).collect()
}

/// Has [`escalate`] return a context again, because [`end`] could not be run for it.
pub(super) fn postpone(owner: JobOwner) {
    let mut batches = BATCHES.lock();
    let found = batches.iter_mut().find(|batch| batch.core.job_owner() == owner);
    found.into_iter().for_each(|batch| batch.urgency = Urgency::NotYet);
}

/// Waits for all the work in a context, and ends the loans that it had before that. If the wait
/// fails, they stay.
pub(super) fn end(owner: JobOwner) {
    let taken = BATCHES.lock().extract_if(.., |batch| batch.core.job_owner() == owner).next();
    let Some(Batch { core, loans, .. }) = taken else { return };
    // After a fault or a reset, no work is left that could touch the memory.
    if let Err(error) = free_a_byte(&core)
        && !matches!(error.kind(), ErrorKind::Fatal | ErrorKind::ContextLost)
    {
        core.report(error.during("wait for the work on a deleted tensor"));
        extend(&core, loans, true);
    }
}

fn free_a_byte(core: &ContextCore) -> Result<()> {
    let (gpu, mut on_device, mut on_host) = (core.enter()?, 0, std::ptr::null_mut());
    // SAFETY: the pointer is to a live local.
    if gpu.check(unsafe { gpu.cuMemAlloc_v2(&mut on_device, 1) }).is_ok() {
        // SAFETY: the byte has just been allocated.
        return gpu.check(unsafe { gpu.cuMemFree_v2(on_device) });
    }
    // The loans may be the very reason why the GPU has no byte left. Pinned memory is slower to get.
    // SAFETY: the pointer is to a live local.
    gpu.check(unsafe { gpu.cuMemAllocHost_v2(&mut on_host, 1) })?;
    // SAFETY: the byte has just been allocated.
    gpu.check(unsafe { gpu.cuMemFreeHost(on_host) })
}
