//! Finds the conflicts between operations that are not ordered.

use std::collections::VecDeque;

use curail_order::{Claim, Conflict, OpId, Record, ResourceId, StreamId};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::buffer::BufferHistory;
use super::order::StreamOrder;
use super::{MemoryAccess, QueuedOperation, Unordered};
use crate::StreamKind;

/// Work is remembered until the host has waited for it, which may be never. So each time that this
/// many more ranges and clocks have been remembered, the check notes what has finished.
const PERIOD: usize = 4096;
/// Work that had finished this many periods ago counts as waited for.
const PERIODS: usize = 4;

/// Finds the conflicts that nothing orders. A `Note` is what a report says of an operation.
pub struct RaceCheck<Note> {
    order: StreamOrder,
    buffers: FxHashMap<ResourceId, BufferHistory<Option<Note>>>,
    /// How many ranges and clocks have been remembered in this period.
    remembered: usize,
    /// What had finished at the end of each of the last periods, oldest first.
    periods: VecDeque<Vec<OpId>>,
}

impl<Note> Default for RaceCheck<Note> {
    fn default() -> Self {
        let (order, buffers, periods) = Default::default();
        Self { order, buffers, remembered: 0, periods }
    }
}

impl<Note: Clone> RaceCheck<Note> {
    /// Takes the next operation, and returns its races with earlier ones. An operation may be added
    /// again at once, with more accesses.
    pub fn add(&mut self, operation: QueuedOperation<Note>) -> Vec<Unordered<Note>> {
        let QueuedOperation { id, stream_kind: kind, context, finished, after, .. } = operation;
        self.order.issue(id, kind, context, finished);

        let streams = &self.order;
        let mut earlier: SmallVec<[OpId; 4]> =
            streams.implied(kind, context).chain(after).collect();
        let (record, mut suspects) = (Record { op: id, note: operation.origin }, Vec::new());
        let matters = |other| !operation.is_end && !streams.precedes(other, id);
        for (index, access) in operation.accesses.iter().enumerate() {
            let new = || BufferHistory::new(PERIOD);
            let history = self.buffers.entry(access.claim.resource).or_insert_with(new);
            history.each_mut().for_each(|part| part.tidy(|other| streams.is_observed(other)));
            self.remembered +=
                history.record(access, &record, matters, |conflict| match access.is_synchronized {
                    _ if !matters(conflict.record.op) => {}
                    true => earlier.push(conflict.record.op),
                    false => add_suspect(&mut suspects, index, conflict),
                });
        }
        for other in earlier {
            if !self.order.precedes(other, id) {
                self.order.learn(id, other);
                self.remembered += 1;
            }
        }
        if self.remembered >= PERIOD.max(self.order.streams.len()) {
            self.end_period();
        }
        // A wait for one buffer's sake also orders the work on the others.
        let unordered = suspects.into_iter().filter(|&(other, _)| !self.order.precedes(other, id));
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
        self.order.implied(kind, context).collect()
    }

    /// The last operation of each stream that has work which the host has not waited for, in the
    /// contexts that are `wanted`.
    pub fn unobserved(&self, wanted: impl Fn(u64) -> bool) -> Vec<OpId> {
        let streams = self.order.streams.iter();
        let busy =
            streams.filter(|(_, known)| known.observed < known.issued && wanted(known.context));
        busy.map(|(&stream, known)| OpId { stream, seq: known.issued }).collect()
    }

    /// Whether the host has waited for `op`.
    pub fn is_observed(&self, op: OpId) -> bool {
        self.order.is_observed(op)
    }

    /// Whether `earlier` is sure to be over before `op` begins, which was added after it.
    pub fn precedes(&self, earlier: OpId, op: OpId) -> bool {
        self.order.precedes(earlier, op)
    }

    /// Notes that the host has waited for `op`, and so for all that comes before it.
    pub fn observe(&mut self, op: OpId) {
        self.order.observe(op);
    }

    /// Notes that a stream has finished its work, and will get no more.
    pub fn close_stream(&mut self, stream: StreamId) {
        if let Some(stream) = self.order.streams.get_mut(&stream) {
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
            history.each_mut().for_each(|part| part.forget(bytes.clone()));
        }
    }

    fn each_conflict(&mut self, claim: &Claim, mut found: impl FnMut(Conflict<Option<Note>>)) {
        let Some(history) = self.buffers.get_mut(&claim.resource) else { return };
        let matters = |op| !self.order.is_observed(op);
        history.conflicts(claim, matters, |conflict| {
            if matters(conflict.record.op) {
                found(conflict);
            }
        });
    }

    #[cold]
    fn end_period(&mut self) {
        self.remembered = 0;
        self.order.forget_closed();
        let streams = &self.order.streams;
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
    let Conflict { record: Record { op, note: Some(origin) }, access, range, is_certain } =
        conflict
    else {
        return;
    };
    let mut recent = suspects.iter_mut().rev().take(RECENT);
    let is_same = |(known, race): &&mut (OpId, Unordered<Note>)| {
        (known, race.access, race.earlier.1, race.is_certain) == (op, index, access, is_certain)
    };
    match recent.find(is_same) {
        Some((_, Unordered { range: known, .. })) => {
            *known = known.start.min(range.start)..known.end.max(range.end);
        }
        None => {
            let earlier = (origin.clone(), access);
            suspects.push((*op, Unordered { access: index, range, earlier, is_certain }));
        }
    }
}
