//! Work on a borrowed stream that its owner is capturing.

use std::ptr::null_mut;
use std::sync::mpsc::channel;
use std::time::Duration;

use curail::ErrorKind::Capture;
use curail::MemoryKind::{Device, Pinned};
use curail::{Buffer, Stream, Surface, Use};
use curail_testing::order::{manual, with_foreign_stream};
use curail_testing::raw::*;
use curail_testing::sim::on_simulator;
use curail_testing::{download, in_own_process, *};

/// Captures `calls` as PyTorch would, in the strictest mode, and instantiates the graph.
fn owners_graph(stream: &Stream, calls: impl FnOnce()) -> CUgraphExec {
    let (mut graph, mut executable) = (null_mut(), null_mut());
    let capture = || {
        ok!(cuStreamBeginCapture_v2(stream.as_raw(), CU_STREAM_CAPTURE_MODE_GLOBAL));
        calls();
        ok!(cuStreamEndCapture(stream.as_raw(), &mut graph));
        ok!(cuGraphInstantiate(&mut executable, graph, null_mut(), null_mut(), 0));
        ok!(cuGraphDestroy(graph));
    };
    stream.context().with_current(capture).unwrap();
    executable
}

fn replay(stream: &Stream, graph: CUgraphExec) {
    stream.context().with_current(|| ok!(cuGraphLaunch(graph, stream.as_raw()))).unwrap();
}

#[test]
fn work_on_manual_buffers_runs_at_each_of_the_owners_replays() {
    in_own_process(|| {
        with_foreign_stream(&gpu().context, |stream| {
            let [total, step, copied] = [0; 3].map(|_| manual(gpu().buffer::<u32>(Device, 4)));
            let array = manual(Buffer::<u32>::array(&gpu().context, [2, 2]).unwrap());
            let halves =
                [&step, &copied].map(|it| [it.slice(..2).unwrap(), it.slice(2..).unwrap()]);
            let graph = owners_graph(stream, || {
                gpu().add(stream, &total, &total, 10).unwrap();
                stream.fill(&array, 0x100).unwrap();
                gpu().add_to_surface(stream, &Surface::new(&array).unwrap(), [2, 2], 1).unwrap();
                stream.copy(&step, &array).unwrap();
                let address = step.as_raw();
                // SAFETY: the fill writes the declared buffer.
                unsafe { stream.scope(&[Use::write(&step)], |raw| fill_one(address, raw)) }
                    .unwrap();
                let [[a, b], [c, d]] = &halves;
                stream.copy_batch(&[(c, b), (d, a)]).unwrap();
            });
            assert_eq!(download(stream, &total), [0; 4]);
            (0..3).for_each(|_| replay(stream, graph));
            assert_eq!(download(stream, &total), [30; 4]);
            assert_eq!(download(stream, &copied), [0x101, 0x101, 9, 0x101]);
            drop(curail::Capture::begin(&[stream]).unwrap());
        })
    });
}

fn fill_one(address: u64, stream: CUstream) {
    ok!(cuMemsetD32Async(address, 9, 1, stream));
}

#[test]
fn the_owners_graph_keeps_its_buffers_until_it_and_its_launches_are_gone() {
    in_own_process(|| {
        with_foreign_stream(&gpu().context, |stream| {
            let (memory, (sender, released)) = (gpu().buffer::<u32>(Pinned, 1), channel());
            let release = move || sender.send(()).unwrap();
            let graph = owners_graph(stream, || {
                // SAFETY: the memory outlives the borrowed buffer.
                let tensor = unsafe { Buffer::borrow(&gpu().context, memory.as_raw(), 1, release) };
                let tensor = manual(tensor.unwrap());
                gpu().add(stream, &tensor, &tensor, 4).unwrap();
            });
            let gate = gpu().gate(stream);
            replay(stream, graph);
            ok!(cuGraphExecDestroy(graph));
            assert!(released.recv_timeout(Duration::from_millis(50)).is_err());
            drop(gate);
            stream.synchronize(PATIENCE).unwrap();
            released.recv_timeout(PATIENCE).unwrap();
            assert_eq!(*memory.map(PATIENCE).unwrap(), [4]);
        })
    });
}

#[test]
fn other_work_is_refused_with_its_reason_and_the_capture_survives() {
    in_own_process(|| {
        with_foreign_stream(&gpu().context, |stream| {
            let (ours, theirs) = (gpu().buffer(Device, 1), manual(gpu().buffer(Device, 1)));
            ours.set_label("weights");
            let graph = owners_graph(stream, || {
                let mixed = gpu().add(stream, &ours, &theirs, 1);
                assert_fails(mixed, Capture, &["weights", "manual policy"]);
                assert_fails(stream.upload(&theirs, &[1]), Capture, &["pageable"]);
                assert_fails(stream.record(), Capture, &["only launches"]);
                let empty = curail::LaunchConfig::new([0; 3], [1; 3]);
                assert!(gpu().add_in(empty, stream, &theirs, &theirs, 1).is_err());
                stream.fill(&theirs, 6).unwrap();
            });
            replay(stream, graph);
            assert_eq!(download(stream, &theirs), [6]);
        })
    });
}

#[test]
fn a_driver_that_cannot_keep_buffers_for_a_graph_says_so() {
    on_simulator("jetson-nano", || {
        with_foreign_stream(&gpu().context, |stream| {
            let theirs = manual(gpu().buffer::<u32>(Device, 1));
            owners_graph(stream, || assert_fails(stream.fill(&theirs, 1), Capture, &["11.3"]));
        })
    });
}
