//! Sees whether a kernel writes through a pointer, by hashing the bytes there before and after it.
//!
//! The hashing is a kernel on the same stream, and the host does not wait for it. A copy would do too, but it
//! could queue behind other streams' copies, and so change the order of the program's work.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use curail_sys::*;
use memmap2::MmapMut;

use crate::own_kernel::OwnKernel;
use crate::process::{ask, in_context, lock};

/// Frameworks put their tensors at least this far apart.
pub const WINDOW_SIZE: u64 = 256;
pub const MOST_WINDOWS: usize = 16;
/// How many launches of a context can be probed at once.
const PLACES: usize = 2048;
const PTX: &str = include_str!("../../../../kernels/probe.ptx");

/// `Window` of `kernels/probe.cu`: an address, a number of words, and two hashes.
type Window = [AtomicU64; 4];
type Place = [Window; MOST_WINDOWS];

/// Where the hashes go. It is our own memory, so it can still be read when its context is gone.
struct Results {
    memory: MmapMut,
    vacant: Mutex<Vec<usize>>,
}

/// A context's means to probe.
pub struct Prober {
    hash: OwnKernel,
    wait: OwnKernel,
    copy: OwnKernel,
    device_address: u64,
    results: Arc<Results>,
}

/// The windows of one launch.
pub struct Probe {
    results: Arc<Results>,
    place: usize,
    count: usize,
}

impl Prober {
    /// To load a kernel may wait for those that run, so this is for before a context's first work.
    ///
    /// # Safety
    /// `context` must be live.
    pub unsafe fn load(context: CUcontext) -> Option<Self> {
        let mut memory = MmapMut::map_anon(PLACES * size_of::<Place>()).ok()?;
        let (start, size) = (memory.as_mut_ptr().cast(), memory.len());
        // SAFETY: the memory outlives the context, and the pointer is to a live local.
        let load = |driver: &Driver| unsafe {
            let names = [c"curail_hash_windows", c"curail_await_probes", c"curail_copy_on_host"];
            let kernels = OwnKernel::load(PTX, names)?;
            ask(|()| driver.cuMemHostRegister_v2(start, size, CU_MEMHOSTREGISTER_DEVICEMAP))?;
            let address = ask(|address| driver.cuMemHostGetDevicePointer_v2(address, start, 0));
            Some((kernels, address.unwrap_or(start as u64)))
        };
        // SAFETY: the caller's promise.
        let ([hash, wait, copy], device_address) = unsafe { in_context(context, load) }??;
        let results = Results { memory, vacant: Mutex::new((0..PLACES).rev().collect()) }.into();
        Some(Self { hash, wait, copy, device_address, results })
    }

    /// A probe of `windows`, which are few and not empty, unless too many are under way.
    pub fn prepare(&self, windows: &[Range<u64>]) -> Option<Probe> {
        let place = lock(&self.results.vacant).pop()?;
        let probe = Probe { results: self.results.clone(), place, count: windows.len() };
        for (window, bytes) in probe.windows().iter().zip(windows) {
            let values = [bytes.start, bytes.end, 0, 0];
            window.iter().zip(values).for_each(|(field, value)| field.store(value, Relaxed));
        }
        Some(probe)
    }

    /// Queues the hashing of the windows, and says whether that has worked.
    ///
    /// # Safety
    /// The stream must be live and of this context, and the windows' memory must outlast the work.
    pub unsafe fn queue(&self, probe: &Probe, stream: CUstream, is_after: bool) -> bool {
        let windows = self.device_address + (probe.place * size_of::<Place>()) as u64;
        let values = [windows, probe.count as u64, is_after.into(), probe.place as u64];
        // SAFETY: the caller's promise.
        unsafe { self.hash.launch([1, 32], stream, values) == CUDA_SUCCESS }
    }

    /// Makes the stream wait for the probes that have begun when it gets here, but for none that is
    /// older than `longest`.
    ///
    /// # Safety
    /// The stream must be live and of this context.
    pub unsafe fn queue_wait(&self, stream: CUstream, longest: Duration) {
        // SAFETY: the caller's promise.
        unsafe { self.wait.launch([1, 32], stream, [longest.as_nanos() as u64]) };
    }

    /// Queues a copy between two pinned places without blocking, which the driver cannot do.
    ///
    /// # Safety
    /// As for [`queue`](Self::queue), and both places must have `size` bytes.
    pub unsafe fn copy(&self, stream: CUstream, target: u64, source: u64, size: u64) -> CUresult {
        // SAFETY: the caller's promise.
        unsafe { self.copy.launch([32, 256], stream, [target, source, size]) }
    }
}

impl Probe {
    pub fn is_done(&self) -> bool {
        self.windows()
            .iter()
            .all(|[.., before, after]| before.load(Relaxed) != 0 && after.load(Relaxed) != 0)
    }

    /// Whether the bytes of a window are known to have changed.
    pub fn has_changed(&self, window: usize) -> bool {
        let [.., before, after] =
            self.windows()[window].each_ref().map(|field| field.load(Relaxed));
        before != 0 && after != 0 && before != after
    }

    fn windows(&self) -> &[Window] {
        // SAFETY: the mapping is aligned, holds that many places, and is only touched atomically.
        unsafe { &(&*self.results.memory.as_ptr().cast::<Place>().add(self.place))[..self.count] }
    }
}

impl Drop for Probe {
    /// The GPU may still write to an unfinished probe's place, so that is not used again.
    fn drop(&mut self) {
        if self.is_done() {
            lock(&self.results.vacant).push(self.place);
        }
    }
}
