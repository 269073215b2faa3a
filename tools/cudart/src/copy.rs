//! Copies. With no stream, a copy is the driver's blocking one.

use std::ffi::c_void;

use crate::context::primary;
use crate::entry::*;
use crate::memory::{Extent, Pitched, is_managed};
use crate::registry::variable;
use crate::texture::texel_size;

/// `cudaMemcpyKind`.
const UP: u32 = 1;
const DOWN: u32 = 2;
const WITHIN: u32 = 3;
const INFERRED: u32 = 4;

/// One end of `cudaMemcpy3DParms`. In an array, `position` counts texels, and otherwise bytes.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct End {
    array: CUarray,
    position: Extent,
    memory: Pitched,
}

/// `cudaMemcpy3DParms`. If either end is an array, the width counts texels.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Volume {
    source: End,
    target: End,
    size: Extent,
    kind: u32,
}

impl End {
    fn rows(address: CUdeviceptr, pitch: usize) -> Self {
        Self { memory: Pitched { address, pitch, ..Pitched::default() }, ..Self::default() }
    }

    fn in_array(array: CUarray, x: usize, y: usize) -> Self {
        Self { array, position: Extent { width: x, height: y, depth: 0 }, ..Self::default() }
    }
}

impl Volume {
    pub fn line(target: CUdeviceptr, source: CUdeviceptr, size: usize, kind: u32) -> Self {
        Self::rectangle(End::rows(target, size), End::rows(source, size), size, 1, kind)
    }

    fn rectangle(target: End, source: End, width: usize, height: usize, kind: u32) -> Self {
        Self { source, target, size: Extent { width, height, depth: 1 }, kind }
    }

    /// The 2D functions count bytes in arrays too, and so have no `counts_texels`.
    pub fn convert(&self, counts_texels: bool) -> Result<CUDA_MEMCPY3D> {
        require(self.kind <= INFERRED, INVALID_DIRECTION)?;
        let Self { source, target, size, .. } = *self;
        let unit = |end: End| {
            if counts_texels && !end.array.is_null() { texel_size(end.array) } else { Ok(1) }
        };
        let WidthInBytes = size.width.saturating_mul(unit(source)?.max(unit(target)?));
        let type_of = |end: End| match end.array.is_null() {
            true => require(
                end.memory.pitch >= WidthInBytes,
                if major_version() < 13 { INVALID_PITCH } else { CUDA_ERROR_INVALID_VALUE },
            )
            .map(|()| CU_MEMORYTYPE_UNIFIED),
            false => Ok(CU_MEMORYTYPE_ARRAY),
        };
        Ok(CUDA_MEMCPY3D {
            srcXInBytes: source.position.width.saturating_mul(unit(source)?),
            srcY: source.position.height,
            srcZ: source.position.depth,
            srcMemoryType: type_of(source)?,
            srcDevice: source.memory.address,
            srcArray: source.array,
            srcPitch: source.memory.pitch,
            srcHeight: source.memory.height,
            dstXInBytes: target.position.width.saturating_mul(unit(target)?),
            dstY: target.position.height,
            dstZ: target.position.depth,
            dstMemoryType: type_of(target)?,
            dstDevice: target.memory.address,
            dstArray: target.array,
            dstPitch: target.memory.pitch,
            dstHeight: target.memory.height,
            WidthInBytes,
            Height: size.height,
            Depth: size.depth,
            ..Default::default()
        })
    }

    unsafe fn copy(&self, counts_texels: bool, stream: Option<CUstream>) -> Result {
        let copy = self.convert(counts_texels)?;
        // A copy within the device never makes the host wait.
        let stream = stream.or((self.kind == WITHIN).then_some(std::ptr::null_mut()));
        // SAFETY: the program vouches for the memory and the stream.
        unsafe {
            stream.map_or_else(
                || cu::cuMemcpy3D_v2(&copy),
                |stream| cu::cuMemcpy3DAsync_v2(&copy, stream),
            )
        }
    }
}

unsafe fn copy(
    target: CUdeviceptr,
    source: CUdeviceptr,
    size: usize,
    kind: u32,
    stream: Option<CUstream>,
) -> Result {
    // Managed memory that is attached to the host is the host's, even where the program calls it the device's.
    let is_doubtful = [UP, WITHIN].contains(&kind) && is_managed(target)?
        || [DOWN, WITHIN].contains(&kind) && is_managed(source)?;
    let kind = if is_doubtful { INFERRED } else { kind };
    // SAFETY: the program vouches for the memory and the stream.
    unsafe {
        match (kind, stream) {
            (5.., _) => Err(INVALID_DIRECTION),
            (UP, None) => cu::cuMemcpyHtoD_v2(target, source as _, size),
            (UP, Some(stream)) => cu::cuMemcpyHtoDAsync_v2(target, source as _, size, stream),
            (DOWN, None) => cu::cuMemcpyDtoH_v2(target as _, source, size),
            (DOWN, Some(stream)) => cu::cuMemcpyDtoHAsync_v2(target as _, source, size, stream),
            (WITHIN, None) => cu::cuMemcpyDtoD_v2(target, source, size),
            (WITHIN, Some(stream)) => cu::cuMemcpyDtoDAsync_v2(target, source, size, stream),
            (_, None) => cu::cuMemcpy(target, source, size),
            (_, Some(stream)) => cu::cuMemcpyAsync(target, source, size, stream),
        }
    }
}

/// The address of `size` bytes of a variable, for a copy that goes in `direction` or within the device.
fn in_variable(
    symbol: *const c_void,
    offset: usize,
    size: usize,
    kind: u32,
    direction: u32,
) -> Result<CUdeviceptr> {
    let (address, whole) = variable(symbol)?;
    valid(offset.saturating_add(size) <= whole)?;
    require([direction, WITHIN, INFERRED].contains(&kind), INVALID_DIRECTION)
        .map(|()| address + offset as u64)
}

/// Exports each copy's blocking form, and its asynchronous form with a stream after the same parameters.
macro_rules! copies {
    ($(fn $($blocking:ident)|+, $($asynchronous:ident)|+ ($($argument:ident: $type:ty),*) |$stream:ident| $body:block)*) => {
        exports! { in_context: $(
            fn $($blocking)|+ ($($argument: $type),*) { let $stream = None; $body }
            fn $($asynchronous)|+ ($($argument: $type,)* stream: CUstream) { let $stream = Some(stream); $body }
        )* }
    };
}

copies! {
    fn cudaMemcpy | cudaMemcpy_ptds, cudaMemcpyAsync | cudaMemcpyAsync_ptsz
    (target: CUdeviceptr, source: CUdeviceptr, size: usize, kind: u32) |stream| {
        copy(target, source, size, kind, stream)
    }

    fn cudaMemcpyToSymbol | cudaMemcpyToSymbol_ptds, cudaMemcpyToSymbolAsync | cudaMemcpyToSymbolAsync_ptsz
    (symbol: *const c_void, source: CUdeviceptr, size: usize, offset: usize, kind: u32) |stream| {
        copy(in_variable(symbol, offset, size, kind, UP)?, source, size, kind, stream)
    }

    fn cudaMemcpyFromSymbol | cudaMemcpyFromSymbol_ptds, cudaMemcpyFromSymbolAsync | cudaMemcpyFromSymbolAsync_ptsz
    (target: CUdeviceptr, symbol: *const c_void, size: usize, offset: usize, kind: u32) |stream| {
        copy(target, in_variable(symbol, offset, size, kind, DOWN)?, size, kind, stream)
    }

    fn cudaMemcpyPeer, cudaMemcpyPeerAsync (target: CUdeviceptr, to: CUdevice, source: CUdeviceptr, from: CUdevice, size: usize) |stream| {
        cu::cuMemcpyPeerAsync(target, primary(to)?, source, primary(from)?, size, Option::<CUstream>::unwrap_or_default(stream))
    }

    fn cudaMemcpy2D | cudaMemcpy2D_ptds, cudaMemcpy2DAsync | cudaMemcpy2DAsync_ptsz
    (target: CUdeviceptr, target_pitch: usize, source: CUdeviceptr, source_pitch: usize, width: usize, rows: usize, kind: u32) |stream| {
        Volume::rectangle(End::rows(target, target_pitch), End::rows(source, source_pitch), width, rows, kind).copy(false, stream)
    }

    fn cudaMemcpy2DToArray | cudaMemcpy2DToArray_ptds, cudaMemcpy2DToArrayAsync | cudaMemcpy2DToArrayAsync_ptsz
    (array: CUarray, x: usize, y: usize, source: CUdeviceptr, pitch: usize, width: usize, rows: usize, kind: u32) |stream| {
        Volume::rectangle(End::in_array(array, x, y), End::rows(source, pitch), width, rows, kind).copy(false, stream)
    }

    fn cudaMemcpy2DFromArray | cudaMemcpy2DFromArray_ptds, cudaMemcpy2DFromArrayAsync | cudaMemcpy2DFromArrayAsync_ptsz
    (target: CUdeviceptr, pitch: usize, array: CUarray, x: usize, y: usize, width: usize, rows: usize, kind: u32) |stream| {
        Volume::rectangle(End::rows(target, pitch), End::in_array(array, x, y), width, rows, kind).copy(false, stream)
    }

    fn cudaMemcpyToArray | cudaMemcpyToArray_ptds, cudaMemcpyToArrayAsync | cudaMemcpyToArrayAsync_ptsz
    (array: CUarray, x: usize, y: usize, source: CUdeviceptr, size: usize, kind: u32) |stream| {
        packed_rows(array, x, y, source, size)?.into_iter().try_for_each(|(inside, outside, width, rows)| Volume::rectangle(inside, outside, width, rows, kind).copy(false, stream))
    }

    fn cudaMemcpyFromArray | cudaMemcpyFromArray_ptds, cudaMemcpyFromArrayAsync | cudaMemcpyFromArrayAsync_ptsz
    (target: CUdeviceptr, array: CUarray, x: usize, y: usize, size: usize, kind: u32) |stream| {
        packed_rows(array, x, y, target, size)?.into_iter().try_for_each(|(inside, outside, width, rows)| Volume::rectangle(outside, inside, width, rows, kind).copy(false, stream))
    }

    fn cudaMemcpy3D | cudaMemcpy3D_ptds, cudaMemcpy3DAsync | cudaMemcpy3DAsync_ptsz (volume: Option<&Volume>) |stream| {
        given(volume)?.copy(true, stream)
    }
}

/// Cuts bytes that run on from row to row of an array into a first row, whole rows and a last row. Each
/// part has its end in the array, its end in memory, its width and its number of rows.
fn packed_rows(
    array: CUarray,
    x: usize,
    y: usize,
    memory: CUdeviceptr,
    size: usize,
) -> Result<[(End, End, usize, usize); 3]> {
    // SAFETY: the simulator checks the handle, and the pointer is to a live local.
    let descriptor: CUDA_ARRAY3D_DESCRIPTOR =
        get(|descriptor| unsafe { cu::cuArray3DGetDescriptor_v2(descriptor, array) })?;
    let row = descriptor.Width * texel_size(array)?;
    let first = size.min(given(row.checked_sub(x))?);
    let whole = (size - first) / row;
    let part = |x, y, offset: usize, width, rows| {
        (End::in_array(array, x, y), End::rows(memory + offset as u64, row), width, rows)
    };
    Ok([
        part(x, y, 0, first, 1),
        part(0, y + 1, first, row, whole),
        part(0, y + 1 + whole, first + whole * row, (size - first) % row, 1),
    ])
}

exports! { in_context:
    fn cudaMemcpy2DArrayToArray | cudaMemcpy2DArrayToArray_ptds(
        target: CUarray, to_x: usize, to_y: usize, source: CUarray, from_x: usize, from_y: usize, width: usize, rows: usize, kind: u32
    ) {
        Volume::rectangle(End::in_array(target, to_x, to_y), End::in_array(source, from_x, from_y), width, rows, kind).copy(false, None)
    }
}
