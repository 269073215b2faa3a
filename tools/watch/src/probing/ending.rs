//! Chooses when, and on which stream, a probe's second half runs.
//!
//! The second half is a kernel, so it finds no room while a persistent kernel fills the GPU. That kernel may
//! be waiting for a copy or for the host, so neither may wait for the second half. Therefore it is not queued
//! right after the probed launch, but at whichever of these comes first:
//!
//! - Right before a kernel that is ordered after the launch, since that kernel needs room too. The thread that
//!   launches that kernel waits for the probed launch, and then for the half on our own stream. A timed run
//!   queues the half on that kernel's stream instead. If several streams have such a kernel, each then gets a
//!   second half, and the first that runs takes the hashes.
//! - On our own stream, once the launch has ended. That is looked for in the background, after each of the
//!   host's waits, and before any work that may overwrite or free a window's bytes.
//!
//! If such work is queued while the launch is unfinished, the window is closed, and tells nothing.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use curail_order::OpId;
use curail_protocol::StepKind;

use super::open::{OPEN, OWN_STREAMS, OpenProbe, open_probes};
use super::patience;
use crate::cpu::overlap;
use crate::model::memory::Touch;
use crate::model::operation::Steps;
use crate::model::streams::{Context, Stream};
use crate::model::{Gate, Operation, model};
use crate::persistent::wait_while;
use crate::process::{IS_PROFILED, SETTINGS, lock};

/// Ends the probes that `operation` follows, if it is a kernel, and closes the windows that it would spoil.
/// It `hands_over` if it lets the CPU or another API learn that earlier work is done, with no call to wait.
/// No probe is ended unless the GPU `has_room`.
///
/// # Safety
/// The program must be about to queue the operation on the stream.
pub unsafe fn before_operation(
    stream: &Stream,
    kind: StepKind,
    operation: &Operation,
    hands_over: bool,
    has_room: bool,
) {
    let mut open = lock(&OPEN);
    // SAFETY: a context's probes are dropped under this lock before it ends.
    open.retain(|it| !unsafe { it.is_finished() });
    if open.is_empty() {
        return;
    }
    let (current, mut to_end, mut at_risk) = (model(), Vec::new(), Vec::new());
    let earlier = [&current.all_before(stream), &operation.after[..]].concat();
    let precedes = |op: OpId, last: OpId| match op.stream == last.stream {
        true => op.seq <= last.seq,
        false => current.order.precedes(op, last),
    };
    let follows =
        |op: OpId| op.stream == stream.id || earlier.iter().any(|&last| precedes(op, last));
    let touches = operation.steps.iter().flat_map(Steps::as_slice).flat_map(|step| &step.touches);
    let written = touches.filter(|touch| touch.may_write());
    // Work behind a gate may follow any launch, and a write may open a gate with unknown work behind it.
    let is_gated = current.gate_before(current.tail(stream)) >= Some(Gate::Flag);
    let may_open_gate =
        current.has_flag_gates() && (hands_over || written.clone().next().is_some());
    let spoils_all = operation.has_unknown_writes || may_open_gate;
    let is_spoiled = |it: &OpenProbe, may_follow: bool, window: &Touch| {
        may_follow && (spoils_all || hands_over && it.is_lost_at_handover(window))
            || written.clone().any(|touch| touch.meets(window))
    };
    for it in open.iter() {
        if lock(&it.second_halves).iter().any(|&half| follows(half)) || it.probe.is_over() {
            continue;
        }
        let is_later = it.launch.get().is_some_and(|&launch| follows(launch));
        let can_end = has_room && kind == StepKind::Kernel && it.context.id == stream.context.id;
        if is_later && can_end && !IS_PROFILED.load(Relaxed) {
            to_end.push(it.clone());
        } else if it.windows.iter().any(|window| is_spoiled(it, is_later || is_gated, window)) {
            at_risk.push((it.clone(), is_later || is_gated));
        }
    }
    drop((current, open));
    if !at_risk.is_empty() {
        end_finished();
    }
    // The race check knows of a write that is not ordered with the launch, and allows for it.
    for (it, may_follow) in at_risk {
        it.close(|window| {
            (may_follow || kind == StepKind::Free) && is_spoiled(&it, may_follow, window)
        });
    }
    // SAFETY: the caller's promise, and the probes are of the stream's context.
    unsafe { end_before_kernel(&to_end, stream) };
}

/// Ends probes whose launches come before the kernel that is about to be launched on `stream`.
///
/// # Safety
/// The stream must be live, and of the probes' context.
unsafe fn end_before_kernel(probes: &[Arc<OpenProbe>], stream: &Stream) {
    if SETTINGS.is_timed {
        for it in probes {
            // SAFETY: the caller's promise.
            unsafe { it.end_on(stream.handle()) };
            let position = model().next_on(stream);
            lock(&it.second_halves).push(position);
        }
    } else if !probes.is_empty() {
        // SAFETY: the caller's promise keeps the context alive.
        let have_ended = || probes.iter().all(|it| unsafe { it.has_launch_ended() });
        patience::wait_for_work_before(stream, have_ended);
        end_finished();
        probes.iter().for_each(|it| it.give_up());
    }
}

/// Ends the probes whose launches have ended, on our own streams. This must come between a wait and the
/// return to the program, which may then write the windows.
pub fn end_finished() {
    if lock(&OPEN).is_empty() {
        return;
    }
    let _alone = lock(&OWN_STREAMS);
    let open = open_probes(|_| true);
    for it in open.iter().filter(|it| !it.probe.is_over()) {
        let is_observed = it.launch.get().is_some_and(|&op| model().order.is_observed(op));
        let is_due = is_observed || lock(&it.second_halves).is_empty();
        // SAFETY: the lock keeps the context alive, and `before_teardown` cancels the launch.
        unsafe {
            if is_due && !IS_PROFILED.load(Relaxed) && it.has_launch_ended() {
                it.run_on_own_stream(OpenProbe::end_on);
            }
        }
        if is_observed {
            it.close(|window| it.is_lost_at_handover(window));
        }
    }
    // A second half that found no room runs when the program's kernels have ended. Without concurrent
    // managed access, the CPU may use managed memory only once that half has been waited for too.
    let restricted = open.iter().find(|it| !it.context.has_concurrent_managed_access);
    if let Some(prober) = restricted.filter(|_| model().jetson.is_idle()).and_then(|it| it.prober())
    {
        // SAFETY: the lock keeps the context alive.
        unsafe { prober.wait_for_own_stream() };
    }
    model().backlog.catch_up(false);
}

/// Ends the probes that have windows in `bytes`, which a call that may block is about to free.
pub fn before_free(bytes: &Range<u64>) {
    wait_and_end(|it| it.windows.iter().any(|window| overlap(&window.span(), bytes)));
    give_up_on(bytes);
}

/// Whether a half has yet to run on one of the program's streams in the context of `stream`, other than that one.
pub fn has_half_on_other_stream(stream: &Stream) -> bool {
    let is_elsewhere = |op: &OpId| op.stream != stream.id;
    let has_half_queued = |it: &OpenProbe| {
        let has_first = !it.probe.has_begun() && it.launch.get().is_some_and(is_elsewhere);
        let has_second = !it.probe.has_ended() && lock(&it.second_halves).iter().any(is_elsewhere);
        it.context.id == stream.context.id && (has_first || has_second)
    };
    !open_probes(has_half_queued).is_empty()
}

/// Closes the windows in `bytes`, which a kernel of ours must no longer read.
pub fn give_up_on(bytes: &Range<u64>) {
    let is_within = |window: &Touch| overlap(&window.span(), bytes);
    open_probes(|it| it.windows.iter().any(is_within)).iter().for_each(|it| it.close(is_within));
}

/// Ends the probes of a context that may be about to end.
pub fn before_teardown(context: &Context) {
    wait_and_end(|it| it.context.id == context.id);
    let alone = lock(&OWN_STREAMS);
    let left = Vec::from_iter(lock(&OPEN).extract_if(.., |it| it.context.id == context.id));
    drop(alone);
    left.iter().for_each(|it| it.close(|_| true));
    context.prober.get().into_iter().flatten().for_each(|prober| prober.own_stream.cancel());
}

/// Gives the launches of the `wanted` probes some time to end, and then ends those probes.
fn wait_and_end(wanted: impl Fn(&OpenProbe) -> bool) {
    let unfinished = || open_probes(|it| wanted(it) && !it.probe.is_over());
    if unfinished().is_empty() {
        return;
    }
    let is_running = || {
        let _alone = lock(&OWN_STREAMS);
        // SAFETY: the lock keeps the context alive.
        unfinished().iter().any(|it| !unsafe { it.has_launch_ended() })
    };
    wait_while(is_running);
    end_finished();
}
