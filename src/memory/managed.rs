//! Managed memory: attaching where the device needs it, and prefetching where that pays.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::allocation::Allocation;
use super::{Buffer, Use};
use crate::background::stall::{Stall, has_full_queue};
use crate::call::Call;
use crate::context::{Core, Entered};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::order::{Access, HoldId, Holding, Policy, Reach, Tracking};
use crate::stream::raw::{RawStream, Shape};
use crate::stream::{LEDGER, Request, Stream, Target, Ticket, Work, is_default};
use crate::sync::Mutex;
use crate::sys::{self, CUdevice, CUdeviceptr, CUstream};
use crate::wait::{Backoff, Waiter};

/// Below this, a few page faults cost less than a prefetch.
const WORTH_PREFETCHING: usize = 256 << 10;

/// Who may touch managed memory on a device without concurrent managed access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Attachment {
    /// Only the host.
    Host,
    /// The stream that attaches it, and the host while that stream is idle.
    Stream,
    /// Every stream, and the host while the whole device is idle.
    Global,
}

/// Where managed memory can reside.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Location {
    /// In the host's memory.
    Host,
    /// On this GPU.
    Device(Device),
}

impl Location {
    fn raw(self) -> CUdevice {
        match self {
            Self::Host => sys::CU_DEVICE_CPU,
            Self::Device(device) => device.as_raw(),
        }
    }
}

/// A hint about how managed memory will be used, as for `cuMemAdvise`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Advice {
    /// It is mostly read, so each reader may keep a copy.
    ReadMostly,
    /// Undoes [`ReadMostly`](Self::ReadMostly).
    UnsetReadMostly,
    /// It should stay here.
    PreferredLocation(Location),
    /// Undoes [`PreferredLocation`](Self::PreferredLocation).
    UnsetPreferredLocation,
    /// It should always be reachable from here without a fault.
    AccessedBy(Location),
    /// Undoes [`AccessedBy`](Self::AccessedBy).
    UnsetAccessedBy(Location),
}

/// The bytes that each side has probably pulled over since the other last had them.
#[derive(Default)]
struct Residence {
    on_host: Range<usize>,
    on_device: Range<usize>,
}

/// Moves `wanted` from `from` to `to`, and returns the part that was in `from`.
fn migrate(wanted: Range<usize>, from: &mut Range<usize>, to: &mut Range<usize>) -> Range<usize> {
    let moving = wanted.start.max(from.start)..wanted.end.min(from.end);
    if moving.is_empty() {
    } else if moving.start == from.start {
        from.start = moving.end;
    } else if moving.end == from.end {
        from.end = moving.start;
    }
    *to = if Range::is_empty(to) {
        wanted
    } else {
        to.start.min(wanted.start)..to.end.max(wanted.end)
    };
    moving
}

pub(super) struct Managed {
    pub(super) needs_attaching: bool,
    /// Whether the memory is no longer as the driver made it, or the user steers it.
    pub(super) tampered: AtomicBool,
    residence: Mutex<Residence>,
}

impl Managed {
    pub(super) fn new(needs_attaching: bool) -> Self {
        Self { needs_attaching, tampered: AtomicBool::new(false), residence: Mutex::default() }
    }
}

/// Leaves managed memory as the driver makes it, and as its owner's kernels expect it.
pub(super) fn attach_globally(core: &Arc<Core>, address: CUdeviceptr) -> Result<()> {
    let gpu = core.enter()?;
    let idle = RawStream::new(core, Shape::default())?;
    // SAFETY: the stream is ours, and the address is that of a live managed allocation.
    gpu.check(unsafe {
        gpu.cuStreamAttachMemAsync(idle.handle.0, address, 0, sys::CU_MEM_ATTACH_GLOBAL)
    })?;
    // SAFETY: as above.
    gpu.check(unsafe { gpu.cuStreamSynchronize(idle.handle.0) })
}

/// Whether all of these managed bytes have been advised to stay on the host, by anyone.
pub(super) fn prefers_host(gpu: &Entered, address: CUdeviceptr, size: usize) -> bool {
    let (mut location, attribute): (CUdevice, _) =
        (0, sys::CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION);
    let value = (&raw mut location).cast();
    gpu.core.info.concurrent_managed_access
        // SAFETY: the attribute is one integer, and the driver only looks the bytes up.
        && unsafe { gpu.cuMemRangeGetAttribute(value, 4, attribute, address, size) } == sys::CUDA_SUCCESS
        && location == sys::CU_DEVICE_CPU
}

impl Allocation {
    /// Takes back the advice and attachments that an earlier buffer left on the block's `size`
    /// bytes. To free such a block instead would have to wait for a quiet device.
    pub(super) fn undo_steering(&self, size: usize) -> Result<()> {
        let (core, address) = (self.context.core(), self.place.address);
        let undo = || {
            let gpu = core.enter()?;
            // SAFETY: the bytes are of a live managed allocation.
            let advise =
                |advice, at| gpu.check(unsafe { gpu.cuMemAdvise(address, size, advice, at) });
            advise(sys::CU_MEM_ADVISE_UNSET_READ_MOSTLY, sys::CU_DEVICE_CPU)?;
            advise(sys::CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION, sys::CU_DEVICE_CPU)?;
            advise(sys::CU_MEM_ADVISE_UNSET_ACCESSED_BY, sys::CU_DEVICE_CPU)?;
            for ordinal in 0..Device::count()? {
                let device = Device::get(ordinal)?;
                if device.attribute(sys::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)? != 0 {
                    advise(sys::CU_MEM_ADVISE_UNSET_ACCESSED_BY, device.as_raw())?;
                }
            }
            attach_globally(core, address)
        };
        undo().inspect_err(|_| {
            self.managed.iter().for_each(|managed| managed.tampered.store(true, Relaxed))
        })
    }
}

impl Use<'_> {
    /// The residence of memory that the library prefetches for.
    #[inline]
    fn residence(&self) -> Option<&Mutex<Residence>> {
        let managed = self.allocation.managed.as_ref()?;
        let ours_to_move = self.size >= WORTH_PREFETCHING
            && self.tracking == Tracking::Ordered
            && self.pattern.is_none()
            && !managed.needs_attaching
            && !managed.tampered.load(Relaxed)
            && LEDGER.lock().policy(self.allocation.resource) == Policy::Automatic;
        ours_to_move.then_some(&managed.residence)
    }

    /// Before kernels: fetches what the host has touched.
    #[inline]
    pub(crate) fn prefetch_if_it_pays(&self, on: &Target) {
        if self.allocation.managed.is_some() {
            self.bring_to_device(on);
        }
    }

    fn bring_to_device(&self, on: &Target) {
        let Some(residence) = self.residence().filter(|_| on.capture.is_none()) else { return };
        let moving = {
            let Residence { on_host, on_device } = &mut *residence.lock();
            migrate(self.range(), on_host, on_device)
        };
        if moving.len() >= WORTH_PREFETCHING {
            let moving = self.part(moving.start - self.offset, moving.len());
            let to = Location::Device(on.gpu.core.device);
            moving.prefetch(on.gpu, on.stream, to).unwrap_or_else(|error| self.hint_failed(error));
        }
    }

    /// Readies mapped memory for the CPU: attaches it under `attach`, or starts to fetch it.
    pub(super) fn bring_to_host(
        &self,
        call: Call,
        attach: Option<HoldId>,
        waiter: &mut Waiter,
    ) -> Result<()> {
        let context = &self.allocation.context;
        if let Some(hold) = attach {
            waiter.until_work_is_taken(context.core())?;
            let attacher = context.attacher()?;
            let attached = attacher.attach_allocation(
                call,
                self.allocation,
                Reach::Host,
                Holding::Within(hold),
            )?;
            // There is no work to wait for, so this is no wait that a timeout should cut short.
            let mut backoff = Backoff::new();
            while !attached
                .poll()
                .inspect_err(|_| LEDGER.lock().doubt_attachment(self.allocation.resource))?
            {
                backoff.pause();
            }
        } else if let Some(residence) = self.residence() {
            let moving = {
                let Residence { on_host, on_device } = &mut *residence.lock();
                migrate(self.range(), on_device, on_host)
            };
            if moving.len() >= WORTH_PREFETCHING
                && !Stall::holds_up(context.core())
                && !has_full_queue(context.core())
            {
                let moving = Use {
                    tracking: Tracking::KeepAlive,
                    ..self.part(moving.start - self.offset, moving.len())
                };
                let started =
                    context.chores().and_then(|on| on.prefetch_bytes(call, moving, Location::Host));
                started.unwrap_or_else(|error| self.hint_failed(error));
            }
        }
        Ok(())
    }

    fn prefetch(&self, gpu: &Entered, stream: CUstream, to: Location) -> Result<()> {
        // SAFETY: the bytes are of a live managed allocation, and callers pass a live stream.
        gpu.check(unsafe { gpu.cuMemPrefetchAsync(self.address(), self.size, to.raw(), stream) })
    }

    /// The work is right without the hint, so its call does not fail.
    fn hint_failed(&self, error: Error) {
        self.allocation.context.core().report(self.blame(error.during("prefetch")));
    }

    /// The allocation's managed state, if hints mean anything to it.
    fn steerable(&self) -> Result<Option<&Managed>> {
        let Some(managed) = &self.allocation.managed else {
            let detail =
                format!("this is {:?} memory, not managed memory", self.allocation.place.kind);
            return Err(self.blame(Error::invalid(detail)));
        };
        Ok((!managed.needs_attaching).then_some(managed))
    }

    pub(crate) fn advise(&self, advice: Advice) -> Result<bool> {
        let Some(managed) = self.steerable()? else { return Ok(false) };
        let (advice, location) = match advice {
            Advice::ReadMostly => (sys::CU_MEM_ADVISE_SET_READ_MOSTLY, Location::Host),
            Advice::UnsetReadMostly => (sys::CU_MEM_ADVISE_UNSET_READ_MOSTLY, Location::Host),
            Advice::PreferredLocation(at) => (sys::CU_MEM_ADVISE_SET_PREFERRED_LOCATION, at),
            Advice::UnsetPreferredLocation => {
                (sys::CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION, Location::Host)
            }
            Advice::AccessedBy(from) => (sys::CU_MEM_ADVISE_SET_ACCESSED_BY, from),
            Advice::UnsetAccessedBy(from) => (sys::CU_MEM_ADVISE_UNSET_ACCESSED_BY, from),
        };
        let gpu = self.allocation.context.core().enter()?;
        managed.tampered.store(true, Relaxed);
        if self.size > 0 {
            // SAFETY: the bytes are of a live managed allocation.
            gpu.check(unsafe {
                gpu.cuMemAdvise(self.address(), self.size, advice, location.raw())
            })?;
        }
        Ok(true)
    }
}

impl<T> Buffer<T> {
    /// Advises the driver about this managed memory, which the library then no longer prefetches by
    /// itself. Returns `false`, having done nothing, without concurrent managed access.
    pub fn advise(&self, advice: Advice) -> Result<bool> {
        Call::new("advise").on(&self.allocation.label, |_| self.all(Access::Read).advise(advice))
    }
}

impl Stream {
    /// Starts to move managed memory to `to`, after the work that writes it. Returns `false`,
    /// having done nothing, without concurrent managed access. Does not block.
    ///
    /// Launches and maps prefetch by themselves where it pays.
    #[track_caller]
    pub fn prefetch<T>(&self, buffer: &Buffer<T>, to: Location) -> Result<bool> {
        self.call(Call::new("prefetch"), |call| {
            let moving = Use::read(buffer);
            let Some(managed) = moving.steerable()? else { return Ok(false) };
            moving.check_memory(self.core())?;
            self.prefetch_bytes(call, moving, to)?;
            let Residence { on_host, on_device } = &mut *managed.residence.lock();
            match to {
                Location::Host => migrate(moving.range(), on_device, on_host),
                Location::Device(_) => migrate(moving.range(), on_host, on_device),
            };
            Ok(true)
        })
    }

    /// Attaches all of a managed buffer's allocation, in stream order. Does not block.
    ///
    /// Under the automatic policy there is no need: the library attaches as work and maps require.
    #[track_caller]
    pub fn attach<T>(&self, buffer: &Buffer<T>, to: Attachment) -> Result<()> {
        self.call(Call::new("attach"), |call| {
            let all = Use::read(buffer);
            if let Some(managed) = all.steerable()? {
                managed.tampered.store(true, Relaxed);
            }
            all.check_memory(self.core())?;
            let reach = match to {
                Attachment::Stream if is_default(self.queue().handle.0) => {
                    return Err(Error::invalid(
                        "memory cannot be attached to a default stream; attach it globally",
                    ));
                }
                Attachment::Stream => Reach::Stream,
                Attachment::Host => Reach::Host,
                Attachment::Global => Reach::Global,
            };
            self.attach_allocation(call, &buffer.allocation, reach, Holding::No).map(drop)
        })
    }

    pub(crate) fn attach_allocation(
        &self,
        call: Call,
        allocation: &Arc<Allocation>,
        reach: Reach,
        holding: Holding,
    ) -> Result<Ticket> {
        let all = [Use::keep_alive(allocation)];
        let request = (call.to(Work::Order).using(&all))
            .uncapturable("a graph's memory is attached at each replay, by the library");
        let mut decided = false;
        let attached =
            self.submit_for_ticket(Request { attaches: Some(reach), holding, ..request }, |on| {
                decided = true;
                let flags = match on.decision.attaches {
                    Some(Reach::Host) => sys::CU_MEM_ATTACH_HOST,
                    Some(Reach::Stream) => sys::CU_MEM_ATTACH_SINGLE,
                    _ => sys::CU_MEM_ATTACH_GLOBAL,
                };
                // SAFETY: the address starts a live managed allocation, and zero means all of it.
                on.gpu.check(unsafe {
                    on.gpu.cuStreamAttachMemAsync(on.stream, allocation.place.address, 0, flags)
                })
            });
        attached.inspect_err(|error| {
            if decided || error.driver_code().is_some() {
                LEDGER.lock().doubt_attachment(allocation.resource);
            }
        })
    }

    fn prefetch_bytes(&self, call: Call, moving: Use, to: Location) -> Result<()> {
        let uses = [moving];
        let request = (call.to(Work::Prefetch { bytes: moving.size }).using(&uses))
            .uncapturable("the driver cannot capture a prefetch; prefetch before the replay");
        self.submit(request, |on| {
            if moving.size == 0 { Ok(()) } else { moving.prefetch(on.gpu, on.stream, to) }
        })
    }
}
