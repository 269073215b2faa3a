//! What the rest of the library tells the trace and NVTX. Each costs one load while both are off.

use super::inbox::{BATCH, Inbox, Pending, now};
use super::record::{CallRecord, OperationRecord, Title, WaitRecord};
use super::session::Session;
use super::{nvtx, try_session};
use crate::background::monitor;
use crate::call::Call;
use crate::context::Core;
use crate::error::Result;
use crate::event::marker::Marker;
use crate::launch::LaunchConfig;
use crate::mode::Mode;
use crate::module::Kernel;
use crate::order::{Access, Holder, Holding};
use crate::stream::{Request, Stream, Target, Work, busy_on};
use crate::{os, sys, thread};

/// A call that is over in fewer nanoseconds has neither waited nor asked the driver for anything.
const BRIEF_CALL: u64 = 2_000;

/// Runs `work`, which queues an operation whose waits are queued already. Never called in a capture.
#[inline]
pub(crate) fn operation(
    stream: &Stream,
    request: &Request,
    target: &Target,
    work: &mut impl FnMut(&Target) -> Result<()>,
) -> Result<()> {
    if Mode::Trace.is_on_or(Mode::Nvtx) {
        watched(stream, request, target, work)
    } else {
        work(target)
    }
}

#[inline(never)]
fn watched(
    stream: &Stream,
    request: &Request,
    target: &Target,
    work: &mut dyn FnMut(&Target) -> Result<()>,
) -> Result<()> {
    let title = title(request);
    let opens_scope = matches!(request.holding, Holding::Opens(Holder::Scope));
    let mut _range = None;
    if Mode::Nvtx.is_on() {
        nvtx::name_stream(target.stream, stream.queue().label.get());
        _range = title.as_ref().and_then(|title| nvtx::Range::open(&title.to_string()));
    }
    if !Mode::Trace.is_on() {
        return work(target);
    }

    note_waits(stream, request, target);
    let title = title.filter(|_| Inbox::admits());
    let begun = title.and_then(|title| begin(stream, request, target, title).map_err(lose).ok());
    work(target)?;
    let pending = match (request.work, request.holding, begun) {
        (.., Some(pending)) if opens_scope => {
            let hold = target.decision.hold;
            Inbox::with(pending.record.submitted, |inbox| inbox.scopes.insert(hold, pending));
            None
        }
        (Work::ScopeEnd, Holding::Closes(hold), _) => {
            let scope = Inbox::with(u64::MAX, |inbox| inbox.scopes.remove(&hold)).flatten();
            let ticket = stream.lane.timeline.ticket(target.decision.seq);
            scope.map(|scope| Pending { ticket, ..scope })
        }
        (.., begun) => begun,
    };
    pending.map_or(Ok(()), |pending| end(pending, target)).unwrap_or_else(lose);
    Ok(())
}

/// `None` for an operation that gives the GPU nothing to do.
fn title(request: &Request) -> Option<Title> {
    let buffer = |access| {
        let used = request.uses.iter().find(|used| used.access == access);
        used.map(|used| used.allocation.label.get())
    };
    let (category, subject) = match request.work {
        Work::Launch(kernel, _) => ("kernel", Some(kernel.shared_label())),
        Work::Copy { from_host: true, to_host: false, .. } => ("upload", buffer(Access::Write)),
        Work::Copy { from_host: false, to_host: true, .. } => ("download", buffer(Access::Read)),
        Work::Copy { .. } => ("copy", buffer(Access::Write)),
        Work::Fill { .. } => ("fill", buffer(Access::Write)),
        Work::Prefetch { .. } => ("prefetch", None),
        Work::HostFunction => ("host-function", None),
        Work::Graph => ("graph", None),
        Work::Order if matches!(request.holding, Holding::Opens(Holder::Scope)) => ("scope", None),
        Work::Order | Work::Attach | Work::ScopeEnd | Work::TransferEnd => return None,
    };
    Some(Title { category, subject })
}

fn note_waits(stream: &Stream, request: &Request, target: &Target) {
    for dependency in target.decision.waits.iter().filter(|_| Inbox::admits()) {
        let (ticket, used) =
            (&dependency.ticket, dependency.claim.map(|index| &request.uses[index]));
        let wait = WaitRecord {
            waiter: (stream.queue().label.serial(), target.decision.seq),
            awaited: (ticket.timeline.queue.label.serial(), ticket.seq),
            conflict: used.map(|used| (used.allocation.label.get(), used.access)),
        };
        Inbox::with(u64::MAX, |inbox| inbox.batch.waits.push(wait));
    }
}

fn begin(stream: &Stream, request: &Request, target: &Target, title: Title) -> Result<Pending> {
    let (bytes, grid) = match request.work {
        Work::Launch(kernel, config) => (0, grid(target, kernel, config)),
        Work::Copy { bytes, .. } | Work::Fill { bytes } | Work::Prefetch { bytes } => (bytes, None),
        _ => (0, None),
    };
    let (start, end) = (Marker::new(stream.core(), true)?, Marker::new(stream.core(), true)?);
    let (place, submitted) = ((stream.queue().label.serial(), target.decision.seq), now());
    // SAFETY: the target's stream is live, and its context has been entered.
    unsafe { start.record(target.stream) }?;
    let thread = thread::id();
    Ok(Pending {
        record: OperationRecord {
            place,
            title,
            thread,
            submitted,
            enqueued: submitted,
            bytes,
            grid,
        },
        ticket: stream.lane.timeline.ticket(target.decision.seq),
        role: stream.lane.role,
        start,
        end,
    })
}

fn end(mut pending: Pending, target: &Target) -> Result<()> {
    pending.record.enqueued = now();
    // SAFETY: as in `begin`.
    unsafe { pending.end.record(target.stream) }?;
    let waiting = Inbox::with(pending.record.submitted, |inbox| {
        inbox.batch.operations.push(pending);
        inbox.batch.operations.len()
    });
    if waiting >= Some(BATCH) {
        try_session(Session::collect);
    }
    Ok(())
}

/// The user's work does not fail for want of being timed.
#[cold]
fn lose(_: crate::Error) {
    Inbox::with(u64::MAX, |inbox| inbox.batch.untimed += 1);
}

/// The launch's blocks, and how many of them the GPU holds at once.
fn grid(target: &Target, kernel: &Kernel, config: &LaunchConfig) -> Option<(u64, u64)> {
    let threads = config.block.iter().fold(1u32, |threads, &side| threads.saturating_mul(side));
    let blocks = config.grid.iter().fold(1u64, |blocks, &side| blocks.saturating_mul(side.into()));
    let shape = (kernel.0.label.serial(), threads, config.shared_bytes);
    if let Some(capacity) = Inbox::with(u64::MAX, |inbox| inbox.capacities.get(&shape).copied())? {
        return Some((blocks, capacity));
    }
    let (gpu, shared, mut each) = (target.gpu, config.shared_bytes as usize, 0);
    // SAFETY: the kernel is live, and the pointer is to a live local.
    let result = unsafe {
        gpu.cuOccupancyMaxActiveBlocksPerMultiprocessor(
            &mut each,
            kernel.as_raw(),
            threads as i32,
            shared,
        )
    };
    let capacity = each as u64 * u64::from(gpu.core.info.multiprocessors);
    (result == sys::CUDA_SUCCESS).then(|| {
        Inbox::with(u64::MAX, |inbox| inbox.capacities.insert(shape, capacity));
        (blocks, capacity)
    })
}

/// What a call may spend the host's time on.
#[derive(Clone, Copy)]
pub(crate) enum Activity {
    Wait,
    /// Copying between ordinary and pinned memory.
    Stage,
    Allocate,
    CreateStream,
}

/// Records the time until it is dropped.
pub(crate) struct HostSpan(Activity, Call, u64);

#[inline]
pub(crate) fn host(activity: Activity, call: Call) -> Option<HostSpan> {
    Mode::Trace.is_on().then(|| HostSpan(activity, call, now()))
}

impl Drop for HostSpan {
    fn drop(&mut self) {
        let (&mut Self(activity, call, start), end) = (self, now());
        if end - start < BRIEF_CALL || !Inbox::admits() {
            return;
        }
        let category = match activity {
            Activity::Wait => "wait",
            Activity::Stage => "stage",
            Activity::Allocate => "allocate",
            Activity::CreateStream => "create-stream",
        };
        let (name, site, thread) = (call.name, call.site(), thread::id());
        let record = CallRecord { category, name, site, thread, start, end };
        Inbox::with(start, |inbox| inbox.batch.calls.push(record));
    }
}

/// The user has let go of the context. The trace does too, once it has timed the remaining work.
pub(crate) fn context_closes(core: &Core) {
    if !Mode::Trace.is_on() || os::is_forked() {
        return;
    }
    let context = core.serial();
    let busy = busy_on(|other| other.serial() == context);
    monitor::after(busy, move |_| {
        monitor::watch(move || try_session(|session| session.let_go_of(context)));
    });
}
