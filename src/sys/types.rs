//! Handles and structures of the driver API.

use core::ffi::{c_int, c_uchar, c_uint, c_void};

/// A driver status: [`CUDA_SUCCESS`](super::CUDA_SUCCESS) or an error code.
pub type CUresult = c_uint;
/// A device handle.
pub type CUdevice = c_int;
/// An address in the unified address space.
pub type CUdeviceptr = u64;
/// A function that a stream calls on the host.
pub type CUhostFn = Option<unsafe extern "C" fn(userData: *mut c_void)>;

macro_rules! handles {
    ($($handle:ident => $target:ident, $what:literal;)*) => {$(
        #[doc = concat!("What a [`", stringify!($handle), "`] points to.")]
        #[repr(C)]
        pub struct $target {
            _opaque: [u8; 0],
        }
        #[doc = concat!("The driver's handle to ", $what, ".")]
        pub type $handle = *mut $target;
    )*};
}

handles! {
    CUcontext => CUctx_st, "a context";
    CUstream => CUstream_st, "a stream";
    CUevent => CUevent_st, "an event";
    CUmodule => CUmod_st, "a module";
    CUfunction => CUfunc_st, "a kernel";
    CUkernel => CUkern_st, "a kernel of a library, which is of no context";
    CUgreenCtx => CUgreenCtx_st, "a green context";
    CUarray => CUarray_st, "an array";
    CUgraph => CUgraph_st, "a graph";
    CUgraphNode => CUgraphNode_st, "a node of a graph";
    CUgraphExec => CUgraphExec_st, "an instantiated graph";
    CUmemoryPool => CUmemPoolHandle_st, "a stream-ordered memory pool";
}

/// The two ends and the extent of a 2D copy.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct CUDA_MEMCPY2D {
    pub srcXInBytes: usize,
    pub srcY: usize,
    pub srcMemoryType: c_uint,
    pub srcHost: *const c_void,
    pub srcDevice: CUdeviceptr,
    pub srcArray: CUarray,
    pub srcPitch: usize,
    pub dstXInBytes: usize,
    pub dstY: usize,
    pub dstMemoryType: c_uint,
    pub dstHost: *mut c_void,
    pub dstDevice: CUdeviceptr,
    pub dstArray: CUarray,
    pub dstPitch: usize,
    pub WidthInBytes: usize,
    pub Height: usize,
}

/// The two ends, their contexts and the extent of a 3D copy.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct CUDA_MEMCPY3D_PEER {
    pub srcXInBytes: usize,
    pub srcY: usize,
    pub srcZ: usize,
    pub srcLOD: usize,
    pub srcMemoryType: c_uint,
    pub srcHost: *const c_void,
    pub srcDevice: CUdeviceptr,
    pub srcArray: CUarray,
    pub srcContext: CUcontext,
    pub srcPitch: usize,
    pub srcHeight: usize,
    pub dstXInBytes: usize,
    pub dstY: usize,
    pub dstZ: usize,
    pub dstLOD: usize,
    pub dstMemoryType: c_uint,
    pub dstHost: *mut c_void,
    pub dstDevice: CUdeviceptr,
    pub dstArray: CUarray,
    pub dstContext: CUcontext,
    pub dstPitch: usize,
    pub dstHeight: usize,
    pub WidthInBytes: usize,
    pub Height: usize,
    pub Depth: usize,
}

/// The shape and the stream of a launch.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct CUlaunchConfig {
    pub gridDimX: c_uint,
    pub gridDimY: c_uint,
    pub gridDimZ: c_uint,
    pub blockDimX: c_uint,
    pub blockDimY: c_uint,
    pub blockDimZ: c_uint,
    pub sharedMemBytes: c_uint,
    pub hStream: CUstream,
    /// An array of `CUlaunchAttribute`, which this crate does not declare.
    pub attrs: *mut c_void,
    pub numAttrs: c_uint,
}

/// A place where memory can reside.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct CUmemLocation {
    pub r#type: c_uint,
    pub id: c_int,
}

/// The properties of a stream-ordered pool.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct CUmemPoolProps {
    pub allocType: c_uint,
    pub handleTypes: c_uint,
    pub location: CUmemLocation,
    pub win32SecurityAttributes: *mut c_void,
    /// Newer drivers carve fields out of these bytes; zero is the default of each.
    pub reserved: [c_uchar; 64],
}

/// How the copies of a batch may read their sources.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct CUmemcpyAttributes {
    pub srcAccessOrder: c_uint,
    pub srcLocHint: CUmemLocation,
    pub dstLocHint: CUmemLocation,
    pub flags: c_uint,
}
