//! What the current thread is, and so what it may do.
//!
//! These thread-locals have no destructors, so they still work in a program's static destructors.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};

use super::error::{Error, ErrorKind, Result};
use super::{mode, os};

/// The kind of user code that a thread is running on the library's behalf.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum UserCode {
    /// A completion callback or a release hook: it may call the library, but not wait.
    Callback,
    /// A stream-ordered host function: the driver forbids every CUDA call.
    HostFunction,
}

thread_local! {
    static USER_CODE: Cell<Option<UserCode>> = const { Cell::new(None) };
    static ID: Cell<u64> = const { Cell::new(0) };
}

/// A number that no other thread of the process has had.
pub(crate) fn id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    if ID.get() == 0 {
        ID.set(NEXT.fetch_add(1, Ordering::Relaxed));
    }
    ID.get()
}

/// Runs user code. A panic in it has been printed by the panic hook, and goes no further.
pub(crate) fn run_user_code(kind: UserCode, code: impl FnOnce()) {
    let outer = USER_CODE.replace(Some(kind));
    let run = || {
        if let Err(payload) = catch_unwind(AssertUnwindSafe(code)) {
            // Dropping it runs user code too.
            std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(payload))));
        }
    };
    if kind == UserCode::HostFunction {
        mode::in_host_function(run)
    } else {
        run()
    }
    USER_CODE.set(outer);
}

#[inline]
pub(crate) fn refuse_in_host_function() -> Result<()> {
    if USER_CODE.get() == Some(UserCode::HostFunction) {
        return Err(Error::new(
            ErrorKind::WrongThread,
            "a stream-ordered host function must not call CUDA; use a completion callback",
        ));
    }
    Ok(())
}

/// Whether this thread may wait for something that the monitor is to bring about. It may not in a
/// callback, which runs on the monitor, nor once the monitor has stopped for the process's exit.
pub(crate) fn can_wait_for_monitor() -> bool {
    USER_CODE.get().is_none() && !os::is_exiting()
}

pub(crate) fn refuse_waiting_in_callback() -> Result<()> {
    if USER_CODE.get().is_some() {
        return Err(Error::new(
            ErrorKind::WrongThread,
            "a callback must not wait, as that would hold up every other; register another \
             callback, or hand the work to a thread of your own",
        ));
    }
    Ok(())
}
