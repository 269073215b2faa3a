//! Timeouts and ways of waiting.

use std::mem::MaybeUninit;
use std::time::Duration;

use self::curail_wait_mode::*;
use super::arguments::decode;
use crate::Wait;
use crate::base::error::Result;

/// How a thread waits.
#[repr(u32)]
#[derive(Clone, Copy)]
pub enum curail_wait_mode {
    /// Spins for half a millisecond, and then sleeps between polls.
    CURAIL_WAIT_DEFAULT = 0,
    /// Spins throughout: the lowest latency, at the cost of a core.
    CURAIL_WAIT_SPIN = 1,
    /// Sleeps from the start.
    CURAIL_WAIT_SLEEP = 2,
}

pub(super) fn timeout(nanoseconds: u64) -> Wait {
    if nanoseconds == u64::MAX { Wait::FOREVER } else { Duration::from_nanos(nanoseconds).into() }
}

pub(super) fn wait(nanoseconds: u64, mode: MaybeUninit<curail_wait_mode>) -> Result<Wait> {
    let wait = timeout(nanoseconds);
    let modes = [
        (CURAIL_WAIT_DEFAULT, wait),
        (CURAIL_WAIT_SPIN, wait.spinning()),
        (CURAIL_WAIT_SLEEP, wait.sleeping()),
    ];
    decode(mode, &modes, "curail_wait_mode")
}
