//! Every driver call of the whole API, made to fail in turn on the simulator.

use crate::guest::tour::{STOPS, Tour};
use crate::guest::*;
use curail::sys::*;
use curail::{Context, Device, Result};
use curail_testing::sim::{self, on_simulator};
use curail_testing::*;

const COUNTED: [&str; 7] =
    ["contexts", "streams", "events", "allocations", "pools", "modules", "graphs"];

/// A host program. It keeps the primary context active, as its end would hide every leak.
struct Host {
    thread: ThreadState,
    alive: [(&'static str, u64); 7],
    code: CUresult,
}

impl Host {
    fn new(code: CUresult) -> Self {
        let _: CUcontext = made!(cuDevicePrimaryCtxRetain(0));
        foreign_context();
        Self { thread: ThreadState::now(), alive: Self::alive(), code }
    }

    fn alive() -> [(&'static str, u64); 7] {
        COUNTED.map(|what| (what, sim::count(what, -1)))
    }

    /// Runs `calls` with the `nth` driver call failing. Says whether there were that many.
    fn failing(&self, nth: u64, calls: impl FnOnce() -> Result<()>) -> bool {
        sim::fail(None, nth, self.code);
        let result = calls();
        let failed = sim::failed();
        sim::fail(None, 0, self.code);
        assert_eq!(ThreadState::now(), self.thread);
        if let Err(error) = result {
            assert!(failed, "{error}");
            assert_eq!(error.driver_code(), Some(self.code), "the cause is lost in: {error}");
        }
        failed
    }

    /// Runs `attempt` with 1, 2, 3 and so on, for as long as it finds a call to fail.
    fn in_turn(&self, name: &str, attempt: impl Fn(u64) -> bool) {
        // The number of polls varies, so one short run does not show that the end is reached.
        let mut short_runs = 0;
        for nth in 1.. {
            let _on_panic = Whereabouts(name, nth);
            let failed = attempt(nth);
            eventually("nothing is left", || Self::alive() == self.alive);
            short_runs += u64::from(!failed);
            if short_runs == 8 {
                return assert!(nth > short_runs + 5, "hardly a call was made");
            }
        }
    }

    fn assert_holds_the_last_reference(self) {
        raw!(cuDevicePrimaryCtxRelease(0));
        let is_active = || Device::get(0).unwrap().primary_state().unwrap().active;
        eventually("the primary context ends", || !is_active());
    }
}

struct Whereabouts<'a>(&'a str, u64);

impl Drop for Whereabouts<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("in {}, with call {} failing; alive: {:?}", self.0, self.1, Host::alive());
        }
    }
}

fn every_call_fails_in_turn(code: CUresult) {
    let host = Host::new(code);
    for (name, stop) in STOPS {
        host.in_turn(name, |nth| {
            let context = Context::primary(0).unwrap();
            let tour = Tour::new(&context).unwrap();
            let failed = host.failing(nth, || stop(&tour));
            stop(&tour).expect("the library is usable afterwards");
            drop(tour);
            context.close(PATIENCE).unwrap();
            failed
        });
    }
    host.assert_holds_the_last_reference();
}

#[test]
fn any_call_may_fail_on_a_discrete_gpu() {
    on_simulator("discrete", || every_call_fails_in_turn(CUDA_ERROR_UNKNOWN));
}

#[test]
fn any_call_may_run_out_of_memory_on_a_jetson_nano() {
    on_simulator("jetson-nano", || every_call_fails_in_turn(CUDA_ERROR_OUT_OF_MEMORY));
}

#[test]
fn any_call_may_fail_while_a_context_opens_or_closes() {
    for profile in ["discrete", "jetson-nano"] {
        on_simulator(profile, || {
            let host = Host::new(CUDA_ERROR_UNKNOWN);
            let theirs = current();
            let ways: [(&str, &dyn Fn() -> Result<Context>); 3] = [
                ("primary", &|| Context::primary(0)),
                ("separate", &|| Context::separate(0, 0)),
                // SAFETY: the context is never destroyed.
                ("borrowed", &|| unsafe { Context::borrow(theirs) }),
            ];
            for (name, open) in ways {
                host.in_turn(&format!("opening a {name} context"), |nth| {
                    let mut context = None;
                    let failed = host.failing(nth, || Tour::new(context.insert(open()?)).map(drop));
                    context.map_or(Ok(()), |context| context.close(PATIENCE)).unwrap();
                    failed
                });
                host.in_turn(&format!("closing a {name} context"), |nth| {
                    let context = open().unwrap();
                    Tour::new(&context).unwrap().chain().unwrap();
                    host.failing(nth, || context.close(PATIENCE))
                });
            }
            host.assert_holds_the_last_reference();
        });
    }
}
