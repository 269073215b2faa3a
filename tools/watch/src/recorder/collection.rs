//! Chooses when, and on which stream, a launch's pages are sent to the host.
//!
//! The kernel that sends them needs room on a multiprocessor. A persistent kernel can take all of that
//! room, and then wait for a copy or for the host. So ours never stands between a launch and such work.
//! It goes right before the stream's next launch, which needs room too. If the launch ends before its
//! stream gets another, it goes on our [`OwnStream`].

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Mutex;

use curail_sys::*;

use super::ring::Ring;
use super::table::{MOST_LAUNCHES, Table};
use crate::model::streams::{Context, Stream};
use crate::own_stream::{OwnStream, has_completed};
use crate::process::{ask, in_context, lock};

/// The numbers of a launch's kernels.
type Numbers = Range<u32>;

/// Contexts and events are kept as the addresses of their handles.
pub struct Collection {
    pub table: Table,
    context: usize,
    pub own_stream: OwnStream,
    uncollected: Mutex<Vec<PendingRecording>>,
    /// The launches that have ended, and wait for their turn on our own stream.
    ended: Mutex<Vec<Numbers>>,
    spare_events: Mutex<Vec<usize>>,
}

struct PendingRecording {
    numbers: Numbers,
    stream_id: u64,
    /// The event that follows the launch.
    end: usize,
}

impl Collection {
    /// # Safety
    /// The context must be live whenever this or another method is called, and the ring must outlive it.
    pub unsafe fn new(context: &Context, ring: &mut Ring) -> Option<Self> {
        let create = |driver: &Driver| OwnStream::new(driver, context.handle());
        // SAFETY: the caller's promise.
        let (own_stream, table) =
            unsafe { (in_context(context.handle(), create)??, Table::new(context, ring)?) };
        let (uncollected, ended, spare_events) = Default::default();
        Some(Self { table, context: context.raw, own_stream, uncollected, ended, spare_events })
    }

    /// Queues the collection of the earlier launches on `stream`, which is about to get another. Returns
    /// the launches that will never be collected.
    ///
    /// # Safety
    /// The stream must be live, and of this context.
    pub unsafe fn before_launch(&self, stream: &Stream) -> Vec<Numbers> {
        let earlier = self.take(|launch| launch.stream_id == stream.id);
        // SAFETY: the caller's promise.
        let collect =
            |batch| self.in_context(|_| unsafe { self.table.collect(batch, stream.handle()) });
        let failed = earlier.chunks(MOST_LAUNCHES).filter(|&batch| collect(batch) != Some(true));
        failed.flatten().cloned().collect()
    }

    /// Notes a launch that `stream` has just been given. Says whether its end can be seen.
    ///
    /// # Safety
    /// As for [`before_launch`](Self::before_launch).
    pub unsafe fn after_launch(&self, numbers: Numbers, stream: &Stream) -> bool {
        let spare = lock(&self.spare_events).pop().map(with_exposed_provenance_mut);
        // SAFETY: the caller's promise, and the pointer is to a live local.
        let end = self.in_context(|driver| unsafe {
            let end =
                spare.or_else(|| ask(|it| driver.cuEventCreate(it, CU_EVENT_DISABLE_TIMING)))?;
            ask(|()| driver.cuEventRecord(end, stream.handle())).map(|()| end.expose_provenance())
        });
        let launch =
            end.flatten().map(|end| PendingRecording { numbers, stream_id: stream.id, end });
        launch.map(|launch| lock(&self.uncollected).push(launch)).is_some()
    }

    /// Finds the launches that have ended as the last of their streams, and leaves them to
    /// [`collect_ended`](Self::collect_ended).
    pub fn find_ended(&self) -> Vec<Numbers> {
        // After a fault, every launch counts as ended, and its collection fails.
        // SAFETY: the promise to `new`, and the event lasts as long as the context.
        let found = self.take(|launch| unsafe { has_completed(self.context, launch.end) });
        lock(&self.ended).extend_from_slice(&found);
        found
    }

    pub fn has_ended_launches(&self) -> bool {
        !lock(&self.ended).is_empty()
    }

    /// Queues one kernel that collects the first launches that have ended. Returns them if that fails.
    ///
    /// # Safety
    /// If there is a stream, it must be our own, and the context must be current.
    pub unsafe fn collect_ended(&self, stream: Option<CUstream>) -> Vec<Numbers> {
        let mut ended = lock(&self.ended);
        let count = ended.len().min(MOST_LAUNCHES);
        let batch = Vec::from_iter(ended.drain(..count));
        drop(ended);
        // SAFETY: the caller's promise.
        let is_queued = stream.is_some_and(|stream| unsafe { self.table.collect(&batch, stream) });
        if is_queued { Vec::new() } else { batch }
    }

    /// Removes the uncollected launches that are `wanted`.
    fn take(&self, wanted: impl FnMut(&mut PendingRecording) -> bool) -> Vec<Numbers> {
        let taken = Vec::from_iter(lock(&self.uncollected).extract_if(.., wanted));
        lock(&self.spare_events).extend(taken.iter().map(|launch| launch.end));
        taken.into_iter().map(|launch| launch.numbers).collect()
    }

    fn in_context<T>(&self, calls: impl FnOnce(&Driver) -> T) -> Option<T> {
        // SAFETY: the promise to `new`.
        unsafe { in_context(with_exposed_provenance_mut(self.context), calls) }
    }
}
