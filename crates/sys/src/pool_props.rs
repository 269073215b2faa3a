//! The one structure that is not generated.

use core::ffi::{c_uchar, c_uint, c_void};

use crate::{CUmemLocation, CUmemPoolProps_v1};

/// The properties of a stream-ordered pool, as CUDA 11.2 declared them.
///
/// Later headers carve more fields out of `reserved`. To set those, fill in a [`CUmemPoolProps_v1`]
/// and convert it.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct CUmemPoolProps {
    pub allocType: c_uint,
    pub handleTypes: c_uint,
    pub location: CUmemLocation,
    pub win32SecurityAttributes: *mut c_void,
    pub reserved: [c_uchar; 64],
}

impl From<CUmemPoolProps_v1> for CUmemPoolProps {
    fn from(properties: CUmemPoolProps_v1) -> Self {
        // SAFETY: the two differ only in how they divide the last 64 bytes, which have no padding.
        unsafe { core::mem::transmute(properties) }
    }
}

impl Default for CUmemPoolProps {
    fn default() -> Self {
        CUmemPoolProps_v1::default().into()
    }
}
