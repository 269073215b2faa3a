//! Buffers over the same memory are ordered against each other, however each was made.

use std::ops::Range;
use std::sync::mpsc::channel;

use curail::ErrorKind::{Busy, InvalidArgument};
use curail::MemoryKind::{Device, Managed, Pinned};
use curail::{Buffer, Capture, Module};
use curail_testing::order::{A_WHILE, assert_held_up, assert_overtakes};
use curail_testing::*;

/// A buffer over some `words` of the memory at `address`.
fn borrow(address: u64, words: Range<usize>) -> Buffer<u32> {
    // SAFETY: each test keeps its memory until its work is over.
    unsafe { Buffer::borrow(&gpu().context, address + 4 * words.start as u64, words.len(), || ()) }
        .unwrap()
}

/// Someone else's device memory, which is never freed.
fn foreign(words: usize) -> u64 {
    gpu().context.with_current(|| raw::device_memory(4 * words)).unwrap()
}

/// Asserts that work through `later` waits for work through `earlier`, even once that is gone.
#[track_caller]
pub fn assert_ordered(earlier: Buffer<u32>, later: impl FnOnce() -> Buffer<u32>) {
    let (one, other, seen) = (gpu().stream(), gpu().stream(), gpu().buffer::<u32>(Device, 1));
    one.fill(&earlier, 1).unwrap();
    let gate = gpu().gate(&one);
    one.fill(&earlier, 2).unwrap();
    drop(earlier);
    other.copy(&seen, &later().slice(..1).unwrap()).unwrap();
    assert_held_up(&other);
    drop(gate);
    assert_eq!(download(&other, &seen), [2]);
}

#[test]
fn a_plug_in_can_borrow_its_memory_afresh_in_each_call() {
    everywhere(|| {
        let address = foreign(64);
        assert_ordered(borrow(address, 0..64), || borrow(address, 0..64));
        assert_ordered(borrow(address, 0..33), || borrow(address, 32..64));
        assert_ordered(borrow(address, 8..9), || borrow(address, 0..64).slice(8..).unwrap());
    });
}

#[test]
fn a_buffer_of_ours_is_ordered_against_a_borrow_of_its_address() {
    everywhere(|| {
        for kind in [Device, Pinned, Managed] {
            let own = gpu().buffer::<u32>(kind, 64);
            let address = own.as_raw();
            assert_ordered(borrow(address, 4..8), || own.slice(7..).unwrap());
            assert_ordered(own.clone(), || borrow(address, 60..64));
            // The borrow keeps the memory out of the pool.
            let borrowed = borrow(address, 0..64);
            assert_ordered(own, || borrowed.clone());
            assert_ne!(gpu().buffer::<u32>(kind, 64).as_raw(), address);
        }
    });
}

#[test]
fn registered_memory_and_variables_are_ordered_against_borrows() {
    in_own_process(|| {
        let memory = vec![0u32; 4096].leak();
        // SAFETY: the memory is never freed.
        let registered =
            unsafe { Buffer::register(&gpu().context, memory.as_mut_ptr(), 4096, || ()) }.unwrap();
        assert_ordered(borrow(registered.as_raw(), 5..6), || registered.slice(5..).unwrap());

        // SAFETY: a CUDA compiler made the PTX.
        let module =
            unsafe { Module::load(&gpu().context, include_bytes!("../../kernels/testing.ptx")) }
                .unwrap();
        let totals = || module.global::<u32>("totals").unwrap();
        let address = totals().as_raw();
        assert_ordered(totals(), || borrow(address, 3..4));
        assert_ordered(borrow(address, 0..1), totals);
    });
}

#[test]
fn an_array_is_ordered_against_a_borrow_of_its_handle() {
    let array = Buffer::<u32>::array(&gpu().context, [4, 4]).unwrap();
    let raw = array.as_raw_array().unwrap();
    // SAFETY: the array outlives the work.
    assert_ordered(unsafe { Buffer::borrow_array(&gpu().context, raw, || ()) }.unwrap(), || {
        array.clone()
    });
}

#[test]
fn borrows_of_other_bytes_do_not_wait_and_nor_do_their_hooks() {
    let (address, gated, free) = (foreign(64), gpu().stream(), gpu().stream());
    let _gate = gpu().gate(&gated);
    gated.fill(&borrow(address, 0..32), 1).unwrap();
    let (released, heard) = channel();
    // SAFETY: the memory is never freed.
    let back = unsafe {
        Buffer::<u32>::borrow(&gpu().context, address + 128, 32, move || _ = released.send(()))
    };
    free.fill(&back.unwrap(), 2).unwrap();
    assert_overtakes(&free, &gated);
    heard.recv_timeout(order::SOON).unwrap();
}

#[test]
fn a_hook_waits_for_work_through_another_borrow_of_its_bytes() {
    let (address, stream, (released, heard)) = (foreign(8), gpu().stream(), channel());
    // SAFETY: the memory is never freed.
    let first =
        unsafe { Buffer::<u32>::borrow(&gpu().context, address, 8, move || _ = released.send(())) };
    let gate = gpu().gate(&stream);
    stream.fill(&borrow(address, 4..8), 1).unwrap();
    drop(first.unwrap());
    assert!(heard.recv_timeout(A_WHILE).is_err());
    drop(gate);
    heard.recv_timeout(PATIENCE).unwrap();
}

#[test]
fn maps_copies_and_graphs_see_through_an_alias() {
    let (one, other, own) = (gpu().stream(), gpu().stream(), gpu().buffer::<u32>(Pinned, 8));
    let alias = borrow(own.as_raw(), 2..6);
    let view = own.slice(5..).unwrap().map(PATIENCE).unwrap();
    assert_fails(one.fill(&alias, 1), Busy, &["mapped"]);
    one.fill(&alias.slice(..3).unwrap(), 1).unwrap();
    drop(view);
    let front = own.slice(..4).unwrap();
    assert_fails(one.copy(&alias, &front), InvalidArgument, &["overlap"]);
    assert_fails(one.copy_batch(&[(&alias, &front)]), InvalidArgument, &["overlap"]);

    let capture = Capture::begin(&[&one, &other]).unwrap();
    gpu().spin(&one, A_WHILE);
    one.fill(&own, 5).unwrap();
    gpu().add(&other, &alias, &alias, 1).unwrap();
    one.replay(&capture.end().unwrap()).unwrap();
    assert_eq!(*own.map(PATIENCE).unwrap(), [5, 5, 6, 6, 6, 6, 5, 5]);
}

#[test]
fn work_through_a_manual_alias_does_not_hide_earlier_work() {
    let (gated, free, last) = (gpu().stream(), gpu().stream(), gpu().stream());
    let (own, seen) = (holding(&free, Device, &[0u32; 4]), gpu().buffer(Device, 4));
    let manual = order::manual(borrow(own.as_raw(), 0..4));
    free.synchronize(PATIENCE).unwrap();
    let gate = gpu().gate(&gated);
    gated.fill(&own, 1).unwrap();
    free.fill(&manual, 2).unwrap();
    assert_overtakes(&free, &gated);
    last.copy(&seen, &own).unwrap();
    assert_held_up(&last);
    drop(gate);
    assert_eq!(download(&last, &seen), [1; 4]);
}

#[test]
fn a_reset_neither_splits_the_aliases_of_a_live_context_nor_haunts_new_memory() {
    sim::on_simulator("discrete", || {
        let separate = curail::Context::separate(0, 0).unwrap();
        let lend = |context: &curail::Context, address| {
            // SAFETY: the memory lasts as long as its context.
            unsafe { Buffer::<u32>::borrow(context, address, 4, || ()) }.unwrap()
        };
        let address = separate.with_current(|| raw::device_memory(16)).unwrap();
        let (survivor, stream) =
            (lend(&separate, address), curail::Stream::new(&separate).unwrap());
        let lost = gpu().context.with_current(|| raw::device_memory(16)).unwrap();
        let stale = borrow(lost, 0..4);
        gpu().stream().fill(&stale, 9).unwrap();
        // SAFETY: nothing of the primary context's is used again.
        assert_eq!(unsafe { curail::sys::driver().unwrap().cuDevicePrimaryCtxReset_v2(0) }, 0);

        // SAFETY: the scope queues nothing.
        let refused = unsafe {
            stream.scope(&[curail::Use::write(&survivor)], |_| {
                stream.fill(&lend(&separate, address), 1)
            })
        };
        assert_fails(refused.unwrap(), Busy, &["scope"]);
        let reused = separate.with_current(|| raw::device_memory(16)).unwrap();
        assert_eq!(reused, lost);
        stream.fill(&lend(&separate, reused), 3).unwrap();
        assert_eq!(download(&stream, &lend(&separate, reused)), [3; 4]);
    });
}
