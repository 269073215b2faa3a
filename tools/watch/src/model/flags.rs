//! The order that kernels make for themselves, with flags in memory.
//!
//! A kernel that makes an atomic read is a *listener*. If another stream's work writes those bytes and
//! nothing orders the two, the listener may be waiting for that write. The writer and all work before it
//! then count as coming before the listener and all work after it.
//!
//! A listener may be launched before the kernel that it waits for. So a conflict with work behind a
//! listener is held back until the host has waited for the listener, by when all its writers are known.

use std::collections::VecDeque;

use curail_analysis::races::RaceCheck;
use curail_order::OpId;
use curail_protocol::Counter;
use rustc_hash::FxHashMap;

use crate::log;

/// Beyond this many conflicts that are held back, the oldest is reported.
const MOST_HELD: usize = 1024;

/// `T` is what is reported of a conflict.
pub struct Flags<T> {
    /// The numbers of each stream's listeners that the host has not waited for, oldest first.
    listeners: FxHashMap<u64, VecDeque<u64>>,
    /// By the stream of their listeners.
    links: FxHashMap<u64, Links>,
    held: VecDeque<([OpId; 2], T)>,
}

/// The work that comes before the listeners of one stream. It is not kept for each listener, so it may
/// claim more order than there is.
#[derive(Default)]
struct Links {
    /// By stream, the number of the last operation that has set a flag for them.
    writers: FxHashMap<u64, u64>,
    /// The number of the last listener that may have waited for the CPU, and so for any work.
    hears_host: Option<u64>,
}

impl Links {
    fn writers(&self) -> impl Iterator<Item = OpId> {
        self.writers.iter().map(|(&stream, &seq)| OpId { stream, seq })
    }
}

impl<T> Default for Flags<T> {
    fn default() -> Self {
        Self { listeners: FxHashMap::default(), links: FxHashMap::default(), held: VecDeque::new() }
    }
}

impl<T> Flags<T> {
    pub fn add_listener(&mut self, op: OpId) {
        let listeners = self.listeners.entry(op.stream).or_default();
        if listeners.back() != Some(&op.seq) {
            listeners.push_back(op.seq);
        }
    }

    /// Notes that `listener` may have waited for `writer`, or without one for the CPU.
    pub fn link(&mut self, writer: Option<OpId>, listener: OpId) {
        let links = self.links.entry(listener.stream).or_default();
        match writer {
            Some(OpId { stream, seq }) => {
                let last = links.writers.entry(stream).or_default();
                *last = seq.max(*last);
            }
            None => links.hears_host = links.hears_host.max(Some(listener.seq)),
        }
    }

    /// Forgets the conflicts that were held back, and that the links now order.
    pub fn drop_explained<N: Clone>(&mut self, order: &RaceCheck<N>) {
        let mut held = std::mem::take(&mut self.held);
        held.retain(|&(pair, _)| !self.explains(pair, order));
        self.held = held;
    }

    /// Takes a conflict between two operations that no call orders. Returns a conflict to report now.
    pub fn offer<N: Clone>(
        &mut self,
        pair: [OpId; 2],
        conflict: T,
        order: &RaceCheck<N>,
    ) -> Option<T> {
        if !self.may_explain(pair, order) {
            return Some(conflict);
        } else if !self.explains(pair, order) {
            self.held.push_back((pair, conflict));
        }
        (self.held.len() > MOST_HELD).then(|| self.held.pop_front())?.map(|(_, oldest)| oldest)
    }

    /// Catches up with what the host has waited for. Returns the conflicts that no flag can order any more.
    pub fn settle<N: Clone>(&mut self, order: &mut RaceCheck<N>) -> Vec<T> {
        while let Some(stream) = self.take_observed_listener(order) {
            let Some(links) = self.links.remove(&stream) else { continue };
            // To wait for a listener is to wait for what it has waited for.
            links.writers().for_each(|writer| order.observe(writer));
            if let Some(seq) =
                links.hears_host.filter(|&seq| !order.is_observed(OpId { stream, seq }))
            {
                self.link(None, OpId { stream, seq });
            }
        }
        let (held, due): (VecDeque<_>, VecDeque<_>) = std::mem::take(&mut self.held)
            .into_iter()
            .partition(|&(pair, _)| self.may_explain(pair, order));
        self.held = held;
        due.into_iter().map(|(_, conflict)| conflict).collect()
    }

    pub fn is_idle(&self) -> bool {
        self.listeners.is_empty()
    }

    pub fn count_held(&self) -> usize {
        self.held.len()
    }

    /// Gives up the conflicts that are held back, as no more work will come.
    pub fn take_held(&mut self) -> Vec<T> {
        self.held.drain(..).map(|(_, conflict)| conflict).collect()
    }

    /// Forgets the listeners of some stream that the host has waited for, and returns that stream.
    fn take_observed_listener<N: Clone>(&mut self, order: &RaceCheck<N>) -> Option<u64> {
        let stream = self.first_listeners().find(|&op| order.is_observed(op))?.stream;
        let listeners = self.listeners.get_mut(&stream)?;
        listeners
            .drain(..listeners.partition_point(|&seq| order.is_observed(OpId { stream, seq })));
        if listeners.is_empty() {
            self.listeners.remove(&stream);
        }
        Some(stream)
    }

    fn first_listeners(&self) -> impl Iterator<Item = OpId> {
        self.listeners.keys().filter_map(|&stream| self.first_listener(stream))
    }

    fn first_listener(&self, stream: u64) -> Option<OpId> {
        Some(OpId { stream, seq: *self.listeners.get(&stream)?.front()? })
    }

    /// Whether one of the two is behind a listener.
    fn may_explain<N: Clone>(&self, pair: [OpId; 2], order: &RaceCheck<N>) -> bool {
        self.first_listeners().any(|first| pair.iter().any(|&op| is_up_to(first, op, order)))
    }

    /// Whether flags order the two in either direction. If so, that is counted for the report.
    fn explains<N: Clone>(&self, [one, other]: [OpId; 2], order: &RaceCheck<N>) -> bool {
        let is_ordered = self.leads_to(one, other, order) || self.leads_to(other, one, order);
        is_ordered.then(|| log::count(Counter::OrderedByFlag)).is_some()
    }

    /// Whether a chain of links leads from `earlier` to `later`.
    fn leads_to<N: Clone>(&self, earlier: OpId, later: OpId, order: &RaceCheck<N>) -> bool {
        let (mut reached, mut unused) = (vec![later], Vec::from_iter(self.first_listeners()));
        while let Some(op) = reached.pop() {
            let before = unused.extract_if(.., |&mut listener| is_up_to(listener, op, order));
            for links in before.filter_map(|listener| self.links.get(&listener.stream)) {
                if links.hears_host.is_some()
                    || links.writers().any(|it| is_up_to(earlier, it, order))
                {
                    return true;
                }
                reached.extend(links.writers());
            }
        }
        false
    }
}

/// Whether `earlier` is `later`, or is sure to be over before it. Either may have been queued first.
fn is_up_to<N: Clone>(earlier: OpId, later: OpId, order: &RaceCheck<N>) -> bool {
    match earlier.stream == later.stream {
        true => earlier.seq <= later.seq,
        false => order.precedes(earlier, later),
    }
}
