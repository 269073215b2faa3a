//! The one table of entry points.

use core::ffi::{c_char, c_int, c_uchar, c_uint, c_ushort, c_void};

use super::constants::CUDA_ERROR_NOT_SUPPORTED;
use super::loader::Driver;
use super::types::*;

/// One function of the driver, as this crate declares it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct EntryPoint {
    /// The exported, versioned name.
    pub name: &'static str,
    /// The first driver that has it, as `cuDriverGetVersion` counts. `None` if every supported
    /// driver does.
    pub since: Option<i32>,
    /// The Rust type of each parameter, for the test against `cuda.h`. Not part of the API.
    #[doc(hidden)]
    pub parameters: &'static [&'static str],
}

macro_rules! entry_points {
    (
        required { $(fn $name:ident($($arg:ident: $type:ty),*);)* }
        optional { $($since:literal fn $newer:ident($($newer_arg:ident: $newer_type:ty),*);)* }
    ) => {
        /// Every function that [`Driver`] binds.
        pub const ENTRY_POINTS: &[EntryPoint] = &[
            $(EntryPoint {
                name: stringify!($name),
                since: None,
                parameters: &[$(stringify!($type)),*],
            },)*
            $(EntryPoint {
                name: stringify!($newer),
                since: Some($since),
                parameters: &[$(stringify!($newer_type)),*],
            },)*
        ];

        pub(super) struct Table {
            $($name: unsafe extern "system" fn($($type),*) -> CUresult,)*
            $($newer: Option<unsafe extern "system" fn($($newer_type),*) -> CUresult>,)*
        }

        impl Table {
            /// Fails with the name of the first required function that is missing.
            ///
            /// # Safety
            /// `library` must be a CUDA driver, and stay loaded while the table is in use.
            pub(super) unsafe fn resolve(
                library: &libloading::Library,
            ) -> Result<Self, &'static str> {
                // SAFETY: a versioned name keeps its signature in every driver.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name)).map_err(|_| stringify!($name))?,)*
                        $($newer: library.get(stringify!($newer)).ok().map(|symbol| *symbol),)*
                    })
                }
            }
        }

        impl Table {
            /// A compatibility layer may export functions that its version does not promise.
            pub(super) fn limit_to(&mut self, version: i32) {
                $(self.$newer = self.$newer.filter(|_| version >= $since);)*
            }
        }

        #[allow(clippy::too_many_arguments)]
        impl Driver {
            /// Whether this driver has the entry point called `name` in [`ENTRY_POINTS`].
            #[inline(always)] // With a literal name, the match folds to one load.
            pub fn has(&self, name: &str) -> bool {
                match name {
                    $(stringify!($newer) => self.table.$newer.is_some(),)*
                    $(stringify!($name))|* => true,
                    _ => false,
                }
            }

            $(
                #[doc = concat!("Calls `", stringify!($name), "`.\n\n# Safety\nAs `cuda.h` says.")]
                #[inline]
                pub unsafe fn $name(&self, $($arg: $type),*) -> CUresult {
                    // SAFETY: the caller keeps the driver's contract.
                    unsafe { (self.table.$name)($($arg),*) }
                }
            )*

            $(
                #[doc = concat!(
                    "Calls `", stringify!($newer), "`. A driver older than version ", $since,
                    " gives [`CUDA_ERROR_NOT_SUPPORTED`].\n\n# Safety\nAs `cuda.h` says."
                )]
                #[inline]
                pub unsafe fn $newer(&self, $($newer_arg: $newer_type),*) -> CUresult {
                    match self.table.$newer {
                        // SAFETY: the caller keeps the driver's contract.
                        Some(function) => unsafe { function($($newer_arg),*) },
                        None => CUDA_ERROR_NOT_SUPPORTED,
                    }
                }
            )*
        }
    };
}

entry_points! {
    required {
        fn cuInit(flags: c_uint);
        fn cuDriverGetVersion(version: *mut c_int);
        fn cuGetErrorName(error: CUresult, name: *mut *const c_char);
        fn cuGetErrorString(error: CUresult, text: *mut *const c_char);

        fn cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
        fn cuDeviceGetCount(count: *mut c_int);
        fn cuDeviceGetName(name: *mut c_char, length: c_int, device: CUdevice);
        fn cuDeviceGetAttribute(value: *mut c_int, attribute: c_uint, device: CUdevice);
        fn cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);

        fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
        fn cuDevicePrimaryCtxRelease(device: CUdevice);
        fn cuDevicePrimaryCtxReset(device: CUdevice);
        fn cuDevicePrimaryCtxSetFlags(device: CUdevice, flags: c_uint);
        fn cuDevicePrimaryCtxGetState(device: CUdevice, flags: *mut c_uint, active: *mut c_int);
        fn cuCtxCreate_v2(context: *mut CUcontext, flags: c_uint, device: CUdevice);
        fn cuCtxDestroy_v2(context: CUcontext);
        fn cuCtxPushCurrent_v2(context: CUcontext);
        fn cuCtxPopCurrent_v2(context: *mut CUcontext);
        fn cuCtxGetCurrent(context: *mut CUcontext);
        fn cuCtxSetCurrent(context: CUcontext);
        fn cuCtxGetDevice(device: *mut CUdevice);
        fn cuCtxGetFlags(flags: *mut c_uint);
        fn cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int);
        fn cuCtxSynchronize();

        fn cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int);
        fn cuStreamDestroy_v2(stream: CUstream);
        fn cuStreamQuery(stream: CUstream);
        fn cuStreamSynchronize(stream: CUstream);
        fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
        fn cuStreamGetCtx(stream: CUstream, context: *mut CUcontext);
        fn cuStreamGetFlags(stream: CUstream, flags: *mut c_uint);
        fn cuStreamGetPriority(stream: CUstream, priority: *mut c_int);
        fn cuStreamAttachMemAsync(stream: CUstream, address: CUdeviceptr, length: usize,
            flags: c_uint);
        fn cuLaunchHostFunc(stream: CUstream, function: CUhostFn, user: *mut c_void);

        fn cuEventCreate(event: *mut CUevent, flags: c_uint);
        fn cuEventDestroy_v2(event: CUevent);
        fn cuEventRecord(event: CUevent, stream: CUstream);
        fn cuEventQuery(event: CUevent);
        fn cuEventSynchronize(event: CUevent);
        fn cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent);

        fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
        fn cuMemAlloc_v2(address: *mut CUdeviceptr, size: usize);
        fn cuMemAllocManaged(address: *mut CUdeviceptr, size: usize, flags: c_uint);
        fn cuMemFree_v2(address: CUdeviceptr);
        fn cuMemHostAlloc(pointer: *mut *mut c_void, size: usize, flags: c_uint);
        fn cuMemFreeHost(pointer: *mut c_void);
        fn cuMemHostRegister_v2(pointer: *mut c_void, size: usize, flags: c_uint);
        fn cuMemHostUnregister(pointer: *mut c_void);
        fn cuMemHostGetDevicePointer_v2(address: *mut CUdeviceptr, pointer: *mut c_void,
            flags: c_uint);
        fn cuMemPrefetchAsync(address: CUdeviceptr, size: usize, device: CUdevice,
            stream: CUstream);
        fn cuMemAdvise(address: CUdeviceptr, size: usize, advice: c_uint, device: CUdevice);
        fn cuMemRangeGetAttribute(value: *mut c_void, value_size: usize, attribute: c_uint,
            address: CUdeviceptr, size: usize);
        fn cuPointerGetAttributes(count: c_uint, attributes: *mut c_uint, values: *mut *mut c_void,
            address: CUdeviceptr);

        fn cuMemcpyAsync(target: CUdeviceptr, source: CUdeviceptr, size: usize, stream: CUstream);
        fn cuMemcpyHtoDAsync_v2(target: CUdeviceptr, source: *const c_void, size: usize,
            stream: CUstream);
        fn cuMemcpyDtoHAsync_v2(target: *mut c_void, source: CUdeviceptr, size: usize,
            stream: CUstream);
        fn cuMemcpyPeerAsync(target: CUdeviceptr, target_context: CUcontext, source: CUdeviceptr,
            source_context: CUcontext, size: usize, stream: CUstream);
        fn cuMemcpy2DAsync_v2(copy: *const CUDA_MEMCPY2D, stream: CUstream);
        fn cuMemcpy3DPeerAsync(copy: *const CUDA_MEMCPY3D_PEER, stream: CUstream);
        fn cuMemsetD8Async(target: CUdeviceptr, value: c_uchar, count: usize, stream: CUstream);
        fn cuMemsetD16Async(target: CUdeviceptr, value: c_ushort, count: usize, stream: CUstream);
        fn cuMemsetD32Async(target: CUdeviceptr, value: c_uint, count: usize, stream: CUstream);

        fn cuModuleLoadDataEx(module: *mut CUmodule, image: *const c_void, count: c_uint,
            options: *mut c_uint, values: *mut *mut c_void);
        fn cuModuleUnload(module: CUmodule);
        fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
        fn cuFuncGetAttribute(value: *mut c_int, attribute: c_uint, function: CUfunction);
        fn cuFuncSetAttribute(function: CUfunction, attribute: c_uint, value: c_int);
        fn cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks: *mut c_int, function: CUfunction,
            block_size: c_int, shared_bytes: usize);
        fn cuLaunchKernel(function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
            block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_bytes: c_uint,
            stream: CUstream, parameters: *mut *mut c_void, extra: *mut *mut c_void);

        fn cuStreamBeginCapture_v2(stream: CUstream, mode: c_uint);
        fn cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph);
        fn cuStreamIsCapturing(stream: CUstream, status: *mut c_uint);
        fn cuThreadExchangeStreamCaptureMode(mode: *mut c_uint);
        fn cuGraphInstantiate(executable: *mut CUgraphExec, graph: CUgraph,
            failed_node: *mut CUgraphNode, log: *mut c_char, log_size: usize);
        fn cuGraphLaunch(executable: CUgraphExec, stream: CUstream);
        fn cuGraphDestroy(graph: CUgraph);
        fn cuGraphExecDestroy(executable: CUgraphExec);
    }
    optional {
        11000 fn cuDevicePrimaryCtxRelease_v2(device: CUdevice);
        11000 fn cuDevicePrimaryCtxReset_v2(device: CUdevice);
        11000 fn cuDevicePrimaryCtxSetFlags_v2(device: CUdevice, flags: c_uint);
        11010 fn cuGraphUpload(executable: CUgraphExec, stream: CUstream);
        11020 fn cuMemPoolCreate(pool: *mut CUmemoryPool, properties: *const CUmemPoolProps);
        11020 fn cuMemPoolDestroy(pool: CUmemoryPool);
        11020 fn cuMemPoolSetAttribute(pool: CUmemoryPool, attribute: c_uint, value: *mut c_void);
        11020 fn cuMemPoolTrimTo(pool: CUmemoryPool, keep: usize);
        11020 fn cuMemAllocFromPoolAsync(address: *mut CUdeviceptr, size: usize,
            pool: CUmemoryPool, stream: CUstream);
        11020 fn cuMemFreeAsync(address: CUdeviceptr, stream: CUstream);
        11040 fn cuGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph,
            flags: u64);
        11060 fn cuLaunchKernelEx(config: *const CUlaunchConfig, function: CUfunction,
            parameters: *mut *mut c_void, extra: *mut *mut c_void);
        11070 fn cuModuleGetLoadingMode(mode: *mut c_uint);
        12000 fn cuCtxGetId(context: CUcontext, id: *mut u64);
        12000 fn cuKernelGetFunction(function: *mut CUfunction, kernel: CUkernel);
        12040 fn cuFuncGetParamInfo(function: CUfunction, index: usize, offset: *mut usize,
            size: *mut usize);
        12040 fn cuFuncLoad(function: CUfunction);
        12050 fn cuStreamGetCtx_v2(stream: CUstream, context: *mut CUcontext,
            green: *mut CUgreenCtx);
        12080 fn cuEventElapsedTime_v2(milliseconds: *mut f32, start: CUevent, end: CUevent);
        13000 fn cuMemcpyBatchAsync_v2(targets: *mut CUdeviceptr, sources: *mut CUdeviceptr,
            sizes: *mut usize, count: usize, attributes: *mut CUmemcpyAttributes,
            first_of_attribute: *mut usize, attribute_count: usize, stream: CUstream);
    }
}
