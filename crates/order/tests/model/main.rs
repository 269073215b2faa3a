//! The tracker against a model that remembers every byte of every operation.

mod fake;

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use curail_order::*;
use fastrand::Rng;

use self::fake::{Device, FakeStream, Point};

const RESOURCES: usize = 3;
const BYTES: usize = 128;

#[derive(Debug, PartialEq)]
enum Fault {
    Unordered,
    WaitWithoutConflict,
    ImpliedWait,
}

/// Some of a resource's bytes, and often all.
fn any_range(random: &mut Rng) -> Range<usize> {
    let start = random.usize(..BYTES);
    if random.usize(..4) == 0 { 0..BYTES } else { start..random.usize(start + 1..=BYTES) }
}

/// Makes rows of the claim, or the same bytes as a list.
fn with_gaps(claim: Claim, random: &mut Rng) -> Claim {
    let (start, width) = (random.usize(..BYTES / 2), 1 + random.usize(..3));
    let pitch = width + 1 + random.usize(..6);
    let rows = (start..BYTES - width).step_by(pitch).take(2 + random.usize(..10));
    let rows: Box<[_]> = rows.map(|row| row..row + width).collect();
    let range = start..rows[rows.len() - 1].end;
    let pattern =
        if random.usize(..2) == 0 { Pattern::Rows { width, pitch } } else { Pattern::Ranges(rows) };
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
    tracker: SharedTracker<FakeStream>,
    submitters: Vec<Submitter<FakeStream>>,
    past: Vec<(Point, Footprint)>,
    /// If this is given, some claims are made through a new alias of their bytes.
    aliasing: Option<Rng>,
}

impl Rig {
    fn new(streams: usize) -> Self {
        let (device, mut tracker) = (Rc::default(), Tracker::new());
        (0..RESOURCES).for_each(|index| assert_eq!(tracker.add_resource(None), index));
        let open = |_| tracker.open_stream(FakeStream::new(&device));
        let submitters = (0..streams).map(open).collect();
        Self {
            device,
            tracker: SharedTracker::new(tracker),
            submitters,
            past: Vec::new(),
            aliasing: None,
        }
    }

    fn latest(&self, stream: usize) -> Point {
        self.device.borrow().latest(self.submitters[stream].progress().backend.index)
    }

    /// Returns the waits that reached the stream.
    fn submit(&mut self, stream: usize, operation: &Operation) -> Vec<Point> {
        self.submitters[stream].submit(&self.tracker, operation, |_| Ok(())).unwrap();
        std::mem::take(&mut self.device.borrow_mut().waits)
    }

    fn touch(&mut self, stream: usize, claims: &[Claim]) -> Vec<Point> {
        self.submit(stream, &Operation::new(claims))
    }

    /// Lets all but the last `lag` operations of the stream run. Nobody is told.
    fn run(&self, stream: usize, lag: usize) {
        let latest = self.latest(stream);
        self.device.borrow_mut().run_up_to(Point { nth: latest.nth.saturating_sub(lag), ..latest });
    }

    fn replace_stream(&mut self, stream: usize) {
        self.run(stream, 0);
        self.submitters[stream].progress().refresh().unwrap();
        let mut tracker = self.tracker.lock();
        tracker.close_stream(self.submitters[stream].progress().stream);
        self.submitters[stream] = tracker.open_stream(FakeStream::new(&self.device));
    }

    fn conflicting(&self, footprint: &Footprint) -> Vec<Point> {
        let conflicting = self.past.iter().filter(|(_, earlier)| earlier.conflicts(footprint));
        conflicting.map(|&(point, _)| point).collect()
    }

    fn through_an_alias(&mut self, claim: &Claim) -> Claim {
        let Some(random) = self.aliasing.as_mut() else { return claim.clone() };
        if random.bool() {
            return claim.clone();
        }
        let start = random.usize(..=claim.range.start);
        let shift = |range: &Range<usize>| range.start - start..range.end - start;
        let pattern = match claim.pattern.as_deref() {
            Some(Pattern::Ranges(ranges)) => {
                Some(Pattern::Ranges(ranges.iter().map(shift).collect()).into())
            }
            _ => claim.pattern.clone(),
        };
        let resource = self.tracker.lock().add_alias(claim.resource, start..BYTES);
        Claim { resource, range: shift(&claim.range), pattern, ..*claim }
    }

    fn judge(&mut self, stream: usize, operation: &Operation) -> Result<(), Fault> {
        let (previous, footprint) = (self.latest(stream), Footprint::of(operation.claims));
        let (proven, polled) = {
            let device = self.device.borrow();
            (device.proven.clone(), device.polled.clone())
        };
        let claims: Vec<_> =
            operation.claims.iter().map(|claim| self.through_an_alias(claim)).collect();
        let waits = self.submit(stream, &Operation { claims: &claims, ..*operation });
        for alias in claims.iter().filter(|claim| claim.resource >= RESOURCES) {
            self.tracker.lock().remove_resource(alias.resource);
        }
        let (point, conflicting) = (self.latest(stream), self.conflicting(&footprint));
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
            (self.conflicting(&Footprint::of(claims)), self.tracker.lock().new_hold());
        while let Ok(HostAccess::After(fences)) = { self.tracker.lock().map(claim, hold, false) } {
            for Fence { progress, seq } in fences {
                let latest = self.device.borrow().latest(progress.backend.index);
                let point =
                    Point { nth: latest.nth - (progress.published() - seq) as usize, ..latest };
                if !conflicting.contains(&point) {
                    return Err(Fault::WaitWithoutConflict);
                }
                self.device.borrow_mut().run_up_to(point);
                assert!(progress.fence(seq).poll().unwrap());
            }
        }
        self.tracker.lock().release_hold(hold, claims);
        let proven = &self.device.borrow().proven;
        conflicting
            .iter()
            .all(|&point| proven.includes(point))
            .then_some(())
            .ok_or(Fault::Unordered)
    }

    /// Without `progress` no work ever finishes, so every wait is needed.
    fn judge_program(&mut self, seed: u64, steps: usize, progress: bool) -> Result<(), Fault> {
        let random = &mut Rng::with_seed(seed);
        // Narrow claims cut a resource into many segments, and aligned ones come again.
        let random_claim = |random: &mut Rng| {
            let start = random.usize(..BYTES - 4);
            let range = match random.usize(..if seed.is_multiple_of(2) { 4 } else { 40 }) {
                0 => any_range(random),
                1 => start / 16 * 16..start / 16 * 16 + 16,
                _ => start..start + random.usize(..4),
            };
            let access = [Access::Read, Access::Write][random.usize(..2)];
            let tracking =
                if random.usize(..20) > 0 { Tracking::Ordered } else { Tracking::KeepAlive };
            let whole = Claim { tracking, ..Claim::new(random.usize(..RESOURCES), range, access) };
            if seed.is_multiple_of(3) && random.usize(..2) == 0 {
                with_gaps(whole, random)
            } else {
                whole
            }
        };
        (0..steps).try_for_each(|_| {
            let stream = random.usize(..self.submitters.len());
            match if progress { random.usize(..100) } else { 100 } {
                0 => self.replace_stream(stream),
                1..8 => self.run(stream, random.usize(..8)),
                8..12 => self.submitters[stream].progress().refresh().unwrap(),
                12..15 => {
                    return self
                        .judge_map(&Claim { tracking: Tracking::Ordered, ..random_claim(random) });
                }
                _ => {
                    let claims: Vec<_> =
                        (0..random.usize(..5)).map(|_| random_claim(random)).collect();
                    return self.judge(stream, &Operation::new(&claims));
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
        assert_eq!(rig.judge_program(seed, 400, seed % 7 != 0), Ok(()), "seed {seed}");
    }
}

#[test]
fn claims_through_aliases_are_ordered_just_as_exactly() {
    for seed in 0..120 {
        let mut rig =
            Rig { aliasing: Some(Rng::with_seed(seed)), ..Rig::new(1 + seed as usize / 2 % 8) };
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
    let claims = &[Claim::new(0, 0..8, Access::Write)];
    rig.judge(0, &Operation::new(claims)).unwrap();
    rig.judge(0, &Operation::new(&[])).unwrap();
    let after = Some(rig.submitters[0].progress().latest().id());
    let verdict = rig.judge(1, &Operation { after, ..Operation::new(claims) });
    assert_eq!(verdict, Err(Fault::WaitWithoutConflict));
}

#[test]
fn a_failed_operation_still_stands_in_for_those_that_it_waited_for() {
    let mut rig = Rig::new(3);
    let claims = &[Claim::new(0, 0..8, Access::Write)];
    rig.touch(0, claims);
    let operation = Operation { holding: Holding::Opens(Holder::Scope), ..Operation::new(claims) };
    let failed = rig.submitters[1].submit(&rig.tracker, &operation, |_| Err("no"));
    assert!(matches!(failed, Err(SubmitError::Failed("no"))));
    rig.touch(2, claims);
    assert!(rig.device.borrow().up_to(rig.latest(2)).includes(rig.latest(0)));
}

#[test]
fn a_refused_operation_changes_nothing() {
    let mut rig = Rig::new(1);
    let claims = &[Claim::new(0, 0..8, Access::Write)];
    let hold = rig.tracker.lock().new_hold();
    assert!(rig.tracker.lock().map(&claims[0], hold, false).is_ok());
    let refused = rig.submitters[0].submit(&rig.tracker, &Operation::new(claims), |_| Err("ran"));
    assert!(matches!(refused, Err(SubmitError::Refused(Refusal::Held(_)))));
    assert_eq!(rig.latest(0).nth, 0);
}

#[test]
fn interleaved_batches_wait_for_each_other_only_when_they_are_too_many_to_compare() {
    const BATCHES: usize = 200;
    let mut rig = Rig::new(2);
    let waits = (0..BATCHES).map(|batch| {
        let ranges: Box<[_]> =
            (0..10_000).map(|item| item * BATCHES + batch).map(|at| at..at + 1).collect();
        let whole = Claim::new(0, batch..ranges[ranges.len() - 1].end, Access::Write);
        let claim = Claim { pattern: Some(Pattern::Ranges(ranges).into()), ..whole };
        rig.touch(batch % 2, &[claim]).len()
    });
    let waits: Vec<usize> = waits.collect();
    assert_eq!(waits[..40], [0; 40]);
    assert!((1..BATCHES / 10).contains(&waits.iter().sum()), "{waits:?}");
}

#[test]
fn state_stays_bounded_though_nobody_waits() {
    let (mut rig, random) = (Rig::new(4), &mut Rng::with_seed(1));
    for step in 0..50_000 {
        let stream = random.usize(..4);
        let fresh = Claim::new(0, step..step + 1, Access::Write);
        let shared = Claim::new(1, any_range(random), [Access::Read, Access::Write][step % 2]);
        rig.touch(stream, &[fresh, shared]);
        rig.run(stream, 20);
        if step % 500 == 0 {
            rig.replace_stream(stream);
        }
        let ((clocks, segments), events) =
            (rig.tracker.lock().size(), rig.device.borrow().events_made);
        assert!(clocks < 600 && segments < 1500, "{clocks} clocks, {segments} segments");
        assert!(events < 600 + step / 4, "{events} events after {step} steps");
    }
}

#[test]
fn a_stream_that_nobody_polls_does_not_keep_a_log_from_draining() {
    let mut rig = Rig::new(3);
    rig.touch(0, &[Claim::new(0, 0..1, Access::Write), Claim::new(2, 0..1, Access::Write)]);
    rig.touch(1, &[Claim::new(2, 0..1, Access::Read)]);
    rig.touch(2, &[Claim::new(1, 0..1, Access::Read)]);
    for step in 0..5000 {
        rig.touch(
            1,
            &[Claim::new(0, step..step + 1, Access::Write), Claim::new(1, 0..1, Access::Read)],
        );
        rig.run(1, 2);
    }
    assert!(rig.tracker.lock().size().1 < 200);
}

#[test]
fn the_work_under_an_abandoned_hold_is_still_waited_for() {
    let (mut rig, claims) = (Rig::new(2), &[Claim::new(0, 0..8, Access::Write)]);
    let holding = Holding::Opens(Holder::Transfer);
    let (opening, mut hold) = (Operation { holding, ..Operation::new(claims) }, 0);
    let note_hold = |decision: &Decision<_>| {
        hold = decision.hold;
        Ok(())
    };
    rig.submitters[0].submit(&rig.tracker, &opening, note_hold).unwrap();
    rig.touch(0, &[]);
    rig.tracker.lock().abandon_hold(hold, rig.submitters[0].progress().stream, claims);
    assert_eq!(rig.touch(1, claims), [rig.latest(0)]);
}

#[test]
fn a_buffer_written_in_pieces_becomes_one_segment_again_when_it_is_read_whole() {
    for writer_is_polled in [true, false] {
        let mut rig = Rig::new(3);
        (0..1000).for_each(|at| drop(rig.touch(0, &[Claim::new(0, at..at + 1, Access::Write)])));
        for reader in [1, 2].repeat(200) {
            rig.touch(reader, &[Claim::new(0, 0..1000, Access::Read)]);
            rig.run(reader, 2);
            if writer_is_polled {
                rig.submitters[0].progress().refresh().unwrap();
            }
        }
        assert_eq!(rig.tracker.lock().size().1, 1);
    }
}

#[test]
fn waiting_for_bytes_sees_an_open_scope_behind_a_map() {
    let mut rig = Rig::new(1);
    let claims = &[Claim::new(0, 0..8, Access::Read)];
    let hold = rig.tracker.lock().new_hold();
    assert!(matches!(
        rig.tracker.lock().map(&claims[0], hold, false),
        Ok(HostAccess::Granted { .. })
    ));
    let holding = Holding::Opens(Holder::Scope);
    rig.submit(0, &Operation { holding, ..Operation::new(claims) });
    let refusal = rig.tracker.lock().conflicts(&Claim::new(0, 0..8, Access::Write)).err();
    let held =
        curail_order::Held { claim: 0, id: hold + 1, by: Holder::Scope, range: 0..8, is_own: true };
    assert_eq!(refusal, Some(Refusal::Held(held)));
}

#[test]
fn a_release_waits_for_each_stream_though_one_follows_the_other() {
    let mut rig = Rig::new(2);
    for stream in [0, 1, 1] {
        rig.touch(stream, &[Claim::new(0, 0..8, Access::Write)]);
    }
    assert_eq!(rig.tracker.lock().remove_resource(0).len(), 2);
}
