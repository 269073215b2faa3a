//! How the process moves pageable memory.

use std::mem::MaybeUninit;

use self::curail_upload_method::*;
use super::arguments::{decode, give};
use super::guard::guard;
use super::status::curail_status;
use crate::UploadMethod;

/// How uploads of 64 MiB and more write their staging. Which is faster depends on the machine.
#[repr(u32)]
#[derive(Clone, Copy)]
pub enum curail_upload_method {
    /// Those of 256 MiB and more, and `curail_process`, use whichever they measure to be faster. Shorter
    /// ones stream.
    CURAIL_UPLOAD_AUTOMATIC = 0,
    /// With stores that go past the CPU's cache. It takes the least CPU time, but each byte crosses the
    /// memory bus three times.
    CURAIL_UPLOAD_STREAMING = 1,
    /// With plain stores, so that the GPU can read staging out of a large cache. A plain upload or a file
    /// still streams its last chunks, up to 32 MiB.
    CURAIL_UPLOAD_CACHED = 2,
}

/// Sets how many threads help with the process's uploads and downloads, up to 64.
///
/// They start on first use and sleep when idle. With zero, each transfer's own thread copies. The
/// default is `CURAIL_THREADS`, or else follows from the number of cores.
#[unsafe(no_mangle)]
pub extern "C" fn curail_set_transfer_threads(count: usize) -> curail_status {
    guard("set the transfer threads", |_| crate::set_transfer_threads(count))
}

/// How many threads help with uploads and downloads.
#[unsafe(no_mangle)]
pub extern "C" fn curail_get_transfer_threads(
    count: Option<&mut MaybeUninit<usize>>,
) -> curail_status {
    guard("count the transfer threads", |_| give(count, crate::transfer_threads))
}

/// Fixes the method of the process's long uploads, or leaves it to them. The default is
/// `CURAIL_UPLOAD_METHOD`, or else automatic.
#[unsafe(no_mangle)]
pub extern "C" fn curail_set_upload_method(
    method: MaybeUninit<curail_upload_method>,
) -> curail_status {
    let methods = [
        (CURAIL_UPLOAD_AUTOMATIC, None),
        (CURAIL_UPLOAD_STREAMING, Some(UploadMethod::Streaming)),
        (CURAIL_UPLOAD_CACHED, Some(UploadMethod::Cached)),
    ];
    guard("set the upload method", |_| {
        crate::set_upload_method(decode(method, &methods, "curail_upload_method")?)
    })
}

/// The method that long uploads are using now, which is never `CURAIL_UPLOAD_AUTOMATIC`.
#[unsafe(no_mangle)]
pub extern "C" fn curail_get_upload_method(
    method: Option<&mut MaybeUninit<curail_upload_method>>,
) -> curail_status {
    guard("ask for the upload method", |_| {
        give(method, || match crate::upload_method()? {
            UploadMethod::Streaming => Ok(CURAIL_UPLOAD_STREAMING),
            UploadMethod::Cached => Ok(CURAIL_UPLOAD_CACHED),
        })
    })
}
