//! Events: points in a stream's work.

mod completion;
pub(crate) mod marker;

use std::sync::Arc;
use std::time::Duration;

pub use self::completion::Completion;
use self::marker::Marker;
use crate::call::Call;
use crate::context::Context;
use crate::error::{Error, ErrorKind, Result};
use crate::label::{Label, labelled};
use crate::stream::{Stream, Ticket, Work, observe};
use crate::sys::CUevent;
use crate::trace;
use crate::wait::Wait;

/// The point that a stream's work had reached when [`Stream::record`] was called.
///
/// An event comes into being by being recorded and is never recorded again, so it cannot be on
/// the wrong stream, or hold no work. Clones share it. It can be awaited on any executor:
///
/// ```no_run
/// # async fn example(stream: &curail::Stream) -> curail::Result<()> {
/// stream.record()?.await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Event(Arc<Inner>);

struct Inner {
    /// A capture that it is recorded in shares it.
    marker: Arc<Marker>,
    /// `None` for an event that someone else records.
    ticket: Option<Ticket>,
    label: Label,
}

labelled!(Event, 0.label);

impl Stream {
    /// An event that completes when the work queued so far has. Does not block.
    #[track_caller]
    pub fn record(&self) -> Result<Event> {
        self.record_event(Call::new("record an event"), false)
    }

    /// The same, for [`Event::elapsed_since`]. It costs the GPU a little time.
    #[track_caller]
    pub fn record_timed(&self) -> Result<Event> {
        self.record_event(Call::new("record an event"), true)
    }

    fn record_event(&self, call: Call, timed: bool) -> Result<Event> {
        self.call(call, |call| {
            let marker = Arc::new(Marker::new(self.core(), timed)?);
            let record = |on: &crate::stream::Target| {
                on.capture.inspect(|recording| recording.keep_until_ended(marker.clone()));
                // SAFETY: `submit` has entered the context, and passes its live stream.
                unsafe { marker.record(on.stream) }
            };
            let ticket = self.submit_for_ticket(call.to(Work::Order), record)?;
            Ok(Event::over(marker, Some(ticket)))
        })
    }
}

impl Event {
    /// Someone else's event, which curail never destroys.
    ///
    /// # Safety
    /// `raw` must be a live event for as long as this `Event`, its callbacks or futures are in use.
    pub unsafe fn borrow(context: &Context, raw: CUevent) -> Result<Self> {
        Call::new("borrow an event").run(|_| {
            if raw.is_null() {
                return Err(Error::invalid("the event is NULL"));
            }
            // SAFETY: the caller's promise.
            Ok(Self::over(unsafe { Marker::borrow(context.core(), raw) }, None))
        })
    }

    /// A timed event for a library that records it itself, such as TensorRT's input-consumed
    /// event. Pass it [`as_raw`](Self::as_raw).
    ///
    /// # Safety
    /// Until it has been recorded it holds no work, so every wait for it succeeds at once.
    pub unsafe fn unrecorded(context: &Context) -> Result<Self> {
        Call::new("create an event")
            .run(|_| Ok(Self::over(Marker::for_the_user(context.core())?, None)))
    }

    /// The driver's handle, valid while this `Event` lives. Wait for it, but do not record it
    /// unless it is [`unrecorded`](Self::unrecorded).
    pub fn as_raw(&self) -> CUevent {
        self.0.marker.raw()
    }

    /// Whether the event has completed. Does not block.
    pub fn query(&self) -> Result<bool> {
        Call::new("query the event").on(&self.0.label, |_| self.poll())
    }

    /// Blocks until the event has completed, for as long as `wait` allows.
    #[track_caller]
    pub fn synchronize(&self, wait: impl Into<Wait>) -> Result<()> {
        Call::new("wait for the event").on(&self.0.label, |call| {
            let _span = trace::host(trace::Activity::Wait, call);
            wait.into().start().until(|| self.poll())?;
            self.0.marker.core.flush_printf();
            Ok(())
        })
    }

    /// The GPU's time from `start` to this event, or zero if `start` came later. Does not block.
    ///
    /// # Errors
    /// [`ErrorKind::Busy`] unless both have completed; [`ErrorKind::InvalidArgument`] unless both
    /// are [timed](Stream::record_timed).
    pub fn elapsed_since(&self, start: &Event) -> Result<Duration> {
        Call::new("time the event").on(&self.0.label, |_| {
            for event in [start, self] {
                if event.0.marker.is_untimed() {
                    let error = Error::invalid("the event is not timed; record it as a timed one");
                    return Err(error.on(event.0.label.get()));
                }
                Wait::TRY.start().until(|| event.poll())?;
            }
            let milliseconds = self.0.marker.milliseconds_since(&start.0.marker)?;
            Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
        })
    }

    fn over(marker: impl Into<Arc<Marker>>, ticket: Option<Ticket>) -> Self {
        Self(Arc::new(Inner { marker: marker.into(), ticket, label: Label::new("event") }))
    }

    pub(crate) fn marker(&self) -> &Marker {
        &self.0.marker
    }

    pub(crate) fn ticket(&self) -> Option<&Ticket> {
        self.0.ticket.as_ref()
    }

    fn refuse_captured(&self) -> Result<()> {
        if self.ticket().is_some_and(|ticket| ticket.timeline.queue.capture.is_some()) {
            return Err(Error::new(
                ErrorKind::Capture,
                "the event was recorded in a capture, where work does not run; record one after \
                 launching the graph",
            ));
        }
        Ok(())
    }

    fn poll(&self) -> Result<bool> {
        self.refuse_captured()?;
        let Some(ticket) = self.ticket() else { return self.0.marker.is_done() };
        self.0.marker.core.check_alive()?;
        let done = ticket.poll()?;
        if done {
            observe(ticket.stamp());
        }
        Ok(done)
    }
}
