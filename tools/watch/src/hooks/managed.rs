//! Managed memory.
//!
//! `mprotect` cannot guard it, because the GPU would honour that and fault. A protection key can, where
//! the processor has them.
//!
//! `--as jetson` must guard it on any machine, and plays another device anyway. So there the program
//! gets pinned memory in its place. A real managed allocation, its *shadow*, takes the calls that need
//! one, so that they succeed and fail as they would have. Nothing touches the shadow.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use curail_order::Access;
use curail_protocol::{AllocationKind, Counter, ManagedViolation, StepKind};
use curail_sys::*;

use super::failure::within_bounds;
use super::memory::{add, allocate, size_before_rounding, whole_pages};
use crate::call::Call;
use crate::cpu::protection::Protection;
use crate::lookup::current_context;
use crate::model::jetson::{self, Attachment};
use crate::model::memory::{Allocation, PitchedBytes, Touches};
use crate::model::step::Step;
use crate::model::streams::{Context, Stream};
use crate::model::{is_like_jetson, model};
use crate::process::{SETTINGS, ask, driver};
use crate::submit::{Request, submit};
use crate::{host, log, probing};

/// Programs allocate more managed memory than could be pinned. Beyond this, they get the real thing.
const MOST_PINNED: usize = 2 << 30;

static PINNED: AtomicUsize = AtomicUsize::new(0);

hooks! {
    cuMemAllocManaged => |call, it| {
        let context = current_context(call)?;
        let protection = protection_in(&context);
        let bytesize = if protection.is_some() { whole_pages(it.bytesize) } else { it.bytesize };
        let forward = || Self { bytesize, ..it }.forward(call).then(|| (*it.dptr, it.bytesize));
        let real = allocate(call, forward, AllocationKind::Managed)?;
        let real = Allocation { is_rounded: bytesize != it.bytesize, protection, ..real };
        *it.dptr = add_managed(&context, real, it.flags);
        Some(())
    };
    cuStreamAttachMemAsync => |call, it| {
        // The length must be zero or the allocation's size, and the driver knows only the rounded one.
        let length = match size_before_rounding(it.dptr) {
            Some(size) if size == it.length => 0,
            Some(size) if whole_pages(size) == it.length => size + 1,
            _ => it.length,
        };
        let forward = || Self { dptr: shadow_of(it.dptr), length, ..it }.forward(call);
        let describe = |stream: &Arc<Stream>| {
            let restricted = model().memory.find(it.dptr).cloned().filter(|_| !stream.context.has_concurrent_managed_access);
            restricted.inspect(|allocation| probing::give_up_on(&allocation.bytes));
            Request::new(StepKind::Order)
        };
        submit(call, it.hStream, forward, describe).map(|(stream, op)| {
            let to = match it.flags {
                CU_MEM_ATTACH_HOST => Attachment::Host,
                CU_MEM_ATTACH_SINGLE => Attachment::Single(stream),
                _ => Attachment::Global,
            };
            let mut model = model();
            model.memory.find(it.dptr).cloned().map(|allocation| model.jetson.attach(&allocation, to, op))
        })
    };
    cuMemPrefetchAsync | cuMemPrefetchAsync_v2 => |call, it| {
        refuse_on_jetson(call, it.devPtr);
        let forward = || within_bounds(call, span(it.devPtr, it.count), || Self { devPtr: shadow_of(it.devPtr), ..it }.forward(call));
        submit(call, it.hStream, forward, |_| Request { bytes: it.count, ..Request::new(StepKind::Prefetch) })
    };
    cuMemPrefetchBatchAsync | cuMemDiscardBatchAsync | cuMemDiscardAndPrefetchBatchAsync => |call, it| {
        (!it.dptrs.is_null()).then(|| {
            let mut shadows: Vec<_> = std::slice::from_raw_parts(it.dptrs, it.count).iter().copied().map(shadow_of).collect();
            Self { dptrs: shadows.as_mut_ptr(), ..it }.forward(call)
        })
    };
    cuMemAdvise | cuMemAdvise_v2 | cuMemRangeGetAttribute | cuMemRangeGetAttributes => |call, it| {
        within_bounds(call, span(it.devPtr, it.count), || Self { devPtr: shadow_of(it.devPtr), ..it }.forward(call))
    };
    cuPointerGetAttribute => |call, it| it.forward(call).then(|| disguise(it.ptr, &[it.attribute], &[it.data]));
    cuPointerGetAttributes => |call, it| it.forward(call).then(|| {
        let count = it.numAttributes as usize;
        disguise(it.ptr, std::slice::from_raw_parts(it.attributes, count), std::slice::from_raw_parts(it.data, count))
    });
}

/// How real managed memory is guarded in `context`.
fn protection_in(context: &Context) -> Option<Protection> {
    match driver().is_simulator() {
        _ if is_like_jetson(context) || !context.can_guard => None,
        // The simulator's is ordinary memory.
        true => Some(Protection::Rights),
        false => Protection::by_key(),
    }
}

/// Adds a managed allocation to the model, and returns the address that the program is to use.
fn add_managed(context: &Context, real: Allocation, flags: u32) -> u64 {
    let allocation = add(if SETTINGS.as_jetson { replace(context, real) } else { real });
    if is_like_jetson(context) {
        let initial =
            if flags == CU_MEM_ATTACH_HOST { Attachment::Host } else { Attachment::Global };
        model().jetson.add(allocation.clone(), initial);
    }
    if !context.has_concurrent_managed_access {
        host::explain_drivers_faults();
    }
    allocation.bytes.start
}

/// Pinned memory that stands in for `real`, if that can be had.
fn replace(context: &Context, real: Allocation) -> Allocation {
    const FLAGS: u32 = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
    let (size, shadow) = ((real.bytes.end - real.bytes.start) as usize, Some(real.bytes.start));
    let pages = whole_pages(size);
    // SAFETY: the program's call has just needed a current context, and the pointer is to a live local.
    let pin = || ask(|start| unsafe { driver().cuMemHostAlloc(start, pages, FLAGS) });
    let has_room = context.can_guard && PINNED.load(Relaxed) + pages <= MOST_PINNED;
    let Some(start) = has_room.then(pin).flatten() else {
        log::count(Counter::ManagedUnseen);
        return real;
    };
    log::count(Counter::ManagedReplaced);
    PINNED.fetch_add(pages, Relaxed);
    // The driver's new managed memory is zero in practice, and programs rely on it.
    // SAFETY: the memory has just been allocated.
    unsafe { start.cast::<u8>().write_bytes(0, size) };
    let (bytes, protection) = (start as u64..start as u64 + size as u64, Some(Protection::Rights));
    Allocation { bytes, shadow, is_rounded: pages != size, protection, ..real }
}

/// Frees the pinned memory of a managed allocation whose shadow has been freed.
pub(super) fn free_stand_in(freed: &Allocation) -> bool {
    PINNED.fetch_sub(whole_pages((freed.bytes.end - freed.bytes.start) as usize), Relaxed);
    // SAFETY: the memory is ours, and the program has freed it.
    unsafe { driver().cuMemFreeHost(freed.bytes.start as *mut c_void) };
    true
}

pub(super) fn has_stand_ins() -> bool {
    PINNED.load(Relaxed) > 0
}

fn stand_in_at(address: u64) -> Option<Arc<Allocation>> {
    has_stand_ins()
        .then(|| model().memory.find(address).filter(|found| found.shadow.is_some()).cloned())?
}

fn shadow_of(address: u64) -> u64 {
    stand_in_at(address)
        .and_then(|found| Some(found.shadow? + (address - found.bytes.start)))
        .unwrap_or(address)
}

/// Makes the attributes of an allocation that we have rounded or replaced those of the program's own.
///
/// # Safety
/// Each of `values` must be where the driver has stored that attribute.
unsafe fn disguise(address: u64, attributes: &[CUpointer_attribute], values: &[*mut c_void]) {
    let (is_stand_in, size) = (stand_in_at(address).is_some(), size_before_rounding(address));
    for (&attribute, &value) in attributes.iter().zip(values) {
        // SAFETY: the caller's promise. They are a flag of at least one byte, a number and a size.
        unsafe {
            match (attribute, size) {
                (CU_POINTER_ATTRIBUTE_IS_MANAGED, _) if is_stand_in => value.cast::<u8>().write(1),
                (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, _) if is_stand_in => {
                    value.cast::<u32>().write_unaligned(CU_MEMORYTYPE_DEVICE)
                }
                (CU_POINTER_ATTRIBUTE_RANGE_SIZE, Some(size)) => {
                    value.cast::<usize>().write_unaligned(size)
                }
                _ => {}
            }
        }
    }
}

fn span(address: u64, size: usize) -> [Range<u64>; 1] {
    [PitchedBytes::line(address, size).span()]
}

/// On a Jetson a prefetch fails. Here it is only reported, so that the program goes on.
fn refuse_on_jetson(call: &Call, address: u64) {
    let found =
        model().memory.find(address).cloned().filter(|found| found.kind == AllocationKind::Managed);
    if let Some(allocation) = found.filter(|_| SETTINGS.as_jetson) {
        let step = Step::new(StepKind::Prefetch, call.site().clone(), Touches::new());
        jetson::report(&step, Some(allocation.made.id), || {
            (allocation.describe(), step.accessor(None, Access::Read), ManagedViolation::Prefetched)
        });
    }
}
