//! How far some streams have got, at the cost of a few polls for each.

use crate::context::Core;
use crate::error::{ErrorKind, Result};
use crate::stream::{Ticket, Tickets, busy_on};

/// It polls only when it is made, so it can be asked under a lock.
pub(crate) struct Sweep(Tickets);

impl Sweep {
    /// Looks at the streams of `work`.
    pub(crate) fn of(work: Tickets) -> Self {
        // A failure that ends the work stays with its context, where `outcome` finds it. After any
        // other, the next sweep tries again.
        for ticket in &work {
            drop(ticket.timeline.refresh().or_else(|_| ticket.timeline.refresh()));
        }
        Self(work)
    }

    /// Looks at every stream that may be busy, in the contexts that are `wanted`.
    pub(crate) fn of_contexts(wanted: impl Fn(&Core) -> bool) -> Self {
        Self::of(busy_on(wanted))
    }

    pub(crate) fn streams(&self) -> impl Iterator<Item = &Ticket> {
        self.0.iter()
    }

    /// The work that the sweep was made for, as far as it goes on.
    pub(crate) fn unfinished(&self) -> impl Iterator<Item = &Ticket> {
        self.0.iter().filter(|ticket| !self.is_over(ticket))
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.unfinished().next().is_none()
    }

    /// Whether the work can no longer touch memory: it has finished, or its context is dead.
    pub(crate) fn is_over(&self, ticket: &Ticket) -> bool {
        self.outcome(ticket).is_some()
    }

    /// `None` while the work goes on, and then the failure that ended it, if any.
    pub(crate) fn outcome(&self, ticket: &Ticket) -> Option<Result<()>> {
        if ticket.is_finished() {
            return Some(Ok(()));
        }
        let failure = ticket.timeline.queue.core.check_known_state().err()?;
        // Until it is published, its thread may yet hand the driver what it uses.
        (matches!(failure.kind(), ErrorKind::Fatal | ErrorKind::ContextLost)
            && ticket.seq <= ticket.timeline.published())
        .then_some(Err(failure))
    }
}
