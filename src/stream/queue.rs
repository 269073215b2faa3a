//! A driver stream as the ordering core sees it, and the process's one ledger.

use std::sync::Arc;

use super::raw::Handle;
use crate::context::Core;
use crate::error::{Error, Result};
use crate::event::marker::Marker;
use crate::label::Label;
use crate::order::{self, Queue, Stamp, Tracker};
use crate::sync::HotGuard;

pub(crate) type Ledger = order::Ledger<DriverQueue>;
/// The ledger, locked.
pub(crate) type Locked = HotGuard<'static, Tracker<DriverQueue>>;
pub(crate) type Pen = order::Pen<DriverQueue>;
pub(crate) type Ticket = order::Ticket<DriverQueue>;
pub(crate) type Tickets = order::Tickets<DriverQueue>;
pub(crate) type Decision = order::Decision<DriverQueue>;

/// One ledger for all contexts, as a buffer may be used from any of them.
pub(crate) static LEDGER: Ledger = Ledger::new(Tracker::new());

/// Tells the race check that the user has seen an operation finish.
#[inline]
pub(crate) fn observe(stamp: Stamp) {
    if crate::check::is_on() {
        LEDGER.lock().observe(stamp);
    }
}

/// The last operation of each stream that may be busy, in the contexts that are `wanted`.
pub(crate) fn busy_on(wanted: impl Fn(&Core) -> bool) -> Tickets {
    let mut busy = LEDGER.lock().busy_lanes();
    busy.retain(|ticket| wanted(&ticket.timeline.queue.core));
    busy
}

/// Only its pen's owner uses the stream, with the context current. Everyone else uses markers,
/// which outlive the stream.
pub(crate) struct DriverQueue {
    pub(crate) core: Arc<Core>,
    pub(crate) handle: Handle,
    pub(crate) label: Arc<Label>,
    /// The serial number of the capture that this lane is part of.
    pub(crate) capture: Option<u64>,
}

impl Queue for DriverQueue {
    type Marker = Marker;

    fn new_marker(&self) -> Result<Marker> {
        Marker::new(&self.core, false)
    }

    #[inline(always)]
    fn record(&self, marker: &Marker) -> Result<()> {
        // SAFETY: the pen's owner keeps the stream alive, and its context current.
        unsafe { marker.record(self.handle.0) }
    }

    fn wait(&self, marker: &Marker) -> Result<()> {
        if !Arc::ptr_eq(&marker.core, &self.core) {
            marker.core.check_alive()?;
        }
        // SAFETY: as in `record`; the event's context has just been seen alive.
        self.core
            .check(unsafe { self.core.driver.cuStreamWaitEvent(self.handle.0, marker.raw(), 0) })
    }

    fn is_done(&self, marker: &Marker) -> Result<bool> {
        marker.is_done()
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
}
