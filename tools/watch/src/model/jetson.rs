//! The rules of managed memory on a GPU without concurrent managed access, such as a Jetson's.
//!
//! Such memory is attached to the host, to one stream, or globally. The GPU may use it only from where
//! it is attached, and the CPU only while the host has waited for all the work that could use it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use curail_analysis::races::RaceCheck;
use curail_order::{Access, OpId};
use curail_protocol::{Accessor, Counter, ManagedViolation, Memory, Observed, SiteId};
use rustc_hash::FxHashMap;

use super::memory::Allocation;
use super::step::{Queued, Step};
use super::streams::Stream;
use super::waits::{Wait, wrong_wait};
use crate::cpu::{budget, guard};
use crate::log;
use crate::process::SETTINGS;

/// When it would cost too much to guard all allocations, this many of the last used ones still are.
const RECENT: usize = 16;
/// Looking at this many allocations costs about as much as one change of protection.
const LOOKS_PER_CHANGE: usize = 32;

#[derive(Clone)]
pub enum Attachment {
    Host,
    Global,
    Single(Arc<Stream>),
}

struct Attached {
    allocation: Arc<Allocation>,
    initial: Attachment,
    now: Attachment,
    /// What holds for the CPU until the host has waited for the operation that has changed it.
    before: Option<(Attachment, OpId)>,
}

#[derive(Default)]
pub struct Jetson {
    /// By address.
    memory: BTreeMap<u64, Attached>,
    /// The last work of each stream that the host has not waited for.
    busy: BTreeMap<u64, Queued>,
    /// The addresses of the allocations that have an attachment from [`before`](Attached::before).
    changing: Vec<u64>,
    /// Those where the CPU has broken the rules. It is let in until they allow it anyway.
    breached: BTreeSet<u64>,
    /// Those that were made, attached or used last.
    recent: VecDeque<u64>,
    /// Those that have been attached to each stream, by its id.
    by_stream: FxHashMap<u64, BTreeSet<u64>>,
    /// How many guards it took when all allocations were last guarded.
    guards: usize,
}

impl Jetson {
    pub fn add(&mut self, allocation: Arc<Allocation>, initial: Attachment) {
        let address = allocation.bytes.start;
        self.memory
            .insert(address, Attached { allocation, now: initial.clone(), initial, before: None });
        self.note_use(address);
        self.update_guards();
    }

    pub fn remove(&mut self, allocation: &Allocation) {
        // Its neighbours may have shared its guard.
        if self.memory.remove(&allocation.bytes.start).is_some() {
            self.update_guards();
        }
    }

    pub fn attach(&mut self, allocation: &Allocation, to: Attachment, by: OpId) {
        let address = allocation.bytes.start;
        let Some(attached) = self.memory.get_mut(&address) else { return };
        if let Attachment::Single(stream) = &to {
            self.by_stream.entry(stream.id).or_default().insert(address);
        }
        self.changing.extend(attached.before.is_none().then_some(address));
        let was = std::mem::replace(&mut attached.now, to);
        attached.before = Some((attached.before.take().map_or(was, |(older, _)| older), by));
        self.note_use(address);
        self.update_guards();
    }

    /// What is attached to a stream that is destroyed goes back to how it began.
    pub fn detach_from(&mut self, stream: &Stream) {
        let Some(addresses) = self.by_stream.remove(&stream.id) else { return };
        for address in addresses {
            if let Some(attached) = self.memory.get_mut(&address)
                && matches!(&attached.now, Attachment::Single(own) if own.id == stream.id)
            {
                attached.now = attached.initial.clone();
            }
        }
        self.update_guards();
    }

    /// Checks what a step touches, and if it `stays_busy`, keeps the CPU out until it is waited for.
    pub fn queue(&mut self, work: Queued, stays_busy: bool) {
        let stream = work.origin.stream.id;
        for touch in &work.step.touches {
            let Some(attached) = self.memory.get(&touch.allocation.bytes.start) else { continue };
            let violation = match &attached.now {
                Attachment::Host => Some(None),
                Attachment::Single(own) if own.id != stream => Some(Some(own)),
                _ => None,
            };
            if let Some(owner) = violation {
                report(&work.step, touch.memory_key(), || {
                    let violation = owner.map_or(ManagedViolation::AttachedToHost, |own| {
                        ManagedViolation::AttachedToOther(own.name())
                    });
                    (
                        touch.describe(&touch.claim.range).0,
                        work.accessor(touch.claim.access),
                        violation,
                    )
                });
            }
            self.note_use(touch.allocation.bytes.start);
        }
        if stays_busy && self.busy.insert(stream, work).is_none() {
            self.update_guards();
        }
    }

    /// Catches up with what the host has waited for.
    pub fn observe(&mut self, order: &RaceCheck<()>) {
        self.busy.retain(|_, work| !order.is_observed(work.origin.op));
        self.changing.retain(|address| {
            self.memory.get_mut(address).is_some_and(|attached| {
                attached.before.take_if(|&mut (_, by)| order.is_observed(by));
                attached.before.is_some()
            })
        });
        self.update_guards();
    }

    /// Whether the host has waited for all work.
    pub fn is_idle(&self) -> bool {
        self.busy.is_empty()
    }

    /// Whether any stream may use `allocation`.
    pub fn is_global(&self, allocation: &Allocation) -> bool {
        let attached = self.memory.get(&allocation.bytes.start);
        attached.is_some_and(|it| matches!(it.now, Attachment::Global))
    }

    pub fn is_guarding(&self) -> bool {
        !self.memory.is_empty() && !self.busy.is_empty()
    }

    /// Whether the rules keep the CPU from `allocation` now.
    pub fn forbids(&self, allocation: &Allocation) -> bool {
        self.memory.get(&allocation.bytes.start).is_some_and(|it| it.is_forbidden(&self.busy))
    }

    /// Reports an access by the CPU, if the rules forbid it.
    pub fn check_cpu(&mut self, step: &Step, wait: &Option<Wait>) {
        for touch in &step.touches {
            let attached = self.memory.get(&touch.allocation.bytes.start);
            let obstacles = attached.into_iter().flat_map(|it| it.obstacles(&self.busy));
            if let Some((work, is_global)) = obstacles.max_by_key(|(work, _)| work.origin.op.seq) {
                report(step, touch.memory_key(), || {
                    let wrong_wait = wrong_wait(std::slice::from_ref(wait), &work.origin);
                    (
                        touch.describe(&touch.claim.range).0,
                        step.accessor(None, touch.claim.access),
                        ManagedViolation::Busy {
                            work: work.accessor(Access::Read),
                            is_global,
                            wrong_wait,
                        },
                    )
                });
                self.breached.insert(touch.allocation.bytes.start);
            }
        }
        self.update_guards();
    }

    fn note_use(&mut self, address: u64) {
        self.recent.retain(|&other| other != address);
        self.recent.push_front(address);
        self.recent.truncate(RECENT);
    }

    fn update_guards(&mut self) {
        let Self { memory, busy, breached, .. } = self;
        breached.retain(|address| memory.get(address).is_some_and(|it| it.is_forbidden(busy)));
        let pages_of = |attached: &Attached| {
            let Attached { allocation, .. } = attached;
            let is_wanted =
                attached.is_forbidden(busy) && !breached.contains(&allocation.bytes.start);
            is_wanted.then(|| allocation.own_pages())
        };
        let cost = self.guards + memory.len() / LOOKS_PER_CHANGE;
        match busy.values().next() {
            // A GPU that really has these rules keeps the CPU out by itself.
            _ if !SETTINGS.as_jetson => {}
            None => _ = guard::set_attachments(std::iter::empty()),
            Some(work) if memory.len() <= RECENT || budget::allows(&work.step.site, cost) => {
                self.guards = guard::set_attachments(memory.values().filter_map(pages_of));
            }
            Some(_) => {
                log::count(Counter::AttachmentsUnguarded);
                let recent = BTreeSet::from_iter(&self.recent).into_iter();
                guard::set_attachments(recent.filter_map(|address| pages_of(memory.get(address)?)));
            }
        }
    }
}

impl Attached {
    fn is_forbidden(&self, busy: &BTreeMap<u64, Queued>) -> bool {
        self.obstacles(busy).next().is_some()
    }

    /// The work that keeps the CPU out, each with whether it does so through a global attachment.
    fn obstacles<'a>(
        &self,
        busy: &'a BTreeMap<u64, Queued>,
    ) -> impl Iterator<Item = (&'a Queued, bool)> {
        let attachments =
            std::iter::once(&self.now).chain(self.before.as_ref().map(|(before, _)| before));
        attachments.flat_map(move |attachment| {
            let streams = match attachment {
                Attachment::Host => 0..0,
                Attachment::Global => 0..u64::MAX,
                Attachment::Single(stream) => stream.id..stream.id + 1,
            };
            let is_global = matches!(attachment, Attachment::Global);
            let work = busy.range(streams).map(move |(_, work)| (work, is_global));
            work.filter(move |(work, _)| {
                !is_global || work.origin.stream.context.device == self.allocation.device
            })
        })
    }
}

/// `memory` tells this finding's memory from that of others with the same step.
pub fn report(
    step: &Step,
    memory: Option<SiteId>,
    describe: impl FnOnce() -> (Memory, Accessor, ManagedViolation),
) {
    log::report(("jetson", step.key(), memory), || {
        let (memory, by, violation) = describe();
        Observed::Jetson { memory, by, violation }
    });
}
