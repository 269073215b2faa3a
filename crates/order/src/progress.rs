//! How far a stream's operations have been queued, and how far they have finished.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Deref;
use std::sync::atomic::Ordering::*;
use std::sync::{Arc, OnceLock};

use smallvec::SmallVec;

use crate::clock::{OpId, StreamId};
use crate::sync::{AtomicU64, Mutex};

/// What the ordering needs of a real stream.
pub trait StreamBackend {
    /// An event that can be recorded again and again.
    type Event;
    /// A failure of the driver's.
    type Error: Clone;
    /// How many events are allocated and reused together.
    const EVENTS_PER_BLOCK: u64 = 16;
    /// What [`History::new`](crate::History::new) gets for each resource.
    const FIRST_PRUNING: usize = 4096;

    /// Makes an event for this stream.
    fn create_event(&self) -> Result<Self::Event, Self::Error>;
    /// Records one of its events after the work so far.
    fn record(&self, event: &Self::Event) -> Result<(), Self::Error>;
    /// Makes later work wait for an event of another stream.
    fn wait(&self, event: &Self::Event) -> Result<(), Self::Error>;
    /// Whether the work before one of its events is done.
    fn is_done(&self, event: &Self::Event) -> Result<bool, Self::Error>;
    /// Blocks until the stream is empty, because `failure` has left an operation without its event.
    fn drain(&self, failure: Self::Error) -> Result<(), Self::Error>;
    /// Whether the work is being captured instead of run, so that it never finishes.
    fn is_captured(&self) -> bool;
    /// Blocks the calling thread until `ready` is true.
    fn wait_until(ready: impl FnMut() -> bool);
    /// Tells the calling thread from every other.
    fn thread() -> u64 {
        0
    }
}

/// A handle by which an operation can be polled and waited for, also after its stream is gone.
pub struct Fence<S: StreamBackend> {
    /// The progress of its stream.
    pub progress: Arc<Progress<S>>,
    /// Its sequence number.
    pub seq: u64,
}

/// Some fences, which mostly are few.
pub type Fences<S> = SmallVec<[Fence<S>; 4]>;

impl<S: StreamBackend> Clone for Fence<S> {
    fn clone(&self) -> Self {
        self.progress.fence(self.seq)
    }
}

impl<S: StreamBackend> Fence<S> {
    /// The operation, as its tracker knows it.
    pub fn id(&self) -> OpId {
        OpId { stream: self.progress.stream, seq: self.seq }
    }

    /// Whether some earlier poll has seen the operation finish.
    pub fn is_finished(&self) -> bool {
        self.seq <= self.progress.finished()
    }

    /// Asks the stream whether the operation has finished.
    pub fn poll(&self) -> Result<bool, S::Error> {
        self.progress.poll(self.seq)
    }
}

/// The events of consecutive operations, each made at its first use. The submitter fills a block
/// without a lock, and takes one only to get the next block.
pub(crate) type EventBlock<S> = Arc<[OnceLock<<S as StreamBackend>::Event>]>;

/// An event that will not be recorded again while this lives.
pub(crate) struct EventRef<S: StreamBackend> {
    block: EventBlock<S>,
    index: usize,
}

impl<S: StreamBackend> Deref for EventRef<S> {
    type Target = S::Event;

    fn deref(&self) -> &S::Event {
        self.block[self.index].get().expect("a published operation has an event or a failure")
    }
}

struct EventBlocks<S: StreamBackend> {
    /// They cover every unfinished operation. Operation `seq` is in block `seq / EVENTS_PER_BLOCK`.
    in_use: VecDeque<EventBlock<S>>,
    /// The number of the first of them.
    first: u64,
    spare: Vec<EventBlock<S>>,
    /// The operations whose event could not be recorded, and why.
    unrecorded: BTreeMap<u64, S::Error>,
}

/// One stream's events, and what they have shown. Any thread may poll it.
pub struct Progress<S: StreamBackend> {
    /// The real stream.
    pub backend: S,
    /// Its id in the tracker.
    pub stream: StreamId,
    published: AtomicU64,
    finished: AtomicU64,
    /// Never locked during a call to the backend.
    events: Mutex<EventBlocks<S>>,
}

impl<S: StreamBackend> Progress<S> {
    /// The first operation will be number `start + 1`. There is no block of events yet.
    pub(crate) fn new(backend: S, stream: StreamId, start: u64) -> Self {
        let events = EventBlocks {
            in_use: VecDeque::new(),
            first: (start + 1) / S::EVENTS_PER_BLOCK,
            spare: Vec::new(),
            unrecorded: BTreeMap::new(),
        };
        let [published, finished] = [start; 2].map(AtomicU64::new);
        Self { backend, stream, published, finished, events: Mutex::new(events) }
    }

    /// The last operation that has its event recorded.
    #[inline]
    pub fn published(&self) -> u64 {
        self.published.load(Acquire)
    }

    /// The last operation that a poll has seen finish.
    #[inline]
    pub fn finished(&self) -> u64 {
        self.finished.load(Acquire)
    }

    /// The fence of operation number `seq`.
    pub fn fence(self: &Arc<Self>, seq: u64) -> Fence<S> {
        Fence { progress: self.clone(), seq }
    }

    /// The fence of the last published operation.
    pub fn latest(self: &Arc<Self>) -> Fence<S> {
        self.fence(self.published())
    }

    /// Finds out how far the stream has got. It bisects, so it takes few polls however much is queued.
    pub fn refresh(&self) -> Result<(), S::Error> {
        let mut unfinished = self.published() + 1;
        let mut next = self.finished() + 1;
        while next < unfinished {
            // If an operation was left without its event, a later one can still tell.
            let failed = |failure| self.poll(unfinished - 1)?.then_some(true).ok_or(failure);
            if !self.poll(next).or_else(failed)? {
                unfinished = next;
            }
            next = (self.finished() + 1).max((self.finished() + unfinished).div_ceil(2));
        }
        Ok(())
    }

    /// Notes that everything up to `seq`, which has been queued, is done.
    pub fn finish(&self, seq: u64) {
        self.finished.fetch_max(seq, AcqRel);
    }

    pub(crate) fn poll(&self, seq: u64) -> Result<bool, S::Error> {
        if seq <= self.finished() {
            return Ok(true);
        }
        if seq > self.published() {
            return Ok(false);
        }
        if let Some(event) = self.event(seq)? {
            if !self.backend.is_done(&event)? {
                return Ok(false);
            }
            self.finish(seq);
        }
        Ok(true)
    }

    /// The event of a published operation, unless that has finished.
    pub(crate) fn event(&self, seq: u64) -> Result<Option<EventRef<S>>, S::Error> {
        let events = self.events.lock();
        if seq <= self.finished() {
            return Ok(None);
        }
        if let Some(failure) = events.unrecorded.get(&seq) {
            return Err(failure.clone());
        }
        let block = events.in_use[(seq / S::EVENTS_PER_BLOCK - events.first) as usize].clone();
        Ok(Some(EventRef { block, index: (seq % S::EVENTS_PER_BLOCK) as usize }))
    }

    /// The next operation has its event, has finished, or has been noted as unrecorded.
    #[inline]
    pub(crate) fn publish(&self, seq: u64) {
        self.published.store(seq, Release);
    }

    /// Whoever waits for the operation gets `failure`, until later work shows that it is over.
    pub(crate) fn note_unrecorded(&self, seq: u64, failure: S::Error) {
        let unrecorded = &mut self.events.lock().unrecorded;
        *unrecorded = unrecorded.split_off(&(self.finished() + 1));
        unrecorded.insert(seq, failure);
    }

    /// Adds a block for the next operations, and reuses a finished one if it can.
    pub(crate) fn add_block(&self) -> EventBlock<S> {
        let EventBlocks { in_use, first, spare, .. } = &mut *self.events.lock();
        let first_needed = (self.finished() + 1) / S::EVENTS_PER_BLOCK;
        let over = in_use.drain(..(first_needed - *first) as usize);
        // An event must not be recorded again while another thread is about to wait for it.
        spare.extend(
            over.filter_map(|mut block| Arc::get_mut(&mut block).is_some().then_some(block)),
        );
        *first = first_needed;
        let fresh = || (0..S::EVENTS_PER_BLOCK).map(|_| OnceLock::new()).collect();
        let block = spare.pop().unwrap_or_else(fresh);
        in_use.push_back(block.clone());
        block
    }
}
