//! Things that wait for GPU work. Each is filed under a stream, in that stream's order, so finding
//! those whose work is over never looks at the many whose work is not.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::backend::Fences;
use super::poll::PolledWork;
use crate::base::error::Result;

/// An item mostly waits for a few streams, and then one round of polls can find that its work is over.
const POLLED_AT_ONCE: usize = 4;

struct Waiting<T> {
    /// Says which was added first.
    serial: u64,
    /// The work that is not known to be over. The item is filed under the last of it.
    work: Fences,
    outcome: Result<()>,
    item: T,
}

pub(crate) struct Waitlist<T> {
    /// By the address of a stream's progress, and then in that stream's order.
    streams: BTreeMap<usize, BTreeMap<(u64, u64), Waiting<T>>>,
    ready: Vec<Waiting<T>>,
    added: u64,
}

impl<T> Waitlist<T> {
    pub(crate) const fn new() -> Self {
        Self { streams: BTreeMap::new(), ready: Vec::new(), added: 0 }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.streams.is_empty() && self.ready.is_empty()
    }

    pub(crate) fn add(&mut self, work: Fences, item: T) {
        self.added += 1;
        self.file(Waiting { serial: self.added, work, outcome: Ok(()), item });
    }

    /// Up to `most` operations that the first item of each stream waits for, for the caller to poll.
    pub(crate) fn awaited(&self, most: usize) -> Fences {
        let first = self.streams.values().filter_map(|queue| queue.values().next());
        let work = first.flat_map(|waiting| waiting.work.iter().rev().take(POLLED_AT_ONCE));
        work.take(most).cloned().collect()
    }

    /// The work of the last item that is filed under each stream.
    pub(crate) fn last_awaited(&self) -> Fences {
        let last = self.streams.values().filter_map(|queue| queue.values().next_back());
        last.flat_map(|waiting| waiting.work.iter().cloned()).collect()
    }

    /// Takes the items whose work is over, oldest first, each with the failure that ended it if any.
    pub(crate) fn take_finished(&mut self, polled: &PolledWork) -> Vec<(T, Result<()>)> {
        for looked_at in polled.work() {
            let key = Arc::as_ptr(&looked_at.progress).addr();
            while let Some(queue) = self.streams.get_mut(&key) {
                let Some(first) = queue.first_entry() else {
                    self.streams.remove(&key);
                    break;
                };
                if !first.get().work.last().is_none_or(|fence| polled.is_over(fence)) {
                    break;
                }
                let mut waiting = first.remove();
                while let Some(outcome) = waiting.work.last().and_then(|last| polled.outcome(last))
                {
                    waiting.outcome = waiting.outcome.and(outcome);
                    waiting.work.pop();
                }
                self.file(waiting);
            }
        }
        self.ready.sort_unstable_by_key(|waiting| waiting.serial);
        self.ready.drain(..).map(|waiting| (waiting.item, waiting.outcome)).collect()
    }

    fn file(&mut self, waiting: Waiting<T>) {
        let Some(last) = waiting.work.last() else { return self.ready.push(waiting) };
        let queue = self.streams.entry(Arc::as_ptr(&last.progress).addr()).or_default();
        queue.insert((last.seq, waiting.serial), waiting);
    }
}
