//! The state of one stream, shared by all the handles to it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};
use std::sync::{Arc, Weak};

use smallvec::smallvec;

use super::queue::{Decision, DriverQueue, LEDGER, Pen, Ticket, busy_on};
use super::raw::{Handle, RawStream, Shape};
use crate::background::monitor;
use crate::context::Core;
use crate::context::binding::parent_context;
use crate::error::{Error, ErrorKind, Result};
use crate::graph::Recording;
use crate::hint::likely;
use crate::label::Label;
use crate::order::{Operation, Role, Timeline};
use crate::sync::{HotMutex, Mutex};
use crate::sys::{self, CUstream};
use crate::{inspect, os, thread};

/// Lanes whose raw stream the user knows, so that borrowing one gives the same lane again.
static EXPOSED: Mutex<BTreeMap<Identity, Weak<Lane>>> = Mutex::new(BTreeMap::new());

/// The serial number of a context, the address of a raw stream, and a per-thread stream's thread.
type Identity = (u64, usize, Option<u64>);

fn identity(core: &Core, handle: Handle) -> Identity {
    (core.serial(), handle.0.addr(), (handle.0 == sys::CU_STREAM_PER_THREAD).then(thread::id))
}

/// Held while an operation is being queued.
pub(crate) struct Turn {
    pub(crate) pen: Pen,
    /// While the stream is in a capture of ours: the capture, and our pen in its own ledger.
    pub(crate) capture: Option<(Arc<Recording>, Pen)>,
    /// Scopes and transfers that have begun and not ended.
    pub(crate) open: usize,
    /// How many requests for a marker have been served.
    pub(crate) marked: u64,
}

pub(crate) struct Lane {
    pub(crate) timeline: Arc<Timeline<DriverQueue>>,
    pub(crate) turn: HotMutex<Turn>,
    /// Held while a capture begins, and while the stream is queried, which would break one. Unlike
    /// the turn, it is never held for long.
    pub(crate) not_capturing: Mutex<()>,
    pub(crate) role: Role,
    /// Whether others may queue work on the stream, or capture it, behind our back.
    exposed: AtomicBool,
    identity: Identity,
    /// How often a waiter has asked for a marker after what others have queued so far.
    markers_wanted: AtomicU64,
    /// How many of those requests the last such marker served, and its operation's number.
    last_marker: Mutex<(u64, u64)>,
    /// The number of the last copy that waited for no other stream.
    pub(crate) last_lone_copy: AtomicU64,
    _owned: Option<RawStream>,
}

impl Lane {
    pub(super) fn create(core: &Arc<Core>, shape: Shape) -> Result<Arc<Self>> {
        let owned = RawStream::new(core, shape)?;
        Ok(Self::open(core, owned.handle, shape.blocking, Some(owned)))
    }

    pub(crate) fn for_service(core: &Arc<Core>, label: &str) -> Result<Arc<Self>> {
        Self::create(core, Shape::default()).inspect(|lane| lane.timeline.queue.label.set(label))
    }

    /// # Safety
    /// `raw` must be a live stream, or one of the default ones.
    pub(super) unsafe fn borrow(core: &Arc<Core>, raw: CUstream) -> Result<Arc<Self>> {
        let handle = Handle(if raw.is_null() { sys::CU_STREAM_LEGACY } else { raw });
        let gpu = core.enter()?;
        let mut flags = sys::CU_STREAM_DEFAULT;
        if !is_default(handle.0) {
            // SAFETY: the caller vouches for the stream.
            let owner = unsafe { parent_context(core.driver, handle.0) }?;
            if owner != core.parent {
                return Err(inspect::mismatch("the stream", owner, "this is", core.raw));
            }
            // SAFETY: as above, and the pointer is to a live local.
            gpu.check(unsafe { gpu.cuStreamGetFlags(handle.0, &mut flags) })?;
        }

        let mut exposed = EXPOSED.lock();
        if let Some(lane) = exposed.get(&identity(core, handle)).and_then(Weak::upgrade) {
            return Ok(lane);
        }
        let lane = Self::open(core, handle, flags & sys::CU_STREAM_NON_BLOCKING == 0, None);
        lane.join(&mut exposed);
        Ok(lane)
    }

    fn open(
        core: &Arc<Core>,
        handle: Handle,
        blocking: bool,
        owned: Option<RawStream>,
    ) -> Arc<Self> {
        let (role, kind) = match blocking {
            _ if handle.0 == sys::CU_STREAM_LEGACY => {
                (Role::Legacy(core.serial()), "legacy stream")
            }
            true => (Role::Blocking(core.serial()), "stream"),
            false => (Role::Independent, "stream"),
        };
        let label = Arc::new(Label::new(kind));
        let queue = DriverQueue { core: core.clone(), handle, label, capture: None };
        let pen = LEDGER.lock().open_lane(queue, role);
        Arc::new(Self {
            timeline: pen.timeline().clone(),
            turn: HotMutex::new(Turn { pen, capture: None, open: 0, marked: 0 }),
            not_capturing: Mutex::new(()),
            role,
            exposed: AtomicBool::new(false),
            identity: identity(core, handle),
            markers_wanted: AtomicU64::new(0),
            last_marker: Mutex::new((0, 0)),
            last_lone_copy: AtomicU64::new(0),
            _owned: owned,
        })
    }

    pub(super) fn expose(self: &Arc<Self>) {
        if !self.is_exposed() && !os::is_forked() {
            self.join(&mut EXPOSED.lock());
        }
    }

    fn join(self: &Arc<Self>, exposed: &mut BTreeMap<Identity, Weak<Self>>) {
        exposed.insert(self.identity, Arc::downgrade(self));
        self.exposed.store(true, Relaxed);
    }

    #[inline]
    pub(crate) fn is_exposed(&self) -> bool {
        self.exposed.load(Relaxed)
    }

    /// Asks whoever next queues work to record a marker first. Returns the request's number.
    pub(super) fn request_marker(&self) -> u64 {
        self.markers_wanted.fetch_add(1, SeqCst) + 1
    }

    /// The marker that was recorded for a request, if one has been.
    pub(super) fn marker_for(&self, request: u64) -> Option<Ticket> {
        let (served, seq) = *self.last_marker.lock();
        (served >= request).then(|| self.timeline.ticket(seq))
    }

    #[inline]
    pub(crate) fn is_marker_wanted(&self, turn: &Turn) -> bool {
        self.markers_wanted.load(SeqCst) > turn.marked
    }

    /// Runs `query`, which says whether the stream is idle. If it is, that serves the requests so far.
    pub(super) fn query(
        &self,
        turn: &mut Turn,
        query: impl FnOnce() -> Result<bool>,
    ) -> Result<bool> {
        let wanted = self.markers_wanted.load(SeqCst);
        let idle = query()?;
        if idle {
            let last = self.timeline.published();
            self.timeline.finish(last);
            (turn.marked, *self.last_marker.lock()) = (wanted, (wanted, last));
        }
        Ok(idle)
    }

    /// Serves the requests so far. The context must be current, and the stream in no capture.
    #[cold]
    pub(super) fn mark_for_waiters(&self, pen: &mut Pen, marked: &mut u64) -> Result<()> {
        *marked = self.markers_wanted.load(SeqCst);
        let mut decision = Decision::default();
        // An operation without claims is never refused.
        pen.submit(&LEDGER, &Operation::default(), &mut decision, |_| Ok(())).unwrap_or(Ok(()))?;
        *self.last_marker.lock() = (*marked, decision.seq);
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn is_for_this_thread(&self) -> bool {
        let (.., thread) = self.identity;
        likely(thread.is_none()) || thread == Some(thread::id())
    }

    #[inline]
    pub(crate) fn check_thread(&self) -> Result<()> {
        if !self.is_for_this_thread() {
            return Err(Error::new(
                ErrorKind::WrongThread,
                "this is another thread's per-thread stream; borrow this thread's own",
            ));
        }
        Ok(())
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        if os::is_forked() {
            return;
        }
        if self.is_exposed() {
            let mut exposed = EXPOSED.lock();
            // The raw stream may have been borrowed again since the last handle went.
            if exposed.get(&self.identity).is_some_and(|lane| lane.strong_count() == 0) {
                exposed.remove(&self.identity);
            }
        }
        let last = self.timeline.latest();
        let lane = self.timeline.lane;
        if last.is_finished() {
            return LEDGER.lock().close_lane(lane);
        }
        // Work that a fault ended stays unfinished to those who hold a ticket for it.
        let close = move |_| LEDGER.lock().close_lane(lane);
        monitor::after(smallvec![last], move |outcome| match outcome {
            Ok(()) => close(outcome),
            // It stands in for what it was to wait for, which in another context may run on.
            Err(_) => monitor::after(busy_on(|_| true), close),
        });
    }
}

/// Whether `raw` names a default stream of whichever context is current.
pub(crate) fn is_default(raw: CUstream) -> bool {
    raw.is_null() || raw == sys::CU_STREAM_LEGACY || raw == sys::CU_STREAM_PER_THREAD
}
