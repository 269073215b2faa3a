//! Operations' numbers, and vector clocks.

use std::cmp::Reverse;
use std::collections::VecDeque;

use smallvec::{Array, SmallVec};

/// Up to this many streams, searching a list costs less than sorting it.
pub(crate) const FEW_STREAMS: usize = 8;

/// Names a stream. The tracker gives a closed stream's id to a later one, which goes on with its
/// sequence numbers, so the old stream's operations still count as finished.
pub type StreamId = u64;

/// Names an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OpId {
    /// The stream that it is on.
    pub stream: StreamId,
    /// Its sequence number on that stream, counting from 1.
    pub seq: u64,
}

/// Sorts `items` by stream, and keeps the latest of each.
pub(crate) fn keep_latest<A: Array>(items: &mut SmallVec<A>, op: impl Fn(&A::Item) -> OpId) {
    items.sort_by_key(|item| (op(item).stream, Reverse(op(item).seq)));
    items.dedup_by_key(|item| op(item).stream);
}

#[derive(Clone, Copy, Debug)]
struct ClockEntry {
    op: OpId,
    /// How many waits have come since the clock learnt of it, counting that one.
    age: u32,
}

/// A vector clock: for each of some streams, the last operation that is known to come before.
#[derive(Clone, Debug, Default)]
pub struct Clock(SmallVec<[ClockEntry; FEW_STREAMS]>);

impl Clock {
    /// Joins `clocks` and `ops`, and keeps what is `wanted`. It keeps at most `limit` streams, which
    /// the first clock must not exceed, and drops those that were learnt of longest ago.
    #[inline]
    pub fn merged<'a>(
        mut clocks: impl Iterator<Item = &'a Self>,
        ops: impl Iterator<Item = OpId>,
        wanted: impl Fn(OpId) -> bool,
        limit: usize,
    ) -> Self {
        let older = |entry: &ClockEntry| ClockEntry { age: entry.age.saturating_add(1), ..*entry };
        let mut merged = Self(SmallVec::from_slice(clocks.next().map_or(&[], |first| &first.0)));
        let (all, mut kept) = (&mut merged.0[..], 0);
        for index in 0..all.len() {
            all[kept] = older(&all[index]);
            kept += usize::from(wanted(all[kept].op));
        }
        merged.0.truncate(kept);
        let known = clocks.flat_map(|clock| &clock.0).map(older);
        let new = known.chain(ops.map(|op| ClockEntry { op, age: 1 }));
        new.filter(|entry| wanted(entry.op)).for_each(|entry| merged.learn(entry, limit));
        merged
    }

    #[inline]
    fn learn(&mut self, new: ClockEntry, limit: usize) {
        let place = self.place_of(new.op.stream);
        let has_room = self.0.len() < limit;
        match self.0.get_mut(place).filter(|known| known.op.stream == new.op.stream) {
            Some(known) if known.op.seq <= new.op.seq => *known = new,
            Some(_) => {}
            None if has_room => self.0.insert(place, new),
            None => {
                let oldest = self.0.iter().enumerate().max_by_key(|(_, entry)| entry.age);
                if let Some((oldest, _)) = oldest.filter(|(_, entry)| entry.age > new.age) {
                    self.0.remove(oldest);
                    self.0.insert(place - usize::from(oldest < place), new);
                }
            }
        }
    }

    /// Whether `op` is known to come before.
    #[inline]
    pub fn covers(&self, op: OpId) -> bool {
        let known = self.0.get(self.place_of(op.stream));
        known.is_some_and(|known| known.op.stream == op.stream && known.op.seq >= op.seq)
    }

    /// The index that the stream's entry has, or would have.
    #[inline]
    fn place_of(&self, stream: StreamId) -> usize {
        let is_before = |entry: &ClockEntry| entry.op.stream < stream;
        // A clock has mostly left the cache, and a search would fetch its lines one after another.
        match self.0.len() {
            ..=FEW_STREAMS => self.0.iter().filter(|entry| is_before(entry)).count(),
            _ => self.0.partition_point(is_before),
        }
    }

    /// The last operation of each stream that the clock knows.
    pub fn ops(&self) -> impl ExactSizeIterator<Item = OpId> + '_ {
        self.0.iter().map(|entry| entry.op)
    }
}

/// One stream's clock at each of its operations. It changes only when the stream waits for another.
pub struct ClockHistory<C = Clock>(VecDeque<(u64, C)>);

impl<C: Default> Default for ClockHistory<C> {
    fn default() -> Self {
        Self([(0, C::default())].into())
    }
}

impl<C> ClockHistory<C> {
    /// The clock of operation number `seq`.
    #[inline]
    pub fn at(&self, seq: u64) -> &C {
        // Nearly every question is about the stream's last operation, or about its last finished one.
        match (self.0.back(), self.0.get(1)) {
            (Some((from, last)), _) if *from <= seq => return last,
            (_, Some((second, _))) if seq < *second => return &self.0[0].1,
            _ => {}
        }
        let later = self.0.partition_point(|&(from, _)| from <= seq);
        &self.0[later.saturating_sub(1)].1
    }

    /// Sets the clock from `seq` on, and drops those that only operations before `oldest` had.
    #[inline]
    pub fn set(&mut self, seq: u64, clock: C, oldest: u64) {
        while self.0.get(1).is_some_and(|&(from, _)| from <= oldest) {
            self.0.pop_front();
        }
        // An operation that waits for several others needs only its last clock.
        if self.0.back().is_some_and(|&(from, _)| from == seq) {
            self.0.pop_back();
        }
        self.0.push_back((seq, clock));
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }
}

/// The latest operation of each stream that has used a resource. Most often that is one stream.
pub(crate) struct Users {
    /// Its sequence number is zero until the resource has been used.
    latest: OpId,
    /// Those of the other streams. A long list may also hold operations that newer ones replace.
    others: SmallVec<[OpId; 1]>,
    /// How many more may be added before a long list is pruned.
    until_pruning: usize,
}

impl Users {
    pub(crate) fn new() -> Self {
        Self { latest: OpId { stream: 0, seq: 0 }, others: SmallVec::new(), until_pruning: 0 }
    }

    pub(crate) fn only_stream(&self) -> Option<StreamId> {
        (self.latest.seq != 0 && self.others.is_empty()).then_some(self.latest.stream)
    }

    pub(crate) fn are_few(&self) -> bool {
        self.others.len() <= FEW_STREAMS
    }

    /// Notes a newer operation of the only stream.
    #[inline]
    pub(crate) fn advance(&mut self, seq: u64) {
        self.latest.seq = seq;
    }

    /// Adds the newest operation of its stream, and forgets those that are over.
    pub(crate) fn add(&mut self, op: OpId, is_over: impl Fn(OpId) -> bool) {
        let before = std::mem::replace(&mut self.latest, op);
        if before.seq != 0 && before.stream != op.stream {
            // While the same few streams take turns, there is nothing to gain by forgetting one.
            if self.are_few()
                && let Some(own) = self.others.iter_mut().find(|other| other.stream == op.stream)
            {
                *own = before;
                return;
            }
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
        self.others.retain(|&mut other| other.stream != op.stream && !is_over(other));
    }

    pub(crate) fn ops(&self) -> impl Iterator<Item = OpId> + '_ {
        self.others.iter().copied().chain((self.latest.seq != 0).then_some(self.latest))
    }
}
