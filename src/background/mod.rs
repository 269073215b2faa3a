//! The library's own threads. Each starts on first use, and sleeps without a timer when idle.
//!
//! No `Drop` in this crate calls the driver or blocks: it hands what is left to do to these.

pub(crate) mod monitor;
pub(crate) mod reaper;
pub(crate) mod stall;
pub(crate) mod sweep;
pub(crate) mod waitlist;
