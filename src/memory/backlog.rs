//! Counts the frees that wait for a quiet device, and keeps them from piling up.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::MemoryKind;
use crate::background::reaper;
use crate::context::Core;
use crate::thread;
use crate::wait::Backoff;

const MOST_FREES: usize = 256;
const MOST_BYTES: usize = 256 << 20;

/// For each kind of memory, how many frees wait, and of how many bytes.
#[derive(Default)]
pub(crate) struct Backlog([[AtomicUsize; 2]; 5]);

impl Backlog {
    pub(super) fn frees_and_bytes(&self, kind: MemoryKind) -> [usize; 2] {
        self.0[kind as usize].each_ref().map(|count| count.load(Relaxed))
    }
}

/// A free that is in the backlog until this is dropped.
pub(crate) struct DeferredFree {
    core: Arc<Core>,
    kind: MemoryKind,
    bytes: usize,
}

impl DeferredFree {
    pub(crate) fn new(core: &Arc<Core>, kind: MemoryKind, bytes: usize) -> Self {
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

impl Core {
    /// How many bytes of one kind may wait for a quiet device.
    pub(super) fn backlog_limit(&self) -> usize {
        (self.info.total_memory / 64).min(MOST_BYTES)
    }

    /// For a call that makes something whose free will be deferred. Releasing never blocks, so it
    /// is here that a program which outruns the reaper waits, as it would in the driver's free.
    pub(crate) fn keep_backlog_bounded(&self, kind: MemoryKind) {
        let is_too_long = || {
            let [frees, bytes] = self.backlog.frees_and_bytes(kind);
            frees >= MOST_FREES || bytes > self.backlog_limit()
        };
        let mut backoff = Backoff::new();
        while is_too_long() && thread::can_wait_for_monitor() {
            reaper::run_now(self.serial());
            backoff.pause();
        }
    }
}
