//! Contexts, handles and calls that are used wrongly.

use std::ptr::null_mut;

use curail_testing::raw::*;
use curail_testing::{cu, get, ok};

use crate::watched::*;

#[test]
fn a_second_context_and_its_handles_are_named() {
    let program = twins(|gpu, [one, _], fixed| {
        let decoders = if fixed { gpu.context } else { get!(cuCtxCreate_v2(0, 0)) };
        ok!(cuCtxSetCurrent(decoders));
        let decoded = get!(cuEventCreate(0));
        ok!(cuCtxSetCurrent(gpu.context));
        assert_eq!(cu!(cuEventRecord(decoded, one)) == CUDA_SUCCESS, fixed);
    });
    let phrases = [
        "the primary context of GPU 0, made",
        "a separate context of GPU 0, made",
        "The event is of another context",
    ];
    program.finds(&["second-context", "wrong-context"]).says(&phrases);
}

#[test]
fn contexts_that_follow_each_other_are_no_misuse() {
    let program = program(|_| {
        for _ in 0..3 {
            let context = get!(cuCtxCreate_v2(0, 0));
            copy(pinned_memory(PAGES), device_memory(PAGES), PAGES, stream());
            ok!(cuCtxDestroy_v2(context));
        }
    });
    program.run("fixed").has(&[]);
}

#[test]
fn an_event_that_is_never_recorded_is_named_unless_a_loop_has_only_begun() {
    let program = twins(|_, [one, two], fixed| {
        let ring: [CUevent; 4] = [(); 4].map(|()| get!(cuEventCreate(0)));
        for &event in ring.iter().cycle().take(6) {
            ok!(cuStreamWaitEvent(two, event, 0));
            fixed.then(|| ok!(cuEventRecord(event, one)));
        }
    });
    program.finds(&["unrecorded-event"]).says(&["waited for by stream 2"]);
}

#[test]
fn a_wait_of_the_host_for_a_new_event_is_wrong_only_after_work() {
    let program = twins(|gpu, [one, _], fixed| {
        let event = get!(cuEventCreate(0));
        (!fixed).then(|| launch(gpu.spin, one, &[0]));
        ok!(cuEventSynchronize(event));
    });
    program.finds(&["unrecorded-event"]).says(&["waited for by the host"]);
}

#[test]
fn a_failed_call_is_named_but_a_question_is_not() {
    let program = twins(|gpu, [one, _], fixed| {
        let gate = gpu.gate(one);
        assert_eq!(cu!(cuStreamQuery(one)), CUDA_ERROR_NOT_READY);
        gate.open();
        assert_ne!(
            cu!(cuModuleGetFunction(&mut null_mut(), gpu.testing, c"absent".as_ptr())),
            CUDA_SUCCESS
        );
        assert_ne!(cu!(cuDeviceGet(&mut 0, 99)), CUDA_SUCCESS);
        cu!(cuMemsetD8Async(device_memory(64), 0, if fixed { 64 } else { 1 << 40 }, one));
    });
    program
        .finds(&["failed-call"])
        .says(&["cuMemsetD8Async failed with CUDA_ERROR_INVALID_VALUE (1)"]);
}

#[test]
fn a_fault_is_named_once() {
    let program = program(|_| {
        let (gpu, one) = (Gpu::take(), stream());
        launch(function(gpu.testing, c"fault"), one, &[]);
        assert_ne!(cu!(cuStreamSynchronize(one)), CUDA_SUCCESS);
        assert_ne!(cu!(cuCtxSynchronize()), CUDA_SUCCESS);
    });
    let run = program.run("racy").has(&["failed-call"]).says(&["compute-sanitizer"]);
    assert_eq!(run.findings().len(), 1);
}
