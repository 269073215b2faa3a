//! Pools of released memory, so that neither allocating nor releasing needs the driver.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::{Arc, Weak};

use once_cell::sync::OnceCell;

use super::MemoryKind;
use super::slab::{DriverPool, Slab, Source};
use crate::background::monitor::{self, Sweep};
use crate::background::reaper;
use crate::call::Call;
use crate::context::binding::Ownership;
use crate::context::{Context, Core};
use crate::error::{Error, ErrorKind, Result};
use crate::label::Label;
use crate::stream::{Tickets, busy_on};
use crate::sync::Mutex;
use crate::sys::CUdeviceptr;
use crate::wait::Wait;

const ALIGNMENT: usize = 256;
/// Blocks up to this size are carved from a shared slab, this many at a time.
const SMALL: usize = 64 << 10;
const BLOCKS_PER_SLAB: usize = 16;
/// How many of a class's pending releases an allocation looks at. The monitor sees to the rest.
const LOOK_AHEAD: usize = 16;
const LARGEST_DEFAULT_CAP: usize = 1 << 30;

/// The state of one of a context's pools. Sizes are in bytes, after rounding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// Held by live buffers.
    pub in_use: usize,
    /// Released while in flight, and waiting for that work.
    pub pending: usize,
    /// Ready for reuse.
    pub cached: usize,
    /// How much may stay cached.
    pub cap: usize,
    /// Allocations that the pool served by itself.
    pub hits: u64,
    /// Allocations that went to the driver.
    pub misses: u64,
    /// Whether the memory comes from a stream-ordered pool of the driver's, and so can be given
    /// back while kernels run.
    pub stream_ordered: bool,
}

/// The size to which a request is rounded: eight classes to each power of two.
fn class_of(size: usize) -> Option<usize> {
    let step = ((1 << size.max(1).ilog2()) / 8).max(ALIGNMENT);
    size.max(1).checked_next_multiple_of(step).filter(|&class| isize::try_from(class).is_ok())
}

pub(super) struct Block {
    slab: Arc<Slab>,
    offset: usize,
    class: usize,
    /// Whether a buffer has had it before.
    pub(super) recycled: bool,
}

impl Block {
    pub(super) fn address(&self) -> CUdeviceptr {
        self.slab.address + self.offset as u64
    }

    pub(super) fn host(&self) -> usize {
        if self.slab.host == 0 { 0 } else { self.slab.host + self.offset }
    }
}

/// A block on its way back.
pub(super) struct Release {
    pub(super) block: Block,
    pub(super) uses: Tickets,
    /// Advice sticks to managed memory, so such a block is not given to another buffer.
    pub(super) reusable: bool,
    pub(super) label: Label,
}

#[derive(Default)]
struct Class {
    free: Vec<Block>,
    pending: VecDeque<Release>,
}

#[derive(Default)]
struct State {
    classes: BTreeMap<usize, Class>,
    stats: PoolStats,
    watched: bool,
    shrinking: bool,
}

pub(super) struct Pool {
    core: Arc<Core>,
    kind: MemoryKind,
    source: OnceCell<Source>,
    state: Mutex<State>,
}

impl Pool {
    fn new(core: &Arc<Core>, kind: MemoryKind) -> Arc<Self> {
        // Stream-ordered memory outlives its context, and a borrowed one may go at any time.
        let stream_ordered = kind == MemoryKind::Device
            && core.info.memory_pools
            && core.ownership != Ownership::Borrowed;
        let cap = (core.info.total_memory / 16).min(LARGEST_DEFAULT_CAP);
        let stats = PoolStats { cap, stream_ordered, ..PoolStats::default() };
        let state = Mutex::new(State { stats, ..State::default() });
        Arc::new(Self { core: core.clone(), kind, source: OnceCell::new(), state })
    }

    fn reuse(&self, class: usize) -> Option<Block> {
        let mut state = self.state.lock();
        let block = state.classes.get_mut(&class)?.free.pop()?;
        state.stats.cached -= class;
        state.stats.in_use += class;
        state.stats.hits += 1;
        Some(block)
    }

    fn allocate(self: &Arc<Self>, class: usize) -> Result<Block> {
        if let Some(block) = self.reuse(class) {
            return Ok(block);
        }
        if self.state.lock().classes.get(&class).is_some_and(|class| !class.pending.is_empty()) {
            self.collect(&Sweep::new(), class..=class, LOOK_AHEAD);
            if let Some(block) = self.reuse(class) {
                return Ok(block);
            }
        }
        // An attachment covers a whole allocation, so managed blocks do not share one.
        let blocks =
            if class <= SMALL && self.kind != MemoryKind::Managed { BLOCKS_PER_SLAB } else { 1 };
        let slab = Arc::new(Slab::new(&self.core, self.source()?, class * blocks)?);
        let block =
            |index| Block { slab: slab.clone(), offset: index * class, class, recycled: false };
        let mut state = self.state.lock();
        state.classes.entry(class).or_default().free.extend((1..blocks).rev().map(block));
        state.stats.cached += (blocks - 1) * class;
        state.stats.in_use += class;
        state.stats.misses += 1;
        Ok(block(0))
    }

    fn source(&self) -> Result<Source> {
        let stream_ordered = self.state.lock().stats.stream_ordered;
        let choose = || match self.kind {
            _ if stream_ordered => DriverPool::new(&self.core).map(Source::StreamOrdered),
            MemoryKind::Pinned => Ok(Source::Pinned { write_combined: false }),
            MemoryKind::WriteCombined => Ok(Source::Pinned { write_combined: true }),
            MemoryKind::Managed => Ok(Source::Managed),
            MemoryKind::Device | MemoryKind::Opaque => Ok(Source::Device),
        };
        self.source.get_or_try_init(choose).cloned()
    }

    pub(super) fn release(self: &Arc<Self>, release: Release) {
        let class = release.block.class;
        let mut state = self.state.lock();
        state.stats.in_use -= class;
        if release.uses.is_empty() {
            return self.shelve(&mut state, release);
        }
        state.stats.pending += class;
        state.classes.entry(class).or_default().pending.push_back(release);
        if !std::mem::replace(&mut state.watched, true) {
            let pool = self.clone();
            monitor::watch(move |sweep| {
                pool.collect(sweep, .., usize::MAX);
                let mut state = pool.state.lock();
                state.watched = state.stats.pending > 0;
                !state.watched
            });
        }
    }

    /// Shelves the pending blocks whose work is over, among the first `limit` of each class.
    fn collect(
        self: &Arc<Self>,
        sweep: &Sweep,
        classes: impl std::ops::RangeBounds<usize>,
        limit: usize,
    ) {
        let mut state = self.state.lock();
        let mut over = Vec::new();
        for (_, class) in state.classes.range_mut(classes) {
            for _ in 0..class.pending.len().min(limit) {
                let Some(release) = class.pending.pop_front() else { break };
                match sweep.outcome(&release.uses) {
                    Some(outcome) => over.push((release, outcome)),
                    None => class.pending.push_back(release),
                }
            }
        }
        for (release, outcome) in over {
            if let Err(error) = outcome {
                self.core.report(
                    error.during("finish the work on a released buffer").on(release.label.get()),
                );
            }
            state.stats.pending -= release.block.class;
            self.shelve(&mut state, release);
        }
    }

    fn shelve(self: &Arc<Self>, state: &mut State, release: Release) {
        if release.reusable {
            let block = Block { recycled: true, ..release.block };
            state.stats.cached += block.class;
            state.classes.entry(block.class).or_default().free.push(block);
            self.keep_to_cap(state);
        }
    }

    /// The excess stays reusable until the reaper can really free it.
    fn keep_to_cap(self: &Arc<Self>, state: &mut State) {
        if state.stats.cached <= state.stats.cap || std::mem::replace(&mut state.shrinking, true) {
            return;
        }
        let pool: Weak<Self> = Arc::downgrade(self);
        let shrink = move || {
            if let Some(pool) = pool.upgrade() {
                let mut state = pool.state.lock();
                state.shrinking = false;
                let cap = state.stats.cap;
                state.shrink_to(cap);
            }
        };
        if state.stats.stream_ordered {
            reaper::soon(self.core.serial(), shrink);
        } else {
            reaper::when_quiet(&self.core, shrink);
        }
    }
}

impl State {
    /// Drops wholly free slabs, the largest first.
    fn shrink_to(&mut self, keep: usize) {
        for (&size, class) in self.classes.iter_mut().rev() {
            let mut free_bytes: HashMap<*const Slab, usize> = HashMap::new();
            for block in &class.free {
                *free_bytes.entry(Arc::as_ptr(&block.slab)).or_default() += size;
            }
            let mut doomed = HashMap::new();
            class.free.retain(|block| {
                let slab = Arc::as_ptr(&block.slab);
                !*doomed.entry(slab).or_insert_with(|| {
                    let goes = self.stats.cached > keep && free_bytes[&slab] == block.slab.size;
                    self.stats.cached -= if goes { block.slab.size } else { 0 };
                    goes
                })
            });
        }
    }
}

/// A context's pools, one for each kind of memory.
pub(crate) struct Pools([Arc<Pool>; 4]);

impl Pools {
    pub(crate) fn new(core: &Arc<Core>) -> Self {
        use MemoryKind::*;
        Self([Device, Pinned, WriteCombined, Managed].map(|kind| Pool::new(core, kind)))
    }

    pub(super) fn of(&self, kind: MemoryKind) -> Result<&Arc<Pool>> {
        let pool = self.0.iter().find(|pool| pool.kind == kind);
        pool.ok_or_else(|| Error::invalid("an opaque buffer has no memory, and so no pool"))
    }
}

impl Context {
    /// The state of the pool for `kind`.
    pub fn pool_stats(&self, kind: MemoryKind) -> Result<PoolStats> {
        Call::new("read the pool's statistics")
            .on(&self.core().label, |_| Ok(self.pools().of(kind)?.state.lock().stats))
    }

    /// Sets how many released bytes the pool for `kind` keeps: by default a sixteenth of the
    /// device's memory, and at most 1 GiB. Does not block. Unless the pool is
    /// [stream-ordered](PoolStats::stream_ordered), the excess is freed once the device is quiet.
    pub fn set_pool_cap(&self, kind: MemoryKind, bytes: usize) -> Result<()> {
        Call::new("set the pool's cap").on(&self.core().label, |_| {
            let pool = self.pools().of(kind)?;
            let mut state = pool.state.lock();
            state.stats.cap = bytes;
            pool.keep_to_cap(&mut state);
            Ok(())
        })
    }

    /// Gives all cached and staging memory back to the driver, and makes the frees that were put
    /// off. Memory that was released in flight stays pending.
    ///
    /// Blocks until running kernels end, and the driver holds up other threads' launches meanwhile.
    pub fn trim(&self) -> Result<()> {
        Call::new("trim the pools").on(&self.core().label, |_| {
            crate::thread::refuse_waiting_in_callback()?;
            self.core().check_alive()?;
            self.free_unused();
            Ok(())
        })
    }

    fn free_unused(&self) {
        let sweep = Sweep::new();
        for pool in &self.pools().0 {
            pool.collect(&sweep, .., usize::MAX);
            pool.state.lock().shrink_to(0);
        }
        self.staging().trim(&sweep);
        reaper::run_now(self.core().serial());
    }

    /// Out of memory, this waits for pending releases and frees what is cached, before it fails.
    pub(super) fn allocate_block(&self, kind: MemoryKind, size: usize) -> Result<Block> {
        let pool = self.pools().of(kind)?;
        let out_of_memory = |error: Error| {
            let PoolStats { in_use, .. } = pool.state.lock().stats;
            let detail = format!(
                "{size} bytes of {kind:?} memory are not to be had, while this context's buffers \
                 hold {in_use}; release some, or see who holds the rest with nvidia-smi"
            );
            error.because(ErrorKind::OutOfMemory, detail)
        };
        let Some(class) = class_of(size) else { return Err(out_of_memory(Error::invalid(""))) };
        let pending =
            || self.pools().0.iter().map(|pool| pool.state.lock().stats.pending).sum::<usize>();
        let (mut last_chance, mut earlier_work) = (false, None);
        loop {
            match pool.allocate(class) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory && last_chance => {
                    return Err(out_of_memory(error));
                }
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
                done => return done,
            }
            // Other threads may go on releasing in flight for ever, so only this work is waited for.
            let earlier_work = earlier_work.get_or_insert_with(|| busy_on(|_| true));
            let before = pending();
            let waited = Wait::FOREVER.start().until(|| {
                let sweep = Sweep::new();
                self.pools().0.iter().for_each(|pool| pool.collect(&sweep, .., usize::MAX));
                last_chance = before == 0 || sweep.outcome(earlier_work).is_some();
                Ok(last_chance || pending() < before)
            });
            last_chance |= waited.is_err();
            if let Some(block) = pool.reuse(class) {
                return Ok(block);
            }
            self.free_unused();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_wastes_at_most_an_eighth_of_a_large_block() {
        for size in (11..40).flat_map(|bits| [(1usize << bits) + 1, (3 << bits) - 1, 1 << bits]) {
            let class = class_of(size).unwrap();
            assert!(class >= size && class - size <= size / 8, "{size} became {class}");
        }
        assert_eq!(class_of(0), Some(ALIGNMENT));
        assert_eq!(class_of(usize::MAX), None);
    }
}
