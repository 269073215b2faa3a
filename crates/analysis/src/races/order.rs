//! Works out which operations are ordered, with a vector clock for each stream.

use std::sync::Arc;

use curail_order::{Clock, ClockHistory, OpId, StreamId};
use rustc_hash::FxHashMap;

use crate::StreamKind;

/// A clock's own entries are merged into a new shared part once there are more than this many, and
/// more than the square root of the shared ones. That balances the cost of the two parts.
const FEW_ENTRIES: usize = 8;

/// A vector clock that shares most of its entries with the clock that it was made from.
///
/// When one stream forks work to a thousand others and joins them, every operation comes after
/// something on each of them. A whole clock for each operation would take gigabytes.
#[derive(Clone, Default)]
struct SharedClock {
    shared: Option<Arc<Clock>>,
    own: Clock,
    /// An operation that is in the clock, and that comes after all the others in it.
    latest: Option<OpId>,
}

impl SharedClock {
    fn parts(&self) -> impl Iterator<Item = &Clock> {
        self.shared.as_deref().into_iter().chain([&self.own])
    }

    fn covers(&self, op: OpId) -> bool {
        self.parts().any(|part| part.covers(op))
    }

    fn is_empty(&self) -> bool {
        self.shared.is_none() && self.own.ops().len() == 0
    }

    /// This clock with `op` and the entries of `others` added. Those that are not `wanted` may go.
    /// Its own part may grow to `room` times the usual size.
    fn with<'a>(
        &'a self,
        op: OpId,
        others: impl Iterator<Item = &'a Clock>,
        wanted: impl Fn(OpId) -> bool,
        room: usize,
    ) -> Self {
        let own =
            Clock::merged([&self.own].into_iter().chain(others), [op].into_iter(), &wanted, !0);
        let shared_entries = self.shared.as_ref().map_or(0, |shared| shared.ops().len());
        if own.ops().len() <= room * shared_entries.isqrt().max(FEW_ENTRIES) {
            return Self { shared: self.shared.clone(), own, latest: None };
        }
        let parts = self.shared.as_deref().into_iter().chain([&own]);
        let shared = Clock::merged(parts, std::iter::empty(), wanted, !0);
        Self { shared: Some(shared.into()), ..Self::default() }
    }
}

pub(super) struct CheckedStream {
    pub(super) context: u64,
    pub(super) issued: u64,
    pub(super) finished: u64,
    /// How far the host has waited for it. Only that gives order, as finishing early may be luck.
    pub(super) observed: u64,
    pub(super) is_closed: bool,
    clocks: ClockHistory<SharedClock>,
}

#[derive(Default)]
pub(super) struct StreamOrder {
    /// A stream that is missing has no work that the host has not waited for.
    pub(super) streams: FxHashMap<StreamId, CheckedStream>,
    /// The streams of each context that are blocking, and those that stand for its legacy stream.
    by_kind: FxHashMap<(u64, StreamKind), Vec<StreamId>>,
}

impl StreamOrder {
    /// Notes the newest operation of a stream, and the last one that is known to have finished.
    pub(super) fn issue(&mut self, op: OpId, kind: StreamKind, context: u64, finished: u64) {
        let stream = self.streams.entry(op.stream).or_insert_with(|| {
            if kind != StreamKind::NonBlocking {
                self.by_kind.entry((context, kind)).or_default().push(op.stream);
            }
            let clocks = ClockHistory::default();
            CheckedStream { context, issued: 0, finished, observed: 0, is_closed: false, clocks }
        });
        (stream.issued, stream.finished) = (op.seq, finished);
    }

    pub(super) fn is_observed(&self, op: OpId) -> bool {
        self.streams.get(&op.stream).is_none_or(|stream| op.seq <= stream.observed)
    }

    fn clock_of(&self, op: OpId) -> Option<&SharedClock> {
        self.streams.get(&op.stream).map(|stream| stream.clocks.at(op.seq))
    }

    /// If both are on one stream, `earlier` must have been issued first.
    pub(super) fn precedes(&self, earlier: OpId, op: OpId) -> bool {
        earlier.stream == op.stream
            || self.is_observed(earlier)
            || self.clock_of(op).is_some_and(|clock| clock.covers(earlier))
    }

    /// The last operation of each stream that a stream of this kind waits for without being told to.
    pub(super) fn implied(&self, kind: StreamKind, context: u64) -> impl Iterator<Item = OpId> {
        let awaited = match kind {
            StreamKind::NonBlocking => None,
            StreamKind::Blocking => self.by_kind.get(&(context, StreamKind::Legacy)),
            StreamKind::Legacy => self.by_kind.get(&(context, StreamKind::Blocking)),
        };
        let last = |&stream: &StreamId| OpId { stream, seq: self.streams[&stream].issued };
        awaited.into_iter().flatten().map(last)
    }

    /// Orders `op`, the newest of its stream, after `earlier`.
    pub(super) fn learn(&mut self, op: OpId, earlier: OpId) {
        let (Some(ours), Some(theirs)) = (self.clock_of(op), self.clock_of(earlier)) else {
            return;
        };
        let wanted = |known| !self.is_observed(known);
        let is_within = |clock: &SharedClock, later: OpId| match clock.latest {
            Some(latest) if latest.stream == later.stream => latest.seq <= later.seq,
            Some(latest) => self.precedes(latest, later),
            None => clock.is_empty(),
        };
        // At a fork and at a join, one of the two clocks already has all that the other has.
        let clock = if is_within(ours, earlier) {
            // The extra room keeps each branch of a fork from making a shared part of its own.
            let inherited = theirs.with(earlier, std::iter::empty(), wanted, 2);
            SharedClock { latest: Some(earlier), ..inherited }
        } else {
            ours.with(earlier, theirs.parts().filter(|_| !is_within(theirs, op)), wanted, 1)
        };
        if let Some(stream) = self.streams.get_mut(&op.stream) {
            stream.clocks.set(op.seq, clock, stream.observed);
        }
    }

    /// Notes that the host has waited for `op`, and so for all that comes before it.
    pub(super) fn observe(&mut self, op: OpId) {
        if self.is_observed(op) {
            return;
        }
        let is_news = |clock: &&SharedClock| !clock.latest.is_some_and(|op| self.is_observed(op));
        let earlier = self.clock_of(op).filter(is_news).cloned().unwrap_or_default();
        for op in earlier.parts().flat_map(Clock::ops).chain([op]) {
            if let Some(stream) = self.streams.get_mut(&op.stream) {
                stream.observed = stream.observed.max(op.seq);
            }
        }
    }

    /// Forgets the closed streams that the host has waited for.
    pub(super) fn forget_closed(&mut self) {
        self.streams.retain(|_, stream| !stream.is_closed || stream.observed < stream.issued);
        self.by_kind.retain(|_, streams| {
            streams.retain(|stream| self.streams.contains_key(stream));
            !streams.is_empty()
        });
    }
}
