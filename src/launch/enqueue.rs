//! The driver's part of a launch.

use std::ffi::c_void;

use super::LaunchConfig;
use crate::context::{Core, Entered};
use crate::error::{Error, ErrorKind, Result};
use crate::hint::likely;
use crate::sync::Mutex;
use crate::sys::{self, CUfunction, CUlaunchConfig, CUstream};

/// The same on every device that CUDA 10.2 and later support.
const LARGEST_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
const LARGEST_BLOCK: [u32; 3] = [1024, 1024, 64];

impl LaunchConfig {
    #[cold]
    fn misshapen(self, error: Error) -> Error {
        let Self { grid: [gx, gy, gz], block: [bx, by, bz], shared_bytes } = self;
        if error.kind() != ErrorKind::InvalidArgument
            || error.driver_code() == Some(sys::CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES)
        {
            return error;
        }
        let detail = format!(
            "a grid of {gx}x{gy}x{gz} blocks of {bx}x{by}x{bz} threads with {shared_bytes} shared \
             bytes is empty, or more than the device or the kernel allows"
        );
        error.because(ErrorKind::InvalidArgument, detail)
    }
}

/// # Safety
/// The function and the stream must be live and of `core`, which must be current. `parameters` must
/// point to valid arguments of the function.
#[inline(always)]
pub(super) unsafe fn enqueue(
    core: &Core,
    function: CUfunction,
    config: impl Fn() -> LaunchConfig,
    stream: CUstream,
    parameters: *mut *mut c_void,
) -> Result<()> {
    let misshapen = |error| config().misshapen(error);
    if config().shared_bytes > 0 {
        allow_shared_bytes(core, function, config().shared_bytes).map_err(misshapen)?;
    }
    let LaunchConfig { grid: [gx, gy, gz], block: [bx, by, bz], shared_bytes: shared } = config();
    let (driver, extra) = (core.driver, std::ptr::null_mut());
    // With no attributes the two calls do the same, and the newer takes the driver less time.
    let result = if likely(driver.has("cuLaunchKernelEx")) {
        let config = CUlaunchConfig {
            gridDimX: gx,
            gridDimY: gy,
            gridDimZ: gz,
            blockDimX: bx,
            blockDimY: by,
            blockDimZ: bz,
            sharedMemBytes: shared,
            hStream: stream,
            ..CUlaunchConfig::default()
        };
        // SAFETY: the caller's promise.
        unsafe { driver.cuLaunchKernelEx(&config, function, parameters, extra) }
    } else {
        // SAFETY: the caller's promise.
        unsafe {
            driver
                .cuLaunchKernel(function, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra)
        }
    };
    core.check(result).map_err(misshapen)
}

/// A launch that the driver refuses breaks its capture, so there the shape is checked first.
#[cold]
pub(super) fn check_shape(gpu: &Entered, function: CUfunction, config: LaunchConfig) -> Result<()> {
    let within =
        |sides: [u32; 3], most: [u32; 3]| (0..3).all(|i| (1..=most[i]).contains(&sides[i]));
    let most_threads = attribute(gpu, function, sys::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?;
    let fits = within(config.grid, LARGEST_GRID)
        && within(config.block, LARGEST_BLOCK)
        && config.block.iter().product::<u32>() <= most_threads as u32;
    if fits { Ok(()) } else { Err(config.misshapen(Error::invalid(""))) }
}

fn attribute(gpu: &Entered, function: CUfunction, which: u32) -> Result<i32> {
    let mut value = 0;
    // SAFETY: the function is live, and the pointer is to a live local.
    gpu.check(unsafe { gpu.cuFuncGetAttribute(&mut value, which, function) }).map(|()| value)
}

/// Beyond 48 KiB, less the kernel's static share, dynamic shared memory must be asked for.
#[cold]
fn allow_shared_bytes(core: &Core, function: CUfunction, shared_bytes: u32) -> Result<()> {
    /// Without it, a thread could lower the limit that another has just raised for its launch.
    static RAISING: Mutex<()> = Mutex::new(());

    let limit = sys::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    let (gpu, wanted) = (&core.enter()?, i32::try_from(shared_bytes).unwrap_or(i32::MAX));
    let is_allowed = || attribute(gpu, function, limit).map(|allowed| wanted <= allowed);
    if !is_allowed()? {
        let _raising = RAISING.lock();
        if !is_allowed()? {
            // SAFETY: the function is live.
            gpu.check(unsafe { gpu.cuFuncSetAttribute(function, limit, wanted) })?;
        }
    }
    Ok(())
}
