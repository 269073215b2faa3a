//! The process's special states. They share one word, so that a call rules them all out with one load.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The modes that are on, and above them the number of host functions that are running.
static MODES: AtomicU64 = AtomicU64::new(0);
const HOST_FUNCTION: u64 = 1 << 8;

#[derive(Clone, Copy)]
pub(crate) enum Mode {
    /// This is the child of a fork.
    Forked = 1,
    /// The race check is on.
    Check = 2,
    Trace = 4,
    Nvtx = 8,
}

impl Mode {
    #[inline]
    pub(crate) fn is_on(self) -> bool {
        MODES.load(Relaxed) & self as u64 != 0
    }

    pub(crate) fn set(self, on: bool) {
        if on {
            MODES.fetch_or(self as u64, Relaxed);
        } else {
            MODES.fetch_and(!(self as u64), Relaxed);
        }
    }
}

#[inline(always)]
pub(crate) fn is_any_on(modes: &[Mode]) -> bool {
    MODES.load(Relaxed) & modes.iter().fold(0, |all, &mode| all | mode as u64) != 0
}

/// Whether no mode is on, and no thread is in a host function.
#[inline]
pub(crate) fn is_plain() -> bool {
    MODES.load(Relaxed) == 0
}

/// Counts this thread as being in a host function while it calls `run`, which must not unwind.
pub(crate) fn in_host_function(run: impl FnOnce()) {
    MODES.fetch_add(HOST_FUNCTION, Relaxed);
    run();
    MODES.fetch_sub(HOST_FUNCTION, Relaxed);
}
