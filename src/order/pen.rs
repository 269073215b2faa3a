//! Carries the tracker's decisions out on a queue.

use std::sync::Arc;

use super::Ledger;
use super::clock::LaneId;
use super::operation::{Claim, Claiming, Decision, Operation, Refusal};
use super::timeline::{Queue, Sheet, Ticket, Timeline};
use super::tracker::Tracker;
use crate::Error;
use crate::error::Result;
use crate::hint::likely;
use crate::sync::HotGuard;
use crate::wait::Backoff;

/// A lane that nobody waits for looks at its own progress when it has this many sheets unfinished.
const POLL_AT_SHEETS: u64 = 6;

/// The right to add operations to a lane.
pub(crate) struct Pen<Q: Queue> {
    timeline: Arc<Timeline<Q>>,
    /// Where the next operation's marker goes.
    sheet: Sheet<Q>,
}

impl<Q: Queue> Pen<Q> {
    pub(super) fn new(queue: Q, lane: LaneId, start: u64) -> Self {
        let timeline = Arc::new(Timeline::new(queue, lane, start));
        Self { sheet: timeline.add_sheet(), timeline }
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

    /// The same for an operation that is nothing but claims, from a caller that has locked the
    /// ledger. It reports no races. `None` is a refusal.
    #[inline(always)]
    pub(crate) fn submit_claims(
        &mut self,
        mut tracker: HotGuard<'_, Tracker<Q>>,
        claims: &[Claim],
        work: impl FnOnce() -> Result<()>,
    ) -> Option<Result<()>> {
        let singly = || claims.iter().map(std::slice::from_ref);
        let (seq, waited) = match tracker.continue_chain(self.timeline.lane, singly) {
            Some(seq) => {
                drop(tracker);
                (seq, Ok(()))
            }
            None => self.begin_among_others(tracker, claims)?,
        };
        let outcome = if likely(waited.is_ok()) { work() } else { waited };
        Some(outcome.and(self.publish(seq)))
    }

    /// Decides, and queues the waits.
    #[cold]
    fn begin_among_others(
        &self,
        mut tracker: HotGuard<'_, Tracker<Q>>,
        claims: &[Claim],
    ) -> Option<(u64, Result<()>)> {
        let operation = Operation { claims, ..Operation::default() };
        let decision = tracker.decide_among_others(self.timeline.lane, &operation).ok()?;
        drop(tracker);
        Some((decision.seq, self.wait_for_all(&decision)))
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

    #[inline(always)]
    fn publish(&mut self, seq: u64) -> Result<()> {
        let slot = (seq % Q::SHEET) as usize;
        let recorded = match self.sheet[slot].get() {
            Some(marker) => self.timeline.queue.record(marker),
            None => self.record_new_marker(slot),
        };
        let outcome = recorded.or_else(|failure| self.do_without_marker(seq, failure));
        self.timeline.publish(seq);
        if (seq + 1).is_multiple_of(Q::SHEET) {
            self.turn_sheet(seq);
        }
        outcome
    }

    #[cold]
    fn record_new_marker(&self, slot: usize) -> Result<()> {
        let marker = self.timeline.queue.new_marker()?;
        self.timeline.queue.record(self.sheet[slot].get_or_init(|| marker))
    }

    #[cold]
    fn do_without_marker(&self, seq: u64, failure: Error) -> Result<()> {
        let drained = self.timeline.queue.drain(failure.clone());
        match drained {
            Ok(()) => self.timeline.finish(seq),
            Err(_) => self.timeline.note_unmarked(seq, failure),
        }
        drained
    }

    #[cold]
    fn turn_sheet(&mut self, last: u64) {
        let timeline = &*self.timeline;
        // A failure is for whoever waits for that work to see.
        let is_over = |seq| matches!(timeline.poll(seq), Ok(true));
        let lags = (last + 1) / Q::SHEET - (timeline.finished() + 1) / Q::SHEET >= POLL_AT_SHEETS;
        // A poll that succeeds costs a quarter of a launch, so first try to get far with one.
        if lags && !timeline.queue.is_captured() && !is_over(last - Q::SHEET) {
            while is_over(timeline.finished() + Q::SHEET) {}
        }
        self.sheet = timeline.add_sheet();
    }
}
