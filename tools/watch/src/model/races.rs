//! Feeds the race check, and reports what it finds.
//!
//! What a launch does through its pointers may be known only once its probe has run. So the check
//! runs behind the program: it takes everything in order, but waits at a launch whose probe is out.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use curail_analysis::StreamKind;
use curail_analysis::races::{MemoryAccess, QueuedOperation, RaceCheck, Unordered};
use curail_order::{Access, Claim, OpId, ResourceId};
use curail_protocol::{Counter, Observed, StepKind};
use smallvec::SmallVec;

use super::cpu_access::CpuAccess;
use super::memory::{Evidence, PointerPlace, Touch};
use super::probe::Probe;
use super::step::{Origin, Queued, Step};
use super::waits::{Wait, wrong_wait};
use crate::log;

/// With this many entries behind it, a probe is given up.
const LONGEST_QUEUE: usize = 1 << 14;
/// Work that is this many operations old may be forgotten, even if the program never waits for it.
const HORIZON: u64 = 1 << 15;
/// A blocking upload of up to this many bytes is seldom late, and programs make many of them. So it
/// races only with work that is known to touch its bytes.
const SMALL_UPLOAD: usize = 64 << 10;

/// An operation's place in the order.
#[derive(Clone)]
pub struct Placed {
    pub op: OpId,
    pub kind: StreamKind,
    pub context: u64,
    pub after: SmallVec<[OpId; 1]>,
}

/// The steps of an operation.
pub struct Checked {
    pub origin: Origin,
    pub steps: Steps,
    /// The last waits of its stream and of the host.
    pub waits: [Option<Wait>; 2],
    /// Whether the CPU must wait for it before it touches the same bytes.
    pub binds_cpu: bool,
    pub probed: Option<Probed>,
}

pub enum Steps {
    One(Arc<Step>),
    Graph(Arc<[Arc<Step>]>),
}

/// A launch's probe, and what else may have changed its windows.
pub struct Probed {
    pub probe: Probe,
    pub windows: SmallVec<[Window; 4]>,
}

pub struct Window {
    pub bytes: Range<u64>,
    pub other_writer: OtherWriter,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum OtherWriter {
    None,
    /// Another of the launch's pointers leads there, so a change does not show which is written through.
    Alias,
    /// A pointer of a launch that may run beside it leads there. A change then shows that there is a
    /// write, but not whose.
    Pointer,
    /// Something that is known to write there may run beside the launch, so a change shows nothing.
    Writer,
}

pub enum Entry {
    Operation(Placed, Option<Checked>),
    Cpu(CpuAccess, Option<Wait>),
    Observed(OpId),
    StreamClosed(u64),
    Freed(ResourceId),
}

#[derive(Clone)]
struct Note {
    queued: Queued,
    is_doubtful: bool,
    binds_cpu: bool,
}

#[derive(Default)]
pub struct Races {
    check: RaceCheck<Note>,
    queue: VecDeque<Entry>,
    /// How many entries have left the queue, and the numbers of those in it that have a probe.
    taken: usize,
    probed: VecDeque<usize>,
    /// Whether these are the nodes of one graph.
    is_graph: bool,
}

impl Placed {
    /// Adds the operation to `check`, with these accesses.
    pub fn add_to<N: Clone>(
        &self,
        check: &mut RaceCheck<N>,
        after: Option<OpId>,
        accesses: &[MemoryAccess],
        origin: Option<N>,
    ) -> Vec<Unordered<N>> {
        let (id, finished) = (self.op, self.op.seq.saturating_sub(HORIZON));
        check.add(QueuedOperation {
            id,
            stream_kind: self.kind,
            context: self.context,
            finished,
            after,
            accesses,
            origin,
            is_end: false,
        })
    }

    /// Adds only its order.
    pub fn add_order_to<N: Clone>(&self, check: &mut RaceCheck<N>) {
        self.add_to(check, self.after.first().copied(), &[], None);
        self.after
            .iter()
            .skip(1)
            .for_each(|&earlier| drop(self.add_to(check, Some(earlier), &[], None)));
    }
}

impl Steps {
    pub fn as_slice(&self) -> &[Arc<Step>] {
        match self {
            Self::One(step) => std::slice::from_ref(step),
            Self::Graph(steps) => steps,
        }
    }
}

impl Races {
    pub fn of_graph() -> Self {
        Self { is_graph: true, ..Self::default() }
    }

    pub fn push(&mut self, entry: Entry) {
        if let Entry::Operation(_, Some(Checked { probed: Some(_), .. })) = entry {
            self.probed.push_back(self.taken + self.queue.len());
        } else if self.queue.is_empty() {
            return self.take(entry);
        }
        self.queue.push_back(entry);
        log::set(Counter::Backlog, self.queue.len());
        self.catch_up(false);
    }

    /// Takes the entries that are ready, or with `gives_up_probes` all of them.
    pub fn catch_up(&mut self, gives_up_probes: bool) {
        while let Some(first) = self.queue.front() {
            if let Entry::Operation(_, Some(Checked { probed: Some(probed), .. })) = first {
                if !probed.probe.is_done() && !gives_up_probes && self.queue.len() < LONGEST_QUEUE {
                    return;
                }
                self.probed.pop_front();
            }
            self.taken += 1;
            self.queue.pop_front().into_iter().for_each(|entry| self.take(entry));
            log::set(Counter::Backlog, self.queue.len());
        }
    }

    /// Calls `visit` with each launch whose probe has not been taken.
    pub fn each_probed(&mut self, mut visit: impl FnMut(OpId, &mut Probed)) {
        for number in &self.probed {
            if let Entry::Operation(placed, Some(Checked { probed: Some(probed), .. })) =
                &mut self.queue[number - self.taken]
            {
                visit(placed.op, probed);
            }
        }
    }

    fn take(&mut self, entry: Entry) {
        match entry {
            Entry::Operation(placed, checked) => {
                placed.add_order_to(&mut self.check);
                if let Some(checked) = checked {
                    checked
                        .steps
                        .as_slice()
                        .iter()
                        .for_each(|step| self.take_step(&placed, &checked, step));
                }
            }
            Entry::Cpu(CpuAccess { step, is_doubtful, .. }, wait) => {
                for touch in &step.touches {
                    let access =
                        MemoryAccess { claim: touch.claim.clone(), is_synchronized: false };
                    for race in self.check.add_host_access(&access) {
                        if race.earlier.0.binds_cpu {
                            self.report(
                                race,
                                (&step, None, touch, touch.claim.access),
                                is_doubtful,
                                std::slice::from_ref(&wait),
                            );
                        }
                    }
                }
            }
            Entry::Observed(op) => self.check.observe(op),
            Entry::StreamClosed(stream) => self.check.close_stream(stream),
            Entry::Freed(resource) => self.check.remove_buffer(resource),
        }
    }

    fn take_step(&mut self, placed: &Placed, checked: &Checked, step: &Arc<Step>) {
        let mut next_window = 0..checked.probed.as_ref().map_or(0, |probed| probed.windows.len());
        if let (Some(Probed { probe, .. }), Some(kernel)) = (&checked.probed, &step.kernel)
            && probe.is_done()
        {
            kernel.note_probe(next_window.clone().any(|window| probe.has_changed(window)));
        }
        for touch in &step.touches {
            let (mut has_changed, mut is_own_change) = (false, false);
            if let (Evidence::Pointer { word, .. }, Some(probed), Some(kernel)) =
                (touch.evidence, &checked.probed, &step.kernel)
                && let Some(window) =
                    next_window.next().filter(|&window| probed.probe.has_changed(window))
            {
                let other_writer = self.other_writer(placed.op, touch, &probed.windows[window]);
                (has_changed, is_own_change) =
                    (other_writer < OtherWriter::Writer, other_writer <= OtherWriter::Alias);
                if other_writer == OtherWriter::None {
                    kernel.learn_write(word);
                }
            }
            let direction = step
                .kernel
                .as_ref()
                .map_or(Some(touch.claim.access), |kernel| kernel.direction(touch, has_changed));
            let Some(access) = direction else { continue };
            let is_in_struct =
                matches!(touch.evidence, Evidence::Pointer { place: PointerPlace::InStruct, .. });
            // A change that may be another's write does not show that the pointer is a real one.
            let known =
                step.kernel.as_ref().and_then(|kernel| kernel.direction(touch, is_own_change));
            let is_offset =
                step.kernel.as_ref().is_some_and(|kernel| kernel.works_at_offset(touch));
            let is_doubtful = is_offset || is_in_struct && known != Some(Access::Write);
            let queued = Queued { step: step.clone(), origin: checked.origin.clone() };
            let note = Note { queued, is_doubtful, binds_cpu: checked.binds_cpu };
            let accesses = [MemoryAccess {
                claim: Claim { access, ..touch.claim.clone() },
                is_synchronized: false,
            }];
            for race in placed.add_to(&mut self.check, None, &accesses, Some(note)) {
                self.report(
                    race,
                    (step, Some(&checked.origin), touch, access),
                    is_doubtful,
                    &checked.waits,
                );
            }
        }
    }

    /// What else may have changed a window of `op`, now that the earlier operations are known.
    fn other_writer(&mut self, op: OpId, touch: &Touch, window: &Window) -> OtherWriter {
        let writers =
            self.check.conflicts(&touch.allocation.claim(window.bytes.clone(), Access::Read));
        if writers.into_iter().all(|writer| self.check.precedes(writer, op)) {
            window.other_writer
        } else {
            OtherWriter::Writer
        }
    }

    fn report(
        &self,
        race: Unordered<Note>,
        later: (&Step, Option<&Origin>, &Touch, Access),
        is_doubtful: bool,
        waits: &[Option<Wait>],
    ) {
        let ((step, origin, touch, access), (earlier, earlier_access)) = (later, race.earlier);
        let first = earlier.queued;
        let is_small_upload = first.step.kind == StepKind::StagedUpload
            && first.step.touches.iter().all(|touch| touch.claim.range.len() <= SMALL_UPLOAD);
        let is_doubtful = is_doubtful
            || earlier.is_doubtful
            || is_small_upload && touch.evidence != Evidence::Exact;
        let launches = [Some(&first.origin), origin].map(|side| Some(side?.launch.as_ref()?.id));
        let key = (first.step.key(), step.key(), launches, touch.memory_key(), is_doubtful);
        log::report(key, || {
            let (memory, bytes) = touch.describe(&race.range);
            Observed::Race {
                memory,
                bytes,
                sides: [first.party(earlier_access), step.party(origin, access)],
                wrong_wait: wrong_wait(waits, &first.origin),
                is_in_graph: self.is_graph,
                is_doubtful,
            }
        });
    }
}
