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
use crate::base::os;
use crate::memory::place::RowLayout;
use crate::objects::give_back::PendingUploads;
use crate::objects::give_back::ReleaseHook;
use crate::sys::CUarray_st;
use crate::{Buffer, BufferOptions, Context, Error, MemoryKind, Policy, Purpose, Result};

/// A block of memory. curail tracks the work that reads and writes it, and orders that work
/// automatically. Calls refer to its bytes with a `curail_range`.
pub struct curail_buffer;

pub(super) static BUFFERS: Table<curail_buffer, Buffer> = Table::new(Kind::Buffer);

/// The kind of memory that a buffer or an address is in.
#[repr(u32)]
#[derive(Clone, Copy)]
pub enum curail_memory_kind {
    /// On the GPU. It cannot be mapped.
    CURAIL_MEMORY_DEVICE = 0,
    /// Page-locked on the host, where copies and kernels reach it.
    CURAIL_MEMORY_PINNED = 1,
    /// Pinned memory that the CPU does not cache. It is fast to write sequentially, and very slow
    /// to read.
    CURAIL_MEMORY_WRITE_COMBINED = 2,
    /// Unified memory: it has one address for the host and the GPU, and the driver migrates it.
    CURAIL_MEMORY_MANAGED = 3,
    /// No memory at all: the buffer only orders work. See `curail_buffer_create_opaque`.
    CURAIL_MEMORY_OPAQUE = 4,
    /// Pageable memory, or any address that the driver does not know. Only `curail_inspect_pointer`
    /// reports this kind.
    CURAIL_MEMORY_ORDINARY = 5,
    /// A CUDA array: device memory that is laid out for textures, and has no address. See
    /// `curail_buffer_create_array`.
    CURAIL_MEMORY_ARRAY = 6,
}

/// How you will use a buffer that the host maps. curail picks the kind of memory that suits this
/// use on the device, and `curail_buffer_get_info` reports which kind it picked.
#[repr(u32)]
#[derive(Clone, Copy)]
pub enum curail_purpose {
    /// No purpose is given, so the options' `kind` is used.
    CURAIL_PURPOSE_NONE = 0,
    /// The host writes the buffer, which is then copied to the GPU. curail picks pinned memory, or
    /// managed memory if the CPU does not cache pinned memory.
    CURAIL_PURPOSE_UPLOAD = 1,
    /// Results are copied into the buffer, and the host reads them. curail picks the same memory as
    /// for `CURAIL_PURPOSE_UPLOAD`.
    CURAIL_PURPOSE_READBACK = 2,
    /// The host and kernels both work on the buffer in place. curail picks managed memory, or
    /// pinned memory if the device has no managed memory.
    CURAIL_PURPOSE_SHARED = 3,
}

/// Who orders the work on a buffer.
#[repr(u32)]
#[derive(Clone, Copy)]
pub enum curail_policy {
    /// curail inserts the stream waits and managed-memory attachments that are needed, and no
    /// others.
    CURAIL_POLICY_AUTOMATIC = 0,
    /// You order the work. curail inserts no waits or attachments, and a map does not wait. The
    /// race check (`curail_check_start`) reports missing waits. It is still safe to destroy the
    /// buffer while work on it is in flight.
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
    /// If nonzero, the bytes start as zero. Otherwise they are uninitialized.
    pub zeroed: u32,
    /// If nonzero, curail handles this managed memory as it would on a device without concurrent
    /// managed access, such as a Jetson. Use it to test that case on any GPU. The environment
    /// variable `CURAIL_FORCE_ATTACH=1` does the same for every buffer.
    pub force_attach: u32,
    /// If nonzero, the buffer is device memory that `curail_buffer_export` can share with another
    /// process, on Linux. Such memory is not pooled, and is allocated in multiples of the
    /// allocation granularity, which is 2 MiB on most devices.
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
    /// The buffer's device address. Declare any work that uses this address with
    /// `curail_scope_begin`.
    pub device_pointer: *mut c_void,
    /// The buffer's host address, or NULL if it has none. Access the memory only while it is
    /// mapped, or in a host function that declares it in its `uses`.
    pub host_pointer: *mut c_void,
    /// The kind of memory.
    pub kind: curail_memory_kind,
    /// The bytes from one row to the next, if it is pitched or an array, and otherwise zero.
    pub pitch: usize,
    /// The driver's `CUarray`, if it is an array, and otherwise NULL.
    pub array: *mut CUarray_st,
}

/// Called when curail has finished with something that it borrowed: the handle has been destroyed,
/// and the last use has finished. The hook may be NULL.
///
/// The hook runs on one of curail's threads, with the context current. It may call CUDA and curail,
/// but must not make a call that waits.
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

/// Allocates `size` bytes, from the context's pool if possible. They are not zeroed by default.
///
/// Blocks if memory has run out: the call then waits for the work on destroyed buffers, and frees
/// the memory that the pools have cached. It can also block for two other reasons:
///
/// - curail delays freeing memory until the GPU is idle. If too much has built up, this call frees
///   it before the pool grows, which waits for running kernels.
/// - A destroyed buffer keeps its memory until its work has finished. If many of this thread's
///   buffers are waiting like that for an out-of-order stream, the call waits until one can be
///   reused, instead of growing the pool. "Many" means at least 16 MiB, and six times the size of the
///   largest of them. If none finishes for 2 seconds, the limit doubles, so that the
///   wait cannot deadlock.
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

/// Allocates `rows` rows of `width` bytes, and pads each row to the alignment that textures and
/// fast 2D copies need. `pitch` receives the number of bytes from one row to the next. The buffer
/// remembers its pitch, so you need not pass it to 2D copies or textures. In other respects this is
/// like `curail_buffer_create`.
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

/// Makes a buffer that has no memory, and stands for some other resource, such as a TensorRT
/// execution context. Declare reads and writes of the buffer to order the work on that resource.
///
/// `parts` acts as the buffer's size, and each part is ordered separately, like a byte. For
/// example, `curail_part(buffer, 1, 1)` is the second part. A buffer with zero parts orders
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

/// Wraps `size` bytes of device, pinned or managed memory that someone else owns, such as a
/// decoder's surface or a PyTorch tensor. If `size` is zero, `pointer` may be anything, even NULL.
///
/// The memory must stay valid until `release` is called. Until then, declare every access to the
/// memory, through this buffer or another buffer over it. Work on all buffers over the same bytes
/// is ordered together, even after some of those buffers have been destroyed. So a plug-in can
/// borrow its arguments again in every call. If `pointer` is within one of curail's own buffers,
/// the new buffer keeps that memory alive.
///
/// On a device without concurrent managed access, such as a Jetson, someone else's managed memory
/// must be borrowed as a whole allocation. curail attaches the memory globally again when it has
/// finished with it.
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

/// Pins `size` bytes of pageable memory, like `cudaHostRegister`, and wraps them as
/// `curail_buffer_borrow` does. If the pages are read-only, so is the buffer. The device must have
/// `host_registration` in its `curail_device_info`.
///
/// Blocks while the driver pins the pages. The call may first have to unpin the memory of destroyed
/// buffers, and then it also waits for running kernels. That happens if such memory overlaps these
/// bytes, or if too much memory is waiting to be unpinned.
///
/// Do not free the memory until it has been unpinned. Unpinning waits for running kernels, and
/// stalls every thread meanwhile. If you pass a `release` hook, curail defers the unpinning until
/// the device is quiet or `curail_context_trim` is called, and then calls the hook. If `release` is
/// NULL, `curail_buffer_destroy` blocks until the memory is unpinned. Pass a hook if a graph, a
/// texture, a map or another borrowed buffer may outlive this handle, since each of those keeps the
/// memory pinned.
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

/// Releases the handle, even if work on the buffer is still in flight. The memory is reused only
/// after that work has finished, all maps of the buffer have ended, and all tensors that were exported
/// from it have been deleted.
///
/// This call blocks only for two kinds of buffer, and only if they have no release hook. A buffer
/// from `curail_buffer_register` blocks until its work has finished and its memory has been
/// unpinned. Such a buffer, or one that borrows managed memory on a Jetson, may also have had a
/// tensor exported from it and deleted. If curail has not yet waited for that tensor's consumer,
/// the call blocks until all the work in the context has finished: see `curail_tensor_export`.
#[unsafe(no_mangle)]
pub extern "C" fn curail_buffer_destroy(buffer: *mut curail_buffer) -> curail_status {
    if !buffer.is_null()
        && !os::threads_are_gone()
        && let Ok(found) = BUFFERS.get(buffer)
        && found.kind() == MemoryKind::Pinned
    {
        found.allocation.pending_uploads().inspect(PendingUploads::wait);
    }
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

/// Chooses whether you or curail order the work on a buffer. If the buffer was created with
/// `zeroed`, the call blocks until the zeroing has finished.
///
/// curail never orders work that was queued under the manual policy, even after you switch back to
/// the automatic policy.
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

/// Sets how long a call waits when it conflicts with another thread's open scope or map on this
/// buffer, so that threads can take turns. With the default, which is `CURAIL_TRY`, such a call
/// returns `CURAIL_ERROR_BUSY` at once.
///
/// If the time runs out, the call returns `CURAIL_ERROR_TIMEOUT`, and has done nothing. If the
/// scope or map was begun by the calling thread itself, the call returns
/// `CURAIL_ERROR_WRONG_THREAD` instead of waiting. `curail_map` also stops waiting when its own
/// `timeout_ns` runs out.
#[unsafe(no_mangle)]
pub extern "C" fn curail_buffer_set_busy_timeout(
    buffer: *mut curail_buffer,
    timeout_ns: u64,
) -> curail_status {
    guard("set the busy timeout", |_| BUFFERS.get(buffer)?.set_busy_timeout(timeout(timeout_ns)))
}
