//! Buffers.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use self::curail_memory_kind::*;
use self::curail_policy::*;
use self::curail_purpose::*;
use super::arguments::{UserData, decode, give, give_info, output, read_options, reserved};
use super::context::{CONTEXTS, curail_context};
use super::guard::{destroy, guard};
use super::status::curail_status;
use super::table::{Kind, Table};
use super::wait::timeout;
use crate::memory::place::RowLayout;
use crate::objects::give_back::ReleaseHook;
use crate::sys::CUarray_st;
use crate::{Buffer, BufferOptions, Context, Error, MemoryKind, Policy, Purpose, Result};

/// Memory whose work orders itself. Calls name its bytes with a `curail_range`.
pub struct curail_buffer;

pub(super) static BUFFERS: Table<curail_buffer, Buffer> = Table::new(Kind::Buffer);

/// Where bytes are.
#[repr(u32)]
#[derive(Clone, Copy)]
pub enum curail_memory_kind {
    /// On the GPU. It cannot be mapped.
    CURAIL_MEMORY_DEVICE = 0,
    /// Page-locked on the host, where copies and kernels reach it.
    CURAIL_MEMORY_PINNED = 1,
    /// Pinned, and not cached by the CPU: quick to write in order, very slow to read.
    CURAIL_MEMORY_WRITE_COMBINED = 2,
    /// At one address for the host and the GPU, and moved by the driver.
    CURAIL_MEMORY_MANAGED = 3,
    /// Nowhere: the buffer only orders work. See `curail_buffer_create_opaque`.
    CURAIL_MEMORY_OPAQUE = 4,
    /// In pageable memory, or none that the driver knows. Only `curail_inspect_pointer` says so.
    CURAIL_MEMORY_ORDINARY = 5,
    /// On the GPU, laid out for textures, and so without an address. See `curail_buffer_create_array`.
    CURAIL_MEMORY_ARRAY = 6,
}

/// What a buffer that the host maps is for. curail picks the kind of memory that suits the device,
/// and `curail_buffer_get_info` tells which.
#[repr(u32)]
#[derive(Clone, Copy)]
pub enum curail_purpose {
    /// None is given: the kind decides.
    CURAIL_PURPOSE_NONE = 0,
    /// The host writes it, and it is copied to the GPU. Pinned where the CPU caches that.
    CURAIL_PURPOSE_UPLOAD = 1,
    /// Results are copied into it, and the host reads them. Pinned where the CPU caches that.
    CURAIL_PURPOSE_READBACK = 2,
    /// The host and kernels both work on it in place. Managed where there is such memory.
    CURAIL_PURPOSE_SHARED = 3,
}

/// Who orders the work on a buffer.
#[repr(u32)]
#[derive(Clone, Copy)]
pub enum curail_policy {
    /// curail inserts the waits and attachments that are needed, and no others.
    CURAIL_POLICY_AUTOMATIC = 0,
    /// curail inserts nothing, and a map does not wait. The race check reports what is missing.
    /// Destroying the buffer in flight is still safe.
    CURAIL_POLICY_MANUAL = 1,
}

/// What to allocate.
#[repr(C)]
pub struct curail_buffer_options {
    /// Set this to the struct's `sizeof`.
    pub struct_size: usize,
    /// Device memory by default. Leave it zero if you give a purpose.
    pub kind: MaybeUninit<curail_memory_kind>,
    /// Lets curail pick the kind.
    pub purpose: MaybeUninit<curail_purpose>,
    /// Not zero: the bytes start as zero. Otherwise they hold anything.
    pub zeroed: u32,
    /// Not zero: treats managed memory as on a device without concurrent managed access, such as
    /// a Jetson, to try that path on any GPU. `CURAIL_FORCE_ATTACH=1` does so for every buffer.
    pub force_attach: u32,
    /// Not zero: makes device memory that `curail_buffer_export` can give to another process, on Linux.
    /// It comes in whole granules, of 2 MiB on most devices, and has no pool.
    pub shareable: u32,
    /// Zero.
    pub reserved: u32,
}

/// Where a buffer is. Its addresses are valid while it lives.
#[repr(C)]
pub struct curail_buffer_info {
    /// Set this to the struct's `sizeof`.
    pub struct_size: usize,
    /// In bytes.
    pub size: usize,
    /// Its address for the GPU. Declare the work that uses it with `curail_scope_begin`.
    pub device_pointer: *mut c_void,
    /// Its address for the CPU, or NULL. Touch it only in a map, or in a host function that
    /// declares it.
    pub host_pointer: *mut c_void,
    /// The kind of memory.
    pub kind: curail_memory_kind,
    /// The bytes from one row to the next, if it is pitched or an array, and otherwise zero.
    pub pitch: usize,
    /// The driver's `CUarray`, if it is an array, and otherwise NULL.
    pub array: *mut CUarray_st,
}

/// Hears that curail has finished with something borrowed: the handle is destroyed, and its last
/// use is over. May be NULL.
///
/// It runs on a thread of curail's, with the context current. It may call CUDA and curail, but not
/// wait.
pub type curail_release_hook = Option<unsafe extern "C" fn(user_data: *mut c_void)>;

impl From<MemoryKind> for curail_memory_kind {
    fn from(kind: MemoryKind) -> Self {
        match kind {
            MemoryKind::Device => CURAIL_MEMORY_DEVICE,
            MemoryKind::Pinned => CURAIL_MEMORY_PINNED,
            MemoryKind::WriteCombined => CURAIL_MEMORY_WRITE_COMBINED,
            MemoryKind::Managed => CURAIL_MEMORY_MANAGED,
            MemoryKind::Opaque => CURAIL_MEMORY_OPAQUE,
            MemoryKind::Array => CURAIL_MEMORY_ARRAY,
        }
    }
}

/// One of the kinds that can be allocated.
pub(super) fn memory_kind(kind: MaybeUninit<curail_memory_kind>) -> Result<MemoryKind> {
    use MemoryKind::*;
    let kinds = [Device, Pinned, WriteCombined, Managed].map(|kind| (kind.into(), kind));
    decode(kind, &kinds, "curail_memory_kind")
}

/// # Safety
/// Unless it is null, `options` must be as large as it says.
unsafe fn allocate(
    context: &Context,
    size: usize,
    layout: RowLayout,
    options: *const curail_buffer_options,
) -> Result<*mut curail_buffer> {
    const PURPOSES: [(curail_purpose, Option<Purpose>); 4] = [
        (CURAIL_PURPOSE_NONE, None),
        (CURAIL_PURPOSE_UPLOAD, Some(Purpose::Upload)),
        (CURAIL_PURPOSE_READBACK, Some(Purpose::Readback)),
        (CURAIL_PURPOSE_SHARED, Some(Purpose::Shared)),
    ];
    // SAFETY: the caller's promise, and the struct is plain data.
    let given = unsafe { read_options(options) }?;
    let purpose = decode(given.purpose, &PURPOSES, "curail_purpose")?;
    let options = match (memory_kind(given.kind)?, purpose) {
        (kind, None) => BufferOptions::from(kind),
        (MemoryKind::Device, Some(purpose)) => purpose.into(),
        _ => return Err(Error::invalid("both a kind and a purpose are given; give one")),
    };
    reserved(given.reserved, "the options")?;
    let options = options
        .force_attach(given.force_attach != 0)
        .shareable(given.shareable != 0)
        .in_rows(layout);
    Ok(BUFFERS.insert(match given.zeroed {
        // SAFETY: only C reads the bytes.
        0 => unsafe { Buffer::uninit(context, options, size) }?,
        _ => Buffer::new(context, options, size)?,
    }))
}

/// # Safety
/// The hook must take `user_data`, on any thread.
pub(super) unsafe fn hook(
    release: curail_release_hook,
    user_data: *mut c_void,
) -> impl FnOnce() + Send {
    let user_data = UserData::new(user_data);
    move || {
        if let Some(release) = release {
            // SAFETY: the caller's promise.
            unsafe { release(user_data.pointer()) };
        }
    }
}

/// # Safety
/// As for [`hook`].
unsafe fn optional_hook(
    release: curail_release_hook,
    user_data: *mut c_void,
) -> Option<ReleaseHook> {
    // SAFETY: the caller's promise.
    release.map(|_| Box::new(unsafe { hook(release, user_data) }) as ReleaseHook)
}

/// Allocates `size` bytes, from the context's pool if it can. They are not zeroed by default.
///
/// Blocks only if memory has run out: it then waits for the work on destroyed buffers, and frees
/// what the pools have cached. A pool that is far over its cap, because the device is never quiet,
/// also frees its excess before it grows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_buffer_create(
    context: *mut curail_context,
    size: usize,
    options: *const curail_buffer_options,
    buffer: Option<&mut MaybeUninit<*mut curail_buffer>>,
) -> curail_status {
    guard("allocate", |_| {
        // SAFETY: the options are as large as they say.
        give(buffer, || unsafe {
            allocate(&*CONTEXTS.get(context)?, size, RowLayout::default(), options)
        })
    })
}

/// Allocates `rows` rows of `width` bytes, each aligned as textures and fast 2D copies want.
/// `pitch` becomes the bytes from one row to the next, which 2D copies and textures need not be
/// told. Otherwise as `curail_buffer_create`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_buffer_create_pitched(
    context: *mut curail_context,
    width: usize,
    rows: usize,
    options: *const curail_buffer_options,
    pitch: Option<&mut MaybeUninit<usize>>,
    buffer: Option<&mut MaybeUninit<*mut curail_buffer>>,
) -> curail_status {
    guard("allocate", |_| {
        let (context, pitch) = (CONTEXTS.get(context)?, output(pitch)?);
        let (layout, size) = Buffer::<u8>::pitched_layout(&context, width, rows)?;
        // SAFETY: the options are as large as they say.
        give(buffer, || unsafe { allocate(&context, size, layout, options) })?;
        pitch.write(layout.pitch);
        Ok(())
    })
}

/// Makes a buffer with no memory, which stands for something else in declarations, such as a
/// TensorRT execution context. Its `parts` are ordered apart like bytes, so with none it orders
/// nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_buffer_create_opaque(
    context: *mut curail_context,
    parts: usize,
    release: curail_release_hook,
    user_data: *mut c_void,
    buffer: Option<&mut MaybeUninit<*mut curail_buffer>>,
) -> curail_status {
    guard("create an opaque buffer", |_| {
        // SAFETY: the caller passes a hook that takes its data.
        let (context, release) = (CONTEXTS.get(context)?, unsafe { hook(release, user_data) });
        give(buffer, || Ok(BUFFERS.insert(Buffer::opaque(&context, parts, release)?)))
    })
}

/// Wraps `size` bytes of someone else's device, pinned or managed memory, such as a decoder's
/// surface or a PyTorch tensor. With no bytes, the pointer may be anything, even NULL.
///
/// The memory must stay valid until `release` is called. Until then, declare all access to it through some
/// buffer. All buffers over the same bytes are ordered against each other, even after some have been
/// destroyed, so a plug-in can borrow its arguments afresh in every call. If `pointer` is within one of
/// curail's own buffers, the new buffer keeps that memory alive.
///
/// On a device without concurrent managed access, such as a Jetson, someone else's managed memory must be
/// borrowed as a whole allocation. It is attached globally again when curail has finished with it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_buffer_borrow(
    context: *mut curail_context,
    pointer: *mut c_void,
    size: usize,
    release: curail_release_hook,
    user_data: *mut c_void,
    buffer: Option<&mut MaybeUninit<*mut curail_buffer>>,
) -> curail_status {
    guard("borrow memory", |_| {
        let (context, address) = (CONTEXTS.get(context)?, pointer.expose_provenance() as u64);
        // SAFETY: the caller's promises.
        let borrow = || unsafe {
            Buffer::borrow_with(&context, address, size, optional_hook(release, user_data))
        };
        give(buffer, || Ok(BUFFERS.insert(borrow()?)))
    })
}

/// Wraps a `__device__` or `__constant__` variable of `size` bytes, at an address from
/// `cudaGetSymbolAddress`. Its module must stay loaded while the buffer is in use.
///
/// All buffers over one variable are ordered against each other.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_buffer_borrow_variable(
    context: *mut curail_context,
    pointer: *mut c_void,
    size: usize,
    buffer: Option<&mut MaybeUninit<*mut curail_buffer>>,
) -> curail_status {
    guard("borrow a variable", |_| {
        let (context, address) = (CONTEXTS.get(context)?, pointer.expose_provenance() as u64);
        give(buffer, || {
            // SAFETY: the caller's promise.
            Ok(BUFFERS.insert(unsafe { Buffer::borrow_variable(&context, address, size) }?))
        })
    })
}

/// Pins `size` bytes of pageable memory, and wraps them as `curail_buffer_borrow` does. If the
/// pages are read-only, so is the buffer.
///
/// Blocks while the driver pins the pages. It also waits for running kernels if it must first unpin
/// memory whose buffer has been destroyed: either because that memory overlaps these bytes, or because too
/// much is waiting to be unpinned. Needs the device's `host_registration`.
///
/// Do not free the memory until it has been unpinned. Unpinning waits for running kernels, and stalls every
/// thread meanwhile. With a `release` hook, curail puts that off until the device is quiet or the context
/// is trimmed, and then calls the hook. With NULL, destroying the buffer blocks until the memory is
/// unpinned. Give a hook if a graph, a texture, a map or another borrow may outlive the handle, since each
/// of those keeps the memory pinned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_buffer_register(
    context: *mut curail_context,
    pointer: *mut c_void,
    size: usize,
    release: curail_release_hook,
    user_data: *mut c_void,
    buffer: Option<&mut MaybeUninit<*mut curail_buffer>>,
) -> curail_status {
    guard("register memory", |_| {
        let (context, start) = (CONTEXTS.get(context)?, pointer.cast());
        // SAFETY: the caller's promises.
        let pin = || unsafe {
            Buffer::register_with(&context, start, size, optional_hook(release, user_data))
        };
        give(buffer, || Ok(BUFFERS.insert(pin()?)))
    })
}

/// Releases the handle, even in flight. The memory is reused only when its work and maps are over.
///
/// Does not block, unless the buffer is from `curail_buffer_register` and has no release hook.
#[unsafe(no_mangle)]
pub extern "C" fn curail_buffer_destroy(buffer: *mut curail_buffer) -> curail_status {
    destroy("destroy the buffer", &BUFFERS, buffer)
}

/// The buffer's size, kind, pitch and addresses.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_buffer_get_info(
    buffer: *mut curail_buffer,
    info: *mut curail_buffer_info,
) -> curail_status {
    let describe = || {
        let buffer = BUFFERS.get(buffer)?;
        Ok(curail_buffer_info {
            struct_size: 0,
            size: buffer.len(),
            device_pointer: std::ptr::with_exposed_provenance_mut(buffer.as_raw() as usize),
            host_pointer: buffer.host_pointer().map_or(std::ptr::null_mut(), <*mut u8>::cast),
            kind: buffer.kind().into(),
            pitch: buffer.pitch().unwrap_or(0),
            array: buffer.as_raw_array().unwrap_or(std::ptr::null_mut()),
        })
    };
    // SAFETY: the struct is as large as it says.
    guard("describe the buffer", |_| unsafe { give_info(info, describe) })
}

/// Chooses who orders the work on a buffer. Blocks until a zeroed buffer has been zeroed.
///
/// Work queued under the manual policy stays yours to order, even after a return to the automatic.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_buffer_set_policy(
    buffer: *mut curail_buffer,
    policy: MaybeUninit<curail_policy>,
) -> curail_status {
    const POLICIES: [(curail_policy, Policy); 2] =
        [(CURAIL_POLICY_AUTOMATIC, Policy::Automatic), (CURAIL_POLICY_MANUAL, Policy::Manual)];
    guard("set the buffer's policy", |_| {
        let (buffer, policy) = (BUFFERS.get(buffer)?, decode(policy, &POLICIES, "curail_policy")?);
        // SAFETY: the caller orders the work that curail does not.
        unsafe { buffer.set_policy(policy) }
    })
}

/// Lets threads take turns. A call that meets another thread's scope or map on this buffer then waits
/// for that to end. By default, and with `CURAIL_TRY`, it gets `CURAIL_ERROR_BUSY` at once.
///
/// A call whose time runs out gets `CURAIL_ERROR_TIMEOUT`, and has done nothing. One that meets a scope
/// or map that its own thread began gets `CURAIL_ERROR_WRONG_THREAD`. A map keeps to its own timeout
/// too.
#[unsafe(no_mangle)]
pub extern "C" fn curail_buffer_set_busy_timeout(
    buffer: *mut curail_buffer,
    timeout_ns: u64,
) -> curail_status {
    guard("set the busy timeout", |_| BUFFERS.get(buffer)?.set_busy_timeout(timeout(timeout_ns)))
}
