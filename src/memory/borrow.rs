//! Buffers over memory, or other things, that belong to someone else.

use std::sync::Arc;

use bytemuck::Pod;

use super::allocation::{Allocation, Backing, Place};
use super::{Buffer, MemoryKind, ReleaseHook, slab};
use crate::background::{monitor, reaper};
use crate::call::Call;
use crate::context::{Context, Core, Current};
use crate::error::{Error, ErrorKind, Result};
use crate::inspect;
use crate::label::Label;
use crate::order::Attachment;
use crate::stream::Tickets;
use crate::stream::raw::{RawStream, Shape};
use crate::sys::{self, CUdeviceptr};
use crate::thread::{Guest, run_guest};

/// What must be undone before the owner has its memory back.
#[derive(Clone, Copy)]
enum Undo {
    Nothing,
    Registration,
    Attachment,
}

pub(super) struct Loan {
    undo: Undo,
    hook: ReleaseHook,
}

impl Loan {
    pub(super) fn end(self, core: &Arc<Core>, place: Place, uses: Tickets, label: Label) {
        let core = core.clone();
        monitor::after(uses, move |outcome| {
            let report = |core: &Core, error: Error| {
                core.report(error.during("finish the work on a released buffer").on(label.get()));
            };
            if let Err(error) = outcome {
                report(&core, error);
            }
            match self.undo {
                Undo::Nothing => self.call_hook(&core),
                Undo::Attachment => {
                    attach_globally(&core, place.address).unwrap_or_else(|e| report(&core, e));
                    self.call_hook(&core);
                }
                Undo::Registration => reaper::when_quiet(&core.clone(), move || {
                    let host = std::ptr::with_exposed_provenance_mut(place.host);
                    // SAFETY: we registered the memory, and its work is over.
                    core.release("unregister memory", |gpu| unsafe {
                        gpu.cuMemHostUnregister(host)
                    });
                    // A trim runs this job on its caller's thread, which may hold the hook's locks.
                    monitor::after(Tickets::new(), move |_| self.call_hook(&core));
                }),
            }
        });
    }

    fn call_hook(self, core: &Core) {
        let _current = Current::new(core);
        run_guest(Guest::Callback, self.hook);
    }
}

/// Leaves managed memory as its owner's kernels expect it.
fn attach_globally(core: &Arc<Core>, address: CUdeviceptr) -> Result<()> {
    let gpu = core.enter()?;
    let idle = RawStream::new(core, Shape::default())?;
    // SAFETY: the stream is ours, and the address is that of a live managed allocation.
    gpu.check(unsafe {
        gpu.cuStreamAttachMemAsync(idle.handle.0, address, 0, sys::CU_MEM_ATTACH_GLOBAL)
    })?;
    // SAFETY: as above.
    gpu.check(unsafe { gpu.cuStreamSynchronize(idle.handle.0) })
}

impl<T: Pod> Buffer<T> {
    /// A buffer over `len` elements of someone else's device, pinned or managed memory, such as a
    /// decoder's surface or a PyTorch tensor. Does not block.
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
            let size = Self::size_of(len)?;
            Self::check_layout(address, size)?;
            let _gpu = context.core().enter()?;
            let found = inspect::locate(address)?;
            let Some(kind) = found.kind else {
                return Err(Error::invalid(format!(
                    "{address:#x} is not device, pinned or managed memory; register ordinary \
                     memory, or upload it"
                )));
            };
            if !found.holds(address, size) {
                return Err(Error::invalid(format!(
                    "{size} bytes at {address:#x} run past the end of their allocation, which has \
                     {} bytes at {:#x}",
                    found.size, found.start
                )));
            }
            let needs_attaching = kind == MemoryKind::Managed && !context.core().info.concurrent_managed_access;
            if needs_attaching && (found.start, found.size) != (address, size) {
                let detail = "this device attaches managed memory as whole allocations; borrow all of it, and slice that";
                return Err(Error::new(ErrorKind::Unsupported, detail));
            }
            let home = match kind {
                MemoryKind::Device => found.home_for(context)?,
                _ => 0,
            };
            let place = Place { kind, address: found.device_address, host: found.host_address, size, home };
            let undo = if needs_attaching { Undo::Attachment } else { Undo::Nothing };
            Self::lent(context, place, Loan { undo, hook: Box::new(release) })
        })
    }

    /// Pins `len` elements of ordinary memory, and makes a buffer of them. Blocks while the driver
    /// pins the pages, but not for GPU work.
    ///
    /// `release` is called as for [`borrow`](Self::borrow), after the memory has been unpinned.
    /// Unpinning stalls every thread while kernels run, so it is put off until the device is quiet
    /// or the context is [trimmed](Context::trim).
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
            if host == 0 || size == 0 || host.checked_add(size).is_none() {
                return Err(Error::invalid("the memory is NULL or empty, or its end overflows"));
            }
            Self::check_layout(host as u64, size)?;
            if !context.core().info.host_registration {
                let detail =
                    "this device cannot pin existing memory; allocate by purpose, or upload";
                return Err(Error::new(ErrorKind::Unsupported, detail));
            }
            monitor::start()?;
            // SAFETY: the caller keeps the memory valid until the hook, which follows unpinning.
            let address =
                unsafe { slab::register(&context.core().enter()?, pointer.cast(), size) }?;
            let place = Place { kind: MemoryKind::Pinned, address, host, size, home: 0 };
            Self::lent(context, place, Loan { undo: Undo::Registration, hook: Box::new(release) })
        })
    }

    fn lent(context: &Context, place: Place, loan: Loan) -> Result<Self> {
        monitor::start()?;
        let attachment = matches!(loan.undo, Undo::Attachment).then_some(Attachment::Unknown);
        Ok(Self::whole(Allocation::new(context, place, attachment, Backing::Lent(loan))))
    }
}

impl Buffer {
    /// A buffer with no memory, which stands for something else in declarations: an array, a
    /// texture, a TensorRT execution context. Its `parts` can be sliced and ordered apart, like
    /// bytes. `release` is called as for [`borrow`](Self::borrow).
    pub fn opaque(
        context: &Context,
        parts: usize,
        release: impl FnOnce() + Send + 'static,
    ) -> Result<Self> {
        Call::new("create an opaque buffer").run(|_| {
            if parts == 0 {
                return Err(Error::invalid(
                    "with no parts it would order nothing; give it at least one",
                ));
            }
            let size = Self::size_of(parts)?;
            let place = Place { kind: MemoryKind::Opaque, address: 0, host: 0, size, home: 0 };
            Self::lent(context, place, Loan { undo: Undo::Nothing, hook: Box::new(release) })
        })
    }
}
