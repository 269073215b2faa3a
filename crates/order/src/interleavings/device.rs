//! A device that runs nothing, but knows what is ordered after what, and asserts that it suffices.

use std::sync::Arc;

use shuttle::rand::{Rng, thread_rng};

use crate::sync::Mutex;
use crate::{Access, Claim, Decision, StreamBackend};

#[derive(Clone, Debug)]
pub struct Failure;

type Result<T> = std::result::Result<T, Failure>;

#[derive(Clone, Copy, PartialEq)]
pub enum Flaw {
    None,
    CallsFail,
    IgnoresWaits,
}

/// One bit for each piece of work or map.
type Set = u64;

/// A place in a queue, and all that is over when the queue gets there.
#[derive(Clone, Copy, Default)]
struct Point {
    queue: usize,
    seq: u64,
    after: Set,
}

pub struct ModelDevice {
    flaw: Flaw,
    accesses: Vec<Vec<Claim>>,
    finished: Set,
    ends: Vec<Point>,
    /// For each queue: what its latest operation has waited for.
    waits: Vec<Vec<Point>>,
    events: Vec<Option<Point>>,
}

fn conflict(a: &Claim, b: &Claim) -> bool {
    let overlap = a.range.start < b.range.end && b.range.start < a.range.end;
    a.resource == b.resource && overlap && [a.access, b.access].contains(&Access::Write)
}

impl ModelDevice {
    pub fn new(flaw: Flaw) -> Self {
        Self { flaw, accesses: vec![], finished: 0, ends: vec![], waits: vec![], events: vec![] }
    }

    pub(crate) fn map(&mut self, claim: &Claim) -> Set {
        self.access(std::slice::from_ref(claim), 0)
    }

    pub fn unmap(&mut self, mapping: Set) {
        self.finished |= mapping;
    }

    fn access(&mut self, claims: &[Claim], after: Set) -> Set {
        for (index, earlier) in self.accesses.iter().enumerate() {
            let conflicts = earlier.iter().any(|a| claims.iter().any(|b| conflict(a, b)));
            let is_ordered = (after | self.finished) >> index & 1 == 1;
            assert!(is_ordered || !conflicts, "{claims:?} is not ordered after {earlier:?}");
        }
        self.accesses.push(claims.to_vec());
        1 << (self.accesses.len() - 1)
    }

    fn maybe_fail(&self) -> Result<()> {
        if self.flaw == Flaw::CallsFail && thread_rng().gen_ratio(1, 4) {
            Err(Failure)
        } else {
            Ok(())
        }
    }

    fn end_operation(&mut self, queue: usize) -> Point {
        self.waits[queue].clear();
        self.ends[queue].seq += 1;
        self.ends[queue]
    }
}

pub struct ModelStream {
    device: Arc<Mutex<ModelDevice>>,
    index: usize,
}

impl ModelStream {
    pub fn new(shared: &Arc<Mutex<ModelDevice>>) -> Self {
        let mut device = shared.lock();
        let index = device.ends.len();
        device.ends.push(Point { queue: index, ..Point::default() });
        device.waits.push(Vec::new());
        Self { device: shared.clone(), index }
    }

    pub fn number_from(&self, seq: u64) {
        self.device.lock().ends[self.index].seq = seq;
    }

    pub(crate) fn work(&self, claims: &[Claim]) {
        let mut device = self.device.lock();
        let after = device.ends[self.index].after;
        device.ends[self.index].after |= device.access(claims, after);
    }

    /// An event that was recorded again under a waiter would make it wait for later work.
    pub(crate) fn assert_waited_only_for(&self, decision: &Decision<Self>) {
        for point in &self.device.lock().waits[self.index] {
            let mut wanted = decision.waits.iter().map(|wait| &wait.fence);
            let is_wanted =
                wanted.any(|on| (on.progress.backend.index, on.seq) == (point.queue, point.seq));
            assert!(is_wanted, "an event was recorded again under a waiter");
        }
    }
}

impl StreamBackend for ModelStream {
    type Event = usize;
    type Error = Failure;
    /// So that a few operations are enough to bring an event round again.
    const EVENTS_PER_BLOCK: u64 = 2;

    fn create_event(&self) -> Result<usize> {
        let mut device = self.device.lock();
        device.maybe_fail()?;
        device.events.push(None);
        Ok(device.events.len() - 1)
    }

    fn record(&self, &event: &usize) -> Result<()> {
        let mut device = self.device.lock();
        device.maybe_fail()?;
        device.events[event] = Some(device.end_operation(self.index));
        Ok(())
    }

    fn wait(&self, &event: &usize) -> Result<()> {
        let mut device = self.device.lock();
        device.maybe_fail()?;
        let point = device.events[event].expect("a recorded event");
        device.waits[self.index].push(point);
        if device.flaw != Flaw::IgnoresWaits {
            device.ends[self.index].after |= point.after;
        }
        Ok(())
    }

    /// Work finishes only when it is polled, and not at every poll.
    fn is_done(&self, &event: &usize) -> Result<bool> {
        let mut device = self.device.lock();
        let Point { after, .. } = device.events[event].expect("a recorded event");
        if thread_rng().gen_ratio(2, 3) {
            device.finished |= after;
        }
        Ok(after & !device.finished == 0)
    }

    fn drain(&self, _failure: Failure) -> Result<()> {
        let mut device = self.device.lock();
        device.finished |= device.end_operation(self.index).after;
        Ok(())
    }

    fn is_captured(&self) -> bool {
        false
    }

    fn wait_until(mut ready: impl FnMut() -> bool) {
        while !ready() {
            shuttle::thread::yield_now();
        }
    }
}
