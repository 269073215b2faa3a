//! Uploads and downloads of one line or rectangle of ordinary memory.

use bytemuck::Pod;

use super::engine::{Plan, Transfer, chunk_size};
use super::host_memory::locate_on_host;
use super::staging::Lease;
use super::workers::{Job, Rows, Style};
use super::{Direction, host_copy};
use crate::call::Call;
use crate::context::Context;
use crate::error::Result;
use crate::inspect::Located;
use crate::memory::{
    Buffer, End, Memory, MemoryKind, Rect, Shape, Use, enqueue_copy, registration,
};
use crate::order::Holder;
use crate::stream::{Stream, Target, Work, observe};
use crate::thread;

/// Below this, staging costs less than waiting for the GPU to read the caller's memory.
const WORTH_WAITING_FOR: usize = 64 << 10;

/// A rectangle, in chunks of whole rows, or of parts of one row where rows are long.
struct RowPlan<'a> {
    context: &'a Context,
    direction: Direction,
    host: *mut u8,
    host_pitch: usize,
    device: End,
    shape: Shape,
    /// The shape of a whole chunk.
    chunk: Shape,
    /// How many chunks lie side by side.
    columns: usize,
    style: Style,
}

impl RowPlan<'_> {
    /// The chunk's first row, first column and shape.
    fn locate(&self, chunk: usize) -> (usize, usize, Shape) {
        let (down, across) = if self.columns == 1 {
            (chunk, 0)
        } else {
            (chunk / self.columns, chunk % self.columns)
        };
        let (row, column) = (down * self.chunk.rows, across * self.chunk.width);
        let width = self.chunk.width.min(self.shape.width - column);
        (row, column, Shape { width, rows: self.chunk.rows.min(self.shape.rows - row) })
    }

    /// The target and the source, given the host's side.
    fn ends(&self, host: End, device: End) -> (End, End) {
        if self.direction == Direction::Up { (device, host) } else { (host, device) }
    }
}

impl Plan for RowPlan<'_> {
    fn chunks(&self) -> usize {
        self.columns * self.shape.rows.div_ceil(self.chunk.rows)
    }

    fn staging_size(&self, chunk: usize) -> usize {
        self.locate(chunk).2.bytes()
    }

    fn work(&self, chunk: usize) -> Work<'static> {
        let (target, source) = self.ends(End::on_host(Memory::Pinned, 0, 0), self.device);
        Work::copy(self.context.core(), target, source, self.staging_size(chunk))
    }

    fn prefetch(&self) {
        if !self.style.streaming && self.shape.rows == 1 {
            host_copy::prefetch(self.host, self.shape.width);
        }
    }

    unsafe fn post(&self, chunk: usize, lease: &Lease, job: &Job) {
        let (row, column, Shape { width, rows: count }) = self.locate(chunk);
        let host = (self.host.wrapping_add(row * self.host_pitch + column), self.host_pitch);
        let staged = (lease.host, width);
        let ((target, target_pitch), (source, source_pitch)) =
            if self.direction == Direction::Up { (staged, host) } else { (host, staged) };
        let rows = Rows { target, target_pitch, source, source_pitch, width, count };
        // SAFETY: the chunk lies within the host's rectangle, and fits the lease.
        unsafe { job.post_rows(rows, self.style) };
    }

    unsafe fn enqueue(&self, chunk: usize, lease: &Lease, on: &Target) -> Result<()> {
        let (row, column, mut shape) = self.locate(chunk);
        let (target, source) = self.ends(lease.end(shape.width), self.device.at(row, column));
        if self.device.pitch == shape.width {
            shape = Shape { width: shape.bytes(), rows: 1 };
        }
        // SAFETY: the chunk lies within the buffer's rectangle, and fits the lease.
        unsafe { enqueue_copy(self.context, on, target, source, shape) }
    }
}

impl Stream {
    /// Copies ordinary memory into `target`, which must be as long, in stream order.
    ///
    /// When it returns, `source` has been read and all of the copy is queued. It blocks while
    /// staging is full; or, if `source` is pinned already and so skips staging, until the copy is
    /// done.
    ///
    /// ```no_run
    /// # fn example(stream: &curail::Stream, frame: &curail::Buffer) -> curail::Result<()> {
    /// let pixels = vec![0; frame.len()];
    /// stream.upload(frame, &pixels)?;
    /// drop(pixels);
    /// # Ok(()) }
    /// ```
    #[track_caller]
    pub fn upload<T: Pod>(&self, target: &Buffer<T>, source: &[T]) -> Result<()> {
        self.call(Call::new("upload"), |call| {
            let rect = Rect::whole(target.size, size_of_val(source))?;
            // SAFETY: the rectangle is all of `source`, which an upload only reads.
            unsafe {
                self.transfer(
                    call,
                    Direction::Up,
                    Use::write(target),
                    source.as_ptr().cast_mut().cast(),
                    rect,
                )
            }
        })
    }

    /// Copies `source` into ordinary memory, which must be as long, in stream order. Blocks until
    /// the bytes have landed.
    #[track_caller]
    pub fn download<T: Pod>(&self, target: &mut [T], source: &Buffer<T>) -> Result<()> {
        self.call(Call::new("download"), |call| {
            let rect = Rect::whole(size_of_val(target), source.size)?;
            // SAFETY: the rectangle is all of `target`, and any bytes make a `T`.
            unsafe {
                self.transfer(
                    call,
                    Direction::Down,
                    Use::read(source),
                    target.as_mut_ptr().cast(),
                    rect,
                )
            }
        })
    }

    /// Uploads rows. Otherwise as [`upload`](Self::upload); see also [`copy_2d`](Self::copy_2d).
    #[track_caller]
    pub fn upload_2d<T: Pod>(&self, target: &Buffer<T>, source: &[T], rect: Rect) -> Result<()> {
        self.call(Call::new("upload"), |call| {
            let rect = rect.fit::<T>(target.size, size_of_val(source))?;
            // SAFETY: the rectangle fits `source`, which an upload only reads.
            unsafe {
                self.transfer(
                    call,
                    Direction::Up,
                    Use::write(target),
                    source.as_ptr().cast_mut().cast(),
                    rect,
                )
            }
        })
    }

    /// Downloads rows, and leaves the bytes between them alone. Otherwise as
    /// [`download`](Self::download).
    #[track_caller]
    pub fn download_2d<T: Pod>(
        &self,
        target: &mut [T],
        source: &Buffer<T>,
        rect: Rect,
    ) -> Result<()> {
        self.call(Call::new("download"), |call| {
            let rect = rect.fit::<T>(size_of_val(target), source.size)?;
            // SAFETY: the rectangle fits `target`, and any bytes make a `T`.
            unsafe {
                self.transfer(
                    call,
                    Direction::Down,
                    Use::read(source),
                    target.as_mut_ptr().cast(),
                    rect,
                )
            }
        })
    }

    /// # Safety
    /// `rect`, in bytes, must fit both `buffer` and the memory at `host`, which must be readable
    /// for an upload, and the caller's alone to write for a download.
    pub(crate) unsafe fn transfer(
        &self,
        call: Call,
        direction: Direction,
        buffer: Use,
        host: *mut u8,
        rect: Rect,
    ) -> Result<()> {
        // The first misses, and their page walk, pass while the transfer is planned.
        host_copy::prefetch(host, rect.width.min(1 << 10));
        buffer.check_memory(self.core())?;
        let (shape, context) = (rect.shape(), self.context());
        let total = shape.bytes();
        if total == 0 {
            return Ok(());
        }
        let (device_pitch, host_pitch) = match direction {
            Direction::Up => (rect.target_pitch, rect.source_pitch),
            Direction::Down => (rect.source_pitch, rect.target_pitch),
        };
        let found = locate_on_host(host)?;
        let pattern = shape.pattern(device_pitch);
        let uses = [shape.declare(buffer, device_pitch, &pattern)];
        let chunk = chunk_size(total);
        let plan = RowPlan {
            context,
            direction,
            host,
            host_pitch,
            device: buffer.end().pitched(device_pitch),
            shape,
            chunk: Shape { width: shape.width.min(chunk), rows: (chunk / shape.width).max(1) },
            columns: shape.width.div_ceil(chunk),
            style: Style { piece: None, streaming: false },
        };
        if total >= WORTH_WAITING_FOR && self.transfer_directly(call, &plan, found, &uses)? {
            context.staging().count(0, total);
            return Ok(());
        }
        let plan = RowPlan { style: Style::of(total, chunk)?, ..plan };
        let transfer = Transfer { stream: self, call, plan: &plan };
        match direction {
            Direction::Up => transfer.upload(|| Ok(&uses[..])),
            Direction::Down => transfer.download(&uses),
        }?;
        context.staging().count(total, 0);
        Ok(())
    }

    /// Does the whole transfer without staging, if that is the quicker way.
    fn transfer_directly(
        &self,
        call: Call,
        plan: &RowPlan,
        found: Option<Located>,
        uses: &[Use],
    ) -> Result<bool> {
        let RowPlan { shape, direction, device, .. } = *plan;
        let extent = shape.extent(plan.host_pitch);
        let is_all_pinned = |found: &Located| {
            found.kind == Some(MemoryKind::Pinned) && found.size > 0 && found.holds(extent)
        };
        let is_pinned = found.as_ref().is_some_and(is_all_pinned)
            && !registration::is_released(plan.host.addr()..plan.host.addr() + extent);
        // Where the CPU does not cache pinned memory, reading our staging would be the slow part.
        let suits_the_driver = direction == Direction::Down
            && !self.core().info.pinned_memory_cached
            && (found.is_none(), shape.rows, device.is_on_host()) == (true, 1, false);
        if !(is_pinned || suits_the_driver) || thread::refuse_waiting_in_callback().is_err() {
            return Ok(false);
        }

        let memory = if is_pinned { Memory::Pinned } else { Memory::Pageable };
        let address = found.map_or(plan.host.addr() as u64, |found| found.device_address);
        let (target, source) = plan.ends(End::on_host(memory, address, plan.host_pitch), device);
        let why = "a replay could not use the caller's memory again; borrow it, and copy";
        let request =
            call.to(Work::copy(self.core(), target, source, shape.bytes())).uncapturable(why);
        let copy = |request| {
            let mut began = None;
            let copied = self.submit(request, |on| {
                began = Some(self.lane.timeline.ticket(on.decision.seq));
                // SAFETY: both ends hold the rectangle, and this call outlasts the copy.
                unsafe { enqueue_copy(plan.context, on, target, source, shape) }
            });
            // Even a failure may have queued the copy, or a part of it.
            let over = began.as_ref().map_or(Ok(()), |work| self.wait_until_over(call, work));
            copied.and(over).map(|()| began)
        };
        let done = if is_pinned {
            copy(request.using(uses))?
        } else {
            // The driver blocks until the stream gets here, which must not be in our turn.
            let (open, start) =
                self.open(call.to(Work::Order).using(uses).uncapturable(why), Holder::Transfer)?;
            self.wait_until_over(call, &start)?;
            copy(request)?;
            open.close()?
        };
        // An upload promises no wait, so the race check must not count on this one.
        if let Some(done) = done.filter(|_| direction == Direction::Down) {
            self.wait_until_over(call, &done)?;
            observe(done.stamp());
            self.core().flush_printf();
        }
        Ok(true)
    }
}
