//! Copies that reach another context's device memory.
//!
//! A plain copy fails on memory of a stream-ordered pool unless the pool's device is the current
//! one, or has been given access. The peer calls need neither, but cannot be captured.

use super::copy::{End, Shape, enqueue_plain_copy};
use super::{Buffer, MemoryKind, Use};
use crate::context::Context;
use crate::context::binding::Pushed;
use crate::error::Result;
use crate::stream::Target;
use crate::sys::{self, CUcontext};

/// A 3D copy's width may be no more than the largest pitch.
const LONGEST_LINE: usize = 1 << 30;
/// The pinned memory through which a captured copy between two devices' pools passes.
const BOUNCE: usize = 4 << 20;

fn context_of(home: usize) -> CUcontext {
    std::ptr::with_exposed_provenance_mut(home)
}

/// # Safety
/// As for [`enqueue_copy`](super::enqueue_copy). At least one end must be device memory.
pub(super) unsafe fn enqueue_peer_copy(
    context: &Context,
    on: &Target,
    target: End,
    source: End,
    shape: Shape,
) -> Result<()> {
    let gpu = on.gpu;
    if on.capture.is_some() {
        // SAFETY: the caller's promise.
        return unsafe { capture_peer_copy(context, on, target, source, shape) };
    }
    // Memory that every context reaches counts as the other end's.
    let either = target.home.max(source.home);
    let [to, from] =
        [target, source].map(|end| context_of(if end.home == 0 { either } else { end.home }));
    if shape.rows == 1 && target.home != 0 && source.home != 0 {
        // SAFETY: the caller's promise.
        return gpu.check(unsafe {
            gpu.cuMemcpyPeerAsync(target.address, to, source.address, from, shape.width, on.stream)
        });
    }
    let memory_type = |end: End| {
        if end.home == 0 { sys::CU_MEMORYTYPE_UNIFIED } else { sys::CU_MEMORYTYPE_DEVICE }
    };
    (0..shape.width).step_by(LONGEST_LINE).try_for_each(|column| {
        let width = LONGEST_LINE.min(shape.width - column);
        let pitch = |end: End| if shape.rows == 1 { width } else { end.pitch };
        let copy = sys::CUDA_MEMCPY3D_PEER {
            srcMemoryType: memory_type(source),
            srcDevice: source.at(0, column).address,
            srcContext: from,
            srcPitch: pitch(source),
            srcHeight: shape.rows,
            dstMemoryType: memory_type(target),
            dstDevice: target.at(0, column).address,
            dstContext: to,
            dstPitch: pitch(target),
            dstHeight: shape.rows,
            WidthInBytes: width,
            Height: shape.rows,
            Depth: 1,
            ..Default::default()
        };
        // SAFETY: the caller's promise.
        gpu.check(unsafe { gpu.cuMemcpy3DPeerAsync(&copy, on.stream) })
    })
}

/// Makes plain copies, each with the context of its pool memory current.
///
/// # Safety
/// As for [`enqueue_peer_copy`].
unsafe fn capture_peer_copy(
    context: &Context,
    on: &Target,
    target: End,
    source: End,
    shape: Shape,
) -> Result<()> {
    let copy = |target: End, source: End, shape| {
        let pooled = [target, source].into_iter().find(|end| end.pooled);
        let push = |end: End| Pushed::new(on.gpu.core.driver, context_of(end.home));
        let _current = pooled.map(push).transpose()?;
        // SAFETY: each end is part of what the caller vouches for, or of the graph's own buffer.
        unsafe { enqueue_plain_copy(on, target, source, shape) }
    };
    let both_pooled = target.pooled && source.pooled && target.home != source.home;
    let Some(recording) = on.capture.filter(|_| both_pooled) else {
        return copy(target, source, shape);
    };

    let bounce = Buffer::<u8>::scratch(context, MemoryKind::Pinned, shape.bytes().min(BOUNCE))?;
    recording.add_use(Use::write(&bounce));
    let rows = (BOUNCE / shape.width).max(1);
    for row in (0..shape.rows).step_by(rows) {
        for column in (0..shape.width).step_by(BOUNCE) {
            let width = BOUNCE.min(shape.width - column);
            let part = Shape { width, rows: rows.min(shape.rows - row) };
            let between = Use::write(&bounce).end().pitched(width);
            copy(between, source.at(row, column), part)?;
            copy(target.at(row, column), between, part)?;
        }
    }
    Ok(())
}
