//! Holds back a loop that makes arrays or shareable buffers, as the pools do for all other memory.

use std::sync::Arc;

use crate::schedule::backend::Fences;
use crate::schedule::monitor;
use crate::schedule::outstanding::Outstanding;
use crate::schedule::run_ahead::BUFFERS_AHEAD;

thread_local! {
    /// What this thread has released while an out-of-order stream still had work on it.
    static RELEASED: Arc<Outstanding> = Arc::default();
}

/// Counts `size` bytes against this thread until `work` is over, if some of that is on an out-of-order stream.
pub(crate) fn note_release(size: usize, work: &Fences) {
    if work.iter().any(|fence| fence.progress.backend.is_in_set)
        && let Ok(item) = RELEASED.try_with(|released| released.add(size))
    {
        monitor::after(work.clone(), move |_| drop(item));
    }
}

/// Blocks while too much is counted against this thread.
pub(crate) fn hold_back() {
    _ = RELEASED.try_with(|released| released.hold_back(BUFFERS_AHEAD));
}
