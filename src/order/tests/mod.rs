//! The tracker against a model that remembers every byte of every operation.

mod fake;
#[path = "../../../tests/common/random.rs"]
mod random;

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use self::fake::{Device, FakeQueue, Point};
use self::random::Random;
use super::*;

const RESOURCES: usize = 3;
const BYTES: usize = 128;

#[derive(Debug, PartialEq)]
enum Fault {
    Unordered,
    WaitWithoutConflict,
    ImpliedWait,
}

fn claim(resource: ResourceId, range: Range<usize>, access: Access) -> Claim {
    Claim { resource, range, pattern: None, access, tracking: Tracking::Ordered }
}

/// Makes rows of the claim, or the same bytes as a list.
fn with_gaps(claim: Claim, random: &mut Random) -> Claim {
    let (start, width) = (random.below(BYTES / 2), 1 + random.below(3));
    let pitch = width + 1 + random.below(6);
    let rows = (start..BYTES - width).step_by(pitch).take(2 + random.below(10));
    let rows: Box<[_]> = rows.map(|row| row..row + width).collect();
    let range = start..rows[rows.len() - 1].end;
    let pattern =
        if random.below(2) == 0 { Pattern::Rows { width, pitch } } else { Pattern::Ranges(rows) };
    Claim { range, pattern: Some(pattern.into()), ..claim }
}

/// The bytes that an operation reads and writes, one bit for each.
#[derive(Default)]
struct Footprint {
    reads: [u128; RESOURCES],
    writes: [u128; RESOURCES],
}

impl Footprint {
    fn of(claims: &[Claim]) -> Self {
        let mut footprint = Self::default();
        for claim in claims.iter().filter(|claim| claim.tracking == Tracking::Ordered) {
            let Self { reads, writes } = &mut footprint;
            let bytes = if claim.access == Access::Write { writes } else { reads };
            let touched = claim.range.clone().filter(|&byte| match claim.pattern.as_deref() {
                None => true,
                Some(Pattern::Rows { width, pitch }) => (byte - claim.range.start) % pitch < *width,
                Some(Pattern::Ranges(ranges)) => ranges.iter().any(|range| range.contains(&byte)),
            });
            touched.for_each(|byte| bytes[claim.resource] |= 1 << byte);
        }
        footprint
    }

    fn conflicts(&self, other: &Self) -> bool {
        let overwrites = |a: &Self, b: &Self| {
            (0..RESOURCES).any(|index| a.writes[index] & (b.reads[index] | b.writes[index]) != 0)
        };
        overwrites(self, other) || overwrites(other, self)
    }
}

struct Rig {
    device: Rc<RefCell<Device>>,
    ledger: Ledger<FakeQueue>,
    pens: Vec<Pen<FakeQueue>>,
    past: Vec<(Point, Footprint)>,
}

impl Rig {
    fn new(lanes: usize) -> Self {
        let (device, mut tracker) = (Rc::default(), Tracker::new());
        (0..RESOURCES).for_each(|index| assert_eq!(tracker.add_resource(None), index));
        let open = |_| tracker.open_lane(FakeQueue::new(&device), Role::Independent);
        let pens = (0..lanes).map(open).collect();
        Self { device, ledger: Ledger::new(tracker), pens, past: Vec::new() }
    }

    fn latest(&self, lane: usize) -> Point {
        self.device.borrow().latest(self.pens[lane].timeline().queue.index)
    }

    /// Returns the waits that reached the queue. Every other plain operation goes the short way.
    fn submit(&mut self, lane: usize, operation: &Operation) -> Vec<Point> {
        let is_plain = operation.after.is_empty() && matches!(operation.holding, Holding::No);
        let is_short = is_plain && self.latest(lane).nth.is_multiple_of(2);
        let (pen, ledger) = (&mut self.pens[lane], &self.ledger);
        let outcome = if is_short {
            pen.submit_claims(ledger.lock(), operation.claims, || Ok(()))
        } else {
            pen.submit(ledger, operation, &mut Decision::default(), |_| Ok(())).ok()
        };
        outcome.unwrap().unwrap();
        std::mem::take(&mut self.device.borrow_mut().waits)
    }

    fn touch(&mut self, lane: usize, claims: &[Claim]) -> Vec<Point> {
        self.submit(lane, &Operation { claims, ..Operation::default() })
    }

    /// Lets all but the last `lag` operations of the lane run. Nobody is told.
    fn run(&self, lane: usize, lag: usize) {
        let latest = self.latest(lane);
        self.device.borrow_mut().run_up_to(Point { nth: latest.nth.saturating_sub(lag), ..latest });
    }

    fn replace_lane(&mut self, lane: usize) {
        self.run(lane, 0);
        self.pens[lane].timeline().refresh().unwrap();
        let mut tracker = self.ledger.lock();
        tracker.close_lane(self.pens[lane].timeline().lane);
        self.pens[lane] = tracker.open_lane(FakeQueue::new(&self.device), Role::Independent);
    }

    fn conflicting(&self, footprint: &Footprint) -> Vec<Point> {
        let conflicting = self.past.iter().filter(|(_, earlier)| earlier.conflicts(footprint));
        conflicting.map(|&(point, _)| point).collect()
    }

    fn judge(&mut self, lane: usize, operation: &Operation) -> Result<(), Fault> {
        let (previous, footprint) = (self.latest(lane), Footprint::of(operation.claims));
        let (proven, polled) = {
            let device = self.device.borrow();
            (device.proven.clone(), device.polled.clone())
        };
        let waits = self.submit(lane, operation);
        let (point, conflicting) = (self.latest(lane), self.conflicting(&footprint));
        self.past.push((point, footprint));

        let device = self.device.borrow();
        let is_ordered =
            |&earlier| device.up_to(point).includes(earlier) || proven.includes(earlier);
        if !conflicting.iter().all(is_ordered) {
            return Err(Fault::Unordered);
        }
        for (index, &wait) in waits.iter().enumerate() {
            let others = waits[..index].iter().chain(&waits[index + 1..]).chain([&previous]);
            if !conflicting.contains(&wait) {
                return Err(Fault::WaitWithoutConflict);
            }
            if polled.includes(wait) || others.into_iter().any(|&o| device.up_to(o).includes(wait))
            {
                return Err(Fault::ImpliedWait);
            }
        }
        Ok(())
    }

    /// Maps `claim`, letting only the work run that the tracker asks for.
    fn judge_map(&mut self, claim: &Claim) -> Result<(), Fault> {
        let claims = std::slice::from_ref(claim);
        let (conflicting, hold) =
            (self.conflicting(&Footprint::of(claims)), self.ledger.lock().new_hold());
        while let Ok(HostAccess::After(tickets)) = { self.ledger.lock().map(claim, hold, false) } {
            for Ticket { timeline, seq } in tickets {
                let latest = self.device.borrow().latest(timeline.queue.index);
                let point =
                    Point { nth: latest.nth - (timeline.published() - seq) as usize, ..latest };
                if !conflicting.contains(&point) {
                    return Err(Fault::WaitWithoutConflict);
                }
                self.device.borrow_mut().run_up_to(point);
                assert!(timeline.ticket(seq).poll().unwrap());
            }
        }
        self.ledger.lock().release_hold(hold, claims);
        let proven = &self.device.borrow().proven;
        conflicting
            .iter()
            .all(|&point| proven.includes(point))
            .then_some(())
            .ok_or(Fault::Unordered)
    }

    /// Without `progress` no work ever finishes, so every wait is needed.
    fn judge_program(&mut self, seed: u64, steps: usize, progress: bool) -> Result<(), Fault> {
        let random = &mut Random::new(seed);
        // Narrow claims cut a resource into many segments, and aligned ones come again.
        let random_claim = |random: &mut Random| {
            let start = random.below(BYTES - 4);
            let range = match random.below(if seed.is_multiple_of(2) { 4 } else { 40 }) {
                0 => random.range(BYTES),
                1 => start / 16 * 16..start / 16 * 16 + 16,
                _ => start..start + random.below(4),
            };
            let access = [Access::Read, Access::Write][random.below(2)];
            let tracking =
                if random.below(20) > 0 { Tracking::Ordered } else { Tracking::KeepAlive };
            let whole = Claim { tracking, ..claim(random.below(RESOURCES), range, access) };
            if seed.is_multiple_of(3) && random.below(2) == 0 {
                with_gaps(whole, random)
            } else {
                whole
            }
        };
        (0..steps).try_for_each(|_| {
            let lane = random.below(self.pens.len());
            match if progress { random.below(100) } else { 100 } {
                0 => self.replace_lane(lane),
                1..8 => self.run(lane, random.below(8)),
                8..12 => self.pens[lane].timeline().refresh().unwrap(),
                12..15 => {
                    return self
                        .judge_map(&Claim { tracking: Tracking::Ordered, ..random_claim(random) });
                }
                _ => {
                    let claims: Vec<_> =
                        (0..random.below(5)).map(|_| random_claim(random)).collect();
                    return self
                        .judge(lane, &Operation { claims: &claims, ..Operation::default() });
                }
            }
            Ok(())
        })
    }
}

#[test]
fn every_conflict_is_ordered_and_no_wait_is_unneeded() {
    for seed in 0..240 {
        let mut rig = Rig::new(1 + seed as usize / 2 % 8);
        rig.ledger.lock().set_checking(seed % 5 == 0);
        assert_eq!(rig.judge_program(seed, 400, seed % 7 != 0), Ok(()), "seed {seed}");
    }
}

#[test]
fn the_model_notices_the_loss_of_any_one_wait() {
    for seed in 0..8 {
        let judge = |lost_wait| {
            let mut rig = Rig::new(4);
            rig.device.borrow_mut().lost_wait = lost_wait;
            (rig.judge_program(seed, 100, false), rig.device.borrow().waits_made)
        };
        let (verdict, waits) = judge(0);
        assert!(verdict.is_ok() && waits > 10);
        for lost in 1..=waits {
            assert_eq!(judge(lost).0, Err(Fault::Unordered), "seed {seed}, wait {lost}");
        }
    }
}

#[test]
fn the_model_notices_a_wait_that_covers_later_work() {
    let mut rig = Rig::new(2);
    let claims = &[claim(0, 0..8, Access::Write)];
    rig.judge(0, &Operation { claims, ..Operation::default() }).unwrap();
    rig.judge(0, &Operation::default()).unwrap();
    let after = &[rig.pens[0].timeline().latest().stamp()];
    let verdict = rig.judge(1, &Operation { claims, after, ..Operation::default() });
    assert_eq!(verdict, Err(Fault::WaitWithoutConflict));
}

#[test]
fn a_failed_operation_still_stands_in_for_those_that_it_waited_for() {
    let mut rig = Rig::new(3);
    let claims = &[claim(0, 0..8, Access::Write)];
    rig.touch(0, claims);
    let operation =
        Operation { claims, holding: Holding::Opens(Holder::Scope), ..Operation::default() };
    let fails = |_: &_| Err(crate::Error::invalid("no"));
    assert!(
        rig.pens[1]
            .submit(&rig.ledger, &operation, &mut Decision::default(), fails)
            .unwrap()
            .is_err()
    );
    rig.touch(2, claims);
    assert!(rig.device.borrow().up_to(rig.latest(2)).includes(rig.latest(0)));
}

#[test]
fn the_short_way_changes_nothing_when_refused_and_keeps_the_order_when_it_fails() {
    let mut rig = Rig::new(3);
    let claims = &[claim(0, 0..8, Access::Write)];
    let hold = rig.ledger.lock().new_hold();
    assert!(rig.ledger.lock().map(&claims[0], hold, false).is_ok());
    assert!(rig.pens[0].submit_claims(rig.ledger.lock(), claims, || unreachable!()).is_none());
    assert_eq!(rig.latest(0).nth, 0);
    rig.ledger.lock().release_hold(hold, claims);

    rig.touch(0, claims);
    let fails = || Err(crate::Error::invalid("no"));
    assert!(rig.pens[1].submit_claims(rig.ledger.lock(), claims, fails).unwrap().is_err());
    rig.touch(2, claims);
    assert!(rig.device.borrow().up_to(rig.latest(2)).includes(rig.latest(0)));
}

#[test]
fn state_stays_bounded_though_nobody_waits() {
    let (mut rig, random) = (Rig::new(4), &mut Random::new(1));
    for step in 0..50_000 {
        let lane = random.below(4);
        let fresh = claim(0, step..step + 1, Access::Write);
        let shared = claim(1, random.range(BYTES), [Access::Read, Access::Write][step % 2]);
        rig.touch(lane, &[fresh, shared]);
        rig.run(lane, 20);
        if step % 500 == 0 {
            rig.replace_lane(lane);
        }
        let ((clocks, segments), markers) =
            (rig.ledger.lock().size(), rig.device.borrow().markers_made);
        assert!(clocks < 600 && segments < 1500, "{clocks} clocks, {segments} segments");
        assert!(markers < 600 + step / 4, "{markers} markers after {step} steps");
    }
}

#[test]
fn a_lane_that_nobody_polls_does_not_keep_a_log_from_draining() {
    let mut rig = Rig::new(3);
    rig.touch(0, &[claim(0, 0..1, Access::Write), claim(2, 0..1, Access::Write)]);
    rig.touch(1, &[claim(2, 0..1, Access::Read)]);
    rig.touch(2, &[claim(1, 0..1, Access::Read)]);
    for step in 0..5000 {
        rig.touch(1, &[claim(0, step..step + 1, Access::Write), claim(1, 0..1, Access::Read)]);
        rig.run(1, 2);
    }
    assert!(rig.ledger.lock().size().1 < 200);
}

#[test]
fn the_work_under_an_abandoned_hold_is_still_waited_for() {
    let (mut rig, claims) = (Rig::new(2), &[claim(0, 0..8, Access::Write)]);
    let holding = Holding::Opens(Holder::Transfer);
    let (opening, opened) =
        (Operation { claims, holding, ..Operation::default() }, &mut Decision::default());
    rig.pens[0].submit(&rig.ledger, &opening, opened, |_| Ok(())).unwrap().unwrap();
    rig.touch(0, &[]);
    rig.ledger.lock().abandon_hold(opened.hold, rig.pens[0].timeline().lane, claims);
    assert_eq!(rig.touch(1, claims), [rig.latest(0)]);
}

#[test]
fn a_buffer_written_in_pieces_becomes_one_segment_again_when_it_is_read_whole() {
    for writer_is_polled in [true, false] {
        let mut rig = Rig::new(3);
        (0..1000).for_each(|at| drop(rig.touch(0, &[claim(0, at..at + 1, Access::Write)])));
        for reader in [1, 2].repeat(200) {
            rig.touch(reader, &[claim(0, 0..1000, Access::Read)]);
            rig.run(reader, 2);
            if writer_is_polled {
                rig.pens[0].timeline().refresh().unwrap();
            }
        }
        assert_eq!(rig.ledger.lock().size().1, 1);
    }
}

#[test]
fn waiting_for_bytes_sees_an_open_scope_behind_a_map() {
    let mut rig = Rig::new(1);
    let claims = &[claim(0, 0..8, Access::Read)];
    let hold = rig.ledger.lock().new_hold();
    assert!(matches!(
        rig.ledger.lock().map(&claims[0], hold, false),
        Ok(HostAccess::Granted { .. })
    ));
    let holding = Holding::Opens(Holder::Scope);
    rig.submit(0, &Operation { claims, holding, ..Operation::default() });
    let refusal = rig.ledger.lock().conflicts(&claim(0, 0..8, Access::Write)).err();
    assert_eq!(refusal, Some(Refusal::Held { claim: 0, by: Holder::Scope, range: 0..8 }));
}

#[test]
fn a_release_waits_for_each_lane_though_one_follows_the_other() {
    let mut rig = Rig::new(2);
    for lane in [0, 1, 1] {
        rig.touch(lane, &[claim(0, 0..8, Access::Write)]);
    }
    assert_eq!(rig.ledger.lock().remove_resource(0).len(), 2);
}
