//! Dropping things in flight, and a semaphore that is never signalled.

use std::time::{Duration, Instant};

use curail::dlpack::{DLDataType, DLManagedTensor, TensorLayout};
use curail::{Buffer, Context, ErrorKind, MemoryKind, Stream, sys};
use curail_renderer::Storage::*;
use curail_testing::order::{A_WHILE, SOON, assert_held_up};
use curail_testing::{Gpu, assert_fails, eventually, gpu, in_own_process, sim};

use super::{Shared, pixels, plus};

#[test]
fn memory_and_a_semaphore_that_are_dropped_in_flight_finish_their_work() {
    let Some(mut shared) = Shared::new(VulkanBuffer, true) else { return };
    let stream = gpu().stream();
    shared.draw_and_acquire(&stream, &pixels(0), true);
    gpu().spin(&stream, Duration::from_millis(30));
    let frame = shared.memory.buffer(0).unwrap();
    gpu().add(&stream, &frame, &frame, 1).unwrap();
    shared.turn += 1;
    stream.release(&[&shared.memory], shared.at_turn()).unwrap();
    drop((frame, shared.memory, shared.semaphores, stream));
    assert!(shared.frame.read_back(2).unwrap() == plus(&pixels(0), 1));
    assert!(gpu().context.take_error().is_none());
}

#[test]
fn dropping_opengls_memory_releases_it_and_retires_its_buffers() {
    let Some(mut shared) = Shared::new(GlBuffer, false) else { return };
    let stream = gpu().stream();
    shared.draw_and_acquire(&stream, &pixels(0), false);
    let frame = shared.memory.buffer(0).unwrap();
    gpu().spin(&stream, Duration::from_millis(10));
    gpu().add(&stream, &frame, &frame, 1).unwrap();
    drop(shared.memory);
    assert!(shared.frame.read_back(0).unwrap() == plus(&pixels(0), 1));
    assert_fails(stream.fill(&frame, 0), ErrorKind::InvalidArgument, &["not acquired"]);
    assert!(gpu().context.take_error().is_none());
}

#[test]
fn a_buffer_from_before_opengl_moved_the_memory_is_refused() {
    sim::on_simulator("discrete", || {
        let (shared, stream) = (Shared::new(GlBuffer, false).unwrap(), gpu().stream());
        let first = shared.memory.buffer::<u32>(0).unwrap();
        first.set_label("vertices");
        eventually("a move", || {
            stream.acquire(&[&shared.memory], None).unwrap();
            let (now, is_refused) =
                (shared.memory.buffer::<u32>(0).unwrap(), stream.fill(&first, 1).is_err());
            assert_eq!((is_refused, &*now.label()), (now.as_raw() != first.as_raw(), "vertices"));
            stream.release(&[&shared.memory], None).unwrap();
            is_refused
        });
    });
}

/// The process must also exit, or this test would not end.
#[test]
fn nothing_hangs_on_a_semaphore_that_is_never_signalled() {
    in_own_process(|| {
        let own = Gpu::new(Context::primary(0).unwrap());
        let Some(shared) = Shared::in_context(&own.context, VulkanBuffer, true) else { return };
        let opengl = Shared::in_context(&own.context, GlBuffer, false);
        let ([stuck, free], frame) =
            ([(); 2].map(|()| own.stream()), shared.memory.buffer(0).unwrap());
        let numbers = own.buffer::<u32>(MemoryKind::Device, 4);
        let array = Buffer::<u32>::array(&own.context, [64, 64]).unwrap();
        own.add(&free, &numbers, &numbers, 1).unwrap();
        own.context.synchronize(SOON).unwrap();

        stuck.acquire(&[&shared.memory], shared.at(1)).unwrap();
        own.add(&stuck, &frame, &frame, 1).unwrap();
        assert_held_up(&stuck);
        assert_fails(own.context.synchronize(A_WHILE), ErrorKind::Timeout, &[]);
        // Each of these needs a free that would wait for the stuck stream, and hold up every launch.
        let start = Instant::now();
        drop((array, frame, shared.memory, shared.semaphores, stuck));
        while start.elapsed() < Duration::from_millis(1500) {
            own.add(&free, &numbers, &numbers, 1).unwrap();
            free.synchronize(SOON).unwrap();
        }
        if opengl.is_some() {
            drop(opengl);
            assert!(own.context.take_error().unwrap().to_string().contains("external semaphore"));
        }
        let context = own.context.clone();
        drop((own, free, numbers));
        assert_fails(context.close(A_WHILE), ErrorKind::Timeout, &[]);
    });
}

#[test]
fn no_background_free_starts_behind_a_wait_whose_signal_is_still_to_be_submitted() {
    sim::on_simulator("discrete", || {
        let (mut shared, stream) = (Shared::new(VulkanBuffer, true).unwrap(), gpu().stream());
        let mut array = Some(Buffer::<u32>::array(&gpu().context, [8, 8]).unwrap());
        let start = Instant::now();
        // Each round's wait is queued before the last one's signal, so the device is never quiet, yet moves on.
        stream.acquire(&[], shared.at(1)).unwrap();
        while start.elapsed() < Duration::from_millis(1500) {
            shared.turn += 1;
            stream.acquire(&[], shared.at(shared.turn + 1)).unwrap();
            shared.frame.draw(&[], false, shared.turn).unwrap();
            drop(array.take());
            std::thread::sleep(Duration::from_millis(5));
        }
        assert_eq!(sim::calls(Some("cuArrayDestroy")), 0);
        shared.frame.draw(&[], false, shared.turn + 1).unwrap();
        eventually("the array is freed", || sim::count("arrays", 0) == 0);
    });
}

#[test]
fn the_wait_for_a_deleted_tensor_starts_only_when_no_semaphore_is_awaited() {
    sim::on_simulator("discrete", || {
        let (mut shared, [stream, ours]) =
            (Shared::new(VulkanBuffer, true).unwrap(), [gpu().stream(), gpu().stream()]);
        let (buffer, layout) = (
            gpu().buffer::<u32>(MemoryKind::Device, 1),
            TensorLayout::new(DLDataType::uint(32), &[1]),
        );
        stream.acquire(&[], shared.at(1)).unwrap();
        // SAFETY: the tensor is deleted once, and nothing uses it.
        unsafe {
            let tensor = ours.export_tensor::<DLManagedTensor, _>(&buffer, layout).unwrap();
            tensor.as_ref().deleter.unwrap()(tensor.as_ptr());
        }
        let frees = sim::calls(Some("cuMemFree_v2"));
        std::thread::scope(|scope| {
            scope.spawn(|| ours.fill(&buffer, 1).unwrap());
            std::thread::sleep(Duration::from_millis(600));
            // The first attempt holds back new waits, but a wait that has outlasted it ends such holds.
            let start = Instant::now();
            let mut other = Shared::new(VulkanBuffer, true).unwrap();
            other.frame.draw(&[], false, 20).unwrap();
            let elsewhere = gpu().stream();
            for value in 1..=20 {
                elsewhere.acquire(&[], other.at(value)).unwrap();
                std::thread::sleep(Duration::from_millis(10));
            }
            let (took, frees_meanwhile) = (start.elapsed(), sim::calls(Some("cuMemFree_v2")));
            shared.frame.draw(&[], false, 1).unwrap();
            assert_eq!(frees_meanwhile, frees);
            assert!(took < Duration::from_secs(3), "{took:?}");
        });
    });
}

#[test]
fn an_acquire_gets_past_a_tensor_that_was_deleted_after_the_release() {
    in_own_process(|| {
        let Some(mut shared) = Shared::new(VulkanBuffer, true) else { return };
        let (stream, layout) = (gpu().stream(), TensorLayout::new(DLDataType::uint(32), &[1]));
        shared.draw_and_acquire(&stream, &pixels(0), false);
        let buffer = shared.memory.buffer::<u32>(0).unwrap();
        // SAFETY: nothing uses the tensor.
        let tensor = unsafe { stream.export_tensor::<DLManagedTensor, _>(&buffer, layout) };
        shared.release_and_read_back(&stream);
        // SAFETY: the tensor is deleted once.
        tensor.map(|it| unsafe { it.as_ref().deleter.unwrap()(it.as_ptr()) }).unwrap();
        shared.draw_and_acquire(&stream, &pixels(1), false);
        assert!(shared.release_and_read_back(&stream) == pixels(1));
    });
}

#[test]
fn everything_is_freed_whichever_driver_call_fails() {
    sim::on_simulator("discrete", || {
        let context = &gpu().context;
        for storage in [VulkanBuffer, VulkanImage, GlBuffer, GlTexture, EglImage] {
            let mut frame =
                curail_renderer::new_frame(context, storage, super::SIZE, true).unwrap();
            frame.draw(&pixels(0), false, 1).unwrap();
            let stream = Stream::new(context).unwrap();
            for function in [
                "cuImportExternalMemory",
                "cuExternalMemoryGetMappedBuffer",
                "cuExternalMemoryGetMappedMipmappedArray",
                "cuMipmappedArrayGetLevel",
                "cuArray3DGetDescriptor_v2",
                "cuImportExternalSemaphore",
                "cuWaitExternalSemaphoresAsync",
                "cuGraphicsMapResources",
                "cuGraphicsResourceGetMappedPointer_v2",
                "cuGraphicsSubResourceGetMappedArray",
                "cuGraphicsResourceGetMappedEglFrame",
            ] {
                for nth in 1..=2 {
                    sim::fail(Some(function), nth, sys::CUDA_ERROR_OUT_OF_MEMORY);
                    let attempt = || {
                        let (memory, semaphore) =
                            (frame.share(context)?, frame.share_semaphores(context)?);
                        stream.acquire(&[&memory], semaphore.as_ref().map(|both| (&both[0], 1)))
                    };
                    assert_eq!(attempt().is_err(), sim::failed(), "{storage:?}, {function}");
                    sim::fail(None, 0, 0);
                    eventually(function, || {
                        sim::count("imports", 0) + sim::count("arrays", 0) == 0
                    });
                }
            }
        }
        assert!(context.take_error().is_none());
    });
}
