//! The queue through which the GPU sends its pages. `device/collect.cu` is the other side.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use memmap2::{Advice, MmapMut};

use super::pages::{KERNEL_NUMBERS, PAGE_WORDS, Page};

/// The first word counts those that have been taken, and the queue begins after this many.
const HEADER: usize = 16;
const SIZE: usize = 1 << 21;
/// A warp has this many lanes, and sends one word of each lane at a time.
const LANES: usize = 32;

pub enum Message {
    Page(Page),
    /// The table had no room for some of the kernel's accesses.
    Lost,
    /// All pages have come of `count` kernels, whose numbers begin with this kernel's.
    End {
        count: u32,
    },
}

/// It is our own memory, so it can still be read when its context is gone.
pub struct Ring {
    pub memory: MmapMut,
    /// How many words have been taken.
    pub taken: u64,
}

impl Ring {
    pub fn new() -> Option<Self> {
        let memory = MmapMut::map_anon(8 * (HEADER + SIZE)).ok()?;
        // After a fork, a write of ours could otherwise move us to a copy that the GPU does not write.
        memory.advise(Advice::DontFork).ok()?;
        Some(Self { memory, taken: 0 })
    }

    /// The next message, if it has come, and the number of the kernel that it is about.
    pub fn take(&mut self) -> Option<(u32, Message)> {
        // SAFETY: the mapping is aligned, that long, and only touched atomically.
        let words: &[AtomicU64] =
            unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), HEADER + SIZE) };
        let word = |offset: usize| &words[HEADER + (self.taken as usize + offset) % SIZE];
        let first = Some(word(0).load(Acquire)).filter(|&first| first != 0)?;
        let key = first & !(7 << 61);
        let (message, length) = match first >> 61 {
            1 => {
                let sent = |at| 1 + at % (PAGE_WORDS / LANES) * LANES + at / (PAGE_WORDS / LANES);
                let bits = std::array::from_fn(|at| word(sent(at)).load(Relaxed));
                (Message::Page(Page::new(key, Some(bits.into()))), 1 + PAGE_WORDS)
            }
            2 => (Message::Page(Page::new(key, None)), 1),
            3 => (Message::Lost, 1),
            _ => (Message::End { count: (key >> 25) as u32 }, 1),
        };
        (0..length).for_each(|offset| word(offset).store(0, Relaxed));
        self.taken += length as u64;
        words[0].store(self.taken, Release);
        Some((key as u32 % KERNEL_NUMBERS, message))
    }
}
