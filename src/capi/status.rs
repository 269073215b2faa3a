//! Statuses, messages and the library's version.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

use self::curail_status::*;
use super::arguments::decode;
use super::guard;
use crate::base::error::ErrorKind;

/// The outcome of a call. Later versions may add failures.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum curail_status {
    /// The call succeeded.
    CURAIL_OK = 0,
    /// A call with `CURAIL_TRY` would have had to wait, or the call conflicts with an open map or
    /// scope.
    CURAIL_ERROR_BUSY = 1,
    /// The wait's time ran out. The work goes on.
    CURAIL_ERROR_TIMEOUT = 2,
    /// The pipeline or channel is closed, and has no more frames or slots to give.
    CURAIL_ERROR_CLOSED = 3,
    /// An argument is out of range, or does not suit the call.
    CURAIL_ERROR_INVALID_ARGUMENT = 4,
    /// A handle is NULL, destroyed or of another type.
    CURAIL_ERROR_INVALID_HANDLE = 5,
    /// No working driver was found.
    CURAIL_ERROR_NO_DRIVER = 6,
    /// There is no such GPU.
    CURAIL_ERROR_NO_DEVICE = 7,
    /// Memory ran out, even after pending releases were reclaimed.
    CURAIL_ERROR_OUT_OF_MEMORY = 8,
    /// The device or the driver lacks the feature.
    CURAIL_ERROR_UNSUPPORTED = 9,
    /// The module's code is broken, or was not built for this GPU.
    CURAIL_ERROR_INVALID_CODE = 10,
    /// No kernel, variable or driver function has that name.
    CURAIL_ERROR_NOT_FOUND = 11,
    /// A file or another resource of the operating system failed.
    CURAIL_ERROR_IO = 12,
    /// The objects belong to different contexts, or the context has other flags than those wanted.
    CURAIL_ERROR_WRONG_CONTEXT = 13,
    /// The call is not allowed on this thread, or from this kind of callback.
    CURAIL_ERROR_WRONG_THREAD = 14,
    /// The call cannot be part of a graph capture.
    CURAIL_ERROR_CAPTURE = 15,
    /// A kernel faulted. The context cannot be used again.
    CURAIL_ERROR_FATAL = 16,
    /// The context was reset or destroyed by its other users.
    CURAIL_ERROR_CONTEXT_LOST = 17,
    /// The process was forked after the driver had started.
    CURAIL_ERROR_FORKED = 18,
    /// The driver gave an error that fits no other kind.
    CURAIL_ERROR_DRIVER = 19,
    /// The call ran into a bug in curail, and returned instead of crashing.
    CURAIL_ERROR_PANIC = 20,
}

/// Names each status, and pairs it with its kind in both directions.
macro_rules! statuses {
    ($($kind:ident => $status:ident,)*) => {
        impl From<ErrorKind> for curail_status {
            fn from(kind: ErrorKind) -> Self {
                match kind {
                    $(ErrorKind::$kind => $status,)*
                }
            }
        }

        pub(super) const KINDS: &[(curail_status, ErrorKind)] = &[$(($status, ErrorKind::$kind)),*];

        const NAMES: &[(curail_status, &str)] = &[
            (CURAIL_OK, "CURAIL_OK\0"),
            $(($status, concat!(stringify!($status), "\0")),)*
            (CURAIL_ERROR_PANIC, "CURAIL_ERROR_PANIC\0"),
        ];
    };
}

statuses! {
    Busy => CURAIL_ERROR_BUSY,
    Timeout => CURAIL_ERROR_TIMEOUT,
    Closed => CURAIL_ERROR_CLOSED,
    InvalidArgument => CURAIL_ERROR_INVALID_ARGUMENT,
    InvalidHandle => CURAIL_ERROR_INVALID_HANDLE,
    NoDriver => CURAIL_ERROR_NO_DRIVER,
    NoDevice => CURAIL_ERROR_NO_DEVICE,
    OutOfMemory => CURAIL_ERROR_OUT_OF_MEMORY,
    Unsupported => CURAIL_ERROR_UNSUPPORTED,
    InvalidCode => CURAIL_ERROR_INVALID_CODE,
    NotFound => CURAIL_ERROR_NOT_FOUND,
    Io => CURAIL_ERROR_IO,
    WrongContext => CURAIL_ERROR_WRONG_CONTEXT,
    WrongThread => CURAIL_ERROR_WRONG_THREAD,
    Capture => CURAIL_ERROR_CAPTURE,
    Fatal => CURAIL_ERROR_FATAL,
    ContextLost => CURAIL_ERROR_CONTEXT_LOST,
    Forked => CURAIL_ERROR_FORKED,
    Driver => CURAIL_ERROR_DRIVER,
}

/// The version of the loaded library, encoded like `CURAIL_VERSION`. That macro is the version of
/// the header.
#[unsafe(no_mangle)]
pub extern "C" fn curail_version() -> u32 {
    let parts = [
        env!("CARGO_PKG_VERSION_MAJOR"),
        env!("CARGO_PKG_VERSION_MINOR"),
        env!("CARGO_PKG_VERSION_PATCH"),
    ];
    parts.iter().fold(0, |version, part| version * 1000 + part.parse().unwrap_or(0))
}

/// The name of a status, such as "CURAIL_ERROR_BUSY", or "unknown status". The string is never
/// freed.
#[unsafe(no_mangle)]
pub extern "C" fn curail_status_name(status: MaybeUninit<curail_status>) -> *const c_char {
    const UNKNOWN: &CStr = c"unknown status";
    decode(status, NAMES, "status").map_or(UNKNOWN.as_ptr(), |name| name.as_ptr().cast())
}

/// Describes this thread's last failure: the operation, the object, the cause and a remedy.
///
/// The result is never NULL. The string is valid until this thread makes another call that returns
/// a status, or until the thread ends. A successful call does not clear the message.
#[unsafe(no_mangle)]
pub extern "C" fn curail_error_message() -> *const c_char {
    guard::message()
}

/// The driver's `CUresult` in this thread's last failure, or 0 if the driver had no part in it.
#[unsafe(no_mangle)]
pub extern "C" fn curail_error_driver_code() -> u32 {
    guard::driver_code()
}
