//! A buffer whose address is among a launch's values is ordered and kept alive.

use curail::ErrorKind::Busy;
use curail::MemoryKind::{Device, Managed, Pinned};
use curail::{Arg, Buffer, Capture, Stream, Use};
use curail_testing::order::{assert_held_up, assert_overtakes};
use curail_testing::*;

/// Adds `value` to the word at `address`, which the kernel gets as a plain number.
fn add_at(stream: &Stream, address: u64, value: u32) -> curail::Result<()> {
    let args = [Arg::value(&address), Arg::value(&address), Arg::value(&value), Arg::value(&1u64)];
    // SAFETY: the address is that of a word in a live buffer.
    unsafe { stream.launch(gpu().kernel("add_scalar"), one_thread(), &args) }
}

#[test]
fn the_launch_counts_as_writing_the_buffer() {
    everywhere(|| {
        for kind in [Device, Pinned, Managed] {
            let (one, other, buffer) =
                (gpu().stream(), gpu().stream(), gpu().buffer::<u32>(kind, 4));
            let (seen, gate) = (gpu().buffer(Device, 4), gpu().gate(&one));
            add_at(&one, buffer.as_raw() + 12, 5).unwrap();
            other.copy(&seen, &buffer).unwrap();
            assert_held_up(&other);
            drop(gate);
            assert_eq!(download(&other, &seen), [0, 0, 0, 5]);
        }
    });
}

#[test]
fn a_late_write_never_lands_in_a_buffer_that_reuses_the_memory() {
    in_own_process(|| {
        let (one, other, doomed) = (gpu().stream(), gpu().stream(), gpu().buffer::<u32>(Device, 1));
        download(&other, &doomed);
        let gate = gpu().gate(&one);
        add_at(&one, doomed.as_raw(), 5).unwrap();
        drop(doomed);
        let unrelated = holding(&other, Device, &[777u32]);
        other.synchronize(PATIENCE).unwrap();
        drop(gate);
        one.synchronize(PATIENCE).unwrap();
        assert_eq!(download(&other, &unrelated), [777]);
    });
}

#[test]
fn a_graph_keeps_and_orders_such_a_buffer() {
    let (one, other, buffer) = (gpu().stream(), gpu().stream(), gpu().buffer::<u32>(Pinned, 1));
    let capture = Capture::begin(&[&one]).unwrap();
    add_at(&one, buffer.as_raw(), 5).unwrap();
    let (graph, gate) = (capture.end().unwrap(), gpu().gate(&one));
    one.replay(&graph).unwrap();
    other.fill(&buffer, 1).unwrap();
    assert_held_up(&other);
    drop(gate);
    assert_eq!(*buffer.map(PATIENCE).unwrap(), [1]);
}

#[test]
fn a_launch_can_declare_less_or_nothing() {
    let (gated, free, buffer) = (gpu().stream(), gpu().stream(), gpu().buffer::<u32>(Device, 4));
    let (front, back): (Buffer<u32>, _) = (buffer.slice(..2).unwrap(), buffer.slice(2..).unwrap());
    let (address, null) = (buffer.as_raw(), Arg::value(&0u64));
    download(&free, &buffer);
    let _gate = gpu().gate(&gated);
    for args in [
        &[Arg::value(&address), null, null, Arg::indirect(Use::read(&front))][..],
        &[Arg::unordered(&address), null, null],
    ] {
        // SAFETY: the kernel touches no memory.
        unsafe { gated.launch(gpu().kernel("nothing"), one_thread(), args) }.unwrap();
        free.copy(&back, &front).unwrap();
        assert_overtakes(&free, &gated);
    }
}

#[test]
fn a_refusal_says_that_the_write_was_assumed() {
    let buffer = gpu().buffer::<u32>(Pinned, 1);
    buffer.set_label("scores");
    let _view = buffer.map(PATIENCE).unwrap();
    assert_fails(add_at(&gpu().stream(), buffer.as_raw(), 1), Busy, &["scores", "unordered"]);
}
