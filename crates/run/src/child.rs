//! Runs the program so that its streams, its signals and its end are as they would be without us.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::time::Duration;

use libc::{SIGCHLD, SIGCONT, SIGPIPE, SIGSTOP, SIGTSTP, siginfo_t};

use crate::witness::Witness;
use crate::{Failure, signals};

/// A sender that works through a list of processes gets this long to reach the witness too.
const SENDERS_PAUSE: Duration = Duration::from_millis(10);

/// What this process has inherited, and Rust's runtime changes before `main`.
struct Inherited {
    on_broken_pipe: libc::sighandler_t,
    closed_streams: [bool; 3],
}

static INHERITED: OnceLock<Inherited> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = note_inherited;

extern "C" fn note_inherited() {
    // SAFETY: an action is plain data, and both calls only ask.
    INHERITED.get_or_init(|| unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(SIGPIPE, std::ptr::null(), &mut action);
        let closed_streams = [0, 1, 2].map(|stream| libc::fcntl(stream, libc::F_GETFD) < 0);
        Inherited { on_broken_pipe: action.sa_sigaction, closed_streams }
    });
}

/// All signals stay blocked afterwards, so that a late one does not cost the report.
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
    let (mask, inherited) = (signals::block_all(), INHERITED.get().expect("the loader has set it"));
    // SAFETY: we must be able to wait for the program, even if our parent ignores its own children.
    let on_child = unsafe { libc::signal(SIGCHLD, libc::SIG_DFL) };
    // SAFETY: between fork and exec there are only system calls.
    unsafe {
        program.pre_exec(move || {
            // The one signal that cannot be passed on would otherwise leave the program running.
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            libc::signal(SIGCHLD, on_child);
            libc::signal(SIGPIPE, inherited.on_broken_pipe);
            (0..)
                .zip(inherited.closed_streams)
                .for_each(|(at, is)| _ = is.then(|| libc::close(at)));
            libc::sigprocmask(libc::SIG_SETMASK, &mask, null_mut());
            Ok(())
        });
    }
    // These are a shell's statuses for the same.
    let refuse = |why: std::io::Error| Failure {
        message: format!("cannot run {}: {why}", command[0].display()),
        status: if why.kind() == ErrorKind::NotFound { 127 } else { 126 },
    };
    let witness = Witness::start();
    Ok(supervise(program.spawn().map_err(refuse)?.id() as i32, witness))
}

/// Passes signals on until the program has ended.
fn supervise(program: i32, mut witness: Witness) -> ExitStatus {
    let mut is_asked_to_stop = false;
    loop {
        let mut status = 0;
        // SAFETY: the program is our child, and the pointer is to a live local.
        if unsafe { libc::waitpid(program, &mut status, libc::WNOHANG | libc::WUNTRACED) }
            == program
        {
            match ExitStatus::from_raw(status).stopped_signal() {
                None => return ExitStatus::from_raw(status),
                // Whoever has stopped just the program will continue just the program.
                Some(SIGSTOP) if !is_asked_to_stop => {}
                // The shell waits for us, and must see the job stop.
                Some(signal) => signals::suffer(signal),
            }
        }
        let Some(first) = signals::take(None).filter(is_for_program) else { continue };
        std::thread::sleep(SENDERS_PAUSE);
        let taken: Vec<_> =
            [first].into_iter().chain(signals::pending().filter(is_for_program)).collect();
        witness.ask();
        for signal in taken {
            is_asked_to_stop =
                signal.si_signo == SIGTSTP || is_asked_to_stop && signal.si_signo != SIGCONT;
            pass_on(&signal, program, witness.has_had(&signal));
        }
    }
}

/// It is not if the kernel tells us of our own children with it, or if we have caused it ourselves.
fn is_for_program(signal: &siginfo_t) -> bool {
    // SAFETY: the record is plain data.
    let sender = unsafe { signal.si_pid() };
    !(signal.si_signo == SIGCHLD && signal.si_code > 0) && sender != std::process::id() as i32
}

fn pass_on(signal: &siginfo_t, program: i32, is_for_group: bool) {
    // SAFETY: the record is plain data, and the program has not been reaped, so the id is still its.
    unsafe {
        let target = match (is_for_group, signal.si_pid() == program) {
            // A program that has made a group of its own would alone have been the leader of ours.
            (true, false) if libc::getpgid(program) != libc::getpgrp() => program,
            (true, _) => return,
            // The program has signalled its parent, as some servers do when they are ready.
            (false, true) => libc::getppid(),
            (false, false) => program,
        };
        match signal.si_code {
            libc::SI_QUEUE => libc::sigqueue(target, signal.si_signo, signal.si_value()),
            _ => libc::kill(target, signal.si_signo),
        };
    }
}

/// The program's status. If a signal has ended it, this does not return.
pub fn end_as(status: ExitStatus) -> u8 {
    let Some(signal) = status.signal() else { return status.code().unwrap_or_default() as u8 };
    // SAFETY: this only prevents a core dump, which would be of the wrong process.
    unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0) };
    signals::suffer(signal);
    128 + signal as u8
}
