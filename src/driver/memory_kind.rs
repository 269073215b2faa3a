//! The kinds of memory that the driver offers.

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
    /// No memory at all: the buffer only orders work on something else. See [`Buffer::opaque`](crate::Buffer::opaque).
    Opaque,
    /// On the GPU, laid out for textures, and so without an address. See [`Buffer::array`](crate::Buffer::array).
    Array,
}

impl MemoryKind {
    pub(crate) fn is_on_host(self) -> bool {
        matches!(self, Self::Pinned | Self::WriteCombined)
    }
}

/// What a buffer that the host maps is for. The library picks the [`MemoryKind`] that suits the
/// device, and [`Buffer::kind`](crate::Buffer::kind) tells which.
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
