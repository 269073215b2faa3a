//! Works out from a kernel's PTX which bytes a launch of it touches.
//!
//! A pointer among a kernel's parameters does not say whether it is read or written, or at which
//! offset. The kernel's code does. So this follows a few threads of the launch through its integer
//! arithmetic, with the real parameters, and notes the addresses that they load and store.
//!
//! It errs on one side only. Whatever depends on the contents of memory, on a clock or on a called
//! function is left out, so a [`Footprint`] may lack bytes that the kernel touches.

#![forbid(unsafe_code)]

pub mod fatbin;
mod footprint;
mod parse;
mod program;
mod thread;

pub use footprint::{Footprint, Shape, Touch};
pub use parse::entry;
pub use program::Program;
