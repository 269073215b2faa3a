//! Giving memory back to the driver: when the user asks, and when it has run out.

use std::sync::Arc;
use std::time::Duration;

use super::pool::{POOLS, Pool};
use super::registration;
use super::staging::{STAGING, Staging};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::sync::HotMutex;
use crate::base::thread;
use crate::base::wait::poll_until;
use crate::driver::context::ContextCore;
use crate::driver::memory_kind::MemoryKind;
use crate::driver::raw_context::ContextOwnership;
use crate::driver::reaper::JobOwner;
use crate::schedule::backend::Fences;
use crate::schedule::deferred;
use crate::schedule::poll::PolledWork;

/// A thread takes one of these when other threads keep allocating the memory that it frees. There is
/// one for the host's memory, and one for each of a few devices.
static RECOVERING: [HotMutex<()>; 9] = [const { HotMutex::new(()) }; 9];
/// How long an allocation stands back for that thread, which may be waiting for a long kernel.
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// How often that thread waits for all pending releases, before it gives up.
const ROUNDS: usize = 3;

fn is_out_of_memory<T>(result: &Result<T>) -> bool {
    result.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory)
}

/// Says how much is missing, and where to look for it.
pub(crate) fn out_of_memory(error: Error, kind: MemoryKind, size: usize, held: usize) -> Error {
    let remedy = if kind.is_on_host() {
        "or raise the system's limit on pinned memory: the host's free memory, ulimit -l, or the \
         container's"
    } else {
        "or see who holds the rest with nvidia-smi"
    };
    let detail = format!(
        "{size} bytes of {kind:?} memory are not to be had, while this context's buffers hold \
         {held}; release some, {remedy}"
    );
    if error.kind() == ErrorKind::OutOfMemory {
        error.because(ErrorKind::OutOfMemory, detail)
    } else {
        error
    }
}

/// The pools and staging of some contexts, which may have memory to give back.
struct ReclaimableMemory {
    pools: Vec<Arc<Pool>>,
    staging: Vec<Arc<Staging>>,
}

impl ReclaimableMemory {
    fn of(wanted: impl Fn(&ContextCore) -> bool) -> Self {
        let (mut pools, mut staging) = (POOLS.all(), STAGING.all());
        pools.retain(|pool| wanted(&pool.core));
        staging.retain(|staging| wanted(&staging.core));
        Self { pools, staging }
    }

    /// Those whose memory an allocation of `kind` in `core` could use.
    fn sharing_with(core: &ContextCore, kind: MemoryKind) -> Self {
        let in_use: Vec<u64> = (POOLS.all().iter())
            .filter(|pool| pool.stats().in_use > 0)
            .map(|pool| pool.core.serial())
            .chain([core.serial()])
            .collect();
        // The owner of a borrowed context that has no buffers may be destroying it right now.
        let is_safe = |other: &ContextCore| {
            other.ownership != ContextOwnership::Borrowed || in_use.contains(&other.serial())
        };
        Self::of(|other| shares(core, kind, other.job_owner()) && is_safe(other))
    }

    fn has(&self, owner: JobOwner) -> bool {
        self.pools.iter().any(|pool| pool.core.job_owner() == owner)
    }

    /// The work on buffers that have been released.
    fn pending_work(&self) -> Fences {
        let pools = self.pools.iter().flat_map(|pool| pool.pending_work());
        pools.chain(registration::pending_work(|owner| self.has(owner))).collect()
    }

    fn pending_bytes(&self) -> usize {
        self.pools.iter().map(|pool| pool.stats().pending).sum()
    }

    fn pools_are_empty(&self) -> bool {
        self.pools.iter().map(|pool| pool.stats()).all(|stats| stats.pending + stats.cached == 0)
    }

    fn collect(&self) {
        self.pools.iter().for_each(|pool| pool.collect(usize::MAX));
    }

    /// Hands all that is unused to the reaper.
    fn release_unused(&self) {
        self.pools.iter().for_each(|pool| pool.empty());
        self.staging.iter().for_each(|staging| staging.trim());
        registration::release_idle(|owner| self.has(owner));
    }
}

/// Whether what `other` frees could serve an allocation of `kind` in `core`.
fn shares(core: &ContextCore, kind: MemoryKind, other: JobOwner) -> bool {
    kind != MemoryKind::Device || other.device == core.device
}

/// Frees all of a context's memory that is not in use. Blocks as the driver's frees do.
pub(crate) fn trim(core: &ContextCore) {
    let reserves = ReclaimableMemory::of(|other| other.serial() == core.serial());
    // A deleted tensor's memory reaches its pool only now.
    deferred::run_now(|owner| owner == core.job_owner());
    reserves.collect();
    reserves.release_unused();
    deferred::run_now(|owner| owner == core.job_owner());
}

/// Runs `attempt`, which needs memory of `kind`. While there is none, this waits for the work on
/// released buffers, frees all that is cached, and tries again. `attempt` is told when nothing is left
/// to free.
pub(crate) fn with_recovery<T>(
    core: &ContextCore,
    kind: MemoryKind,
    mut attempt: impl FnMut(bool) -> Result<T>,
) -> Result<T> {
    let recovering = &RECOVERING[if kind.is_on_host() { 8 } else { core.device.ordinal() % 8 }];
    let stand_back = || {
        if recovering.is_locked() && thread::can_wait_for_monitor() {
            drop(recovering.try_lock_for(LONGEST_PAUSE));
        }
    };
    stand_back();
    let mut outcome = attempt(false);

    // The first round lets other threads go on allocating, and usually is enough.
    let (mut alone, mut rounds) = (None, 0);
    while is_out_of_memory(&outcome) && rounds < ROUNDS {
        let reserves = ReclaimableMemory::sharing_with(core, kind);
        let mut work = reserves.pending_work();
        let had_no_work = work.is_empty();
        loop {
            work = PolledWork::of(work).unfinished().cloned().collect();
            reserves.collect();
            if alone.is_none() {
                stand_back();
            }
            outcome = attempt(false);
            if is_out_of_memory(&outcome) {
                reserves.release_unused();
                deferred::run_now(|owner| shares(core, kind, owner));
                outcome = attempt(true);
            }
            if !is_out_of_memory(&outcome) || !thread::can_wait_for_monitor() {
                return outcome;
            }
            if work.is_empty() {
                break;
            }
            let before = reserves.pending_bytes();
            poll_until(|| {
                reserves.pending_bytes() != before || PolledWork::of(work.clone()).is_idle()
            });
        }
        match alone {
            // Other threads may have reused cached blocks during the round, and released them since.
            Some(_) if had_no_work && reserves.pools_are_empty() => break,
            Some(_) => rounds += 1,
            None => alone = recovering.try_lock_for(LONGEST_PAUSE),
        }
    }
    outcome
}

/// Has the reaper free all the unused memory that an allocation in `core` could use. Does not block.
pub(crate) fn give_up_unused(core: &ContextCore) {
    let reserves = ReclaimableMemory::sharing_with(core, MemoryKind::Pinned);
    reserves.collect();
    reserves.release_unused();
}

/// Makes room for staging without waiting for the GPU. If a device is busy, the reaper frees the
/// memory later.
pub(super) fn give_up_cached_pinned_memory(core: &ContextCore) {
    let reserves = ReclaimableMemory::sharing_with(core, MemoryKind::Pinned);
    reserves.collect();
    reserves.pools.iter().filter(|pool| pool.kind.is_on_host()).for_each(|pool| pool.empty());
    if PolledWork::of_contexts(|_| true).is_idle() && thread::can_wait_for_monitor() {
        deferred::run_now(|_| true);
    }
}
