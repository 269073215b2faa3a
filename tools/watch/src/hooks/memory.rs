//! Allocations of every kind but managed, and their frees.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex};

use curail_analysis::trace::HostActivity;
use curail_order::Access;
use curail_protocol::{AllocationKind, StepKind};
use curail_sys::*;
use rustc_hash::FxHashMap;

use super::context::wait_for_all;
use super::managed;
use crate::call::Call;
use crate::cpu::protection::{Protection, is_plain_memory};
use crate::lookup::{current_context, is_capturing, stream_of};
use crate::model::memory::{Allocation, PitchedBytes};
use crate::model::model;
use crate::model::races::Entry;
use crate::model::streams::new_id;
use crate::process::{PAGE, ask, driver, lock};
use crate::stalls::UnderWay;
use crate::submit::{Request, submit};
use crate::{observer, probing, recorder, site, timeline};

static VIRTUAL: LazyLock<Mutex<VirtualMemory>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct VirtualMemory {
    /// What the race check knows each handle's memory as. Its mappings share it.
    resources: FxHashMap<CUmemGenericAllocationHandle, usize>,
    /// Mappings that nothing may touch yet.
    closed: Vec<Allocation>,
}

hooks! {
    cuMemAlloc_v2 => |call, it| {
        allocate(call, || it.forward(call).then(|| (*it.dptr, it.bytesize)), AllocationKind::Device).map(add)
    };
    cuMemAllocPitch_v2 => |call, it| {
        allocate(call, || it.forward(call).then(|| (*it.dptr, *it.pPitch * it.Height)), AllocationKind::Device).map(add)
    };
    // With pages of its own, even a small allocation can be guarded without harm to a neighbour.
    cuMemAllocHost_v2 | cuMemHostAlloc => |call, it| {
        let protection = protection_of_pinned(call);
        let bytesize = if protection.is_some() { whole_pages(it.bytesize) } else { it.bytesize };
        let forward = || Self { bytesize, ..it }.forward(call).then(|| (*it.pp as u64, it.bytesize));
        let pinned = allocate(call, forward, AllocationKind::Pinned);
        pinned.map(|pinned| add(Allocation { is_rounded: bytesize != it.bytesize, protection, ..pinned }))
    };
    cuMemHostRegister_v2 => |call, it| {
        let registered = allocate(call, || it.forward(call).then_some((it.p as u64, it.bytesize)), AllocationKind::Registered)?;
        let pages = registered.own_pages();
        let is_plain = it.Flags & CU_MEMHOSTREGISTER_IOMEMORY == 0 && !pages.is_empty() && is_plain_memory(&pages);
        Some(add(Allocation { protection: protection_of_pinned(call).filter(|_| is_plain), ..registered }))
    };
    cuMemGetAddressRange_v2 => |call, it| {
        (it.forward(call) && !it.psize.is_null()).then(|| size_before_rounding(it.dptr).map(|size| *it.psize = size))
    };
    cuMemFree_v2 => |call, it| free(call, it.dptr, |freed| match freed.and_then(|freed| freed.shadow) {
        Some(shadow) => Self { dptr: shadow }.forward(call) && freed.is_some_and(managed::free_stand_in),
        None => it.forward(call),
    });
    cuMemFreeHost | cuMemHostUnregister => |call, it| free(call, it.p as u64, |_| it.forward(call));

    cuMemAllocAsync | cuMemAllocFromPoolAsync => |call, it| {
        // A graph's own memory comes and goes with each of its launches, and is left unchecked.
        stream_of(call, it.hStream).filter(|stream| !is_capturing(stream)).and_then(|_| {
            let new = allocate(call, || it.forward(call).then(|| (*it.dptr, it.bytesize)), AllocationKind::StreamOrdered)?;
            let bytes = add(new).bytes.clone();
            submit(call, it.hStream, || true, |_| write_of_all(StepKind::Allocate, &bytes))
        })
    };
    cuMemFreeAsync => |call, it| {
        let freed = model().memory.find(it.dptr).cloned();
        freed.and_then(|freed| {
            freed.is_freed.store(true, Relaxed);
            let (_, op) = submit(call, it.hStream, || it.forward(call), |_| write_of_all(StepKind::Free, &freed.bytes))?;
            model().free_after(op, freed);
            Some(())
        })
    };

    cuMemMap => |call, it| {
        allocate(call, || it.forward(call).then_some((it.ptr, it.size)), AllocationKind::Virtual).map(|mapping| {
            let mut all = lock(&VIRTUAL);
            let resource = *all.resources.entry(it.handle).or_insert_with(|| new_id() as usize);
            all.closed.push(Allocation { resource, offset: it.offset as u64, ..mapping });
        })
    };
    cuMemSetAccess => |call, it| (!it.desc.is_null()).then(|| {
        let (bytes, rights) = (it.ptr..it.ptr.saturating_add(it.size as u64), std::slice::from_raw_parts(it.desc, it.count));
        let is_device = |right: &&CUmemAccessDesc| right.location.r#type == CU_MEM_LOCATION_TYPE_DEVICE;
        if rights.iter().any(|right| right.flags == CU_MEM_ACCESS_FLAGS_PROT_NONE) {
            model().memory.overlapping(&bytes).for_each(|mapping| mapping.is_freed.store(true, Relaxed));
            probing::before_free(&bytes);
        }
        it.forward(call).then(|| match rights.iter().find(is_device).filter(|right| right.flags != CU_MEM_ACCESS_FLAGS_PROT_NONE) {
            Some(right) => {
                let opened: Vec<_> = lock(&VIRTUAL).closed.extract_if(.., |mapping| bytes.contains(&mapping.bytes.start)).collect();
                opened.into_iter().for_each(|mapping| drop(add(Allocation { device: right.location.id, ..mapping })));
            }
            None => unmap(&bytes),
        })
    });
    cuMemUnmap => |_call, it| unmap(&(it.ptr..it.ptr.saturating_add(it.size as u64)));
    cuMemRelease => |_call, it| lock(&VIRTUAL).resources.remove(&it.handle);
}

/// Passes on a call that gives an address and a size, and describes the memory if it is to be checked.
///
/// What NVIDIA's libraries allocate for themselves is checked only on the device, and only by the exact
/// check. Their kernels share it through flags and unused pointers, which the fast one would misjudge.
pub(super) fn allocate(
    call: &Call,
    forward: impl FnOnce() -> Option<(u64, usize)>,
    kind: AllocationKind,
) -> Option<Allocation> {
    let start = timeline::now();
    let (address, size) = forward().filter(|&(_, size)| size > 0)?;
    timeline::note_call(call, HostActivity::Allocate, start);
    // The memory may have been someone's whose end we did not see.
    model().remove_allocations(&(address..address + size as u64));
    let is_recorded = observer::is_exact()
        && matches!(kind, AllocationKind::Device | AllocationKind::StreamOrdered);
    let context = current_context(call).filter(|_| is_recorded || !site::is_called_by_vendor())?;
    let is_cached = site::is_called_by_caching_allocator();
    Some(Allocation { is_cached, ..Allocation::new(address, size, kind, &context, call.site()) })
}

/// Adds the memory around `address` on the device, which a copy names although nobody was seen to
/// allocate it. The runtime API finds a module's variables by means that cannot be seen.
pub(super) fn adopt(call: &Call, address: u64) -> Option<Arc<Allocation>> {
    let context = current_context(call).filter(|_| !site::is_called_by_vendor())?;
    let mut size = 0;
    // SAFETY: the driver only looks the address up, and the pointers are to live locals.
    let start =
        ask(|start| unsafe { driver().cuMemGetAddressRange_v2(start, &mut size, address) })?;
    let new = Allocation::new(start, size, AllocationKind::Foreign, &context, call.site());
    let mut model = model();
    let is_new = model.memory.overlapping(&new.bytes).next().is_none();
    is_new.then(|| model.add_allocation(new))
}

pub(super) fn add(allocation: Allocation) -> Arc<Allocation> {
    model().add_allocation(allocation)
}

pub(super) fn whole_pages(size: usize) -> usize {
    size.checked_next_multiple_of(*PAGE as usize).unwrap_or(size)
}

/// The size that the program has asked for, if the allocation at `address` was made larger.
pub(super) fn size_before_rounding(address: u64) -> Option<usize> {
    let model = model();
    let bytes = &model.memory.find(address).filter(|found| found.is_rounded)?.bytes;
    Some((bytes.end - bytes.start) as usize)
}

fn protection_of_pinned(call: &Call) -> Option<Protection> {
    current_context(call).filter(|context| context.can_guard).map(|_| Protection::Rights)
}

/// Passes on a free that first waits for the GPU, unless the memory is stream-ordered.
fn free(call: &Call, address: u64, forward: impl FnOnce(Option<&Allocation>) -> bool) {
    // It is forgotten first, as another thread may get the same address at once.
    let is_start = model().memory.find(address).is_some_and(|found| found.bytes.start == address);
    let freed =
        is_start.then(|| model().remove_allocations(&(address..address + 1)).pop()).flatten();
    freed.iter().for_each(|freed| probing::before_free(&freed.bytes));
    match freed.as_deref() {
        _ if address == 0 => {}
        Some(freed) if freed.kind == AllocationKind::StreamOrdered => {}
        freed => {
            let forward = || {
                current_context(call).inspect(|context| recorder::before_blocking_call(context));
                let _free = UnderWay::free();
                forward(freed)
            };
            wait_for_all(call, |_| true, forward);
        }
    }
}

fn write_of_all(kind: StepKind, bytes: &Range<u64>) -> Request {
    let (mut request, rows) =
        (Request::new(kind), PitchedBytes::line(bytes.start, (bytes.end - bytes.start) as usize));
    model().memory.touch(&mut request.touches, rows, Access::Write);
    request
}

fn unmap(bytes: &Range<u64>) {
    lock(&VIRTUAL).closed.retain(|mapping| !bytes.contains(&mapping.bytes.start));
    let removed = model().remove_allocations(bytes);
    probing::before_free(bytes);
    let mut model = model();
    for mapping in removed {
        if !model.memory.all().any(|other| other.resource == mapping.resource) {
            model.backlog.push(Entry::Freed(mapping.resource));
        }
    }
}
