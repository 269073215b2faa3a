//! The shape of a launch, and the driver calls that take one.

use std::ffi::c_void;

use crate::base::error::{Error, ErrorKind, Result};
use crate::base::sync::Mutex;
use crate::driver::context::{ContextCore, Entered};
use crate::driver::sys;
use crate::driver::sys::{CUfunction, CUlaunchConfig, CUstream, FunctionId};

/// The same on every device that CUDA 10.2 and later support.
const LARGEST_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
const LARGEST_BLOCK: [u32; 3] = [1024, 1024, 64];

/// The shape of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct LaunchConfig {
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    pub(crate) shared_bytes: u32,
}

impl LaunchConfig {
    /// A grid of this many blocks, each of this many threads.
    pub fn new(grid: [u32; 3], block: [u32; 3]) -> Self {
        Self { grid, block, shared_bytes: 0 }
    }

    /// A row of blocks of 256, with a thread for each of `threads` items as far as a grid goes.
    pub fn linear(threads: usize) -> Self {
        Self::new([threads.div_ceil(256).clamp(1, i32::MAX as usize) as u32, 1, 1], [256, 1, 1])
    }

    /// Gives each block this much dynamic shared memory.
    pub fn shared_bytes(self, shared_bytes: u32) -> Self {
        Self { shared_bytes, ..self }
    }

    /// Says what is wrong, if `error` may be about the shape.
    #[cold]
    fn blame_shape(self, error: Error) -> Error {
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
pub(super) unsafe fn enqueue_launch(
    core: &ContextCore,
    function: CUfunction,
    config: LaunchConfig,
    stream: CUstream,
    parameters: *mut *mut c_void,
) -> Result<()> {
    let blame_shape = |error| config.blame_shape(error);
    if config.shared_bytes > 0 {
        // SAFETY: the caller's promise.
        unsafe { allow_shared_bytes(core, function, config.shared_bytes) }.map_err(blame_shape)?;
    }
    let LaunchConfig { grid: [gx, gy, gz], block: [bx, by, bz], shared_bytes: shared } = config;
    let (driver, extra) = (core.driver, std::ptr::null_mut());
    // With no attributes the two calls do the same, and the newer takes the driver less time.
    let result = if driver.supports(FunctionId::cuLaunchKernelEx) {
        let config = CUlaunchConfig {
            gridDimX: gx,
            gridDimY: gy,
            gridDimZ: gz,
            blockDimX: bx,
            blockDimY: by,
            blockDimZ: bz,
            sharedMemBytes: shared,
            hStream: stream,
            attrs: std::ptr::null_mut(),
            numAttrs: 0,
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
    core.check(result).map_err(blame_shape)
}

/// A launch that the driver refuses breaks its capture, so there the shape is checked first.
///
/// # Safety
/// The function must be live.
#[cold]
pub(super) unsafe fn check_shape(
    gpu: &Entered,
    function: CUfunction,
    config: LaunchConfig,
) -> Result<()> {
    let within =
        |sides: [u32; 3], most: [u32; 3]| (0..3).all(|i| (1..=most[i]).contains(&sides[i]));
    // SAFETY: the caller's promise.
    let most_threads =
        unsafe { attribute(gpu, function, sys::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) }?;
    let fits = within(config.grid, LARGEST_GRID)
        && within(config.block, LARGEST_BLOCK)
        && config.block.iter().product::<u32>() <= most_threads as u32;
    if fits { Ok(()) } else { Err(config.blame_shape(Error::invalid(""))) }
}

/// # Safety
/// The function must be live.
unsafe fn attribute(gpu: &Entered, function: CUfunction, which: u32) -> Result<i32> {
    let mut value = 0;
    // SAFETY: the caller's promise, and the pointer is to a live local.
    gpu.check(unsafe { gpu.cuFuncGetAttribute(&mut value, which, function) }).map(|()| value)
}

/// Beyond 48 KiB, less the kernel's static share, dynamic shared memory must be asked for.
///
/// # Safety
/// The function must be live.
#[cold]
unsafe fn allow_shared_bytes(
    core: &ContextCore,
    function: CUfunction,
    shared_bytes: u32,
) -> Result<()> {
    /// Without it, a thread could lower the limit that another has just raised for its launch.
    static RAISING: Mutex<()> = Mutex::new(());

    let limit = sys::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    let (gpu, wanted) = (&core.enter()?, i32::try_from(shared_bytes).unwrap_or(i32::MAX));
    // SAFETY: the caller's promise.
    let is_allowed = || unsafe { attribute(gpu, function, limit) }.map(|allowed| wanted <= allowed);
    if !is_allowed()? {
        let _raising = RAISING.lock();
        if !is_allowed()? {
            // SAFETY: the caller's promise.
            gpu.check(unsafe { gpu.cuFuncSetAttribute(function, limit, wanted) })?;
        }
    }
    Ok(())
}
