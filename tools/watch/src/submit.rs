//! The one path of an operation: its stream is found, it is recorded or probed, timed and passed on, and then the
//! model takes it.

use std::cell::Cell;
use std::sync::{Arc, LazyLock, Mutex};

use curail_analysis::trace::HostActivity;
use curail_order::OpId;
use curail_protocol::{Counter, StepKind, TimedWork};
use curail_sys::*;
use rustc_hash::FxHashMap;

use crate::call::Call;
use crate::lookup::{is_capturing, stream_of};
use crate::model::kernel::Kernel;
use crate::model::memory::Touches;
use crate::model::operation::Steps;
use crate::model::probe::Prober;
use crate::model::recording::Recording;
use crate::model::step::Step;
use crate::model::streams::Stream;
use crate::model::{Operation, is_like_jetson, model};
use crate::persistent::Occupancy;
use crate::process::{driver, lock, thread_id};
use crate::recorder::{self, GraphNodes, Launched, patching};
use crate::site::Site;
use crate::stalls::UnderWay;
use crate::submission::Submission;
use crate::{host, log, observer, probing, timeline};

/// Each node's graph, and where it was captured or added.
type NodeSites = FxHashMap<usize, (usize, Arc<Site>)>;
pub static NODE_SITES: LazyLock<Mutex<NodeSites>> = LazyLock::new(Mutex::default);

thread_local! {
    /// How many operations the thread has queued.
    pub static QUEUED: Cell<u64> = const { Cell::new(0) };
}

/// What a call asks of a stream.
pub struct Request {
    pub kind: StepKind,
    pub kernel: Option<Arc<Kernel>>,
    pub touches: Touches,
    /// As for [`Step::peeks`].
    pub peeks: bool,
    /// Its order. Its steps are given only for a graph.
    pub operation: Operation,
    pub returns: CompleteOnReturn,
    /// What the host is busy with, if the call takes long.
    pub activity: Option<HostActivity>,
    pub bytes: usize,
    /// A graph has these if all of its kernels are known.
    pub graph_nodes: Option<Arc<GraphNodes>>,
}

/// What is over when a call returns, or may be seen to be by a flag that the CPU polls.
#[derive(Clone, Copy, PartialEq)]
pub enum CompleteOnReturn {
    AtOnce,
    AfterEarlierWork,
    WhenDone,
}

impl Request {
    pub fn new(kind: StepKind) -> Self {
        let (kernel, touches, peeks, operation, activity, bytes, graph_nodes) = Default::default();
        Self {
            kind,
            kernel,
            touches,
            peeks,
            operation,
            returns: CompleteOnReturn::AtOnce,
            activity,
            bytes,
            graph_nodes,
        }
    }
}

/// Passes on a call that queues work on the stream `handle`, and returns the operation if there is one.
pub fn submit(
    call: &Call,
    handle: CUstream,
    forward: impl FnOnce() -> bool,
    describe: impl FnOnce(&Arc<Stream>) -> Request,
) -> Option<(Arc<Stream>, OpId)> {
    submit_sized(call, handle, forward, describe, |_| None)
}

/// The same for a kernel. `grid` gives its blocks, and how many of them fit at once.
pub fn submit_sized(
    call: &Call,
    handle: CUstream,
    forward: impl FnOnce() -> bool,
    describe: impl FnOnce(&Arc<Stream>) -> Request,
    grid: impl Fn(&Stream) -> Option<(u64, u64)>,
) -> Option<(Arc<Stream>, OpId)> {
    let stream = stream_of(call, handle)?;
    if is_capturing(&stream) {
        forward().then(|| note_captured_node(call, &stream));
        return None;
    }
    host::watch_exit();
    QUEUED.set(QUEUED.get() + 1);
    // SAFETY: the program is about to use the stream, and so its context.
    let load = || unsafe { Prober::load(stream.context.handle()) };
    let prober = stream.context.prober.get_or_init(|| patching::without_patches(load)).as_ref();
    let Request {
        kind,
        kernel,
        touches,
        peeks,
        mut operation,
        returns,
        activity,
        bytes,
        graph_nodes,
    } = describe(&stream);
    operation.is_work = !matches!(
        kind,
        StepKind::Order
            | StepKind::HostFunction
            | StepKind::Allocate
            | StepKind::Free
            | StepKind::Map
            | StepKind::Unmap
            | StepKind::Prefetch
    );
    // SAFETY: the program is about to use the context.
    let can_record = observer::is_exact()
        && (!patching::is_active() || unsafe { recorder::prepare(&stream.context) });
    let is_recorded = match &kernel {
        Some(kernel) => can_record && is_recordable(kernel),
        None => observer::is_exact() && kind == StepKind::Graph,
    };
    if let Some(kernel) = kernel.as_ref().filter(|_| observer::is_exact() && !is_recorded) {
        log::count(kernel.counter());
    }
    if operation.steps.is_none()
        && (!touches.is_empty()
            || is_recorded
            || operation.is_work && is_like_jetson(&stream.context))
    {
        let step = Step { kind, kernel: kernel.clone(), site: call.site().clone(), touches, peeks };
        operation.steps = Some(Steps::One(step.into()));
    }

    // A blocking copy also shows that earlier work is done, but it is a call that waits.
    let hands_over = match kind {
        StepKind::HostFunction => true,
        StepKind::Order | StepKind::Unmap | StepKind::Graph | StepKind::Kernel => {
            returns != CompleteOnReturn::AtOnce
        }
        _ => false,
    };
    let is_launch = matches!(kind, StepKind::Kernel | StepKind::Graph);
    let reservation = (is_launch && patching::is_active())
        .then(|| recorder::reserve(&stream.context, &operation))
        .flatten();
    let submission = Submission::begin(&stream);
    let occupancy = Occupancy::of(&stream, kind, operation.gate, || grid(&stream));
    occupancy.wait_if_it_fills(|| {
        probing::has_half_on_other_stream(&stream) || timeline::has_unfinished()
    });
    // SAFETY: the program is about to queue the operation.
    unsafe {
        probing::before_operation(&stream, kind, &operation, hands_over, occupancy.has_room())
    };
    let to_probe = match &operation.steps {
        Some(Steps::One(step)) if !is_recorded && !hands_over && occupancy.has_room() => {
            step.kernel.as_ref().zip(Some(step))
        }
        _ => None,
    };
    // SAFETY: the program is about to use the stream and that memory.
    let begun = prober.zip(to_probe).and_then(|(prober, (kernel, step))| unsafe {
        probing::begin(prober, &stream, kernel, &step.touches)
    });
    let (probed, open_probe) = begun.unzip();

    model().prepare_for(
        &stream,
        &operation,
        returns != CompleteOnReturn::AtOnce || operation.gate.is_some(),
    );

    let is_timed = operation.is_work || matches!(kind, StepKind::HostFunction | StepKind::Prefetch);
    // SAFETY: the program is about to use the stream.
    let timing =
        is_timed.then(|| unsafe { timeline::begin(&stream, occupancy.may_not_end()) }).flatten();
    let started = activity.map(|activity| (activity, timeline::now()));
    operation.recording = is_recorded.then(Arc::<Recording>::default);
    let gets_event = timing.is_some() || open_probe.is_some() || patching::is_active();
    let may_wait_for_caller = is_launch || kind == StepKind::HostFunction;
    let _launching = (may_wait_for_caller && gets_event).then(UnderWay::launch);
    let is_queued = match operation.recording.clone() {
        recording if patching::is_active() && is_launch => {
            let launched = match (&operation.steps, &graph_nodes) {
                (Some(Steps::Graph(graph)), Some(nodes)) => {
                    Some(Launched::Graph { size: graph.nodes.len(), nodes })
                }
                _ => (kernel.is_some() && is_recorded).then_some(Launched::Kernel),
            };
            // SAFETY: the program is about to use the stream.
            unsafe {
                recorder::record(
                    &stream,
                    reservation,
                    launched,
                    recording.unwrap_or_default(),
                    forward,
                )
            }
        }
        Some(recording) => observer::observe(recording, forward),
        None => forward(),
    };
    started.into_iter().for_each(|(activity, start)| timeline::note_call(call, activity, start));
    // SAFETY: the program has just used the stream.
    let timing = timing.map(|timing| (unsafe { timing.end(&stream) }, timing));
    // SAFETY: the program has just used the stream.
    open_probe.iter().for_each(|probe| unsafe { probe.mark_launch(&stream, is_queued) });
    is_queued.then_some(())?;
    if is_recorded {
        // The race check corrects this for each kernel whose recording fails.
        let steps = operation.steps.iter().flat_map(Steps::as_slice);
        let kernels = steps.filter(|step| step.kernel.is_some()).count();
        log::add(Counter::LaunchesRecorded, kernels as i64);
    }

    let steps = timing.as_ref().and_then(|_| operation.steps.clone());
    // Without PTX no kernel's writes are all known, but its pointers show the allocations that it uses.
    let is_partial =
        operation.has_unknown_writes && kernel.as_ref().is_none_or(|it| it.code.is_some());
    let (after, mut model) = (operation.after.clone(), model());
    if returns == CompleteOnReturn::AfterEarlierWork {
        let earlier = model.all_before(&stream);
        model.observe(&earlier, None);
    }
    let is_over = returns == CompleteOnReturn::WhenDone;
    let op = model.queue(&stream, Operation { is_over, probed, ..operation });
    drop(model);
    open_probe.iter().for_each(|probe| probe.set_launch(op, &submission));
    drop(submission);
    occupancy.add(&stream, op);
    after.into_iter().for_each(|awaited| timeline::note_wait(op, awaited));
    if let Some((during, timing)) = timing {
        let (id, kernel) = ((op.stream, op.seq), kernel.map(|kernel| kernel.name.clone()));
        let work = TimedWork {
            id,
            kind,
            kernel,
            thread: thread_id(),
            call: during,
            run: 0.0..0.0,
            bytes,
            grid: grid(&stream),
            accesses: Vec::new(),
            is_partial,
            is_pageable: activity == Some(HostActivity::Stage),
        };
        timing.keep(&stream, work, steps);
    }
    Some((stream, op))
}

/// Whether the exact check can record the launches of `kernel`.
pub fn is_recordable(kernel: &Kernel) -> bool {
    match patching::is_active() {
        true => kernel.machine_code.as_ref().is_some_and(patching::can_record),
        false => observer::is_exact(),
    }
}

/// The node that a call has just added is the one that the stream's next would follow.
fn note_captured_node(call: &Call, stream: &Stream) {
    let (mut status, mut graph, mut nodes, mut count) =
        (0, std::ptr::null_mut(), std::ptr::null(), 0);
    // SAFETY: the program has just used the stream. The driver gives `count` nodes, which last until
    // the next call on it.
    let node = unsafe {
        driver().cuStreamGetCaptureInfo_v2(
            stream.handle(),
            &mut status,
            &mut 0,
            &mut graph,
            &mut nodes,
            &mut count,
        );
        (count == 1).then(|| *nodes)
    };
    if let Some(node) = node {
        let site = call.site().clone();
        lock(&NODE_SITES).entry(node.addr()).or_insert((graph.addr(), site));
    }
}
