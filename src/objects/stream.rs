//! Streams: queues of work that run in order, and beside each other.

use std::sync::Arc;

use super::context::Context;
use super::stream_state::StreamState;
use crate::base::call::Call;
use crate::base::error::Result;
use crate::base::label::labelled;
use crate::diagnostics::trace::timing;
use crate::diagnostics::trace::timing::HostActivity;
use crate::driver::context::ContextCore;
use crate::driver::context::Entered;
use crate::driver::stream::StreamShape;
use crate::driver::stream::is_capturing;
use crate::driver::sys::CUstream;
use crate::schedule::backend::DriverStream;

/// How to make a [`Stream`].
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct StreamOptions {
    priority: i32,
    blocking: bool,
}

impl StreamOptions {
    /// A non-blocking stream of normal priority.
    pub fn new() -> Self {
        Self::default()
    }

    /// As in CUDA, lower numbers run first: 0 is normal, and -1 more urgent. The driver clamps
    /// it to the [context's range](Context::priority_range).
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
/// full, by another thread's upload or download of the same bytes, and under a
/// [busy timeout](crate::Buffer::set_busy_timeout) by its scope or map.
#[derive(Clone)]
pub struct Stream {
    pub(crate) state: Arc<StreamState>,
    context: Context,
}

labelled!(Stream, state.progress.backend.label);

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
            let _span = timing::host_span(HostActivity::CreateStream, call);
            let shape = StreamShape { blocking: options.blocking, priority: options.priority };
            Ok(Self::over(context, StreamState::create(context.core(), shape)?))
        })
    }

    /// Someone else's stream, which curail never destroys. Null or
    /// [`CU_STREAM_LEGACY`](crate::sys::CU_STREAM_LEGACY) is the legacy default stream, and
    /// [`CU_STREAM_PER_THREAD`](crate::sys::CU_STREAM_PER_THREAD) the calling thread's own. That
    /// one is bound to its thread: using it on another gives
    /// [`WrongThread`](crate::ErrorKind::WrongThread). The stream of a green context may be borrowed
    /// into the primary one.
    ///
    /// While its owner captures it, launches, copies, fills and scopes join that graph if all their
    /// buffers are under the [manual policy](crate::Policy::Manual). The graph keeps them alive, and
    /// you order its replays. Other work gets [`Capture`](crate::ErrorKind::Capture).
    ///
    /// # Errors
    /// [`WrongContext`](crate::ErrorKind::WrongContext), naming both, if the stream belongs to another context.
    ///
    /// # Safety
    /// `raw` must stay alive until every clone of the result is dropped. It may have work then.
    pub unsafe fn borrow(context: &Context, raw: CUstream) -> Result<Self> {
        Call::new("borrow a stream").run(|_| {
            // SAFETY: the caller's promise.
            Ok(Self::over(context, unsafe { StreamState::borrow(context.core(), raw) }?))
        })
    }

    /// The driver's handle, valid while this `Stream` lives. Declare the work that you queue on it
    /// with [`scope`](Self::scope).
    pub fn as_raw(&self) -> CUstream {
        self.state.expose();
        self.backend().handle.0
    }

    /// The stream's context.
    pub fn context(&self) -> &Context {
        &self.context
    }

    pub(crate) fn over(context: &Context, state: Arc<StreamState>) -> Self {
        Self { state, context: context.clone() }
    }

    /// Runs the body of a public method, and names the stream in its errors.
    #[inline(always)]
    pub(crate) fn call<T>(&self, call: Call, body: impl FnOnce(Call) -> Result<T>) -> Result<T> {
        call.on(&self.backend().label, body)
    }

    /// Whether anyone is capturing the stream, curail or its owner.
    #[inline]
    pub(crate) fn is_capturing(&self, gpu: &Entered) -> Result<bool> {
        // SAFETY: the handle keeps the stream alive.
        unsafe { is_capturing(gpu.core, self.backend().handle.0) }
    }

    /// The same, for a caller that has not entered the context.
    pub(crate) fn is_in_any_capture(&self) -> Result<bool> {
        let is_ours = self.state.submit.lock().capture.is_some();
        Ok(is_ours || self.state.is_exposed() && self.is_capturing(&self.core().enter()?)?)
    }

    #[inline]
    pub(crate) fn backend(&self) -> &DriverStream {
        &self.state.progress.backend
    }

    #[inline]
    pub(crate) fn core(&self) -> &Arc<ContextCore> {
        &self.backend().core
    }
}
