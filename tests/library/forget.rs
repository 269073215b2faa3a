//! Forgetting or dropping a guard, slot, capture or future gives no access to memory in flight.

use std::future::IntoFuture;
use std::mem::forget;
use std::task::{self, Waker};

use curail::MemoryKind::Pinned;
use curail::{Capture, ErrorKind, Pipeline, PipelineOptions, Wait};
use curail_testing::order::*;
use curail_testing::*;

const LEN: usize = 256;

#[test]
fn a_forgotten_guard_keeps_its_bytes_mapped_and_alive() {
    let (stream, buffer) = (gpu().stream(), gpu().buffer::<u32>(Pinned, LEN));
    let leaked = Box::leak(Box::new(buffer.map_mut(Wait::TRY).unwrap()));
    let bytes: &'static mut [u32] = leaked;
    bytes.fill(1);
    assert_fails(stream.fill(&buffer, 2), ErrorKind::Busy, &["mapped"]);
    assert_fails(buffer.map(Wait::FOREVER), ErrorKind::Busy, &["mapped"]);
    let address = buffer.as_raw();
    drop(buffer);
    let next = gpu().buffer::<u32>(Pinned, LEN);
    assert_ne!(next.as_raw(), address);
    assert_eq!(bytes, [1; LEN]);

    forget(next.map(Wait::TRY).unwrap());
    assert_fails(stream.fill(&next, 2), ErrorKind::Busy, &["mapped"]);
}

#[test]
fn a_forgotten_or_dropped_future_leaves_its_work_ordered() {
    let (stream, buffer) = (gpu().stream(), gpu().buffer::<u32>(Pinned, LEN));
    for (value, abandon) in [(1, forget as fn(_)), (2, drop)] {
        let gate = gpu().gate(&stream);
        stream.fill(&buffer, value).unwrap();
        let mut future = Box::pin(stream.record().unwrap().into_future());
        assert!(future.as_mut().poll(&mut task::Context::from_waker(Waker::noop())).is_pending());
        abandon(future);
        assert_fails(buffer.map(A_WHILE), ErrorKind::Timeout, &[]);
        drop(gate);
        assert_eq!(*buffer.map(PATIENCE).unwrap(), [value; LEN]);
    }
}

#[test]
fn a_forgotten_slot_is_never_given_out_again_and_keeps_its_memory() {
    let options = PipelineOptions::new(LEN, LEN).depth(1);
    let pipeline: Pipeline = Pipeline::new(&gpu().context, options).unwrap();
    let slot = pipeline.acquire(Wait::TRY).unwrap();
    let (stream, input) = (slot.stream().clone(), slot.input().clone());
    let mut frame = vec![1; LEN];
    slot.upload(&frame).unwrap();
    forget(slot);
    frame.fill(2);
    assert_fails(pipeline.acquire(Wait::TRY), ErrorKind::Busy, &[]);
    assert_fails(pipeline.receive(&mut frame, Wait::TRY), ErrorKind::Busy, &[]);
    drop(pipeline);
    assert_eq!(download(&stream, &input), [1; LEN]);
}

#[test]
fn a_forgotten_capture_runs_nothing_and_refuses_the_hosts_memory() {
    in_own_process(|| {
        let (stream, buffer) = (gpu().stream(), gpu().buffer::<u32>(Pinned, LEN));
        forget(Capture::begin(&[&stream]).unwrap());
        stream.fill(&buffer, 1).unwrap();
        assert_fails(stream.download(&mut [0; LEN], &buffer), ErrorKind::Capture, &[]);
        assert_fails(stream.synchronize(Wait::FOREVER), ErrorKind::Capture, &[]);
        drop(stream);
        let elsewhere = move || {
            assert_eq!(*buffer.map(Wait::TRY).unwrap(), [0; LEN]);
            gpu().stream().fill(&buffer, 2).unwrap();
            assert_eq!(*buffer.map(PATIENCE).unwrap(), [2; LEN]);
        };
        std::thread::spawn(elsewhere).join().unwrap();
    });
}
