//! Who is admitted, and peers that do not keep to the protocol.

use std::fs::File;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::os::unix::net::UnixListener;

use curail::Delivery::Every;
use curail::ErrorKind::{Busy, Io, Timeout, Unsupported};
use curail::MemoryKind::Device;
use curail::{Buffer, BufferOptions};
use curail_testing::order::A_WHILE;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::net::*;

use super::*;

const MAGIC: u64 = u64::from_le_bytes(*b"curail\0\0");
/// Two words, and then five words and the metadata for each of 64 slots.
const MAILBOX_SIZE: usize = 16 + 64 * (40 + 256);

fn new_socket() -> OwnedFd {
    socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap()
}

fn say(socket: &OwnedFd, words: &[u64], descriptors: &[BorrowedFd]) {
    let mut room = [MaybeUninit::uninit(); 256];
    let mut control = SendAncillaryBuffer::new(&mut room);
    assert!(descriptors.is_empty() || control.push(SendAncillaryMessage::ScmRights(descriptors)));
    sendmsg(
        socket,
        &[IoSlice::new(bytemuck::cast_slice(words))],
        &mut control,
        SendFlags::NOSIGNAL,
    )
    .unwrap();
}

/// The words of a message, and its first descriptor.
fn hear(socket: &OwnedFd) -> (Vec<u64>, Option<File>) {
    let (mut words, mut room) = (vec![0u64; 8], [MaybeUninit::uninit(); 256]);
    let mut control = RecvAncillaryBuffer::new(&mut room);
    let bytes = IoSliceMut::new(bytemuck::cast_slice_mut(&mut words));
    let size = recvmsg(socket, &mut [bytes], &mut control, RecvFlags::CMSG_CLOEXEC).unwrap().bytes;
    words.truncate(size / 8);
    let first = control.drain().find_map(|part| match part {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    (words, first.map(File::from))
}

fn greet(path: &Path, words: &[u64]) -> OwnedFd {
    let socket = new_socket();
    connect(&socket, &SocketAddrUnix::new(path).unwrap()).unwrap();
    if !words.is_empty() {
        say(&socket, words, &[]);
    }
    socket
}

#[test]
fn a_subscriber_that_talks_nonsense_harms_no_other() {
    let ((_scratch, path, publisher), stream) = (channel(3), gpu().stream());
    let _silent = greet(&path, &[]);
    for hello in [&[MAGIC, 2, 0][..], &[MAGIC, 1, 7], &[1], &[9; 40]] {
        let (answer, mailbox) = hear(&greet(&path, hello));
        assert!(answer == [MAGIC, 1, 2] && mailbox.is_none());
    }
    let (liar, honest) = (greet(&path, &[MAGIC, 1, 1]), subscribe(&path, Every));
    let mailbox = hear(&liar).1.unwrap();
    assert!(mailbox.set_len(0).is_err());
    for value in 0..30 {
        mailbox.write_all_at(&pattern(MAILBOX_SIZE - 16, value.into()), 16).unwrap();
        say(&liar, &[value.into(); 9], &[mailbox.as_fd()]);
        publish(&publisher, &stream, value);
        assert_whole(&stream, &honest.receive(PATIENCE).unwrap());
    }
}

/// Connects to a publisher that gives this answer, with a mailbox of these words and seals, and one slot.
fn against(answer: &[u64], words: &[u64], seals: SealFlags) -> curail::Result<Frame> {
    let (scratch, listener) = (Scratch::new(), new_socket());
    let path = scratch.0.join("channel");
    bind(&listener, &SocketAddrUnix::new(&path).unwrap())
        .and_then(|()| listen(&listener, 1))
        .unwrap();
    let mailbox =
        File::from(rustix::fs::memfd_create("mailbox", MemfdFlags::ALLOW_SEALING).unwrap());
    mailbox.set_len(MAILBOX_SIZE as u64).unwrap();
    mailbox.write_all_at(bytemuck::cast_slice(words), 16).unwrap();
    rustix::fs::fcntl_add_seals(&mailbox, seals).unwrap();
    let slot =
        Buffer::<u8>::new(&gpu().context, BufferOptions::from(Device).shareable(true), 8).unwrap();
    std::thread::scope(|threads| {
        let publisher = threads.spawn(|| {
            let socket = accept(&listener).unwrap();
            assert_eq!(hear(&socket).0, [MAGIC, 1, 0]);
            say(&socket, answer, &[mailbox.as_fd(), slot.export().unwrap().as_fd()]);
            socket
        });
        let subscriber = Subscriber::connect(&gpu().context, &path, Every, PATIENCE);
        let _open = publisher.join().unwrap();
        subscriber?.receive(A_WHILE)
    })
}

#[test]
fn a_publisher_that_talks_nonsense_or_another_version_gives_an_error() {
    let (welcome, sealed) = ([MAGIC, 1, 0, 8, 0], SealFlags::SHRINK);
    assert_eq!(against(&welcome, &[1, 0, 8, 5, 256], sealed).unwrap().timestamp, 5);
    assert_fails(
        against(&[MAGIC, 2, 0, 8, 0], &[], sealed),
        Unsupported,
        &["version 2", "version 1"],
    );
    assert_fails(against(&welcome[..4], &[], sealed), Io, &["protocol"]);
    assert_fails(against(&welcome, &[], SealFlags::GROW), Io, &["not sealed"]);
    assert_fails(against(&welcome, &[1, 0, 9, 0, 0], sealed), Io, &["larger than its slot"]);
    assert_fails(against(&welcome, &[1, 0, 8, 0, 257], sealed), Io, &["too much metadata"]);
    assert_fails(
        against(&[MAGIC, 1, 0, 8, u64::MAX], &[1, u64::MAX, 8], sealed),
        Io,
        &["out of order"],
    );
    assert_fails(against(&welcome, &[3, 0, 8], sealed), Timeout, &[]);
    assert!(against(&[MAGIC, 1, 0, 1 << 30, 0], &[1, 0, 1 << 30], sealed).is_err());
}

#[test]
fn another_programs_socket_is_left_alone() {
    let scratch = Scratch::new();
    let path = scratch.0.join("theirs");
    let _theirs = UnixListener::bind(&path).unwrap();
    assert_fails(Publisher::new(&gpu().context, &path, PublisherOptions::new(8)), Busy, &["alive"]);
    assert_fails(
        Subscriber::connect(&gpu().context, &path, Every, PATIENCE),
        Io,
        &["another program"],
    );
}

#[test]
fn another_user_is_admitted_only_if_the_publisher_allows_it() {
    const NOBODY: libc::c_long = 65534;
    if !rustix::process::geteuid().is_root() {
        return skip("only root can play another user");
    }
    let (scratch, own_path, _own) = channel(2);
    let (open_path, context) = (scratch.0.join("open"), &gpu().context);
    let _open =
        Publisher::new(context, &open_path, PublisherOptions::new(8).permissions(0o666)).unwrap();
    let as_nobody = |body: &(dyn Fn() + Sync)| {
        raw::on_another_thread(|| {
            // SAFETY: the call takes integers. Unlike the C library's, it changes this thread alone.
            assert_eq!(unsafe { libc::syscall(libc::SYS_setresuid, -1, NOBODY, -1) }, 0);
            body();
        })
    };
    let is_refused =
        |words| assert_fails(Subscriber::connect(context, &own_path, Every, PATIENCE), Io, words);
    as_nobody(&|| is_refused(&["no permission"]));
    std::fs::set_permissions(&own_path, PermissionsExt::from_mode(0o666)).unwrap();
    as_nobody(&|| is_refused(&["only its own user"]));
    as_nobody(&|| assert_eq!(hear(&greet(&open_path, &[MAGIC, 1, 0])).0[2], 0));
}

#[test]
fn another_users_publisher_is_refused_unless_the_subscriber_names_that_user() {
    const OTHER: u32 = 65533;
    if !rustix::process::geteuid().is_root() {
        return skip("only root can play another user");
    }
    let (scratch, context) = (Scratch::new(), &gpu().context);
    let path = scratch.0.join("channel");
    std::fs::set_permissions(&scratch.0, PermissionsExt::from_mode(0o777)).unwrap();
    let mut publisher = None;
    raw::on_another_thread(|| {
        // SAFETY: the call takes integers. Unlike the C library's, it changes this thread alone.
        assert_eq!(unsafe { libc::syscall(libc::SYS_setresuid, -1, OTHER, -1) }, 0);
        let options = PublisherOptions::new(8).permissions(0o666);
        publisher = Some(Publisher::new(context, &path, options).unwrap());
    });
    assert_fails(
        Subscriber::connect(context, &path, Every, PATIENCE),
        Io,
        &["user 65533", "connect_to_user"],
    );
    assert_fails(
        Subscriber::connect_to_user(context, &path, OTHER - 1, Every, PATIENCE),
        Io,
        &["user 65533"],
    );
    let _subscriber = Subscriber::connect_to_user(context, &path, OTHER, Every, PATIENCE).unwrap();
    assert_eq!(publisher.unwrap().subscribers().unwrap(), 1);
}

#[test]
fn the_socket_has_its_permissions_from_the_moment_that_it_appears() {
    use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

    let (scratch, watcher) = (Scratch::new(), inotify::init(CreateFlags::NONBLOCK).unwrap());
    inotify::add_watch(
        &watcher,
        &scratch.0,
        WatchFlags::CREATE | WatchFlags::ATTRIB | WatchFlags::MOVED_TO,
    )
    .unwrap();
    let (path, options) = (scratch.0.join("channel"), PublisherOptions::new(8).permissions(0o666));
    let _publisher = Publisher::new(&gpu().context, &path, options).unwrap();

    let mut room = [MaybeUninit::uninit(); 1024];
    let (mut reader, mut changes) = (inotify::Reader::new(&watcher, &mut room), Vec::new());
    while let Ok(event) = reader.next() {
        changes.extend((event.file_name() == Some(c"channel")).then(|| event.events()));
    }
    assert_eq!(changes, [ReadFlags::MOVED_TO]);
    assert_eq!(std::fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o666);
    assert_eq!(std::fs::read_dir(&scratch.0).unwrap().count(), 1);
}
