//! The rules of managed memory on a GPU without concurrent managed access, such as a Jetson's.
//!
//! Such memory is attached to the host, to one stream, or globally. The GPU may use it only from where
//! it is attached, and the CPU only while the host has waited for all the work that could use it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use curail_analysis::races::RaceCheck;
use curail_analysis::watch::{Breach, Observed, Party};
use curail_order::{Access, OpId};

use super::memory::Allocation;
use super::step::{Queued, Step};
use super::streams::Stream;
use super::waits::{Wait, wrong_wait};
use crate::{guard, log};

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
    /// Whether the CPU has broken the rules, and is let in until they allow it anyway.
    is_breached: bool,
}

#[derive(Default)]
pub struct Jetson {
    /// By address.
    memory: BTreeMap<u64, Attached>,
    /// The last work of each stream that the host has not waited for.
    busy: BTreeMap<u64, Queued>,
}

impl Jetson {
    pub fn add(&mut self, allocation: Arc<Allocation>, initial: Attachment) {
        let attached = Attached {
            allocation,
            now: initial.clone(),
            initial,
            before: None,
            is_breached: false,
        };
        self.memory.insert(attached.allocation.bytes.start, attached);
        if !self.busy.is_empty() {
            self.update_guards();
        }
    }

    pub fn remove(&mut self, allocation: &Allocation) {
        // Its neighbours may have shared its guard.
        if self.memory.remove(&allocation.bytes.start).is_some() && !self.busy.is_empty() {
            self.update_guards();
        }
    }

    pub fn attach(&mut self, allocation: &Allocation, to: Attachment, by: OpId) {
        if let Some(attached) = self.memory.get_mut(&allocation.bytes.start) {
            let was = std::mem::replace(&mut attached.now, to);
            attached.before = Some((attached.before.take().map_or(was, |(older, _)| older), by));
        }
        self.update_guards();
    }

    /// What is attached to a stream that is destroyed goes back to how it began.
    pub fn detach_from(&mut self, stream: &Stream) {
        for attached in self.memory.values_mut() {
            if matches!(&attached.now, Attachment::Single(own) if own.id == stream.id) {
                attached.now = attached.initial.clone();
            }
        }
        self.update_guards();
    }

    /// Checks what a step touches, and if it `stays_busy`, keeps the CPU out until it is waited for.
    pub fn queue(&mut self, work: Queued, stays_busy: bool) {
        for touch in &work.step.touches {
            let breach = match self
                .memory
                .get(&touch.allocation.bytes.start)
                .map(|attached| &attached.now)
            {
                Some(Attachment::Host) => None,
                Some(Attachment::Single(own)) if own.id != work.stream.id => Some(own),
                _ => continue,
            };
            let breach =
                || breach.map_or(Breach::AttachedToHost, |own| Breach::AttachedToOther(own.name()));
            report(&touch.allocation, &work.step, || (work.party(touch.claim.access), breach()));
        }
        if stays_busy && self.busy.insert(work.stream.id, work).is_none() {
            self.update_guards();
        }
    }

    /// Catches up with what the host has waited for.
    pub fn observe(&mut self, order: &RaceCheck<()>) {
        self.busy.retain(|_, work| !order.is_observed(work.op));
        for attached in self.memory.values_mut() {
            attached.before.take_if(|&mut (_, by)| order.is_observed(by));
        }
        self.update_guards();
    }

    /// Reports an access by the CPU, if the rules forbid it.
    pub fn check_cpu(&mut self, step: &Step, wait: &Option<Wait>) {
        for touch in &step.touches {
            let attached = self.memory.get(&touch.allocation.bytes.start);
            if let Some((work, is_global)) =
                attached.and_then(|attached| attached.obstacle(&self.busy))
            {
                report(&touch.allocation, step, || {
                    let wrong_wait = wrong_wait(std::slice::from_ref(wait), work.op);
                    (
                        step.party(None, touch.claim.access),
                        Breach::Busy { work: work.party(Access::Read), is_global, wrong_wait },
                    )
                });
                self.memory
                    .entry(touch.allocation.bytes.start)
                    .and_modify(|it| it.is_breached = true);
            }
        }
        self.update_guards();
    }

    /// Neighbours share one guard, since a program may have thousands of small allocations.
    fn update_guards(&mut self) {
        if self.memory.is_empty() {
            return;
        }
        let mut wanted: Vec<Range<u64>> = Vec::new();
        for attached in self.memory.values_mut() {
            let is_forbidden = attached.obstacle(&self.busy).is_some();
            attached.is_breached &= is_forbidden;
            let pages = &attached.allocation.own_pages;
            match wanted.last_mut() {
                _ if !is_forbidden || attached.is_breached || pages.is_empty() => {}
                Some(last) if last.end == pages.start => last.end = pages.end,
                _ => wanted.push(pages.clone()),
            }
        }
        guard::set_attachments(&wanted);
    }
}

impl Attached {
    /// The work that keeps the CPU out, and whether it does so through a global attachment.
    fn obstacle<'a>(&self, busy: &'a BTreeMap<u64, Queued>) -> Option<(&'a Queued, bool)> {
        let mut attachments =
            std::iter::once(&self.now).chain(self.before.as_ref().map(|(before, _)| before));
        attachments.find_map(|attachment| match attachment {
            Attachment::Host => None,
            Attachment::Global => {
                let on_device = busy
                    .values()
                    .filter(|work| work.stream.context.device == self.allocation.device);
                Some((on_device.max_by_key(|work| work.op.seq)?, true))
            }
            Attachment::Single(stream) => Some((busy.get(&stream.id)?, false)),
        })
    }
}

pub fn report(allocation: &Allocation, step: &Step, describe: impl FnOnce() -> (Party, Breach)) {
    log::report(("jetson", step.key(), allocation.made.id), || {
        let (by, breach) = describe();
        Observed::Jetson { memory: allocation.describe(), by, breach }
    });
}
