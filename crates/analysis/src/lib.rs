//! Finds races and lost overlap in plain records of what a CUDA program did.
//!
//! Nothing here knows of the driver, or of curail's objects. Streams, buffers and contexts are
//! numbers of the caller's choosing, and a call site is any type that can be compared and printed.
//! The interface is curail's own affair, and may change in any release.
//!
//! | Module | Takes | Gives |
//! |---|---|---|
//! | [`races`] | Operations with their accesses and waits, and what the host has waited for | The conflicts that nothing orders |
//! | [`trace`] | Operations with their times and waits, and the host's calls | A trace file |
//! | `explain` | A trace file | Why its streams did not overlap |
//!
//! `watch` has the records that a program under `curail run` sends to that command.

#![forbid(unsafe_code)]

#[cfg(feature = "explain")]
pub mod explain;
pub mod races;
#[cfg(feature = "explain")]
pub mod text;
pub mod trace;
#[cfg(feature = "watch")]
pub mod watch;

use serde::{Deserialize, Serialize};

/// How a stream relates to the legacy default stream of its context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum StreamKind {
    /// Neither waits for the other.
    NonBlocking,
    /// Each waits for the other's earlier work.
    Blocking,
    /// It is the legacy stream.
    Legacy,
}
