//! Facts about the driver that curail relies on, stated in raw calls. They hold on the real driver
//! and on every profile of the simulator; where the two disagree, the simulator is wrong.

#![cfg(unix)]
// Every block is a driver call on objects that its test has just made.
#![allow(clippy::undocumented_unsafe_blocks)]

#[macro_use]
#[path = "driver_contract/raw.rs"]
mod raw;

#[path = "driver_contract/capture.rs"]
mod capture;
#[path = "driver_contract/contexts.rs"]
mod contexts;
#[path = "driver_contract/kernels.rs"]
mod kernels;
#[path = "driver_contract/memory.rs"]
mod memory;
#[path = "driver_contract/streams.rs"]
mod streams;
