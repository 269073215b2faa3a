//! Runs the program so that its streams, its signals and its end are as they would be without us.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::mem::zeroed;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::ptr::null_mut;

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
    let mut child = program.spawn().map_err(refuse)?;
    loop {
        if let Some(status) = child.try_wait().map_err(refuse)? {
            return Ok(status);
        }
        // SAFETY: the information is plain data, and the child has not been reaped.
        unsafe {
            let mut info = zeroed();
            let signal = libc::sigwaitinfo(&awaited, &mut info);
            // The terminal sends an interrupt to the program too, but a hang-up to its leader alone.
            if PASSED_ON.contains(&signal) && (info.si_code != libc::SI_KERNEL || signal == SIGHUP)
            {
                libc::kill(child.id() as i32, signal);
            }
        }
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
