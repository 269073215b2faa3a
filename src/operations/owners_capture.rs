//! Work on a borrowed stream that its owner is capturing, as in a PyTorch operator or a TensorRT
//! plug-in.
//!
//! curail never sees that graph's replays, and so cannot order them. It takes only work on buffers
//! under the manual policy, and has the graph keep them alive.

use std::ffi::c_void;
use std::sync::Arc;

use curail_order::{Holder, Holding, Policy};
use smallvec::smallvec;

use super::request::{OperationKind, Request};
use crate::base::error::{Error, ErrorKind, Result};
use crate::driver::context::Entered;
use crate::driver::sys;
use crate::driver::sys::{CUstream, FunctionId};
use crate::objects::recording::Recording;
use crate::schedule::monitor;

/// Admits a request to the owner's capture. What the result holds lives as long as the owner's graph.
///
/// # Safety
/// `stream` must be a live stream of the entered context.
pub(super) unsafe fn admit(
    gpu: &Entered,
    stream: CUstream,
    request: &Request,
) -> Result<Arc<Recording>> {
    use OperationKind::*;

    let refusal = |why: &str| {
        Error::new(ErrorKind::Capture, format!("the stream's owner is capturing it, and {why}"))
    };
    let is_work = matches!(request.kind, Launch(..) | Copy { .. } | Fill { .. })
        || matches!(request.holding, Holding::Opens(Holder::Scope));
    if let Some(why) = request.uncapturable {
        return Err(refusal(why));
    } else if !is_work {
        return Err(refusal("only launches, copies, fills and scopes can join that graph"));
    }
    let automatic = request.uses.iter().find(|used| used.allocation.policy() == Policy::Automatic);
    if let Some(used) = automatic {
        return Err(used.blame(refusal(
            "curail could not order that graph's replays; put the buffer under the manual policy, \
             use another stream, or capture through curail",
        )));
    }
    if !gpu.supports(FunctionId::cuUserObjectCreate) {
        return Err(refusal("before CUDA 11.3 its graph cannot keep buffers alive; use raw calls"));
    }

    let (mut status, mut graph) = (0, std::ptr::null_mut());
    let (id, nodes, count) = (std::ptr::null_mut(), std::ptr::null_mut(), std::ptr::null_mut());
    // SAFETY: the caller's promise, and the pointers are to live locals or may be null.
    gpu.check(unsafe {
        gpu.cuStreamGetCaptureInfo_v2(stream, &mut status, id, &mut graph, nodes, count)
    })?;
    if status != sys::CU_STREAM_CAPTURE_STATUS_ACTIVE {
        gpu.check(sys::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)?;
    }
    monitor::start()?;
    let recording = Recording::new();
    recording.add_uses(request.uses);

    let (kept, mut object) =
        (Arc::into_raw(recording.clone()).cast_mut().cast(), std::ptr::null_mut());
    let unsynchronized = sys::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC;
    // SAFETY: `release` takes that pointer, and the other is to a live local.
    gpu.check(unsafe {
        gpu.cuUserObjectCreate(&mut object, kept, Some(release), 1, unsynchronized)
    })
    // SAFETY: the driver has not taken the pointer.
    .inspect_err(|_| unsafe { release(kept) })?;
    // SAFETY: the graph is live while it is captured, and takes over our one reference.
    gpu.check(unsafe {
        gpu.cuGraphRetainUserObject(graph, object, 1, sys::CU_GRAPH_USER_OBJECT_MOVE)
    })
    // SAFETY: the reference is still ours.
    .inspect_err(|_| _ = unsafe { gpu.cuUserObjectRelease(object, 1) })?;
    Ok(recording)
}

/// The driver calls this when the graph, its executable graphs and their launches are all gone.
///
/// # Safety
/// `kept` must be a reference to a recording, which this takes over.
unsafe extern "C" fn release(kept: *mut c_void) {
    // SAFETY: the caller's promise.
    let recording = unsafe { Arc::from_raw(kept.cast::<Recording>()) };
    // The driver's thread must not wait for our locks.
    monitor::after(smallvec![], move |_| drop(recording));
}
