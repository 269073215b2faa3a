//! Decides, for each operation, what it must wait for.

use std::ops::Range;

use slab::Slab;
use smallvec::SmallVec;

use crate::attachment::{AttachMode, AttachState};
use crate::clock::{OpId, StreamId};
use crate::history::Record;
use crate::operation::*;
use crate::progress::{Fences, StreamBackend};
use crate::resource::{Alias, Resource, Target};
use crate::streams::{Predecessors, StreamTable};
use crate::submitter::Submitter;

/// More claims than this are quicker to record a resource at a time.
const FEW_CLAIMS: usize = 16;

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
        self.resources.insert(Resource::new(attachment, None))
    }

    /// Adds a resource that is another name for `range` of the resource `of`. Work through either name
    /// is ordered by the bytes that it touches, and each name has its own policy. The alias must be
    /// removed before the resource whose bytes it names.
    pub fn add_alias(&mut self, of: ResourceId, range: Range<usize>) -> ResourceId {
        let Target { root, offset, .. } = self.target(of);
        let range = offset + range.start..offset + range.end;
        self.resources.insert(Resource::new(None, Some(Alias { root, range })))
    }

    /// Removes a resource, and returns the work that may still be using its bytes, under any name.
    pub fn remove_resource(&mut self, id: ResourceId) -> Fences<S> {
        let Some(Alias { root, range }) = self.resources[id].alias.clone() else {
            let work = self.work_on(id);
            self.resources.remove(id);
            return work;
        };
        let mut work = Predecessors::default();
        self.resources.remove(id).users.ops().for_each(|op| work.add(op, None));
        let all = Claim::new(root, range, Access::Write);
        self.resources[root].add_conflicts(&all, &self.streams, &mut work);
        self.resources[root].add_snapshots(&all, &mut work);
        self.streams.fences(work)
    }

    /// The work that may still be using a resource.
    pub fn work_on(&self, id: ResourceId) -> Fences<S> {
        self.resources[id].users.ops().filter_map(|op| self.streams.fence(op)).collect()
    }

    /// Chooses whether conflicts on a resource lead to waits.
    pub fn set_policy(&mut self, id: ResourceId, policy: Policy) {
        self.resources[id].policy = policy;
    }

    /// Forgets a resource's work on the streams that are `gone`, since nothing can wait for it any more.
    pub fn forget_work(&mut self, id: ResourceId, is_gone: impl Fn(&S) -> bool) {
        let (root, streams) = (self.target(id).root, &self.streams);
        let is_over = |op| streams.fence(op).is_none_or(|fence| is_gone(&fence.progress.backend));
        self.resources[root].forget_work::<S>(is_over);
    }

    /// Notes that the resource's last attachment may not have been made.
    pub fn forget_attachment(&mut self, id: ResourceId) {
        let root = self.target(id).root;
        if let Some(attachment) = &mut self.resources[root].attachment {
            *attachment = AttachState::Unknown;
        }
    }

    /// An id for the hold of a [`map`](Self::map).
    pub fn new_hold(&mut self) -> HoldId {
        self.last_hold += 1;
        self.last_hold
    }

    /// Takes a transfer's hold on `claim` without an operation. The transfer has its place in the order
    /// from now on, and makes its operations later, each [`Within`](Holding::Within) the hold.
    pub fn reserve(&mut self, claim: &Claim) -> Result<HoldId, Refusal> {
        let target = self.target(claim.resource);
        self.resources[target.root]
            .check_holds((0, S::thread()), &target.resolve(claim), target.policy, false, |_, _| {
                true
            })
            .map_err(|refusal| target.localize(refusal))?;
        Ok(self.reserve_regardless(claim))
    }

    /// The same, even over other holds. Their owners may then wait for this one, so its owner must
    /// never wait for them.
    pub fn reserve_regardless(&mut self, claim: &Claim) -> HoldId {
        let (target, hold) = (self.target(claim.resource), self.new_hold());
        let claims = [target.resolve(claim)];
        self.resources[target.root].hold(hold, Holder::Transfer, S::thread(), &claims);
        hold
    }

    /// Ends a hold on the resources of `claims`.
    pub fn release_hold(&mut self, id: HoldId, claims: &[impl ToClaim]) {
        for run in by_resource(claims) {
            let root = self.target(run[0].resource()).root;
            self.resources[root].release(id);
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
            let target = self.target(run[0].resource());
            let resource = &mut self.resources[target.root];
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
                let claims: SmallVec<[Claim; 2]> =
                    run.iter().map(|claim| target.resolve(claim)).collect();
                resource.hold(hold, by, S::thread(), &claims);
            }
        }
        (decision.seq, decision.hold, decision.attaches) = (op.seq, hold, attaches);
        self.streams.order(op, &mut earlier, &mut decision.waits);
        Ok(())
    }

    /// Asks for the host to have `claim` under `hold`. With `reserve`, the hold is taken even if there
    /// is work or a transfer to wait for, so that no later call can overtake the caller.
    pub fn map(
        &mut self,
        claim: &Claim,
        hold: HoldId,
        reserve: bool,
    ) -> Result<HostAccess<S>, Refusal> {
        let target = self.target(claim.resource);
        let claim = &target.resolve(claim);
        let resource = &mut self.resources[target.root];
        let attachment = resource.attachment_under(target.policy);
        let check = |transfers: bool| {
            let counts = |id, by| id != hold && (by == Holder::Transfer) == transfers;
            let whole = attachment.is_some();
            let checked =
                resource.check_holds((0, S::thread()), claim, target.policy, whole, counts);
            checked.map_err(|refusal| target.localize(refusal))
        };
        check(false)?;
        let transfers = check(true);

        let mut earlier = Predecessors::default();
        if attachment.is_some() {
            resource.users.ops().for_each(|op| earlier.add(op, None));
        } else if target.policy == Policy::Automatic {
            resource.add_conflicts(claim, &self.streams, &mut earlier);
            resource.add_snapshots(claim, &mut earlier);
        }
        let pending = self.streams.fences(earlier);
        if reserve || pending.is_empty() && transfers.is_ok() {
            // An earlier request may have reserved it.
            resource.release(hold);
            resource.hold(hold, Holder::Map, S::thread(), std::slice::from_ref(claim));
        }
        transfers?;
        let must_attach = attachment.is_some_and(|attachment| attachment != AttachState::Host);
        Ok(if pending.is_empty() {
            HostAccess::Granted { must_attach }
        } else {
            HostAccess::After(pending)
        })
    }

    /// The unfinished operations that `claim` conflicts with, under either policy.
    pub fn conflicts(&mut self, claim: &Claim) -> Result<Fences<S>, Refusal> {
        let target = self.target(claim.resource);
        let claim = &target.resolve(claim);
        let resource = &mut self.resources[target.root];
        // A map has no work to wait for. A scope or a transfer has, but has not queued all of it yet.
        if let Some(holds) = resource.open_holds() {
            let checked = holds.refuse_conflict((0, S::thread()), claim, |_, by| by != Holder::Map);
            checked.map_err(|refusal| target.localize(refusal))?;
        }
        let mut earlier = Predecessors::default();
        resource.add_conflicts(claim, &self.streams, &mut earlier);
        Ok(self.streams.fences(earlier))
    }

    /// The streams whose last operation conflicts with one of `claims`. Work with those claims can go next on
    /// such a stream without coming after anything that it need not follow.
    pub fn streams_to_follow(&mut self, claims: &[Claim]) -> SmallVec<[StreamId; 4]> {
        let mut found = SmallVec::new();
        for claim in claims {
            let target = self.target(claim.resource);
            let (resource, streams) = (&mut self.resources[target.root], &self.streams);
            let is_last = |op: OpId| op == streams.latest(op.stream);
            if resource.users.ops().any(is_last) {
                let history = resource.full_history::<S>(|op| streams.is_finished(op));
                history.conflicts(&target.resolve(claim), is_last, |earlier| {
                    let op = earlier.record.op;
                    if is_last(op) && !found.contains(&op.stream) {
                        found.push(op.stream);
                    }
                });
            }
        }
        found
    }

    #[inline]
    fn target(&self, id: ResourceId) -> Target {
        let Resource { alias, policy, .. } = &self.resources[id];
        let (root, offset) = alias.as_ref().map_or((id, 0), |it| (it.root, it.range.start));
        Target { root, offset, policy: *policy }
    }

    /// Turns [`AttachMode::Suitable`] into the mode that suits.
    fn choose(
        &self,
        mode: AttachMode,
        stream: StreamId,
        operation: &Operation<impl ToClaim>,
    ) -> AttachMode {
        let resource = &self.resources[self.target(operation.claims[0].resource()).root];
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
            let target = self.target(claim.resource());
            let resource = &self.resources[target.root];
            if resource.open_holds().is_some() && (own == 0 || narrows) {
                let (asker, claim) = ((index, S::thread()), &target.resolve(claim));
                resource
                    .check_holds(asker, claim, target.policy, narrows, |id, _| id != own)
                    .map_err(|refusal| target.localize(refusal))?;
            }
            let Some(attachment) = resource.attachment_under(target.policy) else { continue };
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
            let id = claims[0].resource();
            let target = self.target(id);
            let is_alias = target.root != id;
            if is_alias {
                self.resources[id].users.add(op, is_over);
            }
            let resource = &mut self.resources[target.root];
            let users = &mut resource.users;
            // Earlier operations are kept even if `op` waits for them: a fault in the context of `op`
            // could end it while they still run.
            users.add(op, is_over);
            if !is_alias && users.are_few() && users.ops().all(|other| streams.precedes(other, op))
            {
                resource.recent.add(claims, op, is_over);
            } else {
                let history = resource.full_history::<S>(is_over);
                for (index, claim) in (first..).zip(claims) {
                    let (claim, record) = (&target.resolve(claim), &Record { op, note: () });
                    if target.policy != Policy::Automatic {
                        history.record_beside(claim, record);
                        continue;
                    }
                    history.record(claim, record, matters, |conflict| {
                        if !closes {
                            earlier.add(conflict.record.op, Some(index));
                        }
                    });
                }
            }
            resource.update_sole_user();
            first += claims.len();
        }
    }
}

/// Splits `claims` wherever the resource changes.
fn by_resource<C: ToClaim>(claims: &[C]) -> impl Iterator<Item = &[C]> {
    claims.chunk_by(|a, b| a.resource() == b.resource())
}
