//! Copies between buffers. None of them blocks.

use std::sync::Arc;

use bytemuck::Pod;

use super::managed::prefers_host;
use super::peer::enqueue_peer_copy;
use super::{Buffer, Use};
use crate::call::Call;
use crate::context::{Context, Core};
use crate::error::{Error, Result};
use crate::order::{Bytes, Pattern, Tracking};
use crate::stream::{Request, Stream, Target, Work};
use crate::sys::{self, CUdeviceptr};

/// A gap between rows that is narrower than this, and than the rows, is taken for padding.
const LARGEST_PADDING: usize = 512;
/// The driver's limit for a 2D copy.
const LARGEST_PITCH: usize = i32::MAX as usize;

/// The shape of a 2D copy, in elements. Each side starts at its first element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rect {
    /// The length of a row.
    pub width: usize,
    /// The number of rows.
    pub rows: usize,
    /// The distance from one of the target's rows to the next.
    pub target_pitch: usize,
    /// The distance from one of the source's rows to the next.
    pub source_pitch: usize,
}

impl Rect {
    pub(crate) fn line(size: usize) -> Self {
        Self { width: size, rows: 1, target_pitch: size, source_pitch: size }
    }

    /// The same in bytes, if it fits in a target and a source of these sizes. Rows without gaps
    /// become one.
    pub(crate) fn fit<T>(self, target_size: usize, source_size: usize) -> Result<Self> {
        let Self { width, rows, .. } = self;
        if width == 0 || rows == 0 {
            return Ok(Self::line(0));
        }
        let sides = [
            ("target", self.target_pitch, target_size),
            ("source", self.source_pitch, source_size),
        ];
        for (side, pitch, size) in sides {
            let len = size / size_of::<T>();
            if pitch < width {
                return Err(Error::invalid(format!(
                    "the {side}'s pitch, {pitch}, is less than the width, {width}"
                )));
            }
            if pitch
                .checked_mul(rows - 1)
                .and_then(|last| last.checked_add(width))
                .is_none_or(|end| end > len)
            {
                return Err(Error::invalid(format!(
                    "{rows} rows of {width} at a pitch of {pitch} do not fit in the {side}'s {len}"
                )));
            }
        }
        if rows == 1 || (self.target_pitch, self.source_pitch) == (width, width) {
            return Ok(Self::line(width * rows * size_of::<T>()));
        }
        let [width, target_pitch, source_pitch] =
            [width, self.target_pitch, self.source_pitch].map(|len| len * size_of::<T>());
        Ok(Self { width, rows, target_pitch, source_pitch })
    }

    /// A line, if both sides have the same size.
    pub(crate) fn whole(target_size: usize, source_size: usize) -> Result<Self> {
        if target_size != source_size {
            return Err(Error::invalid(format!(
                "the target has {target_size} bytes and the source {source_size}; narrow the larger"
            )));
        }
        Ok(Self::line(target_size))
    }

    pub(crate) fn shape(self) -> Shape {
        Shape { width: self.width, rows: self.rows }
    }
}

/// In bytes.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) width: usize,
    pub(crate) rows: usize,
}

impl Shape {
    pub(crate) fn bytes(self) -> usize {
        self.width * self.rows
    }

    /// The bytes from the first row's start to the last one's end.
    pub(crate) fn extent(self, pitch: usize) -> usize {
        pitch * (self.rows - 1) + self.width
    }

    /// Which bytes of their extent rows at `pitch` count as touching, unless only padding lies
    /// between them. Tiles side by side are then not ordered against each other.
    pub(crate) fn pattern(self, pitch: usize) -> Option<Arc<Pattern>> {
        let has_gaps = self.rows > 1 && pitch - self.width >= self.width.min(LARGEST_PADDING);
        has_gaps.then(|| Arc::new(Pattern::Rows { width: self.width, pitch }))
    }

    /// The bytes of `side` that rows at `pitch` touch, given their [`pattern`](Self::pattern).
    pub(crate) fn declare<'a>(
        self,
        side: Use<'a>,
        pitch: usize,
        pattern: &'a Option<Arc<Pattern>>,
    ) -> Use<'a> {
        Use { pattern: pattern.as_ref(), ..side.part(0, self.extent(pitch)) }
    }
}

/// What one side of a copy is in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Memory {
    Device,
    Managed,
    Pinned,
    /// The driver stages it, and may block meanwhile. No kernel reaches it.
    Pageable,
}

/// Where one side of a copy starts.
#[derive(Clone, Copy)]
pub(crate) struct End {
    pub(crate) address: CUdeviceptr,
    pub(crate) pitch: usize,
    pub(crate) memory: Memory,
    /// As in `Place`.
    pub(crate) home: usize,
    pub(crate) pooled: bool,
}

impl End {
    pub(crate) fn on_host(memory: Memory, address: CUdeviceptr, pitch: usize) -> Self {
        Self { address, pitch, memory, home: 0, pooled: false }
    }

    pub(crate) fn is_on_host(self) -> bool {
        matches!(self.memory, Memory::Pinned | Memory::Pageable)
    }

    /// Whether it is the device memory of another context than `core`.
    #[inline]
    pub(crate) fn is_foreign_to(self, core: &Core) -> bool {
        self.home != 0 && self.home != core.parent.addr()
    }

    pub(crate) fn pitched(self, pitch: usize) -> Self {
        Self { pitch, ..self }
    }

    pub(crate) fn at(self, row: usize, column: usize) -> Self {
        Self { address: self.address + (row * self.pitch + column) as u64, ..self }
    }
}

/// Queues a copy in the way that does not block for these kinds of memory.
///
/// # Safety
/// Both ends must be of this shape, known to the driver, and live until the copy is done.
pub(crate) unsafe fn enqueue_copy(
    context: &Context,
    on: &Target,
    target: End,
    source: End,
    shape: Shape,
) -> Result<()> {
    let (core, ends) = (on.gpu.core, [target, source]);
    if shape.bytes() == 0 {
        return Ok(());
    }
    let is_foreign = ends.iter().any(|end| end.is_foreign_to(core));
    // For these the driver would wait for the stream, and copy on the CPU.
    let stays_on_host = |end: &End| {
        end.memory == Memory::Managed && prefers_host(on.gpu, end.address, shape.extent(end.pitch))
    };
    if let Some(builtins) = context.builtins()
        && !is_foreign
        && ends.iter().all(|end| end.memory != Memory::Pageable)
        && (ends.iter().all(|end| end.is_on_host()) || ends.iter().any(stays_on_host))
    {
        // SAFETY: the caller's promise, and the context's kernels reach both ends.
        return unsafe { builtins.copy_rows(on, target, source, shape) };
    }
    if shape.rows > 1 && target.pitch.max(source.pitch) > LARGEST_PITCH {
        let row = Shape { rows: 1, ..shape };
        // SAFETY: each row is part of what the caller vouches for.
        return (0..shape.rows).try_for_each(|y| unsafe {
            enqueue_copy(context, on, target.at(y, 0), source.at(y, 0), row)
        });
    }
    // SAFETY: the caller's promise, and only device memory can be foreign.
    unsafe {
        if is_foreign {
            enqueue_peer_copy(context, on, target, source, shape)
        } else {
            enqueue_plain_copy(on, target, source, shape)
        }
    }
}

/// Leaves the copy to the driver, which works out from the addresses what it is.
///
/// # Safety
/// As for [`enqueue_copy`].
pub(crate) unsafe fn enqueue_plain_copy(
    on: &Target,
    target: End,
    source: End,
    shape: Shape,
) -> Result<()> {
    let gpu = on.gpu;
    if shape.rows > 1 {
        let copy = sys::CUDA_MEMCPY2D {
            srcMemoryType: sys::CU_MEMORYTYPE_UNIFIED,
            srcDevice: source.address,
            srcPitch: source.pitch,
            dstMemoryType: sys::CU_MEMORYTYPE_UNIFIED,
            dstDevice: target.address,
            dstPitch: target.pitch,
            WidthInBytes: shape.width,
            Height: shape.rows,
            ..Default::default()
        };
        // SAFETY: the caller's promise.
        return gpu.check(unsafe { gpu.cuMemcpy2DAsync_v2(&copy, on.stream) });
    }
    // SAFETY: the caller's promise.
    gpu.check(unsafe { gpu.cuMemcpyAsync(target.address, source.address, shape.width, on.stream) })
}

impl Stream {
    /// Copies `source` to `target`, which must be as long and not overlap it. They may be of any
    /// kinds of memory, and on different devices. Does not block.
    #[track_caller]
    pub fn copy<T: Pod>(&self, target: &Buffer<T>, source: &Buffer<T>) -> Result<()> {
        self.call(Call::new("copy"), |call| {
            self.copy_rect(
                call,
                Use::write(target),
                Use::read(source),
                Rect::whole(target.size, source.size)?,
            )
        })
    }

    /// Copies rows from `source` to `target`. Otherwise as [`copy`](Self::copy).
    ///
    /// A gap between rows that is narrower than 512 bytes and than the rows is taken for padding,
    /// and counts as touched.
    #[track_caller]
    pub fn copy_2d<T: Pod>(
        &self,
        target: &Buffer<T>,
        source: &Buffer<T>,
        rect: Rect,
    ) -> Result<()> {
        self.call(Call::new("copy"), |call| {
            self.copy_rect(
                call,
                Use::write(target),
                Use::read(source),
                rect.fit::<T>(target.size, source.size)?,
            )
        })
    }

    /// Copies `source` as it is when the stream gets there, without waiting for its writers or
    /// making later ones wait: to watch a long kernel's progress. `target` is ordered as usual.
    /// Does not block.
    ///
    /// A map for writing still has the bytes to itself: it waits for a snapshot, and a snapshot
    /// under it gets [`Busy`](crate::ErrorKind::Busy).
    #[track_caller]
    pub fn snapshot<T: Pod>(&self, target: &Buffer<T>, source: &Buffer<T>) -> Result<()> {
        self.call(Call::new("take a snapshot"), |call| {
            let unordered = Use::read(source).as_snapshot();
            self.copy_rect(
                call,
                Use::write(target),
                unordered,
                Rect::whole(target.size, source.size)?,
            )
        })
    }

    /// `rect` is in bytes, and fits both.
    pub(crate) fn copy_rect(&self, call: Call, target: Use, source: Use, rect: Rect) -> Result<()> {
        target.check_memory(self.core())?;
        source.check_memory(self.core())?;
        let shape = rect.shape();
        let (to, from) =
            (target.end().pitched(rect.target_pitch), source.end().pitched(rect.source_pitch));
        if Arc::ptr_eq(target.allocation, source.allocation) && rows_overlap(to, from, shape) {
            return Err(target.blame(Error::invalid(
                "the source and the target overlap; copy through another buffer",
            )));
        }
        let patterns = [from.pitch, to.pitch].map(|pitch| shape.pattern(pitch));
        let uses = [
            shape.declare(source, from.pitch, &patterns[0]),
            shape.declare(target, to.pitch, &patterns[1]),
        ];
        let zeroing = source
            .allocation
            .zeroing
            .get()
            .filter(|zeroing| source.tracking == Tracking::Snapshot && !zeroing.is_finished());
        let request = Request {
            after: zeroing,
            ..call.to(Work::copy(self.core(), to, from, shape.bytes())).using(&uses)
        };
        // SAFETY: the rectangle fits in both buffers, which the uses keep alive.
        self.submit(request, |on| unsafe { enqueue_copy(self.context(), on, to, from, shape) })
    }
}

/// Whether the rows themselves share a byte, whatever the padding does.
fn rows_overlap(a: End, b: End, shape: Shape) -> bool {
    let patterns = [a, b].map(|end| Pattern::Rows { width: shape.width, pitch: end.pitch });
    let bytes = |end: End, pattern| {
        let start = end.address as usize;
        Bytes { start, end: start + shape.extent(end.pitch), pattern: Some(pattern) }
    };
    bytes(a, &patterns[0]).overlaps(bytes(b, &patterns[1]))
}
