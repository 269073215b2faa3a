//! Streams: queues of work that run in order, and beside each other.

mod host_function;
mod lane;
mod open;
mod queue;
pub(crate) mod raw;
mod scope;
mod submit;
mod synchronize;

use std::sync::Arc;

pub(crate) use self::lane::{Lane, Turn, is_default};
pub(crate) use self::open::Open;
pub(crate) use self::queue::*;
#[cfg_attr(not(feature = "capi"), expect(unused_imports))]
pub(crate) use self::scope::Scope;
pub(crate) use self::submit::{Request, Target, Work};
use crate::call::Call;
use crate::context::{Context, Core};
use crate::error::Result;
use crate::event::Event;
use crate::label::labelled;
use crate::order::Queue;
use crate::sys::CUstream;
use crate::trace;

/// How to make a [`Stream`].
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct StreamOptions {
    priority: i32,
    blocking: bool,
}

impl StreamOptions {
    /// A non-blocking stream of ordinary priority.
    pub fn new() -> Self {
        Self::default()
    }

    /// As in CUDA, lower numbers run first: 0 is ordinary, and -1 more urgent. The driver clamps
    /// it to the device's range.
    pub fn priority(self, priority: i32) -> Self {
        Self { priority, ..self }
    }

    /// Whether the stream and the legacy default stream wait for each other.
    pub fn blocking(self, blocking: bool) -> Self {
        Self { blocking, ..self }
    }
}

/// A queue of GPU work.
///
/// Work on different streams runs together unless it touches the same bytes, and then in the order
/// of the calls. Clones share the stream, and any thread may use it. Dropping it lets its work
/// finish, and never blocks.
///
/// Calls that queue work do not wait for the GPU. They can be held up when the driver's queue is
/// full, and by another thread's upload or download of the same bytes.
#[derive(Clone)]
pub struct Stream {
    pub(crate) lane: Arc<Lane>,
    context: Context,
}

labelled!(Stream, lane.timeline.queue.label);

impl Stream {
    /// A non-blocking stream, from the context's pool if one is idle. Does not block.
    #[track_caller]
    pub fn new(context: &Context) -> Result<Self> {
        Self::with_options(context, StreamOptions::new())
    }

    /// The same, with options.
    #[track_caller]
    pub fn with_options(context: &Context, options: StreamOptions) -> Result<Self> {
        Call::new("create a stream").run(|call| {
            let _span = trace::host(trace::Activity::CreateStream, call);
            let shape = raw::Shape { blocking: options.blocking, priority: options.priority };
            Ok(Self::over(context, Lane::create(context.core(), shape)?))
        })
    }

    /// Someone else's stream, which curail never destroys. Null or
    /// [`CU_STREAM_LEGACY`](crate::sys::CU_STREAM_LEGACY) is the legacy default stream, and
    /// [`CU_STREAM_PER_THREAD`](crate::sys::CU_STREAM_PER_THREAD) the calling thread's own. That
    /// one is bound to its thread: using it on another gives
    /// [`WrongThread`](crate::ErrorKind::WrongThread). The stream of a green context may be borrowed
    /// into the primary one.
    ///
    /// # Errors
    /// [`WrongContext`](crate::ErrorKind::WrongContext), naming both, if the stream belongs to another context.
    ///
    /// # Safety
    /// `raw` must stay alive until every clone of the result is dropped. It may have work then.
    pub unsafe fn borrow(context: &Context, raw: CUstream) -> Result<Self> {
        Call::new("borrow a stream").run(|_| {
            // SAFETY: the caller's promise.
            Ok(Self::over(context, unsafe { Lane::borrow(context.core(), raw) }?))
        })
    }

    /// The driver's handle, valid while this `Stream` lives. Declare the work that you queue on it
    /// with [`scope`](Self::scope).
    pub fn as_raw(&self) -> CUstream {
        self.lane.expose();
        self.queue().handle.0
    }

    /// The stream's context.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Makes later work on this stream wait for `event`, which may be of another context.
    #[track_caller]
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        self.call(Call::new("wait for an event"), |call| {
            let is_captured = |ticket: &&Ticket| ticket.timeline.queue.is_captured();
            let recording = self.lane.turn.lock().capture.as_ref().map(|(of, _)| of.clone());
            if let (Some(recording), None) = (recording, event.ticket().filter(is_captured)) {
                recording.wait_at_replay(event);
                return Ok(());
            }
            self.submit(Request { after: event.ticket(), ..call.to(Work::Order) }, |_| {
                if event.ticket().is_some() { Ok(()) } else { self.queue().wait(event.marker()) }
            })
        })
    }

    /// Makes later work on this stream wait for all that is queued on `other` so far.
    #[track_caller]
    pub fn wait_stream(&self, other: &Stream) -> Result<()> {
        self.wait_event(&other.record()?)
    }

    pub(crate) fn over(context: &Context, lane: Arc<Lane>) -> Self {
        Self { lane, context: context.clone() }
    }

    /// Runs the body of a public method, and names the stream in its errors.
    #[inline]
    pub(crate) fn call<T>(&self, call: Call, body: impl FnOnce(Call) -> Result<T>) -> Result<T> {
        call.on(&self.queue().label, body)
    }

    #[inline]
    pub(crate) fn queue(&self) -> &DriverQueue {
        &self.lane.timeline.queue
    }

    #[inline]
    pub(crate) fn core(&self) -> &Arc<Core> {
        &self.queue().core
    }
}
