//! Many scattered copies in one call.

use std::ops::Range;

use curail::ErrorKind::InvalidArgument;
use curail::{Buffer, Context, MemoryKind, Stream};
use curail_testing::*;

/// Item sizes that take each way: one by one, the kernel, the driver's batch, and several chunks.
fn shapes() -> Vec<Vec<usize>> {
    let ragged = (0..300).map(|index| index * 37 % 131).collect();
    let mixed = vec![1, 200_000, 0, 4095, 4096, 4097, 3 << 20, 17, 131_071, 131_072, 65_536];
    vec![vec![], vec![0], vec![9], vec![5, 300], vec![256; 1024], ragged, mixed, vec![65_537; 70]]
}

/// Places for items of these sizes, out of order and with gaps, and the size that holds them.
fn scatter(sizes: &[usize], gap: usize) -> (Vec<Range<usize>>, usize) {
    let (mut places, mut end) = (vec![0..0; sizes.len()], 0);
    for index in (0..sizes.len()).step_by(2).chain((1..sizes.len()).step_by(2).rev()) {
        let start = end + index % gap;
        end = start + sizes[index];
        places[index] = start..end;
    }
    (places, end + 1)
}

fn slices(buffer: &Buffer, places: &[Range<usize>]) -> Vec<Buffer> {
    places.iter().map(|place| buffer.slice(place.clone()).unwrap()).collect()
}

/// Zeroes, with the bytes of `data` at each of `from` put at the same one of `to`.
fn moved(size: usize, to: &[Range<usize>], data: &[u8], from: &[Range<usize>]) -> Vec<u8> {
    let mut result = vec![0; size];
    for (to, from) in to.iter().zip(from) {
        result[to.clone()].copy_from_slice(&data[from.clone()]);
    }
    result
}

fn check_upload(stream: &Stream, kind: MemoryKind, sizes: &[usize]) {
    let ((to, size), (from, data_size)) = (scatter(sizes, 19), scatter(sizes, 3));
    let (buffer, mut data) = (gpu().buffer(kind, size), pattern(data_size, 1));
    let (targets, expected) = (slices(&buffer, &to), moved(size, &to, &data, &from));
    let items: Vec<_> = targets.iter().zip(from).map(|(to, from)| (to, &data[from])).collect();
    stream.upload_batch(&items).unwrap();
    data.fill(0);
    assert!(download(&gpu().stream(), &buffer) == expected, "{} to {kind:?}", sizes.len());
}

fn check_download(stream: &Stream, kind: MemoryKind, sizes: &[usize]) {
    let (from, size) = scatter(sizes, 19);
    let data = pattern(size, 2);
    let sources = slices(&holding(&gpu().stream(), kind, &data), &from);
    let mut landed: Vec<Vec<u8>> = sizes.iter().map(|&size| vec![0; size]).collect();
    let mut items: Vec<_> = landed.iter_mut().map(Vec::as_mut_slice).zip(&sources).collect();
    stream.download_batch(&mut items).unwrap();
    for (index, (landed, from)) in landed.iter().zip(from).enumerate() {
        assert!(*landed == data[from], "item {index} of {} from {kind:?}", sizes.len());
    }
}

fn check_copy(stream: &Stream, kinds: [MemoryKind; 2], sizes: &[usize]) {
    let ((to, size), (from, data_size)) = (scatter(sizes, 19), scatter(sizes, 3));
    let data = pattern(data_size, 3);
    let (target, source) = (gpu().buffer(kinds[0], size), holding(stream, kinds[1], &data));
    let (targets, sources) = (slices(&target, &to), slices(&source, &from));
    stream.copy_batch(&targets.iter().zip(&sources).collect::<Vec<_>>()).unwrap();
    let expected = moved(size, &to, &data, &from);
    assert!(download(&gpu().stream(), &target) == expected, "{} of {kinds:?}", sizes.len());
}

#[test]
fn uploads_of_every_shape_land_in_their_places() {
    everywhere(|| {
        shapes().iter().for_each(|sizes| check_upload(&gpu().stream(), MemoryKind::Device, sizes));
    });
}

#[test]
fn downloads_of_every_shape_land_in_their_places() {
    everywhere(|| {
        for sizes in shapes() {
            check_download(&gpu().stream(), MemoryKind::Device, &sizes);
        }
    });
}

#[test]
fn copies_of_every_shape_land_in_their_places() {
    everywhere(|| {
        for sizes in shapes() {
            check_copy(&gpu().stream(), [MemoryKind::Device; 2], &sizes);
        }
    });
}

#[test]
fn batches_work_on_every_kind_of_memory() {
    everywhere(|| {
        let (stream, sizes) = (gpu().stream(), [3, 140_000, 500, 150_000, 5000, 160_000]);
        for kind in KINDS {
            check_upload(&stream, kind, &sizes);
            check_download(&stream, kind, &sizes);
            KINDS.into_iter().for_each(|from| check_copy(&stream, [kind, from], &sizes));
        }
    });
}

#[test]
fn batches_work_on_the_legacy_stream_and_on_another_devices() {
    let sizes = [3, 140_000, 500, 150_000, 5000, 160_000];
    let check = |stream: Stream| {
        check_upload(&stream, MemoryKind::Device, &sizes);
        check_download(&stream, MemoryKind::Device, &sizes);
        check_copy(&stream, [MemoryKind::Device; 2], &sizes);
    };
    in_own_process(|| {
        // SAFETY: a default stream is always alive.
        check(unsafe { Stream::borrow(&gpu().context, std::ptr::null_mut()) }.unwrap())
    });
    sim::on_simulator("two-gpus", || check(Stream::new(&Context::primary(1).unwrap()).unwrap()));
}

#[test]
fn a_batch_over_many_buffers_is_ordered_against_each_ones_work_without_blocking() {
    let (gpu, slow, batch) = (gpu(), gpu().stream(), gpu().stream());
    check_upload(&batch, MemoryKind::Device, &[4; 16]);
    let buffers: Vec<Buffer<u32>> = (0..16).map(|_| gpu.buffer(MemoryKind::Device, 1)).collect();
    let values: Vec<u32> = (100..116).collect();
    let gate = gpu.gate(&slow);
    slow.fill(&buffers[9], 1).unwrap();
    let filled = slow.record().unwrap();
    batch.upload_batch(&buffers.iter().zip(values.chunks(1)).collect::<Vec<_>>()).unwrap();
    gpu.add(&slow, &buffers[3], &buffers[3], 1000).unwrap();
    assert!(!filled.query().unwrap(), "the batch blocked");
    drop(gate);

    let mut landed = [0; 16];
    batch.download_batch(&mut landed.chunks_mut(1).zip(&buffers).collect::<Vec<_>>()).unwrap();
    assert_eq!((landed[9], landed[3], landed[15]), (109, 1103, 115));
}

#[test]
fn small_items_cost_one_launch_and_large_ones_one_batch_where_the_driver_has_it() {
    let costs = |sizes: &[usize]| {
        let (stream, (places, size)) = (gpu().stream(), scatter(sizes, 19));
        let (buffer, data) = (gpu().buffer(MemoryKind::Device, size), vec![1; size]);
        let targets = slices(&buffer, &places);
        let items: Vec<_> = targets.iter().map(|target| (target, &data[..target.len()])).collect();
        let calls = || {
            ["cuLaunchKernel", "cuMemcpyBatchAsync_v2", "cuMemcpyAsync"].map(Some).map(sim::calls)
        };
        let before = calls();
        stream.upload_batch(&items).unwrap();
        std::array::from_fn::<_, 3, _>(|which| calls()[which] - before[which])
    };
    sim::on_simulator("discrete", || {
        assert_eq!(costs(&[256; 1024]), [1, 0, 0]);
        assert_eq!(costs(&[256; 2]), [0, 0, 2]);
        assert_eq!(costs(&[200_000; 4]), [0, 1, 0]);
    });
    sim::on_simulator("jetson-nano", || {
        assert_eq!(costs(&[256; 1024]), [1, 0, 0]);
        assert_eq!(costs(&[200_000; 4]), [0, 0, 4]);
    });
}

#[test]
fn overlapping_targets_are_refused_and_nothing_is_copied() {
    let stream = gpu().stream();
    let buffer = holding(&stream, MemoryKind::Device, &[1u8, 2, 3, 4, 5, 6, 7, 8]);
    buffer.set_label("tiles");
    let [a, b, c, d] = [0..2, 1..3, 4..6, 6..8].map(|range| buffer.slice(range).unwrap());
    let nines = &[9u8, 9][..];
    let refused = stream.upload_batch(&[(&b, nines), (&d, nines), (&a, nines)]);
    assert_fails(refused, InvalidArgument, &["overlaps", "byte 1", "tiles"]);
    assert_fails(stream.upload_batch(&[(&c, nines); 2]), InvalidArgument, &["overlaps"]);
    assert_fails(stream.copy_batch(&[(&a, &c), (&b, &d)]), InvalidArgument, &["overlaps"]);
    assert_fails(stream.copy_batch(&[(&a, &c), (&d, &b)]), InvalidArgument, &["overlaps"]);
    assert_fails(stream.copy_batch(&[(&a, &a)]), InvalidArgument, &["overlaps"]);
    assert_eq!(download(&stream, &buffer), [1, 2, 3, 4, 5, 6, 7, 8]);

    stream.copy_batch(&[(&c, &a), (&d, &b)]).unwrap();
    assert_eq!(download(&stream, &buffer), [1, 2, 3, 4, 1, 2, 2, 3], "sources may overlap");
}

#[test]
fn an_item_whose_sides_differ_is_named_and_nothing_is_copied() {
    let stream = gpu().stream();
    let [a, b, c] = [2, 2, 3].map(|len| gpu().buffer::<u8>(MemoryKind::Device, len));
    let refused = stream.upload_batch(&[(&a, &[1, 1]), (&b, &[1, 1, 1])]);
    assert_fails(refused, InvalidArgument, &["item 1", "2 and 3"]);
    let (mut first, mut second) = ([7; 2], [7; 2]);
    let refused = stream.download_batch(&mut [(&mut first, &a), (&mut second, &c)]);
    assert_fails(refused, InvalidArgument, &["item 1"]);
    assert_fails(stream.copy_batch(&[(&a, &c)]), InvalidArgument, &["item 0"]);
    assert_eq!((download(&stream, &a), first), (vec![0, 0], [7, 7]));
}
