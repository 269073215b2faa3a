//! Every way to hear that work is done: waits, callbacks, descriptors, futures, host functions.

use std::future::{Future, IntoFuture};
#[cfg(target_os = "linux")]
use std::os::fd::{AsRawFd, OwnedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::task::{self, Poll, Wake, Waker};
use std::time::{Duration, Instant};

#[cfg(target_os = "linux")]
use crate::dlpack::{delete, export_whole};
#[cfg(target_os = "linux")]
use crate::guest::tour::Tour;
use crate::guest::*;
use curail::ErrorKind::*;
use curail::MemoryKind::{Device, Managed, Pinned};
use curail::{Access, Buffer, Completion, Result, Use, Wait};
use curail_testing::*;

const BRIEFLY: Duration = Duration::from_millis(30);

/// The calling thread's CPU time, and how often it has gone to sleep.
#[cfg(target_os = "linux")]
fn thread_usage() -> (Duration, i64) {
    // SAFETY: both structs are plain data, which the calls fill in.
    let (time, usage) = unsafe {
        let (mut time, mut usage) = std::mem::zeroed();
        assert_eq!(libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time), 0);
        assert_eq!(libc::getrusage(libc::RUSAGE_THREAD, &mut usage), 0);
        (time, usage)
    };
    (Duration::new(time.tv_sec as u64, time.tv_nsec as u32), usage.ru_nvcsw)
}

#[cfg(target_os = "linux")]
fn is_readable(descriptor: &OwnedFd, within: Duration) -> bool {
    let mut entry = libc::pollfd { fd: descriptor.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: there is one live entry.
    let ready = unsafe { libc::poll(&mut entry, 1, within.as_millis() as i32) };
    ready == 1 && entry.revents == libc::POLLIN
}

/// An executor for one future, which polls it only when told to.
struct Task {
    waker: Waker,
    wakes: Receiver<()>,
}

struct Signal(Sender<()>);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

impl Task {
    fn new() -> Self {
        let (signal, wakes) = channel();
        Self { waker: Arc::new(Signal(signal)).into(), wakes }
    }

    fn poll(&self, future: &mut Completion) -> Poll<Result<()>> {
        Pin::new(future).poll(&mut task::Context::from_waker(&self.waker))
    }

    /// For a future that was pending: it must wake this task once, and then be ready.
    fn finish(self, mut future: Completion) -> Result<()> {
        self.wakes.recv_timeout(PATIENCE).expect("a wake-up");
        let Poll::Ready(status) = self.poll(&mut future) else { panic!("woken too soon") };
        assert!(self.wakes.recv_timeout(BRIEFLY).is_err(), "woken twice");
        status
    }
}

#[test]
fn every_wait_can_try_time_out_and_succeed_in_every_style() {
    type WaitCall<'a> = &'a dyn Fn(Wait) -> Result<()>;
    let styles: [fn(Wait) -> Wait; 3] = [|wait| wait, Wait::spinning, Wait::sleeping];
    let (gpu, stream, buffer) = (gpu(), gpu().stream(), gpu().buffer::<u32>(Pinned, 4));
    for style in styles {
        let gate = gpu.gate(&stream);
        stream.fill(&buffer, 1).unwrap();
        let event = stream.record().unwrap();
        let waits: [(WaitCall, String); 4] = [
            (&|wait| stream.synchronize(wait), stream.label()),
            (&|wait| event.synchronize(wait), event.label()),
            (&|wait| buffer.synchronize(Access::Read, wait), buffer.label()),
            (&|wait| buffer.map(wait).map(drop), buffer.label()),
        ];
        for (wait, label) in &waits {
            assert_fails(wait(style(Wait::TRY)), Busy, &[label]);
            let start = Instant::now();
            assert_fails(wait(style(BRIEFLY.into())), Timeout, &[label]);
            assert!(start.elapsed() >= BRIEFLY);
        }
        drop(gate);
        for (wait, _) in &waits {
            wait(style(Duration::MAX.into())).unwrap();
            wait(style(Wait::TRY)).unwrap();
        }
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_long_wait_sleeps_unless_it_is_told_to_spin() {
    in_own_process(|| {
        let (stream, long) = (gpu().stream(), Duration::from_millis(400));
        let _gate = gpu().gate(&stream);
        let usage = |wait: Wait| {
            let (time, sleeps) = thread_usage();
            assert_fails(stream.synchronize(wait), Timeout, &[]);
            (thread_usage().0 - time, thread_usage().1 - sleeps)
        };
        for wait in [long.into(), Wait::from(long).sleeping()] {
            let (time, sleeps) = usage(wait);
            assert!(time < long / 3, "{wait:?} used {time:?} of CPU time");
            assert!(sleeps < 2000, "{wait:?} woke {sleeps} times");
        }
        // On the simulator a poll can sleep on a lock.
        if !sim::is_simulator() {
            let (_, sleeps) = usage(Wait::from(long).spinning());
            assert!(sleeps < 50, "a spinning wait slept {sleeps} times");
        }
    });
}

#[test]
fn each_callback_is_called_once_after_its_work_on_a_thread_of_the_librarys() {
    let (stream, (called, calls)) = (gpu().stream(), channel());
    let gate = gpu().gate(&stream);
    for index in 0..100 {
        let called = called.clone();
        let callback = move |status: Result<()>| {
            let thread = std::thread::current().name().map(String::from);
            called.send((index, status.is_ok(), thread)).unwrap();
        };
        stream.record().unwrap().on_complete(callback).unwrap();
    }
    assert!(calls.recv_timeout(BRIEFLY).is_err());
    drop((gate, stream, called));
    let mut calls: Vec<_> = std::iter::from_fn(|| calls.recv_timeout(PATIENCE).ok()).collect();
    calls.sort();
    let expected = (0..100).map(|index| (index, true, Some("curail-monitor".into())));
    assert_eq!(calls, expected.collect::<Vec<_>>());
}

#[test]
fn a_callback_on_finished_work_is_still_called() {
    let (event, (callback, heard)) = (gpu().stream().record().unwrap(), listener());
    event.synchronize(PATIENCE).unwrap();
    event.on_complete(callback).unwrap();
    heard.status().unwrap();
}

#[test]
fn a_callback_may_allocate_map_queue_work_and_ask_for_another() {
    let (stream, result) = (gpu().stream(), gpu().buffer::<u32>(Pinned, 4));
    let (last, heard) = listener();
    stream.fill(&result, 1).unwrap();
    let (event, target) = (stream.record().unwrap(), result.clone());
    let first = move |status: Result<()>| {
        status.unwrap();
        let seen = target.map(Wait::TRY).unwrap().to_vec();
        let (device, managed) = (gpu().buffer(Device, 4), gpu().buffer(Managed, 4));
        stream.upload(&device, &seen).unwrap();
        gpu().add(&stream, &device, &managed, 1).unwrap();
        stream.copy(&target, &managed).unwrap();
        stream.record().unwrap().on_complete(last).unwrap();
    };
    event.on_complete(first).unwrap();
    heard.status().unwrap();
    assert_eq!(*result.map(Wait::TRY).unwrap(), [2; 4]);
}

#[test]
fn a_callback_may_not_wait() {
    let (idle, held, (report, heard)) = (gpu().stream(), gpu().stream(), listener());
    let buffer = gpu().buffer::<u32>(Pinned, 4);
    let _gate = gpu().gate(&held);
    held.fill(&buffer, 1).unwrap();
    let callback = move |_| {
        let refused = |result| assert_fails(result, WrongThread, &["must not wait"]);
        refused(held.synchronize(Wait::FOREVER));
        refused(held.record().unwrap().synchronize(PATIENCE));
        refused(buffer.map(Wait::FOREVER).map(drop));
        refused(held.download(&mut [0; 4], &buffer));
        refused(held.context().trim());
        refused(held.context().clone().close(Wait::FOREVER));
        assert_fails(held.synchronize(Wait::TRY), Busy, &[]);
        report(Ok(()));
    };
    idle.record().unwrap().on_complete(callback).unwrap();
    heard.status().unwrap();
}

#[test]
fn a_callback_may_drop_the_last_reference_to_everything() {
    in_own_process(|| {
        let gpu = Gpu::new(curail::Context::primary(0).unwrap());
        let (device, stream, (released, heard)) = (gpu.context.device(), gpu.stream(), listener());
        let buffer = gpu.buffer::<u32>(Device, 4);
        let token = Buffer::opaque(&gpu.context, 1, || released(Ok(()))).unwrap();
        stream.fill(&buffer, 1).unwrap();
        let event = stream.record().unwrap();
        let callback = move |_| {
            gpu.add(&stream, &buffer, &buffer, 1).unwrap();
            drop((gpu, stream, buffer, token));
        };
        event.on_complete(callback).unwrap();
        drop(event);
        heard.status().unwrap();
        eventually("the context ends", || !device.primary_state().unwrap().active);
    });
}

#[test]
fn a_panic_in_a_callback_host_function_or_hook_harms_no_other() {
    let (stream, (callback, heard)) = (gpu().stream(), listener());
    let give_up = || std::panic::resume_unwind(Box::new(()));
    drop(Buffer::opaque(&gpu().context, 1, give_up).unwrap());
    stream.host_function(&[], move |_| give_up()).unwrap();
    let event = stream.record().unwrap();
    event.on_complete(move |_| give_up()).unwrap();
    event.on_complete(callback).unwrap();
    heard.status().unwrap();
}

#[test]
#[cfg(target_os = "linux")]
fn a_descriptor_becomes_readable_with_the_event_and_may_be_closed_before() {
    let stream = gpu().stream();
    let gate = gpu().gate(&stream);
    let event = stream.record().unwrap();
    drop(event.descriptor().unwrap());
    // This one is likely to get the number of the one just closed.
    let (_bystander, other_end) = std::os::unix::net::UnixStream::pair().unwrap();
    let descriptor = event.descriptor().unwrap();
    assert!(!is_readable(&descriptor, BRIEFLY));
    drop(gate);
    assert!(is_readable(&descriptor, PATIENCE) && event.query().unwrap());
    assert!(is_readable(&descriptor, Duration::ZERO), "it stays readable");
    assert!(!is_readable(&other_end.into(), BRIEFLY), "a stranger's descriptor was written to");
}

#[test]
fn a_future_wakes_the_task_that_polled_it_last() {
    let (stream, first, second) = (gpu().stream(), Task::new(), Task::new());
    let gate = gpu().gate(&stream);
    let mut future = stream.record().unwrap().into_future();
    assert!(first.poll(&mut future).is_pending() && second.poll(&mut future).is_pending());
    assert!(second.wakes.recv_timeout(BRIEFLY).is_err());
    drop(gate);
    on_new_thread(|| second.finish(future)).unwrap();
    assert!(first.wakes.try_recv().is_err());
}

#[test]
fn dropping_a_future_cancels_nothing_and_lets_go_of_its_task() {
    let (stream, buffer, task) = (gpu().stream(), gpu().buffer::<u32>(Pinned, 4), Task::new());
    let gate = gpu().gate(&stream);
    stream.fill(&buffer, 3).unwrap();
    let mut future = stream.record().unwrap().into_future();
    assert!(task.poll(&mut future).is_pending());
    drop((future, task.waker));
    assert_eq!(task.wakes.try_recv(), Err(std::sync::mpsc::TryRecvError::Disconnected));
    drop(gate);
    assert_eq!(*buffer.map(PATIENCE).unwrap(), [3; 4]);
}

#[test]
fn a_future_that_cannot_watch_its_event_says_so_at_every_poll() {
    let (stream, task) = (gpu().stream(), Task::new());
    let _capture = curail::Capture::begin(&[&stream]).unwrap();
    let mut future = stream.record().unwrap().into_future();
    for _ in 0..2 {
        let Poll::Ready(status) = task.poll(&mut future) else { panic!("pending for ever") };
        assert_fails(status, Capture, &["recorded in a capture"]);
    }
}

#[test]
fn a_host_function_runs_between_the_work_on_its_bytes() {
    let gpu = gpu();
    let (writer, stream, reader) = (gpu.stream(), gpu.stream(), gpu.stream());
    let (buffer, (done, heard)) = (gpu.buffer::<u32>(Pinned, 1), listener());
    let word = buffer.clone();
    let gate = gpu.gate(&writer);
    writer.fill(&buffer, 20).unwrap();
    let double = move |status| {
        // SAFETY: the function has declared this word.
        unsafe { *word.host_pointer().unwrap() *= 2 };
        done(status);
    };
    stream.host_function(&[Use::write(&buffer)], double).unwrap();
    gpu.add(&reader, &buffer, &buffer, 2).unwrap();
    assert!(heard.is_silent());
    drop(gate);
    assert_eq!(*buffer.map(PATIENCE).unwrap(), [42]);
    heard.status().unwrap();
}

#[test]
fn the_host_pointer_is_where_a_map_is_and_device_memory_has_none() {
    for kind in KINDS {
        let tail = gpu().buffer::<u32>(kind, 8).slice(3..).unwrap();
        let mapped = (kind != Device).then(|| tail.map_mut(PATIENCE).unwrap().as_mut_ptr());
        assert_eq!(tail.host_pointer(), mapped, "{kind:?}");
    }
}

#[test]
fn a_host_function_may_drop_handles_but_not_call_the_library() {
    let (stream, other, (report, heard)) = (gpu().stream(), gpu().stream(), listener());
    let buffer = gpu().buffer::<u32>(Device, 4);
    stream.host_function(&[], move |_| report(other.fill(&buffer, 1))).unwrap();
    assert_fails(heard.status(), WrongThread, &["use a completion callback"]);
    stream.synchronize(PATIENCE).unwrap();
}

#[test]
fn a_refused_host_function_is_never_called() {
    let (buffer, (function, heard)) = (gpu().buffer::<u32>(Pinned, 4), listener());
    let _mapped = buffer.map_mut(PATIENCE).unwrap();
    assert_fails(gpu().stream().host_function(&[Use::read(&buffer)], function), Busy, &[]);
    assert!(heard.is_dropped());
}

#[test]
fn after_a_kernel_fault_every_waiter_gets_the_failure() {
    in_own_process(|| {
        let (gpu, stream, follower) = (gpu(), gpu().stream(), gpu().stream());
        let (buffer, task) = (gpu.buffer::<u32>(Pinned, 4), Task::new());
        let earlier = stream.record().unwrap();
        earlier.synchronize(PATIENCE).unwrap();
        let gate = gpu.gate(&stream);
        fault(gpu, &stream);
        stream.fill(&buffer, 1).unwrap();
        let event = stream.record().unwrap();

        let [(callback, a), (function, b), (following, c)] = [(); 3].map(|()| listener());
        event.on_complete(callback).unwrap();
        stream.host_function(&[], function).unwrap();
        follower.host_function(&[Use::read(&buffer)], following).unwrap();
        #[cfg(target_os = "linux")]
        let descriptor = event.descriptor().unwrap();
        let mut future = event.clone().into_future();
        assert!(task.poll(&mut future).is_pending());
        let waits: [&(dyn Fn() -> Result<()> + Sync); 5] = [
            &|| stream.synchronize(PATIENCE),
            &|| follower.synchronize(Wait::from(PATIENCE).sleeping()),
            &|| event.synchronize(Wait::from(PATIENCE).spinning()),
            &|| buffer.map(PATIENCE).map(drop),
            &|| follower.download(&mut [0; 4], &buffer),
        ];
        let failed = |status| assert_fails(status, Fatal, &["CUDA_ERROR_ILLEGAL_ADDRESS"]);
        std::thread::scope(|scope| {
            waits.iter().for_each(|wait| drop(scope.spawn(|| failed(wait()))));
            assert!(a.is_silent());
            drop(gate);
        });

        [a, b, c].into_iter().for_each(|heard| failed(heard.status()));
        failed(task.finish(future));
        #[cfg(target_os = "linux")]
        assert!(is_readable(&descriptor, PATIENCE));
        failed(event.query().map(drop));
        let [(late, d), (sound, e)] = [(); 2].map(|()| listener());
        event.on_complete(late).and(earlier.on_complete(sound)).unwrap();
        failed(d.status());
        e.status().unwrap();
    });
}

#[test]
fn a_poll_that_fails_once_is_not_taken_for_the_status() {
    sim::on_simulator("discrete", || {
        let stream = gpu().stream();
        for is_borrowed in [false, true] {
            let (gate, (callback, heard)) = (gpu().gate(&stream), listener());
            let ours = stream.record().unwrap();
            // SAFETY: our event outlives the callback.
            let borrowed = unsafe { curail::Event::borrow(&gpu().context, ours.as_raw()) }.unwrap();
            if is_borrowed { &borrowed } else { &ours }.on_complete(callback).unwrap();
            for nth in 1..=4 {
                sim::fail(Some("cuEventQuery"), nth, curail::sys::CUDA_ERROR_UNKNOWN);
                eventually("a poll fails", sim::failed);
                assert!(heard.is_silent());
            }
            drop(gate);
            heard.status().unwrap();
        }
    });
}

#[test]
fn a_fault_reaches_a_host_function_although_nobody_waits() {
    in_own_process(|| {
        let (stream, (function, heard)) = (gpu().stream(), listener());
        let gate = gpu().gate(&stream);
        fault(gpu(), &stream);
        stream.host_function(&[], function).unwrap();
        drop((stream, gate));
        assert_fails(heard.status(), Fatal, &["run the host function"]);
    });
}

/// For each thread of the library's: its name, its state, and its counts of context switches and
/// CPU time.
#[cfg(target_os = "linux")]
fn our_threads() -> Vec<String> {
    let describe = |task: std::path::PathBuf| {
        let status = std::fs::read_to_string(task.join("status")).ok()?;
        let stat = std::fs::read_to_string(task.join("stat")).ok()?;
        let wanted = |line: &&str| ["Name:", "State:", "ctxt"].iter().any(|key| line.contains(key));
        let lines = status.lines().filter(wanted);
        Some(lines.chain(stat.split(' ').skip(13).take(2)).collect::<Vec<_>>().join(" "))
    };
    let tasks = std::fs::read_dir("/proc/self/task").unwrap();
    let threads = tasks.filter_map(|task| describe(task.ok()?.path()));
    threads.filter(|thread| thread.contains("curail-")).collect()
}

/// Whether the library's threads sleep through a while. On a busy machine, a thread that waits for
/// a core has unchanged counts too, so its state must say that it sleeps.
#[cfg(target_os = "linux")]
fn are_our_threads_quiet() -> bool {
    let before = our_threads();
    std::thread::sleep(Duration::from_millis(300));
    before.iter().all(|thread| thread.contains("sleeping")) && our_threads() == before
}

#[test]
#[cfg(target_os = "linux")]
fn an_idle_process_has_no_wake_ups() {
    in_own_process(|| {
        let (tour, stream) = (Tour::new(&gpu().context).unwrap(), gpu().stream());
        tour.all(|_| ());
        // Nothing needs this buffer, so the wait for its deleted tensor is put off for good.
        let buffer = gpu().buffer(Device, 1);
        delete(export_whole(&stream, &buffer));
        // A thread gets its name only when it first runs.
        for name in ["curail-monitor", "curail-reaper"] {
            eventually(name, || our_threads().iter().any(|thread| thread.contains(name)));
        }
        eventually("the threads sleep", are_our_threads_quiet);

        // A thread that polled would wake in every period, whereas the system may disturb one.
        let stay_asleep = || (0..4).any(|_| are_our_threads_quiet());
        let gate = gpu().gate(&stream);
        assert!(stay_asleep(), "work that nobody waits for is watched: {:#?}", our_threads());
        stream.record().unwrap().on_complete(drop).unwrap();
        if are_our_threads_quiet() {
            return skip("this kernel does not count context switches");
        }
        drop(gate);
        eventually("the threads sleep again", are_our_threads_quiet);
    });
}

#[test]
fn callbacks_go_on_after_a_panic_whose_payload_panics() {
    struct Payload;
    impl Drop for Payload {
        fn drop(&mut self) {
            panic!("again");
        }
    }
    in_own_process(|| {
        let (stream, (callback, heard)) = (gpu().stream(), listener());
        stream.record().unwrap().on_complete(|_| std::panic::panic_any(Payload)).unwrap();
        stream.record().unwrap().on_complete(callback).unwrap();
        heard.status().unwrap();
    });
}
