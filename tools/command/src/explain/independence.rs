//! How fast the work would be if each operation waited only for those whose bytes it conflicts with.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use super::host::Host;
use super::model::{Engine, Trace, TracedOperation};
use super::schedule::Step;
use super::spans::Span;

pub struct Independence {
    /// No choice of streams would get the work done sooner.
    pub shortest_time: f64,
    /// How many kernels could have started before the previous kernel of their stream had ended.
    pub held_back: usize,
    /// The two such neighbours that would overlap the longest.
    pub example: Option<[usize; 2]>,
}

/// When things would end in the run that is imagined here.
#[derive(Default)]
struct ThreadEnds {
    /// The real end of each operation that the thread has not waited for, with the operation.
    unawaited: BinaryHeap<Reverse<(u64, usize)>>,
    awaited: f64,
    submissions: Option<Span>,
}

/// The same for one thread's work on one stream.
#[derive(Default)]
struct QueueEnds {
    all: f64,
    last_barrier: f64,
}

impl Independence {
    /// This is `None` unless the trace says what each of `operations` needs.
    pub fn of(trace: &Trace, steps: &[Step], host: &Host, operations: &[usize]) -> Option<Self> {
        let mut ends = HashMap::<usize, f64>::new();
        let (mut threads, mut queues) =
            (HashMap::<_, ThreadEnds>::new(), HashMap::<_, QueueEnds>::new());
        let (mut last_kernels, mut overlaps) = (HashMap::new(), Vec::new());
        let (mut compute, mut occupied) = (0.0, 0.0);
        for &index in operations {
            let (operation, length) = (&trace.operations[index], steps[index].running.length());
            let end_of = |earlier: usize| ends.get(&earlier).copied().unwrap_or(0.0);
            let thread = threads.entry(operation.thread).or_default();
            if host.waited_before(trace, index) {
                thread.wait_until(operation.submitted, end_of);
            }
            // Work that may touch unknown memory keeps its place among its thread's work on its stream. No
            // program can rely on the order in which two threads happen to reach a stream.
            let queue = queues.entry((operation.thread, operation.stream)).or_default();
            let in_order = if operation.may_need_more { queue.all } else { queue.last_barrier };
            let waits = operation.waits.iter().map(|wait| wait.operation);
            let kept = waits.filter(|&awaited| {
                operation.may_need_more || trace.operations[awaited].may_need_more
            });
            let needs = operation.needs.as_ref()?.iter().copied();
            let start = needs.chain(kept).map(end_of).fold(in_order.max(thread.awaited), f64::max);

            if operation.engine() == Some(Engine::Compute) {
                (compute, occupied) =
                    (compute + length, occupied + length * share(trace, operation));
                if let Some(before) =
                    last_kernels.insert(operation.stream, index).filter(|&it| end_of(it) > start)
                {
                    overlaps.push((length.min(steps[before].running.length()), [before, index]));
                }
            }
            ends.insert(index, start + length);
            queue.all = queue.all.max(start + length);
            queue.last_barrier =
                if operation.may_need_more { queue.all } else { queue.last_barrier };
            thread.add(index, operation);
        }

        let submitting = threads.iter().filter_map(|(&id, thread)| {
            thread.submissions.map(|span| span.length() - host.waiting(id, span))
        });
        let bounds = [occupied, compute / trace.run.connections.max(1) as f64];
        Some(Self {
            shortest_time: ends.into_values().chain(submitting).chain(bounds).fold(0.0, f64::max),
            held_back: overlaps.len(),
            example: overlaps.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, pair)| pair),
        })
    }
}

impl ThreadEnds {
    fn add(&mut self, index: usize, operation: &TracedOperation) {
        // The bits of numbers that are not negative sort as the numbers do.
        self.unawaited.push(Reverse((operation.end.to_bits(), index)));
        let first = self.submissions.map_or(operation.submitted, |span| span.start);
        self.submissions = Some(Span::new(first, operation.submitted));
    }

    /// The thread is taken to have waited for all of its work that had really ended by `time`.
    fn wait_until(&mut self, time: f64, end_of: impl Fn(usize) -> f64) {
        while let Some(&Reverse((_, index))) =
            self.unawaited.peek().filter(|it| it.0.0 <= time.to_bits())
        {
            self.awaited = self.awaited.max(end_of(index));
            self.unawaited.pop();
        }
    }
}

/// How much of the GPU a kernel keeps busy. Blocks that share a multiprocessor slow each other down, so each
/// block counts as taking one. Work whose size is unknown counts as taking them all.
fn share(trace: &Trace, operation: &TracedOperation) -> f64 {
    let multiprocessors = f64::from(trace.devices[trace.device_of(operation)].multiprocessors);
    let spread = operation.grid.map_or(1.0, |grid| (grid.blocks as f64 / multiprocessors).min(1.0));
    spread.max(trace.share_of(operation))
}
