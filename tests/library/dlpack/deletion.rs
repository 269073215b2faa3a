//! What happens when a consumer deletes an exported tensor, with its work still queued.

use curail::MemoryKind::{Device, Managed, Pinned};
use curail::sys::*;
use curail::{Access, Buffer, Capture, ErrorKind, Stream};
use curail_testing::order::*;
use curail_testing::sim::on_simulator;
use curail_testing::*;

use super::{Versioned, delete, export_whole, export_whole_as, frees, in_context};

/// Queues a copy that curail is not told of.
fn copy_raw(stream: &Stream, target: u64, source: u64, words: usize) {
    in_context(|| ok!(cuMemcpyDtoDAsync_v2(target, source, 4 * words, stream.as_raw())));
}

#[test]
fn a_consumer_may_drop_a_tensor_with_its_work_still_queued() {
    let test = || {
        for (kind, keeps_buffer) in
            [(Device, false), (Device, true), (Pinned, false), (Managed, true)]
        {
            let (ours, side, copied) =
                (gpu().stream(), gpu().stream(), in_context(|| raw::device_memory(4096)));
            let buffer = holding(&ours, kind, &[5u32; 1024]);
            // The stream of the handshake is gone by the time that the tensor is, and another has the work.
            let tensor = with_foreign_stream(&gpu().context, |theirs| {
                let tensor = export_whole(theirs, &buffer);
                side.wait_stream(theirs).unwrap();
                tensor
            });
            let gate = gpu().gate(&side);
            gpu().spin(&side, 2 * A_WHILE);
            copy_raw(&side, copied, tensor.dl_tensor.data.addr() as u64, 1024);
            let kept = keeps_buffer.then_some(buffer);
            delete(tensor);

            let overwritten = Vec::from_iter((0..4).map(|_| gpu().buffer(kind, 1024)));
            overwritten.iter().for_each(|buffer| ours.fill(buffer, 9u32).unwrap());
            drop((ours.synchronize(A_WHILE), gate));
            kept.iter().for_each(|buffer| ours.fill(buffer, 9u32).unwrap());
            ours.synchronize(PATIENCE).unwrap();
            let bytes = in_context(|| raw::download(copied, 4096, side.as_raw()));
            assert_eq!(bytes, 5u32.to_ne_bytes().repeat(1024), "{kind:?}");
        }
    };
    in_own_process(test);
    on_simulator("jetson-nano", test);
    on_simulator("jetson-orin", test);
}

#[test]
fn with_a_single_stream_the_gpu_waits_for_the_consumer_and_the_host_does_not() {
    let test = || {
        let (ours, copied) = (gpu().stream(), in_context(|| raw::device_memory(16)));
        with_foreign_stream(&gpu().context, |theirs| {
            let (buffer, frees_before) = (holding(&ours, Device, &[5u32; 4]), frees());
            let (tensor, gate) = (export_whole_as(true, theirs, &buffer), gpu().gate(theirs));
            copy_raw(theirs, copied, buffer.as_raw(), 4);
            delete(tensor);
            ours.fill(&buffer, 9).unwrap();
            assert_held_up(&ours);
            assert_eq!(frees(), frees_before);
            drop(gate);
            assert_eq!(download(&ours, &buffer), [9; 4]);
            assert_eq!(in_context(|| raw::download_word(copied, theirs.as_raw())), 5);
        });
    };
    in_own_process(test);
    on_simulator("jetson-nano", test);
}

#[test]
fn a_tensor_can_be_deleted_during_a_capture_in_a_callback_and_beside_a_map() {
    in_own_process(|| {
        let (ours, theirs) = (gpu().stream(), gpu().stream());
        type Delete<'a> = &'a dyn Fn(&'static mut Versioned, &Buffer<u32>);
        let in_callback = |tensor: &'static mut Versioned| {
            let (stream, address) =
                (gpu().stream(), std::ptr::from_mut(tensor).expose_provenance());
            // SAFETY: the tensor is live until this runs.
            let run =
                move |_| delete(unsafe { &mut *std::ptr::with_exposed_provenance_mut(address) });
            stream.host_function(&[], run).unwrap();
            stream.synchronize(PATIENCE).unwrap();
        };
        let ways: [Delete; 3] = [
            &|tensor, _| {
                let capture = Capture::begin(&[&theirs]).unwrap();
                delete(tensor);
                capture.end().unwrap();
            },
            &|tensor, _| in_callback(tensor),
            &|tensor, buffer| {
                let _mapped = buffer.map(PATIENCE).unwrap();
                delete(tensor);
            },
        ];
        for (index, single_stream) in (0..ways.len()).flat_map(|it| [(it, false), (it, true)]) {
            let (buffer, copied) =
                (holding(&ours, Pinned, &[5u32; 4]), in_context(|| raw::device_memory(16)));
            let tensor = export_whole_as(single_stream, &theirs, &buffer);
            gpu().spin(&theirs, 5 * A_WHILE);
            copy_raw(&theirs, copied, buffer.as_raw(), 4);
            ways[index](tensor, &buffer);
            ours.fill(&buffer, 9).unwrap();
            buffer.synchronize(Access::Read, PATIENCE).unwrap();
            assert_eq!(
                in_context(|| raw::download_word(copied, theirs.as_raw())),
                5,
                "way {index}, {single_stream}"
            );
        }
    });
}

#[test]
fn a_capture_that_curail_cannot_see_survives_a_deletion_and_the_reuse_of_the_memory() {
    in_own_process(|| {
        let (ours, theirs, unseen) = (gpu().stream(), gpu().stream(), in_context(raw::stream));
        let modes = [CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL];
        for (mode, single_stream) in modes.into_iter().flat_map(|it| [(it, false), (it, true)]) {
            let (buffer, copied) =
                (holding(&ours, Device, &[5u32; 4]), in_context(|| raw::device_memory(16)));
            let tensor = export_whole_as(single_stream, &theirs, &buffer);
            gpu().spin(&theirs, 5 * A_WHILE);
            copy_raw(&theirs, copied, buffer.as_raw(), 4);

            let mut graph = std::ptr::null_mut();
            in_context(|| ok!(cuStreamBeginCapture_v2(unseen, mode)));
            delete(tensor);
            ours.fill(&buffer, 9).unwrap();
            assert_eq!(download(&ours, &buffer), [9; 4]);
            in_context(|| ok!(cuStreamEndCapture(unseen, &mut graph)));
            in_context(|| ok!(cuGraphDestroy(graph)));
            assert_eq!(in_context(|| raw::download_word(copied, theirs.as_raw())), 5);
        }
    });
}

#[test]
fn a_wait_for_the_context_spares_the_foreign_captures_that_curail_can_see() {
    in_own_process(|| {
        let check = |captured: CUstream| {
            let mut graph = std::ptr::null_mut();
            in_context(|| ok!(cuStreamBeginCapture_v2(captured, CU_STREAM_CAPTURE_MODE_GLOBAL)));
            assert_fails(gpu().context.synchronize(PATIENCE), ErrorKind::Capture, &["break"]);
            in_context(|| ok!(cuStreamEndCapture(captured, &mut graph)));
            in_context(|| ok!(cuGraphDestroy(graph)));
        };
        let own = gpu().stream();
        check(in_context(|| get!(cuStreamCreate(CU_STREAM_DEFAULT))));
        check(own.as_raw());
        with_foreign_stream(&gpu().context, |borrowed| check(borrowed.as_raw()));
    });
}

#[test]
fn overlapping_tensors_that_are_deleted_during_a_capture_each_keep_all_their_bytes() {
    in_own_process(|| {
        let (ours, theirs, captured) = (gpu().stream(), gpu().stream(), gpu().stream());
        let (buffer, copied) =
            (holding(&ours, Device, &[5u32; 12]), in_context(|| raw::device_memory(4)));
        let tensors =
            [0..4, 2..8, 6..12].map(|it| export_whole(&theirs, &buffer.slice(it).unwrap()));
        let only_in_the_second = buffer.slice(4..5).unwrap();
        gpu().spin(&theirs, 5 * A_WHILE);
        copy_raw(&theirs, copied, only_in_the_second.as_raw(), 1);

        let capture = Capture::begin(&[&captured]).unwrap();
        tensors.into_iter().for_each(delete);
        std::thread::scope(|scope| {
            scope.spawn(|| ours.fill(&only_in_the_second, 9).unwrap());
            std::thread::sleep(A_WHILE);
            capture.end().unwrap();
        });
        ours.fill(&buffer, 7).unwrap();
        assert_eq!(download(&ours, &buffer), [7; 12]);
        assert_eq!(in_context(|| raw::download_word(copied, theirs.as_raw())), 5);
    });
}
