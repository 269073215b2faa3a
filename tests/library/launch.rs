//! Launches: their arguments and shapes.

use std::sync::mpsc;

use curail::ErrorKind::{Busy, InvalidArgument, WrongContext, WrongThread};
use curail::{Arg, Context, LaunchConfig, MemoryKind, Stream, Use, Wait, sys};
use curail_testing::order::assert_held_up;
use curail_testing::*;

#[test]
fn the_count_and_sizes_of_arguments_are_checked() {
    if !sys::driver().unwrap().has("cuFuncGetParamInfo") {
        return skip("this driver cannot tell a kernel's parameters");
    }
    let (stream, buffer) = (gpu().stream(), gpu().buffer::<u32>(MemoryKind::Device, 1));
    let launch = |name, args: &[Arg]| {
        // SAFETY: the wrong arguments are refused, and the right ones cover one element.
        unsafe { stream.launch(gpu().kernel(name), one_thread(), args) }
    };
    let (at, word, long) = (Arg::output(&buffer), Arg::value(&1u32), Arg::value(&1u64));
    let refused = |args: &[Arg], why| {
        assert_fails(launch("add_scalar", args), InvalidArgument, &["add_scalar", why]);
    };
    refused(&[at, at, word], "3 arguments are given, but the kernel takes 4");
    refused(&[at, at, word, long, long], "5 arguments");
    refused(&[at, at, word, word], "argument 3 has 4 bytes, but the kernel's parameter has 8");
    refused(&[at, at, at, long], "argument 2 has 8 bytes");
    assert_fails(launch("fault", &[word]), InvalidArgument, &["takes 0"]);
    launch("add_scalar", &[at, Arg::indirect(Use::read(&buffer)), at, word, long]).unwrap();
    assert_eq!(download(&stream, &buffer), [1]);
}

#[test]
fn shapes_beyond_the_device_are_refused_and_all_others_launch() {
    everywhere(|| {
        let kernel = gpu().kernel("add_scalar");
        for (config, shown) in [
            (LaunchConfig::new([0, 1, 1], [1; 3]), "0x1x1 blocks"),
            (LaunchConfig::new([1; 3], [1, 0, 1]), "1x0x1 threads"),
            (LaunchConfig::new([1; 3], [64, 32, 1]), "64x32x1 threads"),
            (LaunchConfig::new([1; 3], [1, 1, 65]), "1x1x65 threads"),
            (LaunchConfig::new([1; 3], [1 << 16, 1 << 16, 1]), "65536x65536x1 threads"),
            (LaunchConfig::new([1, 1 << 16, 1], [1; 3]), "1x65536x1 blocks"),
            (one_thread().shared_bytes(1 << 20), "1048576 shared bytes"),
            (one_thread().shared_bytes(u32::MAX), "4294967295 shared bytes"),
        ] {
            assert_fails(add_with(kernel, config), InvalidArgument, &[shown]);
        }
        for config in [LaunchConfig::new([2, 3, 4], [8, 4, 2]), LaunchConfig::linear(0)] {
            add_with(kernel, config.shared_bytes(48 << 10)).unwrap();
        }
    });
}

#[test]
fn shared_memory_beyond_the_default_is_asked_for_unseen() {
    if gpu().context.device().info().unwrap().capability < (7, 0) {
        return skip("this GPU has no more than the default");
    }
    let kernel = Gpu::new(gpu().context.clone()).kernel("add_scalar").clone();
    for size in [60 << 10, 64 << 10, 50 << 10] {
        add_with(&kernel, one_thread().shared_bytes(size)).unwrap();
    }
    // Static shared memory lowers a kernel's limit in the same way.
    let attribute = sys::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    // SAFETY: the function is live.
    let lower =
        || unsafe { sys::driver().unwrap().cuFuncSetAttribute(kernel.as_raw(), attribute, 1024) };
    assert_eq!(gpu().context.with_current(lower).unwrap(), sys::CUDA_SUCCESS);
    add_with(&kernel, one_thread().shared_bytes(2048)).unwrap();
}

#[test]
fn a_kernel_or_buffer_of_another_device_is_refused() {
    sim::on_simulator("two-gpus", || {
        let other = Gpu::new(Context::primary(1).unwrap());
        let (here, there) = (gpu().stream(), Stream::new(&other.context).unwrap());
        let far = other.buffer::<u32>(MemoryKind::Device, 1);
        assert_fails(gpu().add(&there, &far, &far, 1), WrongContext, &["the kernel", "device 1"]);
        assert_fails(gpu().add(&here, &far, &far, 1), WrongContext, &["the buffer", "device 1"]);
        other.add(&there, &far, &far, 1).unwrap();
        assert_eq!(download(&there, &far), [1]);
    });
}

#[test]
fn the_last_of_any_number_of_claims_is_ordered() {
    everywhere(|| {
        let (writer, reader) = (gpu().stream(), gpu().stream());
        let others: Vec<_> = (0..70).map(|_| gpu().buffer::<u32>(MemoryKind::Device, 1)).collect();
        // Around the most arguments that need no allocation, and the most claims that need no search.
        for count in [0, 11, 12, 13, 14, 15, 70] {
            let [input, output] = [(); 2].map(|()| holding(&writer, MemoryKind::Device, &[1u32]));
            writer.synchronize(PATIENCE).unwrap();
            let gate = gpu().gate(&writer);
            gpu().add(&writer, &input, &input, 10).unwrap();

            let mut args: Vec<_> =
                others[..count].iter().map(|other| Arg::indirect(Use::read(other))).collect();
            args.extend([Arg::input(&input), Arg::output(&output)]);
            args.extend([Arg::value(&100u32), Arg::value(&1u64)]);
            // SAFETY: the kernel reads and writes one element.
            unsafe { reader.launch(gpu().kernel("add_scalar"), one_thread(), &args) }.unwrap();
            assert_held_up(&reader);
            drop(gate);
            assert_eq!(download(&writer, &output), [111], "{count} other claims");
        }
    });
}

#[test]
fn a_refused_launch_leaves_no_claim_behind() {
    everywhere(|| {
        let stream = gpu().stream();
        let [free, mapped] = [(); 2].map(|()| holding(&stream, MemoryKind::Pinned, &[1u32]));
        stream.synchronize(PATIENCE).unwrap();
        let (gate, view) = (gpu().gate(&stream), mapped.map(Wait::FOREVER).unwrap());
        assert_fails(gpu().add(&stream, &free, &mapped, 1), Busy, &["cannot launch", "mapped"]);
        assert_eq!(*free.map_mut(order::A_WHILE).unwrap(), [1]);
        drop((view, gate));
        gpu().add(&stream, &free, &mapped, 1).unwrap();
        assert_eq!(download(&stream, &mapped), [2]);
    });
}

#[test]
fn a_launch_from_a_host_function_is_refused_and_other_threads_launch_meanwhile() {
    in_own_process(|| {
        let (stream, theirs, ours) = (gpu().stream(), gpu().stream(), gpu().stream());
        let numbers = holding(&ours, MemoryKind::Device, &[1u32]);
        let ((report, heard), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
        let shared = numbers.slice(..).unwrap();
        let function = move |_| {
            report.send(gpu().add(&theirs, &shared, &shared, 100)).unwrap();
            released.recv_timeout(PATIENCE).unwrap_err();
        };
        stream.host_function(&[], function).unwrap();
        assert_fails(heard.recv_timeout(PATIENCE).unwrap(), WrongThread, &["add_scalar"]);
        gpu().add(&ours, &numbers, &numbers, 10).unwrap();
        drop(release);
        stream.synchronize(PATIENCE).unwrap();
        assert_eq!(download(&ours, &numbers), [11]);
    });
}

#[test]
fn a_chain_costs_one_launch_and_one_event_each_and_reuses_its_events() {
    // The first driver cannot tell a kernel's parameters.
    for (profile, launch) in [("jetson-nano", "cuLaunchKernel"), ("discrete", "cuLaunchKernelEx")] {
        sim::on_simulator(profile, || {
            let stream = gpu().stream();
            let numbers = holding(&stream, MemoryKind::Device, &[0u32]);
            let chain = || {
                (0..50).for_each(|_| gpu().add(&stream, &numbers, &numbers, 1).unwrap());
                stream.synchronize(PATIENCE).unwrap();
            };
            (0..10).for_each(|_| chain());
            let names = [launch, "cuEventRecord", "cuStreamWaitEvent", "cuEventCreate"];
            let before = names.map(|name| sim::calls(Some(name)));
            (0..10).for_each(|_| chain());
            let made: [_; 4] = std::array::from_fn(|i| sim::calls(Some(names[i])) - before[i]);
            assert_eq!(made, [500, 500, 0, 0]);
            assert_eq!(download(&stream, &numbers), [1000]);
        });
    }
}
