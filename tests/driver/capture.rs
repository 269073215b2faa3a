use std::ptr::null_mut;

use curail_testing::raw::*;

fn capturing(mode: u32) -> CUstream {
    let stream = stream();
    ok!(cuStreamBeginCapture_v2(stream, mode));
    stream
}

fn end(stream: CUstream) -> CUresult {
    cu!(cuStreamEndCapture(stream, &mut null_mut()))
}

/// The results of a query by another thread in `thread_mode`, and of the capture.
fn query_during(capture_mode: u32, mut thread_mode: u32) -> (CUresult, CUresult) {
    let _gpu = Gpu::take();
    let event = event_on(stream());
    ok!(cuEventSynchronize(event));
    let (stream, event) = (capturing(capture_mode), event as usize);
    let query = on_another_thread(|| {
        ok!(cuThreadExchangeStreamCaptureMode(&mut thread_mode));
        cu!(cuEventQuery(event as CUevent))
    });
    (query, end(stream))
}

#[test]
fn another_threads_query_breaks_a_global_capture() {
    assert_eq!(
        query_during(CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_GLOBAL),
        (CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
    );
}

#[test]
fn a_capture_survives_a_relaxed_thread_and_any_if_it_is_thread_local() {
    let survives = (CUDA_SUCCESS, CUDA_SUCCESS);
    assert_eq!(
        query_during(CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_RELAXED),
        survives
    );
    assert_eq!(
        query_during(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, CU_STREAM_CAPTURE_MODE_GLOBAL),
        survives
    );
}

#[test]
fn a_broken_capture_refuses_work_until_it_is_ended() {
    let gpu = Gpu::take();
    let stream = capturing(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    let allocation = cu!(cuMemAlloc_v2(&mut 0, 4));
    let mut status = 0;
    ok!(cuStreamIsCapturing(stream, &mut status));
    let results = (launch_as(gpu.spin, (1, 1), stream, &[0]), end(stream));
    assert_eq!(allocation, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    assert_eq!(status, CU_STREAM_CAPTURE_STATUS_INVALIDATED);
    assert_eq!(
        results,
        (CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
    );
    launch(gpu.spin, stream, &[0]);
}

#[test]
fn a_misshapen_launch_breaks_its_capture() {
    let gpu = Gpu::take();
    let stream = capturing(CU_STREAM_CAPTURE_MODE_RELAXED);
    let results = (launch_as(gpu.spin, (1, 2048), stream, &[0]), end(stream));
    assert_eq!(results, (CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED));
}

#[test]
fn a_captured_event_cannot_be_queried() {
    let _gpu = Gpu::take();
    let stream = capturing(CU_STREAM_CAPTURE_MODE_RELAXED);
    let query = cu!(cuEventQuery(event_on(stream)));
    end(stream);
    assert_eq!(query, CUDA_ERROR_CAPTURED_EVENT);
}

#[test]
fn a_capture_cannot_wait_for_outside_work_or_another_capture() {
    let gpu = Gpu::take();
    let outside = stream();
    launch(gpu.spin, outside, &[0]);
    let event = event_on(outside);
    let [isolated, first, second] = [CU_STREAM_CAPTURE_MODE_RELAXED; 3].map(capturing);
    let waits = (
        cu!(cuStreamWaitEvent(isolated, event, 0)),
        cu!(cuStreamWaitEvent(second, event_on(first), 0)),
    );
    for stream in [isolated, first, second] {
        end(stream);
    }
    assert_eq!(waits, (CUDA_ERROR_STREAM_CAPTURE_ISOLATION, CUDA_ERROR_STREAM_CAPTURE_MERGE));
}

#[test]
fn a_fork_must_rejoin() {
    let gpu = Gpu::take();
    let (origin, branch) = (capturing(CU_STREAM_CAPTURE_MODE_RELAXED), stream());
    ok!(cuStreamWaitEvent(branch, event_on(origin), 0));
    launch(gpu.spin, branch, &[0]);
    assert_eq!(end(origin), CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
}

#[test]
fn the_legacy_stream_is_neither_captured_nor_usable_beside_a_blocking_capture() {
    let gpu = Gpu::take();
    let begin = |stream| cu!(cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    assert_eq!(begin(CU_STREAM_LEGACY), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    let blocking = get!(cuStreamCreateWithPriority(CU_STREAM_DEFAULT, 0));
    assert_eq!(begin(blocking), CUDA_SUCCESS);
    let result = launch_as(gpu.spin, (1, 1), CU_STREAM_LEGACY, &[0]);
    end(blocking);
    assert_eq!(result, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
}

#[test]
fn a_graph_runs_only_when_replayed_and_keeps_its_edges() {
    let gpu = Gpu::take();
    let (origin, branch) = (stream(), stream());
    let (a, b) = (upload(&[0; 4], origin), device_memory(4));
    ok!(cuStreamBeginCapture_v2(origin, CU_STREAM_CAPTURE_MODE_RELAXED));
    gpu.add(origin, a, b, 1);
    ok!(cuStreamWaitEvent(branch, event_on(origin), 0));
    gpu.add(branch, b, a, 10);
    ok!(cuStreamWaitEvent(origin, event_on(branch), 0));
    let mut graph = null_mut();
    ok!(cuStreamEndCapture(origin, &mut graph));
    let executable = get!(cuGraphInstantiate(graph, null_mut(), null_mut(), 0));
    ok!(cuGraphDestroy(graph));
    assert_eq!(download_word(a, origin), 0);

    // Replays of one graph are ordered, whatever their streams.
    for stream in [origin, branch, origin] {
        ok!(cuGraphLaunch(executable, stream));
    }
    ok!(cuGraphExecDestroy(executable));
    assert_eq!(download_word(a, origin), 33);
}

#[test]
fn a_peer_copy_cannot_be_captured() {
    let gpu = Gpu::take();
    let (stream, target, source) = (stream(), device_memory(4096), device_memory(4096));
    let other = get!(cuCtxCreate_v2(0, 0));
    let far = device_memory(4096);
    ok!(cuCtxPopCurrent_v2(&mut std::ptr::null_mut()));
    ok!(cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    ok!(cuMemcpyAsync(target, source, 4096, stream));
    let refused = cu!(cuMemcpyPeerAsync(far, other, source, gpu.context, 4096, stream));
    assert_eq!(refused, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    cu!(cuStreamEndCapture(stream, &mut std::ptr::null_mut()));
    ok!(cuCtxDestroy_v2(other));
}
