//! Works out which stream must wait for which, from the bytes that their work touches.
//!
//! This is the core of curail. It makes no driver call and has no `unsafe`, and its interface is
//! curail's own affair, which may change in any release.
//!
//! # The algorithm, by an example
//!
//! An *operation* is one copy, launch or the like. It comes with *claims*, each of which says that
//! it reads or writes some bytes of a *resource*, such as a buffer. Each stream numbers its
//! operations, so `A2` is the second on stream A, and records an event after every one.
//!
//! For each range of bytes, the [`Tracker`] remembers the last write, and each stream's last read
//! since that write. Take three streams and a buffer of 100 bytes:
//!
//! | Operation | Its claim | It waits for | Bytes 0..50 afterwards | Bytes 50..100 afterwards |
//! |---|---|---|---|---|
//! | `A1` | writes 0..100 | nothing | written by `A1` | written by `A1` |
//! | `B1` | reads 0..50 | `A1` | the same, and read by `B1` | the same |
//! | `C1` | writes 0..50 | `B1` | written by `C1` | the same |
//! | `C2` | reads 50..100 | nothing | the same | the same, and read by `C2` |
//!
//! 1. `B1` reads what `A1` wrote, so stream B waits for the event after `A1`. Work that was queued on
//!    A after that event does not hold B up.
//! 2. `C1` conflicts with both the write `A1` and the read `B1`. But each stream has a vector
//!    [`Clock`] of what it has waited for, and B's says that `B1` follows `A1`. So one wait is enough.
//! 3. `C2` conflicts with `A1`. When C waited for `B1` it took over B's clock, so it is known to
//!    follow `A1` already, and waits for nothing.
//!
//! An operation that is known to have finished needs no wait either, and is forgotten. That keeps
//! the memory in proportion to the work in flight.
//!
//! ```
//! # use curail_order::*;
//! # struct Stream;
//! # impl StreamBackend for Stream {
//! #     type Event = ();
//! #     type Error = ();
//! #     fn create_event(&self) -> Result<(), ()> { Ok(()) }
//! #     fn record(&self, _: &()) -> Result<(), ()> { Ok(()) }
//! #     fn wait(&self, _: &()) -> Result<(), ()> { Ok(()) }
//! #     fn is_done(&self, _: &()) -> Result<bool, ()> { Ok(false) }
//! #     fn drain(&self, _: ()) -> Result<(), ()> { Ok(()) }
//! #     fn is_captured(&self) -> bool { false }
//! #     fn wait_until(_: impl FnMut() -> bool) {}
//! # }
//! let tracker = SharedTracker::new(Tracker::new());
//! let buffer = tracker.lock().add_resource(None);
//! let mut streams = [(); 3].map(|()| tracker.lock().open_stream(Stream));
//! let mut waits_of = |stream: usize, access, range| {
//!     let (claims, mut waits) = ([Claim::new(buffer, range, access)], Vec::new());
//!     let note_waits = |decision: &Decision<Stream>| {
//!         waits.extend(decision.waits.iter().map(|wait| wait.fence.id()));
//!         Ok(())
//!     };
//!     streams[stream].submit(&tracker, &Operation::new(&claims), note_waits).unwrap();
//!     waits
//! };
//! assert_eq!(waits_of(0, Access::Write, 0..100), []);
//! assert_eq!(waits_of(1, Access::Read, 0..50), [OpId { stream: 0, seq: 1 }]);
//! assert_eq!(waits_of(2, Access::Write, 0..50), [OpId { stream: 1, seq: 1 }]);
//! assert_eq!(waits_of(2, Access::Read, 50..100), []);
//! ```
//!
//! # Several names for the same bytes
//!
//! A program can make several buffers over the same memory. Each is then an *alias* of a part of one
//! *root* resource. The tracker records every claim on the root, so the aliases are ordered against each
//! other, and an operation costs the same however many aliases there are.
//!
//! # Work that has no end yet
//!
//! A map, a scope or a long transfer stays open after its first call, so there is no event to wait
//! for. It puts a *hold* on its bytes, and a conflicting operation gets a [`Refusal`] until the hold
//! ends.
//!
//! # Threads
//!
//! A thread has its stream's [`Submitter`] to itself while it queues an operation, and locks the
//! tracker only for the decision. That moment gives the operation its place in the order of all
//! operations. The thread may then have to wait until another has *published* an earlier operation,
//! that is, has recorded the event after it. Such waits always lead to earlier operations, so they
//! cannot form a cycle.

#![forbid(unsafe_code)]

mod attachment;
mod clock;
mod history;
mod holds;
mod index;
mod operation;
mod pattern;
mod progress;
mod recent;
mod resource;
mod streams;
mod submitter;
mod tracker;

#[cfg(all(test, target_os = "linux", target_arch = "x86_64"))]
mod interleavings;
#[cfg(all(test, target_os = "linux", target_arch = "x86_64"))]
use interleavings::sync;

/// The unit tests put a model checker's in the place of these.
#[cfg(not(all(test, target_os = "linux", target_arch = "x86_64")))]
mod sync {
    pub use std::sync::atomic::AtomicU64;

    pub use parking_lot::Mutex;
}

pub use attachment::{AttachMode, AttachState};
pub use clock::{Clock, ClockHistory, OpId, StreamId};
pub use history::{Conflict, History, Record};
pub use operation::*;
pub use pattern::{ByteSet, Pattern};
pub use progress::{Fence, Fences, Progress, StreamBackend};
pub use submitter::{SubmitError, Submitter};
pub use tracker::Tracker;

/// A tracker behind its lock.
pub type SharedTracker<S> = sync::Mutex<Tracker<S>>;
