//! Declarations of the bytes that a piece of work touches.

use std::ops::Range;
use std::sync::Arc;

use super::allocation::Allocation;
use super::{Buffer, End, MemoryKind};
use crate::context::Core;
use crate::error::{Error, ErrorKind, Result};
use crate::inspect;
use crate::order::{Access, Claim, Claiming, Holder};
use crate::sys::CUdeviceptr;

/// Says that some work reads or writes a buffer.
#[derive(Clone, Copy)]
pub struct Use<'a> {
    pub(crate) allocation: &'a Arc<Allocation>,
    /// In bytes, from the start of the allocation.
    pub(crate) offset: usize,
    pub(crate) size: usize,
    pub(crate) access: Access,
    pub(crate) ordered: bool,
}

impl<'a> Use<'a> {
    /// The work only reads `buffer`.
    #[inline]
    pub fn read<T>(buffer: &'a Buffer<T>) -> Self {
        buffer.all(Access::Read)
    }

    /// The work writes `buffer`, and may read it too.
    #[inline]
    pub fn write<T>(buffer: &'a Buffer<T>) -> Self {
        buffer.all(Access::Write)
    }

    #[inline]
    pub(crate) fn new(
        allocation: &'a Arc<Allocation>,
        offset: usize,
        size: usize,
        access: Access,
    ) -> Self {
        Self { allocation, offset, size, access, ordered: true }
    }

    /// Keeps the whole allocation alive for the work, and orders nothing.
    pub(crate) fn keep_alive(allocation: &'a Arc<Allocation>) -> Self {
        Self { ordered: false, ..Self::new(allocation, 0, allocation.place.size, Access::Read) }
    }

    /// `size` of the bytes, from `offset`. They must be within this use.
    pub(crate) fn part(self, offset: usize, size: usize) -> Self {
        debug_assert!(offset + size <= self.size);
        Self { offset: self.offset + offset, size, ..self }
    }

    #[inline]
    pub(crate) fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.size
    }

    #[inline]
    pub(crate) fn address(&self) -> CUdeviceptr {
        match self.allocation.place.kind {
            MemoryKind::Opaque => 0,
            _ => self.allocation.place.address + self.offset as u64,
        }
    }

    /// Grows to cover `next`, which starts no earlier, if that is the same access and touches it.
    #[inline]
    pub(crate) fn absorb(&mut self, next: &Use) -> bool {
        let joins = next.offset <= self.range().end
            && (self.access, self.ordered) == (next.access, next.ordered)
            && Arc::ptr_eq(self.allocation, next.allocation);
        if joins {
            self.size = self.size.max(next.range().end - self.offset);
        }
        joins
    }

    pub(crate) fn overlaps(&self, other: &Use) -> bool {
        Arc::ptr_eq(self.allocation, other.allocation)
            && self.offset.max(other.offset) < self.range().end.min(other.range().end)
    }

    /// Fails unless there is memory here, and its context still has it.
    #[inline]
    pub(crate) fn check_memory(&self, entered: &Arc<Core>) -> Result<()> {
        self.refuse_opaque()?;
        self.check_alive(entered)
    }

    #[inline]
    fn refuse_opaque(&self) -> Result<()> {
        if self.allocation.place.kind == MemoryKind::Opaque {
            return Err(self
                .blame(Error::invalid("an opaque buffer has no memory; it can only be declared")));
        }
        Ok(())
    }

    /// Fails if the buffer is of another context than `entered`, and that one has been reset.
    #[inline]
    pub(crate) fn check_alive(&self, entered: &Arc<Core>) -> Result<()> {
        let core = self.allocation.context.core();
        if Arc::ptr_eq(core, entered) {
            Ok(())
        } else {
            core.check_alive().map_err(|e| self.blame(e))
        }
    }

    /// Fails unless kernels in `core` can touch the memory.
    #[inline(always)]
    pub(crate) fn check_reachable(&self, core: &Arc<Core>) -> Result<()> {
        self.refuse_opaque()?;
        let home = self.allocation.place.home;
        if home == 0 || home == core.raw.addr() { Ok(()) } else { self.refuse_foreign(core) }
    }

    #[cold]
    fn refuse_foreign(&self, core: &Arc<Core>) -> Result<()> {
        self.check_alive(core)?;
        let home = std::ptr::with_exposed_provenance_mut(self.allocation.place.home);
        Err(self.blame(inspect::mismatch("the buffer", home, "the stream is in", core.raw)))
    }

    /// The first byte, as one end of a copy.
    #[inline]
    pub(crate) fn end(&self) -> End {
        let place = &self.allocation.place;
        End {
            address: self.address(),
            pitch: 0,
            on_host: place.kind.is_on_host(),
            home: place.home,
        }
    }

    /// Names this use's buffer in `error`.
    #[cold]
    pub(crate) fn blame(&self, error: Error) -> Error {
        error.on(self.allocation.label.get())
    }

    pub(crate) fn held(&self, by: Holder, range: Range<usize>) -> Error {
        let (holder, remedy) = match by {
            Holder::Map => ("mapped by the host", "unmap them first"),
            Holder::Scope => ("declared by an open scope", "end the scope first"),
            Holder::Transfer => ("in another thread's transfer", "try again later"),
        };
        let whole = match self.allocation.needs_attaching() {
            true => " (without concurrent managed access, a map takes the whole buffer)",
            false => "",
        };
        self.blame(Error::new(
            ErrorKind::Busy,
            format!("bytes {range:?} are {holder}{whole}; {remedy}"),
        ))
    }

    pub(crate) fn owned(&self) -> OwnedUse {
        let Self { offset, size, access, ordered, .. } = *self;
        OwnedUse { allocation: self.allocation.clone(), offset, size, access, ordered }
    }
}

impl Claiming for Use<'_> {
    #[inline]
    fn claim(&self) -> Claim {
        let Self { allocation, access, ordered, .. } = *self;
        Claim { resource: allocation.resource, range: self.range(), access, ordered }
    }
}

impl std::fmt::Debug for Use<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{:?} of {:?}, bytes {:?}",
            self.access,
            self.allocation.label.get(),
            self.range()
        )
    }
}

/// A [`Use`] that outlives its call, and so owns its memory.
pub(crate) struct OwnedUse {
    allocation: Arc<Allocation>,
    offset: usize,
    size: usize,
    access: Access,
    ordered: bool,
}

impl OwnedUse {
    pub(crate) fn borrowed(&self) -> Use<'_> {
        let Self { offset, size, access, ordered, .. } = *self;
        Use { allocation: &self.allocation, offset, size, access, ordered }
    }
}
