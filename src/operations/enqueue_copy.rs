//! Chooses the driver call or the kernel for a copy, by the kinds of memory at its ends.

use super::array_copy::enqueue_array_copy;
use super::peer::enqueue_peer_copy;
use super::request::OperationKind;
use super::submit::Submission;
use crate::base::error::Result;
use crate::driver::sys;
use crate::memory::managed::prefers_host;
use crate::memory::place::{Endpoint, EndpointKind, Extent};
use crate::objects::context::Context;

/// The driver's limit for a 2D copy.
const LARGEST_PITCH: usize = i32::MAX as usize;

impl Endpoint {
    pub(super) fn has_usable_pitch(self) -> bool {
        self.pitch <= LARGEST_PITCH
    }

    /// Whether the driver's 3D copy can describe `extent` from here on.
    pub(super) fn is_box(self, extent: Extent) -> bool {
        let Extent { width, rows, slices } = extent;
        let Some(array) = self.array() else {
            let is_deep = |pitch| self.slice_pitch.is_multiple_of(pitch) && self.slice_pitch > 0;
            return (rows, slices) == (1, 1)
                || self.has_usable_pitch() && (slices == 1 || is_deep(self.pitch));
        };
        let [x, y, _] = array.corner(self.address);
        let (row_bytes, height) = (array.row_bytes as usize, array.rows as usize);
        x + width <= row_bytes
            && (rows == 1 || self.pitch == row_bytes && y + rows <= height)
            && (slices == 1 || self.slice_pitch == row_bytes * height)
    }
}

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
    if ends.iter().any(|end| end.array().is_some()) {
        // SAFETY: the caller's promise.
        return unsafe { enqueue_array_copy(on, target, source, extent) };
    }
    let is_foreign = ends.iter().any(|end| end.is_foreign_to(core));
    // For these the driver would wait for the stream, and copy on the CPU.
    let stays_on_host = |end: &Endpoint| {
        end.memory == EndpointKind::Managed && prefers_host(on.gpu, end.address, extent.span(*end))
    };
    // The driver cannot update a graph that has a 2D or 3D copy. It also takes managed memory that is not
    // attached during the capture for the host's, and then refuses the copy.
    let is_unfit_for_a_graph = || {
        extent.rows * extent.slices > 1
            || ends.iter().any(|end| end.memory == EndpointKind::Managed)
    };
    // A copy engine takes its copies in the order of the calls. If there is only one, a download that
    // waits for its kernel would hold up the next frame's upload.
    let would_block_uploads = || {
        let kind = OperationKind::copy(core, target, source, extent.bytes());
        core.info.copy_engines == 1
            && !matches!(kind, OperationKind::Copy { from_host: true, to_host: false, .. })
            && on.is_queued_early()
    };
    let copy_kernels = context.copy_kernels().filter(|_| {
        !is_foreign
            && ends.iter().all(|end| end.memory != EndpointKind::Pageable)
            && (ends.iter().all(|end| end.is_on_host())
                || on.capture.is_some() && is_unfit_for_a_graph()
                || ends.iter().any(stays_on_host)
                || would_block_uploads())
    });
    if let Some(copy_kernels) = copy_kernels {
        // SAFETY: the caller's promise, and the context's kernels reach both ends.
        return unsafe { copy_kernels.copy_rows(on.gpu, on.stream, target, source, extent) };
    }
    if extent.slices > 1 {
        if !is_foreign && ends.iter().all(|end| end.is_box(extent)) {
            // SAFETY: the caller's promise.
            return unsafe { enqueue_box(on, target, source, extent) };
        }
        // SAFETY: each slice is part of what the caller vouches for.
        return (0..extent.slices).try_for_each(|z| unsafe {
            enqueue_copy(context, on, target.slice(z), source.slice(z), extent.one_slice())
        });
    }
    if extent.rows > 1 && !ends.iter().all(|end| end.has_usable_pitch()) {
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

/// Leaves the copy of one slice to the driver, which works out from the addresses what it is.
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

/// Makes a 3D copy of the driver's, which is also the one for arrays.
///
/// # Safety
/// As for [`enqueue_copy`], and `extent` must be a [box](Endpoint::is_box) at both ends.
pub(super) unsafe fn enqueue_box(
    on: &Submission,
    target: Endpoint,
    source: Endpoint,
    extent: Extent,
) -> Result<()> {
    let describe = |end: Endpoint| match end.array() {
        Some(array) => {
            (sys::CU_MEMORYTYPE_ARRAY, array.handle(), 0, array.corner(end.address), 0, 0)
        }
        None => {
            let pitch =
                if (extent.rows, extent.slices) == (1, 1) { extent.width } else { end.pitch };
            let height = if extent.slices == 1 { extent.rows } else { end.slice_pitch / pitch };
            (sys::CU_MEMORYTYPE_UNIFIED, std::ptr::null_mut(), end.address, [0; 3], pitch, height)
        }
    };
    let mut copy = sys::CUDA_MEMCPY3D::default();
    (copy.WidthInBytes, copy.Height, copy.Depth) = (extent.width, extent.rows, extent.slices);
    let (to, from);
    (copy.dstMemoryType, copy.dstArray, copy.dstDevice, to, copy.dstPitch, copy.dstHeight) =
        describe(target);
    (copy.srcMemoryType, copy.srcArray, copy.srcDevice, from, copy.srcPitch, copy.srcHeight) =
        describe(source);
    [copy.dstXInBytes, copy.dstY, copy.dstZ] = to;
    [copy.srcXInBytes, copy.srcY, copy.srcZ] = from;
    // SAFETY: the caller's promise.
    on.gpu.check(unsafe { on.gpu.cuMemcpy3DAsync_v2(&copy, on.stream) })
}
