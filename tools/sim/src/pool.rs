//! Stream-ordered allocation.

use crate::entry::*;
use crate::memory::Kind;
use crate::queue::{self, Points, Work};
use crate::state::Sim;
use crate::table::Handle;
use curail_sys::*;

/// It caches nothing: the heap already reuses addresses at once.
pub struct Pool {
    pub device: usize,
    release_threshold: u64,
}

impl Sim {
    fn allocate_in_order(
        &mut self,
        address: Out<usize>,
        size: usize,
        device: usize,
        stream: Handle,
    ) -> Result {
        let stream = self.stream_for_work(stream)?;
        valid(address.is_some())?;
        self.refuse_if_capturing(stream)?;
        self.check_capture_safety()?;
        if size == 0 {
            return put(address, 0);
        }
        let tail = self.tail(stream);
        let allocation = self.allocate(Kind::Pooled, 0, device, 0, size)?;
        allocation.valid_from = tail;
        put(address, allocation.address)
    }

    fn has_pools(&self) -> Result {
        require(self.settings.profile.pools, CUDA_ERROR_NOT_SUPPORTED)
    }

    fn pool(&self, handle: Handle) -> Result<&Pool> {
        self.has_pools()?;
        self.pools.get(handle).ok_or(CUDA_ERROR_INVALID_VALUE)
    }
}

entry_points! {
    fn cuMemPoolCreate(sim, pool: Out<Handle>, properties: Option<&CUmemPoolProps>) {
        sim.has_pools()?;
        let CUmemPoolProps { allocType, location, .. } = properties.ok_or(CUDA_ERROR_INVALID_VALUE)?;
        valid(pool.is_some() && *allocType == CU_MEM_ALLOCATION_TYPE_PINNED)?;
        valid(location.r#type == CU_MEM_LOCATION_TYPE_DEVICE)?;
        let device = sim.device(location.id).or(Err(CUDA_ERROR_INVALID_VALUE))?;
        sim.check_capture_safety()?;
        put(pool, sim.pools.insert(Pool { device, release_threshold: 0 }))
    }

    fn cuMemPoolDestroy(sim, pool: Handle) {
        valid(sim.devices[sim.pool(pool)?.device].pool != Some(pool))?;
        sim.pools.remove(pool);
        Ok(())
    }

    fn cuDeviceGetDefaultMemPool(sim, pool: Out<Handle>, device: CUdevice) {
        let device = sim.has_pools().and(sim.device(device))?;
        let handle = sim.devices[device].pool.unwrap_or_else(|| sim.pools.insert(Pool { device, release_threshold: 0 }));
        put(pool, *sim.devices[device].pool.insert(handle))
    }

    fn cuMemPoolSetAttribute(sim, pool: Handle, attribute: u32, value: *const u64) {
        sim.pool(pool)?;
        valid(!value.is_null() && (1..=CU_MEMPOOL_ATTR_RELEASE_THRESHOLD).contains(&attribute))?;
        if attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD {
            // SAFETY: the value of that attribute has 64 bits.
            sim.pools[pool].release_threshold = unsafe { value.read_unaligned() };
        }
        Ok(())
    }

    fn cuMemPoolGetAttribute(sim, pool: Handle, attribute: u32, value: Out<u64>) {
        let threshold = sim.pool(pool)?.release_threshold;
        require(attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, CUDA_ERROR_NOT_SUPPORTED).and_then(|()| put(value, threshold))
    }

    fn cuMemPoolTrimTo(sim, pool: Handle, _keep: usize) {
        sim.pool(pool)?;
        sim.check_capture_safety()
    }

    fn cuMemAllocFromPoolAsync(sim, address: Out<usize>, size: usize, pool: Handle, stream: Handle) {
        let device = sim.pool(pool)?.device;
        sim.allocate_in_order(address, size, device, stream)
    }

    fn cuMemAllocAsync(sim, address: Out<usize>, size: usize, stream: Handle) {
        sim.has_pools()?;
        let device = sim.stream(stream).map(|stream| sim.streams[stream].device)?;
        sim.allocate_in_order(address, size, device, stream)
    }

    fn cuMemFreeAsync(sim, address: usize, stream: Handle) {
        sim.has_pools()?;
        sim.current_even_if_faulted()?;
        let stream = sim.stream_even_if_faulted(stream)?;
        sim.refuse_if_capturing(stream)?;
        sim.check_capture_safety()?;
        if address == 0 {
            return Ok(());
        }
        let allocation = sim.memory.allocations.get_mut(&address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        valid(matches!(allocation.kind, Kind::Pooled | Kind::Device) && !allocation.is_being_freed)?;
        allocation.is_being_freed = true;
        let id = allocation.id;
        sim.healthy(sim.streams[stream].context).inspect_err(|_| sim.finish_free(address, id))?;
        sim.enqueue(stream, stream, Work::Free { address, id }, Points::new());
        queue::hold_back(sim, stream);
        Ok(())
    }
}
