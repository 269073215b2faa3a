//! Runs a compiled program. Each module needs only those before it.

pub mod touched;

pub mod spin;

pub mod threads;

pub mod memory;

pub mod program;

mod warp;

mod cluster;

pub mod grid;
