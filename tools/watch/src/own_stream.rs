//! A stream for this library's kernels, which holds up neither the program's work nor its threads.
//!
//! A kernel on it may find no room for as long as a persistent kernel fills the GPU. One such kernel does no
//! harm. A second one behind it would block a hardware queue, and with it the program's streams that share
//! that queue. So this stream never has more than one unfinished kernel.
//!
//! A launch blocks while another thread is in a call such as `cuMemFree`. That call waits for all running
//! kernels, and one of those may be waiting for the thread that wants to launch. So a thread of our own
//! makes the launches, and the program's threads only query an event, which never blocks.

use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use curail_sys::*;

use crate::process::{ask, driver, in_context, lock};

/// Waking a thread takes longer than a launch, so the launching thread stays awake for this long after each.
const STAYS_AWAKE: Duration = Duration::from_micros(500);

/// Leads to the launching thread.
static REQUESTS: OnceLock<Sender<Arc<NextLaunch>>> = OnceLock::new();

/// It has the addresses of the driver's handles, which last as long as the context.
pub struct OwnStream {
    context: usize,
    stream: usize,
    /// The event that follows the last kernel.
    end: usize,
    next: Arc<NextLaunch>,
}

#[derive(Default)]
struct NextLaunch {
    /// Whether a thread has taken the stream for a kernel that has not been queued yet.
    is_taken: AtomicBool,
    /// It stays locked while the launch is being made.
    launch: Mutex<Option<Box<dyn FnOnce() + Send>>>,
}

impl NextLaunch {
    /// Hands the launch to `dispose`, unless it has been made or cancelled.
    fn finish(&self, dispose: impl FnOnce(Box<dyn FnOnce() + Send>)) {
        let mut slot = lock(&self.launch);
        if let Some(launch) = slot.take() {
            dispose(launch);
            self.is_taken.store(false, SeqCst);
        }
    }
}

/// Returns what the launching thread must run.
pub fn launcher() -> impl FnOnce() + Send {
    let (sender, requests) = channel();
    REQUESTS.get_or_init(|| sender);
    move || {
        std::iter::from_fn(|| receive(&requests)).for_each(|next| next.finish(|launch| launch()))
    }
}

fn receive(requests: &Receiver<Arc<NextLaunch>>) -> Option<Arc<NextLaunch>> {
    let start = Instant::now();
    while start.elapsed() < STAYS_AWAKE {
        if let Ok(next) = requests.try_recv() {
            return Some(next);
        }
        std::thread::yield_now();
    }
    requests.recv().ok()
}

impl OwnStream {
    /// Creates it in `context`, which must be current.
    pub fn new(driver: &Driver, context: CUcontext) -> Option<Self> {
        // The driver clamps the priority. A lower one would wait behind all blocks of a running kernel.
        // SAFETY: the pointer is to a live local.
        let stream = ask(|it| unsafe {
            driver.cuStreamCreateWithPriority(it, CU_STREAM_NON_BLOCKING, i32::MIN)
        })?;
        // SAFETY: the pointer is to a live local.
        let end = ask(|it| unsafe { driver.cuEventCreate(it, CU_EVENT_DISABLE_TIMING) })?;
        Some(Self {
            context: context.expose_provenance(),
            stream: stream.expose_provenance(),
            end: end.expose_provenance(),
            next: Arc::default(),
        })
    }

    /// Whether its last kernel has finished. After a fault it counts as idle, and a launch on it fails.
    ///
    /// # Safety
    /// The context must be live.
    pub unsafe fn is_idle(&self) -> bool {
        // SAFETY: the caller's promise.
        !self.next.is_taken.load(SeqCst) && unsafe { has_completed(self.context, self.end) }
    }

    /// If the stream is idle, has `launch` queue one kernel on it soon, with the context current. Says
    /// whether it was idle. `launch` gets no stream if the driver has shut down, as it does at exit.
    ///
    /// # Safety
    /// The context must be live, and must not end before [`cancel`](Self::cancel) has been called.
    pub unsafe fn launch_if_idle(
        &self,
        launch: impl Fn(Option<CUstream>) + Send + 'static,
    ) -> bool {
        if self.next.is_taken.swap(true, SeqCst) {
            return false;
        }
        let Self { context, stream, end, .. } = *self;
        // SAFETY: the caller's promise.
        if !unsafe { has_completed(context, end) } {
            self.next.is_taken.store(false, SeqCst);
            return false;
        }
        let enter = move || {
            let queue = |driver: &Driver| {
                let stream = with_exposed_provenance_mut(stream);
                launch(Some(stream));
                // SAFETY: both handles last as long as the context.
                unsafe { driver.cuEventRecord(with_exposed_provenance_mut(end), stream) }
            };
            // SAFETY: the caller's promise.
            if unsafe { in_context(with_exposed_provenance_mut(context), queue) }.is_none() {
                launch(None);
            }
        };
        *lock(&self.next.launch) = Some(Box::new(enter));
        REQUESTS.get().is_some_and(|requests| requests.send(self.next.clone()).is_ok())
    }

    /// Drops a launch that has been asked for, or waits for it if it has begun.
    pub fn cancel(&self) {
        self.next.finish(drop);
    }
}

/// Whether an event has completed, or never will because of a fault. Both are the addresses of handles.
///
/// # Safety
/// The context and its event must be live.
pub unsafe fn has_completed(context: usize, event: usize) -> bool {
    // SAFETY: the caller's promise.
    let query =
        |driver: &Driver| unsafe { driver.cuEventQuery(with_exposed_provenance_mut(event)) };
    // SAFETY: the caller's promise.
    let result = unsafe { in_context(with_exposed_provenance_mut(context), query) };
    // In a host function the driver may refuse every call, which says nothing about the event.
    !matches!(
        result.unwrap_or_else(|| query(driver())),
        CUDA_ERROR_NOT_READY | CUDA_ERROR_NOT_PERMITTED
    )
}
