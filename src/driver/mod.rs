//! Devices, and the raw contexts, streams and events that curail owns. Nothing here orders work.
//!
//! No `Drop` in this crate calls the driver or blocks. It hands what is left to do to the reaper.

pub(crate) mod backlog;
pub(crate) mod context;
pub(crate) mod current;
pub(crate) mod device;
pub(crate) mod event;
pub mod inspect;
mod loader;
pub(crate) mod memory_kind;
pub(crate) mod raw_context;
pub(crate) mod reaper;
pub(crate) mod remedy;
pub(crate) mod stream;
pub mod sys;
