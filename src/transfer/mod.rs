//! Moves pageable memory and files to and from the GPU. Each kind of transfer is a plan that cuts it into
//! chunks, and `engine` runs them all.

pub(crate) mod asynchronous;
mod background;
pub(crate) mod batch;
mod copy_job;
mod copy_task;
pub(crate) mod engine;
mod host_copy;
pub(crate) mod host_memory;
mod open_file;
pub(crate) mod pending_download;
pub(crate) mod pipeline;
mod prefault;
pub(crate) mod process;
mod rows;
mod temporary;
pub(crate) mod upload_method;
pub(crate) mod workers;
