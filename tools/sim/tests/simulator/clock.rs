use crate::*;

const MILLISECOND: u64 = 1_000_000;

/// The virtual milliseconds, rounded, that the logged work takes from first to last.
fn span() -> u64 {
    let log = take_log();
    let end = log.iter().map(|record| record.end).max().unwrap();
    (end - log[0].start + MILLISECOND / 2) / MILLISECOND
}

#[test]
fn one_copy_engine_overlaps_only_if_the_next_upload_is_issued_first() {
    simulate(NANO, || {
        let gpu = Gpu::take();
        // A millisecond on this link.
        let size = 10_000_000;
        let (host, device, first, second) =
            (pinned_memory(size), device_memory(size), stream(), stream());
        let up = |stream| ok!(cuMemcpyAsync(device, host, size, stream));
        let down = |stream| ok!(cuMemcpyAsync(host, device, size, stream));

        up(first);
        launch(gpu.spin, first, &[MILLISECOND]);
        down(first);
        up(second);
        ok!(cuCtxSynchronize());
        assert_eq!(span(), 4);

        up(first);
        launch(gpu.spin, first, &[MILLISECOND]);
        up(second);
        down(first);
        assert_eq!(span(), 3);
    });
}

#[test]
fn uploads_and_downloads_overlap_on_two_engines() {
    simulate(ORIN, || {
        let _gpu = Gpu::take();
        let size = 25_000_000;
        let (host, device) = (pinned_memory(size), device_memory(size));
        ok!(cuMemcpyAsync(device, host, size, stream()));
        ok!(cuMemcpyAsync(host, device, size, stream()));
        assert_eq!(span(), 1);
    });
}

#[test]
fn kernels_overlap_until_the_multiprocessors_or_connections_run_out() {
    simulate(&[], || {
        let gpu = Gpu::take();
        let streams = [(); 16].map(|()| stream());
        // 64 blocks of 1024 threads fill this device.
        for (count, blocks, milliseconds) in [(8, 1, 1), (16, 1, 2), (4, 32, 2), (3, 64, 3)] {
            for &stream in &streams[..count] {
                assert_eq!(
                    launch_as(gpu.spin, (blocks, 1024), stream, &[MILLISECOND]),
                    CUDA_SUCCESS
                );
            }
            ok!(cuCtxSynchronize());
            assert_eq!(span(), milliseconds, "{count} streams of {blocks} blocks");
        }
    });
}

#[test]
fn contexts_take_turns() {
    simulate(&[], || {
        let gpu = Gpu::take();
        launch(gpu.spin, stream(), &[MILLISECOND]);
        let _: CUcontext = get!(cuCtxCreate_v2(0, 0));
        launch(function(load(TESTING_PTX).unwrap(), c"spin"), stream(), &[MILLISECOND]);
        assert_eq!(span(), 2);
    });
}

#[test]
fn times_follow_host_waits_and_not_the_seed() {
    let times = outcomes(&[], || {
        let gpu = Gpu::take();
        let (first, second) = (stream(), stream());
        let start = event_on(first);
        launch(gpu.spin, first, &[MILLISECOND]);
        while cu!(cuStreamQuery(first)) == CUDA_ERROR_NOT_READY {
            std::thread::yield_now();
        }
        control!(advance_clock(3 * MILLISECOND => u64) -> u64);
        launch(gpu.spin, second, &[MILLISECOND]);
        let end = event_on(second);
        ok!(cuEventSynchronize(end));
        let milliseconds: f32 = get!(cuEventElapsedTime(start, end));
        eprint!("{milliseconds:.3}");
    });
    assert_eq!(times, ["5.010"]);
}
