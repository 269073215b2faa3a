//! The last write, and each stream's last read, of every byte of one resource.

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::SmallVec;

use crate::clock::{FEW_STREAMS, OpId, keep_latest};
use crate::index::ClaimIndex;
use crate::operation::{Access, Claim, Tracking};
use crate::pattern::Pattern;

/// Finished claims with gaps are kept up to this number. A search has to compare each of them.
const FIRST_SPARSE_PRUNING: usize = 32;
/// A claim that spans more segments than this counts towards the next pruning.
const WIDE: usize = 16;
/// How many ranges of other claims' patterns one claim is compared with, which takes a millisecond.
const MOST_COMPARED: usize = 200_000;

/// An operation that has touched some bytes.
#[derive(Clone)]
pub struct Record<T> {
    /// Which operation.
    pub op: OpId,
    /// What else the history's owner wants to remember of it.
    pub note: T,
}

/// An earlier access that conflicts with a claim.
pub struct Conflict<'a, T> {
    /// Who made it.
    pub record: &'a Record<T>,
    /// Whether it read or wrote.
    pub access: Access,
    /// Where the two meet.
    pub range: Range<usize>,
    /// False if only their spans are known to overlap, because there were too many ranges to compare.
    pub is_certain: bool,
}

/// Some neighbouring bytes that have the same history.
#[derive(Clone)]
struct Segment<T> {
    end: usize,
    write: Option<Record<T>>,
    reads: SmallVec<[Record<T>; 1]>,
}

impl<T: Clone> Segment<T> {
    fn untouched(end: usize) -> Self {
        Self { end, write: None, reads: SmallVec::new() }
    }

    /// Returns whether any work is left.
    fn forget(&mut self, is_over: impl Fn(OpId) -> bool) -> bool {
        self.write.take_if(|write| is_over(write.op));
        self.reads.retain(|read| !is_over(read.op));
        self.write.is_some() || !self.reads.is_empty()
    }

    fn has_same_work(&self, other: &Self) -> bool {
        let op = |record: &Record<T>| record.op;
        self.write.as_ref().map(op) == other.write.as_ref().map(op)
            && self.reads.iter().map(op).eq(other.reads.iter().map(op))
    }

    #[inline]
    fn conflicts(&self, range: Range<usize>, access: Access, found: &mut impl FnMut(Conflict<T>)) {
        if let Some(record) = &self.write {
            found(Conflict {
                record,
                access: Access::Write,
                range: range.clone(),
                is_certain: true,
            });
        }
        if access == Access::Write {
            for record in &self.reads {
                let (access, range) = (Access::Read, range.clone());
                found(Conflict { record, access, range, is_certain: true });
            }
        }
    }

    #[inline]
    fn touch(&mut self, access: Access, record: &Record<T>) {
        if access == Access::Write {
            self.write = Some(record.clone());
            self.reads.clear();
            return;
        }
        let mut recent = self.reads.iter_mut().rev().take(FEW_STREAMS);
        if let Some(read) = recent.find(|read| read.op.stream == record.op.stream) {
            *read = record.clone();
            return;
        }
        // A long list is not searched, so it may have a stream twice until it is full and is tidied.
        if self.reads.len() > FEW_STREAMS && self.reads.len() == self.reads.capacity() {
            keep_latest(&mut self.reads, |read| read.op);
            self.reads.reserve(self.reads.len());
        }
        self.reads.push(record.clone());
    }
}

/// Who has read and written which bytes of one resource.
pub struct History<T> {
    /// Disjoint segments, by their first byte. Bytes in no segment have no unfinished work.
    segments: BTreeMap<usize, Segment<T>>,
    first_sweep: usize,
    sweep_at: usize,
    /// How many segments wide claims have walked over since the last pruning.
    walked: usize,
    /// The claims that no segment can stand for: those with gaps, and snapshots.
    sparse: ClaimIndex<Record<T>>,
    /// How many more of their ranges may be added before they are pruned again.
    sparse_room: usize,
}

impl<T: Clone> History<T> {
    /// A history that keeps finished work until it has `first_sweep` segments. A program tends to use
    /// the same ranges again, and finding a segment costs less than making one.
    pub fn new(first_sweep: usize) -> Self {
        Self {
            segments: BTreeMap::new(),
            first_sweep,
            sweep_at: first_sweep,
            walked: 0,
            sparse: ClaimIndex::new(),
            sparse_room: FIRST_SPARSE_PRUNING,
        }
    }

    /// Forgets the operations that are over, if enough has been recorded to make that worth while.
    pub fn tidy(&mut self, is_over: impl Fn(OpId) -> bool) {
        if self.sparse_room == 0 {
            self.sparse.retain(|record| !is_over(record.op));
            let kept = self.sparse.iter().map(|(claim, _)| weight(claim));
            self.sparse_room = FIRST_SPARSE_PRUNING.max(kept.sum());
        }
        if self.segments.len() >= self.sweep_at || self.walked > 4 * self.segments.len() {
            self.prune(is_over);
        }
    }

    /// Forgets all that is known of the bytes in `range`.
    pub fn forget(&mut self, range: Range<usize>) {
        self.forget_overwritten(&Claim::new(0, range.clone(), Access::Write));
        self.remove_segments(range);
    }

    /// Forgets some operations, whether or not they are over.
    pub(crate) fn forget_operations(&mut self, is_gone: impl Fn(OpId) -> bool) {
        self.sparse.retain(|record| !is_gone(record.op));
        self.prune(is_gone);
    }

    /// Records a claim that has not waited for what it conflicts with, and so cannot stand in for that.
    pub(crate) fn record_beside(&mut self, claim: &Claim, record: &Record<T>) {
        if claim.tracking != Tracking::KeepAlive && !claim.range.is_empty() {
            self.record_sparse(claim, record);
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.segments.len() + self.sparse.iter().count()
    }

    /// Reports what `claim` conflicts with, and records nothing. It may leave out the
    /// operations for which `matters` is false, which saves comparing two long patterns.
    pub fn conflicts(
        &mut self,
        claim: &Claim,
        matters: impl Fn(OpId) -> bool,
        mut found: impl FnMut(Conflict<T>),
    ) {
        self.sparse_conflicts(claim, matters, &mut found);
        self.segment_conflicts(claim, &mut found);
    }

    /// The snapshots that read any of the bytes which `claim` writes.
    pub(crate) fn snapshots(&self, claim: &Claim) -> impl Iterator<Item = OpId> {
        let reads = |known: &Claim| known.tracking == Tracking::Snapshot && known.overlaps(claim);
        let candidates = self.sparse.candidates(claim);
        candidates.filter(move |(_, known, _)| reads(known)).map(|(.., record)| record.op)
    }

    /// Records the claim, and reports what it conflicts with as [`conflicts`](Self::conflicts) does.
    /// Returns how many more things there are to remember.
    pub fn record(
        &mut self,
        claim: &Claim,
        record: &Record<T>,
        matters: impl Fn(OpId) -> bool,
        mut found: impl FnMut(Conflict<T>),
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

    fn segment_conflicts(&mut self, claim: &Claim, found: &mut impl FnMut(Conflict<T>)) {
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
        matters: impl Fn(OpId) -> bool,
        found: &mut impl FnMut(Conflict<T>),
    ) {
        let mut compared = 0;
        for (_, known, record) in self.sparse.candidates(claim) {
            if known.tracking != Tracking::Ordered || !matters(record.op) {
                continue;
            }
            // Interleaved batches would otherwise take time in the square of their number.
            let is_certain = compared < MOST_COMPARED || weight(known) == 1;
            compared += weight(known).min(weight(claim));
            if !is_certain || known.overlaps(claim) {
                let range =
                    known.range.start.max(claim.range.start)..known.range.end.min(claim.range.end);
                found(Conflict { record, access: known.access, range, is_certain });
            }
        }
    }

    /// Drops the sparse claims that `write` covers. Later work that conflicts with one of them also
    /// conflicts with the write.
    fn forget_overwritten(&mut self, write: &Claim) {
        let covers = |known: &Claim| match write.pattern {
            None => write.range.start <= known.range.start && known.range.end <= write.range.end,
            Some(_) => write.range == known.range && write.pattern == known.pattern,
        };
        if write.access == Access::Write {
            let covered = (self.sparse.candidates(write))
                .filter(|(_, known, _)| known.tracking == Tracking::Ordered && covers(known));
            let covered: SmallVec<[_; 4]> = covered.map(|(key, ..)| key).collect();
            covered.into_iter().for_each(|key| drop(self.sparse.remove(key)));
        }
    }

    fn record_sparse(&mut self, claim: &Claim, record: &Record<T>) -> usize {
        let stream = record.op.stream;
        let added = self.sparse.remove_same(claim, stream).map_or(weight(claim), |_| 0);
        self.sparse.insert(claim.clone(), stream, record.clone());
        self.sparse_room = self.sparse_room.saturating_sub(added);
        added
    }

    /// Forgets work that is over, and joins the segments that are then alike. This runs when the
    /// segments have doubled or been walked over a few times, so it adds a constant to each step.
    fn prune(&mut self, is_over: impl Fn(OpId) -> bool) {
        let mut kept: Vec<(usize, Segment<T>)> = Vec::new();
        for (start, mut segment) in std::mem::take(&mut self.segments) {
            match (segment.forget(&is_over), kept.last_mut()) {
                (false, _) => {}
                (true, Some((_, last))) if last.end == start && last.has_same_work(&segment) => {
                    last.end = segment.end;
                }
                (true, _) => kept.push((start, segment)),
            }
        }
        self.segments = kept.into_iter().collect();
        self.sweep_at = self.first_sweep.max(2 * self.segments.len());
        self.walked = 0;
    }

    fn reshape(&mut self, claim: &Claim, record: &Record<T>) {
        let Range { start, end } = claim.range;
        if start == end {
            return;
        }
        if claim.access == Access::Write {
            self.remove_segments(start..end);
        } else {
            self.split_at(start);
            self.split_at(end);
        }
        let mut at = start;
        while at < end {
            let gap_end = self.segments.range(at..end).next().map_or(end, |(&next, _)| next);
            let segment = self.segments.entry(at).or_insert_with(|| Segment::untouched(gap_end));
            segment.touch(claim.access, record);
            at = segment.end;
        }
    }

    fn remove_segments(&mut self, range: Range<usize>) {
        self.split_at(range.start);
        self.split_at(range.end);
        while let Some((&inner, _)) = self.segments.range(range.clone()).next() {
            self.segments.remove(&inner);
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
