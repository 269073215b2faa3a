//! Streams, events and managed memory over the CUDA driver API.

mod error;
mod os;
pub mod sys;

pub use error::{Error, ErrorKind, Result};
