//! Tells a user at a terminal why a program that has finished is not ending yet.

use std::io::{IsTerminal, Write, stderr};
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_millis(250);
/// Goes back to the start of the line, and clears it.
const CLEAR_LINE: &str = "\r\x1b[K";

pub struct Progress {
    last_shown: Instant,
    is_on_screen: bool,
}

impl Progress {
    pub fn start() -> Self {
        Self { last_shown: Instant::now(), is_on_screen: false }
    }

    pub fn show(&mut self, left: usize) {
        if self.last_shown.elapsed() > INTERVAL && stderr().is_terminal() {
            // The first line must not overwrite one that the program has left unfinished.
            let start = if self.is_on_screen { CLEAR_LINE } else { "\n" };
            _ = write!(
                stderr(),
                "{start}curail: the program has ended; operations left to check: {left}"
            );
            (self.last_shown, self.is_on_screen) = (Instant::now(), true);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.is_on_screen {
            _ = write!(stderr(), "{CLEAR_LINE}");
        }
    }
}
