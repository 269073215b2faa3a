//! Counts the things that hold memory until the GPU has caught up, such as downloads whose data has not
//! arrived. A caller can wait for those that are counted so far, or until there are few.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::run_ahead::{HeldMemory, RunAheadLimit};
use crate::base::error::Result;
use crate::base::os;
use crate::base::sync::Mutex;

/// Each item holds a buffer whatever its size, so a tiny one counts as this many bytes.
const LEAST_SIZE: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct Outstanding {
    started: AtomicU64,
    /// By the items' numbers, which count from zero.
    sizes: Mutex<BTreeMap<u64, usize>>,
    limit: RunAheadLimit,
}

/// One item, until it is dropped.
pub(crate) struct OutstandingItem(Arc<Outstanding>, u64);

/// The items that had been counted at some moment.
#[derive(Clone)]
pub(crate) struct EarlierItems(Arc<Outstanding>, u64);

impl Outstanding {
    pub(crate) fn add(self: &Arc<Self>, size: usize) -> OutstandingItem {
        let mut sizes = self.sizes.lock();
        let number = self.started.fetch_add(1, SeqCst);
        sizes.insert(number, size.max(LEAST_SIZE));
        OutstandingItem(self.clone(), number)
    }

    /// Blocks while the items add up to `buffers` times the largest of them.
    pub(crate) fn hold_back(&self, buffers: usize) {
        let add = |sum: HeldMemory, size: &usize| sum.with(1, *size);
        let measure = || self.sizes.lock().values().fold(HeldMemory::default(), add);
        self.limit.hold_back(buffers, measure);
    }

    /// This is `None` if there is no item now.
    pub(crate) fn so_far(self: &Arc<Self>) -> Option<EarlierItems> {
        let count = self.started.load(SeqCst);
        (count > 0 && !self.sizes.lock().is_empty()).then(|| EarlierItems(self.clone(), count))
    }
}

impl EarlierItems {
    pub(crate) fn are_over(&self) -> Result<bool> {
        let are_over = self.0.sizes.lock().range(..self.1).next().is_none();
        if are_over { Ok(true) } else { os::refuse_waiting_at_exit().map(|()| false) }
    }

    /// Runs `then` on the monitor once they are over.
    pub(crate) fn when_over(self, then: impl FnOnce() + Send + 'static) {
        let mut then = Some(then);
        super::monitor::watch(move || {
            then.take_if(|_| matches!(self.are_over(), Ok(true)))
                .into_iter()
                .for_each(|then| then());
            then.is_none()
        });
    }
}

impl Drop for OutstandingItem {
    fn drop(&mut self) {
        self.0.sizes.lock().remove(&self.1);
    }
}
