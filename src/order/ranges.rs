//! The last write, and the last read of each lane, for every byte of one resource.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::clock::Stamp;
use super::operation::{Access, Claim, Claiming, Origin};

/// Finished segments are kept up to this number, as a program tends to use the same ranges again.
const FIRST_SWEEP: usize = if cfg!(test) { 48 } else { 4096 };
/// A claim that spans more segments than this counts towards the next sweep.
const WIDE: usize = 16;

#[derive(Clone)]
pub(super) struct Record {
    pub(super) stamp: Stamp,
    pub(super) origin: Option<Arc<Origin>>,
}

/// An earlier access that conflicts with a claim, over `range`.
pub(super) struct Earlier<'a> {
    pub(super) record: &'a Record,
    pub(super) access: Access,
    pub(super) range: Range<usize>,
}

#[derive(Clone)]
struct Segment {
    end: usize,
    write: Option<Record>,
    reads: SmallVec<[Record; 1]>,
}

impl Segment {
    fn untouched(end: usize) -> Self {
        Self { end, write: None, reads: SmallVec::new() }
    }

    /// Returns whether any work is left.
    fn forget(&mut self, is_settled: impl Fn(Stamp) -> bool) -> bool {
        self.write.take_if(|write| is_settled(write.stamp));
        self.reads.retain(|read| !is_settled(read.stamp));
        self.write.is_some() || !self.reads.is_empty()
    }

    fn has_same_work(&self, other: &Self) -> bool {
        let stamp = |record: &Record| record.stamp;
        self.write.as_ref().map(stamp) == other.write.as_ref().map(stamp)
            && self.reads.iter().map(stamp).eq(other.reads.iter().map(stamp))
    }

    #[inline]
    fn conflicts(&self, range: Range<usize>, access: Access, found: &mut impl FnMut(Earlier)) {
        if let Some(record) = &self.write {
            found(Earlier { record, access: Access::Write, range: range.clone() });
        }
        if access == Access::Write {
            for record in &self.reads {
                found(Earlier { record, access: Access::Read, range: range.clone() });
            }
        }
    }

    #[inline]
    fn touch(&mut self, access: Access, record: &Record) {
        if access == Access::Write {
            self.write = Some(record.clone());
            self.reads.clear();
        } else if let Some(read) = self.reads.iter_mut().find(|r| r.stamp.lane == record.stamp.lane)
        {
            *read = record.clone();
        } else {
            self.reads.push(record.clone());
        }
    }
}

/// Disjoint segments by their first byte. Bytes in no segment have no unfinished work.
pub(super) struct Ranges {
    segments: BTreeMap<usize, Segment>,
    sweep_at: usize,
    /// How many segments wide claims have walked over since the last sweep.
    walked: usize,
    /// Newer claims, oldest first. Most finish before another lane or the host comes to the
    /// resource, and so never need a place among the segments.
    log: VecDeque<(Stamp, Claim)>,
    /// The log's last two entries, newest first. A loop tends to write and read the same range again
    /// and again, and then only the stamps here change.
    recent: [Option<(Stamp, Claim)>; 2],
}

impl Ranges {
    pub(super) fn new() -> Self {
        Self {
            segments: BTreeMap::new(),
            sweep_at: FIRST_SWEEP,
            walked: 0,
            log: VecDeque::new(),
            recent: [None, None],
        }
    }

    /// Records claims that are known to need no wait.
    #[inline(always)]
    pub(super) fn log(
        &mut self,
        claims: &[impl Claiming],
        stamp: Stamp,
        is_settled: impl Fn(Stamp) -> bool,
    ) {
        if let [only] = claims {
            let [last, before] = &mut self.recent;
            if renew(last, stamp, &only.claim()) {
                return;
            }
            if renew(before, stamp, &only.claim()) {
                return std::mem::swap(last, before);
            }
        }
        self.log_afresh(claims, stamp, is_settled);
    }

    #[inline(never)]
    fn log_afresh(
        &mut self,
        claims: &[impl Claiming],
        stamp: Stamp,
        is_settled: impl Fn(Stamp) -> bool,
    ) {
        while self.log.front().is_some_and(|&(old, _)| is_settled(old)) {
            self.log.pop_front();
        }
        for claim in claims {
            let [last, before] = &mut self.recent;
            if let Some(older) = std::mem::replace(before, last.replace((stamp, claim.claim())))
                && (older.0 == stamp || !is_settled(older.0))
            {
                self.log.push_back(older);
            }
        }
    }

    /// Moves the log into the segments. Call it before asking for conflicts, or recording.
    pub(super) fn catch_up(&mut self, is_settled: impl Fn(Stamp) -> bool) {
        while let Some((stamp, claim)) = self.take_oldest() {
            if claim.ordered && !is_settled(stamp) {
                self.record(&claim, &Record { stamp, origin: None }, |_| {});
            }
        }
        self.sweep(is_settled);
    }

    fn take_oldest(&mut self) -> Option<(Stamp, Claim)> {
        self.log.pop_front().or_else(|| self.recent.iter_mut().rev().find_map(Option::take))
    }

    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        self.segments.len() + self.log.len()
    }

    /// Reports what `claim` conflicts with, and records nothing.
    pub(super) fn conflicts(&mut self, claim: &Claim, mut found: impl FnMut(Earlier)) {
        let Range { start, end } = claim.range;
        if start == end {
            return;
        }
        for (count, (&from, segment)) in self.segments.range(..end).rev().enumerate() {
            if segment.end <= start {
                break;
            }
            self.walked += usize::from(count >= WIDE);
            segment.conflicts(from.max(start)..segment.end.min(end), claim.access, &mut found);
        }
    }

    /// Records the claim, and reports what it conflicts with.
    pub(super) fn record(
        &mut self,
        claim: &Claim,
        record: &Record,
        mut found: impl FnMut(Earlier),
    ) {
        match self.segments.get_mut(&claim.range.start) {
            Some(segment) if segment.end == claim.range.end => {
                segment.conflicts(claim.range.clone(), claim.access, &mut found);
                segment.touch(claim.access, record);
            }
            _ => {
                self.conflicts(claim, found);
                self.reshape(claim, record);
            }
        }
    }

    /// Forgets settled work, and joins segments that are then alike, whenever they have doubled or
    /// been walked over a few times. That is a constant cost for each step of other work.
    fn sweep(&mut self, is_settled: impl Fn(Stamp) -> bool) {
        if self.segments.len() < self.sweep_at && self.walked <= 4 * self.segments.len() {
            return;
        }
        let mut kept: Vec<(usize, Segment)> = Vec::new();
        for (start, mut segment) in std::mem::take(&mut self.segments) {
            match (segment.forget(&is_settled), kept.last_mut()) {
                (false, _) => {}
                (true, Some((_, last))) if last.end == start && last.has_same_work(&segment) => {
                    last.end = segment.end;
                }
                (true, _) => kept.push((start, segment)),
            }
        }
        self.segments = kept.into_iter().collect();
        self.sweep_at = FIRST_SWEEP.max(2 * self.segments.len());
        self.walked = 0;
    }

    fn reshape(&mut self, claim: &Claim, record: &Record) {
        let Range { start, end } = claim.range;
        if start == end {
            return;
        }
        self.split_at(start);
        self.split_at(end);
        if claim.access == Access::Write {
            while let Some((&inner, _)) = self.segments.range(start..end).next() {
                self.segments.remove(&inner);
            }
        }
        let mut at = start;
        while at < end {
            let gap_end = self.segments.range(at..end).next().map_or(end, |(&next, _)| next);
            let segment = self.segments.entry(at).or_insert_with(|| Segment::untouched(gap_end));
            segment.touch(claim.access, record);
            at = segment.end;
        }
    }

    fn split_at(&mut self, at: usize) {
        if let Some((_, segment)) = self.segments.range_mut(..at).next_back()
            && segment.end > at
        {
            let upper = segment.clone();
            segment.end = at;
            self.segments.insert(at, upper);
        }
    }
}

/// Moves an entry of the log on to `stamp`, if it is the same claim on the same lane. Whatever
/// conflicts with the earlier one does so with the later one too.
#[inline(always)]
fn renew(entry: &mut Option<(Stamp, Claim)>, stamp: Stamp, claim: &Claim) -> bool {
    match entry {
        Some((was, same)) if was.lane == stamp.lane && same.is_like(claim) => {
            was.seq = stamp.seq;
            true
        }
        _ => false,
    }
}
