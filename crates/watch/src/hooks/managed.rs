//! Managed memory.
//!
//! Its pages cannot be protected, because the GPU would honour that and fault. So the program gets
//! pinned memory in its place. A real managed allocation, its *shadow*, takes the calls that need one,
//! so that they succeed and fail as they would have. Nothing touches the shadow.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use curail_analysis::watch::{AllocationKind, Breach, Counter, Deed};
use curail_order::Access;
use curail_sys::*;

use super::memory::{add, allocate, whole_pages, with_own_pages};
use crate::call::Call;
use crate::log;
use crate::model::jetson::{self, Attachment};
use crate::model::memory::{Allocation, Touches};
use crate::model::step::Step;
use crate::model::{is_like_jetson, model};
use crate::process::{SETTINGS, ask, driver};
use crate::submit::{Request, submit};

/// Programs allocate more managed memory than could be pinned. Beyond this, they get the real thing.
const MOST_PINNED: usize = 2 << 30;

static PINNED: AtomicUsize = AtomicUsize::new(0);

hooks! {
    cuMemAllocManaged => |call, it| {
        let real = allocate(call, || it.forward(call).then(|| (*it.dptr, it.bytesize)), AllocationKind::Managed);
        real.map(|real| *it.dptr = replace(real, it.flags))
    };
    cuStreamAttachMemAsync => |call, it| {
        let forward = || Self { dptr: shadow_of(it.dptr), ..it }.forward(call);
        submit(call, it.hStream, forward, |_| Request::new(Deed::Order)).map(|(stream, op)| {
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
        let forward = || Self { devPtr: shadow_of(it.devPtr), ..it }.forward(call);
        submit(call, it.hStream, forward, |_| Request { bytes: it.count, ..Request::new(Deed::Prefetch) })
    };
    cuMemPrefetchBatchAsync | cuMemDiscardBatchAsync | cuMemDiscardAndPrefetchBatchAsync => |call, it| {
        (!it.dptrs.is_null()).then(|| {
            let mut shadows: Vec<_> = std::slice::from_raw_parts(it.dptrs, it.count).iter().copied().map(shadow_of).collect();
            Self { dptrs: shadows.as_mut_ptr(), ..it }.forward(call)
        })
    };
    cuMemAdvise | cuMemAdvise_v2 | cuMemRangeGetAttribute | cuMemRangeGetAttributes => |call, it| {
        Self { devPtr: shadow_of(it.devPtr), ..it }.forward(call)
    };
    cuPointerGetAttribute => |call, it| it.forward(call).then(|| disguise(it.ptr, &[it.attribute], &[it.data]));
    cuPointerGetAttributes => |call, it| it.forward(call).then(|| {
        let count = it.numAttributes as usize;
        disguise(it.ptr, std::slice::from_raw_parts(it.attributes, count), std::slice::from_raw_parts(it.data, count))
    });
}

/// Adds a managed allocation to the model, and returns the address that the program is to use.
fn replace(real: Allocation, flags: u32) -> u64 {
    let (size, shadow) = ((real.bytes.end - real.bytes.start) as usize, real.bytes.start);
    let (pages, context) =
        (whole_pages(size), real.context.clone().expect("managed memory has a context"));
    // Over PCIe, the GPU's atomic operations agree with the CPU's only on real managed memory.
    let has_room = context.can_guard
        && PINNED.load(Relaxed) + pages <= MOST_PINNED
        && !super::module::has_system_atomics();
    let pin = || {
        // SAFETY: the program's call has just needed a current context, and the pointer is to a live local.
        ask(|start| unsafe {
            driver().cuMemHostAlloc(
                start,
                pages,
                CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP,
            )
        })
    };
    let allocation = match has_room.then(pin).flatten().map(|start: *mut c_void| start as u64) {
        Some(start) => {
            log::count(Counter::ManagedReplaced);
            PINNED.fetch_add(pages, Relaxed);
            // The driver's new managed memory is zero in practice, and programs rely on it.
            // SAFETY: the memory has just been allocated.
            unsafe { (start as *mut u8).write_bytes(0, size) };
            add(with_own_pages(
                Allocation { bytes: start..start + size as u64, shadow: Some(shadow), ..real },
                pages,
            ))
        }
        None => {
            log::count(Counter::ManagedUnseen);
            add(real)
        }
    };
    if is_like_jetson(&context) {
        let initial =
            if flags == CU_MEM_ATTACH_HOST { Attachment::Host } else { Attachment::Global };
        model().jetson.add(allocation.clone(), initial);
    }
    allocation.bytes.start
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

/// Makes the attributes of a stand-in say that it is managed.
///
/// # Safety
/// Each of `values` must be where the driver has stored that attribute.
unsafe fn disguise(address: u64, attributes: &[CUpointer_attribute], values: &[*mut c_void]) {
    for (&attribute, &value) in
        stand_in_at(address).iter().flat_map(|_| attributes.iter().zip(values))
    {
        // SAFETY: the caller's promise. The first is a flag of at least one byte, and the second a number.
        unsafe {
            match attribute {
                CU_POINTER_ATTRIBUTE_IS_MANAGED => value.cast::<u8>().write(1),
                CU_POINTER_ATTRIBUTE_MEMORY_TYPE => {
                    value.cast::<u32>().write_unaligned(CU_MEMORYTYPE_DEVICE)
                }
                _ => {}
            }
        }
    }
}

/// On a Jetson a prefetch fails. Here it is only reported, so that the program goes on.
fn refuse_on_jetson(call: &Call, address: u64) {
    let found =
        model().memory.find(address).cloned().filter(|found| found.kind == AllocationKind::Managed);
    if let Some(allocation) = found.filter(|_| SETTINGS.as_jetson) {
        let step = Step {
            deed: Deed::Prefetch,
            kernel: None,
            site: call.site().clone(),
            touches: Touches::new(),
        };
        jetson::report(&allocation, &step, || (step.party(None, Access::Read), Breach::Prefetched));
    }
}
