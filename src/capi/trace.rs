//! The timeline.

use std::ffi::c_char;

use super::arguments;
use super::guard::guard;
use super::status::curail_status;
use crate::trace;

/// Begins a timeline for Perfetto and `curail explain`, as `CURAIL_TRACE=file.json` does for a
/// whole run. A trace that is under way is stopped first. Blocks on the file system.
///
/// The file is written by a flush, by a stop and at exit. It keeps the first 500,000 records, or
/// as many as `CURAIL_TRACE_RECORDS` says, and counts the rest.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_trace_start(path: *const c_char) -> curail_status {
    // SAFETY: the caller passes a C string.
    guard("start a trace", |_| trace::start(unsafe { arguments::path(path) }?))
}

/// Writes the file afresh with all that has finished so far, if there is a trace, and goes on.
/// Blocks on the file system, but never for the GPU.
#[unsafe(no_mangle)]
pub extern "C" fn curail_trace_flush() -> curail_status {
    guard("write the trace", |_| trace::flush())
}

/// The same, blocking likewise, and ends the trace, even if the file cannot be written.
#[unsafe(no_mangle)]
pub extern "C" fn curail_trace_stop() -> curail_status {
    guard("write the trace", |_| trace::stop())
}
