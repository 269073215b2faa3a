//! Bounds how long a thread of the program's waits for the sake of a probe.
//!
//! The work that it waits for may in turn be waiting for that very thread, in a way that no call shows. Such
//! a wait is in vain, and only its timeout ends it. So the timeout shrinks after each wait in vain, and then
//! grows back slowly.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::model::model;
use crate::model::streams::Stream;
use crate::process::lock;

const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// Most kernels end within this time, so most probes succeed even with the shortest timeout.
const SHORTEST_WAIT: Duration = Duration::from_millis(10);
/// The timeout is the time since the last wait in vain, divided by this.
const RECOVERY: u32 = 10;

static LAST_IN_VAIN: Mutex<Option<Instant>> = Mutex::new(None);

/// Waits until `is_done` or the timeout, and says which came first.
pub fn wait_until(is_done: impl Fn() -> bool) -> bool {
    let earned = lock(&LAST_IN_VAIN).map_or(LONGEST_WAIT, |then| then.elapsed() / RECOVERY);
    let has_succeeded = poll(earned.clamp(SHORTEST_WAIT, LONGEST_WAIT), is_done);
    if !has_succeeded {
        *lock(&LAST_IN_VAIN) = Some(Instant::now());
    }
    has_succeeded
}

/// The same for work that comes before the next operation of `stream`. The timeout is the shortest if any of
/// that work is known to be able to wait for the host.
pub fn wait_for_work_before(stream: &Stream, is_done: impl Fn() -> bool) -> bool {
    let model = model();
    let is_gated = model.all_before(stream).into_iter().any(|op| model.gate_before(op).is_some());
    drop(model);
    if is_gated { poll(SHORTEST_WAIT, is_done) } else { wait_until(is_done) }
}

fn poll(timeout: Duration, is_done: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !is_done() {
        if start.elapsed() > timeout {
            return false;
        }
        std::thread::yield_now();
    }
    true
}
