//! A correct random program that loses one wait is reported exactly if a conflict has become unordered.
//!
//! The order is worked out here from the driver's rules alone, as sets of operations.

use std::collections::BTreeSet;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;

use curail_testing::raw::*;
use curail_testing::{Random, cu, get, ok};

use crate::watched::*;

/// The default stream, two blocking ones, and two that are not.
const STREAMS: usize = 5;
const BLOCKING: Range<usize> = 1..3;
const WORDS: usize = 24;
const HOST_PARTS: usize = 4;
const LENGTH: usize = 24;

#[derive(Clone, Debug)]
enum Step {
    Fill(usize, Range<usize>),
    Add(usize, [Range<usize>; 2]),
    /// Between a part of the host's memory and the same part of a buffer on the device.
    Copy {
        stream: usize,
        part: usize,
        is_upload: bool,
    },
    Cpu {
        part: usize,
        writes: bool,
    },
    StreamWaits {
        later: usize,
        earlier: usize,
    },
    HostWaits(usize, How),
}

#[derive(Clone, Copy, Debug)]
enum How {
    ForStream,
    ForEvent,
    ByQuery,
    ForAll,
}

/// A buffer, some of its words or parts, and whether they are written.
type Use = (usize, Range<usize>, bool);

impl Step {
    fn random(random: &mut Random) -> Self {
        let (stream, part) = (random.below(STREAMS), random.below(HOST_PARTS));
        let (size, is_so) = (1 + random.below(6), random.below(2) == 0);
        let [one, other] =
            [(); 2].map(|()| random.below(WORDS - size)).map(|start| start..start + size);
        match random.below(7) {
            0 | 1 => Self::Fill(stream, one),
            2 | 3 => Self::Add(stream, [one, other]),
            4 | 5 => Self::Copy { stream, part, is_upload: is_so },
            _ => Self::Cpu { part, writes: is_so },
        }
    }

    /// Its stream, unless it is the CPU's, and what it uses.
    fn work(&self) -> Option<(Option<usize>, Vec<Use>)> {
        Some(match self.clone() {
            Self::Fill(stream, words) => (Some(stream), vec![(0, words, true)]),
            Self::Add(stream, [from, to]) => (Some(stream), vec![(0, from, false), (0, to, true)]),
            Self::Copy { stream, part, is_upload } => (
                Some(stream),
                vec![(1, part..part + 1, is_upload), (2, part..part + 1, !is_upload)],
            ),
            Self::Cpu { part, writes } => (None, vec![(2, part..part + 1, writes)]),
            _ => return None,
        })
    }
}

/// The work that the host knows to be done, and that which each stream's next would follow.
#[derive(Clone, Default)]
struct Order {
    work: Vec<(usize, Vec<Use>)>,
    host: BTreeSet<usize>,
    streams: [BTreeSet<usize>; STREAMS],
}

impl Order {
    /// Anything that is put on a stream follows this, even an event.
    fn enqueue(&mut self, stream: usize) -> BTreeSet<usize> {
        let implied =
            if stream == 0 { BLOCKING } else { 0..usize::from(BLOCKING.contains(&stream)) };
        let earlier: Vec<_> =
            self.streams[implied].iter().flatten().chain(&self.host).copied().collect();
        self.streams[stream].extend(earlier);
        self.streams[stream].clone()
    }

    /// Takes a step, and gives the stream of some work that it conflicts with and does not follow.
    fn take(&mut self, step: &Step) -> Option<usize> {
        match *step {
            Step::StreamWaits { later, earlier } => {
                let recorded = self.enqueue(earlier);
                self.enqueue(later);
                self.streams[later].extend(recorded);
            }
            Step::HostWaits(_, How::ForAll) => self.host = (0..self.work.len()).collect(),
            Step::HostWaits(stream, How::ForEvent) => self.host = self.enqueue(stream),
            Step::HostWaits(stream, _) => self.host = self.clone().enqueue(stream),
            _ => {}
        }
        let (stream, uses) = step.work()?;
        let before = stream.map_or(self.host.clone(), |stream| self.enqueue(stream));
        let conflicts = |(buffer, range, writes): &Use| {
            uses.iter().any(|own| {
                own.0 == *buffer
                    && own.1.start < range.end
                    && range.start < own.1.end
                    && (own.2 || *writes)
            })
        };
        let mut rivals = self.work.iter().enumerate().filter(|(index, _)| !before.contains(index));
        let rival = rivals.find(|(_, work)| work.1.iter().any(conflicts)).map(|(_, work)| work.0);
        if let Some(stream) = stream {
            self.streams[stream].insert(self.work.len());
            self.work.push((stream, uses));
        }
        rival
    }
}

/// The correct program of this seed. Without `is_whole`, one of its waits is left out.
fn steps(seed: u64, is_whole: bool) -> Vec<Step> {
    let (mut random, mut order, mut steps) = (Random::new(seed), Order::default(), Vec::new());
    for _ in 0..LENGTH {
        let step = Step::random(&mut random);
        // Some waits are needless, so that their loss must not be reported.
        let mut needless = (random.below(4) == 0).then(|| random.below(STREAMS));
        while let Some(earlier) = needless.take().or_else(|| order.clone().take(&step)) {
            let ways = [How::ForStream, How::ForEvent, How::ByQuery, How::ForStream, How::ForAll];
            let wait = match step.work().unwrap().0.filter(|_| random.below(4) > 0) {
                Some(later) => Step::StreamWaits { later, earlier },
                None => Step::HostWaits(earlier, ways[random.below(ways.len())]),
            };
            order.take(&wait);
            steps.push(wait);
        }
        order.take(&step);
        steps.push(step);
    }
    let waits: Vec<_> = (0..steps.len()).filter(|&at| steps[at].work().is_none()).collect();
    (!is_whole).then(|| steps.remove(waits[random.below(waits.len())]));
    steps
}

fn perform(steps: Vec<Step>) {
    let gpu = Gpu::take();
    let add = function(gpu.testing, c"add_scalar");
    let made = [0, 0, 1, 1].map(|flags| get!(cuStreamCreate(flags)));
    let streams: Vec<CUstream> = [null_mut()].into_iter().chain(made).collect();
    let (words, size) = (device_memory(4 * WORDS), HOST_PARTS * PAGES);
    let (device, host) = (device_memory(size), pinned_memory(size));
    let at = |range: &Range<usize>| words + 4 * range.start as u64;
    for step in steps {
        match step {
            Step::Fill(stream, range) => fill(at(&range), 4 * range.len(), streams[stream]),
            Step::Add(stream, [from, to]) => {
                launch(add, streams[stream], &[at(&from), at(&to), 1, to.len() as u64])
            }
            Step::Copy { stream, part, is_upload } => {
                let [to, from] = if is_upload { [device, host] } else { [host, device] }
                    .map(|all| all + (part * PAGES) as u64);
                copy(to, from, PAGES, streams[stream]);
            }
            Step::Cpu { part, writes } => {
                let word = word(host + (part * PAGES) as u64);
                if writes { word.store(1, SeqCst) } else { _ = word.load(SeqCst) }
            }
            Step::StreamWaits { later, earlier } => order(streams[earlier], streams[later]),
            Step::HostWaits(stream, How::ForStream) => ok!(cuStreamSynchronize(streams[stream])),
            Step::HostWaits(stream, How::ForEvent) => {
                ok!(cuEventSynchronize(event_on(streams[stream])))
            }
            Step::HostWaits(stream, How::ByQuery) => {
                while cu!(cuStreamQuery(streams[stream])) == CUDA_ERROR_NOT_READY {}
            }
            Step::HostWaits(_, How::ForAll) => ok!(cuCtxSynchronize()),
        }
    }
    ok!(cuCtxSynchronize());
}

#[test]
fn a_lost_wait_is_reported_exactly_if_a_conflict_has_become_unordered() {
    let program = program(|argument| {
        let (seed, is_whole) = argument.split_once(' ').unwrap();
        perform(steps(seed.parse().unwrap(), is_whole == "true"));
    });
    // A process takes far longer to start on a real GPU.
    let seeds = if curail_testing::sim::is_simulator() { 120 } else { 12 };
    let mut verdicts = BTreeSet::new();
    for (seed, is_whole) in (0..seeds).map(|seed| (seed, seed % 6 == 5)) {
        let (steps, mut order) = (steps(seed, is_whole), Order::default());
        let is_racy = steps.iter().any(|step| order.take(step).is_some());
        let program = if seed % 4 < 2 { program.clone() } else { program.clone().fast() };
        let run = program.run(&format!("{seed} {is_whole}"));
        assert_eq!(run.report["races"] != 0, is_racy, "seed {seed}: {steps:?}\n{}", run.text());
        assert_eq!(run.report["misuses"], 0, "{}", run.text());
        verdicts.insert((is_whole, is_racy));
    }
    assert_eq!(verdicts, [(true, false), (false, false), (false, true)].into());
}
