//! Tells a signal that was sent to our whole process group from one that was sent to us alone.
//!
//! A terminal or a notebook signals the group, so the program has had such a signal already. Many
//! programs take a second one for "abort now". The signal itself does not say how it was sent. So an
//! idle process, the witness, stays in the group with all signals blocked, and lists those that it has
//! got whenever it is asked.

use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::signals;

/// The witness is this same program under another name, so that `pkill curail` does not reach it.
const NAME: &str = "signal-witness";
/// How long after the witness has got a signal we may still get ours.
const LONGEST_DELAY: Duration = Duration::from_millis(200);

pub struct Witness {
    process: Option<Child>,
    /// The signals that it has got lately, each with its sender and with when we learnt of it.
    seen: Vec<([i32; 2], Instant)>,
}

/// If this process was started as a witness, this does that job and exits.
pub fn serve_if_witness() {
    if std::env::args_os().next().is_some_and(|name| name == NAME) {
        while io::stdin().read_exact(&mut [0]).is_ok() {
            let numbers = signals::pending().flat_map(|signal| identity(&signal)).chain([0, 0]);
            let answer: Vec<u8> = numbers.flat_map(i32::to_ne_bytes).collect();
            _ = io::stdout().write_all(&answer).and_then(|()| io::stdout().flush());
        }
        std::process::exit(0);
    }
}

fn identity(signal: &libc::siginfo_t) -> [i32; 2] {
    // SAFETY: the record is plain data. For a signal from the kernel, the field is zero.
    [signal.si_signo, unsafe { signal.si_pid() }]
}

impl Witness {
    pub fn start() -> Self {
        let mut witness = Command::new("/proc/self/exe");
        witness.arg0(NAME).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let block_all = || {
            signals::block_all();
            Ok(())
        };
        // SAFETY: between fork and exec there is only a system call.
        unsafe { witness.pre_exec(block_all) };
        Self { process: witness.spawn().ok(), seen: Vec::new() }
    }

    /// Learns which signals the group has got. This is for after we have taken our own.
    pub fn ask(&mut self) -> Option<()> {
        self.seen.retain(|(_, when)| when.elapsed() < LONGEST_DELAY);
        let process = self.process.as_mut()?;
        process.stdin.as_mut()?.write_all(&[0]).ok()?;
        loop {
            let mut answer = [[0; 4]; 2];
            process.stdout.as_mut()?.read_exact(answer.as_flattened_mut()).ok()?;
            match answer.map(i32::from_ne_bytes) {
                [0, _] => return Some(()),
                signal => self.seen.push((signal, Instant::now())),
            }
        }
    }

    pub fn has_had(&mut self, signal: &libc::siginfo_t) -> bool {
        let found = self.seen.iter().position(|(seen, _)| *seen == identity(signal));
        // Real-time signals are counted. The others merge while they are pending, so one that the
        // witness has got may stand for several of ours.
        found.filter(|_| signal.si_signo >= libc::SIGRTMIN()).map(|at| self.seen.remove(at));
        found.is_some()
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        self.process
            .iter_mut()
            .for_each(|process| _ = process.kill().and_then(|()| process.wait()));
    }
}
