//! Sees whether a kernel writes through a pointer, by hashing the bytes there before and after it.
//!
//! Those bytes are a *window*, and the two hashings are the *halves* of the launch's probe. Each half is a
//! kernel. A copy would do too, but it could queue behind other streams' copies, and so change the order of
//! the program's work.

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use curail_sys::*;
use memmap2::MmapMut;

use crate::own_kernel::OwnKernel;
use crate::own_stream::{OwnStream, has_completed};
use crate::process::{ask, in_context, lock};

/// Frameworks put their tensors at least this far apart.
pub const WINDOW_SIZE: u64 = 256;
pub const MOST_WINDOWS: usize = 16;
/// How many launches of a context can be probed at once.
const PLACES: usize = 2048;
const PTX: &str = include_str!("../../../../kernels/probe.ptx");
/// A half takes microseconds. One that has not finished by now is taken to have no room on the GPU.
const LONGEST_HALF: Duration = Duration::from_secs(1);

/// What a half stores in a window before it reads the bytes, and if it has taken no hash. Hashes are larger.
const READING: u64 = 1;
const NO_HASH: u64 = 2;

/// `Window` of `kernels/probe.cu`. Its `end` is zero once it is closed.
#[repr(C)]
struct Window {
    start: AtomicU64,
    end: AtomicU64,
    hashes: [AtomicU64; 2],
}

type Windows = [Window; MOST_WINDOWS];

/// Where the hashes go. It is our own memory, so it can still be read when its context is gone.
struct Results {
    memory: MmapMut,
    vacant: Mutex<Vec<Place>>,
}

/// Room for one probe at a time.
#[derive(Default)]
struct Place {
    index: usize,
    /// How many probes have had it, which tells one's second halves from another's.
    uses: u64,
    /// The address of the event that marks where the probed launch begins, and later where it ends.
    mark: OnceLock<usize>,
}

/// A context's means to probe.
pub struct Prober {
    context: usize,
    halves: [OwnKernel; 2],
    copy: OwnKernel,
    pub own_stream: OwnStream,
    device_address: u64,
    results: Arc<Results>,
}

/// The windows of one launch.
pub struct Probe {
    results: Arc<Results>,
    place: Place,
    count: usize,
    /// Whether each half has been queued.
    is_queued: [AtomicBool; 2],
}

impl Prober {
    /// To load a kernel may wait for those that run, so this is for before a context's first work.
    ///
    /// # Safety
    /// `context` must be live.
    pub unsafe fn load(context: CUcontext) -> Option<Self> {
        let mut memory = MmapMut::map_anon(PLACES * size_of::<Windows>()).ok()?;
        let (start, size) = (memory.as_mut_ptr().cast(), memory.len());
        // SAFETY: the memory outlives the context, and the pointer is to a live local.
        let load = |driver: &Driver| unsafe {
            let names = [c"curail_begin_probe", c"curail_end_probe", c"curail_copy_on_host"];
            let (kernels, own_stream) =
                (OwnKernel::load(PTX, names)?, OwnStream::new(driver, context)?);
            ask(|()| driver.cuMemHostRegister_v2(start, size, CU_MEMHOSTREGISTER_DEVICEMAP))?;
            let address = ask(|address| driver.cuMemHostGetDevicePointer_v2(address, start, 0));
            Some((kernels, own_stream, address.unwrap_or(start as u64)))
        };
        // SAFETY: the caller's promise.
        let ([first, second, copy], own_stream, device_address) =
            unsafe { in_context(context, load) }??;
        let places = (0..PLACES).rev().map(|index| Place { index, ..Place::default() });
        let results = Results { memory, vacant: Mutex::new(places.collect()) }.into();
        let (context, halves) = (context.expose_provenance(), [first, second]);
        Some(Self { context, halves, copy, own_stream, device_address, results })
    }

    /// A probe of `windows`, which are few and not empty, unless too many are under way.
    pub fn prepare(&self, windows: impl ExactSizeIterator<Item = Range<u64>>) -> Option<Probe> {
        let mut place = lock(&self.results.vacant).pop()?;
        place.uses += 1;
        let (results, count) = (self.results.clone(), windows.len());
        let probe = Probe { results, place, count, is_queued: Default::default() };
        for (window, bytes) in probe.windows().iter().zip(windows) {
            window.start.store(bytes.start, Relaxed);
            window.end.store(bytes.end, Relaxed);
            window.hashes.iter().for_each(|hash| hash.store(0, Relaxed));
        }
        Some(probe)
    }

    /// Says whether the half has been queued.
    ///
    /// # Safety
    /// The stream must be live and of this context. Each window must be closed before its memory is freed.
    pub unsafe fn queue_first_half(&self, probe: &Probe, stream: CUstream) -> bool {
        let values = [self.address_of(probe), probe.count as u64];
        // SAFETY: the caller's promise.
        let launch = || unsafe { self.halves[0].launch([1, 1, 32], stream, values) };
        probe.is_queued[0].store(true, Relaxed);
        let is_queued = launch() == CUDA_SUCCESS;
        probe.is_queued[0].store(is_queued, Relaxed);
        is_queued
    }

    /// The same for a second half. A probe may have several, and each ends only when the hashes are taken.
    ///
    /// # Safety
    /// As for [`queue_first_half`](Self::queue_first_half).
    pub unsafe fn queue_second_half(&self, probe: &Probe, stream: CUstream) -> bool {
        probe.is_queued[1].store(true, Relaxed);
        let Place { index, uses, .. } = probe.place;
        let values = [self.address_of(probe), probe.count as u64, index as u64, uses];
        // SAFETY: the caller's promise.
        unsafe { self.halves[1].launch([1, 1, 32], stream, values) == CUDA_SUCCESS }
    }

    /// Waits for the half on our own stream, unless the GPU has no room for it.
    ///
    /// # Safety
    /// The context must be live.
    pub unsafe fn wait_for_own_stream(&self) {
        // SAFETY: the caller's promise.
        wait_until(|| unsafe { self.own_stream.is_idle() });
    }

    /// Records the probe's event on a stream, and says whether that has worked.
    ///
    /// # Safety
    /// The stream must be live, and of this context.
    pub unsafe fn mark(&self, probe: &Probe, stream: CUstream) -> bool {
        // SAFETY: the caller's promise, and the pointer is to a live local.
        let record = |driver: &Driver| unsafe {
            let create = || ask(|it| driver.cuEventCreate(it, CU_EVENT_DISABLE_TIMING));
            let known = probe.place.mark.get().copied().map(with_exposed_provenance_mut);
            let event = known.or_else(create)?;
            probe.place.mark.get_or_init(|| event.expose_provenance());
            ask(|()| driver.cuEventRecord(event, stream))
        };
        // SAFETY: the caller's promise.
        unsafe { in_context(with_exposed_provenance_mut(self.context), record) }.flatten().is_some()
    }

    /// Whether the work before the probe's event has ended. It also counts as ended after a fault.
    ///
    /// # Safety
    /// The context must be live.
    pub unsafe fn has_reached_mark(&self, probe: &Probe) -> bool {
        // SAFETY: the caller's promise, and the event lasts as long as the context.
        probe.place.mark.get().is_none_or(|&mark| unsafe { has_completed(self.context, mark) })
    }

    /// Queues a copy between two pinned places without blocking, which the driver cannot do.
    ///
    /// # Safety
    /// The stream must be live and of this context, and both places must have `size` bytes.
    pub unsafe fn copy(&self, stream: CUstream, target: u64, source: u64, size: u64) -> CUresult {
        // SAFETY: the caller's promise.
        unsafe { self.copy.launch([32, 1, 256], stream, [target, source, size]) }
    }

    fn address_of(&self, probe: &Probe) -> u64 {
        self.device_address + (probe.place.index * size_of::<Windows>()) as u64
    }
}

impl Probe {
    /// Whether it has told all that it will.
    pub fn is_over(&self) -> bool {
        self.windows().iter().all(|window| window.is_closed() || window.has_had_half(1))
    }

    /// Whether its first half has run.
    pub fn has_begun(&self) -> bool {
        self.windows().iter().all(|window| window.has_had_half(0))
    }

    /// Whether a second half has run.
    pub fn has_ended(&self) -> bool {
        self.windows().iter().all(|window| window.has_had_half(1))
    }

    /// Whether it is over, and no kernel of ours will touch its place again.
    pub fn is_unused(&self) -> bool {
        let is_done_with = |window: &Window, half: usize| {
            window.has_had_half(half) || window.is_closed() && !self.is_queued[half].load(Relaxed)
        };
        self.windows().iter().all(|window| is_done_with(window, 0) && is_done_with(window, 1))
    }

    /// Whether the bytes of a window have changed, if that is known.
    pub fn has_changed(&self, window: usize) -> Option<bool> {
        let window = &self.windows()[window];
        let [before, after] = window.hashes.each_ref().map(|hash| hash.load(SeqCst));
        (before > NO_HASH && after > NO_HASH && !window.is_closed()).then_some(before != after)
    }

    /// Keeps the halves that have not begun from reading a window. One that has both hashes keeps them.
    pub fn close(&self, window: usize) {
        if self.has_changed(window).is_none() {
            self.windows()[window].end.store(0, SeqCst);
        }
    }

    /// Waits for a half that may have begun to read a window just before it was closed. A half announces its
    /// read and then looks whether the window is closed, so either it or this function sees the other's store.
    pub fn wait_for_readers(&self) {
        let hashes = || self.windows().iter().flat_map(|window| &window.hashes);
        wait_until(|| hashes().all(|hash| hash.load(SeqCst) != READING));
    }

    fn windows(&self) -> &[Window] {
        let all = self.results.memory.as_ptr().cast::<Windows>();
        // SAFETY: the mapping is aligned, holds that many places, and is only touched atomically.
        unsafe { &(&*all.add(self.place.index))[..self.count] }
    }
}

impl Drop for Probe {
    /// The GPU may still write to an unfinished probe's place, so that is not used again.
    fn drop(&mut self) {
        (0..self.count).for_each(|window| self.close(window));
        if self.is_unused() {
            lock(&self.results.vacant).push(std::mem::take(&mut self.place));
        }
    }
}

impl Window {
    fn is_closed(&self) -> bool {
        self.end.load(SeqCst) == 0
    }

    fn has_had_half(&self, half: usize) -> bool {
        self.hashes[half].load(SeqCst) >= NO_HASH
    }
}

fn wait_until(is_done: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_done() && start.elapsed() < LONGEST_HALF {
        std::thread::yield_now();
    }
}
