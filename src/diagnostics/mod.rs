//! Switches the race check and the trace on and off, and keeps their state for the process.
//!
//! They take plain records, which `operations::observe` makes. The analysis itself is in the
//! `curail-analysis` crate.

pub mod check;
pub(crate) mod nvtx;
pub mod trace;
