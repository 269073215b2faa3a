//! Channels of frames between processes, on Linux.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};

use self::curail_delivery::*;
use super::arguments::{self, array, decode, give, give_info, read_options, reserved};
use super::buffer::{BUFFERS, curail_buffer};
use super::context::{CONTEXTS, curail_context};
use super::guard::{destroy, guard};
use super::status::curail_status;
use super::table::{Kind, Lent, Table};
use super::wait::timeout;
use crate::base::sync::Mutex;
use crate::share::mailbox::MOST_METADATA;
use crate::{
    Buffer, Delivery, Error, ErrorKind, Frame, Publisher, PublisherOptions, PublisherSlot, Result,
    Subscriber,
};

/// The most bytes of metadata that a frame can have.
pub const CURAIL_MOST_METADATA: usize = 256;
const _: () = assert!(CURAIL_MOST_METADATA == MOST_METADATA);

/// Gives frames in device memory to subscribers in other processes, with no copy and no event to place.
pub struct curail_publisher;

/// Gets frames from a publisher in another process on the same GPU.
pub struct curail_subscriber;

/// A slot that has been acquired, and the handle by which C knows it.
type AcquiredSlot = (PublisherSlot, Lent<curail_buffer, Buffer>);

pub(super) static PUBLISHERS: Table<curail_publisher, (Publisher, Mutex<Vec<AcquiredSlot>>)> =
    Table::new(Kind::Publisher);
pub(super) static SUBSCRIBERS: Table<curail_subscriber, Subscriber> = Table::new(Kind::Subscriber);

/// How to make a publisher.
#[repr(C)]
pub struct curail_publisher_options {
    /// Set this to the struct's `sizeof`.
    pub struct_size: usize,
    /// From 2 to 64; 4 by default. The subscribers that take the latest frame can together hold all but
    /// two of the slots, or one slot if there are only two. So add a slot for each frame that they keep
    /// at once.
    pub slots: usize,
    /// The permissions of the socket. By default only this user is admitted; 0660 admits the socket's
    /// group too, and 0666 every user. Another user's subscriber must name this user, with
    /// `curail_subscriber_connect_to_user`. Whoever is admitted can read all of the slots, and could map
    /// them for writing.
    pub permissions: u32,
    /// Zero.
    pub reserved: u32,
}

/// Which frames a subscriber gets.
#[repr(u32)]
#[derive(Clone, Copy)]
pub enum curail_delivery {
    /// All of them, in order. When it falls behind by the whole ring, the publisher waits.
    CURAIL_DELIVER_EVERY = 0,
    /// The newest. It never holds the publisher back, and is told how many it has missed.
    CURAIL_DELIVER_LATEST = 1,
}

/// A frame that a subscriber has received.
#[repr(C)]
pub struct curail_frame {
    /// Set this to the struct's `sizeof`.
    pub struct_size: usize,
    /// Its bytes, which are whole and can only be read. Destroy it at any time: the slot goes back when
    /// the work on it is over. It stays valid after the subscriber or the publisher has gone.
    pub buffer: *mut curail_buffer,
    /// The number of bytes.
    pub size: usize,
    /// How many frames the publisher had published before it.
    pub number: u64,
    /// How many of those came after the last that this subscriber got.
    pub missed: u64,
    /// As the publisher gave it.
    pub timestamp: u64,
    /// How many bytes of `metadata` the publisher gave.
    pub metadata_size: usize,
    /// Those bytes, and then zeros.
    pub metadata: [u8; CURAIL_MOST_METADATA],
}

/// Makes a ring of slots of `slot_size` bytes, and listens at the socket `path`. It takes the path over
/// from a publisher that has died. Blocks as `curail_buffer_create` does.
///
/// Gives `CURAIL_ERROR_BUSY` if a live process has the path, and `CURAIL_ERROR_UNSUPPORTED` if the
/// device cannot export its memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_publisher_create(
    context: *mut curail_context,
    path: *const c_char,
    slot_size: usize,
    options: *const curail_publisher_options,
    publisher: Option<&mut MaybeUninit<*mut curail_publisher>>,
) -> curail_status {
    guard("create a publisher", |_| {
        let (context, mut chosen) = (CONTEXTS.get(context)?, PublisherOptions::new(slot_size));
        // SAFETY: the path is a C string, and the options are plain data of the size that they say.
        let (path, given) = unsafe { (arguments::path(path)?, read_options(options)?) };
        reserved(given.reserved, "the options")?;
        if given.slots != 0 {
            chosen = chosen.slots(given.slots);
        }
        if given.permissions != 0 {
            chosen = chosen.permissions(given.permissions);
        }
        give(publisher, || {
            Ok(PUBLISHERS.insert((Publisher::new(&context, path, chosen)?, Mutex::default())))
        })
    })
}

/// Takes no more frames, and blocks until the work on those that were published is over. It does not
/// wait for the subscribers, who can drain the channel even after this process has ended. You must still
/// destroy the handle.
#[unsafe(no_mangle)]
pub extern "C" fn curail_publisher_close(
    publisher: *mut curail_publisher,
    timeout_ns: u64,
) -> curail_status {
    guard("close the publisher", |_| PUBLISHERS.get(publisher)?.0.close(timeout(timeout_ns)))
}

/// Releases the handle, cancels the slots that are acquired, frees the path and closes the channel, without
/// blocking. The frames that have been published are still delivered: if the process exits, the exit waits
/// up to five seconds for their work.
///
/// A process that exits without closing or destroying its publisher looks to the subscribers as if it had
/// crashed.
#[unsafe(no_mangle)]
pub extern "C" fn curail_publisher_destroy(publisher: *mut curail_publisher) -> curail_status {
    destroy("destroy the publisher", &PUBLISHERS, publisher)
}

/// How many subscribers there are now.
#[unsafe(no_mangle)]
pub extern "C" fn curail_publisher_count_subscribers(
    publisher: *mut curail_publisher,
    count: Option<&mut MaybeUninit<usize>>,
) -> curail_status {
    guard("count the subscribers", |_| give(count, || PUBLISHERS.get(publisher)?.0.subscribers()))
}

/// Blocks until there are at least `count` subscribers. Each gets the frames that are published after it
/// has come.
#[unsafe(no_mangle)]
pub extern "C" fn curail_publisher_wait_for_subscribers(
    publisher: *mut curail_publisher,
    count: usize,
    timeout_ns: u64,
) -> curail_status {
    guard("wait for subscribers", |_| {
        PUBLISHERS.get(publisher)?.0.wait_for_subscribers(count, timeout(timeout_ns))
    })
}

/// A file descriptor that is readable while `curail_publisher_acquire` would not have to wait. Only poll
/// it: it stays the publisher's.
#[unsafe(no_mangle)]
pub extern "C" fn curail_publisher_get_descriptor(
    publisher: *mut curail_publisher,
    descriptor: Option<&mut MaybeUninit<c_int>>,
) -> curail_status {
    guard("get the descriptor", |_| {
        give(descriptor, || Ok(PUBLISHERS.get(publisher)?.0.as_fd().as_raw_fd()))
    })
}

/// Blocks until there is a slot that no subscriber has, and lends its buffer, with an earlier frame
/// still in it. The handle lasts until the slot is published or cancelled, and is not yours to destroy.
#[unsafe(no_mangle)]
pub extern "C" fn curail_publisher_acquire(
    publisher: *mut curail_publisher,
    timeout_ns: u64,
    slot: Option<&mut MaybeUninit<*mut curail_buffer>>,
) -> curail_status {
    guard("acquire a slot", |_| {
        let (publisher, acquired) = &*PUBLISHERS.get(publisher)?;
        give(slot, || {
            let slot = publisher.acquire(timeout(timeout_ns))?;
            let lent = BUFFERS.lend(slot.buffer().clone());
            let handle = lent.handle();
            acquired.lock().push((slot, lent));
            Ok(handle)
        })
    })
}

fn take(acquired: &Mutex<Vec<AcquiredSlot>>, slot: *mut curail_buffer) -> Result<AcquiredSlot> {
    let mut acquired = acquired.lock();
    let index = acquired.iter().position(|(_, lent)| lent.handle() == slot).ok_or_else(|| {
        Error::new(
            ErrorKind::InvalidHandle,
            "the buffer is not a slot that is acquired from this publisher",
        )
    })?;
    Ok(acquired.swap_remove(index))
}

/// Publishes the first `size` bytes of a slot, with a timestamp of any meaning and up to
/// `CURAIL_MOST_METADATA` bytes of `metadata`. After a failure the slot is still yours.
///
/// Does not block: subscribers get the frame when the work that has been queued on the buffer is over,
/// and after the frames that were published before it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_publisher_publish(
    publisher: *mut curail_publisher,
    slot: *mut curail_buffer,
    size: usize,
    timestamp: u64,
    metadata: *const c_void,
    metadata_size: usize,
) -> curail_status {
    guard("publish", |_| {
        let (_, acquired) = &*PUBLISHERS.get(publisher)?;
        // SAFETY: the caller passes that many bytes.
        let metadata = unsafe { array(metadata.cast(), metadata_size, "the metadata") }?;
        let (mut slot, lent) = take(acquired, slot)?;
        let published = slot.publish_or_keep(size, timestamp, metadata);
        published.inspect_err(|_| acquired.lock().push((slot, lent)))
    })
}

/// Gives a slot back without publishing it.
#[unsafe(no_mangle)]
pub extern "C" fn curail_publisher_cancel(
    publisher: *mut curail_publisher,
    slot: *mut curail_buffer,
) -> curail_status {
    guard("cancel the slot", |_| take(&PUBLISHERS.get(publisher)?.1, slot).map(drop))
}

/// Joins the channel at `path`, and gets the frames that are published from then on. Blocks until a
/// publisher is there and has answered. `CURAIL_TRY` still gives one that is there a tenth of a second.
///
/// The publisher must run as this process's user or as root. Otherwise, anyone who could create the path
/// could feed this process frames.
///
/// Gives `CURAIL_ERROR_IO` if the publisher is another user's or does not admit this one,
/// `CURAIL_ERROR_UNSUPPORTED` if it has another version of the protocol, and `CURAIL_ERROR_WRONG_CONTEXT`
/// if it is on another GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_subscriber_connect(
    context: *mut curail_context,
    path: *const c_char,
    delivery: MaybeUninit<curail_delivery>,
    timeout_ns: u64,
    subscriber: Option<&mut MaybeUninit<*mut curail_subscriber>>,
) -> curail_status {
    let user = rustix::process::geteuid().as_raw();
    // SAFETY: the caller's promise.
    unsafe {
        curail_subscriber_connect_to_user(context, path, user, delivery, timeout_ns, subscriber)
    }
}

/// As `curail_subscriber_connect`, but the publisher must run as the user with the id `user`, or as root.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_subscriber_connect_to_user(
    context: *mut curail_context,
    path: *const c_char,
    user: u32,
    delivery: MaybeUninit<curail_delivery>,
    timeout_ns: u64,
    subscriber: Option<&mut MaybeUninit<*mut curail_subscriber>>,
) -> curail_status {
    let deliveries =
        [(CURAIL_DELIVER_EVERY, Delivery::Every), (CURAIL_DELIVER_LATEST, Delivery::Latest)];
    guard("subscribe", |_| {
        let (context, delivery) =
            (CONTEXTS.get(context)?, decode(delivery, &deliveries, "curail_delivery")?);
        // SAFETY: the caller passes a C string.
        let path = unsafe { arguments::path(path) }?;
        give(subscriber, || {
            Ok(SUBSCRIBERS.insert(Subscriber::connect_to_user(
                &context,
                path,
                user,
                delivery,
                timeout(timeout_ns),
            )?))
        })
    })
}

/// Leaves the channel. The frames that have been received stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn curail_subscriber_destroy(subscriber: *mut curail_subscriber) -> curail_status {
    destroy("destroy the subscriber", &SUBSCRIBERS, subscriber)
}

/// A file descriptor that is readable while there is a frame or the channel has ended, and now and then
/// without cause. Only poll it, and then receive with `CURAIL_TRY`: it stays the subscriber's.
#[unsafe(no_mangle)]
pub extern "C" fn curail_subscriber_get_descriptor(
    subscriber: *mut curail_subscriber,
    descriptor: Option<&mut MaybeUninit<c_int>>,
) -> curail_status {
    guard("get the descriptor", |_| {
        give(descriptor, || Ok(SUBSCRIBERS.get(subscriber)?.as_fd().as_raw_fd()))
    })
}

/// Blocks until there is a frame.
///
/// Once the frames that were published have been drained, it gives `CURAIL_ERROR_CLOSED` if the publisher
/// has closed the channel, and `CURAIL_ERROR_IO` if it has died or its GPU work failed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_subscriber_receive(
    subscriber: *mut curail_subscriber,
    timeout_ns: u64,
    frame: *mut curail_frame,
) -> curail_status {
    let receive = || {
        let Frame { buffer, number, missed, timestamp, metadata: given } =
            SUBSCRIBERS.get(subscriber)?.receive(timeout(timeout_ns))?;
        let (size, metadata_size, mut metadata) = (buffer.len(), given.len(), [0; MOST_METADATA]);
        metadata[..metadata_size].copy_from_slice(&given);
        let buffer = BUFFERS.insert(buffer);
        Ok(curail_frame {
            struct_size: 0,
            buffer,
            size,
            number,
            missed,
            timestamp,
            metadata_size,
            metadata,
        })
    };
    // SAFETY: the struct is as large as it says.
    guard("receive a frame", |_| unsafe { give_info(frame, receive) })
}
