//! The race check works on records alone, whatever program they describe.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use curail_analysis::StreamKind;
use curail_analysis::races::{MemoryAccess, Origin, QueuedOperation, RaceCheck, RaceLog};
use curail_order::{Access, Claim, OpId, Tracking};

/// A program whose call sites are line numbers.
#[derive(Default)]
struct Program {
    check: RaceCheck<Arc<Origin<u32>>>,
    log: RaceLog<u32>,
    operations: u64,
    reports: Vec<String>,
}

impl Program {
    fn write(&mut self, stream: u64, bytes: (usize, Range<usize>), site: Option<u32>) -> OpId {
        self.write_after(None, stream, bytes, site)
    }

    fn write_after(
        &mut self,
        after: Option<OpId>,
        stream: u64,
        (resource, range): (usize, Range<usize>),
        site: Option<u32>,
    ) -> OpId {
        self.operations += 1;
        let id = OpId { stream, seq: self.operations };
        let name = Some(format!("stream {stream}").into());
        let origin = Arc::new(Origin { operation: "fill", kernel: None, stream: name, site });
        let (access, tracking) = (Access::Write, Tracking::Ordered);
        let claim = Claim { resource, range, pattern: None, access, tracking };
        let races = self.check.add(QueuedOperation {
            id,
            stream_kind: StreamKind::NonBlocking,
            context: 0,
            finished: 0,
            after,
            accesses: &[MemoryAccess { claim, is_synchronized: false, is_atomic: false }],
            origin: Some(origin.clone()),
            is_end: false,
        });
        for race in races {
            let report = self.log.add((resource, "frame".into()), race, (origin.clone(), access));
            self.reports.extend(report.map(|report| report.to_string()));
        }
        id
    }
}

#[test]
fn an_order_edge_or_a_wait_by_the_host_prevents_a_race() {
    let mut program = Program::default();
    let first = program.write(1, (0, 0..8), Some(10));
    let second = program.write_after(Some(first), 2, (0, 0..8), Some(11));
    program.check.observe(second);
    program.write(3, (0, 0..8), Some(12));
    assert!(program.reports.is_empty());

    program.write(1, (0, 4..16), Some(13));
    let [report] = &program.reports[..] else { panic!("{:?}", program.reports) };
    for part in ["bytes 4..8", "\"stream 3\" at 12", "\"stream 1\" at 13"] {
        assert!(report.contains(part), "{report}");
    }
}

#[test]
fn races_without_a_source_line_are_the_same_only_on_the_same_streams_and_bytes() {
    for (site, expected) in [(Some(10), 1), (None, 3)] {
        let mut program = Program::default();
        for (other, bytes) in [(2, 0..8), (2, 0..8), (2, 8..16), (3, 0..8)] {
            let ops = [1, other].map(|stream| program.write(stream, (0, bytes.clone()), site));
            ops.into_iter().for_each(|op| program.check.observe(op));
        }
        assert_eq!(program.reports.len(), expected, "{:?}", program.reports);
    }
}

/// The clocks share their entries and take short cuts, so they are compared with plain sets.
#[test]
fn order_among_many_streams_is_just_what_the_waits_imply() {
    let mut state = 1_u64;
    let mut below = |limit: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % limit
    };
    for streams in [3, 20, 150] {
        let (mut program, mut observed) = (Program::default(), BTreeSet::new());
        let mut all: Vec<(OpId, BTreeSet<usize>)> = Vec::new();
        for index in 0..1000_usize {
            // Half of the work is on one stream, which forks to the others and joins them.
            let stream = (below(2) * below(streams)) as u64;
            let awaited = index.checked_sub(1 + below(12));
            let own = all.iter().rposition(|(op, _)| op.stream == stream);
            let earlier = own.into_iter().chain(awaited);
            let before = earlier.flat_map(|at| all[at].1.iter().copied().chain([at])).collect();
            let op = program.write_after(awaited.map(|at| all[at].0), stream, (index, 0..1), None);
            all.push((op, before));
            if below(100) == 0 {
                let at = below(all.len());
                program.check.observe(all[at].0);
                observed.extend(all[at].1.iter().copied().chain([at]));
            }
            for (at, &(earlier, _)) in all[..index].iter().enumerate() {
                let is_before = all[index].1.contains(&at) || observed.contains(&at);
                assert_eq!(program.check.precedes(earlier, op), is_before, "{at} and {index}");
            }
        }
    }
}
