//! Records what kernels touch on a real GPU, through NVIDIA's Sanitizer API.
//!
//! 1. Each module is patched as it is loaded, so that its kernels call `device/patch.cu` at every access.
//! 2. That code sets bits in a table on the device, under a number that identifies the kernel.
//! 3. Once the launch has ended, a kernel of ours moves its bits into a ring buffer on the host.
//! 4. The host empties the ring whenever it gets to it, and completes the launch's [`Recording`].
//!
//! So the host does not wait for kernels, and those on different streams still run at the same time, unless
//! the table could overflow. The [`budget`] decides that.

mod budget;
mod collection;
mod launches;
mod nodes;
mod pages;
pub mod patching;
mod ring;
mod sanitizer;
mod table;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, OnceLock, RwLock};
use std::time::{Duration, Instant};

use curail_protocol::Counter;

use self::budget::{Budget, Reservation};
use self::collection::{Collection, Numbers};
use self::launches::{Launch, Launches, is_any_in_flight};
pub use self::nodes::GraphNodes;
use self::ring::Ring;
pub use self::sanitizer::is_loading_sanitizer;
use crate::log;
use crate::model::recording::Recording;
use crate::model::streams::{Context, Stream};
use crate::model::{Operation, model};
use crate::process::lock;

/// By the id of the context.
static RECORDERS: Mutex<BTreeMap<u64, Arc<Prepared>>> = Mutex::new(BTreeMap::new());
/// The launches whose pages have all come, oldest first.
static ENDED: Mutex<VecDeque<Launch>> = Mutex::new(VecDeque::new());
/// Each launch shares this, and the end of all recording takes it alone.
static LAUNCHING: RwLock<()> = RwLock::new(());

/// The ids of the contexts in which nothing may be collected for now. It is locked while the driver is called
/// for a recorder outside the program's own launches.
static PAUSED: Mutex<Vec<u64>> = Mutex::new(Vec::new());

/// If nothing has come for this long, a collection is taken to be waiting for room on the GPU.
const LONGEST_SILENCE: Duration = Duration::from_secs(1);
/// A launch that has ended may have made that room, so the collection is then given this long again.
const TIME_TO_START: Duration = Duration::from_millis(20);

/// It has `None` if the table could not be made.
type Prepared = OnceLock<Option<Arc<Recorder>>>;

struct Recorder {
    /// The id of its context.
    context: u64,
    collection: Collection,
    budget: Arc<Budget>,
    /// The first numbers of the launches that have ended, and are being collected on our own stream.
    awaited: Mutex<Vec<u32>>,
    /// Until when it is worth waiting for something to come through the ring.
    deadline: Mutex<Instant>,
    launches: Mutex<Launches>,
    ring: Mutex<Ring>,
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
        let deadline = Instant::now().into();
        let (context, ring) = (context.id, ring.into());
        let budget = Budget::new(collection.table.room);
        Some(Recorder { context, collection, budget, awaited, deadline, launches, ring }.into())
    };
    let prepared = lock(&RECORDERS).entry(context.id).or_default().clone();
    !patching::is_stopped() && prepared.get_or_init(make).is_some()
}

/// Room in a context's table for one launch.
pub struct Room(Arc<Recorder>, Reservation);

/// Reserves room for a launch in `context`, which may mean a bounded wait for earlier launches.
pub fn reserve(context: &Context, launch: &Operation) -> Option<Room> {
    let recorder = recorder_of(context).filter(|_| !patching::is_stopped())?;
    let reservation = recorder.budget.reserve(launch, make_progress);
    Some(Room(recorder, reservation))
}

/// Gives the launches in `context` a bounded time to end and be collected. This is for before a call that
/// waits for them anyway, and during which they could not be collected.
pub fn before_blocking_call(context: &Context) {
    recorder_of(context).inspect(|recorder| recorder.budget.wait_until_empty(make_progress));
}

fn recorder_of(context: &Context) -> Option<Arc<Recorder>> {
    lock(&RECORDERS).get(&context.id)?.get()?.clone()
}

fn make_progress() {
    collect_ended();
    complete_all();
}

/// Passes on a launch, and has `recording` completed once it has run. Returns what `forward` returns.
/// If it is not known what is `launched`, the recording stays empty, and only the launch's end is followed.
///
/// # Safety
/// The stream must be live, and the room must be for its context.
pub unsafe fn record(
    stream: &Stream,
    room: Option<Room>,
    launched: Option<Launched>,
    recording: Arc<Recording>,
    forward: impl FnOnce() -> bool,
) -> bool {
    let _shared = LAUNCHING.read();
    let count =
        if let Some(Launched::Graph { size, nodes }) = launched { nodes.numbers(size) } else { 1 };
    let add = |Room(recorder, reservation)| {
        let numbers = lock(&recorder.launches).add(count, &recording, reservation)?;
        Some((recorder, numbers))
    };
    let Some((recorder, numbers)) = room.filter(|_| !patching::is_stopped()).and_then(add) else {
        recording.close();
        return forward();
    };
    let data = recorder.collection.table.data_for(&numbers);
    let (is_queued, mut grids) = match launched {
        Some(_) => patching::with_data(data, stream.context.raw, forward),
        None => (forward(), Vec::new()),
    };
    if let Some(Launched::Graph { nodes, .. }) = launched {
        nodes.identify(&mut grids);
    }
    if !is_queued {
        lock(&recorder.launches).remove(numbers.start);
        return false;
    }
    lock(&recorder.launches).set_grids(numbers.start, grids);
    // SAFETY: the caller's promise.
    if !unsafe { recorder.collection.after_launch(numbers.clone(), stream) } {
        recorder.give_up(vec![numbers]);
    }
    true
}

/// Has the launches that have ended collected soon, unless an earlier collection is still under way.
pub fn collect_ended() {
    if is_any_in_flight() {
        with_each_recorder(|it| (it.find_ended(), it.collect_ended()));
    }
}

/// Collects the launches that have ended, and checks them, unless the GPU has no room for that.
pub fn check_ended() {
    if !patching::is_active() {
        return;
    }
    receive_ended();
    complete_all();
    model().backlog.catch_up(false);
}

fn receive_ended() {
    if !is_any_in_flight() {
        return;
    }
    for (recorder, mut awaited) in with_each_recorder(|it| (it.clone(), it.find_ended())) {
        while !awaited.is_empty() {
            with_each_recorder(|it| it.collect_ended());
            recorder.receive();
            awaited.retain(|&first| lock(&recorder.launches).is_to_come(first));
            if Instant::now() > *lock(&recorder.deadline) {
                break;
            }
            std::thread::yield_now();
        }
    }
}

/// Runs `calls` to the driver for each recorder that is not paused, and cannot be paused meanwhile.
fn with_each_recorder<T>(calls: impl FnMut(&Arc<Recorder>) -> T) -> Vec<T> {
    let paused = lock(&PAUSED);
    recorders().iter().filter(|recorder| !paused.contains(&recorder.context)).map(calls).collect()
}

/// Takes what recordings these recorders can still get, and then runs `call` while they make no driver call.
fn while_paused<T>(recorders: &[Arc<Recorder>], call: impl FnOnce() -> T) -> T {
    recorders.iter().for_each(|recorder| recorder.budget.wait_until_empty(make_progress));
    check_ended();
    lock(&PAUSED).extend(recorders.iter().map(|recorder| recorder.context));
    recorders.iter().for_each(|recorder| recorder.collection.own_stream.cancel());
    let result = call();
    let mut paused = lock(&PAUSED);
    // Another thread may have paused the same recorder.
    for recorder in recorders {
        paused.iter().position(|&id| id == recorder.context).map(|at| paused.swap_remove(at));
    }
    result
}

/// Completes and checks the launches that have ended, unless that would hold up the program.
#[inline]
pub fn catch_up() {
    // While launches wait in `ENDED`, the ring is left to fill. That slows the GPU down to our pace.
    if is_any_in_flight() && lock(&ENDED).is_empty() {
        recorders().iter().for_each(|recorder| recorder.receive());
        if complete(Launch::is_quickly_read) {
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
        // SAFETY: the lock keeps out the program's launches and other threads that would stop, and ours are paused.
        while_paused(&recorders(), || unsafe { patching::stop() });
        // Any later, the kernels that collect the last recordings would show in the program's profile.
        check_ended();
    }
}

/// Runs a call that may end `context`, and that says whether it has. Takes the context's last recordings.
pub fn around_teardown(context: &Context, call: impl FnOnce() -> bool) -> bool {
    let recorder = recorder_of(context);
    while_paused(recorder.as_slice(), || {
        let has_ended = call();
        if has_ended {
            lock(&RECORDERS).remove(&context.id);
            recorder.iter().for_each(|recorder| recorder.receive());
            complete_all();
        }
        has_ended
    })
}

impl Recorder {
    fn give_up(&self, launches: Vec<Numbers>) {
        launches.into_iter().for_each(|numbers| lock(&self.launches).give_up(numbers));
    }

    /// The first numbers of the launches that have ended, and whose pages have yet to come.
    fn find_ended(&self) -> Vec<u32> {
        let found = self.collection.find_ended();
        if !found.is_empty() {
            self.extend_deadline(TIME_TO_START);
        }
        let (awaited, launches) = (&mut *lock(&self.awaited), lock(&self.launches));
        awaited.extend(found.iter().map(|numbers| numbers.start));
        awaited.retain(|&first| launches.is_to_come(first));
        awaited.clone()
    }

    /// This is for [`with_each_recorder`].
    fn collect_ended(self: &Arc<Self>) {
        let (own, collection) = (self.clone(), &self.collection);
        // SAFETY: the closure runs with the context current, and is given our own stream.
        let collect = move |stream| own.give_up(unsafe { own.collection.collect_ended(stream) });
        // SAFETY: the context ends only while the recorder is paused, and pausing cancels the launch.
        let launch = || unsafe { collection.own_stream.launch_if_idle(collect) };
        if collection.has_ended_launches() && launch() {
            self.extend_deadline(LONGEST_SILENCE);
        }
    }

    /// Empties the ring, and moves the launches that have ended to [`ENDED`].
    fn receive(&self) {
        let mut ring = lock(&self.ring);
        let taken = ring.taken;
        while let Some((number, message)) = ring.take() {
            // A launch is always in one of the two places, so a thread that waits for it cannot miss it.
            let mut launches = lock(&self.launches);
            let ended = launches.take(number, message);
            if !ended.is_empty() {
                lock(&ENDED).extend(ended);
            }
        }
        if ring.taken != taken {
            self.extend_deadline(LONGEST_SILENCE);
        }
    }

    fn extend_deadline(&self, from_now: Duration) {
        let mut deadline = lock(&self.deadline);
        *deadline = (*deadline).max(Instant::now() + from_now);
    }
}
