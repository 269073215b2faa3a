use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::Ordering;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use curail_testing::raw::*;

#[test]
fn an_event_that_was_never_recorded_is_complete_but_has_no_time() {
    let _gpu = Gpu::take();
    let event = get!(cuEventCreate(CU_EVENT_DEFAULT));
    ok!(cuEventQuery(event));
    assert_eq!(cu!(cuEventElapsedTime(&mut 0.0, event, event)), CUDA_ERROR_INVALID_HANDLE);
}

#[test]
fn a_wait_keeps_the_record_that_it_saw() {
    let gpu = Gpu::take();
    let (held, waiting, idle) = (stream(), stream(), stream());
    let gate = gpu.gate(held);
    let event = event_on(held);
    ok!(cuStreamWaitEvent(waiting, event, 0));
    launch(gpu.spin, waiting, &[0]);
    ok!(cuEventRecord(event, idle));
    ok!(cuEventSynchronize(event));
    assert!(is_held(waiting));
    gate.open();
    ok!(cuStreamSynchronize(waiting));
}

#[test]
fn only_finished_timed_events_have_a_time() {
    let gpu = Gpu::take();
    let (stream, untimed) = (stream(), get!(cuEventCreate(CU_EVENT_DISABLE_TIMING)));
    let gate = gpu.gate(stream);
    let start = event_on(stream);
    launch(gpu.spin, stream, &[5_000_000]);
    let end = event_on(stream);
    ok!(cuEventRecord(untimed, stream));
    assert_eq!(cu!(cuEventElapsedTime(&mut 0.0, start, end)), CUDA_ERROR_NOT_READY);
    gate.open();
    ok!(cuStreamSynchronize(stream));
    let milliseconds: f32 = get!(cuEventElapsedTime(start, end));
    assert!(milliseconds > 4.9, "{milliseconds}");
    assert_eq!(cu!(cuEventElapsedTime(&mut 0.0, start, untimed)), CUDA_ERROR_INVALID_HANDLE);
}

#[test]
fn the_legacy_stream_says_nothing_about_a_non_blocking_one() {
    let gpu = Gpu::take();
    let held = stream();
    let _gate = gpu.gate(held);
    ok!(cuEventSynchronize(event_on(null_mut())));
    assert!(is_held(held));
}

#[test]
fn the_legacy_stream_orders_blocking_streams() {
    let gpu = Gpu::take();
    let first = get!(cuStreamCreateWithPriority(CU_STREAM_DEFAULT, 0));
    let gate = gpu.gate(first);
    launch(gpu.spin, CU_STREAM_LEGACY, &[0]);
    launch(gpu.spin, CU_STREAM_PER_THREAD, &[0]);
    assert!(is_held(CU_STREAM_PER_THREAD));
    gate.open();
    ok!(cuStreamSynchronize(CU_STREAM_PER_THREAD));
    ok!(cuStreamQuery(first));
}

#[test]
fn each_thread_has_its_own_per_thread_stream() {
    let gpu = Gpu::take();
    let _gate = gpu.gate(CU_STREAM_PER_THREAD);
    on_another_thread(|| ok!(cuStreamSynchronize(CU_STREAM_PER_THREAD)));
    assert!(is_held(CU_STREAM_PER_THREAD));
}

#[test]
fn destroying_a_busy_stream_returns_at_once_and_its_work_still_runs() {
    let gpu = Gpu::take();
    let (stream, value) = (stream(), pinned_memory(4));
    word(value).store(1, Ordering::SeqCst);
    let gate = gpu.gate(stream);
    gpu.add(stream, value, value, 1);
    let event = event_on(stream);
    ok!(cuStreamDestroy_v2(stream));
    assert_eq!(cu!(cuEventQuery(event)), CUDA_ERROR_NOT_READY);
    gate.open();
    ok!(cuEventSynchronize(event));
    assert_eq!(word(value).load(Ordering::SeqCst), 2);
}

#[test]
fn a_priority_is_clamped_to_the_range() {
    let _gpu = Gpu::take();
    let (mut least, mut greatest, mut priority) = (0, 0, 0);
    ok!(cuCtxGetStreamPriorityRange(&mut least, &mut greatest));
    let stream = get!(cuStreamCreateWithPriority(CU_STREAM_NON_BLOCKING, -1000));
    ok!(cuStreamGetPriority(stream, &mut priority));
    assert_eq!(priority, greatest);
}

#[test]
fn a_host_function_runs_unasked_on_another_thread() {
    extern "C" fn send_thread(sender: *mut c_void) {
        let sender = unsafe { Box::<mpsc::Sender<std::thread::ThreadId>>::from_raw(sender.cast()) };
        sender.send(std::thread::current().id()).unwrap();
    }
    let _gpu = Gpu::take();
    let (sender, receiver) = mpsc::channel::<std::thread::ThreadId>();
    ok!(cuLaunchHostFunc(stream(), Some(send_thread), Box::into_raw(Box::new(sender)).cast()));
    let thread = receiver.recv_timeout(Duration::from_secs(20)).unwrap();
    assert_ne!(thread, std::thread::current().id());
}

#[test]
fn a_kernel_runs_although_the_host_makes_no_further_call() {
    let gpu = Gpu::take();
    let value = pinned_memory(4);
    word(value).store(1, Ordering::SeqCst);
    gpu.add(stream(), value, value, 1);
    let start = Instant::now();
    while word(value).load(Ordering::SeqCst) != 2 {
        assert!(start.elapsed() < Duration::from_secs(20));
        std::thread::sleep(Duration::from_millis(1));
    }
}
