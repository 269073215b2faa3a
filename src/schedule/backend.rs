//! A real stream as the tracker sees it, and the process's one tracker.

use std::sync::Arc;

use curail_analysis::StreamKind;
use curail_order::{OpId, StreamBackend, Tracker};

use crate::base::error::{Error, Result};
use crate::base::label::Label;
use crate::base::thread;
use crate::base::wait::poll_until;
use crate::driver::context::ContextCore;
use crate::driver::event::RawEvent;
use crate::driver::stream::StreamHandle;

pub(crate) type SharedTracker = curail_order::SharedTracker<DriverStream>;
pub(crate) type Submitter = curail_order::Submitter<DriverStream>;
pub(crate) type Progress = curail_order::Progress<DriverStream>;
pub(crate) type Fence = curail_order::Fence<DriverStream>;
pub(crate) type Fences = curail_order::Fences<DriverStream>;
pub(crate) type Decision = curail_order::Decision<DriverStream>;

/// There is one for all contexts, because a buffer may be used from any of them.
pub(crate) static TRACKER: SharedTracker = SharedTracker::new(Tracker::new());

/// The last operation of each stream that may be busy, in the contexts that are `wanted`.
pub(crate) fn busy_on(wanted: impl Fn(&ContextCore) -> bool) -> Fences {
    let mut busy = TRACKER.lock().busy_streams();
    busy.retain(|fence| wanted(&fence.progress.backend.core));
    busy
}

/// Only the thread that has its submitter uses the raw stream, with the context current. Other
/// threads use its events, which outlive it.
#[derive(Clone)]
pub(crate) struct DriverStream {
    pub(crate) core: Arc<ContextCore>,
    pub(crate) handle: StreamHandle,
    pub(crate) kind: StreamKind,
    pub(crate) label: Arc<Label>,
    /// Whether it is one of the streams behind an out-of-order stream.
    pub(crate) is_in_set: bool,
    /// The serial number of a capture, if this is the stream as that capture's own tracker sees it.
    pub(crate) capture: Option<u64>,
}

impl DriverStream {
    /// Names an operation for the diagnostics. Unlike the tracker's ids, these are never used again.
    pub(crate) fn lasting_id(&self, seq: u64) -> OpId {
        OpId { stream: self.label.serial(), seq }
    }
}

impl StreamBackend for DriverStream {
    type Event = RawEvent;
    type Error = Error;

    fn create_event(&self) -> Result<RawEvent> {
        RawEvent::new(&self.core, false)
    }

    #[inline(always)]
    fn record(&self, event: &RawEvent) -> Result<()> {
        // SAFETY: the thread that has the submitter keeps the stream alive, and its context current.
        unsafe { event.record(self.handle.0) }
    }

    fn wait(&self, event: &RawEvent) -> Result<()> {
        if !Arc::ptr_eq(&event.core, &self.core) {
            event.core.check_alive()?;
        }
        // SAFETY: as in `record`; the event's context has just been seen alive.
        self.core
            .check(unsafe { self.core.driver.cuStreamWaitEvent(self.handle.0, event.handle(), 0) })
    }

    fn is_done(&self, event: &RawEvent) -> Result<bool> {
        event.is_done()
    }

    fn drain(&self, failure: Error) -> Result<()> {
        if self.is_captured() {
            return Err(failure);
        }
        let gpu = self.core.enter()?;
        // SAFETY: as in `record`.
        gpu.check(unsafe { gpu.cuStreamSynchronize(self.handle.0) })?;
        let what = "record an event, so the host waited for the stream instead";
        self.core.report(failure.during(what).on(self.label.get()));
        Ok(())
    }

    fn is_captured(&self) -> bool {
        self.capture.is_some()
    }

    fn wait_until(ready: impl FnMut() -> bool) {
        poll_until(ready);
    }

    fn thread() -> u64 {
        thread::id()
    }
}
