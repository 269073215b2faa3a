//! Who touched which bytes last, and so who must wait for whom.
//!
//! Each stream is a *lane* whose operations are numbered, and each operation is followed by a
//! *marker* that others can wait for. The [`Tracker`] decides; a lane's [`Pen`] carries the
//! decision out on a [`Queue`]. Nothing here knows of the driver.
//!
//! # Locking
//! A submission holds its lane's pen throughout, and the [`Ledger`]'s lock only while the tracker
//! decides. That moment is its place in the serial order. It may then have to wait until an
//! operation that was decided earlier has been *published*, that is, has its marker in its queue.
//! Such waits point backwards in the serial order, so they cannot form a cycle.

#![forbid(unsafe_code)]

mod attachment;
mod clock;
mod holds;
mod index;
mod lanes;
mod operation;
mod pattern;
mod pen;
mod ranges;
#[cfg(test)]
mod tests;
mod timeline;
mod tracker;

pub(crate) use attachment::{Attachment, Reach};
pub(crate) use clock::Stamp;
pub(crate) use lanes::Role;
pub(crate) use operation::*;
pub use operation::{Access, Policy};
pub(crate) use pattern::{Bytes, Pattern};
pub(crate) use pen::Pen;
pub(crate) use timeline::{Queue, Ticket, Tickets, Timeline};
pub(crate) use tracker::Tracker;

pub(crate) type Ledger<Q> = crate::sync::HotMutex<Tracker<Q>>;
