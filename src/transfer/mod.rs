//! Moving ordinary memory to and from the GPU.

mod batch;
mod engine;
mod host_copy;
mod host_memory;
mod pipeline;
mod rows;
mod staging;
mod workers;

#[cfg_attr(not(feature = "capi"), expect(unused_imports))]
pub(crate) use batch::HostItem;
#[cfg_attr(not(feature = "capi"), expect(unused_imports))]
pub(crate) use host_memory::refuse_device_memory;
pub use pipeline::{Chunk, Pipeline, PipelineOptions, Slot, process};
pub(crate) use staging::Staging;
pub use staging::StagingStats;
pub use workers::{set_transfer_threads, transfer_threads};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Up,
    Down,
}
