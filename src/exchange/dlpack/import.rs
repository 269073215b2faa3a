//! Buffers over other libraries' tensors.

use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use super::abi::{DLDevice, ManagedTensor};
use super::layout::TensorLayout;
use super::worker::{DeleterThread, call_deleter};
use crate::base::call::Call;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::thread::{UserCode, run_user_code};
use crate::driver::current::Current;
use crate::driver::memory_kind::MemoryKind;
use crate::objects::buffer::Buffer;
use crate::objects::context::Context;
use crate::objects::give_back::BorrowedMemory;
use crate::objects::stream::Stream;
use crate::objects::usage::Use;

impl Stream {
    /// Makes a buffer over a DLPack tensor from another library, the producer, without a copy. Does
    /// not block.
    ///
    /// Call this on the stream that you passed to the producer, as in Python's
    /// `tensor.__dlpack__(stream=raw)`. The producer has then made that stream wait for the work
    /// that writes the tensor. All later work on the buffer, on any stream, runs after that work.
    ///
    /// The buffer runs from the tensor's lowest byte to its highest, and the returned layout says
    /// where the elements are in the buffer. If the tensor is read-only, then so is the buffer. The
    /// tensor must be in device, pinned or managed memory.
    ///
    /// If this returns `Ok`, curail owns the tensor. curail calls the tensor's deleter on one of
    /// its own threads, once the buffer has been dropped and the work on it has finished. After an
    /// error, the tensor is still yours.
    ///
    /// # Safety
    /// `tensor` must be a valid tensor that you own. If the producer uses the tensor again
    /// afterwards, you must declare that work with [`scope`](Self::scope), as for
    /// [`Buffer::borrow`].
    #[track_caller]
    pub unsafe fn import_tensor<M: ManagedTensor>(
        &self,
        tensor: NonNull<M>,
    ) -> Result<(Buffer, TensorLayout)> {
        self.call(Call::new("import a tensor"), |call| {
            // SAFETY: the caller's promise.
            let (given, read_only, deleter) = unsafe { M::open(tensor) }?;
            check_device(self.context(), given.device)?;
            // SAFETY: a valid tensor has arrays of that length.
            let mut layout = unsafe {
                TensorLayout::from_raw(given.dtype, given.ndim.into(), given.shape, given.strides)
            }?;
            layout.restore_negative_strides();
            let span = layout.complete()?;
            let first = (given.data.expose_provenance() as u64).checked_add(given.byte_offset);
            let lowest = first.and_then(|first| first.checked_add_signed(span.start as i64));
            let lowest = lowest.ok_or_else(|| Error::invalid("the tensor's address overflows"))?;
            let (mut place, sharing) = Buffer::<u8>::locate(self.context(), lowest, span.len())?;
            place.read_only |= read_only;
            layout.offset = span.start.unsigned_abs();
            layout.read_only = place.read_only;
            layout.as_device_memory =
                given.device.device_type == DLDevice::CUDA && place.kind != MemoryKind::Device;

            // The hook learns of the tensor only when nothing can fail any more.
            let (worker, owned) = (DeleterThread::get()?, Arc::new(OnceLock::new()));
            let (core, to_delete) = (self.core().clone(), owned.clone());
            let delete = move || {
                if let Some((deleter, &address)) = deleter.zip(to_delete.get()) {
                    let (_current, tensor) =
                        (Current::new(&core), std::ptr::with_exposed_provenance_mut(address));
                    // SAFETY: the tensor is ours, and the work on its memory is over.
                    run_user_code(UserCode::Callback, || unsafe { call_deleter(deleter, tensor) });
                }
            };
            let borrowed = BorrowedMemory::until(move || worker.run(delete));
            let buffer = Buffer::over_borrowed(self.context(), place, sharing, borrowed)?;
            self.submit(call.to_hand_over(&[Use::write(&buffer)]), |_| Ok(()))?;
            owned.get_or_init(|| tensor.as_ptr().expose_provenance());
            Ok((buffer, layout))
        })
    }
}

/// A tensor that says it is the CPU's is let through, because PyTorch says so of pinned memory too.
fn check_device(context: &Context, DLDevice { device_type, device_id }: DLDevice) -> Result<()> {
    let ordinal = context.device().ordinal();
    match device_type {
        DLDevice::CUDA if usize::try_from(device_id) != Ok(ordinal) => {
            let detail = format!(
                "the tensor is on device {device_id}, and the stream on device {ordinal}; import it \
                 through a stream of its own device"
            );
            Err(Error::new(ErrorKind::WrongContext, detail))
        }
        DLDevice::CPU | DLDevice::CUDA | DLDevice::CUDA_HOST | DLDevice::CUDA_MANAGED => Ok(()),
        _ => Err(Error::invalid(format!("the tensor's device type, {device_type}, is not CUDA's"))),
    }
}
