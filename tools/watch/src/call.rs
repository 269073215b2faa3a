//! One call of the program's to the driver.

use std::cell::{Cell, OnceCell};
use std::ffi::c_void;
use std::sync::Arc;

use curail_sys::CUresult;

use crate::site::Site;

pub struct Call {
    /// The function's exported name, without its suffix for the per-thread stream.
    pub name: &'static str,
    /// Whether a null stream means the thread's own.
    pub is_per_thread: bool,
    /// The real function.
    pub real: *mut c_void,
    /// What the real function has returned, once it has been called.
    pub result: Cell<Option<CUresult>>,
    /// Whether a failure of the call has been reported with its cause.
    pub is_explained: Cell<bool>,
    site: OnceCell<Arc<Site>>,
}

impl Call {
    pub fn new(name: &'static str, is_per_thread: bool, real: *mut c_void) -> Self {
        let (result, is_explained, site) = Default::default();
        Self { name, is_per_thread, real, result, is_explained, site }
    }

    /// The name that `cuda.h` documents it under.
    pub fn function(&self) -> &'static str {
        self.name.split('_').next().unwrap_or_default()
    }

    /// Finding it takes the loader's lock, so ask before taking one of ours.
    pub fn site(&self) -> &Arc<Site> {
        self.site.get_or_init(Site::here)
    }
}
