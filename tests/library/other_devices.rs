//! Other devices and drivers than the usual one, and the handles that newer drivers give out.

use std::ffi::{CString, c_char, c_void};
use std::ptr::null_mut;
use std::sync::mpsc::channel;

use curail::MemoryKind::{Device, Pinned};
use curail::{
    Buffer, Capture, Context, ErrorKind, Kernel, LaunchConfig, Rect, Stream, Use, inspect, sys,
};
use curail_testing::sim::{self, on_simulator};
use curail_testing::*;

const TESTING_PTX: &str = include_str!("../../kernels/testing.ptx");

fn has_driver(version: i32) -> bool {
    let has = sys::driver().unwrap().version() >= version;
    if !has {
        skip("the driver is too old");
    }
    has
}

/// Copies, fills and batches that would use curail's own kernels.
fn check_copies(context: &Context) {
    let (stream, sent) = (Stream::new(context).unwrap(), pattern(3000, 1));
    let (first, second) = (holding(&stream, Pinned, &sent), holding(&stream, Pinned, &[0; 3000]));
    stream.copy(&second, &first).unwrap();
    assert_eq!(download(&stream, &second), sent);

    for kind in [Device, Pinned] {
        let triples = Buffer::<[u8; 3]>::new(context, kind, 1000).unwrap();
        stream.fill(&triples, [1, 2, 3]).unwrap();
        assert_eq!(download(&stream, &triples), [[1, 2, 3]; 1000]);
    }
    let parts: Vec<Buffer> = (0..10).map(|_| Buffer::new(context, Device, 300).unwrap()).collect();
    stream.upload_batch(&parts.iter().zip(sent.chunks(300)).collect::<Vec<_>>()).unwrap();
    let mut landed = vec![0; 3000];
    stream.download_batch(&mut landed.chunks_mut(300).zip(&parts).collect::<Vec<_>>()).unwrap();
    assert_eq!(landed, sent);
}

#[test]
fn the_oldest_gpu_that_cuda_10_2_supports_loads_the_copy_kernels() {
    on_simulator("kepler", || {
        assert!(gpu().context.has_copy_kernels());
        check_copies(&gpu().context);
    });
}

#[test]
fn everything_works_with_the_ptx_compiler_turned_off() {
    in_own_process_with(&[("CUDA_DISABLE_PTX_JIT", "1"), ("CUDA_CACHE_DISABLE", "1")], || {
        let context = Context::primary(0).unwrap();
        assert!(!context.has_copy_kernels());
        check_copies(&context);
    });
}

#[test]
fn a_context_opens_whyever_the_copy_kernels_fail_to_load() {
    on_simulator("discrete", || {
        for code in [
            sys::CUDA_ERROR_INVALID_PTX,
            sys::CUDA_ERROR_NO_BINARY_FOR_GPU,
            sys::CUDA_ERROR_UNKNOWN,
        ] {
            sim::fail(Some("cuModuleLoadDataEx"), 1, code);
            check_copies(&Context::separate(0, 0).unwrap());
            assert!(sim::failed());
        }
    });
}

/// Device memory of `context`, from a stream-ordered pool of the driver's.
fn pool_memory(context: &Context, size: usize) -> Buffer {
    let (driver, stream) = (sys::driver().unwrap(), Stream::new(context).unwrap());
    let properties = sys::CUmemPoolProps {
        allocType: sys::CU_MEM_ALLOCATION_TYPE_PINNED,
        handleTypes: 0,
        location: sys::CUmemLocation {
            r#type: sys::CU_MEM_LOCATION_TYPE_DEVICE,
            id: context.device().as_raw(),
        },
        ..Default::default()
    };
    let (mut pool, mut address) = (null_mut(), 0);
    // SAFETY: the pointers are to live locals. The pool and its memory are never freed.
    let allocate = || unsafe {
        [
            driver.cuMemPoolCreate(&mut pool, &properties),
            driver.cuMemAllocFromPoolAsync(&mut address, size, pool, stream.as_raw()),
        ]
    };
    assert_eq!(context.with_current(allocate).unwrap(), [sys::CUDA_SUCCESS; 2]);
    stream.synchronize(PATIENCE).unwrap();
    // SAFETY: as above.
    unsafe { Buffer::borrow(context, address, size, || ()) }.unwrap()
}

/// Reaches `far`'s memory from a stream of device 0, in every way, also in a capture.
fn check_copies_to(far: &Context) {
    const SIZE: usize = 5 << 20;
    let (stream, near) = (gpu().stream(), &gpu().context);
    let own = |context: &Context, size| Buffer::new(context, Device, size).unwrap();
    for allocate in [own as fn(&Context, usize) -> Buffer, pool_memory] {
        let (here, there, pinned) =
            (allocate(near, SIZE), allocate(far, SIZE), gpu().buffer(Pinned, SIZE));
        let (sent, rect) = (
            pattern(SIZE, 1),
            Rect { width: 1000, rows: 4500, target_pitch: 1100, source_pitch: 1003 },
        );
        let rows = with_rows(vec![0; SIZE], &sent, rect);
        stream.upload(&there, &sent).unwrap();
        assert!(download(&stream, &there) == sent);
        stream.upload(&there, &vec![0; SIZE]).unwrap();
        stream.upload_2d(&there, &sent, rect).unwrap();
        assert!(download(&stream, &there) == rows);

        let pairs = [(&there, &here), (&here, &there), (&there, &pinned), (&pinned, &there)];
        for ((target, source), captured) in
            pairs.into_iter().flat_map(|pair| [(pair, false), (pair, true)])
        {
            for (rect, expected) in [(None, &sent), (Some(rect), &rows)] {
                stream.upload_batch(&[(source, &sent[..]), (target, &vec![0; SIZE])]).unwrap();
                let capture = captured.then(|| Capture::begin(&[&stream]).unwrap());
                match rect {
                    Some(rect) => stream.copy_2d(target, source, rect).unwrap(),
                    None => stream.copy(target, source).unwrap(),
                }
                capture
                    .into_iter()
                    .for_each(|capture| stream.replay(&capture.end().unwrap()).unwrap());
                assert!(download(&stream, target) == *expected, "{rect:?}, captured: {captured}");
            }
        }
    }
}

#[test]
fn copies_and_transfers_reach_another_gpus_memory_without_peer_access() {
    on_simulator("two-gpus", || check_copies_to(&Context::primary(1).unwrap()));
}

/// The same calls, which one real GPU can check in this way.
#[test]
fn copies_and_transfers_reach_another_contexts_memory() {
    in_own_process(|| {
        if gpu().context.device().info().unwrap().memory_pools {
            check_copies_to(&Context::separate(0, 0).unwrap());
        } else {
            skip("the device has no pools");
        }
    });
}

#[test]
fn an_error_that_proves_sticky_ends_waits_and_runs_hooks_whatever_its_code() {
    extern "C" fn fail(_launch: *const c_void) -> u32 {
        std::env::var("CODE").unwrap().parse().unwrap()
    }
    for code in ["220", "999", "1", "12345"] {
        in_own_process_with(&[("CURAIL_DRIVER", "sim"), ("CODE", code)], || {
            // SAFETY: the type is the header's.
            let register: extern "C" fn(*const c_char, extern "C" fn(*const c_void) -> u32) -> i32 =
                unsafe { sim::control("curail_sim_register_kernel") };
            register(c"fault".as_ptr(), fail);
            let gpu = Gpu::new(Context::primary(0).unwrap());
            let (stream, (hook, hooks), (function, functions)) =
                (gpu.stream(), channel(), channel());
            let opaque = Buffer::opaque(&gpu.context, 1, move || hook.send(()).unwrap()).unwrap();
            let gate = gpu.gate(&stream);
            // SAFETY: the kernel touches no memory.
            unsafe { stream.launch(gpu.kernel("fault"), one_thread(), &[]) }.unwrap();
            stream
                .host_function(&[Use::write(&opaque)], move |status| function.send(status).unwrap())
                .unwrap();
            drop((opaque, gate));

            hooks.recv_timeout(PATIENCE).unwrap();
            assert_fails(
                functions.recv_timeout(PATIENCE).unwrap(),
                ErrorKind::Fatal,
                &[code, "restart"],
            );
            assert_fails(stream.synchronize(PATIENCE), ErrorKind::Fatal, &[code]);
            let context = gpu.context.clone();
            drop((stream, gpu));
            context.close(PATIENCE).unwrap();
        });
    }
}

#[test]
fn a_fault_ends_every_context_on_its_device() {
    in_own_process(|| {
        let (stream, other) = (gpu().stream(), Gpu::new(Context::separate(0, 0).unwrap()));
        let faulting = other.stream();
        // SAFETY: the kernel's one access faults.
        drop(unsafe { faulting.launch(other.kernel("fault"), one_thread(), &[]) });
        assert_fails(
            faulting.synchronize(PATIENCE),
            ErrorKind::Fatal,
            &["any context on the device"],
        );
        assert_fails(stream.synchronize(PATIENCE), ErrorKind::Fatal, &[]);
    });
}

fn check_launches(function: sys::CUfunction) {
    // SAFETY: the function stays loaded.
    let kernel = unsafe { Kernel::borrow(&gpu().context, function) }.unwrap();
    add_with(&kernel, LaunchConfig::linear(3)).unwrap();
    add_with(&kernel, LaunchConfig::linear(3).shared_bytes(60 << 10)).unwrap();
}

#[test]
fn a_librarys_kernel_and_a_function_that_is_not_loaded_yet_are_borrowed() {
    in_own_process(|| {
        if !has_driver(12040) {
            return;
        }
        let ptx = CString::new(TESTING_PTX).unwrap();
        let (no_options, no_values) = (null_mut(), null_mut());
        let code = ptx.as_ptr().cast();
        let library =
            made!(cuLibraryLoadData(code, no_options, no_values, 0, no_options, no_values, 0));
        let kernel: sys::CUkernel = made!(cuLibraryGetKernel(library, c"add_scalar".as_ptr()));
        check_launches(kernel.cast());

        // SAFETY: a CUDA compiler made the PTX.
        let module = unsafe { curail::Module::load(&gpu().context, ptx.as_bytes()) }.unwrap();
        let mut functions = vec![null_mut(); TESTING_PTX.matches(".entry").count()];
        let count = functions.len() as u32;
        raw!(cuModuleEnumerateFunctions(functions.as_mut_ptr(), count, module.as_raw()));
        let is_add = |&function: &sys::CUfunction| {
            let name = made!(cuFuncGetName(function));
            // SAFETY: the name is a C string of the driver's.
            (unsafe { std::ffi::CStr::from_ptr(name) }) == c"add_scalar"
        };
        check_launches(functions.into_iter().find(is_add).unwrap());
    });
}

/// A green context of sixteen multiprocessors, and a stream of it.
fn green_context() -> (sys::CUcontext, sys::CUstream) {
    let ([mut whole, mut part], mut groups) = ([sys::CUdevResource::default(); 2], 1);
    raw!(cuDeviceGetDevResource(0, &mut whole, sys::CU_DEV_RESOURCE_TYPE_SM));
    raw!(cuDevSmResourceSplitByCount(&mut part, &mut groups, &whole, null_mut(), 0, 16));
    let description = made!(cuDevResourceGenerateDesc(&mut part, 1));
    let green = made!(cuGreenCtxCreate(description, 0, sys::CU_GREEN_CTX_DEFAULT_STREAM));
    let stream = made!(cuGreenCtxStreamCreate(green, sys::CU_STREAM_NON_BLOCKING, 0));
    (made!(cuCtxFromGreenCtx(green)), stream)
}

#[test]
fn a_green_context_and_its_streams_share_all_with_the_primary_one() {
    in_own_process(|| {
        if !has_driver(12050) {
            return;
        }
        let (primary, (raw_context, raw)) = (gpu().stream(), green_context());
        // SAFETY: the context and the stream are never destroyed.
        let (green, streams) = unsafe {
            let green = Gpu::new(Context::borrow(raw_context).unwrap());
            let borrow = |context| Stream::borrow(context, raw).unwrap();
            let streams = [borrow(&gpu().context), borrow(&green.context), green.stream(), primary];
            (green, streams)
        };
        // SAFETY: the stream is live.
        assert_eq!(unsafe { inspect::stream(streams[2].as_raw()) }.unwrap().context, raw_context);

        for owner in [gpu(), &green] {
            let words = owner.buffer::<u32>(Device, 4);
            // SAFETY: the stream is live.
            unsafe { inspect::together(raw, &[words.as_raw()]) }.unwrap();
            let capture = Capture::begin(&[&streams[2], &streams[3]]).unwrap();
            streams[2..].iter().for_each(|stream| gpu().add(stream, &words, &words, 50).unwrap());
            let graph = capture.end().unwrap();
            for stream in &streams {
                stream.fill(&words.slice(..1).unwrap(), 0).unwrap();
                gpu().add(stream, &words, &words, 1).unwrap();
                green.add(stream, &words, &words, 10).unwrap();
                stream.replay(&graph).unwrap();
            }
            assert_eq!(download(&streams[0], &words), [111, 444, 444, 444]);
        }
    });
}

#[test]
fn a_copy_between_an_array_and_another_devices_pool_is_refused_with_the_remedy() {
    on_simulator("two-gpus", || {
        let array = Buffer::<u8>::array(&gpu().context, [16, 4]).unwrap();
        let there = pool_memory(&Context::primary(1).unwrap(), 64);
        assert_fails(gpu().stream().copy(&array, &there), ErrorKind::Unsupported, &["own GPU"]);
    });
}
