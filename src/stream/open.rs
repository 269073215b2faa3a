//! Operations that stay open while their work is queued piece by piece: scopes and transfers.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Stream;
use super::queue::{LEDGER, Ticket};
use super::submit::{Request, Work};
use crate::call::Call;
use crate::error::Result;
use crate::graph::Recording;
use crate::memory::{MANY_USES, OwnedUse, Use, condensed};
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
        let owned: SmallVec<[OwnedUse; 4]> = match request.uses {
            many if many.len() > MANY_USES => condensed(many.iter().copied()).into(),
            few => few.iter().map(Use::owned).collect(),
        };
        let uses: SmallVec<[Use; 4]> = owned.iter().map(OwnedUse::borrowed).collect();
        let request = Request { holding: Holding::Opens(by), ..request.using(&uses) };
        let (mut hold, mut capture) = (0, None);
        // The ordering core gives up the hold of an operation that fails.
        let ticket = self.submit_for_ticket(request, |on| {
            (hold, capture) = (on.decision.hold, on.capture.and_then(Recording::share));
            if by == Holder::Scope {
                uses.iter().for_each(|declared| declared.prefetch_if_it_pays(on));
            }
            Ok(())
        })?;
        let call = request.call;
        drop(uses);
        Ok((
            Open { stream: self.clone(), call, by, uses: owned, hold: Some(hold), capture },
            ticket,
        ))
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
