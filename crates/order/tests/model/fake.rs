//! Queues that run nothing, and know exactly what they were told to wait for.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use curail_order::StreamBackend;

type Error = &'static str;
type Result<T> = std::result::Result<T, Error>;

/// The `nth` event recorded on a queue, counting from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Point {
    pub queue: usize,
    pub nth: usize,
}

/// How many events of each queue some set of work includes.
#[derive(Clone, Debug, Default)]
pub struct Frontier(Vec<usize>);

impl Frontier {
    pub fn includes(&self, point: Point) -> bool {
        self.0.get(point.queue).is_some_and(|&count| count >= point.nth)
    }

    fn add(&mut self, Point { queue, nth }: Point) {
        self.0.resize(self.0.len().max(queue + 1), 0);
        self.0[queue] = self.0[queue].max(nth);
    }

    fn join(&mut self, other: &Self) {
        other.0.iter().enumerate().for_each(|(queue, &nth)| self.add(Point { queue, nth }));
    }
}

#[derive(Default)]
pub struct Device {
    /// For each queue and event, all that is over when the event is.
    history: Vec<Vec<Frontier>>,
    /// The waits since the last event was recorded.
    pub waits: Vec<Point>,
    done: Frontier,
    /// What polls have found done, and with it all that it waited for.
    pub proven: Frontier,
    /// What polls have found done, on its own queue.
    pub polled: Frontier,
    pub events_made: usize,
    pub waits_made: usize,
    /// The number of a wait to ignore, counting from 1.
    pub lost_wait: usize,
    next: Frontier,
}

impl Device {
    pub fn latest(&self, queue: usize) -> Point {
        Point { queue, nth: self.history[queue].len() - 1 }
    }

    pub fn up_to(&self, point: Point) -> &Frontier {
        &self.history[point.queue][point.nth]
    }

    pub fn run_up_to(&mut self, point: Point) {
        self.done.join(&self.history[point.queue][point.nth]);
    }
}

pub struct FakeStream {
    pub index: usize,
    device: Rc<RefCell<Device>>,
}

impl FakeStream {
    pub fn new(device: &Rc<RefCell<Device>>) -> Self {
        let history = &mut device.borrow_mut().history;
        history.push(vec![Frontier::default()]);
        Self { index: history.len() - 1, device: device.clone() }
    }
}

impl StreamBackend for FakeStream {
    type Event = Cell<Point>;
    type Error = Error;
    /// So that short programs have their history swept.
    const FIRST_PRUNING: usize = 48;

    fn create_event(&self) -> Result<Self::Event> {
        self.device.borrow_mut().events_made += 1;
        Ok(Cell::default())
    }

    fn record(&self, event: &Self::Event) -> Result<()> {
        let device = &mut *self.device.borrow_mut();
        let previous = device.latest(self.index);
        let mut frontier = std::mem::take(&mut device.next);
        frontier.join(device.up_to(previous));
        event.set(Point { nth: previous.nth + 1, ..previous });
        frontier.add(event.get());
        device.history[self.index].push(frontier);
        Ok(())
    }

    fn wait(&self, event: &Self::Event) -> Result<()> {
        let (device, point) = (&mut *self.device.borrow_mut(), event.get());
        device.waits_made += 1;
        if device.waits_made != device.lost_wait {
            device.waits.push(point);
            device.next.join(&device.history[point.queue][point.nth]);
        }
        Ok(())
    }

    fn is_done(&self, event: &Self::Event) -> Result<bool> {
        let (device, point) = (&mut *self.device.borrow_mut(), event.get());
        if device.done.includes(point) {
            device.polled.add(point);
            device.proven.join(&device.history[point.queue][point.nth]);
        }
        Ok(device.done.includes(point))
    }

    fn drain(&self, failure: Error) -> Result<()> {
        Err(failure)
    }

    fn is_captured(&self) -> bool {
        false
    }

    fn wait_until(mut ready: impl FnMut() -> bool) {
        assert!(ready(), "there is no other thread to wait for");
    }
}
