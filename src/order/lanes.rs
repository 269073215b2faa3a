//! What each lane is known to run after.

use std::collections::VecDeque;
use std::sync::Arc;

use smallvec::SmallVec;

use super::attachment::LaneSerial;
use super::clock::{Clock, FEW_LANES, LaneId, Stamp, keep_latest};
use super::operation::Dependency;
use super::pen::Pen;
use super::timeline::{Queue, Ticket, Timeline};

/// The race check remembers work until the host has waited for it, which may be never. So each time
/// that it has remembered this many more ranges and clocks, it notes what has finished.
const CHECK_PERIOD: usize = 4096;
/// It takes work that had finished this many periods ago as waited for.
const CHECK_PERIODS: usize = 4;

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

/// The operations that must be waited for, each with the claim that needs it.
#[derive(Default)]
pub(super) struct Needs(SmallVec<[(Stamp, Option<usize>); 4]>);

impl Needs {
    #[inline]
    pub(super) fn add(&mut self, stamp: Stamp, claim: Option<usize>) {
        match self.0.iter_mut().rev().take(FEW_LANES).find(|(need, _)| need.lane == stamp.lane) {
            Some(need) if need.0.seq < stamp.seq => *need = (stamp, claim),
            Some(_) => {}
            None => self.0.push((stamp, claim)),
        }
    }

    /// Leaves only the latest of each lane, which `add` does not see to in a long list.
    pub(super) fn latest(mut self) -> Self {
        if self.0.len() > FEW_LANES {
            keep_latest(&mut self.0, |&(stamp, _)| stamp);
        }
        self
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
    /// How much the race check has remembered in this period.
    remembered: usize,
    /// What had finished at the end of each of the last periods, oldest first.
    periods: VecDeque<Vec<Stamp>>,
}

impl<Q: Queue> Lanes<Q> {
    pub(super) const fn new() -> Self {
        Self {
            lanes: Vec::new(),
            closed: VecDeque::new(),
            opened: 0,
            checking: false,
            remembered: 0,
            periods: VecDeque::new(),
        }
    }

    pub(super) fn open(&mut self, queue: Q, role: Role) -> Pen<Q> {
        let reusable = self.closed.front().is_some_and(|&id| {
            self.closed.len() > CHECK_PERIOD || self.is_settled(self.latest(id))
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
            || self.clock_of(stamp).covers(earlier)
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
            let earlier = self.clock_of(stamp).clone();
            for stamp in earlier.stamps().chain([stamp]) {
                let observed = &mut self.lanes[stamp.lane as usize].observed;
                *observed = stamp.seq.max(*observed);
            }
        }
    }

    /// Notes that the race check has `more` things to remember, and forgets old work in turn.
    pub(super) fn remember(&mut self, more: usize) {
        self.remembered += if self.checking { more } else { 0 };
        if self.remembered < CHECK_PERIOD.max(self.lanes.len()) {
            return;
        }
        self.remembered = 0;
        let finished =
            (0..).zip(&self.lanes).map(|(id, lane)| Stamp { lane: id, seq: lane.finished() });
        self.periods.push_back(finished.filter(|&stamp| !self.is_settled(stamp)).collect());
        if self.periods.len() > CHECK_PERIODS {
            self.periods.pop_front().into_iter().flatten().for_each(|stamp| self.observe(stamp));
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

    fn wait_for(&mut self, stamp: Stamp, needs: Needs) -> SmallVec<[Dependency<Q>; 2]> {
        let mut needs = needs.latest();
        needs.0.retain(|&mut (need, _)| !self.precedes(need, stamp));
        // No operation's clock has its own lane, so a lone need cannot be implied.
        let clocks = needs.stamps().filter(|_| needs.0.len() > 1).map(|need| self.clock_of(need));
        let implied = Clock::merged(clocks, std::iter::empty(), |_| true, usize::MAX);
        let waits = (needs.0.iter())
            .filter(|&&(need, _)| !implied.covers(need))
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
        // A clock that leaves a lane out costs no more than a needless wait. To the race check,
        // though, it would be a missing one.
        let limit = if self.checking { usize::MAX } else { FEW_LANES };
        let clock = Clock::merged(
            earlier.stamps().chain([stamp]).map(|known| self.clock_of(known)),
            earlier.stamps(),
            |known| known.lane != stamp.lane && !self.is_settled(known),
            limit,
        );
        while let Some(&(seq, _)) = self[stamp.lane].history.get(1)
            && self.is_settled(Stamp { seq, ..stamp })
        {
            self.lanes[stamp.lane as usize].history.pop_front();
        }
        self.lanes[stamp.lane as usize].history.push_back((stamp.seq, clock));
        self.remember(1);
    }

    fn clock_of(&self, stamp: Stamp) -> &Clock {
        self[stamp.lane].clock_at(stamp.seq)
    }
}

impl<Q: Queue> std::ops::Index<LaneId> for Lanes<Q> {
    type Output = Lane<Q>;

    #[inline]
    fn index(&self, id: LaneId) -> &Lane<Q> {
        &self.lanes[id as usize]
    }
}
