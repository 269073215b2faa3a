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

impl Context {
    /// An event that follows all the work. A driver before CUDA 12.5 has no such event, so there this
    /// waits for the work instead.
    pub(super) fn record_all_work(&self) -> Result<Option<RawEvent>> {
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
}

pub(super) fn capture_is_open() -> Error {
    let detail = "that would break the capture which is open there; wait for a stream or a buffer";
    Error::new(ErrorKind::Capture, detail)
}
