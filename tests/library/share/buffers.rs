//! Buffers that are exported and imported, by descriptors and by legacy IPC handles.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use curail::ErrorKind::{InvalidArgument, OutOfMemory, Unsupported, WrongContext};
use curail::MemoryKind::{Device, Pinned};
use curail::{Buffer, BufferOptions, Context, IpcHandle};
use curail_testing::sim::on_simulator;

use super::*;
use crate::aliases::assert_ordered;

fn shareable<T: curail::Pod>(len: usize) -> curail::Result<Buffer<T>> {
    Buffer::new(&gpu().context, BufferOptions::from(Device).shareable(true), len)
}

#[test]
fn another_process_works_on_an_exported_buffer() {
    let stream = gpu().stream();
    if role().is_some() {
        let theirs = Buffer::import(&gpu().context, std::io::stdin().as_fd(), SIZE / 4).unwrap();
        gpu().add(&stream, &theirs, &theirs, 1).unwrap();
        gpu().add(&gpu().stream(), &theirs, &theirs, 10).unwrap();
        assert_eq!(download(&stream, &theirs)[0], 111);
        return eprintln!("done");
    }
    let ours = shareable::<u32>(SIZE / 4).unwrap();
    assert!(download(&stream, &ours) == vec![0; SIZE / 4]);
    stream.fill(&ours, 100).unwrap();
    stream.synchronize(PATIENCE).unwrap();
    assert_eq!(Peer::start("importer", ours.export().unwrap()).line(), "done");
    assert!(download(&stream, &ours) == vec![111; SIZE / 4]);
}

#[test]
fn the_memory_outlives_its_exporter_and_is_then_freed() {
    on_simulator("discrete", || {
        let (stream, before) = (gpu().stream(), sim::count("device_bytes", 0));
        let (exporter, gate) = (shareable::<u8>(5).unwrap(), gpu().gate(&stream));
        stream.fill(&exporter, 3).unwrap();
        let descriptor = exporter.export().unwrap();
        drop((exporter, gate));
        gpu().context.synchronize(PATIENCE).unwrap();
        gpu().context.trim().unwrap();
        assert_eq!(
            download(&stream, &Buffer::<u8>::import(&gpu().context, descriptor, 5).unwrap()),
            [3; 5]
        );
        eventually("it is freed", || sim::count("device_bytes", 0) == before);
        sim::limit("device_bytes", before + (3 << 20));
        assert_fails(shareable::<u8>(SIZE), OutOfMemory, &[]);
    });
}

#[test]
fn what_cannot_be_exported_or_imported_is_refused_with_the_reason() {
    let (context, buffer) = (&gpu().context, shareable::<u8>(SIZE).unwrap());
    assert_fails(gpu().buffer::<u8>(Device, 8).export(), InvalidArgument, &["not made shareable"]);
    assert_fails(buffer.slice(1..).unwrap().export(), InvalidArgument, &["whole"]);
    let pinned = Buffer::<u8>::new(context, BufferOptions::from(Pinned).shareable(true), 8);
    assert_fails(pinned, InvalidArgument, &["only device memory"]);
    let stranger = std::fs::File::open("/dev/null").unwrap();
    assert_fails(Buffer::<u8>::import(context, stranger, 8), InvalidArgument, &["not of memory"]);
    let too_large = Buffer::<u8>::import(context, buffer.export().unwrap(), 3 * SIZE);
    assert_fails(too_large, InvalidArgument, &["its own size"]);
    // SAFETY: none of these succeeds.
    unsafe {
        assert_fails(buffer.export_ipc(), InvalidArgument, &["shareable"]);
        assert_fails(
            gpu().buffer::<u8>(Pinned, 8).export_ipc(),
            InvalidArgument,
            &["device memory"],
        );
        let nothing = IpcHandle { bytes: [0; 64], offset: 0, size: 8 };
        assert_fails(
            Buffer::<u8>::import_ipc(context, &nothing),
            InvalidArgument,
            &["another live process"],
        );
    }
}

#[test]
fn a_device_that_cannot_share_or_is_another_is_named() {
    on_simulator("jetson-nano", || {
        assert_fails(shareable::<u8>(8), Unsupported, &["cannot export its memory", "host memory"]);
        let scratch = Scratch::new();
        let publisher =
            Publisher::new(&gpu().context, scratch.0.join("channel"), PublisherOptions::new(8));
        assert_fails(publisher, Unsupported, &["cannot export"]);
        assert!(!scratch.0.join("channel").exists());
        // SAFETY: it fails.
        assert_fails(
            unsafe { gpu().buffer::<u8>(Device, 8).export_ipc() },
            Unsupported,
            &["no legacy IPC"],
        );
    });
    on_simulator("two-gpus", || {
        let (far, (_scratch, path, _publisher)) = (Context::primary(1).unwrap(), channel(2));
        let subscriber = Subscriber::connect(&far, path, Delivery::Every, PATIENCE);
        assert_fails(subscriber, WrongContext, &["device 0", "device 1"]);
    });
}

#[test]
fn a_legacy_handle_names_its_own_bytes_for_another_process() {
    let stream = gpu().stream();
    if role().is_some() {
        let (mut words, mut input) = ([0usize; 10], std::io::stdin());
        input.read_exact(bytemuck::cast_slice_mut(&mut words)).unwrap();
        let bytes = bytemuck::cast_slice(&words[..8]).try_into().unwrap();
        let handle = IpcHandle { bytes, offset: words[8], size: words[9] };
        // SAFETY: the other process keeps the memory until this one has said that it is done.
        let import = |handle| unsafe { Buffer::<u32>::import_ipc(&gpu().context, &handle) };
        let theirs = import(handle).unwrap();
        gpu().add(&stream, &theirs, &theirs, 10).unwrap();
        stream.synchronize(PATIENCE).unwrap();
        let first = IpcHandle { size: 4, ..handle };
        assert_ordered(import(first).unwrap(), || import(handle).unwrap());
        stream.fill(&import(first).unwrap(), 12).unwrap();
        stream.synchronize(PATIENCE).unwrap();
        assert_fails(import(IpcHandle { size: 1 << 40, ..handle }), InvalidArgument, &["within"]);
        return eprintln!("done");
    }
    in_own_process(|| {
        let [_neighbour, ours] = [(); 2].map(|()| holding(&stream, Device, &[1u32, 2, 3, 4]));
        stream.synchronize(PATIENCE).unwrap();
        // SAFETY: the buffer outlives the peer.
        let IpcHandle { bytes, offset, size } =
            unsafe { ours.slice(1..3).unwrap().export_ipc() }.unwrap();
        let (mut near, far) = UnixStream::pair().unwrap();
        near.write_all(&[&bytes[..], bytemuck::cast_slice(&[offset, size])].concat()).unwrap();
        assert_eq!(
            Peer::start("importer", Stdio::from(std::os::fd::OwnedFd::from(far))).line(),
            "done"
        );
        assert_eq!(download(&stream, &ours), [1, 12, 13, 4]);
    });
}

#[test]
fn memory_whose_legacy_handle_was_given_out_is_never_reused() {
    in_own_process(|| {
        for size in [256, 4 << 20] {
            let (_neighbour, shared) =
                (gpu().buffer::<u8>(Device, size), gpu().buffer::<u8>(Device, size));
            let address = shared.as_raw();
            // SAFETY: no other process gets the handle.
            unsafe { shared.export_ipc() }.unwrap();
            drop(shared);
            gpu().context.synchronize(PATIENCE).unwrap();
            let later: Vec<_> = (0..40).map(|_| gpu().buffer::<u8>(Device, size)).collect();
            assert!(later.iter().all(|buffer| buffer.as_raw() != address));
        }
    });
}

#[test]
fn imports_of_the_same_memory_are_ordered_and_those_of_other_memory_are_not() {
    in_own_process(|| {
        let [own, unrelated] = [(); 2].map(|()| shareable::<u32>(4).unwrap());
        let import = |of: &Buffer<u32>| {
            Buffer::<u32>::import(&gpu().context, of.export().unwrap(), 4).unwrap()
        };
        let [first, second, stranger] = [&own, &own, &unrelated].map(import);
        assert_fails(first.export(), InvalidArgument, &["imported"]);
        let again = import(&own);
        assert_ordered(own.clone(), || first.clone());
        assert_ordered(first, || second.clone());
        assert_ordered(again, || own.clone());

        let (gated, free) = (gpu().stream(), gpu().stream());
        assert_fails(free.copy(&own, &second), InvalidArgument, &["overlap"]);
        let _gate = gpu().gate(&gated);
        gated.fill(&own, 1).unwrap();
        free.fill(&stranger, 2).unwrap();
        order::assert_overtakes(&free, &gated);
    });
}
