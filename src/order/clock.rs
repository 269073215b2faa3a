//! Stamps and vector clocks.

use std::cmp::Reverse;

use smallvec::{Array, SmallVec};

/// Up to this many lanes, searching a list costs less than sorting it.
pub(super) const FEW_LANES: usize = 8;

/// A lane's slot in the tracker. A lane that reuses a slot goes on with its numbering, so the old
/// lane's stamps stay finished.
pub(crate) type LaneId = u32;

/// One operation: the `seq`th of its lane, counting from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub(crate) lane: LaneId,
    pub(crate) seq: u64,
}

/// Sorts `items` by lane, and keeps the latest of each.
pub(super) fn keep_latest<A: Array>(items: &mut SmallVec<A>, stamp: impl Fn(&A::Item) -> Stamp) {
    items.sort_by_key(|item| (stamp(item).lane, Reverse(stamp(item).seq)));
    items.dedup_by_key(|item| stamp(item).lane);
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    lane: LaneId,
    /// How many waits ago it was learnt.
    age: u32,
    seq: u64,
}

impl Entry {
    fn stamp(&self) -> Stamp {
        Stamp { lane: self.lane, seq: self.seq }
    }
}

/// The latest known operation of each of some lanes, sorted by lane.
#[derive(Clone, Debug, Default)]
pub(super) struct Clock(SmallVec<[Entry; FEW_LANES]>);

impl Clock {
    /// All that `clocks` know, and `stamps` too, as far as it is `wanted`. If that is more than
    /// `limit` lanes, those that were learnt longest ago are left out.
    pub(super) fn merged<'a>(
        clocks: impl Iterator<Item = &'a Self>,
        stamps: impl Iterator<Item = Stamp>,
        wanted: impl Fn(Stamp) -> bool,
        limit: usize,
    ) -> Self {
        let older = |entry: &Entry| Entry { age: entry.age.saturating_add(1), ..*entry };
        let mut entries: SmallVec<[Entry; 4 * FEW_LANES]> =
            stamps.map(|Stamp { lane, seq }| Entry { lane, age: 0, seq }).collect();
        clocks.for_each(|clock| entries.extend(clock.0.iter().map(older)));
        keep_latest(&mut entries, Entry::stamp);
        entries.retain(|entry| wanted(entry.stamp()));
        if entries.len() > limit {
            entries.select_nth_unstable_by_key(limit, |entry| entry.age);
            entries.truncate(limit);
            entries.sort_unstable_by_key(|entry| entry.lane);
        }
        Self(SmallVec::from_slice(&entries))
    }

    #[inline]
    pub(super) fn covers(&self, stamp: Stamp) -> bool {
        let found = self.0.binary_search_by_key(&stamp.lane, |entry| entry.lane);
        found.is_ok_and(|index| self.0[index].seq >= stamp.seq)
    }

    pub(super) fn stamps(&self) -> impl Iterator<Item = Stamp> + '_ {
        self.0.iter().map(Entry::stamp)
    }
}

/// The latest operation of each lane that has used a resource. Most often that is one lane.
pub(super) struct Users {
    /// Numbered zero until there is one.
    latest: Stamp,
    /// Of other lanes than the latest's. A long list may also hold stamps that are out of date.
    others: SmallVec<[Stamp; 1]>,
    /// How many more may be added before a long list is pruned.
    until_pruning: usize,
}

impl Users {
    pub(super) fn new() -> Self {
        Self { latest: Stamp { lane: 0, seq: 0 }, others: SmallVec::new(), until_pruning: 0 }
    }

    pub(super) fn only_lane(&self) -> Option<LaneId> {
        (self.latest.seq != 0 && self.others.is_empty()).then_some(self.latest.lane)
    }

    pub(super) fn are_few(&self) -> bool {
        self.others.len() <= FEW_LANES
    }

    /// Notes a newer operation of the only lane.
    #[inline]
    pub(super) fn go_on(&mut self, seq: u64) {
        self.latest.seq = seq;
    }

    /// Adds the newest operation of its lane, and forgets those that are over.
    pub(super) fn add(&mut self, stamp: Stamp, is_over: impl Fn(Stamp) -> bool) {
        let before = std::mem::replace(&mut self.latest, stamp);
        if before.seq != 0 && before.lane != stamp.lane {
            self.others.push(before);
        }
        if !self.are_few() {
            if let Some(left) = self.until_pruning.checked_sub(1) {
                self.until_pruning = left;
                return;
            }
            keep_latest(&mut self.others, |&other| other);
            self.until_pruning = self.others.len();
        }
        self.others.retain(|&mut other| other.lane != stamp.lane && !is_over(other));
    }

    pub(super) fn stamps(&self) -> impl Iterator<Item = Stamp> + '_ {
        self.others.iter().copied().chain((self.latest.seq != 0).then_some(self.latest))
    }
}
