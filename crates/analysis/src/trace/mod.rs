//! The timeline: [`Records`] of a run, and the [file format](mod@format) that they are saved in.

mod align;
mod dependencies;
mod export;
pub mod format;
mod recorder;
mod records;

pub use recorder::*;
pub use records::*;
