//! Memory and the cost of an operation do not grow with the work done or the buffers alive.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use curail::MemoryKind::{Device, Pinned};
use curail::{Arg, Buffer, Pipeline, PipelineOptions, Stream, Use, Wait};
use curail_testing::sim::{is_simulator, on_simulator};
use curail_testing::*;

use crate::heap::ALLOCATIONS;

/// Each test measures the whole process, or its caches.
static ALONE: Mutex<()> = Mutex::new(());

fn launch(stream: &Stream, a: &Buffer, b: &Buffer, out: &Buffer) {
    // The driver gets no addresses, so that the simulator's checks of them are not measured.
    let [a, b, out] = [Use::read(a), Use::read(b), Use::write(out)].map(Arg::indirect);
    let null = Arg::value(&0u64);
    let args = [null, null, null, a, b, out];
    // SAFETY: the kernel touches no memory.
    unsafe { stream.launch(gpu().kernel("nothing"), one_thread(), &args) }.unwrap();
}

fn resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

/// Queues launches over ever new ranges and buffers, some of which wait for other streams.
fn check_flat_memory(operations: usize) {
    let _alone = ALONE.lock();
    let (streams, random) = ([0; 3].map(|_| gpu().stream()), &mut Random::new(1));
    let large: Buffer = gpu().buffer(Device, operations);
    let mut small: [Buffer; 16] = [0; 16].map(|_| gpu().buffer(Pinned, 64));
    let mut warm = 0;
    for step in 0..operations {
        if step == operations / 10 {
            warm = resident_bytes();
        }
        let [read, written] = [0; 2].map(|_| random.below(small.len()));
        if step % 64 == 0 {
            small[written] = gpu().buffer(Pinned, 64);
        }
        let fresh = large.slice(step..=step).unwrap();
        launch(&streams[step / 16 % 3], &fresh, &small[read], &small[written]);
    }
    let growth = resident_bytes().saturating_sub(warm);
    println!("{operations} operations: resident memory grew by {growth} bytes");
    streams.iter().for_each(|stream| stream.synchronize(PATIENCE).unwrap());
    assert!(growth < 4 << 20);
}

#[test]
#[ignore = "needs a release build"]
fn memory_stays_flat_over_ten_million_operations_without_a_wait() {
    if is_simulator() {
        on_simulator("discrete", || check_flat_memory(10_000_000));
    } else {
        skip("it is for the simulator, and has a twin for a GPU");
    }
}

#[test]
#[ignore = "needs a release build"]
fn memory_stays_flat_over_a_million_operations_on_a_gpu() {
    if is_simulator() { skip("needs a GPU") } else { check_flat_memory(1_000_000) }
}

/// The CPU time of a launch on the next three of `buffers`, in the best of some rounds. All of them
/// have been written before.
fn cost(buffers: &[Buffer]) -> f64 {
    const LAUNCHES: usize = 50_000;
    let (stream, mut next) = (gpu().stream(), buffers.iter().cycle());
    buffers.iter().for_each(|buffer| launch(&stream, buffer, buffer, buffer));
    let round = |_| {
        stream.synchronize(PATIENCE).unwrap();
        let start = thread_time();
        for _ in 0..LAUNCHES {
            let [a, b, out] = [0; 3].map(|_| next.next().unwrap());
            launch(&stream, a, b, out);
        }
        (thread_time() - start).as_nanos() as f64 / LAUNCHES as f64
    };
    (0..7).map(round).fold(f64::INFINITY, f64::min)
}

fn check_cost_ratio(what: &str, make: impl Fn(usize) -> Vec<Buffer>) {
    let _alone = ALONE.lock();
    let [few, many] = [100, 100_000].map(|count| cost(&make(count)));
    println!("a launch costs {few:.0} ns among 100 {what}, and {many:.0} ns among 100,000");
    assert!(many <= 2.0 * few);
}

fn buffers(count: usize) -> Vec<Buffer> {
    (0..count).map(|_| gpu().buffer(Device, 64)).collect()
}

fn shuffled(mut buffers: Vec<Buffer>) -> Vec<Buffer> {
    let random = &mut Random::new(1);
    (1..buffers.len()).for_each(|index| buffers.swap(index, random.below(index + 1)));
    buffers
}

#[test]
#[ignore = "needs a release build"]
fn cost_at_most_doubles_with_a_thousand_times_the_buffers_used_in_turn() {
    check_cost_ratio("buffers", buffers);
}

#[test]
#[ignore = "needs a release build"]
fn cost_at_most_doubles_with_a_thousand_times_the_buffers_used_at_random() {
    if is_simulator() {
        return skip("needs a GPU: a simulated launch costs no more than this test's cache misses");
    }
    check_cost_ratio("shuffled buffers", |count| shuffled(buffers(count)));
}

#[test]
#[ignore = "needs a release build"]
fn cost_at_most_doubles_with_a_thousand_times_the_ranges_used_at_random() {
    check_cost_ratio("shuffled ranges", |count| {
        let whole = gpu().buffer(Device, count * 64);
        shuffled((0..count).map(|at| whole.slice(at * 64..(at + 1) * 64).unwrap()).collect())
    });
}

#[test]
fn a_pipeline_in_its_steady_state_allocates_nothing() {
    let check = || {
        let (len, depth) = (100_000, 3);
        let options = PipelineOptions::new(len, len).depth(depth);
        let pipeline: Pipeline<u32, u32> = Pipeline::new(&gpu().context, options).unwrap();
        let (frame, mut result) = (vec![1; len], vec![0; len]);
        let send = || {
            let slot = pipeline.acquire(Wait::TRY).unwrap();
            slot.upload(&frame).unwrap();
            gpu().add(slot.stream(), slot.input(), slot.output(), 1).unwrap();
            slot.submit(len).unwrap();
        };
        (0..depth).for_each(|_| send());
        assert!(pipeline.acquire(Wait::TRY).is_err());
        let driver_allocations = || match is_simulator() {
            true => ["events", "allocations", "streams"].map(|what| sim::count(what, -1)),
            false => [0; 3],
        };
        // Pools grow to the most that was ever in flight, which depends on timing, and then stay.
        eventually("fifty frames without an allocation", || {
            let before = (driver_allocations(), ALLOCATIONS.load(Relaxed));
            for _ in 0..50 {
                pipeline.receive(&mut result, PATIENCE).unwrap();
                send();
            }
            ALLOCATIONS.load(Relaxed) == before.1 && driver_allocations() == before.0
        });
    };
    in_own_process(check);
    on_simulator("jetson-nano", check);
}
