//! Takes the CPU's rights to pages away, and gives them back. The GPU is not disturbed.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::sync::LazyLock;

use libc::{PROT_READ, PROT_WRITE, SYS_mprotect, SYS_pkey_alloc, SYS_pkey_mprotect};

use crate::process::may_make_uncommon_calls;

/// The rights that a page has when no guard is on it.
pub const READ_WRITE: i32 = PROT_READ | PROT_WRITE;

#[derive(Clone, Copy, PartialEq)]
pub enum Protection {
    /// `mprotect`, which suits pinned memory. The GPU has page tables of its own for that.
    Rights,
    /// A protection key that denies all access. It suits managed memory, where the GPU would honour
    /// `mprotect` and fault.
    Key(i64),
}

impl Protection {
    /// `None` if the processor or the kernel has no protection keys.
    pub fn by_key() -> Option<Self> {
        const DISABLE_ACCESS: u32 = 1;
        // Other threads, and signal handlers, start out without access to any new key.
        // SAFETY: no page has the new key yet.
        static KEY: LazyLock<i64> =
            LazyLock::new(|| unsafe { libc::syscall(SYS_pkey_alloc, 0, DISABLE_ACCESS) });
        (may_make_uncommon_calls() && *KEY > 0).then(|| Self::Key(*KEY))
    }

    /// Whether it can deny writes and still allow reads.
    pub fn can_allow_reads(self) -> bool {
        self == Self::Rights
    }

    /// Leaves the CPU with `rights` to `pages`, and says whether that has worked.
    pub fn set(self, pages: &Range<u64>, rights: i32) -> bool {
        let (start, size) = (pages.start, pages.end - pages.start);
        // SAFETY: the pages are the program's, and hold nothing of ours. Its faults on them are handled.
        let result = unsafe {
            match self {
                Self::Rights => libc::syscall(SYS_mprotect, start, size, rights),
                Self::Key(key) => {
                    let key = if rights == READ_WRITE { 0 } else { key };
                    libc::syscall(SYS_pkey_mprotect, start, size, READ_WRITE, key)
                }
            }
        };
        result == 0
    }
}

/// Whether all of `bytes` can be read and written but not executed. Lifting a guard would change the
/// rights of any other memory.
pub fn is_plain_memory(bytes: &Range<u64>) -> bool {
    let Ok(maps) = File::open("/proc/self/maps") else { return false };
    let mut checked = bytes.start;
    for line in BufReader::new(maps).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line);
        let mut fields = line.split(['-', ' ']).map(|field| u64::from_str_radix(field, 16));
        if let (Some(Ok(start)), Some(Ok(end))) = (fields.next(), fields.next())
            && checked < end
        {
            let is_plain = line.split(' ').nth(1).is_some_and(|rights| rights.starts_with("rw-"));
            if start > checked || !is_plain || end >= bytes.end {
                return start <= checked && is_plain;
            }
            checked = end;
        }
    }
    false
}
