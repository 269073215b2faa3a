//! Tells a loop that waits from one that works, so that the waiting threads can let the others run.
//!
//! A loop waits if it polls, and if one round uses the same addresses and sees the same values as the last.
//! To poll is to read a clock, or to read memory in a way that another thread's write must show in.

use std::sync::LazyLock;
use std::time::Instant;

/// The time in nanoseconds, which is also the count of the device's clock cycles.
pub fn now() -> u64 {
    static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
    EPOCH.elapsed().as_nanos() as u64
}

#[derive(Default)]
pub struct Spin {
    /// Hashes of this round and of the last.
    round: u64,
    last_round: u64,
    has_polled: bool,
    /// When the warp's `nanosleep` is over.
    wakes_at: Option<u64>,
}

/// What a warp has done since the end of its last round.
#[derive(PartialEq)]
pub enum Round {
    Unpolled,
    Changed,
    Repeated,
}

impl Spin {
    pub fn note(&mut self, value: u64) {
        self.round = (self.round.rotate_left(23) ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    pub fn poll(&mut self, value: u64) {
        self.note(value);
        self.has_polled = true;
    }

    /// The sleep begins at the end of the round.
    pub fn sleep(&mut self, nanoseconds: u64) {
        self.wakes_at = Some(self.wakes_at.unwrap_or_else(now) + nanoseconds);
    }

    pub fn is_asleep(&mut self) -> bool {
        self.wakes_at.take_if(|time| *time <= now());
        self.wakes_at.is_some()
    }

    /// For a jump backwards.
    pub fn end_round(&mut self) -> Round {
        if !std::mem::take(&mut self.has_polled) {
            return Round::Unpolled;
        }
        let round = std::mem::replace(&mut self.round, 1);
        if std::mem::replace(&mut self.last_round, round) == round {
            Round::Repeated
        } else {
            Round::Changed
        }
    }
}
