//! Where memory is, and how the ends and the extent of a copy are described.

use crate::driver::context::ContextCore;
use crate::driver::memory_kind::MemoryKind;
use crate::driver::sys::CUdeviceptr;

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
    pub(crate) fn new(kind: MemoryKind, address: CUdeviceptr, size: usize) -> Self {
        Self { kind, address, host: 0, size, home: 0, pooled: false, read_only: false }
    }
}

/// What one side of a copy is in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum EndpointKind {
    Device,
    Managed,
    Pinned,
    /// The driver stages it, and may block meanwhile. No kernel reaches it.
    Pageable,
}

/// Where one side of a copy starts.
#[derive(Clone, Copy)]
pub(crate) struct Endpoint {
    pub(crate) address: CUdeviceptr,
    pub(crate) pitch: usize,
    pub(crate) memory: EndpointKind,
    /// This and the next are as in [`Place`].
    pub(crate) home: usize,
    pub(crate) pooled: bool,
}

impl Endpoint {
    pub(crate) fn on_host(memory: EndpointKind, address: CUdeviceptr, pitch: usize) -> Self {
        Self { address, pitch, memory, home: 0, pooled: false }
    }

    pub(crate) fn is_on_host(self) -> bool {
        matches!(self.memory, EndpointKind::Pinned | EndpointKind::Pageable)
    }

    /// Whether it is the device memory of another context than `core`.
    #[inline]
    pub(crate) fn is_foreign_to(self, core: &ContextCore) -> bool {
        self.home != 0 && self.home != core.parent.addr()
    }

    pub(crate) fn pitched(self, pitch: usize) -> Self {
        Self { pitch, ..self }
    }

    pub(crate) fn at(self, row: usize, column: usize) -> Self {
        Self { address: self.address + (row * self.pitch + column) as u64, ..self }
    }
}

/// The rows of a copy, in bytes.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub(crate) width: usize,
    pub(crate) rows: usize,
}

impl Extent {
    pub(crate) fn bytes(self) -> usize {
        self.width * self.rows
    }

    /// The bytes from the first row's start to the last one's end.
    pub(crate) fn span(self, pitch: usize) -> usize {
        pitch * (self.rows - 1) + self.width
    }
}
