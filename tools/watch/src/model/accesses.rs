//! The bytes that one kernel has touched, in a compact form, and the claims that they amount to.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use curail_order::{Access, Claim, Pattern};

use super::memory::{Allocation, Allocations, Evidence, PitchedBytes, Touch};

/// Beyond this many separate sets of rows in one allocation, a single claim lists all of their bytes.
const MOST_PIECES: usize = 32;
/// Fewer equal runs than this are likely to be unrelated arrays, which a report should name apart.
const FEWEST_ROWS: u64 = 8;
/// No list has more entries than this. Of any further bytes, only their span is kept.
const LONGEST_LIST: usize = 1 << 20;
/// Spans are joined across gaps of less than this.
const SMALLEST_GAP: u64 = 1 << 12;

/// One way of touching memory.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct AccessKind {
    pub writes: bool,
    pub is_atomic: bool,
}

/// What a kernel has touched in one way.
#[derive(Default)]
pub struct Bytes {
    /// Sorted and disjoint.
    exact: Vec<PitchedBytes>,
    /// It has touched only some bytes of each of these.
    spans: Vec<Range<u64>>,
}

#[derive(Default)]
pub struct Accesses {
    pub writes: Bytes,
    pub atomic_writes: Bytes,
    pub reads: Bytes,
    pub atomic_reads: Bytes,
    /// The part of `atomic_reads` that the kernel does not also write atomically.
    pub atomic_loads: Bytes,
    /// The addresses of the tensors that it has loaded from through tensor maps.
    pub loaded_tensors: Vec<u64>,
}

impl AccessKind {
    pub const WRITE: Self = Self { writes: true, is_atomic: false };
    pub const READ: Self = Self { writes: false, is_atomic: false };
    pub const ATOMIC_WRITE: Self = Self { writes: true, is_atomic: true };
    pub const ATOMIC_READ: Self = Self { writes: false, is_atomic: true };
}

impl Accesses {
    /// Adds bytes that lie after all those added so far. `exact` gives the runs that were touched, and `spans`
    /// those of which only some bytes were. Both must give merged lists.
    pub fn add(
        &mut self,
        exact: impl Fn(AccessKind) -> Vec<Range<u64>>,
        spans: impl Fn(AccessKind) -> Vec<Range<u64>>,
    ) {
        let updated = exact(AccessKind::ATOMIC_WRITE);
        self.writes.add(&exact(AccessKind::WRITE), &spans(AccessKind::WRITE));
        self.atomic_writes.add(&updated, &spans(AccessKind::ATOMIC_WRITE));
        // A plain read of bytes that the kernel also updates atomically only takes a first look, as a
        // loop around `atomicCAS` does. It is meant to run beside other streams' updates.
        self.reads.add(&without(exact(AccessKind::READ), &updated), &spans(AccessKind::READ));
        let (runs, spans) = (exact(AccessKind::ATOMIC_READ), spans(AccessKind::ATOMIC_READ));
        self.atomic_reads.add(&runs, &spans);
        self.atomic_loads.add(&without(runs, &updated), &spans);
    }

    /// How many entries its lists have room for.
    pub fn size(&self) -> usize {
        let all = [
            &self.writes,
            &self.atomic_writes,
            &self.reads,
            &self.atomic_reads,
            &self.atomic_loads,
        ];
        all.iter().map(|bytes| bytes.exact.capacity() + bytes.spans.capacity()).sum()
    }
}

impl Bytes {
    fn add(&mut self, runs: &[Range<u64>], spans: &[Range<u64>]) {
        let mut rest = runs;
        while self.exact.len() < LONGEST_LIST
            && let Some(run) = rest.split_off_first()
        {
            self.add_run(run.clone());
        }
        for span in merged([spans, rest].concat()) {
            match self.spans.last_mut() {
                Some(last) if span.start < last.end + SMALLEST_GAP => last.end = span.end,
                _ => self.spans.push(span),
            }
        }
    }

    fn add_run(&mut self, Range { start, end }: Range<u64>) {
        let width = end - start;
        match self.exact.last_mut() {
            // It continues the last row, which then has another width than those before it.
            Some(last) if last.row(last.count - 1).end == start => {
                last.count -= 1;
                let (row, is_empty) = (last.row(last.count), last.count == 0);
                is_empty.then(|| self.exact.pop());
                self.add_run(row.start..end);
            }
            Some(last) if last.width == width && last.count == 1 => {
                (last.pitch, last.count) = (start - last.start, 2)
            }
            Some(last) if last.width == width && last.row(last.count).start == start => {
                last.count += 1
            }
            _ => self.exact.push(PitchedBytes::line(start, width as usize)),
        }
    }

    /// Calls `visit` with each part of the bytes that lies in one allocation, or outside all of them. No
    /// part spans two of curail's buffers. The last argument says whether the part is exact.
    fn each_part(
        &self,
        memory: &Allocations,
        mut visit: impl FnMut(Option<&Arc<Allocation>>, &[PitchedBytes], bool),
    ) {
        let spans =
            self.spans.iter().map(|it| PitchedBytes::line(it.start, (it.end - it.start) as usize));
        for (mut rest, is_exact) in
            [(VecDeque::from(self.exact.clone()), true), (spans.collect(), false)]
        {
            while let Some(first) = rest.front() {
                let (allocation, end) = memory.region_at(first.start);
                visit(allocation, &take_before(&mut rest, end), is_exact);
            }
        }
    }

    /// Whether any of the bytes is in memory that is `wanted`. Unknown memory is given as `None`.
    pub fn any_in(
        &self,
        memory: &Allocations,
        wanted: impl Fn(Option<&Allocation>) -> bool,
    ) -> bool {
        let mut is_found = false;
        self.each_part(memory, |allocation, _, _| {
            is_found |= wanted(allocation.map(AsRef::as_ref))
        });
        is_found
    }

    /// Adds the bytes that are in known memory to `touches`.
    pub fn add_to(&self, touches: &mut Vec<Touch>, kind: AccessKind, memory: &Allocations) {
        let AccessKind { writes, is_atomic } = kind;
        let access = if writes { Access::Write } else { Access::Read };
        self.each_part(memory, |allocation, mut rows, is_exact| {
            let Some(allocation) = allocation else { return };
            let touch = |claim, evidence| Touch {
                is_atomic,
                ..memory.touch_of(allocation, claim, evidence)
            };
            if is_exact {
                let claims = claims(allocation, &mut rows, access);
                touches.extend(claims.into_iter().map(|claim| touch(claim, Evidence::Exact)));
            }
            let span = span_of(rows).map(|span| allocation.claim(span, access));
            touches.extend(span.map(|claim| touch(claim, Evidence::SomeBytes)));
        });
    }
}

/// Sorts the runs, and makes one of those that touch or overlap.
pub fn merged<T: Copy + Ord>(mut runs: Vec<Range<T>>) -> Vec<Range<T>> {
    runs.sort_by_key(|run| run.start);
    runs.dedup_by(|next, kept| {
        (next.start <= kept.end).then(|| kept.end = kept.end.max(next.end)).is_some()
    });
    runs
}

/// The bytes of `runs` that are in none of `holes`. Both lists must be merged.
fn without(runs: Vec<Range<u64>>, holes: &[Range<u64>]) -> Vec<Range<u64>> {
    if holes.is_empty() {
        return runs;
    }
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

/// Takes the bytes before the address `end` from the front of `rest`.
fn take_before(rest: &mut VecDeque<PitchedBytes>, end: u64) -> Vec<PitchedBytes> {
    let mut taken = Vec::new();
    while let Some(rows) = rest.front().copied().filter(|rows| rows.start < end) {
        rest.pop_front();
        let whole = (end - rows.start).checked_sub(rows.width).map(|room| room / rows.pitch + 1);
        let count = whole.unwrap_or(1).min(rows.count);
        if count < rows.count {
            rest.push_front(PitchedBytes {
                start: rows.row(count).start,
                count: rows.count - count,
                ..rows
            });
        }
        if whole.is_some() {
            taken.push(PitchedBytes { count, ..rows });
        } else {
            taken.push(PitchedBytes::line(rows.start, (end - rows.start) as usize));
            rest.push_front(PitchedBytes::line(end, (rows.row(0).end - end) as usize));
        }
    }
    taken
}

fn span_of(rows: &[PitchedBytes]) -> Option<Range<u64>> {
    Some(rows.first()?.start..rows.last()?.span().end)
}

/// A few claims on exactly these bytes of one allocation. Leaves in `all` those that are too many to list.
fn claims(allocation: &Allocation, all: &mut &[PitchedBytes], access: Access) -> Vec<Claim> {
    let runs = |rows: PitchedBytes| (0..rows.count).map(move |index| rows.row(index));
    let pieces = |&rows: &PitchedBytes| match rows.count < FEWEST_ROWS {
        true => Vec::from_iter(runs(rows).map(|run| allocation.claim(run, access))),
        false => Vec::from_iter(allocation.claim_rows(rows, access)),
    };
    let count = |rows: &PitchedBytes| if rows.count < FEWEST_ROWS { rows.count } else { 1 };
    let is_few = all.iter().map(count).sum::<u64>() <= MOST_PIECES as u64;
    if is_few || all.iter().map(|rows| rows.count).sum::<u64>() > LONGEST_LIST as u64 {
        let first = all.split_off(..all.len().min(MOST_PIECES)).unwrap_or_default();
        return first.iter().flat_map(pieces).collect();
    }
    let all = std::mem::take(all);
    let ranges = all.iter().copied().flat_map(runs).map(|run| allocation.claim(run, access).range);
    let pattern = Some(Pattern::Ranges(ranges.collect()).into());
    Vec::from_iter(span_of(all).map(|span| Claim { pattern, ..allocation.claim(span, access) }))
}
