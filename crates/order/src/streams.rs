//! What each stream is known to run after.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::attachment::StreamSerial;
use crate::clock::{Clock, ClockHistory, FEW_STREAMS, OpId, StreamId, keep_latest};
use crate::operation::Dependency;
use crate::progress::{Fence, Progress, StreamBackend};
use crate::submitter::Submitter;

/// The operations that a new one must follow, each with the index of the claim that is the reason.
#[derive(Default)]
pub(crate) struct Predecessors(SmallVec<[(OpId, Option<usize>); 4]>);

impl Predecessors {
    #[inline]
    pub(crate) fn add(&mut self, op: OpId, claim: Option<usize>) {
        let mut recent = self.0.iter_mut().rev().take(FEW_STREAMS);
        match recent.find(|(known, _)| known.stream == op.stream) {
            Some(known) if known.0.seq < op.seq => *known = (op, claim),
            Some(_) => {}
            None => self.0.push((op, claim)),
        }
    }

    /// Leaves only the last of each stream. `add` does that only while the list is short.
    fn deduplicate(&mut self) {
        if self.0.len() > FEW_STREAMS {
            keep_latest(&mut self.0, |&(op, _)| op);
        }
    }

    fn ops(&self) -> impl Iterator<Item = OpId> + '_ {
        self.0.iter().map(|&(op, _)| op)
    }
}

struct TrackedStream<S: StreamBackend> {
    /// `None` once the stream is closed, by when all its work has finished.
    progress: Option<Arc<Progress<S>>>,
    serial: StreamSerial,
    /// The sequence number of its last operation.
    issued: u64,
    clocks: ClockHistory,
}

impl<S: StreamBackend> TrackedStream<S> {
    #[inline]
    fn finished(&self) -> u64 {
        self.progress.as_ref().map_or(self.issued, |progress| progress.finished())
    }
}

pub(crate) struct StreamTable<S: StreamBackend> {
    streams: Vec<TrackedStream<S>>,
    closed: Vec<StreamId>,
    last_serial: StreamSerial,
}

impl<S: StreamBackend> StreamTable<S> {
    pub(crate) const fn new() -> Self {
        Self { streams: Vec::new(), closed: Vec::new(), last_serial: 0 }
    }

    pub(crate) fn open(&mut self, backend: S) -> Submitter<S> {
        let reused = self.closed.pop();
        let id = reused.unwrap_or(self.streams.len() as StreamId);
        let issued = reused.map_or(0, |id| self.get(id).issued);
        let submitter = Submitter::new(backend, id, issued);
        self.last_serial += 1;
        let stream = TrackedStream {
            progress: Some(submitter.progress().clone()),
            serial: self.last_serial,
            issued,
            clocks: ClockHistory::default(),
        };
        match reused {
            Some(id) => self.streams[id as usize] = stream,
            None => self.streams.push(stream),
        }
        submitter
    }

    pub(crate) fn close(&mut self, id: StreamId) {
        self.streams[id as usize].progress = None;
        self.closed.push(id);
    }

    pub(crate) fn clock_count(&self) -> usize {
        self.streams.iter().map(|stream| stream.clocks.len()).sum()
    }

    pub(crate) fn serial(&self, id: StreamId) -> StreamSerial {
        self.get(id).serial
    }

    /// Numbers the stream's next operation.
    #[inline]
    pub(crate) fn issue(&mut self, id: StreamId) -> OpId {
        self.streams[id as usize].issued += 1;
        self.latest(id)
    }

    #[inline]
    pub(crate) fn latest(&self, id: StreamId) -> OpId {
        OpId { stream: id, seq: self.get(id).issued }
    }

    pub(crate) fn is_finished(&self, op: OpId) -> bool {
        op.seq <= self.get(op.stream).finished()
    }

    /// The same test, but also true of what finished work of `witness` came after. Nothing polls an idle
    /// stream, so that may be the only way to learn of it.
    #[inline]
    pub(crate) fn finished_for(&self, witness: StreamId) -> impl Fn(OpId) -> bool + Copy + '_ {
        let witness = self.get(witness);
        let known = witness.clocks.at(witness.finished());
        move |op| self.is_finished(op) || known.covers(op)
    }

    /// Whether `earlier` is known to be over when `op` starts.
    pub(crate) fn precedes(&self, earlier: OpId, op: OpId) -> bool {
        earlier.stream == op.stream
            || self.is_finished(earlier)
            || self.clock_of(op).covers(earlier)
    }

    /// A fence for the operation, unless it has finished.
    pub(crate) fn fence(&self, op: OpId) -> Option<Fence<S>> {
        let progress = self.get(op.stream).progress.as_ref()?;
        (op.seq > progress.finished()).then(|| progress.fence(op.seq))
    }

    /// The fences of those that have not finished.
    pub(crate) fn fences(&self, mut ops: Predecessors) -> SmallVec<[Fence<S>; 4]> {
        ops.deduplicate();
        ops.ops().filter_map(|op| self.fence(op)).collect()
    }

    /// The last operation of each stream that has unfinished work.
    pub(crate) fn busy(&self) -> impl Iterator<Item = Fence<S>> + '_ {
        (0..self.streams.len() as StreamId).filter_map(|id| self.fence(self.latest(id)))
    }

    /// Orders `op`, the newest of its stream, after `earlier`. Adds the waits that this takes.
    pub(crate) fn order(
        &mut self,
        op: OpId,
        earlier: &mut Predecessors,
        waits: &mut SmallVec<[Dependency<S>; 2]>,
    ) {
        earlier.deduplicate();
        earlier.0.retain(|&mut (other, _)| !self.precedes(other, op));
        if earlier.0.is_empty() {
            return;
        }
        // No operation's clock has its own stream, so one predecessor alone cannot be implied.
        let implied = (earlier.0.len() > 1).then(|| {
            let clocks = earlier.ops().map(|other| self.clock_of(other));
            Clock::merged(clocks, std::iter::empty(), |_| true, usize::MAX)
        });
        for &(other, claim) in &earlier.0 {
            if !implied.as_ref().is_some_and(|clock| clock.covers(other))
                && let Some(fence) = self.fence(other)
            {
                waits.push(Dependency { fence, claim });
            }
        }

        // What follows the stream's last operation knows all that the stream does.
        let last = OpId { seq: op.seq - 1, ..op };
        let own = Some(op).filter(|_| !self.clock_of(earlier.0[0].0).covers(last));
        // A full clock for each operation would take memory in the square of the streams. One that
        // leaves a stream out can cost a needless wait, but never loses a needed one.
        let clock = Clock::merged(
            earlier.ops().chain(own).map(|known| self.clock_of(known)),
            earlier.ops(),
            |known| known.stream != op.stream && !self.is_finished(known),
            FEW_STREAMS,
        );
        let stream = &mut self.streams[op.stream as usize];
        stream.clocks.set(op.seq, clock, stream.finished());
    }

    fn clock_of(&self, op: OpId) -> &Clock {
        self.get(op.stream).clocks.at(op.seq)
    }

    #[inline]
    fn get(&self, id: StreamId) -> &TrackedStream<S> {
        &self.streams[id as usize]
    }
}
