//! Launches, and the questions that can be asked about a kernel.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

use crate::entry::*;
use crate::registry::function;

/// How deep `<<<>>>` may nest, as it does when an argument of one launch makes another.
const DEEPEST: usize = 16;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Dim3(pub u32, pub u32, pub u32);

type Configuration = (Dim3, Dim3, usize, CUstream);
type Arguments = *mut *mut c_void;

/// `cudaLaunchConfig_t`.
#[repr(C)]
struct Config {
    grid: Dim3,
    block: Dim3,
    shared_bytes: usize,
    stream: CUstream,
    attributes: *mut CUlaunchAttribute,
    count: u32,
}

impl Config {
    fn convert(&self) -> Result<CUlaunchConfig> {
        let Dim3(gridDimX, gridDimY, gridDimZ) = self.grid;
        let Dim3(blockDimX, blockDimY, blockDimZ) = self.block;
        Ok(CUlaunchConfig {
            gridDimX,
            gridDimY,
            gridDimZ,
            blockDimX,
            blockDimY,
            blockDimZ,
            sharedMemBytes: narrow(self.shared_bytes)?,
            hStream: self.stream,
            attrs: self.attributes,
            numAttrs: self.count,
        })
    }
}

thread_local! {
    // These have no destructors, so that a launch still works while the process exits.
    static CONFIGURATIONS: [Cell<Option<Configuration>>; DEEPEST] = const { [const { Cell::new(None) }; DEEPEST] };
}

fn narrow(shared_bytes: usize) -> Result<u32> {
    shared_bytes.try_into().or(Err(CUDA_ERROR_INVALID_VALUE))
}

/// Before CUDA 13, a grid or a block that no device takes has an error of its own.
fn blame_shape(code: CUresult, Dim3(gx, gy, gz): Dim3, Dim3(x, y, z): Dim3) -> CUresult {
    let is_impossible = [gx, gy, gz, x, y, z].contains(&0)
        || gy.max(gz) > 65535
        || z > 64
        || u64::from(x) * u64::from(y) > 1024 / u64::from(z.max(1));
    if code == CUDA_ERROR_INVALID_VALUE && is_impossible && major_version() < 13 {
        INVALID_CONFIGURATION
    } else {
        code
    }
}

unsafe fn launch(
    kernel: *const c_void,
    (grid, block, shared_bytes, stream): Configuration,
    arguments: Arguments,
) -> Result {
    let (Dim3(gx, gy, gz), Dim3(x, y, z)) = (grid, block);
    // SAFETY: the program gives a value for each parameter.
    unsafe {
        cu::cuLaunchKernel(
            function(kernel)?,
            gx,
            gy,
            gz,
            x,
            y,
            z,
            narrow(shared_bytes)?,
            stream,
            arguments,
            null_mut(),
        )
    }
    .map_err(|code| blame_shape(code, grid, block))
}

exports! {
    fn __cudaPushCallConfiguration(grid: Dim3, block: Dim3, shared_bytes: usize, stream: CUstream) {
        CONFIGURATIONS.with(|stack| {
            let free = stack.iter().find(|slot| slot.get().is_none()).ok_or(INVALID_CONFIGURATION)?;
            free.set(Some((grid, block, shared_bytes, stream)));
            Ok(())
        })
    }

    fn __cudaPopCallConfiguration(grid: Out<Dim3>, block: Out<Dim3>, shared_bytes: Out<usize>, stream: Out<CUstream>) {
        let top = CONFIGURATIONS.with(|stack| stack.iter().rev().find_map(Cell::take)).ok_or(MISSING_CONFIGURATION)?;
        put(grid, top.0).and(put(block, top.1)).and(put(shared_bytes, top.2)).and(put(stream, top.3))
    }

    // nvcc's code only hands the result back to `__cudaLaunchKernel`.
    fn __cudaGetKernel(kernel: Out<*const c_void>, host: *const c_void) { put(kernel, host) }
}

exports! { in_context:
    fn cudaLaunchKernel | cudaLaunchKernel_ptsz | __cudaLaunchKernel | __cudaLaunchKernel_ptsz(
        kernel: *const c_void, grid: Dim3, block: Dim3, arguments: Arguments, shared_bytes: usize, stream: CUstream
    ) {
        launch(kernel, (grid, block, shared_bytes, stream), arguments)
    }

    fn cudaLaunchCooperativeKernel | cudaLaunchCooperativeKernel_ptsz(
        kernel: *const c_void, grid: Dim3, block: Dim3, arguments: Arguments, shared_bytes: usize, stream: CUstream
    ) {
        let (Dim3(gx, gy, gz), Dim3(x, y, z)) = (grid, block);
        cu::cuLaunchCooperativeKernel(function(kernel)?, gx, gy, gz, x, y, z, narrow(shared_bytes)?, stream, arguments)
    }

    fn cudaLaunchKernelExC | cudaLaunchKernelExC_ptsz(config: Option<&Config>, kernel: *const c_void, arguments: Arguments) {
        let config = given(config)?;
        cu::cuLaunchKernelEx(&config.convert()?, function(kernel)?, arguments, null_mut()).map_err(|code| blame_shape(code, config.grid, config.block))
    }

    fn cudaOccupancyMaxActiveClusters(clusters: *mut c_int, kernel: *const c_void, config: Option<&Config>) {
        cu::cuOccupancyMaxActiveClusters(clusters, function(kernel)?, &given(config)?.convert()?)
    }

    fn cudaFuncGetName(name: *mut *const c_char, kernel: *const c_void) { cu::cuFuncGetName(name, function(kernel)?) }
    // The simulator has no banks to configure.
    fn cudaFuncSetSharedMemConfig(kernel: *const c_void) { function(kernel).map(drop) }

    // `cudaFuncAttributes` has three sizes, and then integers. CUDA 12 added six, for clusters.
    fn cudaFuncGetAttributes(out: *mut usize, kernel: *const c_void) {
        valid(!out.is_null())?;
        let function = function(kernel)?;
        let attribute = |which| get(|value| cu::cuFuncGetAttribute(value, which, function));
        for (index, which) in (CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES..=CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES).enumerate() {
            out.add(index).write(attribute(which)? as usize);
        }
        let older = [CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK].into_iter().chain(CU_FUNC_ATTRIBUTE_NUM_REGS..=CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT);
        let newer = (CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET..=CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH)
            .chain([CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED]);
        for (index, which) in older.chain(newer.take(if major_version() >= 12 { usize::MAX } else { 0 })).enumerate() {
            out.add(3).cast::<c_int>().add(index).write(attribute(which)?);
        }
        Ok(())
    }

    fn cudaFuncSetAttribute(kernel: *const c_void, attribute: u32, value: c_int) { cu::cuFuncSetAttribute(function(kernel)?, attribute, value) }
    fn cudaFuncSetCacheConfig(kernel: *const c_void, preference: u32) { cu::cuFuncSetCacheConfig(function(kernel)?, preference) }

    // The flags are about caches, which the simulator does not have.
    fn cudaOccupancyMaxActiveBlocksPerMultiprocessor | cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
        blocks: *mut c_int, kernel: *const c_void, threads: c_int, shared_bytes: usize
    ) {
        cu::cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function(kernel)?, threads, shared_bytes)
    }
}
