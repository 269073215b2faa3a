//! Who owns a raw stream or pointer.

use std::ffi::{c_int, c_void};

use super::arguments::{array, give_info};
use super::buffer::curail_memory_kind;
use super::guard::guard;
use super::status::curail_status;
use crate::inspect::{self, Owner};
use crate::sys::{CUctx_st, CUstream_st};

/// Who owns a raw stream.
#[repr(C)]
pub struct curail_stream_info {
    /// Set this to the struct's `sizeof`.
    pub struct_size: usize,
    /// Its context.
    pub context: *mut CUctx_st,
    /// The ordinal of its GPU.
    pub device: c_int,
    /// Whether `context` is that device's primary context.
    pub is_primary: bool,
}

/// What the driver knows of an address. For pageable memory, `device` is -1 and the rest zero.
#[repr(C)]
pub struct curail_pointer_info {
    /// Set this to the struct's `sizeof`.
    pub struct_size: usize,
    /// Where its allocation starts.
    pub start: *mut c_void,
    /// The size of its allocation.
    pub size: usize,
    /// Who allocated or registered it. NULL for memory of a stream-ordered pool, which every
    /// context on the device reaches.
    pub context: *mut CUctx_st,
    /// Device, pinned, managed or pageable.
    pub kind: curail_memory_kind,
    /// The ordinal of the owner's GPU.
    pub device: c_int,
    /// Whether `context` is that device's primary context.
    pub is_primary: bool,
}

/// Says who owns a live raw stream. A default stream belongs to the current context.
///
/// The inspections need no other part of curail, and create no context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_inspect_stream(
    raw: *mut CUstream_st,
    info: *mut curail_stream_info,
) -> curail_status {
    let describe = || {
        // SAFETY: the caller passes a live stream.
        let Owner { context, device, is_primary } = unsafe { inspect::stream(raw) }?;
        let device = device.ordinal() as c_int;
        Ok(curail_stream_info { struct_size: 0, context, device, is_primary })
    };
    // SAFETY: the struct is as large as it says.
    guard("inspect the stream", |_| unsafe { give_info(info, describe) })
}

/// Says what kind of memory any address is in, and whose.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_inspect_pointer(
    pointer: *const c_void,
    info: *mut curail_pointer_info,
) -> curail_status {
    const PAGEABLE: curail_pointer_info = curail_pointer_info {
        struct_size: 0,
        start: std::ptr::null_mut(),
        size: 0,
        context: std::ptr::null_mut(),
        kind: curail_memory_kind::CURAIL_MEMORY_ORDINARY,
        device: -1,
        is_primary: false,
    };
    let describe = || {
        Ok(inspect::pointer(pointer.addr() as u64)?.map_or(PAGEABLE, |found| curail_pointer_info {
            struct_size: 0,
            start: std::ptr::with_exposed_provenance_mut(found.start as usize),
            size: found.size,
            context: found.owner.context,
            kind: found.kind.into(),
            device: found.owner.device.ordinal() as c_int,
            is_primary: found.owner.is_primary,
        }))
    };
    // SAFETY: the struct is as large as it says.
    guard("inspect the pointer", |_| unsafe { give_info(info, describe) })
}

/// Checks that kernels on a live raw stream can reach each of `pointers` that is not NULL.
///
/// `CURAIL_ERROR_WRONG_CONTEXT` names the first that another context or device owns, and both
/// contexts. `CURAIL_ERROR_INVALID_ARGUMENT` names one that is not CUDA memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_inspect_together(
    raw: *mut CUstream_st,
    pointers: *const *const c_void,
    count: usize,
) -> curail_status {
    guard("use the stream and the pointers together", |_| {
        // SAFETY: the caller passes a live stream and `count` pointers, which are 64-bit addresses.
        unsafe { inspect::together(raw, array(pointers.cast(), count, "the array of pointers")?) }
    })
}
