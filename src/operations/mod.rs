//! Everything that queues work on a stream, or waits for it. There is a file for each kind of work,
//! and each ends in `submit`.

mod all_work;
pub(crate) mod allocate;
mod array_copy;
pub(crate) mod capture;
pub(crate) mod copy;
pub(crate) mod enqueue_copy;
mod event;
pub(crate) mod fill;
pub(crate) mod graph;
pub(crate) mod hold;
mod host_function;
pub(crate) mod launch;
pub(crate) mod launch_arguments;
pub(crate) mod launch_config;
mod launch_values;
pub(crate) mod managed;
pub(crate) mod map;
pub(crate) mod map_async;
mod observe;
pub(crate) mod occupancy;
pub(crate) mod out_of_order;
mod owners_capture;
mod peer;
pub(crate) mod rect;
pub(crate) mod request;
pub(crate) mod reservation;
pub(crate) mod scope;
pub(crate) mod submit;
mod synchronize;
