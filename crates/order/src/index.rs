//! Claims that may overlap each other, indexed by their spans.

use std::collections::BTreeMap;

use crate::operation::{Access, Claim, ToClaim};

/// Sorts claims by their rough length, and then by their start. For each length, a search then knows
/// how far before its own span an overlapping claim can start.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct IndexKey {
    writes: bool,
    /// The binary logarithm of the span's length, rounded down.
    magnitude: u32,
    start: usize,
    owner: u64,
    serial: u64,
}

impl IndexKey {
    fn first_of(claim: &Claim, owner: u64) -> Self {
        let (writes, magnitude) = (claim.access == Access::Write, claim.range.len().max(1).ilog2());
        Self { writes, magnitude, start: claim.range.start, owner, serial: 0 }
    }
}

/// Each claim has an owner, by which it is removed, and a value.
pub(crate) struct ClaimIndex<T> {
    entries: BTreeMap<IndexKey, (Claim, T)>,
    /// For reads and for writes, a bit for each magnitude that may be present.
    magnitudes: [u64; 2],
    inserted: u64,
}

impl<T> ClaimIndex<T> {
    pub(crate) fn new() -> Self {
        Self { entries: BTreeMap::new(), magnitudes: [0; 2], inserted: 0 }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &(Claim, T)> {
        self.entries.values()
    }

    pub(crate) fn insert(&mut self, claim: Claim, owner: u64, value: T) -> IndexKey {
        if self.entries.is_empty() {
            self.magnitudes = [0; 2];
        }
        self.inserted += 1;
        let key = IndexKey { serial: self.inserted, ..IndexKey::first_of(&claim, owner) };
        self.magnitudes[usize::from(key.writes)] |= 1 << key.magnitude;
        self.entries.insert(key, (claim, value));
        key
    }

    /// Removes one of `owner`'s claims that is the same as `claim`, if there is one.
    pub(crate) fn remove_same(&mut self, claim: &Claim, owner: u64) -> Option<T> {
        let first = IndexKey::first_of(claim, owner);
        let mut alike = self.entries.range(first..=IndexKey { serial: u64::MAX, ..first });
        let (&key, _) = alike.find(|(_, (known, _))| known.is_like(claim))?;
        self.remove(key)
    }

    pub(crate) fn remove(&mut self, key: IndexKey) -> Option<T> {
        self.entries.remove(&key).map(|(_, value)| value)
    }

    pub(crate) fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        self.entries.retain(|_, (_, value)| keep(value));
    }

    /// The claims that would conflict with `claim` if neither had gaps.
    pub(crate) fn candidates(&self, claim: &Claim) -> impl Iterator<Item = (IndexKey, &Claim, &T)> {
        let (start, end) = (claim.range.start, claim.range.end);
        let reads = if claim.access == Access::Write { self.magnitudes[0] } else { 0 };
        let groups = [(false, reads), (true, self.magnitudes[1])].into_iter().flat_map(
            |(writes, magnitudes)| set_bits(magnitudes).map(move |magnitude| (writes, magnitude)),
        );
        let near = groups.flat_map(move |(writes, magnitude)| {
            let at = |start| IndexKey { writes, magnitude, start, owner: 0, serial: 0 };
            self.entries.range(at(start.saturating_sub(2 << magnitude))..at(end))
        });
        near.map(|(&key, (known, value))| (key, known, value))
            .filter(move |(_, known, _)| known.range.end > start)
    }
}

fn set_bits(mut bits: u64) -> impl Iterator<Item = u32> {
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros())?;
        bits &= bits - 1;
        Some(lowest)
    })
}
