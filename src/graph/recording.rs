//! What a capture learns while it is open.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use crate::check;
use crate::error::{Error, ErrorKind, Result};
use crate::event::Event;
use crate::event::marker::Marker;
use crate::label::Label;
use crate::memory::{OwnedUse, Use};
use crate::module::Kernel;
use crate::order::{Claim, Claiming, HoldId, Operation, Refusal, ResourceId, Tracker};
use crate::stream::{Decision, LEDGER, Ledger, Pen, Request, Ticket, Work};
use crate::sync::Mutex;

/// What a graph needs at each replay.
#[derive(Default)]
pub(super) struct Contents {
    pub(super) uses: Vec<OwnedUse>,
    pub(super) events: Vec<Event>,
    pub(super) tickets: Vec<Ticket>,
    pub(super) kernels: Vec<Kernel>,
    /// Each buffer's resource in the capture's ledger, by its resource in the process's.
    resources: HashMap<ResourceId, ResourceId>,
}

/// Captured work is ordered in a ledger of its own, by the same rules, so its waits become the
/// graph's edges. The process's ledger sees the graph only when it is replayed.
pub(crate) struct Recording {
    pub(super) label: Label,
    pub(super) ledger: Ledger,
    pub(super) contents: Mutex<Contents>,
    /// The events recorded in the capture, but for the streams' markers, which the ledger keeps.
    recorded: Mutex<Vec<Arc<Marker>>>,
    this: Weak<Self>,
}

impl Recording {
    pub(super) fn new() -> Arc<Self> {
        let mut tracker = Tracker::new();
        tracker.set_checking(check::is_on());
        Arc::new_cyclic(|this| Self {
            label: Label::new("graph"),
            ledger: Ledger::new(tracker),
            contents: Mutex::default(),
            recorded: Mutex::default(),
            this: this.clone(),
        })
    }

    pub(crate) fn share(&self) -> Option<Arc<Self>> {
        self.this.upgrade()
    }

    /// Keeps an event that is recorded in the capture out of its pool.
    pub(crate) fn keep_until_ended(&self, marker: Arc<Marker>) {
        self.recorded.lock().push(marker);
    }

    /// Adds memory that the graph works on, and that no captured call declares.
    pub(crate) fn add_use(&self, declared: Use) {
        self.contents.lock().uses.push(declared.owned());
    }

    pub(crate) fn wait_at_replay(&self, event: &Event) {
        self.contents.lock().events.push(event.clone());
    }

    /// Like [`Pen::submit`], for an operation on a stream in this capture.
    #[inline(never)]
    pub(crate) fn submit(
        &self,
        pen: &mut Pen,
        request: &Request,
        operation: &Operation<Use>,
        decision: &mut Decision,
        work: impl FnOnce(&Decision) -> Result<()>,
    ) -> Result<Result<Result<()>, Refusal>> {
        if let Some(why) = request.uncapturable {
            return Err(Error::new(
                ErrorKind::Capture,
                format!("it cannot be captured: {why}. The capture goes on"),
            ));
        }
        let after = match request.after.map(|ticket| (ticket, ticket.timeline.queue.capture)) {
            Some((_, Some(capture))) if capture != self.label.serial() => {
                return Err(Error::new(
                    ErrorKind::Capture,
                    "what is waited for is in another capture",
                ));
            }
            Some((outside, None)) => {
                self.contents.lock().tickets.push(outside.clone());
                &[]
            }
            _ => operation.after,
        };
        let claims = {
            let mut contents = self.contents.lock();
            contents.uses.extend(request.uses.iter().map(|declared| declared.owned()));
            if let Work::Launch(kernel, _) = request.work
                && !contents.kernels.last().is_some_and(|last| Arc::ptr_eq(&last.0, &kernel.0))
            {
                contents.kernels.push(kernel.clone());
            }
            self.translate(&mut contents, operation.claims)
        };
        let Operation { holding, attaches, requires, ref origin, .. } = *operation;
        let operation = Operation {
            claims: &claims,
            after,
            holding,
            attaches,
            requires,
            origin: origin.clone(),
        };
        Ok(pen.submit(&self.ledger, &operation, decision, work))
    }

    pub(crate) fn release_hold(&self, hold: HoldId, uses: &[Use]) {
        let claims = self.translate(&mut self.contents.lock(), uses);
        self.ledger.lock().release_hold(hold, &claims);
    }

    fn translate(&self, contents: &mut Contents, uses: &[Use]) -> Vec<Claim> {
        let translate = |claim: Claim| {
            let resource = *contents.resources.entry(claim.resource).or_insert_with(|| {
                let policy = LEDGER.lock().policy(claim.resource);
                let mut ledger = self.ledger.lock();
                let resource = ledger.add_resource(None);
                ledger.set_policy(resource, policy);
                resource
            });
            Claim { resource, ..claim }
        };
        uses.iter().map(Use::claim).map(translate).collect()
    }
}
