//! Following all the work that anyone has queued in a context, without breaking a capture.
//!
//! `cuCtxRecordEvent` and `cuCtxSynchronize` invalidate every capture in the context, and the driver has
//! no call that says whether there is one. So each stream that curail can name is asked first.

use super::capture::is_any_open_in;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::thread;
use crate::driver::event::RawEvent;
use crate::driver::sys::FunctionId;
use crate::objects::context::Context;
use crate::objects::stream_state::has_foreign_capture;
use crate::schedule::external_waits;
use crate::schedule::stall::Stall;

impl Context {
    /// An event that follows all the work. A driver before CUDA 12.5 has no such event, so there this
    /// waits for the work instead.
    pub(crate) fn record_all_work(&self) -> Result<Option<RawEvent>> {
        let core = self.core();
        let (gpu, _no_new_captures) = (core.enter()?, core.no_new_captures.read());
        if is_any_open_in(core) || has_foreign_capture(&gpu)? {
            return Err(capture_is_open());
        }
        if !gpu.supports(FunctionId::cuCtxRecordEvent) {
            thread::refuse_waiting_in_callback()?;
            // SAFETY: it takes no arguments.
            return gpu.check(unsafe { gpu.cuCtxSynchronize() }).map(|()| None);
        }
        let event = RawEvent::new(core, false)?;
        // SAFETY: the context is alive, and the event is of it.
        gpu.check(unsafe { gpu.cuCtxRecordEvent(core.raw, event.handle()) })?;
        Ok(Some(event))
    }

    /// Waits for all the work by freeing a byte, and says whether it has. A capture survives that, but
    /// every thread's launches are held up meanwhile, so it is the last resort.
    pub(crate) fn wait_beside_capture(&self) -> bool {
        let mut has_waited = false;
        external_waits::run_unless_waiting(|| has_waited = self.free_a_byte().is_ok());
        has_waited
    }

    fn free_a_byte(&self) -> Result<()> {
        let (gpu, _stall, mut address) = (self.core().enter()?, Stall::begin(), 0);
        // SAFETY: the pointer is to a live local.
        gpu.check(unsafe { gpu.cuMemAlloc_v2(&mut address, 1) })?;
        // SAFETY: the byte has just been allocated.
        gpu.check(unsafe { gpu.cuMemFree_v2(address) })
    }
}

pub(super) fn capture_is_open() -> Error {
    let detail = "that would break the capture which is open there; wait for a stream or a buffer";
    Error::new(ErrorKind::Capture, detail)
}
