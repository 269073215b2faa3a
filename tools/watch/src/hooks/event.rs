//! Events: what each one stands for, and the waits for it.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use curail_order::OpId;
use curail_protocol::{Accessor, Observed, SiteId, StepKind};
use curail_sys::*;
use smallvec::{SmallVec, smallvec};

use super::stream::wait;
use crate::call::Call;
use crate::lookup::{check_context, current_context, stream_of};
use crate::model::streams::{Event, EventState, Stream};
use crate::model::{Gate, Operation, model};
use crate::process::lock;
use crate::submit::{QUEUED, Request, submit};
use crate::{log, site};

const MOST_EARLY_WAITS: usize = 1024;

static EARLY_WAITS: Mutex<Vec<EarlyWait>> = Mutex::new(Vec::new());

/// A wait for an event that had not been recorded.
struct EarlyWait {
    /// The event, and the stream or zero for the host.
    waiter: (usize, u64),
    site: SiteId,
    /// The count of its finding.
    count: &'static AtomicU64,
}

thread_local! {
    /// The event that the thread has made last, and how many operations it had queued by then.
    static NEWEST: Cell<(usize, u64)> = const { Cell::new((0, 0)) };
}

hooks! {
    cuEventCreate => |call, it| it.forward(call).then(|| {
        let is_shared = it.Flags & CU_EVENT_INTERPROCESS != 0;
        let state = if is_shared { EventState::Foreign } else { EventState::NeverRecorded };
        NEWEST.set(((*it.phEvent).addr(), QUEUED.get()));
        let event = Event { context: current_context(call)?, made: call.site().clone(), state, is_shared };
        model().handles.events.insert((*it.phEvent).addr(), event)
    });
    cuEventDestroy_v2 => |_call, it| model().handles.events.remove(&it.hEvent.addr());
    cuEventRecord | cuEventRecordWithFlags => |call, it| record(call, it.hEvent, it.hStream, || it.forward(call));
    cuStreamWaitEvent => |call, it| submit(call, it.hStream, || it.forward(call), |stream| {
        let mut request = Request::new(StepKind::Order);
        add_wait(call, &mut request.operation, it.hEvent, stream);
        request
    });
    cuEventSynchronize | cuEventQuery => |call, it| {
        let state = state_of(it.hEvent);
        match (wait(call, || it.forward(call)), state) {
            (true, EventState::Recorded(ops, wait)) => {
                excuse(call, it.hEvent, 0);
                model().observe(&ops, wait);
            }
            // With no work since its making, the wait cannot be meant for any. That is how a program,
            // or curail, has the driver write out what kernels have printed.
            (true, EventState::NeverRecorded) if call.name == "cuEventSynchronize" && NEWEST.get() == (it.hEvent.addr(), QUEUED.get()) => {
                excuse(call, it.hEvent, 0);
                set_state(it.hEvent, EventState::Recorded(SmallVec::new(), None));
            }
            (true, EventState::NeverRecorded) if !call.name.ends_with("Query") => _ = never_recorded(call, it.hEvent, None),
            _ => {}
        }
    };
    // A time can be had only if both events have completed.
    cuEventElapsedTime | cuEventElapsedTime_v2 => |call, it| {
        let states = [it.hStart, it.hEnd].map(state_of);
        for state in it.forward(call).then_some(states).into_iter().flatten() {
            if let EventState::Recorded(ops, _) = state {
                model().observe(&ops, None);
            }
        }
    };
    // These stand for all the work of a context, which is taken to be all the work there is.
    cuCtxRecordEvent | cuGreenCtxRecordEvent => |call, it| it.forward(call).then(|| {
        let ops = model().unobserved(|_| true);
        set_state(it.hEvent, EventState::Recorded(ops.into(), None))
    });
    // All later work of a context waits, so it is as if the host had.
    cuCtxWaitEvent | cuGreenCtxWaitEvent => |call, it| {
        if let (EventState::Recorded(ops, _), true) = (state_of(it.hEvent), it.forward(call)) {
            model().observe(&ops, None);
        }
    };
}

fn state_of(event: CUevent) -> EventState {
    model()
        .handles
        .events
        .get(&event.addr())
        .map_or(EventState::Foreign, |known| known.state.clone())
}

fn set_state(event: CUevent, state: EventState) {
    if let Some(known) = model().handles.events.get_mut(&event.addr()) {
        known.state = state;
    }
}

/// Notes that something other than a plain record, such as a graph, completes `event` with `op`.
pub(super) fn complete_with(event: CUevent, op: OpId) {
    set_state(event, EventState::Recorded(smallvec![op], None));
}

fn record(call: &Call, event: CUevent, handle: CUstream, forward: impl FnOnce() -> bool) {
    let mut request = Request::new(StepKind::Order);
    // Another process may be waiting for such an event, to write memory that it shares with this one.
    request.operation.has_unknown_writes =
        model().handles.events.get(&event.addr()).is_none_or(|known| known.is_shared);
    match (submit(call, handle, forward, |_| request), call.result.get()) {
        (Some((stream, op)), _) => {
            let (site, mut model) = (call.site().clone(), model());
            let wait = model.wait_for(&stream, site, true);
            if let Some(known) = model.handles.events.get_mut(&event.addr()) {
                known.state = EventState::Recorded(smallvec![op], Some(wait));
            }
        }
        // It has been captured, so outside its graph it stands for nothing.
        (None, Some(CUDA_SUCCESS)) => set_state(event, EventState::Recorded(SmallVec::new(), None)),
        (None, _) => {
            let home = model().handles.events.get(&event.addr()).map(|known| known.context.clone());
            if let Some((home, stream)) = home.zip(stream_of(call, handle)) {
                check_context(call, "event", &home, &stream.context);
            }
        }
    }
}

/// Makes `operation`, which is for `stream`, wait for `event`.
pub(super) fn add_wait(
    call: &Call,
    operation: &mut Operation,
    event: CUevent,
    stream: &Arc<Stream>,
) {
    match state_of(event) {
        EventState::Recorded(ops, wait) => {
            excuse(call, event, stream.id);
            operation.after.extend(ops);
            operation.wait = wait;
        }
        EventState::Foreign => operation.gate = Some(Gate::Any),
        EventState::NeverRecorded => _ = never_recorded(call, event, Some(stream)),
    }
}

fn never_recorded(call: &Call, event: CUevent, stream: Option<&Stream>) -> Option<()> {
    (!site::is_called_by_vendor()).then_some(())?;
    let site = call.site();
    let made = model().handles.events.get(&event.addr())?.made.clone();
    let (waiter, mut all) =
        ((event.addr(), stream.map_or(0, |stream| stream.id)), lock(&EARLY_WAITS));
    let is_known = all.iter().any(|early| (early.waiter, early.site) == (waiter, site.id));
    if all.len() < MOST_EARLY_WAITS && !is_known {
        let count = log::report(("never recorded", site.id, made.id), || {
            let waiter = Accessor {
                kind: StepKind::Order,
                kernel: None,
                stream: stream.map(Stream::name),
                writes: false,
                is_atomic: false,
                site: site.sent(),
                launch: None,
            };
            Observed::NeverRecorded { waiter, event_made: made.sent() }
        })?;
        all.push(EarlyWait { waiter, site: site.id, count });
    }
    Some(())
}

/// A loop may wait for the last round's event in its first round too. That shows when the same waiter,
/// or the same line, later waits for a recorded event. The first wait was then no mistake.
fn excuse(call: &Call, event: CUevent, stream: u64) {
    if !lock(&EARLY_WAITS).is_empty() {
        let here = call.site().id;
        let is_excused =
            |early: &mut EarlyWait| early.waiter == (event.addr(), stream) || early.site == here;
        for early in lock(&EARLY_WAITS).extract_if(.., is_excused) {
            early.count.fetch_sub(1, Relaxed);
        }
    }
}
