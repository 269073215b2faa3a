//! What a channel delivers, and when. Both ends are in this process, and each maps the slots itself.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Mutex;
use std::time::Duration;

use curail::Delivery::{Every, Latest};
use curail::ErrorKind::{Busy, Closed, Fatal, InvalidArgument, Io, Timeout};
use curail::MemoryKind::Device;
use curail::sys::{CUDA_SUCCESS, driver};
use curail::{Use, Wait};
use curail_testing::order::{A_WHILE, manual};
use curail_testing::sim::on_simulator;

use super::*;
use crate::dlpack::{delete, export_whole};

fn is_readable(end: &impl AsFd, within: Duration) -> bool {
    let mut watched =
        libc::pollfd { fd: end.as_fd().as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: the pointer is to a live local.
    unsafe { libc::poll(&mut watched, 1, within.as_millis() as i32) == 1 }
}

#[test]
fn a_frame_comes_with_its_metadata_once_its_work_is_over_and_in_order() {
    let check = || {
        let ((_scratch, path, publisher), stuck, free) =
            (channel(3), gpu().stream(), gpu().stream());
        let (subscriber, gate) = (subscribe(path, Every), gpu().gate(&stuck));
        let slot = publisher.acquire(Wait::TRY).unwrap();
        stuck.fill(&manual(slot.buffer().clone()), 9).unwrap();
        slot.publish(3, 77, &[5; 256]).unwrap();
        publish(&publisher, &free, 2);
        assert_fails(subscriber.receive(A_WHILE), Timeout, &["no frame"]);
        assert!(!is_readable(&subscriber, Duration::ZERO));
        drop(gate);

        assert!(is_readable(&subscriber, PATIENCE));
        let Frame { buffer, number, missed, timestamp, metadata, .. } =
            subscriber.receive(Wait::TRY).unwrap();
        assert_eq!((number, missed, timestamp, metadata), (0, 0, 77, vec![5; 256]));
        assert_eq!(download(&free, &buffer), [9; 3]);
        assert_fails(free.fill(&buffer, 1), InvalidArgument, &["read-only"]);
        assert!(is_readable(&subscriber, PATIENCE));
        assert_whole(&free, &subscriber.receive(Wait::TRY).unwrap());
        assert_fails(subscriber.receive(Wait::TRY), Busy, &["no frame"]);
    };
    in_own_process(check);
    on_simulator("jetson-orin", check);
}

#[test]
fn a_slot_comes_back_only_after_its_last_handle_and_its_last_reader() {
    in_own_process(|| {
        let ((_scratch, path, publisher), stream, reader) =
            (channel(2), gpu().stream(), gpu().stream());
        let (subscriber, kept) = (subscribe(path, Every), gpu().buffer::<u8>(Device, 4));
        (1..=2).for_each(|value| publish(&publisher, &stream, value));
        let part = subscriber.receive(PATIENCE).unwrap().buffer.slice(..4).unwrap();
        assert_fails(publisher.acquire(A_WHILE), Timeout, &["every slot"]);
        let gate = gpu().gate(&reader);
        reader.copy(&kept, &part).unwrap();
        drop(part);
        assert!(!is_readable(&publisher, A_WHILE));
        drop(gate);
        assert!(is_readable(&publisher, PATIENCE));
        publish(&publisher, &stream, 3);
        assert_eq!(download(&stream, &kept), [1, 0, 0, 0]);

        // The frame that it holds stays its own, and the one that it was offered comes back.
        let held = subscriber.receive(PATIENCE).unwrap();
        drop(subscriber);
        (4..9).for_each(|value| publish(&publisher, &stream, value));
        assert_eq!(publisher.subscribers().unwrap(), 0);
        assert_whole(&stream, &held);
    });
}

#[test]
fn a_published_slot_can_be_read_but_not_written_until_it_is_acquired_again() {
    let ((_scratch, _, publisher), stream) = (channel(2), gpu().stream());
    let slot = publisher.acquire(Wait::TRY).unwrap();
    let buffer = slot.buffer().clone();
    stream.fill(&buffer, 4).unwrap();
    slot.publish(0, 0, &[]).unwrap();
    assert_fails(stream.fill(&buffer, 5), Busy, &["published", "acquire"]);
    assert_eq!(download(&stream, &buffer)[0], 4);
    let _both = [(); 2].map(|()| publisher.acquire(PATIENCE).unwrap());
    stream.fill(&buffer, 5).unwrap();
}

#[test]
fn those_who_take_the_latest_count_what_they_miss_and_never_hold_the_publisher_back() {
    let ((_scratch, path, publisher), stream) = (channel(4), gpu().stream());
    let [idle, greedy, prompt] = [(); 3].map(|()| subscribe(&path, Latest));
    let mut held = Vec::new();
    for value in 0..20 {
        publish(&publisher, &stream, value);
        held.extend(greedy.receive(if value < 2 { PATIENCE } else { A_WHILE / 4 }));
    }
    assert_eq!(held.len(), 2);
    held.drain(..).for_each(|frame| assert_whole(&stream, &frame));
    publish(&publisher, &stream, 20);
    let mut counted = 0;
    while counted < 21 {
        let frame = prompt.receive(PATIENCE).unwrap();
        counted += 1 + frame.missed;
        assert_eq!((frame.number + 1, frame.timestamp + 1), (counted, counted));
    }
    publisher.close(PATIENCE).unwrap();
    let last = idle.receive(Wait::TRY).unwrap();
    assert_eq!((last.number, last.missed), (20, 20));
    assert_whole(&stream, &last);
    assert_fails(idle.receive(PATIENCE), Closed, &["closed"]);
}

#[test]
fn those_who_take_the_latest_leave_room_for_one_who_keeps_each_frame_until_the_next() {
    let ((_scratch, path, publisher), stream) = (channel(4), gpu().stream());
    let [greedy, steady] = [Latest, Every].map(|delivery| subscribe(&path, delivery));
    let (mut held, mut last) = (Vec::new(), None);
    for value in 0..10 {
        publish(&publisher, &stream, value);
        last = Some(steady.receive(PATIENCE).unwrap());
        held.extend(greedy.receive(Wait::TRY));
    }
    assert_eq!((held.len(), last.unwrap().number), (2, 9));
}

#[test]
fn a_path_is_free_once_its_publisher_is_dropped_and_a_subscriber_need_not_wait_to_join() {
    let ((_scratch, path, first), stream) = (channel(2), gpu().stream());
    let (subscriber, slot) = (subscribe(&path, Every), first.acquire(Wait::TRY).unwrap());
    let gate = gpu().gate(&stream);
    stream.fill(slot.buffer(), 0).unwrap();
    slot.publish(SIZE, 0, &[]).unwrap();
    drop(first);
    let try_to_join = || Subscriber::connect(&gpu().context, &path, Every, Wait::TRY);
    assert_fails(try_to_join(), Busy, &["no publisher"]);
    // Mapping new memory may wait for running kernels, so another kind of listener takes the path.
    let successor = std::os::unix::net::UnixListener::bind(&path).unwrap();
    drop(gate);
    assert_whole(&stream, &subscriber.receive(PATIENCE).unwrap());
    assert_fails(subscriber.receive(PATIENCE), Closed, &[]);
    assert!(path.exists());
    drop(successor);
    let _third = Publisher::new(&gpu().context, &path, PublisherOptions::new(8)).unwrap();
    assert!((0..10).filter(|_| try_to_join().is_ok()).count() >= 8);
}

#[test]
fn a_static_destructor_can_close_a_channel_and_loses_no_frame() {
    static ENDS: Mutex<Option<(Scratch, Publisher, Subscriber)>> = Mutex::new(None);
    extern "C" fn destructor() {
        let (_scratch, publisher, subscriber) = ENDS.lock().unwrap().take().unwrap();
        let stream = gpu().stream();
        gpu().spin(&stream, A_WHILE);
        publish(&publisher, &stream, 5);
        publisher.close(PATIENCE).unwrap();
        assert_whole(&stream, &subscriber.receive(PATIENCE).unwrap());
        assert_fails(subscriber.receive(PATIENCE), Closed, &[]);
    }
    in_own_process(|| {
        between_the_exit_handlers(destructor);
        let (scratch, path, publisher) = channel(2);
        *ENDS.lock().unwrap() = Some((scratch, publisher, subscribe(path, Every)));
    });
}

#[test]
fn subscribers_drain_a_closed_channel_and_a_new_publisher_takes_the_path() {
    let ((_scratch, path, publisher), stream) = (channel(4), gpu().stream());
    let new = || Publisher::new(&gpu().context, &path, PublisherOptions::new(8));
    assert_fails(new(), Busy, &["channel belongs to a process that is alive"]);
    assert_fails(publisher.wait_for_subscribers(1, A_WHILE), Timeout, &["too few"]);
    let (subscriber, late) = (subscribe(&path, Every), publisher.acquire(Wait::TRY).unwrap());
    publisher.wait_for_subscribers(1, Wait::TRY).unwrap();
    (0..3).for_each(|value| publish(&publisher, &stream, value));
    publisher.close(PATIENCE).unwrap();
    assert_fails(late.publish(0, 0, &[]), Closed, &[]);
    assert_fails(publisher.acquire(PATIENCE), Closed, &[]);
    assert!(is_readable(&publisher, Duration::ZERO) && !path.exists());
    assert_fails(
        Subscriber::connect(&gpu().context, &path, Every, A_WHILE),
        Timeout,
        &["no publisher"],
    );
    drop(publisher);

    let frames = [(); 3].map(|()| subscriber.receive(Wait::TRY).unwrap());
    assert_fails(subscriber.receive(PATIENCE), Closed, &[]);
    let (successor, again) = (new().unwrap(), subscribe(&path, Every));
    drop((subscriber, successor));
    assert_fails(again.receive(PATIENCE), Closed, &[]);
    frames.iter().for_each(|frame| assert_whole(&stream, frame));
}

#[test]
fn many_threads_publish_and_receive_beside_other_work() {
    const EACH: u32 = 40;
    let (_scratch, path, publisher) = channel(5);
    let subscribers = [Every, Every, Latest].map(|delivery| subscribe(&path, delivery));
    let receive = |subscriber: &Subscriber| {
        let (stream, other) = (gpu().stream(), gpu().stream());
        let frames = std::iter::from_fn(|| subscriber.receive(PATIENCE).ok());
        let check = |frame: Frame| {
            let (words, sums) =
                (frame.buffer.cast().unwrap(), gpu().buffer::<u32>(Device, SIZE / 4));
            gpu().add(&stream, &words, &sums, 1).unwrap();
            let direct = other.download_async(vec![0; SIZE / 4], &words);
            let value = frame.timestamp as u32;
            drop((frame, words));
            assert!(download(&other, &sums) == vec![value + 1; SIZE / 4]);
            assert!(block_on(direct).unwrap() == vec![value; SIZE / 4]);
        };
        frames.map(check).count() as u32
    };
    std::thread::scope(|threads| {
        let receivers =
            [0, 0, 1, 2].map(|which| &subscribers[which]).map(|one| threads.spawn(|| receive(one)));
        let publisher = &publisher;
        let send = |first| {
            move || {
                (first..first + EACH).for_each(|value| publish(publisher, &gpu().stream(), value))
            }
        };
        let senders = [0, 100, 200].map(|first| threads.spawn(send(first)));
        senders.into_iter().for_each(|sender| sender.join().unwrap());
        publisher.close(PATIENCE).unwrap();
        let [one, same, other, latest] = receivers.map(|receiver| receiver.join().unwrap());
        assert!(one + same == 3 * EACH && other == 3 * EACH && latest > 0);
    });
}

#[test]
fn a_frame_is_published_after_the_work_on_its_deleted_tensor() {
    in_own_process(|| {
        let ((_scratch, path, publisher), theirs) = (channel(2), gpu().stream());
        let (subscriber, slot) = (subscribe(path, Every), publisher.acquire(PATIENCE).unwrap());
        let (words, raw_stream) = (slot.buffer().cast::<u32>().unwrap(), theirs.as_raw());
        let tensor = export_whole(&theirs, &words);
        gpu().spin(&theirs, 2 * A_WHILE);
        let fill = || ok!(cuMemsetD32Async(words.as_raw(), 7, words.len(), raw_stream));
        gpu().context.with_current(fill).unwrap();
        delete(tensor);
        slot.publish(SIZE, 7, &[]).unwrap();
        assert_whole(&gpu().stream(), &subscriber.receive(PATIENCE).unwrap());
    });
}

#[test]
fn an_idle_channel_wakes_no_thread() {
    in_own_process(|| {
        let ((_scratch, path, publisher), stream) = (channel(2), gpu().stream());
        let subscriber = subscribe(path, Every);
        publish(&publisher, &stream, 1);
        assert_whole(&stream, &subscriber.receive(PATIENCE).unwrap());
        let waiting = std::thread::Builder::new().name("curail-test".into());
        let waiting = waiting.spawn(move || subscriber.receive(Wait::FOREVER)).unwrap();
        let switches = || {
            let tasks =
                std::fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
            let states = tasks.map(|task| std::fs::read_to_string(task.join("status")).unwrap());
            let ours = states.filter(|status| {
                ["channel", "monitor", "reaper", "test"]
                    .iter()
                    .any(|name| status.starts_with(&format!("Name:\tcurail-{name}")))
            });
            ours.map(|status| status[status.find("voluntary").unwrap()..].to_owned())
                .collect::<Vec<_>>()
        };
        eventually("a second passes without a switch", || {
            let before = switches();
            std::thread::sleep(Duration::from_secs(1));
            before.len() >= 3 && before == switches()
        });
        drop(publisher);
        assert_fails(waiting.join().unwrap(), Closed, &[]);
    });
}

#[test]
fn a_frame_whose_work_faults_is_never_delivered() {
    on_simulator("discrete", || {
        let ((_scratch, path, publisher), stream) = (channel(2), gpu().stream());
        let (subscriber, slot) = (subscribe(path, Every), publisher.acquire(Wait::TRY).unwrap());
        let gate = gpu().gate(&stream);
        let writes = [curail::Arg::indirect(Use::write(slot.buffer()))];
        // SAFETY: the kernel faults, and touches nothing.
        unsafe { stream.launch(gpu().kernel("fault"), one_thread(), &writes) }.unwrap();
        slot.publish(SIZE, 0, &[]).unwrap();
        drop(gate);
        assert_fails(subscriber.receive(PATIENCE), Io, &["work on the GPU has failed"]);
        assert_fails(publisher.acquire(PATIENCE), Fatal, &[]);
        assert_fails(publisher.close(PATIENCE), Fatal, &[]);
    });
}

#[test]
fn bad_options_paths_and_frames_are_refused() {
    let ((scratch, _, publisher), stream) = (channel(2), gpu().stream());
    let new = |path: &Path, options| Publisher::new(&gpu().context, path, options);
    let (free, plain) = (scratch.0.join("free"), PublisherOptions::new(8));
    for slots in [0, 1, 65] {
        assert_fails(new(&free, plain.slots(slots)), InvalidArgument, &["from 2 to 64"]);
    }
    assert_fails(new(&free, plain.permissions(666)), InvalidArgument, &["such as 0o600"]);
    assert_fails(new(&scratch.0.join("x".repeat(108)), plain), InvalidArgument, &["107 bytes"]);
    assert_fails(new(&scratch.0.join("no/folder"), plain), Io, &["no/folder"]);
    assert_fails(new(&scratch.write("file", b"kept"), plain), Io, &["not a socket"]);
    assert_eq!(std::fs::read(scratch.0.join("file")).unwrap(), b"kept");

    let slot = || publisher.acquire(Wait::TRY).unwrap();
    assert_fails(slot().publish(SIZE + 1, 0, &[]), InvalidArgument, &["do not fit"]);
    assert_fails(slot().publish(1, 0, &[0; 257]), InvalidArgument, &["257", "256"]);
    let open = slot();
    // SAFETY: nothing is queued on the raw stream.
    let in_scope =
        unsafe { stream.scope(&[Use::write(&open.buffer().clone())], |_| open.publish(1, 0, &[])) };
    assert_fails(in_scope.unwrap(), Busy, &["open scope"]);
    drop([slot(), slot()]);
}
