//! Chooses the driver call or the kernel for a copy, by the kinds of memory at its ends.

use super::peer::enqueue_peer_copy;
use super::submit::Submission;
use crate::base::error::Result;
use crate::driver::sys;
use crate::memory::managed::prefers_host;
use crate::memory::place::{Endpoint, EndpointKind, Extent};
use crate::objects::context::Context;

/// The driver's limit for a 2D copy.
const LARGEST_PITCH: usize = i32::MAX as usize;

/// Queues a copy in a way that does not block.
///
/// # Safety
/// Both ends must be of this extent, known to the driver, and live until the copy is done.
pub(crate) unsafe fn enqueue_copy(
    context: &Context,
    on: &Submission,
    target: Endpoint,
    source: Endpoint,
    extent: Extent,
) -> Result<()> {
    let (core, ends) = (on.gpu.core, [target, source]);
    if extent.bytes() == 0 {
        return Ok(());
    }
    let is_foreign = ends.iter().any(|end| end.is_foreign_to(core));
    // For these the driver would wait for the stream, and copy on the CPU.
    let stays_on_host = |end: &Endpoint| {
        end.memory == EndpointKind::Managed
            && prefers_host(on.gpu, end.address, extent.span(end.pitch))
    };
    if let Some(copy_kernels) = context.copy_kernels()
        && !is_foreign
        && ends.iter().all(|end| end.memory != EndpointKind::Pageable)
        && (ends.iter().all(|end| end.is_on_host()) || ends.iter().any(stays_on_host))
    {
        // SAFETY: the caller's promise, and the context's kernels reach both ends.
        return unsafe { copy_kernels.copy_rows(on.gpu, on.stream, target, source, extent) };
    }
    if extent.rows > 1 && target.pitch.max(source.pitch) > LARGEST_PITCH {
        let row = Extent { rows: 1, ..extent };
        // SAFETY: each row is part of what the caller vouches for.
        return (0..extent.rows).try_for_each(|y| unsafe {
            enqueue_copy(context, on, target.at(y, 0), source.at(y, 0), row)
        });
    }
    // SAFETY: the caller's promise, and only device memory can be foreign.
    unsafe {
        if is_foreign {
            enqueue_peer_copy(context, on, target, source, extent)
        } else {
            enqueue_plain_copy(on, target, source, extent)
        }
    }
}

/// Leaves the copy to the driver, which works out from the addresses what it is.
///
/// # Safety
/// As for [`enqueue_copy`].
pub(crate) unsafe fn enqueue_plain_copy(
    on: &Submission,
    target: Endpoint,
    source: Endpoint,
    extent: Extent,
) -> Result<()> {
    let gpu = on.gpu;
    if extent.rows > 1 {
        let copy = sys::CUDA_MEMCPY2D {
            srcMemoryType: sys::CU_MEMORYTYPE_UNIFIED,
            srcDevice: source.address,
            srcPitch: source.pitch,
            dstMemoryType: sys::CU_MEMORYTYPE_UNIFIED,
            dstDevice: target.address,
            dstPitch: target.pitch,
            WidthInBytes: extent.width,
            Height: extent.rows,
            ..Default::default()
        };
        // SAFETY: the caller's promise.
        return gpu.check(unsafe { gpu.cuMemcpy2DAsync_v2(&copy, on.stream) });
    }
    // SAFETY: the caller's promise.
    gpu.check(unsafe { gpu.cuMemcpyAsync(target.address, source.address, extent.width, on.stream) })
}
