//! What the program has made and queued, and what it has waited for.
//!
//! The program's own locks cannot be seen, so the host counts as one thread: what any thread has
//! waited for, all of them have. An operation joins the model when its call has succeeded.

pub mod accesses;
pub mod backlog;
mod conflict;
mod cpu_access;
mod flags;
mod gates;
pub mod jetson;
pub mod kernel;
mod lifetimes;
pub mod memory;
pub mod operation;
pub mod pointers;
pub mod probe;
pub mod races;
pub mod recording;
pub mod step;
pub mod streams;
pub mod tensor_map;
pub mod textures;
pub mod waits;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use curail_analysis::races::RaceCheck;
use curail_order::{Access, OpId};
use curail_protocol::{AllocationKind, Counter, StepKind};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use self::backlog::Backlog;
use self::cpu_access::{CpuAccess, CpuWatch};
pub use self::gates::Gate;
use self::gates::Gates;
use self::jetson::Jetson;
use self::memory::{Allocation, Allocations, PitchedBytes, Touches};
use self::operation::{Checked, OrderPosition, Steps};
use self::pointers::Probed;
use self::races::Entry;
use self::recording::Recording;
use self::step::{Origin, Queued, Step};
use self::streams::{Context, Handles, Stream};
use self::textures::Textures;
use self::waits::Wait;
use crate::cpu::overlap;
use crate::process::{HAS_WAITED, SETTINGS, lock, thread_id};
use crate::site::Site;
use crate::{log, observer};

/// Beyond this many threads, their last waits are forgotten.
const MOST_THREADS: usize = 4096;

/// No driver call that can block is made under its lock.
pub fn model() -> MutexGuard<'static, Model> {
    static MODEL: LazyLock<Mutex<Model>> = LazyLock::new(Mutex::default);
    lock(&MODEL)
}

#[derive(Default)]
pub struct Model {
    pub handles: Handles,
    pub memory: Allocations,
    pub textures: Textures,
    pub backlog: Backlog,
    pub jetson: Jetson,
    cpu: CpuWatch,
    /// The order alone. Unlike that of the backlog, it is always up to date.
    pub order: RaceCheck<()>,
    /// Operations are numbered across all streams, so their numbers also say which came first.
    last_operation: u64,
    progress: FxHashMap<u64, Progress>,
    /// By thread.
    last_host_waits: FxHashMap<u64, Wait>,
    gates: Gates,
    /// By stream: work that `order` takes for waited for because of a [`Gate::Flag`], and the race check
    /// does not. Each has the id of its context.
    presumed: FxHashMap<u64, (OpId, u64)>,
    /// Stream-ordered memory stays known until the host has waited for its free, as a use after that is a race.
    freed: VecDeque<(OpId, Arc<Allocation>)>,
}

#[derive(Default)]
struct Progress {
    context: u64,
    last_operation: u64,
    last_work: u64,
    last_wait: Option<Wait>,
}

/// An operation, as the model takes it.
#[derive(Default)]
pub struct Operation {
    pub steps: Option<Steps>,
    /// Where it was launched, if it is a graph.
    pub launch: Option<Arc<Site>>,
    pub probed: Option<Probed>,
    pub recording: Option<Arc<Recording>>,
    pub after: SmallVec<[OpId; 1]>,
    /// What `after` comes from, if that is an event.
    pub wait: Option<Wait>,
    pub gate: Option<Gate>,
    /// Whether it may write memory that its steps do not name.
    pub has_unknown_writes: bool,
    /// Whether it is work for the GPU, and not only order.
    pub is_work: bool,
    /// Whether the host has waited for it already.
    pub is_over: bool,
}

/// Whether the rules without concurrent managed access hold in `context`.
pub fn is_like_jetson(context: &Context) -> bool {
    SETTINGS.as_jetson || !context.has_concurrent_managed_access
}

impl Model {
    /// Compares the snapshots that an operation could make worthless once the driver has it. It may
    /// change their bytes, and if it `tells_host` that earlier work is done, then the CPU may.
    pub fn prepare_for(&mut self, stream: &Stream, operation: &Operation, tells_host: bool) {
        if !self.cpu.is_watching() {
            return;
        }
        if operation.has_unknown_writes {
            let changes = self.cpu.expect_unknown_writes();
            self.check_cpu(changes);
        }
        let steps = operation.steps.as_ref().map_or(&[][..], Steps::as_slice);
        let earlier = if tells_host { self.all_before(stream) } else { Vec::new() };
        let touches = || steps.iter().flat_map(|step| &step.touches);
        let changes = self.cpu.take_changes(|op, bytes| {
            earlier.iter().any(|&last| self.order.precedes(op, last))
                || touches().any(|touch| touch.may_write() && overlap(&touch.reach(), bytes))
        });
        self.check_cpu(changes);
    }

    /// Notes that a stream is about to write a value at `address`.
    pub fn prepare_for_value(&mut self, address: u64) {
        let mut touches = Touches::new();
        self.memory.touch(&mut touches, PitchedBytes::line(address, 8), Access::Write);
        for touch in touches.iter().filter(|touch| touch.allocation.is_on_host()) {
            self.cpu.note_gpu_write(touch, None, &self.order);
        }
    }

    /// Takes an operation that has been queued.
    pub fn queue(&mut self, stream: &Arc<Stream>, operation: Operation) -> OpId {
        let Operation {
            steps,
            launch,
            mut probed,
            recording,
            after,
            wait,
            gate,
            is_work,
            is_over,
            ..
        } = operation;
        self.check_watchpoints();
        self.last_operation += 1;
        let op = OpId { stream: stream.id, seq: self.last_operation };
        let placed = OrderPosition { op, kind: stream.kind, context: stream.context.id, after };
        placed.add_order_to(&mut self.order);
        let behind = self.gate_before(op);
        let progress = self.progress.entry(stream.id).or_default();
        (progress.context, progress.last_operation) = (stream.context.id, op.seq);
        if is_work {
            progress.last_work = op.seq;
        }
        if let Some(wait) = wait {
            progress.last_wait = Some(Wait { made: op.seq, ..wait });
        }
        if let Some(gate) = gate {
            self.gates.add(op, gate);
        }
        if behind == Some(Gate::Any) && steps.is_some() {
            log::count(Counter::Gated);
        }
        if operation.has_unknown_writes {
            self.cpu.note_unknown_writer(op);
        }
        for step in steps.iter().flat_map(Steps::as_slice) {
            let by = (step.kind != StepKind::Kernel).then_some(op);
            let written =
                step.touches.iter().filter(|it| it.allocation.is_on_host() && it.may_write());
            written.for_each(|touch| self.cpu.note_gpu_write(touch, by, &self.order));
        }
        // Work whose order is unknown is not checked, but it may still set a flag for a recorded kernel.
        let is_gated = behind == Some(Gate::Any);
        let checked = steps.filter(|_| !is_gated || observer::is_exact()).map(|steps| {
            let origin = Origin { stream: stream.clone(), op, thread: thread_id(), launch };
            let binds_cpu = behind.is_none() && gate.is_none();
            for step in steps.as_slice().iter().filter(|_| !is_gated) {
                self.note_other_writers(op, step, probed.as_mut());
                if !is_over {
                    self.watch_cpu(stream, op, step, binds_cpu);
                }
                if is_work && is_like_jetson(&stream.context) {
                    let stays_busy = !is_over && step.kind != StepKind::StagedUpload;
                    self.jetson
                        .queue(Queued { step: step.clone(), origin: origin.clone() }, stays_busy);
                }
            }
            let host_wait = self.last_host_waits.get(&origin.thread).cloned();
            let waits = [self.progress[&stream.id].last_wait.clone(), host_wait];
            Checked { origin, steps, waits, binds_cpu, is_gated, probed, recording }
        });
        self.backlog.push(Entry::Operation(placed, checked));
        self.note_guarding();
        if is_over {
            self.observe(&[op], None);
        }
        op
    }

    /// The strongest gate that `op`, or the work that follows it, has to pass first.
    pub fn gate_before(&self, op: OpId) -> Option<Gate> {
        self.gates.before(op, &self.order)
    }

    /// Whether any stream may be waiting for the CPU, for a flag or the like.
    pub fn has_gates(&self) -> bool {
        !self.gates.is_empty()
    }

    /// Whether any stream may be waiting for a flag or the like.
    pub fn has_flag_gates(&self) -> bool {
        self.gates.has_flags()
    }

    /// Whether the race check knows that the host has waited for `op`.
    pub fn is_observed(&self, op: OpId) -> bool {
        self.order.is_observed(op) && !self.presumed.contains_key(&op.stream)
    }

    /// The last operation of each stream that has work which the host has not waited for, in the contexts
    /// that are `wanted`.
    pub fn unobserved(&self, wanted: impl Fn(u64) -> bool) -> Vec<OpId> {
        let presumed = self.presumed.values().filter(|&&(_, context)| wanted(context));
        presumed.map(|&(op, _)| op).chain(self.order.unobserved(&wanted)).collect()
    }

    /// The last operation of `stream`.
    pub fn tail(&self, stream: &Stream) -> OpId {
        OpId {
            stream: stream.id,
            seq: self.progress.get(&stream.id).map_or(0, |known| known.last_operation),
        }
    }

    /// A place in the order of `stream`, after its operations so far and before its next.
    pub fn next_on(&self, stream: &Stream) -> OpId {
        OpId { stream: stream.id, seq: self.last_operation + 1 }
    }

    /// The operations that are over when `stream` is idle.
    pub fn all_before(&self, stream: &Stream) -> Vec<OpId> {
        let mut ops = self.order.implied(stream.kind, stream.context.id);
        ops.push(self.tail(stream));
        ops
    }

    /// What a wait amounts to that covers the work of `stream` so far.
    pub fn wait_for(&self, stream: &Arc<Stream>, site: Arc<Site>, is_for_event: bool) -> Wait {
        let (last_work, now) =
            (self.progress.get(&stream.id).map_or(0, |known| known.last_work), self.last_operation);
        let is_pointless = self.order.is_observed(OpId { stream: stream.id, seq: last_work });
        Wait {
            stream: stream.clone(),
            site,
            is_for_event,
            covers: now,
            made: now,
            last_work,
            is_pointless,
            thread: thread_id(),
        }
    }

    /// Notes that the host has waited for `ops`, by `wait` if it has done so on purpose.
    pub fn observe(&mut self, ops: &[OpId], wait: Option<Wait>) {
        HAS_WAITED.set(true);
        self.check_watchpoints();
        if let Some(wait) = wait {
            if self.last_host_waits.len() > MOST_THREADS {
                self.last_host_waits.clear();
            }
            self.last_host_waits.insert(thread_id(), Wait { made: self.last_operation, ..wait });
        }
        let is_news = ops.iter().any(|&op| !self.order.is_observed(op));
        ops.iter().for_each(|&op| self.order.observe(op));
        for op in ops {
            if self.presumed.get(&op.stream).is_some_and(|(last, _)| last.seq <= op.seq) {
                self.presumed.remove(&op.stream);
            }
        }
        let openers = if is_news { self.observe_through_gates() } else { Vec::new() };
        // The race check must get the CPU's changes before it learns of the wait.
        let changes = self.cpu.take_changes(|op, _| self.order.is_observed(op));
        self.check_cpu(changes);
        ops.iter().chain(&openers).for_each(|&op| self.backlog.push(Entry::Observed(op)));
        if is_news {
            let order = &self.order;
            self.gates.release(order);
            self.cpu.release(order);
            self.jetson.observe(order);
            self.note_guarding();
            self.forget_freed();
        }
    }

    /// Takes the work that may have opened a gate for waited for. Returns what the race check must
    /// take so too.
    fn observe_through_gates(&mut self) -> Vec<OpId> {
        let Some((gate, openers)) = self.gates.openers(&self.order) else { return Vec::new() };
        openers.iter().for_each(|&op| self.order.observe(op));
        if gate == Gate::Any {
            return self.presumed.drain().map(|(_, (op, _))| op).chain(openers).collect();
        }
        // A stream that has been destroyed has no entry, and is not worth keeping one for.
        let (open, closed): (Vec<_>, _) =
            openers.into_iter().partition(|op| self.progress.contains_key(&op.stream));
        let with_context = |op: OpId| (op.stream, (op, self.progress[&op.stream].context));
        self.presumed.extend(open.into_iter().map(with_context));
        closed
    }

    /// Keeps the CPU off the memory of `step` until the host has waited for `op`.
    fn watch_cpu(&mut self, stream: &Stream, op: OpId, step: &Step, binds_cpu: bool) {
        for touch in step.touches.iter().filter(|touch| touch.allocation.is_on_host()) {
            log::count(match touch.allocation.kind {
                // The CPU is kept off all of such an allocation.
                AllocationKind::Managed if !stream.context.has_concurrent_managed_access => {
                    Counter::Guarded
                }
                _ if binds_cpu => self.cpu.watch(op, &step.site, touch, &self.order),
                _ => Counter::Unguarded,
            });
        }
    }

    /// Takes an access by this thread that a fault has shown.
    pub fn touch_from_cpu(&mut self, bytes: Range<u64>, writes: bool, site: Arc<Site>) {
        let (mut touches, rows) =
            (Touches::new(), PitchedBytes::line(bytes.start, (bytes.end - bytes.start) as usize));
        self.memory.touch(&mut touches, rows, if writes { Access::Write } else { Access::Read });
        let step = Step::new(StepKind::Cpu, site, touches);
        self.jetson.check_cpu(&step, &self.last_host_waits.get(&thread_id()).cloned());
        self.check_cpu(vec![CpuAccess {
            step: step.into(),
            thread: Some(thread_id()),
            guess: None,
        }]);
    }

    /// A process that dies meanwhile may have died of a guard, in a thread that had the signal blocked.
    fn note_guarding(&self) {
        log::set(Counter::IsGuarding, (self.cpu.is_watching() || self.jetson.is_guarding()).into());
    }

    /// Checks all that is left to check, as the process is ending.
    pub fn finish(&mut self) {
        self.compare_all_snapshots();
        self.backlog.finish();
        log::set(Counter::IsGuarding, 0);
    }

    /// This is for before memory goes away with its context or its process.
    pub fn compare_all_snapshots(&mut self) {
        self.check_watchpoints();
        let changes = self.cpu.take_changes(|_, _| true);
        self.check_cpu(changes);
    }

    /// Hits are taken before anything else changes, so that they are checked against the model as
    /// it was when they happened.
    pub fn check_watchpoints(&mut self) {
        let hits = self.cpu.take_hits();
        self.check_cpu(hits);
    }

    fn check_cpu(&mut self, accesses: Vec<CpuAccess>) {
        for access in accesses {
            let wait = access.thread.and_then(|thread| self.last_host_waits.get(&thread)).cloned();
            self.backlog.push_cpu(access, wait, &self.order);
        }
    }

    /// Notes where `step` may run beside a launch that is being probed, and touch its windows.
    fn note_other_writers(&mut self, op: OpId, step: &Step, mut own: Option<&mut Probed>) {
        let order = &self.order;
        self.backlog.each_probed(|earlier, probed| {
            if !order.precedes(earlier, op) {
                probed.note_other_writer(step, own.as_deref_mut());
            }
        });
    }
}
