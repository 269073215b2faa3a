//! Finds races in plain records of what a CUDA program did, and records its timeline.
//!
//! Nothing here knows of the driver, or of curail's objects. Streams, buffers and contexts are
//! numbers of the caller's choosing, and a call site is any type that can be compared and printed.
//! The interface is curail's own affair, and may change in any release.
//!
//! | Module | Takes | Gives |
//! |---|---|---|
//! | [`races`] | Operations with their accesses and waits, and what the host has waited for | The conflicts that nothing orders |
//! | [`trace`] | Operations with their times and waits, and the host's calls | A trace file |

#![forbid(unsafe_code)]

pub mod races;
pub mod trace;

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
