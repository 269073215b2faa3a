//! Graphs that are built a node at a time, and the questions that can be asked of any graph.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use curail_sys::*;

use crate::entry::*;
use crate::graph::{Graph, Node};
use crate::queue::Work;
use crate::state::{Guard, Sim};
use crate::table::Handle;
use crate::{copy, launch};

/// The nodes that a new one comes after, and how many there are.
type Dependencies = (*const usize, usize);

/// `CUDA_HOST_NODE_PARAMS`.
#[repr(C)]
pub struct HostCall {
    function: Option<unsafe extern "C" fn(usize)>,
    user: usize,
}

impl Sim {
    fn graph(&mut self, graph: Handle) -> Result<&mut Graph> {
        self.graphs.get_mut(graph).ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    fn work_of(&self, node: usize) -> Result<&Work> {
        let found =
            self.graphs.values().flat_map(|graph| &graph.nodes).find(|known| known.id == node);
        found.map(|found| &found.work).ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    /// The stream that a new node's work is checked for.
    fn stream_for_node(&mut self) -> Result<Handle> {
        self.stream(CU_STREAM_LEGACY.addr())
    }

    fn plan_copy_node(&mut self, copy: Option<&CUDA_MEMCPY3D>) -> Result<Work> {
        let stream = self.stream_for_node()?;
        copy::plan_node(self, copy.ok_or(CUDA_ERROR_INVALID_VALUE)?, stream)
    }

    fn plan_fill_node(&mut self, fill: Option<&CUDA_MEMSET_NODE_PARAMS>) -> Result<Work> {
        let (fill, stream) = (fill.ok_or(CUDA_ERROR_INVALID_VALUE)?, self.stream_for_node()?);
        valid([1, 2, 4].contains(&fill.elementSize) && fill.width > 0)?;
        let value = &fill.value.to_le_bytes()[..fill.elementSize as usize];
        copy::plan_fill(
            self,
            fill.dst as usize,
            value,
            fill.width,
            (fill.height, fill.pitch),
            stream,
        )
    }

    fn nodes_to_update(&mut self, executable: Handle) -> Result<&mut [Node]> {
        let executable = self.executables.get_mut(executable).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        Ok(Arc::make_mut(&mut executable.nodes))
    }

    /// Each added node is a branch of its own, so only its edges order it.
    ///
    /// # Safety
    /// There must be as many dependencies as it says.
    unsafe fn add_node(
        &mut self,
        new: Out<usize>,
        graph: Handle,
        (first, count): Dependencies,
        work: Work,
    ) -> Result {
        valid(new.is_some() && (count == 0 || !first.is_null()))?;
        let (id, nodes) = (self.new_id() as usize, &mut self.graph(graph)?.nodes);
        // SAFETY: the caller's promise.
        let index_of = |at| nodes.iter().position(|node| node.id == unsafe { *first.add(at) });
        let after =
            (0..count).map(index_of).collect::<Option<_>>().ok_or(CUDA_ERROR_INVALID_VALUE)?;
        nodes.push(Node { id, work, is_enabled: true, branch: nodes.len() + 1, after });
        put(new, id)
    }

    /// # Safety
    /// As for [`list`].
    unsafe fn edges(
        &mut self,
        graph: Handle,
        from: *mut usize,
        to: *mut usize,
        count: Option<&mut usize>,
    ) -> Result {
        let (nodes, count) = (&self.graph(graph)?.nodes, count.ok_or(CUDA_ERROR_INVALID_VALUE)?);
        let edges = || {
            nodes
                .iter()
                .flat_map(|node| node.after.iter().map(|&earlier| (nodes[earlier].id, node.id)))
        };
        // SAFETY: the caller's promise.
        unsafe {
            list(edges().map(|edge| edge.0), from, &mut count.clone());
            list(edges().map(|edge| edge.1), to, count);
        }
        Ok(())
    }
}

/// Gives a node other work of the same kind.
fn replace_work(nodes: &mut [Node], id: usize, work: Work) -> Result {
    let node = nodes.iter_mut().find(|node| node.id == id).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    valid(std::mem::discriminant(&node.work) == std::mem::discriminant(&work))?;
    node.work = work;
    Ok(())
}

/// Stores as many of `items` as there is room for, or with no list only how many there are.
///
/// # Safety
/// Unless it is null, `to` must have room for `count`.
unsafe fn list(items: impl Iterator<Item = usize>, to: *mut usize, count: &mut usize) {
    // SAFETY: the caller's promise.
    let store = |(index, item): &(usize, usize)| unsafe { to.add(*index).write(*item) };
    *count = if to.is_null() {
        items.count()
    } else {
        items.take(*count).enumerate().inspect(store).count()
    };
}

macro_rules! kernel_nodes {
    ($($add:ident, $get:ident, $set:ident, $update:ident, $plan:ident: $type:ident;)*) => {$(
        /// # Safety
        /// The node must have a value for each parameter of its kernel.
        unsafe fn $plan(sim: &mut Guard, node: Option<&$type>) -> Result<Work> {
            let (node, stream) = (node.ok_or(CUDA_ERROR_INVALID_VALUE)?, sim.stream_for_node()?);
            let grid = [node.gridDimX, node.gridDimY, node.gridDimZ];
            let shape = (grid, [node.blockDimX, node.blockDimY, node.blockDimZ], node.sharedMemBytes);
            // SAFETY: the caller's promise.
            unsafe { launch::prepare(sim, node.func.addr(), (shape, Default::default()), stream, node.kernelParams.cast(), node.extra.cast()) }
        }

        entry_points! {
            fn $add(sim, new: Out<usize>, graph: Handle, first: *const usize, count: usize, node: Option<&$type>) {
                // SAFETY: the caller gives a value for each parameter, and that many dependencies.
                unsafe { $plan(sim, node).and_then(|work| sim.add_node(new, graph, (first, count), work)) }
            }

            fn $set(sim, node: usize, parameters: Option<&$type>) {
                // SAFETY: the caller gives a value for each parameter.
                let work = unsafe { $plan(sim, parameters) }?;
                let graph = sim.graphs.find_all(|graph| graph.nodes.iter().any(|known| known.id == node)).pop();
                replace_work(&mut sim.graph(graph.unwrap_or(0))?.nodes, node, work)
            }

            fn $update(sim, executable: Handle, node: usize, parameters: Option<&$type>) {
                // SAFETY: the caller gives a value for each parameter.
                let work = unsafe { $plan(sim, parameters) }?;
                replace_work(sim.nodes_to_update(executable)?, node, work)
            }

            /// The list of the parameters lasts until the thread asks again.
            fn $get(sim, node: usize, out: Out<$type>) {
                let Work::Kernel(launch) = sim.work_of(node)? else { return Err(CUDA_ERROR_INVALID_VALUE) };
                let ([gridDimX, gridDimY, gridDimZ], [blockDimX, blockDimY, blockDimZ]) = (launch.shape.grid, launch.shape.block);
                let kernelParams = PARAMETERS.with_borrow_mut(|list| {
                    *list = launch.arguments().iter().map(|value| value.cast_mut()).collect();
                    list.as_mut_ptr()
                });
                let (func, sharedMemBytes) = (std::ptr::without_provenance_mut(launch.function), launch.shared_bytes);
                #[allow(clippy::needless_update, reason = "the newer structure has more fields")]
                put(out, $type {
                    func, gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes,
                    kernelParams, extra: null_mut(), ..Default::default()
                })
            }
        }
    )*};
}

thread_local! {
    static PARAMETERS: std::cell::RefCell<Vec<*mut c_void>> = Default::default();
}

kernel_nodes! {
    cuGraphAddKernelNode, cuGraphKernelNodeGetParams, cuGraphKernelNodeSetParams,
    cuGraphExecKernelNodeSetParams, plan_kernel: CUDA_KERNEL_NODE_PARAMS_v1;
    cuGraphAddKernelNode_v2, cuGraphKernelNodeGetParams_v2, cuGraphKernelNodeSetParams_v2,
    cuGraphExecKernelNodeSetParams_v2, plan_kernel_v2: CUDA_KERNEL_NODE_PARAMS;
}

entry_points! {
    fn cuGraphCreate(sim, graph: Out<Handle>, flags: u32) {
        valid(graph.is_some() && flags == 0)?;
        let device = sim.current().map_or(0, |context| sim.contexts[context].device);
        put(graph, sim.graphs.insert(Graph::empty(device)))
    }

    fn cuGraphAddEmptyNode(sim, new: Out<usize>, graph: Handle, first: *const usize, count: usize) {
        // SAFETY: the caller gives that many dependencies.
        unsafe { sim.add_node(new, graph, (first, count), Work::Empty) }
    }

    fn cuGraphAddMemcpyNode(
        sim, new: Out<usize>, graph: Handle, first: *const usize, count: usize,
        copy: Option<&CUDA_MEMCPY3D>, _context: Handle,
    ) {
        let work = sim.plan_copy_node(copy)?;
        // SAFETY: the caller gives that many dependencies.
        unsafe { sim.add_node(new, graph, (first, count), work) }
    }

    fn cuGraphAddMemsetNode(
        sim, new: Out<usize>, graph: Handle, first: *const usize, count: usize,
        fill: Option<&CUDA_MEMSET_NODE_PARAMS>, _context: Handle,
    ) {
        let work = sim.plan_fill_node(fill)?;
        // SAFETY: the caller gives that many dependencies.
        unsafe { sim.add_node(new, graph, (first, count), work) }
    }

    fn cuGraphExecMemcpyNodeSetParams(sim, executable: Handle, node: usize, copy: Option<&CUDA_MEMCPY3D>, _context: Handle) {
        let work = sim.plan_copy_node(copy)?;
        replace_work(sim.nodes_to_update(executable)?, node, work)
    }

    fn cuGraphExecMemsetNodeSetParams(
        sim, executable: Handle, node: usize, fill: Option<&CUDA_MEMSET_NODE_PARAMS>, _context: Handle,
    ) {
        let work = sim.plan_fill_node(fill)?;
        replace_work(sim.nodes_to_update(executable)?, node, work)
    }

    fn cuGraphNodeSetEnabled(sim, executable: Handle, node: usize, is_enabled: u32) {
        let found = sim.nodes_to_update(executable)?.iter_mut().find(|known| known.id == node);
        let found = found.filter(|found| matches!(found.work, Work::Kernel(_) | Work::Transfer(_) | Work::Fill(_)));
        found.map(|found| found.is_enabled = is_enabled != 0).ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    fn cuGraphAddHostNode(
        sim, new: Out<usize>, graph: Handle, first: *const usize, count: usize,
        call: Option<&HostCall>,
    ) {
        let Some(&HostCall { function: Some(function), user }) = call else { return Err(CUDA_ERROR_INVALID_VALUE) };
        // SAFETY: the caller gives that many dependencies.
        unsafe { sim.add_node(new, graph, (first, count), Work::HostFunction { function, user }) }
    }

    fn cuGraphAddDependencies(sim, graph: Handle, from: *const usize, to: *const usize, count: usize) {
        valid(count == 0 || !from.is_null() && !to.is_null())?;
        let nodes = &mut sim.graph(graph)?.nodes;
        for index in 0..count {
            // SAFETY: the caller gives `count` nodes in each list.
            let ends = [from, to].map(|list| nodes.iter().position(|node| node.id == unsafe { *list.add(index) }));
            let [Some(from), Some(to)] = ends else { return Err(CUDA_ERROR_INVALID_VALUE) };
            valid(from != to && !nodes[to].after.contains(&from))?;
            nodes[to].after.push(from);
        }
        Ok(())
    }

    fn cuGraphClone(sim, clone: Out<Handle>, graph: Handle) {
        let mut copy = sim.graph(graph)?.clone();
        copy.nodes.iter_mut().for_each(|node| node.id = sim.new_id() as usize);
        valid(clone.is_some()).and_then(|()| put(clone, sim.graphs.insert(copy)))
    }

    fn cuGraphGetRootNodes(sim, graph: Handle, nodes: *mut usize, count: Option<&mut usize>) {
        let ids = sim.graph(graph)?.nodes.iter().filter(|node| node.after.is_empty()).map(|node| node.id);
        // SAFETY: the caller gives room for `count` nodes, or no list.
        count.map(|count| unsafe { list(ids, nodes, count) }).ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    fn cuGraphHostNodeGetParams(sim, node: usize, out: Out<HostCall>) {
        let &Work::HostFunction { function, user } = sim.work_of(node)? else { return Err(CUDA_ERROR_INVALID_VALUE) };
        put(out, HostCall { function: Some(function), user })
    }

    fn cuGraphGetNodes(sim, graph: Handle, nodes: *mut usize, count: Option<&mut usize>) {
        let ids = sim.graph(graph)?.nodes.iter().map(|node| node.id);
        // SAFETY: the caller gives room for `count` nodes, or no list.
        count.map(|count| unsafe { list(ids, nodes, count) }).ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    fn cuGraphGetEdges(sim, graph: Handle, from: *mut usize, to: *mut usize, count: Option<&mut usize>) {
        // SAFETY: the caller gives room for `count` edges, or no lists.
        unsafe { sim.edges(graph, from, to, count) }
    }

    fn cuGraphGetEdges_v2(
        sim, graph: Handle, from: *mut usize, to: *mut usize, kinds: *mut CUgraphEdgeData,
        count: Option<&mut usize>,
    ) {
        // SAFETY: as above. Every edge here is of the plain kind, which is all zeros.
        unsafe {
            count.as_deref().filter(|_| !kinds.is_null()).inspect(|&&count| kinds.write_bytes(0, count));
            sim.edges(graph, from, to, count)
        }
    }

    fn cuGraphNodeGetType(sim, node: usize, kind: Out<u32>) {
        put(kind, match sim.work_of(node)? {
            Work::Kernel(_) => CU_GRAPH_NODE_TYPE_KERNEL,
            Work::Transfer(_) => CU_GRAPH_NODE_TYPE_MEMCPY,
            Work::Fill(_) => CU_GRAPH_NODE_TYPE_MEMSET,
            Work::HostFunction { .. } => CU_GRAPH_NODE_TYPE_HOST,
            Work::Value(_) => CU_GRAPH_NODE_TYPE_BATCH_MEM_OP,
            _ => CU_GRAPH_NODE_TYPE_EMPTY,
        })
    }

    fn cuGraphMemcpyNodeGetParams(sim, node: usize, out: Out<CUDA_MEMCPY3D>) {
        let Work::Transfer(transfer) = sim.work_of(node)? else { return Err(CUDA_ERROR_INVALID_VALUE) };
        put(out, transfer.describe())
    }

    fn cuGraphMemsetNodeGetParams(sim, node: usize, out: Out<CUDA_MEMSET_NODE_PARAMS>) {
        let Work::Fill(fill) = sim.work_of(node)? else { return Err(CUDA_ERROR_INVALID_VALUE) };
        put(out, fill.describe())
    }
}
