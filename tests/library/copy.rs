//! Copies between buffers, and fills.

use std::time::Duration;

use curail::ErrorKind::{InvalidArgument, OutOfMemory};
use curail::{Arg, Buffer, Context, ErrorKind, MemoryKind, Rect, Stream};
use curail_testing::*;

fn pairs_of_kinds() -> impl Iterator<Item = (MemoryKind, MemoryKind)> {
    KINDS.into_iter().flat_map(|to| KINDS.map(|from| (to, from)))
}

/// Runs `queue` behind a gate, and asserts that it has returned before the gate opened.
#[track_caller]
fn without_blocking(stream: &Stream, what: &str, queue: impl FnOnce()) {
    let _gate = gpu().gate(stream);
    let opened = stream.record().unwrap();
    queue();
    assert!(!opened.query().unwrap(), "{what} blocked");
}

#[test]
fn a_copy_between_any_kinds_never_blocks() {
    everywhere(|| {
        let stream = gpu().stream();
        for ((to, from), size) in pairs_of_kinds().flat_map(|pair| [(pair, 5), (pair, 1 << 20)]) {
            let data = pattern(size, to as u64 * 4 + from as u64);
            let (target, source) = (gpu().buffer(to, size), holding(&stream, from, &data));
            let what = format!("{size} bytes from {from:?} to {to:?}");
            without_blocking(&stream, &what, || stream.copy(&target, &source).unwrap());
            assert!(download(&stream, &target) == data, "{what}");
        }
    });
}

#[test]
fn a_2d_copy_between_any_kinds_never_blocks_and_leaves_the_gaps_alone() {
    everywhere(|| {
        let stream = gpu().stream();
        let rect = Rect { width: 101, rows: 37, target_pitch: 128, source_pitch: 333 };
        let data = pattern(333 * 36 + 101, 1);
        for (to, from) in pairs_of_kinds() {
            let target = gpu().buffer(to, 128 * 37 + 1).slice(1..).unwrap();
            let source = holding(&stream, from, &data);
            let what = format!("rows from {from:?} to {to:?}");
            without_blocking(&stream, &what, || stream.copy_2d(&target, &source, rect).unwrap());
            let expected = with_rows(vec![0; target.len()], &data, rect);
            assert!(download(&stream, &target) == expected, "{what}");
        }
    });
}

#[test]
fn a_copy_between_pinned_buffers_is_exact_at_every_alignment() {
    let stream = gpu().stream();
    let data = pattern(70_100, 2);
    let source = holding(&stream, MemoryKind::Pinned, &data);
    for size in [1, 3, 15, 16, 17, 511, 70_001] {
        for (to, from) in [(0, 0), (1, 1), (1, 5), (2, 7), (15, 31), (16, 4)] {
            let target = gpu().buffer::<u8>(MemoryKind::Pinned, size + 32);
            let part = |buffer: &Buffer, at| buffer.slice(at..at + size).unwrap();
            stream.copy(&part(&target, to), &part(&source, from)).unwrap();
            let expected = [&[0; 32][..to], &data[from..][..size], &[0; 32][to..]].concat();
            assert!(*target.map(PATIENCE).unwrap() == expected, "{size} from {from} to {to}");
        }
    }
}

#[test]
fn rectangles_count_in_elements_and_pitched_buffers_align_their_rows() {
    let stream = gpu().stream();
    let (image, pitch) = Buffer::<u32>::pitched(&gpu().context, MemoryKind::Device, 3, 2).unwrap();
    assert!(pitch >= 3 && (pitch * 4).is_multiple_of(256) && image.len() == 2 * pitch);
    let packed = holding(&stream, MemoryKind::Device, &[1u32, 2, 3, 4, 5, 6]);
    let rect = Rect { width: 3, rows: 2, target_pitch: pitch, source_pitch: 3 };
    stream.copy_2d(&image, &packed, rect).unwrap();
    let seen = download(&stream, &image);
    assert_eq!((&seen[..4], &seen[pitch..][..4]), (&[1, 2, 3, 0][..], &[4, 5, 6, 0][..]));
}

#[test]
fn a_fill_of_any_kind_never_blocks_and_sets_only_its_range() {
    fn check<T: curail::Pod + PartialEq + std::fmt::Debug>(kind: MemoryKind, value: T) {
        let (stream, buffer) = (gpu().stream(), gpu().buffer::<T>(kind, 1003));
        let part = buffer.slice(1..1002).unwrap();
        without_blocking(&stream, &format!("a fill of {kind:?}"), || {
            stream.fill(&part, value).unwrap();
        });
        let expected = [&[T::zeroed()][..], &[value; 1001], &[T::zeroed()]].concat();
        assert!(download(&stream, &buffer) == expected, "{value:?} in {kind:?}");
    }
    everywhere(|| {
        for kind in KINDS {
            check(kind, 0xabu8);
            check(kind, 0x1234u16);
            check(kind, -1.5f32);
            check(kind, 0x0102_0304_0102_0304u64);
            check(kind, [7u8; 3]);
            check(kind, -1.1f64);
            check(kind, [1u8, 2, 3]);
            check(kind, std::array::from_fn::<u16, 9, _>(|index| 300 + index as u16));
        }
    });
}

#[test]
fn a_wide_value_fills_one_element_a_million_or_an_odd_address_and_a_vast_one_is_refused() {
    let stream = gpu().stream();
    for len in [0, 1, 2, 1 << 20] {
        let buffer = gpu().buffer::<f64>(MemoryKind::Device, len);
        stream.fill(&buffer, 0.1).unwrap();
        assert!(download(&stream, &buffer) == vec![0.1; len], "{len} elements");
    }
    let bytes = gpu().buffer::<u8>(MemoryKind::Device, 6);
    stream.fill(&bytes.slice(1..5).unwrap().cast().unwrap(), [1u8, 2]).unwrap();
    assert_eq!(download(&stream, &bytes), [0, 1, 2, 1, 2, 0]);
    let vast = gpu().buffer::<[u8; 512]>(MemoryKind::Device, 1);
    assert_fails(stream.fill(&vast, [1; 512]), InvalidArgument, &["512", "256", "upload"]);
}

#[test]
fn empty_buffers_copy_and_fill() {
    let stream = gpu().stream();
    for (to, from) in pairs_of_kinds() {
        let (target, source) = (gpu().buffer::<u32>(to, 0), gpu().buffer(from, 0));
        stream.copy(&target, &source).unwrap();
        stream.fill(&target, 1).unwrap();
        assert!(download(&stream, &target).is_empty());
    }
    stream.synchronize(PATIENCE).unwrap();
}

#[test]
fn overlap_is_refused_but_neighbours_and_interleaved_rows_are_not() {
    let stream = gpu().stream();
    let buffer = holding(&stream, MemoryKind::Device, &[1u8, 2, 3, 4, 5, 6, 7, 8]);
    buffer.set_label("ring");
    let part = |range: std::ops::Range<usize>| buffer.slice(range).unwrap();
    assert_fails(stream.copy(&buffer, &buffer), InvalidArgument, &["overlap", "ring"]);
    assert_fails(stream.copy(&part(0..4), &part(3..7)), InvalidArgument, &["overlap"]);
    let rect = Rect { width: 2, rows: 2, target_pitch: 4, source_pitch: 4 };
    assert_fails(stream.copy_2d(&part(1..8), &part(0..8), rect), InvalidArgument, &["overlap"]);
    assert_eq!(download(&stream, &buffer), [1, 2, 3, 4, 5, 6, 7, 8]);

    stream.copy_2d(&part(2..8), &part(0..8), rect).unwrap();
    assert_eq!(download(&stream, &buffer), [1, 2, 1, 2, 5, 6, 5, 6]);
    stream.copy(&part(0..4), &part(4..8)).unwrap();
    assert_eq!(download(&stream, &buffer), [5, 6, 5, 6, 5, 6, 5, 6]);
}

#[test]
fn ranges_out_of_bounds_or_overflowing_are_refused() {
    let (context, stream) = (&gpu().context, gpu().stream());
    let [a, b] = [10, 11].map(|len| gpu().buffer::<u32>(MemoryKind::Device, len));
    a.set_label("scores");
    assert_fails(a.slice(..11), InvalidArgument, &["scores", "0..11", "10 elements"]);
    assert_fails(a.slice(11..), InvalidArgument, &["11..10"]);
    assert_fails(a.slice(1..=usize::MAX), InvalidArgument, &["not within"]);
    assert_fails(a.slice(2..6).unwrap().slice(..5), InvalidArgument, &["4 elements"]);
    assert_fails(a.slice(1..3).unwrap().cast::<u64>(), InvalidArgument, &["aligned to 8"]);
    assert_fails(stream.copy(&a, &b), InvalidArgument, &["40", "44"]);
    let rect = Rect { width: 2, rows: usize::MAX, target_pitch: 2, source_pitch: 2 };
    assert_fails(stream.copy_2d(&a, &b, rect), InvalidArgument, &["do not fit"]);
    let vast = Buffer::<u32>::new(context, MemoryKind::Device, usize::MAX / 2);
    assert_fails(vast, InvalidArgument, &["overflows"]);
    let vast = Buffer::<u8>::pitched(context, MemoryKind::Device, usize::MAX, 2);
    assert_fails(vast, InvalidArgument, &["overflows"]);
    stream.fill(&a, 3).unwrap();
    assert_eq!(download(&stream, &a), [3; 10]);
}

#[test]
fn running_out_of_memory_leaves_the_library_usable() {
    sim::on_simulator("discrete", || {
        let (context, stream) = (&gpu().context, gpu().stream());
        sim::limit("device_bytes", 64 << 20);
        sim::limit("pinned_bytes", 64 << 20);
        for kind in KINDS {
            for size in [65 << 20, isize::MAX as usize] {
                assert_fails(Buffer::<u8>::new(context, kind, size), OutOfMemory, &["allocate"]);
            }
            assert_eq!(download(&stream, &holding(&stream, kind, &[1, 2, 3])), [1, 2, 3]);
        }
    });
}

#[test]
fn copies_cross_between_devices_on_either_ones_stream() {
    sim::on_simulator("two-gpus", || {
        let gpus = [gpu(), &Gpu::new(Context::primary(1).unwrap())];
        let streams = gpus.map(Gpu::stream);
        let data = pattern(300_000, 3);
        for stream in &streams {
            let source = holding(&streams[0], MemoryKind::Device, &data);
            let [line, rows] = [(); 2].map(|()| gpus[1].buffer(MemoryKind::Device, data.len()));
            let rect = Rect { width: 90, rows: 50, target_pitch: 100, source_pitch: 200 };
            stream.copy(&line, &source).unwrap();
            stream.copy_2d(&rows, &source, rect).unwrap();
            assert!(download(&streams[1], &line) == data);
            assert!(download(&streams[0], &rows) == with_rows(vec![0; data.len()], &data, rect));
        }
    });
}

#[test]
fn a_snapshot_sees_a_kernel_half_done() {
    const STEPS: u32 = 100;
    let (gpu, work, watch) = (gpu(), gpu().stream(), gpu().stream());
    let image = gpu.buffer::<u32>(MemoryKind::Device, STEPS as usize);
    let seen = gpu.buffer::<u32>(MemoryKind::Pinned, STEPS as usize);
    let step = Duration::from_millis(10).as_nanos() as u64;
    let args = [Arg::output(&image), Arg::value(&STEPS), Arg::value(&step)];
    // SAFETY: the kernel writes `STEPS` elements.
    unsafe { work.launch(gpu.kernel("progress"), one_thread(), &args) }.unwrap();

    let mut done = 0;
    eventually("a first step", || {
        watch.snapshot(&seen, &image).unwrap();
        done = seen.map(PATIENCE).unwrap().iter().filter(|&&value| value != 0).count();
        done > 0
    });
    assert!(done < STEPS as usize, "the snapshot waited for the kernel");
    watch.copy(&seen, &image).unwrap();
    assert!(seen.map(PATIENCE).unwrap().iter().copied().eq(1..=STEPS));
}

#[test]
fn copies_of_managed_memory_that_prefers_the_host_do_not_block() {
    use curail::{Advice, Location};
    let (stream, sent) = (gpu().stream(), pattern(100_000, 1));
    for kind in KINDS {
        let (advised, other) =
            (gpu().buffer(MemoryKind::Managed, sent.len()), holding(&stream, kind, &sent));
        advised.advise(Advice::PreferredLocation(Location::Host)).unwrap();
        let gate = gpu().gate(&stream);
        stream.upload(&advised, &vec![1; sent.len()]).unwrap();
        stream.copy(&advised, &other).unwrap();
        stream.fill(&other, 0).unwrap();
        stream.copy(&other, &advised).unwrap();
        assert!(!stream.query().unwrap(), "{kind:?} blocked until the gate gave way");
        drop(gate);
        assert!(download(&stream, &other) == sent);
    }
}

#[test]
fn a_snapshot_and_a_map_for_writing_keep_apart() {
    use curail::Wait;
    let (stream, source) = (gpu().stream(), gpu().buffer::<u8>(MemoryKind::Pinned, 8));
    let (front, back) = (source.slice(..4).unwrap(), source.slice(4..).unwrap());
    let target = gpu().buffer(MemoryKind::Device, 4);
    let guard = front.map_mut(Wait::TRY).unwrap();
    assert_fails(stream.snapshot(&target, &front), ErrorKind::Busy, &["mapped"]);
    stream.snapshot(&target, &back).unwrap();
    drop(guard);

    back.map_mut(PATIENCE).unwrap();
    let gate = gpu().gate(&stream);
    stream.snapshot(&target, &front).unwrap();
    assert_fails(front.map_mut(Wait::TRY), ErrorKind::Busy, &[]);
    drop((front.map(Wait::TRY).unwrap(), back.map_mut(Wait::TRY).unwrap(), gate));
    front.map_mut(PATIENCE).unwrap();
}

#[test]
fn empty_things_are_borrowed_registered_and_mapped_at_any_address() {
    let (context, stream) = (&gpu().context, gpu().stream());
    let device = gpu().buffer::<u32>(MemoryKind::Device, 128);
    let mut empties =
        vec![gpu().buffer(MemoryKind::Device, 0), gpu().buffer(MemoryKind::Pinned, 0)];
    for address in [0, 4, device.as_raw(), device.as_raw() + 512] {
        // SAFETY: there is no memory to vouch for.
        unsafe {
            empties.push(Buffer::borrow(context, address, 0, || ()).unwrap());
            let pointer = std::ptr::without_provenance_mut(address as usize);
            empties.push(Buffer::register(context, pointer, 0, || ()).unwrap());
        }
    }
    for empty in &empties {
        stream.copy(empty, &empties[1]).unwrap();
        stream.fill(empty, 1).unwrap();
        stream.upload(empty, &[]).unwrap();
        stream.upload_batch(&[(empty, &[][..]); 4]).unwrap();
        gpu().add(&stream, empty, empty, 1).unwrap();
        assert!(download(&stream, empty).is_empty() && empty.map_mut(PATIENCE).unwrap().is_empty());
    }
    assert!(Buffer::opaque(context, 0, || ()).unwrap().is_empty());
    // SAFETY: the stream is live.
    unsafe { curail::inspect::together(stream.as_raw(), &[0]) }.unwrap();
}

#[test]
fn interleaved_channels_of_many_rows_run_side_by_side_and_the_whole_waits_for_both() {
    const PIXELS: usize = 100_000;
    let [gated, free, reader] = [0; 3].map(|_| gpu().stream());
    let image = gpu().buffer::<u8>(MemoryKind::Device, 3 * PIXELS);
    let planes = [1, 2].map(|value| holding(&free, MemoryKind::Device, &vec![value; PIXELS]));
    let rect = Rect { width: 1, rows: PIXELS, target_pitch: 3, source_pitch: 1 };
    let gate = gpu().gate(&gated);
    gated.copy_2d(&image, &planes[0], rect).unwrap();
    free.copy_2d(&image.slice(1..).unwrap(), &planes[1], rect).unwrap();
    order::assert_overtakes(&free, &gated);
    assert_eq!(download(&free, &image.slice(301..303).unwrap()), [2, 0]);
    reader.copy(&planes[1].slice(..1).unwrap(), &image.slice(303..304).unwrap()).unwrap();
    order::assert_held_up(&reader);
    drop(gate);
    assert!(download(&free, &image).chunks(3).all(|pixel| pixel == [1, 2, 0]));
}
