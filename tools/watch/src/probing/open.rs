//! The probes that have begun, and that the GPU has not finished with.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};

use curail_order::OpId;
use curail_protocol::{AllocationKind, Counter};
use curail_sys::CUstream;
use smallvec::SmallVec;

use super::patience;
use crate::log;
use crate::model::memory::Touch;
use crate::model::probe::{Probe, Prober};
use crate::model::streams::{Context, Stream};
use crate::process::lock;
use crate::submission::Submission;

/// The model's lock may be taken under this one.
pub(super) static OPEN: Mutex<Vec<Arc<OpenProbe>>> = Mutex::new(Vec::new());

/// Held while a probe uses one of our own streams, or asks the driver about a launch on another thread's behalf.
/// A context's probes are dropped under it before the context ends.
pub(super) static OWN_STREAMS: Mutex<()> = Mutex::new(());

pub struct OpenProbe {
    pub(super) context: Arc<Context>,
    pub(super) probe: Arc<Probe>,
    /// A read of each window.
    pub(super) windows: Vec<Touch>,
    /// The probed operation, once the model has it.
    pub(super) launch: OnceLock<OpId>,
    /// Where second halves have been queued on the program's streams.
    pub(super) second_halves: Mutex<SmallVec<[OpId; 2]>>,
    /// Whether our own stream has been given one of its halves, and has not been seen to finish that.
    pub(super) is_on_own_stream: AtomicBool,
}

/// The open probes that are `wanted`.
pub(super) fn open_probes(wanted: impl Fn(&OpenProbe) -> bool) -> Vec<Arc<OpenProbe>> {
    lock(&OPEN).iter().filter(|it| wanted(it)).cloned().collect()
}

impl OpenProbe {
    /// Marks the end of the probed launch, which `stream` has just been given if it `is_queued`.
    ///
    /// # Safety
    /// The stream must be live, and of the probe's context.
    pub unsafe fn mark_launch(&self, stream: &Stream, is_queued: bool) {
        // SAFETY: the caller's promise.
        if !is_queued || !unsafe { self.mark(stream) } {
            self.close(|_| true);
        }
    }

    /// Lets later operations see which one the probed launch is. If another thread has been queuing work on the
    /// stream meanwhile, that work may have come between the two halves, so the probe is given up.
    pub fn set_launch(&self, launch: OpId, submission: &Submission) {
        // Another call takes this lock after it has begun, so either it is noticed here or it sees the launch.
        let _open = lock(&OPEN);
        if !submission.is_alone() {
            self.give_up();
        }
        _ = self.launch.set(launch);
    }

    /// Waits for the work that comes before the probed launch, and then runs the first half on our own stream.
    /// Gives the probe up if either takes too long.
    ///
    /// # Safety
    /// The program must be about to make the launch on this stream.
    pub(super) unsafe fn begin_on_own_stream(self: &Arc<Self>, stream: &Stream) {
        // SAFETY: the caller's promise keeps the context alive.
        let has_reached_mark = || unsafe { self.has_reached_mark() };
        // SAFETY: the caller's promise.
        if unsafe { self.mark(stream) } && patience::wait_for_work_before(stream, has_reached_mark)
        {
            let _alone = lock(&OWN_STREAMS);
            // SAFETY: the caller's promise, and `before_teardown` cancels the launch.
            unsafe { self.run_on_own_stream(Self::begin_on) };
        }
        if !self.probe.has_begun() {
            self.give_up();
        }
    }

    /// Closes the windows that still lack a hash, and has the report say so.
    pub(super) fn give_up(&self) {
        if !self.probe.is_over() {
            log::count(Counter::ProbesGivenUp);
        }
        self.close(|_| true);
    }

    /// Whether it is over, and the GPU has finished with it.
    ///
    /// # Safety
    /// The probe's context must be live.
    pub(super) unsafe fn is_finished(&self) -> bool {
        // SAFETY: the caller's promise.
        let is_idle = |prober: &Prober| unsafe { prober.own_stream.is_idle() };
        self.probe.is_unused()
            && (!self.is_on_own_stream.load(SeqCst) || self.prober().is_some_and(is_idle))
    }

    pub(super) fn prober(&self) -> Option<&Prober> {
        self.context.prober.get()?.as_ref()
    }

    /// Closes the windows that are `wanted`. Once this returns, no kernel of ours reads them.
    pub(super) fn close(&self, wanted: impl Fn(&Touch) -> bool) {
        let windows = self.windows.iter().enumerate().filter(|(_, window)| wanted(window));
        windows.for_each(|(index, _)| self.probe.close(index));
        self.probe.wait_for_readers();
    }

    /// Whether a window must be closed when the CPU or another API learns that the launch is over, since they
    /// may then write it unseen. Without concurrent managed access, the CPU may then also use managed memory,
    /// which any kernel of ours would take away from it.
    pub(super) fn is_lost_at_handover(&self, window: &Touch) -> bool {
        use AllocationKind::{Device, StreamOrdered};
        !self.context.has_concurrent_managed_access
            || !matches!(window.allocation.kind, Device | StreamOrdered)
    }

    /// Queues the first half.
    ///
    /// # Safety
    /// The stream must be live, and of the probe's context.
    pub(super) unsafe fn begin_on(&self, stream: CUstream) {
        // SAFETY: the caller's promise, and a free closes the windows in its memory.
        if !self.prober().is_some_and(|it| unsafe { it.queue_first_half(&self.probe, stream) }) {
            self.close(|_| true);
        }
    }

    /// Queues a second half.
    ///
    /// # Safety
    /// The stream must be live, and of the probe's context.
    pub(super) unsafe fn end_on(&self, stream: CUstream) {
        // SAFETY: the caller's promise, and a free closes the windows in its memory.
        if !self.prober().is_some_and(|it| unsafe { it.queue_second_half(&self.probe, stream) }) {
            self.close(|_| true);
        }
    }

    /// Has `queue` put a half on our own stream, and waits for that half. Does nothing while an earlier half
    /// has no room on the GPU.
    ///
    /// # Safety
    /// The probe's context must not end before its own stream's launches have been cancelled.
    pub(super) unsafe fn run_on_own_stream(self: &Arc<Self>, queue: unsafe fn(&Self, CUstream)) {
        let (Some(Prober { own_stream, .. }), own) = (self.prober(), self.clone()) else { return };
        let launch = move |stream| match stream {
            // SAFETY: the stream is our own, and of the probe's context.
            Some(stream) => unsafe { queue(&own, stream) },
            None => own.close(|_| true),
        };
        // SAFETY: the caller's promise.
        let is_idle = || unsafe { own_stream.is_idle() };
        if is_idle() {
            self.is_on_own_stream.store(true, SeqCst);
            // SAFETY: the caller's promise.
            let is_queued = unsafe { own_stream.launch_if_idle(launch) };
            self.is_on_own_stream.store(is_queued && !patience::wait_for_half(is_idle), SeqCst);
        }
    }

    /// # Safety
    /// The probe's context must be live.
    pub(super) unsafe fn has_launch_ended(&self) -> bool {
        // SAFETY: the caller's promise.
        self.launch.get().is_some() && unsafe { self.has_reached_mark() }
    }

    /// # Safety
    /// The stream must be live, and of the probe's context.
    unsafe fn mark(&self, stream: &Stream) -> bool {
        // SAFETY: the caller's promise.
        self.prober().is_some_and(|it| unsafe { it.mark(&self.probe, stream.handle()) })
    }

    /// # Safety
    /// The probe's context must be live.
    unsafe fn has_reached_mark(&self) -> bool {
        // SAFETY: the caller's promise.
        self.prober().is_some_and(|it| unsafe { it.has_reached_mark(&self.probe) })
    }
}
