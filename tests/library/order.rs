//! Work waits for what conflicts with it, and for nothing else.

use std::time::Duration;

use curail::MemoryKind::{Device, Pinned};
use curail::{Access, Arg, Buffer, ErrorKind, MemoryKind, Rect, Stream, Use, Wait, sys};
use curail_testing::order::*;
use curail_testing::sim::{self, on_simulator};
use curail_testing::*;

const LEN: usize = 1024;

fn streams<const N: usize>() -> [Stream; N] {
    std::array::from_fn(|_| gpu().stream())
}

fn buffers<const N: usize>(kind: MemoryKind) -> [Buffer<u32>; N] {
    std::array::from_fn(|_| gpu().buffer(kind, LEN))
}

/// Fills `buffer` as another library would.
fn fill_in_scope(stream: &Stream, buffer: &Buffer<u32>, value: u32) {
    let driver = sys::driver().unwrap();
    // SAFETY: the fill touches the declared buffer only.
    let filled = unsafe {
        stream.scope(&[Use::write(buffer)], |raw| {
            driver.cuMemsetD32Async(buffer.as_raw(), value, buffer.len(), raw)
        })
    };
    assert_eq!(filled.unwrap(), sys::CUDA_SUCCESS);
}

fn declare(stream: &Stream, uses: &[Use]) {
    // SAFETY: there is no work.
    unsafe { stream.scope(uses, |_| ()) }.unwrap();
}

#[test]
fn a_read_waits_for_the_write_on_another_stream() {
    let ([a, b], [x, y]) = (streams(), buffers(Device));
    let gate = gpu().gate(&a);
    a.fill(&x, 4).unwrap();
    gpu().add(&b, &x, &y, 1).unwrap();
    assert_held_up(&b);
    drop(gate);
    assert_eq!(download(&b, &y), [5; LEN]);
}

#[test]
fn a_write_waits_for_a_write_that_shares_one_element() {
    let ([a, b], [x]) = (streams(), buffers(Device));
    let gate = gpu().gate(&a);
    a.fill(&x.slice(..2).unwrap(), 1).unwrap();
    b.fill(&x.slice(1..).unwrap(), 2).unwrap();
    assert_held_up(&b);
    drop(gate);
    assert_eq!(download(&a, &x)[..3], [1, 2, 2]);
}

#[test]
fn a_write_waits_for_a_slow_reader_though_a_fast_one_came_later() {
    let ([a, b, c], [x, slow, fast]) = (streams(), buffers(Device));
    a.fill(&x, 1).unwrap();
    let gate = gpu().gate(&a);
    gpu().add(&a, &x, &slow, 10).unwrap();
    gpu().add(&b, &x, &fast, 20).unwrap();
    assert_overtakes(&b, &a);
    c.fill(&x, 2).unwrap();
    assert_held_up(&c);
    drop(gate);
    assert_eq!([&slow, &fast, &x].map(|out| download(&c, out)), [[11; LEN], [21; LEN], [2; LEN]]);
}

#[test]
fn disjoint_ranges_of_one_buffer_run_together() {
    let ([a, b], [x]) = (streams(), buffers(Device));
    let (low, high) = (x.slice(..100).unwrap(), x.slice(100..).unwrap());
    let _gate = gpu().gate(&a);
    gpu().add(&a, &low, &low, 1).unwrap();
    gpu().add(&b, &high, &high, 2).unwrap();
    assert_overtakes(&b, &a);
}

#[test]
fn tiles_side_by_side_run_together() {
    let ([a, b], [image, tile]) = (streams(), buffers(Pinned));
    let rect = Rect { width: 16, rows: 32, target_pitch: 32, source_pitch: 16 };
    let _gate = gpu().gate(&a);
    a.copy_2d(&image, &tile, rect).unwrap();
    b.copy_2d(&image.slice(16..).unwrap(), &tile, rect).unwrap();
    assert_overtakes(&b, &a);
    b.fill(&image.slice(32..33).unwrap(), 1).unwrap();
    assert_held_up(&b);
}

#[test]
fn a_wait_covers_nothing_queued_after_the_conflicting_operation() {
    let ([a, b], [x, y]) = (streams(), buffers(Device));
    gpu().spin(&a, Duration::from_millis(10));
    a.fill(&x, 4).unwrap();
    let gate = gpu().gate(&a);
    gpu().add(&b, &x, &y, 1).unwrap();
    assert_overtakes(&b, &a);
    drop(gate);
    assert_eq!(download(&b, &y), [5; LEN]);
}

#[test]
fn a_chain_on_one_stream_adds_no_wait_and_an_implied_wait_is_left_out() {
    on_simulator("discrete", || {
        let ([a, b, c], [x, y, z]) = (streams(), buffers(Device));
        z.synchronize(Access::Write, PATIENCE).unwrap();
        let gate = gpu().gate(&a);
        let waits = || sim::calls(Some("cuStreamWaitEvent"));
        let before = waits();
        (0..100).for_each(|_| gpu().add(&a, &x, &x, 1).unwrap());
        assert_eq!(waits(), before);
        (0..100).for_each(|_| gpu().add(&b, &x, &y, 1).unwrap());
        assert_eq!(waits(), before + 1);
        c.copy(&z, &y).unwrap();
        c.fill(&x, 0).unwrap();
        assert_eq!(waits(), before + 2);
        drop(gate);
        assert_eq!(download(&c, &z), [101; LEN]);
    });
}

#[test]
fn a_kernel_sees_all_of_an_upload_on_another_stream() {
    let ([a, b], len) = (streams(), 1 << 18);
    let [x, y] = [0; 2].map(|_| gpu().buffer::<u32>(Device, len));
    for round in 0..8 {
        let values: Vec<u32> = (round..).take(len).collect();
        a.upload(&x, &values).unwrap();
        gpu().add(&b, &x, &y, 0).unwrap();
        assert!(download(&b, &y) == values, "round {round}");
    }
}

#[test]
fn a_download_is_intact_though_its_source_is_released_and_allocated_again() {
    let ([a, b], [x], [result]) = (streams(), buffers(Device), buffers(Pinned));
    a.fill(&x, 7).unwrap();
    let gate = gpu().gate(&b);
    b.copy(&result, &x).unwrap();
    drop(x);
    let [again] = buffers(Device);
    a.fill(&again, 9).unwrap();
    assert_overtakes(&a, &b);
    drop(gate);
    assert_eq!(*result.map(PATIENCE).unwrap(), [7; LEN]);
}

#[test]
fn refilling_a_pinned_buffer_is_busy_times_out_or_waits_for_its_upload() {
    let ([a], [x], [host]) = (streams(), buffers(Device), buffers(Pinned));
    host.map_mut(Wait::TRY).unwrap().fill(1);
    let gate = gpu().gate(&a);
    a.copy(&x, &host).unwrap();
    assert_fails(host.map_mut(Wait::TRY), ErrorKind::Busy, &["map"]);
    assert_fails(host.map_mut(A_WHILE), ErrorKind::Timeout, &["map"]);
    assert_eq!(*host.map(Wait::TRY).unwrap(), [1; LEN], "readers run together");
    std::thread::scope(|scope| {
        let refill = scope.spawn(|| host.map_mut(Wait::FOREVER).unwrap().fill(2));
        std::thread::sleep(A_WHILE);
        assert!(!refill.is_finished());
        drop(gate);
    });
    assert_eq!(download(&a, &x), [1; LEN]);
}

#[test]
fn a_map_waits_only_for_the_work_on_its_own_bytes() {
    let ([a], [x]) = (streams(), buffers(Pinned));
    let (low, high) = (x.slice(..100).unwrap(), x.slice(100..).unwrap());
    a.fill(&low, 1).unwrap();
    let _gate = gpu().gate(&a);
    a.fill(&high, 2).unwrap();
    assert_eq!(*low.map_mut(SOON).unwrap(), [1; 100]);
    assert_fails(x.map(Wait::TRY), ErrorKind::Busy, &[]);
}

#[test]
fn work_that_conflicts_with_a_map_is_refused_and_leaves_no_trace() {
    let ([a], [x, y]) = (streams(), buffers(Pinned));
    x.set_label("frame");
    let low = x.slice(..100).unwrap();
    let reading = low.map(Wait::TRY).unwrap();
    assert_fails(a.fill(&x, 1), ErrorKind::Busy, &["frame", "0..400", "mapped", "unmap"]);
    assert_fails(a.upload(&x, &[1; LEN]), ErrorKind::Busy, &["mapped"]);
    assert_fails(x.map_mut(Wait::FOREVER), ErrorKind::Busy, &["mapped"]);
    a.fill(&x.slice(100..).unwrap(), 3).unwrap();
    gpu().add(&a, &x, &y, 1).unwrap();
    drop(reading);

    let writing = low.map_mut(PATIENCE).unwrap();
    assert_fails(a.copy(&y, &x), ErrorKind::Busy, &["frame"]);
    assert_fails(x.map(Wait::FOREVER), ErrorKind::Busy, &[]);
    drop(writing);
    assert_eq!(y.map(PATIENCE).unwrap()[99..101], [1, 4]);
}

#[test]
fn a_map_that_timed_out_keeps_nothing_out() {
    let ([a], [x]) = (streams(), buffers(Pinned));
    let gate = gpu().gate(&a);
    a.fill(&x, 1).unwrap();
    assert_fails(x.map(A_WHILE), ErrorKind::Timeout, &[]);
    a.fill(&x, 2).unwrap();
    drop(gate);
    assert_eq!(*x.map(PATIENCE).unwrap(), [2; LEN]);
}

#[test]
fn device_memory_cannot_be_mapped_but_can_be_waited_for() {
    let ([a], [x, y]) = (streams(), buffers(Device));
    assert_fails(x.map(Wait::FOREVER), ErrorKind::InvalidArgument, &["Device", "download"]);
    let gate = gpu().gate(&a);
    a.copy(&y, &x).unwrap();
    x.synchronize(Access::Read, SOON).unwrap();
    assert_fails(x.synchronize(Access::Write, Wait::TRY), ErrorKind::Busy, &[]);
    drop(gate);
    x.synchronize(Access::Write, PATIENCE).unwrap();
}

fn check_scope_on(own: &Stream) {
    let ([a], [x, before, after]) = (streams(), buffers(Device));
    let gate = gpu().gate(&a);
    gpu().add(&a, &x, &before, 1).unwrap();
    fill_in_scope(own, &x, 5);
    assert_held_up(own);
    gpu().add(&a, &x, &after, 1).unwrap();
    drop(gate);
    assert_eq!([&before, &after].map(|out| download(&a, out)), [[1; LEN], [6; LEN]]);
}

#[test]
fn a_scope_is_ordered_both_ways_on_own_borrowed_and_default_streams() {
    check_scope_on(&gpu().stream());
    with_foreign_stream(&gpu().context, check_scope_on);
    for default in [sys::CU_STREAM_LEGACY, sys::CU_STREAM_PER_THREAD] {
        // SAFETY: default streams live as long as their context and thread.
        check_scope_on(&unsafe { Stream::borrow(&gpu().context, default) }.unwrap());
    }
}

#[test]
fn work_on_a_borrowed_stream_is_waited_for_after_its_owner_destroyed_it() {
    let ([a], [x, y]) = (streams(), buffers(Device));
    let gate = with_foreign_stream(&gpu().context, |foreign| {
        let gate = gpu().gate(foreign);
        fill_in_scope(foreign, &x, 5);
        gate
    });
    gpu().add(&a, &x, &y, 1).unwrap();
    assert_held_up(&a);
    drop(gate);
    assert_eq!(download(&a, &y), [6; LEN]);
}

#[test]
fn an_open_scope_has_its_context_current_and_turns_conflicting_calls_away() {
    let ([a, b], [x, y, z]) = (streams(), buffers(Pinned));
    let current = || {
        let mut context = std::ptr::null_mut();
        // SAFETY: the pointer is to a live local.
        assert_eq!(unsafe { sys::driver().unwrap().cuCtxGetCurrent(&mut context) }, 0);
        context
    };
    let outside = current();
    let inside = |_| {
        assert_eq!(current(), gpu().context.as_raw());
        assert_fails(b.fill(&x, 1), ErrorKind::Busy, &["open scope"]);
        assert_fails(b.copy(&z, &y), ErrorKind::Busy, &["open scope"]);
        assert_fails(y.map(Wait::FOREVER), ErrorKind::Busy, &["open scope"]);
        b.copy(&z, &x).unwrap();
    };
    // SAFETY: there is no foreign work.
    unsafe { a.scope(&[Use::read(&x), Use::write(&y)], inside) }.unwrap();
    assert_eq!(current(), outside);
    b.fill(&y, 1).unwrap();
}

#[test]
fn a_scope_that_panics_still_orders_its_work() {
    let ([a], [x]) = (streams(), buffers(Pinned));
    let gate = gpu().gate(&a);
    // SAFETY: the fill touches the declared buffer only.
    let scope = || unsafe {
        a.scope(&[Use::write(&x)], |raw| {
            sys::driver().unwrap().cuMemsetD32Async(x.as_raw(), 5, LEN, raw);
            std::panic::resume_unwind(Box::new(()))
        })
    };
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(scope)).is_err());
    assert_fails(x.map(A_WHILE), ErrorKind::Timeout, &[]);
    drop(gate);
    assert_eq!(*x.map(PATIENCE).unwrap(), [5; LEN]);
}

#[test]
fn an_opaque_buffer_orders_its_parts_like_bytes() {
    let [a, b] = streams();
    let engine = Buffer::opaque(&gpu().context, 2, || ()).unwrap();
    let (weights, state) = (engine.slice(..1).unwrap(), engine.slice(1..).unwrap());
    assert_fails(a.fill(&engine, 0), ErrorKind::InvalidArgument, &["opaque"]);
    let _gate = gpu().gate(&a);
    declare(&a, &[Use::read(&weights), Use::write(&state)]);
    declare(&b, &[Use::read(&weights)]);
    assert_overtakes(&b, &a);
    let args = [Arg::value(&0u64), Arg::indirect(Use::read(&state))];
    // SAFETY: the kernel touches no memory.
    unsafe { b.launch(gpu().kernel("spin"), one_thread(), &args) }.unwrap();
    assert_held_up(&b);
}

#[test]
fn the_manual_policy_inserts_nothing() {
    let ([a, b], [x]) = (streams(), buffers(Device).map(manual));
    let gate = gpu().gate(&a);
    a.fill(&x, 1).unwrap();
    b.fill(&x, 2).unwrap();
    assert_overtakes(&b, &a);
    b.wait_stream(&a).unwrap();
    assert_held_up(&b);
    drop(gate);
    assert_eq!(download(&b, &x), [1; LEN]);
}

#[test]
fn snapshots_show_a_kernels_progress_and_wait_for_their_copy_alone() {
    const STEPS: u32 = 100;
    let [work, watch] = streams();
    let [image, seen] = [Device, Pinned].map(|kind| gpu().buffer::<u32>(kind, STEPS as usize));
    let args = [Arg::output(&image), Arg::value(&STEPS), Arg::value(&5_000_000u64)];
    // SAFETY: the kernel writes one element for each step.
    unsafe { work.launch(gpu().kernel("progress"), one_thread(), &args) }.unwrap();
    let mut progress = Vec::new();
    eventually("the last step", || {
        watch.snapshot(&seen, &image).unwrap();
        let view = seen.map(PATIENCE).unwrap();
        assert!((1..).zip(view.iter()).all(|(step, &value)| value == 0 || value == step));
        progress.push(view.iter().filter(|&&value| value != 0).count());
        progress.last() == Some(&(STEPS as usize))
    });
    progress.dedup();
    assert!(progress.is_sorted() && progress.len() > 2, "{progress:?}");
}

#[test]
fn a_snapshot_holds_up_no_writer_but_its_target_is_ordered() {
    let ([a, b], [x], [seen]) = (streams(), buffers(Device), buffers(Pinned));
    let gate = gpu().gate(&a);
    a.snapshot(&seen, &x).unwrap();
    b.fill(&x, 3).unwrap();
    assert_overtakes(&b, &a);
    assert_fails(seen.map(Wait::TRY), ErrorKind::Busy, &[]);
    drop(gate);
    assert_eq!(*seen.map(PATIENCE).unwrap(), [3; LEN]);
}

#[test]
fn updates_of_one_buffer_from_many_threads_at_once_all_take_effect() {
    let [x] = buffers(Device);
    let shared = gpu().stream();
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let own = gpu().stream();
                for stream in [&own, &own, &shared].into_iter().cycle().take(300) {
                    gpu().add(stream, &x, &x, 1).unwrap();
                }
            });
        }
    });
    assert_eq!(download(&shared, &x), [900; LEN]);
}
