//! Streams, events and managed memory over the CUDA driver API.
//!
//! Say which memory each piece of work reads and writes, and the streams come out correct,
//! overlapped and fast, inside any CUDA program. The result always equals that of running the
//! calls one by one, in the order they were made, whatever streams and threads they use.
//!
//! ```no_run
//! use curail::{Buffer, Context, MemoryKind, Stream};
//!
//! let context = Context::primary(0)?;
//! let (one, another) = (Stream::new(&context)?, Stream::new(&context)?);
//! let numbers = Buffer::<u32>::new(&context, MemoryKind::Device, 4)?;
//!
//! one.upload(&numbers, &[1, 2, 3, 4])?;
//! another.fill(&numbers.slice(2..)?, 9)?; // Waits for the upload: no event in sight.
//! let mut result = [0; 4];
//! one.download(&mut result, &numbers)?;
//! assert_eq!(result, [1, 2, 9, 9]);
//! # Ok::<(), curail::Error>(())
//! ```
//!
//! # Conventions
//! - Contexts, streams, events, buffers, modules, kernels, pipelines and graphs are handles that
//!   any thread may use. Clones share the object, and dropping never blocks, whatever is in flight.
//! - A [`Slot`], a [`Capture`] and a map's guard have one owner, and end when they are dropped.
//!   [`inspect::Owner`] and [`inspect::PointerInfo`] hold a raw handle, so they are not `Send`.
//! - No call leaves a context current, uses the legacy default stream unasked, or waits for a whole
//!   context. Each says whether it can block, and on what.
//! - Every handle comes in through a `borrow`, and goes out through an `as_raw`.
//! - Safe code cannot touch memory in flight. What cannot keep that promise is `unsafe`.
//!
//! Building needs no CUDA toolkit: the driver is loaded at run time. With `CURAIL_DRIVER=sim`,
//! programs run on a simulated one.

mod background;
mod call;
#[cfg(feature = "capi")]
mod capi;
pub mod check;
mod context;
mod device;
mod error;
mod event;
mod graph;
mod hint;
pub mod inspect;
mod label;
mod launch;
mod memory;
mod mode;
mod module;
mod order;
mod os;
mod remedy;
#[cfg(doctest)]
mod safety;
mod spawn;
mod stream;
mod sync;
pub mod sys;
mod thread;
pub mod trace;
mod transfer;
mod wait;

pub use bytemuck::{NoUninit, Pod};
pub use context::Context;
pub use device::{Device, DeviceInfo, PrimaryState};
pub use error::{Error, ErrorKind, Result};
pub use event::{Completion, Event};
pub use graph::{Capture, Graph};
pub use launch::{Arg, LaunchConfig};
pub use memory::{
    Advice, Attachment, Buffer, BufferOptions, Location, MapGuard, MapGuardMut, MemoryKind,
    PoolStats, Purpose, Rect, Use,
};
pub use module::{Kernel, Module};
pub use order::{Access, Policy};
pub use stream::{Stream, StreamOptions};
pub use transfer::{
    Chunk, Pipeline, PipelineOptions, Slot, StagingStats, process, set_transfer_threads,
    transfer_threads,
};
pub use wait::Wait;
