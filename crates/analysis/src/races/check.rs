//! Works out which operations are ordered, and finds the conflicts between those that are not.

use std::collections::VecDeque;

use curail_order::{
    Claim, Clock, ClockHistory, Conflict, History, OpId, Record, ResourceId, StreamId,
};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{MemoryAccess, QueuedOperation, Unordered};
use crate::StreamKind;

/// Work is remembered until the host has waited for it, which may be never. So each time that this
/// many more ranges and clocks have been remembered, the check notes what has finished.
const PERIOD: usize = 4096;
/// Work that had finished this many periods ago counts as waited for.
const PERIODS: usize = 4;

struct CheckedStream {
    kind: StreamKind,
    context: u64,
    issued: u64,
    finished: u64,
    /// How far the host has waited for it. Only that gives order, as finishing early may be luck.
    observed: u64,
    is_closed: bool,
    clocks: ClockHistory,
}

/// Streams by their numbers. A stream that is missing has no work that the host has not waited for.
#[derive(Default)]
struct StreamOrder(FxHashMap<StreamId, CheckedStream>);

impl StreamOrder {
    fn is_observed(&self, op: OpId) -> bool {
        self.0.get(&op.stream).is_none_or(|stream| op.seq <= stream.observed)
    }

    fn clock_of(&self, op: OpId) -> Option<&Clock> {
        self.0.get(&op.stream).map(|stream| stream.clocks.at(op.seq))
    }

    fn precedes(&self, earlier: OpId, op: OpId) -> bool {
        earlier.stream == op.stream
            || self.is_observed(earlier)
            || self.clock_of(op).is_some_and(|clock| clock.covers(earlier))
    }

    /// The last operation of each stream that a stream of this kind waits for without being told to.
    fn implied(&self, kind: StreamKind, context: u64) -> impl Iterator<Item = OpId> {
        let awaited = match kind {
            StreamKind::NonBlocking => None,
            StreamKind::Blocking => Some(StreamKind::Legacy),
            StreamKind::Legacy => Some(StreamKind::Blocking),
        };
        let streams = awaited.into_iter().flat_map(move |kind| {
            self.0.iter().filter(move |(_, other)| (other.kind, other.context) == (kind, context))
        });
        streams.map(|(&stream, other)| OpId { stream, seq: other.issued })
    }

    /// Orders `op`, the newest of its stream, after `earlier`.
    fn learn(&mut self, op: OpId, earlier: &[OpId]) {
        let clock = Clock::merged(
            earlier.iter().chain([&op]).filter_map(|&known| self.clock_of(known)),
            earlier.iter().copied(),
            |known| known.stream != op.stream && !self.is_observed(known),
            usize::MAX,
        );
        if let Some(stream) = self.0.get_mut(&op.stream) {
            stream.clocks.set(op.seq, clock, stream.observed);
        }
    }
}

/// Finds the conflicts that nothing orders. A `Note` is what a report says of an operation.
pub struct RaceCheck<Note> {
    streams: StreamOrder,
    buffers: FxHashMap<ResourceId, History<Option<Note>>>,
    /// How many ranges and clocks have been remembered in this period.
    remembered: usize,
    /// What had finished at the end of each of the last periods, oldest first.
    periods: VecDeque<Vec<OpId>>,
}

impl<Note> Default for RaceCheck<Note> {
    fn default() -> Self {
        let (streams, buffers, periods) = Default::default();
        Self { streams, buffers, remembered: 0, periods }
    }
}

impl<Note: Clone> RaceCheck<Note> {
    /// Takes the next operation, and returns its races with earlier ones. An operation may be added
    /// again at once, with more accesses.
    pub fn add(&mut self, operation: QueuedOperation<Note>) -> Vec<Unordered<Note>> {
        let QueuedOperation { id, stream_kind: kind, context, finished, after, .. } = operation;
        let stream = self.streams.0.entry(id.stream).or_insert_with(|| CheckedStream {
            kind,
            context,
            issued: 0,
            finished: 0,
            observed: 0,
            is_closed: false,
            clocks: ClockHistory::default(),
        });
        (stream.issued, stream.finished) = (id.seq, finished);

        let streams = &self.streams;
        let mut earlier: SmallVec<[OpId; 4]> =
            streams.implied(kind, context).chain(after).collect();
        let (record, mut suspects) = (Record { op: id, note: operation.origin }, Vec::new());
        let matters = |other| !operation.is_end && !streams.precedes(other, id);
        for (index, access) in operation.accesses.iter().enumerate() {
            let new = || History::new(PERIOD);
            let history = self.buffers.entry(access.claim.resource).or_insert_with(new);
            history.tidy(|other| streams.is_observed(other));
            self.remembered += history.record(&access.claim, &record, matters, |conflict| {
                match access.is_synchronized {
                    _ if !matters(conflict.record.op) => {}
                    true => earlier.push(conflict.record.op),
                    false => add_suspect(&mut suspects, index, conflict),
                }
            });
        }
        earlier.retain(|&mut other| !streams.precedes(other, id));
        if !earlier.is_empty() {
            self.streams.learn(id, &earlier);
            self.remembered += 1;
        }
        if self.remembered >= PERIOD.max(self.streams.0.len()) {
            self.end_period();
        }
        // A wait for one buffer's sake also orders the work on the others.
        let unordered =
            suspects.into_iter().filter(|&(other, _)| !self.streams.precedes(other, id));
        unordered.map(|(_, race)| race).collect()
    }

    /// Takes an access by the host, and returns its races with operations.
    pub fn add_host_access(&mut self, access: &MemoryAccess) -> Vec<Unordered<Note>> {
        let mut suspects = Vec::new();
        if access.is_synchronized {
            self.conflicts(&access.claim).into_iter().for_each(|op| self.observe(op));
        } else {
            self.each_conflict(&access.claim, |conflict| add_suspect(&mut suspects, 0, conflict));
        }
        suspects.into_iter().map(|(_, race)| race).collect()
    }

    /// The operations that `claim` conflicts with, and that the host has not waited for.
    pub fn conflicts(&mut self, claim: &Claim) -> Vec<OpId> {
        let mut found = Vec::new();
        self.each_conflict(claim, |conflict| found.push(conflict.record.op));
        found
    }

    /// The operations of other streams that are over when a stream of this kind is idle.
    pub fn implied(&self, kind: StreamKind, context: u64) -> Vec<OpId> {
        self.streams.implied(kind, context).collect()
    }

    /// The last operation of each stream that has work which the host has not waited for, in the
    /// contexts that are `wanted`.
    pub fn unobserved(&self, wanted: impl Fn(u64) -> bool) -> Vec<OpId> {
        let streams = self.streams.0.iter();
        let busy =
            streams.filter(|(_, known)| known.observed < known.issued && wanted(known.context));
        busy.map(|(&stream, known)| OpId { stream, seq: known.issued }).collect()
    }

    /// Whether the host has waited for `op`.
    pub fn is_observed(&self, op: OpId) -> bool {
        self.streams.is_observed(op)
    }

    /// Whether `earlier` is sure to be over before `op` begins, which was added after it.
    pub fn precedes(&self, earlier: OpId, op: OpId) -> bool {
        self.streams.precedes(earlier, op)
    }

    /// Notes that the host has waited for `op`, and so for all that comes before it.
    pub fn observe(&mut self, op: OpId) {
        if self.streams.is_observed(op) {
            return;
        }
        let earlier = self.streams.clock_of(op).cloned().unwrap_or_default();
        for op in earlier.ops().chain([op]) {
            if let Some(stream) = self.streams.0.get_mut(&op.stream) {
                stream.observed = stream.observed.max(op.seq);
            }
        }
    }

    /// Notes that a stream has finished its work, and will get no more.
    pub fn close_stream(&mut self, stream: StreamId) {
        if let Some(stream) = self.streams.0.get_mut(&stream) {
            (stream.is_closed, stream.finished) = (true, stream.issued);
            self.remembered += 2;
        }
    }

    /// Forgets a buffer that will not be used again.
    pub fn remove_buffer(&mut self, buffer: ResourceId) {
        self.buffers.remove(&buffer);
    }

    /// Forgets the work on some of a buffer's bytes.
    pub fn forget_bytes(&mut self, buffer: ResourceId, bytes: std::ops::Range<usize>) {
        if let Some(history) = self.buffers.get_mut(&buffer) {
            history.forget(bytes);
        }
    }

    fn each_conflict(&mut self, claim: &Claim, mut found: impl FnMut(Conflict<Option<Note>>)) {
        let Some(history) = self.buffers.get_mut(&claim.resource) else { return };
        let matters = |op| !self.streams.is_observed(op);
        history.conflicts(claim, matters, |conflict| {
            if matters(conflict.record.op) {
                found(conflict);
            }
        });
    }

    #[cold]
    fn end_period(&mut self) {
        self.remembered = 0;
        let streams = &mut self.streams.0;
        streams.retain(|_, stream| !stream.is_closed || stream.observed < stream.issued);
        let unobserved = streams.iter().filter(|(_, stream)| stream.observed < stream.finished);
        let finished = unobserved.map(|(&stream, known)| OpId { stream, seq: known.finished });
        self.periods.push_back(finished.collect());
        if self.periods.len() > PERIODS {
            self.periods.pop_front().into_iter().flatten().for_each(|op| self.observe(op));
        }
    }
}

/// Notes a conflict that is a race unless something orders it. One earlier access may have been cut
/// into several segments since, and these make one race.
fn add_suspect<Note: Clone>(
    suspects: &mut Vec<(OpId, Unordered<Note>)>,
    index: usize,
    conflict: Conflict<Option<Note>>,
) {
    const RECENT: usize = 8;
    let Conflict { record: Record { op, note: Some(origin) }, access, range, is_certain: true } =
        conflict
    else {
        return;
    };
    let mut recent = suspects.iter_mut().rev().take(RECENT);
    match recent.find(|(known, race)| (known, race.access, race.earlier.1) == (op, index, access)) {
        Some((_, Unordered { range: known, .. })) => {
            *known = known.start.min(range.start)..known.end.max(range.end);
        }
        None => {
            let earlier = (origin.clone(), access);
            suspects.push((*op, Unordered { access: index, range, earlier }));
        }
    }
}
