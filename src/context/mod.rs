//! Contexts: the primary one by default, borrowed, or separate on request.

pub(crate) mod binding;
mod core;
mod current;
mod registry;

use std::sync::Arc;

use once_cell::sync::OnceCell;

use self::binding::{Binding, Ownership};
pub(crate) use self::core::{Core, Entered};
pub(crate) use self::current::Current;
use crate::background::reaper;
use crate::background::sweep::Sweep;
use crate::call::Call;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::label::labelled;
use crate::memory::{Builtins, Pools};
use crate::stream::{Lane, Stream};
use crate::sys::CUcontext;
use crate::transfer::Staging;
use crate::wait::Wait;
use crate::{check, os, trace};

/// A driver context, with the pools and staging memory that curail keeps in it.
///
/// Opening the same context twice gives the same `Context`. Clones share it, any thread may use
/// it, and streams and buffers keep it alive. No call leaves it current.
///
/// ```no_run
/// let context = curail::Context::primary(0)?;
/// let stream = curail::Stream::new(&context)?;
/// # Ok::<(), curail::Error>(())
/// ```
#[derive(Clone)]
pub struct Context(Arc<Shared>);

/// What is in here holds the [`Core`] and never the `Context`, so there is no cycle.
pub(crate) struct Shared {
    core: Arc<Core>,
    pools: Pools,
    staging: Staging,
    /// `None` if the driver could not load them.
    builtins: Option<Builtins>,
    /// Zeroes new buffers and prefetches to the host.
    chores: OnceCell<Arc<Lane>>,
    /// Only ever attaches memory to the host, so waiting for it never means waiting for a kernel.
    attacher: OnceCell<Arc<Lane>>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        trace::context_closes(&self.core);
    }
}

labelled!(Context, 0.core.label);

impl Context {
    /// The device's primary context: the one that the runtime API and most libraries use.
    ///
    /// Opening a context for the first time blocks while the driver starts it and loads curail's
    /// copy kernels, which waits for kernels that are running.
    pub fn primary(device: usize) -> Result<Self> {
        Call::new("open the primary context").run(|_| registry::primary(Device::get(device)?, None))
    }

    /// The primary context, with these `CU_CTX_*` flags. FFmpeg shares it only if they are exactly
    /// [`CU_CTX_SCHED_BLOCKING_SYNC`](crate::sys::CU_CTX_SCHED_BLOCKING_SYNC).
    ///
    /// # Errors
    /// [`ErrorKind::WrongContext`], naming both sets, if it is active with other flags.
    pub fn primary_with_flags(device: usize, flags: u32) -> Result<Self> {
        Call::new("open the primary context")
            .run(|_| registry::primary(Device::get(device)?, Some(flags)))
    }

    /// A new context with these `CU_CTX_*` flags. Kernels of two contexts never run together and
    /// each context costs hundreds of megabytes, so this is rarely what is wanted. Blocks while the
    /// driver starts it.
    pub fn separate(device: usize, flags: u32) -> Result<Self> {
        Call::new("create a context").run(|_| registry::separate(Device::get(device)?, flags))
    }

    /// Someone else's context, which curail never destroys. A primary context is retained. A green
    /// context, from `cuCtxFromGreenCtx`, shares buffers and kernels with the primary one.
    /// Blocks as [`primary`](Self::primary) does.
    ///
    /// # Safety
    /// `raw` must be a live context. Unless it is a primary one, it must not be destroyed while
    /// curail has objects or releases pending in it: [`close`](Self::close) waits for that.
    pub unsafe fn borrow(raw: CUcontext) -> Result<Self> {
        Call::new("borrow a context").run(|_| {
            if raw.is_null() {
                return Err(Error::invalid("the context is NULL; is none current on this thread?"));
            }
            registry::borrow(raw)
        })
    }

    /// The driver's handle, which stays curail's.
    pub fn as_raw(&self) -> CUcontext {
        self.core().raw
    }

    /// The context's GPU.
    pub fn device(&self) -> Device {
        self.core().device
    }

    /// Whether this is its device's primary context.
    pub fn is_primary(&self) -> bool {
        self.core().ownership == Ownership::Primary
    }

    /// Whether curail's own copy kernels are loaded. They are not if the driver cannot compile PTX.
    /// Everything works without them, but batches and wide fills are slower, and the driver blocks
    /// in a copy between two pinned buffers, or of managed memory that prefers the host.
    pub fn has_copy_kernels(&self) -> bool {
        self.0.builtins.is_some()
    }

    /// Runs `calls` with this context current, and then restores the thread's own.
    pub fn with_current<R>(&self, calls: impl FnOnce() -> R) -> Result<R> {
        let _current = self.make_current()?;
        Ok(calls())
    }

    /// Asks the driver whether the context still works. Never waits for work.
    ///
    /// # Errors
    /// [`ErrorKind::Fatal`] with the first fault, or [`ErrorKind::ContextLost`] after a reset.
    pub fn check_health(&self) -> Result<()> {
        Call::new("use the context")
            .on(&self.core().label, |_| self.attacher()?.query().map(|_| ()))
    }

    /// The oldest error that arose in the background, as in a deferred release, named for its
    /// source. No other call ever returns these. The queue keeps the first 64.
    pub fn take_error(&self) -> Option<Error> {
        if os::is_forked() { None } else { self.core().take_error() }
    }

    /// Releases this handle, and waits until all that curail made in the context is gone. Dropping
    /// does the same in the background, except that cached memory stays in a borrowed context that
    /// is not a primary one. Call this before you destroy such a context.
    ///
    /// Call it before a device reset too. A reset is noticed afterwards, but nothing can keep it
    /// apart from a release in the background.
    ///
    /// # Errors
    /// [`ErrorKind::Busy`] or [`ErrorKind::Timeout`] if other handles, streams or buffers keep the
    /// context alive, or released buffers are still in flight, when the wait ends.
    pub fn close(self, wait: impl Into<Wait>) -> Result<()> {
        Call::new("close the context").run(|_| {
            let (serial, remains) = (self.core().serial(), Arc::downgrade(&self.core().remains));
            let (device, wait) = (self.device(), wait.into());
            drop((registry::unpark(&self), self));
            let closed = wait.start().until(|| {
                // At exit our threads have stopped, and what is left goes with the process.
                if os::is_exiting() {
                    return Ok(true);
                }
                // A free lasts as long as anyone's kernels do, so a wait with a limit leaves it to
                // the reaper. A try has no time for that, and frees if we know of no kernel.
                if Sweep::of_contexts(|core| core.serial() == serial).is_idle() {
                    let is_quiet = || Sweep::of_contexts(|core| core.device == device).is_idle();
                    if wait.is_endless() || wait.is_try() && is_quiet() || !reaper::hurry(serial) {
                        reaper::run_now(serial);
                    }
                }
                Ok(remains.strong_count() == 0)
            });
            closed.map_err(|e| {
                e.if_out_of_time("its objects or its work are still alive; release them first")
            })
        })
    }

    fn start(binding: Binding) -> Result<Self> {
        static SETTINGS: std::sync::Once = std::sync::Once::new();
        SETTINGS.call_once(|| {
            check::start_if_asked();
            trace::start_if_asked();
        });
        let core = Core::new(binding)?;
        // Loading a module waits for running kernels, so a later copy must not have to.
        let builtins = match Builtins::load(&core) {
            Err(error) if matches!(error.kind(), ErrorKind::Fatal | ErrorKind::ContextLost) => {
                return Err(error);
            }
            loaded => loaded.ok(),
        };
        Ok(Self(Arc::new(Shared {
            pools: Pools::new(&core)?,
            staging: Staging::new(&core),
            builtins,
            chores: OnceCell::new(),
            attacher: OnceCell::new(),
            core,
        })))
    }

    /// Every context that is open.
    pub(crate) fn all() -> Vec<Self> {
        registry::all()
    }

    pub(crate) fn make_current(&self) -> Result<Current> {
        Call::new("make the context current").on(&self.core().label, |_| Current::new(self.core()))
    }

    #[inline]
    pub(crate) fn core(&self) -> &Arc<Core> {
        &self.0.core
    }

    pub(crate) fn pools(&self) -> &Pools {
        &self.0.pools
    }

    pub(crate) fn staging(&self) -> &Staging {
        &self.0.staging
    }

    pub(crate) fn builtins(&self) -> Option<&Builtins> {
        self.0.builtins.as_ref()
    }

    pub(crate) fn chores(&self) -> Result<Stream> {
        self.service(&self.0.chores, "curail chores")
    }

    pub(crate) fn attacher(&self) -> Result<Stream> {
        self.service(&self.0.attacher, "curail attach")
    }

    fn service(&self, cell: &OnceCell<Arc<Lane>>, label: &str) -> Result<Stream> {
        let lane = cell.get_or_try_init(|| Lane::for_service(self.core(), label))?;
        Ok(Stream::over(self, lane.clone()))
    }
}

impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Context {}
