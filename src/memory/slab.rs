//! Memory as the driver gives it out and takes it back.

use std::ffi::c_void;
use std::sync::Arc;

use crate::background::reaper;
use crate::context::{Core, Entered};
use crate::error::{Error, ErrorKind, Result};
use crate::stream::raw::{RawStream, Shape};
use crate::sys::{self, CUdeviceptr, CUmemoryPool};

/// Which of the driver's allocators a slab comes from.
#[derive(Clone)]
pub(crate) enum Source {
    Device,
    StreamOrdered(Arc<DriverPool>),
    Pinned {
        write_combined: bool,
    },
    /// Huge pages of our own, registered. They are quicker to pin, and to copy through.
    HugePages,
    Managed,
}

impl Source {
    /// What a failed free is called in the context's error queue.
    fn freeing(&self) -> &'static str {
        match self {
            Self::Device | Self::StreamOrdered(_) => "free released device memory",
            Self::Pinned { .. } | Self::HugePages => "free released pinned memory",
            Self::Managed => "free released managed memory",
        }
    }
}

/// One allocation of the driver's. Dropping it hands it to the reaper.
pub(crate) struct Slab {
    core: Arc<Core>,
    source: Source,
    /// For the GPU.
    pub(crate) address: CUdeviceptr,
    /// For the CPU, as an exposed address; zero for device memory.
    pub(crate) host: usize,
    pub(crate) size: usize,
}

impl Slab {
    pub(crate) fn new(core: &Arc<Core>, source: Source, size: usize) -> Result<Self> {
        let gpu = core.enter()?;
        let mut address = 0;
        let mut host = std::ptr::null_mut();
        match &source {
            // SAFETY: the pointer is to a live local.
            Source::Device => gpu.check(unsafe { gpu.cuMemAlloc_v2(&mut address, size) })?,
            Source::StreamOrdered(pool) => address = pool.allocate(&gpu, size)?,
            Source::Pinned { write_combined } => {
                let mut flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
                if *write_combined {
                    flags |= sys::CU_MEMHOSTALLOC_WRITECOMBINED;
                }
                // SAFETY: the pointer is to a live local.
                gpu.check(unsafe { gpu.cuMemHostAlloc(&mut host, size, flags) })?;
            }
            Source::HugePages => {
                host = huge_pages::allocate(size)?;
                // SAFETY: the pages are ours, and are freed only after being unregistered.
                let registered = unsafe { register(&gpu, host, size) };
                // SAFETY: nothing else has seen the pages.
                address = registered.inspect_err(|_| unsafe { huge_pages::free(host, size) })?;
            }
            Source::Managed => {
                if !core.info.managed_memory {
                    let detail = "this device has no managed memory; use pinned memory";
                    return Err(Error::new(ErrorKind::Unsupported, detail));
                }
                // Memory that starts out global may fault at the CPU's first touch.
                let concurrent = core.info.concurrent_managed_access;
                let flags =
                    if concurrent { sys::CU_MEM_ATTACH_GLOBAL } else { sys::CU_MEM_ATTACH_HOST };
                // SAFETY: the pointer is to a live local.
                gpu.check(unsafe { gpu.cuMemAllocManaged(&mut address, size, flags) })?;
                host = std::ptr::with_exposed_provenance_mut(address as usize);
            }
        }
        let host = host.expose_provenance();
        let mut slab = Self { core: core.clone(), source, address, host, size };
        if let Source::Pinned { .. } = slab.source {
            slab.address = device_address(&gpu, std::ptr::with_exposed_provenance_mut(host))?;
        }
        Ok(slab)
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        let Self { address, host, size, .. } = *self;
        let (core, source) = (self.core.clone(), self.source.clone());
        let stalls = !matches!(source, Source::StreamOrdered(_));
        let free = move || {
            let host: *mut c_void = std::ptr::with_exposed_provenance_mut(host);
            // SAFETY: each allocator gets back what it gave, and the memory's work is over.
            let freed = core.release(source.freeing(), |gpu| unsafe {
                match &source {
                    Source::Device | Source::Managed => gpu.cuMemFree_v2(address),
                    Source::StreamOrdered(pool) => pool.free(gpu, address),
                    Source::Pinned { .. } => gpu.cuMemFreeHost(host),
                    Source::HugePages => gpu.cuMemHostUnregister(host),
                }
            });
            // Pages that the driver still takes for pinned must not become ordinary memory again.
            if let (Source::HugePages, true) = (source, freed) {
                // SAFETY: the pages are ours, and no longer in use.
                unsafe { huge_pages::free(host, size) };
            }
        };
        if stalls {
            reaper::when_quiet(&self.core, free)
        } else {
            reaper::soon(self.core.serial(), free)
        }
    }
}

/// Pins host memory, and returns its address for the GPU.
///
/// # Safety
/// The memory must stay valid until it is unregistered.
pub(super) unsafe fn register(
    gpu: &Entered,
    host: *mut c_void,
    size: usize,
) -> Result<CUdeviceptr> {
    let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
    // SAFETY: the caller's promise.
    gpu.check(unsafe { gpu.cuMemHostRegister_v2(host, size, flags) })?;
    // SAFETY: it has just been registered.
    device_address(gpu, host).inspect_err(|_| _ = unsafe { gpu.cuMemHostUnregister(host) })
}

fn device_address(gpu: &Entered, host: *mut c_void) -> Result<CUdeviceptr> {
    let mut address = 0;
    // SAFETY: the driver only looks `host` up, and the other pointer is to a live local.
    gpu.check(unsafe { gpu.cuMemHostGetDevicePointer_v2(&mut address, host, 0) }).map(|()| address)
}

/// A stream-ordered pool of the driver's, whose frees stall nobody. It is our own, so that its
/// settings touch no other library.
pub(crate) struct DriverPool {
    core: Arc<Core>,
    raw: usize,
    /// Never has GPU work, so an allocation on it is ready at once.
    allocating: RawStream,
    freeing: RawStream,
}

impl DriverPool {
    pub(super) fn new(core: &Arc<Core>) -> Result<Arc<Self>> {
        let gpu = core.enter()?;
        let allocating = RawStream::new(core, Shape::default())?;
        let freeing = RawStream::new(core, Shape::default())?;
        let properties = sys::CUmemPoolProps {
            allocType: sys::CU_MEM_ALLOCATION_TYPE_PINNED,
            handleTypes: 0,
            location: sys::CUmemLocation {
                r#type: sys::CU_MEM_LOCATION_TYPE_DEVICE,
                id: core.device.ordinal() as i32,
            },
            win32SecurityAttributes: std::ptr::null_mut(),
            reserved: [0; 64],
        };
        let mut raw = std::ptr::null_mut();
        // SAFETY: the pointers are to live locals.
        gpu.check(unsafe { gpu.cuMemPoolCreate(&mut raw, &properties) })?;
        let pool = Self { core: core.clone(), raw: raw.expose_provenance(), allocating, freeing };
        let attribute = sys::CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES;
        let mut off = 0i32;
        // SAFETY: this attribute is an integer.
        gpu.check(unsafe { gpu.cuMemPoolSetAttribute(raw, attribute, (&raw mut off).cast()) })?;
        Ok(Arc::new(pool))
    }

    fn raw(&self) -> CUmemoryPool {
        std::ptr::with_exposed_provenance_mut(self.raw)
    }

    fn allocate(&self, gpu: &Entered, size: usize) -> Result<CUdeviceptr> {
        let stream = self.allocating.handle.0;
        let mut address = 0;
        // SAFETY: the pool and stream are ours, and the pointer is to a live local.
        gpu.check(unsafe { gpu.cuMemAllocFromPoolAsync(&mut address, size, self.raw(), stream) })?;
        // SAFETY: the stream is ours. After this, every stream may use the memory.
        let ready = gpu.check(unsafe { gpu.cuStreamSynchronize(stream) });
        // SAFETY: nothing has used the memory.
        ready.map(|()| address).inspect_err(|_| _ = unsafe { self.free(gpu, address) })
    }

    /// Gives the memory back to the device.
    ///
    /// # Safety
    /// `address` must come from `allocate`, and its work be over.
    unsafe fn free(&self, gpu: &Entered, address: CUdeviceptr) -> sys::CUresult {
        let stream = self.freeing.handle.0;
        // SAFETY: the caller's promise; the pool and stream are ours.
        let steps: [&dyn Fn() -> _; 3] = unsafe {
            [&|| gpu.cuMemFreeAsync(address, stream), &|| gpu.cuStreamSynchronize(stream), &|| {
                gpu.cuMemPoolTrimTo(self.raw(), 0)
            }]
        };
        steps.iter().map(|step| step()).find(|&result| result != 0).unwrap_or(sys::CUDA_SUCCESS)
    }
}

impl Drop for DriverPool {
    fn drop(&mut self) {
        let (core, raw) = (self.core.clone(), self.raw);
        reaper::soon(core.serial(), move || {
            let raw = std::ptr::with_exposed_provenance_mut(raw);
            // SAFETY: the pool is ours, and its slabs have been freed.
            core.release("destroy a memory pool", |gpu| unsafe { gpu.cuMemPoolDestroy(raw) });
        });
    }
}

mod huge_pages {
    use std::alloc::Layout;

    use super::*;

    const HUGE_PAGE: usize = 2 << 20;

    fn layout(size: usize) -> Option<Layout> {
        Layout::from_size_align(size.max(1), HUGE_PAGE).ok()
    }

    pub(super) fn allocate(size: usize) -> Result<*mut c_void> {
        // SAFETY: the layout is not empty.
        let pages = layout(size).map(|layout| unsafe { std::alloc::alloc(layout) });
        let Some(pages) = pages.filter(|pages| !pages.is_null()) else {
            return Err(Error::new(ErrorKind::OutOfMemory, "the host's memory ran out"));
        };
        // SAFETY: the pages are ours. This is advice, so a refusal does no harm.
        #[cfg(target_os = "linux")]
        unsafe {
            libc::madvise(pages.cast(), size, libc::MADV_HUGEPAGE)
        };
        // SAFETY: the pages are ours. Faulting them in here keeps that out of the driver's lock.
        unsafe { pages.write_bytes(0, size) };
        Ok(pages.cast())
    }

    /// # Safety
    /// The arguments must be those of an `allocate`, whose pages nothing uses any more.
    pub(super) unsafe fn free(pages: *mut c_void, size: usize) {
        if let Some(layout) = layout(size) {
            // SAFETY: the caller's promise.
            unsafe { std::alloc::dealloc(pages.cast(), layout) };
        }
    }
}
