//! Kernel launches and occupancy.

use std::ffi::c_void;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use crate::clock::Demand;
use crate::device::*;
use crate::entry::*;
use crate::kernel::{Body, Kernel};
use crate::memory::ALIAS;
use crate::observer::Observer;
use crate::queue::{self, Work};
use crate::settings::Profile;
use crate::state::{Guard, Sim};
use crate::table::Handle;
use curail_sys::*;

/// The grid, the block and the dynamic shared memory.
type Shape = ([u32; 3], [u32; 3], u32);

/// How the blocks of a launch must be on the device together.
#[derive(Clone, Copy, Default)]
pub struct Grouping {
    cluster: Option<[u32; 3]>,
    is_cooperative: bool,
}

impl Grouping {
    /// # Safety
    /// The config must have as many attributes as it says.
    unsafe fn of(config: &CUlaunchConfig) -> Result<Self> {
        let mut grouping = Self::default();
        for index in 0..config.numAttrs as usize {
            // SAFETY: the caller's promise, and every field of the value is plain data.
            let (id, size, cooperative) = unsafe {
                let attribute = &*config.attrs.add(index);
                (attribute.id, attribute.value.clusterDim, attribute.value.cooperative)
            };
            match id {
                CU_LAUNCH_ATTRIBUTE_COOPERATIVE => grouping.is_cooperative = cooperative != 0,
                CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION => {
                    grouping.cluster = Some([size.x, size.y, size.z]);
                }
                // These only let a kernel start sooner or run faster.
                CU_LAUNCH_ATTRIBUTE_IGNORE
                | CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW
                | CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
                | CU_LAUNCH_ATTRIBUTE_PRIORITY
                | CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE
                | CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN
                | CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP
                | CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT => {}
                _ => return Err(CUDA_ERROR_NOT_SUPPORTED),
            }
        }
        Ok(grouping)
    }
}

impl Sim {
    /// How many blocks the device holds at once, in whole clusters.
    fn resident_blocks(
        &self,
        function: Handle,
        (_, block, shared): Shape,
        grouping: Grouping,
    ) -> Result<u32> {
        let (profile, function) = (&self.settings.profile, self.function(function)?);
        let product = |sides: [u32; 3]| sides.into_iter().fold(1, u32::saturating_mul);
        valid((1..=MAX_THREADS_PER_BLOCK).contains(&product(block)))?;
        let blocks =
            profile.multiprocessors * profile.occupancy(&function.kernel, product(block), shared);
        let size = grouping.cluster.map_or(1, product);
        let most = if function.allows_large_clusters { 16 } else { 8 };
        Ok(if (1..=most).contains(&size) { blocks - blocks % size } else { 0 })
    }

    fn check_grouping(
        &self,
        function: Handle,
        shape @ (grid, ..): Shape,
        grouping: Grouping,
    ) -> Result {
        let capability = self.settings.profile.capability;
        if let Some(cluster) = grouping.cluster {
            let divides = (0..3).all(|axis| grid[axis].is_multiple_of(cluster[axis]));
            let fits = capability >= (9, 0) && self.resident_blocks(function, shape, grouping)? > 0;
            require(divides && fits, CUDA_ERROR_INVALID_CLUSTER_SIZE)?;
        }
        if grouping.is_cooperative {
            require(capability >= (6, 0), CUDA_ERROR_NOT_SUPPORTED)?;
            let blocks = grid.into_iter().fold(1, u32::saturating_mul);
            let fits = blocks <= self.resident_blocks(function, shape, grouping)?;
            require(fits, CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE)?;
        }
        Ok(())
    }
}

fn shape_of(config: &CUlaunchConfig) -> Shape {
    let grid = [config.gridDimX, config.gridDimY, config.gridDimZ];
    (grid, [config.blockDimX, config.blockDimY, config.blockDimZ], config.sharedMemBytes)
}

#[derive(Clone)]
pub struct Launch {
    pub function: Handle,
    pub kernel: Arc<Kernel>,
    pub shape: curail_ptx::Shape,
    pub cluster: [u32; 3],
    pub is_cooperative: bool,
    /// How many of its blocks the device holds at once.
    pub resident_blocks: u32,
    pub observers: Vec<Observer>,
    pub shared_bytes: u32,
    pub demand: Demand,
    /// The argument block, aligned for any type.
    pub arguments: SmallVec<[u128; 4]>,
}

impl Launch {
    pub fn argument_bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.arguments)
    }

    /// The address of each argument.
    pub fn arguments(&self) -> SmallVec<[*const c_void; 8]> {
        let start = self.arguments.as_ptr().cast::<c_void>();
        self.kernel
            .parameters
            .iter()
            .map(|parameter| start.wrapping_byte_add(parameter.start))
            .collect()
    }

    /// Every aligned word of the arguments that could be an address, inside structures too.
    pub fn possible_addresses(&self) -> impl Iterator<Item = usize> {
        self.wide_words().map(|word| (self.arguments[word / 2] >> (word % 2 * 64)) as usize)
    }

    /// Swaps the two addresses of registered memory: a twin can follow the one that the
    /// device could, and a launch that is given the other one faults.
    fn swap_aliases(&mut self, sim: &Sim) {
        let is_aliased =
            |address| sim.memory.find(address & !ALIAS).is_some_and(|found| sim.is_aliased(found));
        let words = self.wide_words().zip(self.possible_addresses());
        let words: SmallVec<[_; 4]> = words.filter(|&(_, address)| is_aliased(address)).collect();
        for (word, _) in words {
            self.arguments[word / 2] ^= (ALIAS as u128) << (word % 2 * 64);
        }
    }

    fn wide_words(&self) -> impl Iterator<Item = usize> {
        let wide = self.kernel.parameters.iter().filter(|parameter| parameter.start % 8 == 0);
        wide.flat_map(|parameter| parameter.start / 8..parameter.end / 8)
    }
}

impl Profile {
    pub fn most_shared_bytes_per_block(&self) -> u32 {
        match self.capability {
            (..7, _) => SHARED_BYTES_PER_BLOCK,
            _ => self.shared_bytes_per_multiprocessor - 1024,
        }
    }

    /// How many blocks fit on one multiprocessor.
    fn occupancy(&self, kernel: &Kernel, threads: u32, dynamic_shared_bytes: u32) -> u32 {
        let shared_bytes = dynamic_shared_bytes.saturating_add(kernel.static_shared_bytes());
        let by_threads = self.threads_per_multiprocessor / threads.next_multiple_of(WARP);
        let by_memory = self.shared_bytes_per_multiprocessor / shared_bytes.max(1);
        by_threads.min(by_memory).min(BLOCKS_PER_MULTIPROCESSOR)
    }
}

/// Copies the arguments of a launch into one block.
///
/// # Safety
/// `values` must be null or hold, for each parameter, null or the address of a value of its size. `extra`
/// must be null or as `cuLaunchKernel` takes it.
unsafe fn gather(
    kernel: &Kernel,
    values: *const *const u8,
    extra: *const usize,
) -> Result<SmallVec<[u128; 4]>> {
    let size = kernel.parameters.last().map_or(0, |last| last.end);
    valid(size == 0 || values.is_null() != extra.is_null())?;
    let mut block: SmallVec<[u128; 4]> = smallvec![0_u128; size.div_ceil(16)];
    let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut block);
    for (index, place) in kernel.parameters.iter().enumerate() {
        // SAFETY: the caller's promise.
        let value = unsafe {
            if extra.is_null() {
                *values.add(index)
            } else {
                packed(extra, size)?.wrapping_add(place.start)
            }
        };
        valid(!value.is_null())?;
        // SAFETY: the value has the parameter's size.
        unsafe { value.copy_to(bytes[place.clone()].as_mut_ptr(), place.len()) };
    }
    Ok(block)
}

/// The block of arguments that `extra` names, if that has at least `size` bytes.
///
/// # Safety
/// `extra` must have pairs of a key and a value, up to a null key.
unsafe fn packed(extra: *const usize, size: usize) -> Result<*const u8> {
    // SAFETY: the caller's promise.
    let pairs = (0..).step_by(2).map_while(|at| unsafe {
        (*extra.add(at) != 0).then(|| (*extra.add(at), *extra.add(at + 1)))
    });
    let value = |key: *mut c_void| {
        pairs
            .clone()
            .find(|pair| pair.0 == key.addr() && pair.1 != 0)
            .map(|pair| pair.1)
            .ok_or(CUDA_ERROR_INVALID_VALUE)
    };
    let (start, given) =
        (value(CU_LAUNCH_PARAM_BUFFER_POINTER)?, value(CU_LAUNCH_PARAM_BUFFER_SIZE)?);
    // SAFETY: that value is the address of the size.
    valid(unsafe { *(given as *const usize) } >= size).map(|()| start as *const u8)
}

entry_points! {
    fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
        sim, blocks: Out<u32>, function: Handle, threads: i32, shared_bytes: usize,
    ) {
        sim.current()?;
        let function = sim.function(function)?;
        valid(threads > 0)?;
        let fits = threads as u32 <= function.most_threads() && shared_bytes <= function.max_shared_bytes as usize;
        let profile = &sim.settings.profile;
        put(blocks, if fits { profile.occupancy(&function.kernel, threads as u32, shared_bytes as u32) } else { 0 })
    }

    fn cuOccupancyMaxActiveClusters(sim, clusters: Out<u32>, function: Handle, config: Option<&CUlaunchConfig>) {
        let config = config.ok_or(CUDA_ERROR_INVALID_VALUE)?;
        // SAFETY: the caller gives its attributes.
        let grouping = unsafe { Grouping::of(config) }?;
        let size = grouping.cluster.ok_or(CUDA_ERROR_INVALID_CLUSTER_SIZE)?.into_iter().fold(1, u32::saturating_mul);
        put(clusters, sim.resident_blocks(function, shape_of(config), grouping)? / size.max(1))
    }

    fn cuOccupancyMaxPotentialBlockSize(
        sim, grid: Out<u32>, block: Out<u32>, function: Handle, shared_by_size: usize,
        shared_bytes: usize, limit: u32,
    ) {
        let function = sim.function(function)?;
        require(shared_by_size == 0 && limit == 0, CUDA_ERROR_NOT_SUPPORTED)?;
        let profile = &sim.settings.profile;
        let blocks = |threads| profile.occupancy(&function.kernel, threads, shared_bytes as u32);
        let sizes = (WARP..=function.most_threads()).step_by(WARP as usize);
        let best = sizes.max_by_key(|&threads| threads * blocks(threads)).unwrap_or(WARP);
        put(grid, blocks(best) * profile.multiprocessors)?;
        put(block, best)
    }

    fn cuLaunchKernel(
        sim, function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32,
        block_z: u32, shared_bytes: u32, stream: Handle, values: *const *const u8, extra: *const usize,
    ) {
        let shape = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z], shared_bytes);
        // SAFETY: the caller gives a value for each parameter.
        unsafe { launch(sim, function, (shape, Grouping::default()), stream, values, extra) }
    }

    fn cuLaunchCooperativeKernel(
        sim, function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32,
        block_z: u32, shared_bytes: u32, stream: Handle, values: *const *const u8,
    ) {
        let shape = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z], shared_bytes);
        let grouping = Grouping { cluster: None, is_cooperative: true };
        // SAFETY: the caller gives a value for each parameter.
        unsafe { launch(sim, function, (shape, grouping), stream, values, std::ptr::null()) }
    }

    fn cuLaunchKernelEx(
        sim, config: Option<&CUlaunchConfig>, function: Handle, values: *const *const u8,
        extra: *const usize,
    ) {
        let config = config.ok_or(CUDA_ERROR_INVALID_VALUE)?;
        // SAFETY: the caller gives its attributes, and a value for each parameter.
        unsafe {
            let shape = (shape_of(config), Grouping::of(config)?);
            launch(sim, function, shape, config.hStream.addr(), values, extra)
        }
    }
}

/// # Safety
/// As for [`gather`].
unsafe fn launch(
    sim: &mut Guard,
    function: Handle,
    (shape, grouping): (Shape, Grouping),
    stream: Handle,
    values: *const *const u8,
    extra: *const usize,
) -> Result {
    sim.current()?;
    let stream = sim.stream(stream)?;
    // SAFETY: the caller's promise.
    let work = unsafe { prepare(sim, function, (shape, grouping), stream, values, extra) }?;
    queue::submit(sim, stream, work)
}

/// # Safety
/// As for [`gather`].
pub unsafe fn prepare(
    sim: &mut Guard,
    function: Handle,
    ((grid, block, shared_bytes), grouping): (Shape, Grouping),
    stream: Handle,
    values: *const *const u8,
    extra: *const usize,
) -> Result<Work> {
    let (context, handle) = (sim.current()?, sim.load(function)?);
    let function = sim.function(handle)?;
    let is_at_home = function.context == context && sim.streams[stream].context == context;
    require(is_at_home, CUDA_ERROR_INVALID_HANDLE)?;

    let is_within =
        |sizes: [u32; 3], most: [u32; 3]| (0..3).all(|i| (1..=most[i]).contains(&sizes[i]));
    let threads = block.into_iter().fold(1, u32::saturating_mul);
    let fits = is_within(grid, MAX_GRID)
        && is_within(block, MAX_BLOCK)
        && threads <= function.most_threads()
        && shared_bytes <= function.max_shared_bytes;
    let kernel = function.kernel.clone();
    let grouping = Grouping { cluster: grouping.cluster.or(function.cluster), ..grouping };
    valid(fits)
        .and_then(|()| sim.check_grouping(handle, (grid, block, shared_bytes), grouping))
        .inspect_err(|_| sim.invalidate_capture_of(stream))?;

    // SAFETY: the caller's promise.
    let arguments = unsafe { gather(&kernel, values, extra) }?;
    let profile = &sim.settings.profile;
    let resident_blocks =
        (profile.multiprocessors * profile.occupancy(&kernel, threads, shared_bytes)).max(1);
    let mut launch = Launch {
        function: handle,
        kernel,
        shape: curail_ptx::Shape { grid, block },
        cluster: grouping.cluster.unwrap_or([1; 3]),
        is_cooperative: grouping.is_cooperative,
        resident_blocks,
        observers: Observer::take_all(),
        shared_bytes,
        demand: Demand::Nothing,
        arguments,
    };
    if !profile.same_address_when_registered && matches!(launch.kernel.body, Body::Twin(_)) {
        launch.swap_aliases(sim);
    }
    let waves = grid.map(f64::from).iter().product::<f64>() / f64::from(resident_blocks);
    launch.demand = Demand::Kernel { share: waves.min(1.0), ns: launch.duration(waves) };
    Ok(Work::Kernel(Arc::new(launch)))
}
