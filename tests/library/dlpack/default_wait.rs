//! When curail waits for the whole context because of a deleted tensor, and when it does not.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use curail::ErrorKind::Busy;
use curail::MemoryKind::{Device, Managed, Pinned};
use curail::dlpack::TensorLayout;
use curail::sys::*;
use curail::{Access, Buffer, Capture, Context, Stream, Use, Wait};
use curail_testing::order::*;
use curail_testing::sim::on_simulator;
use curail_testing::*;

use super::{
    Versioned, WORD, delete, export, export_whole, frees, import, in_context, tensor_over,
};

/// A destroyed buffer's wait starts after one second, and a busy GPU may delay it by another.
const LONGER_THAN_ANY_DELAY: Duration = Duration::from_millis(2300);
/// A buffer keeps this many deleted tensors apart.
const MOST_HOLDS: usize = 1024;

fn delete_read_only(stream: &Stream, buffer: &Buffer<u32>) {
    let mut layout = TensorLayout::new(WORD, &[buffer.len() as i64]);
    (layout.as_device_memory, layout.read_only) = (true, true);
    delete(export::<Versioned>(stream, buffer, layout).unwrap());
}

#[test]
fn a_kernel_that_curail_cannot_see_may_wait_for_a_launch_while_the_buffers_live() {
    in_own_process(|| {
        let (foreign, theirs) = (raw::Gpu::take(), gpu().stream());
        let ([waiting, signalling], flag) = ([raw::stream(), raw::stream()], raw::pinned_memory(4));
        let wait_for_flag = raw::function(foreign.testing, c"wait_for_flag");
        // Loading a kernel waits for those that run, so the one that signals is loaded first.
        foreign.add(signalling, flag, flag, 0);
        ok!(cuStreamSynchronize(signalling));
        raw::word(flag).store(0, std::sync::atomic::Ordering::SeqCst);
        let (large, small) = (gpu().buffer(Device, 65 << 20), gpu().buffer(Device, 4));

        // The simulator's free holds up no launch, so there the frees are counted.
        let (frees_before, start) = (frees(), Instant::now());
        raw::launch(wait_for_flag, waiting, &[flag, 20_000_000_000]);
        delete(export_whole(&theirs, &large));
        (0..3 * MOST_HOLDS).for_each(|_| delete_read_only(&theirs, &small));
        std::thread::sleep(LONGER_THAN_ANY_DELAY);
        assert!(raw::is_held(waiting));
        foreign.add(signalling, flag, flag, 1);
        ok!(cuStreamSynchronize(waiting));
        assert!(start.elapsed() < Duration::from_secs(20), "the kernel has given up");
        assert_eq!(frees(), frees_before);
    });
}

#[test]
fn a_destroyed_buffers_wait_is_put_off_while_a_kernel_of_ours_runs() {
    in_own_process(|| {
        let (ours, theirs) = (gpu().stream(), gpu().stream());
        let (buffer, other) = (holding(&ours, Device, &[5u32; 4]), holding(&ours, Device, &[0u32]));
        let (tensor, busy) = (export_whole(&theirs, &buffer), gpu().gate(&theirs));
        let frees_before = frees();
        delete(tensor);
        drop(buffer);
        std::thread::sleep(LONGER_THAN_ANY_DELAY);
        assert_eq!(frees(), frees_before);
        ours.fill(&other, 1).unwrap();
        other.synchronize(Access::Read, PATIENCE).unwrap();
        assert_held_up(&theirs);
        drop(busy);
    });
}

#[test]
fn each_kind_of_call_that_needs_the_bytes_starts_the_wait() {
    let test = |kind| {
        let (ours, theirs) = (gpu().stream(), gpu().stream());
        let buffer = holding(&ours, kind, &[5u32; 4]);
        let capture = Capture::begin(&[&ours]).unwrap();
        ours.fill(&buffer, 5).unwrap();
        let graph = capture.end().unwrap();
        let calls: [(&str, &dyn Fn()); 9] = [
            ("a fill", &|| ours.fill(&buffer, 5).unwrap()),
            ("a replay", &|| ours.replay(&graph).unwrap()),
            ("a download", &|| drop(download(&ours, &buffer))),
            ("an upload", &|| drop(block_on(ours.upload_async(&buffer, vec![5; 4])).unwrap())),
            // SAFETY: the scope queues no work.
            ("a scope", &|| unsafe { ours.scope(&[Use::read(&buffer)], |_| ()) }.unwrap()),
            ("a wait", &|| buffer.synchronize(Access::Read, PATIENCE).unwrap()),
            ("a map", &|| drop(buffer.map(PATIENCE).unwrap())),
            ("a poll", &|| eventually("it is mapped", || buffer.map(Wait::TRY).is_ok())),
            ("a future", &|| drop(block_on(buffer.map_async()).unwrap())),
        ];
        for (name, call) in calls {
            let tensor = export_whole(&theirs, &buffer);
            gpu().spin(&theirs, 2 * A_WHILE);
            delete(tensor);
            call();
            assert_eq!(cu!(cuStreamQuery(theirs.as_raw())), CUDA_SUCCESS, "{name}");
        }
    };
    let on_each_kind = || [Pinned, Managed].into_iter().for_each(test);
    in_own_process(on_each_kind);
    on_simulator("jetson-nano", on_each_kind);
}

#[test]
fn a_destroyed_buffer_returns_to_its_pool_unasked_whichever_goes_first() {
    in_own_process(|| {
        let in_use = || gpu().context.pool_stats(Device).unwrap().in_use;
        let (theirs, before) = (gpu().stream(), in_use());
        delete(export_whole(&theirs, &gpu().buffer(Device, 4)));
        eventually("the buffer is back", || in_use() == before);

        let tensor = export_whole(&theirs, &gpu().buffer(Device, 4));
        assert!(in_use() > before);
        delete(tensor);
        eventually("the buffer is back", || in_use() == before);
    });
}

#[test]
fn destroyed_buffers_are_not_kept_without_limit_on_a_gpu_that_is_never_quiet() {
    on_simulator("discrete", || {
        let (theirs, busy) = (gpu().stream(), gpu().stream());
        for (count, words) in [(1, 64 << 20), (1024, 1)] {
            let buffers = Vec::from_iter((0..count).map(|_| gpu().buffer::<u32>(Device, words)));
            let (frees_before, gate, start) = (frees(), gpu().gate(&busy), Instant::now());
            // However little of a buffer a tensor covers, it keeps all of it.
            buffers.iter().for_each(|it| delete(export_whole(&theirs, &it.slice(..1).unwrap())));
            drop(buffers);
            eventually("the wait starts", || frees() > frees_before);
            assert!(start.elapsed() < Duration::from_secs(9), "the gate has given up");
            drop(gate);
            gpu().context.trim().unwrap();
        }
    });
}

#[test]
fn a_wait_that_has_been_put_off_does_not_pass_to_a_later_tensor() {
    on_simulator("discrete", || {
        let (ours, theirs) = (gpu().stream(), gpu().stream());
        let [destroyed, needed, kept] = [4; 3].map(|words| gpu().buffer::<u32>(Device, words));
        let [first, second] = [&destroyed, &needed].map(|buffer| export_whole(&theirs, buffer));
        [first, second].into_iter().for_each(delete);
        let gate = gpu().gate(&theirs);
        drop(destroyed);
        std::thread::sleep(LONGER_THAN_ANY_DELAY);
        std::thread::scope(|scope| {
            let frees_before = frees();
            scope.spawn(|| ours.fill(&needed, 1).unwrap());
            eventually("the wait starts", || frees() > frees_before);
            // This tensor's work may come too late for the wait that has begun.
            delete(export_whole(&theirs, &kept));
            drop(gate);
        });
        let frees_before = frees();
        std::thread::sleep(10 * A_WHILE);
        assert_eq!(frees(), frees_before);
        assert_fails(kept.synchronize(Access::Read, Wait::TRY), Busy, &[]);
    });
}

#[test]
fn merged_holds_keep_all_the_bytes_and_still_let_readers_in() {
    on_simulator("discrete", || {
        let (stream, words) = (gpu().stream(), 3 * MOST_HOLDS);
        for probed in [0, MOST_HOLDS, words - 1] {
            let buffer = gpu().buffer::<u32>(Device, words + 2);
            let word = |at: usize| buffer.slice(at..=at).unwrap();
            delete(export_whole(&stream, &word(words)));
            (0..words).for_each(|at| delete_read_only(&stream, &word(at)));
            stream.synchronize(PATIENCE).unwrap();
            word(probed).synchronize(Access::Read, Wait::TRY).unwrap();
            word(words + 1).synchronize(Access::Write, Wait::TRY).unwrap();
            let (held, access) =
                if probed == 0 { (words, Access::Read) } else { (probed, Access::Write) };
            assert_fails(word(held).synchronize(access, Wait::TRY), Busy, &[]);
            buffer.synchronize(Access::Write, PATIENCE).unwrap();
        }
    });
}

#[test]
fn only_merged_holds_cover_the_bytes_between_tensors() {
    on_simulator("discrete", || {
        let (stream, buffer) = (gpu().stream(), gpu().buffer::<u32>(Device, 2 * MOST_HOLDS + 1));
        let word = |at: usize| buffer.slice(at..=at).unwrap();
        (0..MOST_HOLDS).for_each(|at| delete_read_only(&stream, &word(2 * at)));
        stream.synchronize(PATIENCE).unwrap();
        word(1).synchronize(Access::Write, Wait::TRY).unwrap();
        delete_read_only(&stream, &word(2 * MOST_HOLDS));
        assert_fails(word(1).synchronize(Access::Write, Wait::TRY), Busy, &[]);
    });
}

#[test]
fn a_buffer_waits_for_the_consumers_in_every_context_and_keeps_none_of_them_open() {
    // The simulator's free waits for a whole device, so the gate must be on another.
    on_simulator("two-gpus", || {
        let in_use = || gpu().context.pool_stats(Pinned).unwrap().in_use;
        let (near, before) = (gpu().stream(), in_use());
        let far = Gpu::new(Context::separate(1, 0).unwrap());
        let (buffer, far_stream) = (gpu().buffer::<u32>(Pinned, 4), far.stream());
        let gate = far.gate(&far_stream);
        [&near, &far_stream].into_iter().for_each(|stream| delete_read_only(stream, &buffer));
        drop(buffer);
        gpu().context.trim().unwrap();
        assert!(in_use() > before);
        drop(gate);
        eventually("the buffer is back", || in_use() == before);

        let kept = gpu().buffer::<u32>(Pinned, 4);
        delete_read_only(&far_stream, &kept);
        drop((far_stream, far));
        eventually("the consumer's context is destroyed", || sim::count("contexts", 1) == 0);
    });
}

#[test]
fn deleted_tensors_share_one_wait_and_their_memory_serves_an_allocation_or_a_trim() {
    on_simulator("discrete", || {
        const WORDS: usize = 2 << 20;
        let (context, stream) = (&gpu().context, gpu().stream());
        let ring = Vec::from_iter((0..8).map(|_| gpu().buffer::<u32>(Device, 4)));
        for _lap in 0..3 {
            let frees_before = frees();
            ring.iter().for_each(|buffer| delete(export_whole(&stream, buffer)));
            std::thread::sleep(Duration::from_millis(20));
            assert_eq!(frees(), frees_before);
            ring.iter().for_each(|buffer| stream.fill(buffer, 1).unwrap());
            assert_eq!(frees(), frees_before.map(|before| before + 1));
        }
        drop(ring);

        delete(export_whole(&stream, &gpu().buffer(Device, WORDS)));
        context.trim().unwrap();
        let stats = context.pool_stats(Device).unwrap();
        assert_eq!((stats.in_use, stats.pending, stats.cached), (0, 0, 0));

        sim::limit("device_bytes", 10 * WORDS as u64);
        for _ in 0..6 {
            delete(export_whole(&stream, &gpu().buffer(Device, WORDS)));
        }
        assert!(context.take_error().is_none());
    });
}

#[test]
fn borrowed_memory_goes_back_to_its_lender_without_delay() {
    on_simulator("discrete", || {
        let (stream, (returned, returns)) = (gpu().stream(), mpsc::channel());
        let (memory, start) = (in_context(|| raw::device_memory(64)), Instant::now());
        for _ in 0..10 {
            let returned = returned.clone();
            let surface = tensor_over(memory, [&[16], &[]], move || returned.send(()).unwrap());
            let surface = import(&stream, surface).unwrap().0.cast::<u32>().unwrap();
            for plane in [0..8, 8..16] {
                delete(export_whole(&stream, &surface.slice(plane).unwrap()));
            }
            drop(surface);
            returns.recv_timeout(PATIENCE).unwrap();
        }
        // Each would otherwise be kept for a second.
        assert!(start.elapsed() < Duration::from_secs(9));
    });
}

#[test]
fn a_tensor_is_kept_back_for_as_long_as_the_wait_for_its_work_fails() {
    on_simulator("discrete", || {
        let (ours, theirs) = (gpu().stream(), gpu().stream());
        let buffer = holding(&ours, Device, &[5u32; 4]);
        delete(export_whole(&theirs, &buffer));
        sim::limit("device_bytes", 0);
        ours.fill(&buffer, 8).unwrap();
        assert!(gpu().context.take_error().is_none());

        sim::limit("pinned_bytes", 0);
        delete(export_whole(&theirs, &buffer));
        std::thread::scope(|scope| {
            let filling = scope.spawn(|| ours.fill(&buffer, 9).unwrap());
            eventually("the failure is reported", || gpu().context.take_error().is_some());
            assert!(!filling.is_finished());
            sim::limit("pinned_bytes", u64::MAX);
        });
    });
}
