//! Runs the program so that its streams, its signals and its end are as they would be without us.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::mem::zeroed;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::ptr::null_mut;
use std::time::Duration;

use libc::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, sigset_t};

use crate::Failure;

const PASSED_ON: [i32; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];

/// The signals that it passes on stay blocked afterwards, so that a late one does not cost the report.
pub fn run(
    command: &[OsString],
    environment: &[(&str, Option<OsString>)],
) -> Result<ExitStatus, Failure> {
    let mut program = Command::new(&command[0]);
    program.args(&command[1..]);
    for (name, value) in environment {
        match value {
            Some(value) => program.env(name, value),
            None => program.env_remove(name),
        };
    }
    let awaited = set_of(PASSED_ON.into_iter().chain([SIGCHLD]));
    // SAFETY: the sets are live, and between fork and exec there are only system calls.
    unsafe {
        let (mut mask, on_child) = (zeroed(), libc::signal(SIGCHLD, libc::SIG_DFL));
        libc::sigprocmask(libc::SIG_BLOCK, &awaited, &mut mask);
        program.pre_exec(move || {
            // The one signal that cannot be passed on would otherwise leave the program running.
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            libc::signal(SIGCHLD, on_child);
            libc::sigprocmask(libc::SIG_SETMASK, &mask, null_mut());
            Ok(())
        });
    }
    // These are a shell's statuses for the same.
    let refuse = |why: std::io::Error| Failure {
        message: format!("cannot run {}: {why}", command[0].display()),
        status: if why.kind() == ErrorKind::NotFound { 127 } else { 126 },
    };
    let (mut witness, mut child) = (Witness::new(), program.spawn().map_err(refuse)?);
    loop {
        if let Some(status) = child.try_wait().map_err(refuse)? {
            return Ok(status);
        }
        // SAFETY: the set is live.
        let signal = unsafe { libc::sigwaitinfo(&awaited, null_mut()) };
        if PASSED_ON.contains(&signal) && !witness.has_had_signal() {
            // SAFETY: the child has not been reaped.
            unsafe { libc::kill(child.id() as i32, signal) };
        }
    }
}

/// An idle process of our group. A signal that ends it was sent to the whole group, as by a terminal or
/// a notebook, so the program has had it already. Many programs take a second one for "abort now".
struct Witness(Option<Child>);

impl Witness {
    fn new() -> Self {
        let mut idle = Command::new("/bin/cat");
        idle.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        // SAFETY: between fork and exec there are only system calls.
        unsafe {
            idle.pre_exec(|| {
                libc::setrlimit(libc::RLIMIT_CORE, &zeroed());
                PASSED_ON.iter().for_each(|&signal| _ = libc::signal(signal, libc::SIG_DFL));
                libc::sigprocmask(libc::SIG_SETMASK, &set_of([]), null_mut());
                Ok(())
            })
        };
        Self(idle.spawn().ok())
    }

    /// Ends it, and starts the next. If it has been sent a signal, that is what it ends by.
    fn has_had_signal(&mut self) -> bool {
        // The sender may still be working through the group.
        std::thread::sleep(Duration::from_millis(10));
        let ended = std::mem::replace(self, Self::new()).0.and_then(|mut idle| idle.wait().ok());
        ended.is_some_and(|status| status.signal().is_some())
    }
}

/// The program's status. If a signal has ended it, this does not return.
pub fn end_as(status: ExitStatus) -> u8 {
    let Some(signal) = status.signal() else { return status.code().unwrap_or_default() as u8 };
    // SAFETY: these only change how this process takes the signal. A core would be the wrong one's.
    unsafe {
        libc::prctl(libc::PR_SET_DUMPABLE, 0);
        libc::signal(signal, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_UNBLOCK, &set_of([signal]), null_mut());
        libc::raise(signal);
    }
    128 + signal as u8
}

fn set_of(signals: impl IntoIterator<Item = i32>) -> sigset_t {
    // SAFETY: a set is plain data, and one of zeros is empty.
    unsafe {
        let mut set = zeroed();
        signals.into_iter().for_each(|signal| _ = libc::sigaddset(&mut set, signal));
        set
    }
}
