//! Stamps and vector clocks.

use smallvec::SmallVec;

/// A lane's slot in the tracker. A lane that reuses a slot goes on with its numbering, so the old
/// lane's stamps stay finished.
pub(crate) type LaneId = u32;

/// One operation: the `seq`th of its lane, counting from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub(crate) lane: LaneId,
    pub(crate) seq: u64,
}

/// The latest known operation of each of some lanes.
#[derive(Clone, Debug, Default)]
pub(super) struct Clock<const INLINE: usize = 8>(SmallVec<[Stamp; INLINE]>);

impl<const INLINE: usize> Clock<INLINE> {
    #[inline]
    pub(super) fn covers(&self, stamp: Stamp) -> bool {
        self.0.iter().any(|known| known.lane == stamp.lane && known.seq >= stamp.seq)
    }

    #[inline]
    pub(super) fn advance(&mut self, stamp: Stamp) {
        match self.0.iter_mut().find(|known| known.lane == stamp.lane) {
            Some(known) => known.seq = known.seq.max(stamp.seq),
            None => self.0.push(stamp),
        }
    }

    pub(super) fn retain(&mut self, mut keep: impl FnMut(Stamp) -> bool) {
        self.0.retain(|stamp| keep(*stamp));
    }

    pub(super) fn stamps(&self) -> impl Iterator<Item = Stamp> + '_ {
        self.0.iter().copied()
    }
}

/// The latest operation of each lane that has used a resource. Most often that is one lane.
pub(super) struct Users {
    /// Numbered zero until there is one.
    latest: Stamp,
    /// Of other lanes than the latest's.
    others: Clock<1>,
}

impl Users {
    pub(super) fn new() -> Self {
        Self { latest: Stamp { lane: 0, seq: 0 }, others: Clock::default() }
    }

    pub(super) fn only_lane(&self) -> Option<LaneId> {
        (self.latest.seq != 0 && self.others.0.is_empty()).then_some(self.latest.lane)
    }

    /// Notes a newer operation of the only lane.
    #[inline]
    pub(super) fn go_on(&mut self, seq: u64) {
        self.latest.seq = seq;
    }

    /// Adds the newest operation of its lane, and forgets those that are over.
    pub(super) fn add(&mut self, stamp: Stamp, is_over: impl Fn(Stamp) -> bool) {
        let stays = |was: Stamp| was.seq != 0 && was.lane != stamp.lane && !is_over(was);
        self.others.retain(stays);
        let before = std::mem::replace(&mut self.latest, stamp);
        if stays(before) {
            self.others.0.push(before);
        }
    }

    pub(super) fn stamps(&self) -> impl Iterator<Item = Stamp> + '_ {
        self.others.stamps().chain((self.latest.seq != 0).then_some(self.latest))
    }
}
