//! The raw layer against the `cuda-driver-sys` crate, whose bindings were generated from CUDA 10.2.

use std::any::type_name;
use std::collections::BTreeMap;
use std::mem::offset_of;

use cuda_driver_sys as old;
use curail::sys::{self, Driver};

#[test]
fn the_constants_that_curail_uses_have_the_crates_values() {
    macro_rules! values {
        ($($($scope:ident)::+ { $($name:ident)* })*) => {[$({
            use $($scope)::+ as scope;
            vec![$((stringify!($name), scope::$name as i64)),*]
        }),*]};
    }
    let theirs = values! {
        old::cudaError_enum { CUDA_SUCCESS CUDA_ERROR_INVALID_VALUE CUDA_ERROR_OUT_OF_MEMORY
        CUDA_ERROR_NOT_INITIALIZED CUDA_ERROR_DEINITIALIZED CUDA_ERROR_NO_DEVICE
        CUDA_ERROR_INVALID_DEVICE CUDA_ERROR_INVALID_IMAGE CUDA_ERROR_INVALID_CONTEXT
        CUDA_ERROR_NO_BINARY_FOR_GPU CUDA_ERROR_ECC_UNCORRECTABLE CUDA_ERROR_INVALID_PTX
        CUDA_ERROR_JIT_COMPILER_NOT_FOUND CUDA_ERROR_INVALID_SOURCE CUDA_ERROR_INVALID_HANDLE
        CUDA_ERROR_ILLEGAL_STATE CUDA_ERROR_NOT_FOUND CUDA_ERROR_NOT_READY
        CUDA_ERROR_ILLEGAL_ADDRESS CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES CUDA_ERROR_LAUNCH_TIMEOUT
        CUDA_ERROR_PRIMARY_CONTEXT_ACTIVE CUDA_ERROR_CONTEXT_IS_DESTROYED CUDA_ERROR_ASSERT
        CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED
        CUDA_ERROR_HARDWARE_STACK_ERROR CUDA_ERROR_ILLEGAL_INSTRUCTION CUDA_ERROR_MISALIGNED_ADDRESS
        CUDA_ERROR_INVALID_ADDRESS_SPACE CUDA_ERROR_INVALID_PC CUDA_ERROR_LAUNCH_FAILED
        CUDA_ERROR_NOT_PERMITTED CUDA_ERROR_NOT_SUPPORTED CUDA_ERROR_SYSTEM_DRIVER_MISMATCH
        CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
        CUDA_ERROR_STREAM_CAPTURE_MERGE CUDA_ERROR_STREAM_CAPTURE_UNMATCHED
        CUDA_ERROR_STREAM_CAPTURE_UNJOINED CUDA_ERROR_STREAM_CAPTURE_ISOLATION
        CUDA_ERROR_STREAM_CAPTURE_IMPLICIT CUDA_ERROR_CAPTURED_EVENT
        CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD CUDA_ERROR_UNKNOWN
        CUDA_ERROR_CONTEXT_ALREADY_IN_USE CUDA_ERROR_PEER_ACCESS_UNSUPPORTED
        CUDA_ERROR_NVLINK_UNCORRECTABLE CUDA_ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND
        CUDA_ERROR_SHARED_OBJECT_INIT_FAILED CUDA_ERROR_OPERATING_SYSTEM
        CUDA_ERROR_PEER_ACCESS_NOT_ENABLED CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE
        CUDA_ERROR_SYSTEM_NOT_READY CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE }
        old::CUdevice_attribute_enum { CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y
        CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X
        CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z
        CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK CU_DEVICE_ATTRIBUTE_MAX_PITCH
        CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT CU_DEVICE_ATTRIBUTE_INTEGRATED
        CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR
        CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
        CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY CU_DEVICE_ATTRIBUTE_HOST_NATIVE_ATOMIC_SUPPORTED
        CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS
        CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
        CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED }
        old::CUctx_flags_enum { CU_CTX_SCHED_AUTO CU_CTX_SCHED_SPIN CU_CTX_SCHED_YIELD
        CU_CTX_SCHED_BLOCKING_SYNC CU_CTX_SCHED_MASK CU_CTX_MAP_HOST CU_CTX_LMEM_RESIZE_TO_MAX }
        old::CUstream_flags_enum { CU_STREAM_DEFAULT CU_STREAM_NON_BLOCKING }
        old::CUevent_flags_enum { CU_EVENT_DEFAULT CU_EVENT_BLOCKING_SYNC CU_EVENT_DISABLE_TIMING }
        old::CUstreamCaptureMode_enum { CU_STREAM_CAPTURE_MODE_GLOBAL
        CU_STREAM_CAPTURE_MODE_THREAD_LOCAL CU_STREAM_CAPTURE_MODE_RELAXED }
        old::CUstreamCaptureStatus_enum { CU_STREAM_CAPTURE_STATUS_NONE
        CU_STREAM_CAPTURE_STATUS_ACTIVE CU_STREAM_CAPTURE_STATUS_INVALIDATED }
        old { CU_MEMHOSTALLOC_PORTABLE CU_MEMHOSTALLOC_DEVICEMAP CU_MEMHOSTALLOC_WRITECOMBINED
        CU_MEMHOSTREGISTER_PORTABLE CU_MEMHOSTREGISTER_DEVICEMAP }
        old::CUmemAttach_flags_enum { CU_MEM_ATTACH_GLOBAL CU_MEM_ATTACH_HOST CU_MEM_ATTACH_SINGLE }
        old::CUmem_advise_enum { CU_MEM_ADVISE_SET_READ_MOSTLY CU_MEM_ADVISE_UNSET_READ_MOSTLY
        CU_MEM_ADVISE_SET_PREFERRED_LOCATION CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION
        CU_MEM_ADVISE_SET_ACCESSED_BY CU_MEM_ADVISE_UNSET_ACCESSED_BY }
        old::CUmem_range_attribute_enum { CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION }
        old::CUmemorytype_enum { CU_MEMORYTYPE_HOST CU_MEMORYTYPE_DEVICE CU_MEMORYTYPE_UNIFIED }
        old::CUmemAllocationType_enum { CU_MEM_ALLOCATION_TYPE_PINNED }
        old::CUmemLocationType_enum { CU_MEM_LOCATION_TYPE_DEVICE }
        old::CUpointer_attribute_enum { CU_POINTER_ATTRIBUTE_CONTEXT
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE CU_POINTER_ATTRIBUTE_DEVICE_POINTER
        CU_POINTER_ATTRIBUTE_HOST_POINTER CU_POINTER_ATTRIBUTE_BUFFER_ID
        CU_POINTER_ATTRIBUTE_IS_MANAGED CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR CU_POINTER_ATTRIBUTE_RANGE_SIZE }
        old::CUjit_option_enum { CU_JIT_ERROR_LOG_BUFFER CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES }
        old::CUfunction_attribute_enum { CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES }
    };
    let ours: BTreeMap<_, _> = sys::CONSTANTS.iter().copied().collect();
    for (name, value) in theirs.into_iter().flatten() {
        assert_eq!(ours.get(name), Some(&value), "{name}");
    }
}

/// What a call depends on: a type's size, and how many pointers lead to its end.
fn shape<T>() -> (usize, usize) {
    (size_of::<T>(), type_name::<T>().matches('*').count())
}

trait Signature {
    /// The shapes of the result and of each parameter.
    fn shapes() -> Vec<(usize, usize)>;
}

macro_rules! signatures {
    ($($parameter:ident)*) => {
        impl<R, $($parameter),*> Signature for unsafe extern "C" fn($($parameter),*) -> R {
            fn shapes() -> Vec<(usize, usize)> {
                vec![shape::<R>(), $(shape::<$parameter>()),*]
            }
        }
        impl<R, $($parameter),*> Signature for unsafe fn(&'static Driver, $($parameter),*) -> R {
            fn shapes() -> Vec<(usize, usize)> {
                vec![shape::<R>(), $(shape::<$parameter>()),*]
            }
        }
        signatures!(@shorter $($parameter)*);
    };
    (@shorter) => {};
    (@shorter $first:ident $($rest:ident)*) => { signatures!($($rest)*); };
}
signatures!(A B C D E F G H I J K);

/// The closure is never called, so nothing refers to the driver when the test is linked.
fn shapes<F: Signature>(_function: impl FnOnce() -> F) -> Vec<(usize, usize)> {
    F::shapes()
}

#[test]
fn the_functions_that_curail_needs_are_in_cuda_10_2_with_the_same_signature() {
    macro_rules! compare {
        ($($name:ident($($any:tt),*))*) => {[$({
            let ours = shapes(|| Driver::$name as unsafe fn(&'static Driver, $($any),*) -> _);
            let theirs = shapes(|| old::$name as unsafe extern "C" fn($($any),*) -> _);
            assert_eq!(ours, theirs, stringify!($name));
            stringify!($name)
        }),*]};
    }
    let compared = compare! {
        cuInit(_) cuDriverGetVersion(_) cuGetErrorName(_,_) cuGetErrorString(_,_) cuDeviceGet(_,_)
        cuDeviceGetCount(_) cuDeviceGetName(_,_,_) cuDeviceGetAttribute(_,_,_)
        cuDeviceTotalMem_v2(_,_) cuDevicePrimaryCtxRetain(_,_) cuDevicePrimaryCtxRelease(_)
        cuDevicePrimaryCtxReset(_) cuDevicePrimaryCtxSetFlags(_,_) cuDevicePrimaryCtxGetState(_,_,_)
        cuCtxCreate_v2(_,_,_) cuCtxDestroy_v2(_) cuCtxPushCurrent_v2(_) cuCtxPopCurrent_v2(_)
        cuCtxGetCurrent(_) cuCtxSetCurrent(_) cuCtxGetDevice(_) cuCtxGetFlags(_)
        cuCtxGetStreamPriorityRange(_,_) cuCtxSynchronize() cuStreamCreateWithPriority(_,_,_)
        cuStreamDestroy_v2(_) cuStreamQuery(_) cuStreamSynchronize(_) cuStreamWaitEvent(_,_,_)
        cuStreamGetCtx(_,_) cuStreamGetFlags(_,_) cuStreamGetPriority(_,_)
        cuStreamAttachMemAsync(_,_,_,_) cuLaunchHostFunc(_,_,_) cuEventCreate(_,_)
        cuEventDestroy_v2(_) cuEventRecord(_,_) cuEventQuery(_) cuEventSynchronize(_)
        cuEventElapsedTime(_,_,_) cuMemGetInfo_v2(_,_) cuMemAlloc_v2(_,_) cuMemAllocManaged(_,_,_)
        cuMemFree_v2(_) cuMemHostAlloc(_,_,_) cuMemFreeHost(_) cuMemHostRegister_v2(_,_,_)
        cuMemHostUnregister(_) cuMemHostGetDevicePointer_v2(_,_,_) cuMemPrefetchAsync(_,_,_,_)
        cuMemAdvise(_,_,_,_) cuPointerGetAttributes(_,_,_,_) cuMemcpyAsync(_,_,_,_)
        cuMemcpyHtoDAsync_v2(_,_,_,_) cuMemcpyDtoHAsync_v2(_,_,_,_) cuMemcpyPeerAsync(_,_,_,_,_,_)
        cuMemcpy2DAsync_v2(_,_) cuMemsetD8Async(_,_,_,_) cuMemsetD16Async(_,_,_,_)
        cuMemsetD32Async(_,_,_,_) cuModuleLoadDataEx(_,_,_,_,_) cuModuleUnload(_)
        cuModuleGetFunction(_,_,_) cuFuncGetAttribute(_,_,_) cuFuncSetAttribute(_,_,_)
        cuOccupancyMaxActiveBlocksPerMultiprocessor(_,_,_,_) cuLaunchKernel(_,_,_,_,_,_,_,_,_,_,_)
        cuStreamBeginCapture_v2(_,_) cuStreamEndCapture(_,_) cuStreamIsCapturing(_,_)
        cuThreadExchangeStreamCaptureMode(_) cuGraphInstantiate(_,_,_,_,_) cuGraphLaunch(_,_)
        cuGraphDestroy(_) cuGraphExecDestroy(_) cuMemRangeGetAttribute(_,_,_,_,_)
        cuMemcpy3DPeerAsync(_,_)
    };
    for entry in sys::ENTRY_POINTS.iter().filter(|entry| compared.contains(&entry.name)) {
        assert_eq!(entry.since, None, "{}", entry.name);
    }
}

#[test]
fn shared_types_have_the_crates_layout() {
    macro_rules! compare {
        ($type:ident { $($field:ident)* }) => {
            assert_eq!(Layout::new::<sys::$type>(), Layout::new::<old::$type>());
            $(assert_eq!(offset_of!(sys::$type, $field), offset_of!(old::$type, $field));)*
        };
    }
    use std::alloc::Layout;
    compare! { CUDA_MEMCPY2D {
        srcXInBytes srcY srcMemoryType srcHost srcDevice srcArray srcPitch
        dstXInBytes dstY dstMemoryType dstHost dstDevice dstArray dstPitch WidthInBytes Height
    } }
    compare! { CUmemLocation { id } }
    compare! { CUresult {} }
    assert_eq!(
        type_name::<(sys::CUdevice, sys::CUdeviceptr, sys::CUhostFn)>(),
        type_name::<(old::CUdevice, old::CUdeviceptr, old::CUhostFn)>()
    );
}

#[cfg(feature = "cuda-driver-sys")]
#[test]
fn handles_convert_to_the_crates_types_and_back() {
    use curail::sys::Convert;
    use curail::{Context, Event, Kernel, MemoryKind, Stream};

    use curail_testing::*;

    let (gpu, owner) = (gpu(), gpu().stream());
    let recorded = owner.record().unwrap();
    let context: old::CUcontext = gpu.context.as_raw().convert();
    let stream: old::CUstream = owner.as_raw().convert();
    let event: old::CUevent = recorded.as_raw().convert();
    let kernel: old::CUfunction = gpu.kernel("spin").as_raw().convert();
    // SAFETY: the owners outlive the borrowed handles.
    unsafe {
        let context = Context::borrow(context.convert()).unwrap();
        assert_eq!(context, gpu.context);
        Event::borrow(&context, event.convert()).unwrap().synchronize(PATIENCE).unwrap();
        let kernel = Kernel::borrow(&context, kernel.convert()).unwrap();
        assert_eq!(kernel.as_raw(), gpu.kernel("spin").as_raw());
        let stream = Stream::borrow(&context, stream.convert()).unwrap();
        assert_eq!(download(&owner, &holding(&stream, MemoryKind::Device, &[1, 2])), [1, 2]);
    }
}

#[cfg(not(feature = "cuda-driver-sys"))]
#[test]
fn handles_convert_to_the_crates_types_and_back() {
    curail_testing::skip("the cuda-driver-sys feature is off");
}
