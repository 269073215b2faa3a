//! curail's own kernels for copies and fills, from `kernels/builtin.cu`.

use std::sync::Arc;

use super::kernel::FunctionHandle;
use super::module::LoadedModule;
use crate::base::error::Result;
use crate::driver::context::{ContextCore, Entered};
use crate::driver::sys::{CUdeviceptr, CUstream};
use crate::memory::place::{Endpoint, Extent};

const BLOCK: u32 = 256;
const WARP: u32 = 32;
/// Enough blocks for each multiprocessor to hide the link's latency.
const BLOCKS_PER_MULTIPROCESSOR: u32 = 8;
/// This many threads keep the link busy, and leave most of the GPU to the kernels beside them.
const THREADS_FOR_THE_LINK: usize = 64 * BLOCK as usize;

/// One entry in the table of `curail_copy_items`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct CopyItem {
    pub(crate) target: CUdeviceptr,
    pub(crate) source: CUdeviceptr,
    pub(crate) size: u64,
}

impl CopyItem {
    /// One warp copies an item, so larger copies are split.
    pub(crate) const LARGEST: usize = 4 << 10;
}

pub(crate) struct CopyKernels {
    _module: LoadedModule,
    copy_rows: FunctionHandle,
    copy_items: FunctionHandle,
    fill: FunctionHandle,
}

impl CopyKernels {
    pub(crate) fn load(core: &Arc<ContextCore>) -> Result<Self> {
        let module = LoadedModule::load(core, include_bytes!("../../kernels/builtin.ptx"))?;
        let copy_rows = module.function("curail_copy_rows")?;
        let copy_items = module.function("curail_copy_items")?;
        let fill = module.function("curail_fill")?;
        Ok(Self { _module: module, copy_rows, copy_items, fill })
    }

    /// # Safety
    /// Both ends must be live memory of this shape that the context's kernels reach.
    pub(crate) unsafe fn copy_rows(
        &self,
        gpu: &Entered,
        stream: CUstream,
        target: Endpoint,
        source: Endpoint,
        shape: Extent,
    ) -> Result<()> {
        let values = [
            target.address,
            target.pitch as u64,
            source.address,
            source.pitch as u64,
            shape.width as u64,
            shape.rows as u64,
            shape.slices as u64,
            target.slice_pitch as u64,
            source.slice_pitch as u64,
        ];
        let mut threads = shape.bytes().div_ceil(64);
        if target.is_on_host() != source.is_on_host() {
            threads = threads.min(THREADS_FOR_THE_LINK);
        }
        // SAFETY: the caller's promise.
        unsafe { launch(gpu, stream, self.copy_rows, threads, values) }
    }

    /// Repeats `value`, whose size must divide 16.
    ///
    /// # Safety
    /// `size` bytes at `target` must be live memory that the context's kernels reach.
    pub(crate) unsafe fn fill(
        &self,
        gpu: &Entered,
        stream: CUstream,
        target: CUdeviceptr,
        size: usize,
        value: &[u8],
    ) -> Result<()> {
        let mut pattern: [u8; 16] = std::array::from_fn(|index| value[index % value.len()]);
        pattern.rotate_right(target as usize % 16);
        let [low, high] = bytemuck::cast(pattern);
        // SAFETY: the caller's promise.
        unsafe {
            launch(gpu, stream, self.fill, size.div_ceil(64), [target, size as u64, low, high])
        }
    }

    /// # Safety
    /// `table` must hold `count` items until the kernel is done, each between such memory.
    pub(crate) unsafe fn copy_items(
        &self,
        gpu: &Entered,
        stream: CUstream,
        table: CUdeviceptr,
        count: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise. The count is a `u32`, whose bytes come first in a `u64`.
        unsafe {
            launch(
                gpu,
                stream,
                self.copy_items,
                count * WARP as usize,
                [table, (count as u64).to_le()],
            )
        }
    }
}

/// # Safety
/// `values` must be valid arguments of `function`, which strides over any grid.
unsafe fn launch<const N: usize>(
    gpu: &Entered,
    stream: CUstream,
    function: FunctionHandle,
    threads: usize,
    mut values: [u64; N],
) -> Result<()> {
    let most = gpu.core.info.multiprocessors * BLOCKS_PER_MULTIPROCESSOR;
    let blocks = threads.div_ceil(BLOCK as usize).clamp(1, most as usize) as u32;
    let mut arguments = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
    let (arguments, extra) = (arguments.as_mut_ptr(), std::ptr::null_mut());
    // SAFETY: the caller's promise; the driver copies the arguments.
    gpu.check(unsafe {
        gpu.cuLaunchKernel(function.0, blocks, 1, 1, BLOCK, 1, 1, 0, stream, arguments, extra)
    })
}
