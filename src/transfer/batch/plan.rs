//! How a batch is packed into chunks, and which way each of its items travels.
//!
//! The driver spends over a microsecond on each copy, also in its own batches. So small items go
//! into a table for one kernel, and only large ones to the copy engines.

use std::ops::Range;

use crate::base::error::Result;
use crate::driver::stream::is_default;
use crate::driver::sys;
use crate::driver::sys::FunctionId;
use crate::memory::place::Extent;
use crate::memory::place::{Endpoint, EndpointKind};
use crate::memory::staging::{Direction, Lease};
use crate::objects::context::Context;
use crate::objects::copy_kernels::CopyItem;
use crate::operations::enqueue_copy::{enqueue_copy, enqueue_plain_copy};
use crate::operations::request::OperationKind;
use crate::operations::submit::Submission;
use crate::transfer::copy_job::{ChunkJob, CopyMethod};
use crate::transfer::copy_task::{CopyTask, PackedItem};
use crate::transfer::engine::{Plan, chunk_size};
use crate::transfer::host_copy;
use crate::transfer::open_file::OpenFile;
use crate::transfer::upload_method::Workload;

/// Fewer copies than this are quicker one by one than by a kernel or a batch call.
const FEW: usize = 3;
/// From this size on, a copy engine takes longer over an item than the driver does.
const LARGE: usize = 128 << 10;
/// What one item can add to its chunk's table, with the table's alignment.
const MOST_TABLE_BYTES: usize = LARGE / CopyItem::LARGEST * size_of::<CopyItem>() + VECTOR;
/// Each chunk costs a launch, so a batch's are larger than a plain transfer's.
const SMALLEST_CHUNK: usize = 1 << 20;
/// The kernel moves this many bytes at a time where both ends are aligned alike.
const VECTOR: usize = 16;
/// An item that does not fit in its chunk is cut at a multiple of this.
const PAGE: usize = 4 << 10;
/// How many items ahead a list's memory is fetched while the list grows.
const AHEAD: usize = 64;
/// With less at a time, threads that read one file get in each other's way.
const FILE_PIECE: usize = 512 << 10;

pub(super) enum BatchEntry {
    /// Between a buffer and the host, which is given as in a [`PackedItem`].
    Staged { device: Endpoint, host: usize, size: usize },
    /// Between buffers.
    Direct { target: Endpoint, source: Endpoint, size: usize },
}

/// A copy for the driver. Without a source, its other side is in staging, at `offset`.
struct DriverCopy {
    buffer: Endpoint,
    source: Option<Endpoint>,
    offset: usize,
    size: usize,
}

/// Its parts of the plan's three lists.
#[derive(Default)]
struct BatchChunk {
    packed: Range<usize>,
    table: Range<usize>,
    moves: Range<usize>,
    /// The packed items come first in staging, and the kernel's table after them.
    packed_size: usize,
    bytes: usize,
}

impl BatchChunk {
    fn table_offset(&self) -> usize {
        self.packed_size.next_multiple_of(VECTOR)
    }

    fn staging_size(&self) -> usize {
        self.table_offset() + (self.table.end - self.table.start) * size_of::<CopyItem>()
    }

    fn next(&self) -> Self {
        let [packed, table, moves] = [&self.packed, &self.table, &self.moves].map(|r| r.end..r.end);
        Self { packed, table, moves, ..Self::default() }
    }
}

/// Calls `part` with the offset and size of each part of `size` bytes.
#[inline(always)]
fn in_parts(size: usize, largest: usize, mut part: impl FnMut(usize, usize)) {
    if (1..=largest).contains(&size) {
        return part(0, size);
    }
    (0..size).step_by(largest).for_each(|at| part(at, largest.min(size - at)));
}

pub(super) struct BatchPlan<'a> {
    context: &'a Context,
    direction: Direction,
    /// The host's side of the staged items, unless that is pageable memory.
    file: Option<&'a OpenFile>,
    /// The most staging that a chunk takes.
    limit: usize,
    /// Items of this size, and larger ones, go to the driver.
    large: usize,
    packed: Vec<PackedItem>,
    /// As for an upload, with a staged item's offset in its chunk for its source.
    table: Vec<CopyItem>,
    moves: Vec<DriverCopy>,
    chunks: Vec<BatchChunk>,
    method: CopyMethod,
    total: usize,
}

impl<'a> BatchPlan<'a> {
    /// The entries must be all staged or all direct.
    ///
    /// # Safety
    /// For as long as the plan lives, each entry's pageable memory must be readable for an upload, and
    /// the caller's alone to write for a download.
    pub(super) unsafe fn new(
        context: &'a Context,
        direction: Direction,
        file: Option<&'a OpenFile>,
        entries: impl ExactSizeIterator<Item = BatchEntry> + Clone,
    ) -> Result<Self> {
        let staged = |entry| if let BatchEntry::Staged { size, .. } = entry { size } else { 0 };
        let total = entries.clone().map(staged).fold(0, usize::saturating_add);
        let limit = chunk_size(total).max(SMALLEST_CHUNK);
        let method = CopyMethod::of(total, limit.min(total))?;
        let mut plan = Self {
            context,
            direction,
            file,
            limit,
            large: if entries.len() < FEW || context.copy_kernels().is_none() { 0 } else { LARGE },
            packed: Vec::with_capacity(entries.len()),
            table: Vec::with_capacity(entries.len()),
            moves: Vec::new(),
            chunks: Vec::new(),
            method: if file.is_some() {
                method.calling_the_system(FILE_PIECE).with_workload(Workload::File)
            } else {
                method
            },
            total,
        };
        let (mut chunk, piece) = (BatchChunk::default(), plan.method.piece.unwrap_or(limit));
        for entry in entries {
            match entry {
                BatchEntry::Direct { size: 0, .. } => {}
                BatchEntry::Direct { target, source, size } => {
                    plan.make_room(&mut chunk, 0);
                    plan.add(&mut chunk, target, Some(source), size);
                }
                BatchEntry::Staged { device, host, size } => {
                    let mut done = 0;
                    while done < size {
                        let part = plan.make_room(&mut chunk, size - done);
                        let offset = plan.add(&mut chunk, device.at(0, done), None, part);
                        in_parts(part, piece, |at, size| {
                            let (host, offset) = (host + done + at, offset + at);
                            plan.packed.push(PackedItem { host, offset, size });
                        });
                        // The allocator has probably given memory that the workers' caches still hold.
                        let later = plan.packed.as_ptr_range().end.wrapping_add(AHEAD);
                        host_copy::prefetch_to_write(later.cast());
                        chunk.packed.end = plan.packed.len();
                        done += part;
                    }
                }
            }
        }
        if chunk.bytes > 0 {
            plan.chunks.push(chunk);
        }
        Ok(plan)
    }

    /// Returns how many of `size` staged bytes fit in the chunk, which is a new one if too few would.
    #[inline(always)]
    fn make_room(&mut self, chunk: &mut BatchChunk, size: usize) -> usize {
        let most = self.limit - MOST_TABLE_BYTES - VECTOR;
        if chunk.staging_size() + size <= most {
            return size;
        }
        if chunk.staging_size() + size.min(LARGE) > most {
            self.chunks.push(std::mem::replace(chunk, chunk.next()));
        }
        size.min((most - chunk.staging_size()) / PAGE * PAGE)
    }

    /// Returns where in the chunk's staging the item goes, if it has no source.
    #[inline(always)]
    fn add(
        &mut self,
        chunk: &mut BatchChunk,
        buffer: Endpoint,
        source: Option<Endpoint>,
        size: usize,
    ) -> usize {
        let skew = (buffer.address as usize).wrapping_sub(chunk.packed_size) % VECTOR;
        let offset = chunk.packed_size + skew;
        if source.is_none() {
            chunk.packed_size = offset + size;
        }
        chunk.bytes += size;
        if size < self.large && self.reaches(buffer) && source.is_none_or(|end| self.reaches(end)) {
            let (to, from) = (buffer.address, source.map_or(offset as u64, |end| end.address));
            in_parts(size, CopyItem::LARGEST, |at, size| {
                let (at, size) = (at as u64, size as u64);
                self.table.push(CopyItem { target: to + at, source: from + at, size });
            });
            chunk.table.end = self.table.len();
        } else {
            self.moves.push(DriverCopy { buffer, source, offset, size });
            chunk.moves.end += 1;
        }
        offset
    }

    /// Whether the context's kernels and batched copies can touch the memory.
    #[inline]
    fn reaches(&self, end: Endpoint) -> bool {
        !end.is_foreign_to(self.context.core())
    }

    /// The target, source and size of each of a chunk's copies for the driver.
    fn copies(
        &self,
        chunk: &BatchChunk,
        lease: &Lease,
    ) -> impl ExactSizeIterator<Item = (Endpoint, Endpoint, usize)> + Clone {
        let staging = lease.endpoint(0);
        self.moves[chunk.moves.clone()].iter().map(
            move |&DriverCopy { buffer, source, offset, size }| {
                let other = source.unwrap_or(staging.at(0, offset));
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
    unsafe fn enqueue_moves(
        &self,
        on: &Submission,
        mut copies: impl ExactSizeIterator<Item = (Endpoint, Endpoint, usize)> + Clone,
    ) -> Result<()> {
        let is_plain = |(to, from, _): (Endpoint, Endpoint, usize)| {
            // Managed memory may prefer the host, and then the driver would block.
            let is_fixed =
                |end: Endpoint| matches!(end.memory, EndpointKind::Device | EndpointKind::Pinned);
            !(to.is_on_host() && from.is_on_host())
                && [to, from].into_iter().all(|end| is_fixed(end) && self.reaches(end))
        };
        let count = copies.len();
        if count < FEW
            || !on.gpu.supports(FunctionId::cuMemcpyBatchAsync_v2)
            || is_default(on.stream)
            || !copies.clone().all(is_plain)
        {
            // SAFETY: the caller's promise.
            return copies.try_for_each(|(target, source, size)| unsafe {
                enqueue_copy(self.context, on, target, source, Extent::line(size))
            });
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
    fn direction(&self) -> Direction {
        self.direction
    }

    fn host_bytes(&self) -> usize {
        self.total
    }

    fn chunks(&self) -> usize {
        self.chunks.len()
    }

    fn staging_size(&self, chunk: usize) -> usize {
        self.chunks[chunk].staging_size()
    }

    fn kind(&self, chunk: usize) -> OperationKind<'static> {
        let (staged, up) = (!self.packed.is_empty(), self.direction == Direction::Up);
        OperationKind::Copy {
            from_host: staged && up,
            to_host: staged && !up,
            bytes: self.chunks[chunk].bytes,
        }
    }

    fn method(&self) -> CopyMethod {
        self.method
    }

    unsafe fn post(&self, chunk: usize, lease: &Lease, job: &ChunkJob, method: CopyMethod) {
        let mut rest = &self.packed[self.chunks[chunk].packed.clone()];
        let piece = method.piece.unwrap_or(usize::MAX);
        while let Some(first) = rest.first() {
            let (items, later) =
                rest.split_at(rest.partition_point(|item| item.offset - first.offset < piece));
            let task = match (self.direction, self.file) {
                (Direction::Up, None) => CopyTask::Pack(items, lease.host),
                (Direction::Down, None) => CopyTask::Unpack(items, lease.host),
                (Direction::Up, Some(file)) => CopyTask::Read(file, items, lease.host),
                (Direction::Down, Some(file)) => CopyTask::Write(file, items, lease.host),
            };
            // SAFETY: the items fit the lease, and the plan outlives the transfer's jobs.
            unsafe { job.post(task, method) };
            rest = later;
        }
    }

    unsafe fn enqueue(&self, chunk: usize, lease: &Lease, on: &Submission) -> Result<()> {
        self.file.map_or(Ok(()), OpenFile::check)?;
        let chunk = &self.chunks[chunk];
        let base = if self.packed.is_empty() { 0 } else { lease.address };
        let mut items =
            self.table[chunk.table.clone()].iter().map(|&CopyItem { target, source, size }| {
                match self.direction {
                    Direction::Up => CopyItem { target, source: base + source, size },
                    Direction::Down => CopyItem { target: base + source, source: target, size },
                }
            });
        let is_pinned = lease.endpoint(0).memory == EndpointKind::Pinned;
        if let Some(copy_kernels) =
            self.context.copy_kernels().filter(|_| is_pinned && items.len() > 0)
        {
            let table = lease.host.wrapping_add(chunk.table_offset()).cast::<CopyItem>();
            // SAFETY: the lease has aligned room for the chunk's table.
            items.enumerate().for_each(|(index, item)| unsafe { table.add(index).write(item) });
            host_copy::fence();
            let table = lease.address + chunk.table_offset() as u64;
            // SAFETY: each copy is between a declared use and the lease, or two such uses, and the
            // lease holds the table until they are done.
            unsafe { copy_kernels.copy_items(on.gpu, on.stream, table, chunk.table.len()) }?;
        } else {
            // No kernel could read a table in pageable memory.
            items.try_for_each(|CopyItem { target, source, size }| {
                let [target, source] =
                    [target, source].map(|address| Endpoint { address, ..lease.endpoint(0) });
                // SAFETY: as above.
                unsafe { enqueue_plain_copy(on, target, source, Extent::line(size as usize)) }
            })?;
        }
        // SAFETY: as for the table's copies.
        unsafe { self.enqueue_moves(on, self.copies(chunk, lease)) }
    }
}
