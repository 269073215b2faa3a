//! Frames in several planes, and frames and results that stay in a slot's own memory.

use curail::ErrorKind::{Busy, Closed, InvalidArgument};
use curail::{Pipeline, PipelineOptions, Plane, Rect, Slot, Wait};
use curail_testing::*;

fn pipeline(len: usize, depth: usize) -> Pipeline {
    Pipeline::new(&gpu().context, PipelineOptions::new(len, len).depth(depth)).unwrap()
}

fn echo(slot: Slot, len: usize) {
    slot.stream().copy(slot.output(), slot.input()).unwrap();
    slot.submit(len).unwrap();
}

#[test]
fn the_planes_of_an_nv12_frame_arrive_packed_or_at_a_pitch() {
    everywhere(|| {
        for (width, height, source_pitch, target_pitch) in [(6, 4, 64, 0), (1920, 1080, 2048, 1984)]
        {
            let pitch = if target_pitch == 0 { width } else { target_pitch };
            let (len, chroma_at) = (pitch * height * 3 / 2, pitch * height);
            let (luma, chroma) =
                (pattern(source_pitch * height, 1), pattern(source_pitch * height / 2, 2));
            let rect = |rows| Rect { width, rows, target_pitch, source_pitch };
            let pipeline = pipeline(len, 2);
            let slot = pipeline.acquire(PATIENCE).unwrap();
            let planes = [
                Plane { source: &luma, offset: 0, rect: rect(height) },
                Plane { source: &chroma, offset: chroma_at, rect: rect(height / 2) },
            ];
            slot.upload_planes(&planes).unwrap();
            echo(slot, len);

            let placed = |rows| Rect { target_pitch: pitch, ..rect(rows) };
            let mut expected = with_rows(vec![0; chroma_at], &luma, placed(height));
            expected.extend(with_rows(vec![0; len - chroma_at], &chroma, placed(height / 2)));
            assert!(*pipeline.receive_mapped(PATIENCE).unwrap() == expected);
        }
    });
}

#[test]
fn if_one_plane_does_not_fit_none_is_uploaded() {
    let (pipeline, source) = (pipeline(8, 1), &[9; 8]);
    let (slot, good) =
        (pipeline.acquire(PATIENCE).unwrap(), Plane { source, offset: 0, rect: Rect::new(2, 2) });
    for bad in [
        Plane { offset: 5, ..good },
        Plane { offset: usize::MAX, ..good },
        Plane { source: &[9; 3], ..good },
    ] {
        assert_fails(slot.upload_planes(&[good, bad]), InvalidArgument, &["do not fit"]);
    }
    assert_eq!(download(slot.stream(), slot.input()), [0; 8]);
}

#[test]
fn frames_are_written_and_read_in_place_without_staging() {
    let check = || {
        const LEN: usize = 300_000;
        let (pipeline, staged) =
            (pipeline(LEN, 3), || gpu().context.staging_stats().unwrap().staged);
        let before = staged();
        std::thread::scope(|threads| {
            threads.spawn(|| {
                for frame in 0..40 {
                    let (slot, bytes) =
                        (pipeline.acquire(PATIENCE).unwrap(), pattern(LEN - frame, frame as u64));
                    slot.map(PATIENCE).unwrap()[..bytes.len()].copy_from_slice(&bytes);
                    slot.upload_mapped(bytes.len()).unwrap();
                    echo(slot, bytes.len());
                }
                pipeline.close();
            });
            for frame in 0..40 {
                assert!(
                    *pipeline.receive_mapped(PATIENCE).unwrap()
                        == pattern(LEN - frame, frame as u64)
                );
            }
        });
        assert_fails(pipeline.receive_mapped(PATIENCE), Closed, &[]);
        assert_eq!(staged(), before);
    };
    in_own_process(check);
    sim::on_simulator("jetson-nano", check);
}

#[test]
fn a_result_keeps_its_slot_and_lets_later_results_pass() {
    everywhere(|| {
        let pipeline = pipeline(1, 2);
        let send = |value| {
            let slot = pipeline.acquire(Wait::TRY)?;
            slot.upload(&[value]).map(|()| echo(slot, 1))
        };
        send(1).and(send(2)).unwrap();
        let first = pipeline.receive_mapped(PATIENCE).unwrap();
        assert_fails(send(3), Busy, &["every slot"]);
        for value in 3..6 {
            let mut result = [0];
            pipeline.receive(&mut result, PATIENCE).unwrap();
            assert_eq!(result, [value - 1]);
            send(value).unwrap();
        }
        drop(pipeline);
        assert_eq!(*first, [1]);
    });
}

#[test]
fn a_result_too_large_for_the_pipelines_own_memory_is_mapped_too() {
    let pipeline = pipeline(60 << 20, 1);
    for value in 1..5 {
        let (slot, mut copied) = (pipeline.acquire(PATIENCE).unwrap(), [0; 3]);
        slot.stream().fill(slot.output(), value).unwrap();
        slot.submit(3).unwrap();
        match value % 2 {
            0 => copied.copy_from_slice(&pipeline.receive_mapped(PATIENCE).unwrap()),
            _ => assert_eq!(pipeline.receive(&mut copied, PATIENCE).unwrap(), 3),
        }
        assert_eq!(copied, [value; 3]);
    }
}

#[test]
fn a_frame_must_be_mapped_and_unmapped_before_it_is_uploaded() {
    let slot = pipeline(4, 1).acquire(PATIENCE).unwrap();
    assert_fails(slot.upload_mapped(4), InvalidArgument, &["never been mapped"]);
    let view = slot.map(PATIENCE).unwrap();
    assert_fails(slot.upload_mapped(4), Busy, &["unmap"]);
    drop(view);
    assert_fails(slot.upload_mapped(5), InvalidArgument, &["do not fit"]);
    slot.upload_mapped(4).unwrap();
}
