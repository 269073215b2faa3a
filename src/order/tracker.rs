//! Decides, for each operation, what it must wait for.

use slab::Slab;

use super::attachment::{Attachment, Reach};
use super::clock::{FEW_LANES, LaneId, Stamp, Users};
use super::holds::Holds;
use super::lanes::{Lanes, Needs, Role};
use super::operation::*;
use super::pen::Pen;
use super::ranges::{Earlier, Ranges, Record};
use super::timeline::{Queue, Tickets};
use crate::hint::usually;

/// No lane has this number.
const NOBODY: LaneId = LaneId::MAX;

struct Resource {
    /// What [`find_owner`](Self::find_owner) gives, kept ready.
    owner: LaneId,
    ranges: Ranges,
    /// When these are over, all its work is. Unlike `ranges` this holds under either policy.
    uses: Users,
    holds: Holds,
    policy: Policy,
    /// For managed memory that needs attaching.
    attachment: Option<Attachment>,
    /// The operation that made the attachment, or the last host function that relies on it.
    attached_by: Option<Stamp>,
}

impl Resource {
    /// The attachment, if it is the library's to look after.
    #[inline]
    fn tended_attachment(&self) -> Option<Attachment> {
        self.attachment.filter(|_| self.policy == Policy::Automatic)
    }

    /// The lane that all of its unfinished work is on, if nothing else stands in that lane's way.
    fn find_owner(&self) -> LaneId {
        let is_free = self.holds.is_empty() && self.attachment.is_none();
        self.uses.only_lane().filter(|_| is_free).unwrap_or(NOBODY)
    }

    /// Fails if another's hold keeps `claim` out. Every hold keeps an `exclusive` claim out.
    #[inline]
    fn admit(
        &self,
        index: usize,
        claim: &Claim,
        own: HoldId,
        exclusive: bool,
    ) -> Result<(), Refusal> {
        // A map of memory that needs attaching gives the host all of it.
        if exclusive || self.holds.has_map() && self.tended_attachment().is_some() {
            self.holds.refuse_any(index, |id, by| id != own && (exclusive || by == Holder::Map))?;
        }
        self.holds.refuse_conflict(index, claim, |id, _| id != own)
    }

    fn hold(&mut self, id: HoldId, by: Holder, claims: &[impl Claiming]) {
        self.holds.add(id, by, claims);
        self.owner = NOBODY;
    }
}

pub(crate) struct Tracker<Q: Queue> {
    lanes: Lanes<Q>,
    resources: Slab<Resource>,
    last_hold: HoldId,
}

impl<Q: Queue> Tracker<Q> {
    pub(crate) const fn new() -> Self {
        Self { lanes: Lanes::new(), resources: Slab::new(), last_hold: 0 }
    }

    /// How many clocks, and how many segments and logged claims, there are.
    #[cfg(test)]
    pub(super) fn size(&self) -> (usize, usize) {
        (self.lanes.clocks(), self.resources.iter().map(|(_, found)| found.ranges.len()).sum())
    }

    pub(crate) fn open_lane(&mut self, queue: Q, role: Role) -> Pen<Q> {
        self.lanes.open(queue, role)
    }

    /// The lane's work must be over.
    pub(crate) fn close_lane(&mut self, lane: LaneId) {
        self.lanes.close(lane);
    }

    /// The last operation of each lane that is not known to be idle.
    pub(crate) fn busy_lanes(&self) -> Tickets<Q> {
        self.lanes.busy().collect()
    }

    /// The other lanes' work that a lane in `role` waits for unasked.
    pub(crate) fn awaited_by(&self, role: Role) -> Vec<Stamp> {
        self.lanes.awaited_by(role).collect()
    }

    pub(crate) fn set_checking(&mut self, checking: bool) {
        self.lanes.set_checking(checking);
    }

    /// Notes that the user has seen `stamp` finish.
    pub(crate) fn observe(&mut self, stamp: Stamp) {
        self.lanes.observe(stamp);
    }

    pub(crate) fn add_resource(&mut self, attachment: Option<Attachment>) -> ResourceId {
        self.resources.insert(Resource {
            owner: NOBODY,
            ranges: Ranges::new(),
            uses: Users::new(),
            holds: Holds::new(),
            policy: Policy::Automatic,
            attachment,
            attached_by: None,
        })
    }

    /// Returns the work that may still be using the resource.
    pub(crate) fn remove_resource(&mut self, id: ResourceId) -> Tickets<Q> {
        let resource = self.resources.remove(id);
        resource.uses.stamps().filter_map(|stamp| self.lanes.ticket(stamp)).collect()
    }

    pub(crate) fn policy(&self, id: ResourceId) -> Policy {
        self.resources[id].policy
    }

    pub(crate) fn set_policy(&mut self, id: ResourceId, policy: Policy) {
        self.resources[id].policy = policy;
    }

    /// Notes that the last attachment may not have been made.
    pub(crate) fn doubt_attachment(&mut self, id: ResourceId) {
        if let Some(attachment) = &mut self.resources[id].attachment {
            *attachment = Attachment::Unknown;
        }
    }

    pub(crate) fn new_hold(&mut self) -> HoldId {
        self.last_hold += 1;
        self.last_hold
    }

    pub(crate) fn release_hold(&mut self, id: HoldId, claims: &[impl Claiming]) {
        for run in by_resource(claims) {
            let resource = &mut self.resources[resource_of(run)];
            resource.holds.remove(id);
            resource.owner = resource.find_owner();
        }
    }

    /// Ends a hold that no operation could close: the lane's last one stands for its work instead.
    pub(crate) fn abandon_hold(&mut self, id: HoldId, lane: LaneId, claims: &[impl Claiming]) {
        let (holding, requires) = (Holding::Closes(id), Reach::Suitable);
        let closing =
            Operation { claims, after: &[], holding, attaches: None, requires, origin: None };
        self.release_hold(id, claims);
        self.record(self.lanes.latest(lane), &closing, &mut Needs::default(), &mut Vec::new());
    }

    /// Gives `operation` its place on `lane`, after everything that conflicts with it, and fills in
    /// `decision`, which must be fresh.
    #[inline]
    pub(super) fn decide(
        &mut self,
        lane: LaneId,
        operation: &Operation<impl Claiming>,
        decision: &mut Decision<Q>,
    ) -> Result<(), Refusal> {
        let is_plain =
            matches!(operation, Operation { after: [], holding: Holding::No, attaches: None, .. });
        let runs = || by_resource(operation.claims);
        match is_plain.then(|| self.continue_chain(lane, runs)).flatten() {
            Some(seq) => decision.seq = seq,
            None => *decision = self.decide_among_others(lane, operation)?,
        }
        Ok(())
    }

    /// The usual case: if the lane has all of these resources to itself, nothing can conflict.
    /// Each of `runs` is some claims on one resource.
    #[inline(always)]
    pub(super) fn continue_chain<'a, C: Claiming + 'a, I: Iterator<Item = &'a [C]>>(
        &mut self,
        lane: LaneId,
        runs: impl Fn() -> I,
    ) -> Option<u64> {
        usually(!self.lanes.is_checking())?;
        for run in runs() {
            let resource = &self.resources[resource_of(run)];
            debug_assert_eq!(resource.owner, resource.find_owner());
            usually(resource.owner == lane)?;
        }
        let (stamp, lanes) = (self.lanes.issue(lane), &self.lanes);
        for run in runs() {
            let Resource { ranges, uses, .. } = &mut self.resources[resource_of(run)];
            uses.go_on(stamp.seq);
            ranges.log(run, stamp, |earlier| earlier.lane != lane || lanes.is_finished(earlier));
        }
        Some(stamp.seq)
    }

    #[inline(never)]
    pub(super) fn decide_among_others(
        &mut self,
        lane: LaneId,
        operation: &Operation<impl Claiming>,
    ) -> Result<Decision<Q>, Refusal> {
        let attaches = operation.attaches.map(|reach| self.settle(reach, lane, operation));
        let mut needs = Needs::default();
        match operation.holding {
            Holding::Closes(hold) => self.release_hold(hold, operation.claims),
            _ => self.admit(lane, operation, attaches, &mut needs)?,
        }
        operation.after.iter().for_each(|&stamp| needs.add(stamp, None));

        let stamp = self.lanes.issue(lane);
        let mut suspects = Vec::new();
        self.record(stamp, operation, &mut needs, &mut suspects);
        if let Some(reach) = attaches {
            let resource = &mut self.resources[operation.claims[0].claim().resource];
            let serial = self.lanes.serial(lane);
            resource.attachment = resource.attachment.map(|was| was.changed(reach, serial));
            resource.attached_by = Some(stamp);
        }
        if matches!(operation.requires, Reach::Stream | Reach::Host) {
            // The CPU would fault if the attachment changed under the host function.
            for run in by_resource(operation.claims) {
                self.resources[resource_of(run)].attached_by = Some(stamp);
            }
        }
        let mut hold = 0;
        if let Holding::Opens(by) = operation.holding {
            hold = self.new_hold();
            for run in by_resource(operation.claims) {
                self.resources[resource_of(run)].hold(hold, by, run);
            }
        }

        let waits = self.lanes.order(stamp, needs);
        let races = self.unordered(suspects, |lanes, earlier| lanes.precedes(earlier, stamp));
        Ok(Decision { seq: stamp.seq, waits, hold, attaches, races })
    }

    /// Asks for the host to have `claim` under `hold`. With `reserve`, the hold is taken even if
    /// there is work to wait for, so that newer work cannot starve the caller.
    pub(crate) fn map(
        &mut self,
        claim: &Claim,
        hold: HoldId,
        reserve: bool,
    ) -> Result<HostAccess<Q>, Refusal> {
        let resource = &mut self.resources[claim.resource];
        resource.ranges.catch_up(|stamp| self.lanes.is_settled(stamp));
        let attachment = resource.tended_attachment();
        resource.admit(0, claim, hold, attachment.is_some())?;

        let mut needs = Needs::default();
        let mut suspects = Vec::new();
        if attachment.is_some() {
            resource.uses.stamps().for_each(|stamp| needs.add(stamp, None));
        } else {
            let matters = |stamp| !self.lanes.is_settled(stamp);
            resource.ranges.conflicts(claim, matters, |earlier| match resource.policy {
                Policy::Automatic => needs.add(earlier.record.stamp, None),
                Policy::Manual => suspect(&mut suspects, 0, earlier),
            });
            if resource.policy == Policy::Automatic {
                resource.ranges.snapshots(claim).for_each(|stamp| needs.add(stamp, None));
            }
        }
        let needs = needs.latest();
        let pending: Tickets<Q> = needs.stamps().filter_map(|s| self.lanes.ticket(s)).collect();
        let resource = &mut self.resources[claim.resource];
        if reserve || pending.is_empty() {
            // An earlier request may have reserved it.
            resource.holds.remove(hold);
            resource.hold(hold, Holder::Map, std::slice::from_ref(claim));
        }
        if !pending.is_empty() {
            return Ok(HostAccess::After(pending));
        }
        needs.stamps().for_each(|stamp| self.lanes.observe(stamp));
        Ok(HostAccess::Granted {
            must_attach: attachment.is_some_and(|attachment| attachment != Attachment::Host),
            races: self.unordered(suspects, Lanes::is_settled),
        })
    }

    /// The operations that `claim` conflicts with under either policy, each with a ticket unless
    /// it has finished.
    pub(crate) fn conflicts(&mut self, claim: &Claim) -> Result<(Vec<Stamp>, Tickets<Q>), Refusal> {
        let resource = &mut self.resources[claim.resource];
        resource.ranges.catch_up(|stamp| self.lanes.is_settled(stamp));
        // A map is no work to wait for, whereas the work of a scope or transfer is not known yet.
        resource.holds.refuse_conflict(0, claim, |_, by| by != Holder::Map)?;
        let mut needs = Needs::default();
        let matters = |stamp| !self.lanes.is_settled(stamp);
        resource.ranges.conflicts(claim, matters, |earlier| needs.add(earlier.record.stamp, None));
        let needs = needs.latest();
        let pending = needs.stamps().filter_map(|stamp| self.lanes.ticket(stamp)).collect();
        Ok((needs.stamps().collect(), pending))
    }

    fn settle(&self, reach: Reach, lane: LaneId, operation: &Operation<impl Claiming>) -> Reach {
        if reach != Reach::Suitable {
            return reach;
        }
        let resource = &self.resources[operation.claims[0].claim().resource];
        let in_use_elsewhere = !resource.holds.is_empty()
            || resource.uses.stamps().any(|s| s.lane != lane && !self.lanes.is_finished(s));
        if operation.requires == Reach::Global || in_use_elsewhere {
            Reach::Global
        } else {
            Reach::Stream
        }
    }

    /// Checks holds and attachments, and adds what attachments make the operation wait for.
    #[inline]
    fn admit(
        &self,
        lane: LaneId,
        operation: &Operation<impl Claiming>,
        attaches: Option<Reach>,
        needs: &mut Needs,
    ) -> Result<(), Refusal> {
        let own = if let Holding::Within(hold) = operation.holding { hold } else { 0 };
        let narrows = attaches.is_some_and(|reach| reach != Reach::Global);
        for (index, claim) in operation.claims.iter().map(Claiming::claim).enumerate() {
            let resource = &self.resources[claim.resource];
            if !resource.holds.is_empty() {
                resource.admit(index, &claim, own, narrows)?;
            }
            let Some(attachment) = resource.tended_attachment() else { continue };
            let serial = self.lanes.serial(lane);
            if attaches.is_none() && !attachment.satisfies(operation.requires, serial) {
                return Err(Refusal::Unattached { claim: index });
            }
            if narrows {
                resource.uses.stamps().for_each(|stamp| needs.add(stamp, Some(index)));
            } else if attaches.is_some() || attachment.is_news_to(operation.requires, serial) {
                resource.attached_by.into_iter().for_each(|stamp| needs.add(stamp, Some(index)));
            }
        }
        Ok(())
    }

    #[inline]
    fn record(
        &mut self,
        stamp: Stamp,
        operation: &Operation<impl Claiming>,
        needs: &mut Needs,
        suspects: &mut Vec<(Stamp, Conflict)>,
    ) {
        let lanes = &self.lanes;
        // The operation that opened the hold has waited already, and nothing has come between.
        let closes = matches!(operation.holding, Holding::Closes(_));
        let (mut first, mut remembered) = (0, 0);
        let matters = |earlier| !closes && !lanes.precedes(earlier, stamp);
        for claims in by_resource(operation.claims) {
            let resource = &mut self.resources[resource_of(claims)];
            let Resource { ranges, uses, policy, .. } = resource;
            // Work that this one follows stays in: a fault in another context may end this first.
            uses.add(stamp, |earlier| lanes.is_settled_for(stamp.lane, earlier));
            let is_alone =
                uses.are_few() && uses.stamps().all(|earlier| lanes.precedes(earlier, stamp));
            if is_alone && !lanes.is_checking() {
                ranges.log(claims, stamp, |earlier| lanes.is_settled_for(stamp.lane, earlier));
            } else {
                let record = Record { stamp, origin: operation.origin.clone() };
                ranges.catch_up(|earlier| lanes.is_settled_for(stamp.lane, earlier));
                for (index, claim) in (first..).zip(claims.iter().map(Claiming::claim)) {
                    remembered += ranges.record(&claim, &record, matters, |earlier| match policy {
                        _ if closes || earlier.record.stamp.lane == stamp.lane => {}
                        Policy::Automatic => needs.add(earlier.record.stamp, Some(index)),
                        Policy::Manual => suspect(suspects, index, earlier),
                    });
                }
            }
            resource.owner = resource.find_owner();
            first += claims.len();
        }
        self.lanes.remember(remembered);
    }

    #[inline]
    fn unordered(
        &self,
        suspects: Vec<(Stamp, Conflict)>,
        is_ordered: impl Fn(&Lanes<Q>, Stamp) -> bool,
    ) -> Vec<Conflict> {
        if suspects.is_empty() || !self.lanes.is_checking() {
            return Vec::new();
        }
        let unordered = suspects.into_iter().filter(|&(stamp, _)| !is_ordered(&self.lanes, stamp));
        unordered.map(|(_, conflict)| conflict).collect()
    }
}

/// The runs of claims on one resource.
#[inline]
fn by_resource<C: Claiming>(claims: &[C]) -> impl Iterator<Item = &[C]> {
    claims.chunk_by(|a, b| a.claim().resource == b.claim().resource)
}

#[inline]
fn resource_of(run: &[impl Claiming]) -> ResourceId {
    run[0].claim().resource
}

/// Notes a conflict that is a race unless something orders it. Neighbouring segments of one
/// earlier operation make one conflict.
fn suspect(suspects: &mut Vec<(Stamp, Conflict)>, claim: usize, earlier: Earlier) {
    let Earlier { record: Record { stamp, origin: Some(origin) }, access, range } = earlier else {
        return;
    };
    let same = suspects.iter_mut().rev().take(FEW_LANES).find(|(known, conflict)| {
        (*known, conflict.claim, conflict.earlier_access) == (*stamp, claim, access)
    });
    match same {
        Some((_, Conflict { range: known, .. })) => {
            *known = known.start.min(range.start)..known.end.max(range.end);
        }
        None => {
            let conflict =
                Conflict { claim, range, earlier: origin.clone(), earlier_access: access };
            suspects.push((*stamp, conflict));
        }
    }
}
