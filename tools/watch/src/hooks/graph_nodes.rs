//! Reads a graph from the driver, however it was made, and checks its nodes against each other.

use std::ptr::null_mut;
use std::sync::Arc;

use curail_analysis::StreamKind;
use curail_order::OpId;
use curail_sys::*;
use rustc_hash::FxHashMap;

use super::launch::launch_of;
use super::{copy, module};
use crate::call::Call;
use crate::model::Gate;
use crate::model::races::{Checked, Entry, Placed, Races, Steps};
use crate::model::step::{Origin, Step};
use crate::model::streams::{Context, Stream};
use crate::process::{ask, driver, lock};
use crate::submit::{NODE_SITES, Request, Returns};

/// What each launch of a graph does.
#[derive(Clone, Default)]
pub(super) struct Contents {
    pub(super) steps: Vec<Arc<Step>>,
    pub(super) awaited: Vec<usize>,
    pub(super) recorded: Vec<usize>,
    pub(super) gate: Option<Gate>,
    /// Whether the CPU may learn from a node that the work before the graph is done.
    pub(super) tells_host: bool,
    /// Whether it has nodes whose memory is not known.
    pub(super) is_partial: bool,
    /// Whether a node that is known may write memory that its step does not name.
    pub(super) has_unknown_writes: bool,
}

impl Contents {
    /// # Safety
    /// `graph` must be one that the program has just used.
    pub(super) unsafe fn read(call: &Call, context: &Arc<Context>, graph: CUgraph) -> Self {
        let mut contents = Self::default();
        // SAFETY: the caller's promise.
        if unsafe { contents.add_graph(call, context, graph) }.is_none() {
            contents = Self {
                gate: Some(Gate::Any),
                tells_host: true,
                is_partial: true,
                ..Self::default()
            };
        }
        if contents.gate == Some(Gate::Any) {
            (contents.steps, contents.is_partial) = (Vec::new(), true);
        }
        contents
    }

    /// Adds the nodes in an order that their edges allow. Each chain of them counts as a stream.
    unsafe fn add_graph(
        &mut self,
        call: &Call,
        context: &Arc<Context>,
        graph: CUgraph,
    ) -> Option<()> {
        // SAFETY: the caller's promise.
        let (nodes, edges) = unsafe { (nodes(graph)?, edges(graph)?) };
        let indices: FxHashMap<_, _> = nodes.iter().copied().zip(0..).collect();
        let (mut before, mut after) =
            (vec![Vec::new(); nodes.len()], vec![Vec::new(); nodes.len()]);
        for (from, to) in edges {
            let (from, to): (usize, usize) = (*indices.get(&from)?, *indices.get(&to)?);
            before[to].push(from);
            after[from].push(to);
        }
        let mut unmet: Vec<usize> = before.iter().map(Vec::len).collect();
        let mut ready: Vec<usize> =
            (0..nodes.len()).rev().filter(|&node| unmet[node] == 0).collect();
        let (mut ops, mut tails, mut entries) =
            (vec![OpId { stream: 0, seq: 0 }; nodes.len()], Vec::new(), Vec::new());
        let (kind, label) = (StreamKind::NonBlocking, "a branch of the graph".into());
        let stream =
            Arc::new(Stream { id: 0, raw: 0, context: context.clone(), kind, label, made: None });
        while let Some(node) = ready.pop() {
            let is_tail = |op: &OpId| tails[op.stream as usize] == op.seq;
            let branch = before[node]
                .iter()
                .map(|&earlier| ops[earlier])
                .find(is_tail)
                .map_or(tails.len(), |op| op.stream as usize);
            tails.resize(tails.len().max(branch + 1), 0);
            tails[branch] += 1;
            ops[node] = OpId { stream: branch as u64, seq: tails[branch] };

            let first = self.steps.len();
            // SAFETY: the node is the graph's.
            unsafe { self.add_node(call, context, nodes[node]) }?;
            let placed = Placed {
                op: ops[node],
                kind,
                context: 0,
                after: before[node].iter().map(|&earlier| ops[earlier]).collect(),
            };
            let steps = Steps::Graph(self.steps[first..].into());
            entries.push(Entry::Operation(
                placed,
                Some(Checked {
                    origin: Origin {
                        stream: stream.clone(),
                        op: ops[node],
                        thread: 0,
                        launch: None,
                    },
                    steps,
                    waits: [None, None],
                    binds_cpu: false,
                    probed: None,
                }),
            ));
            for &later in &after[node] {
                unmet[later] -= 1;
                ready.extend((unmet[later] == 0).then_some(later));
            }
        }
        let mut races = Races::of_graph();
        entries
            .into_iter()
            .filter(|_| self.gate != Some(Gate::Any))
            .for_each(|entry| races.push(entry));
        Some(())
    }

    unsafe fn add_node(
        &mut self,
        call: &Call,
        context: &Arc<Context>,
        node: CUgraphNode,
    ) -> Option<()> {
        let driver = driver();
        // SAFETY: the node is live, each call suits its type, and the pointers are to live locals.
        let request: Option<Request> = unsafe {
            match ask(|kind| driver.cuGraphNodeGetType(node, kind))? {
                CU_GRAPH_NODE_TYPE_KERNEL => {
                    ask(|it| driver.cuGraphKernelNodeGetParams_v2(node, it))
                        .map(|it| {
                            launch_of!(
                                it,
                                if it.func.is_null() { it.kern.cast() } else { it.func },
                                it.kernelParams,
                                it.extra
                            )
                        })
                        .or_else(|| {
                            ask(|it| driver.cuGraphKernelNodeGetParams(node, it))
                                .map(|it| launch_of!(it, it.func, it.kernelParams, it.extra))
                        })
                        .and_then(|launch| {
                            Some(launch.request(&module::look_up(launch.function)?.1, context, 0))
                        })
                }
                CU_GRAPH_NODE_TYPE_MEMCPY => ask(|it| driver.cuGraphMemcpyNodeGetParams(node, it))
                    .and_then(|it| Some(copy::of_node(&it)?.request(false))),
                CU_GRAPH_NODE_TYPE_MEMSET => ask(|it| driver.cuGraphMemsetNodeGetParams(node, it))
                    .and_then(|it| Some(copy::of_fill_node(&it)?.request(false))),
                CU_GRAPH_NODE_TYPE_GRAPH => {
                    return self.add_graph(
                        call,
                        context,
                        ask(|child| driver.cuGraphChildGraphNodeGetGraph(node, child))?,
                    );
                }
                CU_GRAPH_NODE_TYPE_WAIT_EVENT => {
                    self.awaited.push(
                        ask(|event| driver.cuGraphEventWaitNodeGetEvent(node, event))?
                            .expose_provenance(),
                    );
                    return Some(());
                }
                CU_GRAPH_NODE_TYPE_EVENT_RECORD => {
                    self.recorded.push(
                        ask(|event| driver.cuGraphEventRecordNodeGetEvent(node, event))?
                            .expose_provenance(),
                    );
                    return Some(());
                }
                CU_GRAPH_NODE_TYPE_HOST => {
                    (self.gate, self.tells_host) = (self.gate.max(Some(Gate::Host)), true);
                    return Some(());
                }
                CU_GRAPH_NODE_TYPE_EMPTY
                | CU_GRAPH_NODE_TYPE_MEM_ALLOC
                | CU_GRAPH_NODE_TYPE_MEM_FREE => return Some(()),
                CU_GRAPH_NODE_TYPE_CONDITIONAL => None,
                _ => {
                    (self.gate, self.tells_host) = (Some(Gate::Any), true);
                    return Some(());
                }
            }
        };
        let Some(Request { kind, kernel, touches, operation, returns, .. }) = request else {
            self.is_partial = true;
            return Some(());
        };
        self.gate = self.gate.max(operation.gate);
        self.has_unknown_writes |= operation.has_unknown_writes;
        if kernel.is_some() && returns == Returns::WhenDone {
            (self.gate, self.tells_host) = (self.gate.max(Some(Gate::Host)), true);
        }
        let made = lock(&NODE_SITES).get(&node.addr()).map(|(_, site)| site.clone());
        self.steps.push(
            Step { kind, kernel, site: made.unwrap_or_else(|| call.site().clone()), touches }
                .into(),
        );
        Some(())
    }
}

unsafe fn nodes(graph: CUgraph) -> Option<Vec<CUgraphNode>> {
    // SAFETY: the caller vouches for the graph, and the list has room for the count that is passed.
    unsafe {
        let mut count = ask(|count| driver().cuGraphGetNodes(graph, null_mut(), count))?;
        let mut nodes = vec![null_mut(); count];
        (count == 0
            || driver().cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count) == CUDA_SUCCESS)
            .then_some(nodes)
    }
}

/// The older call refuses a graph that has edges of special kinds.
unsafe fn edges(graph: CUgraph) -> Option<Vec<(CUgraphNode, CUgraphNode)>> {
    // SAFETY: the caller vouches for the graph, and each list has room for the count that is passed.
    let get = |from, to, kinds, count: &mut usize| unsafe {
        match driver().supports(FunctionId::cuGraphGetEdges_v2) {
            true => driver().cuGraphGetEdges_v2(graph, from, to, kinds, count),
            false => driver().cuGraphGetEdges(graph, from, to, count),
        }
    };
    let mut count = ask(|count| get(null_mut(), null_mut(), null_mut(), count))?;
    let (mut from, mut to, mut kinds) =
        (vec![null_mut(); count], vec![null_mut(); count], vec![CUgraphEdgeData::default(); count]);
    let is_read = count == 0
        || get(from.as_mut_ptr(), to.as_mut_ptr(), kinds.as_mut_ptr(), &mut count) == CUDA_SUCCESS;
    is_read.then(|| from.into_iter().zip(to).collect())
}
