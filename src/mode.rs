//! The process's special states, in one word, so that a launch rules them all out with one load.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The modes that are on, and above them the number of host functions that are running.
static MODES: AtomicU64 = AtomicU64::new(0);
const HOST_FUNCTION: u64 = 1 << 8;

#[derive(Clone, Copy)]
pub(crate) enum Mode {
    Forked = 1,
    Check = 2,
    Trace = 4,
    Nvtx = 8,
}

impl Mode {
    #[inline]
    pub(crate) fn is_on(self) -> bool {
        MODES.load(Relaxed) & self as u64 != 0
    }

    /// Whether either is on.
    #[inline]
    pub(crate) fn is_on_or(self, other: Self) -> bool {
        MODES.load(Relaxed) & (self as u64 | other as u64) != 0
    }

    pub(crate) fn set(self, on: bool) {
        if on {
            MODES.fetch_or(self as u64, Relaxed);
        } else {
            MODES.fetch_and(!(self as u64), Relaxed);
        }
    }
}

/// Whether no mode is on, and no thread is in a host function.
#[inline]
pub(crate) fn is_ordinary() -> bool {
    MODES.load(Relaxed) == 0
}

/// `run` must not unwind.
pub(crate) fn in_host_function(run: impl FnOnce()) {
    MODES.fetch_add(HOST_FUNCTION, Relaxed);
    run();
    MODES.fetch_sub(HOST_FUNCTION, Relaxed);
}
