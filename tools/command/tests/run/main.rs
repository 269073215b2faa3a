//! `curail run`, on programs that call the driver directly.

#![cfg(target_os = "linux")]
#![allow(clippy::undocumented_unsafe_blocks, reason = "each is one call on a test's own objects")]

mod watched;

mod cpu;
mod declarations;
mod exact;
mod external;
mod fixes;
mod harmless;
mod jetson;
mod misuse;
mod persistent;
mod planted;
mod probes;
mod process;
mod property;
mod report;
mod sarif;
mod scale;
mod signals;
mod streams;
mod verdict;
