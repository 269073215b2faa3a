//! The last write, and the last read of each lane, for every byte of one resource.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::clock::{FEW_LANES, Stamp, keep_latest};
use super::index::ClaimIndex;
use super::operation::{Access, Claim, Claiming, Origin, Tracking};
use super::pattern::Pattern;

/// Finished segments are kept up to this number, as a program tends to use the same ranges again.
const FIRST_SWEEP: usize = if cfg!(test) { 48 } else { 4096 };
/// The same for the sparse claims, which a search has to compare one by one.
const FIRST_SPARSE_SWEEP: usize = 32;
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
            return;
        }
        let mut recent = self.reads.iter_mut().rev().take(FEW_LANES);
        if let Some(read) = recent.find(|read| read.stamp.lane == record.stamp.lane) {
            *read = record.clone();
            return;
        }
        // A long list takes a lane twice rather than be searched, and is tidied when it is full.
        if self.reads.len() > FEW_LANES && self.reads.len() == self.reads.capacity() {
            keep_latest(&mut self.reads, |read| read.stamp);
            self.reads.reserve(self.reads.len());
        }
        self.reads.push(record.clone());
    }
}

/// Disjoint segments by their first byte. Bytes in no segment have no unfinished work.
pub(super) struct Ranges {
    segments: BTreeMap<usize, Segment>,
    sweep_at: usize,
    /// How many segments wide claims have walked over since the last sweep.
    walked: usize,
    /// The claims that no segment can stand for: those with gaps, and snapshots.
    sparse: ClaimIndex<Record>,
    /// How many more of their ranges may be added before the next sweep of them.
    sparse_room: usize,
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
            sparse: ClaimIndex::new(),
            sparse_room: FIRST_SPARSE_SWEEP,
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
            if !is_settled(stamp) {
                self.record(&claim, &Record { stamp, origin: None }, |_| false, |_| {});
            }
        }
        if self.sparse_room == 0 {
            self.sparse.retain(|record| !is_settled(record.stamp));
            let kept = self.sparse.iter().map(|(claim, _)| weight(claim));
            self.sparse_room = FIRST_SPARSE_SWEEP.max(kept.sum());
        }
        self.sweep(is_settled);
    }

    fn take_oldest(&mut self) -> Option<(Stamp, Claim)> {
        self.log.pop_front().or_else(|| self.recent.iter_mut().rev().find_map(Option::take))
    }

    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        self.segments.len() + self.log.len() + self.sparse.iter().count()
    }

    /// Reports what `claim` conflicts with, and records nothing. It may leave out the operations
    /// that `matters` turns down, which saves comparing two long patterns.
    pub(super) fn conflicts(
        &mut self,
        claim: &Claim,
        matters: impl Fn(Stamp) -> bool,
        mut found: impl FnMut(Earlier),
    ) {
        self.sparse_conflicts(claim, matters, &mut found);
        self.segment_conflicts(claim, &mut found);
    }

    /// The snapshots that read any of the bytes which `claim` writes.
    pub(super) fn snapshots(&self, claim: &Claim) -> impl Iterator<Item = Stamp> {
        let reads = |known: &Claim| known.tracking == Tracking::Snapshot && known.overlaps(claim);
        let rivals = self.sparse.rivals(claim);
        rivals.filter(move |(_, known, _)| reads(known)).map(|(.., record)| record.stamp)
    }

    /// Records the claim, and reports what it conflicts with as [`conflicts`](Self::conflicts) does.
    /// Returns how many more things there are to remember.
    pub(super) fn record(
        &mut self,
        claim: &Claim,
        record: &Record,
        matters: impl Fn(Stamp) -> bool,
        mut found: impl FnMut(Earlier),
    ) -> usize {
        match claim.tracking {
            Tracking::KeepAlive => return 0,
            Tracking::Snapshot => return self.record_sparse(claim, record),
            Tracking::Ordered => {}
        }
        if !self.sparse.is_empty() {
            self.sparse_conflicts(claim, matters, &mut found);
            self.forget_overwritten(claim);
        }
        if claim.pattern.is_some() {
            self.segment_conflicts(claim, &mut found);
            return self.record_sparse(claim, record);
        }
        let before = self.segments.len();
        match self.segments.get_mut(&claim.range.start) {
            Some(segment) if segment.end == claim.range.end => {
                segment.conflicts(claim.range.clone(), claim.access, &mut found);
                segment.touch(claim.access, record);
            }
            _ => {
                self.segment_conflicts(claim, &mut found);
                self.reshape(claim, record);
            }
        }
        self.segments.len().saturating_sub(before)
    }

    fn segment_conflicts(&mut self, claim: &Claim, found: &mut impl FnMut(Earlier)) {
        let Range { start, end } = claim.range;
        for (count, (&from, segment)) in self.segments.range(..end).rev().enumerate() {
            if segment.end <= start {
                break;
            }
            self.walked += usize::from(count >= WIDE);
            if claim.bytes().touches(from..segment.end) {
                segment.conflicts(from.max(start)..segment.end.min(end), claim.access, found);
            }
        }
    }

    fn sparse_conflicts(
        &self,
        claim: &Claim,
        matters: impl Fn(Stamp) -> bool,
        found: &mut impl FnMut(Earlier),
    ) {
        for (_, known, record) in self.sparse.rivals(claim) {
            if known.tracking == Tracking::Ordered && matters(record.stamp) && known.overlaps(claim)
            {
                let range =
                    known.range.start.max(claim.range.start)..known.range.end.min(claim.range.end);
                found(Earlier { record, access: known.access, range });
            }
        }
    }

    /// A write stands in for the sparse claims that it is plainly all over.
    fn forget_overwritten(&mut self, write: &Claim) {
        let covers = |known: &Claim| match write.pattern {
            None => write.range.start <= known.range.start && known.range.end <= write.range.end,
            Some(_) => write.range == known.range && write.pattern == known.pattern,
        };
        if write.access == Access::Write {
            let covered = (self.sparse.rivals(write))
                .filter(|(_, known, _)| known.tracking == Tracking::Ordered && covers(known));
            let covered: SmallVec<[_; 4]> = covered.map(|(key, ..)| key).collect();
            covered.into_iter().for_each(|key| drop(self.sparse.remove(key)));
        }
    }

    fn record_sparse(&mut self, claim: &Claim, record: &Record) -> usize {
        let lane = record.stamp.lane.into();
        let added = self.sparse.remove_same(claim, lane).map_or(weight(claim), |_| 0);
        self.sparse.insert(claim.clone(), lane, record.clone());
        self.sparse_room = self.sparse_room.saturating_sub(added);
        added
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

/// How many ranges' worth of memory a sparse claim takes.
fn weight(claim: &Claim) -> usize {
    if let Some(Pattern::Ranges(ranges)) = claim.pattern.as_deref() { ranges.len() } else { 1 }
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
