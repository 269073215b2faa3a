//! Where submitting threads leave their records, at the cost of one short lock.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use super::record::{CallRecord, OperationRecord, WaitRecord};
use crate::event::marker::Marker;
use crate::mode::Mode;
use crate::order::{HoldId, Role};
use crate::stream::Ticket;
use crate::sync::Mutex;
use crate::sys::Driver;

/// After this many operations, the thread that queued the last reads finished ones' events. So
/// tracing needs no thread, and its pauses are too short to show in the trace.
pub(super) const BATCH: usize = 16;

static INBOX: Mutex<Option<Inbox>> = Mutex::new(None);
static OFFERED: AtomicU64 = AtomicU64::new(0);
static LIMIT: AtomicU64 = AtomicU64::new(0);

/// An operation between its two events.
pub(super) struct Pending {
    pub(super) record: OperationRecord,
    pub(super) ticket: Ticket,
    pub(super) role: Role,
    pub(super) start: Marker,
    pub(super) end: Marker,
}

#[derive(Default)]
pub(super) struct Batch {
    pub(super) operations: Vec<Pending>,
    pub(super) waits: Vec<WaitRecord>,
    pub(super) calls: Vec<CallRecord>,
    /// Operations that could not be given their events.
    pub(super) untimed: u64,
}

#[derive(Default)]
pub(super) struct Inbox {
    origin: u64,
    pub(super) batch: Batch,
    pub(super) scopes: BTreeMap<HoldId, Pending>,
    /// How many blocks the GPU holds, by kernel, block size and shared memory.
    pub(super) capacities: BTreeMap<(u64, u32, u32), u64>,
}

impl Inbox {
    pub(super) fn open(origin: u64, limit: u64) {
        OFFERED.store(0, Relaxed);
        LIMIT.store(limit, Relaxed);
        let _earlier = INBOX.lock().replace(Self { origin, ..Self::default() });
        Mode::Trace.set(true);
    }

    pub(super) fn close() {
        Mode::Trace.set(false);
        let _unread = INBOX.lock().take();
    }

    /// Whether the trace has room for one more record.
    pub(super) fn admits() -> bool {
        OFFERED.fetch_add(1, Relaxed) < LIMIT.load(Relaxed)
    }

    pub(super) fn refused() -> u64 {
        OFFERED.load(Relaxed).saturating_sub(LIMIT.load(Relaxed))
    }

    /// Runs `access`, unless the trace has ended or is younger than the record begun at `time`.
    pub(super) fn with<T>(time: u64, access: impl FnOnce(&mut Self) -> T) -> Option<T> {
        INBOX.lock().as_mut().filter(|inbox| inbox.origin <= time).map(access)
    }

    pub(super) fn take_batch() -> Batch {
        let mut batch = Batch { operations: Vec::with_capacity(BATCH), ..Batch::default() };
        Self::with(u64::MAX, |inbox| std::mem::swap(&mut inbox.batch, &mut batch));
        batch
    }
}

/// The host's time in nanoseconds, once the driver has been loaded.
pub(super) fn now() -> u64 {
    enum Clock {
        Real(Instant),
        /// The simulator's events tell a time of its own, so the host's must be that too.
        Virtual(extern "C" fn(u64) -> u64),
    }
    static CLOCK: OnceLock<Clock> = OnceLock::new();

    let choose =
        || match Driver::loaded().and_then(|driver| driver.symbol("curail_sim_advance_clock")) {
            // SAFETY: curail_sim.h declares the function so.
            Some(address) => Clock::Virtual(unsafe {
                std::mem::transmute::<*mut std::ffi::c_void, extern "C" fn(u64) -> u64>(address)
            }),
            None => Clock::Real(Instant::now()),
        };
    match CLOCK.get_or_init(choose) {
        Clock::Real(origin) => origin.elapsed().as_nanos() as u64,
        Clock::Virtual(advance_by) => advance_by(0),
    }
}
