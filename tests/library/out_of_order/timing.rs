//! What overlaps on each kind of device, by the simulator's virtual clock.

use curail::MemoryKind::{Device, Managed, Pinned};
use curail::{Arg, Buffer, Stream, Use};
use curail_testing::sim::{self, on_simulator};
use curail_testing::*;

use super::{buffers, out_of_order};

/// Queues a kernel of one block that takes `ns`, and only declares its input and its output.
pub(super) fn work(stream: &Stream, input: &Buffer<u32>, output: &Buffer<u32>, ns: u64) {
    let args =
        [Arg::value(&ns), Arg::indirect(Use::read(input)), Arg::indirect(Use::write(output))];
    // SAFETY: the kernel touches no memory.
    unsafe { stream.launch(gpu().kernel("spin"), one_thread(), &args) }.unwrap();
}

/// The virtual time from the start of the first operation of `job` to the end of its last.
fn time_of(stream: &Stream, job: impl Fn(&Stream)) -> f64 {
    gpu().context.synchronize(PATIENCE).unwrap();
    sim::take_log();
    job(stream);
    stream.synchronize(PATIENCE).unwrap();
    let log = sim::take_log();
    let (starts, ends) = (log.iter().map(|it| it.start_ns), log.iter().map(|it| it.end_ns));
    (ends.max().unwrap() - starts.min().unwrap()) as f64
}

fn gain(job: impl Fn(&Stream)) -> f64 {
    let gain = time_of(&gpu().stream(), &job) / time_of(&out_of_order(), &job);
    println!("measured: {gain:.2} times as fast as a plain stream");
    gain
}

/// The gain for frames of 1 MiB that go up, through a kernel that takes `ns`, and down.
fn gain_for_frames(ns: u64) -> f64 {
    const WORDS: usize = 1 << 18;
    let on_host = [(); 24].map(|()| [(); 2].map(|()| gpu().buffer::<u32>(Pinned, WORDS)));
    let on_device = [(); 3].map(|()| buffers::<2>(WORDS));
    gain(|stream| {
        for ([frame, result], [input, output]) in on_host.iter().zip(on_device.iter().cycle()) {
            stream.copy(input, frame).unwrap();
            work(stream, input, output, ns);
            stream.copy(result, output).unwrap();
        }
    })
}

fn gain_for_tiles() -> f64 {
    let ([input], outputs) = (buffers(1), buffers::<32>(1));
    gain(|stream| outputs.iter().for_each(|output| work(stream, &input, output, 200_000)))
}

#[test]
fn uploads_kernels_and_downloads_all_overlap() {
    on_simulator("discrete", || assert!(gain_for_frames(40_000) > 2.6));
}

#[test]
fn a_single_copy_engine_is_not_blocked_by_a_download_that_waits() {
    on_simulator("jetson-nano", || {
        assert!(gain_for_frames(100_000) > 1.5);
        // With nothing to wait for, the copy engine does a download, and leaves the kernels alone.
        let (stream, [ready], result) =
            (out_of_order(), buffers(1 << 18), gpu().buffer(Pinned, 1 << 18));
        let launches = sim::calls(Some("cuLaunchKernel"));
        stream.copy(&result, &ready).unwrap();
        assert_eq!(sim::calls(Some("cuLaunchKernel")), launches);
    });
}

#[test]
fn independent_kernels_use_as_many_streams_as_the_device_has_connections() {
    for (connections, gains) in [("8", 7.0..8.1), ("2", 1.9..2.1), ("16", 12.0..16.1)] {
        let settings = [("CURAIL_DRIVER", "sim"), ("CUDA_DEVICE_MAX_CONNECTIONS", connections)];
        in_own_process_with(&settings, || assert!(gains.contains(&gain_for_tiles())));
    }
}

#[test]
fn a_chain_needs_no_wait() {
    on_simulator("discrete", || {
        let (stream, chain, host) =
            (out_of_order(), buffers::<50>(1 << 16), gpu().buffer(Pinned, 1 << 16));
        let waits = sim::calls(Some("cuStreamWaitEvent"));
        stream.upload(&chain[0].slice(..4).unwrap(), &[1; 4]).unwrap();
        chain.windows(2).for_each(|pair| work(&stream, &pair[0], &pair[1], 0));
        stream.copy(&host, &chain[49]).unwrap();
        assert_eq!(sim::calls(Some("cuStreamWaitEvent")), waits);
    });
}

#[test]
fn on_a_jetson_a_frame_of_managed_memory_is_attached_once() {
    on_simulator("jetson-orin", || {
        let (stream, frame) = (out_of_order(), gpu().buffer::<u32>(Managed, 1 << 16));
        let [input, output] = [Pinned, Device].map(|kind| gpu().buffer::<u32>(kind, 1 << 16));
        let attachments = sim::calls(Some("cuStreamAttachMemAsync"));
        stream.copy(&frame, &input).unwrap();
        gpu().add(&stream, &frame, &frame, 3).unwrap();
        stream.copy(&output, &frame).unwrap();
        assert_eq!(sim::calls(Some("cuStreamAttachMemAsync")), attachments + 1);
        assert_eq!(frame.map(PATIENCE).unwrap()[7], 3);
    });
}
