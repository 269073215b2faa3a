//! The probes whose first half has been queued, and that the GPU has not finished with.

use std::sync::{Arc, Mutex, OnceLock};

use curail_order::OpId;
use curail_protocol::AllocationKind;
use curail_sys::CUstream;
use smallvec::SmallVec;

use crate::model::memory::Touch;
use crate::model::probe::{Probe, Prober};
use crate::model::streams::{Context, Stream};
use crate::process::lock;

/// The model's lock may be taken under this one.
pub(super) static OPEN: Mutex<Vec<Arc<OpenProbe>>> = Mutex::new(Vec::new());

pub struct OpenProbe {
    pub(super) context: Arc<Context>,
    pub(super) probe: Arc<Probe>,
    /// A read of each window.
    pub(super) windows: Vec<Touch>,
    /// The probed operation, once the model has it.
    pub launch: OnceLock<OpId>,
    /// Where second halves have been queued on the program's streams.
    pub(super) second_halves: Mutex<SmallVec<[OpId; 2]>>,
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
        let mark = |prober: &Prober| unsafe { prober.mark_launch(&self.probe, stream.handle()) };
        if !is_queued || !self.prober().is_some_and(mark) {
            self.close(|_| true);
        }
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

    /// Runs a second half and waits for it. Does nothing while an earlier one has no room on the GPU.
    ///
    /// # Safety
    /// The probe's context must not end before its own stream's launches have been cancelled.
    pub(super) unsafe fn end_on_own_stream(self: &Arc<Self>) {
        let (Some(prober), own) = (self.prober(), self.clone()) else { return };
        let end = move |stream| match stream {
            // SAFETY: the stream is our own, and of the probe's context.
            Some(stream) => unsafe { own.end_on(stream) },
            None => own.close(|_| true),
        };
        // SAFETY: the caller's promise.
        unsafe {
            if prober.own_stream.launch_if_idle(end) {
                prober.wait_for_own_stream();
            }
        }
    }

    /// # Safety
    /// The probe's context must be live.
    pub(super) unsafe fn has_launch_ended(&self) -> bool {
        // SAFETY: the caller's promise.
        let has_ended = |prober: &Prober| unsafe { prober.has_launch_ended(&self.probe) };
        self.launch.get().is_some() && self.prober().is_some_and(has_ended)
    }
}
