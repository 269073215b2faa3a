//! Graphs. A launch of one is a single operation that does what all of its nodes do.

use std::sync::{Arc, LazyLock, Mutex};

use curail_protocol::{Counter, StepKind};
use curail_sys::*;
use rustc_hash::FxHashMap;

use super::copy::{self, Transfer};
use super::event;
use super::failure::within_bounds;
use super::graph_nodes::Contents;
use crate::call::Call;
use crate::log;
use crate::model::Gate;
use crate::model::races::Steps;
use crate::model::step::Step;
use crate::process::lock;
use crate::submit::{NODE_SITES, Request, Returns, current_context, submit};

static EXECUTABLES: LazyLock<Mutex<FxHashMap<usize, Arc<Executable>>>> =
    LazyLock::new(Mutex::default);

struct Executable {
    contents: Contents,
    /// The steps of `contents`, in the form in which launches share them.
    steps: Arc<[Arc<Step>]>,
    /// The driver runs the launches of one executable in order, whatever their streams.
    last_launch: Mutex<Option<curail_order::OpId>>,
}

hooks! {
    cuGraphInstantiate | cuGraphInstantiate_v2 | cuGraphInstantiateWithFlags | cuGraphInstantiateWithParams => |call, it| {
        it.forward(call).then(|| read(call, *it.phGraphExec, it.hGraph))
    };
    cuGraphExecUpdate | cuGraphExecUpdate_v2 => |call, it| it.forward(call).then(|| read(call, it.hGraphExec, it.hGraph));
    cuGraphExecDestroy => |_call, it| lock(&EXECUTABLES).remove(&it.hGraphExec.addr());
    cuGraphDestroy => |_call, it| lock(&NODE_SITES).retain(|_, (graph, _)| ![0, it.hGraph.addr()].contains(graph));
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
    // After a change to one node, its launches keep their order, but their memory is not known.
    cuGraphExecKernelNodeSetParams | cuGraphExecKernelNodeSetParams_v2 | cuGraphExecHostNodeSetParams
    | cuGraphNodeSetEnabled => |_call, it| forget_memory(it.hGraphExec);
    cuGraphExecMemcpyNodeSetParams => |call, it| {
        let copy = it.copyParams.as_ref().and_then(copy::of_node);
        transfer(call, copy, || it.forward(call)).then(|| forget_memory(it.hGraphExec))
    };
    cuGraphExecMemsetNodeSetParams => |call, it| {
        let fill = it.memsetParams.as_ref().and_then(copy::of_fill_node);
        transfer(call, fill, || it.forward(call)).then(|| forget_memory(it.hGraphExec))
    };
    // These may change its order too.
    cuGraphExecNodeSetParams | cuGraphExecChildGraphNodeSetParams | cuGraphExecEventWaitNodeSetEvent => |_call, it| {
        change(it.hGraphExec, |contents| Contents { steps: Vec::new(), is_partial: true, gate: Some(Gate::Any), ..contents.clone() })
    };
    cuGraphExecEventRecordNodeSetEvent => |_call, it| change(it.hGraphExec, |contents| {
        let others = contents.recorded.iter().copied().filter(|&event| event != it.event.addr());
        Contents { recorded: others.chain([it.event.expose_provenance()]).collect(), ..contents.clone() }
    });
    cuGraphLaunch => |call, it| launch(call, it.hGraph, it.hStream, || it.forward(call));
}

/// # Safety
/// `graph` must be one that the program has just used.
unsafe fn read(call: &Call, executable: CUgraphExec, graph: CUgraph) -> Option<()> {
    // SAFETY: the caller's promise.
    let contents = unsafe { Contents::read(call, &current_context(call)?, graph) };
    set(executable, contents);
    Some(())
}

/// Passes on a call that gives a node this copy or fill.
fn transfer(call: &Call, transfer: Option<Transfer>, forward: impl FnOnce() -> bool) -> bool {
    within_bounds(call, transfer.into_iter().flat_map(Transfer::spans), forward)
}

fn note_node(call: &Call, graph: CUgraph, node: CUgraphNode) {
    let site = call.site().clone();
    lock(&NODE_SITES).insert(node.addr(), (graph.addr(), site));
}

fn forget_memory(executable: CUgraphExec) {
    change(executable, |contents| Contents {
        steps: Vec::new(),
        is_partial: true,
        ..contents.clone()
    });
}

fn change(executable: CUgraphExec, change: impl FnOnce(&Contents) -> Contents) {
    let known = lock(&EXECUTABLES).get(&executable.addr()).cloned();
    known.inspect(|known| set(executable, change(&known.contents)));
}

fn set(executable: CUgraphExec, contents: Contents) {
    let mut all = lock(&EXECUTABLES);
    let last_launch =
        all.get(&executable.addr()).and_then(|known| *lock(&known.last_launch)).into();
    all.insert(
        executable.addr(),
        Executable { steps: contents.steps.clone().into(), contents, last_launch }.into(),
    );
}

fn launch(
    call: &Call,
    executable: CUgraphExec,
    stream: CUstream,
    forward: impl FnOnce() -> bool,
) -> Option<()> {
    let executable = lock(&EXECUTABLES).get(&executable.addr()).cloned();
    let (_, op) = submit(call, stream, forward, |stream| {
        let mut request = Request::new(StepKind::Graph);
        log::count(Counter::GraphLaunches);
        let contents = executable.as_ref().map(|known| &known.contents);
        request.operation.has_unknown_writes =
            contents.is_none_or(|it| it.is_partial || it.has_unknown_writes);
        if contents.is_none_or(|contents| contents.is_partial) {
            log::count(Counter::GraphsUnseen);
        }
        if let Some(Executable { contents, steps, last_launch }) = executable.as_deref() {
            request.returns =
                if contents.tells_host { Returns::AfterEarlierWork } else { Returns::AtOnce };
            (request.operation.steps, request.operation.gate) =
                (Some(Steps::Graph(steps.clone())), contents.gate);
            request.operation.launch = Some(call.site().clone());
            request.operation.after.extend(*lock(last_launch));
            // An event that the graph records itself may have been recorded by nothing else.
            for &awaited in
                contents.awaited.iter().filter(|event| !contents.recorded.contains(event))
            {
                event::add_wait(
                    call,
                    &mut request.operation,
                    std::ptr::with_exposed_provenance_mut(awaited),
                    stream,
                );
            }
        }
        request
    })?;
    let executable = executable?;
    *lock(&executable.last_launch) = Some(op);
    executable.contents.recorded.iter().for_each(|&recorded| {
        event::complete_with(std::ptr::with_exposed_provenance_mut(recorded), op)
    });
    Some(())
}
