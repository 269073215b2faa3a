//! Graphs. A launch of one is a single operation that does what all of its nodes do.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, Weak};

use curail_order::OpId;
use curail_protocol::{Counter, StepKind};
use curail_sys::*;
use rustc_hash::FxHashMap;

use super::copy::{self, Transfer};
use super::event;
use super::failure::within_bounds;
use super::graph_nodes::{Contents, KernelNode, kernel_node};
use super::launch::launch_of;
use crate::call::Call;
use crate::log;
use crate::model::Gate;
use crate::model::memory::Touches;
use crate::model::operation::Steps;
use crate::model::step::Step;
use crate::process::{driver, lock};
use crate::recorder::{NodeHandles, patching};
use crate::site::Site;
use crate::submit::{NODE_SITES, Request, Returns, submit};

static EXECUTABLES: LazyLock<Mutex<FxHashMap<usize, Executable>>> = LazyLock::new(Mutex::default);
static SOURCES: LazyLock<Mutex<FxHashMap<usize, Weak<SourceGraph>>>> =
    LazyLock::new(Mutex::default);

#[derive(Default)]
struct Executable {
    contents: Contents,
    /// The index of each node's step, by the node's handle.
    indices: FxHashMap<usize, usize>,
    /// The steps of the disabled nodes, by their indices. The graph has empty ones in their places.
    disabled: FxHashMap<usize, Arc<Step>>,
    /// The driver runs the launches of one executable in order, whatever their streams.
    last_launch: Option<OpId>,
    node_handles: Arc<NodeHandles>,
    /// The graph that it was made from, until its first recorded launch has shown which node is which.
    source: Option<Arc<SourceGraph>>,
}

/// A graph whose nodes must keep their handles for now. If the program destroys it meanwhile, that is put
/// off until this is dropped.
struct SourceGraph {
    handle: usize,
    is_destroyed: AtomicBool,
}

impl SourceGraph {
    fn find(graph: CUgraph) -> Option<Arc<Self>> {
        lock(&SOURCES).get(&graph.addr())?.upgrade()
    }

    fn keep(graph: CUgraph) -> Arc<Self> {
        let new =
            || Arc::new(Self { handle: graph.expose_provenance(), is_destroyed: false.into() });
        let kept = Self::find(graph).unwrap_or_else(new);
        lock(&SOURCES).insert(graph.addr(), Arc::downgrade(&kept));
        kept
    }
}

impl Drop for SourceGraph {
    fn drop(&mut self) {
        lock(&SOURCES).remove(&self.handle);
        if *self.is_destroyed.get_mut() {
            // SAFETY: the program has asked for this, and the driver has not had that call.
            unsafe { driver().cuGraphDestroy(std::ptr::with_exposed_provenance_mut(self.handle)) };
        }
    }
}

hooks! {
    cuGraphInstantiate | cuGraphInstantiate_v2 | cuGraphInstantiateWithFlags | cuGraphInstantiateWithParams => |call, it| {
        it.forward(call).then(|| {
            let contents = Contents::read(call, it.hGraph);
            let indices = contents.graph.handles.iter().copied().zip(0..).collect();
            let source = patching::is_active().then(|| SourceGraph::keep(it.hGraph));
            lock(&EXECUTABLES).insert((*it.phGraphExec).addr(), Executable { contents, indices, source, ..Executable::default() })
        })
    };
    cuGraphExecUpdate | cuGraphExecUpdate_v2 => |call, it| it.forward(call).then(|| {
        let contents = Contents::read(call, it.hGraph);
        change(it.hGraphExec, |known| known.update(contents))
    });
    cuGraphExecDestroy => |_call, it| lock(&EXECUTABLES).remove(&it.hGraphExec.addr());
    cuGraphDestroy => |call, it| {
        lock(&NODE_SITES).retain(|_, (graph, _)| ![0, it.hGraph.addr()].contains(graph));
        let source = SourceGraph::find(it.hGraph)?;
        let is_repeated = source.is_destroyed.swap(true, Relaxed);
        call.result.replace(Some(if is_repeated { CUDA_ERROR_INVALID_VALUE } else { CUDA_SUCCESS }))
    };
    cuGraphAddKernelNode | cuGraphAddKernelNode_v2 => |call, it| it.forward(call).then(|| note_node(call, it.hGraph, *it.phGraphNode));
    cuGraphAddMemcpyNode => |call, it| {
        let copy = it.copyParams.as_ref().and_then(copy::of_node);
        transfer(call, copy, || it.forward(call)).then(|| note_node(call, it.hGraph, *it.phGraphNode))
    };
    cuGraphAddMemsetNode => |call, it| {
        let fill = it.memsetParams.as_ref().and_then(copy::of_fill_node);
        transfer(call, fill, || it.forward(call)).then(|| note_node(call, it.hGraph, *it.phGraphNode))
    };
    cuGraphAddNode | cuGraphAddNode_v2 => |call, it| it.forward(call).then(|| note_node(call, it.hGraph, *it.phGraphNode));
    cuGraphMemcpyNodeSetParams => |call, it| transfer(call, it.nodeParams.as_ref().and_then(copy::of_node), || it.forward(call));
    cuGraphMemsetNodeSetParams => |call, it| transfer(call, it.nodeParams.as_ref().and_then(copy::of_fill_node), || it.forward(call));
    cuGraphExecKernelNodeSetParams => |call, it| {
        it.forward(call).then(|| set_kernel(call, it.hGraphExec, it.hNode, (*it.nodeParams).into()))
    };
    cuGraphExecKernelNodeSetParams_v2 => |call, it| {
        it.forward(call).then(|| set_kernel(call, it.hGraphExec, it.hNode, kernel_node!(*it.nodeParams)))
    };
    cuGraphExecMemcpyNodeSetParams => |call, it| {
        let copy = it.copyParams.as_ref().and_then(copy::of_node);
        transfer(call, copy, || it.forward(call)).then(|| set_transfer(call, it.hGraphExec, it.hNode, copy))
    };
    cuGraphExecMemsetNodeSetParams => |call, it| {
        let fill = it.memsetParams.as_ref().and_then(copy::of_fill_node);
        transfer(call, fill, || it.forward(call)).then(|| set_transfer(call, it.hGraphExec, it.hNode, fill))
    };
    cuGraphExecNodeSetParams => |call, it| it.forward(call).then(|| {
        let node = &(*it.nodeParams).anonymous;
        match (*it.nodeParams).r#type {
            CU_GRAPH_NODE_TYPE_KERNEL => set_kernel(call, it.hGraphExec, it.hNode, kernel_node!(node.kernel)),
            CU_GRAPH_NODE_TYPE_MEMCPY => set_transfer(call, it.hGraphExec, it.hNode, copy::of_node(&node.memcpy.copyParams)),
            CU_GRAPH_NODE_TYPE_MEMSET => {
                let CUDA_MEMSET_NODE_PARAMS_v2 { dst, pitch, value, elementSize, width, height, .. } = node.memset;
                let fill = CUDA_MEMSET_NODE_PARAMS { dst, pitch, value, elementSize, width, height };
                set_transfer(call, it.hGraphExec, it.hNode, copy::of_fill_node(&fill))
            }
            CU_GRAPH_NODE_TYPE_HOST => {}
            _ => forget_order(it.hGraphExec),
        }
    });
    cuGraphNodeSetEnabled => |call, it| {
        it.forward(call).then(|| change(it.hGraphExec, |known| known.set_enabled(it.hNode, it.isEnabled != 0)))
    };
    cuGraphExecChildGraphNodeSetParams | cuGraphExecEventWaitNodeSetEvent => |_call, it| forget_order(it.hGraphExec);
    cuGraphExecEventRecordNodeSetEvent => |_call, it| change(it.hGraphExec, |known| {
        known.contents.recorded.retain(|&event| event != it.event.addr());
        known.contents.recorded.push(it.event.expose_provenance())
    });
    cuGraphLaunch => |call, it| launch(call, it.hGraph, it.hStream, || it.forward(call));
}

impl Executable {
    /// Takes the work of another graph of the same shape. The nodes keep their handles, and stay disabled.
    fn update(&mut self, contents: Contents) {
        let old = std::mem::replace(&mut self.contents, contents).graph;
        if old.handles.len() != self.contents.graph.handles.len() {
            return self.contents.gate = Some(Gate::Any);
        }
        Arc::make_mut(&mut self.contents.graph).handles.clone_from(&old.handles);
        std::mem::take(&mut self.disabled).into_keys().for_each(|index| self.disable(index));
    }

    /// `None` stands for work that is not known.
    fn set_node(&mut self, node: CUgraphNode, request: Option<Request>, site: Arc<Site>) {
        let index =
            self.indices.get(&node.addr()).filter(|&&at| at < self.contents.graph.steps.len());
        let Some((&index, request)) = index.zip(request) else {
            return self.contents.gate = Some(Gate::Any);
        };
        let step = self.contents.step_of(request, site);
        match self.disabled.get_mut(&index) {
            Some(disabled) => *disabled = step,
            None => drop(self.replace_step(index, step)),
        }
    }

    fn set_enabled(&mut self, node: CUgraphNode, is_enabled: bool) {
        let index =
            self.indices.get(&node.addr()).filter(|&&at| at < self.contents.graph.steps.len());
        match index.map(|&index| (index, self.disabled.remove(&index))) {
            Some((index, Some(step))) if is_enabled => drop(self.replace_step(index, step)),
            Some((index, Some(step))) => drop(self.disabled.insert(index, step)),
            Some((index, None)) if !is_enabled => self.disable(index),
            _ => {}
        }
    }

    fn disable(&mut self, index: usize) {
        let site = self.contents.graph.steps[index].site.clone();
        let empty = Step::new(StepKind::Order, site, Touches::new());
        let step = self.replace_step(index, empty.into());
        self.disabled.insert(index, step);
    }

    /// Launches that are still to be checked keep the steps that they had.
    fn replace_step(&mut self, index: usize, step: Arc<Step>) -> Arc<Step> {
        let graph = Arc::make_mut(&mut self.contents.graph);
        graph.is_checked = Arc::default();
        std::mem::replace(&mut graph.steps[index], step)
    }
}

/// Passes on a call that gives a node this copy or fill.
fn transfer(call: &Call, transfer: Option<Transfer>, forward: impl FnOnce() -> bool) -> bool {
    within_bounds(call, transfer.into_iter().flat_map(Transfer::spans), forward)
}

fn note_node(call: &Call, graph: CUgraph, node: CUgraphNode) {
    let site = call.site().clone();
    lock(&NODE_SITES).insert(node.addr(), (graph.addr(), site));
}

/// # Safety
/// The driver must have accepted the kernel for the node.
unsafe fn set_kernel(call: &Call, executable: CUgraphExec, node: CUgraphNode, kernel: KernelNode) {
    // SAFETY: the caller's promise.
    let request = unsafe { kernel.request(call, 0) };
    let site = call.site().clone();
    change(executable, |known| known.set_node(node, request, site));
}

fn set_transfer(
    call: &Call,
    executable: CUgraphExec,
    node: CUgraphNode,
    transfer: Option<Transfer>,
) {
    let (request, site) = (transfer.map(|it| it.request(false)), call.site().clone());
    change(executable, |known| known.set_node(node, request, site));
}

/// This is for a change that is not followed, and that may alter what the graph waits for.
fn forget_order(executable: CUgraphExec) {
    change(executable, |known| known.contents.gate = Some(Gate::Any));
}

fn change(executable: CUgraphExec, change: impl FnOnce(&mut Executable)) {
    lock(&EXECUTABLES).get_mut(&executable.addr()).map(change);
}

fn launch(
    call: &Call,
    executable: CUgraphExec,
    stream: CUstream,
    forward: impl FnOnce() -> bool,
) -> Option<()> {
    let copy =
        |it: &Executable| (it.contents.clone(), it.last_launch, Some(it.node_handles.clone()));
    let known = lock(&EXECUTABLES).get(&executable.addr()).map(copy);
    let (contents, last_launch, node_handles) =
        known.unwrap_or_else(|| (Contents { is_partial: true, ..Contents::default() }, None, None));
    let (_, op) = submit(call, stream, forward, |stream| {
        let mut request = Request::new(StepKind::Graph);
        let (operation, is_gated) = (&mut request.operation, contents.gate == Some(Gate::Any));
        log::count(Counter::GraphLaunches);
        if contents.is_partial || is_gated {
            log::count(Counter::GraphsUnseen);
        }
        operation.has_unknown_writes =
            contents.is_partial || is_gated || contents.has_unknown_writes;
        let graph = if is_gated { Arc::default() } else { contents.graph.clone() };
        (operation.steps, operation.gate) = (Some(Steps::Graph(graph)), contents.gate);
        operation.launch = Some(call.site().clone());
        operation.after.extend(last_launch);
        // An event that the graph records itself may have been recorded by nothing else.
        for &awaited in contents.awaited.iter().filter(|event| !contents.recorded.contains(event)) {
            event::add_wait(
                call,
                operation,
                std::ptr::with_exposed_provenance_mut(awaited),
                stream,
            );
        }
        request.node_handles = node_handles.filter(|_| !contents.is_partial && !is_gated);
        request.returns =
            if contents.tells_host { Returns::AfterEarlierWork } else { Returns::AtOnce };
        request
    })?;
    change(executable, |known| {
        known.last_launch = Some(op);
        known.source = None;
    });
    for &recorded in &contents.recorded {
        event::complete_with(std::ptr::with_exposed_provenance_mut(recorded), op);
    }
    Some(())
}
