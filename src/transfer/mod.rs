//! Moving ordinary memory to and from the GPU.

mod batch;
mod engine;
mod host_copy;
mod pipeline;
mod rows;
mod staging;
mod workers;

#[cfg_attr(not(feature = "capi"), expect(unused_imports))]
pub(crate) use batch::HostItem;
pub use pipeline::{Chunk, Pipeline, PipelineOptions, Slot, process};
pub(crate) use staging::Staging;
pub use staging::StagingStats;
pub use workers::{set_transfer_threads, transfer_threads};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Up,
    Down,
}
