//! Recording events, and making a stream wait for them.

use std::sync::Arc;

use curail_order::StreamBackend;

use super::submit::{OperationKind, Request};
use crate::base::call::Call;
use crate::base::error::Result;
use crate::driver::event::RawEvent;
use crate::objects::event::Event;
use crate::objects::stream::Stream;
use crate::schedule::backend::Fence;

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
            let raw = Arc::new(RawEvent::new(self.core(), timed)?);
            let fence = self.submit_for_fence(call.to(OperationKind::Order), |on| {
                on.capture.inspect(|recording| recording.keep_until_ended(raw.clone()));
                // SAFETY: `submit` has entered the context, and passes its live stream.
                unsafe { raw.record(on.stream) }
            })?;
            Ok(Event::over(raw, Some(fence)))
        })
    }

    /// Makes later work on this stream wait for `event`, which may be of another context.
    #[track_caller]
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        self.call(Call::new("wait for an event"), |call| {
            let is_captured = |fence: &&Fence| fence.progress.backend.is_captured();
            let recording = self.state.submit.lock().capture.as_ref().map(|(of, _)| of.clone());
            if let (Some(recording), None) = (recording, event.fence().filter(is_captured)) {
                recording.contents.lock().events.push(event.clone());
                return Ok(());
            }
            self.submit(Request { after: event.fence(), ..call.to(OperationKind::Order) }, |_| {
                if event.fence().is_some() { Ok(()) } else { self.backend().wait(event.raw()) }
            })
        })
    }

    /// Makes later work on this stream wait for all that is queued on `other` so far.
    #[track_caller]
    pub fn wait_stream(&self, other: &Stream) -> Result<()> {
        self.wait_event(&other.record()?)
    }
}
