//! Times operations with a pair of events, and calls with the host's clock.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};

use curail_analysis::trace::format::{ContextFacts, DeviceFacts, StreamFacts};
use curail_analysis::watch::{Counter, HostActivity, Message, TimedWork};
use curail_order::OpId;
use curail_sys::*;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::call::Call;
use crate::log;
use crate::model::model;
use crate::model::streams::{Context, Stream, attribute};
use crate::process::{SETTINGS, ask, driver, in_context, lock, thread_id};

/// A call that is over in fewer nanoseconds has not waited.
const BRIEF_CALL: u64 = 2_000;
/// With this many operations untimed, those that have finished are timed without a wait of the host's.
const MOST_PENDING: usize = 4096;
/// The driver gives intervals as `f32` milliseconds, which resolve 4 ns up to this many.
const PRECISE_MILLISECONDS: f32 = 50.0;

/// By context. Driver calls are made under this lock, and the model's is taken.
static CLOCKS: LazyLock<Mutex<FxHashMap<u64, Clock>>> = LazyLock::new(Mutex::default);

/// One context's events.
struct Clock {
    context: Arc<Context>,
    spare: Vec<usize>,
    pending: VecDeque<(Timing, OpId, TimedWork)>,
    /// A recent event and its time, from which others are measured.
    reference: Option<(usize, f64)>,
    described: FxHashSet<u64>,
}

/// The two events around an operation.
pub struct Timing {
    events: [usize; 2],
    submitted: u64,
}

/// Which operations to time.
#[derive(Clone, Copy, PartialEq)]
pub enum Harvest {
    /// Those that the host has waited for, which takes no query.
    Observed,
    Finished,
}

/// Whether the timeline has room for one more record.
pub fn admits() -> bool {
    static OFFERED: AtomicU64 = AtomicU64::new(0);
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

/// Records the event before an operation, if the timeline has room.
///
/// # Safety
/// The stream must be live, as it is during a call on it.
pub unsafe fn begin(stream: &Stream) -> Option<Timing> {
    admits().then_some(())?;
    log::count(Counter::TimingsBegun);
    let mut clocks = lock(&CLOCKS);
    let clock = clocks.entry(stream.context.id).or_insert_with(|| Clock::new(&stream.context));
    if clock.pending.len() >= MOST_PENDING {
        clock.harvest(Harvest::Finished);
    }
    if clock.described.insert(stream.id) {
        let (id, label, context, kind) =
            (stream.id, stream.label.clone(), stream.context.id, stream.kind);
        log::send_to_timeline(&Message::Stream(StreamFacts { id, label, context, kind }));
    }
    let events = [clock.event()?, clock.event()?];
    drop(clocks);
    let timing = Timing { events, submitted: now() };
    // SAFETY: the caller's promise.
    unsafe { timing.record(0, stream) }.then_some(timing)
}

/// Times what can be timed, in all contexts or in one.
pub fn harvest(which: Harvest, only: Option<&Context>) {
    let wanted = |clock: &&mut Clock| only.is_none_or(|context| context.id == clock.context.id);
    lock(&CLOCKS).values_mut().filter(wanted).for_each(|clock| clock.harvest(which));
}

/// Runs a call that may end `context`, with none of its events in use. `call` says whether it has.
pub fn around_teardown(context: &Context, call: impl FnOnce() -> bool) {
    let mut clocks = lock(&CLOCKS);
    clocks.get_mut(&context.id).into_iter().for_each(|clock| clock.harvest(Harvest::Finished));
    if call() {
        clocks.remove(&context.id);
    }
}

/// Lets go of all events, as the runtime API may end their contexts unseen when the program exits.
pub fn close() {
    harvest(Harvest::Finished, None);
    lock(&CLOCKS).clear();
}

impl Timing {
    /// Records the event after the operation, and returns when it was submitted.
    ///
    /// # Safety
    /// As for [`begin`].
    pub unsafe fn end(&self, stream: &Stream) -> std::ops::Range<u64> {
        let call = self.submitted..now();
        // SAFETY: the caller's promise. If this fails, so does the timing.
        unsafe { self.record(1, stream) };
        call
    }

    /// Keeps the events until the operation has run.
    pub fn keep(self, stream: &Stream, op: OpId, work: TimedWork) {
        if let Some(clock) = lock(&CLOCKS).get_mut(&stream.context.id) {
            clock.pending.push_back((self, op, work));
        }
    }

    unsafe fn record(&self, which: usize, stream: &Stream) -> bool {
        // SAFETY: the event is ours, and the caller vouches for the stream.
        unsafe {
            driver().cuEventRecord(event(self.events[which]), stream.handle()) == CUDA_SUCCESS
        }
    }
}

impl Clock {
    fn new(context: &Arc<Context>) -> Self {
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
        }));
        let label = if context.is_primary { "primary context" } else { "separate context" }.into();
        log::send_to_timeline(&Message::Context(ContextFacts {
            id: context.id,
            label,
            device: device as u32,
            primary: context.is_primary,
        }));
        let (spare, pending, reference, described) = Default::default();
        Self { context: context.clone(), spare, pending, reference, described }
    }

    fn event(&mut self) -> Option<usize> {
        // SAFETY: a clock is removed with its context, and the pointer is to a live local.
        let create = || unsafe {
            in_context(self.context.handle(), |driver| {
                ask(|new| driver.cuEventCreate(new, CU_EVENT_DEFAULT))
            })
        };
        self.spare.pop().or_else(|| Some(create()??.expose_provenance()))
    }

    fn harvest(&mut self, which: Harvest) {
        if self.pending.is_empty() {
            return;
        }
        let (context, pending) = (self.context.handle(), std::mem::take(&mut self.pending));
        let are_observed: Vec<bool> = {
            let model = model();
            pending.iter().map(|&(_, op, _)| model.order.is_observed(op)).collect()
        };
        let time_all = |driver: &Driver| {
            let mut busy_streams = FxHashSet::default();
            for ((timing, op, work), is_observed) in pending.into_iter().zip(are_observed) {
                // SAFETY: the event is ours.
                let query = || unsafe { driver.cuEventQuery(event(timing.events[1])) };
                let may_ask = (is_observed || which == Harvest::Finished)
                    && !busy_streams.contains(&op.stream);
                match if may_ask { query() } else { CUDA_ERROR_NOT_READY } {
                    CUDA_SUCCESS => self.finish(timing, work),
                    CUDA_ERROR_NOT_READY => {
                        busy_streams.insert(op.stream);
                        self.pending.push_back((timing, op, work));
                    }
                    _ => {}
                }
            }
        };
        // SAFETY: a clock is removed with its context.
        unsafe { in_context(context, time_all) };
    }

    fn finish(&mut self, Timing { events: [start, end], .. }: Timing, work: TimedWork) {
        let (reference, base) = *self.reference.get_or_insert((start, 0.0));
        let Some((offset, length)) = milliseconds(reference, start).zip(milliseconds(start, end))
        else {
            return;
        };
        let time = base + f64::from(offset) * 1e6;
        log::send_to_timeline(&Message::Operation(TimedWork {
            run: time..time + f64::from(length) * 1e6,
            ..work
        }));
        self.spare.push(end);
        if offset.abs() > PRECISE_MILLISECONDS {
            self.reference = Some((start, time));
            self.spare.push(reference);
        } else if start != reference {
            self.spare.push(start);
        }
    }
}

fn event(handle: usize) -> CUevent {
    std::ptr::with_exposed_provenance_mut(handle)
}

fn milliseconds(start: usize, end: usize) -> Option<f32> {
    let (driver, start, end) = (driver(), event(start), event(end));
    // SAFETY: the events are ours, and the pointer is to a live local. The newer call is far quicker.
    ask(|time| unsafe {
        match driver.supports(FunctionId::cuEventElapsedTime_v2) {
            true => driver.cuEventElapsedTime_v2(time, start, end),
            false => driver.cuEventElapsedTime(time, start, end),
        }
    })
}
