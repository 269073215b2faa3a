//! Memory that another library has given back, and may still have work queued on, on streams unknown.
//!
//! Such memory is a *loan*, and a hold in the tracker keeps conflicting work from it. Only a wait for the
//! whole context can end a loan. `cuCtxSynchronize` and `cuCtxRecordEvent` would invalidate any capture that
//! another library has open, and the driver cannot be asked whether there is one. `cuMemFree` also waits for
//! all work, and spares captures.
//!
//! That call holds up every thread's launches, and a running kernel may be waiting for one of those. So it is
//! made only where the program would have to wait or free without curail: when a call needs the bytes, or when
//! the buffer has been destroyed. All the loans of a context share that one wait.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use curail_order::{Access, Claim, HoldId, ResourceId};

use super::backend::TRACKER;
use super::stall::Stall;
use crate::base::error::{ErrorKind, Result};
use crate::base::os;
use crate::base::sync::Mutex;
use crate::driver::context::ContextCore;
use crate::driver::reaper::{self, CleanUp, JobOwner};
use crate::driver::sys::CUDA_ERROR_NOT_PERMITTED;

/// A batch is ended when it has kept a destroyed buffer for this long, or when those reach either limit.
const LONGEST_DELAY: Duration = Duration::from_secs(1);
const MOST_BYTES: usize = 256 << 20;
const MOST_BUFFERS: usize = 1024;
/// When a buffer has this many holds in a batch, they are merged.
const MOST_HOLDS: usize = 1024;

/// The tracker's lock may be taken under this one.
static BATCHES: Mutex<Vec<Batch>> = Mutex::new(Vec::new());

/// How soon a batch must end.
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

/// A batch is known by the id of its first hold.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct BatchId(HoldId);

/// A buffer whose last handle has been dropped.
pub(crate) struct DestroyedBuffer {
    pub(crate) resource: ResourceId,
    pub(crate) size: usize,
    /// The lender of borrowed memory may be waiting for it, as a decoder does for its few surfaces.
    pub(crate) is_borrowed: bool,
    /// Gives its memory back.
    pub(crate) release: CleanUp,
}

/// A buffer may have loans in several contexts. The last batch to end runs its release.
type SharedRelease = Arc<Mutex<Option<CleanUp>>>;

/// The loans that one wait for a context will end.
struct Batch {
    id: BatchId,
    core: Arc<ContextCore>,
    claims: BTreeMap<ResourceId, Vec<(HoldId, Claim)>>,
    holds: BTreeSet<HoldId>,
    /// Once a wait has begun, it may miss the work on a later loan, so that goes into another batch.
    is_closed: bool,
    /// Whether a call or a lender is waiting for one of the loans.
    is_wanted: bool,
    releases: Vec<SharedRelease>,
    bytes_to_release: usize,
    /// Since when it has kept a destroyed buffer or a dropped context from being freed.
    delays_a_free_since: Option<Instant>,
    /// What [`escalate`] has last returned for it.
    urgency: Urgency,
    /// After a wait has failed, the next is tried only when the delay is over.
    failed_at: Option<Instant>,
}

/// Keeps conflicting work from `claim` until all the work that the context has now is over. This neither
/// calls the driver nor waits, so a host function can use it. The claim's resource must not be removed
/// other than by a release that is passed to [`keep`].
pub(crate) fn add(core: &Arc<ContextCore>, claim: Claim) {
    let mut batches = BATCHES.lock();
    let hold = TRACKER.lock().reserve_regardless(&claim);
    let is_open = |batch: &Batch| batch.core.serial() == core.serial() && !batch.is_closed;
    let index = batches.iter().position(is_open).unwrap_or_else(|| {
        batches.push(Batch::new(BatchId(hold), core.clone()));
        batches.len() - 1
    });
    batches[index].add(hold, claim);
}

/// Notes that a call is waiting for `hold`. Says whether that is a loan's, and was not wanted before.
pub(super) fn ask_for(hold: HoldId) -> bool {
    let mut batches = BATCHES.lock();
    let found = batches.iter_mut().find(|batch| batch.holds.contains(&hold));
    found.is_some_and(|batch| !std::mem::replace(&mut batch.is_wanted, true))
}

/// Puts off the release of `buffer` until its loans have ended. If it has none, this releases it.
pub(super) fn keep(buffer: DestroyedBuffer) {
    let release = Arc::new(Mutex::new(Some(buffer.release)));
    for batch in BATCHES.lock().iter_mut().filter(|it| it.claims.contains_key(&buffer.resource)) {
        batch.releases.push(release.clone());
        batch.bytes_to_release += buffer.size;
        batch.is_wanted |= buffer.is_borrowed;
        batch.delays_a_free_since.get_or_insert_with(Instant::now);
    }
    run_if_last(release);
}

/// Notes that only its loans may be keeping a context open. Says whether it has any.
pub(super) fn note_dropped(core: &ContextCore) -> bool {
    let mut has_loans = false;
    for batch in BATCHES.lock().iter_mut().filter(|batch| batch.core.serial() == core.serial()) {
        batch.delays_a_free_since.get_or_insert_with(Instant::now);
        has_loans = true;
    }
    has_loans
}

/// Whether [`escalate`] may return a batch without anything else happening first.
pub(super) fn are_pending() -> bool {
    BATCHES.lock().iter().any(|batch| batch.is_wanted || batch.delays_a_free_since.is_some())
}

/// The batches that have become more urgent. The caller must have [`end`] run for each. The batches of a
/// context that is `hurried` are needed now.
pub(super) fn escalate(hurried: impl Fn(JobOwner) -> bool) -> Vec<(BatchId, JobOwner, Urgency)> {
    let escalate_one = |batch: &mut Batch| {
        let owner = batch.core.job_owner();
        let urgency = batch.needed_urgency(hurried(owner));
        (urgency > batch.urgency).then(|| {
            batch.urgency = urgency;
            (batch.id, owner, urgency)
        })
    };
    BATCHES.lock().iter_mut().filter_map(escalate_one).collect()
}

/// Has [`escalate`] return a batch again, because [`end`] could not be run for it.
pub(super) fn postpone(id: BatchId) {
    with_batch(id, |batch| batch.urgency = Urgency::NotYet);
}

/// Ends the loans of a resource on this thread. That blocks as `cuMemFree` does.
pub(crate) fn end_all_of(resource: ResourceId) -> Result<()> {
    while let Some((id, owner)) = find(|batch| batch.claims.contains_key(&resource)) {
        reaper::run_here(owner, || end(id))?;
    }
    Ok(())
}

/// The same for a drop, which cannot fail, and whose caller may free the memory next. So this tries until it
/// succeeds, and calls `free_memory` in between, since the wait needs a byte. Only in another library's host
/// function, where the driver refuses every call, and at exit do the loans stay.
pub(crate) fn end_in_drop(resource: ResourceId, free_memory: impl Fn()) {
    while let Err(error) = end_all_of(resource) {
        if error.driver_code() == Some(CUDA_ERROR_NOT_PERMITTED) || os::is_exiting() {
            // Another thread can make the wait at once.
            let batches = &mut *BATCHES.lock();
            let own = batches.iter_mut().filter(|batch| batch.claims.contains_key(&resource));
            return own.for_each(|batch| batch.failed_at = None);
        }
        free_memory();
        std::thread::sleep(LONGEST_DELAY);
    }
}

/// The batch of the loan that `hold` is for, if it is a loan's.
pub(super) fn batch_of(hold: HoldId) -> Option<(BatchId, JobOwner)> {
    find(|batch| batch.holds.contains(&hold))
}

fn find(is_wanted: impl Fn(&Batch) -> bool) -> Option<(BatchId, JobOwner)> {
    let batches = BATCHES.lock();
    batches.iter().find(|batch| is_wanted(batch)).map(|batch| (batch.id, batch.core.job_owner()))
}

/// Waits for all the work in a batch's context, and ends its loans, unless that has been done. If the
/// wait fails, the loans stay, and the context has the error too.
pub(super) fn end(id: BatchId) -> Result<()> {
    let close = |batch: &mut Batch| {
        (batch.is_closed, batch.urgency) = (true, Urgency::Now);
        batch.core.clone()
    };
    let Some(core) = with_batch(id, close) else { return Ok(()) };
    // After a fault or a reset, no work is left that could touch the memory.
    if let Err(error) = free_a_byte(&core)
        && !matches!(error.kind(), ErrorKind::Fatal | ErrorKind::ContextLost)
    {
        let error = error.during("wait for the work on a deleted tensor");
        core.report(error.clone());
        with_batch(id, |batch| batch.failed_at = Some(Instant::now()));
        postpone(id);
        return Err(error);
    }
    let mut batches = BATCHES.lock();
    let Some(batch) = batches.extract_if(.., |batch| batch.id == id).next() else { return Ok(()) };
    // Once the lock is given up, a buffer that is destroyed removes its resource at once.
    batch.claims.values().flatten().for_each(release_hold);
    drop(batches);
    batch.releases.into_iter().for_each(run_if_last);
    Ok(())
}

fn with_batch<R>(id: BatchId, change: impl FnOnce(&mut Batch) -> R) -> Option<R> {
    BATCHES.lock().iter_mut().find(|batch| batch.id == id).map(change)
}

fn release_hold((hold, claim): &(HoldId, Claim)) {
    TRACKER.lock().release_hold(*hold, std::slice::from_ref(claim));
}

fn run_if_last(release: SharedRelease) {
    Arc::into_inner(release).and_then(|last| last.lock().take()).into_iter().for_each(|run| run());
}

impl Batch {
    fn new(id: BatchId, core: Arc<ContextCore>) -> Self {
        Self {
            id,
            core,
            claims: BTreeMap::new(),
            holds: BTreeSet::new(),
            is_closed: false,
            is_wanted: false,
            releases: Vec::new(),
            bytes_to_release: 0,
            delays_a_free_since: None,
            urgency: Urgency::NotYet,
            failed_at: None,
        }
    }

    fn add(&mut self, hold: HoldId, claim: Claim) {
        let (resource, claims) = (claim.resource, self.claims.entry(claim.resource).or_default());
        claims.push((hold, claim));
        self.holds.insert(hold);
        if claims.len() > MOST_HOLDS {
            self.merge_holds(resource);
        }
    }

    /// A buffer that is exported for ever, and never written, would otherwise get ever more holds. The
    /// merged ones also cover the bytes between the tensors.
    fn merge_holds(&mut self, resource: ResourceId) {
        let old = self.claims.remove(&resource).unwrap_or_default();
        for access in [Access::Read, Access::Write] {
            let alike = old.iter().filter(|(_, claim)| claim.access == access);
            let ranges = alike.map(|(_, claim)| claim.range.clone());
            if let Some(span) = ranges.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)) {
                let claim = Claim::new(resource, span, access);
                let hold = TRACKER.lock().reserve_regardless(&claim);
                self.add(hold, claim);
            }
        }
        for held in &old {
            self.holds.remove(&held.0);
            release_hold(held);
        }
    }

    fn needed_urgency(&self, is_hurried: bool) -> Urgency {
        let is_old = |since: Instant| since.elapsed() > LONGEST_DELAY;
        let keeps_too_much =
            self.releases.len() >= MOST_BUFFERS || self.bytes_to_release >= MOST_BYTES;
        match () {
            () if !self.failed_at.is_none_or(is_old) => Urgency::NotYet,
            () if is_hurried => Urgency::Now,
            () if self.is_wanted || keeps_too_much => Urgency::Soon,
            () if self.delays_a_free_since.is_some_and(is_old) => Urgency::WhenQuiet,
            () => Urgency::NotYet,
        }
    }
}

fn free_a_byte(core: &ContextCore) -> Result<()> {
    let (gpu, _stall) = (core.enter()?, Stall::begin());
    let (mut on_device, mut on_host) = (0, std::ptr::null_mut());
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
