//! Streams: their options, their pool, and waiting on and for them.

use std::time::{Duration, Instant};

use curail::{ErrorKind, MemoryKind, Stream, StreamOptions, Wait, sys};
use curail_testing::*;

const BRIEFLY: Duration = Duration::from_millis(20);

fn with(options: StreamOptions) -> Stream {
    Stream::with_options(&gpu().context, options).unwrap()
}

/// The stream's flags and priority, as the driver has them.
fn as_the_driver_sees(stream: &Stream) -> (u32, i32) {
    let (driver, mut flags, mut priority) = (sys::driver().unwrap(), 0, 0);
    // SAFETY: the stream is live, and the pointers are to live locals.
    let ask = || unsafe {
        assert_eq!(driver.cuStreamGetFlags(stream.as_raw(), &mut flags), sys::CUDA_SUCCESS);
        assert_eq!(driver.cuStreamGetPriority(stream.as_raw(), &mut priority), sys::CUDA_SUCCESS);
    };
    stream.context().with_current(ask).unwrap();
    (flags, priority)
}

#[test]
fn a_stream_is_non_blocking_and_ordinary_unless_asked_and_the_pool_keeps_them_apart() {
    let options = StreamOptions::new();
    for _ in 0..2 {
        assert_eq!(as_the_driver_sees(&gpu().stream()), (sys::CU_STREAM_NON_BLOCKING, 0));
        assert_eq!(as_the_driver_sees(&with(options.blocking(true))), (sys::CU_STREAM_DEFAULT, 0));
        assert_eq!(as_the_driver_sees(&with(options.priority(-1))).1, -1);
    }
    assert!((-100..0).contains(&as_the_driver_sees(&with(options.priority(i32::MIN))).1));
    assert_eq!(as_the_driver_sees(&with(options.priority(i32::MAX))).1, 0);
}

#[test]
fn an_idle_stream_is_reused_without_its_label_and_a_busy_one_is_not() {
    in_own_process(|| {
        let first = gpu().stream();
        first.set_label("decoder");
        let raw = first.as_raw();
        drop(first);
        let second = gpu().stream();
        assert!(second.as_raw() == raw && second.label() != "decoder");

        let _gate = gpu().gate(&second);
        drop(second);
        let third = gpu().stream();
        assert!(third.as_raw() != raw && third.query().unwrap());
    });
}

#[test]
fn the_pool_is_bounded() {
    sim::on_simulator("discrete", || {
        (0..100).for_each(|_| drop(gpu().stream()));
        assert_eq!(sim::calls(Some("cuStreamCreateWithPriority")), 1);
        drop((0..200).map(|_| gpu().stream()).collect::<Vec<_>>());
        eventually("the surplus is destroyed", || sim::count("streams", -1) <= 64);
    });
}

#[test]
fn a_busy_stream_is_busy_then_times_out_then_finishes() {
    let stream = gpu().stream();
    stream.set_label("encoder");
    assert!(stream.query().unwrap());
    stream.synchronize(Wait::TRY).unwrap();
    let gate = gpu().gate(&stream);
    assert!(!stream.query().unwrap());
    assert_fails(stream.synchronize(Duration::ZERO), ErrorKind::Busy, &["encoder"]);
    let timed = Wait::from(BRIEFLY);
    for wait in [timed, timed.spinning(), timed.sleeping()] {
        let start = Instant::now();
        assert_fails(stream.synchronize(wait), ErrorKind::Timeout, &["encoder", "goes on"]);
        assert!(start.elapsed() >= BRIEFLY);
    }
    drop(gate);
    stream.synchronize(Duration::MAX).unwrap();
    assert!(stream.query().unwrap());
}

#[test]
fn waiting_for_one_stream_ignores_the_others() {
    let (busy, other) = (gpu().stream(), gpu().stream());
    let _gate = gpu().gate(&busy);
    gpu().spin(&other, Duration::from_millis(1));
    other.synchronize(PATIENCE).unwrap();
    assert!(!busy.query().unwrap());
}

#[test]
fn a_stream_waits_for_what_others_have_queued_so_far_and_no_more() {
    everywhere(|| {
        let [a, b, joined] = [(); 3].map(|()| gpu().stream());
        let (gate_a, gate_b) = (gpu().gate(&a), gpu().gate(&b));
        for other in [&a, &b, &joined] {
            joined.wait_stream(other).unwrap();
        }
        let _later = gpu().gate(&a);
        drop(gate_a);
        assert_fails(joined.synchronize(BRIEFLY), ErrorKind::Timeout, &[]);
        drop(gate_b);
        joined.synchronize(PATIENCE).unwrap();
        assert!(!a.query().unwrap());
    });
}

#[test]
fn a_wait_covers_work_queued_on_the_raw_stream() {
    let (gpu, stream, held) = (gpu(), gpu().stream(), gpu().stream());
    let gate = gpu.gate(&held);
    let opened = held.record().unwrap();
    // SAFETY: the stream and the event are live.
    let wait =
        || unsafe { sys::driver().unwrap().cuStreamWaitEvent(stream.as_raw(), opened.as_raw(), 0) };
    assert_eq!(gpu.context.with_current(wait).unwrap(), sys::CUDA_SUCCESS);
    assert!(!stream.query().unwrap());
    assert_fails(stream.synchronize(BRIEFLY), ErrorKind::Timeout, &[]);
    drop(gate);
    stream.synchronize(PATIENCE).unwrap();
}

#[test]
fn dropping_a_busy_stream_does_not_block_and_its_work_finishes() {
    let (stream, buffer) = (gpu().stream(), gpu().buffer::<u32>(MemoryKind::Pinned, 1));
    let gate = gpu().gate(&stream);
    stream.fill(&buffer, 7).unwrap();
    drop(stream);
    assert_fails(buffer.map(Wait::TRY), ErrorKind::Busy, &[]);
    drop(gate);
    assert_eq!(*buffer.map(PATIENCE).unwrap(), [7]);
}

#[test]
fn threads_share_a_stream() {
    let (stream, counter) = (gpu().stream(), gpu().buffer::<u32>(MemoryKind::Device, 1));
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                (0..500).for_each(|_| gpu().add(&stream, &counter, &counter, 1).unwrap())
            });
        }
    });
    assert_eq!(download(&stream, &counter), [2000]);
}
