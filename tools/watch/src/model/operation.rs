//! An operation as the race check takes it: its place in the order, its steps, and what is still to
//! be learned of them.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use curail_analysis::StreamKind;
use curail_analysis::races::{MemoryAccess, QueuedOperation, RaceCheck, Unordered};
use curail_order::OpId;
use smallvec::SmallVec;

use super::pointers::Probed;
use super::recording::Recording;
use super::step::{Origin, Step};
use super::waits::Wait;

/// Work that is this many operations old may be forgotten, even if the program never waits for it.
const HORIZON: u64 = 1 << 15;

/// An operation's place in the order.
#[derive(Clone)]
pub struct OrderPosition {
    pub op: OpId,
    pub kind: StreamKind,
    pub context: u64,
    pub after: SmallVec<[OpId; 1]>,
}

/// The steps of an operation.
pub struct Checked {
    pub origin: Origin,
    pub steps: Steps,
    /// The last waits of its stream and of the host.
    pub waits: [Option<Wait>; 2],
    /// Whether the CPU must wait for it before it touches the same bytes.
    pub binds_cpu: bool,
    /// Whether it is behind a [`Gate::Any`](super::Gate::Any), so that its order is unknown.
    pub is_gated: bool,
    pub probed: Option<Probed>,
    pub recording: Option<Arc<Recording>>,
}

#[derive(Clone)]
pub enum Steps {
    One(Arc<Step>),
    Graph(Arc<Graph>),
}

/// The nodes of an executable graph, with those of its child graphs.
#[derive(Clone, Default)]
pub struct Graph {
    pub steps: Vec<Arc<Step>>,
    /// The handle of each step's node.
    pub handles: Vec<usize>,
    /// Every node with the index of its step, in an order that the edges allow. Each chain of nodes
    /// counts as a stream.
    pub nodes: Vec<(OrderPosition, Option<usize>)>,
    /// Whether these steps have been checked against each other.
    pub is_checked: Arc<AtomicBool>,
}

impl OrderPosition {
    /// Adds the operation to `check`, with these accesses. Work up to the number `forgettable` may be
    /// forgotten.
    pub fn add_to<N: Clone>(
        &self,
        check: &mut RaceCheck<N>,
        accesses: &[MemoryAccess],
        origin: N,
        forgettable: u64,
    ) -> Vec<Unordered<N>> {
        let operation = self.queued(None);
        let finished = operation.finished.max(forgettable);
        check.add(QueuedOperation { accesses, origin: Some(origin), finished, ..operation })
    }

    /// Adds only its order.
    pub fn add_order_to<N: Clone>(&self, check: &mut RaceCheck<N>) {
        check.add(self.queued(self.after.first().copied()));
        self.after.iter().skip(1).for_each(|&earlier| drop(check.add(self.queued(Some(earlier)))));
    }

    fn queued<N>(&self, after: Option<OpId>) -> QueuedOperation<'static, N> {
        QueuedOperation {
            id: self.op,
            stream_kind: self.kind,
            context: self.context,
            finished: self.op.seq.saturating_sub(HORIZON),
            after,
            accesses: &[],
            origin: None,
            is_end: false,
        }
    }
}

impl Checked {
    /// Whether its probe and its recording have told all that they will.
    pub fn is_ready(&self) -> bool {
        self.probed.as_ref().is_none_or(|probed| probed.probe.is_over())
            && self.recording.as_ref().is_none_or(|recording| recording.is_over())
    }
}

impl Steps {
    pub fn as_slice(&self) -> &[Arc<Step>] {
        match self {
            Self::One(step) => std::slice::from_ref(step),
            Self::Graph(graph) => &graph.steps,
        }
    }

    /// The handle of a step's node, or zero if it is in no graph.
    pub fn handle(&self, index: usize) -> usize {
        if let Self::Graph(graph) = self { graph.handles[index] } else { 0 }
    }
}
