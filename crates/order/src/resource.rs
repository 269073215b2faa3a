//! What the tracker remembers of one resource.

use std::ops::Range;

use crate::attachment::AttachState;
use crate::clock::{OpId, StreamId, Users};
use crate::history::History;
use crate::holds::Holds;
use crate::operation::{Claim, Held, HoldId, Holder, Policy, Refusal, ResourceId, ToClaim};
use crate::progress::StreamBackend;
use crate::recent::RecentClaims;
use crate::streams::{Predecessors, StreamTable};

/// No stream has this id.
const NOBODY: StreamId = StreamId::MAX;

/// Says that a resource is another name for some bytes of its root.
#[derive(Clone)]
pub(crate) struct Alias {
    /// A resource that is not an alias itself.
    pub(crate) root: ResourceId,
    pub(crate) range: Range<usize>,
}

/// An alias uses only `alias`, `policy` and `users`. Its root keeps the rest for all of its aliases.
pub(crate) struct Resource {
    /// The stream that has all of the unfinished work, if no hold or attachment could get in its way.
    pub(crate) sole_user: StreamId,
    pub(crate) recent: RecentClaims,
    /// When these operations are over, all work on the resource is.
    pub(crate) users: Users,
    /// Most resources never need a history or holds, and are quicker to make without.
    pub(crate) history: Option<Box<History<()>>>,
    holds: Option<Box<Holds>>,
    pub(crate) policy: Policy,
    /// Given for managed memory that needs attaching.
    pub(crate) attachment: Option<AttachState>,
    /// The operation that made the attachment, or the last host function that relies on it.
    pub(crate) attached_by: Option<OpId>,
    pub(crate) alias: Option<Alias>,
}

/// Where the claims on a resource are recorded, and how they are ordered.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    /// The resource itself, unless that is an alias.
    pub(crate) root: ResourceId,
    /// Where in the root the resource's first byte is.
    pub(crate) offset: usize,
    pub(crate) policy: Policy,
}

impl Target {
    /// The same claim, on the root.
    #[inline]
    pub(crate) fn resolve(self, claim: &impl ToClaim) -> Claim {
        claim.claim().moved(self.root, self.offset)
    }

    /// Counts the bytes of a refusal from the start of the resource that was claimed.
    pub(crate) fn localize(self, refusal: Refusal) -> Refusal {
        let Refusal::Held(held) = refusal else { return refusal };
        let start = held.range.start.saturating_sub(self.offset);
        let end = held.range.end.saturating_sub(self.offset);
        Refusal::Held(Held { range: start..end, ..held })
    }
}

impl Resource {
    #[inline]
    pub(crate) fn new(attachment: Option<AttachState>, alias: Option<Alias>) -> Self {
        Self {
            sole_user: NOBODY,
            recent: RecentClaims::default(),
            users: Users::new(),
            history: None,
            holds: None,
            policy: Policy::Automatic,
            attachment,
            attached_by: None,
            alias,
        }
    }

    /// The attachment, unless the user has taken charge of it by the manual policy.
    pub(crate) fn attachment_under(&self, policy: Policy) -> Option<AttachState> {
        self.attachment.filter(|_| policy == Policy::Automatic)
    }

    pub(crate) fn open_holds(&self) -> Option<&Holds> {
        self.holds.as_deref().filter(|holds| !holds.is_empty())
    }

    #[inline]
    pub(crate) fn update_sole_user(&mut self) {
        let is_free = self.open_holds().is_none() && self.attachment.is_none();
        self.sole_user = self.users.only_stream().filter(|_| is_free).unwrap_or(NOBODY);
    }

    /// Fails if a hold that `counts` conflicts with a claim, of which `asker` has the number and the
    /// thread. If the claim needs the `whole` resource, every hold conflicts with it.
    pub(crate) fn check_holds(
        &self,
        asker: (usize, u64),
        claim: &Claim,
        policy: Policy,
        whole: bool,
        counts: impl Fn(HoldId, Holder) -> bool,
    ) -> Result<(), Refusal> {
        let Some(holds) = self.open_holds() else { return Ok(()) };
        // Memory is attached as a whole, so a map of any part gives the host all of it.
        if whole || holds.has_map() && self.attachment_under(policy).is_some() {
            holds.refuse_any(asker, |id, by| counts(id, by) && (whole || by == Holder::Map))?;
        }
        holds.refuse_conflict(asker, claim, counts)
    }

    pub(crate) fn hold(&mut self, id: HoldId, by: Holder, thread: u64, claims: &[impl ToClaim]) {
        self.holds.get_or_insert_with(|| Box::new(Holds::new())).add(id, by, thread, claims);
        self.sole_user = NOBODY;
    }

    pub(crate) fn release(&mut self, id: HoldId) {
        self.holds.iter_mut().for_each(|holds| holds.remove(id));
        self.update_sole_user();
    }

    pub(crate) fn forget_work<S: StreamBackend>(&mut self, is_over: impl Fn(OpId) -> bool + Copy) {
        self.full_history::<S>(is_over).forget_operations(is_over);
        let users = std::mem::replace(&mut self.users, Users::new());
        users.ops().filter(|&op| !is_over(op)).for_each(|op| self.users.add(op, is_over));
        if self.attached_by.take_if(|op| is_over(*op)).is_some() {
            self.attachment = self.attachment.map(|_| AttachState::Unknown);
        }
        self.update_sole_user();
    }

    /// The history, with the recent claims moved into it.
    #[inline]
    pub(crate) fn full_history<S: StreamBackend>(
        &mut self,
        is_over: impl Fn(OpId) -> bool,
    ) -> &mut History<()> {
        let history = self.history.get_or_insert_with(|| Box::new(History::new(S::FIRST_PRUNING)));
        self.recent.move_to(history, is_over);
        history
    }

    /// Adds the unfinished operations that conflict with an access by the host.
    pub(crate) fn add_conflicts<S: StreamBackend>(
        &mut self,
        claim: &Claim,
        streams: &StreamTable<S>,
        to: &mut Predecessors,
    ) {
        let history = self.full_history::<S>(|op| streams.is_finished(op));
        let matters = |op| !streams.is_finished(op);
        history.conflicts(claim, matters, |earlier| to.add(earlier.record.op, None));
    }

    /// Adds the snapshots that read bytes which `claim` writes. Call it after `add_conflicts`.
    pub(crate) fn add_snapshots(&self, claim: &Claim, to: &mut Predecessors) {
        let snapshots = self.history.iter().flat_map(|history| history.snapshots(claim));
        snapshots.for_each(|op| to.add(op, None));
    }
}
