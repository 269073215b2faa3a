//! Pinning the user's own pages, and unpinning them when the device allows.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use curail_order::ResourceId;

use super::place::Place;
use super::pool::Pool;
use super::recovery::{out_of_memory, with_recovery};
use super::slab;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::sync::Mutex;
use crate::base::wait::{Backoff, Wait, poll_until};
use crate::driver::backlog::DeferredFree;
use crate::driver::context::ContextCore;
use crate::driver::memory_kind::MemoryKind;
use crate::driver::reaper::{CleanUp, JobOwner};
use crate::driver::sys;
use crate::schedule::backend::Fences;
use crate::schedule::deferred::keep_backlog_bounded;
use crate::schedule::poll::PolledWork;
use crate::schedule::stall::Stall;
use crate::schedule::{deferred, loans, monitor};

/// No system's pages are larger. Some drivers will not pin one page for two ranges.
const LARGEST_PAGE: usize = 64 << 10;

/// Registered memory whose buffer is gone, and which is still pinned.
struct Released {
    end: usize,
    owner: JobOwner,
    work: Fences,
    /// Queues the unpinning. Whoever first sees that the work is over takes it. That cannot be left
    /// to the monitor, which may be in a hook that waits for the thread that needs the memory.
    queue_unpinning: Arc<Mutex<Option<CleanUp>>>,
}

/// By the host address of the first byte.
static RELEASED: Mutex<BTreeMap<usize, Released>> = Mutex::new(BTreeMap::new());

/// For each [`KeptByLoans`]: the resource that has the loans, and the host addresses that they keep pinned.
static KEPT_BY_LOANS: Mutex<BTreeMap<u64, (ResourceId, Range<usize>)>> =
    Mutex::new(BTreeMap::new());

/// Says that the [`loans`] of a destroyed buffer keep registered memory pinned, until it is dropped.
pub(crate) struct KeptByLoans {
    /// The buffer's. Its resource id will not do, because the next buffer may get that before this is dropped.
    serial: u64,
}

impl KeptByLoans {
    pub(crate) fn new(serial: u64, resource: ResourceId, registered: Place) -> Self {
        let pinned = registered.host..registered.host + registered.size;
        KEPT_BY_LOANS.lock().insert(serial, (resource, pinned));
        Self { serial }
    }
}

impl Drop for KeptByLoans {
    fn drop(&mut self) {
        KEPT_BY_LOANS.lock().remove(&self.serial);
    }
}

/// Pins `size` bytes at `host`, for reading only if their pages are. `pool` is the pinned
/// pool of the context to pin them in.
///
/// # Safety
/// The memory must stay valid until it is unpinned.
pub(crate) unsafe fn pin(pool: &Pool, host: *mut c_void, size: usize) -> Result<Place> {
    let core = &pool.core;
    if !core.info.host_registration {
        let detail = "this device cannot pin existing memory; allocate by purpose, or upload";
        return Err(Error::new(ErrorKind::Unsupported, detail));
    }
    let (gpu, start) = (core.enter()?, host.expose_provenance());
    keep_backlog_bounded(core, MemoryKind::Pinned);
    // The old pinning is not taken over: by now these may be other pages at the same address.
    unpin_released(start..start + size)?;
    let is = |code| move |error: &Error| error.driver_code() == Some(code);
    let register = |flags| {
        // SAFETY: the caller's promise.
        let attempt = |_| unsafe { slab::register(&gpu, host, size, flags) };
        let registered = with_recovery(core, MemoryKind::Pinned, attempt);
        if !registered.as_ref().is_err_and(is(sys::CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)) {
            return registered;
        }
        let pages = start & !(LARGEST_PAGE - 1)..(start + size).saturating_add(LARGEST_PAGE);
        unpin_released(pages).and_then(|()| attempt(false))
    };

    let mut registered = register(0).map(|address| (address, false));
    let refusals = [sys::CUDA_ERROR_INVALID_VALUE, sys::CUDA_ERROR_OPERATING_SYSTEM];
    let is_refused = |error: &Error| refusals.into_iter().any(|code| is(code)(error));
    let attribute = sys::CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED;
    if registered.as_ref().is_err_and(is_refused)
        && core.device.attribute(attribute).is_ok_and(|has| has != 0)
    {
        registered = register(sys::CU_MEMHOSTREGISTER_READ_ONLY).map(|address| (address, true));
    }
    let (address, read_only) = registered.map_err(|error| match error.kind() {
        kind if is_refused(&error) => error.because(
            kind,
            "the driver cannot pin these pages: they are not mapped, are CUDA's own, or are \
             read-only on a device that cannot pin such; upload from them instead",
        ),
        _ => out_of_memory(error, MemoryKind::Pinned, size, pool.stats().in_use),
    })?;
    Ok(Place { host: start, read_only, ..Place::new(MemoryKind::Pinned, address, size) })
}

/// Unpins the memory once `work` is over and the device is quiet. Then the monitor calls `unpinned`.
pub(crate) fn unpin_later(
    core: Arc<ContextCore>,
    place: Place,
    work: Fences,
    unpinned: impl FnOnce() + Send + 'static,
) {
    let (Place { host, size, .. }, owner) = (place, core.job_owner());
    let counted = DeferredFree::new(&core, MemoryKind::Pinned, size);
    let unpin = move || {
        // SAFETY: we registered the memory, and its work is over.
        unsafe { unregister(&core, host) };
        let gone = RELEASED.lock().remove(&host);
        drop((gone, counted));
        // A trim runs this job on its caller's thread, which may hold the hook's locks.
        monitor::after(Fences::new(), move |_| unpinned());
    };
    let queue: CleanUp = Box::new(move || deferred::when_quiet(owner, unpin));
    let queue = Arc::new(Mutex::new(Some(queue)));
    let released =
        Released { end: host + size, owner, work: work.clone(), queue_unpinning: queue.clone() };
    RELEASED.lock().insert(host, released);
    if work.is_empty() { run_once(&queue) } else { monitor::after(work, move |_| run_once(&queue)) }
}

/// Waits for `work`, and unpins the memory. The driver makes that wait for running kernels too.
pub(crate) fn unpin_now(core: &ContextCore, place: Place, work: Fences) {
    poll_until(|| PolledWork::of(work.clone()).is_idle());
    let _stall = Stall::begin();
    // SAFETY: we registered the memory, and its work is over.
    unsafe { unregister(core, place.host) };
}

/// # Safety
/// `host` must be the start of memory that we have registered, and that no work is using.
unsafe fn unregister(core: &ContextCore, host: usize) {
    let pointer = std::ptr::with_exposed_provenance_mut(host);
    // SAFETY: the caller's promise.
    core.release("unregister memory", |gpu| unsafe { gpu.cuMemHostUnregister(pointer) });
}

fn run_once(step: &Mutex<Option<CleanUp>>) {
    step.lock().take().into_iter().for_each(|step| step());
}

/// Whether any of `bytes` are pinned only until the reaper gets to them.
pub(crate) fn is_released(bytes: Range<usize>) -> bool {
    owner_of_released(&bytes).is_some()
}

/// Unpins now what released memory has any of `bytes`. If there is some, this blocks as the
/// driver's own unregistering does: until its work and all running kernels are done.
fn unpin_released(bytes: Range<usize>) -> Result<()> {
    release_kept_by_loans(&bytes)?;
    Wait::FOREVER.start().until(|| {
        if let Some(owner) = owner_of_released(&bytes) {
            release_idle(|other| other == owner);
            deferred::run_now(|other| other == owner);
        }
        Ok(!is_released(bytes.clone()))
    })
}

/// Ends the loans that keep any of `bytes` pinned, and returns when that memory counts as released.
fn release_kept_by_loans(bytes: &Range<usize>) -> Result<()> {
    let mut backoff = Backoff::new();
    while let Some(resource) = kept_by_loans(bytes) {
        loans::end_all_of(resource)?;
        // Another thread may have ended the loans first, and still be releasing their buffer.
        backoff.pause();
    }
    Ok(())
}

/// The resource of a destroyed buffer whose loans keep any of `bytes` pinned.
pub(crate) fn kept_by_loans(bytes: &Range<usize>) -> Option<ResourceId> {
    let overlaps = |kept: &Range<usize>| kept.start < bytes.end && bytes.start < kept.end;
    KEPT_BY_LOANS.lock().values().find(|(_, pinned)| overlaps(pinned)).map(|kept| kept.0)
}

/// Queues the unpinning of all released memory whose work is over, in the `wanted` contexts.
pub(super) fn release_idle(wanted: impl Fn(JobOwner) -> bool) {
    let polled = PolledWork::of(pending_work(&wanted));
    let is_idle = |released: &&Released| {
        wanted(released.owner) && released.work.iter().all(|work| polled.is_over(work))
    };
    let idle: Vec<_> =
        RELEASED.lock().values().filter(is_idle).map(|idle| idle.queue_unpinning.clone()).collect();
    idle.iter().for_each(|queue| run_once(queue));
}

/// The work that keeps released memory pinned, in the `wanted` contexts.
pub(super) fn pending_work(wanted: impl Fn(JobOwner) -> bool) -> Fences {
    let released = RELEASED.lock();
    let theirs = released.values().filter(|released| wanted(released.owner));
    theirs.flat_map(|released| released.work.iter().cloned()).collect()
}

fn owner_of_released(bytes: &Range<usize>) -> Option<JobOwner> {
    let released = RELEASED.lock();
    let (_, last) = released.range(..bytes.end).next_back()?;
    (last.end > bytes.start).then_some(last.owner)
}
