//! Tells whether a call that queues work has had its stream to itself.
//!
//! Threads may share a stream. While two of them are queuing work on it, the driver decides which work comes
//! first, and we cannot tell. The same goes for the legacy stream and any stream that synchronises with it.

use std::sync::atomic::Ordering::SeqCst;

use curail_analysis::StreamKind;

use crate::model::streams::{CallCounts, Stream};

/// Counts a call until it is dropped.
pub struct Submission<'a> {
    stream: &'a Stream,
    /// How many of the calls that could get in its way had returned when it began.
    returned_before: u64,
}

impl<'a> Submission<'a> {
    pub fn begin(stream: &'a Stream) -> Self {
        let returned_before = awaited_counts(stream).map(|it| it.returned.load(SeqCst)).sum();
        own_counts(stream).for_each(|it| _ = it.begun.fetch_add(1, SeqCst));
        Self { stream, returned_before }
    }

    /// Whether no other call has been under way since this one began.
    pub fn is_alone(&self) -> bool {
        let begun: u64 = awaited_counts(self.stream).map(|it| it.begun.load(SeqCst)).sum();
        begun == self.returned_before + 1
    }
}

impl Drop for Submission<'_> {
    fn drop(&mut self) {
        own_counts(self.stream).for_each(|it| _ = it.returned.fetch_add(1, SeqCst));
    }
}

/// The counts that include a call on `stream`.
fn own_counts(stream: &Stream) -> impl Iterator<Item = &CallCounts> {
    let of_its_kind = match stream.kind {
        StreamKind::Legacy => Some(&stream.context.legacy_calls),
        StreamKind::Blocking => Some(&stream.context.blocking_calls),
        StreamKind::NonBlocking => None,
    };
    [&stream.calls].into_iter().chain(of_its_kind)
}

/// The counts of the calls whose work comes before any later work on `stream`.
fn awaited_counts(stream: &Stream) -> impl Iterator<Item = &CallCounts> {
    let of_other_kind = match stream.kind {
        StreamKind::Legacy => Some(&stream.context.blocking_calls),
        StreamKind::Blocking => Some(&stream.context.legacy_calls),
        StreamKind::NonBlocking => None,
    };
    [&stream.calls].into_iter().chain(of_other_kind)
}
