//! How buffers over the same memory come to be ordered against each other.
//!
//! The tracker records all of their work on one *root* resource. A buffer that is borrowed from another
//! of curail's has that one's resource as its root. Other memory that several buffers can reach lies in a
//! [`Space`], which has a root for as long as it has any buffer or unfinished work.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use curail_order::{AttachState, ResourceId};

use super::allocation::Allocation;
use crate::base::label::Label;
use crate::base::os;
use crate::base::sync::Mutex;
use crate::diagnostics::check;
use crate::driver::context::ContextCore;
use crate::driver::sys::CUdeviceptr;
use crate::schedule::backend::TRACKER;

/// The race check's number for the memory at all addresses. No label has it.
const ALL_ADDRESSES: u64 = 0;

static SPACES: Mutex<BTreeMap<Space, OpenSpace>> = Mutex::new(BTreeMap::new());

/// Which other buffers a new one may share its bytes with.
pub(crate) enum Sharing {
    /// Only those that are borrowed from it later. The state is given for managed memory that needs
    /// attaching.
    Exclusive(Option<AttachState>),
    /// This buffer, which it is borrowed from and keeps alive, and the others that are.
    Within(Arc<Allocation>),
    /// All that are in the same space.
    InSpace(Arc<SpaceRoot>),
}

/// Memory that buffers can be made over again and again.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Space {
    /// All that others have allocated through the device with this ordinal.
    Addresses(usize),
    /// Someone else's managed allocation at this address, which needs attaching.
    Attached(CUdeviceptr),
    /// The array with this handle.
    Array(usize),
    /// The shareable memory with this identity, wherever it is mapped.
    Physical(u64),
}

struct OpenSpace {
    root: Weak<SpaceRoot>,
    /// The context of the newest buffer in it.
    last_context: Weak<ContextCore>,
}

/// A space's root resource, which is removed when this is dropped.
pub(crate) struct SpaceRoot {
    pub(super) space: Space,
    pub(super) resource: ResourceId,
    /// Its number in the race check.
    pub(super) serial: u64,
}

impl Space {
    /// Whether a byte's place in the space is its address, and not its offset in each buffer.
    pub(super) fn is_addressed(self) -> bool {
        matches!(self, Self::Addresses(_) | Self::Attached(_))
    }

    /// The space's root, for a new buffer in `core`.
    pub(crate) fn join(self, core: &Arc<ContextCore>) -> Arc<SpaceRoot> {
        // After a reset the same addresses are new memory, and the old work will never finish.
        let last = SPACES.lock().get(&self).and_then(|open| open.last_context.upgrade());
        let lost = last.filter(|last| !Arc::ptr_eq(last, core) && last.is_lost());

        let mut spaces = SPACES.lock();
        let is_lost = |open: &OpenSpace| {
            lost.as_ref().is_some_and(|lost| Arc::as_ptr(lost) == open.last_context.as_ptr())
        };
        let existing = spaces.get(&self).filter(|open| !is_lost(open));
        let root = existing.and_then(|open| open.root.upgrade()).unwrap_or_else(|| self.new_root());
        let last_context = Arc::downgrade(core);
        spaces.insert(self, OpenSpace { root: Arc::downgrade(&root), last_context });
        root
    }

    fn new_root(self) -> Arc<SpaceRoot> {
        let attachment = matches!(self, Self::Attached(_)).then_some(AttachState::Unknown);
        let resource = TRACKER.lock().add_resource(attachment);
        let serial = if self.is_addressed() { ALL_ADDRESSES } else { Label::new("space").serial() };
        Arc::new(SpaceRoot { space: self, resource, serial })
    }
}

impl Drop for SpaceRoot {
    fn drop(&mut self) {
        if os::is_forked() {
            return;
        }
        let mut spaces = SPACES.lock();
        // A new buffer may have given the space another root already.
        if spaces.get(&self.space).is_some_and(|open| open.root.strong_count() == 0) {
            spaces.remove(&self.space);
        }
        drop(spaces);
        let finished = TRACKER.lock().remove_resource(self.resource);
        drop(finished);
        if self.serial != ALL_ADDRESSES {
            check::forget_memory(self.serial);
        }
    }
}
