//! Keeps a loop on the host from running so far ahead of the GPU that its frames fill the memory.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::base::sync::Mutex;
use crate::base::thread;
use crate::base::wait::Wait;

/// Three frames are enough to overlap, and each has an input and an output.
pub(crate) const BUFFERS_AHEAD: usize = 6;
/// This much may always be in flight, so that work on small buffers is not held back.
const LEAST_LIMIT: usize = 16 << 20;
/// After this long without progress, the GPU may be waiting for the very thread that is held back.
const PATIENCE: Duration = Duration::from_secs(2);

/// Some buffers that are kept only until the GPU has caught up. Sizes are in bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct HeldMemory {
    total: usize,
    largest: usize,
}

impl HeldMemory {
    pub(crate) fn with(self, count: usize, size: usize) -> Self {
        Self { total: self.total + count * size, largest: self.largest.max(size) }
    }

    fn is_under(self, buffers: usize, doublings: u32) -> bool {
        self.total.unbounded_shr(doublings) < LEAST_LIMIT.max(buffers.saturating_mul(self.largest))
    }
}

/// A thread's limit doubles whenever its wait runs out of patience, so it cannot cause a deadlock. It
/// returns to normal as soon as the GPU is seen to make progress.
#[derive(Default)]
pub(crate) struct RunAheadLimit {
    /// By thread, for those whose limit is not the normal one.
    doublings: Mutex<BTreeMap<u64, u32>>,
}

impl RunAheadLimit {
    /// Blocks until what `measure` gives has shrunk, or is under `buffers` times its largest buffer. A
    /// callback is never blocked.
    pub(crate) fn hold_back(&self, buffers: usize, mut measure: impl FnMut() -> HeldMemory) {
        let mut doublings = self.doublings.lock().remove(&thread::id()).unwrap_or(0);
        let at_first = measure();
        if at_first.is_under(buffers, 0) {
            return;
        }
        while !at_first.is_under(buffers, doublings) {
            let may_go_on =
                || Ok(!thread::can_wait_for_monitor() || measure().total < at_first.total);
            if Wait::from(PATIENCE).start().until(may_go_on).is_ok() {
                return;
            }
            doublings += 1;
        }
        self.doublings.lock().insert(thread::id(), doublings);
    }
}
