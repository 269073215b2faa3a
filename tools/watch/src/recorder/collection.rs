//! Finds the launches that have ended, and has their pages sent to the host.
//!
//! The kernel that sends them needs room on a multiprocessor. A persistent kernel can take all of that
//! room, and then wait for a copy or for the host. Any work behind our kernel would then block a hardware
//! queue, and with it the other streams on that queue. So our kernel runs only on our [`OwnStream`]. All
//! that a stream of the program's gets is an event without timing, which blocks nothing.

use std::collections::VecDeque;
use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Mutex;

use curail_sys::*;
use rustc_hash::FxHashMap;

use super::ring::Ring;
use super::table::{MOST_RANGES, Table};
use crate::model::accesses::merged;
use crate::model::streams::{Context, Stream};
use crate::own_stream::{OwnStream, has_completed};
use crate::process::{ask, in_context, lock};

/// The numbers of the kernels of one launch, or of several consecutive launches.
pub type Numbers = Range<u32>;

/// Contexts and events are kept as the addresses of their handles.
pub struct Collection {
    pub table: Table,
    context: usize,
    pub own_stream: OwnStream,
    /// By the id of the stream, and oldest first.
    unfinished: Mutex<FxHashMap<u64, VecDeque<Unfinished>>>,
    /// The launches that have ended, and wait for their turn on our own stream.
    ended: Mutex<Vec<Numbers>>,
    spare_events: Mutex<Vec<usize>>,
}

struct Unfinished {
    numbers: Numbers,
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
        let (unfinished, ended, spare_events) = Default::default();
        Some(Self { table, context: context.raw, own_stream, unfinished, ended, spare_events })
    }

    /// Notes a launch that `stream` has just been given. Says whether its end can be seen.
    ///
    /// # Safety
    /// The stream must be live, and of this context.
    pub unsafe fn after_launch(&self, numbers: Numbers, stream: &Stream) -> bool {
        let spare = lock(&self.spare_events).pop().map(with_exposed_provenance_mut);
        // SAFETY: the caller's promise, and the pointer is to a live local.
        let record = |driver: &Driver| unsafe {
            let end =
                spare.or_else(|| ask(|it| driver.cuEventCreate(it, CU_EVENT_DISABLE_TIMING)))?;
            ask(|()| driver.cuEventRecord(end, stream.handle())).map(|()| end.expose_provenance())
        };
        // SAFETY: the promise to `new`.
        let end = unsafe { in_context(with_exposed_provenance_mut(self.context), record) };
        let Some(end) = end.flatten() else { return false };
        lock(&self.unfinished).entry(stream.id).or_default().push_back(Unfinished { numbers, end });
        true
    }

    /// Finds the launches that have ended, and leaves them to [`collect_ended`](Self::collect_ended).
    pub fn find_ended(&self) -> Vec<Numbers> {
        // After a fault, every launch counts as ended, and its collection fails.
        // SAFETY: the promise to `new`, and the event lasts as long as the context.
        let has_ended = |launch: &Unfinished| unsafe { has_completed(self.context, launch.end) };
        let mut found = Vec::new();
        lock(&self.unfinished).retain(|_, launches| {
            let count = launches.iter().take_while(|launch| has_ended(launch)).count();
            found.extend(launches.drain(..count));
            !launches.is_empty()
        });
        lock(&self.spare_events).extend(found.iter().map(|launch| launch.end));
        let found = Vec::from_iter(found.into_iter().map(|launch| launch.numbers));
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
        // The kernel searches the whole table once for each range.
        let mut batch = merged(std::mem::take(&mut ended));
        *ended = batch.split_off(batch.len().min(MOST_RANGES));
        drop(ended);
        // SAFETY: the caller's promise.
        let is_queued = stream.is_some_and(|stream| unsafe { self.table.collect(&batch, stream) });
        if is_queued { Vec::new() } else { batch }
    }
}
