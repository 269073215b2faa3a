//! What a buffer and all its sub-ranges share, and what happens when the last of them goes.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use super::MemoryKind;
use super::borrow::Loan;
use super::cache::{Block, History};
use super::managed::Managed;
use crate::context::{Context, Core};
use crate::label::Label;
use crate::order::{Attachment, ResourceId};
use crate::os;
use crate::stream::{LEDGER, Ticket};
use crate::sync::Mutex;
use crate::sys::CUdeviceptr;

pub(super) enum Backing {
    Pooled(Block),
    Lent(Loan),
}

/// Where memory is.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) kind: MemoryKind,
    pub(crate) address: CUdeviceptr,
    /// The CPU's address, exposed; zero if the CPU cannot touch the memory.
    pub(crate) host: usize,
    pub(crate) size: usize,
    /// The exposed address of the context whose kernels reach the memory; zero if those of all do.
    pub(crate) home: usize,
    /// Whether it is borrowed from a stream-ordered pool of the driver's.
    pub(crate) pooled: bool,
    /// Whether it is registered, and its pages cannot be written.
    pub(crate) read_only: bool,
}

impl Place {
    /// Memory that every context reaches, and the CPU does not.
    pub(super) fn new(kind: MemoryKind, address: CUdeviceptr, size: usize) -> Self {
        Self { kind, address, host: 0, size, home: 0, pooled: false, read_only: false }
    }
}

pub(crate) struct Allocation {
    pub(crate) context: Context,
    pub(crate) resource: ResourceId,
    pub(crate) place: Place,
    /// The address of the context's core, if the memory is [plain](Self::is_plain_in) there.
    plain_in: usize,
    pub(crate) label: Label,
    pub(super) managed: Option<Managed>,
    /// The fill that zeroes new memory. Even unordered work waits for it.
    pub(super) zeroing: OnceLock<Ticket>,
    // The lock only makes the release hook, which is `Send`, shareable.
    backing: Mutex<Option<Backing>>,
}

impl Allocation {
    /// `attachment` is given for managed memory that needs attaching.
    pub(super) fn new(
        context: &Context,
        place: Place,
        attachment: Option<Attachment>,
        backing: Backing,
    ) -> Self {
        let core = context.core();
        let is_plain = !matches!(place.kind, MemoryKind::Managed | MemoryKind::Opaque)
            && !place.read_only
            && [0, core.parent.addr()].contains(&place.home);
        Self {
            context: context.clone(),
            plain_in: if is_plain { Arc::as_ptr(core).addr() } else { 0 },
            resource: LEDGER.lock().add_resource(attachment),
            place,
            label: Label::new("buffer"),
            managed: (place.kind == MemoryKind::Managed)
                .then(|| Managed::new(attachment.is_some())),
            zeroing: OnceLock::new(),
            backing: Mutex::new(Some(backing)),
        }
    }

    /// Whether the memory is `core`'s own, and its kernels reach it with nothing attached or fetched.
    #[inline]
    pub(crate) fn is_plain_in(&self, core: &Core) -> bool {
        self.plain_in == std::ptr::from_ref(core).addr()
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
        let uses = LEDGER.lock().remove_resource(self.resource);
        let label = self.label.take();
        match backing {
            Backing::Lent(loan) => loan.end(self.context.core(), self.place, uses, label),
            Backing::Pooled(mut block) => {
                let steered =
                    self.managed.as_ref().is_some_and(|managed| managed.tampered.load(Relaxed));
                block.history = if steered { History::Steered } else { History::Used };
                if let Ok(pool) = self.context.pools().of(self.place.kind) {
                    pool.release(block, uses, label);
                }
            }
        }
    }
}
