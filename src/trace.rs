//! The points at which the timeline sees the library's work.

use crate::call::Call;
use crate::context::{Context, Core};
use crate::memory::MemoryKind;
use crate::stream::{Request, Stream, Target, Ticket};

/// Lasts for as long as the host is in a call.
pub(crate) struct HostSpan;

/// Lasts from an operation's waits to its end.
pub(crate) struct OperationSpan;

pub(crate) fn start_if_asked() {}

/// The operation's waits are queued, and its work is about to be. Not called in a capture.
#[inline]
pub(crate) fn operation_begins(_: &Stream, _: &Request, _: &Target) -> Option<OperationSpan> {
    None
}

#[inline]
pub(crate) fn operation_ends(_: Option<OperationSpan>, _: &Target) {}

pub(crate) fn host_waits(_: Call, _: &[Ticket]) -> Option<HostSpan> {
    None
}

pub(crate) fn host_allocates(_: Call, _: &Context, _: MemoryKind, _: usize) -> Option<HostSpan> {
    None
}

pub(crate) fn host_creates_stream(_: Call, _: &Context) -> Option<HostSpan> {
    None
}

/// Whatever holds the core must let go of it, or closing never ends.
pub(crate) fn context_closes(_: &Core) {}
