//! The tracker and the submitter under `shuttle`, which switches threads at every lock and atomic.

mod device;

/// What the crate uses in the place of real locks and atomics, in its unit tests.
pub(crate) mod sync {
    pub use shuttle::sync::atomic::AtomicU64;

    pub struct Mutex<T>(shuttle::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(shuttle::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> shuttle::sync::MutexGuard<'_, T> {
            self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
        }
    }
}

use std::sync::Arc;

use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::thread::{scope, yield_now};
use shuttle::{Config, FailurePersistence, Runner};

use self::device::{Flaw, ModelDevice, ModelStream};
use self::sync::Mutex;
use crate::Access::{Read, Write};
use crate::*;

const SCHEDULES: usize = 400;
const A: ResourceId = 0;
const B: ResourceId = 1;

type LockedStream = Mutex<Submitter<ModelStream>>;

/// Uses the crate as streams, maps and releases do.
struct World {
    tracker: SharedTracker<ModelStream>,
    device: Arc<Mutex<ModelDevice>>,
}

fn whole(resource: ResourceId, access: Access) -> Claim {
    Claim::new(resource, 0..8, access)
}

fn wait_for(fence: &Fence<ModelStream>) {
    while !fence.poll().unwrap() {
        yield_now();
    }
}

impl World {
    fn new(flaw: Flaw) -> Self {
        let mut tracker = Tracker::new();
        assert_eq!([A, B], [(); 2].map(|()| tracker.add_resource(None)));
        Self { tracker: Mutex::new(tracker), device: Arc::new(Mutex::new(ModelDevice::new(flaw))) }
    }

    fn stream(&self) -> LockedStream {
        let queue = ModelStream::new(&self.device);
        let submitter = self.tracker.lock().open_stream(queue);
        submitter.progress().backend.number_from(submitter.progress().published());
        Mutex::new(submitter)
    }

    /// Tries until no hold is in the way. Gives the hold that the operation opened, if any.
    fn operate(&self, stream: &LockedStream, claims: &[Claim], holding: Holding) -> HoldId {
        let operation = Operation { holding, ..Operation::new(claims) };
        loop {
            let mut submitter = stream.lock();
            let progress = submitter.progress().clone();
            let mut hold = 0;
            let submitted = submitter.submit(&self.tracker, &operation, |decision| {
                hold = decision.hold;
                progress.backend.assert_waited_only_for(decision);
                if matches!(holding, Holding::No) {
                    progress.backend.work(claims);
                }
                Ok(())
            });
            drop(submitter);
            match submitted {
                Err(SubmitError::Refused(_)) => yield_now(),
                _ => return hold,
            }
        }
    }

    fn submit(&self, stream: &LockedStream, claims: &[Claim]) {
        self.operate(stream, claims, Holding::No);
    }

    fn scope(&self, stream: &LockedStream, claims: &[Claim]) {
        let hold = self.operate(stream, claims, Holding::Opens(Holder::Scope));
        let progress = stream.lock().progress().clone();
        progress.backend.work(claims);
        self.operate(stream, claims, Holding::Closes(hold));
    }

    fn map(&self, claim: Claim, reserve: bool) {
        let hold = self.tracker.lock().new_hold();
        loop {
            let answer = self.tracker.lock().map(&claim, hold, reserve);
            match answer {
                Ok(HostAccess::Granted { .. }) => break,
                Ok(HostAccess::After(work)) => work.iter().for_each(wait_for),
                Err(_) => yield_now(),
            }
        }
        let mapping = self.device.lock().map(&claim);
        self.device.lock().unmap(mapping);
        self.tracker.lock().release_hold(hold, &[claim]);
    }

    /// What the monitor does.
    fn poll_all(&self) {
        let busy = self.tracker.lock().busy_streams();
        busy.iter().for_each(|fence| fence.progress.refresh().unwrap());
    }

    fn close(&self, stream: LockedStream) {
        let last = stream.lock().progress().latest();
        wait_for(&last);
        self.tracker.lock().close_stream(last.progress.stream);
    }

    /// Waits for what the tracker says may still use the resource, and then reuses its memory.
    fn release(&self, resource: ResourceId) {
        let uses = self.tracker.lock().remove_resource(resource);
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
    let (one, two) = (world.stream(), world.stream());
    let (ab, ba) = ([whole(A, Write), whole(B, Write)], [whole(B, Write), whole(A, Write)]);
    together(&[
        &|| (0..4).for_each(|_| world.submit(&one, &ab)),
        &|| (0..4).for_each(|_| world.submit(&two, &ba)),
        &|| (0..4).for_each(|_| world.poll_all()),
    ]);
}

#[test]
fn buffers_taken_in_opposite_orders_are_ordered() {
    explore(Flaw::None, opposite_orders);
}

#[test]
fn a_failed_wait_or_event_leaves_no_gap_in_the_order() {
    explore(Flaw::CallsFail, opposite_orders);
}

#[test]
#[should_panic = "is not ordered after"]
fn the_model_notices_a_wait_that_has_no_effect() {
    explore(Flaw::IgnoresWaits, opposite_orders);
}

#[test]
fn an_event_is_not_reused_under_a_thread_that_is_about_to_wait_for_it() {
    explore(Flaw::None, |world| {
        let (writer, reader) = (world.stream(), world.stream());
        world.submit(&writer, &[whole(A, Write)]);
        let move_on = || {
            world.poll_all();
            (0..4).for_each(|_| world.submit(&writer, &[]));
        };
        together(&[&move_on, &|| world.submit(&reader, &[whole(A, Read)])]);
    });
}

#[test]
fn threads_share_streams_and_a_writer_waits_for_every_reader() {
    explore(Flaw::None, |world| {
        let streams = [(); 3].map(|()| world.stream());
        let visit = |order: [usize; 3], claims: &[Claim]| {
            order.into_iter().for_each(|stream| world.submit(&streams[stream], claims));
        };
        together(&[
            &|| visit([0, 1, 2], &[Claim::new(A, 0..6, Read), whole(B, Write)]),
            &|| visit([2, 1, 0], &[Claim::new(A, 2..8, Read)]),
            &|| visit([1, 2, 0], &[Claim::new(A, 4..5, Write)]),
            &|| world.poll_all(),
        ]);
    });
}

#[test]
fn maps_and_scopes_keep_conflicting_work_out() {
    explore(Flaw::None, |world| {
        let (one, two) = (world.stream(), world.stream());
        together(&[
            &|| [A, B, A].into_iter().for_each(|on| world.submit(&one, &[whole(on, Write)])),
            &|| [B, A].into_iter().for_each(|on| world.submit(&one, &[whole(on, Write)])),
            &|| world.scope(&two, &[whole(B, Write), whole(A, Read)]),
            &|| world.map(whole(A, Write), true),
            &|| [B, A].into_iter().for_each(|on| world.map(Claim::new(on, 2..4, Read), false)),
        ]);
    });
}

#[test]
fn streams_come_and_go_under_work_that_depends_on_them() {
    explore(Flaw::None, |world| {
        let short_lives = || {
            for _ in 0..2 {
                let stream = world.stream();
                world.submit(&stream, &[whole(A, Write)]);
                world.submit(&stream, &[whole(A, Write)]);
                world.close(stream);
            }
        };
        together(&[&short_lives, &short_lives, &|| world.map(whole(A, Read), true)]);
    });
}
