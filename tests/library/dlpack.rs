//! Tensors to and from other libraries. Raw calls of the driver's stand in for those libraries.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use curail::ErrorKind::*;
use curail::MemoryKind::{Device, Managed, Pinned};
use curail::dlpack::*;
use curail::sys::*;
use curail::{Access, Buffer, Capture, Context, ErrorKind, Stream, Use};
use curail_testing::order::*;
use curail_testing::sim::{calls, is_simulator, on_simulator};
use curail_testing::*;

const WORD: DLDataType = DLDataType::uint(32);
type Versioned = DLManagedTensorVersioned;

/// Another library's tensor, whose deleter runs `on_delete`.
#[repr(C)]
struct Theirs {
    tensor: Versioned,
    on_delete: Box<dyn FnOnce() + Send>,
    _arrays: [Vec<i64>; 2],
}

unsafe extern "C" fn delete_theirs(tensor: *mut Versioned) {
    // SAFETY: `tensor_over` has made it.
    (unsafe { Box::from_raw(tensor.cast::<Theirs>()) }.on_delete)();
}

fn tensor_over(
    address: u64,
    [shape, strides]: [&[i64]; 2],
    on_delete: impl FnOnce() + Send + 'static,
) -> &'static mut Versioned {
    let mut arrays = [shape.to_vec(), strides.to_vec()];
    let dl_tensor = DLTensor {
        data: std::ptr::with_exposed_provenance_mut(address as usize),
        device: DLDevice { device_type: DLDevice::CUDA, device_id: 0 },
        ndim: shape.len() as i32,
        dtype: WORD,
        shape: arrays[0].as_mut_ptr(),
        strides: if strides.is_empty() { std::ptr::null_mut() } else { arrays[1].as_mut_ptr() },
        byte_offset: 0,
    };
    let (version, manager_ctx) = (DLPackVersion { major: 1, minor: 9 }, std::ptr::null_mut());
    let tensor =
        Versioned { version, manager_ctx, deleter: Some(delete_theirs), flags: 0, dl_tensor };
    &mut Box::leak(Box::new(Theirs { tensor, on_delete: Box::new(on_delete), _arrays: arrays }))
        .tensor
}

fn import<M: ManagedTensor>(
    stream: &Stream,
    tensor: &mut M,
) -> curail::Result<(Buffer, TensorLayout)> {
    // SAFETY: the tests' tensors are over live memory, or else are refused.
    unsafe { stream.import_tensor(NonNull::from(tensor)) }
}

fn export<M: ManagedTensor>(
    stream: &Stream,
    buffer: &Buffer<u32>,
    layout: TensorLayout,
) -> curail::Result<&'static mut M> {
    // SAFETY: the tests order the consumer's work, and delete each tensor once.
    unsafe { stream.export_tensor::<M, _>(buffer, layout).map(|mut tensor| tensor.as_mut()) }
}

fn export_whole(stream: &Stream, buffer: &Buffer<u32>) -> &'static mut Versioned {
    export_whole_as(false, stream, buffer)
}

fn export_whole_as(
    single_stream: bool,
    stream: &Stream,
    buffer: &Buffer<u32>,
) -> &'static mut Versioned {
    let mut layout = TensorLayout::new(WORD, &[buffer.len() as i64]);
    (layout.as_device_memory, layout.single_stream) = (true, single_stream);
    export(stream, buffer, layout).unwrap()
}

fn delete(tensor: &mut Versioned) {
    // SAFETY: each tensor is deleted once.
    unsafe { tensor.deleter.unwrap()(tensor) };
}

fn in_context<R>(calls: impl FnOnce() -> R) -> R {
    gpu().context.with_current(calls).unwrap()
}

/// Queues a copy that curail is not told of.
fn copy_raw(stream: &Stream, target: u64, source: u64, words: usize) {
    in_context(|| ok!(cuMemcpyDtoDAsync_v2(target, source, 4 * words, stream.as_raw())));
}

/// How often the simulator's blocking free has been called.
fn frees() -> Option<u64> {
    is_simulator().then(|| calls(Some("cuMemFree_v2")))
}

#[test]
fn work_on_any_stream_follows_the_producer_and_the_deleter_follows_that_work() {
    for read_only in [false, true] {
        let (producer, other, (deleted, deletions)) =
            (gpu().stream(), gpu().stream(), mpsc::channel());
        let (memory, result) = (in_context(|| raw::device_memory(64)), gpu().buffer(Device, 16));
        let producing = gpu().gate(&producer);
        in_context(|| ok!(cuMemsetD32Async(memory, 7, 16, producer.as_raw())));
        let tensor = tensor_over(memory, [&[4, 4], &[]], move || {
            deleted.send(raw::current().addr()).unwrap()
        });
        tensor.flags = read_only.into();
        let (buffer, layout) = import(&producer, tensor).unwrap();
        assert_eq!(
            (buffer.len(), &*layout.strides, layout.read_only),
            (64, &[4, 1][..], read_only)
        );

        other.copy(&result, &buffer.cast::<u32>().unwrap()).unwrap();
        assert_held_up(&other);
        let reading = gpu().gate_using(&other, &[Use::read(&buffer)]);
        match read_only {
            true => assert_fails(other.fill(&buffer, 0), InvalidArgument, &["read-only"]),
            false => other.fill(&buffer, 0).unwrap(),
        }
        drop((buffer, producing));
        assert_eq!(download(&producer, &result), [7; 16]);
        assert!(deletions.recv_timeout(A_WHILE).is_err());
        drop(reading);
        assert_eq!(deletions.recv_timeout(PATIENCE), Ok(gpu().context.as_raw().addr()));
    }
}

#[test]
fn a_buffer_spans_just_the_bytes_that_the_strides_reach() {
    in_own_process(check_spans);
}

fn check_spans() {
    let stream = gpu().stream();
    let all = holding(&stream, Device, &Vec::from_iter(0..100u32));
    // Each has a shape and strides, and then the words that are spanned if the first element is word 50.
    let cases: [(&[i64], &[i64], _); 8] = [
        (&[], &[], 50..51),
        (&[2, 3], &[], 50..56),
        (&[3, 2], &[1, 10], 50..63),
        (&[4, 5], &[0, 2], 50..59),
        (&[3, 2], &[-10, 3], 30..54),
        // This is how CuPy gives a stride of -2.
        (&[3], &[(1 << 62) - 2], 46..51),
        (&[1, 3], &[i64::MAX, -1], 48..51),
        (&[5, 0], &[-7, 1], 50..50),
    ];
    for (shape, strides, words) in cases {
        let tensor = tensor_over(all.as_raw() + 160, [shape, strides], || ());
        tensor.dl_tensor.byte_offset = 40;
        let (buffer, layout) = import(&stream, tensor).unwrap();
        assert_eq!((&*layout.shape, layout.offset), (shape, 4 * (50 - words.start as usize)));
        let buffer = buffer.cast::<u32>().unwrap();
        assert_eq!(download(&stream, &buffer), Vec::from_iter(words));

        let again: &mut Versioned = export(&stream, &buffer, layout.clone()).unwrap();
        assert!(buffer.is_empty() || again.dl_tensor.data.addr() as u64 == all.as_raw() + 200);
        assert_eq!(import(&stream, again).unwrap().1, layout);
    }
}

#[test]
fn elements_smaller_than_a_byte_are_packed() {
    let (stream, all) = (gpu().stream(), gpu().buffer::<u32>(Device, 2));
    let tensor = tensor_over(all.as_raw(), [&[5], &[]], || ());
    tensor.dl_tensor.dtype = DLDataType::int(4);
    assert_eq!(import(&stream, tensor).unwrap().0.len(), 3);
}

#[test]
fn a_tensor_that_is_refused_stays_the_callers() {
    let (stream, pageable) = (gpu().stream(), vec![0u32; 4].leak().as_ptr().addr());
    let memory = in_context(|| raw::device_memory(16));
    type Spoil<'a> = &'a dyn Fn(&mut Versioned);
    let cases: [(Spoil, _, &str); 11] = [
        (&|it| it.version.major = 2, Unsupported, "DLPack 2.9"),
        (&|it| it.flags = 4, Unsupported, "padded"),
        (&|it| it.dl_tensor.device.device_id = 1, WrongContext, "on device 1"),
        (&|it| it.dl_tensor.device.device_type = 10, InvalidArgument, "is not CUDA's"),
        (&|it| it.dl_tensor.data = pageable as _, InvalidArgument, "pageable"),
        (&|it| it.dl_tensor.byte_offset = 4, InvalidArgument, "past the end"),
        (&|it| it.dl_tensor.byte_offset = u64::MAX, InvalidArgument, "overflows"),
        (&|it| it.dl_tensor.ndim = -1, InvalidArgument, "dimensions"),
        (&|it| it.dl_tensor.ndim = 1 << 30, InvalidArgument, "dimensions"),
        (&|it| it.dl_tensor.shape = std::ptr::null_mut(), InvalidArgument, "NULL"),
        (&|it| it.dl_tensor.dtype.bits = 0, InvalidArgument, "no tensor has"),
    ];
    let is_deleted = Arc::new(AtomicBool::new(false));
    let new = |layout| {
        let is_deleted = is_deleted.clone();
        tensor_over(memory, layout, move || is_deleted.store(true, SeqCst))
    };
    for (spoil, kind, words) in cases {
        let tensor = new([&[4], &[]]);
        spoil(tensor);
        assert_fails(import(&stream, tensor), kind, &[words]);
    }
    assert_fails(import(&stream, new([&[-1], &[]])), InvalidArgument, &["[-1]"]);
    assert_fails(import(&stream, new([&[1 << 40, 1 << 40], &[]])), InvalidArgument, &["overflows"]);
    let capture = Capture::begin(&[&stream]).unwrap();
    assert_fails(import(&stream, new([&[4], &[]])), curail::ErrorKind::Capture, &["replay"]);
    capture.end().unwrap();
    std::thread::sleep(A_WHILE);
    assert!(!is_deleted.load(SeqCst));
}

#[test]
fn a_deleter_that_blocks_holds_up_no_callback_and_no_trim() {
    in_own_process(|| {
        static INTERPRETER: Mutex<()> = Mutex::new(());
        let (stream, (started, starts), lock) =
            (gpu().stream(), mpsc::channel(), INTERPRETER.lock());
        let on_delete = move || drop((started.send(()), INTERPRETER.lock()));
        let memory = in_context(|| raw::device_memory(4));
        drop(import(&stream, tensor_over(memory, [&[], &[]], on_delete)).unwrap());
        starts.recv_timeout(PATIENCE).unwrap();
        block_on(stream.record().unwrap().into_future()).unwrap();
        gpu().context.trim().unwrap();
        drop(lock);
    });
}

/// Python does that to a thread which asks for its lock during the shutdown.
#[test]
#[cfg(target_os = "linux")]
fn a_deleter_that_ends_its_thread_does_not_abort_the_process() {
    static IS_CALLED: AtomicBool = AtomicBool::new(false);
    unsafe extern "C-unwind" {
        safe fn pthread_exit(result: usize) -> !;
    }
    extern "C-unwind" fn end_thread(_: *mut Versioned) {
        IS_CALLED.store(true, SeqCst);
        pthread_exit(0);
    }
    in_own_process(|| {
        let tensor = tensor_over(in_context(|| raw::device_memory(4)), [&[], &[]], || ());
        // SAFETY: the two kinds of function are called in the same way.
        tensor.deleter = unsafe { std::mem::transmute::<*const (), Deleter<_>>(end_thread as _) };
        drop(import(&gpu().stream(), tensor).unwrap());
        eventually("the deleter is called", || IS_CALLED.load(SeqCst));
        std::thread::sleep(A_WHILE);
    });
}

#[test]
fn the_consumers_stream_waits_for_what_conflicts_with_the_tensor() {
    in_own_process(|| {
        let (ours, reader, writer) = (gpu().stream(), gpu().stream(), gpu().stream());
        let buffer = holding(&ours, Device, &[1u32, 2, 3, 4]);
        let _reading = gpu().gate_using(&ours, &[Use::read(&buffer)]);
        let mut layout = TensorLayout::new(WORD, &[2, 2]);
        let older: &mut DLManagedTensor = export(&writer, &buffer, layout.clone()).unwrap();
        assert_eq!(
            (older.dl_tensor.data.addr() as u64, older.dl_tensor.ndim),
            (buffer.as_raw(), 2)
        );
        assert_held_up(&writer);

        layout.read_only = true;
        let other = holding(&reader, Device, &[0u32; 4]);
        let _reading = gpu().gate_using(&ours, &[Use::read(&other)]);
        assert_eq!(export::<Versioned>(&reader, &other, layout).unwrap().flags, 1);
        assert_overtakes(&reader, &ours);
    });
}

#[test]
fn a_consumer_may_drop_a_tensor_with_its_work_still_queued() {
    let test = || {
        for (kind, keeps_buffer) in
            [(Device, false), (Device, true), (Pinned, false), (Managed, true)]
        {
            let (ours, side, copied) =
                (gpu().stream(), gpu().stream(), in_context(|| raw::device_memory(4096)));
            let buffer = holding(&ours, kind, &[5u32; 1024]);
            // The stream of the handshake is gone by the time that the tensor is, and another has the work.
            let tensor = with_foreign_stream(&gpu().context, |theirs| {
                let tensor = export_whole(theirs, &buffer);
                side.wait_stream(theirs).unwrap();
                tensor
            });
            let gate = gpu().gate(&side);
            gpu().spin(&side, 2 * A_WHILE);
            copy_raw(&side, copied, tensor.dl_tensor.data.addr() as u64, 1024);
            let kept = keeps_buffer.then_some(buffer);
            delete(tensor);

            let overwritten = Vec::from_iter((0..4).map(|_| gpu().buffer(kind, 1024)));
            overwritten.iter().for_each(|buffer| ours.fill(buffer, 9u32).unwrap());
            drop((ours.synchronize(A_WHILE), gate));
            kept.iter().for_each(|buffer| ours.fill(buffer, 9u32).unwrap());
            ours.synchronize(PATIENCE).unwrap();
            let bytes = in_context(|| raw::download(copied, 4096, side.as_raw()));
            assert_eq!(bytes, 5u32.to_ne_bytes().repeat(1024), "{kind:?}");
        }
    };
    in_own_process(test);
    on_simulator("jetson-nano", test);
    on_simulator("jetson-orin", test);
}

#[test]
fn with_a_single_stream_the_gpu_waits_for_the_consumer_and_the_host_does_not() {
    let test = || {
        let (ours, copied) = (gpu().stream(), in_context(|| raw::device_memory(16)));
        with_foreign_stream(&gpu().context, |theirs| {
            let (buffer, frees_before) = (holding(&ours, Device, &[5u32; 4]), frees());
            let (tensor, gate) = (export_whole_as(true, theirs, &buffer), gpu().gate(theirs));
            copy_raw(theirs, copied, buffer.as_raw(), 4);
            delete(tensor);
            ours.fill(&buffer, 9).unwrap();
            assert_held_up(&ours);
            assert_eq!(frees(), frees_before);
            drop(gate);
            assert_eq!(download(&ours, &buffer), [9; 4]);
            assert_eq!(in_context(|| raw::download_word(copied, theirs.as_raw())), 5);
        });
    };
    in_own_process(test);
    on_simulator("jetson-nano", test);
}

#[test]
fn a_tensor_can_be_deleted_during_a_capture_in_a_callback_and_beside_a_map() {
    in_own_process(|| {
        let (ours, theirs) = (gpu().stream(), gpu().stream());
        type Delete<'a> = &'a dyn Fn(&'static mut Versioned, &Buffer<u32>);
        let in_callback = |tensor: &'static mut Versioned| {
            let (stream, address) =
                (gpu().stream(), std::ptr::from_mut(tensor).expose_provenance());
            // SAFETY: the tensor is live until this runs.
            let run =
                move |_| delete(unsafe { &mut *std::ptr::with_exposed_provenance_mut(address) });
            stream.host_function(&[], run).unwrap();
            stream.synchronize(PATIENCE).unwrap();
        };
        let ways: [Delete; 3] = [
            &|tensor, _| {
                let capture = Capture::begin(&[&theirs]).unwrap();
                delete(tensor);
                capture.end().unwrap();
            },
            &|tensor, _| in_callback(tensor),
            &|tensor, buffer| {
                let _mapped = buffer.map(PATIENCE).unwrap();
                delete(tensor);
            },
        ];
        for (index, single_stream) in (0..ways.len()).flat_map(|it| [(it, false), (it, true)]) {
            let (buffer, copied) =
                (holding(&ours, Pinned, &[5u32; 4]), in_context(|| raw::device_memory(16)));
            let tensor = export_whole_as(single_stream, &theirs, &buffer);
            gpu().spin(&theirs, 5 * A_WHILE);
            copy_raw(&theirs, copied, buffer.as_raw(), 4);
            ways[index](tensor, &buffer);
            ours.fill(&buffer, 9).unwrap();
            buffer.synchronize(Access::Read, PATIENCE).unwrap();
            assert_eq!(
                in_context(|| raw::download_word(copied, theirs.as_raw())),
                5,
                "way {index}, {single_stream}"
            );
        }
    });
}

#[test]
fn a_capture_that_curail_cannot_see_survives_a_deletion_and_the_reuse_of_the_memory() {
    in_own_process(|| {
        let (ours, theirs, unseen) = (gpu().stream(), gpu().stream(), in_context(raw::stream));
        let modes = [CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL];
        for (mode, single_stream) in modes.into_iter().flat_map(|it| [(it, false), (it, true)]) {
            let (buffer, copied) =
                (holding(&ours, Device, &[5u32; 4]), in_context(|| raw::device_memory(16)));
            let tensor = export_whole_as(single_stream, &theirs, &buffer);
            gpu().spin(&theirs, 5 * A_WHILE);
            copy_raw(&theirs, copied, buffer.as_raw(), 4);

            let mut graph = std::ptr::null_mut();
            in_context(|| ok!(cuStreamBeginCapture_v2(unseen, mode)));
            delete(tensor);
            ours.fill(&buffer, 9).unwrap();
            assert_eq!(download(&ours, &buffer), [9; 4]);
            in_context(|| ok!(cuStreamEndCapture(unseen, &mut graph)));
            in_context(|| ok!(cuGraphDestroy(graph)));
            assert_eq!(in_context(|| raw::download_word(copied, theirs.as_raw())), 5);
        }
    });
}

#[test]
fn a_wait_for_the_context_spares_the_foreign_captures_that_curail_can_see() {
    in_own_process(|| {
        let check = |captured: CUstream| {
            let mut graph = std::ptr::null_mut();
            in_context(|| ok!(cuStreamBeginCapture_v2(captured, CU_STREAM_CAPTURE_MODE_GLOBAL)));
            assert_fails(gpu().context.synchronize(PATIENCE), ErrorKind::Capture, &["break"]);
            in_context(|| ok!(cuStreamEndCapture(captured, &mut graph)));
            in_context(|| ok!(cuGraphDestroy(graph)));
        };
        let own = gpu().stream();
        check(in_context(|| get!(cuStreamCreate(CU_STREAM_DEFAULT))));
        check(own.as_raw());
        with_foreign_stream(&gpu().context, |borrowed| check(borrowed.as_raw()));
    });
}

#[test]
fn overlapping_tensors_that_are_deleted_during_a_capture_each_keep_all_their_bytes() {
    in_own_process(|| {
        let (ours, theirs, captured) = (gpu().stream(), gpu().stream(), gpu().stream());
        let (buffer, copied) =
            (holding(&ours, Device, &[5u32; 12]), in_context(|| raw::device_memory(4)));
        let tensors =
            [0..4, 2..8, 6..12].map(|it| export_whole(&theirs, &buffer.slice(it).unwrap()));
        let only_in_the_second = buffer.slice(4..5).unwrap();
        gpu().spin(&theirs, 5 * A_WHILE);
        copy_raw(&theirs, copied, only_in_the_second.as_raw(), 1);

        let capture = Capture::begin(&[&captured]).unwrap();
        tensors.into_iter().for_each(delete);
        std::thread::scope(|scope| {
            scope.spawn(|| ours.fill(&only_in_the_second, 9).unwrap());
            std::thread::sleep(A_WHILE);
            capture.end().unwrap();
        });
        ours.fill(&buffer, 7).unwrap();
        assert_eq!(download(&ours, &buffer), [7; 12]);
        assert_eq!(in_context(|| raw::download_word(copied, theirs.as_raw())), 5);
    });
}

#[test]
fn a_deleted_tensor_that_nothing_waits_for_holds_up_no_launch_during_a_long_kernel() {
    in_own_process(|| {
        let (ours, theirs) = (gpu().stream(), gpu().stream());
        let (buffer, other) = (holding(&ours, Device, &[5u32; 4]), holding(&ours, Device, &[0u32]));
        let (tensor, busy) = (export_whole(&theirs, &buffer), gpu().gate(&theirs));
        // The simulator's free holds up no launch, so there the frees are counted.
        let frees_before = frees();
        delete(tensor);
        std::thread::sleep(Duration::from_millis(2300));
        assert_eq!(frees(), frees_before);
        ours.fill(&other, 1).unwrap();
        other.synchronize(Access::Read, PATIENCE).unwrap();
        assert_held_up(&theirs);
        drop(busy);
    });
}

#[test]
fn deleted_tensors_share_one_wait_and_their_memory_serves_an_allocation_or_a_trim() {
    on_simulator("discrete", || {
        const WORDS: usize = 2 << 20;
        let (context, stream) = (&gpu().context, gpu().stream());
        let ring = Vec::from_iter((0..8).map(|_| gpu().buffer::<u32>(Device, 4)));
        for _lap in 0..3 {
            let frees_before = frees();
            ring.iter().for_each(|buffer| delete(export_whole(&stream, buffer)));
            std::thread::sleep(Duration::from_millis(20));
            assert_eq!(frees(), frees_before);
            ring.iter().for_each(|buffer| stream.fill(buffer, 1).unwrap());
            assert_eq!(frees(), frees_before.map(|before| before + 1));
        }
        drop(ring);

        delete(export_whole(&stream, &gpu().buffer(Device, WORDS)));
        context.trim().unwrap();
        let stats = context.pool_stats(Device).unwrap();
        assert_eq!((stats.in_use, stats.pending, stats.cached), (0, 0, 0));

        sim::limit("device_bytes", 10 * WORDS as u64);
        for _ in 0..6 {
            delete(export_whole(&stream, &gpu().buffer(Device, WORDS)));
        }
        assert!(context.take_error().is_none());
    });
}

#[test]
fn borrowed_memory_goes_back_to_its_lender_without_delay() {
    on_simulator("discrete", || {
        let (stream, (returned, returns)) = (gpu().stream(), mpsc::channel());
        let (memory, start) = (in_context(|| raw::device_memory(64)), Instant::now());
        for _ in 0..10 {
            let returned = returned.clone();
            let surface = tensor_over(memory, [&[16], &[]], move || returned.send(()).unwrap());
            let surface = import(&stream, surface).unwrap().0.cast::<u32>().unwrap();
            for plane in [0..8, 8..16] {
                delete(export_whole(&stream, &surface.slice(plane).unwrap()));
            }
            drop(surface);
            returns.recv_timeout(PATIENCE).unwrap();
        }
        // Each would otherwise be kept for a second.
        assert!(start.elapsed() < Duration::from_secs(9));
    });
}

#[test]
fn a_tensor_is_kept_back_for_as_long_as_the_wait_for_its_work_fails() {
    on_simulator("discrete", || {
        let (ours, theirs) = (gpu().stream(), gpu().stream());
        let buffer = holding(&ours, Device, &[5u32; 4]);
        delete(export_whole(&theirs, &buffer));
        sim::limit("device_bytes", 0);
        ours.fill(&buffer, 8).unwrap();
        assert!(gpu().context.take_error().is_none());

        sim::limit("pinned_bytes", 0);
        delete(export_whole(&theirs, &buffer));
        std::thread::scope(|scope| {
            let filling = scope.spawn(|| ours.fill(&buffer, 9).unwrap());
            eventually("the failure is reported", || gpu().context.take_error().is_some());
            assert!(!filling.is_finished());
            sim::limit("pinned_bytes", u64::MAX);
        });
    });
}

#[test]
fn a_tensor_that_the_cpu_can_read_is_ready_when_it_is_given_out() {
    let (ours, theirs) = (gpu().stream(), gpu().stream());
    let has_shared_managed = gpu().context.device().info().unwrap().concurrent_managed_access;
    let kinds = [(Pinned, DLDevice::CUDA_HOST), (Managed, DLDevice::CUDA_MANAGED)];
    for (kind, device_type) in kinds.into_iter().take(1 + usize::from(has_shared_managed)) {
        let buffer = gpu().buffer::<u32>(kind, 4);
        gpu().spin(&ours, A_WHILE);
        ours.fill(&buffer, 3).unwrap();
        let tensor = &export::<Versioned>(&theirs, &buffer, TensorLayout::new(WORD, &[4]))
            .unwrap()
            .dl_tensor;
        // SAFETY: the tensor has four words that the CPU can reach.
        assert_eq!(unsafe { tensor.data.cast::<[u32; 4]>().read() }, [3; 4]);
        assert_eq!(tensor.device, DLDevice { device_type, device_id: 0 });
    }
}

#[test]
fn a_layout_that_does_not_fit_is_refused() {
    let (stream, buffer) = (gpu().stream(), gpu().buffer::<u32>(Device, 6));
    let refuse = |change: fn(&mut TensorLayout), words| {
        let mut layout = TensorLayout::new(WORD, &[2, 3]);
        change(&mut layout);
        assert_fails(
            export::<DLManagedTensor>(&stream, &buffer, layout),
            InvalidArgument,
            &[words],
        );
    };
    refuse(|it| it.offset = 4, "do not fit");
    refuse(|it| it.strides = vec![4, 1], "do not fit");
    refuse(|it| it.strides = vec![-3, 1], "reach back 12 bytes");
    refuse(|it| it.strides = vec![1], "cannot have the strides");
    refuse(|it| it.shape = vec![1; 65], "dimensions");
    refuse(|it| it.read_only = true, "versioned");
    let array = Buffer::<u32>::array(&gpu().context, [6]).unwrap();
    let exported = export::<Versioned>(&stream, &array, TensorLayout::new(WORD, &[6]));
    assert_fails(exported, InvalidArgument, &["an array has no address"]);
}

#[test]
fn each_tensor_names_its_own_device() {
    on_simulator("two-gpus", || {
        let second = Stream::new(&Context::primary(1).unwrap()).unwrap();
        let buffer = holding(&second, Device, &[1u32]);
        let tensor = export_whole(&second, &buffer);
        assert_eq!(tensor.dl_tensor.device.device_id, 1);
        assert_fails(import(&gpu().stream(), tensor), WrongContext, &["on device 1"]);
        let layout = TensorLayout::new(WORD, &[1]);
        assert_fails(export::<Versioned>(&gpu().stream(), &buffer, layout), WrongContext, &[]);
    });
}

#[test]
fn tensors_pass_between_many_threads_and_leave_nothing_behind() {
    in_own_process(|| {
        let rounds = if is_simulator() { 30 } else { 1000 };
        let pass_round = |thread: u32| {
            let (ours, theirs) = (Stream::out_of_order(&gpu().context).unwrap(), gpu().stream());
            for round in 0..rounds {
                let buffer = holding(&ours, Device, &[thread + round; 64]);
                let (back, _) =
                    import(&theirs, export_whole_as(round % 2 == 0, &theirs, &buffer)).unwrap();
                gpu().add(&ours, &buffer, &buffer, 1).unwrap();
                drop(buffer);
                assert_eq!(download(&ours, &back.cast::<u32>().unwrap()), [thread + round + 1; 64]);
            }
        };
        std::thread::scope(|scope| {
            (0..8).for_each(|thread| _ = scope.spawn(move || pass_round(thread)))
        });
        eventually("all memory is back", || gpu().context.pool_stats(Device).unwrap().in_use == 0);
    });
}
