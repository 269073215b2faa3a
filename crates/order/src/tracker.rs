//! Decides, for each operation, what it must wait for.

use slab::Slab;

use crate::attachment::{AttachMode, AttachState};
use crate::clock::{OpId, StreamId, Users};
use crate::history::{History, Record};
use crate::holds::Holds;
use crate::operation::*;
use crate::progress::{Fences, StreamBackend};
use crate::recent::RecentClaims;
use crate::streams::{Predecessors, StreamTable};
use crate::submitter::Submitter;

/// No stream has this id.
const NOBODY: StreamId = StreamId::MAX;
/// More claims than this are quicker to record a resource at a time.
const FEW_CLAIMS: usize = 16;

struct Resource {
    /// What [`find_sole_user`](Self::find_sole_user) gives, kept ready for the usual case.
    sole_user: StreamId,
    recent: RecentClaims,
    /// When these operations are over, all work on the resource is.
    users: Users,
    /// Most resources never need a history or holds, and are quicker to make without.
    history: Option<Box<History<()>>>,
    holds: Option<Box<Holds>>,
    policy: Policy,
    /// Given for managed memory that needs attaching.
    attachment: Option<AttachState>,
    /// The operation that made the attachment, or the last host function that relies on it.
    attached_by: Option<OpId>,
}

impl Resource {
    /// The attachment, unless the user has taken charge of it.
    fn automatic_attachment(&self) -> Option<AttachState> {
        self.attachment.filter(|_| self.policy == Policy::Automatic)
    }

    fn open_holds(&self) -> Option<&Holds> {
        self.holds.as_deref().filter(|holds| !holds.is_empty())
    }

    /// The stream that has all of the unfinished work, if no hold or attachment could get in its way.
    fn find_sole_user(&self) -> StreamId {
        let is_free = self.open_holds().is_none() && self.attachment.is_none();
        self.users.only_stream().filter(|_| is_free).unwrap_or(NOBODY)
    }

    /// Fails if a hold other than `own` conflicts with a claim, of which `asker` has the number and the
    /// thread. If the claim needs the `whole` resource, every hold conflicts with it.
    fn check_holds(
        &self,
        asker: (usize, u64),
        claim: &Claim,
        own: HoldId,
        whole: bool,
    ) -> Result<(), Refusal> {
        let Some(holds) = self.open_holds() else { return Ok(()) };
        // Memory is attached as a whole, so a map of any part gives the host all of it.
        if whole || holds.has_map() && self.automatic_attachment().is_some() {
            holds.refuse_any(asker, |id, by| id != own && (whole || by == Holder::Map))?;
        }
        holds.refuse_conflict(asker, claim, |id, _| id != own)
    }

    fn hold(&mut self, id: HoldId, by: Holder, thread: u64, claims: &[impl ToClaim]) {
        self.holds.get_or_insert_with(|| Box::new(Holds::new())).add(id, by, thread, claims);
        self.sole_user = NOBODY;
    }

    fn release(&mut self, id: HoldId) {
        self.holds.iter_mut().for_each(|holds| holds.remove(id));
        self.sole_user = self.find_sole_user();
    }

    /// The history, with the recent claims moved into it.
    #[inline]
    fn full_history<S: StreamBackend>(
        &mut self,
        is_over: impl Fn(OpId) -> bool,
    ) -> &mut History<()> {
        let history = self.history.get_or_insert_with(|| Box::new(History::new(S::FIRST_PRUNING)));
        self.recent.move_to(history, is_over);
        history
    }

    /// Adds the unfinished operations that conflict with an access by the host.
    fn add_conflicts<S: StreamBackend>(
        &mut self,
        claim: &Claim,
        streams: &StreamTable<S>,
        to: &mut Predecessors,
    ) {
        let history = self.full_history::<S>(|op| streams.is_finished(op));
        let matters = |op| !streams.is_finished(op);
        history.conflicts(claim, matters, |earlier| to.add(earlier.record.op, None));
    }
}

/// Knows who touched which bytes last, and so who must wait for whom.
pub struct Tracker<S: StreamBackend> {
    streams: StreamTable<S>,
    resources: Slab<Resource>,
    last_hold: HoldId,
}

impl<S: StreamBackend> Default for Tracker<S> {
    fn default() -> Self {
        Self::new()
    }
}

impl<S: StreamBackend> Tracker<S> {
    /// A tracker with no streams and no resources.
    pub const fn new() -> Self {
        Self { streams: StreamTable::new(), resources: Slab::new(), last_hold: 0 }
    }

    /// How many clocks it keeps, and how many ranges.
    pub fn size(&self) -> (usize, usize) {
        let ranges = self
            .resources
            .iter()
            .map(|(_, r)| r.history.as_ref().map_or(0, |h| h.len()) + r.recent.len());
        (self.streams.clock_count(), ranges.sum())
    }

    /// Adds a stream.
    pub fn open_stream(&mut self, backend: S) -> Submitter<S> {
        self.streams.open(backend)
    }

    /// Removes a stream, whose work must be over.
    pub fn close_stream(&mut self, stream: StreamId) {
        self.streams.close(stream);
    }

    /// The last operation of each stream that is not known to be idle.
    pub fn busy_streams(&self) -> Fences<S> {
        self.streams.busy().collect()
    }

    /// Adds a resource. `attachment` is given for managed memory that needs attaching.
    pub fn add_resource(&mut self, attachment: Option<AttachState>) -> ResourceId {
        self.resources.insert(Resource {
            sole_user: NOBODY,
            recent: RecentClaims::default(),
            users: Users::new(),
            history: None,
            holds: None,
            policy: Policy::Automatic,
            attachment,
            attached_by: None,
        })
    }

    /// Removes a resource, and returns the work that may still be using it.
    pub fn remove_resource(&mut self, id: ResourceId) -> Fences<S> {
        let work = self.work_on(id);
        self.resources.remove(id);
        work
    }

    /// The work that may still be using a resource.
    pub fn work_on(&self, id: ResourceId) -> Fences<S> {
        self.resources[id].users.ops().filter_map(|op| self.streams.fence(op)).collect()
    }

    /// Chooses whether conflicts on a resource lead to waits.
    pub fn set_policy(&mut self, id: ResourceId, policy: Policy) {
        self.resources[id].policy = policy;
    }

    /// Notes that the resource's last attachment may not have been made.
    pub fn forget_attachment(&mut self, id: ResourceId) {
        if let Some(attachment) = &mut self.resources[id].attachment {
            *attachment = AttachState::Unknown;
        }
    }

    /// An id for the hold of a [`map`](Self::map).
    pub fn new_hold(&mut self) -> HoldId {
        self.last_hold += 1;
        self.last_hold
    }

    /// Ends a hold on the resources of `claims`.
    pub fn release_hold(&mut self, id: HoldId, claims: &[impl ToClaim]) {
        for run in by_resource(claims) {
            self.resources[run[0].resource()].release(id);
        }
    }

    /// Ends a hold whose closing operation could not be queued. The stream's last operation then
    /// stands for the work that was queued under the hold.
    pub fn abandon_hold(&mut self, id: HoldId, stream: StreamId, claims: &[impl ToClaim]) {
        let closing = Operation { holding: Holding::Closes(id), ..Operation::new(claims) };
        self.release_hold(id, claims);
        self.record(self.streams.latest(stream), &closing, &mut Predecessors::default());
    }

    /// Gives `operation` its place on `stream`, after everything that conflicts with it, and fills in
    /// `decision`, which is too large to return cheaply.
    #[inline(always)]
    pub(crate) fn decide(
        &mut self,
        stream: StreamId,
        operation: &Operation<impl ToClaim>,
        decision: &mut Decision<S>,
    ) -> Result<(), Refusal> {
        // Usually the stream has all of these resources to itself, and then nothing can conflict.
        let Operation { claims, after: None, holding: Holding::No, attaches: None, .. } =
            *operation
        else {
            return self.search_for_conflicts(stream, operation, decision);
        };
        let is_shared = |claim: &_| self.resources[ToClaim::resource(claim)].sole_user != stream;
        if claims.len() > FEW_CLAIMS || claims.iter().any(is_shared) {
            return self.search_for_conflicts(stream, operation, decision);
        }
        let (op, streams) = (self.streams.issue(stream), &self.streams);
        for claim in claims {
            let Resource { recent, users, .. } = &mut self.resources[claim.resource()];
            users.advance(op.seq);
            let is_over = |earlier: OpId| earlier.stream != stream || streams.is_finished(earlier);
            recent.add(std::slice::from_ref(claim), op, is_over);
        }
        decision.seq = op.seq;
        Ok(())
    }

    #[cold]
    #[inline(never)]
    fn search_for_conflicts(
        &mut self,
        stream: StreamId,
        operation: &Operation<impl ToClaim>,
        decision: &mut Decision<S>,
    ) -> Result<(), Refusal> {
        let attaches = operation.attaches.map(|mode| self.choose(mode, stream, operation));
        let mut earlier = Predecessors::default();
        match operation.holding {
            Holding::Closes(hold) => self.release_hold(hold, operation.claims),
            _ => self.admit(stream, operation, attaches, &mut earlier)?,
        }
        operation.after.into_iter().for_each(|op| earlier.add(op, None));

        let op = self.streams.issue(stream);
        self.record(op, operation, &mut earlier);
        let hold = if let Holding::Opens(_) = operation.holding { self.new_hold() } else { 0 };
        for run in by_resource(operation.claims) {
            let resource = &mut self.resources[run[0].resource()];
            if let Some(mode) = attaches {
                let serial = self.streams.serial(stream);
                resource.attachment = resource.attachment.map(|was| was.changed(mode, serial));
            }
            // The CPU would fault if the attachment changed under a host function.
            let is_host_function =
                matches!(operation.requires, AttachMode::Stream | AttachMode::Host);
            if attaches.is_some() || is_host_function {
                resource.attached_by = Some(op);
            }
            if let Holding::Opens(by) = operation.holding {
                resource.hold(hold, by, S::thread(), run);
            }
        }
        (decision.seq, decision.hold, decision.attaches) = (op.seq, hold, attaches);
        self.streams.order(op, &mut earlier, &mut decision.waits);
        Ok(())
    }

    /// Asks for the host to have `claim` under `hold`. With `reserve`, the hold is taken even if
    /// there is work to wait for, so that newer work cannot starve the caller.
    pub fn map(
        &mut self,
        claim: &Claim,
        hold: HoldId,
        reserve: bool,
    ) -> Result<HostAccess<S>, Refusal> {
        let resource = &mut self.resources[claim.resource];
        let attachment = resource.automatic_attachment();
        resource.check_holds((0, S::thread()), claim, hold, attachment.is_some())?;

        let mut earlier = Predecessors::default();
        if attachment.is_some() {
            resource.users.ops().for_each(|op| earlier.add(op, None));
        } else if resource.policy == Policy::Automatic {
            resource.add_conflicts(claim, &self.streams, &mut earlier);
            let snapshots = resource.history.iter().flat_map(|history| history.snapshots(claim));
            snapshots.for_each(|op| earlier.add(op, None));
        }
        let pending = self.streams.fences(earlier);
        if reserve || pending.is_empty() {
            // An earlier request may have reserved it.
            resource.release(hold);
            resource.hold(hold, Holder::Map, S::thread(), std::slice::from_ref(claim));
        }
        let must_attach = attachment.is_some_and(|attachment| attachment != AttachState::Host);
        Ok(if pending.is_empty() {
            HostAccess::Granted { must_attach }
        } else {
            HostAccess::After(pending)
        })
    }

    /// The unfinished operations that `claim` conflicts with, under either policy.
    pub fn conflicts(&mut self, claim: &Claim) -> Result<Fences<S>, Refusal> {
        let resource = &mut self.resources[claim.resource];
        // A map has no work to wait for. A scope or a transfer has, but has not queued all of it yet.
        if let Some(holds) = resource.open_holds() {
            holds.refuse_conflict((0, S::thread()), claim, |_, by| by != Holder::Map)?;
        }
        let mut earlier = Predecessors::default();
        resource.add_conflicts(claim, &self.streams, &mut earlier);
        Ok(self.streams.fences(earlier))
    }

    /// Turns [`AttachMode::Suitable`] into the mode that suits.
    fn choose(
        &self,
        mode: AttachMode,
        stream: StreamId,
        operation: &Operation<impl ToClaim>,
    ) -> AttachMode {
        let resource = &self.resources[operation.claims[0].resource()];
        let is_elsewhere = |op: OpId| op.stream != stream && !self.streams.is_finished(op);
        let is_shared = operation.requires == AttachMode::Global
            || resource.open_holds().is_some()
            || resource.users.ops().any(is_elsewhere);
        match mode {
            AttachMode::Suitable if is_shared => AttachMode::Global,
            AttachMode::Suitable => AttachMode::Stream,
            _ => mode,
        }
    }

    /// Checks holds and attachments, and adds what attachments make the operation wait for.
    fn admit(
        &self,
        stream: StreamId,
        operation: &Operation<impl ToClaim>,
        attaches: Option<AttachMode>,
        earlier: &mut Predecessors,
    ) -> Result<(), Refusal> {
        let own = if let Holding::Within(hold) = operation.holding { hold } else { 0 };
        let narrows = attaches.is_some_and(|mode| mode != AttachMode::Global);
        for (index, claim) in operation.claims.iter().enumerate() {
            let resource = &self.resources[claim.resource()];
            if resource.open_holds().is_some() {
                resource.check_holds((index, S::thread()), &claim.claim(), own, narrows)?;
            }
            let Some(attachment) = resource.automatic_attachment() else { continue };
            let serial = self.streams.serial(stream);
            if attaches.is_none() && !attachment.satisfies(operation.requires, serial) {
                return Err(Refusal::Unattached { claim: index });
            }
            if narrows {
                resource.users.ops().for_each(|op| earlier.add(op, Some(index)));
            } else if attaches.is_some() || attachment.must_be_awaited(operation.requires, serial) {
                resource.attached_by.into_iter().for_each(|op| earlier.add(op, Some(index)));
            }
        }
        Ok(())
    }

    /// Records the claims of `op`, and adds the operations that they conflict with to `earlier`.
    fn record(
        &mut self,
        op: OpId,
        operation: &Operation<impl ToClaim>,
        earlier: &mut Predecessors,
    ) {
        let streams = &self.streams;
        let is_over = streams.finished_for(op.stream);
        // The operation that opened a hold has waited already, and nothing has come in between.
        let closes = matches!(operation.holding, Holding::Closes(_));
        let matters = |other| !closes && !streams.precedes(other, op);
        let mut first = 0;
        for claims in by_resource(operation.claims) {
            let resource = &mut self.resources[claims[0].resource()];
            let (users, policy) = (&mut resource.users, resource.policy);
            // Earlier operations are kept even if `op` waits for them: a fault in the context of `op`
            // could end it while they still run.
            users.add(op, is_over);
            if users.are_few() && users.ops().all(|other| streams.precedes(other, op)) {
                resource.recent.add(claims, op, is_over);
            } else {
                let history = resource.full_history::<S>(is_over);
                for (index, claim) in (first..).zip(claims) {
                    history.record(&claim.claim(), &Record { op, note: () }, matters, |conflict| {
                        if !closes && policy == Policy::Automatic {
                            earlier.add(conflict.record.op, Some(index));
                        }
                    });
                }
            }
            resource.sole_user = resource.find_sole_user();
            first += claims.len();
        }
    }
}

/// Splits `claims` wherever the resource changes.
fn by_resource<C: ToClaim>(claims: &[C]) -> impl Iterator<Item = &[C]> {
    claims.chunk_by(|a, b| a.resource() == b.resource())
}
