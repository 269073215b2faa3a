//! The Rust API, with a file for each concept. It runs on whichever driver `CURAIL_DRIVER` chooses.

#[macro_use]
mod guest;

mod batch;
mod completion;
mod context;
mod copy;
mod device;
mod event;
mod exhaustion;
mod fault_injection;
mod faults;
mod forget;
mod graph;
mod host_process;
mod inspect;
mod launch;
mod loader;
mod managed;
mod memory;
mod module;
mod order;
mod other_devices;
mod pipeline;
mod random;
mod registration;
mod stream;
mod threads;
mod timeouts;
mod transfer;
