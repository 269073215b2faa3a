//! Peers that exit or fork.

use std::time::Duration;

use curail::Delivery::Every;
use curail::ErrorKind::{Closed, Io};

use super::*;

/// The peer that plays `how` publishes two frames and then ends.
fn publish_and_end(how: &str, path: &str) {
    let stream = gpu().stream();
    let publisher = Publisher::new(&gpu().context, path, PublisherOptions::new(SIZE)).unwrap();
    publisher.wait_for_subscribers(1, PATIENCE).unwrap();
    publish(&publisher, &stream, 0);
    gpu().spin(&stream, Duration::from_millis(50));
    publish(&publisher, &stream, 1);
    if how != "in-flight" {
        stream.synchronize(PATIENCE).unwrap();
    }
    if how != "undropped" {
        drop(publisher);
    }
    if how == "without-handlers" {
        // SAFETY: it only ends the process.
        unsafe { libc::_exit(0) };
    }
    std::process::exit(0);
}

#[test]
fn a_publisher_that_exits_loses_no_frame() {
    if let Some((how, path)) = role().as_deref().and_then(|role| role.split_once(' ')) {
        return publish_and_end(how, path);
    }
    let (scratch, stream) = (Scratch::new(), gpu().stream());
    for (how, ending) in
        [("waited", Closed), ("without-handlers", Closed), ("in-flight", Closed), ("undropped", Io)]
    {
        let path = scratch.0.join(how);
        let mut peer = Peer::start(&format!("{how} {}", path.display()), Stdio::null());
        let subscriber = subscribe(&path, Every);
        assert!(peer.0.wait().unwrap().success());
        for number in 0..2 {
            let frame =
                subscriber.receive(PATIENCE).unwrap_or_else(|error| panic!("{how}: {error}"));
            assert_eq!(frame.timestamp, number);
            assert_whole(&stream, &frame);
        }
        assert_fails(subscriber.receive(PATIENCE), ending, &[]);
    }
}

/// Forks a child that lives until standard input ends, and then waits to be killed.
fn fork_a_helper() {
    // SAFETY: the child makes only system calls.
    unsafe {
        if libc::fork() == 0 {
            libc::close(libc::STDERR_FILENO);
            libc::read(libc::STDIN_FILENO, [0u8].as_mut_ptr().cast(), 1);
            libc::_exit(0);
        }
    }
    eprintln!("forked");
    std::thread::sleep(PATIENCE);
}

#[test]
fn a_dead_subscribers_child_does_not_stall_the_publisher() {
    if let Some(path) = role() {
        let _subscriber = subscribe(path, Every);
        return fork_a_helper();
    }
    let ((_scratch, path, publisher), stream) = (channel(2), gpu().stream());
    let mut peer = Peer::start(path.to_str().unwrap(), Stdio::piped());
    let _keeps_the_child = peer.0.stdin.take();
    assert_eq!(peer.line(), "forked");
    peer.kill();
    (0..10).for_each(|value| publish(&publisher, &stream, value));
    assert_eq!(publisher.subscribers().unwrap(), 0);
}

#[test]
fn a_dead_publishers_child_keeps_neither_its_subscribers_nor_its_path() {
    let options = PublisherOptions::new(SIZE);
    if let Some(path) = role() {
        let publisher = Publisher::new(&gpu().context, path, options).unwrap();
        publisher.wait_for_subscribers(1, PATIENCE).unwrap();
        return fork_a_helper();
    }
    let scratch = Scratch::new();
    let path = scratch.0.join("channel");
    let mut peer = Peer::start(path.to_str().unwrap(), Stdio::piped());
    let (_keeps_the_child, subscriber) = (peer.0.stdin.take(), subscribe(&path, Every));
    assert_eq!(peer.line(), "forked");
    peer.kill();
    assert_fails(subscriber.receive(PATIENCE), Io, &["died"]);
    eventually("the path is free", || Publisher::new(&gpu().context, &path, options).is_ok());
}
