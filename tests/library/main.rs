//! The Rust API, with a file for each concept. It runs on whichever driver `CURAIL_DRIVER` chooses.

#[macro_use]
mod guest;

mod aliases;
mod array;
mod asynchronous;
mod batch;
mod busy;
mod completion;
mod context;
mod copy;
mod device;
mod event;
mod exhaustion;
mod fault_injection;
mod faults;
mod file;
mod forget;
mod graph;
mod graph_update;
mod host_process;
mod inspect;
mod launch;
mod launch_values;
mod loader;
mod managed;
mod memory;
mod module;
mod occupancy;
mod order;
mod other_devices;
mod owners_capture;
mod pipeline;
mod pipeline_in_place;
mod random;
mod registration;
mod share;
mod stream;
mod texture;
mod threads;
mod timeouts;
mod transfer;
mod transfer_cost;
mod variable;
mod whole_context;
