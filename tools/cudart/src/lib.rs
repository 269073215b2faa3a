//! CUDA's runtime API, versions 11 to 13, for programs that run on the simulator.
//!
//! NVIDIA's runtime needs private tables of the driver. This one calls only the public driver API, through
//! whichever `libcuda.so.1` the process has, so `curail run` watches it as it does NVIDIA's.
//!
//! `curail run` preloads it. Beside it, the command puts a stand-in under each name of NVIDIA's library.
//! Those export every function in `names.txt`, and the ones that this crate lacks end in
//! [`error::curail_runtime_lacks`].

#![cfg(target_os = "linux")]
#![allow(non_snake_case)]

mod error;

mod driver;

mod context;

#[macro_use]
mod entry;

mod copy;
mod device;
mod graph;
mod launch;
mod memory;
mod properties;
mod registry;
mod stream;
mod texture;
