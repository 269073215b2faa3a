//! The end of a channel that writes the frames.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use curail_order::{HoldId, Holder, Refusal, ToClaim};

use super::exit;
use super::listener::Listener;
use super::mailbox::{FrameHeader, MOST_METADATA, MOST_SLOTS};
use super::server::{ChannelState, QueuedFrame, Server, SharedChannel};
use crate::base::call::Call;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::label::{Label, labelled};
use crate::base::sync::Mutex;
use crate::base::wait::{Backoff, Wait};
use crate::base::{os, spawn, thread};
use crate::driver::memory_kind::MemoryKind;
use crate::objects::buffer::Buffer;
use crate::objects::context::Context;
use crate::objects::usage::Use;
use crate::operations::allocate::BufferOptions;
use crate::operations::capture::refuse_on_capturing_thread;
use crate::schedule::backend::{Fences, TRACKER};
use crate::schedule::deferred;

/// How often a caller looks at the frames' work, during the process's exit.
const BETWEEN_POLLS: Duration = Duration::from_micros(200);

/// How to make a [`Publisher`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct PublisherOptions {
    slot_size: usize,
    slots: usize,
    permissions: u32,
}

impl PublisherOptions {
    /// Options for four slots of `slot_size` bytes each, where a slot holds one frame. By default,
    /// only processes of the same user may subscribe.
    pub fn new(slot_size: usize) -> Self {
        Self { slot_size, slots: 4, permissions: 0o600 }
    }

    /// Sets the number of slots, from 2 to 64. The default is 4.
    ///
    /// The subscribers that take only the [latest frame](crate::Delivery::Latest) can together hold
    /// all but two of the slots. If the channel has only two slots, they can hold one. So if those
    /// subscribers keep up to three frames at once, ask for five slots.
    pub fn slots(self, slots: usize) -> Self {
        Self { slots, ..self }
    }

    /// Sets the file permissions of the Unix socket. The default, `0o600`, admits only this user.
    /// `0o660` also admits the socket's group, and `0o666` admits every user.
    ///
    /// A subscriber that runs as another user must also pass the publisher's user id to
    /// [`connect_to_user`](crate::Subscriber::connect_to_user). Any process that is admitted can
    /// read all of the slots, and could map them for writing.
    pub fn permissions(self, permissions: u32) -> Self {
        Self { permissions, ..self }
    }
}

/// The sending end of a channel, which is a ring of slots in device memory. The publisher passes
/// frames to [`Subscriber`](crate::Subscriber)s in other processes without copying them, and you
/// need no events to synchronize the two sides.
///
/// Clones share one publisher, and any thread may use it. Dropping the last clone frees the
/// socket's path and closes the channel, without blocking. Frames that have been published are
/// still delivered. If the process then exits, the exit waits up to five seconds for the GPU work
/// on those frames.
///
/// ```no_run
/// # use curail::{Publisher, PublisherOptions, Stream, Wait};
/// # fn example(stream: &Stream, pixels: &[u8]) -> curail::Result<()> {
/// let options = PublisherOptions::new(pixels.len());
/// let publisher = Publisher::new(stream.context(), "/run/camera", options)?;
/// let slot = publisher.acquire(Wait::FOREVER)?;
/// stream.upload(slot.buffer(), pixels)?;
/// slot.publish(pixels.len(), 0, b"RGB24")?;
/// publisher.close(Wait::FOREVER)
/// # }
/// ```
#[derive(Clone)]
pub struct Publisher(Arc<SharedPublisher>);

struct SharedPublisher {
    channel: Arc<SharedChannel>,
    listener: Weak<Listener>,
    /// Each with the hold that keeps writers out from its publishing until it is acquired again.
    slots: Vec<(Buffer, Mutex<Option<HoldId>>)>,
    label: Label,
}

labelled!(Publisher, 0.label);

impl Publisher {
    /// Allocates the slots, and listens on a Unix socket at `path`. A socket that a dead publisher
    /// has left there is replaced. Blocks as [`Buffer::new`] does.
    ///
    /// # Errors
    /// [`Busy`](ErrorKind::Busy) if a live process is using the path, and
    /// [`Unsupported`](ErrorKind::Unsupported) if the device cannot export its memory.
    #[track_caller]
    pub fn new(
        context: &Context,
        path: impl AsRef<Path>,
        options: PublisherOptions,
    ) -> Result<Self> {
        Call::new("create a publisher").run(|_| {
            let PublisherOptions { slot_size, slots: count, permissions } = options;
            thread::refuse_waiting_in_callback()?;
            if !(2..=MOST_SLOTS).contains(&count) {
                return Err(Error::invalid(format!(
                    "{count} slots are not from 2 to {MOST_SLOTS}"
                )));
            } else if permissions & !0o777 != 0 || permissions & 0o600 != 0o600 {
                let detail = format!("{permissions:#o} are not permissions such as 0o600 or 0o666");
                return Err(Error::invalid(detail));
            }
            let (listener, label) =
                (Arc::new(Listener::bind(path.as_ref(), permissions)?), Label::new("publisher"));
            label.set(&path.as_ref().to_string_lossy());
            let shareable = BufferOptions::from(MemoryKind::Device).shareable(true);
            let buffers = (0..count).map(|_| Buffer::new(context, shareable, slot_size));
            let buffers = buffers.collect::<Result<Vec<Buffer>>>()?;
            let slots = buffers.iter().map(Buffer::export).collect::<Result<_>>()?;

            let (channel, admits_other_users) =
                (exit::watch(SharedChannel::new(count)?), permissions & 0o077 != 0);
            let server =
                Server { channel: channel.clone(), listener, slots, slot_size, admits_other_users };
            let listener = Arc::downgrade(&server.listener);
            spawn::spawn("curail-channel", || server.serve())?;
            let slots = buffers.into_iter().map(|buffer| (buffer, Mutex::new(None))).collect();
            Ok(Self(Arc::new(SharedPublisher { channel, listener, slots, label })))
        })
    }

    /// Acquires a slot to write the next frame into. Blocks until there is a slot that no
    /// subscriber holds, for as long as `wait` allows.
    pub fn acquire(&self, wait: impl Into<Wait>) -> Result<PublisherSlot> {
        Call::new("acquire a slot").on(&self.0.label, |_| {
            let acquire = |state: &mut ChannelState| {
                check_open(state)?;
                state.ring.collect();
                let slot = state.ring.acquire();
                slot.inspect(|_| self.0.channel.note_change(state));
                Ok(slot)
            };
            let index = self.wait_for(
                wait.into(),
                "every slot is with a subscriber, or not yet written",
                acquire,
            )?;
            let (buffer, hold) = &self.0.slots[index];
            if let Some(hold) = hold.lock().take() {
                TRACKER.lock().release_hold(hold, &[Use::read(buffer)]);
            }
            Ok(PublisherSlot { publisher: self.clone(), index, is_published: false })
        })
    }

    /// How many subscribers there are now.
    pub fn subscribers(&self) -> Result<usize> {
        Call::new("count the subscribers")
            .run(|_| Ok(self.0.channel.state.lock().ring.subscribers()))
    }

    /// Blocks until at least `count` subscribers are connected, for as long as `wait` allows. A
    /// subscriber gets only the frames that are published after it has connected.
    pub fn wait_for_subscribers(&self, count: usize, wait: impl Into<Wait>) -> Result<()> {
        Call::new("wait for subscribers").on(&self.0.label, |_| {
            self.wait_for(wait.into(), "too few have come", |state| {
                check_open(state).map(|()| (state.ring.subscribers() >= count).then_some(()))
            })
        })
    }

    /// Closes the channel to new frames, and blocks until the GPU work on the published frames has
    /// finished, for as long as `wait` allows.
    ///
    /// The call does not wait for the subscribers, which can receive the remaining frames even
    /// after this process has ended. If a process exits without closing or dropping its publisher,
    /// the subscribers treat that as a crash.
    pub fn close(&self, wait: impl Into<Wait>) -> Result<()> {
        Call::new("close the publisher").on(&self.0.label, |_| {
            self.0.begin_closing();
            self.wait_for(
                wait.into(),
                "a frame's work has not finished; the closing goes on",
                |state| {
                    let outcome = || state.failure.clone().map_or(Ok(()), Err);
                    state.has_ended.then(outcome).transpose()
                },
            )
        })
    }

    fn wait_for<T>(
        &self,
        wait: Wait,
        otherwise: &'static str,
        mut attempt: impl FnMut(&mut ChannelState) -> Result<Option<T>>,
    ) -> Result<T> {
        let (mut waiter, channel) = (wait.start(), &self.0.channel);
        loop {
            // The channel's thread no longer does this, and a destructor may be closing the channel.
            if os::is_exiting() && channel.announce_finished() {
                channel.wake_server();
            }
            let mut state = channel.state.lock();
            if let Some(result) = attempt(&mut state)? {
                return Ok(result);
            }
            let left = waiter.time_left().map_err(|error| error.if_out_of_time(otherwise))?;
            drop(
                channel
                    .changed
                    .wait(state, if os::is_exiting() { Some(BETWEEN_POLLS) } else { left }),
            );
        }
    }
}

/// The file descriptor is readable whenever [`acquire`](Publisher::acquire) would not have to wait.
/// Poll the descriptor, but do not read it.
impl AsFd for Publisher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.channel.ready.as_fd()
    }
}

impl SharedPublisher {
    fn begin_closing(&self) {
        self.listener.upgrade().inspect(|listener| listener.leave_path());
        self.channel.update(|state| state.is_closing = true);
        self.channel.wake_server();
    }
}

impl Drop for SharedPublisher {
    fn drop(&mut self) {
        if !os::threads_are_gone() {
            self.begin_closing();
            exit::flush(std::slice::from_ref(&self.channel));
        }
    }
}

fn check_open(state: &ChannelState) -> Result<()> {
    match &state.failure {
        Some(failure) => Err(failure.clone()),
        None if state.is_closing => Err(Error::new(ErrorKind::Closed, "the channel is closed")),
        None => Ok(()),
    }
}

/// A slot that you can write a frame into, from [`Publisher::acquire`]. Dropping the slot gives it
/// back without publishing it.
#[derive(Debug)]
pub struct PublisherSlot {
    publisher: Publisher,
    index: usize,
    is_published: bool,
}

impl PublisherSlot {
    /// The slot's buffer. It is not cleared, so it may still hold an earlier frame.
    ///
    /// Once you publish the slot, calls that would write the buffer return
    /// [`Busy`](ErrorKind::Busy) until the slot is acquired again.
    pub fn buffer(&self) -> &Buffer {
        &self.publisher.0.slots[self.index].0
    }

    /// Publishes the first `size` bytes of the slot, with a `timestamp` and up to 256 bytes of
    /// `metadata`. curail passes the timestamp on without interpreting it.
    ///
    /// Does not block. Subscribers get the frame once the work that has been queued on the buffer
    /// has finished, and get frames in the order they were published.
    pub fn publish(mut self, size: usize, timestamp: u64, metadata: &[u8]) -> Result<()> {
        self.publish_or_keep(size, timestamp, metadata)
    }

    pub(crate) fn publish_or_keep(
        &mut self,
        size: usize,
        timestamp: u64,
        metadata: &[u8],
    ) -> Result<()> {
        let SharedPublisher { channel, slots, label, .. } = &*self.publisher.0;
        Call::new("publish").on(label, |_| {
            let (slot, (buffer, hold)) = (self.index, &slots[self.index]);
            if size > buffer.len() {
                return Err(Error::invalid(format!(
                    "{size} bytes do not fit in a slot of {}",
                    buffer.len()
                )));
            } else if metadata.len() > MOST_METADATA {
                let detail =
                    format!("{} bytes of metadata are more than {MOST_METADATA}", metadata.len());
                return Err(Error::invalid(detail));
            }
            refuse_on_capturing_thread("captured work has not run, so there is no frame yet")?;
            let work = keep_writers_out(buffer, &mut hold.lock())?;
            let header = FrameHeader { number: 0, size, timestamp, metadata: metadata.into() };
            let mut state = channel.state.lock();
            check_open(&state)?;
            state.queued.push_back(QueuedFrame { slot, header, work });
            drop(state);
            channel.wake_server();
            Ok(())
        })?;
        self.is_published = true;
        Ok(())
    }
}

impl Drop for PublisherSlot {
    fn drop(&mut self) {
        if !self.is_published && !os::threads_are_gone() {
            self.publisher.0.channel.update(|state| state.ring.cancel(self.index));
        }
    }
}

/// Holds the buffer as a map for reading would, and returns the work that is still writing it.
fn keep_writers_out(buffer: &Buffer, hold: &mut Option<HoldId>) -> Result<Fences> {
    let (reading, mut backoff) = (Use::read(buffer), Backoff::new());
    loop {
        let mut tracker = TRACKER.lock();
        let hold = *hold.get_or_insert_with(|| tracker.new_hold());
        let claim = reading.claim();
        // A map alone would not find the work under the manual policy.
        let answer = tracker.map(&claim, hold, true).and_then(|_| tracker.conflicts(&claim));
        drop(tracker);
        match answer {
            Ok(work) => return Ok(work),
            Err(Refusal::Held(held)) if held.by != Holder::Transfer => {
                return Err(reading.held(&held));
            }
            Err(Refusal::Held(held)) if os::is_exiting() => deferred::end_at_exit(&held)?,
            Err(Refusal::Held(held)) => deferred::ask_for(&held),
            Err(Refusal::Unattached { .. }) => os::refuse_waiting_at_exit()?,
        }
        backoff.pause();
    }
}
