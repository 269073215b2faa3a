//! The bounded pinned memory through which ordinary memory travels.
//!
//! A transfer that is stuck behind other work on its stream may use only the lower half. The upper
//! half is for transfers that are moving, which give it back soon; so a busy stream never holds up
//! an idle one. Whether a transfer moves can be misjudged, and the system may have no pinned memory
//! to give. So the last resort is pageable memory, which the driver stages by itself.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::smallvec;

use crate::background::monitor;
use crate::background::sweep::Sweep;
use crate::call::Call;
use crate::context::{Context, Core};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{End, Memory, MemoryKind, Slab, Source};
use crate::stream::Ticket;
use crate::sync::Mutex;
use crate::sys::CUdeviceptr;

/// Pinned a segment at a time, as needed.
const SEGMENT: usize = 8 << 20;
const DEFAULT_SEGMENTS: usize = 8;
const MOST_SEGMENTS: usize = 512;
/// Large chunks go round this much staging, so that each finds its bytes gone from the cores' own
/// caches. A copy engine that has to evict them there runs at half of its rate.
const ROTATED_SEGMENTS: usize = 4;
const WORTH_ROTATING: usize = 512 << 10;
const GRAIN: usize = 256;
/// A refused attempt to pin a segment takes milliseconds, so it is not repeated for this long.
const AFTER_REFUSAL: Duration = Duration::from_millis(100);

/// How a context has moved ordinary memory. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StagingStats {
    /// The pinned memory that is held now.
    pub held: usize,
    /// The most that will be held.
    pub limit: usize,
    /// Moved through it so far.
    pub staged: u64,
    /// Moved without it: memory that was pinned already, and downloads on a device whose pinned
    /// memory the CPU does not cache.
    pub direct: u64,
    /// How much of `staged` the driver had to stage again, for want of pinned memory.
    pub unpinned: u64,
}

struct Segment {
    slab: Slab,
    /// In order, and not touching.
    free: Vec<Range<usize>>,
}

impl Segment {
    /// The first `size` free bytes at or after `from`.
    fn take(&mut self, size: usize, from: usize) -> Option<Range<usize>> {
        let index = self.free.iter().position(|gap| gap.start.max(from) + size <= gap.end)?;
        let Range { start: gap_start, end: gap_end } = self.free[index];
        let start = gap_start.max(from);
        self.free[index].start = start + size;
        if start + size == gap_end {
            self.free.remove(index);
        }
        if gap_start < start {
            self.free.insert(index, gap_start..start);
        }
        Some(start..start + size)
    }

    fn give_back(&mut self, mut range: Range<usize>) {
        let index = self.free.partition_point(|gap| gap.start < range.start);
        if self.free.get(index).is_some_and(|next| next.start == range.end) {
            range.end = self.free.remove(index).end;
        }
        match index.checked_sub(1).map(|before| &mut self.free[before]) {
            Some(before) if before.end == range.start => before.end = range.end,
            _ => self.free.insert(index, range),
        }
    }

    fn is_unused(&self) -> bool {
        self.free.first() == Some(&(0..SEGMENT))
    }
}

#[derive(Clone)]
struct Area {
    segment: usize,
    range: Range<usize>,
}

struct State {
    segments: Vec<Option<Segment>>,
    limit: usize,
    /// Areas that the GPU is still to read or write, oldest first.
    parked: VecDeque<(Area, Ticket)>,
    /// Where the last large chunk ended: a segment, and an offset in it.
    cursor: (usize, usize),
    growing: bool,
    /// When the last try to pin a segment failed, unless it succeeded.
    refused: Option<Instant>,
    stats: StagingStats,
}

impl State {
    fn reach(&self, moving: bool) -> usize {
        if moving { self.limit } else { self.limit / 2 }
    }

    fn rotated(&self) -> usize {
        self.reach(false).min(ROTATED_SEGMENTS)
    }

    fn give_back(&mut self, area: Area) {
        if let Some(segment) = &mut self.segments[area.segment] {
            segment.give_back(area.range);
        }
    }

    fn has_no_segment(&self) -> bool {
        self.segments.iter().all(Option::is_none)
    }

    fn collect(&mut self, sweep: &Sweep) {
        for _ in 0..self.parked.len() {
            match self.parked.pop_front() {
                Some((area, ticket)) if sweep.is_over(&ticket) => self.give_back(area),
                waiting => self.parked.extend(waiting),
            }
        }
    }
}

pub(crate) struct Staging {
    core: Arc<Core>,
    state: Mutex<State>,
}

impl Staging {
    pub(crate) fn new(core: &Arc<Core>) -> Self {
        let state = State {
            segments: Vec::new(),
            limit: DEFAULT_SEGMENTS,
            parked: VecDeque::new(),
            cursor: (0, 0),
            growing: false,
            refused: None,
            stats: StagingStats::default(),
        };
        Self { core: core.clone(), state: Mutex::new(state) }
    }

    /// Some staging memory, or `None` if there is none to spare yet. `moving` says whether the
    /// stream will get to it at once. `size` must be at most a segment.
    pub(super) fn lease(
        &self,
        context: &Context,
        size: usize,
        moving: bool,
    ) -> Result<Option<Lease<'_>>> {
        let size = size.next_multiple_of(GRAIN).max(GRAIN);
        if size >= WORTH_ROTATING {
            // Rotating is only quicker. A real need asks again below, and hears of any failure.
            _ = self
                .grow(context, |state| if state.refused.is_some() { 0 } else { state.rotated() });
        }
        if let Some(lease) = self.take(size, moving) {
            return Ok(Some(lease));
        }
        self.collect();
        if let Some(lease) = self.take(size, moving) {
            return Ok(Some(lease));
        }
        self.grow(context, |state| state.reach(moving))?;
        Ok(self.take(size, moving))
    }

    /// Whether the system has given no pinned memory at all.
    pub(super) fn is_refused(&self) -> bool {
        let state = self.state.lock();
        state.refused.is_some() && state.has_no_segment()
    }

    /// Pageable memory, which stands in for staging.
    pub(super) fn lease_pageable(&self, size: usize) -> Result<Lease<'_>> {
        let mut memory = Vec::new();
        let ran_out = |_| Error::new(ErrorKind::OutOfMemory, "the host's memory ran out");
        memory.try_reserve_exact(size).map_err(ran_out)?;
        self.state.lock().stats.unpinned += size as u64;
        let host: *mut u8 = memory.as_mut_ptr();
        let address = host.expose_provenance() as u64;
        Ok(Lease { staging: self, backing: Backing::Pageable(memory), host, address, user: None })
    }

    /// Takes back the parked areas whose work is over.
    fn collect(&self) {
        let sweep = Sweep::of_contexts(|core| core.serial() == self.core.serial());
        self.state.lock().collect(&sweep);
    }

    fn take(&self, size: usize, moving: bool) -> Option<Lease<'_>> {
        let mut state = self.state.lock();
        while state.parked.front().is_some_and(|(_, ticket)| ticket.is_finished()) {
            let (area, _) = state.parked.pop_front()?;
            state.give_back(area);
        }
        let rotates = size >= WORTH_ROTATING;
        let (first, from) = state.cursor;
        let onward = first..if rotates { state.rotated() } else { 0 };
        let onward = onward.map(|index| (index, if index == first { from } else { 0 }));
        let anywhere = (0..state.reach(moving).min(state.segments.len())).map(|index| (index, 0));
        let (area, host, address) = onward.chain(anywhere).find_map(|(index, from)| {
            let segment = state.segments.get_mut(index)?.as_mut()?;
            let range = segment.take(size, from)?;
            let (host, address) =
                (segment.slab.host + range.start, segment.slab.address + range.start as u64);
            Some((Area { segment: index, range }, host, address))
        })?;
        if rotates {
            state.cursor = (area.segment, area.range.end);
        }
        let host = std::ptr::with_exposed_provenance_mut(host);
        Some(Lease { staging: self, backing: Backing::Pinned(area), host, address, user: None })
    }

    /// Pins one more of the first `reach` segments, if one is vacant.
    fn grow(&self, context: &Context, reach: impl Fn(&State) -> usize) -> Result<()> {
        let (index, is_first) = {
            let mut state = self.state.lock();
            if state.refused.is_some_and(|refused| refused.elapsed() < AFTER_REFUSAL) {
                return Ok(());
            }
            let vacant = |&index: &usize| state.segments.get(index).is_none_or(Option::is_none);
            match (0..reach(&state)).find(vacant) {
                Some(index) if !std::mem::replace(&mut state.growing, true) => {
                    (index, state.has_no_segment())
                }
                _ => return Ok(()),
            }
        };
        let mut slab = self.pin_segment();
        if is_first && slab.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory) {
            context.give_up_cached_pinned_memory();
            slab = self.pin_segment();
        }
        let mut state = self.state.lock();
        (state.growing, state.refused) = (false, slab.is_err().then(Instant::now));
        match slab {
            Ok(slab) => {
                let count = state.segments.len().max(index + 1);
                state.segments.resize_with(count, || None);
                state.segments[index] =
                    Some(Segment { slab, free: std::iter::once(0..SEGMENT).collect() });
                Ok(())
            }
            Err(error) if matches!(error.kind(), ErrorKind::Fatal | ErrorKind::ContextLost) => {
                Err(error)
            }
            // What there is will do, more slowly.
            Err(_) => Ok(()),
        }
    }

    fn pin_segment(&self) -> Result<Slab> {
        self.core.keep_backlog_bounded(MemoryKind::Pinned);
        let pinned = || Slab::new(&self.core, Source::Pinned { write_combined: false }, SEGMENT);
        if !self.core.info.host_registration {
            return pinned();
        }
        Slab::new(&self.core, Source::HugePages, SEGMENT).or_else(|_| pinned())
    }

    pub(super) fn count(&self, staged: usize, direct: usize) {
        let stats = &mut self.state.lock().stats;
        stats.staged += staged as u64;
        stats.direct += direct as u64;
    }

    /// Frees the segments that are not in use.
    pub(crate) fn trim(&self) {
        self.free_unused_from(0);
    }

    fn free_unused_from(&self, first: usize) {
        self.collect();
        let mut state = self.state.lock();
        state.refused = None;
        for segment in state.segments.iter_mut().skip(first) {
            segment.take_if(|segment| segment.is_unused());
        }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let State { segments, parked, .. } = self.state.get_mut();
        let (segments, parked) = (std::mem::take(segments), std::mem::take(parked));
        if parked.iter().any(|(_, ticket)| !ticket.is_finished()) {
            let uploads = parked.into_iter().map(|(_, ticket)| ticket).collect();
            monitor::after(uploads, move |_| drop(segments));
        }
    }
}

enum Backing {
    Pinned(Area),
    Pageable(Vec<u8>),
}

/// Staging memory that is one transfer's own, until dropped.
pub(super) struct Lease<'a> {
    staging: &'a Staging,
    backing: Backing,
    pub(super) host: *mut u8,
    pub(super) address: CUdeviceptr,
    /// The GPU's work on it. The memory is not reused before that is over.
    pub(super) user: Option<Ticket>,
}

impl Lease<'_> {
    /// Its first byte, as one end of a copy.
    pub(super) fn end(&self, pitch: usize) -> End {
        let memory = match self.backing {
            Backing::Pinned(_) => Memory::Pinned,
            Backing::Pageable(_) => Memory::Pageable,
        };
        End::on_host(memory, self.address, pitch)
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        match (&mut self.backing, self.user.take().filter(|ticket| !ticket.is_finished())) {
            (Backing::Pinned(area), Some(work)) => {
                self.staging.state.lock().parked.push_back((area.clone(), work))
            }
            (Backing::Pinned(area), None) => self.staging.state.lock().give_back(area.clone()),
            (Backing::Pageable(memory), Some(work)) => {
                let memory = std::mem::take(memory);
                monitor::after(smallvec![work], move |_| drop(memory));
            }
            (Backing::Pageable(_), None) => {}
        }
    }
}

impl Context {
    /// How much staging memory the context holds, and what it has moved.
    pub fn staging_stats(&self) -> Result<StagingStats> {
        Call::new("read the staging statistics").on(&self.core().label, |_| {
            let state = self.staging().state.lock();
            let held = state.segments.iter().flatten().count() * SEGMENT;
            Ok(StagingStats { held, limit: state.limit * SEGMENT, ..state.stats })
        })
    }

    /// Sets the most pinned memory that staging holds: from 16 MiB to 4 GiB, in steps of 8 MiB,
    /// rounded down. The default is 64 MiB. Does not block.
    pub fn set_staging_limit(&self, bytes: usize) -> Result<()> {
        Call::new("set the staging limit").on(&self.core().label, |_| {
            let limit = bytes / SEGMENT;
            if !(2..=MOST_SEGMENTS).contains(&limit) {
                return Err(Error::invalid(format!("{bytes} bytes is not from 16 MiB to 4 GiB")));
            }
            self.staging().state.lock().limit = limit;
            self.staging().free_unused_from(limit);
            Ok(())
        })
    }
}
