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

/// A driver context, with the pools and staging memory that curail keeps in it.
///
/// Handles to the same driver context share all of that.
pub struct curail_context;

pub(super) static CONTEXTS: Table<curail_context, Context> = Table::new(Kind::Context);

/// How to open a context.
#[repr(C)]
pub struct curail_context_options {
    /// Set this to the struct's `sizeof`.
    pub struct_size: usize,
    /// `CU_CTX_*` flags. With zero, a primary context keeps those that it has. FFmpeg shares the
    /// primary context only if they are exactly `CU_CTX_SCHED_BLOCKING_SYNC`.
    pub flags: u32,
    /// Matters only to `curail_context_primary`, and only when `flags` is zero, since other flags
    /// are always required. Not zero: the context must have no flags, instead of keeping its own.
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
    /// Not zero: curail's own copy kernels are loaded. They are not if the driver cannot compile
    /// PTX. Everything works without them, but batches and wide fills are slower, and the driver
    /// blocks in a copy between two pinned buffers, or of managed memory that prefers the host.
    pub has_copy_kernels: u32,
}

/// The state of one of a context's pools. Sizes are in bytes, after rounding.
#[repr(C)]
pub struct curail_pool_stats {
    /// Set this to the struct's `sizeof`.
    pub struct_size: usize,
    /// Held by live buffers.
    pub in_use: usize,
    /// Released, and waiting for its work or for a quiet device. For pinned memory, that includes
    /// staging and registered memory.
    pub pending: usize,
    /// Ready for reuse. What is over the cap is waiting to be freed.
    pub cached: usize,
    /// How much may stay cached.
    pub cap: usize,
    /// Allocations that the pool served by itself.
    pub hits: u64,
    /// Allocations that went to the driver.
    pub misses: u64,
    /// Whether the driver frees the memory in stream order, so that it can be given back while
    /// kernels run.
    pub stream_ordered: bool,
    /// How many of the driver's blocking frees have been put off. For device memory, that includes
    /// the unloading of modules.
    pub deferred_frees: usize,
}

/// How a context has moved pageable memory. Sizes are in bytes.
#[repr(C)]
pub struct curail_staging_stats {
    /// Set this to the struct's `sizeof`.
    pub struct_size: usize,
    /// The pinned memory that is held now.
    pub held: usize,
    /// The most that will be held.
    pub limit: usize,
    /// Moved through it so far.
    pub staged: u64,
    /// Moved without it, as memory that was pinned already is.
    pub direct: u64,
    /// How much of `staged` the driver had to stage again, for want of pinned memory.
    pub unpinned: u64,
}

/// Opens a device's primary context: the one that the runtime API and most libraries use.
///
/// Opening a context for the first time blocks while the driver starts it and loads curail's copy
/// kernels, which waits for kernels that are running. Gives `CURAIL_ERROR_WRONG_CONTEXT`, naming
/// both sets, if it is active with other flags than the options ask for.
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

/// Creates a context of its own. Blocks while the driver starts it.
///
/// Kernels of two contexts never run together, and each context costs hundreds of megabytes, so
/// this is rarely what is wanted.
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

/// Opens someone else's live context, which curail never destroys. Blocks as
/// `curail_context_primary` does.
///
/// A primary context is retained. Any other must outlive all that curail has in it:
/// `curail_context_close` waits for that. A green context, from `cuCtxFromGreenCtx`, shares buffers
/// and kernels with the primary one.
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

/// Releases the handle. The context goes in the background, after its last object.
///
/// In a borrowed context that is not a primary one, cached memory stays until
/// `curail_context_close`, or until the owner destroys the context.
#[unsafe(no_mangle)]
pub extern "C" fn curail_context_destroy(context: *mut curail_context) -> curail_status {
    destroy("destroy the context", &CONTEXTS, context)
}

/// Releases the handle, and blocks until all that curail made in the context is gone.
///
/// Call it before you destroy a borrowed context or reset the device. It times out if other objects
/// keep the context alive, or released buffers are still in flight. The handle is released
/// even then.
#[unsafe(no_mangle)]
pub extern "C" fn curail_context_close(
    context: *mut curail_context,
    timeout_ns: u64,
) -> curail_status {
    if context.is_null() || os::is_forked() {
        return curail_status::CURAIL_OK;
    }
    guard("close the context", |call| {
        let last = call.run(|_| Ok(CONTEXTS.get(context)?.clone()))?;
        CONTEXTS.remove(context)?;
        last.close(timeout(timeout_ns))
    })
}

/// The driver's `CUcontext`, valid while the context lives. It stays curail's.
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

/// Lets the kernels and fills of `context` use the device buffers of `peer`, which is on another GPU.
/// It holds one way only, for as long as both contexts are open. Copies do not need it.
///
/// It may block until running kernels end. Gives `CURAIL_ERROR_UNSUPPORTED`, naming both devices, if
/// the one cannot reach the other.
#[unsafe(no_mangle)]
pub extern "C" fn curail_context_enable_peer_access(
    context: *mut curail_context,
    peer: *mut curail_context,
) -> curail_status {
    guard("enable peer access", |_| {
        CONTEXTS.get(context)?.enable_peer_access(&*CONTEXTS.get(peer)?)
    })
}

/// Blocks until all that is queued in the context so far, by anyone, is done. Before CUDA 12.5, the
/// timeout does not cut short the wait for work that curail has not been told of.
///
/// Like `cudaDeviceSynchronize`, it breaks another library's capture in the context. While one of
/// curail's is open it gives `CURAIL_ERROR_CAPTURE`, and that one goes on.
#[unsafe(no_mangle)]
pub extern "C" fn curail_context_synchronize(
    context: *mut curail_context,
    timeout_ns: u64,
    mode: MaybeUninit<curail_wait_mode>,
) -> curail_status {
    guard("wait for the context", |_| CONTEXTS.get(context)?.synchronize(wait(timeout_ns, mode)?))
}

/// Asks the driver whether the context still works. Never waits for work.
///
/// Gives `CURAIL_ERROR_FATAL` with the first fault, or `CURAIL_ERROR_CONTEXT_LOST` after a reset.
#[unsafe(no_mangle)]
pub extern "C" fn curail_context_check_health(context: *mut curail_context) -> curail_status {
    guard("use the context", |_| CONTEXTS.get(context)?.check_health())
}

/// Takes the oldest error that arose in the background, as in a deferred release.
///
/// `error` becomes its status, or `CURAIL_OK` if there is none, and `curail_error_message` its
/// text. No other call ever gives these errors. The queue keeps the first 64.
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

/// Gives all cached and staging memory back to the driver, and makes the frees that were put off.
///
/// Blocks until running kernels end, and the driver holds up other threads' launches meanwhile.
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

/// Sets how many released bytes the pool for one kind of memory keeps.
///
/// The default is a sixteenth of the device's memory, and at most 1 GiB. Unless the pool is
/// stream-ordered, the excess waits for a quiet device.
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

/// Sets the most pinned memory that staging holds: from 16 MiB to 4 GiB, in steps of 8 MiB,
/// rounded down. The default is 64 MiB.
#[unsafe(no_mangle)]
pub extern "C" fn curail_context_set_staging_limit(
    context: *mut curail_context,
    size: usize,
) -> curail_status {
    guard("set the staging limit", |_| CONTEXTS.get(context)?.set_staging_limit(size))
}
