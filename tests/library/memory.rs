//! Allocating, releasing, pooling and borrowing memory.

use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::time::Duration;

use curail::MemoryKind::{Device, Managed, Pinned, WriteCombined};
use curail::{Buffer, Context, ErrorKind, MemoryKind, PoolStats, Purpose, Rect, Stream, Wait, sys};
use curail_testing::order::*;
use curail_testing::sim::{self, on_simulator};
use curail_testing::*;

const KINDS: [MemoryKind; 4] = [Device, Pinned, WriteCombined, Managed];
const MIB: usize = 1 << 20;

fn stats(kind: MemoryKind) -> PoolStats {
    gpu().context.pool_stats(kind).unwrap()
}

fn bytes(kind: MemoryKind, size: usize) -> Buffer {
    gpu().buffer(kind, size)
}

fn settle(kind: MemoryKind) {
    eventually("pending releases end", || stats(kind).pending == 0);
}

/// A release hook that tells whether the context was current, and a CUDA call legal.
fn hook() -> (impl FnOnce() + Send, Receiver<bool>) {
    let (sender, receiver) = channel();
    let hook = move || {
        let (driver, mut current) = (sys::driver().unwrap(), std::ptr::null_mut());
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to live locals.
        let results = unsafe {
            [driver.cuCtxGetCurrent(&mut current), driver.cuMemGetInfo_v2(&mut free, &mut total)]
        };
        sender.send(results == [0; 2] && current == gpu().context.as_raw()).unwrap();
    };
    (hook, receiver)
}

/// Releases `buffer` with a fill of sevens in flight, and follows its hook.
fn check_hook_follows_last_use(buffer: Buffer<u32>, called: Receiver<bool>) {
    let stream = gpu().stream();
    let gate = gpu().gate(&stream);
    stream.fill(&buffer, 7).unwrap();
    drop(buffer);
    assert_held_up(&stream);
    assert_eq!(called.try_recv(), Err(TryRecvError::Empty));
    drop(gate);
    assert_eq!(called.recv_timeout(PATIENCE), Ok(true));
    assert!(stream.query().unwrap());
}

#[test]
fn releasing_in_flight_returns_at_once_and_the_memory_is_not_reused_early() {
    let stream = gpu().stream();
    for kind in KINDS {
        let [source, spare, result] = [kind, kind, Pinned].map(|kind| bytes(kind, 5000));
        stream.fill(&source, 7).unwrap();
        spare.synchronize(curail::Access::Write, PATIENCE).unwrap();
        drop(spare);
        let gate = gpu().gate(&stream);
        stream.copy(&result, &source).unwrap();
        let address = source.as_raw();
        drop(source);
        assert_ne!(bytes(kind, 5000).as_raw(), address, "{kind:?}");
        assert_held_up(&stream);
        drop(gate);
        assert_eq!(*result.map(PATIENCE).unwrap(), [7; 5000], "{kind:?}");
    }
}

#[test]
fn new_buffers_are_zero_also_when_their_memory_is_reused() {
    let stream = gpu().stream();
    for kind in KINDS {
        let mut addresses = Vec::new();
        for _ in 0..3 {
            let buffer = bytes(kind, 100_000);
            assert!(download(&stream, &buffer).iter().all(|&byte| byte == 0), "{kind:?}");
            stream.fill(&buffer, 0xff).unwrap();
            stream.synchronize(PATIENCE).unwrap();
            addresses.push(buffer.as_raw());
        }
        assert_eq!(addresses[1], addresses[2], "{kind:?} memory was not reused");
    }
}

#[test]
fn statistics_follow_a_block_through_use_flight_cache_cap_and_trim() {
    in_own_process(|| {
        let (context, stream) = (&gpu().context, gpu().stream());
        let sizes = |kind| (stats(kind).in_use, stats(kind).pending, stats(kind).cached);
        for kind in [Device, WriteCombined, Managed] {
            let buffer = bytes(kind, MIB);
            assert_eq!((sizes(kind), stats(kind).misses), ((MIB, 0, 0), 1), "{kind:?}");
            let gate = gpu().gate(&stream);
            stream.fill(&buffer, 1).unwrap();
            drop(buffer);
            assert_eq!(sizes(kind), (0, MIB, 0));
            drop(gate);
            eventually("the block is cached", || sizes(kind) == (0, 0, MIB));

            drop([0; 4].map(|_| bytes(kind, MIB)));
            settle(kind);
            assert_eq!((stats(kind).cached, stats(kind).hits, stats(kind).misses), (4 * MIB, 1, 4));
            context.set_pool_cap(kind, 2 * MIB).unwrap();
            eventually("the pool keeps to its cap", || stats(kind).cached == 2 * MIB);
            context.trim().unwrap();
            assert_eq!((sizes(kind), stats(kind).cap), ((0, 0, 0), 2 * MIB));
        }
        assert_eq!(stats(Device).stream_ordered, context.device().info().unwrap().memory_pools);
        assert_fails(context.pool_stats(MemoryKind::Opaque), ErrorKind::InvalidArgument, &[]);
        assert!(context.take_error().is_none());
    });
}

#[test]
fn large_blocks_waste_at_most_an_eighth_and_trim_gives_all_back() {
    on_simulator("discrete", || {
        for (kind, what) in
            [(Device, "device_bytes"), (Pinned, "pinned_bytes"), (Managed, "device_bytes")]
        {
            for size in [100_001, MIB + 1, 3 * MIB - 1, 4 * MIB + 1] {
                let buffer = bytes(kind, size);
                let taken = sim::count(what, 0) as usize;
                assert!((size..=size + size / 8).contains(&taken), "{size} took {taken}");
                drop(buffer);
                settle(kind);
                gpu().context.trim().unwrap();
                assert_eq!(sim::count(what, 0), 0);
            }
        }
    });
}

#[test]
fn trim_spares_live_buffers_that_share_a_slab_with_free_ones() {
    on_simulator("discrete", || {
        let stream = gpu().stream();
        let [kept, released] = [0; 2].map(|_| bytes(Device, 100));
        stream.fill(&kept, 5).unwrap();
        drop(released);
        settle(Device);
        gpu().context.trim().unwrap();
        assert_eq!(download(&stream, &kept), [5; 100]);
    });
}

#[test]
fn allocating_for_each_message_calls_no_allocator_of_the_drivers_once_warm() {
    on_simulator("discrete", || {
        let (busy, stream) = (gpu().stream(), gpu().stream());
        let _gate = gpu().gate(&busy);
        let message = || {
            let [host, device] = [Pinned, Device].map(|kind| bytes(kind, 200_000));
            stream.copy(&device, &host).unwrap();
            drop((host, device));
            assert_overtakes(&stream, &busy);
        };
        let calls = || {
            ["cuMemHostAlloc", "cuMemAlloc_v2", "cuMemFreeHost", "cuMemFreeAsync"]
                .map(|function| sim::calls(Some(function)))
        };
        message();
        let warm = calls();
        (0..20).for_each(|_| message());
        assert_eq!(calls(), warm);
    });
}

#[test]
fn a_blocking_free_is_put_off_until_the_device_is_quiet() {
    on_simulator("discrete", || {
        let stream = gpu().stream();
        gpu().context.set_pool_cap(WriteCombined, 0).unwrap();
        let gate = gpu().gate(&stream);
        drop(bytes(WriteCombined, MIB));
        assert_held_up(&stream);
        assert_eq!(sim::calls(Some("cuMemFreeHost")), 0);
        drop(gate);
        eventually("the free", || sim::calls(Some("cuMemFreeHost")) == 1);
    });
}

#[test]
fn out_of_memory_first_reclaims_cached_and_pending_blocks() {
    for profile in ["discrete", "jetson-nano"] {
        on_simulator(profile, || {
            let stream = gpu().stream();
            for (kind, what) in [(Device, "device_bytes"), (Pinned, "pinned_bytes")] {
                sim::limit(what, 8 * MIB as u64);
                let [cached, pending] = [0; 2].map(|_| bytes(kind, 3 * MIB));
                gpu().spin(&stream, Duration::from_millis(50));
                stream.fill(&pending, 1).unwrap();
                drop((cached, pending));
                let large = bytes(kind, 7 * MIB);
                let refused = Buffer::<u8>::new(&gpu().context, kind, 2 * MIB);
                assert_fails(refused, ErrorKind::OutOfMemory, &["2097152", "7340032"]);
                drop(large);
                bytes(kind, 2 * MIB);
            }
        });
    }
}

#[test]
fn allocation_works_without_the_drivers_pools() {
    in_own_process_with(&[("CURAIL_DRIVER", "sim"), ("CURAIL_SIM_POOLS", "0")], || {
        assert_eq!(download(&gpu().stream(), &bytes(Device, 100)), [0; 100]);
        assert!(!stats(Device).stream_ordered);
        assert_eq!(sim::calls(Some("cuMemPoolCreate")), 0);
    });
}

#[test]
fn impossible_sizes_are_errors_and_an_empty_buffer_works() {
    let context = &gpu().context;
    let overflows = Buffer::<u32>::new(context, Device, usize::MAX / 2);
    assert_fails(overflows, ErrorKind::InvalidArgument, &["overflows"]);
    let overflows = Buffer::<u8>::pitched(context, Device, usize::MAX, 2);
    assert_fails(overflows, ErrorKind::InvalidArgument, &["overflows"]);
    let stream = gpu().stream();
    for kind in KINDS {
        let empty = bytes(kind, 0);
        stream.fill(&empty, 1).unwrap();
        stream.copy(&empty, &bytes(Pinned, 0)).unwrap();
        assert!(empty.is_empty() && download(&stream, &empty).is_empty());
    }
}

#[test]
fn registered_memory_is_the_owners_again_after_its_last_use() {
    in_own_process(|| {
        let (context, mut memory) = (&gpu().context, vec![0u32; 50_000]);
        let (hook, called) = hook();
        // SAFETY: the memory is left alone until the hook has run.
        let buffer = unsafe { Buffer::register(context, memory.as_mut_ptr(), memory.len(), hook) };
        if !context.device().info().unwrap().host_registration {
            return assert_fails(buffer, ErrorKind::Unsupported, &["pin"]);
        }
        check_hook_follows_last_use(buffer.unwrap(), called);
        assert!(memory.iter().all(|&value| value == 7));
        // SAFETY: it is refused, as the memory is no longer pinned.
        let pageable = unsafe { Buffer::<u32>::borrow(context, memory.as_ptr() as u64, 1, || ()) };
        assert_fails(pageable, ErrorKind::InvalidArgument, &["register"]);
    });
}

#[test]
fn a_borrowed_pointers_hook_runs_after_its_last_use_where_cuda_calls_are_legal() {
    in_own_process(|| {
        let (context, driver) = (&gpu().context, sys::driver().unwrap());
        let (mut device, mut managed, mut pinned) = (0, 0, std::ptr::null_mut());
        // SAFETY: the pointers are to live locals.
        let allocate = || unsafe {
            [
                driver.cuMemAlloc_v2(&mut device, 4096),
                driver.cuMemAllocManaged(&mut managed, 4096, sys::CU_MEM_ATTACH_GLOBAL),
                driver.cuMemHostAlloc(&mut pinned, 4096, sys::CU_MEMHOSTALLOC_DEVICEMAP),
            ]
        };
        assert_eq!(context.with_current(allocate).unwrap(), [0; 3]);
        for (kind, address) in [(Device, device), (Managed, managed), (Pinned, pinned as u64)] {
            // SAFETY: the memory is never freed, and is written before it is read.
            let borrow = |len, hook| unsafe { Buffer::<u32>::borrow(context, address, len, hook) };
            let (never, uncalled) = hook();
            assert_fails(borrow(1 << 28, never), ErrorKind::InvalidArgument, &["past the end"]);
            assert_eq!(uncalled.try_recv(), Err(TryRecvError::Disconnected));

            let (first, called) = hook();
            let buffer = borrow(1024, first).unwrap();
            assert_eq!((buffer.kind(), buffer.as_raw()), (kind, address));
            check_hook_follows_last_use(buffer, called);

            let (second, called) = hook();
            assert_eq!(download(&gpu().stream(), &borrow(1024, second).unwrap()), [7; 1024]);
            assert_eq!(called.recv_timeout(PATIENCE), Ok(true));
        }
    });
}

#[test]
fn copies_work_between_any_two_kinds_of_memory_and_do_not_block() {
    let stream = gpu().stream();
    for (seed, (from, to)) in (0..).zip(KINDS.into_iter().flat_map(|a| KINDS.map(|b| (a, b)))) {
        let (data, source, target) = (pattern(3001, seed), bytes(from, 3001), bytes(to, 3001));
        stream.upload(&source, &data).unwrap();
        let gate = gpu().gate(&stream);
        stream.copy(&target, &source).unwrap();
        assert!(!stream.query().unwrap(), "{from:?} to {to:?} waited for the gate");
        drop(gate);
        assert!(download(&stream, &target) == data, "{from:?} to {to:?}");
    }
}

#[test]
fn pitched_rows_are_aligned_and_2d_copies_leave_their_padding_alone() {
    let (context, stream) = (&gpu().context, gpu().stream());
    let alignment = context.device().attribute(sys::CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT).unwrap();
    let (width, rows) = (101, 7);
    let pixels: Vec<[u8; 3]> = bytemuck::cast_slice(&pattern(width * rows * 3, 1)).to_vec();
    for (from, to) in [(Pinned, Device), (Device, Managed), (Managed, Pinned), (Pinned, Pinned)] {
        let (image, pitch) = Buffer::<[u8; 3]>::pitched(context, to, width, rows).unwrap();
        assert!(pitch >= width && (pitch * 3).is_multiple_of(alignment as usize));
        assert!(image.as_raw().is_multiple_of(alignment as u64), "{to:?}");
        let packed = gpu().buffer(from, pixels.len());
        stream.upload(&packed, &pixels).unwrap();
        let rect = Rect { width, rows, target_pitch: pitch, source_pitch: width };
        stream.copy_2d(&image, &packed, rect).unwrap();
        for (row, wanted) in download(&stream, &image).chunks(pitch).zip(pixels.chunks(width)) {
            assert!(row[..width] == *wanted && row[width..].iter().all(|&pad| pad == [0; 3]));
        }
        let too_tall = stream.copy_2d(&image, &packed, Rect { rows: rows + 1, ..rect });
        assert_fails(too_tall, ErrorKind::InvalidArgument, &["do not fit"]);
    }
}

#[test]
fn copies_between_devices_are_ordered_against_the_work_on_both() {
    on_simulator("two-gpus", || {
        let far = Gpu::new(Context::primary(1).unwrap());
        let (here, there) = (gpu().stream(), far.stream());
        let (x, y) = (gpu().buffer::<u32>(Device, 64), far.buffer::<u32>(Device, 64));
        for _ in 0..10 {
            gpu().add(&here, &x, &x, 1).unwrap();
            there.copy(&y, &x).unwrap();
            far.add(&there, &y, &y, 10).unwrap();
            here.copy(&x, &y).unwrap();
        }
        assert_eq!(download(&here, &x), [110; 64]);
        assert_fails(gpu().add(&here, &x, &y, 1), ErrorKind::WrongContext, &[]);
    });
}

#[test]
fn a_purpose_picks_the_kind_that_suits_the_device() {
    for profile in sim::PROFILES {
        on_simulator(profile, || {
            let staging = if profile == "jetson-nano" { Managed } else { Pinned };
            let picked = [Purpose::Upload, Purpose::Readback, Purpose::Shared]
                .map(|purpose| Buffer::<u8>::new(&gpu().context, purpose, 1).unwrap().kind());
            assert_eq!(picked, [staging, staging, Managed]);
        });
    }
}

#[test]
fn slices_and_casts_share_the_memory_and_keep_it_alive() {
    let stream: Stream = gpu().stream();
    let words = gpu().buffer::<u32>(Pinned, 8);
    let inner = words.slice(2..=5).unwrap().slice(1..).unwrap();
    assert_eq!((inner.len(), inner.as_raw()), (3, words.as_raw() + 12));
    let inner_bytes = inner.cast::<u8>().unwrap();
    stream.fill(&inner_bytes, 1).unwrap();
    let ones = 0x0101_0101;
    assert_eq!(*words.map(PATIENCE).unwrap(), [0, 0, 0, ones, ones, ones, 0, 0]);

    assert_fails(inner.slice(..4), ErrorKind::InvalidArgument, &["0..4", "3 elements"]);
    assert_fails(inner.slice(..=usize::MAX), ErrorKind::InvalidArgument, &[]);
    assert_fails(inner.cast::<u64>(), ErrorKind::InvalidArgument, &["whole elements"]);
    assert_fails(inner_bytes.slice(1..5).unwrap().cast::<u32>(), ErrorKind::InvalidArgument, &[]);
    let overlapping = stream.copy(&words.slice(2..5).unwrap(), &inner);
    assert_fails(overlapping, ErrorKind::InvalidArgument, &["overlap"]);

    drop((words, inner));
    let _would_zero_it = gpu().buffer::<u32>(Pinned, 8);
    assert_eq!(*inner_bytes.map(Wait::TRY).unwrap(), [1; 12]);
}

#[test]
fn out_of_memory_fails_though_another_thread_keeps_releasing_in_flight() {
    on_simulator("discrete", || {
        let (stream, pending) = (gpu().stream(), || stats(Device).pending);
        sim::limit("device_bytes", 64 * MIB as u64);
        let release_behind_a_gate = || {
            let gate = gpu().gate(&stream);
            stream.fill(&bytes(Device, 100), 1).unwrap();
            gate
        };
        let mut gates = std::collections::VecDeque::from([0; 2].map(|_| release_behind_a_gate()));
        let hopeless = std::thread::spawn(|| Buffer::<u8>::new(&gpu().context, Device, 65 * MIB));
        for _ in 0..200 {
            let before = pending();
            gates.pop_front();
            eventually("one release ends", || pending() < before);
            std::thread::sleep(Duration::from_millis(5));
            if hopeless.is_finished() {
                return assert_fails(hopeless.join().unwrap(), ErrorKind::OutOfMemory, &[]);
            }
            gates.push_back(release_behind_a_gate());
        }
        panic!("the allocation still waits, for releases that were made after it");
    });
}

#[test]
fn a_trim_does_not_run_a_release_hook_on_its_own_thread() {
    on_simulator("discrete", || {
        let (stream, (sender, called)) = (gpu().stream(), channel());
        let gate = gpu().gate(&stream);
        let memory = vec![0u8; 8192].leak();
        let hook = move || sender.send(std::thread::current().id()).unwrap();
        // SAFETY: the memory is never freed.
        drop(unsafe { Buffer::register(&gpu().context, memory.as_mut_ptr(), 8192, hook) }.unwrap());
        std::thread::sleep(Duration::from_millis(200));
        std::thread::spawn(move || {
            std::thread::sleep(Duration::from_millis(200));
            drop(gate);
        });
        gpu().context.trim().unwrap();
        assert_ne!(called.recv_timeout(PATIENCE).unwrap(), std::thread::current().id());
    });
}
