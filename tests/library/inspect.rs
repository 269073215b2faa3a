//! Asking who owns raw streams and pointers, in a program that uses nothing else of the library.

use std::ffi::c_void;
use std::ptr::null_mut;

use crate::guest::*;
use curail::ErrorKind::{InvalidArgument, WrongContext};
use curail::inspect::{self, Owner};
use curail::sys::*;
use curail::{Buffer, Context, Device, MemoryKind};
use curail_testing::sim::{self, on_simulator};
use curail_testing::*;

fn owner_of(stream: CUstream) -> curail::Result<Owner> {
    // SAFETY: tests never destroy their streams.
    unsafe { inspect::stream(stream) }
}

fn together(stream: CUstream, pointers: &[CUdeviceptr]) -> curail::Result<()> {
    // SAFETY: as above.
    unsafe { inspect::together(stream, pointers) }
}

/// Device, pinned and managed memory of the current context.
fn one_of_each(size: usize) -> [CUdeviceptr; 3] {
    let pinned: *mut c_void = made!(cuMemHostAlloc(size, CU_MEMHOSTALLOC_PORTABLE));
    let managed = made!(cuMemAllocManaged(size, CU_MEM_ATTACH_GLOBAL));
    [made!(cuMemAlloc_v2(size)), pinned as u64, managed]
}

#[test]
fn a_pointer_tells_its_kind_allocation_and_owner_with_no_context_current() {
    let context = &gpu().context;
    let starts = context.with_current(|| one_of_each(4096)).unwrap();
    let kinds = [MemoryKind::Device, MemoryKind::Pinned, MemoryKind::Managed];
    for (start, kind) in starts.into_iter().zip(kinds) {
        let info = inspect::pointer(start + 100).unwrap().unwrap();
        assert_eq!((info.kind, info.start, info.size), (kind, start, 4096));
        let Owner { context: owner, device, is_primary, .. } = info.owner;
        assert_eq!((owner, device, is_primary), (context.as_raw(), context.device(), true));
    }
    assert!(current().is_null());
}

#[test]
fn pageable_memory_is_nobodys_and_is_named_by_its_position() {
    let (stream, ours) = (gpu().stream(), gpu().buffer::<u8>(MemoryKind::Device, 16));
    let pageable = [0u8; 16];
    let address = pageable.as_ptr() as u64;
    assert_eq!([address, 0].map(|address| inspect::pointer(address).unwrap()), [None; 2]);
    together(stream.as_raw(), &[ours.as_raw()]).unwrap();
    let mixed = together(stream.as_raw(), &[ours.as_raw(), address]);
    assert_fails(mixed, InvalidArgument, &[&format!("pointer 1 ({address:#x})"), "pageable"]);
}

#[test]
fn a_default_stream_belongs_to_the_current_context() {
    let context = &gpu().context;
    for stream in [null_mut(), CU_STREAM_LEGACY, CU_STREAM_PER_THREAD] {
        assert_fails(owner_of(stream), InvalidArgument, &["this thread has none"]);
        let owner = context.with_current(|| owner_of(stream)).unwrap().unwrap();
        assert_eq!((owner.context, owner.is_primary), (context.as_raw(), true));
    }
}

#[test]
fn one_line_finds_a_decoders_own_context_and_activates_nothing() {
    in_own_process(|| {
        let decoders = foreign_context();
        let (stream, [surface, pinned, managed]) = (foreign_stream(), one_of_each(256));
        let before = ThreadState::now();
        let owner = owner_of(stream).unwrap();
        assert_eq!((owner.context, owner.is_primary), (decoders, false));
        together(stream, &[surface, pinned, managed]).unwrap();
        assert_eq!(ThreadState::now(), before);
        assert!(!owner.device.primary_state().unwrap().active);

        let primary: CUcontext = made!(cuDevicePrimaryCtxRetain(0));
        raw!(cuCtxSetCurrent(primary));
        let words = [
            &format!("pointer 2 ({surface:#x}) belongs to a separate context {decoders:p}")[..],
            &format!("the stream is in the primary context {primary:p} of device 0"),
        ];
        assert_fails(together(foreign_stream(), &[pinned, managed, surface]), WrongContext, &words);

        raw!(cuDevicePrimaryCtxRelease(0));
        assert!(!owner.device.primary_state().unwrap().active, "a reference was kept");
    });
}

#[test]
fn memory_of_another_gpu_is_named_with_its_device() {
    on_simulator("two-gpus", || {
        let second = Context::primary(1).unwrap();
        let pooled = Buffer::<u8>::new(&second, MemoryKind::Device, 16).unwrap();
        let [plain, ..] = second.with_current(|| one_of_each(16)).unwrap();
        for address in [pooled.as_raw(), plain] {
            let owner = inspect::pointer(address).unwrap().unwrap().owner;
            assert_eq!(owner.device, Device::get(1).unwrap());
        }
        assert_eq!(sim::count("contexts_made", 0), 0);

        let stream = gpu().stream();
        for address in [pooled.as_raw(), plain] {
            let result = together(stream.as_raw(), &[address]);
            assert_fails(result, WrongContext, &["of device 1", "of device 0"]);
        }
    });
}

#[test]
fn inspecting_a_pointer_never_makes_its_context_current() {
    sim::on_simulator("discrete", || {
        let other = curail::Context::separate(0, 0).unwrap();
        let buffer = curail::Buffer::<u8>::new(&other, MemoryKind::Pinned, 64).unwrap();
        let pushes = sim::calls(Some("cuCtxPushCurrent_v2"));
        let owner = inspect::pointer(buffer.as_raw()).unwrap().unwrap().owner;
        assert_eq!((owner.context, owner.is_primary), (other.as_raw(), false));
        assert_eq!(sim::calls(Some("cuCtxPushCurrent_v2")), pushes);
    });
}
