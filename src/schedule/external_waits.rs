//! The waits for external semaphores that are queued on our streams.
//!
//! A blocking free waits for all queued work, and the driver holds up every thread's launches meanwhile.
//! If that work includes a wait for a semaphore, the thread that was going to have it signalled may be
//! among those held up. So the background frees never start while such a wait is unfinished.

use std::sync::{Arc, Weak};
use std::time::Duration;

use curail_order::OpId;

use super::backend::{Fence, Fences, Progress};
use super::poll::PolledWork;
use crate::base::sync::{Condvar, Mutex};
use crate::base::wait::Backoff;
use crate::driver::device::Device;

/// An unfinished wait may need a new one to be queued first, so those are held back no longer than this.
const LONGEST_HOLD: Duration = Duration::from_millis(250);

/// The last wait on each stream that has had one. A strong reference would keep its context open.
static WAITS: Mutex<Vec<(Weak<Progress>, u64)>> = Mutex::new(Vec::new());
/// The waits that have outlasted a hold, which is not repeated until they have ended.
static STUCK: Mutex<Vec<OpId>> = Mutex::new(Vec::new());
static UNDER_WAY: Mutex<UnderWay> = Mutex::new(UnderWay { frees: 0, new_waits: 0 });
static FREE_ENDED: Condvar = Condvar::new();

/// Frees exclude new waits, but not each other: a thread that clears a full backlog must be able to join the reaper.
struct UnderWay {
    frees: usize,
    new_waits: usize,
}

/// Keeps background frees from starting while a wait is being queued.
pub(crate) struct NewExternalWait(());

impl Drop for NewExternalWait {
    fn drop(&mut self) {
        UNDER_WAY.lock().new_waits -= 1;
    }
}

/// Keeps new waits from being queued.
struct BackgroundFree(());

impl BackgroundFree {
    fn try_begin() -> Option<Self> {
        let mut under_way = UNDER_WAY.lock();
        (under_way.new_waits == 0).then(|| {
            under_way.frees += 1;
            Self(())
        })
    }
}

impl Drop for BackgroundFree {
    fn drop(&mut self) {
        UNDER_WAY.lock().frees -= 1;
        FREE_ENDED.notify_all();
    }
}

impl NewExternalWait {
    /// Blocks during a background free, as the driver's own call would.
    pub(crate) fn begin() -> Self {
        let mut under_way = UNDER_WAY.lock();
        under_way.new_waits += 1;
        while under_way.frees > 0 {
            under_way = FREE_ENDED.wait(under_way, None);
        }
        Self(())
    }

    /// Notes the operation that the wait is part of.
    pub(crate) fn note(&self, wait: &Fence) {
        let (stream, mut waits) = (Arc::downgrade(&wait.progress), WAITS.lock());
        waits.retain(|(other, _)| other.strong_count() > 0 && !other.ptr_eq(&stream));
        waits.push((stream, wait.seq));
    }
}

/// The waits that are not over.
pub(crate) fn unfinished() -> Fences {
    let waits = WAITS.lock().clone();
    let fences = waits.iter().filter_map(|(stream, seq)| Some(stream.upgrade()?.fence(*seq)));
    PolledWork::of(fences.filter(|wait| !wait.is_finished()).collect())
        .unfinished()
        .cloned()
        .collect()
}

/// Runs `free` unless a wait is unfinished or being queued. Otherwise gives it back.
pub(crate) fn run_unless_waiting<F: FnOnce()>(free: F) -> Option<F> {
    match BackgroundFree::try_begin() {
        Some(_no_new_wait) if unfinished().is_empty() => free(),
        _ => return Some(free),
    }
    None
}

/// Runs a `free` of memory on `device` when that has no unfinished wait, and says whether it has. It holds back
/// new waits for a while, since a pipeline that queues its next wait early would leave no such moment.
pub(super) fn run_between_waits(device: Device, free: impl FnOnce()) -> bool {
    let Some(_no_new_wait) = BackgroundFree::try_begin() else { return false };
    let mut backoff = Backoff::new();
    loop {
        let on_device = |wait: &&Fence| wait.progress.backend.core.device == device;
        let waits = Vec::from_iter(unfinished().iter().filter(on_device).map(Fence::id));
        if waits.is_empty() {
            free();
            return true;
        }
        let mut stuck = STUCK.lock();
        if waits.iter().any(|wait| stuck.contains(wait)) {
            return false;
        }
        if backoff.elapsed() > LONGEST_HOLD {
            *stuck = waits;
            return false;
        }
        drop(stuck);
        backoff.pause();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_free_may_run_beside_another_but_not_beside_a_new_wait() {
        let beside_another = || assert!(run_unless_waiting(|| ()).is_none());
        assert!(run_unless_waiting(beside_another).is_none());
        let wait = NewExternalWait::begin();
        assert!(run_unless_waiting(|| ()).is_some());
        drop(wait);
        assert!(run_unless_waiting(|| ()).is_none());
    }
}
