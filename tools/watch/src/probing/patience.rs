//! Bounds how long a thread waits for the sake of a probe.
//!
//! The work that it waits for may in turn be waiting for that very thread, in a way that no call shows. Such
//! a wait is in vain, and only its time limit ends it. So that these waits do not add up, they are paid for
//! from an allowance of time, which refills slowly. A wait that succeeds costs nothing.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::model::model;
use crate::model::streams::Stream;
use crate::process::lock;

/// For the program's earlier work.
static FOR_WORK: Allowance = Allowance::new(Duration::from_secs(2));
/// For work that is likely to be waiting for the host, and may not have much patience itself.
static FOR_GATED_WORK: Allowance = Allowance::new(Duration::from_millis(20));
/// For a half on our own stream, which needs room on the GPU.
static FOR_ROOM: Allowance = Allowance::new(Duration::from_secs(2));

/// A short kernel on an idle GPU ends within this time, so it can be probed even with an empty allowance.
const LOWEST_LIMIT: Duration = Duration::from_micros(500);
/// An allowance regains the time that passes, divided by this.
const REFILL_DIVISOR: u32 = 10;

struct Allowance {
    full: Duration,
    /// What was left after the last wait in vain, and when that was.
    left: Mutex<Option<(Duration, Instant)>>,
}

/// Waits for work that comes before the next operation of `stream`, and says whether it `is_done` in time.
pub fn wait_for_work_before(stream: &Stream, is_done: impl Fn() -> bool) -> bool {
    let model = model();
    let is_gated = model.all_before(stream).into_iter().any(|op| model.gate_before(op).is_some());
    drop(model);
    if is_gated { &FOR_GATED_WORK } else { &FOR_WORK }.wait_until(is_done)
}

/// Waits for a half on our own stream, and says whether it `is_done` in time.
pub fn wait_for_half(is_done: impl Fn() -> bool) -> bool {
    FOR_ROOM.wait_until(is_done)
}

impl Allowance {
    const fn new(full: Duration) -> Self {
        Self { full, left: Mutex::new(None) }
    }

    /// A wait may take half of what is left, so that one wait in vain does not make the next ones fail too.
    fn wait_until(&self, is_done: impl Fn() -> bool) -> bool {
        let (start, limit) = (Instant::now(), (self.left() / 2).max(LOWEST_LIMIT));
        while !is_done() {
            if start.elapsed() > limit {
                let left = self.left().saturating_sub(limit);
                *lock(&self.left) = Some((left, Instant::now()));
                return false;
            }
            std::thread::yield_now();
        }
        true
    }

    fn left(&self) -> Duration {
        let refilled = |(left, since): (Duration, Instant)| left + since.elapsed() / REFILL_DIVISOR;
        lock(&self.left).map_or(self.full, refilled).min(self.full)
    }
}
