//! Times operations with a pair of events, and calls with the host's clock.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};

use curail_analysis::trace::format::{ContextFacts, DeviceFacts, StreamFacts};
use curail_analysis::trace::{BRIEF_CALL, Bracketed, HostActivity, Recorder, TimingEvent};
use curail_order::{Access, Claim, OpId};
use curail_protocol::{Counter, Message, StepKind, TimedAccess, TimedWork};
use curail_sys::*;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::call::Call;
use crate::log;
use crate::model::memory::Touch;
use crate::model::model;
use crate::model::operation::Steps;
use crate::model::step::Step;
use crate::model::streams::{Context, Stream, attribute};
use crate::process::{SETTINGS, ask, driver, in_context, lock, thread_id};

/// With this many operations untimed, those that have finished are timed without a wait of the host's.
const MOST_PENDING: usize = 4096;
/// This bounds the size of an operation's record.
const MOST_ACCESSES: usize = 32;

/// Driver calls are made under this lock, and the model's is taken.
static TIMELINE: LazyLock<Mutex<Timeline>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct Timeline {
    recorder: Recorder<Event, (TimedWork, Option<Steps>)>,
    /// By context.
    pools: FxHashMap<u64, Arc<EventPool>>,
    described: FxHashSet<u64>,
}

/// One context's events that are not in use.
struct EventPool {
    context: Arc<Context>,
    spare: Mutex<Vec<usize>>,
}

/// It goes back to its pool when it is dropped.
struct Event(usize, Arc<EventPool>);

/// The two events around an operation.
pub struct Timing {
    events: [Event; 2],
    submitted: u64,
}

/// Which operations to time.
#[derive(Clone, Copy, PartialEq)]
enum ReadyForTiming {
    /// Those that the host has waited for, which takes no query.
    Observed,
    Finished,
}

/// Whether the timeline has room for one more record.
///
/// A run is timed only on request. An event with a time waits for the kernel before it in a way that blocks
/// a hardware queue, and so holds up the other streams on that queue.
pub fn admits() -> bool {
    static OFFERED: AtomicU64 = AtomicU64::new(0);
    if !SETTINGS.is_timed {
        return false;
    }
    let has_room = OFFERED.load(Relaxed) < SETTINGS.timeline_records;
    if has_room {
        _ = OFFERED.fetch_add(1, Relaxed)
    } else {
        log::count(Counter::RecordsDropped)
    }
    has_room
}

/// The host's time in nanoseconds. All processes share it, except on the simulator.
pub fn now() -> u64 {
    static VIRTUAL: LazyLock<Option<extern "C" fn(u64) -> u64>> = LazyLock::new(|| {
        // SAFETY: curail_sim.h declares the function so.
        driver()
            .symbol("curail_sim_advance_clock")
            .map(|at| unsafe { std::mem::transmute::<*mut c_void, _>(at) })
    });
    if let Some(advance_by) = *VIRTUAL {
        return advance_by(0);
    }
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live local.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Records that `call` has spent the host's time since `start` on `category`.
pub fn note_call(call: &Call, category: HostActivity, start: u64) {
    let time = start..now();
    if time.end - time.start >= BRIEF_CALL && admits() {
        let (function, site, thread) = (call.function().into(), call.site().sent(), thread_id());
        log::send_to_timeline(&Message::Call { category, function, site, thread, time });
    }
}

pub fn note_wait(waiter: OpId, awaited: OpId) {
    if waiter.stream != awaited.stream && admits() {
        log::send_to_timeline(&Message::Wait {
            waiter: (waiter.stream, waiter.seq),
            awaited: (awaited.stream, awaited.seq),
        });
    }
}

/// Records the event before an operation, if the timeline has room. An operation that `may_not_end` before
/// other streams' work is left out, because the event after it could hold up that work.
///
/// # Safety
/// The stream must be live, as it is during a call on it.
pub unsafe fn begin(stream: &Stream, may_not_end: bool) -> Option<Timing> {
    admits().then_some(())?;
    if may_not_end {
        log::count(Counter::Untimed);
        return None;
    }
    log::count(Counter::TimingsBegun);
    let mut timeline = lock(&TIMELINE);
    if timeline.recorder.unfinished() >= MOST_PENDING {
        timeline.harvest(ReadyForTiming::Finished);
    }
    let pool = timeline
        .pools
        .entry(stream.context.id)
        .or_insert_with(|| EventPool::new(&stream.context))
        .clone();
    if timeline.described.insert(stream.id) {
        let (id, label, context, kind) =
            (stream.id, stream.label.clone(), stream.context.id, stream.kind);
        log::send_to_timeline(&Message::Stream(StreamFacts {
            id,
            label,
            context,
            kind,
            out_of_order: false,
        }));
    }
    drop(timeline);
    let timing = Timing { events: [pool.take()?, pool.take()?], submitted: now() };
    // SAFETY: the caller's promise.
    unsafe { timing.events[0].record(stream) }.then_some(timing)
}

/// Times the operations that the host has waited for.
pub fn harvest_observed() {
    lock(&TIMELINE).harvest(ReadyForTiming::Observed);
}

/// Whether any operation that is being timed has yet to end.
pub fn has_unfinished() -> bool {
    let mut timeline = lock(&TIMELINE);
    timeline.harvest(ReadyForTiming::Finished);
    timeline.recorder.unfinished() > 0
}

/// Runs a call that may end `context`, with none of its events in use. `call` says whether it has.
pub fn around_teardown(context: &Context, call: impl FnOnce() -> bool) {
    let mut timeline = lock(&TIMELINE);
    timeline.harvest(ReadyForTiming::Finished);
    if call() {
        timeline.recorder.forget(context.id);
        timeline.pools.remove(&context.id);
    }
}

/// Lets go of all events, as the runtime API may end their contexts unseen when the program exits.
pub fn close() {
    let mut timeline = lock(&TIMELINE);
    timeline.harvest(ReadyForTiming::Finished);
    *timeline = Timeline::default();
}

impl Timeline {
    fn harvest(&mut self, which: ReadyForTiming) {
        let is_over = |pending: &Bracketed<Event, (TimedWork, _)>| {
            let (stream, seq) = pending.work.0.id;
            (which == ReadyForTiming::Finished || model().order.is_observed(OpId { stream, seq }))
                && pending.end.query() != Some(CUDA_ERROR_NOT_READY)
        };
        self.recorder.collect(usize::MAX, is_over, |(work, steps), times| {
            if let Some(run) = times {
                let (accesses, is_complete) =
                    accesses_of(steps.as_ref().map_or(&[], Steps::as_slice));
                let is_partial = work.is_partial || !is_complete;
                log::send_to_timeline(&Message::Operation(TimedWork {
                    run,
                    accesses,
                    is_partial,
                    ..work
                }));
            }
        });
    }
}

/// What finished steps may have touched, and whether that seems to be all. It errs towards more, so that
/// no advice rests on a dependency that was missed.
fn accesses_of(steps: &[Arc<Step>]) -> (Vec<TimedAccess>, bool) {
    let mut touches =
        steps.iter().flat_map(|step| step.touches.iter().map(move |touch| (step, touch)));
    let access = |(step, touch): (&Arc<Step>, &Touch)| {
        let direction =
            step.kernel.as_ref().map_or(Some(touch.claim.access), |it| it.direction(touch, false));
        let Claim { resource, range, .. } =
            touch.allocation.claim(touch.span().start..touch.reach().end, Access::Read);
        let made =
            touch.buffer.as_ref().map_or(&touch.allocation.made, |buffer| &buffer.made).sent();
        TimedAccess {
            memory: resource as u64,
            made,
            range,
            writes: direction != Some(Access::Read),
        }
    };
    let accesses = Vec::from_iter(touches.by_ref().take(MOST_ACCESSES).map(access));
    // A kernel that is not seen to write anything writes something that is not seen.
    let has_effect = accesses.iter().any(|it| it.writes)
        || steps.iter().any(|step| step.kind == StepKind::Download);
    (accesses, has_effect && touches.next().is_none())
}

impl Timing {
    /// Records the event after the operation, and returns when it was submitted.
    ///
    /// # Safety
    /// As for [`begin`].
    pub unsafe fn end(&self, stream: &Stream) -> std::ops::Range<u64> {
        let call = self.submitted..now();
        // SAFETY: the caller's promise. If this fails, so does the timing.
        unsafe { self.events[1].record(stream) };
        call
    }

    /// Keeps the events until the operation has run.
    pub fn keep(self, stream: &Stream, work: TimedWork, steps: Option<Steps>) {
        let ([start, end], mut timeline) = (self.events, lock(&TIMELINE));
        if timeline.pools.contains_key(&stream.context.id) {
            timeline.recorder.add(stream.id, Bracketed { work: (work, steps), start, end });
        }
    }
}

impl EventPool {
    /// This also describes the context and its device to the command.
    fn new(context: &Arc<Context>) -> Arc<Self> {
        let (device, mut name) = (context.device, [0u8; 256]);
        // SAFETY: the name's room is given one short, so it stays terminated.
        unsafe { driver().cuDeviceGetName(name.as_mut_ptr().cast(), 255, device) };
        log::send_to_timeline(&Message::Device(DeviceFacts {
            ordinal: device as u32,
            name: std::ffi::CStr::from_bytes_until_nul(&name)
                .unwrap_or_default()
                .to_string_lossy()
                .into(),
            multiprocessors: attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) as u32,
            copy_engines: attribute(device, CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT) as u32,
            concurrent_kernels: attribute(device, CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS) != 0,
            // Work in the primary context is in this trace, if there is any.
            primary_active: false,
            pinned_rate: None,
        }));
        let label = if context.is_primary { "primary context" } else { "separate context" }.into();
        let (id, primary) = (context.id, context.is_primary);
        log::send_to_timeline(&Message::Context(ContextFacts {
            id,
            label,
            device: device as u32,
            primary,
        }));
        Arc::new(Self { context: context.clone(), spare: Mutex::default() })
    }

    fn take(self: &Arc<Self>) -> Option<Event> {
        // SAFETY: the pointer is to a live local.
        let create =
            |driver: &Driver| ask(|new| unsafe { driver.cuEventCreate(new, CU_EVENT_DEFAULT) });
        let spare = lock(&self.spare).pop();
        Some(Event(spare.or_else(|| Some(self.call(create)??.expose_provenance()))?, self.clone()))
    }

    fn call<T>(&self, calls: impl FnOnce(&Driver) -> T) -> Option<T> {
        // SAFETY: a pool and its events are dropped with their context.
        unsafe { in_context(self.context.handle(), calls) }
    }
}

impl Event {
    fn handle(&self) -> CUevent {
        std::ptr::with_exposed_provenance_mut(self.0)
    }

    /// # Safety
    /// The stream must be live.
    unsafe fn record(&self, stream: &Stream) -> bool {
        // SAFETY: the event is ours, and the caller vouches for the stream.
        unsafe { driver().cuEventRecord(self.handle(), stream.handle()) == CUDA_SUCCESS }
    }

    fn query(&self) -> Option<CUresult> {
        // SAFETY: the event is ours.
        self.1.call(|driver| unsafe { driver.cuEventQuery(self.handle()) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        lock(&self.1.spare).push(self.0);
    }
}

impl TimingEvent for Event {
    fn context(&self) -> u64 {
        self.1.context.id
    }

    fn milliseconds_after(&self, earlier: &Self) -> Option<f32> {
        let (start, end) = (earlier.handle(), self.handle());
        let measure = |driver: &Driver| {
            // SAFETY: the events are ours, and the pointer is to a live local. The newer call is far quicker.
            ask(|time| unsafe {
                match driver.supports(FunctionId::cuEventElapsedTime_v2) {
                    true => driver.cuEventElapsedTime_v2(time, start, end),
                    false => driver.cuEventElapsedTime(time, start, end),
                }
            })
        };
        self.1.call(measure)?
    }
}
