//! Arrays as buffers, 3D copies, and the pitch that a buffer knows.

use std::ptr::null_mut;
use std::sync::mpsc::channel;

use curail::ErrorKind::{InvalidArgument, Unsupported, WrongContext};
use curail::MemoryKind::{Device, Pinned};
use curail::{ArrayShape, Buffer, Capture, Context, MemoryKind, Rect, Stream, Volume};
use curail_testing::order::{assert_held_up, assert_overtakes};
use curail_testing::raw::*;
use curail_testing::sim::on_simulator;
use curail_testing::{download, *};

fn array<T: curail::Texel>(shape: impl Into<ArrayShape>) -> Buffer<T> {
    Buffer::array(&gpu().context, shape).unwrap()
}

fn words(len: usize, seed: u64) -> Vec<u32> {
    pattern(4 * len, seed).chunks(4).map(bytemuck::pod_read_unaligned).collect()
}

/// What a 3D copy should make of `target`. Its pitches must all be given.
fn with_slices(mut target: Vec<u8>, source: &[u8], volume: Volume) -> Vec<u8> {
    for slice in 0..volume.slices {
        let rest = target.split_off(slice * volume.target_slice_pitch);
        target.extend(with_rows(rest, &source[slice * volume.source_slice_pitch..], volume.rect));
    }
    target
}

#[test]
fn an_array_of_any_shape_starts_zeroed_and_holds_what_is_uploaded() {
    everywhere(|| {
        let shapes: [(ArrayShape, usize); 7] = [
            ([77].into(), 77),
            ([100_000].into(), 100_000),
            ([33, 5].into(), 165),
            ([1021, 1500].into(), 1021 * 1500),
            ([61, 67, 71].into(), 61 * 67 * 71),
            (ArrayShape::from([19]).layers(3), 57),
            (ArrayShape::from([19, 4]).layers(3), 228),
        ];
        for (shape, len) in shapes {
            let (array, sent) = (array::<u32>(shape), words(len, len as u64));
            assert_eq!((array.len(), array.kind()), (len, MemoryKind::Array));
            assert!(download(&gpu().stream(), &array) == vec![0; len], "{shape}");
            gpu().stream().upload(&array, &sent).unwrap();
            assert!(download(&gpu().stream(), &array) == sent, "{shape}");
        }
    });
}

#[test]
fn any_range_of_an_array_is_filled_and_copied_like_that_of_a_buffer() {
    let (random, stream) = (&mut Random::new(1), gpu().stream());
    let mut buffers = vec![array::<u32>([10, 6, 5]), array([25, 12]), array([10, 30])];
    buffers.extend(KINDS.map(|kind| gpu().buffer(kind, 300)));
    let mut models = vec![vec![0; 300]; buffers.len()];
    for round in 0..600 {
        let (to, from, range) = (random.below(7), random.below(7), random.range(300));
        let (start, target) = (random.below(301 - range.len()), buffers[to].slice(range.clone()));
        let (target, source) = (target.unwrap(), start..start + range.len());
        if to == from {
            stream.fill(&target, 0x0102_0304 + round).unwrap();
            models[to][range].fill(0x0102_0304 + round);
        } else {
            stream.copy(&target, &buffers[from].slice(source.clone()).unwrap()).unwrap();
            let copied = models[from][source].to_vec();
            models[to][range].copy_from_slice(&copied);
        }
        assert_eq!(download(&stream, &buffers[to]), models[to], "round {round}");
    }
}

#[test]
fn random_volumes_move_exactly_their_bytes_between_any_memory() {
    everywhere(|| {
        const LEN: usize = 24 * 10 * 8;
        let (random, stream) = (&mut Random::new(2), gpu().stream());
        let mut buffers = vec![array::<u8>([24, 10, 8]), array([12, 20, 8])];
        buffers.extend(KINDS.map(|kind| gpu().buffer(kind, LEN)));
        for round in 0..300 {
            let (to, from) = (random.below(6), random.below(6));
            let [width, rows, slices] = [12, 4, 4].map(|most| 1 + random.below(most));
            let mut pitches = || match random.below(3) {
                0 => [24, 240],
                1 => [width, width * rows],
                _ => [width + random.below(20), 130 + random.below(50)],
            };
            let ([target_pitch, target_slice_pitch], [source_pitch, source_slice_pitch]) =
                (pitches(), pitches());
            let rect = Rect { width, rows, target_pitch, source_pitch };
            let volume = Volume { rect, slices, target_slice_pitch, source_slice_pitch };
            let [skip, start] = [0; 2].map(|_| random.below(900));
            let (old, new) = (pattern(LEN, round), pattern(LEN, 1000 + round));
            let mut expected = old[..skip].to_vec();
            expected.extend(with_slices(old[skip..].to_vec(), &new[start..], volume));

            let (target, source) = (&buffers[to], &buffers[from]);
            let (into, out_of) = (target.slice(skip..).unwrap(), source.slice(start..).unwrap());
            let mut landed = old.clone();
            stream.upload(source, &new).unwrap();
            stream.download_3d(&mut landed[skip..], &out_of, volume).unwrap();
            assert_eq!(landed, expected, "down from {from}: {volume:?}");
            stream.upload(target, &old).unwrap();
            match to == from {
                true => stream.upload_3d(&into, &new[start..], volume).unwrap(),
                false => stream.copy_3d(&into, &out_of, volume).unwrap(),
            }
            assert_eq!(download(&stream, target), expected, "{from} to {to}: {volume:?}");
        }
    });
}

#[test]
fn a_volume_of_many_chunks_travels_whole_in_small_slices_and_in_large_ones() {
    let stream = gpu().stream();
    for [width, rows, slices] in [[100, 9, 3000], [700, 600, 5], [300_000, 2, 3]] {
        let rect = Rect { width, rows, target_pitch: width + 7, source_pitch: width + 3 };
        let [target_slice_pitch, source_slice_pitch] = [7, 3].map(|gap| (width + gap) * (rows + 1));
        let volume = Volume { rect, slices, target_slice_pitch, source_slice_pitch };
        let sent = pattern(source_slice_pitch * slices, 3);
        let buffer = gpu().buffer::<u8>(Device, target_slice_pitch * slices);
        stream.upload_3d(&buffer, &sent, volume).unwrap();
        let expected = with_slices(vec![0; buffer.len()], &sent, volume);
        assert!(download(&stream, &buffer) == expected, "{volume:?}");

        let rect = Rect { source_pitch: rect.target_pitch, ..rect };
        let mut landed = vec![0; buffer.len()];
        let back = Volume { rect, source_slice_pitch: target_slice_pitch, ..volume };
        stream.download_3d(&mut landed, &buffer, back).unwrap();
        assert!(landed == expected, "{back:?}");
    }
}

#[test]
fn a_box_is_one_call_of_the_drivers_and_an_upload_takes_few() {
    on_simulator("discrete", || {
        let (stream, cube) = (gpu().stream(), array::<u32>([40, 40, 40]));
        let packed = gpu().buffer::<u32>(Device, 30 * 30 * 30);
        let calls = |copy: &dyn Fn() -> curail::Result<()>| {
            let before = sim::calls(Some("cuMemcpy3DAsync_v2"));
            copy().unwrap();
            sim::calls(Some("cuMemcpy3DAsync_v2")) - before
        };
        let inner = cube.slice(5 + 5 * 40 + 5 * 1600..).unwrap();
        assert_eq!(calls(&|| stream.copy_3d(&packed, &inner, Volume::new(30, 30, 30))), 1);
        assert!((2..=6).contains(&calls(&|| stream.upload(&cube, &[1; 64_000]))));
    });
}

#[test]
fn a_pitched_buffer_and_an_array_know_their_pitch() {
    let stream = gpu().stream();
    let (pitched, pitch) = Buffer::<u32>::pitched(&gpu().context, Device, 30, 4).unwrap();
    let (array, sent) = (array::<u32>([30, 4]), words(120, 4));
    assert!(pitch > 30);
    assert_eq!((pitched.pitch(), array.pitch()), (Some(pitch), Some(30)));
    assert_eq!(pitched.slice(pitch..).unwrap().cast::<u8>().unwrap().pitch(), Some(4 * pitch));
    assert_eq!(gpu().buffer::<u32>(Device, 120).pitch(), None);

    stream.upload_2d(&pitched, &sent, Rect::new(30, 4)).unwrap();
    assert_eq!(download(&stream, &pitched)[3 * pitch..][..30], sent[90..]);
    stream.copy_2d(&array, &pitched, Rect::new(30, 4)).unwrap();
    let mut corner = [0; 4];
    stream.download_2d(&mut corner, &array.slice(2 * 30 + 28..).unwrap(), Rect::new(2, 2)).unwrap();
    assert_eq!(corner, [sent[88], sent[89], sent[118], sent[119]]);
}

#[test]
fn work_on_an_array_waits_for_the_same_texels_and_no_others() {
    let (gated, beside, behind) = (gpu().stream(), gpu().stream(), gpu().stream());
    let (cube, values) = (array::<u32>([600, 4, 3]), holding(&beside, Device, &[7u32; 1800]));
    cube.synchronize(curail::Access::Write, PATIENCE).unwrap();
    beside.synchronize(PATIENCE).unwrap();
    let (part, gate) = (Volume::new(200, 2, 3), gpu().gate(&gated));
    gated.copy_3d(&cube, &values, part).unwrap();
    beside.copy_3d(&cube.slice(300..).unwrap(), &values, part).unwrap();
    beside.copy_3d(&cube.slice(2 * 600..).unwrap(), &values, part).unwrap();
    assert_overtakes(&beside, &gated);
    behind.fill(&cube.slice(2 * 2400 + 600..2 * 2400 + 601).unwrap(), 1).unwrap();
    assert_held_up(&behind);
    drop(gate);
    assert_eq!(download(&beside, &cube)[2 * 2400 + 600..][..2], [1, 7]);
}

#[test]
fn volumes_that_interleave_in_one_buffer_are_copied_and_those_that_overlap_are_refused() {
    let stream = gpu().stream();
    let (sent, rect) =
        (pattern(1000, 5), Rect { width: 3, rows: 2, target_pitch: 10, source_pitch: 10 });
    let volume = Volume { rect, slices: 9, target_slice_pitch: 100, source_slice_pitch: 100 };
    let buffer = holding(&stream, Device, &sent);
    stream.copy_3d(&buffer, &buffer.slice(20..).unwrap(), volume).unwrap();
    assert_eq!(download(&stream, &buffer), with_slices(sent.clone(), &sent[20..], volume));
    let overlapping = stream.copy_3d(&buffer, &buffer.slice(112..).unwrap(), volume);
    assert_fails(overlapping, InvalidArgument, &["overlap"]);
}

#[test]
fn copies_and_fills_of_an_array_are_captured() {
    let (stream, array, landed) = (gpu().stream(), array::<u32>([8, 8]), gpu().buffer(Pinned, 64));
    let capture = Capture::begin(&[&stream]).unwrap();
    stream.fill(&array.slice(5..40).unwrap(), 0x1234).unwrap();
    stream.copy(&landed, &array).unwrap();
    let graph = capture.end().unwrap();
    drop(array);
    stream.replay(&graph).unwrap();
    assert_eq!(*landed.map(PATIENCE).unwrap(), [&[0; 5][..], &[0x1234; 35], &[0; 24]].concat());
}

#[test]
fn a_borrowed_array_is_checked_used_and_given_back() {
    let (context, stream) = (&gpu().context, gpu().stream());
    let format = CU_AD_FORMAT_UNSIGNED_INT16;
    let descriptor = CUDA_ARRAY3D_DESCRIPTOR {
        Width: 6,
        Height: 2,
        Depth: 0,
        Format: format,
        NumChannels: 2,
        Flags: 0,
    };
    let mut raw = null_mut();
    context.with_current(|| ok!(cuArray3DCreate_v2(&mut raw, &descriptor))).unwrap();
    // SAFETY: the array lives until its hook has run.
    let wrong = unsafe { Buffer::<f32>::borrow_array(context, raw, || unreachable!()) };
    assert_fails(wrong, InvalidArgument, &["2 x U16", "1 x F32"]);

    let (sender, returned) = channel();
    // SAFETY: as above.
    let array =
        unsafe { Buffer::borrow_array(context, raw, move || sender.send(()).unwrap()) }.unwrap();
    assert_eq!((array.len(), array.as_raw_array()), (12, Some(raw)));
    assert_fails(curail::Surface::new(&array), Unsupported, &["SURFACE_LDST"]);
    stream.fill(&array, [1u16, 2]).unwrap();
    assert_eq!(download(&stream, &array), [[1, 2]; 12]);
    drop(array);
    returned.recv_timeout(PATIENCE).unwrap();
    // Destroying it would wait for the other tests' gates.
}

#[test]
fn what_an_array_cannot_be_or_do_is_refused_with_the_cause() {
    let (context, stream) = (&gpu().context, gpu().stream());
    let refuses = |shape: ArrayShape, words: &[&str]| {
        assert_fails(Buffer::<u8>::array(context, shape), InvalidArgument, words);
    };
    refuses([0, 4].into(), &["has a width"]);
    refuses([4, 0, 4].into(), &["only with a height"]);
    refuses(ArrayShape::from([4, 4, 4]).layers(2), &["4x4x4 in 2 layers"]);
    refuses([4, 1 << 20].into(), &["4x1048576 is more than the device's"]);
    refuses([usize::MAX, usize::MAX, 2].into(), &["more than the device's"]);
    assert_fails(Buffer::<u8>::new(context, MemoryKind::Array, 4), InvalidArgument, &["format"]);

    let (array, plain) = (array::<u32>([4, 4]), gpu().buffer::<u32>(Device, 16));
    assert_fails(gpu().add(&stream, &array, &plain, 1), InvalidArgument, &["texture"]);
    assert_fails(stream.copy_batch(&[(&plain, &array)]), InvalidArgument, &["batch"]);
    assert_fails(stream.upload_batch(&[(&array, &[0; 16])]), InvalidArgument, &["batch"]);
    assert_fails(array.map(PATIENCE), InvalidArgument, &["download it"]);
    let bytes = array.cast::<u8>().unwrap().slice(1..9).unwrap();
    assert_fails(stream.upload(&bytes, &[0; 8]), InvalidArgument, &["whole texels"]);
    assert_fails(stream.fill(&bytes, 0), InvalidArgument, &["whole texels"]);
    let deep = stream.copy_3d(&array, &plain, Volume::new(2, 2, 2));
    assert_fails(deep, InvalidArgument, &["2 slices", "target's 16"]);
    let flat = Volume { source_slice_pitch: 3, ..Volume::new(2, 2, 2) };
    assert_fails(stream.upload_3d(&plain, &[0; 16], flat), InvalidArgument, &["slice pitch, 3"]);
    let huge = Volume { target_slice_pitch: usize::MAX, ..Volume::new(2, 2, usize::MAX) };
    assert_fails(stream.upload_3d(&plain, &[0; 16], huge), InvalidArgument, &["do not fit"]);
}

#[test]
fn an_array_is_refused_on_a_stream_of_another_context() {
    on_simulator("two-gpus", || {
        let far = Stream::new(&Context::primary(1).unwrap()).unwrap();
        let (array, theirs) = (array::<u32>([2, 2]), holding(&far, Device, &[1u32, 2, 3, 4]));
        assert_fails(far.copy(&array, &theirs), WrongContext, &["the array"]);
        gpu().stream().copy(&array, &theirs).unwrap();
        assert_eq!(download(&gpu().stream(), &array), [1, 2, 3, 4]);
    });
}

#[test]
fn arrays_that_are_dropped_in_flight_are_freed_later_and_make_room_for_new_ones() {
    on_simulator("discrete", || {
        let (stream, landed) = (gpu().stream(), gpu().buffer::<u32>(Device, 1 << 20));
        sim::limit("device_bytes", 40 << 20);
        for round in 0..40 {
            let array = array::<u32>([1024, 1024]);
            gpu().spin(&stream, std::time::Duration::from_millis(2));
            stream.fill(&array.slice(..1).unwrap(), round).unwrap();
            stream.copy(&landed, &array).unwrap();
        }
        assert_eq!(download(&stream, &landed)[..2], [39, 0]);
        eventually("the arrays are freed", || sim::count("arrays", -1) == 0);
        assert!(gpu().context.take_error().is_none());
    });
}
