//! Tensors to and from other libraries, through DLPack.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use self::curail_dlpack_form::*;
use super::arguments::{decode, give, give_info, output, read_options, required};
use super::buffer::{BUFFERS, curail_buffer};
use super::guard::guard;
use super::range::{Buffers, curail_range};
use super::status::curail_status;
use super::stream::{STREAMS, curail_stream};
use crate::Result;
use crate::dlpack::{DLDataType, DLManagedTensor, DLManagedTensorVersioned, TensorLayout};

/// Which of DLPack's two structs a tensor is.
#[repr(u32)]
#[derive(Clone, Copy)]
pub enum curail_dlpack_form {
    /// A `DLManagedTensorVersioned`. In Python, its capsule is named "dltensor_versioned".
    CURAIL_DLPACK_VERSIONED = 1,
    /// The older `DLManagedTensor`, which has no read-only flag, so exporting a read-only tensor in
    /// this form fails. In Python, its capsule is named "dltensor".
    CURAIL_DLPACK_UNVERSIONED = 2,
}

/// Where a tensor's elements are in a range of a buffer, and how the tensor may be used.
#[repr(C)]
pub struct curail_tensor_layout {
    /// Set this to the struct's `sizeof`.
    pub struct_size: usize,
    /// The `DLDataTypeCode` of the elements: 0 for a signed integer, 1 for an unsigned integer, 2
    /// for an IEEE floating-point number, and so on.
    pub type_code: u8,
    /// The bits in each number.
    pub bits: u8,
    /// The numbers in each element. Zero counts as 1.
    pub lanes: u16,
    /// How many entries of `shape` and `strides` are used.
    pub dimensions: u32,
    /// The number of elements along each dimension.
    pub shape: [i64; 64],
    /// The distance between neighbours along each dimension, in elements. It may be zero or
    /// negative.
    pub strides: [i64; 64],
    /// The bytes from the range's start to the element whose indices are all zero.
    pub offset: usize,
    /// If this is zero, `strides` is ignored, and the tensor is contiguous in row-major order. An
    /// import always gives the strides.
    pub has_strides: u32,
    /// If nonzero, the consumer must not write the tensor.
    pub read_only: u32,
    /// If nonzero, the tensor is described as device memory even though it is pinned or managed.
    /// PyTorch and JAX need this to run kernels on such memory.
    pub as_device_memory: u32,
    /// For an export, nonzero makes three promises about the stream that you export on. First, the
    /// stream still exists when the tensor is deleted. Second, no other thread is starting a capture
    /// of it at that moment. Third, all of the consumer's work on the tensor is on that stream, or
    /// that stream is made to wait for the work before the deletion. PyTorch and CuPy keep the third
    /// promise while you stay on one stream, but JAX does not. `curail_tensor_export` says what you gain.
    pub single_stream: u32,
}

fn is_versioned(form: MaybeUninit<curail_dlpack_form>) -> Result<bool> {
    let forms = [(CURAIL_DLPACK_VERSIONED, true), (CURAIL_DLPACK_UNVERSIONED, false)];
    decode(form, &forms, "curail_dlpack_form")
}

fn layout_from(given: &curail_tensor_layout) -> Result<TensorLayout> {
    let dtype = DLDataType { code: given.type_code, bits: given.bits, lanes: given.lanes.max(1) };
    let strides = if given.has_strides == 0 { std::ptr::null() } else { given.strides.as_ptr() };
    // SAFETY: more dimensions than the arrays hold are refused before they are read.
    let plain = unsafe {
        TensorLayout::from_raw(dtype, given.dimensions.into(), given.shape.as_ptr(), strides)
    }?;
    let (read_only, as_device_memory) = (given.read_only != 0, given.as_device_memory != 0);
    let (offset, single_stream) = (given.offset, given.single_stream != 0);
    Ok(TensorLayout { offset, read_only, as_device_memory, single_stream, ..plain })
}

fn describe(layout: &TensorLayout) -> curail_tensor_layout {
    let padded = |list: &[i64]| std::array::from_fn(|axis| list.get(axis).copied().unwrap_or(0));
    curail_tensor_layout {
        struct_size: 0,
        type_code: layout.dtype.code,
        bits: layout.dtype.bits,
        lanes: layout.dtype.lanes,
        dimensions: layout.shape.len() as u32,
        shape: padded(&layout.shape),
        strides: padded(&layout.strides),
        offset: layout.offset,
        has_strides: 1,
        read_only: layout.read_only.into(),
        as_device_memory: layout.as_device_memory.into(),
        single_stream: 0,
    }
}

/// Makes a buffer over another library's DLPack tensor, without a copy. The tensor must be in
/// device, pinned or managed memory.
///
/// `stream` must be the stream that you named to the tensor's producer, as in Python's
/// `tensor.__dlpack__(stream=raw)`. The producer has then made that stream wait for the work that
/// writes the tensor. All later work on the buffer follows that work, on any stream. If the producer
/// uses the tensor again afterwards, declare its work with `curail_scope_begin`.
///
/// The buffer runs from the tensor's lowest byte to its highest. The call fills in `layout` with
/// the element type, the shape, the strides and the first element's offset in the buffer. If the
/// tensor is read-only, then so is the buffer.
///
/// If the call succeeds, curail owns the tensor. It calls the tensor's deleter on one of curail's
/// background threads, once the buffer has been destroyed and the work on it has finished. If the
/// call fails, the tensor is still yours.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_tensor_import(
    stream: *mut curail_stream,
    tensor: *mut c_void,
    form: MaybeUninit<curail_dlpack_form>,
    layout: *mut curail_tensor_layout,
    buffer: Option<&mut MaybeUninit<*mut curail_buffer>>,
) -> curail_status {
    guard("import a tensor", |_| {
        let (stream, buffer) = (STREAMS.get(stream)?, output(buffer)?);
        let tensor = required(NonNull::new(tensor), "the tensor")?;
        let import = || {
            // SAFETY: the caller passes a tensor of that form.
            let (imported, layout) = unsafe {
                match is_versioned(form)? {
                    true => stream.import_tensor::<DLManagedTensorVersioned>(tensor.cast()),
                    false => stream.import_tensor::<DLManagedTensor>(tensor.cast()),
                }
            }?;
            buffer.write(BUFFERS.insert(imported));
            Ok(describe(&layout))
        };
        // SAFETY: the struct is as large as it says.
        unsafe { give_info(layout, import) }
    })
}

/// Makes a DLPack tensor over a range, for another library, without a copy.
///
/// `stream` must be the consumer's stream, which Python passes to `__dlpack__`. Wrap it with
/// `curail_stream_borrow`. The call makes that stream wait for the earlier writes to the tensor's
/// bytes, and also for the earlier reads unless the tensor is read-only. For pinned or managed
/// memory, the call blocks until that work has finished, because the consumer might read the tensor
/// with the CPU. If you set `layout->as_device_memory`, the tensor is labelled as device memory, and
/// the call does not block.
///
/// curail cannot see the consumer's work on the tensor. So if you also queue work on the range before
/// the tensor is deleted, put the consumer's work between `curail_scope_begin` and `curail_scope_end`.
///
/// The tensor keeps the buffer alive, and the consumer must call its deleter once. The consumer may
/// call it while its own work on the tensor is still queued, and during a graph capture. curail lets
/// that work finish before it reuses the memory or starts conflicting work. Work conflicts if it
/// writes the tensor's bytes, or reads them and the tensor was writable.
///
/// By default the consumer's work may be on any stream, so curail must wait for the whole context,
/// as `cudaFree` does, before the bytes are used again. Deleting the tensor only notes that. The
/// next call that queues conflicting work blocks during the wait, and so does every CUDA launch on
/// other threads. If the consumer uses only `stream`, or makes `stream` wait for its other streams
/// before the deletion, set `layout->single_stream`. A later call that queues conflicting work then
/// returns at once, and the GPU starts that work after the work that `stream` had at the deletion.
/// The CUDA stream must then outlive the tensor, and no thread may begin a capture of it while the
/// deleter is running.
///
/// Even with `single_stream`, curail waits for the whole context if one of these is true when the
/// deleter runs:
///
/// - `stream` is being captured, the deleter has been called from a host function, or the process is
///   exiting.
/// - `stream` is a per-thread stream, and the deleter runs on a thread other than this call's.
/// - The bytes are mapped, or an open scope covers them.
/// - A pageable upload or download of the bytes has not queued all of its copies yet.
/// - An earlier tensor over the bytes was deleted, and its wait for the whole context is pending.
///
/// While the buffer exists, deleting a tensor does not start the wait for the whole context. That wait
/// starts when a call needs the bytes, when memory runs out, or when you trim or close the context. It
/// is also scheduled once the buffer has been destroyed and all of its tensors have been deleted. A
/// background thread then does it, possibly a second or more later.
///
/// Two kinds of buffer cannot use that thread if they have no release hook: one from
/// `curail_buffer_register`, and on a Jetson one that borrows managed memory. For those,
/// `curail_buffer_destroy` does the waiting, and blocks. If the tensor outlives such a buffer, its
/// deleter blocks instead, and you must not free the memory until the deleter has returned. The
/// deleter does not wait inside a `cudaLaunchHostFunc` callback. While the process is exiting,
/// neither the deleter nor `curail_buffer_destroy` waits. The GPU may then still be using the
/// memory when they return. If that can happen, create the buffer with a release hook, and free the
/// memory there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_tensor_export(
    stream: *mut curail_stream,
    range: curail_range,
    layout: *const curail_tensor_layout,
    form: MaybeUninit<curail_dlpack_form>,
    tensor: Option<&mut MaybeUninit<*mut c_void>>,
) -> curail_status {
    guard("export a tensor", |_| {
        let (stream, buffer) = (STREAMS.get(stream)?, Buffers::default().slice(range)?);
        required((!layout.is_null()).then_some(()), "the layout")?;
        // SAFETY: the struct is plain data, and as large as it says.
        let layout = layout_from(&unsafe { read_options(layout) }?)?;
        // SAFETY: the caller declares the consumer's work.
        give(tensor, || unsafe {
            Ok(match is_versioned(form)? {
                true => stream
                    .export_tensor::<DLManagedTensorVersioned, _>(&buffer, layout)?
                    .as_ptr()
                    .cast(),
                false => {
                    stream.export_tensor::<DLManagedTensor, _>(&buffer, layout)?.as_ptr().cast()
                }
            })
        })
    })
}
