//! What each of the driver's result codes means for a user, and what to do about it.

use curail_sys::*;

use super::loader;
use crate::base::error::ErrorKind::{self, *};
use crate::base::error::{Error, Result};
use crate::base::watcher;

/// Turns a result code into a [`Result`].
#[inline]
pub(crate) fn check(code: CUresult) -> Result<()> {
    if code == CUDA_SUCCESS { Ok(()) } else { Err(driver_error(code)) }
}

#[cold]
pub(crate) fn driver_error(code: CUresult) -> Error {
    watcher::note_failure_handled(code);
    let (kind, detail) = explain(code);
    let name = loader::loaded().and_then(|driver| driver.error_name(code));
    Error::new(kind, detail).with_code(code, name)
}

/// The codes that are left out come only from graphics interop, the profiler, and other calls that
/// curail does not make.
pub(crate) fn explain(code: CUresult) -> (ErrorKind, &'static str) {
    match code {
        CUDA_ERROR_INVALID_VALUE => {
            (InvalidArgument, "the driver rejected an argument; check sizes, flags and raw handles")
        }
        CUDA_ERROR_OUT_OF_MEMORY => {
            (OutOfMemory, "memory ran out; release buffers, or see who holds it with nvidia-smi")
        }
        CUDA_ERROR_NOT_INITIALIZED => (
            NoDriver,
            "the driver has not started, as happens in the child of a fork made after CUDA had \
             started; fork first, or exec",
        ),
        CUDA_ERROR_DEINITIALIZED => {
            (ContextLost, "the driver has shut down; finish GPU work before the process exits")
        }
        CUDA_ERROR_STUB_LIBRARY => (
            NoDriver,
            "this is the toolkit's stub, which is only for linking; take its folder off the \
             library path, and install the NVIDIA driver if there is none",
        ),
        CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER => {
            (Unsupported, "the kernel's driver is too old for this call; update the NVIDIA driver")
        }
        CUDA_ERROR_DEVICE_UNAVAILABLE | CUDA_ERROR_CONTEXT_ALREADY_IN_USE => {
            (NoDevice, "the GPU is in exclusive use elsewhere; check its compute mode")
        }
        CUDA_ERROR_NO_DEVICE | CUDA_ERROR_INVALID_DEVICE => {
            (NoDevice, "there is no such GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES")
        }
        CUDA_ERROR_DEVICE_NOT_LICENSED => {
            (NoDevice, "the virtual GPU has no licence; check nvidia-gridd and its licence server")
        }
        CUDA_ERROR_SYSTEM_NOT_READY => (
            NoDriver,
            "a service that the GPUs need is not running; on a machine with NVSwitch, start the \
             fabric manager (nvidia-fabricmanager) of exactly the driver's version",
        ),
        CUDA_ERROR_SYSTEM_DRIVER_MISMATCH => (
            NoDriver,
            "this libcuda does not match the kernel module; in a container, take the compatibility \
             library (/usr/local/cuda/compat) off the library path, and otherwise reboot after a \
             driver update",
        ),
        CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE => (
            NoDriver,
            "this libcuda is a forward-compatibility library, which this GPU does not support; take \
             /usr/local/cuda/compat off the library path, or update the host's driver",
        ),
        CUDA_ERROR_MPS_CONNECTION_FAILED..=CUDA_ERROR_MPS_SERVER_NOT_READY => (
            Driver,
            "the MPS server does not answer; check nvidia-cuda-mps-control and its logs, and \
             CUDA_MPS_PIPE_DIRECTORY",
        ),
        CUDA_ERROR_MPS_MAX_CLIENTS_REACHED | CUDA_ERROR_MPS_MAX_CONNECTIONS_REACHED => (
            Driver,
            "the MPS server has no room for this client; end another, or lower \
             CUDA_DEVICE_MAX_CONNECTIONS",
        ),
        CUDA_ERROR_OPERATING_SYSTEM => (
            Driver,
            "a system call of the driver's failed; check the limits on open files and locked \
             memory, and any sandbox's rules for /dev/nvidia*",
        ),

        CUDA_ERROR_INVALID_IMAGE => (
            InvalidCode,
            "this is not valid PTX, which begins with .version, nor a cubin or fatbin; build it again",
        ),
        CUDA_ERROR_INVALID_PTX | CUDA_ERROR_INVALID_SOURCE => (
            InvalidCode,
            "this is not valid PTX, or its .target is newer than the GPU; build it again",
        ),
        CUDA_ERROR_NO_BINARY_FOR_GPU => {
            (InvalidCode, "the module has no code for this GPU; build for it, or include PTX")
        }
        CUDA_ERROR_UNSUPPORTED_PTX_VERSION => {
            (InvalidCode, "the PTX is newer than the driver; use an older toolkit or a cubin")
        }
        CUDA_ERROR_JIT_COMPILER_NOT_FOUND => {
            (Unsupported, "the driver's PTX compiler is missing; install libnvidia-ptxjitcompiler")
        }
        CUDA_ERROR_JIT_COMPILATION_DISABLED => (
            Unsupported,
            "the PTX compiler is turned off; unset CUDA_DISABLE_PTX_JIT, or load a cubin",
        ),
        CUDA_ERROR_UNSUPPORTED_DEVSIDE_SYNC => (
            InvalidCode,
            "a kernel calls cudaDeviceSynchronize, which this GPU forbids; use a tail launch",
        ),
        CUDA_ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND | CUDA_ERROR_SHARED_OBJECT_INIT_FAILED => {
            (InvalidCode, "the module could not be linked; link its device code with nvcc -dlink")
        }
        CUDA_ERROR_CDP_NOT_SUPPORTED | CUDA_ERROR_CDP_VERSION_MISMATCH => (
            Unsupported,
            "the module launches kernels from the GPU, which fails under MPS and across versions \
             of dynamic parallelism; run without MPS, and build all of it with one toolkit",
        ),

        CUDA_ERROR_INVALID_CONTEXT | CUDA_ERROR_CONTEXT_IS_DESTROYED => (
            ContextLost,
            "the context was reset or destroyed; release its objects and open it again",
        ),
        CUDA_ERROR_PRIMARY_CONTEXT_ACTIVE => (
            WrongContext,
            "the primary context has started with other flags; choose them before anything else in \
             the process uses CUDA",
        ),
        CUDA_ERROR_INVALID_HANDLE => {
            (InvalidHandle, "a raw handle was destroyed, or belongs to another context")
        }
        CUDA_ERROR_ILLEGAL_STATE => (
            Driver,
            "a raw call has changed the state of a stream or event, as by ending its capture; leave \
             curail's captures to curail",
        ),
        CUDA_ERROR_NOT_FOUND => (NotFound, "the driver knows no such name"),
        CUDA_ERROR_FUNCTION_NOT_LOADED => {
            (Driver, "the kernel has not been loaded; borrow it, or call cuFuncLoad")
        }
        CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES => {
            (InvalidArgument, "a block needs more registers than there are; use smaller blocks")
        }
        CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE => {
            (InvalidArgument, "the grid does not fit on the GPU at once; use fewer blocks")
        }
        CUDA_ERROR_INVALID_CLUSTER_SIZE => (
            InvalidArgument,
            "the grid does not suit the kernel's clusters; make it a multiple of their size",
        ),
        CUDA_ERROR_PEER_ACCESS_UNSUPPORTED | CUDA_ERROR_PEER_ACCESS_NOT_ENABLED => {
            (Unsupported, "the GPUs cannot reach each other's memory; copy between their buffers")
        }
        CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED => (
            InvalidArgument,
            "some of these bytes are pinned already; use the buffer that has them, or borrow them if \
             their owner keeps them pinned",
        ),
        CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED => (
            Driver,
            "a raw call has unpinned the memory; leave what curail has registered to curail",
        ),
        CUDA_ERROR_NOT_PERMITTED => (
            Driver,
            "the driver forbids the call here, as it does in a host function; make it elsewhere",
        ),
        CUDA_ERROR_NOT_SUPPORTED => {
            (Unsupported, "this device or driver lacks the feature; see `curail doctor`")
        }

        CUDA_ERROR_LAUNCH_TIMEOUT => {
            (Fatal, "a kernel ran past the watchdog's limit; split it, and restart the process")
        }
        CUDA_ERROR_ASSERT => (Fatal, "an assertion failed in a kernel; restart the process"),
        CUDA_ERROR_ILLEGAL_ADDRESS | CUDA_ERROR_HARDWARE_STACK_ERROR..=CUDA_ERROR_LAUNCH_FAILED => {
            (
                Fatal,
                "a kernel faulted, here or in earlier work of any context on the device; restart the \
             process, under compute-sanitizer to find which",
            )
        }
        CUDA_ERROR_TENSOR_MEMORY_LEAK => (
            Fatal,
            "a kernel ended without freeing its tensor memory; mend it, and restart the process",
        ),
        CUDA_ERROR_MPS_CLIENT_TERMINATED => {
            (Fatal, "the MPS server has ended this client; restart the process")
        }
        CUDA_ERROR_ECC_UNCORRECTABLE
        | CUDA_ERROR_NVLINK_UNCORRECTABLE
        | CUDA_ERROR_CONTAINED
        | CUDA_ERROR_EXTERNAL_DEVICE => (
            Fatal,
            "the hardware reported an error that it cannot recover from; look for an Xid in the \
             kernel's log, and restart the process",
        ),

        CUDA_ERROR_STREAM_CAPTURE_INVALIDATED => (
            Capture,
            "a call broke the capture: one that cannot be captured, or a wait for the whole context \
             on any thread, such as cudaDeviceSynchronize; capture again without it",
        ),
        CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED..=CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD => {
            (Capture, "a graph capture forbids this, or was broken by a call that it forbids")
        }
        CUDA_ERROR_UNKNOWN => (
            Driver,
            "the driver failed and does not say why; look in the kernel's log, and after a suspend \
             reload the nvidia_uvm module",
        ),
        _ => (Driver, "curail has no advice for this code; look it up in cuda.h"),
    }
}
