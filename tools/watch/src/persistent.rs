//! Keeps a timed run's probes and timing events from blocking a hardware queue while a persistent kernel runs.
//!
//! A kernel or a timing event waits for the kernel before it on its stream by blocking the stream's hardware
//! queue. Other streams may share that queue, and a persistent kernel may be waiting for one of them. So
//! neither a persistent kernel nor the work behind it is timed. If persistent kernels fill the GPU, no other
//! kernel can start, so then nothing is probed or timed. None of this applies while each stream can have a
//! queue to itself, or to a run without timing, which puts neither of the two on the program's streams.

use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use curail_analysis::trace::format::RunFacts;
use curail_order::OpId;
use curail_protocol::StepKind;

use crate::model::streams::Stream;
use crate::model::{Gate, model};
use crate::process::{SETTINGS, lock};

const LONGEST_WAIT: Duration = Duration::from_secs(2);

static HARDWARE_QUEUES: LazyLock<usize> =
    LazyLock::new(|| RunFacts::of_this_process(0, false).connections);

/// Each stream's last persistent kernel, until the host has waited for it. The model's lock is taken under this.
static RUNNING: Mutex<Vec<Running>> = Mutex::new(Vec::new());

struct Running {
    context: u64,
    launch: OpId,
    share: f64,
}

/// How persistent kernels bear on an operation that is about to be queued.
pub struct Occupancy {
    /// If the operation may be a persistent kernel itself, the fraction of the GPU that it takes.
    own_share: Option<f64>,
    /// The fraction that persistent kernels on other streams may be taking.
    others_share: f64,
    /// Whether a persistent kernel may be running on the operation's own stream.
    follows_one: bool,
}

impl Occupancy {
    /// `grid` gives a kernel's blocks, and how many of them fit at once.
    pub fn of(
        stream: &Stream,
        kind: StepKind,
        gate: Option<Gate>,
        grid: impl FnOnce() -> Option<(u64, u64)>,
    ) -> Self {
        let own_share = gate.filter(|_| SETTINGS.is_timed).and_then(|gate| match kind {
            StepKind::Kernel if are_queues_shared(stream) => {
                let (blocks, room) = grid()?;
                // A pointer to pinned memory is only a hint, and most kernels that have one just work on it.
                // Those mostly have more blocks than fit at once, which a persistent kernel has no use for.
                (gate > Gate::Host || blocks <= room).then(|| blocks as f64 / room as f64)
            }
            StepKind::Graph if gate > Gate::Host && are_queues_shared(stream) => Some(0.0),
            _ => None,
        });
        let mut running = lock(&RUNNING);
        running.retain(|it| !model().order.is_observed(it.launch));
        let is_other =
            |it: &&Running| it.context == stream.context.id && it.launch.stream != stream.id;
        let others_share = running.iter().filter(is_other).map(|it| it.share).sum();
        let follows_one = running.iter().any(|it| it.launch.stream == stream.id);
        Self { own_share, others_share, follows_one }
    }

    /// Whether a kernel could start on the operation's stream.
    pub fn has_room(&self) -> bool {
        self.others_share < 1.0
    }

    /// Whether the operation may be unable to end until other streams have done work that is not queued yet.
    pub fn may_not_end(&self) -> bool {
        self.own_share.is_some() || self.follows_one || !self.has_room()
    }

    /// If the operation takes the last room on the GPU, waits a bounded time while something of ours `needs_room`.
    pub fn wait_if_it_fills(&self, needs_room: impl Fn() -> bool) {
        if self.has_room() && self.own_share.is_some_and(|own| own + self.others_share >= 1.0) {
            wait_while(needs_room);
        }
    }

    /// Notes that the operation has been queued as `launch`.
    pub fn add(&self, stream: &Stream, launch: OpId) {
        let Some(share) = self.own_share else { return };
        let mut running = lock(&RUNNING);
        let earlier = running.extract_if(.., |it| it.launch.stream == stream.id).last();
        let share = earlier.map_or(share, |earlier| earlier.share.max(share));
        running.push(Running { context: stream.context.id, launch, share });
    }
}

/// Our own stream needs a queue too.
fn are_queues_shared(stream: &Stream) -> bool {
    let streams = &model().handles.streams;
    streams.values().filter(|it| it.context.id == stream.context.id).count() >= *HARDWARE_QUEUES
}

/// Waits for work on the GPU, but only for a bounded time, as that work may be waiting for this very thread.
pub fn wait_while(is_unfinished: impl Fn() -> bool) {
    let start = Instant::now();
    while is_unfinished() && start.elapsed() < LONGEST_WAIT {
        std::thread::sleep(Duration::from_micros(100));
    }
}
