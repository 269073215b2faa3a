//! A lane's markers: how far its operations have been queued, and how far they have finished.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use smallvec::SmallVec;

use super::clock::{LaneId, Stamp};
use crate::Error;
use crate::error::Result;
use crate::sync::Mutex;
use crate::sync::atomic::{AtomicU64, Ordering::*};

/// A stream, as far as ordering needs one.
pub(crate) trait Queue {
    /// An event.
    type Marker;
    /// How many markers a [`Sheet`] has.
    const SHEET: u64 = 16;

    fn new_marker(&self) -> Result<Self::Marker>;
    fn record(&self, marker: &Self::Marker) -> Result<()>;
    /// Makes later work wait for a marker of another queue.
    fn wait(&self, marker: &Self::Marker) -> Result<()>;
    /// Whether the work before one of this queue's markers is done.
    fn is_done(&self, marker: &Self::Marker) -> Result<bool>;
    /// After `failure` left an operation without a marker: blocks until the queue is empty.
    fn drain(&self, failure: Error) -> Result<()>;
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

/// The markers of consecutive operations, each made at its first use. The pen fills a sheet without
/// a lock, and takes one only to turn to the next.
pub(super) type Sheet<Q> = Arc<[OnceLock<<Q as Queue>::Marker>]>;

/// A marker that will not be recorded again while this lives.
pub(super) struct HeldMarker<Q: Queue> {
    sheet: Sheet<Q>,
    slot: usize,
}

impl<Q: Queue> Deref for HeldMarker<Q> {
    type Target = Q::Marker;

    fn deref(&self) -> &Q::Marker {
        self.sheet[self.slot].get().expect("a published operation has a marker or a failure")
    }
}

struct Markers<Q: Queue> {
    /// They cover every unfinished operation. Operation `seq` is on sheet number `seq / SHEET`.
    sheets: VecDeque<Sheet<Q>>,
    /// The number of the first of them.
    first: u64,
    spare: Vec<Sheet<Q>>,
    /// Operations whose marker could not be recorded.
    unmarked: BTreeMap<u64, Error>,
}

pub(crate) struct Timeline<Q: Queue> {
    pub(crate) queue: Q,
    pub(crate) lane: LaneId,
    published: AtomicU64,
    finished: AtomicU64,
    /// Never held during a call to the queue.
    markers: Mutex<Markers<Q>>,
}

impl<Q: Queue> Timeline<Q> {
    /// Its first operation is `start + 1`. It has no sheet yet.
    pub(super) fn new(queue: Q, lane: LaneId, start: u64) -> Self {
        let markers = Markers {
            sheets: VecDeque::new(),
            first: (start + 1) / Q::SHEET,
            spare: Vec::new(),
            unmarked: BTreeMap::new(),
        };
        let [published, finished] = [start; 2].map(AtomicU64::new);
        Self { queue, lane, published, finished, markers: Mutex::new(markers) }
    }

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
            // One operation may have been left without a marker, and then a later one tells.
            let failed = |failure| self.poll(unfinished - 1)?.then_some(true).ok_or(failure);
            if !self.poll(next).or_else(failed)? {
                unfinished = next;
            }
            next = (self.finished() + 1).max((self.finished() + unfinished).div_ceil(2));
        }
        Ok(())
    }

    /// Notes that everything up to `seq`, which has been queued, is done.
    pub(crate) fn finish(&self, seq: u64) {
        self.finished.fetch_max(seq, AcqRel);
    }

    pub(super) fn poll(&self, seq: u64) -> Result<bool> {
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
            self.finish(seq);
        }
        Ok(true)
    }

    /// The marker of a published operation, unless it has finished.
    pub(super) fn marker(&self, seq: u64) -> Result<Option<HeldMarker<Q>>> {
        let markers = self.markers.lock();
        if seq <= self.finished() {
            return Ok(None);
        }
        if let Some(failure) = markers.unmarked.get(&seq) {
            return Err(failure.clone());
        }
        let sheet = markers.sheets[(seq / Q::SHEET - markers.first) as usize].clone();
        Ok(Some(HeldMarker { sheet, slot: (seq % Q::SHEET) as usize }))
    }

    /// The next operation has its marker, has finished, or has been noted as unmarked.
    #[inline]
    pub(super) fn publish(&self, seq: u64) {
        self.published.store(seq, Release);
    }

    /// Whoever waits for the operation gets `failure`, until later work shows that it is over.
    pub(super) fn note_unmarked(&self, seq: u64, failure: Error) {
        let unmarked = &mut self.markers.lock().unmarked;
        *unmarked = unmarked.split_off(&(self.finished() + 1));
        unmarked.insert(seq, failure);
    }

    /// Adds a sheet for the operations after the last one's, and reuses a finished one if it can.
    pub(super) fn add_sheet(&self) -> Sheet<Q> {
        let Markers { sheets, first, spare, .. } = &mut *self.markers.lock();
        let first_needed = (self.finished() + 1) / Q::SHEET;
        let over = sheets.drain(..(first_needed - *first) as usize);
        // A marker that someone still holds must not be recorded again under them.
        spare.extend(
            over.filter_map(|mut sheet| Arc::get_mut(&mut sheet).is_some().then_some(sheet)),
        );
        *first = first_needed;
        let sheet = spare.pop().unwrap_or_else(|| (0..Q::SHEET).map(|_| OnceLock::new()).collect());
        sheets.push_back(sheet.clone());
        sheet
    }
}
