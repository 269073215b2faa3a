//! The bitmaps in which a kernel has marked its accesses, and the runs of bytes that they stand for.
//! `device/table.cuh` is the other side.

use std::ops::Range;

use crate::model::accesses::{AccessKind, Accesses, merged};

pub const PAGE_WORDS: usize = 128;
const PAGE_BITS: u64 = 64 * PAGE_WORDS as u64;
pub const KERNEL_NUMBERS: u32 = 1 << 20;
const SECTOR_SIZE: u64 = 32;
/// No page crosses a multiple of this.
const WINDOW: u64 = PAGE_BITS * SECTOR_SIZE;

// A kind of access is a combination of these. The kind without any marks the address of a tensor.
const READS: u8 = 1;
const WRITES: u8 = 2;
const ATOMIC: u8 = 4;
const TENSOR_LOADED: u8 = 0;

// What one bit of a page stands for, unless that is a whole sector.
const BYTE: u8 = 1;
const PART_OF_SECTOR: u8 = 3;

pub struct Page {
    kind: u8,
    grain: u8,
    index: u64,
    /// `None` if all bits are set.
    words: Option<Box<[u64; PAGE_WORDS]>>,
}

impl Page {
    pub fn new(key: u64, words: Option<Box<[u64; PAGE_WORDS]>>) -> Self {
        let (kind, grain) = ((key >> 20) as u8 & 7, (key >> 23) as u8 & 3);
        Self { kind, grain, index: key >> 25, words }
    }

    /// Whether it takes time to work out its runs.
    pub fn has_gaps(&self) -> bool {
        self.words.is_some()
    }

    fn add_runs(&self, runs: &mut Vec<Range<u64>>) {
        let address = |bit: u64| self.start() + bit * self.bit_size();
        let (mut start, mut bit_before) = (None, 0);
        for (first, &word) in (0..).step_by(64).zip(self.words.as_deref().map_or(&[][..], |it| it))
        {
            let mut edges = word ^ (word << 1 | bit_before);
            while edges != 0 {
                let edge = address(first + u64::from(edges.trailing_zeros()));
                match start.take() {
                    Some(start) => runs.push(start..edge),
                    None => start = Some(edge),
                }
                edges &= edges - 1;
            }
            bit_before = word >> 63;
        }
        let start = if self.has_gaps() { start } else { Some(address(0)) };
        runs.extend(start.map(|start| start..address(PAGE_BITS)));
    }

    fn start(&self) -> u64 {
        self.index * PAGE_BITS * self.bit_size()
    }

    fn bit_size(&self) -> u64 {
        if self.grain == BYTE { 1 } else { SECTOR_SIZE }
    }
}

/// What all `pages` of one kernel say, outside the ranges that are `ignored`. An atomic operation
/// counts as a read only if the kernel `uses_atomic_results`.
pub fn accesses(
    mut pages: Vec<Page>,
    uses_atomic_results: bool,
    ignored: &[Range<u64>],
) -> Accesses {
    const UPDATE: u8 = READS | WRITES | ATOMIC;
    pages.sort_unstable_by_key(Page::start);
    let runs = |window: &[Page], kind: AccessKind, is_exact: bool| {
        let kinds: &[u8] = match kind {
            AccessKind::READ => &[READS],
            AccessKind::WRITE => &[WRITES],
            AccessKind::ATOMIC_WRITE => &[WRITES | ATOMIC, UPDATE],
            _ if uses_atomic_results => &[READS | ATOMIC, UPDATE],
            _ => &[READS | ATOMIC],
        };
        let mut runs = runs_of(window, |it| {
            kinds.contains(&it.kind) && (it.grain != PART_OF_SECTOR) == is_exact
        });
        ignored.iter().for_each(|bytes| runs.retain(|run| !bytes.contains(&run.start)));
        runs
    };
    let mut accesses = Accesses::default();
    // Only the runs of one window are listed at a time, as all of them might not fit in memory.
    for window in pages.chunk_by(|one, other| one.start() / WINDOW == other.start() / WINDOW) {
        accesses.add(|kind| runs(window, kind, true), |kind| runs(window, kind, false));
    }
    // Tensors are at least 16 bytes apart, so each has a run of its own.
    let tensors = runs_of(&pages, |page| page.kind == TENSOR_LOADED);
    accesses.loaded_tensors.extend(tensors.iter().map(|run| run.start));
    accesses
}

fn runs_of(pages: &[Page], is_wanted: impl Fn(&Page) -> bool) -> Vec<Range<u64>> {
    let mut runs = Vec::new();
    pages.iter().filter(|page| is_wanted(page)).for_each(|page| page.add_runs(&mut runs));
    merged(runs)
}
