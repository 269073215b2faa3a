//! Tensors over curail's buffers, and their return.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;

use curail_order::Access;

use super::abi::{DLDevice, DLTensor, ManagedTensor};
use super::layout::TensorLayout;
use super::loan::TensorLoan;
use crate::base::call::Call;
use crate::base::error::{Error, Result};
use crate::base::os;
use crate::base::wait::Wait;
use crate::driver::memory_kind::MemoryKind;
use crate::objects::buffer::Buffer;
use crate::objects::context::Context;
use crate::objects::stream::Stream;
use crate::objects::usage::Use;

/// What a tensor of ours points to. The deleter gets the address of the first field.
#[repr(C)]
struct ExportedTensor<M> {
    tensor: M,
    /// The tensor's shape and strides are in it.
    layout: TensorLayout,
    loan: TensorLoan,
}

impl Stream {
    /// Makes a DLPack tensor over `buffer` for another library, the consumer, without a copy.
    ///
    /// Call this on the consumer's stream. Python passes that stream's handle to `__dlpack__`, and
    /// you can wrap the handle with [`borrow`](Self::borrow). The call makes the stream wait for
    /// all earlier work that conflicts with the tensor. For pinned or managed memory, the call also
    /// blocks until that work has finished, because the consumer might read the tensor with the
    /// CPU. Setting [`as_device_memory`](TensorLayout::as_device_memory) avoids the blocking.
    ///
    /// The tensor keeps the memory alive, and the consumer must call the tensor's deleter once. The
    /// consumer may do so while its own work on the tensor is still queued, and during a graph
    /// capture. curail lets that work finish before it reuses the memory or starts conflicting work.
    /// Work conflicts if it writes the tensor's bytes, or reads them and the tensor was writable.
    ///
    /// By default the consumer's work may be on any stream, so curail must wait for the whole
    /// context, as `cudaFree` does, before the bytes are used again. Deleting the tensor only notes
    /// that. The next call that queues conflicting work blocks during the wait, and so does every
    /// CUDA launch on other threads. If the consumer uses only this stream, set
    /// [`single_stream`](TensorLayout::single_stream). Conflicting work then waits for this stream
    /// on the GPU, and the call does not block.
    ///
    /// Even with `single_stream`, curail waits for the whole context if one of these is true when the
    /// deleter runs:
    ///
    /// - This stream is being captured, the deleter has been called from a host function, or the
    ///   process is exiting.
    /// - This is a per-thread stream, and the deleter runs on a thread other than this call's.
    /// - The bytes are mapped, or an open scope covers them.
    /// - A pageable upload or download of the bytes has not queued all of its copies yet.
    /// - An earlier tensor over the bytes was deleted, and its wait for the whole context is
    ///   pending.
    ///
    /// While the buffer has a handle, deleting a tensor does not start the wait for the whole context.
    /// That wait starts when a call needs the bytes, when memory runs out, or when you trim or close
    /// the context. It is also scheduled once the buffer's last handle has been dropped and all of its
    /// tensors have been deleted. A background thread then does it, possibly a second or more later.
    ///
    /// ```no_run
    /// # use curail::{Buffer, Stream};
    /// use curail::dlpack::{DLDataType, DLManagedTensorVersioned, TensorLayout};
    ///
    /// # fn example(consumer: &Stream, image: &Buffer<f32>) -> curail::Result<()> {
    /// let layout = TensorLayout::new(DLDataType::float(32), &[1080, 1920]);
    /// // SAFETY: the program does not use the image again until the consumer has deleted the tensor.
    /// let tensor = unsafe { consumer.export_tensor::<DLManagedTensorVersioned, _>(image, layout) }?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Safety
    /// If you use the buffer while the tensor exists, the consumer's work on the tensor must be
    /// declared with [`scope`](Self::scope). If you set `single_stream`, what that field promises must
    /// be true.
    #[track_caller]
    pub unsafe fn export_tensor<M: ManagedTensor, T>(
        &self,
        buffer: &Buffer<T>,
        mut layout: TensorLayout,
    ) -> Result<NonNull<M>> {
        Call::new("export a tensor").on(&buffer.allocation.label, |call| {
            layout.read_only |= buffer.allocation.place.read_only;
            let bytes = bytes_of(buffer, &mut layout)?;
            bytes.check_reachable(self.core())?;
            bytes.check_acquired()?;
            let (device, start) = address_for(self.context(), buffer, &layout);
            let described = DLTensor {
                data: std::ptr::with_exposed_provenance_mut(start + layout.offset),
                device,
                ndim: layout.shape.len() as i32,
                dtype: layout.dtype,
                shape: layout.shape.as_mut_ptr(),
                strides: layout.strides.as_mut_ptr(),
                byte_offset: 0,
            };
            let tensor = M::new(described, layout.read_only, Some(delete))?;
            let ready = self.submit_for_fence(call.to_hand_over(&[bytes]), |_| Ok(()))?;
            if device.device_type != DLDevice::CUDA {
                Wait::FOREVER.start().until(|| ready.poll())?;
            }
            let only_stream = layout.single_stream.then(|| self.clone());
            let loan =
                TensorLoan { bytes: bytes.owned(), only_stream, context: self.context().clone() };
            Ok(NonNull::from(Box::leak(Box::new(ExportedTensor { tensor, layout, loan }))).cast())
        })
    }
}

/// The bytes that the tensor spans, and what its consumer may do to them.
fn bytes_of<'a, T>(buffer: &'a Buffer<T>, layout: &mut TensorLayout) -> Result<Use<'a>> {
    let span = layout.complete()?;
    let start = layout.offset.checked_add_signed(span.start).ok_or_else(|| {
        let (lowest, offset) = (span.start.unsigned_abs(), layout.offset);
        Error::invalid(format!(
            "the strides reach back {lowest} bytes, but the offset is only {offset}"
        ))
    })?;
    buffer.bytes(start, span.len(), if layout.read_only { Access::Read } else { Access::Write })
}

/// Where the consumer is told that the buffer is.
fn address_for<T>(
    consumer: &Context,
    buffer: &Buffer<T>,
    layout: &TensorLayout,
) -> (DLDevice, usize) {
    let place = &buffer.allocation.place;
    let (device_type, device_id, start) = match place.kind {
        MemoryKind::Device => {
            (DLDevice::CUDA, buffer.allocation.context.device().ordinal(), place.address as usize)
        }
        _ if layout.as_device_memory => {
            (DLDevice::CUDA, consumer.device().ordinal(), place.address as usize)
        }
        MemoryKind::Managed => (DLDevice::CUDA_MANAGED, 0, place.host),
        _ => (DLDevice::CUDA_HOST, 0, place.host),
    };
    (DLDevice { device_type, device_id: device_id as i32 }, start + buffer.offset)
}

/// # Safety
/// Unless it is null, `tensor` must be from [`Stream::export_tensor`], and must not be used again.
unsafe extern "C" fn delete<M>(tensor: *mut M) {
    if !tensor.is_null() && !os::threads_are_gone() {
        // SAFETY: the caller's promise.
        let exported = unsafe { Box::from_raw(tensor.cast::<ExportedTensor<M>>()) };
        // The caller is C, and has no way to take an error.
        drop(catch_unwind(AssertUnwindSafe(|| exported.loan.end())));
    }
}
