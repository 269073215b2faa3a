//! Raw streams, pooled for each context.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::background::reaper;
use crate::context::{Core, Entered};
use crate::error::Result;
use crate::os;
use crate::sync::Mutex;
use crate::sys::{self, CUstream, Driver};

const POOL_LIMIT: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Handle(pub(crate) CUstream);

// SAFETY: the driver lets any thread use a stream.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Shape {
    pub(crate) blocking: bool,
    pub(crate) priority: i32,
}

/// Released streams, oldest first. They may still have work.
#[derive(Default)]
pub(crate) struct StreamPool(Mutex<VecDeque<(Shape, Handle)>>);

impl StreamPool {
    /// The pool's context must be alive and current.
    pub(crate) fn destroy(mut self, driver: &Driver) {
        for (_, handle) in self.0.get_mut() {
            // SAFETY: the stream is ours, and no handle to it is left.
            unsafe { driver.cuStreamDestroy_v2(handle.0) };
        }
    }

    /// Only an idle stream is reused: on a busy one, new work would wait for a stranger's.
    fn take(&self, gpu: &Entered, shape: Shape) -> Option<Handle> {
        let candidates = self.0.lock().iter().filter(|(pooled, _)| *pooled == shape).count();
        for _ in 0..candidates {
            let (_, handle) = {
                let mut pool = self.0.lock();
                let index = pool.iter().position(|(pooled, _)| *pooled == shape)?;
                pool.remove(index)?
            };
            // SAFETY: the stream is ours and live.
            let is_idle = || unsafe { gpu.cuStreamQuery(handle.0) } == sys::CUDA_SUCCESS;
            if matches!(is_capturing(gpu.core, handle.0), Ok(false)) && is_idle() {
                return Some(handle);
            }
            self.0.lock().push_back((shape, handle));
        }
        None
    }
}

/// A stream of ours, which goes back to the pool when dropped.
pub(crate) struct RawStream {
    core: Arc<Core>,
    shape: Shape,
    pub(crate) handle: Handle,
}

impl RawStream {
    pub(crate) fn new(core: &Arc<Core>, shape: Shape) -> Result<Self> {
        let gpu = core.enter()?;
        let handle = match core.streams.take(&gpu, shape) {
            Some(handle) => handle,
            None => {
                let flags = if shape.blocking {
                    sys::CU_STREAM_DEFAULT
                } else {
                    sys::CU_STREAM_NON_BLOCKING
                };
                let mut raw = std::ptr::null_mut();
                // SAFETY: the pointer is to a live local.
                gpu.check(unsafe {
                    gpu.cuStreamCreateWithPriority(&mut raw, flags, shape.priority)
                })?;
                Handle(raw)
            }
        };
        Ok(Self { core: core.clone(), shape, handle })
    }
}

impl Drop for RawStream {
    fn drop(&mut self) {
        if os::is_forked() {
            return;
        }
        let mut pool = self.core.streams.0.lock();
        pool.push_back((self.shape, self.handle));
        if pool.len() > POOL_LIMIT
            && let Some((_, oldest)) = pool.pop_front()
        {
            let core = self.core.clone();
            reaper::soon(core.serial(), move || {
                let oldest = oldest;
                // SAFETY: the stream is ours, and the driver lets its work finish.
                core.release("destroy a stream", |gpu| unsafe { gpu.cuStreamDestroy_v2(oldest.0) });
            });
        }
    }
}

/// Asking this never harms a capture, whereas a query would. The context must be current.
#[inline]
pub(crate) fn is_capturing(core: &Core, stream: CUstream) -> Result<bool> {
    let mut status = sys::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: callers pass a live stream, and the pointer is to a live local.
    core.check(unsafe { core.driver.cuStreamIsCapturing(stream, &mut status) })?;
    Ok(status != sys::CU_STREAM_CAPTURE_STATUS_NONE)
}
