//! Queues that run nothing, and know exactly what they were told to wait for.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use crate::error::{Error, Result};
use crate::order::Queue;

/// The `nth` marker recorded on a queue, counting from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Point {
    pub queue: usize,
    pub nth: usize,
}

/// How many markers of each queue some set of work includes.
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
    /// For each queue and marker, all that is over when the marker is.
    history: Vec<Vec<Frontier>>,
    /// The waits since the last marker was recorded.
    pub waits: Vec<Point>,
    done: Frontier,
    /// What polls have found done, and with it all that it waited for.
    pub proven: Frontier,
    /// What polls have found done, on its own queue.
    pub polled: Frontier,
    pub markers_made: usize,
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

pub struct FakeQueue {
    pub index: usize,
    device: Rc<RefCell<Device>>,
}

impl FakeQueue {
    pub fn new(device: &Rc<RefCell<Device>>) -> Self {
        let history = &mut device.borrow_mut().history;
        history.push(vec![Frontier::default()]);
        Self { index: history.len() - 1, device: device.clone() }
    }
}

impl Queue for FakeQueue {
    type Marker = Cell<Point>;

    fn new_marker(&self) -> Result<Self::Marker> {
        self.device.borrow_mut().markers_made += 1;
        Ok(Cell::default())
    }

    fn record(&self, marker: &Self::Marker) -> Result<()> {
        let device = &mut *self.device.borrow_mut();
        let previous = device.latest(self.index);
        let mut frontier = std::mem::take(&mut device.next);
        frontier.join(device.up_to(previous));
        marker.set(Point { nth: previous.nth + 1, ..previous });
        frontier.add(marker.get());
        device.history[self.index].push(frontier);
        Ok(())
    }

    fn wait(&self, marker: &Self::Marker) -> Result<()> {
        let (device, point) = (&mut *self.device.borrow_mut(), marker.get());
        device.waits_made += 1;
        if device.waits_made != device.lost_wait {
            device.waits.push(point);
            device.next.join(&device.history[point.queue][point.nth]);
        }
        Ok(())
    }

    fn is_done(&self, marker: &Self::Marker) -> Result<bool> {
        let (device, point) = (&mut *self.device.borrow_mut(), marker.get());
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
}
