//! The beginning and the end of memory, streams and contexts.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use curail_order::OpId;
use curail_protocol::AllocationKind;

use super::Model;
use super::memory::{Allocation, LibraryBuffer};
use super::races::Entry;
use super::streams::{Context, Stream};
use crate::cpu::{guard, overlap};
use crate::observer;

/// Beyond this many stream-ordered frees that nobody has waited for, the oldest is forgotten.
const MOST_FREED: usize = 4096;

impl Model {
    pub fn add_allocation(&mut self, new: Allocation) -> Arc<Allocation> {
        let new = Arc::new(new);
        self.memory.insert(new.clone()).iter().for_each(|old| self.forget(old));
        self.note_mapping(|| Entry::Mapped(new.clone()));
        new.protection.inspect(|&protection| guard::allow(&new.own_pages(), protection));
        new
    }

    /// Forgets the allocations that have any of `bytes`, and lifts their guards.
    pub fn remove_allocations(&mut self, bytes: &Range<u64>) -> Vec<Arc<Allocation>> {
        let removed = self.memory.remove(bytes);
        for old in &removed {
            self.forget(old);
            self.note_mapping(|| Entry::Unmapped(old.bytes.clone()));
        }
        removed
    }

    pub fn add_buffer(&mut self, number: u64, buffer: LibraryBuffer) {
        let buffer = Arc::new(buffer);
        self.memory.add_buffer(number, buffer.clone());
        self.note_mapping(|| Entry::Buffer(number, buffer));
    }

    pub fn remove_array(&mut self, handle: usize) {
        if let Some(array) = self.textures.arrays.remove(&handle) {
            self.backlog.push(Entry::Freed(array.allocation.resource));
        }
    }

    fn note_mapping(&mut self, entry: impl FnOnce() -> Entry) {
        if observer::is_exact() {
            self.backlog.push(entry());
        }
    }

    pub fn free_after(&mut self, op: OpId, allocation: Arc<Allocation>) {
        self.freed.push_back((op, allocation));
        self.forget_freed();
    }

    pub fn close_stream(&mut self, stream: &Stream) {
        self.progress.remove(&stream.id);
        if let Some((op, _)) = self.presumed.remove(&stream.id) {
            self.backlog.push(Entry::Observed(op));
        }
        self.jetson.detach_from(stream);
        self.order.close_stream(stream.id);
        self.backlog.push(Entry::StreamClosed(stream.id));
    }

    /// Forgets a context that is gone, with all that it had.
    pub fn close_context(&mut self, context: &Context) {
        self.observe(&self.unobserved(|id| id == context.id), None);
        self.backlog.catch_up(true);
        let is_its = |other: &Arc<Context>| other.id == context.id;
        self.handles.contexts.retain(|_, other| !is_its(other));
        self.handles.events.retain(|_, event| !is_its(&event.context));
        let streams: Vec<_> =
            self.handles.streams.extract_if(|_, stream| is_its(&stream.context)).collect();
        streams.iter().for_each(|(_, stream)| self.close_stream(stream));
        let arrays = self.textures.arrays.iter();
        let arrays = arrays.filter(|(_, it)| it.allocation.context.as_ref().is_some_and(is_its));
        Vec::from_iter(arrays.map(|(&handle, _)| handle))
            .into_iter()
            .for_each(|it| self.remove_array(it));
        let owned: Vec<_> = self
            .memory
            .all()
            .filter(|owned| owned.context.as_ref().is_some_and(is_its))
            .cloned()
            .collect();
        owned.iter().for_each(|allocation| drop(self.remove_allocations(&allocation.bytes)));
    }

    fn forget(&mut self, allocation: &Allocation) {
        allocation.is_freed.store(true, Relaxed);
        if allocation.is_on_host() {
            // A source may have been changed while in flight, and be freed without any other wait.
            self.check_watchpoints();
            let changes = self.cpu.take_changes(|_, bytes| overlap(bytes, &allocation.bytes));
            self.check_cpu(changes);
            self.cpu.forget(allocation.resource);
            guard::forbid(&allocation.bytes);
        }
        self.jetson.remove(allocation);
        // Virtual memory may have other mappings, and is forgotten with its handle.
        let has_other_mapping = allocation.kind == AllocationKind::External
            && self.memory.all().any(|other| other.resource == allocation.resource);
        if allocation.kind != AllocationKind::Virtual && !has_other_mapping {
            self.backlog.push(Entry::Freed(allocation.resource));
        }
    }

    pub(super) fn forget_freed(&mut self) {
        while let Some((op, allocation)) = self.freed.front().cloned()
            && (self.order.is_observed(op) || self.freed.len() > MOST_FREED)
        {
            self.freed.pop_front();
            if self
                .memory
                .find(allocation.bytes.start)
                .is_some_and(|now| Arc::ptr_eq(now, &allocation))
            {
                self.remove_allocations(&allocation.bytes);
            }
        }
    }
}
