//! What the library needs from the operating system: settings, fork and exit, its own file.

use std::cell::Cell;
use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};
use std::time::{Duration, Instant};

use super::error::{Error, ErrorKind, Result};
use super::system::process;
pub(crate) use super::system::process::{on_exit, threads_are_gone};

/// A wait behind a long kernel must not hold up the process's exit for ever.
pub(crate) const EXIT_PATIENCE: Duration = Duration::from_secs(5);

static EXITING: AtomicBool = AtomicBool::new(false);
static BACKGROUND_JOBS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static IN_BACKGROUND_JOB: Cell<bool> = const { Cell::new(false) };
}

/// An environment variable that is set and not empty. A setuid program sees none.
pub(crate) fn setting(name: &str) -> Option<OsString> {
    if process::is_privileged() {
        return None;
    }
    std::env::var_os(name).filter(|value| !value.is_empty())
}

/// Whether a yes-or-no setting is on.
pub(crate) fn switch(name: &str) -> bool {
    setting(name).is_some_and(|value| value != "0")
}

/// Fails in the child of a fork, and during the last stage of an exit on Windows.
#[inline]
pub(crate) fn refuse_without_threads() -> Result<()> {
    if threads_are_gone() {
        return Err(Error::new(ErrorKind::Forked, process::WHY_THREADS_ARE_GONE));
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

/// Puts this thread to sleep for good, in the middle of a job. The exit then does not wait for that job.
pub(crate) fn abandon_job() -> ! {
    if IN_BACKGROUND_JOB.replace(false) {
        BACKGROUND_JOBS.fetch_sub(1, SeqCst);
    }
    loop {
        std::thread::park();
    }
}

/// Call after `cuInit`: exit handlers run in reverse, so ours then runs before the driver's.
pub(crate) fn watch_fork_and_exit() {
    extern "C" fn at_exit() {
        if EXITING.swap(true, SeqCst) {
            return;
        }
        // A callback may be what calls `exit`.
        let (start, own) = (Instant::now(), usize::from(IN_BACKGROUND_JOB.get()));
        while !threads_are_gone()
            && BACKGROUND_JOBS.load(SeqCst) > own
            && start.elapsed() < EXIT_PATIENCE
        {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
    process::prepare_for_threads();
    on_exit(at_exit);
}

/// The library or program that this code is linked into.
pub(crate) fn own_file() -> Option<PathBuf> {
    curail_sys::file_of((&raw const EXITING).cast())
}

/// A random number for some shareable memory, which is also valid as an offset in a file.
pub(crate) fn random_identity() -> u64 {
    RandomState::new().hash_one(std::process::id()) >> 2
}
