//! Finds out whether a seccomp filter would kill the program for the interposer's system calls.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

/// The calls that few programs make, and that a filter may therefore not expect.
const UNCOMMON: [libc::c_long; 4] = [
    libc::SYS_perf_event_open,
    libc::SYS_pkey_alloc,
    libc::SYS_pkey_mprotect,
    libc::SYS_process_vm_readv,
];

/// This process's seccomp mode, if a child survives those calls in it. They may still fail.
pub fn permissive_mode() -> Option<i32> {
    let mut status = 0;
    // SAFETY: the child only makes system calls, whose arguments are invalid, so they do nothing.
    let mode = unsafe {
        let mode = libc::prctl(libc::PR_GET_SECCOMP);
        match if mode > 0 { libc::fork() } else { return Some(mode) } {
            0 => {
                libc::prctl(libc::PR_SET_DUMPABLE, 0);
                UNCOMMON.iter().for_each(|&call| _ = libc::syscall(call, -1, -1, -1, -1, -1, -1));
                libc::_exit(0)
            }
            child => (child > 0 && libc::waitpid(child, &mut status, 0) == child).then_some(mode),
        }
    };
    mode.filter(|_| ExitStatus::from_raw(status).success())
}
