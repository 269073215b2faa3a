//! Keeps the program from queuing more launches than the table has room for.
//!
//! A launch's pages stay in the table until a kernel on our own stream has collected them. That kernel may
//! be late: it needs room on the GPU, and the driver accepts no launch during a call such as `cuMemFree`. So
//! each launch reserves the bytes that it may touch, and first waits for earlier launches if the table
//! could overflow. The wait is bounded. If the table does overflow, a launch goes unrecorded.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::model::accesses::merged;
use crate::model::kernel::Kernel;
use crate::model::operation::Steps;
use crate::model::{Operation, model};
use crate::process::lock;

/// A wait ends if no earlier launch has been completed for this long. A patched kernel touches all of a GPU's
/// memory in less time.
const LONG_WAIT: Duration = Duration::from_secs(2);
/// This applies if the earlier work may be waiting for the thread that wants to launch.
const SHORT_WAIT: Duration = Duration::from_millis(10);
/// Even a launch that touches nothing reserves this fraction of the budget.
const MOST_LAUNCHES: u64 = 4096;

/// How many bytes of a context's memory may be touched by the launches whose recordings are incomplete.
pub struct Budget {
    bytes: u64,
    reserved: Mutex<Reserved>,
    /// How many of those launches have a kernel that may wait for a flag.
    waiting: AtomicUsize,
    /// Whether a launch has had a long wait in vain. The program's work may wait for the host in a way that
    /// we do not know of, and that must not cost as much again.
    has_stalled: AtomicBool,
}

#[derive(Default)]
struct Reserved {
    /// The bytes of each reservation, by tickets that are given out in order.
    by_ticket: BTreeMap<u64, u64>,
    total: u64,
    next_ticket: u64,
}

/// It gives its bytes back when it is dropped.
pub struct Reservation {
    budget: Arc<Budget>,
    ticket: u64,
    may_wait: bool,
}

impl Budget {
    pub fn new(bytes: u64) -> Arc<Self> {
        let (reserved, waiting, has_stalled) = Default::default();
        Arc::new(Self { bytes, reserved, waiting, has_stalled })
    }

    /// Reserves what a launch may touch. If it has to wait for that, it calls `make_progress` meanwhile.
    pub fn reserve(self: &Arc<Self>, launch: &Operation, make_progress: impl Fn()) -> Reservation {
        let steps = launch.steps.as_ref().map_or(&[][..], Steps::as_slice);
        let reaches = steps.iter().flat_map(|step| &step.touches).map(|touch| touch.reach());
        let bytes = merged(reaches.collect()).iter().map(|reach| reach.end - reach.start).sum();
        let mut reservation = self.reserve_bytes(bytes);
        if self.wait(reservation.ticket, make_progress) > LONG_WAIT {
            self.has_stalled.store(true, Relaxed);
        }
        reservation.may_wait = steps.iter().filter_map(|step| step.kernel.as_deref()).any(may_wait);
        self.waiting.fetch_add(reservation.may_wait.into(), Relaxed);
        reservation
    }

    /// Waits for all the launches that have been queued so far, within the same bounds.
    pub fn wait_until_empty(self: &Arc<Self>, make_progress: impl Fn()) {
        let all = self.reserve_bytes(self.bytes);
        self.wait(all.ticket, make_progress);
    }

    fn reserve_bytes(self: &Arc<Self>, bytes: u64) -> Reservation {
        let ticket = lock(&self.reserved).add(bytes.clamp(self.bytes / MOST_LAUNCHES, self.bytes));
        Reservation { budget: self.clone(), ticket, may_wait: false }
    }

    /// Waits until a reservation fits. If the earlier launches stop being completed, it forgets their
    /// reservations, and returns for how long they had stopped.
    fn wait(&self, ticket: u64, make_progress: impl Fn()) -> Duration {
        let mut last_progress = None;
        loop {
            let needed = lock(&self.reserved).total_up_to(ticket);
            if needed <= self.bytes {
                return Duration::ZERO;
            }
            last_progress.take_if(|&mut (before, _)| needed < before);
            let stall = last_progress.get_or_insert_with(|| (needed, Instant::now())).1.elapsed();
            if stall > LONG_WAIT || stall > SHORT_WAIT && self.may_be_stalled() {
                lock(&self.reserved).forget_before(ticket);
                return stall;
            }
            make_progress();
            std::thread::yield_now();
        }
    }

    fn may_be_stalled(&self) -> bool {
        self.has_stalled.load(Relaxed) || self.waiting.load(Relaxed) > 0 || model().has_gates()
    }
}

/// A loop can see a flag change only through a volatile or an atomic access.
fn may_wait(kernel: &Kernel) -> bool {
    let code = kernel.machine_code.as_ref();
    code.is_none_or(|code| code.has_strong_accesses || code.uses_atomic_results)
}

impl Reserved {
    fn add(&mut self, bytes: u64) -> u64 {
        self.next_ticket += 1;
        self.by_ticket.insert(self.next_ticket, bytes);
        self.total += bytes;
        self.next_ticket
    }

    /// The bytes of a reservation and those before it. Later ones do not count, or other threads could keep
    /// a large launch waiting.
    fn total_up_to(&self, ticket: u64) -> u64 {
        let later: u64 = self.by_ticket.range(ticket + 1..).map(|(_, bytes)| bytes).sum();
        self.total - later
    }

    fn forget_before(&mut self, ticket: u64) {
        self.by_ticket = self.by_ticket.split_off(&ticket);
        self.total = self.by_ticket.values().sum();
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.waiting.fetch_sub(self.may_wait.into(), Relaxed);
        let reserved = &mut *lock(&self.budget.reserved);
        reserved.total -= reserved.by_ticket.remove(&self.ticket).unwrap_or(0);
    }
}
