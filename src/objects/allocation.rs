//! What a buffer and all its sub-ranges share, and what happens when the last of them goes.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use curail_order::{Policy, ResourceId};

use super::address_index::{self, Listing};
use super::alias::{Sharing, Space};
use super::array;
use super::busy::BusyQueue;
use super::context::Context;
use super::give_back::{BorrowedMemory, PendingUploads, can_call_driver};
use super::residence::ManagedState;
use crate::base::label::Label;
use crate::base::sync::Mutex;
use crate::base::{os, watcher};
use crate::diagnostics::check;
use crate::driver::context::ContextCore;
use crate::driver::memory_kind::MemoryKind;
use crate::driver::sys::CUdeviceptr;
use crate::memory::cache::{Block, BlockHistory};
use crate::memory::exportable::ExportableMemory;
use crate::memory::place::Place;
use crate::memory::registration::KeptByLoans;
use crate::memory::{recovery, unpooled};
use crate::schedule::backend::{Fence, TRACKER};
use crate::schedule::loans::{self, DestroyedBuffer};
use crate::schedule::{deferred, monitor};

pub(crate) enum Backing {
    Pooled(Block),
    Borrowed(BorrowedMemory),
    /// Memory that other processes may have too.
    Exportable(ExportableMemory),
    /// An array of ours.
    Array,
}

/// Where a buffer's bytes are, in terms that all the buffers over them share.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    /// A number for the memory, which no other memory has had.
    pub(crate) memory: u64,
    /// Where in that memory the buffer starts.
    pub(crate) offset: usize,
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
    /// For [external](Place::is_external) memory, whether it is CUDA's turn to use it.
    pub(crate) is_acquired: AtomicBool,
    pub(crate) managed: Option<ManagedState>,
    /// The fill that zeroes new memory. Even unordered work waits for it.
    pub(crate) zeroing: OnceLock<Fence>,
    pub(crate) busy: BusyQueue,
    /// Whether it has ever had one of the [`loans`], which its release must then wait for.
    pub(crate) may_have_loans: AtomicBool,
    pub(crate) position: Position,
    sharing: Sharing,
    // The lock only makes the release hook, which is `Send`, shareable.
    backing: Mutex<Option<Backing>>,
}

impl Allocation {
    pub(crate) fn new(
        context: &Context,
        place: Place,
        sharing: Sharing,
        backing: Backing,
    ) -> Arc<Self> {
        use MemoryKind::*;
        let (core, label) = (context.core(), Label::new("buffer"));
        let alias = |of, start: usize| TRACKER.lock().add_alias(of, start..start + place.size);
        let (resource, position, needs_attaching) = match &sharing {
            Sharing::Exclusive(attachment) => {
                let position = Position { memory: label.serial(), offset: 0 };
                (TRACKER.lock().add_resource(*attachment), position, attachment.is_some())
            }
            Sharing::Within(owner) => {
                let start = (place.address - owner.place.address) as usize;
                let position = Position { offset: owner.position.offset + start, ..owner.position };
                (alias(owner.resource, start), position, owner.needs_attaching())
            }
            Sharing::InSpace(root) => {
                let offset = if root.space.is_addressed() {
                    place.address as usize
                } else {
                    place.import_offset
                };
                let position = Position { memory: root.serial, offset };
                (alias(root.resource, offset), position, matches!(root.space, Space::Attached(_)))
            }
        };
        let is_plain = matches!(place.kind, Device | Pinned | WriteCombined)
            && !place.read_only
            && !place.is_external
            && [0, core.parent.addr()].contains(&place.home);
        let allocation = Arc::new(Self {
            context: context.clone(),
            plain_in: if is_plain { Arc::as_ptr(core).addr() } else { 0 },
            resource,
            place,
            label,
            is_manual: AtomicBool::new(false),
            is_acquired: AtomicBool::new(false),
            managed: (place.kind == Managed)
                .then(|| ManagedState { needs_attaching, ..ManagedState::default() }),
            zeroing: match &sharing {
                Sharing::Within(owner) => owner.zeroing.clone(),
                _ => OnceLock::new(),
            },
            busy: BusyQueue::default(),
            may_have_loans: AtomicBool::new(false),
            position,
            sharing,
            backing: Mutex::new(Some(backing)),
        });
        if let Some(listing) = allocation.listing() {
            address_index::add(&allocation, listing);
            watcher::note_buffer(allocation.label.serial(), allocation.addresses());
        }
        allocation
    }

    /// The buffer of curail's that this one is borrowed from, or else itself.
    pub(crate) fn owner(&self) -> &Self {
        match &self.sharing {
            Sharing::Within(owner) => owner,
            _ => self,
        }
    }

    /// Its addresses for the GPU. An array and an opaque buffer have none.
    pub(crate) fn addresses(&self) -> Range<CUdeviceptr> {
        match self.place {
            Place { kind: MemoryKind::Opaque | MemoryKind::Array, .. } => 0..0,
            Place { address, size, .. } => address..address + size as u64,
        }
    }

    /// A buffer within another is not listed, because a search finds that one.
    fn listing(&self) -> Option<Listing> {
        match &self.sharing {
            Sharing::Within(_) => None,
            _ if self.place.is_external && self.place.array.is_some() => {
                Some(Listing::ExternalArray)
            }
            _ if self.addresses().is_empty() => None,
            Sharing::InSpace(root) if root.space.is_addressed() => Some(Listing::Borrower),
            _ => Some(Listing::Owner),
        }
    }

    /// Chooses whether a search finds it. It must not while the driver may give its addresses to others.
    pub(crate) fn set_listed(self: &Arc<Self>, is_listed: bool) {
        match self.listing() {
            Some(listing) if is_listed => address_index::add(self, listing),
            Some(listing) => address_index::remove(self, listing),
            None => {}
        }
    }

    /// Given if this is registered memory without a release hook.
    pub(crate) fn pending_uploads(&self) -> Option<PendingUploads> {
        match &*self.backing.lock() {
            Some(Backing::Borrowed(BorrowedMemory { registered, hook: None })) => {
                registered.clone()
            }
            _ => None,
        }
    }

    /// Whether its drop must unpin or attach the memory at once, since the owner may free it right afterwards.
    fn is_given_back_in_drop(&self) -> bool {
        matches!(
            &*self.backing.lock(),
            Some(Backing::Borrowed(BorrowedMemory { registered, hook: None }))
                if registered.is_some() || self.needs_attaching()
        )
    }

    fn is_registered(&self) -> bool {
        matches!(&*self.backing.lock(), Some(Backing::Borrowed(it)) if it.registered.is_some())
    }

    /// Notes that another process may reach the memory for as long as that exists.
    pub(crate) fn note_ipc_export(&self) {
        if let Some(Backing::Pooled(block)) = &mut *self.owner().backing.lock() {
            block.history = BlockHistory::Exported;
        }
    }

    /// A new descriptor of the memory, and the memory's identity, if it is shareable.
    pub(crate) fn export(&self) -> Option<(crate::base::error::Result<std::ffi::c_int>, u64)> {
        let Sharing::InSpace(root) = &self.sharing else { return None };
        match (&*self.backing.lock(), root.space) {
            (Some(Backing::Exportable(memory)), Space::Physical(identity)) => {
                Some((memory.export(), identity))
            }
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

    fn leave_race_check(&self) {
        let Position { memory, offset } = self.position;
        check::forget_races_on(&self.label);
        match self.sharing {
            Sharing::Exclusive(_) => check::forget_memory(memory),
            // The lender may wait for this buffer's work by its release hook, which the check cannot see.
            Sharing::InSpace(_) if self.policy() == Policy::Manual => {
                check::forget_bytes(memory, offset..offset + self.place.size);
            }
            _ => {}
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if os::threads_are_gone() {
            return std::mem::forget(self.backing.get_mut().take());
        }
        let may_have_loans = *self.may_have_loans.get_mut();
        // Until its loans end, a borrowed buffer also keeps the one that it is borrowed from.
        let is_urgent = || self.is_given_back_in_drop() || self.owner().is_given_back_in_drop();
        if may_have_loans && is_urgent() && can_call_driver() {
            loans::end_in_drop(self.resource, || recovery::give_up_unused(self.context.core()));
        }
        let kept_pinned = (may_have_loans && self.owner().is_registered())
            .then(|| KeptByLoans::new(self.label.serial(), self.resource, self.owner().place));
        let Some(backing) = self.backing.get_mut().take() else { return };
        if let Some(listing) = self.listing() {
            address_index::remove(self, listing);
            watcher::note_ordering(self.label.serial(), false);
        }
        let is_advised = self.managed.as_ref().is_some_and(|it| it.is_advised.load(Relaxed));
        if is_advised {
            self.owner().note_advice();
        }
        self.leave_race_check();

        let (resource, place, label) = (self.resource, self.place, self.label.take());
        let sharing = std::mem::replace(&mut self.sharing, Sharing::Exclusive(None));
        let is_borrowed = matches!(backing, Backing::Borrowed(_));
        let memory = UnusedMemory { resource, place, label, sharing, backing, is_advised };
        if !may_have_loans {
            return memory.release(&self.context);
        }
        let (context, size) = (self.context.clone(), place.size);
        let release = Box::new(move || {
            memory.release(&context);
            drop(kept_pinned);
        });
        deferred::release_after_loans(DestroyedBuffer { resource, size, is_borrowed, release });
    }
}

/// What is left of an allocation that has been dropped.
struct UnusedMemory {
    resource: ResourceId,
    place: Place,
    label: Label,
    sharing: Sharing,
    backing: Backing,
    is_advised: bool,
}

impl UnusedMemory {
    /// Gives it back to its pool or its lender, which get it when the work on it is over.
    fn release(self, context: &Context) {
        let Self { resource, place, label, sharing, backing, is_advised } = self;
        let uses = TRACKER.lock().remove_resource(resource);
        // A buffer that is made over the same bytes must still find this one's unfinished work.
        let mut space = match sharing {
            Sharing::InSpace(root) => Some(root),
            _ => None,
        };
        if !matches!(backing, Backing::Borrowed(_))
            && let Some(root) = space.take().filter(|_| !uses.is_empty())
        {
            monitor::after(uses.clone(), move |_| drop(root));
        }
        if matches!(backing, Backing::Exportable(_) | Backing::Array) {
            unpooled::note_release(place.size, &uses);
        }
        match backing {
            Backing::Exportable(mut memory) => memory.work = uses,
            Backing::Array => array::destroy_later(context.core(), place, uses),
            Backing::Borrowed(borrowed) => borrowed.end(context.core(), place, uses, label, space),
            Backing::Pooled(mut block) => {
                if block.history != BlockHistory::Exported {
                    block.history =
                        if is_advised { BlockHistory::Advised } else { BlockHistory::Used };
                }
                if let Ok(pool) = context.pools().of(place.kind) {
                    pool.release(block, uses, label);
                }
            }
        }
    }
}
