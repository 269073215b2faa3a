//! A lane's markers: how its operations are queued, waited for and found to have finished.

use std::collections::VecDeque;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Ledger;
use super::clock::{LaneId, Stamp};
use super::operation::{Claiming, Decision, Operation, Refusal};
use crate::error::Result;
use crate::sync::Mutex;
use crate::sync::atomic::{AtomicU64, Ordering::*};
use crate::wait::Backoff;

/// A lane that nobody waits for looks at its own progress once in this many operations.
const RETIRE_EVERY: u64 = 64;

/// A stream, as far as ordering needs one.
pub(crate) trait Queue {
    /// An event.
    type Marker;

    fn new_marker(&self) -> Result<Self::Marker>;
    fn record(&self, marker: &Self::Marker) -> Result<()>;
    /// Makes later work wait for a marker of another queue.
    fn wait(&self, marker: &Self::Marker) -> Result<()>;
    /// Whether the work before one of this queue's markers is done.
    fn is_done(&self, marker: &Self::Marker) -> Result<bool>;
    /// After `failure` left an operation without a marker: blocks until the queue is empty.
    fn drain(&self, failure: crate::Error) -> Result<()>;
    /// Whether the work is being captured instead of run, so that it never finishes.
    fn is_captured(&self) -> bool;
}

/// An operation that can be waited for, also after its stream is gone.
pub(crate) struct Ticket<Q: Queue> {
    pub(crate) timeline: Arc<Timeline<Q>>,
    pub(crate) seq: u64,
}

pub(crate) type Tickets<Q> = SmallVec<[Ticket<Q>; 4]>;

impl<Q: Queue> Clone for Ticket<Q> {
    fn clone(&self) -> Self {
        self.timeline.ticket(self.seq)
    }
}

impl<Q: Queue> Ticket<Q> {
    pub(crate) fn stamp(&self) -> Stamp {
        Stamp { lane: self.timeline.lane, seq: self.seq }
    }

    /// Whether some earlier poll has seen the operation finish.
    pub(crate) fn is_finished(&self) -> bool {
        self.seq <= self.timeline.finished()
    }

    /// Asks the queue whether the operation has finished.
    pub(crate) fn poll(&self) -> Result<bool> {
        self.timeline.poll(self.seq)
    }
}

struct Markers<Q: Queue> {
    /// One for each operation after `finished` up to `published`.
    pending: VecDeque<Result<Arc<Q::Marker>, crate::Error>>,
    spare: Vec<Arc<Q::Marker>>,
}

pub(crate) struct Timeline<Q: Queue> {
    pub(crate) queue: Q,
    pub(crate) lane: LaneId,
    // Both change only under `markers`, which is never held during a call to the queue.
    published: AtomicU64,
    finished: AtomicU64,
    markers: Mutex<Markers<Q>>,
}

impl<Q: Queue> Timeline<Q> {
    #[inline]
    pub(crate) fn published(&self) -> u64 {
        self.published.load(Acquire)
    }

    #[inline]
    pub(crate) fn finished(&self) -> u64 {
        self.finished.load(Acquire)
    }

    pub(crate) fn ticket(self: &Arc<Self>, seq: u64) -> Ticket<Q> {
        Ticket { timeline: self.clone(), seq }
    }

    /// The last published operation.
    pub(crate) fn latest(self: &Arc<Self>) -> Ticket<Q> {
        self.ticket(self.published())
    }

    /// Finds out how far the queue has got, in a few polls however much is pending.
    pub(crate) fn refresh(&self) -> Result<()> {
        let mut unfinished = self.published() + 1;
        let mut next = self.finished() + 1;
        while next < unfinished {
            if !self.poll(next)? {
                unfinished = next;
            }
            next = (self.finished() + 1).max((self.finished() + unfinished).div_ceil(2));
        }
        Ok(())
    }

    /// Notes that everything up to `seq`, which is published, is done.
    pub(crate) fn finish(&self, seq: u64) {
        let Markers { pending, spare } = &mut *self.markers.lock();
        let finished = self.finished();
        for _ in finished..seq {
            // A marker that someone still holds must not be recorded again under them.
            if let Some(Ok(marker)) = pending.pop_front()
                && Arc::strong_count(&marker) == 1
            {
                spare.push(marker);
            }
        }
        self.finished.store(finished.max(seq), Release);
    }

    fn poll(&self, seq: u64) -> Result<bool> {
        if seq <= self.finished() {
            return Ok(true);
        }
        if seq > self.published() {
            return Ok(false);
        }
        if let Some(marker) = self.marker(seq)? {
            if !self.queue.is_done(&marker)? {
                return Ok(false);
            }
            drop(marker);
            self.finish(seq);
        }
        Ok(true)
    }

    /// The marker of a published operation, unless it has finished.
    fn marker(&self, seq: u64) -> Result<Option<Arc<Q::Marker>>> {
        let markers = self.markers.lock();
        let Some(index) = seq.checked_sub(self.finished() + 1) else { return Ok(None) };
        markers.pending[index as usize].clone().map(Some)
    }
}

/// The right to add operations to a lane.
pub(crate) struct Pen<Q: Queue> {
    timeline: Arc<Timeline<Q>>,
    next_marker: Option<Arc<Q::Marker>>,
}

impl<Q: Queue> Pen<Q> {
    pub(super) fn new(queue: Q, lane: LaneId, start: u64) -> Self {
        let timeline = Timeline {
            queue,
            lane,
            published: AtomicU64::new(start),
            finished: AtomicU64::new(start),
            markers: Mutex::new(Markers { pending: VecDeque::new(), spare: Vec::new() }),
        };
        Self { timeline: Arc::new(timeline), next_marker: None }
    }

    pub(crate) fn timeline(&self) -> &Arc<Timeline<Q>> {
        &self.timeline
    }

    /// Queues the operation's waits, then `work`, then its marker.
    ///
    /// Once decided, an operation stands in for those that it waits for, even if its work fails.
    /// So the waits and the marker are made good on every path. `decision` must be fresh.
    #[inline]
    pub(crate) fn submit(
        &mut self,
        ledger: &Ledger<Q>,
        operation: &Operation<impl Claiming>,
        decision: &mut Decision<Q>,
        work: impl FnOnce(&Decision<Q>) -> Result<()>,
    ) -> Result<Result<()>, Refusal> {
        ledger.lock().decide(self.timeline.lane, operation, decision)?;
        let waited = if decision.waits.is_empty() { Ok(()) } else { self.wait_for_all(decision) };
        let outcome = waited.and_then(|()| work(decision)).and(self.publish(decision.seq));
        if outcome.is_err() && decision.hold != 0 {
            ledger.lock().release_hold(decision.hold, operation.claims);
        }
        Ok(outcome)
    }

    /// Goes on after a failure.
    #[inline(never)]
    fn wait_for_all(&self, decision: &Decision<Q>) -> Result<()> {
        let waits = decision.waits.iter().map(|dependency| self.wait_for(&dependency.ticket));
        waits.reduce(Result::and).unwrap_or(Ok(()))
    }

    fn wait_for(&self, ticket: &Ticket<Q>) -> Result<()> {
        let mut backoff = Backoff::new();
        while ticket.seq > ticket.timeline.published() {
            backoff.pause();
        }
        let Some(marker) = ticket.timeline.marker(ticket.seq)? else { return Ok(()) };
        self.timeline.queue.wait(&marker).inspect_err(|_| {
            while !self.timeline.queue.is_captured() && matches!(ticket.poll(), Ok(false)) {
                backoff.pause();
            }
        })
    }

    #[inline]
    fn publish(&mut self, seq: u64) -> Result<()> {
        let timeline = &*self.timeline;
        let marker = (self.next_marker.take())
            .map_or_else(|| timeline.queue.new_marker().map(Arc::new), Ok)
            .and_then(|marker| timeline.queue.record(&marker).map(|()| marker));
        let marker = match marker {
            Ok(marker) => marker,
            Err(failure) => return self.publish_unmarked(seq, failure),
        };
        {
            let mut markers = timeline.markers.lock();
            markers.pending.push_back(Ok(marker));
            self.next_marker = markers.spare.pop();
            timeline.published.store(seq, Release);
        }
        if seq.is_multiple_of(RETIRE_EVERY) && !timeline.queue.is_captured() {
            // A failure is for whoever waits for that work to see.
            while let Ok(true) = timeline.poll(timeline.finished() + RETIRE_EVERY / 2) {}
        }
        Ok(())
    }

    #[cold]
    fn publish_unmarked(&self, seq: u64, failure: crate::Error) -> Result<()> {
        let timeline = &*self.timeline;
        let drained = timeline.queue.drain(failure.clone());
        let mut markers = timeline.markers.lock();
        if drained.is_ok() {
            markers.pending.clear();
            timeline.published.store(seq, Release);
            timeline.finished.store(seq, Release);
        } else {
            markers.pending.push_back(Err(failure));
            timeline.published.store(seq, Release);
        }
        drained
    }
}
