//! Runs the program so that its streams, its signals and its end are as they would be without us.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::ptr::null_mut;
use std::sync::OnceLock;

use libc::{SIGCHLD, SIGPIPE};

use crate::run::folder::Folder;
use crate::run::relay::Relay;
use crate::run::{Failure, descriptors, signals};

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

/// Runs the program with the signal `mask` that this process had before it blocked all signals.
pub fn run(
    command: &[OsString],
    folder: &Folder,
    mask: libc::sigset_t,
    relay: &mut Relay,
) -> Result<ExitStatus, Failure> {
    let mut program = Command::new(&command[0]);
    program.args(&command[1..]);
    folder.set_environment(&mut program);
    let inherited = INHERITED.get().expect("the loader has set it");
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
    let id = program.spawn().map_err(refuse)?.id();
    descriptors::close_inherited();
    descriptors::close_input_and_output();
    Ok(relay.until_end_of(id as i32))
}

/// The program's status. If a signal has ended it, this does not return.
pub fn end_as(status: ExitStatus) -> u8 {
    let Some(signal) = status.signal() else { return status.code().unwrap_or_default() as u8 };
    // SAFETY: this only prevents a core dump, which would be of the wrong process.
    unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0) };
    signals::suffer(signal);
    128 + signal as u8
}
