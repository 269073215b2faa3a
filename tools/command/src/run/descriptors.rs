//! Lets go of the descriptors that are meant for the program. A reader that waits for the program to
//! close a pipe would otherwise wait for us too.

use std::fs::{self, File};
use std::os::fd::AsRawFd;

/// Closes all but the standard streams. Our own descriptors differ in being closed on `exec`.
pub fn close_inherited() {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let numbers: Vec<i32> =
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for number in numbers.into_iter().filter(|&number| number > 2) {
        // SAFETY: no object of ours owns a descriptor that has no flags.
        unsafe { (libc::fcntl(number, libc::F_GETFD) == 0).then(|| libc::close(number)) };
    }
}

/// Standard error is kept, for the report.
pub fn close_input_and_output() {
    if let Ok(nothing) = File::open("/dev/null") {
        for stream in [0, 1] {
            // SAFETY: the descriptor is open, and the two streams are not used again.
            unsafe { libc::dup2(nothing.as_raw_fd(), stream) };
        }
    }
}
