//! Buffers that are shared with other processes, on Linux.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, IntoRawFd};

use super::arguments::{give, required, reserved};
use super::buffer::{BUFFERS, curail_buffer};
use super::context::{CONTEXTS, curail_context};
use super::guard::guard;
use super::range::{Buffers, curail_range};
use super::status::curail_status;
use crate::{Buffer, Error, IpcHandle};

/// Some bytes of another process's device memory. It is plain data, to be sent in any way.
#[repr(C)]
pub struct curail_ipc_handle {
    /// The `cudaIpcMemHandle_t`, which names a whole allocation of the driver's.
    pub bytes: [u8; 64],
    /// Where in that allocation the bytes begin.
    pub offset: usize,
    /// How many there are.
    pub size: usize,
    /// Zero.
    pub reserved: u64,
}

/// Makes a file descriptor, which is yours to close, from which another process can import a buffer that
/// was made shareable. The memory lasts while any process has a buffer or a descriptor of it. Blocks
/// only until a new buffer has been zeroed.
///
/// The work of two processes is not ordered. A `curail_publisher` does that. The functions that share
/// between processes exist only on Linux.
#[unsafe(no_mangle)]
pub extern "C" fn curail_buffer_export(
    buffer: *mut curail_buffer,
    descriptor: Option<&mut MaybeUninit<c_int>>,
) -> curail_status {
    guard("export the buffer", |_| {
        give(descriptor, || Ok(BUFFERS.get(buffer)?.export()?.into_raw_fd()))
    })
}

/// Makes a buffer over the memory that another process has exported from the same GPU. `size` must be
/// what it was made with. The descriptor stays yours, and may be closed afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_buffer_import(
    context: *mut curail_context,
    descriptor: c_int,
    size: usize,
    buffer: Option<&mut MaybeUninit<*mut curail_buffer>>,
) -> curail_status {
    guard("import a buffer", |_| {
        let context = CONTEXTS.get(context)?;
        if descriptor < 0 {
            return Err(Error::invalid(format!("{descriptor} is not a file descriptor")));
        }
        // SAFETY: the caller keeps it open for the call.
        let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
        give(buffer, || Ok(BUFFERS.insert(Buffer::import(&context, descriptor, size)?)))
    })
}

/// Gives the legacy IPC handle of a range of device memory that is not shareable, for PyTorch, CuPy or
/// Triton. Blocks only until a new buffer has been zeroed.
///
/// Keep the buffer until every other process has closed the handle. You must order their work yourself, and
/// they can reach other buffers that lie beside this one. curail never reuses the memory for another buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_buffer_export_ipc(
    range: curail_range,
    handle: Option<&mut MaybeUninit<curail_ipc_handle>>,
) -> curail_status {
    guard("export the buffer", |_| {
        let buffer = Buffers::default().slice(range)?;
        give(handle, || {
            // SAFETY: the caller's promise.
            let IpcHandle { bytes, offset, size } = unsafe { buffer.export_ipc() }?;
            Ok(curail_ipc_handle { bytes, offset, size, reserved: 0 })
        })
    })
}

/// Makes a buffer over the device memory that another process has given a legacy IPC handle for. The
/// handle is closed after the last use, when the device is quiet or the context is trimmed.
///
/// The other process must live and keep the memory until then, and its work is yours to order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_buffer_import_ipc(
    context: *mut curail_context,
    handle: Option<&curail_ipc_handle>,
    buffer: Option<&mut MaybeUninit<*mut curail_buffer>>,
) -> curail_status {
    guard("import a buffer", |_| {
        let context = CONTEXTS.get(context)?;
        let &curail_ipc_handle { bytes, offset, size, reserved: spare } =
            required(handle, "the handle")?;
        reserved(spare, "the handle")?;
        give(buffer, || {
            // SAFETY: the caller's promise.
            let imported =
                unsafe { Buffer::import_ipc(&context, &IpcHandle { bytes, offset, size }) };
            Ok(BUFFERS.insert(imported?))
        })
    })
}
