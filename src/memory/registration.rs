//! Pinning the user's own pages, and unpinning them when the device allows.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use super::allocation::Place;
use super::recovery::out_of_memory;
use super::{DeferredFree, MemoryKind, slab};
use crate::background::sweep::Sweep;
use crate::background::{monitor, reaper};
use crate::context::{Context, Core};
use crate::error::{Error, ErrorKind, Result};
use crate::stream::Tickets;
use crate::sync::Mutex;
use crate::wait::Wait;
use crate::{sys, thread};

/// No system's pages are larger. Some drivers will not pin one page for two ranges.
const LARGEST_PAGE: usize = 64 << 10;

/// Registered memory whose buffer is gone, and which is still pinned.
struct Released {
    end: usize,
    /// The serial number of its context.
    context: u64,
    work: Tickets,
}

/// By the host address of the first byte.
static RELEASED: Mutex<BTreeMap<usize, Released>> = Mutex::new(BTreeMap::new());

/// Pins `size` bytes at `host`, for reading only if their pages are.
///
/// # Safety
/// The memory must stay valid until it is unpinned.
pub(super) unsafe fn pin(context: &Context, host: *mut c_void, size: usize) -> Result<Place> {
    let core = context.core();
    if !core.info.host_registration {
        let detail = "this device cannot pin existing memory; allocate by purpose, or upload";
        return Err(Error::new(ErrorKind::Unsupported, detail));
    }
    let (gpu, start) = (core.enter()?, host.expose_provenance());
    core.keep_backlog_bounded(MemoryKind::Pinned);
    // The old pinning is not taken over: by now these may be other pages at the same address.
    unpin_released(start..start + size)?;
    let is = |code| move |error: &Error| error.driver_code() == Some(code);
    let register = |flags| {
        // SAFETY: the caller's promise.
        let attempt = |_| unsafe { slab::register(&gpu, host, size, flags) };
        let registered = context.with_recovery(MemoryKind::Pinned, attempt);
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
        _ => {
            let held = context.pools().of(MemoryKind::Pinned).map_or(0, |pool| pool.stats().in_use);
            out_of_memory(error, MemoryKind::Pinned, size, held)
        }
    })?;
    Ok(Place { host: start, read_only, ..Place::new(MemoryKind::Pinned, address, size) })
}

/// Unpins the memory once `work` is over and the device is quiet. `over` hears how the work ended,
/// and `unpinned` runs last, on the monitor.
pub(super) fn unpin_later(
    core: Arc<Core>,
    place: Place,
    work: Tickets,
    over: impl FnOnce(Result<()>) + Send + 'static,
    unpinned: impl FnOnce() + Send + 'static,
) {
    let Place { host, size, .. } = place;
    let deferred = DeferredFree::new(&core, MemoryKind::Pinned, size);
    let released = Released { end: host + size, context: core.serial(), work: work.clone() };
    RELEASED.lock().insert(host, released);
    let is_idle = work.is_empty();
    let hand_over = move |outcome| {
        over(outcome);
        reaper::when_quiet(&core.clone(), move || {
            let pointer = std::ptr::with_exposed_provenance_mut(host);
            // SAFETY: we registered the memory, and its work is over.
            core.release("unregister memory", |gpu| unsafe { gpu.cuMemHostUnregister(pointer) });
            let gone = RELEASED.lock().remove(&host);
            drop((gone, deferred));
            // A trim runs this job on its caller's thread, which may hold the hook's locks.
            monitor::after(Tickets::new(), move |_| unpinned());
        });
    };
    if is_idle { hand_over(Ok(())) } else { monitor::after(work, hand_over) }
}

/// Whether any of `bytes` are pinned only until the reaper gets to them.
pub(crate) fn is_released(bytes: Range<usize>) -> bool {
    context_of_released(&bytes).is_some()
}

/// Unpins now what released memory has any of `bytes`. If there is some, this blocks as the
/// driver's own unregistering does: until its work and all running kernels are done.
pub(super) fn unpin_released(bytes: Range<usize>) -> Result<()> {
    Wait::FOREVER.start().until(|| {
        context_of_released(&bytes).into_iter().for_each(reaper::run_now);
        Ok(!is_released(bytes.clone()))
    })
}

/// Unpins now all of the context's released memory whose work is over.
pub(super) fn unpin_idle(core: &Core) {
    let sweep = Sweep::of(pending_work(core));
    let is_idle = |released: &Released| {
        released.context == core.serial() && released.work.iter().all(|work| sweep.is_over(work))
    };
    let idle: Vec<Range<usize>> = (RELEASED.lock().iter())
        .filter(|(_, released)| is_idle(released))
        .map(|(&start, released)| start..released.end)
        .collect();
    for bytes in idle.into_iter().take_while(|_| thread::can_wait_for_monitor()) {
        drop(unpin_released(bytes));
    }
}

/// The work that keeps the context's released memory pinned.
pub(super) fn pending_work(core: &Core) -> Tickets {
    let released = RELEASED.lock();
    let its = released.values().filter(|released| released.context == core.serial());
    its.flat_map(|released| released.work.iter().cloned()).collect()
}

fn context_of_released(bytes: &Range<usize>) -> Option<u64> {
    let released = RELEASED.lock();
    let (_, last) = released.range(..bytes.end).next_back()?;
    (last.end > bytes.start).then_some(last.context)
}
