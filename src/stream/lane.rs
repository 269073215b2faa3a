//! The state of one stream, shared by all the handles to it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use smallvec::smallvec;

use super::queue::{DriverQueue, LEDGER, Pen};
use super::raw::{Handle, RawStream, Shape};
use crate::background::monitor;
use crate::context::Core;
use crate::error::{Error, ErrorKind, Result};
use crate::graph::Recording;
use crate::hint::likely;
use crate::label::Label;
use crate::order::{Role, Timeline};
use crate::sync::{HotMutex, Mutex};
use crate::sys::{self, CUstream};
use crate::{inspect, os, thread};

/// Lanes whose raw stream the user knows, so that borrowing one gives the same lane again.
static EXPOSED: Mutex<Vec<Weak<Lane>>> = Mutex::new(Vec::new());

/// Held while an operation is being queued.
pub(crate) struct Turn {
    pub(crate) pen: Pen,
    /// While the stream is in a capture of ours: the capture, and our pen in its own ledger.
    pub(crate) capture: Option<(Arc<Recording>, Pen)>,
    /// Scopes and transfers that have begun and not ended.
    pub(crate) open: usize,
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
    /// The thread that a per-thread stream belongs to.
    thread: Option<u64>,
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
            let mut owner = std::ptr::null_mut();
            // SAFETY: the caller vouches for the stream, and the pointer is to a live local.
            gpu.check(unsafe { gpu.cuStreamGetCtx(handle.0, &mut owner) })?;
            if owner != core.raw {
                return Err(inspect::mismatch("the stream", owner, "this is", core.raw));
            }
            // SAFETY: as above.
            gpu.check(unsafe { gpu.cuStreamGetFlags(handle.0, &mut flags) })?;
        }

        let mut exposed = EXPOSED.lock();
        let same = |lane: &Arc<Self>| {
            let queue = &lane.timeline.queue;
            Arc::ptr_eq(&queue.core, core) && queue.handle == handle && lane.is_for_this_thread()
        };
        if let Some(lane) = exposed.iter().filter_map(Weak::upgrade).find(same) {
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
            turn: HotMutex::new(Turn { pen, capture: None, open: 0 }),
            not_capturing: Mutex::new(()),
            role,
            exposed: AtomicBool::new(false),
            thread: (handle.0 == sys::CU_STREAM_PER_THREAD).then(thread::id),
            _owned: owned,
        })
    }

    pub(super) fn expose(self: &Arc<Self>) {
        if !self.is_exposed() && !os::is_forked() {
            self.join(&mut EXPOSED.lock());
        }
    }

    fn join(self: &Arc<Self>, exposed: &mut Vec<Weak<Self>>) {
        exposed.retain(|lane| lane.strong_count() > 0);
        exposed.push(Arc::downgrade(self));
        self.exposed.store(true, Relaxed);
    }

    #[inline]
    pub(crate) fn is_exposed(&self) -> bool {
        self.exposed.load(Relaxed)
    }

    #[inline(always)]
    pub(crate) fn is_for_this_thread(&self) -> bool {
        likely(self.thread.is_none()) || self.thread == Some(thread::id())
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
            Err(_) => {
                let awaited = LEDGER.lock().before_last_of(lane);
                monitor::after(awaited, close);
            }
        });
    }
}

/// Whether `raw` names a default stream of whichever context is current.
pub(crate) fn is_default(raw: CUstream) -> bool {
    raw.is_null() || raw == sys::CU_STREAM_LEGACY || raw == sys::CU_STREAM_PER_THREAD
}
