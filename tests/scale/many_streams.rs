//! Streams that take turns on one buffer, against events placed by hand.

use std::ptr::null_mut;
use std::time::Duration;

use curail::MemoryKind::Device;
use curail::{Stream, Use, sys};
use curail_testing::sim::is_simulator;
use curail_testing::*;

use crate::growth::{finish, measure, streams, touch};

const ROUNDS: usize = 20;

/// The time and memory of a launch, where `count` streams take turns to write one buffer.
fn take_turns(count: usize) -> (Duration, isize) {
    let (streams, buffer) = (streams(count), gpu().buffer::<u8>(Device, 64));
    let round = || streams.iter().for_each(|stream| touch(stream, Use::write(&buffer)));
    let (_, heap) = measure(|| (0..ROUNDS).for_each(|_| round()));
    finish(&streams);
    let (time, _) = measure(|| (0..ROUNDS).for_each(|_| round()));
    finish(&streams);
    (time / (ROUNDS * count) as u32, heap / (ROUNDS * count) as isize)
}

/// The same in raw calls, with one event that each stream waits for and records again.
fn take_turns_by_hand(count: usize) -> Duration {
    let (streams, driver, mut event) = (streams(count), sys::driver().unwrap(), null_mut());
    let (raw, kernel): (Vec<_>, _) =
        (streams.iter().map(Stream::as_raw).collect(), gpu().kernel("nothing").as_raw());
    let mut null = 0u64;
    let mut args = [(&raw mut null).cast(); 3];
    // SAFETY: the pointer is to a live local.
    assert_eq!(unsafe { driver.cuEventCreate(&mut event, sys::CU_EVENT_DISABLE_TIMING) }, 0);
    let mut rounds = || {
        for &stream in raw.iter().cycle().take(ROUNDS * count) {
            let args = args.as_mut_ptr();
            // SAFETY: the handles are live, and the kernel touches no memory.
            let results = unsafe {
                [
                    driver.cuStreamWaitEvent(stream, event, 0),
                    driver.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, args, null_mut()),
                    driver.cuEventRecord(event, stream),
                ]
            };
            assert_eq!(results, [sys::CUDA_SUCCESS; 3]);
        }
    };
    rounds();
    finish(&streams);
    let (time, _) = measure(rounds);
    finish(&streams);
    time / (ROUNDS * count) as u32
}

#[test]
#[ignore = "needs a release build"]
fn streams_that_take_turns_cost_the_same_memory_each_however_many_they_are() {
    in_own_process(|| {
        let [(_, few), (_, many)] = [100, 1000].map(take_turns);
        println!("measured: a launch leaves {few} bytes among 100 streams, and {many} among 1,000");
        assert!(many < 1000);
    });
}

#[test]
#[ignore = "needs a release build"]
fn streams_that_take_turns_cost_little_more_than_events_placed_by_hand() {
    if is_simulator() {
        return skip("needs a GPU, as the simulator's calls cost nothing like the driver's");
    }
    in_own_process(|| {
        for (count, limit) in [(100, 1.5), (1000, 3.0)] {
            let best = |cost: &dyn Fn() -> Duration| {
                gpu().context.with_current(|| (0..5).map(|_| cost()).min().unwrap()).unwrap()
            };
            let (ours, by_hand) =
                (best(&|| take_turns(count).0), best(&|| take_turns_by_hand(count)));
            println!("measured: {count} streams: {ours:?} a launch, and {by_hand:?} by hand");
            assert!(ours < by_hand.mul_f64(limit));
        }
    });
}
