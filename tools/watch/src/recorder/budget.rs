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

use crate::model::kernel::Kernel;
use crate::model::operation::Steps;
use crate::model::{Operation, model};
use crate::process::lock;

/// A patched kernel touches all of a GPU's memory in less time than this.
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
    /// Whether a long wait has been in vain. The program then waits in a way that we do not know of.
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
        let bytes = reaches.map(|reach| reach.end - reach.start).fold(0, u64::saturating_add);
        let mut reservation = self.reserve_bytes(bytes, make_progress);
        reservation.may_wait = steps.iter().filter_map(|step| step.kernel.as_deref()).any(may_wait);
        self.waiting.fetch_add(reservation.may_wait.into(), Relaxed);
        reservation
    }

    /// Waits for all the launches that have been queued so far, within the same bounds.
    pub fn wait_until_empty(self: &Arc<Self>, make_progress: impl Fn()) {
        self.reserve_bytes(self.bytes, make_progress);
    }

    fn reserve_bytes(self: &Arc<Self>, bytes: u64, make_progress: impl Fn()) -> Reservation {
        let ticket = lock(&self.reserved).add(bytes.clamp(self.bytes / MOST_LAUNCHES, self.bytes));
        let mut start = None;
        while lock(&self.reserved).exceeds(ticket, self.bytes) {
            let waited = start.get_or_insert_with(Instant::now).elapsed();
            if waited > LONG_WAIT {
                self.has_stalled.store(true, Relaxed);
            }
            if waited > SHORT_WAIT && self.may_be_stalled() {
                lock(&self.reserved).forget_before(ticket);
            }
            make_progress();
            std::thread::yield_now();
        }
        Reservation { budget: self.clone(), ticket, may_wait: false }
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

    /// Whether a reservation and those before it come to more than `limit`. Later ones do not count, or
    /// other threads could keep a large launch waiting.
    fn exceeds(&self, ticket: u64, limit: u64) -> bool {
        let later: u64 = self.by_ticket.range(ticket + 1..).map(|(_, bytes)| bytes).sum();
        self.total - later > limit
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
