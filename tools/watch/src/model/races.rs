//! Gives the race check each step's claims, and reports the conflicts that are races.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use curail_analysis::StreamKind;
use curail_analysis::races::{MemoryAccess, RaceCheck, Unordered};
use curail_order::{Access, Claim, OpId, Pattern, ResourceId};
use curail_protocol::{Counter, StepKind};
use rustc_hash::FxHashSet;

use super::conflict::{Conflict, Side};
use super::cpu_access::CpuAccess;
use super::flags::Flags;
use super::memory::{Allocation, Allocations, LibraryBuffer, Touch};
use super::operation::{Checked, Graph, OrderPosition, Steps};
use super::pointers::{ClassifiedAccess, judge};
use super::recording::Recorded;
use super::step::{Origin, Step};
use super::streams::Stream;
use super::waits::Wait;
use crate::log;

/// If the host never waits, work may be forgotten once later work has listed this many ranges of bytes.
const MOST_RANGES: usize = 1 << 21;

/// More consecutive bytes than this are data. Libraries read data atomically to bypass a cache.
const WIDEST_FLAGS: usize = 64;

/// Something that has happened, in the order in which the check must learn of it.
#[expect(
    clippy::large_enum_variant,
    reason = "most entries are operations, and few are ever stored"
)]
pub enum Entry {
    Operation(OrderPosition, Option<Checked>),
    Cpu(CpuAccess, Option<Wait>),
    Observed(OpId),
    StreamClosed(u64),
    Freed(ResourceId),
    /// These three keep the check's own map of the memory, and are only for the exact check.
    Mapped(Arc<Allocation>),
    Unmapped(Range<u64>),
    Buffer(u64, Arc<LibraryBuffer>),
}

#[derive(Default)]
pub struct Races {
    check: RaceCheck<Side>,
    flags: Flags<Conflict>,
    /// The memory as it was when the next operation was queued. A recording has only addresses, and
    /// their memory may have been freed by the time that it is taken.
    memory: Allocations,
    scattered: RangeListOperations,
    /// Whether these are the nodes of one graph.
    is_graph: bool,
}

/// The latest operations whose claims are lists of ranges, which take far more memory than others.
#[derive(Default)]
struct RangeListOperations {
    /// The number of each, and how many ranges it has.
    operations: VecDeque<(u64, usize)>,
    ranges: usize,
    /// The number of the last one that is no longer among them.
    forgettable: u64,
}

/// The operation that a step is part of.
#[derive(Clone, Copy)]
struct Owner<'a> {
    placed: &'a OrderPosition,
    origin: &'a Origin,
    checked: &'a Checked,
}

impl Races {
    pub fn take(&mut self, entry: Entry) {
        match entry {
            Entry::Operation(placed, checked) => {
                placed.add_order_to(&mut self.check);
                checked.inspect(|checked| self.take_steps(&placed, checked));
            }
            Entry::Cpu(access, wait) => {
                self.cpu_races(&access, &wait).iter().for_each(|race| _ = race.report(false));
            }
            Entry::Observed(op) => self.check.observe(op),
            Entry::StreamClosed(stream) => self.check.close_stream(stream),
            Entry::Freed(resource) => self.check.remove_buffer(resource),
            Entry::Mapped(allocation) => drop(self.memory.insert(allocation)),
            Entry::Unmapped(bytes) => drop(self.memory.remove(&bytes)),
            Entry::Buffer(number, buffer) => self.memory.add_buffer(number, buffer),
        }
        if !self.flags.is_idle() {
            self.flags.settle(&mut self.check).iter().for_each(|race| _ = race.report(false));
        }
    }

    /// How many conflicts are waiting to be explained by a flag.
    pub fn count_held(&self) -> usize {
        self.flags.count_held()
    }

    /// Reports the conflicts that are waiting to be explained by a flag, as no more work will come.
    pub fn finish(&mut self) {
        self.flags.take_held().iter().for_each(|race| _ = race.report(self.is_graph));
    }

    /// The races of an access by the CPU with the operations that have been taken.
    pub fn cpu_races(&mut self, access: &CpuAccess, wait: &Option<Wait>) -> Vec<Conflict> {
        let mut races = Vec::new();
        for touch in &access.step.touches {
            let claim = MemoryAccess {
                claim: touch.claim.clone(),
                is_synchronized: false,
                is_atomic: false,
            };
            let found = self.check.add_host_access(&claim).into_iter();
            let found = found.filter(|found| found.earlier.0.binds_cpu);
            let waits = [wait.clone(), None];
            races.extend(found.map(|found| conflict(found, access.side(touch), touch, &waits)));
        }
        races
    }

    fn take_steps(&mut self, placed: &OrderPosition, checked: &Checked) {
        let steps = checked.steps.as_slice();
        let recorded = Vec::from_iter(checked.recording.iter().flat_map(|recording| {
            steps.iter().enumerate().map(|(index, step)| {
                let recorded = recording.take(checked.steps.handle(index), &self.memory);
                if let (None, Some(kernel)) = (&recorded, &step.kernel) {
                    log::add(Counter::LaunchesRecorded, -1);
                    log::count(kernel.counter());
                }
                recorded
            })
        }));
        if let Steps::Graph(graph) = &checked.steps
            && graph.nodes.iter().any(|(node, _)| node.op.stream > 0)
            && (!graph.is_checked.swap(true, Relaxed) || checked.recording.is_some())
        {
            Self::check_within(graph, checked, &recorded);
        }
        let owner = Owner { placed, origin: &checked.origin, checked };
        for (index, step) in steps.iter().enumerate() {
            self.take_step(owner, step, recorded.get(index).and_then(Option::as_ref));
        }
        // The CPU may learn from such a kernel at any time that it has got that far.
        if recorded.iter().flatten().any(|it| it.signals_host && !it.listens())
            && !self.check.is_observed(placed.op)
        {
            log::count(Counter::Signalling);
            self.check.observe(placed.op);
        }
    }

    /// Checks the nodes of one launch of a graph against each other.
    fn check_within(graph: &Graph, checked: &Checked, recorded: &[Option<Recorded>]) {
        let (context, label) =
            (checked.origin.stream.context.clone(), "a branch of the graph".into());
        let stream = Stream {
            id: 0,
            raw: 0,
            context,
            kind: StreamKind::NonBlocking,
            label,
            made: None,
            calls: Default::default(),
        };
        let (stream, mut races) = (Arc::new(stream), Self { is_graph: true, ..Self::default() });
        for (placed, step) in &graph.nodes {
            placed.add_order_to(&mut races.check);
            if let Some(index) = *step {
                let origin =
                    &Origin { stream: stream.clone(), op: placed.op, thread: 0, launch: None };
                let recorded = recorded.get(index).and_then(Option::as_ref);
                races.take_step(Owner { placed, origin, checked }, &graph.steps[index], recorded);
            }
        }
        races.finish();
    }

    fn take_step(&mut self, owner: Owner, step: &Arc<Step>, recorded: Option<&Recorded>) {
        let (op, checked) = (owner.placed.op, owner.checked);
        let code = step.kernel.as_ref().and_then(|kernel| kernel.code.as_ref());
        let may_poll = code.map(|code| code.may_poll);
        let (claims, talks_with_host) = match recorded {
            Some(recorded @ Recorded { touches, .. }) => {
                self.scattered.add(op.seq, touches);
                if !self.is_graph && recorded.may_have_missed_stores(step) {
                    log::count(Counter::TensorStoresUnseen);
                }
                (recorded.judge(step).collect(), recorded.talks_with_host(may_poll != Some(false)))
            }
            // If the recording has failed, nothing shows what such a kernel has waited for.
            None => (
                judge(step, op, checked.probed.as_ref(), &mut self.check),
                checked.recording.is_some() && may_poll == Some(true),
            ),
        };
        if talks_with_host {
            self.flags.add_listener(op);
            self.flags.link(None, op);
            self.flags.drop_explained(&self.check);
        }
        let only_signals = checked.is_gated || step.kind == StepKind::Order;
        let mut conflicts = Vec::new();
        for ClassifiedAccess { touch, access, is_atomic, guess } in claims {
            // The CPU may write a flag that a kernel polls.
            let is_atomic_read = is_atomic && access == Access::Read;
            let binds_cpu = checked.binds_cpu && !is_atomic_read;
            let is_wide = is_atomic_read && touch.shortest_run() > WIDEST_FLAGS;
            let side = || Side {
                step: step.clone(),
                origin: Some(owner.origin.clone()),
                access,
                is_atomic,
                is_wide,
                guess,
                binds_cpu,
                only_signals,
            };
            if is_atomic_read {
                self.flags.add_listener(op);
            }
            let claim = Claim { access, ..touch.claim.clone() };
            let accesses = [MemoryAccess { claim, is_synchronized: false, is_atomic }];
            let found =
                owner.placed.add_to(&mut self.check, &accesses, side(), self.scattered.forgettable);
            conflicts
                .extend(found.into_iter().map(|it| conflict(it, side(), touch, &checked.waits)));
        }
        if !conflicts.is_empty() {
            self.resolve(conflicts, op);
        }
    }

    /// Takes all conflicts of one step of `op`. Those on flags may order the others.
    fn resolve(&mut self, mut conflicts: Vec<Conflict>, op: OpId) {
        let other = |conflict: &Conflict| conflict.sides[0].op().unwrap_or(op);
        let is_atomic_race =
            |it: &&Conflict| it.is_race() && it.sides.iter().any(Side::is_atomic_write);
        let atomic_races = Vec::from_iter(conflicts.iter().filter(is_atomic_race));
        let mut has_linked = false;
        for conflict in &conflicts {
            let (writer, listener) = match conflict.flag_readers() {
                [true, _] => (op, other(conflict)),
                [_, true] => (other(conflict), op),
                _ => continue,
            };
            // A counter that one side updates while the other clears it is no flag.
            if !(conflict.is_race() && atomic_races.iter().any(|race| race.meets(conflict))) {
                self.flags.link(Some(writer), listener);
                has_linked = true;
            }
        }
        has_linked.then(|| self.flags.drop_explained(&self.check));
        // Two steps may meet in many claims. They make one race on each memory, by the surest of those.
        conflicts.retain(Conflict::is_race);
        conflicts.sort_by_key(Conflict::guess);
        let mut seen = FxHashSet::default();
        conflicts.retain(|it| {
            seen.insert((other(it), Arc::as_ptr(&it.sides[0].step), it.touch.memory_key()))
        });
        for conflict in conflicts {
            let due = match conflict.flag_readers().contains(&true) {
                true => Some(conflict),
                false => self.flags.offer([other(&conflict), op], conflict, &self.check),
            };
            due.inspect(|race| _ = race.report(self.is_graph));
        }
    }
}

impl RangeListOperations {
    fn add(&mut self, number: u64, touches: &[Touch]) {
        let count = |touch: &Touch| match touch.claim.pattern.as_deref() {
            Some(Pattern::Ranges(ranges)) => ranges.len(),
            _ => 0,
        };
        let ranges: usize = touches.iter().map(count).sum();
        while self.ranges > MOST_RANGES
            && let Some((oldest, ranges)) = self.operations.pop_front()
        {
            (self.forgettable, self.ranges) = (oldest, self.ranges - ranges);
        }
        self.operations.extend((ranges > 0).then_some((number, ranges)));
        self.ranges += ranges;
    }
}

fn conflict(
    found: Unordered<Side>,
    later: Side,
    touch: &Touch,
    waits: &[Option<Wait>; 2],
) -> Conflict {
    let Unordered { earlier: (earlier, _), range: bytes, is_certain, .. } = found;
    Conflict {
        sides: [earlier, later],
        touch: touch.clone(),
        bytes,
        waits: waits.clone(),
        is_certain,
    }
}
