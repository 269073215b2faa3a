//! Downloads that are started now, and waited for later.

use curail::MemoryKind::Device;
use curail::{Arg, Capture, ErrorKind, Stream, Use, Wait};
use curail_testing::order::*;
use curail_testing::*;

fn both_kinds() -> [Stream; 2] {
    [gpu().stream(), Stream::out_of_order(&gpu().context).unwrap()]
}

#[test]
fn each_result_is_the_buffer_as_it_was_at_the_call() {
    for stream in both_kinds() {
        let buffer = gpu().buffer::<u32>(Device, 1000);
        let gate = gpu().gate_using(&stream, &[Use::write(&buffer)]);
        let step = |value| {
            stream.fill(&buffer, value).unwrap();
            stream.download_later(vec![0; 1000], &buffer).unwrap()
        };
        let results = [1, 2, 3].map(step);
        assert_fails(results[0].synchronize(Wait::TRY), ErrorKind::Busy, &["download"]);
        assert_fails(results[0].synchronize(A_WHILE), ErrorKind::Timeout, &[]);
        drop((buffer, gate));
        assert_eq!(results.map(|result| result.wait().unwrap()[999]), [1, 2, 3]);
    }
}

#[test]
fn a_wait_for_the_stream_covers_its_downloads() {
    for stream in both_kinds() {
        let buffer = gpu().buffer::<u8>(Device, 3 << 20);
        let start = || stream.download_later(vec![1; 3 << 20], &buffer).unwrap();
        let results = [start(), start()];
        stream.synchronize(PATIENCE).unwrap();
        results.iter().for_each(|result| result.synchronize(Wait::TRY).unwrap());
        let last = start();
        eventually("the stream is idle", || stream.query().unwrap());
        last.synchronize(Wait::TRY).unwrap();
    }
}

#[test]
fn events_their_callbacks_and_the_context_cover_downloads_too() {
    in_own_process(|| {
        let (other, buffer) = (gpu().stream(), gpu().buffer::<u8>(Device, 16 << 20));
        let waits: [&dyn Fn(&Stream); 4] = [
            &|stream| stream.record().unwrap().synchronize(PATIENCE).unwrap(),
            &|stream| block_on(stream.record().unwrap().into_future()).unwrap(),
            &|stream| other.wait_stream(stream).and_then(|()| other.synchronize(PATIENCE)).unwrap(),
            &|_| gpu().context.synchronize(PATIENCE).unwrap(),
        ];
        for stream in both_kinds() {
            for wait in waits {
                let result = stream.download_later(vec![1; 16 << 20], &buffer).unwrap();
                wait(&stream);
                result.synchronize(Wait::TRY).unwrap();
            }
        }
    });
}

#[test]
fn a_refused_download_leaves_nothing_to_wait_for() {
    for stream in both_kinds() {
        let buffer = gpu().buffer::<u8>(Device, 8);
        assert_fails(
            stream.download_later([0; 7], &buffer),
            ErrorKind::InvalidArgument,
            &["7", "8"],
        );
        let capture = Capture::begin(&[&stream]).unwrap();
        assert_fails(stream.download_later([0; 8], &buffer), ErrorKind::Capture, &[]);
        drop(capture);
        stream.synchronize(SOON).unwrap();
    }
}

#[test]
fn a_fault_reaches_whoever_waits_or_else_the_context() {
    in_own_process(|| {
        let (stream, buffer) = (gpu().stream(), gpu().buffer::<u8>(Device, 8));
        let gate = gpu().gate(&stream);
        // SAFETY: the kernel faults, in a process of its own.
        unsafe { stream.launch(gpu().kernel("fault"), one_thread(), &[] as &[Arg]) }.unwrap();
        let [unheard, awaited] = [(); 2].map(|()| stream.download_later([0; 8], &buffer).unwrap());
        drop(gate);
        assert_fails(awaited.wait(), ErrorKind::Fatal, &[]);
        drop(unheard);
        let late = Vec::from_iter(std::iter::from_fn(|| gpu().context.take_error()));
        let downloads =
            late.iter().filter(|error| error.to_string().starts_with("cannot download"));
        assert_eq!(downloads.count(), 1, "{late:?}");
    });
}
