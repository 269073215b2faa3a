//! Keeps a graph until the executable that was made from it has been launched.
//!
//! The Sanitizer API names a launch's kernels by the handles of their nodes. Many programs destroy a graph
//! as soon as it is instantiated, and the driver then uses handles that it has told nobody.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, Weak};

use curail_sys::*;
use rustc_hash::FxHashMap;

use crate::process::{driver, lock};

static SOURCES: LazyLock<Mutex<FxHashMap<usize, Weak<SourceGraph>>>> =
    LazyLock::new(Mutex::default);

/// A graph whose nodes must keep their handles for now. If the program destroys it meanwhile, that is put
/// off until this is dropped.
pub(super) struct SourceGraph {
    handle: usize,
    is_destroyed: AtomicBool,
}

impl SourceGraph {
    fn find(graph: CUgraph) -> Option<Arc<Self>> {
        lock(&SOURCES).get(&graph.addr())?.upgrade()
    }

    /// The driver's answer to a call that destroys `graph`, if that has to be put off.
    pub(super) fn put_off_destruction(graph: CUgraph) -> Option<CUresult> {
        let is_repeated = Self::find(graph)?.is_destroyed.swap(true, Relaxed);
        Some(if is_repeated { CUDA_ERROR_INVALID_VALUE } else { CUDA_SUCCESS })
    }

    pub(super) fn keep(graph: CUgraph) -> Arc<Self> {
        let new =
            || Arc::new(Self { handle: graph.expose_provenance(), is_destroyed: false.into() });
        let kept = Self::find(graph).unwrap_or_else(new);
        lock(&SOURCES).insert(graph.addr(), Arc::downgrade(&kept));
        kept
    }
}

impl Drop for SourceGraph {
    fn drop(&mut self) {
        lock(&SOURCES).remove(&self.handle);
        if *self.is_destroyed.get_mut() {
            // SAFETY: the program has asked for this, and the driver has not had that call.
            unsafe { driver().cuGraphDestroy(std::ptr::with_exposed_provenance_mut(self.handle)) };
        }
    }
}
