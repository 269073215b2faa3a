//! Chooses how the CPU is kept from the bytes of an operation, and collects what it has done to them.
//!
//! | Bytes | Means | Sees |
//! |---|---|---|
//! | Pages that are wholly in flight | A guard | The first access by any thread |
//! | The rest of a source in pinned memory | A copy, which is compared when the host has waited | A change by any thread, but not its place |
//! | The first few of the rest | A watchpoint | The thread that has queued the work |

use std::ops::Range;
use std::sync::Arc;

use curail_analysis::races::RaceCheck;
use curail_order::{Access, OpId, ResourceId};
use curail_protocol::{AllocationKind, Counter, Guess, StepKind};
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::conflict::Side;
use super::memory::Touch;
use super::step::Step;
use crate::cpu::watchpoint::{self, Watchpoint};
use crate::cpu::{budget, guard, overlap};
use crate::process::{read_memory, thread_id};
use crate::site::{self, Site};

/// Of a copy with gaps between its rows, this many rows get guards.
const MOST_ROWS: usize = 16;
/// Their rings count as locked memory, of which the program may need the rest.
const MOST_WATCHPOINTS: usize = 8;
const MOST_SNAPSHOTS: usize = 256;
const LARGEST_SNAPSHOT: u64 = 4096;
/// Beyond this many separate writes by the GPU, all of an allocation counts as written.
const MOST_WRITES: usize = 64;

/// What the CPU has been seen to do.
pub struct CpuAccess {
    pub step: Arc<Step>,
    /// The thread that did it, if that is known.
    pub thread: Option<u64>,
    /// Why what was seen may have another cause, if it may.
    pub guess: Option<Guess>,
}

impl CpuAccess {
    /// It as one side of a race on one of its touches.
    pub fn side(&self, touch: &Touch) -> Side {
        let (step, access, guess) = (self.step.clone(), touch.claim.access, self.guess);
        Side {
            step,
            origin: None,
            access,
            is_atomic: false,
            guess,
            binds_cpu: false,
            only_signals: false,
            is_wide: false,
        }
    }
}

struct Watched {
    op: OpId,
    thread: u64,
    /// The watched bytes, with what a hit shows that the CPU has done to them.
    touch: Touch,
    /// The kernel may be using atomic operations, and those do not race with the CPU's.
    allows_atomics: bool,
    watchpoint: Watchpoint,
}

struct Snapshot {
    op: OpId,
    touch: Touch,
    bytes: Vec<u8>,
    /// Whether a kernel may be running whose writes are not all known.
    is_doubtful: bool,
}

/// Some bytes, and the copy that writes them until the host has waited for it. Without one they count
/// as written for good, since a kernel may count as waited for while it still runs.
type GpuWrite = (Range<u64>, Option<OpId>);

#[derive(Default)]
pub struct CpuWatch {
    watched: Vec<Watched>,
    snapshots: Vec<Snapshot>,
    /// The last operation of each stream whose memory is watched, until the host has waited for it.
    in_flight: FxHashMap<u64, OpId>,
    /// The same for the operations whose writes are not all known.
    unknown_writers: FxHashMap<u64, OpId>,
    /// Where the GPU may change pinned memory, so that a change there shows nothing.
    gpu_writes: FxHashMap<ResourceId, Vec<GpuWrite>>,
}

impl CpuWatch {
    /// Watches the bytes of `touch` until the host has waited for `op`. Returns how well that has gone.
    pub fn watch(
        &mut self,
        op: OpId,
        site: &Site,
        touch: &Touch,
        order: &RaceCheck<()>,
    ) -> Counter {
        self.in_flight.insert(op.stream, op);
        let (mut is_allowed, mut rest, mut is_whole) = (None, Vec::new(), true);
        let mut is_allowed = |cost| *is_allowed.get_or_insert_with(|| budget::allows(site, cost));
        let may_guard = touch.is_sure_and_plain() && touch.allocation.protection.is_some();
        let (mut rows, mut is_seen, mut is_over_budget) = (touch.rows(), false, false);
        for row in rows.by_ref().take(MOST_ROWS) {
            let pages = touch.pages_within(&row);
            let is_guarded = may_guard
                && !pages.is_empty()
                && (guard::extend(&pages, touch.may_write(), op) || {
                    is_over_budget |= !is_allowed(2);
                    !is_over_budget && guard::add(pages.clone(), touch.may_write(), op)
                });
            match is_guarded {
                true => rest.extend([row.start..pages.start, pages.end..row.end]),
                false => rest.push(row),
            }
            is_seen |= is_guarded;
        }
        if is_over_budget {
            return Counter::OverBudget;
        }
        rest.retain(|bytes| !bytes.is_empty());
        for bytes in &rest {
            let is_copied = self.add_snapshot(op, touch, bytes, order);
            is_whole &= is_copied && bytes.end - bytes.start <= LARGEST_SNAPSHOT;
            is_seen |= is_copied;
        }
        is_seen |= rest.first().is_some_and(|bytes| self.add_watchpoint(op, site, touch, bytes));
        match touch.allocation.kind {
            _ if is_whole && rows.next().is_none() && touch.is_sure_and_plain() => Counter::Guarded,
            AllocationKind::Managed if touch.allocation.protection.is_none() => {
                Counter::ManagedUnguarded
            }
            _ if is_seen => Counter::PartlyGuarded,
            _ => Counter::Unguarded,
        }
    }

    /// Reading managed memory would move it, so that gets no snapshot.
    fn add_snapshot(
        &mut self,
        op: OpId,
        touch: &Touch,
        bytes: &Range<u64>,
        order: &RaceCheck<()>,
    ) -> bool {
        let bytes = bytes.start..bytes.end.min(bytes.start + LARGEST_SNAPSHOT);
        let mut writes = self.gpu_writes.get(&touch.allocation.resource).into_iter().flatten();
        let is_written = writes.any(|(written, by)| {
            overlap(written, &bytes) && by.is_none_or(|op| !order.is_observed(op))
        });
        if is_written || touch.may_write() || touch.allocation.kind == AllocationKind::Managed {
            return false;
        }
        let mut copy = vec![0; (bytes.end - bytes.start) as usize];
        let is_taken = self.snapshots.len() < MOST_SNAPSHOTS && read_memory(bytes.start, &mut copy);
        let is_doubtful = !self.unknown_writers.is_empty();
        let snapshot = || Snapshot {
            op,
            touch: touch.narrowed(bytes, Access::Write),
            bytes: copy,
            is_doubtful,
        };
        self.snapshots.extend(is_taken.then(snapshot));
        is_taken
    }

    fn add_watchpoint(&mut self, op: OpId, site: &Site, touch: &Touch, bytes: &Range<u64>) -> bool {
        let (bytes, thread, sees_reads) =
            (Watchpoint::reach(bytes), thread_id(), touch.may_write());
        let allows_atomics = !touch.is_sure_and_plain();
        let touch =
            touch.narrowed(bytes.clone(), if sees_reads { Access::Read } else { Access::Write });
        let is_alike = |old: &&mut Watched| {
            (old.thread, old.op.stream, old.touch.span(), old.touch.claim.access)
                == (thread, op.stream, bytes.clone(), touch.claim.access)
        };
        if let Some(old) = self.watched.iter_mut().find(is_alike) {
            (old.op, old.allows_atomics) = (op, old.allows_atomics || allows_atomics);
            return true;
        }
        let has_room =
            self.watched.len() < MOST_WATCHPOINTS && budget::allows(site, watchpoint::COST);
        let armed = has_room.then(|| Watchpoint::arm(&bytes, sees_reads)).flatten();
        let watched =
            armed.map(|watchpoint| Watched { op, thread, touch, allows_atomics, watchpoint });
        watched.map(|watched| self.watched.push(watched)).is_some()
    }

    /// Notes that the GPU may change the bytes of `touch`: for good, unless it is `by` a copy.
    pub fn note_gpu_write(&mut self, touch: &Touch, by: Option<OpId>, order: &RaceCheck<()>) {
        let (writes, bytes) =
            (self.gpu_writes.entry(touch.allocation.resource).or_default(), touch.reach());
        let is_replaced = |old: Option<OpId>| old.map(|op| op.stream) == by.map(|op| op.stream);
        writes.retain(|(written, old)| {
            old.is_none_or(|op| !order.is_observed(op)) && !(*written == bytes && is_replaced(*old))
        });
        writes.push((bytes, by));
        if writes.len() > MOST_WRITES {
            *writes = vec![(touch.allocation.bytes.clone(), None)];
        }
    }

    /// The hits of watchpoints since the last call. Each watchpoint gives at most one.
    pub fn take_hits(&mut self) -> Vec<CpuAccess> {
        let mut found = Vec::new();
        self.watched.retain_mut(|Watched { thread, touch, allows_atomics, watchpoint, .. }| {
            let Some(hit) = std::iter::from_fn(|| watchpoint.take_hit()).find(|hit| {
                !(site::is_in_driver_call(hit) || *allows_atomics && watchpoint::may_be_atomic(hit))
            }) else {
                return true;
            };
            let is_write = touch.claim.access == Access::Write;
            let kind = if is_write { StepKind::Cpu } else { StepKind::CpuReadOrWrite };
            // The C library's string functions read past the end of their text.
            let guess = (!is_write && site::is_in_c_library(&hit)).then_some(Guess::StringFunction);
            let step = step(kind, Site::of(&hit), touch.clone());
            found.push(CpuAccess { step, thread: Some(*thread), guess });
            false
        });
        found
    }

    /// Compares and drops the snapshots that are `due`, which it gets the operation and the bytes of.
    pub fn take_changes(&mut self, due: impl Fn(OpId, &Range<u64>) -> bool) -> Vec<CpuAccess> {
        let snapshots = self.snapshots.extract_if(.., |it| due(it.op, &it.touch.span()));
        snapshots.filter_map(|snapshot| snapshot.change()).collect()
    }

    /// This is for before an operation that may write anywhere, as through a table of pointers. It returns
    /// the changes so far. A later change may be that operation's.
    pub fn expect_unknown_writes(&mut self) -> Vec<CpuAccess> {
        let mut found = Vec::new();
        self.snapshots.retain_mut(|snapshot| {
            let change = (!snapshot.is_doubtful).then(|| snapshot.change()).flatten();
            snapshot.is_doubtful = true;
            change.map(|change| found.push(change)).is_none()
        });
        found
    }

    pub fn note_unknown_writer(&mut self, op: OpId) {
        self.unknown_writers.insert(op.stream, op);
    }

    /// Stops watching for the operations that the host has waited for.
    pub fn release(&mut self, order: &RaceCheck<()>) {
        self.watched.retain(|watched| !order.is_observed(watched.op));
        self.in_flight.retain(|_, &mut op| !order.is_observed(op));
        self.unknown_writers.retain(|_, &mut op| !order.is_observed(op));
        if guard::may_cover(&(0..u64::MAX)) {
            guard::lift(|op| order.is_observed(op));
        }
    }

    pub fn is_watching(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Stops watching memory that is about to go away.
    pub fn forget(&mut self, resource: ResourceId) {
        self.watched.retain(|watched| watched.touch.claim.resource != resource);
        self.snapshots.retain(|snapshot| snapshot.touch.claim.resource != resource);
        self.gpu_writes.remove(&resource);
    }
}

impl Snapshot {
    /// From the first byte that has changed to the last, if any has.
    fn change(&self) -> Option<CpuAccess> {
        let (start, mut now) = (self.touch.span().start, vec![0_u8; self.bytes.len()]);
        (read_memory(start, &mut now) && now != self.bytes).then_some(())?;
        let mut changed = (start..).zip(now.iter().zip(&self.bytes)).filter(|(_, (a, b))| a != b);
        let first = changed.next()?.0;
        let last = changed.last().map_or(first, |(at, _)| at);
        let touch = self.touch.narrowed(first..last + 1, Access::Write);
        let step = step(StepKind::Cpu, Site::unknown(), touch);
        Some(CpuAccess {
            step,
            thread: None,
            guess: self.is_doubtful.then_some(Guess::UnknownWriter),
        })
    }
}

fn step(kind: StepKind, site: Arc<Site>, touch: Touch) -> Arc<Step> {
    Step::new(kind, site, smallvec![touch]).into()
}
