//! Carries out the tracker's decisions on a real stream.

use std::sync::Arc;

use crate::SharedTracker;
use crate::clock::StreamId;
use crate::operation::{Decision, Operation, Refusal, ToClaim};
use crate::progress::{EventBlock, Fence, Progress, StreamBackend};

/// A stream polls its own events when this many blocks of them are unfinished. Otherwise nothing
/// would be reused or forgotten on a stream that nobody waits for.
const POLL_AT_BLOCKS: u64 = 6;

/// Why [`Submitter::submit`] failed.
#[derive(Debug)]
pub enum SubmitError<E> {
    /// The operation cannot begin yet, and nothing has been done.
    Refused(Refusal),
    /// The stream or the work failed.
    Failed(E),
}

impl<E> From<E> for SubmitError<E> {
    fn from(error: E) -> Self {
        Self::Failed(error)
    }
}

/// The one way to add operations to a stream.
pub struct Submitter<S: StreamBackend> {
    progress: Arc<Progress<S>>,
    /// Where the next operation's event goes.
    block: EventBlock<S>,
}

impl<S: StreamBackend> Submitter<S> {
    pub(crate) fn new(backend: S, stream: StreamId, start: u64) -> Self {
        let progress = Arc::new(Progress::new(backend, stream, start));
        Self { block: progress.add_block(), progress }
    }

    /// The progress of the stream.
    pub fn progress(&self) -> &Arc<Progress<S>> {
        &self.progress
    }

    /// Has the tracker decide, and then queues the operation's waits, its `work` and its event.
    ///
    /// From the decision on, later operations may wait for this one in place of those that it waits
    /// for. So the waits and the event are queued even if the work fails.
    #[inline(always)]
    pub fn submit(
        &mut self,
        tracker: &SharedTracker<S>,
        operation: &Operation<impl ToClaim>,
        work: impl FnOnce(&Decision<S>) -> Result<(), S::Error>,
    ) -> Result<(), SubmitError<S::Error>> {
        let mut decision = Decision::default();
        let decided = tracker.lock().decide(self.progress.stream, operation, &mut decision);
        decided.map_err(SubmitError::Refused)?;
        let waited = if decision.waits.is_empty() { Ok(()) } else { self.wait_for_all(&decision) };
        let worked = waited.and_then(|()| work(&decision));
        if let Err(error) = worked.and(self.publish(decision.seq)) {
            if decision.hold != 0 {
                tracker.lock().release_hold(decision.hold, operation.claims);
            }
            return Err(SubmitError::Failed(error));
        }
        Ok(())
    }

    /// Queues every wait, even after one has failed.
    #[inline(never)]
    fn wait_for_all(&self, decision: &Decision<S>) -> Result<(), S::Error> {
        decision.waits.iter().map(|wait| self.wait_for(&wait.fence)).fold(Ok(()), Result::and)
    }

    fn wait_for(&self, fence: &Fence<S>) -> Result<(), S::Error> {
        S::wait_until(|| fence.seq <= fence.progress.published());
        let Some(event) = fence.progress.event(fence.seq)? else { return Ok(()) };
        let backend = &self.progress.backend;
        // If the stream cannot wait, the host does.
        backend.wait(&event).inspect_err(|_| {
            S::wait_until(|| backend.is_captured() || !matches!(fence.poll(), Ok(false)));
        })
    }

    #[inline(always)]
    fn publish(&mut self, seq: u64) -> Result<(), S::Error> {
        let index = (seq % S::EVENTS_PER_BLOCK) as usize;
        let recorded = match self.block[index].get() {
            Some(event) => self.progress.backend.record(event),
            None => self.record_new_event(index),
        };
        let outcome = recorded.or_else(|failure| self.do_without_event(seq, failure));
        self.progress.publish(seq);
        if (seq + 1).is_multiple_of(S::EVENTS_PER_BLOCK) {
            self.take_next_block(seq);
        }
        outcome
    }

    #[cold]
    fn record_new_event(&self, index: usize) -> Result<(), S::Error> {
        let event = self.progress.backend.create_event()?;
        self.progress.backend.record(self.block[index].get_or_init(|| event))
    }

    #[cold]
    fn do_without_event(&self, seq: u64, failure: S::Error) -> Result<(), S::Error> {
        let drained = self.progress.backend.drain(failure.clone());
        match drained {
            Ok(()) => self.progress.finish(seq),
            Err(_) => self.progress.note_unrecorded(seq, failure),
        }
        drained
    }

    #[cold]
    fn take_next_block(&mut self, last: u64) {
        let (progress, block) = (&*self.progress, S::EVENTS_PER_BLOCK);
        // Whoever waits for failed work will hear of the failure, so it is ignored here.
        let is_over = |seq| matches!(progress.poll(seq), Ok(true));
        let lags = (last + 1) / block - (progress.finished() + 1) / block >= POLL_AT_BLOCKS;
        // A poll that succeeds costs a quarter of a launch, so the first tries a recent operation.
        if lags && !progress.backend.is_captured() && !is_over(last - block) {
            while is_over(progress.finished() + block) {}
        }
        self.block = progress.add_block();
    }
}
