//! Copies between buffers. None of them blocks.

use std::sync::Arc;

use bytemuck::Pod;
use curail_order::{ByteSet, Pattern, Tracking};

use super::enqueue_copy::enqueue_copy;
use super::rect::Rect;
use super::submit::{OperationKind, Request};
use crate::base::call::Call;
use crate::base::error::{Error, Result};
use crate::memory::place::{Endpoint, Extent};
use crate::objects::buffer::Buffer;
use crate::objects::stream::Stream;
use crate::objects::usage::Use;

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

    /// `rect` is in bytes, and must fit both sides.
    pub(crate) fn copy_rect(&self, call: Call, target: Use, source: Use, rect: Rect) -> Result<()> {
        target.check_memory(self.core())?;
        source.check_memory(self.core())?;
        let extent = rect.extent();
        let (to, from) = (
            target.endpoint().pitched(rect.target_pitch),
            source.endpoint().pitched(rect.source_pitch),
        );
        if Arc::ptr_eq(target.allocation, source.allocation) && rows_overlap(to, from, extent) {
            return Err(target.blame(Error::invalid(
                "the source and the target overlap; copy through another buffer",
            )));
        }
        let patterns = [from.pitch, to.pitch].map(|pitch| extent.pattern(pitch));
        let uses = [
            extent.declare(source, from.pitch, &patterns[0]),
            extent.declare(target, to.pitch, &patterns[1]),
        ];
        let zeroing = source
            .allocation
            .zeroing
            .get()
            .filter(|zeroing| source.tracking == Tracking::Snapshot && !zeroing.is_finished());
        let request = Request {
            after: zeroing,
            ..call.to(OperationKind::copy(self.core(), to, from, extent.bytes())).using(&uses)
        };
        // SAFETY: the rectangle fits in both buffers, which the uses keep alive.
        self.submit(request, |on| unsafe { enqueue_copy(self.context(), on, to, from, extent) })
    }
}

/// Whether the rows themselves share a byte, whatever the padding does.
fn rows_overlap(a: Endpoint, b: Endpoint, extent: Extent) -> bool {
    let patterns = [a, b].map(|end| Pattern::Rows { width: extent.width, pitch: end.pitch });
    let bytes = |end: Endpoint, pattern| {
        let start = end.address as usize;
        ByteSet { start, end: start + extent.span(end.pitch), pattern: Some(pattern) }
    };
    bytes(a, &patterns[0]).overlaps(bytes(b, &patterns[1]))
}
