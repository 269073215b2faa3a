//! Races between streams, and the kinds of order that prevent them.

use std::ffi::c_void;
use std::ptr::{null, null_mut};

use curail_testing::raw::*;
use curail_testing::{cu, get, ok};

use crate::watched::*;

const RACE: &[&str] = &["stream-race"];

fn zeros(size: usize) -> u64 {
    let address = device_memory(size);
    ok!(cuMemsetD8Async(address, 0, size, null_mut()));
    ok!(cuCtxSynchronize());
    address
}

#[test]
fn copies_race_by_exact_bytes() {
    let program = twins(|_, [one, two], fixed| {
        let x = device_memory(4096);
        fill(x, if fixed { 1000 } else { 1001 }, one);
        fill(x + 1000, 1000, two);
    });
    program.finds(RACE).says(&[
        "byte 1000 of",
        "a fill on stream 1",
        "a fill on stream 2",
        "Record an event on stream 1",
    ]);
}

#[test]
fn tiles_race_only_where_their_rows_meet() {
    let program = twins(|_, [one, two], fixed| {
        let [x, source] = [1024 * 64; 2].map(device_memory);
        for (start, width, stream) in [(0, if fixed { 512 } else { 513 }, one), (512, 512, two)] {
            let tile = CUDA_MEMCPY2D {
                srcMemoryType: CU_MEMORYTYPE_DEVICE,
                srcDevice: source,
                srcPitch: 1024,
                dstMemoryType: CU_MEMORYTYPE_DEVICE,
                dstDevice: x,
                dstPitch: 1024,
                dstXInBytes: start,
                WidthInBytes: width,
                Height: 64,
                ..Default::default()
            };
            ok!(cuMemcpy2DAsync_v2(&tile, stream));
        }
    });
    program.finds(RACE);
}

#[test]
fn a_race_is_found_although_the_timing_hid_it() {
    let program = twins(|gpu, [one, two], fixed| {
        let [x, y] = [zeros(4), zeros(4)];
        gpu.add(one, x, x, 1);
        std::thread::sleep(std::time::Duration::from_millis(60));
        fixed.then(|| order(one, two));
        gpu.add(two, x, y, 1);
        assert_eq!(download_word(y, two), 2);
    });
    program.finds(RACE).says(&["written by the kernel", "read by the kernel", "add_scalar"]);
}

#[test]
fn a_closed_kernel_is_seen_to_write() {
    let program = twins(|_, [one, two], fixed| {
        let (add, [x, y, z]) = (closed(c"add_scalar"), [4096; 3].map(zeros));
        launch(add, one, &[x, y, 1, 32]);
        launch(add, two, &[if fixed { x } else { y }, z, 1, 32]);
    });
    let run = program.fast().finds(RACE).says(&[
        "Possible race between streams",
        "Not certain: A kernel is given a pointer to this byte",
        "only the first byte behind each pointer",
    ]);
    assert_eq!((run.checked("launches_by_pointers"), run.checked("launches_by_code")), (2, 0));
}

#[test]
fn a_closed_reader_is_not_taken_for_the_writer_beside_it() {
    let program = twins(|_, [one, two], _| {
        let (add, [x, y, z]) = (closed(c"add_scalar"), [4096; 3].map(zeros));
        launch(add, one, &[x, y, 1, 32]);
        fill(x, 4096, two);
        ok!(cuCtxSynchronize());
        launch(add, one, &[x, y, 1, 32]);
        launch(add, two, &[x, z, 1, 32]);
    });
    program.in_both_ways("racy", |run| {
        assert_eq!(run.findings().len(), 1, "{}", run.text());
        run.has(RACE).says(&["read by the kernel", "written by a fill"])
    });
}

#[test]
fn kernels_may_share_a_counter_by_atomic_operations() {
    let program = twins(|gpu, streams, _| {
        let (count, counter) = (function(gpu.testing, c"count_atomically"), zeros(4));
        streams.into_iter().for_each(|stream| launch(count, stream, &[counter, 100]));
    });
    program.in_both_ways("fixed", |run| run.has(&[]));
}

#[test]
fn the_default_stream_orders_only_blocking_streams() {
    let program = twins(|_, [non_blocking, _], fixed| {
        let (x, blocking) = (device_memory(64), get!(cuStreamCreate(CU_STREAM_DEFAULT)));
        fill(x, 64, null_mut());
        fill(x, 64, if fixed { blocking } else { non_blocking });
    });
    program.finds(RACE).says(&["on the default stream"]);
}

#[test]
fn per_thread_streams_are_not_ordered_with_each_other() {
    type Fill = unsafe extern "C" fn(u64, u8, usize, CUstream) -> CUresult;
    let program = twins(|_, _, fixed| {
        // This is how the runtime API gets a function, when it is built for per-thread streams.
        let flags = if fixed {
            CU_GET_PROC_ADDRESS_LEGACY_STREAM
        } else {
            CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM
        };
        let (x, mut found) = (device_memory(64), null_mut());
        ok!(cuGetProcAddress_v2(
            c"cuMemsetD8Async".as_ptr(),
            &mut found,
            12000,
            flags.into(),
            null_mut()
        ));
        let found = unsafe { std::mem::transmute::<*mut c_void, Fill>(found) };
        let fill = || assert_eq!(unsafe { found(x, 1, 64, null_mut()) }, CUDA_SUCCESS);
        fill();
        on_another_thread(fill);
    });
    program.finds(RACE).says(&["the per-thread stream of thread"]);
}

#[test]
fn what_one_thread_has_waited_for_all_have() {
    let program = twins(|_, [one, two], fixed| {
        let (x, handle) = (device_memory(64), one as usize);
        fill(x, 64, one);
        fixed.then(|| on_another_thread(|| ok!(cuStreamSynchronize(handle as CUstream))));
        fill(x, 64, two);
    });
    program.finds(RACE);
}

#[test]
fn a_free_waits_for_all_work() {
    let program = twins(|_, [one, two], fixed| {
        let [x, unrelated] = [64; 2].map(device_memory);
        fill(x, 64, one);
        fixed.then(|| ok!(cuMemFree_v2(unrelated)));
        fill(x, 64, two);
    });
    program.finds(RACE);
}

#[test]
fn an_event_that_is_recorded_too_early_is_named() {
    let program = twins(|_, [one, two], fixed| {
        let (x, event) = (device_memory(64), event_on(one));
        fill(x, 64, one);
        fixed.then(|| ok!(cuEventRecord(event, one)));
        ok!(cuStreamWaitEvent(two, event, 0));
        fill(x, 64, two);
    });
    program.finds(RACE).says(&["this event was recorded before the work"]);
}

#[test]
fn stream_ordered_memory_is_freed_too_early() {
    let program = twins(|_, [one, two], fixed| {
        let x = get!(cuMemAllocAsync(4096, one));
        fill(x, 4096, one);
        // The fill gets time to run, since a use after the free would end the context.
        std::thread::sleep(std::time::Duration::from_millis(300));
        ok!(cuMemFreeAsync(x, if fixed { one } else { two }));
        fill(get!(cuMemAllocAsync(4096, two)), 4096, two);
    });
    program.finds(RACE).says(&[
        "stream-ordered memory",
        "freed on stream 2",
        "Free the memory on stream 1",
    ]);
}

#[test]
fn a_value_in_memory_orders_streams() {
    let program = twins(|_, [one, two], fixed| {
        let (x, flag) = (device_memory(64), zeros(4));
        fixed.then(|| fill(x, 64, one));
        ok!(cuStreamWriteValue32_v2(one, flag, 1, 0));
        (!fixed).then(|| fill(x, 64, one));
        ok!(cuStreamWaitValue32_v2(two, flag, 1, CU_STREAM_WAIT_VALUE_GEQ));
        fill(x, 64, two);
    });
    program.finds(RACE);
}

#[test]
fn work_behind_a_wait_of_unknown_cause_is_counted_and_not_called_a_race() {
    let program = twins(|gpu, [one, two], _| {
        let (x, flag) = (device_memory(64), zeros(4));
        fill(x, 64, one);
        gpu.add(one, flag, flag, 1);
        ok!(cuStreamWaitValue32_v2(two, flag, 1, CU_STREAM_WAIT_VALUE_GEQ));
        fill(x, 64, two);
    });
    program.run("fixed").has(&[]).says(&["1 operation came behind a wait for a flag"]);
}

#[test]
fn the_host_may_wait_for_work_through_a_flag() {
    let program = twins(|_, [one, two], _| {
        let (x, flag) = (device_memory(64), zeros(4));
        ok!(cuStreamWaitValue32_v2(two, flag, 1, CU_STREAM_WAIT_VALUE_GEQ));
        fill(x, 64, one);
        ok!(cuStreamWriteValue32_v2(one, flag, 1, 0));
        ok!(cuStreamSynchronize(two));
        fill(x, 64, two);
    });
    program.on_simulator("discrete").run("fixed").has(&[]);
}

#[test]
fn a_closed_kernel_that_never_writes_at_its_pointers_is_only_doubted() {
    let program = twins(|_, [one, two], _| {
        let x = zeros(4096);
        launch(closed(c"nothing"), one, &[x, 0, 0]);
        std::thread::sleep(std::time::Duration::from_millis(300));
        fill(x, 64, two);
    });
    let run = program.fast().run("fixed").has(&[]).says(&[
        "Too doubtful to count as races: 1 unordered pair.",
        "written by a fill on stream 2",
        "Not certain: A kernel has never changed the memory",
    ]);
    assert_eq!(run.doubtful().len(), 1);
}

#[test]
fn a_pointer_that_is_twice_in_a_structure_is_seen_to_be_written_through() {
    let program = twins(|_, [one, two], fixed| {
        // A matrix product from cuBLAS has its result as an input too, deep in its parameters.
        let last = ".param .u64 add_scalar_param_3";
        let ptx = TESTING_PTX.replace(last, ".param .align 8 .b8 add_scalar_param_3[80]");
        let add = function(load(&(ptx + &"\n".repeat(9 << 20))).unwrap(), c"add_scalar");
        let [x, y] = [4096; 2].map(zeros);
        launch(add, one, &[x, y, 1, 1024, 0, y + 2048, 0, y + 2048, 0, 0, 0, 0, 0]);
        fixed.then(|| order(one, two));
        ok!(cuMemcpyDtoDAsync_v2(x + 1024, y + 2048, 4, two));
    });
    program.fast().finds(RACE).says(&["byte 2048 of", "written by the kernel add_scalar"]);
}

fn launch_graph(graph: CUgraph, stream: CUstream) {
    ok!(cuGraphLaunch(get!(cuGraphInstantiateWithFlags(graph, 0)), stream));
}

#[test]
fn the_branches_of_a_capture_race() {
    let program = twins(|gpu, [one, two], fixed| {
        let ([x, y], mut graph) = ([4; 2].map(zeros), null_mut());
        ok!(cuStreamBeginCapture_v2(one, CU_STREAM_CAPTURE_MODE_GLOBAL));
        order(one, two);
        fill(x, 4, one);
        fixed.then(|| order(one, two));
        gpu.add(two, x, y, 1);
        order(two, one);
        ok!(cuStreamEndCapture(one, &mut graph));
        launch_graph(graph, one);
    });
    program.finds(RACE).says(&["Race within a graph"]);
}

#[test]
fn a_built_graph_races_with_a_stream() {
    let program = twins(|gpu, [one, two], fixed| {
        let (x, graph) = (device_memory(64), get!(cuGraphCreate(0)));
        let node = CUDA_MEMSET_NODE_PARAMS {
            dst: x,
            pitch: 0,
            value: 1,
            elementSize: 4,
            width: 16,
            height: 1,
        };
        let _: CUgraphNode = get!(cuGraphAddMemsetNode(graph, null(), 0, &node, gpu.context));
        launch_graph(graph, one);
        fill(x + 60, 4, if fixed { one } else { two });
    });
    program.finds(RACE).says(&["bytes 60..64"]);
}

#[test]
fn streams_of_two_devices_race() {
    let program = twins(|gpu, [one, _], fixed| {
        let x = device_memory(64);
        fill(x, 64, one);
        let (filled, second) = (event_on(one), get!(cuDevicePrimaryCtxRetain(1)));
        ok!(cuCtxSetCurrent(second));
        let (y, other) = (device_memory(64), stream());
        // This waits for the second device alone.
        ok!(cuCtxSynchronize());
        fixed.then(|| ok!(cuStreamWaitEvent(other, filled, 0)));
        assert_eq!(cu!(cuMemcpyPeerAsync(y, second, x, gpu.context, 64, other)), CUDA_SUCCESS);
    });
    program.on_simulator("two-gpus").finds(RACE).says(&["stream 3 of GPU 1"]);
}

#[test]
fn an_old_driver_still_gives_the_races_of_kernels_with_ptx() {
    let program = twins(|gpu, [one, two], fixed| {
        let [x, y] = [4; 2].map(zeros);
        fill(x, 4, one);
        gpu.add(if fixed { one } else { two }, x, y, 1);
        launch(closed(c"add_scalar"), two, &[x, x, 1, 1]);
    });
    program
        .on_simulator("jetson-nano")
        .fast()
        .finds(RACE)
        .says(&["1 kernel had unknown parameters"]);
}

#[test]
fn a_small_blocking_upload_is_only_doubted_before_a_closed_kernel() {
    let program = twins(|_, [one, _], _| {
        let (add, [x, y]) = (closed(c"add_scalar"), [4096; 2].map(zeros));
        ok!(cuMemcpyHtoD_v2(x, [1_u32; 8].as_ptr().cast(), 32));
        launch(add, one, &[x, y, 1, 8]);
    });
    assert_eq!(program.fast().run("racy").has(&[]).doubtful().len(), 1);
}
