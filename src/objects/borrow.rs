//! Buffers over memory, or other things, that belong to someone else.

use std::sync::Arc;

use bytemuck::Pod;
use curail_order::AttachState;

use super::allocation::{Allocation, Backing};
use super::buffer::Buffer;
use super::context::Context;
use crate::base::call::Call;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::label::Label;
use crate::base::thread::{UserCode, run_user_code};
use crate::driver::context::ContextCore;
use crate::driver::current::Current;
use crate::driver::inspect;
use crate::driver::memory_kind::MemoryKind;
use crate::driver::sys::CUdeviceptr;
use crate::memory::managed::attach_globally;
use crate::memory::place::Place;
use crate::memory::registration;
use crate::schedule::backend::Fences;
use crate::schedule::monitor;

/// Called once, when the library has finished with something borrowed.
type ReleaseHook = Box<dyn FnOnce() + Send>;

/// What must be undone before the owner has its memory back.
#[derive(Clone, Copy)]
enum Undo {
    Nothing,
    Registration,
    Attachment,
}

pub(crate) struct BorrowedMemory {
    undo: Undo,
    hook: ReleaseHook,
}

impl BorrowedMemory {
    pub(crate) fn end(self, core: &Arc<ContextCore>, place: Place, uses: Fences, label: Label) {
        let report = {
            let core = core.clone();
            move |outcome: Result<()>| {
                if let Err(error) = outcome {
                    core.report(
                        label.name_in(error.during("finish the work on a released buffer")),
                    );
                }
            }
        };
        let core = core.clone();
        if let Undo::Registration = self.undo {
            if !uses.is_empty() {
                monitor::after(uses.clone(), report);
            }
            return registration::unpin_later(core.clone(), place, uses, move || {
                self.call_hook(&core)
            });
        }
        monitor::after(uses, move |outcome| {
            report(outcome);
            if let Undo::Attachment = self.undo {
                // SAFETY: the lender keeps the memory until the hook, and its work is over.
                report(unsafe { attach_globally(&core, place.address) });
            }
            self.call_hook(&core);
        });
    }

    fn new(undo: Undo, hook: impl FnOnce() + Send + 'static) -> Self {
        Self { undo, hook: Box::new(hook) }
    }

    /// For something that needs nothing undone.
    pub(crate) fn until(hook: impl FnOnce() + Send + 'static) -> Self {
        Self::new(Undo::Nothing, hook)
    }

    fn call_hook(self, core: &ContextCore) {
        let _current = Current::new(core);
        run_user_code(UserCode::Callback, self.hook);
    }
}

impl<T: Pod> Buffer<T> {
    /// A buffer over `len` elements of someone else's device, pinned or managed memory, such as a
    /// decoder's surface or a PyTorch tensor. With no elements, the address may be anything. Does
    /// not block.
    ///
    /// If this returns `Ok`, `release` is called once, when the last handle is gone and the last
    /// use is over. It runs on a thread of the library's, with the context current: it may call
    /// CUDA and curail, but not wait.
    ///
    /// Without concurrent managed access, managed memory must be borrowed as a whole allocation.
    /// The library attaches it as needed, and returns it attached globally.
    ///
    /// # Safety
    /// The memory must be initialised, and stay valid until `release` is called. Until then all
    /// other access to it must be declared through this buffer: two buffers over the same memory
    /// are not ordered against each other.
    pub unsafe fn borrow(
        context: &Context,
        address: CUdeviceptr,
        len: usize,
        release: impl FnOnce() + Send + 'static,
    ) -> Result<Self> {
        Call::new("borrow memory").run(|_| {
            let place = Self::locate(context, address, Self::size_of(len)?)?;
            let needs_attaching = place.kind == MemoryKind::Managed
                && place.size > 0
                && !context.core().info.concurrent_managed_access;
            let undo = if needs_attaching { Undo::Attachment } else { Undo::Nothing };
            Self::over_borrowed(context, place, BorrowedMemory::new(undo, release))
        })
    }

    /// Asks the driver about `size` bytes that are to be borrowed, and fails unless they can be.
    pub(crate) fn locate(context: &Context, address: CUdeviceptr, size: usize) -> Result<Place> {
        Self::check_layout(address, size)?;
        let _gpu = context.core().enter()?;
        let found = inspect::locate(address)?;
        let on_host = found.host_address..found.host_address.saturating_add(size);
        let is_released = |kind| kind == MemoryKind::Pinned && registration::is_released(on_host);
        let kind = found.kind.filter(|&kind| !is_released(kind));
        if size == 0 {
            let host = kind.map_or(0, |_| found.host_address);
            let empty = Place::new(kind.unwrap_or(MemoryKind::Device), found.device_address, 0);
            return Ok(Place { host, ..empty });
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
        let needs_attaching =
            kind == MemoryKind::Managed && !context.core().info.concurrent_managed_access;
        if needs_attaching && (found.start, found.size) != (address, size) {
            let detail = "this device attaches managed memory as whole allocations; borrow all of \
                          it, and slice that";
            return Err(Error::new(ErrorKind::Unsupported, detail));
        }
        let home = match kind {
            MemoryKind::Device => found.home_for(context.core())?,
            _ => 0,
        };
        let (host, pooled) = (found.host_address, found.is_pooled());
        Ok(Place { host, home, pooled, ..Place::new(kind, found.device_address, size) })
    }

    /// Pins `len` elements of pageable memory, and makes a buffer of them. If the pages are
    /// read-only, so is the buffer.
    ///
    /// `release` is called as for [`borrow`](Self::borrow), after the memory has been unpinned.
    /// Unpinning stalls every thread while kernels run, so it is put off until the device is quiet
    /// or the context is [trimmed](Context::trim).
    ///
    /// Blocks while the driver pins the pages. It waits for running kernels only if it must unpin
    /// released memory first: some of these bytes, or so much that more would be too much.
    ///
    /// # Errors
    /// [`ErrorKind::Unsupported`] without [`host_registration`](crate::DeviceInfo::host_registration).
    ///
    /// # Safety
    /// As for [`borrow`](Self::borrow).
    pub unsafe fn register(
        context: &Context,
        pointer: *mut T,
        len: usize,
        release: impl FnOnce() + Send + 'static,
    ) -> Result<Self> {
        Call::new("register memory").run(|_| {
            let (host, size) = (pointer.expose_provenance(), Self::size_of(len)?);
            if host == 0 && size > 0 || host.checked_add(size).is_none() {
                return Err(Error::invalid("the memory is NULL, or its end overflows"));
            }
            Self::check_layout(host as u64, size)?;
            if size == 0 {
                let place = Place { host, ..Place::new(MemoryKind::Pinned, host as u64, 0) };
                return Self::over_borrowed(context, place, BorrowedMemory::until(release));
            }
            monitor::start()?;
            let pool = context.pools().of(MemoryKind::Pinned)?;
            // SAFETY: the caller keeps the memory valid until the hook, which follows unpinning.
            let place = unsafe { registration::pin(pool, pointer.cast(), size) }?;
            Self::over_borrowed(context, place, BorrowedMemory::new(Undo::Registration, release))
        })
    }
}

impl<T> Buffer<T> {
    pub(crate) fn over_borrowed(
        context: &Context,
        place: Place,
        borrowed: BorrowedMemory,
    ) -> Result<Self> {
        monitor::start()?;
        let attachment = matches!(borrowed.undo, Undo::Attachment).then_some(AttachState::Unknown);
        Ok(Self::whole(Allocation::new(context, place, attachment, Backing::Borrowed(borrowed))))
    }
}

impl Buffer {
    /// A buffer with no memory, which stands for something else in declarations, such as a TensorRT
    /// execution context. Its `parts` can be sliced and ordered apart, like bytes, so with none it
    /// orders nothing. `release` is called as for [`borrow`](Self::borrow).
    pub fn opaque(
        context: &Context,
        parts: usize,
        release: impl FnOnce() + Send + 'static,
    ) -> Result<Self> {
        Call::new("create an opaque buffer").run(|_| {
            let place = Place::new(MemoryKind::Opaque, 0, Self::size_of(parts)?);
            Self::over_borrowed(context, place, BorrowedMemory::until(release))
        })
    }
}
