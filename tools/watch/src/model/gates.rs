//! The operations that may hold their stream until something happens that no call shows.

use std::ops::Range;

use curail_analysis::races::RaceCheck;
use curail_order::OpId;
use rustc_hash::FxHashMap;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Gate {
    /// The CPU may run, or be waited for, so the CPU's order with what follows is unknown.
    Host,
    /// A kernel waits for a flag, and its recording will tell the race check who has set that. Guards
    /// cannot wait for the recording, so for them this is like `Any`.
    Flag,
    /// It waits for a flag or the like, so all order with what follows is unknown.
    Any,
}

/// The first and the last gate of each kind on each stream, until the host has waited for them.
#[derive(Default)]
pub struct Gates(FxHashMap<(u64, Gate), Range<u64>>);

impl Gates {
    pub fn add(&mut self, op: OpId, gate: Gate) {
        self.0.entry((op.stream, gate)).or_insert(op.seq..op.seq).end = op.seq;
    }

    /// The strongest gate that `op`, or the work that follows it, has to pass first.
    pub fn before(&self, op: OpId, order: &RaceCheck<()>) -> Option<Gate> {
        self.all().filter(|&(_, [first, _])| order.precedes(first, op)).map(|(gate, _)| gate).max()
    }

    /// Any work may have opened a gate that the host has now waited for. So all work counts as waited
    /// for, unless it is behind a gate that is still shut. Returns the strongest gate that has been
    /// passed, with the last operation of that work on each stream.
    pub fn openers(&self, order: &RaceCheck<()>) -> Option<(Gate, Vec<OpId>)> {
        let flags = || self.all().filter(|&(gate, _)| gate > Gate::Host);
        let passed = flags().filter(|&(_, [first, _])| order.is_observed(first));
        let strongest = passed.map(|(gate, _)| gate).max()?;
        let is_shut_out =
            |op| flags().any(|(_, [_, last])| !order.is_observed(last) && order.precedes(last, op));
        let mut openers = order.unobserved(|_| true);
        openers.retain(|&op| !is_shut_out(op));
        Some((strongest, openers))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_flags(&self) -> bool {
        self.all().any(|(gate, _)| gate > Gate::Host)
    }

    /// Forgets the gates that the host has waited for.
    pub fn release(&mut self, order: &RaceCheck<()>) {
        self.0.retain(|&(stream, _), seqs| !order.is_observed(OpId { stream, seq: seqs.end }));
    }

    fn all(&self) -> impl Iterator<Item = (Gate, [OpId; 2])> {
        self.0.iter().map(|(&(stream, gate), seqs)| {
            (gate, [seqs.start, seqs.end].map(|seq| OpId { stream, seq }))
        })
    }
}
