//! Buffers, the pools behind them, and what can be done with them.

mod allocation;
mod backlog;
mod borrow;
mod buffer;
mod builtins;
mod cache;
mod copy;
mod fill;
mod managed;
mod map;
mod peer;
mod pool;
mod recovery;
pub(crate) mod registration;
mod slab;
mod usage;

pub(crate) use backlog::{Backlog, DeferredFree};
pub use buffer::{Buffer, BufferOptions};
pub(crate) use builtins::{Builtins, Item};
pub use copy::Rect;
pub(crate) use copy::{End, Memory, Shape, enqueue_copy, enqueue_plain_copy};
pub use managed::{Advice, Attachment, Location};
pub(crate) use map::Mapping;
pub use map::{MapGuard, MapGuardMut};
pub use pool::PoolStats;
pub(crate) use pool::Pools;
pub(crate) use slab::{Slab, Source};
pub use usage::Use;
pub(crate) use usage::{MANY_USES, OwnedUse, condensed};

/// Where a buffer's bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// On the GPU. It cannot be mapped.
    Device,
    /// Page-locked on the host, where copies and kernels reach it.
    Pinned,
    /// Pinned, and not cached by the CPU: quick to write in order, very slow to read.
    WriteCombined,
    /// At one address for the host and the GPU, and moved by the driver.
    Managed,
    /// No memory at all: the buffer only orders work on something else. See [`Buffer::opaque`].
    Opaque,
}

impl MemoryKind {
    pub(crate) fn is_on_host(self) -> bool {
        matches!(self, Self::Pinned | Self::WriteCombined)
    }
}

/// What a buffer that the host maps is for. The library picks the [`MemoryKind`] that suits the
/// device, and [`Buffer::kind`] tells which.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Purpose {
    /// The host writes it, and it is copied to the GPU. Pinned where the CPU caches that.
    Upload,
    /// Results are copied into it, and the host reads them. Pinned where the CPU caches that.
    Readback,
    /// The host and kernels both work on it in place. Managed where there is such memory.
    Shared,
}

/// Called once when the library has finished with something borrowed.
pub(crate) type ReleaseHook = Box<dyn FnOnce() + Send>;
