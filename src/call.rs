//! Which call of the user's is running, and where it was made.

use std::cell::Cell;
use std::panic::Location;

use crate::error::{Error, Result};
use crate::label::Label;
use crate::order::Site;
use crate::{os, thread};

thread_local! {
    /// Set by the C interface, whose callers `#[track_caller]` cannot see.
    pub(crate) static FOREIGN_SITE: Cell<Option<Site>> = const { Cell::new(None) };
}

#[derive(Clone, Copy)]
pub(crate) struct Call {
    /// Completes "cannot ..." in an error.
    pub(crate) name: &'static str,
    location: &'static Location<'static>,
}

impl Call {
    #[track_caller]
    #[inline]
    pub(crate) fn new(name: &'static str) -> Self {
        Self { name, location: Location::caller() }
    }

    pub(crate) fn site(self) -> Site {
        FOREIGN_SITE
            .get()
            .unwrap_or(Site { file: self.location.file(), line: self.location.line() })
    }

    /// Runs the body of a public function, and names the operation and `object` in its errors.
    #[inline]
    pub(crate) fn on<T>(self, object: &Label, body: impl FnOnce(Self) -> Result<T>) -> Result<T> {
        self.run(body).map_err(|error: Error| error.on(object.get()))
    }

    /// The same, for a function that has no object yet.
    #[inline]
    pub(crate) fn run<T>(self, body: impl FnOnce(Self) -> Result<T>) -> Result<T> {
        os::refuse_after_fork()
            .and_then(|()| thread::refuse_in_host_function())
            .and_then(|()| body(self))
            .map_err(|error| error.during(self.name))
    }
}
