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

macro_rules! tuned_values {
    ($($name:literal),*) => {
        #[inline]
        pub(crate) fn tuned(name: &str, default: usize) -> usize {
            match name {
                $($name => {
                    static VALUE: once_cell::sync::Lazy<Option<usize>> = once_cell::sync::Lazy::new(|| {
                        std::env::var(concat!("T_", $name)).ok()?.parse().ok()
                    });
                    VALUE.unwrap_or(default)
                })*
                _ => default,
            }
        }
    };
}
tuned_values!(
    "SHARE", "PIECE", "STREAM", "MINCHUNK", "CHUNKS", "MAXCHUNK", "PCHUNK", "PDEPTH", "LARGE",
    "HUGE", "BCHUNK"
);
