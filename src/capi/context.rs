//! Contexts, their pools and their staging memory.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use super::arguments::{give, give_info, output, read_options};
use super::buffer::{curail_memory_kind, memory_kind};
use super::device::ordinal;
use super::guard::{destroy, guard, remember};
use super::status::curail_status;
use super::table::{Kind, Table};
use super::wait::{curail_wait_mode, timeout, wait};
use crate::base::os;
use crate::sys::CUctx_st;
use crate::{Context, PoolStats, StagingStats};

/// A driver context, with the memory pools and staging memory that curail keeps in it.
///
/// All handles to the same driver context share those pools and that staging memory.
pub struct curail_context;

pub(super) static CONTEXTS: Table<curail_context, Context> = Table::new(Kind::Context);

/// How to open a context.
#[repr(C)]
pub struct curail_context_options {
    /// Set this to the struct's `sizeof`.
    pub struct_size: usize,
    /// `CU_CTX_*` flags. If this is zero, a primary context keeps the flags that it already has.
    /// FFmpeg can share the primary context only if the flags are exactly
    /// `CU_CTX_SCHED_BLOCKING_SYNC`.
    pub flags: u32,
    /// If nonzero, `curail_context_primary` requires the context to have exactly `flags`, even if
    /// `flags` is zero. Use it to ask for a primary context with no flags. Nonzero `flags` are
    /// always required, and the other functions ignore this field.
    pub require_flags: u32,
}

/// Which context a handle stands for.
#[repr(C)]
pub struct curail_context_info {
    /// Set this to the struct's `sizeof`.
    pub struct_size: usize,
    /// The ordinal of its GPU.
    pub device: c_int,
    /// Whether it is that device's primary context.
    pub is_primary: bool,
    /// Nonzero if curail's own copy kernels are loaded. They are missing if the driver cannot
    /// compile PTX. Everything still works without them, but batches are slower, and so are fills
    /// with wide values. The driver then also blocks in a copy between two pinned buffers, and in a
    /// copy of managed memory whose preferred location is the host.
    pub has_copy_kernels: u32,
}

/// Statistics of one of a context's memory pools. Sizes are in bytes, and count each allocation at
/// its rounded-up size.
#[repr(C)]
pub struct curail_pool_stats {
    /// Set this to the struct's `sizeof`.
    pub struct_size: usize,
    /// Held by live buffers.
    pub in_use: usize,
    /// Memory of destroyed buffers that is waiting for its work to finish, or for the device to
    /// become quiet. For the pinned pool, this also counts staging memory and registered memory
    /// that is waiting to be freed or unpinned.
    pub pending: usize,
    /// Memory that is kept for reuse. Any amount above `cap` is waiting to be freed. Memory whose
    /// IPC handle was given out is counted too, although it is never reused.
    pub cached: usize,
    /// How much may stay cached.
    pub cap: usize,
    /// Allocations that the pool served by itself.
    pub hits: u64,
    /// Allocations that went to the driver.
    pub misses: u64,
    /// Whether the driver frees this kind of memory in stream order. If so, the pool can return
    /// memory to the driver while kernels are running.
    pub stream_ordered: bool,
    /// How many frees are currently deferred because they would block in the driver. For the device
    /// pool, this also counts modules that are waiting to be unloaded.
    pub deferred_frees: usize,
}

/// Statistics of a context's staging memory, which is the pinned memory that uploads and downloads
/// go through. Sizes are in bytes.
#[repr(C)]
pub struct curail_staging_stats {
    /// Set this to the struct's `sizeof`.
    pub struct_size: usize,
    /// The size of the staging memory that is allocated now.
    pub held: usize,
    /// The most staging memory that the context will allocate.
    pub limit: usize,
    /// The bytes transferred through staging memory so far.
    pub staged: u64,
    /// The bytes transferred without staging, for example because the host memory was already
    /// pinned.
    pub direct: u64,
    /// The part of `staged` that went through the driver's own pageable copy, because no pinned
    /// memory was available.
    pub unpinned: u64,
}

/// Opens a device's primary context: the one that the runtime API and most libraries use.
///
/// The first time that a context is opened, the call blocks while the driver starts the context and
/// loads curail's copy kernels. Loading them waits for running kernels to finish.
///
/// Returns `CURAIL_ERROR_WRONG_CONTEXT` if the context is already active with other flags than the
/// options ask for. The error message lists both sets of flags.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_context_primary(
    device: c_int,
    options: *const curail_context_options,
    context: Option<&mut MaybeUninit<*mut curail_context>>,
) -> curail_status {
    guard("open the primary context", |_| {
        // SAFETY: the struct is plain data, and as large as it says.
        let (device, options) = (ordinal(device)?, unsafe { read_options(options) }?);
        give(context, || {
            Ok(CONTEXTS.insert(match (options.flags, options.require_flags) {
                (0, 0) => Context::primary(device)?,
                (flags, _) => Context::primary_with_flags(device, flags)?,
            }))
        })
    })
}

/// Creates a new context that is separate from the primary context. Blocks while the driver starts
/// it.
///
/// You rarely want this: kernels of two contexts never run concurrently, and each context costs
/// hundreds of megabytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_context_separate(
    device: c_int,
    options: *const curail_context_options,
    context: Option<&mut MaybeUninit<*mut curail_context>>,
) -> curail_status {
    guard("create a context", |_| {
        // SAFETY: the struct is plain data, and as large as it says.
        let (device, options) = (ordinal(device)?, unsafe { read_options(options) }?);
        give(context, || Ok(CONTEXTS.insert(Context::separate(device, options.flags)?)))
    })
}

/// Opens a live context that someone else owns. curail never destroys it. Blocks as
/// `curail_context_primary` does.
///
/// If `raw` is a primary context, curail retains it. Any other context must outlive everything that
/// curail has created in it, so call `curail_context_close` before you destroy that context. A
/// green context, from `cuCtxFromGreenCtx`, shares buffers and kernels with the primary context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_context_borrow(
    raw: *mut CUctx_st,
    context: Option<&mut MaybeUninit<*mut curail_context>>,
) -> curail_status {
    guard("borrow a context", |_| {
        // SAFETY: the caller's promise.
        give(context, || Ok(CONTEXTS.insert(unsafe { Context::borrow(raw) }?)))
    })
}

/// Releases the handle. curail releases the context in the background, after the last object in it
/// is gone.
///
/// In a borrowed context that is not a primary context, cached memory stays allocated until you
/// call `curail_context_close`, or until the owner destroys the context.
#[unsafe(no_mangle)]
pub extern "C" fn curail_context_destroy(context: *mut curail_context) -> curail_status {
    destroy("destroy the context", &CONTEXTS, context)
}

/// Releases the handle, and blocks until everything that curail created in the context has been
/// freed.
///
/// Call this before you destroy a borrowed context or reset the device. The call times out if other
/// objects keep the context alive, or if work on destroyed buffers is still in flight. The handle
/// is released even after a timeout.
#[unsafe(no_mangle)]
pub extern "C" fn curail_context_close(
    context: *mut curail_context,
    timeout_ns: u64,
) -> curail_status {
    if context.is_null() || os::threads_are_gone() {
        return curail_status::CURAIL_OK;
    }
    guard("close the context", |call| {
        let last = call.run(|_| Ok(CONTEXTS.get(context)?.clone()))?;
        CONTEXTS.remove(context)?;
        last.close(timeout(timeout_ns))
    })
}

/// The driver's `CUcontext`, valid while the context lives. Do not destroy it.
#[unsafe(no_mangle)]
pub extern "C" fn curail_context_get_raw(
    context: *mut curail_context,
    raw: Option<&mut MaybeUninit<*mut CUctx_st>>,
) -> curail_status {
    guard("get the raw context", |_| give(raw, || Ok(CONTEXTS.get(context)?.as_raw())))
}

/// Says which context this is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_context_get_info(
    context: *mut curail_context,
    info: *mut curail_context_info,
) -> curail_status {
    let describe = || {
        let context = CONTEXTS.get(context)?;
        let device = context.device().ordinal() as c_int;
        Ok(curail_context_info {
            struct_size: 0,
            device,
            is_primary: context.is_primary(),
            has_copy_kernels: context.has_copy_kernels().into(),
        })
    };
    // SAFETY: the struct is as large as it says.
    guard("describe the context", |_| unsafe { give_info(info, describe) })
}

/// The priorities that streams can have. The most urgent, `greatest`, is the lowest number.
#[unsafe(no_mangle)]
pub extern "C" fn curail_context_get_priority_range(
    context: *mut curail_context,
    least: Option<&mut MaybeUninit<c_int>>,
    greatest: Option<&mut MaybeUninit<c_int>>,
) -> curail_status {
    guard("read the priority range", |_| {
        let (context, least, greatest) =
            (CONTEXTS.get(context)?, output(least)?, output(greatest)?);
        let range = context.priority_range()?;
        least.write(*range.end());
        greatest.write(*range.start());
        Ok(())
    })
}

/// Lets the kernels and fills of `context` use the device buffers of `peer`, which is on another
/// GPU. Access is enabled in that direction only, and lasts while both contexts are open. Copies
/// work without peer access.
///
/// The call may block until running kernels finish. Returns `CURAIL_ERROR_UNSUPPORTED` if the
/// device of `context` cannot access the device of `peer`. The error message names both devices.
#[unsafe(no_mangle)]
pub extern "C" fn curail_context_enable_peer_access(
    context: *mut curail_context,
    peer: *mut curail_context,
) -> curail_status {
    guard("enable peer access", |_| {
        CONTEXTS.get(context)?.enable_peer_access(&*CONTEXTS.get(peer)?)
    })
}

/// Blocks until all work queued in the context so far has finished, including other libraries'
/// work. Before CUDA 12.5, the timeout applies only to work that curail knows of, and the wait for
/// other work has no limit.
///
/// If curail can see an open stream capture in the context, the call returns
/// `CURAIL_ERROR_CAPTURE`, and that capture stays valid. curail sees the captures of its own
/// streams, of borrowed streams, and of streams that were created without `cudaStreamNonBlocking`.
/// If curail sees no capture, the call goes ahead. Like `cudaDeviceSynchronize`, it then
/// invalidates any capture on a non-blocking stream that you have not borrowed.
#[unsafe(no_mangle)]
pub extern "C" fn curail_context_synchronize(
    context: *mut curail_context,
    timeout_ns: u64,
    mode: MaybeUninit<curail_wait_mode>,
) -> curail_status {
    guard("wait for the context", |_| CONTEXTS.get(context)?.synchronize(wait(timeout_ns, mode)?))
}

/// Asks the driver whether the context still works. Never waits for GPU work.
///
/// Returns `CURAIL_ERROR_FATAL` after a fault, and the error message describes the first fault.
/// Returns `CURAIL_ERROR_CONTEXT_LOST` after a reset.
#[unsafe(no_mangle)]
pub extern "C" fn curail_context_check_health(context: *mut curail_context) -> curail_status {
    guard("use the context", |_| CONTEXTS.get(context)?.check_health())
}

/// Removes the oldest error from the context's queue of background errors, such as the failure of a
/// deferred free.
///
/// `error` receives that error's status, or `CURAIL_OK` if the queue is empty.
/// `curail_error_message` then returns the error's text. No other call ever reports these errors.
/// The queue holds 64 errors, and drops new ones while it is full.
#[unsafe(no_mangle)]
pub extern "C" fn curail_context_take_error(
    context: *mut curail_context,
    error: Option<&mut MaybeUninit<curail_status>>,
) -> curail_status {
    guard("take the context's error", |_| {
        give(error, || {
            let taken = CONTEXTS.get(context)?.take_error();
            Ok(taken.as_ref().map_or(curail_status::CURAIL_OK, remember))
        })
    })
}

/// Returns all cached memory and staging memory to the driver, and carries out any deferred frees.
///
/// Blocks until running kernels finish. The driver stalls other threads' launches meanwhile.
#[unsafe(no_mangle)]
pub extern "C" fn curail_context_trim(context: *mut curail_context) -> curail_status {
    guard("trim the pools", |_| CONTEXTS.get(context)?.trim())
}

/// The state of the pool for one kind of memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_context_get_pool_stats(
    context: *mut curail_context,
    kind: MaybeUninit<curail_memory_kind>,
    stats: *mut curail_pool_stats,
) -> curail_status {
    let read = || {
        let PoolStats {
            in_use,
            pending,
            cached,
            cap,
            hits,
            misses,
            stream_ordered,
            deferred_frees,
        } = CONTEXTS.get(context)?.pool_stats(memory_kind(kind)?)?;
        let struct_size = 0;
        Ok(curail_pool_stats {
            struct_size,
            in_use,
            pending,
            cached,
            cap,
            hits,
            misses,
            stream_ordered,
            deferred_frees,
        })
    };
    // SAFETY: the struct is as large as it says.
    guard("read the pool's statistics", |_| unsafe { give_info(stats, read) })
}

/// Sets how many bytes of released memory the pool for `kind` keeps for reuse.
///
/// The default is a sixteenth of the device's memory, and at most 1 GiB. Memory above the cap is
/// freed only when the device is quiet, unless the pool's `curail_pool_stats` say that it is
/// `stream_ordered`.
#[unsafe(no_mangle)]
pub extern "C" fn curail_context_set_pool_cap(
    context: *mut curail_context,
    kind: MaybeUninit<curail_memory_kind>,
    size: usize,
) -> curail_status {
    guard("set the pool's cap", |_| CONTEXTS.get(context)?.set_pool_cap(memory_kind(kind)?, size))
}

/// How much staging memory the context holds, and what it has moved.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_context_get_staging_stats(
    context: *mut curail_context,
    stats: *mut curail_staging_stats,
) -> curail_status {
    let read = || {
        let StagingStats { held, limit, staged, direct, unpinned } =
            CONTEXTS.get(context)?.staging_stats()?;
        Ok(curail_staging_stats { struct_size: 0, held, limit, staged, direct, unpinned })
    };
    // SAFETY: the struct is as large as it says.
    guard("read the staging statistics", |_| unsafe { give_info(stats, read) })
}

/// Sets the most pinned memory that the context allocates for staging. `size` is from 16 MiB to 4
/// GiB, and is rounded down to a multiple of 8 MiB. The default is 64 MiB.
#[unsafe(no_mangle)]
pub extern "C" fn curail_context_set_staging_limit(
    context: *mut curail_context,
    size: usize,
) -> curail_status {
    guard("set the staging limit", |_| CONTEXTS.get(context)?.set_staging_limit(size))
}
