//! Events: querying, waiting and timing.

use std::time::Duration;

use curail::{Context, ErrorKind, Event, Stream, Wait, sys};
use curail_testing::*;

const BRIEFLY: Duration = Duration::from_millis(20);

#[test]
fn an_event_completes_with_the_work_before_it_and_ignores_the_work_after() {
    everywhere(|| {
        let stream = gpu().stream();
        let before = gpu().gate(&stream);
        let event = stream.record().unwrap();
        event.set_label("decoded");
        let _after = gpu().gate(&stream);
        assert!(!event.query().unwrap());
        assert_fails(event.synchronize(Wait::TRY), ErrorKind::Busy, &["decoded"]);
        assert_fails(event.synchronize(BRIEFLY), ErrorKind::Timeout, &["decoded"]);
        drop(before);
        event.synchronize(PATIENCE).unwrap();
        assert!(event.query().unwrap() && !stream.query().unwrap());
    });
}

#[test]
fn an_event_outlives_its_stream_and_stays_complete_while_later_ones_are_not() {
    let stream = gpu().stream();
    let event = stream.record().unwrap();
    drop(stream);
    eventually("it completes by queries alone", || event.query().unwrap());
    let stream = gpu().stream();
    let _gate = gpu().gate(&stream);
    let later: Vec<Event> = (0..100).map(|_| stream.record().unwrap()).collect();
    assert!(event.query().unwrap() && !later.iter().any(|event| event.query().unwrap()));
}

#[test]
fn a_wait_holds_even_if_the_event_is_dropped_and_others_are_recorded() {
    let [held, waiting, idle] = [(); 3].map(|()| gpu().stream());
    let gate = gpu().gate(&held);
    waiting.wait_event(&held.record().unwrap()).unwrap();
    (0..20).for_each(|_| idle.record().unwrap().synchronize(PATIENCE).unwrap());
    assert_fails(waiting.synchronize(BRIEFLY), ErrorKind::Timeout, &[]);
    drop(gate);
    waiting.synchronize(PATIENCE).unwrap();
}

#[test]
fn a_stream_waits_for_another_devices_event() {
    sim::on_simulator("two-gpus", || {
        let (here, there) = (gpu().stream(), Stream::new(&Context::primary(1).unwrap()).unwrap());
        let gate = gpu().gate(&here);
        let start = here.record_timed().unwrap();
        there.wait_event(&start).unwrap();
        assert_fails(there.synchronize(BRIEFLY), ErrorKind::Timeout, &[]);
        drop(gate);
        let end = there.record_timed().unwrap();
        end.synchronize(PATIENCE).unwrap();
        assert_fails(end.elapsed_since(&start), ErrorKind::WrongContext, &["device 1"]);
    });
}

#[test]
fn timed_events_measure_the_work_between_them() {
    everywhere(|| {
        let (stream, wall) = (gpu().stream(), std::time::Instant::now());
        let start = stream.record_timed().unwrap();
        gpu().spin(&stream, BRIEFLY);
        let end = stream.record_timed().unwrap();
        end.synchronize(PATIENCE).unwrap();
        let elapsed = end.elapsed_since(&start).unwrap();
        assert!(elapsed >= BRIEFLY * 9 / 10, "{elapsed:?}");
        assert!(sim::is_simulator() || elapsed <= wall.elapsed(), "{elapsed:?}");
        assert_eq!(start.elapsed_since(&end).unwrap(), Duration::ZERO);
    });
}

#[test]
fn timing_an_untimed_or_unfinished_event_says_which() {
    let stream = gpu().stream();
    let (start, untimed) = (stream.record_timed().unwrap(), stream.record().unwrap());
    untimed.set_label("plain");
    stream.synchronize(PATIENCE).unwrap();
    assert_fails(
        start.elapsed_since(&untimed),
        ErrorKind::InvalidArgument,
        &["plain", "not timed"],
    );
    let _gate = gpu().gate(&stream);
    let end = stream.record_timed().unwrap();
    assert_fails(end.elapsed_since(&start), ErrorKind::Busy, &["not finished"]);
}

#[test]
fn an_event_that_someone_else_records_is_waited_for_and_can_be_borrowed() {
    let (context, held, waiting) = (&gpu().context, gpu().stream(), gpu().stream());
    // SAFETY: it is recorded before any wait.
    let theirs = unsafe { Event::unrecorded(context) }.unwrap();
    let gate = gpu().gate(&held);
    // SAFETY: the event and the stream are live.
    let record = || unsafe { sys::driver().unwrap().cuEventRecord(theirs.as_raw(), held.as_raw()) };
    assert_eq!(context.with_current(record).unwrap(), sys::CUDA_SUCCESS);
    // SAFETY: `theirs` outlives the borrowed handle.
    let borrowed = unsafe { Event::borrow(context, theirs.as_raw()) }.unwrap();
    waiting.wait_event(&borrowed).unwrap();
    assert!(!borrowed.query().unwrap());
    assert_fails(waiting.synchronize(BRIEFLY), ErrorKind::Timeout, &[]);
    drop((borrowed, gate));
    theirs.synchronize(PATIENCE).unwrap();
    // SAFETY: NULL is checked for.
    let null = unsafe { Event::borrow(context, std::ptr::null_mut()) };
    assert_fails(null, ErrorKind::InvalidArgument, &["NULL"]);
}

#[test]
fn events_are_pooled() {
    sim::on_simulator("discrete", || {
        let stream = gpu().stream();
        for _ in 0..500 {
            stream.record_timed().unwrap();
            stream.record().unwrap().synchronize(PATIENCE).unwrap();
        }
        assert!(sim::calls(Some("cuEventCreate")) < 50);
    });
}
