//! The driver calls on managed memory that need no stream of the user's.

use std::sync::Arc;

use crate::base::error::Result;
use crate::driver::context::{ContextCore, Entered};
use crate::driver::device::Device;
use crate::driver::stream::{RawStream, StreamShape};
use crate::driver::sys;
use crate::driver::sys::{CUdevice, CUdeviceptr};

/// Attaches managed memory to every stream, which is how the driver makes it.
///
/// # Safety
/// `address` must be a live managed allocation that no work is using.
pub(crate) unsafe fn attach_globally(core: &Arc<ContextCore>, address: CUdeviceptr) -> Result<()> {
    let gpu = core.enter()?;
    let idle = RawStream::new(core, StreamShape::default())?;
    // SAFETY: the stream is ours, and the address is that of a live managed allocation.
    gpu.check(unsafe {
        gpu.cuStreamAttachMemAsync(idle.handle.0, address, 0, sys::CU_MEM_ATTACH_GLOBAL)
    })?;
    // SAFETY: as above.
    gpu.check(unsafe { gpu.cuStreamSynchronize(idle.handle.0) })
}

/// Whether all of these managed bytes have been advised to stay on the host, by anyone.
pub(crate) fn prefers_host(gpu: &Entered, address: CUdeviceptr, size: usize) -> bool {
    let (mut location, attribute): (CUdevice, _) =
        (0, sys::CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION);
    let value = (&raw mut location).cast();
    gpu.core.info.concurrent_managed_access
        // SAFETY: the attribute is one integer, and the driver only looks the bytes up.
        && unsafe { gpu.cuMemRangeGetAttribute(value, 4, attribute, address, size) } == sys::CUDA_SUCCESS
        && location == sys::CU_DEVICE_CPU
}

/// Takes back the advice and attachments that an earlier buffer has left on a block. To free the
/// block instead would have to wait for a quiet device.
///
/// # Safety
/// `address` must be a live managed allocation that no work is using.
pub(crate) unsafe fn undo_advice(
    core: &Arc<ContextCore>,
    address: CUdeviceptr,
    size: usize,
) -> Result<()> {
    let gpu = core.enter()?;
    // SAFETY: the bytes are of a live managed allocation.
    let advise = |advice, at| gpu.check(unsafe { gpu.cuMemAdvise(address, size, advice, at) });
    advise(sys::CU_MEM_ADVISE_UNSET_READ_MOSTLY, sys::CU_DEVICE_CPU)?;
    advise(sys::CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION, sys::CU_DEVICE_CPU)?;
    advise(sys::CU_MEM_ADVISE_UNSET_ACCESSED_BY, sys::CU_DEVICE_CPU)?;
    for ordinal in 0..Device::count()? {
        let device = Device::get(ordinal)?;
        if device.attribute(sys::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)? != 0 {
            advise(sys::CU_MEM_ADVISE_UNSET_ACCESSED_BY, device.as_raw())?;
        }
    }
    // SAFETY: the caller's promise.
    unsafe { attach_globally(core, address) }
}
