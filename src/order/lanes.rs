//! What each lane is known to run after.

use std::collections::VecDeque;
use std::sync::Arc;

use smallvec::SmallVec;

use super::attachment::LaneSerial;
use super::clock::{Clock, LaneId, Stamp};
use super::operation::Dependency;
use super::pen::Pen;
use super::timeline::{Queue, Ticket, Timeline};

/// The race check remembers work until the host has waited for it, which may be never. Past this
/// many lanes, or clocks of one lane, it takes finished work as waited for.
const CHECK_MEMORY: usize = 4096;

/// How a lane relates to the legacy default stream of the context with the given number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Independent,
    Blocking(u64),
    Legacy(u64),
}

impl Role {
    fn waits_for(self, other: Self) -> bool {
        matches!(
            (self, other),
            (Self::Blocking(a), Self::Legacy(b)) | (Self::Legacy(a), Self::Blocking(b)) if a == b
        )
    }
}

/// The latest operation needed of each lane, and the claim that needs it.
#[derive(Default)]
pub(super) struct Needs(SmallVec<[(Stamp, Option<usize>); 4]>);

impl Needs {
    #[inline]
    pub(super) fn add(&mut self, stamp: Stamp, claim: Option<usize>) {
        match self.0.iter_mut().find(|(need, _)| need.lane == stamp.lane) {
            Some(need) if need.0.seq < stamp.seq => *need = (stamp, claim),
            Some(_) => {}
            None => self.0.push((stamp, claim)),
        }
    }

    pub(super) fn stamps(&self) -> impl Iterator<Item = Stamp> + '_ {
        self.0.iter().map(|&(stamp, _)| stamp)
    }
}

pub(super) struct Lane<Q: Queue> {
    /// `None` once the lane is closed, and so finished.
    timeline: Option<Arc<Timeline<Q>>>,
    serial: LaneSerial,
    role: Role,
    issued: u64,
    /// How far the user's own waits have shown the lane to be. Kept only while checking.
    observed: u64,
    /// Each clock holds from its operation on. Never empty.
    history: VecDeque<(u64, Clock)>,
}

impl<Q: Queue> Lane<Q> {
    #[inline]
    pub(super) fn finished(&self) -> u64 {
        self.timeline.as_ref().map_or(self.issued, |timeline| timeline.finished())
    }

    fn clock_at(&self, seq: u64) -> &Clock {
        let later = self.history.partition_point(|&(from, _)| from <= seq);
        &self.history[later.saturating_sub(1)].1
    }
}

pub(super) struct Lanes<Q: Queue> {
    lanes: Vec<Lane<Q>>,
    closed: VecDeque<LaneId>,
    opened: LaneSerial,
    checking: bool,
}

impl<Q: Queue> Lanes<Q> {
    pub(super) const fn new() -> Self {
        Self { lanes: Vec::new(), closed: VecDeque::new(), opened: 0, checking: false }
    }

    pub(super) fn open(&mut self, queue: Q, role: Role) -> Pen<Q> {
        let reusable = self.closed.front().is_some_and(|&id| {
            self.closed.len() > CHECK_MEMORY || self.is_settled(self.latest(id))
        });
        let reused = if reusable { self.closed.pop_front() } else { None };
        let id = reused.unwrap_or(self.lanes.len() as LaneId);
        let issued = reused.map_or(0, |id| self[id].issued);
        let pen = Pen::new(queue, id, issued);
        self.opened += 1;
        let lane = Lane {
            timeline: Some(pen.timeline().clone()),
            serial: self.opened,
            role,
            issued,
            observed: issued,
            history: [(0, Clock::default())].into(),
        };
        match reused {
            Some(id) => self.lanes[id as usize] = lane,
            None => self.lanes.push(lane),
        }
        pen
    }

    /// The lane's work must be over.
    pub(super) fn close(&mut self, id: LaneId) {
        self.lanes[id as usize].timeline = None;
        self.closed.push_back(id);
    }

    #[cfg(test)]
    pub(super) fn clocks(&self) -> usize {
        self.lanes.iter().map(|lane| lane.history.len()).sum()
    }

    pub(super) fn is_checking(&self) -> bool {
        self.checking
    }

    pub(super) fn set_checking(&mut self, checking: bool) {
        if checking && !self.checking {
            self.lanes.iter_mut().for_each(|lane| lane.observed = lane.finished());
        }
        self.checking = checking;
    }

    pub(super) fn serial(&self, id: LaneId) -> LaneSerial {
        self[id].serial
    }

    #[inline]
    pub(super) fn issue(&mut self, id: LaneId) -> Stamp {
        self.lanes[id as usize].issued += 1;
        self.latest(id)
    }

    #[inline]
    pub(super) fn latest(&self, id: LaneId) -> Stamp {
        Stamp { lane: id, seq: self[id].issued }
    }

    pub(super) fn is_finished(&self, stamp: Stamp) -> bool {
        stamp.seq <= self[stamp.lane].finished()
    }

    /// Whether the operation can be forgotten. The race check may not rely on luck in timing, so
    /// to it only what the user waited for is over.
    pub(super) fn is_settled(&self, stamp: Stamp) -> bool {
        if self.checking { stamp.seq <= self[stamp.lane].observed } else { self.is_finished(stamp) }
    }

    /// The same, also if only finished work of `witness` shows it: nothing polls an idle lane.
    pub(super) fn is_settled_for(&self, witness: LaneId, stamp: Stamp) -> bool {
        let witness = &self[witness];
        self.is_settled(stamp)
            || !self.checking && witness.clock_at(witness.finished()).covers(stamp)
    }

    /// Whether `earlier` is known to be over when `stamp` starts.
    pub(super) fn precedes(&self, earlier: Stamp, stamp: Stamp) -> bool {
        earlier.lane == stamp.lane
            || self.is_settled(earlier)
            || self[stamp.lane].clock_at(stamp.seq).covers(earlier)
    }

    /// What the lane's last operation is known to run after.
    pub(super) fn known_to(&self, id: LaneId) -> impl Iterator<Item = Stamp> + '_ {
        self[id].clock_at(self[id].issued).stamps()
    }

    /// A ticket for the operation, unless it has finished.
    pub(super) fn ticket(&self, stamp: Stamp) -> Option<Ticket<Q>> {
        let timeline = self[stamp.lane].timeline.as_ref()?;
        (stamp.seq > timeline.finished()).then(|| timeline.ticket(stamp.seq))
    }

    /// The last operation of each lane that has unfinished work.
    pub(super) fn busy(&self) -> impl Iterator<Item = Ticket<Q>> + '_ {
        (0..self.lanes.len() as LaneId).filter_map(|id| self.ticket(self.latest(id)))
    }

    /// Notes that the host has waited for `stamp`, and so for all that precedes it.
    pub(super) fn observe(&mut self, stamp: Stamp) {
        if self.checking && !self.is_settled(stamp) {
            let earlier = self[stamp.lane].clock_at(stamp.seq).clone();
            for stamp in earlier.stamps().chain([stamp]) {
                let observed = &mut self.lanes[stamp.lane as usize].observed;
                *observed = stamp.seq.max(*observed);
            }
        }
    }

    /// Orders `stamp`, its lane's newest, after `needs`. Returns the waits that this takes.
    #[inline]
    pub(super) fn order(&mut self, stamp: Stamp, needs: Needs) -> SmallVec<[Dependency<Q>; 2]> {
        if self.checking && self[stamp.lane].role != Role::Independent {
            self.learn(stamp, &self.implied_by_legacy_stream(stamp));
        }
        if needs.0.is_empty() { SmallVec::new() } else { self.wait_for(stamp, needs) }
    }

    fn wait_for(&mut self, stamp: Stamp, mut needs: Needs) -> SmallVec<[Dependency<Q>; 2]> {
        needs.0.retain(|&mut (need, _)| !self.precedes(need, stamp));
        let is_implied =
            |need: Stamp| needs.stamps().any(|other| other != need && self.precedes(need, other));
        let waits = (needs.0.iter())
            .filter(|&&(need, _)| !is_implied(need))
            .filter_map(|&(need, claim)| Some(Dependency { ticket: self.ticket(need)?, claim }))
            .collect();
        self.learn(stamp, &needs);
        waits
    }

    /// The other lanes' work that a lane in `role` waits for unasked. Only published work counts:
    /// the driver orders by what reached it first.
    pub(super) fn awaited_by(&self, role: Role) -> impl Iterator<Item = Stamp> + '_ {
        let awaited = (0..).zip(&self.lanes).filter(move |(_, lane)| role.waits_for(lane.role));
        awaited.map(|(id, lane)| {
            let seq = lane.timeline.as_ref().map_or(lane.issued, |timeline| timeline.published());
            Stamp { lane: id, seq }
        })
    }

    fn implied_by_legacy_stream(&self, stamp: Stamp) -> Needs {
        let awaited = self.awaited_by(self[stamp.lane].role);
        Needs(awaited.filter(|&other| !self.precedes(other, stamp)).map(|s| (s, None)).collect())
    }

    fn learn(&mut self, stamp: Stamp, earlier: &Needs) {
        if earlier.0.is_empty() {
            return;
        }
        let mut clock = self[stamp.lane].clock_at(stamp.seq).clone();
        for need in earlier.stamps().filter(|&need| !self.is_settled(need)) {
            self[need.lane].clock_at(need.seq).stamps().for_each(|known| clock.advance(known));
            clock.advance(need);
        }
        clock.retain(|known| known.lane != stamp.lane && !self.is_settled(known));

        while let Some(&(seq, _)) = self[stamp.lane].history.get(1) {
            let successor = Stamp { seq, ..stamp };
            let crowded = self[stamp.lane].history.len() > CHECK_MEMORY;
            if !(self.is_settled(successor) || crowded && self.is_finished(successor)) {
                break;
            }
            self.lanes[stamp.lane as usize].history.pop_front();
        }
        self.lanes[stamp.lane as usize].history.push_back((stamp.seq, clock));
    }
}

impl<Q: Queue> std::ops::Index<LaneId> for Lanes<Q> {
    type Output = Lane<Q>;

    #[inline]
    fn index(&self, id: LaneId) -> &Lane<Q> {
        &self.lanes[id as usize]
    }
}
