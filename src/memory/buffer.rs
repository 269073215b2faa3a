//! Typed handles to memory.

use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;
use once_cell::sync::Lazy;
use smallvec::smallvec;

use super::allocation::{Allocation, Backing, Place};
use super::cache::History;
use super::{MemoryKind, Purpose, Use};
use crate::background::monitor;
use crate::call::Call;
use crate::context::Context;
use crate::context::binding::Ownership;
use crate::error::{Error, Result};
use crate::label::labelled;
use crate::order::{Access, Attachment, Policy};
use crate::stream::LEDGER;
use crate::sys::{self, CUdeviceptr};
use crate::wait::Wait;
use crate::{graph, os, trace};

/// What to allocate. A [`MemoryKind`] or a [`Purpose`] converts to it.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct BufferOptions {
    wish: Result<MemoryKind, Purpose>,
    force_attach: bool,
}

impl BufferOptions {
    /// Treats managed memory as on a device without concurrent managed access, such as a Jetson,
    /// to try that path on any GPU. `CURAIL_FORCE_ATTACH=1` does so for every buffer.
    pub fn force_attach(self, force_attach: bool) -> Self {
        Self { force_attach, ..self }
    }
}

impl From<MemoryKind> for BufferOptions {
    fn from(kind: MemoryKind) -> Self {
        Self { wish: Ok(kind), force_attach: false }
    }
}

impl From<Purpose> for BufferOptions {
    fn from(purpose: Purpose) -> Self {
        Self { wish: Err(purpose), force_attach: false }
    }
}

/// A range of memory that holds `T`s, and whose work orders itself.
///
/// A `Buffer` is a handle: clones and [slices](Self::slice) share the memory, and any thread may
/// use them. Dropping the last never blocks, even in flight; the memory is reused only when its
/// work is over. The host reaches it through [`map`](Self::map).
///
/// ```no_run
/// # use curail::{Buffer, Context, MemoryKind, Stream};
/// # let context = Context::primary(0)?;
/// # let stream = Stream::new(&context)?;
/// let samples = Buffer::<f32>::new(&context, MemoryKind::Device, 1024)?;
/// stream.fill(&samples.slice(512..)?, 1.0)?;
/// # Ok::<(), curail::Error>(())
/// ```
pub struct Buffer<T = u8> {
    pub(crate) allocation: Arc<Allocation>,
    /// In bytes.
    pub(crate) offset: usize,
    pub(crate) size: usize,
    elements: PhantomData<fn(T) -> T>,
}

labelled!(Buffer<T>, allocation.label);

impl<T> Clone for Buffer<T> {
    fn clone(&self) -> Self {
        self.part(0, self.size)
    }
}

impl<T> Buffer<T> {
    pub(super) fn whole(allocation: Allocation) -> Self {
        let size = allocation.place.size;
        Self { allocation: Arc::new(allocation), offset: 0, size, elements: PhantomData }
    }

    fn part<U>(&self, offset: usize, size: usize) -> Buffer<U> {
        let offset = self.offset + offset;
        Buffer { allocation: self.allocation.clone(), offset, size, elements: PhantomData }
    }

    /// Declares access to some of the bytes, without the cost of a new handle.
    #[inline]
    pub(crate) fn bytes(&self, offset: usize, size: usize, access: Access) -> Result<Use<'_>> {
        self.bytes_within(offset, size, access).ok_or_else(|| {
            let detail =
                format!("{size} bytes at offset {offset} do not fit in the buffer's {}", self.size);
            Error::invalid(detail).on(self.allocation.label.get())
        })
    }

    #[inline]
    pub(crate) fn bytes_within(
        &self,
        offset: usize,
        size: usize,
        access: Access,
    ) -> Option<Use<'_>> {
        let fits = offset.checked_add(size).is_some_and(|end| end <= self.size);
        fits.then(|| Use::new(&self.allocation, self.offset + offset, size, access))
    }

    #[inline]
    pub(crate) fn all(&self, access: Access) -> Use<'_> {
        Use::new(&self.allocation, self.offset, self.size, access)
    }
}

impl<T: Pod> Buffer<T> {
    /// Allocates `len` zeroed elements, from the context's pool if it can.
    ///
    /// Does not wait for the GPU, unless memory has run out: then it first waits for the work on
    /// released buffers, and frees what the pools have cached. A pool that is far over its cap,
    /// because the device is never quiet, also frees its excess before it grows.
    #[track_caller]
    pub fn new(context: &Context, options: impl Into<BufferOptions>, len: usize) -> Result<Self> {
        Call::new("allocate").run(|call| {
            let buffer = Self::allocate(call, context, options.into(), len)?;
            buffer.zero(call)?;
            Ok(buffer)
        })
    }

    /// The same, without zeroing.
    ///
    /// # Safety
    /// No element may be read, by the host or a copy, before it has been written.
    #[track_caller]
    pub unsafe fn uninit(
        context: &Context,
        options: impl Into<BufferOptions>,
        len: usize,
    ) -> Result<Self> {
        Call::new("allocate").run(|call| Self::allocate(call, context, options.into(), len))
    }

    /// Allocates `rows` zeroed rows of `width` elements, each aligned as textures and fast 2D
    /// copies want. Returns the buffer and its pitch: the elements from one row to the next.
    /// Blocks as [`new`](Self::new) does.
    #[track_caller]
    pub fn pitched(
        context: &Context,
        options: impl Into<BufferOptions>,
        width: usize,
        rows: usize,
    ) -> Result<(Self, usize)> {
        let (pitch, len) =
            Call::new("allocate").run(|_| Self::pitched_len(context, width, rows))?;
        Ok((Self::new(context, options, len)?, pitch))
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.size / size_of::<T>()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.size == 0
    }

    /// Where the memory is.
    pub fn kind(&self) -> MemoryKind {
        self.allocation.place.kind
    }

    /// The buffer's context.
    pub fn context(&self) -> &Context {
        &self.allocation.context
    }

    /// The first element's address for the GPU, valid while the buffer lives. Declare the work that
    /// uses it with [`Stream::scope`](crate::Stream::scope).
    pub fn as_raw(&self) -> CUdeviceptr {
        self.all(Access::Read).address()
    }

    /// The first element's address for the CPU, valid while the buffer lives. `None` if the CPU
    /// cannot touch the memory, as with device memory.
    ///
    /// Go through it only in a [host function](crate::Stream::host_function) that declares the
    /// buffer, which may call this. Elsewhere, use [`map`](Self::map).
    pub fn host_pointer(&self) -> Option<*mut T> {
        let host = self.allocation.place.host;
        (host != 0).then(|| std::ptr::with_exposed_provenance_mut(host + self.offset))
    }

    /// A handle to some of the elements. Work on disjoint slices runs together.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len(),
        };
        if start > end || end > self.len() {
            let detail = format!("{start}..{end} is not within its {} elements", self.len());
            return Err(Error::invalid(detail)
                .during("slice the buffer")
                .on(self.allocation.label.get()));
        }
        Ok(self.part(start * size_of::<T>(), (end - start) * size_of::<T>()))
    }

    /// A handle to the same bytes as other elements, if their size and alignment fit.
    pub fn cast<U: Pod>(&self) -> Result<Buffer<U>> {
        Call::new("cast the buffer").on(&self.allocation.label, |_| {
            Buffer::<U>::check_layout(self.as_raw(), self.size)?;
            Ok(self.part(0, self.size))
        })
    }

    /// Chooses who orders the work on this buffer and on all that share its memory. Blocks until
    /// a new buffer has been zeroed.
    ///
    /// # Safety
    /// Under [`Policy::Manual`] the caller must order all conflicting work, and wait for it before
    /// mapping. That holds for such work even after a return to the automatic policy.
    pub unsafe fn set_policy(&self, policy: Policy) -> Result<()> {
        Call::new("set the buffer's policy").on(&self.allocation.label, |_| {
            if let Some(zeroing) = self.allocation.zeroing.get() {
                Wait::FOREVER.start().until(|| zeroing.poll())?;
                crate::stream::observe(zeroing.stamp());
            }
            LEDGER.lock().set_policy(self.allocation.resource, policy);
            Ok(())
        })
    }

    pub(super) fn size_of(len: usize) -> Result<usize> {
        const { assert!(size_of::<T>() > 0, "a buffer's elements must have a size") };
        let size = len.checked_mul(size_of::<T>()).filter(|&size| isize::try_from(size).is_ok());
        size.ok_or_else(|| Error::invalid(format!("the size of {len} elements overflows")))
    }

    pub(super) fn check_layout(address: CUdeviceptr, size: usize) -> Result<()> {
        let (element, alignment) = (Self::size_of(1)?, align_of::<T>());
        if !size.is_multiple_of(element) || !address.is_multiple_of(alignment as u64) {
            return Err(Error::invalid(format!(
                "{size} bytes at {address:#x} do not hold whole elements of {element} bytes \
                 aligned to {alignment}"
            )));
        }
        Ok(())
    }

    /// The pitch and the length of a pitched buffer, in elements.
    pub(crate) fn pitched_len(
        context: &Context,
        width: usize,
        rows: usize,
    ) -> Result<(usize, usize)> {
        let alignment = context.device().attribute(sys::CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT)?;
        let step = (alignment as usize >> Self::size_of(1)?.trailing_zeros()).max(1);
        let pitch = width.checked_next_multiple_of(step);
        (pitch.and_then(|pitch| Some((pitch, pitch.checked_mul(rows)?))))
            .ok_or_else(|| Error::invalid(format!("the size of {rows} rows of {width} overflows")))
    }

    fn allocate(call: Call, context: &Context, options: BufferOptions, len: usize) -> Result<Self> {
        graph::refuse_on_capturing_thread(
            "a replay would not allocate again; allocate beforehand",
        )?;
        let _span = trace::host(trace::Activity::Allocate, call);
        Self::scratch(context, options, len)
    }

    /// Memory that holds anything, for the library's own use. A capture does not forbid it.
    pub(super) fn scratch(
        context: &Context,
        options: impl Into<BufferOptions>,
        len: usize,
    ) -> Result<Self> {
        static FORCE_ATTACH: Lazy<bool> = Lazy::new(|| os::switch("CURAIL_FORCE_ATTACH"));

        let (core, options, size) = (context.core(), options.into(), Self::size_of(len)?);
        let kind = options.wish.unwrap_or_else(|purpose| core.info.memory_for(purpose));
        core.check_fault()?;
        core.check_alive()?;
        let block = context.allocate_block(kind, size)?;

        let (history, block_size) = (block.history, block.size);
        let needs_attaching = kind == MemoryKind::Managed
            && (!core.info.concurrent_managed_access || options.force_attach || *FORCE_ATTACH);
        let starts_on_host = !core.info.concurrent_managed_access && history == History::Fresh;
        let attachment = if starts_on_host { Attachment::Host } else { Attachment::Unknown };
        let home = if kind == MemoryKind::Device { core.parent.expose_provenance() } else { 0 };
        let place = Place { host: block.host, home, ..Place::new(kind, block.address, size) };
        let attachment = needs_attaching.then_some(attachment);
        let allocation = Allocation::new(context, place, attachment, Backing::Pooled(block));
        if history == History::Steered {
            allocation.undo_steering(block_size)?;
        }
        Self::check_layout(place.address, size)?;
        Ok(Self::whole(allocation))
    }

    fn zero(&self, call: Call) -> Result<()> {
        let all = self.all(Access::Write);
        if self.kind() == MemoryKind::Device {
            let ticket = self.context().chores()?.fill_bytes(call, all, &[0])?;
            // Nothing else may poll it before the owner destroys the context, and then it is too late.
            if self.context().core().ownership == Ownership::Borrowed {
                monitor::after(smallvec![ticket.clone()], drop);
            }
            self.allocation.zeroing.get_or_init(|| ticket);
        } else {
            let mapping = super::Mapping::new(call, all, Wait::FOREVER)?;
            // SAFETY: the mapping makes these bytes the host's alone.
            unsafe { mapping.pointer().write_bytes(0, self.size) };
        }
        Ok(())
    }
}
