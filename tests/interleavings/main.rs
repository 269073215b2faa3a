//! The ordering core under `shuttle`, which switches threads at every lock and atomic.
//!
//! The core's own source files are compiled here, over stand-ins for the few things that they take
//! from the rest of the crate.

#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

mod device;

#[path = "../../src/order"]
#[allow(dead_code, reason = "the models use a part of the core")]
mod order {
    pub mod attachment;
    pub mod clock;
    pub mod holds;
    pub mod index;
    pub mod lanes;
    pub mod operation;
    pub mod pattern;
    pub mod pen;
    pub mod ranges;
    pub mod timeline;
    pub mod tracker;

    pub(crate) type Ledger<Q> = crate::sync::Mutex<tracker::Tracker<Q>>;
}

#[path = "../../src/hint.rs"]
mod hint;

mod sync {
    pub use shuttle::sync::{MutexGuard as HotGuard, atomic};

    pub struct Mutex<T>(shuttle::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(shuttle::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> HotGuard<'_, T> {
            self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
        }
    }
}

mod wait {
    pub struct Backoff;

    impl Backoff {
        pub fn new() -> Self {
            Self
        }

        pub fn pause(&mut self) {
            shuttle::thread::yield_now();
        }
    }
}

mod error {
    pub type Result<T, E = crate::Error> = std::result::Result<T, E>;
}

#[derive(Clone, Debug)]
struct Error;

use std::ops::Range;
use std::sync::Arc;

use device::{Device, Flaw, ModelQueue};
use order::Ledger;
use order::lanes::Role;
use order::operation::Access::{Read, Write};
use order::operation::*;
use order::pen::Pen;
use order::timeline::Ticket;
use order::tracker::Tracker;
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::thread::{scope, yield_now};
use shuttle::{Config, FailurePersistence, Runner};
use sync::Mutex;

const SCHEDULES: usize = 400;
const A: ResourceId = 0;
const B: ResourceId = 1;

type Lane = Mutex<Pen<ModelQueue>>;

/// Uses the core as streams, maps and releases do.
struct World {
    ledger: Ledger<ModelQueue>,
    device: Arc<Mutex<Device>>,
}

fn claim(resource: ResourceId, range: Range<usize>, access: Access) -> Claim {
    Claim { resource, range, pattern: None, access, tracking: Tracking::Ordered }
}

fn whole(resource: ResourceId, access: Access) -> Claim {
    claim(resource, 0..8, access)
}

fn wait_for(ticket: &Ticket<ModelQueue>) {
    while !ticket.poll().unwrap() {
        yield_now();
    }
}

impl World {
    fn new(flaw: Flaw) -> Self {
        let mut tracker = Tracker::new();
        assert_eq!([A, B], [(); 2].map(|()| tracker.add_resource(None)));
        Self { ledger: Mutex::new(tracker), device: Arc::new(Mutex::new(Device::new(flaw))) }
    }

    fn lane(&self) -> Lane {
        let queue = ModelQueue::new(&self.device);
        let pen = self.ledger.lock().open_lane(queue, Role::Independent);
        pen.timeline().queue.number_from(pen.timeline().published());
        Mutex::new(pen)
    }

    /// Tries until no hold is in the way. Gives the hold that the operation opened, if any.
    fn operate(&self, lane: &Lane, claims: &[Claim], holding: Holding) -> HoldId {
        let operation = Operation { claims, holding, ..Operation::default() };
        loop {
            let mut pen = lane.lock();
            let timeline = pen.timeline().clone();
            let mut decision = Decision::default();
            let submitted = pen.submit(&self.ledger, &operation, &mut decision, |decision| {
                timeline.queue.assert_waited_only_for(decision);
                if matches!(holding, Holding::No) {
                    timeline.queue.work(claims);
                }
                Ok(())
            });
            drop(pen);
            match submitted {
                Ok(_) => return decision.hold,
                Err(_) => yield_now(),
            }
        }
    }

    fn submit(&self, lane: &Lane, claims: &[Claim]) {
        self.operate(lane, claims, Holding::No);
    }

    /// The short way, as a launch takes it.
    fn launch(&self, lane: &Lane, claims: &[Claim]) {
        let mut pen = lane.lock();
        let timeline = pen.timeline().clone();
        let submitted = pen.submit_claims(self.ledger.lock(), claims, || {
            timeline.queue.work(claims);
            Ok(())
        });
        drop(pen);
        if submitted.is_none() {
            self.submit(lane, claims);
        }
    }

    fn scope(&self, lane: &Lane, claims: &[Claim]) {
        let hold = self.operate(lane, claims, Holding::Opens(Holder::Scope));
        let timeline = lane.lock().timeline().clone();
        timeline.queue.work(claims);
        self.operate(lane, claims, Holding::Closes(hold));
    }

    fn map(&self, claim: Claim, reserve: bool) {
        let hold = self.ledger.lock().new_hold();
        loop {
            let answer = self.ledger.lock().map(&claim, hold, reserve);
            match answer {
                Ok(HostAccess::Granted { .. }) => break,
                Ok(HostAccess::After(work)) => work.iter().for_each(wait_for),
                Err(_) => yield_now(),
            }
        }
        let mapping = self.device.lock().map(&claim);
        self.device.lock().unmap(mapping);
        self.ledger.lock().release_hold(hold, &[claim]);
    }

    /// What the monitor does.
    fn sweep(&self) {
        let busy = self.ledger.lock().busy_lanes();
        busy.iter().for_each(|ticket| ticket.timeline.refresh().unwrap());
    }

    fn close(&self, lane: Lane) {
        let last = lane.lock().timeline().latest();
        wait_for(&last);
        self.ledger.lock().close_lane(last.timeline.lane);
    }

    /// Waits for what the core says may still use the resource, and then reuses its memory.
    fn release(&self, resource: ResourceId) {
        let uses = self.ledger.lock().remove_resource(resource);
        uses.iter().for_each(wait_for);
        self.device.lock().map(&whole(resource, Write));
    }
}

/// Runs `model` under seeded schedules. Besides its assertions, a deadlock or livelock fails.
fn explore(flaw: Flaw, model: fn(&World)) {
    let run = move || {
        let world = World::new(flaw);
        model(&world);
        [A, B].into_iter().for_each(|resource| world.release(resource));
    };
    let mut config = Config::new();
    config.failure_persistence = FailurePersistence::Print;
    Runner::new(RandomScheduler::new_from_seed(1, SCHEDULES), config.clone()).run(run);
    Runner::new(PctScheduler::new_from_seed(1, 3, SCHEDULES), config).run(run);
}

fn together(threads: &[&(dyn Fn() + Sync)]) {
    scope(|scope| threads.iter().for_each(|thread| drop(scope.spawn(thread))));
}

fn opposite_orders(world: &World) {
    let (one, two) = (world.lane(), world.lane());
    let (ab, ba) = ([whole(A, Write), whole(B, Write)], [whole(B, Write), whole(A, Write)]);
    together(&[
        &|| (0..4).for_each(|_| world.submit(&one, &ab)),
        &|| (0..4).for_each(|_| world.launch(&two, &ba)),
        &|| (0..4).for_each(|_| world.sweep()),
    ]);
}

#[test]
fn buffers_taken_in_opposite_orders_are_ordered() {
    explore(Flaw::None, opposite_orders);
}

#[test]
fn a_failed_wait_or_marker_leaves_no_gap_in_the_order() {
    explore(Flaw::CallsFail, opposite_orders);
}

#[test]
#[should_panic = "is not ordered after"]
fn the_model_notices_a_wait_that_has_no_effect() {
    explore(Flaw::IgnoresWaits, opposite_orders);
}

#[test]
fn a_marker_is_not_reused_under_a_thread_that_is_about_to_wait_for_it() {
    explore(Flaw::None, |world| {
        let (writer, reader) = (world.lane(), world.lane());
        world.submit(&writer, &[whole(A, Write)]);
        let move_on = || {
            world.sweep();
            (0..4).for_each(|_| world.submit(&writer, &[]));
        };
        together(&[&move_on, &|| world.submit(&reader, &[whole(A, Read)])]);
    });
}

#[test]
fn threads_share_lanes_and_a_writer_waits_for_every_reader() {
    explore(Flaw::None, |world| {
        let lanes = [(); 3].map(|()| world.lane());
        let visit = |order: [usize; 3], claims: &[Claim]| {
            order.into_iter().for_each(|lane| world.submit(&lanes[lane], claims));
        };
        together(&[
            &|| visit([0, 1, 2], &[claim(A, 0..6, Read), whole(B, Write)]),
            &|| visit([2, 1, 0], &[claim(A, 2..8, Read)]),
            &|| visit([1, 2, 0], &[claim(A, 4..5, Write)]),
            &|| world.sweep(),
        ]);
    });
}

#[test]
fn maps_and_scopes_keep_conflicting_work_out() {
    explore(Flaw::None, |world| {
        let (one, two) = (world.lane(), world.lane());
        together(&[
            &|| [A, B, A].into_iter().for_each(|on| world.submit(&one, &[whole(on, Write)])),
            &|| [B, A].into_iter().for_each(|on| world.launch(&one, &[whole(on, Write)])),
            &|| world.scope(&two, &[whole(B, Write), whole(A, Read)]),
            &|| world.map(whole(A, Write), true),
            &|| [B, A].into_iter().for_each(|on| world.map(claim(on, 2..4, Read), false)),
        ]);
    });
}

#[test]
fn lanes_come_and_go_under_work_that_depends_on_them() {
    explore(Flaw::None, |world| {
        let short_lives = || {
            for _ in 0..2 {
                let lane = world.lane();
                world.submit(&lane, &[whole(A, Write)]);
                world.launch(&lane, &[whole(A, Write)]);
                world.close(lane);
            }
        };
        together(&[&short_lives, &short_lives, &|| world.map(whole(A, Read), true)]);
    });
}
