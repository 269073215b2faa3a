//! Keeps the race check behind the program.
//!
//! What a launch touches may be known only once it has run, from its recording or its probe. So the
//! check takes everything in order, but waits at such a launch.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use curail_analysis::races::RaceCheck;
use curail_order::{Access, OpId};
use curail_protocol::Counter;

use super::conflict::{Conflict, Side};
use super::cpu_access::CpuAccess;
use super::memory::Touch;
use super::operation::Checked;
use super::pointers::Probed;
use super::races::{Entry, Races};
use super::waits::Wait;
use crate::cpu::overlap;
use crate::log;
use crate::progress::Progress;

/// With this many entries behind it, a launch is checked by what was known before it ran.
const LONGEST_QUEUE: usize = 1 << 14;

#[derive(Default)]
pub struct Backlog {
    races: Races,
    /// Each with the counts of the findings that were reported ahead of it.
    queue: VecDeque<(Entry, Vec<&'static AtomicU64>)>,
    /// How many entries have left the queue, and the numbers of those in it that have a probe.
    taken: usize,
    probed: VecDeque<usize>,
}

impl Backlog {
    pub fn push(&mut self, entry: Entry) {
        match &entry {
            Entry::Operation(_, Some(Checked { probed: Some(_), .. })) => {
                self.probed.push_back(self.taken + self.queue.len());
            }
            Entry::Operation(_, Some(Checked { recording: Some(_), .. })) => {}
            _ if self.queue.is_empty() && self.races.count_held() == 0 => {
                return self.races.take(entry);
            }
            _ => {}
        }
        self.queue.push_back((entry, Vec::new()));
        self.catch_up(false);
    }

    /// A CPU that touches memory too early often finds a wrong value there, and the program aborts. So
    /// what is sure already is reported at once, and taken back when the check gets to the access.
    /// `order` is up to date.
    pub fn push_cpu(&mut self, access: CpuAccess, wait: Option<Wait>, order: &RaceCheck<()>) {
        if self.queue.is_empty() {
            return self.push(Entry::Cpu(access, wait));
        }
        let mut races = self.races.cpu_races(&access, &wait);
        for (entry, _) in &self.queue {
            if let Entry::Operation(_, Some(checked @ Checked { binds_cpu: true, .. })) = entry {
                races.extend(sure_races(checked, &access, &wait));
            }
        }
        races.retain(|race| race.sides[0].op().is_some_and(|op| !order.is_observed(op)));
        let counts = races.iter().filter_map(|race| race.report(false)).collect();
        self.queue.push_back((Entry::Cpu(access, wait), counts));
        self.catch_up(false);
    }

    /// Takes the entries that are ready, or with `gives_up` all of them.
    pub fn catch_up(&mut self, gives_up: bool) {
        self.take_ready(gives_up, |_| {});
    }

    /// The same, and tells `report` how many are left after each.
    fn take_ready(&mut self, gives_up: bool, mut report: impl FnMut(usize)) {
        while let Some((first, _)) = self.queue.front() {
            if let Entry::Operation(_, Some(checked)) = first {
                let is_full = self.queue.len() >= LONGEST_QUEUE
                    || checked.recording.as_ref().is_some_and(|it| it.holds_up_too_much());
                if !checked.is_ready() && !gives_up && !is_full {
                    break;
                }
                checked.probed.is_some().then(|| self.probed.pop_front());
            }
            self.taken += 1;
            if let Some((entry, reported)) = self.queue.pop_front() {
                self.races.take(entry);
                reported.iter().for_each(|count| _ = count.fetch_sub(1, Relaxed));
            }
            report(self.queue.len());
        }
        log::set(Counter::Backlog, self.queue.len() + self.races.count_held());
    }

    /// Checks all that is left to check, as the process is ending.
    pub fn finish(&mut self) {
        let mut progress = Progress::start();
        self.take_ready(true, |left| progress.show(left));
        self.races.finish();
        log::set(Counter::Backlog, 0);
    }

    /// Calls `visit` with each launch whose probe has not been taken.
    pub fn each_probed(&mut self, mut visit: impl FnMut(OpId, &mut Probed)) {
        for number in &self.probed {
            if let (Entry::Operation(placed, Some(Checked { probed: Some(probed), .. })), _) =
                &mut self.queue[number - self.taken]
            {
                visit(placed.op, probed);
            }
        }
    }
}

/// The races of an access by the CPU with the bytes that an operation is sure to touch.
fn sure_races(checked: &Checked, access: &CpuAccess, wait: &Option<Wait>) -> Vec<Conflict> {
    let mut races = Vec::new();
    for step in checked.steps.as_slice() {
        let sure = step.touches.iter().filter(|it| it.is_sure_and_plain());
        for (theirs, ours) in
            sure.flat_map(|it| access.step.touches.iter().map(move |ours| (it, ours)))
        {
            if conflict(theirs, ours) {
                let (step, origin) = (step.clone(), Some(checked.origin.clone()));
                let earlier = Side { step, origin, guess: None, ..access.side(theirs) };
                races.push(Conflict {
                    sides: [earlier, access.side(ours)],
                    touch: ours.clone(),
                    bytes: ours.claim.range.clone(),
                    waits: [wait.clone(), None],
                    is_certain: true,
                });
            }
        }
    }
    races
}

/// `line` must have no gaps.
fn conflict(rows: &Touch, line: &Touch) -> bool {
    rows.claim.resource == line.claim.resource
        && [rows, line].iter().any(|touch| touch.claim.access == Access::Write)
        && rows.rows().any(|row| overlap(&row, &line.span()))
}
