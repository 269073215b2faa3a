use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, Ordering};

use curail_testing::raw::*;

fn primary_state() -> (u32, i32) {
    let (mut flags, mut active) = (0, 0);
    ok!(cuDevicePrimaryCtxGetState(0, &mut flags, &mut active));
    (flags & CU_CTX_SCHED_MASK, active)
}

#[test]
fn an_unknown_code_has_no_name() {
    assert_eq!(driver().unwrap().error_name(700), Some("CUDA_ERROR_ILLEGAL_ADDRESS"));
    assert_eq!(cu!(cuGetErrorName(12345, &mut null())), CUDA_ERROR_INVALID_VALUE);
}

#[test]
fn a_device_past_the_last_is_invalid() {
    let count = get!(cuDeviceGetCount());
    assert_eq!(cu!(cuDeviceGet(&mut 0, count)), CUDA_ERROR_INVALID_DEVICE);
}

#[test]
fn retaining_activates_the_primary_context_but_does_not_make_it_current() {
    in_own_process(&[], || {
        assert_eq!(primary_state().1, 0);
        let _: CUcontext = get!(cuDevicePrimaryCtxRetain(0));
        assert_eq!(primary_state().1, 1);
        assert!(current().is_null());
        assert_eq!(cu!(cuMemAlloc_v2(&mut 0, 4)), CUDA_ERROR_INVALID_CONTEXT);
        assert_eq!(cu!(cuCtxPopCurrent_v2(&mut null_mut())), CUDA_ERROR_INVALID_CONTEXT);
    });
}

#[test]
fn the_last_release_ends_the_primary_context_but_does_not_pop_it() {
    in_own_process(&[], || {
        needs!(has("cuDevicePrimaryCtxRelease_v2"));
        let context = get!(cuDevicePrimaryCtxRetain(0));
        ok!(cuCtxPushCurrent_v2(context));
        ok!(cuDevicePrimaryCtxRelease_v2(0));
        assert_eq!((primary_state().1, current()), (0, context));
        assert_eq!(cu!(cuMemAlloc_v2(&mut 0, 4)), CUDA_ERROR_CONTEXT_IS_DESTROYED);
    });
}

#[test]
fn the_first_flag_setter_refuses_an_active_context() {
    in_own_process(&[], || {
        ok!(cuDevicePrimaryCtxSetFlags(0, CU_CTX_SCHED_BLOCKING_SYNC));
        let _gpu = Gpu::take();
        assert_eq!(primary_state(), (CU_CTX_SCHED_BLOCKING_SYNC, 1));
        let result = cu!(cuDevicePrimaryCtxSetFlags(0, CU_CTX_SCHED_SPIN));
        assert_eq!(result, CUDA_ERROR_PRIMARY_CONTEXT_ACTIVE);
    });
}

#[test]
fn a_reset_context_returns_at_the_same_address_with_a_new_id() {
    in_own_process(&[], || {
        needs!(has("cuCtxGetId"));
        let gpu = Gpu::take();
        let (mut before, mut after) = (0, 0);
        ok!(cuCtxGetId(gpu.context, &mut before));
        let memory = device_memory(4);
        let buffer_id = pointer_attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, memory);

        ok!(cuDevicePrimaryCtxReset_v2(0));
        assert_eq!(current(), gpu.context);
        assert_ne!(cu!(cuCtxGetId(gpu.context, &mut after)), CUDA_SUCCESS);

        let revived: CUcontext = get!(cuDevicePrimaryCtxRetain(0));
        ok!(cuCtxGetId(revived, &mut after));
        assert_eq!(revived, gpu.context);
        assert_ne!(before, after);
        assert_ne!(pointer_attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, memory), buffer_id);
    });
}

#[test]
fn a_created_context_is_current_until_it_is_destroyed() {
    let gpu = Gpu::take();
    let separate = get!(cuCtxCreate_v2(0, 0));
    assert_eq!(current(), separate);
    ok!(cuCtxDestroy_v2(separate));
    assert_eq!(current(), gpu.context);
}

#[test]
fn an_event_is_recorded_in_its_own_context_but_waited_for_in_any() {
    let gpu = Gpu::take();
    let event = event_on(stream());
    let separate = get!(cuCtxCreate_v2(0, 0));
    let foreign = stream();
    assert_eq!(cu!(cuEventRecord(event, foreign)), CUDA_ERROR_INVALID_HANDLE);
    ok!(cuStreamWaitEvent(foreign, event, 0));
    ok!(cuCtxSetCurrent(gpu.context));
    assert_eq!(launch_as(gpu.spin, (1, 1), foreign, &[0]), CUDA_ERROR_INVALID_HANDLE);
    ok!(cuCtxDestroy_v2(separate));
}

#[test]
fn streams_and_events_are_polled_without_a_current_context() {
    let gpu = Gpu::take();
    let stream = stream();
    let event = event_on(stream);
    ok!(cuCtxSetCurrent(null_mut()));
    ok!(cuEventSynchronize(event));
    ok!(cuEventQuery(event));
    ok!(cuStreamQuery(stream));
    let mut context = null_mut();
    ok!(cuStreamGetCtx(stream, &mut context));
    assert_eq!(context, gpu.context);
}

#[test]
fn a_fault_is_sticky_and_host_functions_never_run_after_it() {
    static HAS_RUN: AtomicBool = AtomicBool::new(false);
    extern "C" fn note(_: *mut std::ffi::c_void) {
        HAS_RUN.store(true, Ordering::SeqCst);
    }
    in_own_process(&[], || {
        let gpu = Gpu::take();
        let (faulting, idle, fault) = (stream(), stream(), function(gpu.testing, c"fault"));
        let gate = gpu.gate(faulting);
        launch(fault, faulting, &[]);
        ok!(cuLaunchHostFunc(faulting, Some(note), null_mut()));
        let event = event_on(faulting);
        gate.open();

        assert_eq!(cu!(cuStreamSynchronize(faulting)), CUDA_ERROR_ILLEGAL_ADDRESS);
        assert_eq!(cu!(cuEventQuery(event)), CUDA_ERROR_ILLEGAL_ADDRESS);
        assert_eq!(cu!(cuStreamQuery(idle)), CUDA_ERROR_ILLEGAL_ADDRESS);
        assert_eq!(cu!(cuMemAlloc_v2(&mut 0, 4)), CUDA_ERROR_ILLEGAL_ADDRESS);
        ok!(cuCtxPushCurrent_v2(gpu.context));
        ok!(cuCtxPopCurrent_v2(&mut null_mut()));
        std::thread::sleep(std::time::Duration::from_millis(50));
        assert!(!HAS_RUN.load(Ordering::SeqCst));
    });
}
