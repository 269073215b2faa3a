//! A pool's slabs, and which of their blocks are free. Every step takes logarithmic time.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::slab::Slab;
use crate::driver::sys::CUdeviceptr;

/// What earlier buffers have left in a block.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BlockHistory {
    Fresh,
    Used,
    /// Managed memory that has had advice, or an attachment of the user's.
    Advised,
    /// Another process has been given its IPC handle, so no other buffer may ever have it.
    Exported,
}

/// A buffer's part of a slab. It must be given back to the cache that it came from.
pub(crate) struct Block {
    slab: usize,
    index: u32,
    pub(crate) address: CUdeviceptr,
    /// For the CPU, as an exposed address; zero for device memory.
    pub(crate) host: usize,
    pub(crate) size: usize,
    pub(crate) history: BlockHistory,
    /// The thread that has allocated it, if the pool may hold that thread back until the block is free again.
    pub(super) paced_thread: Option<u64>,
}

impl Block {
    pub(super) fn paced_for(self, paced_thread: Option<u64>) -> Self {
        Self { paced_thread, ..self }
    }
}

struct SlabEntry {
    slab: Slab,
    block_size: usize,
    /// A bit for each free block.
    free: u32,
    /// A bit for each exported block that has been given back. It waits until its slab is freed.
    retired: u32,
    /// When it was last given a block back, by the cache's clock.
    given_back: u64,
    history: BlockHistory,
}

/// Sorts the fullest slab of a size first, so that the others get the chance to empty.
type SlabRank = (usize, u32, Reverse<u64>);

impl SlabEntry {
    fn rank(&self) -> SlabRank {
        (self.block_size, self.free.count_ones(), Reverse(self.given_back))
    }

    fn is_unused(&self) -> bool {
        (self.free | self.retired).count_ones() as usize * self.block_size == self.slab.size
    }
}

#[derive(Default)]
pub(crate) struct Cache {
    slabs: slab::Slab<SlabEntry>,
    /// The slabs that have a free block.
    available: BTreeMap<SlabRank, usize>,
    /// The slabs that have nothing else, by when that came about.
    unused: BTreeMap<u64, usize>,
    /// The block that came back last, at the present time of the clock. It is often wanted again at
    /// once, and so is not yet in the lists.
    latest: Option<Block>,
    pub(crate) clock: u64,
    pub(crate) free_bytes: usize,
}

impl Cache {
    /// Cuts a new slab into up to 32 blocks, and returns the first.
    pub(crate) fn add(&mut self, slab: Slab, block_size: usize) -> Block {
        self.list_latest();
        self.clock += 1;
        self.free_bytes += slab.size;
        let free = u32::MAX >> (32 - slab.size / block_size);
        let entry = SlabEntry {
            slab,
            block_size,
            free,
            retired: 0,
            given_back: self.clock,
            history: BlockHistory::Fresh,
        };
        let id = self.slabs.insert(entry);
        self.take_from(id)
    }

    pub(crate) fn take(&mut self, size: usize) -> Option<Block> {
        let fits =
            |block: &mut Block| block.size == size && block.history != BlockHistory::Exported;
        if let Some(block) = self.latest.take_if(fits) {
            self.free_bytes -= size;
            return Some(block);
        }
        let (_, &id) = self.available.range((size, 0, Reverse(u64::MAX))..).next()?;
        (self.slabs[id].block_size == size).then(|| self.take_from(id))
    }

    /// The smallest free block that is large enough, however much it wastes.
    pub(crate) fn take_any(&mut self, size: usize) -> Option<Block> {
        self.list_latest();
        let (_, &id) = self.available.range((size, 0, Reverse(u64::MAX))..).next()?;
        Some(self.take_from(id))
    }

    pub(crate) fn give_back(&mut self, block: Block) {
        self.list_latest();
        self.clock += 1;
        self.free_bytes += block.size;
        self.latest = Some(block);
    }

    fn list_latest(&mut self) {
        let Some(block) = self.latest.take() else { return };
        self.unlist(block.slab);
        let entry = &mut self.slabs[block.slab];
        entry.given_back = self.clock;
        if block.history == BlockHistory::Exported {
            entry.retired |= 1 << block.index;
        } else {
            entry.free |= 1 << block.index;
            entry.history = block.history;
        }
        self.list(block.slab);
    }

    pub(crate) fn has_unused_slab(&mut self) -> bool {
        self.list_latest();
        !self.unused.is_empty()
    }

    /// Takes out the slab that has been unused the longest, if it has been since `time`.
    pub(crate) fn evict(&mut self, time: u64) -> Option<Slab> {
        self.list_latest();
        let (_, &id) = self.unused.range(..=time).next()?;
        self.unlist(id);
        let slab = self.slabs.remove(id).slab;
        self.free_bytes -= slab.size;
        Some(slab)
    }

    fn take_from(&mut self, id: usize) -> Block {
        self.unlist(id);
        let SlabEntry { slab, block_size: size, free, history, .. } = &mut self.slabs[id];
        let index = free.trailing_zeros();
        *free &= !(1 << index);
        let offset = index as usize * *size;
        let host = if slab.host == 0 { 0 } else { slab.host + offset };
        let address = slab.address + offset as u64;
        let block = Block {
            slab: id,
            index,
            address,
            host,
            size: *size,
            history: *history,
            paced_thread: None,
        };
        self.free_bytes -= block.size;
        self.list(id);
        block
    }

    fn list(&mut self, id: usize) {
        let entry = &self.slabs[id];
        if entry.free != 0 {
            self.available.insert(entry.rank(), id);
        }
        if entry.is_unused() {
            self.unused.insert(entry.given_back, id);
        }
    }

    fn unlist(&mut self, id: usize) {
        self.available.remove(&self.slabs[id].rank());
        self.unused.remove(&self.slabs[id].given_back);
    }
}
