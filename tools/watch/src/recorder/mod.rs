//! Records what kernels touch on a real GPU, through NVIDIA's Sanitizer API.
//!
//! 1. Each module is patched as it is loaded, so that its kernels call `device/patch.cu` at every access.
//! 2. That code sets bits in a table on the device, under a number that identifies the kernel.
//! 3. Once the launch has ended, a kernel of ours moves its bits into a ring buffer on the host.
//! 4. The host empties the ring whenever it gets to it, and completes the launch's [`Recording`].
//!
//! So the host never waits for a kernel, and kernels on different streams still run at the same time.

mod collection;
mod nodes;
mod pages;
pub mod patching;
mod ring;
mod sanitizer;
mod table;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, RwLock};
use std::time::{Duration, Instant};

use curail_protocol::Counter;
use rustc_hash::FxHashMap;

use self::collection::Collection;
pub use self::nodes::GraphNodes;
use self::pages::{KERNEL_NUMBERS, Page};
use self::patching::Grid;
use self::ring::{Message, Ring};
use crate::log;
use crate::model::model;
use crate::model::recording::Recording;
use crate::model::streams::{Context, Stream};
use crate::process::lock;

/// By the id of the context.
static RECORDERS: Mutex<BTreeMap<u64, Arc<Prepared>>> = Mutex::new(BTreeMap::new());
/// The launches whose pages have all come, oldest first.
static ENDED: Mutex<VecDeque<Launch>> = Mutex::new(VecDeque::new());
/// How many launches are being recorded, in all contexts.
static IN_FLIGHT: AtomicUsize = AtomicUsize::new(0);
/// Each launch shares this, and the end of all recording takes it alone.
static LAUNCHING: RwLock<()> = RwLock::new(());

/// The ids of the contexts that are ending. It is locked while the driver is called for a recorder outside
/// the program's own launches.
static ENDING_CONTEXTS: Mutex<Vec<u64>> = Mutex::new(Vec::new());

/// No driver queues this many launches, so more would mean that the GPU has stopped sending.
const MOST_IN_FLIGHT: usize = 1 << 16;
/// A launch with more pages that are only partly set is left to the background thread.
const QUICKLY_READ: usize = 32;
/// If nothing has come for this long, a collection is taken to be waiting for room on the GPU.
const LONGEST_SILENCE: Duration = Duration::from_secs(1);

/// It has `None` if the table could not be made.
type Prepared = OnceLock<Option<Arc<Recorder>>>;

struct Recorder {
    /// The id of its context.
    context: u64,
    collection: Collection,
    /// The first numbers of the launches that have ended, and are being collected on our own stream.
    awaited: Mutex<Vec<u32>>,
    /// When a collection was last queued on our own stream, or anything last came through the ring.
    last_progress: Mutex<Instant>,
    launches: Mutex<Launches>,
    ring: Mutex<Ring>,
}

#[derive(Default)]
struct Launches {
    /// By the first of their numbers.
    in_flight: BTreeMap<u32, Launch>,
    next_number: u32,
}

struct Launch {
    numbers: Range<u32>,
    recording: Arc<Recording>,
    grids: Vec<Grid>,
    /// The pages that have come, by the kernel's number.
    pages: FxHashMap<u32, Vec<Page>>,
    /// The numbers of the kernels for whose accesses the table had no room.
    lost: Vec<u32>,
}

/// What a launch consists of.
pub enum Launched<'a> {
    Kernel,
    Graph { size: usize, nodes: &'a GraphNodes },
}

/// Gives `context` its table, unless that has been tried. Says whether it has one.
///
/// # Safety
/// The context must be live.
pub unsafe fn prepare(context: &Context) -> bool {
    let make = || {
        let mut ring = Ring::new()?;
        // SAFETY: the caller's promise, and the recorder is kept until the context has ended.
        let collection = unsafe { Collection::new(context, &mut ring) }?;
        let (awaited, launches) = Default::default();
        let last_progress = Instant::now().into();
        let (context, ring) = (context.id, ring.into());
        Some(Recorder { context, collection, awaited, last_progress, launches, ring }.into())
    };
    let prepared = lock(&RECORDERS).entry(context.id).or_default().clone();
    !patching::is_stopped() && prepared.get_or_init(make).is_some()
}

/// Passes on a launch, and has `recording` completed once it has run. Returns what `forward` returns.
/// If it is not known what is `launched`, the recording stays empty, and only the launch's end is followed.
///
/// # Safety
/// The stream must be live.
pub unsafe fn record(
    stream: &Stream,
    launched: Option<Launched>,
    recording: Arc<Recording>,
    forward: impl FnOnce() -> bool,
) -> bool {
    let _shared = LAUNCHING.read();
    let count =
        if let Some(Launched::Graph { size, nodes }) = launched { nodes.numbers(size) } else { 1 };
    let recorder =
        lock(&RECORDERS).get(&stream.context.id).and_then(|prepared| prepared.get()?.clone());
    let recorder = recorder.filter(|_| !patching::is_stopped());
    let numbers = recorder.as_ref().and_then(|it| lock(&it.launches).add(count, &recording));
    let Some((recorder, numbers)) = recorder.zip(numbers) else {
        recording.close();
        return forward();
    };
    // SAFETY: the caller's promise.
    recorder.give_up(&unsafe { recorder.collection.before_launch(stream) });
    let data = recorder.collection.table.data_for(&numbers);
    let (is_queued, mut grids) = match launched {
        Some(_) => patching::with_data(data, stream.context.raw, forward),
        None => (forward(), Vec::new()),
    };
    if let Some(Launched::Graph { nodes, .. }) = launched {
        nodes.identify(&mut grids);
    }
    if !is_queued {
        lock(&recorder.launches).in_flight.remove(&numbers.start);
        return false;
    }
    lock(&recorder.launches).in_flight.entry(numbers.start).and_modify(|it| it.grids = grids);
    // SAFETY: the caller's promise.
    if !unsafe { recorder.collection.after_launch(numbers.clone(), stream) } {
        recorder.give_up(&[numbers]);
    }
    true
}

/// Collects the launches that have ended as the last of their streams, and waits until their pages have
/// come, unless the GPU has no room for that.
pub fn receive_ended() {
    if IN_FLIGHT.load(Relaxed) == 0 {
        return;
    }
    for (recorder, mut awaited) in with_each_recorder(|it| (it.clone(), it.find_ended())) {
        while !awaited.is_empty() {
            with_each_recorder(|it| it.collect_ended());
            recorder.receive();
            awaited.retain(|&first| lock(&recorder.launches).is_to_come(first));
            if lock(&recorder.last_progress).elapsed() > LONGEST_SILENCE {
                break;
            }
            std::thread::yield_now();
        }
    }
}

/// Runs `calls` to the driver for each recorder whose context is not ending, and cannot begin to meanwhile.
fn with_each_recorder<T>(calls: impl FnMut(&Arc<Recorder>) -> T) -> Vec<T> {
    let ending = lock(&ENDING_CONTEXTS);
    recorders().iter().filter(|recorder| !ending.contains(&recorder.context)).map(calls).collect()
}

/// Completes and checks the launches that have ended, unless that would hold up the program.
#[inline]
pub fn catch_up() {
    // While launches wait in `ENDED`, the ring is left to fill. That slows the GPU down to our pace.
    if IN_FLIGHT.load(Relaxed) > 0 && lock(&ENDED).is_empty() {
        recorders().iter().for_each(|recorder| recorder.receive());
        if complete(|launch| launch.pages_with_gaps() <= QUICKLY_READ) {
            model().backlog.catch_up(false);
        }
    }
}

/// Completes the recordings of all launches that have ended.
pub fn complete_all() {
    // Another thread may be in the middle of one, and our caller is about to check them.
    static COMPLETING: Mutex<()> = Mutex::new(());
    let _alone = lock(&COMPLETING);
    recorders().iter().for_each(|recorder| recorder.receive());
    complete(|_| true);
}

fn recorders() -> Vec<Arc<Recorder>> {
    lock(&RECORDERS).values().filter_map(|prepared| prepared.get()?.clone()).collect()
}

/// Completes the ended launches up to the first that is not `wanted`. Says whether there were any.
fn complete(wanted: impl Fn(&Launch) -> bool) -> bool {
    let take = || {
        let mut ended = lock(&ENDED);
        ended.front().is_some_and(&wanted).then(|| ended.pop_front())?
    };
    std::iter::from_fn(take).map(Launch::complete).count() > 0
}

/// Ends all recording, because CUPTI is starting and the driver allows only one such tool. Patches can
/// be removed only when no kernel is running, so this waits for the running ones, as CUPTI itself does.
pub fn give_way_to_profiler() {
    let _alone = LAUNCHING.write();
    if !patching::is_stopped() {
        log::set(Counter::GaveWayToProfiler, patching::is_active().into());
        // SAFETY: the lock keeps out launches, and other threads that would stop.
        unsafe { patching::stop() };
        // Any later, the kernels that collect the last recordings would show in the program's profile.
        receive_ended();
        complete_all();
    }
}

/// Runs a call that may end `context`, and that says whether it has. Takes the context's last recordings.
pub fn around_teardown(context: &Context, call: impl FnOnce() -> bool) -> bool {
    receive_ended();
    lock(&ENDING_CONTEXTS).push(context.id);
    let recorder = recorders().into_iter().find(|recorder| recorder.context == context.id);
    recorder.iter().for_each(|recorder| recorder.collection.own_stream.cancel());
    let has_ended = call();
    if has_ended {
        lock(&RECORDERS).remove(&context.id);
        recorder.inspect(|recorder| recorder.receive());
        complete_all();
    }
    lock(&ENDING_CONTEXTS).retain(|&id| id != context.id);
    has_ended
}

impl Recorder {
    /// Leaves launches to the fast check. Their pages stay in the table, so their numbers stay taken.
    fn give_up(&self, launches: &[Range<u32>]) {
        for numbers in launches {
            lock(&self.launches).in_flight.get(&numbers.start).inspect(|it| it.recording.close());
        }
    }

    /// The first numbers of the launches that are left to our own stream, and whose pages have yet to come.
    fn find_ended(&self) -> Vec<u32> {
        let found = self.collection.find_ended();
        let (awaited, launches) = (&mut *lock(&self.awaited), lock(&self.launches));
        awaited.extend(found.iter().map(|numbers| numbers.start));
        awaited.retain(|&first| launches.is_to_come(first));
        awaited.clone()
    }

    /// This is for [`with_each_recorder`].
    fn collect_ended(self: &Arc<Self>) {
        let (own, collection) = (self.clone(), &self.collection);
        // SAFETY: the closure runs with the context current, and is given our own stream.
        let collect = move |stream| own.give_up(&unsafe { own.collection.collect_ended(stream) });
        // SAFETY: the context is not ending, and `around_teardown` cancels the launch.
        let launch = || unsafe { collection.own_stream.launch_if_idle(collect) };
        if collection.has_ended_launches() && launch() {
            *lock(&self.last_progress) = Instant::now();
        }
    }

    /// Empties the ring, and moves the launches that have ended to [`ENDED`].
    fn receive(&self) {
        let mut ring = lock(&self.ring);
        let taken = ring.taken;
        while let Some((number, message)) = ring.take() {
            let in_flight = &mut lock(&self.launches).in_flight;
            let Some((_, launch)) = in_flight.range_mut(..=number).next_back() else { continue };
            match message {
                Message::Page(page) => launch.pages.entry(number).or_default().push(page),
                Message::Lost => launch.lost.push(number),
                Message::End => lock(&ENDED).extend(in_flight.remove(&number)),
            }
        }
        if ring.taken != taken {
            *lock(&self.last_progress) = Instant::now();
        }
    }
}

impl Launches {
    /// Whether pages are still expected of the launch whose numbers begin with `first`.
    fn is_to_come(&self, first: u32) -> bool {
        self.in_flight.get(&first).is_some_and(|launch| !launch.recording.is_over())
    }

    /// Gives a launch of this many kernels numbers that no other in flight has.
    fn add(&mut self, count: usize, recording: &Arc<Recording>) -> Option<Range<u32>> {
        let count = u32::try_from(count.next_power_of_two())
            .ok()
            .filter(|_| self.in_flight.len() < MOST_IN_FLIGHT)?;
        // A kernel that runs for long keeps its number while all others are used again.
        let numbers = (0..=self.in_flight.len()).find_map(|_| {
            let first = self.next_number.next_multiple_of(count) % KERNEL_NUMBERS;
            let last_before = self.in_flight.range(..first + count).next_back();
            let taken_until = last_before.map_or(0, |(_, launch)| launch.numbers.end);
            self.next_number = taken_until.max(first + count);
            (taken_until <= first && count <= KERNEL_NUMBERS).then_some(first..first + count)
        })?;
        IN_FLIGHT.fetch_add(1, Relaxed);
        let (grids, pages, lost) = Default::default();
        let launch =
            Launch { numbers: numbers.clone(), recording: recording.clone(), grids, pages, lost };
        self.in_flight.insert(numbers.start, launch);
        Some(numbers)
    }
}

impl Launch {
    fn pages_with_gaps(&self) -> usize {
        self.pages.values().flatten().filter(|page| page.has_gaps()).take(QUICKLY_READ + 1).count()
    }

    fn complete(mut self) {
        let (first, count) = (self.numbers.start, self.numbers.len() as u32);
        let number = |grid: &Grid| first + grid.id as u32 % count;
        // A graph that is uploaded as it is launched names each node twice.
        self.grids.sort_by_key(|grid| (number(grid), grid.id));
        self.grids.dedup_by_key(|grid| grid.id);
        // Pages under other numbers are from kernels that were launched by these, and it is not known by which.
        if self.pages.keys().any(|page| self.grids.binary_search_by_key(page, number).is_err()) {
            return;
        }
        let ignored = patching::drivers_memory();
        // The accesses of kernels that share a number cannot be told apart.
        for grids in self.grids.chunk_by(|one, other| number(one) == number(other)) {
            if let [grid @ Grid { is_recorded: true, .. }] = grids
                && !self.lost.contains(&number(grid))
            {
                let pages = self.pages.remove(&number(grid)).unwrap_or_default();
                let accesses = pages::accesses(pages, grid.uses_atomic_results, &ignored);
                self.recording.add_kernel(grid.node, accesses);
            }
        }
    }
}

impl Drop for Launch {
    fn drop(&mut self) {
        self.recording.close();
        IN_FLIGHT.fetch_sub(1, Relaxed);
    }
}
