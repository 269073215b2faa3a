//! Peers that are killed and stopped at random points. `CURAIL_TEST_SEED` chooses other points.

use std::time::{Duration, Instant};

use curail::Delivery::{Every, Latest};
use curail::ErrorKind::{Io, Timeout};
use curail::{Wait, sys};

use super::*;

const ROUNDS: usize = 8;
const SLOTS: usize = 4;

fn random() -> Random {
    Random::new(std::env::var("CURAIL_TEST_SEED").map_or(1, |seed| seed.parse().unwrap()))
}

/// The process's descriptors, and its mappings of mailboxes.
fn holdings() -> (usize, usize) {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    (std::fs::read_dir("/proc/self/fd").unwrap().count(), maps.matches("curail-mailbox").count())
}

fn is_mapped(address: u64) -> bool {
    let kind = sys::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    let (mut attribute, mut memory_type) = (kind, 0u32);
    let mut value = (&raw mut memory_type).cast();
    // SAFETY: the attribute is an integer, and an unknown address leaves it zero.
    unsafe {
        sys::driver().unwrap().cuPointerGetAttributes(1, &mut attribute, &mut value, address)
    };
    memory_type != 0
}

/// Checks frames for ever, and keeps each until it has the next.
fn be_subscriber(role: &str) {
    let (delivery, path) = role.split_once(' ').unwrap();
    let (stream, subscriber) =
        (gpu().stream(), subscribe(path, if delivery == "every" { Every } else { Latest }));
    eprintln!("ready");
    let mut kept = None;
    loop {
        let frame = subscriber.receive(Wait::FOREVER).unwrap();
        assert!(delivery != "every" || frame.missed == 0);
        kept.replace(frame).iter().chain(&kept).for_each(|frame| assert_whole(&stream, frame));
    }
}

#[test]
fn subscribers_that_are_killed_or_stopped_cost_the_publisher_nothing_for_good() {
    if let Some(role) = role() {
        return be_subscriber(&role);
    }
    in_own_process(|| {
        let ((_scratch, path, publisher), stream, mut random) =
            (channel(SLOTS), gpu().stream(), random());
        let start = |delivery: &str| {
            let mut peer = Peer::start(&format!("{delivery} {}", path.display()), Stdio::null());
            assert_eq!(peer.line(), "ready");
            peer
        };
        let mut values = 0..;
        let mut send = |count| {
            values.by_ref().take(count).for_each(|value| publish(&publisher, &stream, value))
        };
        send(SLOTS);
        let (before, bystander, mut slowest) = (holdings(), start("every"), Duration::ZERO);
        for round in 0..ROUNDS {
            let victim = start(["every", "latest"][round % 2]);
            send(random.below(12));
            std::thread::sleep(Duration::from_micros(random.below(2000) as u64));
            if random.below(3) > 0 {
                victim.signal(libc::SIGSTOP);
                if round % 2 == 1 {
                    send(3 * SLOTS);
                }
                if random.below(2) == 0 {
                    victim.signal(libc::SIGCONT);
                    send(random.below(12));
                }
            }
            let killed = Instant::now();
            victim.signal(libc::SIGKILL);
            eventually("its slots are back", || publisher.subscribers().unwrap() == 1);
            slowest = slowest.max(killed.elapsed());
            victim.kill();
            send(2 * SLOTS);
        }
        bystander.kill();
        let _all = [(); SLOTS].map(|()| publisher.acquire(PATIENCE).unwrap());
        eventually("nothing has leaked", || holdings() == before);
        println!("measured: a killed subscriber's slots were back within {slowest:?}");
        assert!(slowest < Duration::from_secs(1));
    });
}

fn be_publisher(path: &str) {
    let options = PublisherOptions::new(SIZE).slots(SLOTS);
    let (stream, publisher) =
        (gpu().stream(), Publisher::new(&gpu().context, path, options).unwrap());
    publisher.wait_for_subscribers(1, PATIENCE).unwrap();
    (std::process::id()..u32::MAX).for_each(|value| publish(&publisher, &stream, value));
}

#[test]
fn publishers_that_are_killed_or_stopped_leave_whole_frames_and_their_path() {
    if let Some(path) = role() {
        return be_publisher(&path);
    }
    in_own_process(|| {
        let (scratch, stream, mut random) = (Scratch::new(), gpu().stream(), random());
        let (path, mut before) = (scratch.0.join("channel"), None);
        for round in 0..ROUNDS {
            let peer = Peer::start(path.to_str().unwrap(), Stdio::null());
            let subscriber = subscribe(&path, [Every, Latest][round % 2]);
            let (held, mut next) = (subscriber.receive(PATIENCE).unwrap(), None);
            let mut check = |frame: Frame| {
                assert_eq!(frame.number, next.unwrap_or(held.number + 1) + frame.missed);
                assert!(round % 2 == 1 || frame.missed == 0);
                next = Some(frame.number + 1);
                assert_whole(&stream, &frame);
            };
            (0..random.below(12)).for_each(|_| check(subscriber.receive(PATIENCE).unwrap()));
            std::thread::sleep(Duration::from_micros(random.below(2000) as u64));
            if random.below(2) == 0 {
                peer.signal(libc::SIGSTOP);
                let usurper = Publisher::new(&gpu().context, &path, PublisherOptions::new(8));
                assert_fails(usurper, curail::ErrorKind::Busy, &["alive"]);
                let silence = std::iter::repeat_with(|| {
                    subscriber.receive(Duration::from_millis(50)).map(&mut check)
                });
                assert_fails(silence.take(1000).find(Result::is_err).unwrap(), Timeout, &[]);
            }
            peer.kill();
            let end = std::iter::repeat_with(|| subscriber.receive(PATIENCE).map(&mut check))
                .find(Result::is_err);
            assert_fails(end.unwrap(), Io, &["has died"]);
            drop(subscriber);
            assert_whole(&stream, &held);

            let address = held.buffer.as_raw();
            drop(held);
            eventually("the slots are unmapped", || !is_mapped(address) && holdings().1 == 0);
            gpu().context.trim().unwrap();
            // The driver opens what it needs for sharing on first use.
            let before = *before.get_or_insert_with(holdings);
            eventually("nothing has leaked", || holdings() == before);
        }
    });
}
