//! Copies and fills: their exact bytes, and what is over when their calls return.

use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;

use curail_analysis::trace::HostActivity;
use curail_order::{Access, OpId};
use curail_protocol::{AllocationKind, Counter, StepKind};
use curail_sys::*;

use super::failure::within_bounds;
use crate::call::Call;
use crate::log;
use crate::lookup::stream_of;
use crate::model::memory::PitchedBytes;
use crate::model::streams::Context;
use crate::model::{Model, model};
use crate::process::{ask, driver, in_context};
use crate::submit::{CompleteOnReturn, Request, submit};

/// The slices of a deeper copy that are checked, if there are gaps between them.
const MOST_SLICES: u64 = 64;

/// One end of a copy.
#[derive(Clone, Copy)]
pub(super) struct End {
    memory_type: CUmemorytype,
    /// The handle of an array, or zero.
    array: usize,
    /// In an array, this counts from its first byte.
    address: u64,
    pitch: u64,
    slice_pitch: u64,
}

/// A copy, or without a source a fill.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    target: End,
    source: Option<End>,
    /// Its width in bytes, its rows and its slices.
    extent: [u64; 3],
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Device,
    Pinned,
    Managed,
    Pageable,
}

/// An end that touches nothing.
const NOWHERE: End = End::at(CU_MEMORYTYPE_ARRAY, 0);

impl End {
    const fn at(memory_type: CUmemorytype, address: u64) -> Self {
        Self { memory_type, array: 0, address, pitch: 0, slice_pitch: 0 }
    }

    /// `kind` is that of the allocation that the model has there.
    fn place(self, kind: Option<AllocationKind>) -> Place {
        use AllocationKind::*;
        let memory_type = || {
            // SAFETY: the driver only looks the address up, and the attribute is one number.
            ask(|value: &mut u32| unsafe {
                driver().cuPointerGetAttribute(
                    std::ptr::from_mut(value).cast(),
                    CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                    self.address,
                )
            })
        };
        match (self.memory_type, kind) {
            (CU_MEMORYTYPE_ARRAY, _) => Place::Device,
            (_, Some(Pinned | Registered)) => Place::Pinned,
            (_, Some(Managed)) => Place::Managed,
            (CU_MEMORYTYPE_DEVICE, _) | (_, Some(_)) => Place::Device,
            _ => match memory_type() {
                Some(CU_MEMORYTYPE_HOST) => Place::Pinned,
                Some(CU_MEMORYTYPE_DEVICE) => Place::Device,
                _ => Place::Pageable,
            },
        }
    }
}

fn device(address: u64) -> End {
    End::at(CU_MEMORYTYPE_DEVICE, address)
}

fn host<T>(pointer: *const T) -> End {
    End::at(CU_MEMORYTYPE_HOST, pointer as u64)
}

fn either(address: u64) -> End {
    End::at(CU_MEMORYTYPE_UNIFIED, address)
}

fn array(handle: CUarray, offset: usize) -> End {
    End { array: handle.addr(), ..End::at(CU_MEMORYTYPE_ARRAY, offset as u64) }
}

fn line(target: End, source: End, size: usize) -> Option<Transfer> {
    Some(Transfer { target, source: Some(source), extent: [size as u64, 1, 1] })
}

fn fill(address: u64, pitch: usize, element: usize, [count, rows]: [usize; 2]) -> Option<Transfer> {
    let extent = [count.saturating_mul(element) as u64, rows as u64, 1];
    Some(Transfer { target: End { pitch: pitch as u64, ..device(address) }, source: None, extent })
}

/// The transfer that a `CUDA_MEMCPY2D`, a `CUDA_MEMCPY3D` or a `CUDA_MEMCPY3D_PEER` describes.
macro_rules! described {
    ($copy:expr) => { described!(@with $copy, |_| (1, [(0, 0); 2])) };
    ($copy:expr, deep) => {
        described!(@with $copy, |it| (it.Depth, [(it.dstZ, it.dstHeight), (it.srcZ, it.srcHeight)]))
    };
    (@with $copy:expr, |$deep:pat_param| $depth:expr) => {
        $copy.map(|it| {
            let $deep = it;
            let (depth, [to, from]) = $depth;
            let target = corner(it.dstMemoryType, [it.dstHost as u64, it.dstDevice, it.dstArray as u64], [it.dstXInBytes, it.dstY, it.dstPitch], to);
            let source = corner(it.srcMemoryType, [it.srcHost as u64, it.srcDevice, it.srcArray as u64], [it.srcXInBytes, it.srcY, it.srcPitch], from);
            Transfer { target, source: Some(source), extent: [it.WidthInBytes, it.Height, depth].map(|side| side as u64) }
        })
    };
}

pub(super) fn of_fill_node(fill: &CUDA_MEMSET_NODE_PARAMS) -> Option<Transfer> {
    self::fill(fill.dst, fill.pitch, fill.elementSize as usize, [fill.width, fill.height])
}

pub(super) fn of_node(copy: &CUDA_MEMCPY3D) -> Option<Transfer> {
    described!(Some(copy), deep)
}

fn corner(
    memory_type: CUmemorytype,
    [host, device, array]: [u64; 3],
    [x, y, pitch]: [usize; 3],
    (z, height): (usize, usize),
) -> End {
    let array = if memory_type == CU_MEMORYTYPE_ARRAY { array as usize } else { 0 };
    let shape_of_array =
        || model().textures.arrays.get(&array).map(|it| (0, it.row_bytes, it.rows));
    let (base, pitch, height) = match memory_type {
        CU_MEMORYTYPE_ARRAY => shape_of_array().unwrap_or_default(),
        CU_MEMORYTYPE_HOST => (host, pitch, height),
        _ => (device, pitch, height),
    };
    let slice_pitch = pitch.wrapping_mul(height);
    let offset = z.wrapping_mul(slice_pitch).wrapping_add(y.wrapping_mul(pitch)).wrapping_add(x);
    End {
        memory_type,
        array,
        address: base.wrapping_add(offset as u64),
        pitch: pitch as u64,
        slice_pitch: slice_pitch as u64,
    }
}

/// Defines the hooks of a function that blocks, and of its twin that takes a stream.
macro_rules! twins {
    ($($($blocking:ident)|* / $($queued:ident)|* => |$it:ident| $transfer:expr;)*) => {$(
        hooks! {
            $($blocking => |call, $it| transfer(call, None, $transfer, || $it.forward(call));)*
            $($queued => |call, $it| transfer(call, Some($it.hStream), $transfer, || $it.forward(call));)*
        }
    )*};
}

twins! {
    cuMemcpy / cuMemcpyAsync => |it| line(either(it.dst), either(it.src), it.ByteCount);
    cuMemcpyHtoD_v2 / cuMemcpyHtoDAsync_v2 => |it| line(device(it.dstDevice), host(it.srcHost), it.ByteCount);
    cuMemcpyDtoH_v2 / cuMemcpyDtoHAsync_v2 => |it| line(host(it.dstHost), device(it.srcDevice), it.ByteCount);
    cuMemcpyDtoD_v2 | cuMemcpyPeer / cuMemcpyDtoDAsync_v2 | cuMemcpyPeerAsync => |it| line(device(it.dstDevice), device(it.srcDevice), it.ByteCount);
    cuMemcpyHtoA_v2 / cuMemcpyHtoAAsync_v2 => |it| line(array(it.dstArray, it.dstOffset), host(it.srcHost), it.ByteCount);
    cuMemcpyAtoH_v2 / cuMemcpyAtoHAsync_v2 => |it| line(host(it.dstHost), array(it.srcArray, it.srcOffset), it.ByteCount);
    cuMemcpyDtoA_v2 / => |it| line(array(it.dstArray, it.dstOffset), device(it.srcDevice), it.ByteCount);
    cuMemcpyAtoD_v2 / => |it| line(device(it.dstDevice), array(it.srcArray, it.srcOffset), it.ByteCount);
    cuMemcpyAtoA_v2 / => |it| line(array(it.dstArray, it.dstOffset), array(it.srcArray, it.srcOffset), it.ByteCount);
    cuMemcpy2D_v2 | cuMemcpy2DUnaligned_v2 / cuMemcpy2DAsync_v2 => |it| described!(it.pCopy.as_ref());
    cuMemcpy3D_v2 | cuMemcpy3DPeer / cuMemcpy3DAsync_v2 | cuMemcpy3DPeerAsync => |it| described!(it.pCopy.as_ref(), deep);
    cuMemsetD8_v2 / cuMemsetD8Async => |it| fill(it.dstDevice, 0, 1, [it.N, 1]);
    cuMemsetD16_v2 / cuMemsetD16Async => |it| fill(it.dstDevice, 0, 2, [it.N, 1]);
    cuMemsetD32_v2 / cuMemsetD32Async => |it| fill(it.dstDevice, 0, 4, [it.N, 1]);
    cuMemsetD2D8_v2 / cuMemsetD2D8Async => |it| fill(it.dstDevice, it.dstPitch, 1, [it.Width, it.Height]);
    cuMemsetD2D16_v2 / cuMemsetD2D16Async => |it| fill(it.dstDevice, it.dstPitch, 2, [it.Width, it.Height]);
    cuMemsetD2D32_v2 / cuMemsetD2D32Async => |it| fill(it.dstDevice, it.dstPitch, 4, [it.Width, it.Height]);
}

hooks! {
    cuMemcpyBatchAsync | cuMemcpyBatchAsync_v2 => |call, it| {
        let arrays = [it.dsts.cast(), it.srcs.cast(), it.sizes.cast::<()>(), it.attrs.cast(), it.attrsIdxs.cast()];
        let span = |starts: *const u64, index| PitchedBytes::line(*starts.add(index), *it.sizes.add(index)).span();
        let spans = (0..it.count).flat_map(|index| [span(it.dsts, index), span(it.srcs, index)]);
        let forward = || within_bounds(call, spans, || it.forward(call));
        arrays.iter().all(|array| !array.is_null()).then(|| submit(call, it.hStream, forward, |_| {
            let (firsts, mut batch) = (std::slice::from_raw_parts(it.attrsIdxs, it.numAttrs), Request::new(StepKind::Copy));
            for index in 0..it.count {
                // In any other order, a source may have been read before the call returns.
                let attributes = firsts.partition_point(|&first| first <= index).checked_sub(1).map(|at| *it.attrs.add(at));
                let is_in_order = attributes.is_some_and(|it| it.srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_STREAM);
                let source = if is_in_order { either(*it.srcs.add(index)) } else { NOWHERE };
                let item = line(either(*it.dsts.add(index)), source, *it.sizes.add(index));
                if let Some(Request { kind, touches, bytes, .. }) = item.map(|item| item.request(false)) {
                    (batch.kind, batch.bytes) = (kind, batch.bytes + bytes);
                    batch.touches.extend(touches);
                }
            }
            log::count(Counter::CopiesAndFills);
            batch
        }))
    };
    cuMemcpy3DBatchAsync | cuMemcpy3DBatchAsync_v2 => |call, it| unchecked(call, it.hStream, || it.forward(call));
    cuMemBatchDecompressAsync => |call, it| unchecked(call, it.stream, || it.forward(call));
}

/// Passes on a copy whose bytes are not checked.
fn unchecked(call: &Call, stream: CUstream, forward: impl FnOnce() -> bool) {
    let mut request = Request::new(StepKind::Copy);
    request.operation.has_unknown_writes = true;
    submit(call, stream, forward, |_| request);
}

/// Without a stream, the call is one of those that block.
fn transfer(
    call: &Call,
    stream: Option<CUstream>,
    transfer: Option<Transfer>,
    forward: impl FnOnce() -> bool,
) {
    if let Some(transfer) = transfer.filter(|transfer| !transfer.extent.contains(&0)) {
        let by_kernel = || stream.and_then(|stream| transfer.copy_stand_in(call, stream));
        let forward =
            || within_bounds(call, transfer.spans(), || by_kernel().unwrap_or_else(forward));
        let handle = stream.unwrap_or(null_mut());
        let peers = transfer.peers(call, handle);
        let earlier =
            peers.iter().filter_map(|peer| mark_legacy_stream(call, peer, None)).collect();
        let queued = submit(call, handle, forward, |_| {
            log::count(Counter::CopiesAndFills);
            let ends = [transfer.target].into_iter().chain(transfer.source);
            for (end, kind) in ends.zip(transfer.kinds()) {
                let is_unknown = end.memory_type != CU_MEMORYTYPE_ARRAY && kind.is_none();
                (is_unknown && end.place(kind) == Place::Device)
                    .then(|| super::memory::adopt(call, end.address));
            }
            let mut request = transfer.request(stream.is_none());
            request.operation.after = earlier;
            request
        });
        for peer in &peers {
            mark_legacy_stream(call, peer, queued.as_ref().map(|&(_, copy)| copy));
        }
    }
}

/// Gives the model an operation on the legacy stream of `context`, for which the driver has made no call.
fn mark_legacy_stream(call: &Call, context: &Context, after: Option<OpId>) -> Option<OpId> {
    let mut request = Request::new(StepKind::Order);
    request.operation.after.extend(after);
    // SAFETY: the program is copying memory of that context.
    let queued = unsafe {
        in_context(context.handle(), |_| submit(call, CU_STREAM_LEGACY, || true, |_| request))
    };
    queued?.map(|(_, op)| op)
}

impl Transfer {
    /// The contexts of both ends, if it is between two GPUs and on a legacy stream. The driver orders such
    /// a copy with the work of both.
    fn peers(self, call: &Call, handle: CUstream) -> Vec<Arc<Context>> {
        let home = |end: End| {
            let memory = &model().memory;
            memory
                .find(end.address)
                .filter(|found| found.kind == AllocationKind::Device)?
                .context
                .clone()
        };
        let is_legacy = handle == CU_STREAM_LEGACY || handle.is_null() && !call.is_per_thread;
        match is_legacy.then(|| home(self.target).zip(self.source.and_then(home))).flatten() {
            Some((to, from)) if to.device != from.device => vec![to, from],
            _ => Vec::new(),
        }
    }

    /// The kinds of the allocations that the model has at its target and at its source.
    fn kinds(self) -> [Option<AllocationKind>; 2] {
        let memory = &model().memory;
        [Some(self.target), self.source].map(|end| Some(memory.find(end?.address)?.kind))
    }

    /// From the first byte to the last, for each end that has an address.
    pub(super) fn spans(self) -> impl Iterator<Item = Range<u64>> {
        let [width, rows, depth] = self.extent;
        let ends = [self.target].into_iter().chain(self.source);
        ends.filter(|end| end.memory_type != CU_MEMORYTYPE_ARRAY).map(move |end| {
            let slice = PitchedBytes { start: 0, width, pitch: end.pitch, count: rows }.span();
            PitchedBytes {
                start: end.address,
                width: slice.end,
                pitch: end.slice_pitch,
                count: depth,
            }
            .span()
        })
    }

    /// The driver takes a copy of managed memory's stand-in to or from pinned memory for one between
    /// two places on the host, and would block where the program relies on it not to. So a kernel makes
    /// such a copy, and this says whether that has worked.
    fn copy_stand_in(self, call: &Call, handle: CUstream) -> Option<bool> {
        let (source, [size, 1, 1]) = (self.source?, self.extent) else { return None };
        super::managed::has_stand_ins().then_some(())?;
        // Each end gives its address for a kernel, and whether it is a stand-in.
        let reach = |end: End| {
            let found = model().memory.find(end.address)?.clone();
            let address = match found.kind {
                AllocationKind::Managed => found.shadow.map(|_| end.address)?,
                // SAFETY: the driver only looks the address up, and the pointer is to a live local.
                AllocationKind::Pinned | AllocationKind::Registered => ask(|address| unsafe {
                    driver().cuMemHostGetDevicePointer_v2(address, end.address as _, 0)
                })?,
                _ => return None,
            };
            (size <= found.bytes.end - end.address).then_some((address, found.shadow.is_some()))
        };
        let (target, source) = (reach(self.target)?, reach(source)?);
        (target.1 || source.1).then_some(())?;
        let stream = stream_of(call, handle)?;
        let prober = stream.context.prober.get()?.as_ref()?;
        // SAFETY: the program has asked for this copy on this stream, and it is within both allocations.
        let result = unsafe { prober.copy(stream.handle(), target.0, source.0, size) };
        call.result.set(Some(result));
        Some(result == CUDA_SUCCESS)
    }

    /// What a call waits for is as "API synchronization behavior" in NVIDIA's manual has it. Where that
    /// says "may", and the driver does wait, it is taken to.
    pub(super) fn request(self, is_blocking: bool) -> Request {
        use Place::*;
        let [width, rows, depth] = self.extent;
        let bytes = width.saturating_mul(rows).saturating_mul(depth) as usize;
        let [to, from] = self.kinds();
        let (to, from) = (self.target.place(to), self.source.map(|source| source.place(from)));
        let is_host = |place, end: End| {
            matches!(place, Pinned | Pageable)
                || place == Managed && end.memory_type == CU_MEMORYTYPE_HOST
        };
        let ends_on_host = from
            .zip(self.source)
            .map(|(from, source)| (is_host(to, self.target), is_host(from, source)));
        let returns = match (to, from) {
            (Pageable, _) | (Pinned, Some(Pinned | Pageable)) => CompleteOnReturn::WhenDone,
            _ if !is_blocking => CompleteOnReturn::AtOnce,
            (Device, Some(Pageable)) => CompleteOnReturn::AfterEarlierWork,
            (Device, None | Some(Device)) => CompleteOnReturn::AtOnce,
            _ => CompleteOnReturn::WhenDone,
        };
        let kind = match ends_on_host {
            None => StepKind::Fill,
            Some((false, true)) if returns == CompleteOnReturn::AfterEarlierWork => {
                StepKind::StagedUpload
            }
            Some((false, true)) => StepKind::Upload,
            Some((true, false)) => StepKind::Download,
            Some(_) => StepKind::Copy,
        };
        let activity = match returns {
            _ if to == Pageable || from == Some(Pageable) => Some(HostActivity::Stage),
            CompleteOnReturn::AtOnce => None,
            _ => Some(HostActivity::Wait),
        };
        let mut request = Request { returns, activity, bytes, ..Request::new(kind) };
        let Model { memory, textures, .. } = &*model();
        for (end, access) in [(Some(self.target), Access::Write), (self.source, Access::Read)] {
            let Some(End { memory_type, array, address, pitch, slice_pitch }) = end else {
                continue;
            };
            let is_dense = slice_pitch == pitch.wrapping_mul(rows);
            let (slices, count) = if is_dense {
                (1, rows.saturating_mul(depth))
            } else {
                (depth.min(MOST_SLICES), rows)
            };
            for start in
                (0..slices).map(|slice| address.wrapping_add(slice.wrapping_mul(slice_pitch)))
            {
                let rows = PitchedBytes { start, width, pitch, count };
                match memory_type {
                    CU_MEMORYTYPE_ARRAY => {
                        request.touches.extend(textures.touch_array(array, rows, access));
                    }
                    _ => memory.touch(&mut request.touches, rows, access),
                }
            }
        }
        request
    }
}
