//! Random programs of indirect, strided and atomic accesses, in which one needed wait is left out.
//!
//! The races are worked out here word by word, with the order as sets of operations.

use std::collections::BTreeSet;

use curail_testing::raw::*;
use curail_testing::{Random, ok};

use crate::watched::*;

const STREAMS: usize = 3;
const OPERATIONS: usize = 48;
/// The buffers' sizes in words, by which a finding tells them apart.
const BUFFERS: [usize; 2] = [3000, 4000];

/// The first three have the numbers that the kernel `visit` knows them by.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Read,
    Write,
    Atomic,
    Fill,
}

#[derive(Debug)]
struct Operation {
    stream: usize,
    buffer: usize,
    way: Way,
    words: Vec<u32>,
    /// Unless its words are listed in memory.
    stride: Option<u32>,
    /// The earlier operations that its stream is told to wait for.
    waits: Vec<usize>,
}

impl Operation {
    fn random(random: &mut Random) -> Self {
        let (stream, buffer) = (random.below(STREAMS), random.below(BUFFERS.len()));
        let way = [Way::Read, Way::Write, Way::Atomic, Way::Atomic, Way::Fill][random.below(5)];
        let (count, stride) = match (way, random.below(2)) {
            (Way::Fill, _) => (1 + random.below(4), Some(1)),
            (_, 0) => (1 + random.below(60), None),
            _ => (1 + random.below(60), Some(12 * (1 + random.below(4)))),
        };
        let first = random.below(BUFFERS[buffer] - count * stride.unwrap_or(0));
        let word =
            |i| stride.map_or_else(|| random.below(BUFFERS[buffer]), |step| first + i * step);
        let words = (0..count).map(word).map(|word| word as u32).collect();
        Self { stream, buffer, way, words, stride: stride.map(|it| it as u32), waits: Vec::new() }
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        let may_share = self.way == other.way && matches!(self.way, Way::Read | Way::Atomic);
        self.buffer == other.buffer
            && !may_share
            && self.words.iter().any(|it| other.words.contains(it))
    }
}

/// For each operation, the ones that are over before it begins.
fn predecessors(operations: &[Operation]) -> Vec<BTreeSet<usize>> {
    let mut all: Vec<BTreeSet<usize>> = Vec::new();
    for (index, operation) in operations.iter().enumerate() {
        let previous = (0..index).rfind(|&it| operations[it].stream == operation.stream);
        let direct = operation.waits.iter().copied().chain(previous);
        all.push(direct.flat_map(|it| all[it].iter().copied().chain([it])).collect());
    }
    all
}

/// The pairs that conflict and are not ordered, by the later one.
fn races(operations: &[Operation]) -> Vec<[usize; 2]> {
    let before = predecessors(operations);
    let pairs = (0..operations.len()).flat_map(|later| (0..later).map(move |it| [it, later]));
    let races = |&[a, b]: &[usize; 2]| {
        !before[b].contains(&a) && operations[a].conflicts_with(&operations[b])
    };
    pairs.filter(races).collect()
}

/// A program with just the waits that it needs. Its racy twin lacks one that orders a single conflict.
fn operations(seed: u64, is_racy: bool) -> Vec<Operation> {
    let (random, mut operations) = (&mut Random::new(seed), Vec::new());
    for _ in 0..OPERATIONS {
        operations.push(Operation::random(random));
        while let Some(&[earlier, later]) = races(&operations).last() {
            operations[later].waits.push(earlier);
        }
    }
    let start = random.below(OPERATIONS);
    for later in (0..OPERATIONS).map(|it| (start + it) % OPERATIONS).filter(|_| is_racy) {
        let lost = operations[later].waits.pop();
        if races(&operations).len() == 1 {
            break;
        }
        operations[later].waits.extend(lost);
    }
    operations
}

fn perform(operations: &[Operation]) {
    let gpu = Gpu::take();
    let (visit, streams) = (function(gpu.testing, c"visit"), [(); STREAMS].map(|()| stream()));
    let buffers = BUFFERS.map(|words| upload(&vec![0; 4 * words], streams[0]));
    let tables = buffers.map(|buffer| upload(&buffer.to_ne_bytes(), streams[0]));
    let list = |it: &Operation| {
        upload(&Vec::from_iter(it.words.iter().flat_map(|it| it.to_ne_bytes())), streams[0])
    };
    let (lists, mut events) = (Vec::from_iter(operations.iter().map(list)), Vec::new());
    for (operation, list) in operations.iter().zip(lists) {
        let &Operation { buffer, way, stride, ref words, .. } = operation;
        let (stream, first, count) = (streams[operation.stream], words[0].into(), words.len());
        operation
            .waits
            .iter()
            .for_each(|&earlier| ok!(cuStreamWaitEvent(stream, events[earlier], 0)));
        let (list, stride) = stride.map_or((list, 0), |stride| (0, stride.into()));
        match way {
            Way::Fill => fill(buffers[buffer] + 4 * first, 4 * count, stream),
            _ => launch(
                visit,
                stream,
                &[tables[buffer], list, first, stride, count as u64, way as u64],
            ),
        }
        events.push(event_on(stream));
    }
    ok!(cuCtxSynchronize());
}

#[test]
fn the_planted_race_is_always_found_and_its_twin_never() {
    let program = program(|argument| {
        let (seed, twin) = argument.split_once(' ').unwrap();
        perform(&operations(seed.parse().unwrap(), twin == "racy"));
    });
    let (program, mut kinds) = (program.exact("0 fixed"), BTreeSet::new());
    for seed in 0..40 {
        let fixed = program.run(&format!("{seed} fixed")).has(&[]);
        assert!(fixed.doubtful().is_empty(), "seed {seed}: {}", fixed.text());

        let operations = operations(seed, true);
        let [pair] = races(&operations)[..] else { panic!("seed {seed} plants no race") };
        let pair = pair.map(|index| &operations[index]);
        let run = program.run(&format!("{seed} racy"));
        let [finding] = run.findings() else { panic!("seed {seed}: {pair:?}\n{}", run.text()) };
        assert_eq!(finding["count"], 1);
        assert_eq!(finding["memory"]["size"], 4 * BUFFERS[pair[0].buffer]);
        for (side, operation) in finding["operations"].as_array().unwrap().iter().zip(pair) {
            let verb =
                ["read by the", "written by the", "written atomically by", "written by a fill"];
            let what = side["what"].as_str().unwrap();
            assert!(what.starts_with(verb[operation.way as usize]), "seed {seed}: {what}");
            assert_eq!(side["stream"], format!("stream {}", operation.stream + 1), "seed {seed}");
            kinds.insert((operation.way as usize, operation.stride.is_some()));
        }
    }
    assert_eq!(kinds.len(), 7, "some kind of access was never in a race: {kinds:?}");
}
