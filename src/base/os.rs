//! What the library needs from the operating system: settings, fork and exit, its own file.

use std::cell::Cell;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};
use std::time::{Duration, Instant};

use super::error::{Error, ErrorKind, Result};
use super::mode::Mode;

/// A wait behind a long kernel must not hold up the process's exit for ever.
pub(crate) const EXIT_PATIENCE: Duration = Duration::from_secs(5);

static EXITING: AtomicBool = AtomicBool::new(false);
static BACKGROUND_JOBS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static IN_BACKGROUND_JOB: Cell<bool> = const { Cell::new(false) };
}

/// An environment variable that is set and not empty. A setuid program sees none.
pub(crate) fn setting(name: &str) -> Option<OsString> {
    if native::is_privileged() {
        return None;
    }
    std::env::var_os(name).filter(|value| !value.is_empty())
}

/// Whether a yes-or-no setting is on.
pub(crate) fn switch(name: &str) -> bool {
    setting(name).is_some_and(|value| value != "0")
}

/// In a forked child every lock may be held by a thread that no longer exists.
#[inline]
pub(crate) fn is_forked() -> bool {
    Mode::Forked.is_on()
}

#[inline]
pub(crate) fn refuse_after_fork() -> Result<()> {
    if is_forked() {
        return Err(Error::new(
            ErrorKind::Forked,
            "this process is the child of a fork made after CUDA had started, which the driver \
             does not support; fork first, or exec",
        ));
    }
    Ok(())
}

pub(crate) fn is_exiting() -> bool {
    EXITING.load(SeqCst)
}

/// For a wait that one of our own threads may have to end, which none does once the exit has begun.
pub(crate) fn refuse_waiting_at_exit() -> Result<()> {
    if is_exiting() {
        let detail = "the process is exiting, so a transfer of these bytes may never finish";
        return Err(Error::new(ErrorKind::Busy, detail));
    }
    Ok(())
}

/// Runs a job of one of our own threads, unless the process has begun to exit. Exit waits for it,
/// so that the driver is not torn down under a call.
pub(crate) fn unless_exiting(job: impl FnOnce()) -> bool {
    BACKGROUND_JOBS.fetch_add(1, SeqCst);
    let running = !is_exiting();
    if running {
        IN_BACKGROUND_JOB.set(true);
        job();
        IN_BACKGROUND_JOB.set(false);
    }
    BACKGROUND_JOBS.fetch_sub(1, SeqCst);
    running
}

/// Call after `cuInit`: exit handlers run in reverse, so ours then runs before the driver's.
pub(crate) fn watch_fork_and_exit() {
    extern "C" fn at_exit() {
        EXITING.store(true, SeqCst);
        // A callback may be what calls `exit`.
        let (start, own) = (Instant::now(), usize::from(IN_BACKGROUND_JOB.get()));
        while !is_forked() && BACKGROUND_JOBS.load(SeqCst) > own && start.elapsed() < EXIT_PATIENCE
        {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
    native::stay_loaded();
    native::watch_fork();
    on_exit(at_exit);
}

/// Has `handler` called when the process exits normally.
pub(crate) fn on_exit(handler: extern "C" fn()) {
    unsafe extern "C" {
        fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
    }
    // SAFETY: the handler's code stays loaded for the life of the process.
    unsafe { atexit(handler) };
}

/// The library or program that this code is linked into.
pub(crate) fn own_file() -> Option<PathBuf> {
    native::own_file()
}

#[cfg(unix)]
mod native {
    use std::ffi::{CStr, OsStr};
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    pub(super) fn is_privileged() -> bool {
        // SAFETY: reads a value that the kernel gave the process at its start.
        #[cfg(target_os = "linux")]
        return unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
        // SAFETY: these calls have no preconditions.
        #[cfg(not(target_os = "linux"))]
        return unsafe { libc::getuid() != libc::geteuid() || libc::getgid() != libc::getegid() };
    }

    pub(super) fn watch_fork() {
        extern "C" fn in_child() {
            Mode::Forked.set(true);
        }
        // SAFETY: the handler only changes an atomic, which is safe between fork and exec.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    }

    /// Our threads and handlers outlive a `dlclose` of whichever library this code is linked into.
    pub(super) fn stay_loaded() {
        if let Some(name) = own_name() {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            // SAFETY: the name is a C string, and `RTLD_NOLOAD` runs no code.
            unsafe { libc::dlopen(name.as_ptr(), flags) };
        }
    }

    pub(super) fn own_file() -> Option<PathBuf> {
        own_name().map(|name| OsStr::from_bytes(name.to_bytes()).into())
    }

    fn own_name() -> Option<std::ffi::CString> {
        // SAFETY: `Dl_info` is plain data; `dladdr` takes any address and gives a C string.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            (libc::dladdr((&raw const EXITING).cast(), &mut info) != 0 && !info.dli_fname.is_null())
                .then(|| CStr::from_ptr(info.dli_fname).to_owned())
        }
    }
}

#[cfg(not(unix))]
mod native {
    use super::*;

    pub(super) fn is_privileged() -> bool {
        false
    }

    pub(super) fn watch_fork() {}

    pub(super) fn stay_loaded() {
        const FROM_ADDRESS_AND_PIN: u32 = 4 | 1;
        unsafe extern "system" {
            fn GetModuleHandleExW(flags: u32, address: *const u16, module: *mut usize) -> i32;
        }
        // SAFETY: with these flags the second argument is any address inside the module.
        unsafe { GetModuleHandleExW(FROM_ADDRESS_AND_PIN, (&raw const EXITING).cast(), &mut 0) };
    }

    pub(super) fn own_file() -> Option<PathBuf> {
        None
    }
}
