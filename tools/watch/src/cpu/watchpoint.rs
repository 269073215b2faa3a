//! Hardware watchpoints, which see one thread's accesses to a few bytes.
//!
//! They are for bytes that share their page with other data. The kernel writes each hit into a ring
//! buffer, with the registers and the top of the stack. So the program gets no signal, and its system
//! calls are not disturbed.

use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};

use memmap2::{MmapOptions, MmapRaw};
use perf_event_open_sys::bindings::*;
use perf_event_open_sys::{ioctls, perf_event_open};

use crate::process::{may_make_uncommon_calls, read_memory};
use crate::site::{Registers, ThreadState};

/// What arming one and removing it again costs, in the terms of the [budget](super::budget).
pub const COST: usize = 20;
/// A watchpoint turns itself off after this many hits, since each one stops the thread.
const MOST_HITS: i32 = 3;
/// How much of the stack a hit has. The ring holds all the hits, so it never wraps.
const STACK_BYTES: usize = 4096;
const HEADER_BYTES: usize = 4096;
const RING_BYTES: usize = 4 * STACK_BYTES;
/// The kernel's numbers for `rbp`, `rsp` and `rip`, as a mask.
const REGISTERS: u64 = 1 << 6 | 1 << 7 | 1 << 8;

/// It is armed for as long as its ring is mapped, so it needs no descriptor.
pub struct Watchpoint {
    ring: MmapRaw,
    /// How many bytes of the ring have been read.
    taken: usize,
}

impl Watchpoint {
    /// The first few of `bytes`, which are as many as the processor can watch at once.
    pub fn reach(bytes: &Range<u64>) -> Range<u64> {
        let fits =
            |&size: &u64| bytes.start.is_multiple_of(size) && bytes.start + size <= bytes.end;
        bytes.start..bytes.start + [8, 4, 2].into_iter().find(fits).unwrap_or(1)
    }

    /// Watches the calling thread's writes to `bytes`, and its reads if it `sees_reads`. The bytes must
    /// come from [`reach`](Self::reach).
    pub fn arm(bytes: &Range<u64>, sees_reads: bool) -> Option<Self> {
        // On Arm, a thread cannot go on past a watchpoint without a debugger's help.
        static IS_POSSIBLE: AtomicBool = AtomicBool::new(cfg!(target_arch = "x86_64"));
        (IS_POSSIBLE.load(Relaxed) && may_make_uncommon_calls()).then_some(())?;
        let mut event = perf_event_attr::default();
        (event.type_, event.size) = (PERF_TYPE_BREAKPOINT, PERF_ATTR_SIZE_VER3);
        event.bp_type = if sees_reads { HW_BREAKPOINT_RW } else { HW_BREAKPOINT_W };
        event.__bindgen_anon_3.bp_addr = bytes.start;
        event.__bindgen_anon_4.bp_len = bytes.end - bytes.start;
        event.__bindgen_anon_1.sample_period = 1;
        event.sample_type = (PERF_SAMPLE_REGS_USER | PERF_SAMPLE_STACK_USER).into();
        (event.sample_regs_user, event.sample_stack_user) = (REGISTERS, STACK_BYTES as u32);
        event.set_disabled(1);
        event.set_exclude_kernel(1);
        event.set_exclude_hv(1);
        // SAFETY: the description is live, and at least as long as it says.
        let file = unsafe { perf_event_open(&mut event, 0, -1, -1, PERF_FLAG_FD_CLOEXEC.into()) };
        if file < 0 {
            // Only a lack of debug registers or of descriptors may pass.
            let code = std::io::Error::last_os_error().raw_os_error();
            IS_POSSIBLE.store(matches!(code, Some(libc::ENOSPC | libc::EMFILE)), Relaxed);
            return None;
        }
        // SAFETY: the descriptor is new.
        let file = unsafe { OwnedFd::from_raw_fd(file) };
        let ring = MmapOptions::new().len(HEADER_BYTES + RING_BYTES).map_raw(&file).ok()?;
        // SAFETY: the descriptor is an event's.
        (unsafe { ioctls::REFRESH(file.as_raw_fd(), MOST_HITS) } == 0).then_some(())?;
        Some(Self { ring, taken: 0 })
    }

    /// The state of the thread at the next hit that has not been taken.
    pub fn take_hit(&mut self) -> Option<ThreadState> {
        const HEAD: usize = std::mem::offset_of!(perf_event_mmap_page, data_head);
        // SAFETY: the kernel keeps there how much it has written, and leaves those bytes alone.
        let written = unsafe {
            let head = AtomicU64::from_ptr(self.ring.as_mut_ptr().add(HEAD).cast()).load(Acquire);
            let records = self.ring.as_ptr().add(HEADER_BYTES).cast::<u64>();
            std::slice::from_raw_parts(records, (head as usize).min(RING_BYTES) / 8)
        };
        let header = *written.get(self.taken / 8)?;
        let record = written.get(self.taken / 8..(self.taken + (header >> 48) as usize) / 8)?;
        self.taken += 8 * record.len();
        match record {
            [_, _abi, frame, stack, next, _size, words @ .., used]
                if header as u32 == PERF_RECORD_SAMPLE =>
            {
                // The processor stops after the instruction.
                let registers = Registers::new(next - 1, *stack, *frame);
                Some(ThreadState::saved(registers, words.get(..*used as usize / 8)?.into()))
            }
            _ => None,
        }
    }
}

/// Whether the instruction that a hit has stopped after may be an atomic one. Instructions cannot be
/// decoded backwards, so this looks for a `lock` prefix before an opcode that can take one.
pub fn may_be_atomic(hit: &ThreadState) -> bool {
    const LOCK: u8 = 0xf0;
    let mut code = [0_u8; 13];
    let is_lockable = |rest: &[u8]| {
        let opcode = rest.iter().find(|byte| !matches!(byte, 0x40..=0x4f | 0x66));
        matches!(opcode, Some(0x00..=0x31 | 0x80..=0x87 | 0xf6 | 0xf7 | 0xfe | 0xff))
    };
    !read_memory(hit.instruction() + 1 - code.len() as u64, &mut code)
        || (0..code.len() - 2).any(|at| code[at] == LOCK && is_lockable(&code[at + 1..]))
}
