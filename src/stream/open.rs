//! Operations that stay open while their work is queued piece by piece: scopes and transfers.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Stream;
use super::queue::{LEDGER, Ticket};
use super::submit::{Request, Work};
use crate::call::Call;
use crate::error::Result;
use crate::graph::Recording;
use crate::memory::{OwnedUse, Use};
use crate::order::{HoldId, Holder, Holding};
use crate::os;

/// Conflicting work is kept out until this is closed or dropped. The stream is not locked.
pub(crate) struct Open {
    stream: Stream,
    call: Call,
    by: Holder,
    uses: SmallVec<[OwnedUse; 4]>,
    hold: Option<HoldId>,
    capture: Option<Arc<Recording>>,
}

impl Stream {
    /// Queues the waits for the request's uses. The ticket finishes when they are over.
    pub(crate) fn open(&self, request: Request, by: Holder) -> Result<(Open, Ticket)> {
        let mut open = Open {
            stream: self.clone(),
            call: request.call,
            by,
            uses: request.uses.iter().map(Use::owned).collect(),
            hold: None,
            capture: None,
        };
        let opened =
            self.submit_for_ticket(Request { holding: Holding::Opens(by), ..request }, |on| {
                open.hold = Some(on.decision.hold);
                open.capture = on.capture.and_then(Recording::share);
                if by == Holder::Scope {
                    request.uses.iter().for_each(|declared| declared.prefetch_if_it_pays(on));
                }
                Ok(())
            });
        match opened {
            Ok(ticket) => Ok((open, ticket)),
            Err(error) => {
                // The ordering core has given up the hold of an operation that failed.
                open.hold = None;
                Err(error)
            }
        }
    }
}

impl Open {
    /// Makes later work wait for all that has been queued on the stream so far.
    pub(crate) fn close(mut self) -> Result<Option<Ticket>> {
        self.end()
    }

    fn end(&mut self) -> Result<Option<Ticket>> {
        let Some(hold) = self.hold.take() else { return Ok(None) };
        let uses: SmallVec<[Use; 4]> = self.uses.iter().map(OwnedUse::borrowed).collect();
        let work = if self.by == Holder::Scope { Work::ScopeEnd } else { Work::TransferEnd };
        let (holding, captured) = (Holding::Closes(hold), self.capture.is_some());
        let request = Request { holding, captured, ..self.call.to(work).using(&uses) };
        // Unless this gets through, nothing would keep the memory alive for the work.
        let submit = || self.stream.submit_for_ticket(request, |_| Ok(()));
        let closed = submit().or_else(|_| submit());
        if closed.is_err() {
            match &self.capture {
                Some(recording) => recording.release_hold(hold, &uses),
                None => LEDGER.lock().abandon_hold(hold, self.stream.lane.timeline.lane, &uses),
            }
        }
        self.stream.lane.turn.lock().open -= 1;
        closed.map(Some)
    }
}

impl Drop for Open {
    /// Only runs on the way out of a failed or panicking call, which has an error already.
    fn drop(&mut self) {
        if !os::is_forked() {
            drop(self.end());
        }
    }
}
