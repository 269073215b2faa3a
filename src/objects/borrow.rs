//! Buffers over memory, or other things, that belong to someone else.

use bytemuck::Pod;

use super::address_index;
use super::alias::{Sharing, Space};
use super::allocation::{Allocation, Backing};
use super::buffer::Buffer;
use super::context::Context;
use super::give_back::{BorrowedMemory, REATTACHING, ReleaseHook};
use crate::base::call::Call;
use crate::base::error::{Error, ErrorKind, Result};
use crate::driver::inspect;
use crate::driver::memory_kind::MemoryKind;
use crate::driver::sys::CUdeviceptr;
use crate::memory::place::Place;
use crate::memory::registration;
use crate::schedule::monitor;

impl<T: Pod> Buffer<T> {
    /// Wraps `len` elements of device, pinned or managed memory that someone else owns, such as a
    /// decoder's surface or a PyTorch tensor. If `len` is zero, `address` may be any address that
    /// is aligned for `T`, even zero. Does not block.
    ///
    /// Work on all buffers over the same bytes is ordered together, even after some of those
    /// buffers have been dropped. So a plug-in can borrow its arguments again in every call. If
    /// `address` is within one of curail's own buffers, the new buffer keeps that memory alive.
    ///
    /// If this call returns `Ok`, curail calls `release` once, when it has finished with the
    /// memory: the buffer and all of its clones and slices have been dropped, and the work that was
    /// queued on these bytes by then has finished. `release` runs on one of curail's threads, with
    /// the context current. It may call CUDA and curail, but must not make a call that waits.
    ///
    /// On a device without concurrent managed access, such as a Jetson, someone else's managed
    /// memory must be borrowed as a whole allocation. curail attaches the memory to a stream or to
    /// the host as needed, and attaches it globally again when it has finished with the memory.
    ///
    /// # Safety
    /// The memory must be initialised, and stay valid until `release` is called. Until then, you
    /// must declare every access to the memory, through this buffer or another buffer over it. For
    /// example, put another library's kernel in a [`Stream::scope`](crate::Stream::scope) that
    /// lists the buffer.
    pub unsafe fn borrow(
        context: &Context,
        address: CUdeviceptr,
        len: usize,
        release: impl FnOnce() + Send + 'static,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::borrow_with(context, address, len, Some(Box::new(release))) }
    }

    /// # Safety
    /// As for [`borrow`](Self::borrow).
    pub(crate) unsafe fn borrow_with(
        context: &Context,
        address: CUdeviceptr,
        len: usize,
        hook: Option<ReleaseHook>,
    ) -> Result<Self> {
        Call::new("borrow memory").run(|_| {
            let (place, sharing) = Self::locate(context, address, Self::size_of(len)?)?;
            Self::over_borrowed(context, place, sharing, BorrowedMemory { registered: None, hook })
        })
    }

    /// Finds out where `size` bytes are and which buffers share them, and fails unless they can be
    /// borrowed.
    pub(crate) fn locate(
        context: &Context,
        address: CUdeviceptr,
        size: usize,
    ) -> Result<(Place, Sharing)> {
        Self::check_layout(address, size)?;
        let core = context.core();
        let _gpu = core.enter()?;
        let found = inspect::locate(address)?;
        let on_host = found.host_address..found.host_address.saturating_add(size);
        // The destroyed buffer may only have borrowed the pages from one that still keeps them pinned.
        let is_only_lent = || {
            let on_device = found.device_address..found.device_address.saturating_add(size as u64);
            registration::kept_by_loans(&on_host).is_some()
                && address_index::owner_of(on_device).is_none()
        };
        // The loans hand the pages over to the reaper, so they are asked about first.
        let is_released = || is_only_lent() || registration::is_released(on_host.clone());
        let kind = found.kind.filter(|&kind| kind != MemoryKind::Pinned || !is_released());
        if size == 0 {
            let host = kind.map_or(0, |_| found.host_address);
            let empty = Place::new(kind.unwrap_or(MemoryKind::Device), found.device_address, 0);
            return Ok((Place { host, ..empty }, Sharing::Exclusive(None)));
        }
        let Some(kind) = kind else {
            return Err(Error::invalid(format!(
                "{address:#x} is not device, pinned or managed memory; register pageable memory, \
                 or upload it"
            )));
        };
        if !found.holds(size) {
            return Err(Error::invalid(format!(
                "{size} bytes at {address:#x} run past the end of their allocation, which has {} \
                 bytes at {:#x}",
                found.size, found.start
            )));
        }
        let home = match kind {
            MemoryKind::Device => found.home_for(core)?,
            _ => 0,
        };
        let (host, pooled, start) = (found.host_address, found.is_pooled(), found.device_address);
        let place = Place { host, home, pooled, ..Place::new(kind, start, size) };

        if let Some(owner) = address_index::owner_of(start..start + size as u64) {
            if start < owner.place.address {
                return Err(owner.label.name_in(Error::invalid(format!(
                    "{size} bytes at {address:#x} start outside this buffer and run into it; \
                     borrow each buffer's bytes by themselves"
                ))));
            }
            return Ok((place.within(&owner.place), Sharing::Within(owner)));
        }
        if kind != MemoryKind::Managed || core.info.concurrent_managed_access {
            return Ok((place, Sharing::InSpace(Space::Addresses(found.ordinal).join(core))));
        }
        if (found.start, found.size) != (address, size) {
            let detail = "this device attaches managed memory as whole allocations; borrow all of \
                          it, and slice that";
            return Err(Error::new(ErrorKind::Unsupported, detail));
        }
        let _no_reattaching = REATTACHING.lock();
        Ok((place, Sharing::InSpace(Space::Attached(address).join(core))))
    }

    /// Pins `len` elements of pageable memory, like `cudaHostRegister`, and wraps them as a buffer.
    /// If the pages are read-only, so is the buffer.
    ///
    /// curail calls `release` as [`borrow`](Self::borrow) describes, but only after it has unpinned
    /// the memory. Unpinning waits for running kernels, and stalls every thread meanwhile. So
    /// curail defers the unpinning until the device is idle, or until you call [`Context::trim`].
    ///
    /// Blocks while the driver pins the pages. The call may first have to unpin the memory of
    /// dropped buffers, and only then does it also wait for running kernels. That happens if such
    /// memory overlaps these bytes, or if too much memory is waiting to be unpinned.
    ///
    /// # Errors
    /// [`ErrorKind::Unsupported`] if the device does not have
    /// [`host_registration`](crate::DeviceInfo::host_registration).
    ///
    /// # Safety
    /// The safety rules of [`borrow`](Self::borrow) apply. In particular, do not free the memory
    /// until `release` is called.
    pub unsafe fn register(
        context: &Context,
        pointer: *mut T,
        len: usize,
        release: impl FnOnce() + Send + 'static,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::register_with(context, pointer, len, Some(Box::new(release))) }
    }

    /// Without a hook, dropping the last handle blocks until the memory is unpinned.
    ///
    /// # Safety
    /// As for [`borrow`](Self::borrow).
    pub(crate) unsafe fn register_with(
        context: &Context,
        pointer: *mut T,
        len: usize,
        hook: Option<ReleaseHook>,
    ) -> Result<Self> {
        Call::new("register memory").run(|_| {
            let (host, size) = (pointer.expose_provenance(), Self::size_of(len)?);
            if host == 0 && size > 0 || host.checked_add(size).is_none() {
                return Err(Error::invalid("the memory is NULL, or its end overflows"));
            }
            Self::check_layout(host as u64, size)?;
            let borrowed = BorrowedMemory { registered: (size > 0).then(Default::default), hook };
            if size == 0 {
                let place = Place { host, ..Place::new(MemoryKind::Pinned, host as u64, 0) };
                return Self::over_borrowed(context, place, Sharing::Exclusive(None), borrowed);
            }
            monitor::start()?;
            let pool = context.pools().of(MemoryKind::Pinned)?;
            // SAFETY: the caller keeps the memory valid until the hook, which follows unpinning.
            let place = unsafe { registration::pin(pool, pointer.cast(), size) }?;
            Self::over_borrowed(context, place, Sharing::Exclusive(None), borrowed)
        })
    }
}

impl<T> Buffer<T> {
    pub(crate) fn over_borrowed(
        context: &Context,
        place: Place,
        sharing: Sharing,
        borrowed: BorrowedMemory,
    ) -> Result<Self> {
        monitor::start()?;
        Ok(Self::whole(Allocation::new(context, place, sharing, Backing::Borrowed(borrowed))))
    }
}

impl Buffer {
    /// Makes a buffer that has no memory, and stands for some other resource, such as a TensorRT
    /// execution context. Declare reads and writes of the buffer to order the work on that
    /// resource.
    ///
    /// `parts` acts as the buffer's length, and each part is ordered separately, like a byte. For
    /// example, `buffer.slice(1..2)` is the second part. A buffer with zero parts orders nothing.
    ///
    /// curail calls `release` when it has finished with the buffer, as [`borrow`](Self::borrow)
    /// describes.
    pub fn opaque(
        context: &Context,
        parts: usize,
        release: impl FnOnce() + Send + 'static,
    ) -> Result<Self> {
        Call::new("create an opaque buffer").run(|_| {
            let place = Place::new(MemoryKind::Opaque, 0, Self::size_of(parts)?);
            Self::over_borrowed(
                context,
                place,
                Sharing::Exclusive(None),
                BorrowedMemory::until(release),
            )
        })
    }
}
