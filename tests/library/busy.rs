//! Threads that take turns at a buffer, under its busy timeout.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::channel;
use std::thread;
use std::time::{Duration, Instant};

use curail::ErrorKind::{Busy, Timeout, WrongThread};
use curail::MemoryKind::{Device, Managed, Pinned};
use curail::{Access, Buffer, Stream, Use, Wait};
use curail_testing::*;

const BRIEFLY: Duration = Duration::from_millis(30);

fn patient<T>(buffer: Buffer<T>) -> Buffer<T> {
    buffer.set_busy_timeout(PATIENCE).unwrap();
    buffer
}

fn in_scope<T, R>(
    stream: &Stream,
    buffer: &Buffer<T>,
    body: impl FnOnce() -> R,
) -> curail::Result<R> {
    // SAFETY: nothing is queued on the raw stream.
    unsafe { stream.scope(&[Use::write(buffer)], |_| body()) }
}

/// Runs `body` while another thread has a scope open on `buffer`.
fn while_held<T>(buffer: &Buffer<T>, body: impl FnOnce()) {
    let ((opened, is_open), (done, is_done)) = (channel(), channel::<()>());
    thread::scope(|threads| {
        threads.spawn(move || {
            in_scope(&gpu().stream(), buffer, || (opened.send(()), is_done.recv()))
                .map(drop)
                .unwrap()
        });
        is_open.recv().unwrap();
        body();
        drop(done);
    });
}

#[test]
fn threads_that_share_an_execution_context_all_get_their_scopes_one_at_a_time() {
    let (engine, is_inside) =
        (patient(Buffer::opaque(&gpu().context, 1, || ()).unwrap()), AtomicBool::new(false));
    let counter = order::manual(gpu().buffer::<u32>(Device, 1));
    thread::scope(|threads| {
        for _ in 0..4 {
            threads.spawn(|| {
                let stream = gpu().stream();
                let infer = || {
                    assert!(!is_inside.swap(true, SeqCst));
                    // Only the engine orders these launches.
                    gpu().add(&stream, &counter, &counter, 1).unwrap();
                    is_inside.store(false, SeqCst);
                };
                (0..200).for_each(|_| in_scope(&stream, &engine, infer).unwrap());
            });
        }
    });
    engine.synchronize(Access::Write, PATIENCE).unwrap();
    assert_eq!(download(&gpu().stream(), &counter), [800]);
}

#[test]
fn every_kind_of_call_waits_for_another_threads_map_and_comes_after_it() {
    everywhere(|| {
        type Read = fn(&Stream, &Buffer<u32>) -> u32;
        let reads: [Read; 4] = [
            |stream, buffer| download(stream, buffer)[0],
            |_, buffer| buffer.map(PATIENCE).unwrap()[0],
            |stream, buffer| {
                gpu().add(stream, buffer, buffer, 1).unwrap();
                download(stream, buffer)[0] - 1
            },
            |stream, buffer| {
                stream.upload(&buffer.slice(1..).unwrap(), &vec![0; buffer.len() - 1]).unwrap();
                download(stream, buffer)[0]
            },
        ];
        for (read, len) in reads.into_iter().flat_map(|read| [(read, 2), (read, 200_000)]) {
            let buffer = patient(gpu().buffer::<u32>(Managed, len));
            let mut view = buffer.map_mut(PATIENCE).unwrap();
            thread::scope(|threads| {
                let reader = threads.spawn(|| read(&gpu().stream(), &buffer));
                thread::sleep(BRIEFLY);
                view[0] = 77;
                drop(view);
                assert_eq!(reader.join().unwrap(), 77);
            });
        }
    });
}

#[test]
fn a_wait_ends_at_the_timeout_and_without_one_the_call_is_busy_at_once() {
    let (stream, buffer) = (gpu().stream(), gpu().buffer::<u32>(Pinned, 1));
    while_held(&buffer, || {
        assert_fails(stream.fill(&buffer, 1), Busy, &["open scope", "busy timeout"]);
        buffer.set_busy_timeout(BRIEFLY).unwrap();
        let start = Instant::now();
        assert_fails(stream.fill(&buffer, 1), Timeout, &["another thread's scope"]);
        assert!(start.elapsed() >= BRIEFLY);
        assert_fails(stream.upload(&buffer, &[1]), Timeout, &["busy timeout"]);
        assert_fails(buffer.synchronize(Access::Read, Wait::FOREVER), Timeout, &["busy timeout"]);

        buffer.set_busy_timeout(Wait::FOREVER).unwrap();
        assert_fails(buffer.map(Wait::TRY), Busy, &["open scope"]);
        assert_fails(buffer.map(BRIEFLY), Timeout, &["scope or map"]);
        buffer.set_busy_timeout(Wait::TRY).unwrap();
        assert_fails(buffer.map(PATIENCE), Busy, &["open scope"]);
    });
    assert_eq!(*buffer.map(PATIENCE).unwrap(), [0]);
}

#[test]
fn waiting_for_ones_own_scope_or_map_is_an_error() {
    let (stream, buffer) = (gpu().stream(), patient(gpu().buffer::<u32>(Pinned, 2)));
    let nested = in_scope(&stream, &buffer, || in_scope(&stream, &buffer, || ())).unwrap();
    assert_fails(nested, WrongThread, &["own scope"]);
    // The other thread's hold comes first, and must not hide this one's.
    while_held(&buffer.slice(..1).unwrap(), || {
        let _view = buffer.slice(1..).unwrap().map(PATIENCE).unwrap();
        assert_fails(stream.fill(&buffer, 1), WrongThread, &["own map"]);
        assert_fails(buffer.map_mut(PATIENCE), WrongThread, &["own map"]);
    });
}

#[test]
fn a_thread_that_opens_scope_after_scope_does_not_keep_another_out() {
    let (engine, is_done) =
        (patient(Buffer::opaque(&gpu().context, 1, || ()).unwrap()), AtomicBool::new(false));
    thread::scope(|threads| {
        let greedy = threads.spawn(|| {
            let (stream, mut turns) = (gpu().stream(), 0);
            while !is_done.load(SeqCst) {
                in_scope(&stream, &engine, || thread::sleep(Duration::from_millis(5))).unwrap();
                turns += 1;
            }
            turns
        });
        let stream = gpu().stream();
        for _ in 0..20 {
            thread::sleep(Duration::from_millis(1));
            in_scope(&stream, &engine, || ()).unwrap();
        }
        is_done.store(true, SeqCst);
        // Left to chance, it would take dozens of turns for each of this thread's.
        assert!(greedy.join().unwrap() < 100);
    });
}

#[test]
fn each_buffer_of_a_call_keeps_to_its_own_timeout() {
    let [first, second] = [(); 2].map(|()| gpu().buffer::<u32>(Device, 1));
    first.set_busy_timeout(Wait::FOREVER).unwrap();
    second.set_busy_timeout(BRIEFLY).unwrap();
    while_held(&second, || {
        thread::scope(|threads| {
            let mut copying = None;
            while_held(&first, || {
                copying = Some(threads.spawn(|| gpu().stream().copy(&second, &first)));
                thread::sleep(BRIEFLY);
            });
            assert_fails(copying.unwrap().join().unwrap(), Timeout, &["busy timeout"]);
        })
    });
}
