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

    /// Whether `lane` is the only one that is known.
    #[inline]
    pub(super) fn is_of(&self, lane: LaneId) -> bool {
        matches!(self.0[..], [only] if only.lane == lane)
    }

    /// Moves on the one lane that is known.
    #[inline]
    pub(super) fn set_only(&mut self, stamp: Stamp) {
        self.0[0] = stamp;
    }

    pub(super) fn retain(&mut self, mut keep: impl FnMut(Stamp) -> bool) {
        self.0.retain(|stamp| keep(*stamp));
    }

    pub(super) fn stamps(&self) -> impl Iterator<Item = Stamp> + '_ {
        self.0.iter().copied()
    }
}
