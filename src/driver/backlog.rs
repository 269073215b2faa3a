//! Counts the frees that wait for a quiet device.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::context::ContextCore;
use super::memory_kind::MemoryKind;

const MOST_FREES: usize = 256;
const MOST_BYTES: usize = 256 << 20;

/// For each kind of memory, how many frees wait, and of how many bytes.
#[derive(Default)]
pub(crate) struct Backlog([[AtomicUsize; 2]; 4]);

impl Backlog {
    pub(crate) fn frees_and_bytes(&self, kind: MemoryKind) -> [usize; 2] {
        self.0[kind as usize].each_ref().map(|count| count.load(Relaxed))
    }
}

/// A free that is in the backlog until this is dropped.
pub(crate) struct DeferredFree {
    core: Arc<ContextCore>,
    kind: MemoryKind,
    bytes: usize,
}

impl DeferredFree {
    pub(crate) fn new(core: &Arc<ContextCore>, kind: MemoryKind, bytes: usize) -> Self {
        let [frees, total] = &core.backlog.0[kind as usize];
        frees.fetch_add(1, Relaxed);
        total.fetch_add(bytes, Relaxed);
        Self { core: core.clone(), kind, bytes }
    }
}

impl Drop for DeferredFree {
    fn drop(&mut self) {
        let [frees, total] = &self.core.backlog.0[self.kind as usize];
        frees.fetch_sub(1, Relaxed);
        total.fetch_sub(self.bytes, Relaxed);
    }
}

impl ContextCore {
    /// How many bytes of one kind may wait for a quiet device.
    pub(crate) fn backlog_limit(&self) -> usize {
        (self.info.total_memory / 64).min(MOST_BYTES)
    }

    /// Whether so many frees of one kind are waiting that no more should be added.
    pub(crate) fn is_backlog_full(&self, kind: MemoryKind) -> bool {
        let [frees, bytes] = self.backlog.frees_and_bytes(kind);
        frees >= MOST_FREES || bytes > self.backlog_limit()
    }
}
