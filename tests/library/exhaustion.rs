//! Running out of memory, and memory that waits to be freed. A limit needs the simulator.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use curail::MemoryKind::{Device, Managed, Pinned};
use curail::{
    Advice, Buffer, Context, ErrorKind, Location, MemoryKind, Module, Pipeline, PipelineOptions,
    PoolStats, Rect, Stream, Wait, sys,
};
use curail_testing::order::*;
use curail_testing::sim::{self, on_simulator};
use curail_testing::*;

const MIB: usize = 1 << 20;

fn stats(kind: MemoryKind) -> PoolStats {
    gpu().context.pool_stats(kind).unwrap()
}

fn allocate(context: &Context, kind: MemoryKind, size: usize) -> curail::Result<Buffer> {
    // SAFETY: these tests read no byte that they have not written.
    unsafe { Buffer::uninit(context, kind, size) }
}

fn bytes(kind: MemoryKind, size: usize) -> Buffer {
    allocate(&gpu().context, kind, size).unwrap()
}

/// Runs `body` while another thread keeps the device busy with one short kernel after another.
fn never_quiet(body: impl FnOnce()) {
    let (stream, done) = (gpu().stream(), AtomicBool::new(false));
    let mut gate = gpu().gate(&stream);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                drop(std::mem::replace(&mut gate, gpu().gate(&stream)));
                std::thread::sleep(Duration::from_millis(2));
            }
            drop(gate);
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
        done.store(true, Relaxed);
        outcome.unwrap();
    });
}

#[test]
fn a_large_buffer_costs_at_most_two_mebibytes_more_than_its_size() {
    in_own_process(|| {
        let driver = sys::driver().unwrap();
        for size in [33 * MIB + 1, 515 * MIB + 3] {
            let buffer = bytes(Device, size);
            assert!(stats(Device).in_use - size <= 2 * MIB);
            let (mut attribute, mut held) = (sys::CU_POINTER_ATTRIBUTE_RANGE_SIZE, 0usize);
            let mut value = (&raw mut held).cast();
            // SAFETY: the attribute is a size.
            unsafe {
                driver.cuPointerGetAttributes(1, &mut attribute, &mut value, buffer.as_raw())
            };
            assert!((size..=size + 2 * MIB).contains(&held), "{size} bytes take {held}");
        }
    });
}

#[test]
fn every_buffer_has_the_devices_texture_alignment() {
    let alignment = gpu().context.device().attribute(sys::CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT);
    let alignment = alignment.unwrap() as u64;
    for kind in KINDS {
        let buffers = [1, 1, 256, 256, 700, 700, 2300, 2300].map(|size| bytes(kind, size));
        assert!(buffers.iter().all(|buffer| buffer.as_raw().is_multiple_of(alignment)), "{kind:?}");
    }
}

#[test]
fn the_last_bytes_can_be_had_whatever_the_rounding() {
    on_simulator("discrete", || {
        gpu();
        sim::limit("device_bytes", (9 * MIB + 8192) as u64);
        let all = [bytes(Device, 9 * MIB + 4096), bytes(Device, 4096)];
        let refused = allocate(&gpu().context, Device, 1);
        assert_fails(refused, ErrorKind::OutOfMemory, &["nvidia-smi"]);
        drop(all);
    });
}

#[test]
fn allocation_succeeds_while_other_threads_keep_taking_what_is_freed() {
    for (kind, what) in [(Device, "device_bytes"), (Pinned, "pinned_bytes")] {
        in_own_process_with(&[("CURAIL_DRIVER", "sim"), ("LIMITED", what)], || {
            let (context, done) = (&gpu().context, AtomicBool::new(false));
            sim::limit(what, 64 * MIB as u64);
            let churn = |seed| {
                let (stream, random) = (gpu().stream(), &mut Random::new(seed));
                while !done.load(Relaxed) {
                    let buffer = bytes(kind, MIB / 8 + random.below(7 * MIB / 8));
                    stream.fill(&buffer.slice(..4).unwrap(), 1).unwrap();
                }
            };
            let failures = std::thread::scope(|scope| {
                (0..3).for_each(|seed| drop(scope.spawn(move || churn(seed))));
                let failure =
                    |round: usize| allocate(context, kind, [24, 56][round % 2] * MIB).err();
                let failures: Vec<_> = (0..40).filter_map(failure).map(|e| e.to_string()).collect();
                done.store(true, Relaxed);
                failures
            });
            assert!(failures.is_empty(), "{failures:#?}");
        });
    }
}

#[test]
fn recovery_empties_other_contexts_pools_and_staging_and_released_registrations() {
    on_simulator("discrete", || {
        let (context, other) = (&gpu().context, &Context::separate(0, 0).unwrap());
        ["device_bytes", "pinned_bytes"]
            .into_iter()
            .for_each(|what| sim::limit(what, 64 * MIB as u64));
        for kind in [Device, Pinned] {
            drop(allocate(other, kind, 60 * MIB).unwrap());
            drop(bytes(kind, 58 * MIB));
        }

        // Staging, and a registration, each take the place of what the pinned pool has cached.
        let (stream, target) = (gpu().stream(), bytes(Device, 4096));
        stream.upload(&target, &[1; 4096]).unwrap();
        assert_eq!(context.staging_stats().unwrap().held, 8 * MIB);
        stream.synchronize(PATIENCE).unwrap();
        drop(bytes(Pinned, 62 * MIB));
        let memory = vec![0u8; 60 * MIB].leak();
        // SAFETY: the memory is never freed.
        let registered =
            unsafe { Buffer::register(context, memory.as_mut_ptr(), memory.len(), || ()) };
        stream.fill(&registered.unwrap(), 1).unwrap();
        drop(bytes(Pinned, 62 * MIB));
    });
}

#[test]
fn a_lack_of_pinned_memory_is_blamed_on_the_systems_limit() {
    on_simulator("discrete", || {
        let (context, mut memory) = (&gpu().context, vec![0u8; MIB]);
        sim::limit("pinned_bytes", 0);
        // SAFETY: it fails.
        let registered = unsafe { Buffer::register(context, memory.as_mut_ptr(), MIB, || ()) };
        for refused in [allocate(context, Pinned, MIB), registered] {
            assert!(!refused.as_ref().unwrap_err().to_string().contains("nvidia-smi"));
            assert_fails(refused, ErrorKind::OutOfMemory, &["system's limit", "ulimit -l"]);
        }
    });
}

/// Moves bytes up and down in every way there is.
fn check_every_transfer(stream: &Stream) {
    for size in [1, 100_000, 9 * MIB + 1] {
        let sent = pattern(size, size as u64);
        assert!(download(stream, &holding(stream, Device, &sent)) == sent);
    }
    let (sent, buffer) = (pattern(4 * 4096, 2), gpu().buffer::<u8>(Device, 4 * 4096));
    let rect = Rect { width: 100, rows: 64, target_pitch: 256, source_pitch: 128 };
    stream.upload_2d(&buffer, &sent, rect).unwrap();
    assert_eq!(download(stream, &buffer), with_rows(vec![0; buffer.len()], &sent, rect));

    let parts: Vec<Buffer> =
        (0..4).map(|at| buffer.slice(at * 4096..).unwrap().slice(..4096).unwrap()).collect();
    stream.upload_batch(&parts.iter().zip(sent.chunks(4096)).collect::<Vec<_>>()).unwrap();
    let copies: Vec<Buffer> = parts.iter().map(|_| bytes(Device, 4096)).collect();
    stream.copy_batch(&copies.iter().zip(&parts).collect::<Vec<_>>()).unwrap();
    let mut landed = vec![0; sent.len()];
    stream.download_batch(&mut landed.chunks_mut(4096).zip(&copies).collect::<Vec<_>>()).unwrap();
    assert_eq!(landed, sent);
}

#[test]
fn with_no_pinned_memory_transfers_and_pipelines_go_through_the_drivers_own() {
    on_simulator("discrete", || {
        let context = &gpu().context;
        sim::limit("pinned_bytes", 0);
        check_every_transfer(&gpu().stream());
        let stats = context.staging_stats().unwrap();
        assert!(stats.held == 0 && stats.unpinned >= stats.staged && stats.staged > 0);

        let sent = pattern(3 * MIB, 3);
        let mut landed = vec![0; sent.len()];
        let copy = |chunk: &curail::Chunk| chunk.stream.copy(&chunk.output, &chunk.input);
        curail::process(context, &sent, &mut landed, sent.len(), copy).unwrap();
        assert!(landed == sent);

        let pipeline: Pipeline = Pipeline::new(context, PipelineOptions::new(4, 4)).unwrap();
        let slot = pipeline.acquire(Wait::TRY).unwrap();
        slot.upload(&[1, 2, 3, 4]).unwrap();
        slot.stream().copy(slot.output(), slot.input()).unwrap();
        slot.submit(4).unwrap();
        assert_eq!(pipeline.receive(&mut landed, PATIENCE).unwrap(), 4);
        assert_eq!(landed[..4], [1, 2, 3, 4]);
    });
}

#[test]
fn staging_is_allocated_if_the_driver_will_not_register_it() {
    on_simulator("discrete", || {
        sim::fail_many("cuMemHostRegister_v2", u64::MAX, sys::CUDA_ERROR_NOT_SUPPORTED);
        check_every_transfer(&gpu().stream());
        assert_eq!(gpu().context.staging_stats().unwrap().unpinned, 0);
    });
}

#[test]
fn stuck_uploads_that_take_all_of_staging_do_not_starve_a_moving_one() {
    // With the usual eight, the driver may queue the moving stream's copies behind a stuck one's.
    in_own_process_with(&[("CUDA_DEVICE_MAX_CONNECTIONS", "32")], || {
        const SIZE: usize = 128 << 10;
        gpu().context.set_staging_limit(16 * MIB).unwrap();
        let (gated, free, held) = (gpu().stream(), gpu().stream(), bytes(Device, 16 * MIB));
        let streams: Vec<Stream> = (0..4).map(|_| gpu().stream()).collect();
        check_every_transfer(&free);
        free.synchronize(PATIENCE).unwrap();

        let (gate, sent) = (gpu().gate(&gated), pattern(SIZE, 1));
        gated.fill(&held, 0).unwrap();
        // The lower half goes to streams that are known to be stuck, and the rest to idle ones.
        let idle = if sim::is_simulator() { 64 } else { 0 };
        let streams =
            streams.iter().cloned().cycle().take(64).chain((0..idle).map(|_| gpu().stream()));
        for (index, stream) in streams.enumerate() {
            stream
                .upload(&held.slice(index * SIZE..).unwrap().slice(..SIZE).unwrap(), &sent)
                .unwrap();
        }
        assert!(!gated.query().unwrap(), "the stuck uploads waited for the gate");
        check_every_transfer(&free);
        assert!(!gated.query().unwrap(), "{:?}", gpu().context.staging_stats());
        assert_overtakes(&free, &gated);
        drop(gate);
        assert!(download(&free, &held).chunks(SIZE).take(64 + idle).all(|part| part == sent));
    });
}

#[test]
fn advised_memory_is_reused_with_its_advice_taken_back() {
    in_own_process(|| {
        let (gated, source) = (gpu().stream(), bytes(Pinned, MIB));
        let (gate, first) = (gpu().gate(&gated), bytes(Managed, MIB).as_raw());
        for _ in 0..50 {
            let buffer = bytes(Managed, MIB);
            assert_eq!(buffer.as_raw(), first);
            buffer.advise(Advice::PreferredLocation(Location::Host)).unwrap();
        }
        let (buffer, driver, mut location) = (bytes(Managed, MIB), sys::driver().unwrap(), 0i32);
        let attribute = sys::CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION;
        // SAFETY: the attribute is one integer.
        let ask = || unsafe {
            driver.cuMemRangeGetAttribute((&raw mut location).cast(), 4, attribute, first, MIB)
        };
        if gpu().context.with_current(ask).unwrap() == sys::CUDA_SUCCESS {
            assert_ne!(location, sys::CU_DEVICE_CPU);
        }
        assert!(!gated.query().unwrap());
        drop((gate, buffer, source));
    });
}

#[test]
fn all_that_waits_for_a_quiet_device_is_in_the_statistics() {
    in_own_process(|| {
        let (context, gated, mut memory) = (&gpu().context, gpu().stream(), vec![0u8; MIB]);
        // SAFETY: a CUDA compiler made the PTX.
        let module =
            unsafe { Module::load(context, include_bytes!("../../kernels/frames.ptx")) }.unwrap();
        let start = memory.as_mut_ptr();
        // SAFETY: the hook keeps the memory alive.
        let registered =
            unsafe { Buffer::register(context, start, MIB, move || drop(memory)) }.unwrap();
        let gate = gpu().gate(&gated);
        drop((module, registered));
        assert_eq!((stats(Pinned).pending, stats(Pinned).deferred_frees), (MIB, 1));
        assert_eq!(stats(Device).deferred_frees, 1);
        drop(gate);
        let waiting =
            || [Device, Pinned].map(|kind| stats(kind).pending + stats(kind).deferred_frees);
        eventually("the frees are made", || waiting() == [0, 0]);
    });
}

#[test]
fn a_device_that_is_never_quiet_keeps_a_bounded_backlog_and_clears_it_in_time() {
    on_simulator("jetson-orin", || {
        static UNPINNED: AtomicUsize = AtomicUsize::new(0);
        let context = &gpu().context;
        context.set_pool_cap(Pinned, 0).unwrap();
        never_quiet(|| {
            // No size comes again, so nothing is reused. On this device 128 MiB may wait.
            for size in (8..40).map(|size| 2 * size * MIB) {
                drop(bytes(Pinned, size));
                assert!(sim::count("pinned_bytes", 0) <= (128 * MIB + 2 * size + 5 * MIB) as u64);
            }
            for _ in 0..700 {
                let mut memory = vec![0u8; 4096];
                let start = memory.as_mut_ptr();
                let hook = move || drop((memory, UNPINNED.fetch_add(1, Relaxed)));
                // SAFETY: the hook keeps the memory alive.
                drop(unsafe { Buffer::register(context, start, 4096, hook) }.unwrap());
                let ptx = b".version 3.2\n.target sm_30\n.address_size 64\n";
                // SAFETY: the PTX is valid.
                drop(unsafe { Module::load(context, ptx) }.unwrap());
                assert!(stats(Pinned).deferred_frees <= 256 && sim::count("modules", 0) <= 258);
            }
            eventually("every hook is called", || UNPINNED.load(Relaxed) == 700);
            eventually("the excess is freed", || stats(Pinned).cached < MIB);
        });
    });
}

#[test]
fn a_release_hook_may_register_memory_while_the_backlog_is_full() {
    on_simulator("discrete", || {
        static REGISTERED_AGAIN: AtomicUsize = AtomicUsize::new(0);
        fn register(then: impl FnOnce() + Send + 'static) {
            let mut memory = vec![0u8; 4096];
            let start = memory.as_mut_ptr();
            let hook = move || drop((then(), memory));
            // SAFETY: the hook keeps the memory alive.
            drop(unsafe { Buffer::register(&gpu().context, start, 4096, hook) }.unwrap());
        }
        never_quiet(|| {
            for _ in 0..600 {
                register(|| register(|| _ = REGISTERED_AGAIN.fetch_add(1, Relaxed)));
            }
            eventually("every hook is called", || REGISTERED_AGAIN.load(Relaxed) == 600);
        });
    });
}

#[test]
fn a_transfer_does_not_wait_for_a_backlog_that_a_long_kernel_holds_up() {
    on_simulator("jetson-orin", || {
        let (gated, moving, target) = (gpu().stream(), gpu().stream(), bytes(Device, 8 * MIB));
        gpu().context.set_pool_cap(Pinned, 0).unwrap();
        let pinned = [100, 102].map(|size| bytes(Pinned, size * MIB));
        let _gate = gpu().gate(&gated);
        drop(pinned);
        moving.upload(&target, &vec![1; 8 * MIB]).unwrap();
        assert_overtakes(&moving, &gated);
    });
}
