//! Time and memory against the size of the job. Most of these are too slow without optimisation, so
//! run them with `cargo test --release --test scale -- --include-ignored --nocapture`.

#![cfg(target_os = "linux")]

mod growth;
mod heap;
mod many_streams;
mod steady;
