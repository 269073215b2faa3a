//! How a batch is packed into chunks, and which way each of its items travels.
//!
//! The driver spends over a microsecond on each copy, also in its own batches. So small items go
//! into a table for one kernel, and only large ones to the copy engines.

use std::ops::Range;

use crate::context::Context;
use crate::error::Result;
use crate::memory::{End, Item, Rect, enqueue_copy};
use crate::stream::{Target, Work, is_default};
use crate::sys;
use crate::transfer::Direction;
use crate::transfer::engine::{Plan, chunk_size};
use crate::transfer::staging::Lease;
use crate::transfer::workers::{self, Job, Packed, Style, Task};

/// Fewer copies than this are quicker one by one than by a kernel or a batch call.
const FEW: usize = 3;
/// The kernel moves this many bytes at a time where both ends are aligned alike.
const VECTOR: usize = 16;

pub(super) enum Entry {
    /// Between a buffer and ordinary memory.
    Staged { device: End, host: *mut u8, size: usize },
    /// Between buffers.
    Direct { target: End, source: End, size: usize },
}

/// One copy for the GPU. The side that is `None` is in staging, at the `Packed` of the same index.
struct Move {
    buffer: End,
    source: Option<End>,
    size: usize,
    by_kernel: bool,
}

#[derive(Default)]
struct Chunk {
    moves: Range<usize>,
    /// The packed items come first in staging, and the kernel's table after them.
    packed_size: usize,
    table_len: usize,
    bytes: usize,
}

impl Chunk {
    fn table_offset(&self) -> usize {
        self.packed_size.next_multiple_of(VECTOR)
    }

    fn staging_size(&self) -> usize {
        self.table_offset() + self.table_len * size_of::<Item>()
    }
}

/// The offset and size of each part of `size` bytes. Unlike `step_by`, it does not divide.
fn parts(size: usize, largest: usize) -> impl Iterator<Item = (usize, usize)> {
    let mut at = 0;
    std::iter::from_fn(move || {
        let part = (at < size).then(|| (at, largest.min(size - at)))?;
        at += part.1;
        Some(part)
    })
}

pub(super) struct BatchPlan<'a> {
    context: &'a Context,
    direction: Direction,
    moves: Vec<Move>,
    packed: Vec<Packed>,
    chunks: Vec<Chunk>,
    style: Style,
    pub(super) total: usize,
}

impl<'a> BatchPlan<'a> {
    pub(super) fn new(
        context: &'a Context,
        direction: Direction,
        entries: impl ExactSizeIterator<Item = Entry> + Clone,
    ) -> Result<Self> {
        let staged = |entry| if let Entry::Staged { size, .. } = entry { size } else { 0 };
        let total = entries.clone().map(staged).fold(0, usize::saturating_add);
        // Each chunk costs a launch, so a batch's are larger than a plain transfer's.
        let limit = chunk_size(total).max(crate::transfer::tuned("BCHUNK", 1 << 20));
        let mut plan = Self {
            context,
            direction,
            moves: Vec::with_capacity(entries.len()),
            packed: Vec::with_capacity(entries.len()),
            chunks: Vec::new(),
            style: Style::of(total, limit.min(total))?,
            total,
        };
        let mut chunk = Chunk::default();
        for entry in entries {
            match entry {
                Entry::Direct { target, source, size } => {
                    plan.add(&mut chunk, limit, target, Some(source), size)
                }
                Entry::Staged { device, host, size } => {
                    for (at, size) in parts(size, limit / 2) {
                        plan.add(&mut chunk, limit, device.at(0, at), None, size);
                        let offset = chunk.packed_size - size;
                        plan.packed.push(Packed { host: host.wrapping_add(at), offset, size });
                    }
                }
            }
        }
        if !chunk.moves.is_empty() {
            plan.chunks.push(chunk);
        }
        Ok(plan)
    }

    #[inline]
    fn add(
        &mut self,
        chunk: &mut Chunk,
        limit: usize,
        buffer: End,
        source: Option<End>,
        size: usize,
    ) {
        if size == 0 {
            return;
        }
        let ours = self.context.as_raw().addr();
        let reachable = |end: End| end.home == 0 || end.home == ours;
        // From this size on, a copy engine takes longer over an item than the driver does.
        let large = crate::transfer::tuned("LARGE", 128 << 10);
        let by_kernel = size < large && reachable(buffer) && source.is_none_or(reachable);
        let table_len = if by_kernel { size.div_ceil(Item::LARGEST) } else { 0 };
        let staged = if source.is_none() { size + 2 * VECTOR } else { 0 };
        if chunk.staging_size() + staged + table_len * size_of::<Item>() > limit {
            let next = Chunk { moves: chunk.moves.end..chunk.moves.end, ..Chunk::default() };
            self.chunks.push(std::mem::replace(chunk, next));
        }
        if source.is_none() {
            let skew = (buffer.address as usize).wrapping_sub(chunk.packed_size) % VECTOR;
            chunk.packed_size += skew + size;
        }
        chunk.table_len += table_len;
        chunk.bytes += size;
        chunk.moves.end += 1;
        self.moves.push(Move { buffer, source, size, by_kernel });
    }

    /// The target, source and size of each of a chunk's moves that go this way.
    fn copies(
        &self,
        chunk: &Chunk,
        lease: &Lease,
        by_kernel: bool,
    ) -> impl Iterator<Item = (End, End, usize)> + Clone {
        let staging = End::pinned(lease.address, 0);
        chunk.moves.clone().filter(move |&index| self.moves[index].by_kernel == by_kernel).map(
            move |index| {
                let Move { buffer, source, size, .. } = self.moves[index];
                let other = source.unwrap_or_else(|| staging.at(0, self.packed[index].offset));
                if self.direction == Direction::Up {
                    (buffer, other, size)
                } else {
                    (other, buffer, size)
                }
            },
        )
    }

    /// # Safety
    /// Each copy must be between memory that lives until it is done.
    unsafe fn enqueue_each(
        &self,
        on: &Target,
        mut copies: impl Iterator<Item = (End, End, usize)>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        copies.try_for_each(|(target, source, size)| unsafe {
            enqueue_copy(self.context, on, target, source, Rect::line(size).shape())
        })
    }

    /// # Safety
    /// As for `enqueue_each`.
    unsafe fn enqueue_large(
        &self,
        on: &Target,
        copies: impl Iterator<Item = (End, End, usize)> + Clone,
    ) -> Result<()> {
        let ours = self.context.as_raw().addr();
        let is_plain = |(to, from, _): (End, End, usize)| {
            !(to.on_host && from.on_host)
                && [to.home, from.home].iter().all(|&home| home == 0 || home == ours)
        };
        let count = copies.clone().count();
        if count < FEW
            || !on.gpu.has("cuMemcpyBatchAsync_v2")
            || is_default(on.stream)
            || !copies.clone().all(is_plain)
        {
            // SAFETY: the caller's promise.
            return unsafe { self.enqueue_each(on, copies) };
        }
        let (mut targets, mut sources, mut sizes): (Vec<_>, Vec<_>, Vec<_>) =
            copies.map(|(target, source, size)| (target.address, source.address, size)).collect();
        let mut order = sys::CUmemcpyAttributes {
            srcAccessOrder: sys::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
            ..Default::default()
        };
        let (targets, sources, sizes) =
            (targets.as_mut_ptr(), sources.as_mut_ptr(), sizes.as_mut_ptr());
        // SAFETY: the caller's promise; the three arrays hold `count` each, under one attribute.
        on.gpu.check(unsafe {
            on.gpu.cuMemcpyBatchAsync_v2(
                targets, sources, sizes, count, &mut order, &mut 0, 1, on.stream,
            )
        })
    }
}

impl Plan for BatchPlan<'_> {
    fn chunks(&self) -> usize {
        self.chunks.len()
    }

    fn staging_size(&self, chunk: usize) -> usize {
        self.chunks[chunk].staging_size()
    }

    fn work(&self, chunk: usize) -> Work<'static> {
        let (staged, up) = (!self.packed.is_empty(), self.direction == Direction::Up);
        Work::Copy {
            from_host: staged && up,
            to_host: staged && !up,
            bytes: self.chunks[chunk].bytes,
        }
    }

    unsafe fn post(&self, chunk: usize, lease: &Lease, job: &Job) {
        let mut rest = self.packed.get(self.chunks[chunk].moves.clone()).unwrap_or_default();
        let piece = self.style.piece.unwrap_or(usize::MAX);
        while let Some(first) = rest.first() {
            let (items, later) =
                rest.split_at(rest.partition_point(|item| item.offset - first.offset < piece));
            let task = if self.direction == Direction::Up {
                Task::Pack(items, lease.host)
            } else {
                Task::Unpack(items, lease.host)
            };
            // SAFETY: the items fit the lease, and the plan outlives the transfer's jobs.
            unsafe { job.post(task, self.style) };
            rest = later;
        }
        if self.style.piece.is_some() {
            workers::wake();
        }
    }

    unsafe fn enqueue(&self, chunk: usize, lease: &Lease, on: &Target) -> Result<()> {
        let chunk = &self.chunks[chunk];
        let small = self.copies(chunk, lease, true);
        if small.clone().take(FEW).count() < FEW {
            // SAFETY: each copy is between a declared use and the lease, or two such uses.
            unsafe { self.enqueue_each(on, small) }?;
        } else {
            let mut entry = lease.host.wrapping_add(chunk.table_offset()).cast::<Item>();
            for (target, source, size) in small {
                for (at, size) in parts(size, Item::LARGEST) {
                    let size = size as u64;
                    let item = Item {
                        target: target.at(0, at).address,
                        source: source.at(0, at).address,
                        size,
                    };
                    // SAFETY: the lease has aligned room for `table_len` items, counted this way.
                    unsafe { entry.write(item) };
                    entry = entry.wrapping_add(1);
                }
            }
            crate::transfer::host_copy::fence();
            let table = lease.address + chunk.table_offset() as u64;
            // SAFETY: as for the copies above, and the lease holds the table until they are done.
            unsafe { self.context.builtins()?.copy_items(on, table, chunk.table_len) }?;
        }
        // SAFETY: as for the copies above.
        unsafe { self.enqueue_large(on, self.copies(chunk, lease, false)) }
    }
}
