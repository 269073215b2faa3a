//! Chooses when, and on which stream, a probe's second half runs.
//!
//! The second half is a kernel, so it finds no room while a persistent kernel fills the GPU. That kernel may
//! be waiting for a copy or for the host, so neither may wait for the second half. Therefore it is not queued
//! right after the probed launch, but at whichever of these comes first:
//!
//! - Right before a kernel that is ordered after the launch, since that kernel needs room too. If several
//!   streams have such a kernel, each gets a second half, and the first that runs takes the hashes.
//! - On our own stream, once the launch has ended. That is looked for after each of the host's waits, and
//!   before any work that may overwrite or free a window's bytes.
//!
//! If such work is queued while the launch is unfinished, the window is closed, and tells nothing.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use curail_order::OpId;
use curail_protocol::{AllocationKind, StepKind};
use curail_sys::CUstream;
use smallvec::SmallVec;

use crate::cpu::overlap;
use crate::model::memory::Touch;
use crate::model::operation::Steps;
use crate::model::probe::{Probe, Prober};
use crate::model::streams::{Context, Stream};
use crate::model::{Operation, model};
use crate::own_stream::wait_for_launches;
use crate::process::{IS_PROFILED, lock};

/// A kernel that never follows its pointer may be waiting for the very thread that frees the memory.
const LONGEST_WAIT_AT_FREE: Duration = Duration::from_secs(10);

/// The probes that the GPU has not finished with, each with its launch. The model's lock is taken under it.
static OPEN: Mutex<Vec<(OpId, OpenProbe)>> = Mutex::new(Vec::new());
/// Held while probes are ended on our own streams, and while a context ends.
static ENDING: Mutex<()> = Mutex::new(());

/// A probe whose first half has been queued.
#[derive(Clone)]
pub struct OpenProbe {
    context: Arc<Context>,
    probe: Arc<Probe>,
    /// A read of each window.
    windows: Arc<[Touch]>,
    /// Where second halves have been queued on the program's streams.
    second_halves: SmallVec<[OpId; 2]>,
}

impl OpenProbe {
    pub(super) fn new(context: Arc<Context>, probe: Arc<Probe>, windows: Vec<Touch>) -> Self {
        Self { context, probe, windows: windows.into(), second_halves: SmallVec::new() }
    }

    /// Marks the end of the probed launch, which `stream` has just been given.
    ///
    /// # Safety
    /// The stream must be live, and of the probe's context.
    pub unsafe fn mark_launch(&self, stream: &Stream) {
        // SAFETY: the caller's promise.
        if !self.prober().is_some_and(|it| unsafe { it.mark_launch(&self.probe, stream.handle()) })
        {
            self.close(|_| true);
        }
    }

    /// Keeps it until it has ended. `launch` is the probed operation.
    pub fn keep(self, launch: OpId) {
        lock(&OPEN).push((launch, self));
    }

    fn prober(&self) -> Option<&Prober> {
        self.context.prober.get()?.as_ref()
    }

    fn close(&self, wanted: impl Fn(&Touch) -> bool) {
        let windows = self.windows.iter().enumerate().filter(|(_, window)| wanted(window));
        windows.for_each(|(index, _)| self.probe.close(index));
    }

    /// Whether a window must be closed when the CPU or another API learns that the launch is over, since they
    /// may then write it unseen. Without concurrent managed access, the CPU may then also use managed memory,
    /// which any kernel of ours would take away from it.
    fn is_lost_at_handover(&self, window: &Touch) -> bool {
        use AllocationKind::{Device, StreamOrdered};
        !self.context.has_concurrent_managed_access
            || !matches!(window.allocation.kind, Device | StreamOrdered)
    }

    /// # Safety
    /// The stream must be live and of the probe's context.
    unsafe fn end_on(&self, stream: CUstream) {
        // SAFETY: the caller's promise, and a free closes the windows in its memory.
        if !self.prober().is_some_and(|it| unsafe { it.queue_second_half(&self.probe, stream) }) {
            self.close(|_| true);
        }
    }

    /// Also waits for the second half. It does nothing if an earlier one has found no room on the GPU.
    ///
    /// # Safety
    /// The caller must hold [`ENDING`], and the probe's context must be live.
    unsafe fn end_on_own_stream(&self) {
        let (Some(prober), own) = (self.prober(), self.clone()) else { return };
        // SAFETY: the caller's promise, and `around_teardown` waits for the launch.
        unsafe {
            if prober.own_stream.launch_if_idle(move |stream| own.end_on(stream)) {
                prober.wait_for_own_stream();
            }
        }
    }

    /// # Safety
    /// The probe's context must be live.
    unsafe fn has_launch_ended(&self) -> bool {
        // SAFETY: the caller's promise.
        self.prober().is_some_and(|it| unsafe { it.has_launch_ended(&self.probe) })
    }
}

/// Ends the probes that `operation` follows, if it is a kernel, and closes the windows that it would spoil.
/// It `hands_over` if it lets the CPU or another API learn that earlier work is done, with no call to wait.
///
/// # Safety
/// The program must be about to queue the operation on the stream.
pub unsafe fn before_operation(
    stream: &Stream,
    kind: StepKind,
    operation: &Operation,
    hands_over: bool,
) {
    let mut open = lock(&OPEN);
    open.retain(|(_, it)| !it.probe.is_unused());
    if open.is_empty() {
        return;
    }
    let (model, mut to_end, mut at_risk) = (model(), Vec::new(), Vec::new());
    let earlier = [&model.all_before(stream), &operation.after[..]].concat();
    let follows = |op: OpId| earlier.iter().any(|&last| model.order.precedes(op, last));
    let touches = operation.steps.iter().flat_map(Steps::as_slice).flat_map(|step| &step.touches);
    let written = touches.filter(|touch| touch.may_write());
    let is_spoiled = |it: &OpenProbe, is_later: bool, window: &Touch| {
        is_later && (operation.has_unknown_writes || hands_over && it.is_lost_at_handover(window))
            || written.clone().any(|touch| touch.meets(window))
    };
    for (launch, it) in open.iter_mut() {
        if it.second_halves.iter().any(|&half| follows(half)) || it.probe.is_over() {
            continue;
        }
        let is_later = follows(*launch);
        let can_end = kind == StepKind::Kernel && it.context.id == stream.context.id;
        if is_later && can_end && !IS_PROFILED.load(Relaxed) {
            it.second_halves.push(model.next_on(stream));
            to_end.push(it.clone());
        } else if it.windows.iter().any(|window| is_spoiled(it, is_later, window)) {
            at_risk.push((it.clone(), is_later));
        }
    }
    drop((model, open));
    if !at_risk.is_empty() {
        end_finished();
    }
    // The race check knows of a write that is not ordered after the launch, and allows for it.
    for (it, is_later) in at_risk.iter().filter(|(_, is_later)| *is_later || kind == StepKind::Free)
    {
        it.close(|window| is_spoiled(it, *is_later, window));
        it.probe.wait_for_readers();
    }
    // SAFETY: the caller's promise, and these probes are of the stream's context.
    to_end.iter().for_each(|it| unsafe { it.end_on(stream.handle()) });
}

/// Ends the probes whose launches have ended, on our own streams. This must come between a wait and the
/// return to the program, which may then write the windows.
pub fn end_finished() {
    if lock(&OPEN).is_empty() {
        return;
    }
    let _alone = lock(&ENDING);
    let open = lock(&OPEN).clone();
    for (launch, it) in open.iter().filter(|(_, it)| !it.probe.is_over()) {
        let is_observed = model().order.is_observed(*launch);
        // SAFETY: the lock keeps the context alive, and a free closes the windows in its memory.
        unsafe {
            if (is_observed || it.second_halves.is_empty())
                && !IS_PROFILED.load(Relaxed)
                && it.has_launch_ended()
            {
                it.end_on_own_stream();
            }
        }
        if is_observed {
            it.close(|window| it.is_lost_at_handover(window));
        }
    }
    // A second half that found no room runs when the program's kernels have ended. Without concurrent
    // managed access, the CPU may use managed memory only once that half has been waited for too.
    for (_, it) in open.iter().filter(|(_, it)| !it.context.has_concurrent_managed_access) {
        if model().jetson.is_idle() {
            // SAFETY: the lock keeps the context alive.
            it.prober().inspect(|prober| unsafe { prober.wait_for_own_stream() });
        }
    }
    model().backlog.catch_up(false);
}

/// Ends the probes that have windows in `bytes`, which a call that may block is about to free.
pub fn before_free(bytes: &Range<u64>) {
    let is_running = || {
        let _alone = lock(&ENDING);
        let needed = with_windows_in(bytes).into_iter().filter(|it| !it.probe.is_over());
        // SAFETY: the lock keeps the context alive.
        needed.into_iter().any(|it| !unsafe { it.has_launch_ended() })
    };
    if with_windows_in(bytes).is_empty() {
        return;
    }
    let start = Instant::now();
    while is_running() && start.elapsed() < LONGEST_WAIT_AT_FREE {
        std::thread::sleep(Duration::from_micros(100));
    }
    end_finished();
    give_up_on(bytes);
}

/// Closes the windows in `bytes`, which a kernel of ours must no longer read.
pub fn give_up_on(bytes: &Range<u64>) {
    for it in with_windows_in(bytes) {
        it.close(|window| overlap(&window.span(), bytes));
        it.probe.wait_for_readers();
    }
}

fn with_windows_in(bytes: &Range<u64>) -> Vec<OpenProbe> {
    let has_any = |it: &&OpenProbe| it.windows.iter().any(|window| overlap(&window.span(), bytes));
    lock(&OPEN).iter().map(|(_, it)| it).filter(has_any).cloned().collect()
}

/// Runs a call that may end `context`, and that says whether it has. Ends the context's last probes.
pub fn around_teardown(context: &Context, call: impl FnOnce() -> bool) -> bool {
    end_finished();
    let _alone = lock(&ENDING);
    wait_for_launches();
    let has_ended = call();
    lock(&OPEN).retain(|(_, it)| !has_ended || it.context.id != context.id);
    has_ended
}
