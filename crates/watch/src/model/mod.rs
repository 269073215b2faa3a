//! What the program has made and queued, and what it has waited for.
//!
//! The program's own locks cannot be seen, so the host counts as one thread: what any thread has
//! waited for, all of them have. An operation joins the model when its call has succeeded.

pub mod jetson;
pub mod kernel;
pub mod memory;
pub mod probe;
pub mod races;
pub mod step;
pub mod streams;
pub mod waits;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use curail_analysis::races::RaceCheck;
use curail_analysis::watch::{AllocationKind, Counter, Deed};
use curail_order::{Access, OpId};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use self::jetson::Jetson;
use self::memory::{Allocation, Allocations, Evidence, PitchedBytes, Touch, Touches};
use self::races::{Checked, Entry, Placed, Probed, Races, Rival, Steps};
use self::step::{Queued, Step};
use self::streams::{Context, Handles, Stream};
use self::waits::Wait;
use crate::guard::{self, Reason};
use crate::log;
use crate::process::{SETTINGS, lock};
use crate::site::Site;

/// Beyond this many stream-ordered frees that nobody has waited for, the oldest is forgotten.
const MOST_FREED: usize = 4096;

/// No driver call that can block is made under its lock.
pub fn model() -> MutexGuard<'static, Model> {
    static MODEL: LazyLock<Mutex<Model>> = LazyLock::new(Mutex::default);
    lock(&MODEL)
}

#[derive(Default)]
pub struct Model {
    pub handles: Handles,
    pub memory: Allocations,
    pub races: Races,
    pub jetson: Jetson,
    /// The order alone. Unlike that of `races`, it is always up to date.
    pub order: RaceCheck<()>,
    /// Operations are numbered across all streams, so their numbers also say which came first.
    last_operation: u64,
    progress: FxHashMap<u64, Progress>,
    last_host_wait: Option<Wait>,
    /// The first and the last gate of each kind on each stream, until the host has waited for them.
    gates: FxHashMap<(u64, Gate), Range<u64>>,
    /// Stream-ordered memory stays known until then too, since a use after its free is a race.
    freed: VecDeque<(OpId, Arc<Allocation>)>,
}

#[derive(Default)]
struct Progress {
    last_operation: u64,
    last_work: u64,
    last_wait: Option<Wait>,
}

/// An operation that may hold its stream until something happens that no call shows.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Gate {
    /// The CPU may run, or be waited for, so the CPU's order with what follows is unknown.
    Host,
    /// It waits for a flag or the like, so all order with what follows is unknown.
    Any,
}

/// An operation, as the model takes it.
#[derive(Default)]
pub struct Operation {
    pub steps: Option<Steps>,
    pub probed: Option<Probed>,
    pub after: SmallVec<[OpId; 1]>,
    /// What `after` comes from, if that is an event.
    pub wait: Option<Wait>,
    pub gate: Option<Gate>,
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
    /// Takes an operation that has been queued.
    pub fn queue(&mut self, stream: &Arc<Stream>, operation: Operation) -> OpId {
        let Operation { steps, mut probed, after, wait, gate, is_work, is_over } = operation;
        self.last_operation += 1;
        let op = OpId { stream: stream.id, seq: self.last_operation };
        let placed = Placed { op, kind: stream.kind, context: stream.context.id, after };
        placed.add_order_to(&mut self.order);
        let behind = self.gate_before(op);
        let progress = self.progress.entry(stream.id).or_default();
        progress.last_operation = op.seq;
        if is_work {
            progress.last_work = op.seq;
        }
        if let Some(wait) = wait {
            progress.last_wait = Some(Wait { made: op.seq, ..wait });
        }
        if let Some(gate) = gate {
            self.gates.entry((stream.id, gate)).or_insert(op.seq..op.seq).end = op.seq;
        }
        if behind == Some(Gate::Any) && steps.is_some() {
            log::count(Counter::Gated);
        }
        let checked = steps.filter(|_| behind != Some(Gate::Any)).map(|steps| {
            let binds_cpu = behind.is_none() && gate.is_none();
            for step in steps.as_slice() {
                self.note_rivals(op, step, probed.as_mut());
                step.touches
                    .iter()
                    .filter(|touch| touch.allocation.is_on_host() && !is_over)
                    .for_each(|touch| protect(op, touch, binds_cpu));
                if is_work && is_like_jetson(&stream.context) {
                    let stays_busy = !is_over && step.deed != Deed::StagedUpload;
                    self.jetson.queue(
                        Queued { step: step.clone(), stream: stream.clone(), op },
                        stays_busy,
                    );
                }
            }
            let waits = [self.progress[&stream.id].last_wait.clone(), self.last_host_wait.clone()];
            Checked { stream: stream.clone(), steps, waits, binds_cpu, probed }
        });
        self.races.push(Entry::Operation(placed, checked));
        if is_over {
            self.observe(&[op], None);
        }
        op
    }

    /// The strongest gate that `op`, or the work that follows it, has to pass first.
    pub fn gate_before(&self, op: OpId) -> Option<Gate> {
        let gates = self.gates.iter().filter(|&(&(stream, _), seqs)| {
            self.order.precedes(OpId { stream, seq: seqs.start }, op)
        });
        gates.map(|(&(_, gate), _)| gate).max()
    }

    /// The last operation of `stream`.
    pub fn tail(&self, stream: &Stream) -> OpId {
        OpId {
            stream: stream.id,
            seq: self.progress.get(&stream.id).map_or(0, |known| known.last_operation),
        }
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
        }
    }

    /// Notes that the host has waited for `ops`, by `wait` if it has done so on purpose.
    pub fn observe(&mut self, ops: &[OpId], wait: Option<Wait>) {
        if let Some(wait) = wait {
            self.last_host_wait = Some(Wait { made: self.last_operation, ..wait });
        }
        let mut is_news = false;
        for &op in ops {
            is_news |= !self.order.is_observed(op);
            self.order.observe(op);
            self.races.push(Entry::Observed(op));
        }
        if !is_news {
            return;
        }
        self.observe_through_gates();
        let order = &self.order;
        self.gates.retain(|&(stream, _), seqs| !order.is_observed(OpId { stream, seq: seqs.end }));
        if guard::may_cover(&(0..u64::MAX)) {
            guard::lift(
                |_, reason| matches!(reason, Reason::InFlight(op) if order.is_observed(op)),
            );
        }
        self.jetson.observe(order);
        self.forget_freed();
    }

    /// Any work may have opened a gate that the host has now waited for. So all work counts as waited
    /// for, unless it is behind a gate that is still shut.
    fn observe_through_gates(&mut self) {
        let order = &self.order;
        let gates = self.gates.iter().filter(|((_, gate), _)| *gate == Gate::Any);
        let gates = gates
            .map(|(&(stream, _), seqs)| [seqs.start, seqs.end].map(|seq| OpId { stream, seq }));
        if gates.clone().any(|[first, _]| order.is_observed(first)) {
            let is_shut_out = |op| {
                gates.clone().any(|[_, last]| !order.is_observed(last) && order.precedes(last, op))
            };
            let mut openers = order.unobserved(|_| true);
            openers.retain(|&op| !is_shut_out(op));
            for op in openers {
                self.order.observe(op);
                self.races.push(Entry::Observed(op));
            }
        }
    }

    /// Takes an access by the CPU that a guard has stopped.
    pub fn touch_from_cpu(&mut self, bytes: Range<u64>, writes: bool, site: Arc<Site>) {
        let (mut touches, rows) =
            (Touches::new(), PitchedBytes::line(bytes.start, (bytes.end - bytes.start) as usize));
        self.memory.touch(&mut touches, rows, if writes { Access::Write } else { Access::Read });
        let step = Step { deed: Deed::Cpu, kernel: None, site, touches };
        self.jetson.check_cpu(&step, &self.last_host_wait);
        self.races.push(Entry::Cpu(step, self.last_host_wait.clone()));
    }

    pub fn add_allocation(&mut self, new: Allocation) -> Arc<Allocation> {
        let new = Arc::new(new);
        self.memory.insert(new.clone()).iter().for_each(|old| self.forget(old));
        new
    }

    /// Forgets the allocations that have any of `bytes`, and lifts their guards.
    pub fn remove_allocations(&mut self, bytes: &Range<u64>) -> Vec<Arc<Allocation>> {
        let removed = self.memory.remove(bytes);
        removed.iter().for_each(|old| self.forget(old));
        removed
    }

    pub fn free_after(&mut self, op: OpId, allocation: Arc<Allocation>) {
        self.freed.push_back((op, allocation));
        self.forget_freed();
    }

    pub fn close_stream(&mut self, stream: &Stream) {
        self.progress.remove(&stream.id);
        self.jetson.detach_from(stream);
        self.order.close_stream(stream.id);
        self.races.push(Entry::StreamClosed(stream.id));
    }

    /// Forgets a context that is gone, with all that it had.
    pub fn close_context(&mut self, context: &Context) {
        self.observe(&self.order.unobserved(|id| id == context.id), None);
        self.races.catch_up(true);
        let is_its = |other: &Arc<Context>| other.id == context.id;
        self.handles.contexts.retain(|_, other| !is_its(other));
        self.handles.events.retain(|_, event| !is_its(&event.context));
        let streams: Vec<_> =
            self.handles.streams.extract_if(|_, stream| is_its(&stream.context)).collect();
        streams.iter().for_each(|(_, stream)| self.close_stream(stream));
        let owned: Vec<_> = self
            .memory
            .all()
            .filter(|owned| owned.context.as_ref().is_some_and(is_its))
            .cloned()
            .collect();
        owned.iter().for_each(|allocation| drop(self.remove_allocations(&allocation.bytes)));
    }

    fn forget(&mut self, allocation: &Allocation) {
        if !allocation.own_pages.is_empty() {
            guard::lift_within(&allocation.own_pages);
        }
        self.jetson.remove(allocation);
        // Virtual memory may have other mappings, and is forgotten with its handle.
        if allocation.kind != AllocationKind::Virtual {
            self.races.push(Entry::Freed(allocation.resource));
        }
    }

    fn forget_freed(&mut self) {
        while let Some((op, allocation)) = self.freed.front().cloned()
            && (self.order.is_observed(op) || self.freed.len() > MOST_FREED)
        {
            self.freed.pop_front();
            if self
                .memory
                .find(allocation.bytes.start)
                .is_some_and(|now| Arc::ptr_eq(now, &allocation))
            {
                self.remove_allocations(&allocation.bytes);
            }
        }
    }

    /// Notes where `step` may run beside a launch that is being probed, and touch its windows.
    fn note_rivals(&mut self, op: OpId, step: &Step, mut own: Option<&mut Probed>) {
        let order = &self.order;
        self.races.each_probed(|earlier, probed| {
            if order.precedes(earlier, op) {
                return;
            }
            for window in &mut probed.windows {
                let meets = |bytes: &Range<u64>| {
                    bytes.start < window.bytes.end && window.bytes.start < bytes.end
                };
                for ours in own
                    .iter_mut()
                    .flat_map(|own| &mut own.windows)
                    .filter(|ours| meets(&ours.bytes))
                {
                    ours.rival = ours.rival.max(Rival::Pointer);
                }
                let rivals =
                    step.touches.iter().filter(|touch| meets(&touch.span())).map(|touch| {
                        match (touch.evidence, touch.claim.access) {
                            (Evidence::Exact, Access::Write) => Rival::Writer,
                            (Evidence::Exact, Access::Read) => Rival::None,
                            (Evidence::Pointer { .. }, _) => Rival::Pointer,
                        }
                    });
                window.rival = rivals.fold(window.rival, Rival::max);
            }
        });
    }
}

/// Keeps the CPU off the pages of `touch` until the host has waited for `op`.
fn protect(op: OpId, touch: &Touch, binds_cpu: bool) {
    let pages = touch.pages();
    if pages.is_empty() || !binds_cpu {
        return log::count(Counter::Unguarded);
    }
    log::count(Counter::Guarded);
    let may_write = touch.claim.access == Access::Write || touch.evidence != Evidence::Exact;
    guard::add(pages, may_write, Reason::InFlight(op));
}
