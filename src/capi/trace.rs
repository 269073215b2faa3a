//! The timeline.

use std::ffi::c_char;

use super::arguments;
use super::guard::guard;
use super::status::curail_status;
use crate::trace;

/// Starts recording a timeline to the file at `path`, for Perfetto and `curail explain`. The
/// environment variable `CURAIL_TRACE=file.json` does the same for a whole run. If a trace is
/// already running, it is stopped first. Blocks on the file system.
///
/// The file is written by `curail_trace_flush`, by `curail_trace_stop` and at exit. A trace keeps
/// its first 500,000 records, and only counts the rest. The environment variable
/// `CURAIL_TRACE_RECORDS` changes that limit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_trace_start(path: *const c_char) -> curail_status {
    // SAFETY: the caller passes a C string.
    guard("start a trace", |_| trace::start(unsafe { arguments::path(path) }?))
}

/// Rewrites the trace file with all work that has finished so far, and keeps tracing. Does nothing
/// if no trace is running. Blocks on the file system, but never waits for the GPU.
#[unsafe(no_mangle)]
pub extern "C" fn curail_trace_flush() -> curail_status {
    guard("write the trace", |_| trace::flush())
}

/// Writes the trace file as `curail_trace_flush` does, blocks in the same way, and then ends the
/// trace. The trace ends even if the file cannot be written.
#[unsafe(no_mangle)]
pub extern "C" fn curail_trace_stop() -> curail_status {
    guard("write the trace", |_| trace::stop())
}
