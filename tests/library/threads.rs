//! Many threads on the same objects.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Barrier, Mutex};

use curail::MemoryKind::{Device, Managed, Pinned};
use curail::{Arg, Buffer, Context, ErrorKind, LaunchConfig, Result, Stream, Use, Wait};
use curail_testing::sim::on_simulator;
use curail_testing::*;

const THREADS: usize = 32;
const LEN: usize = 256;

fn on_every_thread(body: impl Fn(usize) + Sync) {
    let start = Barrier::new(THREADS);
    std::thread::scope(|scope| {
        for thread in 0..THREADS {
            let (start, body) = (&start, &body);
            scope.spawn(move || {
                start.wait();
                body(thread);
            });
        }
    });
}

/// A buffer whose elements all count the increments made to it. A lost or torn one shows.
struct Counter {
    buffer: Buffer<u32>,
    increments: AtomicU32,
}

impl Counter {
    fn new(gpu: &Gpu, kind: curail::MemoryKind) -> Arc<Self> {
        Arc::new(Self { buffer: gpu.buffer(kind, LEN), increments: AtomicU32::new(0) })
    }

    /// Increments on the GPU, in an operation that also takes `other` for writing.
    fn add(&self, gpu: &Gpu, stream: &Stream, other: &Self) -> Result<()> {
        let args = [
            Arg::input(&self.buffer),
            Arg::output(&self.buffer),
            Arg::value(&1u32),
            Arg::value(&(LEN as u64)),
            Arg::indirect(Use::write(&other.buffer)),
        ];
        // SAFETY: the kernel reads and writes the buffer's elements.
        unsafe { stream.launch(gpu.kernel("add_scalar"), LaunchConfig::linear(LEN), &args) }?;
        self.increments.fetch_add(1, Relaxed);
        Ok(())
    }

    fn add_on_host(&self, wait: Wait) -> Result<()> {
        self.buffer.map_mut(wait)?.iter_mut().for_each(|value| *value += 1);
        self.increments.fetch_add(1, Relaxed);
        Ok(())
    }

    /// Asserts that `read` sees no increment in part, and each that was made before it began.
    fn check(&self, read: impl FnOnce(&mut [u32]) -> Result<()>) -> Result<u32> {
        let (at_least, mut values) = (self.increments.load(Relaxed), [0; LEN]);
        read(&mut values)?;
        assert_eq!(values, [values[0]; LEN]);
        assert!(values[0] >= at_least, "{} of {at_least} increments", values[0]);
        Ok(values[0])
    }

    fn download(&self, stream: &Stream) -> Result<u32> {
        self.check(|values| stream.download(values, &self.buffer))
    }
}

fn everything_at_once() {
    let gpu = Gpu::new(Context::primary(0).unwrap());
    let kinds = [Device, Pinned, Managed, Device, Pinned, Managed];
    let counters = kinds.map(|kind| Mutex::new(Counter::new(&gpu, kind)));
    let streams = [(); 4].map(|()| Mutex::new(gpu.stream()));
    let (owed, successes) = (Arc::new(AtomicU32::new(0)), [(); 10].map(|()| AtomicU32::new(0)));

    on_every_thread(|thread| {
        for dice in pattern(4 * 150, thread as u64).chunks(4) {
            let [action, first, second, choice] = [0, 1, 2, 3].map(|at| usize::from(dice[at]));
            let [a, b] = [first, second].map(|at| counters[at % 6].lock().unwrap().clone());
            let stream = streams[choice % 4].lock().unwrap().clone();
            let (action, is_mappable) = (action % 10, a.buffer.kind() != Device);
            let result = match action {
                0 if is_mappable => a.add_on_host(Wait::FOREVER),
                1 if is_mappable => a.add_on_host(PATIENCE.into()),
                2 => a.download(&stream).map(drop),
                3 => {
                    let copy = gpu.buffer::<u32>(Pinned, LEN);
                    let read = |values: &mut [u32]| {
                        stream.copy(&copy, &a.buffer)?;
                        copy.map(PATIENCE).map(|mapped| values.copy_from_slice(&mapped))
                    };
                    a.check(read).map(drop)
                }
                // SAFETY: nothing is queued.
                4 => unsafe { stream.scope(&[Use::read(&a.buffer), Use::write(&b.buffer)], drop) },
                5 => {
                    let owed = owed.clone();
                    owed.fetch_add(1, Relaxed);
                    let pay = move |status: Result<()>| {
                        drop((a, b));
                        owed.fetch_sub(status.is_ok().into(), Relaxed);
                    };
                    stream.record().unwrap().on_complete(pay)
                }
                6 => {
                    *streams[choice % 4].lock().unwrap() = gpu.stream();
                    a.add(&gpu, &stream, &b)
                }
                7 if choice < 64 => {
                    let fresh = Counter::new(&gpu, a.buffer.kind());
                    *counters[first % 6].lock().unwrap() = fresh;
                    a.add(&gpu, &stream, &b)
                }
                _ => a.add(&gpu, &stream, &b),
            };
            match result {
                Ok(()) => _ = successes[action].fetch_add(1, Relaxed),
                Err(error) => assert_eq!(error.kind(), ErrorKind::Busy, "{error}"),
            }
        }
    });

    assert!(successes.iter().all(|count| count.load(Relaxed) > 0), "{successes:?}");
    for counter in counters.map(|counter| counter.into_inner().unwrap()) {
        assert_eq!(counter.download(&gpu.stream()).unwrap(), counter.increments.load(Relaxed));
    }
    eventually("every callback is called", || owed.load(Relaxed) == 0);
    assert!(gpu.context.take_error().is_none());
    let context = gpu.context.clone();
    drop((gpu, streams));
    context.close(PATIENCE).unwrap();
}

#[test]
fn threads_create_submit_map_and_destroy_on_shared_objects() {
    in_own_process(everything_at_once);
}

#[test]
fn threads_share_managed_memory_that_needs_attaching() {
    on_simulator("jetson-nano", everything_at_once);
}

#[test]
fn buffers_taken_in_opposite_orders_never_deadlock_and_lose_no_update() {
    let gpu = gpu();
    let counters = [Device, Device].map(|kind| Counter::new(gpu, kind));
    on_every_thread(|thread| {
        let (stream, first, second) = (gpu.stream(), thread % 2, 1 - thread % 2);
        for _ in 0..50 {
            counters[first].add(gpu, &stream, &counters[second]).unwrap();
        }
    });
    for counter in counters {
        assert_eq!(counter.download(&gpu.stream()).unwrap(), 50 * THREADS as u32 / 2);
    }
}

#[test]
fn batches_taken_in_opposite_orders_are_whole_and_never_deadlock() {
    let gpu = gpu();
    let pair = [(); 2].map(|()| gpu.buffer::<u32>(Device, 1 << 14));
    on_every_thread(|thread| {
        let (stream, first, second) = (gpu.stream(), &pair[thread % 2], &pair[1 - thread % 2]);
        let mine = vec![thread as u32; first.len()];
        let (mut left, mut right) = (mine.clone(), mine.clone());
        for _ in 0..5 {
            stream.upload_batch(&[(first, &mine), (second, &mine)]).unwrap();
            stream.download_batch(&mut [(&mut left, first), (&mut right, second)]).unwrap();
            assert!(left == right && left.iter().all(|&value| value == left[0]));
        }
    });
}

#[test]
fn streams_that_wait_for_each_other_never_deadlock() {
    let streams = [gpu().stream(), gpu().stream()];
    on_every_thread(|thread| {
        let (first, second) = (&streams[thread % 2], &streams[1 - thread % 2]);
        for _ in 0..20 {
            let event = second.record().unwrap();
            first.wait_event(&event).unwrap();
            first.synchronize(PATIENCE).unwrap();
            assert!(event.query().unwrap());
        }
    });
}

#[test]
fn polling_a_stream_never_breaks_another_threads_capture_of_it() {
    let (stream, buffer) = (gpu().stream(), gpu().buffer::<u32>(Device, 4));
    const CAPTURES: u32 = 3000;
    let captures = AtomicU32::new(0);
    on_every_thread(|thread| {
        while captures.load(Relaxed) < CAPTURES {
            if thread == 0 {
                let capture = curail::Capture::begin(&[&stream]);
                let graph = capture.and_then(|open| stream.fill(&buffer, 1).and(open.end()));
                captures.fetch_add(if graph.is_ok() { 1 } else { CAPTURES }, Relaxed);
                graph.unwrap();
            } else if thread > 3 {
                return;
            } else if let Err(error) = stream.query() {
                assert_eq!((error.kind(), error.driver_code()), (ErrorKind::Capture, None));
            }
        }
    });
}
