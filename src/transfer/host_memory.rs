//! Checks that what is given as host memory is not the GPU's, on which the CPU would fault.

use crate::base::error::{Error, Result};
use crate::driver::inspect;
use crate::driver::inspect::Located;
use crate::driver::memory_kind::MemoryKind;

/// The driver maps device memory in aligned pieces of this size, so one question settles a piece.
const GRANULE_BITS: u32 = 21;
const REMEMBERED: usize = 64;

/// What the driver knows of `pointer`, which is nothing if it is pageable. Fails if the CPU cannot
/// touch it.
pub(super) fn locate_on_host(pointer: *const u8) -> Result<Option<Located>> {
    let address = pointer.expose_provenance() as u64;
    if inspect::is_pageable(address)? {
        return Ok(None);
    }
    let found = inspect::locate(address)?;
    // Pinned memory may have a second address, which is the GPU's alone.
    let is_second = found.kind == Some(MemoryKind::Pinned) && found.host_address != pointer.addr();
    if found.kind == Some(MemoryKind::Device) || is_second {
        return Err(Error::invalid(
            "the host pointer is to device memory; borrow it, and copy between buffers",
        ));
    }
    Ok(Some(found))
}

/// Fails if any of `pointers` is the GPU's. The items of a batch mostly lie close together, and then
/// the driver is asked about few of them.
pub(crate) fn refuse_device_memory(pointers: impl IntoIterator<Item = *const u8>) -> Result<()> {
    let mut on_host = [usize::MAX; REMEMBERED];
    for pointer in pointers {
        let granule = pointer.addr() >> GRANULE_BITS;
        if std::mem::replace(&mut on_host[granule % REMEMBERED], granule) != granule {
            locate_on_host(pointer)?;
        }
    }
    Ok(())
}
