//! Moves pageable memory to and from the GPU. Each kind of transfer is a plan that cuts it into
//! chunks, and `engine` runs them all.

pub(crate) mod batch;
pub(crate) mod engine;
mod host_copy;
pub(crate) mod host_memory;
pub(crate) mod pipeline;
pub(crate) mod process;
mod rows;
pub(crate) mod workers;
