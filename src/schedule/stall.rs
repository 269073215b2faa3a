//! Knows when the driver would block a call that queues work.
//!
//! A blocking free or the loading of a module waits for running kernels, and every launch, copy
//! and event record waits for it. A call that has a timeout must not get caught in that.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::backend::busy_on;
use super::poll::PolledWork;
use crate::base::error::Result;
use crate::base::wait::Waiter;
use crate::driver::context::ContextCore;

/// A queue holds about a thousand operations, and one that the GPU keeps up with shows a hundred.
const LONG_QUEUE: u64 = 256;

static STALLS: AtomicUsize = AtomicUsize::new(0);

/// Says that one of our blocking frees or module loads is under way, until it is dropped.
pub(crate) struct Stall(());

impl Stall {
    pub(crate) fn begin() -> Self {
        STALLS.fetch_add(1, Relaxed);
        Self(())
    }

    /// Whether queuing work in `core` might take as long as its device's kernels do.
    pub(crate) fn holds_up(core: &ContextCore) -> bool {
        STALLS.load(Relaxed) > 0
            && !PolledWork::of_contexts(|other| other.device == core.device).is_idle()
    }
}

/// Whether the driver might block an attachment or a prefetch in `core`, because of another thread.
pub(crate) fn might_block(core: &ContextCore) -> bool {
    Stall::holds_up(core) || has_full_queue(core)
}

/// For a wait that has to queue something itself, which no timeout could cut short.
pub(crate) fn wait_until_clear(core: &ContextCore, waiter: &mut Waiter) -> Result<()> {
    if waiter.is_endless() { Ok(()) } else { waiter.until(|| Ok(!might_block(core))) }
}

/// Whether a thread is waiting for room in a stream's queue on the device of `core`.
fn has_full_queue(core: &ContextCore) -> bool {
    busy_on(|other| other.device == core.device).iter().any(|last| {
        last.seq > last.progress.published() && last.seq > last.progress.finished() + LONG_QUEUE
    })
}

impl Drop for Stall {
    fn drop(&mut self) {
        STALLS.fetch_sub(1, Relaxed);
    }
}
