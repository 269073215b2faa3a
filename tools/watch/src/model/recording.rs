//! The bytes that a launch has really touched, and the claims that they amount to.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};

use curail_order::{Access, Claim, Pattern};
use rustc_hash::FxHashMap;

use super::memory::{Allocation, Allocations, Evidence, PitchedBytes, Touch};
use crate::observer::{Observer, Touched};
use crate::process::lock;

/// Beyond this many separate sets of rows in one allocation, a single claim lists all of their bytes.
const MOST_PIECES: usize = 32;
/// Fewer equal runs than this are likely to be unrelated arrays, which a report should name apart.
const FEWEST_ROWS: usize = 8;

/// This many runs take 64 MiB.
const MOST_KEPT_RUNS: usize = 1 << 22;

/// How many runs all recordings have.
static KEPT_RUNS: AtomicUsize = AtomicUsize::new(0);

/// What a launch of a kernel or a graph has touched so far.
#[derive(Default)]
pub struct Recording {
    /// By the handle of the graph's node, or zero.
    kernels: Mutex<FxHashMap<usize, Runs>>,
    runs: AtomicUsize,
    is_over: AtomicBool,
}

/// One kernel's runs of bytes, in any order.
#[derive(Default)]
struct Runs {
    writes: Vec<Range<u64>>,
    reads: Vec<Range<u64>>,
    atomic_writes: Vec<Range<u64>>,
    atomic_reads: Vec<Range<u64>>,
    has_ended: bool,
}

/// What one kernel has done.
pub struct Recorded {
    pub touches: Vec<Touch>,
    /// Whether it has made an atomic load from memory that the CPU may reach.
    loads_from_host: bool,
    /// Whether it has used the result of an atomic operation on such memory.
    updates_on_host: bool,
    /// Whether it has made an atomic write to pinned memory, where the CPU may be polling a flag.
    pub signals_host: bool,
}

impl Observer for Recording {
    fn on_touch(self: &Arc<Self>, node: usize, touched: &Touched) {
        let mut kernels = lock(&self.kernels);
        let runs = kernels.entry(node).or_default();
        let (writes, reads) = match touched.is_atomic {
            true => (&mut runs.atomic_writes, &mut runs.atomic_reads),
            false => (&mut runs.writes, &mut runs.reads),
        };
        writes.extend(touched.writes.then(|| touched.bytes()));
        reads.extend(touched.reads.then(|| touched.bytes()));
    }

    fn on_end(&self, node: usize) {
        let mut kernels = lock(&self.kernels);
        let runs = kernels.entry(node).or_default();
        runs.has_ended = true;
        let lists = [&runs.writes, &runs.reads, &runs.atomic_writes, &runs.atomic_reads];
        let count = lists.iter().map(|list| list.capacity()).sum();
        [&self.runs, &KEPT_RUNS].into_iter().for_each(|total| _ = total.fetch_add(count, Relaxed));
    }

    fn on_release(self: Arc<Self>) {
        self.is_over.store(true, Release);
    }
}

impl Recording {
    pub fn is_over(&self) -> bool {
        self.is_over.load(Acquire)
    }

    /// Whether the other recordings, which are checked only after this one, take too much memory.
    pub fn holds_up_too_much(&self) -> bool {
        KEPT_RUNS.load(Relaxed).saturating_sub(self.runs.load(Relaxed)) > MOST_KEPT_RUNS
    }

    /// What a kernel has done to `memory`, if it has been recorded to its end.
    pub fn take(&self, node: usize, memory: &Allocations) -> Option<Recorded> {
        let runs = lock(&self.kernels).remove(&node).filter(|runs| runs.has_ended)?;
        let [writes, reads, atomic_writes, atomic_reads] =
            [runs.writes, runs.reads, runs.atomic_writes, runs.atomic_reads].map(merged);
        // A plain read of bytes that the kernel also updates atomically only takes a first look, as a
        // loop around `atomicCAS` does. It is meant to run beside other streams' updates.
        let reads = without(&reads, &atomic_writes);
        // Memory that we do not know may be a managed variable.
        let is_on_host = |run: &Range<u64>| memory.find(run.start).is_none_or(|it| it.is_on_host());
        let loads_from_host = without(&atomic_reads, &atomic_writes).iter().any(is_on_host);
        let updates_on_host = atomic_reads.iter().any(is_on_host);
        let is_pinned = |run: &Range<u64>| memory.find(run.start).is_some_and(|it| it.is_pinned());
        let signals_host = atomic_writes.iter().any(is_pinned);

        let mut touches = Vec::new();
        add_touches(&mut touches, &writes, (Access::Write, false), memory);
        add_touches(&mut touches, &atomic_writes, (Access::Write, true), memory);
        add_touches(&mut touches, &reads, (Access::Read, false), memory);
        add_touches(&mut touches, &atomic_reads, (Access::Read, true), memory);
        Some(Recorded { touches, loads_from_host, updates_on_host, signals_host })
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        KEPT_RUNS.fetch_sub(*self.runs.get_mut(), Relaxed);
    }
}

impl Recorded {
    /// Whether it has made an atomic read, and so may have waited for a flag.
    pub fn listens(&self) -> bool {
        self.loads_from_host
            || self.touches.iter().any(|it| it.is_atomic && it.claim.access == Access::Read)
    }

    /// Whether the CPU may have ordered it with other work. That is so if it may have waited for the
    /// CPU, or has told the CPU of its progress while it waited for something else. An update only
    /// counts as waiting if the kernel `may_poll`, as it does for a lock and not for a counter.
    pub fn talks_with_host(&self, may_poll: bool) -> bool {
        self.loads_from_host
            || may_poll && self.updates_on_host
            || self.signals_host && self.listens()
    }
}

/// Sorts the runs, and makes one of those that touch or overlap.
pub fn merged(mut runs: Vec<Range<u64>>) -> Vec<Range<u64>> {
    runs.sort_by_key(|run| run.start);
    runs.dedup_by(|next, kept| {
        (next.start <= kept.end).then(|| kept.end = kept.end.max(next.end)).is_some()
    });
    runs
}

/// The bytes of `runs` that are in none of `holes`. Both lists must be merged.
fn without(runs: &[Range<u64>], holes: &[Range<u64>]) -> Vec<Range<u64>> {
    let mut rest = Vec::new();
    for run in runs {
        let (mut start, later) =
            (run.start, &holes[holes.partition_point(|it| it.end <= run.start)..]);
        for hole in later.iter().take_while(|hole| hole.start < run.end) {
            rest.extend((start < hole.start).then_some(start..hole.start));
            start = hole.end;
        }
        rest.extend((start < run.end).then_some(start..run.end));
    }
    rest
}

/// Adds the parts of the merged `runs` that are in known memory. No touch spans two of curail's buffers.
fn add_touches(
    touches: &mut Vec<Touch>,
    mut runs: &[Range<u64>],
    (access, is_atomic): (Access, bool),
    memory: &Allocations,
) {
    let mut done = 0;
    while let Some(first) = runs.first() {
        let start = first.start.max(done);
        let (allocation, end) = memory.region_at(start);
        if let Some(allocation) = allocation {
            let inside = runs.iter().take_while(|run| run.start < end);
            let inside = Vec::from_iter(inside.map(|run| run.start.max(start)..run.end.min(end)));
            let touch =
                |claim| Touch { is_atomic, ..memory.touch_of(allocation, claim, Evidence::Exact) };
            touches.extend(claims(allocation, &inside, access).into_iter().map(touch));
        }
        (done, runs) = (end, &runs[runs.partition_point(|run| run.end <= end)..]);
    }
}

/// A few claims on exactly these runs of one allocation.
fn claims(allocation: &Allocation, runs: &[Range<u64>], access: Access) -> Vec<Claim> {
    let (mut pieces, mut rest) = (Vec::new(), runs);
    while !rest.is_empty() && pieces.len() < MOST_PIECES {
        let rows = leading_rows(rest);
        pieces.extend(allocation.claim_rows(rows, access));
        rest = &rest[rows.count as usize..];
    }
    let Some(last) = rest.last() else { return pieces };
    let ranges = runs.iter().map(|run| allocation.claim(run.clone(), access).range).collect();
    let span = allocation.claim(runs[0].start..last.end, access);
    vec![Claim { pattern: Some(Pattern::Ranges(ranges).into()), ..span }]
}

/// The first run, with those after it that have its length and follow in equal steps.
fn leading_rows(runs: &[Range<u64>]) -> PitchedBytes {
    let (start, width) = (runs[0].start, runs[0].end - runs[0].start);
    let pitch = runs.get(1).map_or(width, |second| second.start - start);
    let follows = |pair: &&[Range<u64>]| pair[1] == (pair[0].start + pitch..pair[0].end + pitch);
    let count = 1 + runs.windows(2).take_while(follows).count();
    PitchedBytes { start, width, pitch, count: if count < FEWEST_ROWS { 1 } else { count as u64 } }
}
