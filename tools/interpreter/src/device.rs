//! What a kernel needs from the device that it runs on.

use std::ops::Range;

use crate::texture::Texture;

/// What an instruction does to memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Access {
    /// A plain load.
    Read,
    /// A plain store.
    Write,
    /// A load that is volatile or has a memory order.
    AtomicRead,
    /// Such a store, or an atomic operation whose result is not used.
    AtomicWrite,
    /// An atomic operation whose result is used.
    AtomicUpdate,
}

impl Access {
    /// Whether it may change the memory.
    pub fn writes(self) -> bool {
        !matches!(self, Self::Read | Self::AtomicRead)
    }
}

/// Memory that a kernel may use, such as one allocation.
#[derive(Clone, Copy)]
pub struct Region {
    /// The address by which kernels know its first byte.
    pub start: u64,
    /// Its size in bytes.
    pub size: u64,
    /// Where the host has that byte. It is aligned as `start` is, up to 16 bytes.
    pub host: *mut u8,
    /// Whether kernels may write it.
    pub is_writable: bool,
}

impl Region {
    pub(crate) fn holds(&self, address: u64, size: u64) -> bool {
        let offset = address.wrapping_sub(self.start);
        offset < self.size && size <= self.size - offset
    }
}

/// # Safety
/// Each region must stay usable, in the way that it states, until the slice that asked for it has ended.
#[allow(missing_docs, reason = "the trait's one comment is its contract")]
pub unsafe trait Device {
    /// The global memory that has all of `bytes`. The error completes "The kernel reads an address that".
    fn region(&mut self, bytes: Range<u64>) -> Result<Region, String>;
    /// The texture or surface object with this handle, unless it or its memory is gone.
    fn texture(&mut self, handle: u64) -> Option<Texture>;
    /// Takes the output of `printf`.
    fn print(&mut self, text: &[u8]);
    /// A kernel's `malloc`, which gives zero if there is no room.
    fn allocate(&mut self, size: u64) -> u64;
    /// A kernel's `free`. Returns whether `allocate` gave this address.
    fn free(&mut self, address: u64) -> bool;
}
