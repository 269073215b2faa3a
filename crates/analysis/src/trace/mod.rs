//! The timeline: [`Records`] of a run, and the [file format](format) that they are saved in.

mod align;
mod export;
pub mod format;
mod records;

pub use records::*;
