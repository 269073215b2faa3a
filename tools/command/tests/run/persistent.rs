//! A timing event must not block a hardware queue that a persistent kernel depends on. `tests/unmodified` has
//! the programs that would hang on a GPU.

use curail_testing::raw::*;
use curail_testing::{get, ok};

use crate::watched::*;

#[test]
fn what_a_persistent_kernel_holds_up_is_timed_only_while_each_stream_has_a_queue() {
    let program = program(|argument| {
        let (streams, size) = argument.split_once(' ').unwrap();
        let (gpu, all) =
            (Gpu::take(), Vec::from_iter((0..streams.parse().unwrap()).map(|_| stream())));
        let (wait, flag) = (function(gpu.testing, c"wait_for_flag"), pinned_memory(4));
        let on_each: i32 = get!(cuOccupancyMaxActiveBlocksPerMultiprocessor(wait, 256, 0));
        let multiprocessors: i32 =
            get!(cuDeviceGetAttribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 0));
        let blocks = if size == "filling" { on_each * multiprocessors } else { 1 };
        let [x, y] = [4; 2].map(device_memory);
        assert_eq!(launch_as(wait, (blocks as u32, 256), all[0], &[flag, 1_000_000]), CUDA_SUCCESS);
        fill(y, 4, all[0]);
        gpu.add(all[1], x, x, 1);
        ok!(cuCtxSynchronize());
        // The host has waited for the persistent kernel, so these are timed.
        all[..2].iter().for_each(|&stream| launch(gpu.spin, stream, &[1000]));
        ok!(cuCtxSynchronize());
    });
    for (argument, timed) in [("2 small", 5), ("2 filling", 5), ("8 small", 3), ("8 filling", 2)] {
        let run = program.clone().fast().run(argument).has(&[]);
        assert_eq!(run.report["overlap"]["devices"][0]["operations"], timed, "{argument}");
        assert_eq!(run.report.to_string().contains("could not be timed"), timed < 5, "{argument}");
    }
}
