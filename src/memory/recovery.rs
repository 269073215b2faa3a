//! Giving memory back to the driver: when the user asks, and when it has run out.

use std::time::Duration;

use super::cache::Block;
use super::{MemoryKind, registration};
use crate::background::reaper;
use crate::background::sweep::Sweep;
use crate::call::Call;
use crate::context::Context;
use crate::error::{Error, ErrorKind, Result};
use crate::stream::Tickets;
use crate::sync::HotMutex;
use crate::thread;
use crate::wait::Backoff;

/// Held by a thread that needs the others to stop allocating, as they take what it frees.
static RECOVERING: HotMutex<()> = HotMutex::new(());
/// How long an allocation stands back for that thread, which may be waiting for a long kernel.
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// How often that thread waits for all pending releases, before it gives up.
const ROUNDS: usize = 3;

fn is_out_of_memory<T>(result: &Result<T>) -> bool {
    result.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory)
}

/// Says how much is missing, and where to look for it.
pub(super) fn out_of_memory(error: Error, kind: MemoryKind, size: usize, held: usize) -> Error {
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

impl Context {
    /// Gives all cached and staging memory back to the driver, and makes the frees that were put
    /// off. Memory that was released in flight stays pending.
    ///
    /// Blocks until running kernels end, and the driver holds up other threads' launches meanwhile.
    pub fn trim(&self) -> Result<()> {
        Call::new("trim the pools").on(&self.core().label, |_| {
            thread::refuse_waiting_in_callback()?;
            self.core().check_alive()?;
            self.collect_releases();
            self.free_unused();
            Ok(())
        })
    }

    pub(super) fn allocate_block(&self, kind: MemoryKind, size: usize) -> Result<Block> {
        let pool = self.pools().of(kind)?;
        self.with_recovery(kind, |last_resort| pool.allocate(size, last_resort))
            .map_err(|error| out_of_memory(error, kind, size, pool.stats().in_use))
    }

    /// Runs `attempt`, which needs memory of `kind`. While there is none, this waits for pending
    /// releases, frees all that is cached, and tries again. `attempt` is told when nothing is left
    /// to free.
    pub(crate) fn with_recovery<T>(
        &self,
        kind: MemoryKind,
        mut attempt: impl FnMut(bool) -> Result<T>,
    ) -> Result<T> {
        if RECOVERING.is_locked() && thread::can_wait_for_monitor() {
            drop(RECOVERING.try_lock_for(LONGEST_PAUSE));
        }
        let mut outcome = attempt(false);
        if !is_out_of_memory(&outcome) {
            return outcome;
        }

        // The first round disturbs nobody. It is enough unless other threads keep allocating.
        let (mut alone, mut rounds) = (None, 0);
        while rounds < ROUNDS {
            let helpers = self.sharing(kind);
            let mut work: Tickets = helpers.iter().flat_map(Self::pending_work).collect();
            let was_settled = work.is_empty();
            let mut backoff = Backoff::new();
            loop {
                let sweep = Sweep::of(work);
                work = sweep.unfinished().cloned().collect();
                helpers.iter().for_each(Self::collect_releases);
                if alone.is_none() && thread::can_wait_for_monitor() {
                    drop(RECOVERING.try_lock_for(LONGEST_PAUSE));
                }
                outcome = attempt(false);
                if is_out_of_memory(&outcome) {
                    helpers.iter().for_each(Self::free_unused);
                    outcome = attempt(true);
                }
                if !is_out_of_memory(&outcome) || !thread::can_wait_for_monitor() {
                    return outcome;
                }
                if work.is_empty() {
                    break;
                }
                let pending = || helpers.iter().map(Self::pending_bytes).sum::<usize>();
                let before = pending();
                while pending() == before && !Sweep::of(work.clone()).is_idle() {
                    backoff.pause();
                }
            }
            match alone {
                Some(_) if was_settled => break,
                Some(_) => rounds += 1,
                None => alone = RECOVERING.try_lock_for(LONGEST_PAUSE),
            }
        }
        outcome
    }

    /// Makes room for staging without waiting: if the device is busy, the reaper frees it later.
    pub(crate) fn give_up_cached_pinned_memory(&self) {
        let is_quiet = Sweep::of_contexts(|_| true).is_idle() && thread::can_wait_for_monitor();
        for context in self.sharing(MemoryKind::Pinned) {
            context.collect_releases();
            let pools = context.pools().iter();
            pools.filter(|pool| pool.kind.is_on_host()).for_each(|pool| pool.empty());
            if is_quiet {
                reaper::run_now(context.core().serial());
            }
        }
    }

    /// The contexts that may hold memory which an allocation of `kind` in this one could use.
    fn sharing(&self, kind: MemoryKind) -> Vec<Self> {
        let mut contexts = Self::all();
        contexts.retain(|other| kind != MemoryKind::Device || other.device() == self.device());
        contexts
    }

    fn pending_work(&self) -> Tickets {
        let pools = self.pools().iter().flat_map(|pool| pool.pending_work());
        pools.chain(registration::pending_work(self.core())).collect()
    }

    fn pending_bytes(&self) -> usize {
        self.pools().iter().map(|pool| pool.stats().pending).sum()
    }

    fn collect_releases(&self) {
        self.pools().iter().for_each(|pool| pool.collect(usize::MAX));
    }

    fn free_unused(&self) {
        self.pools().iter().for_each(|pool| pool.empty());
        self.staging().trim();
        registration::unpin_idle(self.core());
        reaper::run_now(self.core().serial());
    }
}
