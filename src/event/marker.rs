//! Raw events, pooled for each context.

use std::sync::Arc;

use crate::context::Core;
use crate::error::Result;
use crate::sync::Mutex;
use crate::sys::{self, CUevent, CUstream, Driver};
use crate::{inspect, os};

#[derive(Clone, Copy)]
struct RawEvent(CUevent);

// SAFETY: the driver lets any thread use an event.
unsafe impl Send for RawEvent {}
// SAFETY: as above.
unsafe impl Sync for RawEvent {}

/// Unused events: untimed, then timed. It holds no more than were once in use together.
#[derive(Default)]
pub(crate) struct EventPool([Mutex<Vec<RawEvent>>; 2]);

impl EventPool {
    /// The pool's context must be alive and current.
    pub(crate) fn destroy(self, driver: &Driver) {
        for mut events in self.0 {
            for event in events.get_mut() {
                // SAFETY: the event is ours, and no handle to it is left.
                unsafe { driver.cuEventDestroy_v2(event.0) };
            }
        }
    }
}

/// A raw event. One of ours goes back to the pool when dropped.
pub(crate) struct Marker {
    pub(crate) core: Arc<Core>,
    raw: RawEvent,
    /// Which of the pool's lists it came from; `None` if it is borrowed.
    timed: Option<bool>,
}

impl Marker {
    /// The event may hold some earlier record, until it is recorded.
    pub(crate) fn new(core: &Arc<Core>, timed: bool) -> Result<Self> {
        let pooled = core.events.0[usize::from(timed)].lock().pop();
        match pooled {
            Some(raw) => Ok(Self { core: core.clone(), raw, timed: Some(timed) }),
            None => Self::fresh(core, timed),
        }
    }

    pub(crate) fn fresh(core: &Arc<Core>, timed: bool) -> Result<Self> {
        let gpu = core.enter()?;
        let flags = if timed { sys::CU_EVENT_DEFAULT } else { sys::CU_EVENT_DISABLE_TIMING };
        let mut raw = std::ptr::null_mut();
        // SAFETY: the pointer is to a live local.
        gpu.check(unsafe { gpu.cuEventCreate(&mut raw, flags) })?;
        Ok(Self { core: core.clone(), raw: RawEvent(raw), timed: Some(timed) })
    }

    /// # Safety
    /// `raw` must stay a live event for as long as the marker is used.
    pub(crate) unsafe fn borrow(core: &Arc<Core>, raw: CUevent) -> Self {
        Self { core: core.clone(), raw: RawEvent(raw), timed: None }
    }

    pub(crate) fn raw(&self) -> CUevent {
        self.raw.0
    }

    pub(crate) fn is_untimed(&self) -> bool {
        self.timed == Some(false)
    }

    /// # Safety
    /// `stream` must be a live stream of the marker's context, which must be current.
    #[inline(always)]
    pub(crate) unsafe fn record(&self, stream: CUstream) -> Result<()> {
        // SAFETY: the caller vouches for the stream, and the event lives as long as its context.
        self.core.check(unsafe { self.core.driver.cuEventRecord(self.raw.0, stream) })
    }

    pub(crate) fn is_done(&self) -> Result<bool> {
        let gpu = self.core.enter()?;
        // SAFETY: the event is live, since its context is.
        gpu.is_ready(unsafe { gpu.cuEventQuery(self.raw.0) })
    }

    /// Both must be timed and done.
    pub(crate) fn milliseconds_since(&self, start: &Self) -> Result<f32> {
        start.core.check_alive()?;
        let gpu = self.core.enter()?;
        if !Arc::ptr_eq(&start.core, &self.core) {
            return Err(inspect::mismatch(
                "the start",
                start.core.raw,
                "the end is in",
                self.core.raw,
            ));
        }
        let mut milliseconds = 0.0;
        let (start, end) = (start.raw.0, self.raw.0);
        // SAFETY: both events are live, and the pointer is to a live local.
        gpu.check(unsafe {
            // The older one also looks for faults, which takes it thirty times as long.
            if gpu.has("cuEventElapsedTime_v2") {
                gpu.cuEventElapsedTime_v2(&mut milliseconds, start, end)
            } else {
                gpu.cuEventElapsedTime(&mut milliseconds, start, end)
            }
        })?;
        Ok(milliseconds)
    }
}

impl Drop for Marker {
    fn drop(&mut self) {
        if let (Some(timed), false) = (self.timed, os::is_forked()) {
            self.core.events.0[usize::from(timed)].lock().push(self.raw);
        }
    }
}
