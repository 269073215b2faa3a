//! Asks the operating system about the pages of the process's memory. Only Linux is asked.
//! Elsewhere no GPU reaches pageable memory, and the rest are hints that cost only speed if they are missing.

use std::ops::Range;

/// Whether the page at `address` is in memory, as far as is known.
#[cfg(target_os = "linux")]
pub(crate) fn is_resident(address: usize) -> bool {
    let mut state = 1;
    // SAFETY: the call takes any address, and writes one byte for the one page.
    unsafe { libc::mincore(page_of(address), 1, &mut state) };
    state & 1 == 1
}

/// Whether the process has any memory at `address`.
#[cfg(target_os = "linux")]
pub(crate) fn is_mapped(address: usize) -> bool {
    // SAFETY: the call takes any address, and writes one byte for the one page.
    unsafe { libc::mincore(page_of(address), 1, &mut 0) == 0 }
}

/// Faults the pages in as writes would, but changes neither their bytes nor their mapping. Linux has
/// this from 5.14.
#[cfg(target_os = "linux")]
pub(crate) fn populate(addresses: Range<usize>) {
    let first = page_of(addresses.start);
    // SAFETY: the call takes any addresses, and no program can tell that it was made.
    unsafe { libc::madvise(first, addresses.end - first.addr(), libc::MADV_POPULATE_WRITE) };
}

#[cfg(target_os = "linux")]
fn page_of(address: usize) -> *mut libc::c_void {
    // SAFETY: the call has no preconditions.
    let size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    std::ptr::without_provenance_mut(address - address % size)
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn is_resident(_address: usize) -> bool {
    true
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn is_mapped(_address: usize) -> bool {
    true
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn populate(_addresses: Range<usize>) {}
