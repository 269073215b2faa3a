//! The open maps, scopes and transfers of one resource.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::index::{ClaimIndex, IndexKey};
use crate::operation::{Access, Claim, Held, HoldId, Holder, Refusal, ToClaim, Tracking};
use crate::pattern::Pattern;

/// More ranges than this are quicker to hold as one pattern than one by one.
const FEW_RANGES: usize = 8;

#[derive(Clone, Copy)]
struct HoldEntry {
    id: HoldId,
    by: Holder,
    thread: u64,
}

pub(crate) struct Holds {
    claims: ClaimIndex<HoldEntry>,
    keys: BTreeMap<HoldId, SmallVec<[IndexKey; 1]>>,
    maps: usize,
}

impl Holds {
    pub(crate) fn new() -> Self {
        Self { claims: ClaimIndex::new(), keys: BTreeMap::new(), maps: 0 }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.claims.is_empty()
    }

    pub(crate) fn has_map(&self) -> bool {
        self.maps > 0
    }

    /// `claims` must all be on this resource.
    pub(crate) fn add(&mut self, id: HoldId, by: Holder, thread: u64, claims: &[impl ToClaim]) {
        let mut insert = |claim| {
            self.maps += usize::from(by == Holder::Map);
            self.keys.entry(id).or_default().push(self.claims.insert(
                claim,
                id,
                HoldEntry { id, by, thread },
            ));
        };
        for access in [Access::Read, Access::Write] {
            let alike = claims.iter().map(ToClaim::claim).filter(|claim| claim.access == access);
            match as_pattern(alike.clone()) {
                Some(all) => insert(all),
                None => alike.for_each(&mut insert),
            }
        }
    }

    pub(crate) fn remove(&mut self, id: HoldId) {
        for key in self.keys.remove(&id).into_iter().flatten() {
            let removed = self.claims.remove(key);
            self.maps -= usize::from(removed.is_some_and(|hold| hold.by == Holder::Map));
        }
    }

    /// Refuses claim number `index` of `thread` if there is any hold that `counts`.
    pub(crate) fn refuse_any(
        &self,
        (index, thread): (usize, u64),
        counts: impl Fn(HoldId, Holder) -> bool,
    ) -> Result<(), Refusal> {
        let found = self.claims.iter().filter(|(_, hold)| counts(hold.id, hold.by));
        refuse(index, thread, found.map(|(held, hold)| (held, hold)))
    }

    /// Refuses claim number `index` of `thread` if a hold that `counts` conflicts with it.
    pub(crate) fn refuse_conflict(
        &self,
        (index, thread): (usize, u64),
        claim: &Claim,
        counts: impl Fn(HoldId, Holder) -> bool,
    ) -> Result<(), Refusal> {
        let keeps_out = |held: &Claim, hold: &HoldEntry| match claim.tracking {
            Tracking::Ordered => true,
            // A snapshot may race with the GPU, but a mutable slice must be the host's alone.
            Tracking::Snapshot => hold.by == Holder::Map && held.access == Access::Write,
            Tracking::KeepAlive => false,
        };
        let found = self.claims.candidates(claim).filter(|&(_, held, hold)| {
            counts(hold.id, hold.by) && keeps_out(held, hold) && held.overlaps(claim)
        });
        refuse(index, thread, found.map(|(_, held, hold)| (held, hold)))
    }
}

/// Fails if there are any `holds`. It names one of the thread's own if it can, since no wait ends that.
fn refuse<'a>(
    claim: usize,
    thread: u64,
    holds: impl Iterator<Item = (&'a Claim, &'a HoldEntry)>,
) -> Result<(), Refusal> {
    let is_own = |hold: &HoldEntry| hold.thread == thread && hold.by != Holder::Transfer;
    let Some((held, hold)) = holds.min_by_key(|(_, hold)| !is_own(hold)) else { return Ok(()) };
    Err(Refusal::Held(Held {
        claim,
        id: hold.id,
        by: hold.by,
        range: held.range.clone(),
        is_own: is_own(hold),
    }))
}

/// One claim for all of these, if they are many plain ranges in order, as a batch's are.
fn as_pattern(claims: impl Iterator<Item = Claim> + Clone) -> Option<Claim> {
    let (model, mut ranges) = (claims.clone().nth(FEW_RANGES)?, Vec::<Range<usize>>::new());
    for Claim { range, pattern, tracking, .. } in claims {
        let follows = ranges.last().is_none_or(|last| last.end <= range.start);
        if !follows || range.is_empty() || pattern.is_some() || tracking != model.tracking {
            return None;
        }
        ranges.push(range);
    }
    let range = ranges[0].start..ranges[ranges.len() - 1].end;
    Some(Claim { range, pattern: Some(Arc::new(Pattern::Ranges(ranges.into()))), ..model })
}
