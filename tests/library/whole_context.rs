//! Waiting for a whole context, its priorities, and its access to a peer.

use std::time::Duration;

use curail::ErrorKind::{Busy, Capture, Timeout, Unsupported, WrongContext};
use curail::MemoryKind::{Device, Pinned};
use curail::{Context, Stream, StreamOptions, Wait};
use curail_testing::order::{A_WHILE, assert_held_up, manual};
use curail_testing::raw::*;
use curail_testing::sim::on_simulator;
use curail_testing::{Gpu, download, in_own_process, *};

#[test]
fn a_wait_for_the_context_covers_every_stream_also_those_that_are_gone() {
    let check = || {
        curail::check::start();
        let (context, landed) = (&gpu().context, manual(gpu().buffer::<u32>(Pinned, 8)));
        let (gated, gate) = (gpu().stream(), |stream| gpu().gate(stream));
        let gate = gate(&gated);
        for index in 0..8 {
            let stream = gpu().stream();
            stream.wait_stream(&gated).unwrap();
            stream.fill(&landed.slice(index..=index).unwrap(), 1).unwrap();
        }
        assert_fails(context.synchronize(Wait::TRY), Busy, &[]);
        assert_fails(context.synchronize(A_WHILE), Timeout, &["wait for the context"]);
        drop(gate);
        std::thread::sleep(A_WHILE);
        context.synchronize(PATIENCE).unwrap();
        assert_eq!(*landed.map(Wait::TRY).unwrap(), [1; 8]);
        assert!(curail::check::take_race().is_none());
    };
    in_own_process(check);
    on_simulator("jetson-nano", check);
}

#[test]
fn it_covers_work_that_curail_has_never_heard_of() {
    let check = || {
        let (context, landed) = (&gpu().context, manual(gpu().buffer::<u32>(Pinned, 1)));
        let queue = || {
            let theirs = stream();
            launch(gpu().kernel("spin").as_raw(), theirs, &[50_000_000]);
            ok!(cuMemsetD32Async(landed.as_raw(), 5, 1, theirs));
        };
        context.with_current(queue).unwrap();
        context.synchronize(PATIENCE).unwrap();
        assert_eq!(*landed.map(Wait::TRY).unwrap(), [5]);
        context.synchronize(Wait::TRY).unwrap();
    };
    in_own_process(check);
    on_simulator("jetson-nano", check);
}

#[test]
fn it_never_breaks_a_capture_of_curails() {
    in_own_process(|| {
        let (context, stream, counter) = (&gpu().context, gpu().stream(), gpu().buffer(Device, 1));
        let capture = curail::Capture::begin(&[&stream]).unwrap();
        assert_fails(context.synchronize(PATIENCE), Capture, &["break the capture"]);
        drop(capture);
        std::thread::scope(|threads| {
            let capturing = threads.spawn(|| {
                for _ in 0..300 {
                    let capture = curail::Capture::begin(&[&stream]).unwrap();
                    gpu().add(&stream, &counter, &counter, 1).unwrap();
                    stream.replay(&capture.end().unwrap()).unwrap();
                }
            });
            while !capturing.is_finished() {
                assert!(context.synchronize(PATIENCE).err().is_none_or(|e| e.kind() == Capture));
            }
        });
        assert_eq!(download(&stream, &counter), [300]);
    });
}

#[test]
fn the_priority_range_is_what_streams_get() {
    let (context, range) = (&gpu().context, gpu().context.priority_range().unwrap());
    assert!(*range.start() < 0 && *range.end() == 0);
    let urgent = Stream::with_options(context, StreamOptions::new().priority(i32::MIN)).unwrap();
    let mut priority = 0;
    context.with_current(|| ok!(cuStreamGetPriority(urgent.as_raw(), &mut priority))).unwrap();
    assert_eq!(priority, *range.start());
}

#[test]
fn with_peer_access_a_kernel_uses_another_devices_buffer_in_order() {
    on_simulator("two-gpus", || {
        let (near, far) = (gpu(), Gpu::new(Context::primary(1).unwrap()));
        let (here, there) = (near.stream(), far.stream());
        let (ours, theirs) = (near.buffer::<u32>(Device, 4), far.buffer::<u32>(Device, 4));
        assert_fails(near.add(&here, &theirs, &ours, 1), WrongContext, &["enable peer access"]);
        for _ in 0..2 {
            near.context.enable_peer_access(&far.context).unwrap();
        }
        let gate = far.gate(&there);
        there.fill(&theirs, 10).unwrap();
        near.add(&here, &theirs, &theirs, 1).unwrap();
        assert_held_up(&here);
        drop(gate);
        assert_eq!(download(&there, &theirs), [11; 4]);
        assert_fails(far.add(&there, &ours, &theirs, 1), WrongContext, &["peer access"]);
        there.synchronize(Duration::from_secs(5)).unwrap();
    });
}

#[test]
fn devices_that_cannot_be_peers_are_named() {
    on_simulator("two-gpus", || {
        let (near, far) = (gpu(), Gpu::new(Context::primary(1).unwrap()));
        sim::fail(Some("cuCtxEnablePeerAccess"), 1, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
        let words = ["device 0 has no peer access to device 1", "no link"];
        assert_fails(near.context.enable_peer_access(&far.context), Unsupported, &words);
        let theirs = far.buffer(Device, 4);
        assert_fails(near.add(&near.stream(), &theirs, &theirs, 1), WrongContext, &[]);
    });
    in_own_process(|| {
        let (context, second) = (&gpu().context, Context::separate(0, 0).unwrap());
        context.enable_peer_access(context).unwrap();
        assert_fails(context.enable_peer_access(&second), Unsupported, &["one GPU"]);
    });
}
