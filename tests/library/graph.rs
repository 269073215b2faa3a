//! Capturing calls into graphs, and replaying them.

use std::time::Duration;

use curail::{
    Buffer, Capture, Context, ErrorKind, Graph, MemoryKind, Rect, Stream, StreamOptions, Wait,
};
use curail_testing::*;

const DELAY: Duration = Duration::from_millis(10);

fn words(kind: MemoryKind) -> Buffer<u32> {
    gpu().buffer(kind, 4)
}

fn capture(streams: &[&Stream], calls: impl FnOnce()) -> Graph {
    let capture = Capture::begin(streams).unwrap();
    calls();
    capture.end().unwrap()
}

fn adding(stream: &Stream, buffer: &Buffer<u32>, value: u32) -> Graph {
    capture(&[stream], || gpu().add(stream, buffer, buffer, value).unwrap())
}

#[test]
fn captured_work_runs_at_each_replay_and_not_before() {
    everywhere(|| {
        let (stream, counter) = (gpu().stream(), words(MemoryKind::Device));
        let graph = capture(&[&stream], || {
            (0..100).for_each(|_| gpu().add(&stream, &counter, &counter, 1).unwrap());
        });
        assert_eq!(download(&stream, &counter), [0; 4]);
        stream.replay(&graph).unwrap();
        gpu().stream().replay(&graph).unwrap();
        assert_eq!(download(&stream, &counter), [200; 4]);
    });
}

#[test]
fn an_empty_capture_replays() {
    let (a, b) = (gpu().stream(), gpu().stream());
    a.replay(&capture(&[&a, &b, &a], || ())).unwrap();
    a.synchronize(PATIENCE).unwrap();
}

#[test]
fn copies_fills_and_batches_are_captured_and_read_their_sources_at_the_replay() {
    everywhere(|| {
        let stream = gpu().stream();
        let [input, relay, output] = [(); 3].map(|()| words(MemoryKind::Pinned));
        let device = words(MemoryKind::Device);
        let half = |buffer: &Buffer<u32>, at| buffer.slice(at..at + 2).unwrap();
        let graph = capture(&[&stream], || {
            stream.fill(&device.cast().unwrap(), [8u32, 9]).unwrap();
            let evens = Rect { width: 1, rows: 2, target_pitch: 2, source_pitch: 2 };
            stream.copy_2d(&device, &input, evens).unwrap();
            let swap = [0, 2].map(|at| (half(&relay, at), half(&device, 2 - at)));
            stream.copy_batch(&swap.each_ref().map(|(to, from)| (to, from))).unwrap();
            stream.copy(&output, &relay).unwrap();
        });
        for base in [10, 20] {
            input.map_mut(PATIENCE).unwrap().copy_from_slice(&[base, 0, base + 1, 0]);
            stream.replay(&graph).unwrap();
            assert_eq!(*output.map(PATIENCE).unwrap(), [base + 1, 9, base, 9]);
        }
    });
}

#[test]
fn the_automatic_waits_between_streams_become_edges() {
    everywhere(|| {
        let gpu = gpu();
        let [a, b, c] = [(); 3].map(|()| gpu.stream());
        let [x, y, z] = [(); 3].map(|()| words(MemoryKind::Device));
        let graph = capture(&[&a, &b, &c], || {
            gpu.spin(&a, DELAY);
            gpu.add(&a, &x, &x, 1).unwrap();
            gpu.add(&b, &x, &y, 10).unwrap();
            gpu.spin(&c, 2 * DELAY);
            gpu.add(&c, &y, &z, 100).unwrap();
            a.fill(&y, 0).unwrap();
        });
        for round in 1..=3 {
            b.replay(&graph).unwrap();
            assert_eq!([&x, &y, &z].map(|buffer| download(&a, buffer)[3]), [round, 0, round + 110]);
        }
    });
}

#[test]
fn streams_that_share_nothing_stay_parallel_and_explicit_waits_join_them() {
    sim::on_simulator("discrete", || {
        let (gpu, a, b) = (gpu(), gpu().stream(), gpu().stream());
        let time_with = |between: &dyn Fn()| {
            let graph = capture(&[&a, &b], || {
                gpu.spin(&a, DELAY);
                between();
                gpu.spin(&b, DELAY);
            });
            let start = a.record_timed().unwrap();
            a.replay(&graph).unwrap();
            let end = a.record_timed().unwrap();
            end.synchronize(PATIENCE).unwrap();
            end.elapsed_since(&start).unwrap()
        };
        assert!(time_with(&|| ()) < DELAY * 3 / 2);
        assert!(time_with(&|| b.wait_stream(&a).unwrap()) >= DELAY * 2);
    });
}

#[test]
fn a_replay_is_ordered_against_other_work_by_its_buffers() {
    everywhere(|| {
        let gpu = gpu();
        let [before, replaying, after] = [(); 3].map(|()| gpu.stream());
        let [input, output] = [(); 2].map(|()| words(MemoryKind::Device));
        let graph = capture(&[&replaying], || gpu.add(&replaying, &input, &output, 1).unwrap());
        let gate = gpu.gate(&before);
        before.fill(&input, 41).unwrap();
        replaying.replay(&graph).unwrap();
        after.fill(&input, 0).unwrap();
        assert_fails(after.synchronize(DELAY), ErrorKind::Timeout, &[]);
        drop(gate);
        assert_eq!(download(&after, &output), [42; 4]);
    });
}

#[test]
fn a_replay_does_not_wait_for_work_on_other_bytes() {
    let (busy, stream) = (gpu().stream(), gpu().stream());
    let buffer = words(MemoryKind::Device);
    let (ours, theirs) = (buffer.slice(..2).unwrap(), buffer.slice(2..).unwrap());
    let graph = adding(&stream, &ours, 1);
    stream.replay(&graph).unwrap();
    assert_eq!(download(&stream, &ours), [1; 2]);
    let _gate = gpu().gate(&busy);
    busy.fill(&theirs, 5).unwrap();
    stream.replay(&graph).unwrap();
    assert_eq!(download(&stream, &ours), [2; 2]);
    assert!(!busy.query().unwrap());
}

#[test]
fn work_and_events_from_before_the_capture_are_waited_for_at_the_replay() {
    let (gpu, outside, stream) = (gpu(), gpu().stream(), gpu().stream());
    let counter = words(MemoryKind::Device);
    let gate = gpu.gate(&outside);
    let event = outside.record().unwrap();
    let graph = capture(&[&stream], || {
        stream.wait_event(&event).unwrap();
        gpu.add(&stream, &counter, &counter, 1).unwrap();
    });
    stream.replay(&graph).unwrap();
    assert_fails(stream.synchronize(DELAY), ErrorKind::Timeout, &[]);
    drop(gate);
    assert_eq!(download(&stream, &counter), [1; 4]);
}

#[test]
fn a_graph_keeps_its_buffers_and_kernels_alive() {
    everywhere(|| {
        let (stream, output) = (gpu().stream(), words(MemoryKind::Device));
        let graph = {
            let kernels = Gpu::new(gpu().context.clone());
            let input = holding(&stream, MemoryKind::Device, &[1, 2, 3, 4]);
            capture(&[&stream], || kernels.add(&stream, &input, &output, 10).unwrap())
        };
        stream.synchronize(PATIENCE).unwrap();
        let _strangers = [(); 8].map(|()| holding(&stream, MemoryKind::Device, &[99u32; 4]));
        stream.replay(&graph).unwrap();
        assert_eq!(download(&stream, &output), [11, 12, 13, 14]);
    });
}

#[test]
fn dropping_a_graph_and_its_buffer_in_flight_gives_no_error() {
    everywhere(|| {
        let (stream, output) = (gpu().stream(), words(MemoryKind::Device));
        let input = holding(&stream, MemoryKind::Device, &[5; 4]);
        let graph = capture(&[&stream], || gpu().add(&stream, &input, &output, 1).unwrap());
        stream.replay(&graph).unwrap();
        stream.fill(&output, 0).unwrap();
        let gate = gpu().gate(&stream);
        let opened = stream.record().unwrap();
        stream.replay(&graph).unwrap();
        drop((graph, input));
        assert!(!opened.query().unwrap(), "dropping blocked");
        let _stranger = holding(&gpu().stream(), MemoryKind::Device, &[99u32; 4]);
        drop(gate);
        assert_eq!(download(&stream, &output), [6; 4]);
        assert!(gpu().context.take_error().is_none());
    });
}

#[test]
fn a_dropped_graph_or_capture_leaves_nothing_in_the_driver() {
    sim::on_simulator("discrete", || {
        let (stream, counter) = (gpu().stream(), words(MemoryKind::Device));
        let graph = adding(&stream, &counter, 1);
        stream.replay(&graph).unwrap();
        assert_eq!(sim::count("graphs", -1), 2, "the executable graph and its template");
        drop((graph, Capture::begin(&[&stream]).unwrap()));
        eventually("no graph is left", || sim::count("graphs", -1) == 0);
    });
}

#[test]
fn what_cannot_be_captured_is_refused_with_the_reason_and_the_capture_goes_on() {
    everywhere(|| {
        let (gpu, stream, outside) = (gpu(), gpu().stream(), gpu().stream());
        let (counter, pinned) = (words(MemoryKind::Device), words(MemoryKind::Pinned));
        let large = gpu.buffer::<u8>(MemoryKind::Device, 3 << 20);
        let mut host = vec![1; large.len()];
        let other = adding(&stream, &counter, 1000);
        let refused = |result, reason| assert_fails(result, ErrorKind::Capture, &[reason]);
        let graph = capture(&[&stream], || {
            gpu.add(&stream, &counter, &counter, 1).unwrap();
            refused(stream.upload(&counter, &[7; 4]), "pageable memory");
            refused(stream.download(&mut [0; 4], &counter), "pageable memory");
            refused(stream.upload(&large, &host), "pageable memory");
            refused(stream.download(&mut host, &large), "memory again");
            refused(stream.upload_batch(&[(&counter, &[7; 4])]), "pageable memory");
            refused(pinned.map(Wait::TRY).map(drop), "has not run");
            refused(Buffer::<u8>::new(&gpu.context, MemoryKind::Device, 1).map(drop), "beforehand");
            refused(stream.replay(&other), "nest");
            refused(stream.synchronize(PATIENCE), "being captured");
            refused(stream.query().map(drop), "being captured");
            refused(Capture::begin(&[&outside, &stream]).map(drop), "already");
            let event = stream.record().unwrap();
            refused(event.query().map(drop), "recorded in a capture");
            refused(outside.wait_event(&event), "not in that capture");
            gpu.add(&stream, &counter, &counter, 10).unwrap();
        });
        stream.replay(&graph).unwrap();
        assert_eq!(download(&outside, &counter), [11; 4]);
        assert!(download(&outside, &large) == vec![0; large.len()]);
    });
}

#[test]
fn a_misshapen_launch_or_copy_leaves_the_capture_usable() {
    let (gpu, stream, counter) = (gpu(), gpu().stream(), words(MemoryKind::Device));
    let graph = capture(&[&stream], || {
        let config = curail::LaunchConfig::new([1; 3], [2048, 1, 1]);
        // SAFETY: the kernel touches no memory.
        let launched =
            unsafe { stream.launch(gpu.kernel("spin"), config, &[curail::Arg::value(&0u64)]) };
        assert_fails(launched, ErrorKind::InvalidArgument, &["2048"]);
        assert_fails(stream.copy(&counter, &counter), ErrorKind::InvalidArgument, &["overlap"]);
        gpu.add(&stream, &counter, &counter, 1).unwrap();
    });
    stream.replay(&graph).unwrap();
    assert_eq!(download(&stream, &counter), [1; 4]);
}

#[test]
fn other_threads_work_on_during_a_capture_and_may_end_it() {
    everywhere(|| {
        let (stream, counter) = (gpu().stream(), words(MemoryKind::Device));
        let capture = Capture::begin(&[&stream]).unwrap();
        gpu().add(&stream, &counter, &counter, 1).unwrap();
        let ended = std::thread::spawn(|| {
            let (own, data) = (gpu().stream(), pattern(5 << 20, 1));
            assert!(download(&own, &holding(&own, MemoryKind::Managed, &data)) == data);
            capture.end().unwrap()
        });
        stream.replay(&ended.join().unwrap()).unwrap();
        let result = words(MemoryKind::Pinned);
        stream.copy(&result, &counter).unwrap();
        assert_eq!(*result.map(PATIENCE).unwrap(), [1; 4]);
    });
}

#[test]
fn a_dropped_capture_discards_its_work_and_frees_its_streams() {
    let (a, b, counter) = (gpu().stream(), gpu().stream(), words(MemoryKind::Device));
    let capture = Capture::begin(&[&a, &b]).unwrap();
    gpu().add(&a, &counter, &counter, 100).unwrap();
    gpu().add(&b, &counter, &counter, 100).unwrap();
    drop(capture);
    gpu().add(&a, &counter, &counter, 1).unwrap();
    assert_eq!(download(&b, &counter), [1; 4]);
}

#[test]
fn managed_memory_is_attached_at_each_replay_and_mapped_between_them() {
    everywhere(|| {
        let (gpu, a, b) = (gpu(), gpu().stream(), gpu().stream());
        let [x, y, unrelated] = [(); 3].map(|()| words(MemoryKind::Managed));
        let graph = capture(&[&a, &b], || {
            gpu.add(&a, &x, &x, 1).unwrap();
            gpu.add(&b, &x, &y, 10).unwrap();
        });
        for (round, stream) in [(100, &a), (200, &b), (300, &gpu.stream())] {
            x.map_mut(PATIENCE).unwrap().fill(round);
            stream.replay(&graph).unwrap();
            unrelated.map_mut(PATIENCE).unwrap().fill(round);
            assert_eq!(*y.map(PATIENCE).unwrap(), [round + 11; 4]);
        }
    });
}

#[test]
fn a_replay_over_mapped_bytes_is_busy() {
    let (stream, counter) = (gpu().stream(), words(MemoryKind::Pinned));
    let graph = adding(&stream, &counter, 1);
    let mapped = counter.map(PATIENCE).unwrap();
    assert_fails(stream.replay(&graph), ErrorKind::Busy, &["mapped"]);
    drop(mapped);
    stream.replay(&graph).unwrap();
    assert_eq!(*counter.map(PATIENCE).unwrap(), [1; 4]);
}

#[test]
fn unsuitable_streams_are_refused() {
    sim::on_simulator("two-gpus", || {
        let (here, there) = (gpu().stream(), Stream::new(&Context::primary(1).unwrap()).unwrap());
        // SAFETY: a default stream is always alive.
        let legacy = unsafe { Stream::borrow(&gpu().context, std::ptr::null_mut()) }.unwrap();
        assert_fails(Capture::begin(&[]), ErrorKind::InvalidArgument, &["no stream"]);
        assert_fails(Capture::begin(&[&here, &legacy]), ErrorKind::Capture, &["default stream"]);
        assert_fails(Capture::begin(&[&here, &there]), ErrorKind::WrongContext, &["device 1"]);

        let blocking = StreamOptions::new().blocking(true);
        let blocking = Stream::with_options(&gpu().context, blocking).unwrap();
        let counter = words(MemoryKind::Device);
        let graph = adding(&blocking, &counter, 1);
        assert_fails(there.replay(&graph), ErrorKind::WrongContext, &["the graph"]);
        legacy.replay(&graph).unwrap();
        assert_eq!(download(&here, &counter), [1; 4]);
    });
}

#[test]
fn a_scope_that_outlives_its_capture_fails_and_hides_no_work() {
    let (captured, busy, buffer) = (gpu().stream(), gpu().stream(), words(MemoryKind::Pinned));
    let gate = gpu().gate(&busy);
    busy.fill(&buffer, 9).unwrap();
    let capture = Capture::begin(&[&captured]).unwrap();
    // SAFETY: the scope queues nothing.
    let ended = unsafe { captured.scope(&[curail::Use::write(&buffer)], |_| drop(capture)) };
    assert_fails(ended, ErrorKind::Capture, &["capture has ended"]);
    assert_fails(buffer.map(DELAY), ErrorKind::Timeout, &[]);
    drop(gate);
    assert_eq!(*buffer.map(PATIENCE).unwrap(), [9; 4]);
    assert_eq!(download(&captured, &buffer), [9; 4]);
}

#[test]
fn no_event_of_an_open_capture_is_handed_to_another_thread() {
    in_own_process(|| {
        let (streams, buffer) = ([0; 2].map(|_| gpu().stream()), words(MemoryKind::Device));
        let capture = Capture::begin(&[&streams[0], &streams[1]]).unwrap();
        streams[0].wait_stream(&streams[1]).unwrap();
        let captured = [streams[0].record().unwrap(), streams[1].record_timed().unwrap()];
        let handles = captured.map(|event| event.as_raw().addr());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let stream = gpu().stream();
                stream.fill(&buffer, 1).unwrap();
                let events = [stream.record().unwrap(), stream.record_timed().unwrap()];
                assert!(events.iter().all(|event| !handles.contains(&event.as_raw().addr())));
                stream.synchronize(PATIENCE).unwrap();
            });
        });
        capture.end().unwrap();
    });
}

#[test]
fn a_capture_that_a_wait_for_the_whole_context_broke_says_so() {
    in_own_process(|| {
        let stream = gpu().stream();
        let capture = Capture::begin(&[&stream]).unwrap();
        // SAFETY: the call has no preconditions.
        let synchronize = || unsafe { curail::sys::driver().unwrap().cuCtxSynchronize() };
        std::thread::spawn(move || gpu().context.with_current(synchronize))
            .join()
            .unwrap()
            .unwrap();
        assert_fails(capture.end(), ErrorKind::Capture, &["cudaDeviceSynchronize"]);
        stream.synchronize(PATIENCE).unwrap();
    });
}
