//! Tensors to and from other libraries. Raw calls of the driver's stand in for those libraries.

mod default_wait;
mod deletion;
mod exit;
mod registered;

use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};

use curail::ErrorKind::*;
use curail::MemoryKind::{Device, Managed, Pinned};
use curail::dlpack::*;
use curail::sys::*;
use curail::{Buffer, Capture, Context, Stream, Use};
use curail_testing::order::*;
use curail_testing::sim::{is_simulator, on_simulator};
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

pub fn export_whole(stream: &Stream, buffer: &Buffer<u32>) -> &'static mut Versioned {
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

pub fn delete(tensor: &mut Versioned) {
    // SAFETY: each tensor is deleted once.
    unsafe { tensor.deleter.unwrap()(tensor) };
}

/// How often the simulator's blocking free has been called.
fn frees() -> Option<u64> {
    is_simulator().then(|| sim::calls(Some("cuMemFree_v2")))
}

fn in_context<R>(calls: impl FnOnce() -> R) -> R {
    gpu().context.with_current(calls).unwrap()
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
