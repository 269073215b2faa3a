//! Captures and graphs.

use std::ffi::c_void;
use std::ptr::null_mut;

use crate::context::current;
use crate::copy::Volume;
use crate::entry::*;
use crate::registry::function;

type Nodes = *const CUgraphNode;

/// `cudaKernelNodeParams` is the driver's structure, with a `__global__` function in it.
fn resolved(node: Option<&CUDA_KERNEL_NODE_PARAMS_v1>) -> Result<CUDA_KERNEL_NODE_PARAMS_v1> {
    given(node).and_then(|node| {
        Ok(CUDA_KERNEL_NODE_PARAMS_v1 { func: function(node.func.cast())?, ..*node })
    })
}

forward! {
    cudaStreamBeginCapture | cudaStreamBeginCapture_ptsz => cuStreamBeginCapture_v2(stream: CUstream, mode: u32);
    cudaStreamEndCapture | cudaStreamEndCapture_ptsz => cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph);
    cudaStreamIsCapturing | cudaStreamIsCapturing_ptsz => cuStreamIsCapturing(stream: CUstream, status: *mut u32);
    cudaStreamGetCaptureInfo_v2 | cudaStreamGetCaptureInfo_v2_ptsz => cuStreamGetCaptureInfo_v2(
        stream: CUstream, status: *mut u32, id: *mut u64, graph: *mut CUgraph, nodes: *mut Nodes, count: *mut usize
    );
    cudaThreadExchangeStreamCaptureMode => cuThreadExchangeStreamCaptureMode(mode: *mut u32);
    cudaGraphCreate => cuGraphCreate(graph: *mut CUgraph, flags: u32);
    cudaGraphClone => cuGraphClone(clone: *mut CUgraph, graph: CUgraph);
    cudaGraphDestroy => cuGraphDestroy(graph: CUgraph);
    cudaGraphExecDestroy => cuGraphExecDestroy(executable: CUgraphExec);
    cudaGraphLaunch | cudaGraphLaunch_ptsz => cuGraphLaunch(executable: CUgraphExec, stream: CUstream);
    cudaGraphUpload | cudaGraphUpload_ptsz => cuGraphUpload(executable: CUgraphExec, stream: CUstream);
    cudaGraphAddEmptyNode => cuGraphAddEmptyNode(new: *mut CUgraphNode, graph: CUgraph, after: Nodes, count: usize);
    cudaGraphAddHostNode => cuGraphAddHostNode(new: *mut CUgraphNode, graph: CUgraph, after: Nodes, count: usize, call: *const CUDA_HOST_NODE_PARAMS);
    cudaGraphGetNodes => cuGraphGetNodes(graph: CUgraph, nodes: *mut CUgraphNode, count: *mut usize);
    cudaGraphGetRootNodes => cuGraphGetRootNodes(graph: CUgraph, nodes: *mut CUgraphNode, count: *mut usize);
    cudaGraphNodeGetType => cuGraphNodeGetType(node: CUgraphNode, kind: *mut u32);
    cudaUserObjectCreate => cuUserObjectCreate(object: *mut CUuserObject, user: *mut c_void, destroy: CUhostFn, references: u32, flags: u32);
    cudaUserObjectRelease => cuUserObjectRelease(object: CUuserObject, references: u32);
    cudaGraphRetainUserObject => cuGraphRetainUserObject(graph: CUgraph, object: CUuserObject, references: u32, flags: u32);
}

/// The simulator's graphs have no allocation nodes and no priorities, which is what the flags are about.
unsafe fn instantiate(executable: *mut CUgraphExec, graph: CUgraph) -> Result {
    // SAFETY: the output is the program's, and the others may be null.
    unsafe { cu::cuGraphInstantiate(executable, graph, null_mut(), null_mut(), 0) }
}

// Some of these have other parameters from CUDA 12 or 13 on. Those are named by their places.
exports! { in_context:
    fn cudaGraphInstantiate | cudaGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph) { instantiate(executable, graph) }

    fn cudaGraphExecUpdate(executable: CUgraphExec, graph: CUgraph, third: *mut c_void, fourth: *mut u32) {
        if major_version() < 12 {
            return cu::cuGraphExecUpdate(executable, graph, third.cast(), fourth);
        }
        let info = given(third.cast::<CUgraphExecUpdateResultInfo>().as_mut())?;
        *info = Default::default();
        cu::cuGraphExecUpdate(executable, graph, &mut info.errorNode, &mut info.result)
    }

    fn cudaStreamGetCaptureInfo | cudaStreamGetCaptureInfo_ptsz(
        stream: CUstream, status: *mut u32, id: *mut u64, graph: *mut CUgraph, nodes: *mut Nodes, edges: *mut *const CUgraphEdgeData, count: *mut usize
    ) {
        if major_version() < 13 {
            return cu::cuStreamGetCaptureInfo_v2(stream, status, id, null_mut(), null_mut(), null_mut());
        }
        edges.as_mut().into_iter().for_each(|edges| *edges = std::ptr::null());
        cu::cuStreamGetCaptureInfo_v2(stream, status, id, graph, nodes, count)
    }

    fn cudaGraphAddDependencies(graph: CUgraph, from: Nodes, to: Nodes, fourth: usize, fifth: usize) {
        let (edge_data, count) = if major_version() < 13 { (0, fourth) } else { (fourth, fifth) };
        require(edge_data == 0, CUDA_ERROR_NOT_SUPPORTED).and_then(|()| cu::cuGraphAddDependencies(graph, from, to, count))
    }

    fn cudaGraphGetEdges(graph: CUgraph, from: *mut CUgraphNode, to: *mut CUgraphNode, fourth: *mut c_void, fifth: *mut usize) {
        match major_version() {
            ..13 => cu::cuGraphGetEdges(graph, from, to, fourth.cast()),
            _ if fourth.is_null() => cu::cuGraphGetEdges(graph, from, to, fifth),
            _ => cu::cuGraphGetEdges_v2(graph, from, to, fourth.cast(), fifth),
        }
    }

    fn cudaGraphAddKernelNode(new: *mut CUgraphNode, graph: CUgraph, after: Nodes, count: usize, node: Option<&CUDA_KERNEL_NODE_PARAMS_v1>) {
        cu::cuGraphAddKernelNode(new, graph, after, count, &resolved(node)?)
    }

    fn cudaGraphKernelNodeSetParams(node: CUgraphNode, parameters: Option<&CUDA_KERNEL_NODE_PARAMS_v1>) {
        cu::cuGraphKernelNodeSetParams(node, &resolved(parameters)?)
    }

    fn cudaGraphExecKernelNodeSetParams(executable: CUgraphExec, node: CUgraphNode, parameters: Option<&CUDA_KERNEL_NODE_PARAMS_v1>) {
        cu::cuGraphExecKernelNodeSetParams(executable, node, &resolved(parameters)?)
    }

    fn cudaGraphAddMemcpyNode(new: *mut CUgraphNode, graph: CUgraph, after: Nodes, count: usize, volume: Option<&Volume>) {
        cu::cuGraphAddMemcpyNode(new, graph, after, count, &given(volume)?.convert(true)?, current()?)
    }

    fn cudaGraphAddMemcpyNode1D(
        new: *mut CUgraphNode, graph: CUgraph, after: Nodes, count: usize, target: CUdeviceptr, source: CUdeviceptr, size: usize, kind: u32
    ) {
        cu::cuGraphAddMemcpyNode(new, graph, after, count, &Volume::line(target, source, size, kind).convert(false)?, current()?)
    }

    fn cudaGraphAddMemsetNode(new: *mut CUgraphNode, graph: CUgraph, after: Nodes, count: usize, fill: *const CUDA_MEMSET_NODE_PARAMS) {
        cu::cuGraphAddMemsetNode(new, graph, after, count, fill, current()?)
    }
}
