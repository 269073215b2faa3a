//! The state of one stream, shared by all the handles to it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};
use std::sync::{Arc, Weak};

use curail_analysis::StreamKind;
use smallvec::smallvec;

use super::recording::Recording;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::label::Label;
use crate::base::sync::{HotMutex, Mutex};
use crate::base::{os, thread};
use crate::diagnostics::check;
use crate::driver::context::{ContextCore, Entered};
use crate::driver::raw_context::parent_context;
use crate::driver::stream::{RawStream, StreamHandle, StreamShape, is_capturing, is_default};
use crate::driver::sys::CUstream;
use crate::driver::{inspect, sys};
use crate::schedule::backend::{DriverStream, Progress, Submitter, TRACKER, busy_on};
use crate::schedule::monitor;
use crate::schedule::outstanding::Outstanding;

/// The streams whose raw handle the user knows, so that borrowing that gives the same state again.
static EXPOSED: Mutex<BTreeMap<StreamKey, Exposed>> = Mutex::new(BTreeMap::new());

struct Exposed {
    state: Weak<StreamState>,
    core: Arc<ContextCore>,
}

/// The serial number of a context, the address of a raw stream, and a per-thread stream's thread.
type StreamKey = (u64, usize, Option<u64>);

fn key_of(core: &ContextCore, handle: StreamHandle) -> StreamKey {
    (
        core.serial(),
        handle.0.expose_provenance(),
        (handle.0 == sys::CU_STREAM_PER_THREAD).then(thread::id),
    )
}

/// Whether another library is capturing a blocking stream of the context, or one that curail has a handle to.
pub(crate) fn has_foreign_capture(gpu: &Entered) -> Result<bool> {
    // The driver answers this with an error while any blocking stream is being captured.
    // SAFETY: the legacy stream is always live.
    match unsafe { is_capturing(gpu.core, sys::CU_STREAM_LEGACY) } {
        Err(error) if error.kind() == ErrorKind::Capture => return Ok(true),
        answer => answer?,
    };
    for (&(_, address, _), Exposed { state, core }) in &*EXPOSED.lock() {
        let raw = std::ptr::with_exposed_provenance_mut(address);
        let is_live = core.parent == gpu.core.parent && state.strong_count() > 0 && !core.is_lost();
        // SAFETY: the stream outlives the drop of its last handle, and that drop takes the lock.
        if is_live && !is_default(raw) && unsafe { is_capturing(gpu.core, raw) }? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// What a thread has to itself while it queues an operation on the stream.
pub(crate) struct SubmitState {
    pub(crate) submitter: Submitter,
    /// While the stream is in a capture of ours: the capture, and the submitter for its own tracker.
    pub(crate) capture: Option<(Arc<Recording>, Submitter)>,
    /// How many scopes and transfers have begun and not ended.
    pub(crate) open_holds: usize,
    /// How many of the [`FenceRequests`] have been served.
    pub(crate) served: u64,
}

/// Lets a thread wait for the work that others have queued on a raw stream. That takes a fence after
/// the work, and recording one could block. So the waiter asks for it, and whichever thread next has
/// the stream's submit lock records it.
#[derive(Default)]
pub(crate) struct FenceRequests {
    made: AtomicU64,
    /// How many requests the last such fence has served, and its sequence number.
    last_answer: Mutex<(u64, u64)>,
}

impl FenceRequests {
    /// Returns the new request's number.
    pub(crate) fn add(&self) -> u64 {
        self.made.fetch_add(1, SeqCst) + 1
    }

    pub(crate) fn count(&self) -> u64 {
        self.made.load(SeqCst)
    }

    /// Says that operation `seq` comes after the work that the first `count` requests were for.
    pub(crate) fn answer(&self, state: &mut SubmitState, count: u64, seq: u64) {
        (state.served, *self.last_answer.lock()) = (count, (count, seq));
    }

    /// The sequence number of the fence for a request, if there is one yet.
    pub(crate) fn answer_to(&self, request: u64) -> Option<u64> {
        let (served, seq) = *self.last_answer.lock();
        (served >= request).then_some(seq)
    }
}

pub(crate) struct StreamState {
    pub(crate) progress: Arc<Progress>,
    /// The stream's submit lock.
    pub(crate) submit: HotMutex<SubmitState>,
    /// Locked while a capture begins, and while the stream is queried, which would break one. Unlike
    /// the submit lock, it is never held for long.
    pub(crate) not_capturing: Mutex<()>,
    /// Whether others may queue work on the stream, or capture it, without our knowing.
    exposed: AtomicBool,
    key: StreamKey,
    pub(crate) fence_requests: FenceRequests,
    /// The sequence number of the last copy that waited for no other stream.
    pub(crate) last_lone_copy: AtomicU64,
    pub(crate) downloads: Arc<Outstanding>,
    _owned: Option<RawStream>,
}

impl StreamState {
    pub(super) fn create(
        core: &Arc<ContextCore>,
        shape: StreamShape,
        is_in_set: bool,
    ) -> Result<Arc<Self>> {
        let owned = RawStream::new(core, shape)?;
        Ok(Self::open(core, owned.handle, shape.blocking, is_in_set, Some(owned)))
    }

    pub(crate) fn labelled_for_library(core: &Arc<ContextCore>, label: &str) -> Result<Arc<Self>> {
        Self::create(core, StreamShape::default(), false)
            .inspect(|state| state.progress.backend.label.set(label))
    }

    /// # Safety
    /// `raw` must be a live stream, or one of the default ones.
    pub(super) unsafe fn borrow(core: &Arc<ContextCore>, raw: CUstream) -> Result<Arc<Self>> {
        let handle = StreamHandle(if raw.is_null() { sys::CU_STREAM_LEGACY } else { raw });
        let gpu = core.enter()?;
        let mut flags = sys::CU_STREAM_DEFAULT;
        if !is_default(handle.0) {
            // SAFETY: the caller vouches for the stream.
            let owner = unsafe { parent_context(core.driver, handle.0) }?;
            if owner != core.parent {
                // SAFETY: both contexts have just been seen alive.
                return Err(unsafe { inspect::mismatch("the stream", owner, "this is", core.raw) });
            }
            // SAFETY: as above, and the pointer is to a live local.
            gpu.check(unsafe { gpu.cuStreamGetFlags(handle.0, &mut flags) })?;
        }

        let mut exposed = EXPOSED.lock();
        if let Some(state) = exposed.get(&key_of(core, handle)).and_then(|it| it.state.upgrade()) {
            return Ok(state);
        }
        let state = Self::open(core, handle, flags & sys::CU_STREAM_NON_BLOCKING == 0, false, None);
        state.list_in(&mut exposed);
        Ok(state)
    }

    fn open(
        core: &Arc<ContextCore>,
        handle: StreamHandle,
        blocking: bool,
        is_in_set: bool,
        owned: Option<RawStream>,
    ) -> Arc<Self> {
        let (kind, noun) = match blocking {
            _ if handle.0 == sys::CU_STREAM_LEGACY => (StreamKind::Legacy, "legacy stream"),
            true => (StreamKind::Blocking, "stream"),
            false => (StreamKind::NonBlocking, "stream"),
        };
        let label = Arc::new(Label::new(noun));
        let backend =
            DriverStream { core: core.clone(), handle, kind, label, is_in_set, capture: None };
        let submitter = TRACKER.lock().open_stream(backend);
        Arc::new(Self {
            progress: submitter.progress().clone(),
            submit: HotMutex::new(SubmitState {
                submitter,
                capture: None,
                open_holds: 0,
                served: 0,
            }),
            not_capturing: Mutex::new(()),
            exposed: AtomicBool::new(false),
            key: key_of(core, handle),
            fence_requests: FenceRequests::default(),
            last_lone_copy: AtomicU64::new(0),
            downloads: Arc::default(),
            _owned: owned,
        })
    }

    pub(crate) fn expose(self: &Arc<Self>) {
        if !self.is_exposed() && !os::threads_are_gone() {
            self.list_in(&mut EXPOSED.lock());
        }
    }

    fn list_in(self: &Arc<Self>, exposed: &mut BTreeMap<StreamKey, Exposed>) {
        let core = self.progress.backend.core.clone();
        exposed.insert(self.key, Exposed { state: Arc::downgrade(self), core });
        self.exposed.store(true, Relaxed);
    }

    #[inline]
    pub(crate) fn is_exposed(&self) -> bool {
        self.exposed.load(Relaxed)
    }

    #[inline]
    pub(crate) fn check_thread(&self) -> Result<()> {
        let (.., owner) = self.key;
        if owner.is_some_and(|owner| owner != thread::id()) {
            return Err(Error::new(
                ErrorKind::WrongThread,
                "this is another thread's per-thread stream; borrow this thread's own",
            ));
        }
        Ok(())
    }

    pub(crate) fn is_per_thread(&self) -> bool {
        let (.., owner) = self.key;
        owner.is_some()
    }
}

impl Drop for StreamState {
    fn drop(&mut self) {
        if os::threads_are_gone() {
            return;
        }
        if self.is_exposed() {
            let mut exposed = EXPOSED.lock();
            // The raw stream may have been borrowed again since the last handle went.
            if exposed.get(&self.key).is_some_and(|it| it.state.strong_count() == 0) {
                exposed.remove(&self.key);
            }
        }
        let (last, id) = (self.progress.latest(), self.progress.stream);
        let serial = self.progress.backend.label.serial();
        let close = move |_| {
            TRACKER.lock().close_stream(id);
            check::PROCESS.with(|check| check.close_stream(serial));
        };
        if last.is_finished() {
            return close(Ok(()));
        }
        monitor::after(smallvec![last], move |outcome| match outcome {
            Ok(()) => close(outcome),
            // Closing makes the stream's work count as finished, and with it all that it waited for.
            // After a fault, that may still be running in another context.
            Err(_) => monitor::after(busy_on(|_| true), close),
        });
    }
}
