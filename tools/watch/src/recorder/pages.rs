//! The bitmaps in which a kernel has marked its accesses, and the runs of bytes that they stand for.
//! `device/table.cuh` is the other side.

use std::ops::Range;

use itertools::Itertools;

use crate::model::accesses::{AccessKind, Accesses, joined, without};

pub const PAGE_WORDS: usize = 128;
const PAGE_BITS: u64 = 64 * PAGE_WORDS as u64;
pub const KERNEL_NUMBERS: u32 = 1 << 20;
const SECTOR_SIZE: u64 = 32;

// A kind of access is a combination of these. The kind without any marks the address of a tensor.
const READS: u8 = 1;
const WRITES: u8 = 2;
const ATOMIC: u8 = 4;
const TENSOR_LOADED: u8 = 0;

// What one bit of a page stands for.
const BYTE: u8 = 1;
const SECTOR: u8 = 2;
const PART_OF_SECTOR: u8 = 3;

pub struct Page {
    pub kernel: u32,
    kind: u8,
    grain: u8,
    index: u64,
    /// `None` if all bits are set.
    words: Option<Box<[u64; PAGE_WORDS]>>,
}

impl Page {
    pub fn new(key: u64, words: Option<Box<[u64; PAGE_WORDS]>>) -> Self {
        let (kind, grain) = ((key >> 20) as u8 & 7, (key >> 23) as u8 & 3);
        Self { kernel: key as u32 % KERNEL_NUMBERS, kind, grain, index: key >> 25, words }
    }

    /// Its bits from `from` on that equal `value` begin here.
    fn find(words: &[u64; PAGE_WORDS], from: u64, value: bool) -> Option<u64> {
        let mut mask = !0 << (from % 64);
        (from / 64..PAGE_WORDS as u64).find_map(|at| {
            let word = if value { words[at as usize] } else { !words[at as usize] };
            let word = word & std::mem::replace(&mut mask, !0);
            (word != 0).then(|| 64 * at + u64::from(word.trailing_zeros()))
        })
    }

    fn runs(&self) -> impl Iterator<Item = Range<u64>> {
        let (size, mut from) = (if self.grain == BYTE { 1 } else { SECTOR_SIZE }, 0);
        std::iter::from_fn(move || {
            let bits = match self.words.as_deref() {
                None => (from == 0).then_some(0..PAGE_BITS)?,
                Some(words) => {
                    let start = Self::find(words, from, true)?;
                    start..Self::find(words, start, false).unwrap_or(PAGE_BITS)
                }
            };
            from = bits.end;
            let address = |bit| (self.index * PAGE_BITS + bit) * size;
            Some(address(bits.start)..address(bits.end))
        })
    }

    /// Adds the bits of another page of the same bytes.
    fn absorb(&mut self, other: &Self) {
        match self.words.as_deref_mut().zip(other.words.as_deref()) {
            Some((ours, theirs)) => {
                ours.iter_mut().zip(theirs).for_each(|(ours, theirs)| *ours |= theirs)
            }
            None => self.words = None,
        }
    }
}

/// What all `pages` of one kernel say, outside the sorted ranges that are `ignored`. An atomic operation
/// counts as a read only if the kernel `uses_atomic_results`.
pub fn accesses(
    mut pages: Vec<Page>,
    uses_atomic_results: bool,
    ignored: &[Range<u64>],
) -> Accesses {
    const UPDATE: u8 = READS | WRITES | ATOMIC;
    let key = |page: &Page| (page.kind, page.grain, page.index);
    pages.sort_unstable_by_key(key);
    pages.dedup_by(|next, kept| (key(next) == key(kept)).then(|| kept.absorb(next)).is_some());
    let of = |kind, grain| {
        let end = pages.partition_point(|page| (page.kind, page.grain) <= (kind, grain));
        let start = pages[..end].partition_point(|page| (page.kind, page.grain) < (kind, grain));
        pages[start..end].iter().flat_map(Page::runs)
    };
    let runs = |kind: AccessKind, grains: &'static [u8]| {
        let kinds: &[u8] = match kind {
            AccessKind::READ => &[READS],
            AccessKind::WRITE => &[WRITES],
            AccessKind::ATOMIC_WRITE => &[WRITES | ATOMIC, UPDATE],
            _ if uses_atomic_results => &[READS | ATOMIC, UPDATE],
            _ => &[READS | ATOMIC],
        };
        let lists = kinds.iter().cartesian_product(grains).map(|(&kind, &grain)| of(kind, grain));
        let all = lists.kmerge_by(|one: &Range<u64>, other: &Range<u64>| one.start < other.start);
        without(joined(all, 0), ignored.iter().cloned())
    };
    Accesses {
        // Tensors are at least 16 bytes apart, so each has a run of its own.
        loaded_tensors: of(TENSOR_LOADED, BYTE).map(|run| run.start).collect(),
        ..Accesses::new(|kind| runs(kind, &[BYTE, SECTOR]), |kind| runs(kind, &[PART_OF_SECTOR]))
    }
}
