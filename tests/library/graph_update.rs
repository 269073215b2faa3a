//! Graphs that change, and graphs that come in and go out raw.

use std::ptr::null_mut;
use std::sync::mpsc::channel;
use std::time::Duration;

use curail::ErrorKind::{InvalidArgument, OutOfMemory, WrongContext};
use curail::MemoryKind::{Device, Managed, Pinned};
use curail::{Buffer, Capture, Context, Graph, Rect, Stream, Use, Volume};
use curail_testing::order::assert_held_up;
use curail_testing::raw::*;
use curail_testing::sim::on_simulator;
use curail_testing::{download, *};

fn captured(stream: &Stream, calls: impl FnOnce()) -> Capture {
    let capture = Capture::begin(&[stream]).unwrap();
    calls();
    capture
}

/// A capture of `times` launches that each add `value` to `buffer`.
fn adding(stream: &Stream, buffer: &Buffer<u32>, value: u32, times: usize) -> Capture {
    captured(stream, || (0..times).for_each(|_| gpu().add(stream, buffer, buffer, value).unwrap()))
}

#[test]
fn new_values_buffers_and_sizes_are_taken_in_place() {
    everywhere(|| {
        let (one, two, mut graph) = (gpu().stream(), gpu().stream(), None::<Graph>);
        for (value, len) in [(1, 4), (20, 70_000), (300, 33)] {
            let [a, b, c] = [Device, Device, Pinned].map(|kind| gpu().buffer::<u32>(kind, len));
            let capture = Capture::begin(&[&one, &two]).unwrap();
            one.fill(&a, value + (1 << 24)).unwrap();
            gpu().add(&two, &a, &b, value).unwrap();
            one.copy(&c, &b).unwrap();
            match &graph {
                None => graph = Some(capture.end().unwrap()),
                Some(graph) => {
                    let before = graph.as_raw();
                    assert!(capture.update(graph).unwrap() && graph.as_raw() == before);
                }
            }
            drop((a, b));
            two.replay(graph.as_ref().unwrap()).unwrap();
            assert!(*c.map(PATIENCE).unwrap() == vec![2 * value + (1 << 24); len]);
        }
    });
}

#[test]
fn copies_of_rows_and_slices_and_wide_fills_are_updated_in_place() {
    everywhere(|| {
        for kinds in [[Device, Device], [Device, Pinned], [Pinned, Device], [Managed, Device]] {
            let (stream, mut graph) = (gpu().stream(), None::<Graph>);
            for (value, width, rows, slices) in
                [(0u64, 5, 16, 1), (1, 5, 16, 1), (u64::MAX, 99, 3, 4)]
            {
                let [target, source] = kinds.map(|kind| gpu().buffer::<u64>(kind, 8192));
                let rect = Rect { width, rows, target_pitch: 100, source_pitch: 128 };
                let volume =
                    Volume { rect, slices, target_slice_pitch: 2000, source_slice_pitch: 2048 };
                let capture = captured(&stream, || {
                    stream.fill(&source, value).unwrap();
                    stream.copy_3d(&target, &source, volume).unwrap();
                });
                match &graph {
                    None => graph = Some(capture.end().unwrap()),
                    Some(graph) => assert!(capture.update(graph).unwrap(), "{kinds:?} {volume:?}"),
                }
                stream.replay(graph.as_ref().unwrap()).unwrap();
                let is_copied =
                    |at: usize| at / 2000 < slices && at % 2000 / 100 < rows && at % 100 < width;
                let expected = (0..8192).map(|at| if is_copied(at) { value } else { 0 });
                assert!(download(&stream, &target).into_iter().eq(expected));
            }
        }
    });
}

#[test]
fn a_copy_with_an_array_is_updated_in_place_only_if_it_stays_the_same() {
    let (stream, array) = (gpu().stream(), Buffer::<u32>::array(&gpu().context, [4, 4]).unwrap());
    let sources = [1, 2].map(|value| holding(&stream, Device, &[value; 16]));
    let copying = |source| captured(&stream, || stream.copy(&array, source).unwrap());
    let graph = copying(&sources[0]).end().unwrap();
    assert!(copying(&sources[0]).update(&graph).unwrap());
    assert!(!copying(&sources[1]).update(&graph).unwrap());
    stream.replay(&graph).unwrap();
    assert_eq!(download(&stream, &array), [2; 16]);
}

#[test]
fn a_graph_is_recorded_while_its_managed_memory_is_mapped() {
    let record = || {
        let (stream, frame) = (gpu().stream(), gpu().buffer::<u32>(Managed, 16));
        let (plain, array) =
            (gpu().buffer(Device, 16), Buffer::array(&gpu().context, [4, 4]).unwrap());
        let view = frame.map_mut(PATIENCE).unwrap();
        let capture = captured(&stream, || {
            stream.fill(&frame, 0x0102_0304).unwrap();
            stream.copy(&array, &frame).unwrap();
            stream
                .fill(&frame.cast::<[u8; 32]>().unwrap(), std::array::from_fn(|at| at as u8))
                .unwrap();
            stream.copy(&plain, &frame).unwrap();
            stream.copy(&frame, &array).unwrap();
            // SAFETY: the scope queues nothing.
            unsafe { stream.scope(&[Use::write(&frame)], drop) }.unwrap();
        });
        let graph = capture.end().unwrap();
        assert_eq!(*view, [0; 16]);
        drop(view);
        stream.replay(&graph).unwrap();
        assert_eq!(*frame.map(PATIENCE).unwrap(), [0x0102_0304; 16]);
        assert!(
            download(&stream, &plain.cast::<u8>().unwrap())
                .into_iter()
                .eq((0..64).map(|at| at % 32))
        );
    };
    everywhere(record);
    in_own_process_with(&[("CURAIL_FORCE_ATTACH", "1")], record);
}

#[test]
fn a_graph_of_another_shape_is_rebuilt_and_every_clone_sees_it() {
    everywhere(|| {
        let (stream, counter) = (gpu().stream(), gpu().buffer(Managed, 2));
        let graph = adding(&stream, &counter, 1, 1).end().unwrap();
        let (clone, mut total) = (graph.clone(), 0);
        for (times, is_in_place) in [(3, false), (3, true), (0, false), (2, false)] {
            assert_eq!(adding(&stream, &counter, 10, times).update(&graph).unwrap(), is_in_place);
            stream.replay(&clone).unwrap();
            total += 10 * times as u32;
            assert_eq!(*counter.map(PATIENCE).unwrap(), [total; 2]);
        }
    });
}

#[test]
fn queued_replays_keep_their_old_work_and_run_before_the_new() {
    for times in [1, 2] {
        let (gated, other, capturing) = (gpu().stream(), gpu().stream(), gpu().stream());
        let [old, new] = [0; 2].map(|_| gpu().buffer(Device, 1));
        let graph = adding(&capturing, &old, 1, 1).end().unwrap();
        let gate = gpu().gate(&gated);
        gated.replay(&graph).unwrap();
        adding(&capturing, &new, 5, times).update(&graph).unwrap();
        other.replay(&graph).unwrap();
        assert_held_up(&other);
        drop((graph, gate));
        assert_eq!([&old, &new].map(|it| download(&capturing, it)[0]), [1, 5 * times as u32]);
    }
}

#[test]
fn an_update_lets_go_of_the_old_buffers_and_orders_only_the_new() {
    let (stream, memory, new) =
        (gpu().stream(), gpu().buffer::<u32>(Pinned, 1), gpu().buffer(Device, 1));
    let (sender, released) = channel();
    // SAFETY: the memory outlives the borrowed buffer.
    let old = unsafe {
        Buffer::borrow(&gpu().context, memory.as_raw(), 1, move || sender.send(()).unwrap())
    };
    let graph = adding(&stream, &old.unwrap(), 1, 1).end().unwrap();
    assert!(released.recv_timeout(Duration::from_millis(20)).is_err());
    adding(&stream, &new, 1, 1).update(&graph).unwrap();
    released.recv_timeout(PATIENCE).unwrap();

    let (other, gate) = (gpu().stream(), gpu().gate(&stream));
    stream.fill(&new, 40).unwrap();
    other.replay(&graph).unwrap();
    assert_held_up(&other);
    drop(gate);
    assert_eq!(download(&stream, &new), [41]);
}

#[test]
fn threads_replay_a_graph_while_others_update_it() {
    const REPLAYS: u32 = 300;
    let counters = [0; 3].map(|_| gpu().buffer::<u32>(Device, 1));
    let graph = adding(&gpu().stream(), &counters[0], 2, 1).end().unwrap();
    std::thread::scope(|scope| {
        for thread in 0..6 {
            let (stream, graph, counters) = (gpu().stream(), &graph, &counters);
            scope.spawn(move || {
                for round in 0..REPLAYS as usize {
                    // Each version adds two, and the copy makes the ordering matter.
                    let (counter, times) = (&counters[round % 3], 1 + round / 7 % 2);
                    match thread {
                        0 | 1 => {
                            _ = adding(&stream, counter, 2 / times as u32, times)
                                .update(graph)
                                .unwrap()
                        }
                        2 => gpu().add(&stream, counter, counter, 2).unwrap(),
                        _ => stream.replay(graph).unwrap(),
                    }
                }
            });
        }
    });
    let total: u32 = counters.iter().map(|counter| download(&gpu().stream(), counter)[0]).sum();
    assert_eq!(total, 4 * REPLAYS * 2);
}

#[test]
fn a_failed_update_leaves_the_graph_as_it_was_and_nothing_leaks() {
    on_simulator("two-gpus", || {
        let (stream, counter) = (gpu().stream(), gpu().buffer(Device, 1));
        let graph = adding(&stream, &counter, 1, 1).end().unwrap();
        sim::fail_many("cuGraphInstantiateWithFlags", 1000, CUDA_ERROR_OUT_OF_MEMORY);
        assert_fails(adding(&stream, &counter, 9, 2).update(&graph), OutOfMemory, &["update"]);
        sim::fail(None, 0, 0);
        let far = Stream::new(&Context::primary(1).unwrap()).unwrap();
        assert_fails(captured(&far, || ()).update(&graph), WrongContext, &["the graph"]);
        assert!(far.query().unwrap());
        stream.replay(&graph).unwrap();
        assert_eq!(download(&stream, &counter), [1]);

        (0..20)
            .for_each(|round| _ = adding(&stream, &counter, 1, round % 3).update(&graph).unwrap());
        eventually("one version is left", || sim::count("graphs", 0) == 2);
        drop(graph);
        eventually("none is left", || sim::count("graphs", -1) == 0);
    });
}

#[test]
fn a_graph_goes_out_raw_and_one_built_with_raw_calls_is_borrowed() {
    let (context, stream, other) = (&gpu().context, gpu().stream(), gpu().stream());
    let counter = gpu().buffer::<u32>(Device, 4);
    let ours = adding(&stream, &counter, 1, 3).end().unwrap();
    let (template, mut nodes) = (ours.as_raw_template().unwrap(), 0);
    ok!(cuGraphGetNodes(template, null_mut(), &mut nodes));
    assert_eq!(nodes, 3);

    let (mut built, mut node, mut executable) = (null_mut(), null_mut(), null_mut());
    let (dst, raw) = (counter.as_raw(), context.as_raw());
    let fill =
        CUDA_MEMSET_NODE_PARAMS { dst, pitch: 0, value: 50, elementSize: 4, width: 4, height: 1 };
    let build = || {
        ok!(cuGraphCreate(&mut built, 0));
        ok!(cuGraphAddMemsetNode(&mut node, built, null_mut(), 0, &fill, raw));
        ok!(cuGraphInstantiate(&mut executable, built, null_mut(), null_mut(), 0));
    };
    context.with_current(build).unwrap();
    // SAFETY: the graph writes the counter, and outlives the handle.
    let theirs = unsafe { Graph::borrow(context, executable, &[Use::write(&counter)]) }.unwrap();
    assert_eq!((theirs.as_raw(), theirs.as_raw_template()), (executable, None));
    let gate = gpu().gate(&stream);
    stream.replay(&theirs).unwrap();
    other.replay(&ours).unwrap();
    assert_held_up(&other);
    assert_fails(adding(&other, &counter, 1, 1).update(&theirs), InvalidArgument, &["borrowed"]);
    drop((theirs, gate));
    assert_eq!(download(&other, &counter), [53; 4]);
    ok!(cuGraphExecDestroy(executable));
    ok!(cuGraphDestroy(built));
}

#[test]
fn replays_take_turns_across_any_number_of_updates() {
    for shapes in [[2, 2], [2, 3]] {
        let (one, other, idle) = (gpu().stream(), gpu().stream(), gpu().stream());
        let counter = || gpu().buffer(Device, 1);
        let graph = adding(&idle, &counter(), 1, 1).end().unwrap();
        let _gate = gpu().gate(&one);
        one.replay(&graph).unwrap();
        for times in shapes {
            adding(&idle, &counter(), 1, times).update(&graph).unwrap();
        }
        other.replay(&graph).unwrap();
        assert_held_up(&other);
    }
}
