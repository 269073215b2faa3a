//! A context's table on the device, in which kernels mark their accesses, and the kernel that empties it.

use std::ops::Range;

use curail_sys::*;

use super::pages::{KERNEL_NUMBERS, PAGE_WORDS};
use super::patching::without_patches;
use super::ring::Ring;
use crate::model::streams::{Context, attribute};
use crate::own_kernel::OwnKernel;
use crate::process::{ask, in_context};

const PTX: &str = include_str!("../../device/collect.ptx");
/// The size of `Table` in `device/table.cuh`, and of a page with its key.
const HEADER_SIZE: usize = 32 + (8 << 16) + 16 * KERNEL_NUMBERS as usize;
const PAGE_SIZE: usize = 8 + 8 * PAGE_WORDS;
/// The table takes this fraction of the GPU's memory. That is room for a kernel that reads and writes
/// three quarters of it.
const SHARE: usize = 128;
/// A block of one warp fits on a multiprocessor beside most of the program's kernels.
const THREADS: u32 = 32;
const BLOCKS_PER_MULTIPROCESSOR: u32 = 32;
/// One kernel can collect this many ranges of numbers.
pub const MOST_RANGES: usize = 32;

pub struct Table {
    /// It can hold the recordings of launches that together read and write this many bytes, with room to spare.
    pub room: u64,
    address: u64,
    ring: u64,
    collector: OwnKernel,
    blocks: u32,
}

impl Table {
    /// To load a kernel may wait for those that run, so this is for before a context's first work.
    ///
    /// # Safety
    /// The context must be live, and the ring must outlive it.
    pub unsafe fn new(context: &Context, ring: &mut Ring) -> Option<Self> {
        let load = || OwnKernel::load(PTX, [c"curail_collect"]);
        let (start, size) = (ring.memory.as_mut_ptr().cast(), ring.memory.len());
        // SAFETY: the caller's promise, and the pointer is to a live local.
        let register = |driver: &Driver| unsafe {
            ask(|()| driver.cuMemHostRegister_v2(start, size, CU_MEMHOSTREGISTER_DEVICEMAP))?;
            ask(|address| driver.cuMemHostGetDevicePointer_v2(address, start, 0))
        };
        let multiprocessors = attribute(context.device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
        let blocks = BLOCKS_PER_MULTIPROCESSOR * multiprocessors as u32;
        let make = |driver: &Driver| {
            let [collector] = without_patches(load)?;
            // SAFETY: the pointer is to a live local.
            let total = ask(|total| unsafe { driver.cuDeviceTotalMem_v2(total, context.device) })?;
            let parts = register(driver).and_then(|ring| Some((ring, allocate(driver, total)?)));
            if parts.is_none() {
                // SAFETY: no kernel has been given the ring.
                unsafe { driver.cuMemHostUnregister(start) };
            }
            let room = total as u64 / 2;
            parts.map(|(ring, address)| Self { room, address, ring, collector, blocks })
        };
        // SAFETY: the caller's promise.
        unsafe { in_context(context.handle(), make) }?
    }

    /// What the patches need to mark a launch whose kernels have these `numbers`. Their count must be a
    /// power of two, and the first a multiple of it. `Launch` in `device/patch.cu` takes this apart.
    pub fn data_for(&self, numbers: &Range<u32>) -> u64 {
        u64::from(numbers.len().ilog2()) << 56 | self.address | u64::from(numbers.start)
    }

    /// Queues one kernel that sends the pages of the kernels in up to [`MOST_RANGES`] ranges of numbers.
    /// Says whether that has worked.
    ///
    /// # Safety
    /// The table's context must be current, and the stream live and of that context.
    pub unsafe fn collect(&self, ranges: &[Range<u32>], stream: CUstream) -> bool {
        let mut values = [0; 2 + MOST_RANGES];
        values[..2].copy_from_slice(&[self.address, self.ring]);
        for (index, numbers) in ranges.iter().enumerate() {
            values[2 + index] = (numbers.len() as u64) << 32 | u64::from(numbers.start);
        }
        let shape = [self.blocks, ranges.len() as u32, THREADS];
        // SAFETY: the caller's promise, and the kernel takes these parameters.
        unsafe { self.collector.launch(shape, stream, values) == CUDA_SUCCESS }
    }
}

/// An empty table in the current context, whose GPU has `total` bytes of memory. Its address leaves the low
/// bits free for a kernel's number.
fn allocate(driver: &Driver, total: usize) -> Option<u64> {
    // The kernel that collects takes the pages a warp at a time.
    let pages = (total / SHARE / PAGE_SIZE).next_multiple_of(32);
    let size = HEADER_SIZE + pages * PAGE_SIZE;
    // SAFETY: the pointers are to live locals, and the fills stay within the new memory. The stream is
    // our own, so no work of the program's is waited for.
    unsafe {
        let start = ask(|start| driver.cuMemAlloc_v2(start, size + KERNEL_NUMBERS as usize))?;
        let address = start.next_multiple_of(KERNEL_NUMBERS.into());
        let stream = ask(|stream| driver.cuStreamCreate(stream, CU_STREAM_NON_BLOCKING))?;
        let results = [
            driver.cuMemsetD8Async(address, 0, size, stream),
            driver.cuMemsetD32Async(address, pages as u32, 1, stream),
            driver.cuStreamSynchronize(stream),
            driver.cuStreamDestroy_v2(stream),
        ];
        (results == [CUDA_SUCCESS; 4]).then_some(address)
    }
}
