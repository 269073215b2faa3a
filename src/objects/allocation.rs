//! What a buffer and all its sub-ranges share, and what happens when the last of them goes.

use std::any::Any;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use curail_order::{AttachState, Policy, ResourceId};

use super::array;
use super::borrow::BorrowedMemory;
use super::busy::BusyQueue;
use super::context::Context;
use super::residence::ManagedState;
use crate::base::label::Label;
use crate::base::os;
use crate::base::sync::Mutex;
use crate::diagnostics::check;
use crate::driver::context::ContextCore;
use crate::driver::memory_kind::MemoryKind;
use crate::memory::cache::{Block, BlockHistory};
use crate::memory::exportable::ExportableMemory;
use crate::memory::place::Place;
use crate::schedule::backend::{Fence, TRACKER};
use crate::schedule::monitor;

pub(crate) enum Backing {
    Pooled(Block),
    Borrowed(BorrowedMemory),
    /// Memory that other processes may have too.
    Exportable(ExportableMemory),
    /// An array of ours.
    Array,
    /// A variable, whose context keeps its resource. It may keep its module loaded.
    Variable {
        module: Option<Box<dyn Any + Send>>,
    },
}

pub(crate) struct Allocation {
    pub(crate) context: Context,
    pub(crate) resource: ResourceId,
    pub(crate) place: Place,
    /// The address of the context's core, if the memory is [plain](Self::is_plain_in) there.
    plain_in: usize,
    pub(crate) label: Label,
    /// Whether it is under the manual policy. The tracker knows too, but only under its lock.
    pub(crate) is_manual: AtomicBool,
    pub(crate) managed: Option<ManagedState>,
    /// The fill that zeroes new memory. Even unordered work waits for it.
    pub(crate) zeroing: OnceLock<Fence>,
    pub(crate) busy: BusyQueue,
    // The lock only makes the release hook, which is `Send`, shareable.
    backing: Mutex<Option<Backing>>,
}

impl Allocation {
    /// `attachment` is given for managed memory that needs attaching.
    pub(crate) fn new(
        context: &Context,
        place: Place,
        attachment: Option<AttachState>,
        backing: Backing,
    ) -> Self {
        let (resource, label) = (TRACKER.lock().add_resource(attachment), Label::new("buffer"));
        let mut allocation = Self::with_resource(context, place, resource, label, backing);
        if let Some(managed) = &mut allocation.managed {
            managed.needs_attaching = attachment.is_some();
        }
        allocation
    }

    pub(super) fn with_resource(
        context: &Context,
        place: Place,
        resource: ResourceId,
        label: Label,
        backing: Backing,
    ) -> Self {
        use MemoryKind::*;
        let core = context.core();
        let is_plain = matches!(place.kind, Device | Pinned | WriteCombined)
            && !place.read_only
            && [0, core.parent.addr()].contains(&place.home);
        Self {
            context: context.clone(),
            plain_in: if is_plain { Arc::as_ptr(core).addr() } else { 0 },
            resource,
            place,
            label,
            is_manual: AtomicBool::new(false),
            managed: (place.kind == Managed).then(ManagedState::default),
            zeroing: OnceLock::new(),
            busy: BusyQueue::default(),
            backing: Mutex::new(Some(backing)),
        }
    }

    /// Has a variable keep its module loaded, unless it does already.
    pub(super) fn keep_module(&self, loaded: Box<dyn Any + Send>) {
        if let Some(Backing::Variable { module: module @ None }) = &mut *self.backing.lock() {
            *module = Some(loaded);
        }
    }

    /// A new descriptor of the memory, if it is shareable.
    #[cfg(target_os = "linux")]
    pub(crate) fn export(&self) -> Option<crate::base::error::Result<std::ffi::c_int>> {
        match &*self.backing.lock() {
            Some(Backing::Exportable(memory)) => Some(memory.export()),
            _ => None,
        }
    }

    /// Whether the memory is `core`'s own, can be written, and needs no attaching or prefetching. Work
    /// on it then needs no further checks.
    #[inline]
    pub(crate) fn is_plain_in(&self, core: &ContextCore) -> bool {
        self.plain_in == std::ptr::from_ref(core).addr()
    }

    pub(crate) fn policy(&self) -> Policy {
        if self.is_manual.load(Relaxed) { Policy::Manual } else { Policy::Automatic }
    }

    /// Notes that managed memory is no longer as the driver made it.
    pub(crate) fn note_advice(&self) {
        self.managed.iter().for_each(|managed| managed.is_advised.store(true, Relaxed));
    }

    pub(crate) fn needs_attaching(&self) -> bool {
        self.managed.as_ref().is_some_and(|managed| managed.needs_attaching)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let Some(backing) = self.backing.get_mut().take() else { return };
        if os::is_forked() {
            return std::mem::forget(backing);
        }
        if let Backing::Variable { module } = backing {
            // The module waits for its own context's work, but this may be another's.
            if let Some(module) = module {
                let work = TRACKER.lock().work_on(self.resource);
                monitor::after(work, move |_| drop(module));
            }
            return;
        }
        let uses = TRACKER.lock().remove_resource(self.resource);
        check::forget_buffer(&self.label);
        let label = self.label.take();
        match backing {
            Backing::Variable { .. } => {}
            Backing::Exportable(mut memory) => memory.work = uses,
            Backing::Array => array::destroy_later(self.context.core(), self.place, uses),
            Backing::Borrowed(borrowed) => {
                borrowed.end(self.context.core(), self.place, uses, label)
            }
            Backing::Pooled(mut block) => {
                let advised =
                    self.managed.as_ref().is_some_and(|managed| managed.is_advised.load(Relaxed));
                block.history = if advised { BlockHistory::Advised } else { BlockHistory::Used };
                if let Ok(pool) = self.context.pools().of(self.place.kind) {
                    pool.release(block, uses, label);
                }
            }
        }
    }
}
