//! The calls of ours during which the driver takes no work from any thread.
//!
//! A blocking free or the loading of a module waits for running kernels, and every launch, copy
//! and event record waits for it. A call that has a timeout must not get caught in that.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::sweep::Sweep;
use crate::context::Core;
use crate::stream::busy_on;

/// A queue holds about a thousand operations, and one that the GPU keeps up with shows a hundred.
const LONG_QUEUE: u64 = 256;

static STALLS: AtomicUsize = AtomicUsize::new(0);

/// Such a call is under way until this is dropped.
pub(crate) struct Stall(());

impl Stall {
    pub(crate) fn begin() -> Self {
        STALLS.fetch_add(1, Relaxed);
        Self(())
    }

    /// Whether queuing work in `core` might take as long as its device's kernels do.
    pub(crate) fn holds_up(core: &Core) -> bool {
        STALLS.load(Relaxed) > 0
            && !Sweep::of_contexts(|other| other.device == core.device).is_idle()
    }
}

/// Whether a thread is waiting for room in a stream's queue on the device of `core`. The driver
/// then takes no attachment of managed memory from any other thread.
pub(crate) fn has_full_queue(core: &Core) -> bool {
    busy_on(|other| other.device == core.device).iter().any(|last| {
        last.seq > last.timeline.published() && last.seq > last.timeline.finished() + LONG_QUEUE
    })
}

impl Drop for Stall {
    fn drop(&mut self) {
        STALLS.fetch_sub(1, Relaxed);
    }
}
