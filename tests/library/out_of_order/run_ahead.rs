//! A loop that makes new buffers for each frame holds the memory of only a few frames.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use curail::MemoryKind::Device;
use curail::{Buffer, Stream, Use};
use curail_testing::*;

use super::out_of_order;
use super::timing::work;

const WORDS: usize = 1 << 20;

fn frame() -> Buffer<u32> {
    // SAFETY: nothing reads it.
    unsafe { Buffer::uninit(&gpu().context, Device, WORDS) }.unwrap()
}

/// How many frames' worth of memory the device's pool has.
fn frames_held() -> usize {
    let stats = gpu().context.pool_stats(Device).unwrap();
    (stats.in_use + stats.pending + stats.cached) / (4 * WORDS)
}

#[test]
fn a_slow_gpu_holds_the_loop_back() {
    in_own_process(|| {
        let stream = out_of_order();
        (0..100).for_each(|_| work(&stream, &frame(), &frame(), 3_000_000));
        assert!(frames_held() <= 8, "{} buffers", frames_held());
        stream.synchronize(PATIENCE).unwrap();
    });
}

#[test]
fn the_limit_does_not_keep_growing_if_each_frame_takes_seconds() {
    in_own_process(|| {
        let (stream, first) = (out_of_order(), frame());
        let gates = [(); 3].map(|()| {
            let gate = gpu().gate_using(&stream, &[Use::write(&first)]);
            work(&stream, &first, &frame(), 0);
            gate
        });
        let is_last = AtomicBool::new(false);
        std::thread::scope(|threads| {
            threads.spawn(|| {
                for (index, _gate) in gates.into_iter().enumerate() {
                    std::thread::sleep(Duration::from_millis(2300));
                    is_last.store(index == 2, SeqCst);
                }
            });
            while !is_last.load(SeqCst) {
                work(&stream, &first, &frame(), 0);
            }
        });
        assert!(frames_held() <= 16, "{} buffers", frames_held());
    });
}

#[test]
fn arrays_hold_the_loop_back_too() {
    in_own_process(|| {
        let (stream, first, start) = (out_of_order(), frame(), Instant::now());
        let _gate = gpu().gate_using(&stream, &[Use::write(&first)]);
        for _ in 0..8 {
            let array = Buffer::<u32>::array(&gpu().context, [1024, 1024]).unwrap();
            super::chosen(&stream, &[Use::read(&first), Use::write(&array)]);
        }
        assert!(start.elapsed() >= Duration::from_secs(2));
    });
}

#[test]
fn results_for_later_take_little_memory_too() {
    in_own_process(|| {
        let (stream, source) = (out_of_order(), vec![7; WORDS]);
        let step = |_| {
            let (input, output) = (frame(), frame());
            stream.upload(&input, &source).unwrap();
            work(&stream, &input, &output, 5_000_000);
            stream.download_later(vec![0; WORDS], &input).unwrap()
        };
        let results = Vec::from_iter((0..40).map(step));
        assert!(frames_held() <= 13, "{} buffers", frames_held());
        results.into_iter().for_each(|result| assert!(result.wait().unwrap() == source));
    });
}

/// How long it takes to queue work on this many new buffers, behind a kernel that waits for this thread.
fn time_behind_a_gate(stream: &Stream, count: usize) -> Duration {
    let (first, start) = (frame(), Instant::now());
    let _gate = gpu().gate_using(stream, &[Use::write(&first)]);
    (0..count).for_each(|_| work(stream, &first, &frame(), 0));
    assert!(!stream.query().unwrap(), "the gate did not hold");
    start.elapsed()
}

#[test]
fn a_gpu_that_waits_for_the_loop_causes_no_deadlock() {
    in_own_process(|| assert!(time_behind_a_gate(&out_of_order(), 10) >= Duration::from_secs(2)));
}

#[test]
fn neither_a_plain_stream_nor_another_thread_is_held_back() {
    in_own_process(|| {
        let (stream, first) = (out_of_order(), frame());
        let _gate = gpu().gate_using(&stream, &[Use::write(&first)]);
        (0..6).for_each(|_| work(&stream, &first, &frame(), 0));
        let other = std::thread::spawn(|| time_behind_a_gate(&gpu().stream(), 30));
        assert!(other.join().unwrap() < Duration::from_secs(2));
    });
}
