//! Sets of signals, and taking them one at a time.

use std::mem::zeroed;
use std::ptr::null_mut;
use std::time::Duration;

use libc::{siginfo_t, sigset_t};

pub fn set_of(signals: impl IntoIterator<Item = i32>) -> sigset_t {
    // SAFETY: a set is plain data, and one of zeros is empty.
    let mut set = unsafe { zeroed() };
    // SAFETY: the set is live.
    signals.into_iter().for_each(|signal| _ = unsafe { libc::sigaddset(&mut set, signal) });
    set
}

fn all() -> sigset_t {
    set_of(1..=libc::SIGRTMAX())
}

/// Blocks every signal that can be blocked, and returns the mask from before.
pub fn block_all() -> sigset_t {
    let mut before = set_of([]);
    // SAFETY: both sets are live.
    unsafe { libc::sigprocmask(libc::SIG_BLOCK, &all(), &mut before) };
    before
}

/// Takes a pending signal. Without a `limit`, this waits until there is one or the process is continued.
pub fn take(limit: Option<Duration>) -> Option<siginfo_t> {
    let limit = limit.map(|limit| libc::timespec {
        tv_sec: limit.as_secs() as _,
        tv_nsec: limit.subsec_nanos().into(),
    });
    // SAFETY: the record is plain data, and all that the pointers name is live.
    unsafe {
        let (mut info, limit) = (zeroed(), limit.as_ref().map_or(std::ptr::null(), |limit| limit));
        (libc::sigtimedwait(&all(), &mut info, limit) > 0).then_some(info)
    }
}

/// Takes all the signals that are pending.
pub fn pending() -> impl Iterator<Item = siginfo_t> {
    std::iter::from_fn(|| take(Some(Duration::ZERO)))
}

/// Has `signal` do to this process what it does by default, which is to end it or to stop it.
pub fn suffer(signal: i32) {
    let mut before = set_of([]);
    // SAFETY: these only change how this process takes the signal.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
        libc::sigprocmask(libc::SIG_UNBLOCK, &set_of([signal]), &mut before);
        libc::sigprocmask(libc::SIG_SETMASK, &before, null_mut());
    }
}
