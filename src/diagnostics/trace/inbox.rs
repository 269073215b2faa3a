//! Where submitting threads leave their records, at the cost of one short lock.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use curail_analysis::trace::{CallRecord, OperationRecord, WaitRecord};
use curail_order::HoldId;

use crate::base::call::CallSite;
use crate::base::mode::Mode;
use crate::base::sync::Mutex;
use crate::driver::event::RawEvent;
use crate::driver::sys;
use crate::schedule::backend::Fence;

/// After this many operations, the thread that queued the last reads finished ones' events. So
/// tracing needs no thread, and its pauses are too short to show in the trace.
pub(super) const BATCH: usize = 16;

static INBOX: Mutex<Option<Inbox>> = Mutex::new(None);
static OFFERED: AtomicU64 = AtomicU64::new(0);
static LIMIT: AtomicU64 = AtomicU64::new(0);

/// An operation between its two events.
pub(crate) struct PendingOperation {
    pub(super) record: OperationRecord,
    pub(super) fence: Fence,
    pub(super) start: RawEvent,
    pub(super) end: RawEvent,
}

#[derive(Default)]
pub(super) struct RecordBatch {
    pub(super) operations: Vec<PendingOperation>,
    pub(super) waits: Vec<WaitRecord>,
    pub(super) calls: Vec<CallRecord<CallSite>>,
    /// Operations that could not be given their events.
    pub(super) untimed: u64,
}

#[derive(Default)]
pub(super) struct Inbox {
    origin: u64,
    pub(super) batch: RecordBatch,
    pub(super) scopes: BTreeMap<HoldId, PendingOperation>,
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

    /// Runs `access`, unless the trace has ended, or began after `time`.
    pub(super) fn with<T>(time: u64, access: impl FnOnce(&mut Self) -> T) -> Option<T> {
        INBOX.lock().as_mut().filter(|inbox| inbox.origin <= time).map(access)
    }

    pub(super) fn take_batch() -> RecordBatch {
        let mut batch =
            RecordBatch { operations: Vec::with_capacity(BATCH), ..RecordBatch::default() };
        Self::with(u64::MAX, |inbox| std::mem::swap(&mut inbox.batch, &mut batch));
        batch
    }
}

/// The host's time in nanoseconds, once the driver has been loaded.
pub(super) fn now() -> u64 {
    enum HostClock {
        Real(Instant),
        /// The simulator's events tell a time of its own, so the host's must be that too.
        Virtual(extern "C" fn(u64) -> u64),
    }
    static CLOCK: OnceLock<HostClock> = OnceLock::new();

    let choose =
        || match sys::driver().ok().and_then(|driver| driver.symbol("curail_sim_advance_clock")) {
            // SAFETY: curail_sim.h declares the function so.
            Some(address) => HostClock::Virtual(unsafe {
                std::mem::transmute::<*mut std::ffi::c_void, extern "C" fn(u64) -> u64>(address)
            }),
            None => HostClock::Real(Instant::now()),
        };
    match CLOCK.get_or_init(choose) {
        HostClock::Real(origin) => origin.elapsed().as_nanos() as u64,
        HostClock::Virtual(advance_by) => advance_by(0),
    }
}
