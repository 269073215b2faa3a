//! The pipeline's ring of slots, and its one-call form.

use std::time::{Duration, Instant};

use curail::ErrorKind::{Busy, Closed, InvalidArgument, Timeout};
use curail::{Arg, Buffer, Pipeline, PipelineOptions, Rect, Slot, Stream, Wait, process};
use curail_testing::*;

const MIB: usize = 1 << 20;
const BRIEFLY: Duration = Duration::from_millis(20);

type Words = Pipeline<u32, u32>;

fn pipeline(len: usize, depth: usize) -> Words {
    Pipeline::new(&gpu().context, PipelineOptions::new(len, len).depth(depth)).unwrap()
}

/// Sends a frame whose result is each element plus one.
fn send(slot: Slot<u32, u32>, frame: &[u32]) {
    slot.upload(frame).unwrap();
    gpu().add(slot.stream(), slot.input(), slot.output(), 1).unwrap();
    slot.submit(frame.len()).unwrap();
}

fn receive(pipeline: &Words, room: usize) -> Vec<u32> {
    let mut result = vec![0; room];
    let len = pipeline.receive(&mut result, PATIENCE).unwrap();
    result.truncate(len);
    result
}

/// Keeps the ring full from one thread, and checks every result.
fn run_frames(len: usize, depth: usize, frames: usize) {
    let pipeline = pipeline(len, depth);
    for index in 0..frames + depth {
        if let Some(done) = index.checked_sub(depth) {
            assert!(receive(&pipeline, len) == vec![done as u32 + 1; len], "frame {done} of {len}");
        }
        if index < frames {
            send(pipeline.acquire(Wait::TRY).unwrap(), &vec![index as u32; len]);
        }
    }
}

#[test]
fn results_come_in_order_at_every_size_and_depth() {
    everywhere(|| {
        for (len, depth) in [(0, 2), (1, 1), (1, 3), (1000, 2), (1000, 7), (300_001, 3)] {
            run_frames(len, depth, 12);
        }
    });
}

#[test]
fn results_come_in_the_order_of_acquiring_and_each_has_its_own_length() {
    everywhere(|| {
        let pipeline = pipeline(4, 3);
        let [first, second, third] = [(); 3].map(|()| pipeline.acquire(Wait::TRY).unwrap());
        assert_eq!([first.index(), second.index(), third.index()], [0, 1, 2]);
        send(third, &[30; 4]);
        send(second, &[]);
        assert_fails(pipeline.receive(&mut [0; 4], Wait::TRY), Busy, &["not been submitted"]);
        send(first, &[10; 2]);
        assert_eq!([(); 3].map(|()| receive(&pipeline, 4)), [vec![11; 2], vec![], vec![31; 4]]);
    });
}

#[test]
fn a_full_ring_is_busy_times_out_or_blocks_until_a_result_is_received() {
    let pipeline = pipeline(1, 2);
    (0..2).for_each(|frame| send(pipeline.acquire(Wait::TRY).unwrap(), &[frame]));
    assert_fails(pipeline.acquire(Wait::TRY), Busy, &["every slot is in use"]);
    let start = Instant::now();
    assert_fails(pipeline.acquire(BRIEFLY), Timeout, &["every slot is in use"]);
    assert!(start.elapsed() >= BRIEFLY);
    std::thread::scope(|scope| {
        let waiters = [Wait::FOREVER, Duration::MAX.into()].map(|wait| (wait, &pipeline)).map(
            |(wait, pipeline)| scope.spawn(move || send(pipeline.acquire(wait).unwrap(), &[7])),
        );
        std::thread::sleep(BRIEFLY);
        assert!(!waiters.iter().any(|waiter| waiter.is_finished()));
        assert_eq!([(); 4].map(|()| receive(&pipeline, 1)[0]), [1, 2, 8, 8]);
    });
}

#[test]
fn a_result_that_is_late_or_too_long_is_still_there_afterwards() {
    everywhere(|| {
        let pipeline = pipeline(4, 2);
        send(pipeline.acquire(Wait::TRY).unwrap(), &[0]);
        assert_eq!(receive(&pipeline, 4), [1]);
        let slot = pipeline.acquire(Wait::TRY).unwrap();
        let gate = gpu().gate(slot.stream());
        send(slot, &[5; 4]);
        assert_fails(pipeline.receive(&mut [0; 4], Wait::TRY), Busy, &["receive"]);
        assert_fails(pipeline.receive(&mut [0; 4], BRIEFLY), Timeout, &["receive"]);
        drop(gate);
        assert_fails(pipeline.receive(&mut [0; 3], PATIENCE), InvalidArgument, &["16", "12"]);
        assert_eq!(receive(&pipeline, 4), [6; 4]);
    });
}

#[test]
fn trying_again_and_again_gets_the_result() {
    everywhere(|| {
        let (pipeline, mut result) = (pipeline(1, 3), [0]);
        send(pipeline.acquire(Wait::TRY).unwrap(), &[1]);
        eventually("a result", || pipeline.receive(&mut result, Wait::TRY).is_ok());
        assert_eq!(result, [2]);
    });
}

#[test]
fn a_dropped_slot_drops_its_frame_even_with_work_in_flight() {
    everywhere(|| {
        let pipeline = pipeline(1, 2);
        let [dropped, kept] = [(); 2].map(|()| pipeline.acquire(Wait::TRY).unwrap());
        let elsewhere = gpu().stream();
        gpu().spin(&elsewhere, BRIEFLY);
        elsewhere.fill(dropped.output(), 99).unwrap();
        send(kept, &[1]);
        drop(dropped);
        send(pipeline.acquire(Wait::TRY).unwrap(), &[2]);
        assert_eq!([(); 2].map(|()| receive(&pipeline, 1)[0]), [2, 3]);
        assert_fails(pipeline.receive(&mut [0], Wait::TRY), Busy, &[]);
    });
}

#[test]
fn one_thread_sends_while_another_receives_until_the_close() {
    everywhere(|| {
        let (receiver, len) = (pipeline(40_000, 3), 40_000);
        let sender = receiver.clone();
        let sending = std::thread::spawn(move || {
            (0..60).for_each(|frame| send(sender.acquire(PATIENCE).unwrap(), &vec![frame; len]));
            sender.close();
        });
        for frame in 0..60 {
            assert!(receive(&receiver, len) == vec![frame + 1; len], "frame {frame}");
        }
        assert_fails(receiver.receive(&mut [], PATIENCE), Closed, &["all its results"]);
        sending.join().unwrap();
    });
}

#[test]
fn closing_wakes_a_waiting_sender_and_lets_acquired_slots_finish() {
    let pipeline = pipeline(1, 1);
    let slot = pipeline.acquire(Wait::TRY).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| assert_fails(pipeline.acquire(PATIENCE), Closed, &["closed"]));
        std::thread::sleep(BRIEFLY);
        pipeline.close();
    });
    send(slot, &[1]);
    assert_eq!(receive(&pipeline, 1), [2]);
    assert_fails(pipeline.receive(&mut [0], Wait::TRY), Closed, &[]);
}

#[test]
fn bad_depths_and_frames_that_do_not_fit_are_refused() {
    let new = |options| Words::new(&gpu().context, options);
    assert_fails(new(PipelineOptions::new(1, 1).depth(0)), InvalidArgument, &["depth of 0"]);
    assert_fails(new(PipelineOptions::new(1, 1).depth(1025)), InvalidArgument, &["1024"]);
    assert_fails(new(PipelineOptions::new(1, usize::MAX)), InvalidArgument, &["overflows"]);
    let pipeline = pipeline(2, 1);
    let slot = pipeline.acquire(Wait::TRY).unwrap();
    assert_fails(slot.upload(&[1; 3]), InvalidArgument, &["12 bytes", "input"]);
    assert_fails(slot.submit(usize::MAX), InvalidArgument, &["do not fit", "output"]);
    send(pipeline.acquire(Wait::TRY).unwrap(), &[1; 2]);
    assert_eq!(receive(&pipeline, 2), [2; 2]);
}

#[test]
fn large_frames_pass() {
    run_frames(6 * MIB, 3, 4);
}

#[test]
fn pinned_memory_stays_bounded_at_any_frame_size_and_depth() {
    // Just within what the pipeline keeps on the host, where rounding up costs most, and beyond it.
    for (size, depth) in [(18 * MIB, 3), (4 * MIB + 4, 13), (MIB + 4, 55), (50 * MIB, 3)] {
        let shape = format!("{size} x {depth}");
        in_own_process_with(&[("CURAIL_DRIVER", "sim"), ("SHAPE", &shape)], || {
            let pipeline = pipeline(size / 4, depth);
            let staging = gpu().context.staging_stats().unwrap();
            let most = sim::count("pinned_bytes", -1) as usize - staging.held + staging.limit;
            assert!(most <= 128 * MIB, "{} MiB", most / MIB);
            drop(pipeline);
        });
    }
}

/// Queues a kernel that takes far longer than its frame's copies.
fn slow_kernel(
    stream: &Stream,
    input: &Buffer<u32>,
    output: &Buffer<u32>,
    ms: u64,
) -> curail::Result<()> {
    let (one, salt, delay) = (1u64, 0u32, ms * 1_000_000);
    let [input, output] = [Arg::input(input), Arg::output(output)];
    let args =
        [input, Arg::value(&one), output, Arg::value(&one), Arg::value(&salt), Arg::value(&delay)];
    // SAFETY: the kernel reads one byte and writes one.
    unsafe { stream.launch(gpu().kernel("mix"), one_thread(), &args) }
}

/// The order in which uploads, kernels and downloads were issued, with a chunked copy as one letter,
/// and the longest that a kernel waited after the one before it, on the virtual clock.
fn issue_order_and_longest_gap() -> (String, Duration) {
    let log = sim::take_log();
    // The log calls a copy to or from managed memory neither an upload nor a download.
    let uploads = log.iter().find(|record| record.name() != "fill").unwrap().stream;
    let letter = |record: &sim::Record| match record.name() {
        "fill" => None,
        "mix" => Some('K'),
        _ => Some(if record.stream == uploads { 'U' } else { 'D' }),
    };
    let mut order: Vec<char> = log.iter().filter_map(letter).collect();
    order.dedup_by(|next, kept| (*next, *kept) == ('U', 'U'));
    let kernels: Vec<_> = log.iter().filter(|record| record.name() == "mix").collect();
    let gaps = kernels.windows(2).map(|pair| pair[1].start_ns - pair[0].end_ns);
    (order.into_iter().collect(), Duration::from_nanos(gaps.max().unwrap()))
}

#[test]
fn with_one_copy_engine_a_download_follows_the_next_upload_so_that_kernels_never_wait() {
    for (profile, expected) in [("jetson-nano", "UKUDKUDKUDKUDKD"), ("discrete", "UKDUKDUKDUKDUKD")]
    {
        sim::on_simulator(profile, || {
            let (len, depth, frames) = (MIB / 4, 3, 5);
            let pipeline = pipeline(len, depth);
            for index in 0..frames + depth {
                if index >= depth {
                    receive(&pipeline, len);
                }
                if index < frames {
                    let slot = pipeline.acquire(Wait::TRY).unwrap();
                    slot.upload(&vec![0; len]).unwrap();
                    slow_kernel(slot.stream(), slot.input(), slot.output(), 1).unwrap();
                    slot.submit(len).unwrap();
                }
            }
            assert_eq!(issue_order_and_longest_gap(), (expected.into(), Duration::ZERO));
        });
    }
}

#[test]
fn an_array_overlaps_copies_with_kernels_on_one_copy_engine_too() {
    sim::on_simulator("jetson-nano", || {
        // It polls for its kernels, so they must outlast its copies in real time too, on a busy machine.
        let (input, mut output) = (vec![0; 2 * MIB], vec![0; 2 * MIB]);
        process(&gpu().context, &input, &mut output, 8, |chunk| {
            slow_kernel(chunk.stream, &chunk.input, &chunk.output, 300)
        })
        .unwrap();
        let (order, gap) = issue_order_and_longest_gap();
        // Two uploads go at once, so one or two kernels may come before the next.
        let before_downloads = order.split('D').next().unwrap();
        assert!(before_downloads.contains("KU") && gap.is_zero(), "{order}, {gap:?}");
    });
}

#[test]
fn an_array_of_any_shape_is_processed_in_whole_items_and_in_order() {
    everywhere(|| {
        let shapes = [(0, 1), (1, 1), (5, 0), (1000, 1), (1_300_003, 1), (333, 1921), (4, MIB + 1)];
        for (items, width) in shapes {
            let input: Vec<u32> = (1..=(items * width) as u32).collect();
            let (mut output, mut next) = (vec![0; input.len()], 0);
            process(&gpu().context, &input, &mut output, items, |chunk| {
                assert_eq!(std::mem::replace(&mut next, chunk.items.end), chunk.items.start);
                assert_eq!(chunk.input.len(), chunk.items.len() * width);
                gpu().add(chunk.stream, &chunk.input, &chunk.output, 0)
            })
            .unwrap();
            assert!(next == items && output == input, "{items} items of {width}");
        }
    });
}

#[test]
fn an_arrays_results_may_be_of_another_type_and_size() {
    everywhere(|| {
        let (rows, width) = (700, 4001);
        let input = pattern(rows * width, 2);
        let mut heads = vec![[0u8; 3]; rows];
        process(&gpu().context, &input, &mut heads, rows, |chunk| {
            let rect =
                Rect { width: 3, rows: chunk.items.len(), target_pitch: 3, source_pitch: width };
            chunk.stream.copy_2d(&chunk.output.cast()?, &chunk.input, rect)
        })
        .unwrap();
        assert!(heads.iter().zip(input.chunks(width)).all(|(head, row)| head == &row[..3]));

        let mut made = vec![0u32; MIB];
        process::<u8, _, _>(&gpu().context, &[], &mut made, MIB, |chunk| {
            chunk.stream.fill(&chunk.output, 5)
        })
        .unwrap();
        assert!(made == vec![5; MIB]);
    });
}

#[test]
fn the_works_first_error_ends_an_array_and_comes_back_unchanged() {
    everywhere(|| {
        let (context, input) = (&gpu().context, vec![1u32; 4 * MIB + 4]);
        for items in [input.len(), 2] {
            let (mut output, mut calls) = (vec![0u32; input.len()], 0);
            let failed = process(context, &input, &mut output, items, |chunk| {
                calls += 1;
                chunk.stream.copy(&chunk.output, &chunk.input)?;
                if calls == 2 { chunk.input.slice(..usize::MAX).map(drop) } else { Ok(()) }
            });
            assert_fails(failed, InvalidArgument, &["cannot slice the buffer"]);
            assert_eq!(calls, 2);
            process(context, &input, &mut output, items, |chunk| {
                chunk.stream.copy(&chunk.output, &chunk.input)
            })
            .unwrap();
            assert!(output == input);
        }
        for items in [0, 3] {
            let uneven = process(context, &[0u8; 6], &mut [0u8; 4], items, |_| unreachable!());
            assert_fails(uneven, InvalidArgument, &["6 and 4"]);
        }
    });
}

#[test]
fn a_snapshot_of_a_chunk_sees_no_uninitialised_memory() {
    sim::on_simulator("discrete", || {
        let (input, mut output) = (vec![7u8; 256 << 10], vec![0u8; 256 << 10]);
        for _ in 0..20 {
            let seen = gpu().buffer::<u8>(curail::MemoryKind::Pinned, input.len());
            process(&gpu().context, &input, &mut output, input.len(), |chunk| {
                chunk.stream.snapshot(&seen, &chunk.input)
            })
            .unwrap();
            assert!(seen.map(PATIENCE).unwrap().iter().all(|byte| [0, 7].contains(byte)));
            gpu().context.trim().unwrap();
        }
    });
}

#[test]
fn the_work_on_an_array_may_fail_with_an_error_of_its_own() {
    let failed: Result<(), Box<dyn std::error::Error>> =
        process(&gpu().context, &[0u8; 4], &mut [0u8; 4], 4, |_| Err("no engine".into()));
    assert_eq!(failed.unwrap_err().to_string(), "no engine");
}
