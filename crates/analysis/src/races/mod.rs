//! The race check: conflicting accesses that nothing orders, whatever this run's timing was.
//!
//! A [`RaceCheck`] is told of each operation, in an order in which every operation comes after those
//! that it waits for, and of what the host has waited for. It keeps a vector clock for each stream,
//! and returns each conflict that the clocks do not order. A [`RaceLog`] folds the repeats.

mod buffer;
mod check;
mod log;
mod order;

use std::sync::Arc;

pub use check::RaceCheck;
use curail_order::{Access, Claim, OpId};
pub use log::{RaceLog, RaceReport};

use crate::StreamKind;

/// What a report says of one of the two sides of a race.
#[derive(Debug)]
pub struct Origin<Site> {
    /// What was done, such as "copy".
    pub operation: &'static str,
    /// The kernel's name, for a launch.
    pub kernel: Option<Arc<str>>,
    /// The stream's name, or `None` for the host.
    pub stream: Option<Arc<str>>,
    /// Where in the program the call was made, if that is known.
    pub site: Option<Site>,
}

/// Some bytes that an operation or the host touches.
pub struct MemoryAccess {
    /// The bytes. Its resource is the buffer's number, which no other buffer may ever have.
    pub claim: Claim,
    /// Whether the access waits, by itself, for all that conflicts with it. Its conflicts are then
    /// not races, but a source of order.
    pub is_synchronized: bool,
    /// Whether it is atomic. Two atomic writes do not conflict. An atomic write and an atomic read are
    /// no race either, but they are returned like one, as the caller may take them for a source of order.
    pub is_atomic: bool,
}

/// An operation that has been queued.
pub struct QueuedOperation<'a, Note> {
    /// Its stream's number, which no other stream may ever have, and its place on that stream.
    pub id: OpId,
    /// Whether its stream and the legacy stream wait for each other.
    pub stream_kind: StreamKind,
    /// The number of its stream's context.
    pub context: u64,
    /// The last operation of its stream that is known to have finished, whoever found that out.
    pub finished: u64,
    /// An operation that it was told to wait for.
    pub after: Option<OpId>,
    /// What it touches.
    pub accesses: &'a [MemoryAccess],
    /// What to say of it in a report. Without one, it takes part in no race.
    pub origin: Option<Note>,
    /// Whether it only marks the end of earlier work with the same accesses, which has been checked.
    pub is_end: bool,
}

/// Two conflicting accesses that nothing orders.
#[derive(Debug)]
pub struct Unordered<Note> {
    /// The index of the later one, among its operation's accesses.
    pub access: usize,
    /// The bytes that both touch.
    pub range: std::ops::Range<usize>,
    /// Who made the earlier one, and what it did.
    pub earlier: (Note, Access),
    /// False if only the spans of the two are known to overlap, as there were too many ranges to compare.
    pub is_certain: bool,
}
