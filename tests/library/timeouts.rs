//! A timeout holds whatever other threads do.

use std::time::{Duration, Instant};

use curail::MemoryKind::{Device, Managed, Pinned};
use curail::{
    Access, Buffer, BufferOptions, Context, ErrorKind, Module, Pipeline, PipelineOptions, Stream,
    Wait,
};
use curail_testing::*;

const BRIEF: Duration = Duration::from_micros(100);
/// Far less than a gate stays closed, and far more than a busy machine is late.
const TOO_LATE: Duration = Duration::from_secs(3);

/// Runs `disturb` on a second thread while `stream` is behind a gate, and waits in every way.
fn check_waits_beside(disturb: impl FnOnce(&Stream) + Send) {
    let (context, stream) = (&gpu().context, gpu().stream());
    let buffer = gpu().buffer::<u8>(Pinned, 64);
    let attached =
        Buffer::<u32>::new(context, BufferOptions::from(Managed).force_attach(true), 4).unwrap();
    let fetched = gpu().buffer::<u32>(Managed, 1 << 18);
    [&attached, &fetched].into_iter().for_each(|used| gpu().add(&stream, used, used, 1).unwrap());
    let pipeline: Pipeline = Pipeline::new(context, PipelineOptions::new(64, 64)).unwrap();
    let closing = Context::separate(0, 0).unwrap();
    drop(Buffer::<u8>::new(&closing, Pinned, 64).unwrap());
    stream.synchronize(PATIENCE).unwrap();
    // Now others may queue work on it unseen, and a wait has to cover that.
    stream.as_raw();

    let gate = gpu().gate(&stream);
    stream.fill(&buffer, 1).unwrap();
    let (event, slot) = (stream.record().unwrap(), pipeline.acquire(Wait::TRY).unwrap());
    stream.fill(slot.output(), 1).unwrap();
    slot.submit(64).unwrap();
    let closing = std::cell::Cell::new(Some(closing));
    std::thread::scope(|scope| {
        scope.spawn(|| disturb(&stream));
        std::thread::sleep(Duration::from_millis(200));
        let in_time = |what: &str, wait: &dyn Fn() -> curail::Result<()>| {
            let (start, outcome) = (Instant::now(), wait());
            assert!(start.elapsed() < TOO_LATE, "{what} took {:?}", start.elapsed());
            outcome
        };
        let waits = [
            in_time("the stream", &|| stream.synchronize(BRIEF)),
            in_time("the event", &|| event.synchronize(BRIEF)),
            in_time("the buffer", &|| buffer.synchronize(Access::Read, BRIEF)),
            in_time("a map", &|| buffer.map(BRIEF).map(drop)),
            in_time("a result", &|| pipeline.receive(&mut [0; 64], BRIEF).map(drop)),
        ];
        waits.into_iter().for_each(|wait| assert_fails(wait, ErrorKind::Timeout, &[]));
        in_time("a query", &|| stream.query().map(|idle| assert!(!idle))).unwrap();
        // These have no work to wait for, but have to call on the driver.
        let others = [
            in_time("an attachment", &|| attached.map(BRIEF).map(drop)),
            in_time("a prefetch", &|| fetched.map(BRIEF).map(drop)),
            in_time("closing", &|| closing.take().unwrap().close(BRIEF)),
        ];
        others.into_iter().filter(Result::is_err).for_each(|wait| {
            assert_fails(wait, ErrorKind::Timeout, &[]);
        });
        drop(gate);
    });
    stream.synchronize(PATIENCE).unwrap();
}

#[test]
fn waits_end_in_time_while_another_thread_is_stuck_in_the_drivers_full_queue() {
    in_own_process(|| {
        let words = gpu().buffer::<u32>(Device, 1);
        check_waits_beside(|stream| {
            (0..3000).for_each(|_| gpu().add(stream, &words, &words, 1).unwrap())
        });
    });
}

#[test]
fn waits_end_in_time_while_another_thread_frees_memory() {
    in_own_process(|| {
        drop(gpu().buffer::<u8>(Pinned, 1 << 20));
        check_waits_beside(|stream| stream.context().trim().unwrap());
    });
}

#[test]
fn waits_end_in_time_while_another_thread_loads_a_module() {
    in_own_process(|| {
        let ptx = include_bytes!("../../kernels/frames.ptx");
        // SAFETY: a CUDA compiler made the PTX.
        check_waits_beside(|stream| drop(unsafe { Module::load(stream.context(), ptx) }.unwrap()));
    });
}

#[test]
fn a_wait_for_a_stream_that_others_use_covers_their_earlier_work_and_not_our_later() {
    for wait in [Wait::FOREVER, PATIENCE.into()] {
        let stream = gpu().stream();
        stream.as_raw();
        let first = gpu().gate(&stream);
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| stream.synchronize(wait));
            std::thread::sleep(Duration::from_millis(300));
            let _second = gpu().gate(&stream);
            drop(first);
            let start = Instant::now();
            waiter.join().unwrap().unwrap();
            assert!(start.elapsed() < TOO_LATE);
        });
    }
}
