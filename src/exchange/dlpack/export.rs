//! Tensors over curail's buffers, and their return.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use curail_order::{Access, Holding, StreamBackend};

use super::abi::{DLDevice, DLTensor, ManagedTensor};
use super::layout::TensorLayout;
use super::worker::TensorWorker;
use crate::base::call::Call;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::wait::Wait;
use crate::base::{os, thread};
use crate::driver::memory_kind::MemoryKind;
use crate::objects::buffer::Buffer;
use crate::objects::context::Context;
use crate::objects::stream::Stream;
use crate::objects::usage::{OwnedUse, Use};
use crate::operations::request::Request;

/// The call that waits for a deleted tensor's buffer may be on the very thread that has to end the capture.
/// So this long after the deletion, such a call no longer has to wait for the capture's end.
const LONGEST_CAPTURE_WAIT: Duration = Duration::from_secs(1);

/// What a tensor of ours points to. The deleter gets the address of the first field.
#[repr(C)]
struct ExportedTensor<M> {
    tensor: M,
    /// The tensor's shape and strides are in it.
    layout: TensorLayout,
    loan: TensorLoan,
}

/// Bytes that a consumer may be using, on any stream of its context.
struct TensorLoan {
    bytes: OwnedUse,
    /// The handover stream of the consumer's context.
    stream: Stream,
    worker: TensorWorker,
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
    /// consumer may do so while its own work on the tensor is still queued, on any stream. curail
    /// then lets all work that is queued in this stream's context at that moment finish, before it
    /// reuses the memory or starts later conflicting work on the buffer.
    ///
    /// If the deleter runs while a CUDA graph is being captured in that context, a call that
    /// conflicts with the tensor blocks until the capture has ended. If the capture is still open
    /// a second after the deletion, that call blocks until the context's queued work has finished
    /// instead.
    ///
    /// If another library captures a non-blocking stream, as PyTorch does, you must
    /// [`borrow`](Self::borrow) that stream, and keep the `Stream` until the capture has ended.
    /// Otherwise curail cannot see the capture, and the deleter makes it fail.
    ///
    /// With a driver older than CUDA 12.5, the deleter blocks until the context's work has finished.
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
    /// declared with [`scope`](Self::scope).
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
            let (stream, worker) =
                (self.context().handover_stream()?, TensorWorker::for_exports()?);
            let ready = self.submit_for_fence(call.to_hand_over(&[bytes]), |_| Ok(()))?;
            if device.device_type != DLDevice::CUDA {
                Wait::FOREVER.start().until(|| ready.poll())?;
            }
            let loan = TensorLoan { bytes: bytes.owned(), stream, worker };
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
    if !tensor.is_null() && !os::threads_are_gone() && !os::is_exiting() {
        // SAFETY: the caller's promise.
        let exported = unsafe { Box::from_raw(tensor.cast::<ExportedTensor<M>>()) };
        // The caller is C, and has no way to take an error.
        drop(catch_unwind(AssertUnwindSafe(|| exported.loan.end())));
    }
}

impl TensorLoan {
    /// The consumer's stream may be gone by now, and need not be the only one that has used the tensor. So
    /// the bytes wait for the whole context.
    fn end(self) {
        let call = Call::new("take back a tensor");
        if self.try_to_end(call, Holding::No) {
            return;
        }
        // A capture or a callback is in the way. Conflicting work waits until the worker has got through.
        let reservation = self.stream.reserve_at_once(self.bytes.borrowed());
        let deleted = Instant::now();
        self.worker.run(move || {
            self.try_to_end(call, reservation.holding())
                || reservation.is_contended()
                    && deleted.elapsed() > LONGEST_CAPTURE_WAIT
                    && self.stream.context().wait_beside_capture()
        });
    }

    fn try_to_end(&self, call: Call, holding: Holding) -> bool {
        let follow_consumer = || {
            thread::refuse_in_host_function()?;
            let Some(work) = self.stream.context().record_all_work()? else { return Ok(()) };
            let (stream, uses) = (&self.stream, [self.bytes.borrowed()]);
            let waits_for_holds = matches!(holding, Holding::No);
            let request = Request { holding, waits_for_holds, ..call.to_hand_over(&uses) };
            // Another hold may refuse the operation. The host can still wait in its place.
            let queued = stream.submit(request, |_| stream.backend().wait(&work));
            queued.or_else(|_| Wait::FOREVER.start().until(|| work.is_done()))
        };
        let outcome: Result<()> = follow_consumer();
        outcome
            .err()
            .is_none_or(|error| matches!(error.kind(), ErrorKind::Fatal | ErrorKind::ContextLost))
    }
}
