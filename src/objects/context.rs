//! Contexts: the primary one by default, borrowed, or separate on request.

use std::ops::RangeInclusive;
use std::sync::Arc;

use once_cell::sync::OnceCell;

use super::copy_kernels::CopyKernels;
use super::registry;
use super::stream::Stream;
use super::stream_state::StreamState;
use crate::base::call::Call;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::label::labelled;
use crate::base::os;
use crate::base::wait::Wait;
use crate::diagnostics::trace::timing;
use crate::diagnostics::{check, nvtx, trace};
use crate::driver::context::ContextCore;
use crate::driver::current::Current;
use crate::driver::device::Device;
use crate::driver::raw_context::{ContextOwnership, RawContext};
use crate::driver::reaper;
use crate::driver::sys::CUcontext;
use crate::memory::pool::Pools;
use crate::memory::staging::{Direction, Staging};
use crate::schedule::deferred;
use crate::schedule::outstanding::Outstanding;
use crate::schedule::poll::PolledWork;

/// A CUDA context, with the memory pools and the pinned staging memory that curail keeps in it.
///
/// Opening the same CUDA context twice gives the same `Context`. Clones refer to the same context,
/// and any thread may use them. Streams and buffers keep their context alive. curail makes the
/// context current only for the duration of a call, and then restores the thread's previous
/// context.
///
/// ```no_run
/// let context = curail::Context::primary(0)?;
/// let stream = curail::Stream::new(&context)?;
/// # Ok::<(), curail::Error>(())
/// ```
#[derive(Clone)]
pub struct Context(pub(super) Arc<SharedContext>);

/// Its parts refer to the [`ContextCore`] and never to the `Context`, so there is no cycle.
pub(crate) struct SharedContext {
    core: Arc<ContextCore>,
    pools: Pools,
    staging: Arc<Staging>,
    /// `None` if the driver could not load them.
    copy_kernels: Option<CopyKernels>,
    /// The stream that zeroes new buffers, and prefetches to the host.
    internal_stream: OnceCell<Arc<StreamState>>,
    /// The stream that attaches memory to the host. It has no other work, so waiting for it never
    /// means waiting for a kernel.
    attach_stream: OnceCell<Arc<StreamState>>,
    /// The stream on which asynchronous transfers cross the link, for each direction.
    link_streams: [OnceCell<Arc<StreamState>>; 2],
    /// The stream for handovers to and from other APIs that no call has named a stream for.
    handover_stream: OnceCell<Arc<StreamState>>,
    /// The pending downloads of all its streams.
    downloads: Arc<Outstanding>,
}

impl Drop for SharedContext {
    fn drop(&mut self) {
        timing::context_closes(&self.core);
        deferred::end_loans_in(&self.core);
    }
}

labelled!(Context, 0.core.label);

impl Context {
    /// Opens the primary context of the GPU with the ordinal `device`. This is the context that the
    /// runtime API and most libraries use.
    ///
    /// The first time that a context is opened, the call blocks while the driver starts the context
    /// and loads curail's copy kernels. Loading them waits for running kernels to finish.
    pub fn primary(device: usize) -> Result<Self> {
        Call::new("open the primary context").run(|_| registry::primary(Device::get(device)?, None))
    }

    /// Opens a GPU's primary context as [`primary`](Self::primary) does, and requires the context
    /// to have these `CU_CTX_*` flags. FFmpeg can share the primary context only if the flags are
    /// exactly [`CU_CTX_SCHED_BLOCKING_SYNC`](crate::sys::CU_CTX_SCHED_BLOCKING_SYNC).
    ///
    /// # Errors
    /// [`ErrorKind::WrongContext`] if the context is already active with other flags. The message
    /// lists both sets of flags.
    pub fn primary_with_flags(device: usize, flags: u32) -> Result<Self> {
        Call::new("open the primary context")
            .run(|_| registry::primary(Device::get(device)?, Some(flags)))
    }

    /// Creates a new context with these `CU_CTX_*` flags, separate from the primary context. Blocks
    /// while the driver starts the context.
    ///
    /// You rarely want this: kernels of two contexts never run concurrently, and each context costs
    /// hundreds of megabytes.
    pub fn separate(device: usize, flags: u32) -> Result<Self> {
        Call::new("create a context").run(|_| registry::separate(Device::get(device)?, flags))
    }

    /// Opens a context that someone else owns. curail never destroys it. Blocks as
    /// [`primary`](Self::primary) does.
    ///
    /// If `raw` is a primary context, curail retains it. A green context, from `cuCtxFromGreenCtx`,
    /// shares buffers and kernels with the primary context.
    ///
    /// # Safety
    /// `raw` must be a live context. Unless it is a primary context, it must outlive everything
    /// that curail has created in it, including dropped objects that curail has not freed yet. So
    /// call [`close`](Self::close), which waits for those, before you destroy the context.
    pub unsafe fn borrow(raw: CUcontext) -> Result<Self> {
        Call::new("borrow a context").run(|_| {
            if raw.is_null() {
                return Err(Error::invalid("the context is NULL; is none current on this thread?"));
            }
            // SAFETY: the caller's promise.
            unsafe { registry::borrow(raw) }
        })
    }

    /// The driver's `CUcontext`, valid while this `Context` lives. Do not destroy it.
    pub fn as_raw(&self) -> CUcontext {
        self.core().raw
    }

    /// The context's GPU.
    pub fn device(&self) -> Device {
        self.core().device
    }

    /// Whether this is its device's primary context.
    pub fn is_primary(&self) -> bool {
        self.core().ownership == ContextOwnership::Primary
    }

    /// Whether curail's own copy kernels are loaded. They are missing if the driver cannot compile
    /// PTX.
    ///
    /// Everything still works without them, but batched transfers are slower, and so are fills with
    /// values wider than 4 bytes. The driver then also blocks in a copy between two pinned buffers,
    /// and in a copy of managed memory whose preferred location is the host.
    pub fn has_copy_kernels(&self) -> bool {
        self.0.copy_kernels.is_some()
    }

    /// The range of priorities that streams can have. The range starts at the most urgent priority,
    /// which is the lowest number.
    pub fn priority_range(&self) -> Result<RangeInclusive<i32>> {
        Call::new("read the priority range").on(&self.core().label, |_| {
            let (gpu, mut least, mut greatest) = (self.core().enter()?, 0, 0);
            // SAFETY: the pointers are to live locals.
            gpu.check(unsafe { gpu.cuCtxGetStreamPriorityRange(&mut least, &mut greatest) })?;
            Ok(greatest..=least)
        })
    }

    /// Runs `calls` with this context current, and then restores the thread's previous context.
    pub fn with_current<R>(&self, calls: impl FnOnce() -> R) -> Result<R> {
        let _current = self.make_current()?;
        Ok(calls())
    }

    /// Removes the oldest error from the context's queue of background errors, such as the failure
    /// of a deferred free. Returns `None` if the queue is empty.
    ///
    /// The message names the operation that failed. No other call ever returns these errors. The
    /// queue holds 64 errors, and drops new ones while it is full.
    pub fn take_error(&self) -> Option<Error> {
        if os::threads_are_gone() { None } else { self.core().take_error() }
    }

    /// Releases this handle, and blocks until everything that curail created in the context has
    /// been freed, for as long as `wait` allows.
    ///
    /// Dropping the last handle frees the same things in the background, with one exception: in a
    /// borrowed context that is not a primary context, cached memory stays allocated. So call
    /// `close` before you destroy such a context.
    ///
    /// Also call `close` before a device reset, such as `cudaDeviceReset`. curail detects a reset
    /// after it has happened, but cannot stop a reset from racing with a free that is running in
    /// the background.
    ///
    /// # Errors
    /// [`ErrorKind::Timeout`], or [`ErrorKind::Busy`] with [`Wait::TRY`], if the context is still
    /// in use when the wait ends. That happens if other handles, streams or buffers keep the
    /// context alive, or if work on dropped buffers is still in flight.
    pub fn close(self, wait: impl Into<Wait>) -> Result<()> {
        Call::new("close the context").run(|_| {
            let (owner, liveness) =
                (self.core().job_owner(), Arc::downgrade(&self.core().liveness));
            let (device, wait) = (self.device(), wait.into());
            drop((registry::unpark(&self), self));
            let closed = wait.start().until(|| {
                // At exit our threads have stopped, and what is left goes with the process.
                if os::is_exiting() {
                    return Ok(true);
                }
                // A free lasts as long as anyone's kernels do, so a wait with a limit leaves it to
                // the reaper. A try cannot wait for the reaper, so it frees if it knows of no kernel.
                if PolledWork::of_contexts(|core| core.job_owner() == owner).is_idle() {
                    let is_quiet =
                        || PolledWork::of_contexts(|core| core.device == device).is_idle();
                    if wait.is_endless() || wait.is_try() && is_quiet() || !reaper::is_started() {
                        deferred::run_now(|other| other == owner);
                    } else {
                        deferred::hurry(|other| other == owner);
                    }
                }
                Ok(liveness.strong_count() == 0)
            });
            closed.map_err(|e| {
                e.if_out_of_time("its objects or its work are still alive; release them first")
            })
        })
    }

    pub(super) fn start(raw_context: RawContext) -> Result<Self> {
        static SETTINGS: std::sync::Once = std::sync::Once::new();
        SETTINGS.call_once(|| {
            check::start_if_asked();
            nvtx::start_if_asked();
            trace::start_if_asked();
        });
        let core = ContextCore::new(raw_context)?;
        // Loading a module waits for running kernels, so a later copy must not have to.
        let copy_kernels = match CopyKernels::load(&core) {
            Err(error) if matches!(error.kind(), ErrorKind::Fatal | ErrorKind::ContextLost) => {
                return Err(error);
            }
            loaded => loaded.ok(),
        };
        Ok(Self(Arc::new(SharedContext {
            pools: Pools::new(&core)?,
            staging: Staging::new(&core),
            copy_kernels,
            internal_stream: OnceCell::new(),
            attach_stream: OnceCell::new(),
            handover_stream: OnceCell::new(),
            downloads: Arc::default(),
            link_streams: Default::default(),
            core,
        })))
    }

    pub(crate) fn make_current(&self) -> Result<Current> {
        Call::new("make the context current").on(&self.core().label, |_| Current::new(self.core()))
    }

    #[inline]
    pub(crate) fn core(&self) -> &Arc<ContextCore> {
        &self.0.core
    }

    pub(crate) fn pools(&self) -> &Pools {
        &self.0.pools
    }

    pub(crate) fn staging(&self) -> &Staging {
        &self.0.staging
    }

    pub(crate) fn copy_kernels(&self) -> Option<&CopyKernels> {
        self.0.copy_kernels.as_ref()
    }

    pub(crate) fn internal_stream(&self) -> Result<Stream> {
        self.own_stream(&self.0.internal_stream, "curail internal")
    }

    pub(crate) fn attach_stream(&self) -> Result<Stream> {
        self.own_stream(&self.0.attach_stream, "curail attach")
    }

    pub(crate) fn handover_stream(&self) -> Result<Stream> {
        self.own_stream(&self.0.handover_stream, "curail handover")
    }

    pub(crate) fn link_stream(&self, direction: Direction) -> Result<Stream> {
        let label = if direction == Direction::Up { "curail upload" } else { "curail download" };
        self.own_stream(&self.0.link_streams[direction as usize], label)
    }

    pub(crate) fn is_link_stream(&self, stream: &Stream) -> bool {
        self.0
            .link_streams
            .iter()
            .filter_map(OnceCell::get)
            .any(|link| Arc::ptr_eq(link, &stream.state))
    }

    pub(crate) fn downloads(&self) -> &Arc<Outstanding> {
        &self.0.downloads
    }

    fn own_stream(&self, cell: &OnceCell<Arc<StreamState>>, label: &str) -> Result<Stream> {
        let state =
            cell.get_or_try_init(|| StreamState::labelled_for_library(self.core(), label))?;
        Ok(Stream::over(self, state.clone()))
    }
}

impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Context {}
