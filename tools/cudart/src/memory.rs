//! Memory of every kind.

use std::ffi::{c_int, c_void};

use crate::entry::*;

/// `cudaMemoryType`.
const UNREGISTERED: u32 = 0;
const MANAGED: u32 = 3;

/// `cudaExtent`, which `cudaPos` has the layout of.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Extent {
    pub width: usize,
    pub height: usize,
    pub depth: usize,
}

/// `cudaPitchedPtr`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Pitched {
    pub address: CUdeviceptr,
    pub pitch: usize,
    pub width: usize,
    pub height: usize,
}

/// `cudaPointerAttributes`.
#[repr(C)]
#[derive(Default)]
struct PointerAttributes {
    kind: u32,
    device: c_int,
    on_device: CUdeviceptr,
    on_host: usize,
}

/// The runtime gives a null pointer for an empty allocation, which the driver refuses.
unsafe fn allocate(
    out: *mut CUdeviceptr,
    size: usize,
    otherwise: impl FnOnce() -> Result,
) -> Result {
    // SAFETY: the pointer is null or the program's output.
    if size == 0 { given(unsafe { out.as_mut() }).map(|out| *out = 0) } else { otherwise() }
}

fn allocate_rows(width: usize, rows: usize) -> Result<(CUdeviceptr, usize)> {
    let (mut address, mut pitch) = (0, 0);
    // SAFETY: the pointers are to live locals.
    unsafe {
        allocate(&mut 0, width.min(rows), || {
            cu::cuMemAllocPitch_v2(&mut address, &mut pitch, width, rows, 4)
        })
    }?;
    Ok((address, pitch))
}

pub fn is_managed(address: CUdeviceptr) -> Result<bool> {
    let mut attribute = CU_POINTER_ATTRIBUTE_IS_MANAGED;
    // SAFETY: the pointers are to live locals.
    get(|answer: *mut u32| unsafe {
        cu::cuPointerGetAttributes(1, &mut attribute, &mut answer.cast(), address)
    })
    .map(|answer| answer != 0)
}

/// From CUDA 13, the eight bytes of a `cudaMemLocation` take the place of a device's number.
fn device_of(location: u64, is_location: bool) -> CUdevice {
    match (is_location, location as u32) {
        (false, device) => device as CUdevice,
        (true, CU_MEM_LOCATION_TYPE_DEVICE) => (location >> 32) as CUdevice,
        (true, _) => CU_DEVICE_CPU,
    }
}

forward! {
    cudaFree => cuMemFree_v2(address: CUdeviceptr);
    cudaFreeHost => cuMemFreeHost(pointer: *mut c_void);
    cudaHostAlloc => cuMemHostAlloc(pointer: *mut *mut c_void, size: usize, flags: u32);
    cudaMallocHost => cuMemAllocHost_v2(pointer: *mut *mut c_void, size: usize);
    cudaHostRegister => cuMemHostRegister_v2(pointer: *mut c_void, size: usize, flags: u32);
    cudaHostUnregister => cuMemHostUnregister(pointer: *mut c_void);
    cudaHostGetDevicePointer => cuMemHostGetDevicePointer_v2(address: *mut CUdeviceptr, pointer: *mut c_void, flags: u32);
    cudaMemGetInfo => cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cudaStreamAttachMemAsync | cudaStreamAttachMemAsync_ptsz => cuStreamAttachMemAsync(stream: CUstream, address: CUdeviceptr, size: usize, flags: u32);
    cudaMemRangeGetAttribute => cuMemRangeGetAttribute(value: *mut c_void, value_size: usize, attribute: u32, address: CUdeviceptr, size: usize);
    cudaMallocAsync | cudaMallocAsync_ptsz => cuMemAllocAsync(address: *mut CUdeviceptr, size: usize, stream: CUstream);
    cudaFreeAsync | cudaFreeAsync_ptsz => cuMemFreeAsync(address: CUdeviceptr, stream: CUstream);
    cudaMallocFromPoolAsync | cudaMallocFromPoolAsync_ptsz => cuMemAllocFromPoolAsync(address: *mut CUdeviceptr, size: usize, pool: CUmemoryPool, stream: CUstream);
    cudaDeviceGetDefaultMemPool | cudaDeviceGetMemPool => cuDeviceGetDefaultMemPool(pool: *mut CUmemoryPool, device: CUdevice);
    cudaMemPoolCreate => cuMemPoolCreate(pool: *mut CUmemoryPool, properties: *const CUmemPoolProps);
    cudaMemPoolDestroy => cuMemPoolDestroy(pool: CUmemoryPool);
    cudaMemPoolTrimTo => cuMemPoolTrimTo(pool: CUmemoryPool, kept: usize);
    cudaMemPoolGetAttribute => cuMemPoolGetAttribute(pool: CUmemoryPool, attribute: u32, value: *mut c_void);
    cudaMemPoolSetAttribute => cuMemPoolSetAttribute(pool: CUmemoryPool, attribute: u32, value: *mut c_void);
    cudaIpcGetMemHandle => cuIpcGetMemHandle(handle: *mut CUipcMemHandle, address: CUdeviceptr);
    cudaIpcOpenMemHandle => cuIpcOpenMemHandle(address: *mut CUdeviceptr, handle: CUipcMemHandle, flags: u32);
    cudaIpcCloseMemHandle => cuIpcCloseMemHandle(address: CUdeviceptr);
    cudaMemset | cudaMemset_ptds => cuMemsetD8_v2(address: CUdeviceptr, value: u8, size: usize);
    cudaMemsetAsync | cudaMemsetAsync_ptsz => cuMemsetD8Async(address: CUdeviceptr, value: u8, size: usize, stream: CUstream);
    cudaMemset2D | cudaMemset2D_ptds => cuMemsetD2D8_v2(address: CUdeviceptr, pitch: usize, value: u8, width: usize, rows: usize);
    cudaMemset2DAsync | cudaMemset2DAsync_ptsz => cuMemsetD2D8Async(address: CUdeviceptr, pitch: usize, value: u8, width: usize, rows: usize, stream: CUstream);
}

unsafe fn fill_box(target: Pitched, value: u8, size: Extent, stream: CUstream) -> Result {
    let start = |slice| target.address + (slice * target.height * target.pitch) as u64;
    // SAFETY: the program vouches for the memory and the stream.
    (0..size.depth).try_for_each(|slice| unsafe {
        cu::cuMemsetD2D8Async(start(slice), target.pitch, value, size.width, size.height, stream)
    })
}

exports! { in_context:
    fn cudaMalloc(address: *mut CUdeviceptr, size: usize) { allocate(address, size, || cu::cuMemAlloc_v2(address, size)) }
    fn cudaMallocManaged(address: *mut CUdeviceptr, size: usize, flags: u32) { allocate(address, size, || cu::cuMemAllocManaged(address, size, flags)) }
    fn cudaMemset3D | cudaMemset3D_ptds(target: Pitched, value: u8, size: Extent) { fill_box(target, value, size, std::ptr::null_mut()) }
    fn cudaMemset3DAsync | cudaMemset3DAsync_ptsz(target: Pitched, value: u8, size: Extent, stream: CUstream) { fill_box(target, value, size, stream) }

    fn cudaMallocPitch(address: Out<CUdeviceptr>, pitch: Out<usize>, width: usize, rows: usize) {
        valid(address.is_some() && pitch.is_some())?;
        allocate_rows(width, rows).and_then(|new| put(address, new.0).and(put(pitch, new.1)))
    }

    fn cudaMalloc3D(out: Out<Pitched>, size: Extent) {
        valid(out.is_some())?;
        let (address, pitch) = allocate_rows(size.width, size.height.saturating_mul(size.depth))?;
        put(out, Pitched { address, pitch, width: size.width, height: size.height })
    }

    fn cudaMemAdvise(address: CUdeviceptr, size: usize, advice: u32, location: u64) {
        cu::cuMemAdvise(address, size, advice, device_of(location, major_version() >= 13))
    }

    fn cudaMemAdvise_v2(address: CUdeviceptr, size: usize, advice: u32, location: u64) {
        cu::cuMemAdvise(address, size, advice, device_of(location, true))
    }

    // From CUDA 13, flags come before the stream.
    fn cudaMemPrefetchAsync | cudaMemPrefetchAsync_ptsz(address: CUdeviceptr, size: usize, location: u64, fourth: CUstream, fifth: CUstream) {
        let is_new = major_version() >= 13;
        cu::cuMemPrefetchAsync(address, size, device_of(location, is_new), if is_new { fifth } else { fourth })
    }

    fn cudaMemPrefetchAsync_v2 | cudaMemPrefetchAsync_v2_ptsz(address: CUdeviceptr, size: usize, location: u64, _flags: u32, stream: CUstream) {
        cu::cuMemPrefetchAsync(address, size, device_of(location, true), stream)
    }

    fn cudaPointerGetAttributes(out: Out<PointerAttributes>, address: CUdeviceptr) {
        let (mut found, mut is_managed) = (PointerAttributes::default(), 0_u32);
        let mut attributes = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
            CU_POINTER_ATTRIBUTE_HOST_POINTER,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
        ];
        let mut values = [
            (&raw mut found.kind).cast(),
            (&raw mut found.device).cast(),
            (&raw mut found.on_device).cast(),
            (&raw mut found.on_host).cast(),
            (&raw mut is_managed).cast(),
        ];
        cu::cuPointerGetAttributes(attributes.len() as u32, attributes.as_mut_ptr(), values.as_mut_ptr(), address)?;
        put(out, match found.kind {
            UNREGISTERED => PointerAttributes { on_host: address as usize, ..found },
            _ if is_managed != 0 => PointerAttributes { kind: MANAGED, ..found },
            _ => found,
        })
    }
}
