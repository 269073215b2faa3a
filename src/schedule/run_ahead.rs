//! Keeps a loop on the host from running so far ahead of the GPU that its frames fill the memory.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use crate::base::thread;
use crate::base::wait::Wait;

/// This much may always be in flight, so that work on small buffers is not held back.
const LEAST_LIMIT: usize = 16 << 20;
/// After this long, the GPU may be waiting for the very thread that is held back.
const PATIENCE: Duration = Duration::from_secs(2);

/// Some buffers that are kept only until the GPU has caught up. Sizes are in bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct InFlight {
    total: usize,
    largest: usize,
}

impl InFlight {
    pub(crate) fn with(self, count: usize, size: usize) -> Self {
        Self { total: self.total + count * size, largest: self.largest.max(size) }
    }
}

/// A limit of `BUFFERS` times the largest buffer. It doubles whenever a wait runs out of patience, so it
/// cannot cause a deadlock, and it returns to normal once the GPU has caught up.
#[derive(Default)]
pub(crate) struct RunAheadLimit<const BUFFERS: usize> {
    doublings: AtomicU32,
}

impl<const BUFFERS: usize> RunAheadLimit<BUFFERS> {
    /// Blocks until what `measure` gives is under the limit. A callback is never blocked.
    pub(crate) fn hold_back(&self, mut measure: impl FnMut() -> InFlight) {
        let is_under = |InFlight { total, largest }, doublings| {
            total.unbounded_shr(doublings) < LEAST_LIMIT.max(BUFFERS.saturating_mul(largest))
        };
        if is_under(measure(), 0) {
            return self.doublings.store(0, Relaxed);
        }
        let doublings = self.doublings.load(Relaxed);
        let may_go_on = || Ok(!thread::can_wait_for_monitor() || is_under(measure(), doublings));
        if Wait::from(PATIENCE).start().until(may_go_on).is_err() {
            self.doublings.store(doublings + 1, Relaxed);
        }
    }
}
