//! Asks the operating system about the pages of the process's memory. These are only hints, so a
//! system that lacks the calls costs speed and nothing else.

use std::ops::Range;

/// Whether the page at `address` is in memory, as far as is known.
#[cfg(target_os = "linux")]
pub(crate) fn is_resident(address: usize) -> bool {
    let mut state = 1;
    // SAFETY: the call takes any address, and writes one byte for the one page.
    unsafe { libc::mincore(page_of(address), 1, &mut state) };
    state & 1 == 1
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
pub(crate) fn populate(_addresses: Range<usize>) {}
