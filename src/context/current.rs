//! A context kept current for the user's own calls.

use std::cell::Cell;

use super::binding::Pushed;
use super::core::Core;
use crate::error::{Error, ErrorKind, Result};
use crate::thread;

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// Always pushes, so that the caller's context returns even if `cudaSetDevice` replaces ours.
pub(crate) struct Current {
    thread: u64,
    depth: usize,
    _pushed: Pushed,
}

impl Current {
    pub(crate) fn new(core: &Core) -> Result<Self> {
        core.check_alive()?;
        let pushed = Pushed::new(core.driver, core.raw)?;
        DEPTH.set(DEPTH.get() + 1);
        Ok(Self { thread: thread::id(), depth: DEPTH.get(), _pushed: pushed })
    }

    /// Rust's closures nest by themselves; C's tokens must be asked.
    #[cfg_attr(not(feature = "capi"), expect(dead_code))]
    pub(crate) fn check_innermost(&self) -> Result<()> {
        if self.thread != thread::id() {
            let detail = "a scope must end on the thread that began it, whose context it changed";
            return Err(Error::new(ErrorKind::WrongThread, detail));
        }
        if self.depth != DEPTH.get() {
            return Err(Error::invalid("scopes nest; end the one that began later first"));
        }
        Ok(())
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        DEPTH.set(self.depth - 1);
    }
}
