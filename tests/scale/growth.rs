//! Shapes of work whose cost in time or memory could grow faster than the work does.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use curail::MemoryKind::{Device, Pinned};
use curail::{Arg, Buffer, Capture, Kernel, Rect, Stream, Use};
use curail_testing::*;

use crate::heap::HEAP;

/// The CPU time that `work` takes on this thread, and the bytes that it leaves on the heap.
pub fn measure(work: impl FnOnce()) -> (Duration, isize) {
    let (start, heap) = (thread_time(), HEAP.load(Relaxed));
    work();
    (thread_time() - start, HEAP.load(Relaxed) - heap)
}

/// Asserts that ten times the `size` costs well under a hundred times as much.
fn assert_near_linear(what: &str, size: usize, cost: impl Fn(usize) -> Duration) {
    let [small, large] = [size, 10 * size].map(|size| (0..3).map(|_| cost(size)).min().unwrap());
    println!("measured: {what}: {small:?} for {size}, and {large:?} for ten times as many");
    assert!(large < 30 * small);
}

pub fn touch(stream: &Stream, declared: Use) {
    // A search by name would be timed with each launch.
    static NOTHING: LazyLock<&Kernel> = LazyLock::new(|| gpu().kernel("nothing"));
    let null = Arg::value(&0u64);
    let args = [null, null, null, Arg::indirect(declared)];
    // SAFETY: the kernel touches no memory.
    unsafe { stream.launch(*NOTHING, one_thread(), &args) }.unwrap();
}

pub fn streams(count: usize) -> Vec<Stream> {
    (0..count).map(|_| gpu().stream()).collect()
}

pub fn finish(streams: &[Stream]) {
    streams.iter().for_each(|stream| stream.synchronize(PATIENCE).unwrap());
}

#[test]
#[ignore = "needs a release build"]
fn a_copy_of_two_million_thin_rows_costs_what_one_of_a_few_does() {
    in_own_process(|| {
        const ROWS: usize = 2_000_000;
        let streams = streams(3);
        let (image, plane) = (gpu().buffer::<u8>(Device, 3 * ROWS), gpu().buffer(Device, ROWS));
        let channels = [0, 1, 2].map(|channel| image.slice(channel..).unwrap());
        let rect = Rect { width: 1, rows: ROWS, target_pitch: 3, source_pitch: 1 };
        let scatter = || {
            for (stream, channel) in streams.iter().zip(&channels) {
                stream.copy_2d(channel, &plane, rect).unwrap();
            }
            touch(&streams[0], Use::read(&image));
        };
        scatter();
        finish(&streams);

        let gate = gpu().gate(&streams[0]);
        touch(&streams[0], Use::write(&image));
        let (time, heap) = measure(|| (0..10).for_each(|_| scatter()));
        drop(gate);
        finish(&streams);
        let capture = Capture::begin(&streams.iter().collect::<Vec<_>>()).unwrap();
        let (captured_time, captured_heap) = measure(scatter);
        drop(capture);
        println!("measured: 30 copies: {time:?} and {heap} bytes; 3 captured: {captured_time:?}");
        assert!(time.max(captured_time) < Duration::from_millis(10));
        assert!(heap.max(captured_heap) < 100_000);
    });
}

#[test]
#[ignore = "needs a release build"]
fn concurrent_batches_on_one_buffer_are_near_linear_and_hold_up_no_other_thread() {
    in_own_process(|| {
        sim::leave_out_kernel("curail_copy_items");
        let sent = [7u8; 32];
        assert_near_linear("two interleaved batches", 20_000, |items| {
            let (whole, done) = (gpu().buffer::<u8>(Device, 128 * items), AtomicBool::new(false));
            let upload = |half: usize| {
                let part = |item| whole.slice(128 * item + 64 * half..).unwrap().slice(..32);
                let parts: Vec<Buffer> = (0..items).map(|item| part(item).unwrap()).collect();
                let batch: Vec<_> = parts.iter().map(|part| (part, &sent[..])).collect();
                let stream = gpu().stream();
                let (time, _) =
                    measure(|| (0..3).for_each(|_| stream.upload_batch(&batch).unwrap()));
                finish(&[stream]);
                time
            };
            // The lock is held for the least of some tries, as the system may take a core away.
            let longest_release = || {
                let mut releases = vec![Duration::ZERO; 3];
                while !done.load(Relaxed) {
                    let (buffer, start) =
                        (gpu().buffer::<u8>(Pinned, 64), std::time::Instant::now());
                    drop(buffer);
                    releases.push(start.elapsed());
                    std::thread::sleep(Duration::from_micros(200));
                }
                releases.sort_unstable();
                releases[releases.len() - 3]
            };
            std::thread::scope(|scope| {
                let releaser = scope.spawn(longest_release);
                let halves = [0, 1].map(|half| scope.spawn(move || upload(half)));
                let time = halves.into_iter().map(|half| half.join().unwrap()).sum();
                done.store(true, Relaxed);
                let longest = releaser.join().unwrap();
                assert!(longest < Duration::from_millis(10), "a release took {longest:?}");
                time
            })
        });
    });
}

#[test]
#[ignore = "needs a release build"]
fn one_writer_after_many_reading_streams_is_near_linear() {
    // A real driver's own waits get slower as they pile up on one stream.
    sim::on_simulator("discrete", || {
        assert_near_linear("a writer after readers", 90, |count| {
            let (streams, buffer) = (streams(count), gpu().buffer::<u8>(Device, 64));
            let gate = gpu().gate(&streams[0]);
            touch(&streams[0], Use::write(&buffer));
            streams[1..].iter().for_each(|stream| touch(stream, Use::read(&buffer)));
            let (time, _) = measure(|| touch(&streams[0], Use::write(&buffer)));
            drop(gate);
            finish(&streams);
            time
        });
    });
}

#[test]
#[ignore = "needs a release build"]
fn a_release_into_a_fragmented_pool_over_its_cap_takes_microseconds() {
    in_own_process(|| {
        // SAFETY: nothing reads the bytes.
        let allocate = || unsafe { Buffer::<u8>::uninit(&gpu().context, Device, 256) }.unwrap();
        let all: Vec<Buffer> = (0..100_000).map(|_| allocate()).collect();
        let _one_of_each_slab: Vec<Buffer> = all.into_iter().step_by(16).collect();
        gpu().context.set_pool_cap(Device, 0).unwrap();
        assert!(gpu().context.pool_stats(Device).unwrap().cached > 0);
        let (time, _) = measure(|| (0..1000).for_each(|_| drop(allocate())));
        println!("measured: {:?} to create and release", time / 1000);
        assert!(time / 1000 < Duration::from_micros(20));
    });
}

#[test]
#[ignore = "needs a release build"]
fn the_race_checks_memory_is_flat_though_the_host_never_waits() {
    in_own_process_with(&[("CURAIL_CHECK", "1")], || {
        const LAUNCHES: usize = 200_000;
        let (streams, whole) = (streams(2), gpu().buffer::<u8>(Device, 3 * LAUNCHES));
        let shared = gpu().buffer::<u8>(Device, 1);
        let run = |steps: std::ops::Range<usize>| {
            for step in steps {
                let fresh = whole.slice(step..=step).unwrap();
                touch(&streams[step / 2 % 2], Use::write([&fresh, &shared][step % 2]));
            }
        };
        run(0..LAUNCHES);
        let (_, heap) = measure(|| run(LAUNCHES..3 * LAUNCHES));
        println!("measured: {} more launches left {heap} bytes", 2 * LAUNCHES);
        assert!(heap < 4 << 20);
    });
}

#[test]
#[ignore = "needs a release build"]
fn a_borrow_and_a_pointer_in_a_value_cost_little_more_among_many_live_buffers() {
    in_own_process(|| {
        const MOST: usize = 100_000;
        let memory = gpu().context.with_current(|| raw::device_memory(16 * MOST)).unwrap();
        let borrow = |address, len| {
            // SAFETY: the memory is never freed.
            unsafe { Buffer::<u8>::borrow(&gpu().context, address, len, || ()) }.unwrap()
        };
        let stream = gpu().stream();
        for (shape, step) in [("side by side", 16), ("all at one address", 0)] {
            let [among_few, among_many] = [100, MOST].map(|count| {
                let _live: Vec<_> =
                    (0..count as u64).map(|index| borrow(memory + step * index, 16)).collect();
                let call = |index: u64| {
                    let address = memory + step * (index % 100);
                    let (_borrowed, null) = (borrow(address, 8), Arg::value(&0u64));
                    // SAFETY: the kernel touches no memory.
                    unsafe {
                        stream.launch(
                            gpu().kernel("nothing"),
                            one_thread(),
                            &[Arg::value(&address), null, null],
                        )
                    }
                    .unwrap();
                };
                let round = |_| {
                    stream.synchronize(PATIENCE).unwrap();
                    measure(|| (0..500).for_each(call)).0
                };
                (0..5).map(round).min().unwrap()
            });
            println!(
                "measured: 500 calls, {shape}: {among_few:?} among 100 buffers, {among_many:?} among {MOST}"
            );
            assert!(among_many < 4 * among_few);
        }
    });
}
