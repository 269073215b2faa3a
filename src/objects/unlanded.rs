//! A stream's downloads that have been started for later, and whose bytes have not landed yet.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::base::error::Result;
use crate::base::os;
use crate::base::sync::Mutex;
use crate::schedule::run_ahead::{InFlight, RunAheadLimit};

/// A download holds a temporary buffer whatever its size, so a tiny one counts as this many bytes.
const LEAST_SIZE: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct UnlandedDownloads {
    started: AtomicU64,
    /// By their numbers, which count from zero.
    sizes: Mutex<BTreeMap<u64, usize>>,
    limit: RunAheadLimit<4>,
}

/// One of those downloads, until it is dropped.
pub(crate) struct CountedDownload(Arc<UnlandedDownloads>, u64);

impl UnlandedDownloads {
    /// Counts a new download. Blocks while too many are under way.
    pub(crate) fn add(self: &Arc<Self>, size: usize) -> CountedDownload {
        let add = |sum: InFlight, size: &usize| sum.with(1, *size);
        self.limit.hold_back(|| self.sizes.lock().values().fold(InFlight::default(), add));
        let mut sizes = self.sizes.lock();
        let number = self.started.fetch_add(1, SeqCst);
        sizes.insert(number, size.max(LEAST_SIZE));
        CountedDownload(self.clone(), number)
    }

    pub(crate) fn started(&self) -> u64 {
        self.started.load(SeqCst)
    }

    /// Whether the first `count` downloads are over.
    pub(crate) fn have_landed(&self, count: u64) -> Result<bool> {
        let have_landed = count == 0 || self.sizes.lock().range(..count).next().is_none();
        if have_landed { Ok(true) } else { os::refuse_waiting_at_exit().map(|()| false) }
    }
}

impl Drop for CountedDownload {
    fn drop(&mut self) {
        self.0.sizes.lock().remove(&self.1);
    }
}
