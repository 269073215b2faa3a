//! Functions that are shorter ways to call others. Programs use them, and curail does not.

use std::ffi::{CStr, CString, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::ptr::{null, null_mut};

use curail_sys::*;

use crate::entry::{Out, Simulated};
use crate::table::Handle;

/// Defines functions that take no lock themselves, since those that they call do.
macro_rules! shorthand {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {
        impl Simulated {$(
            pub(crate) unsafe fn $name($($argument: $type),*) -> CUresult {
                // SAFETY: the function's contract gives those of the functions that it calls.
                unsafe { $body }
            }
        )*}
    };
}

/// Waits for the default stream after a copy with the host, unless that has failed.
fn then_wait(result: CUresult) -> CUresult {
    // SAFETY: the call takes only a handle.
    if result == CUDA_SUCCESS { unsafe { Simulated::cuStreamSynchronize(0) } } else { result }
}

shorthand! {
    fn cuStreamCreate(stream: Out<Handle>, flags: u32) { Self::cuStreamCreateWithPriority(stream, flags, 0) }
    fn cuMemAllocHost_v2(pointer: Out<usize>, size: usize) { Self::cuMemHostAlloc(pointer, size, 0) }
    fn cuMemcpyDtoDAsync_v2(target: usize, source: usize, size: usize, stream: Handle) { Self::cuMemcpyAsync(target, source, size, stream) }
    fn cuMemcpyDtoD_v2(target: usize, source: usize, size: usize) { Self::cuMemcpyAsync(target, source, size, 0) }
    fn cuMemcpy(target: usize, source: usize, size: usize) { then_wait(Self::cuMemcpyAsync(target, source, size, 0)) }
    fn cuMemcpyHtoD_v2(target: usize, source: usize, size: usize) { then_wait(Self::cuMemcpyHtoDAsync_v2(target, source, size, 0)) }
    fn cuMemcpyDtoH_v2(target: usize, source: usize, size: usize) { then_wait(Self::cuMemcpyDtoHAsync_v2(target, source, size, 0)) }
    fn cuMemcpy2D_v2(copy: Option<&CUDA_MEMCPY2D>) { then_wait(Self::cuMemcpy2DAsync_v2(copy, 0)) }
    fn cuMemsetD8_v2(target: usize, value: u8, count: usize) { Self::cuMemsetD8Async(target, value, count, 0) }
    fn cuMemsetD16_v2(target: usize, value: u16, count: usize) { Self::cuMemsetD16Async(target, value, count, 0) }
    fn cuMemsetD32_v2(target: usize, value: u32, count: usize) { Self::cuMemsetD32Async(target, value, count, 0) }
    fn cuModuleLoadData(module: Out<Handle>, image: *const c_char) { Self::cuModuleLoadDataEx(module, image, 0, null(), null_mut()) }

    fn cuModuleLoad(module: Out<Handle>, path: *const c_char) {
        let read = || CString::new(std::fs::read(OsStr::from_bytes(CStr::from_ptr(path).to_bytes())).ok()?).ok();
        (!path.is_null()).then(read).flatten().map_or(CUDA_ERROR_FILE_NOT_FOUND, |ptx| Self::cuModuleLoadData(module, ptx.as_ptr()))
    }

    // Unlike the call for several attributes, this one refuses memory that the driver does not know.
    fn cuPointerGetAttribute(value: *mut c_void, attribute: u32, address: usize) {
        let mut memory_type = 0_u32;
        match Self::cuPointerGetAttributes(1, &CU_POINTER_ATTRIBUTE_MEMORY_TYPE, &(&raw mut memory_type).cast(), address) {
            CUDA_SUCCESS if memory_type == 0 => CUDA_ERROR_INVALID_VALUE,
            CUDA_SUCCESS => Self::cuPointerGetAttributes(1, &attribute, &value, address),
            failure => failure,
        }
    }
}
