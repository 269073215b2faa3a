//! Functions that a stream runs on the host, in order with its other work.

use std::ffi::c_void;

use slab::Slab;
use smallvec::smallvec;

use super::{Stream, Work};
use crate::background::monitor;
use crate::call::Call;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Use;
use crate::sync::Mutex;
use crate::thread::{Guest, run_guest};

type Function = Box<dyn FnOnce(Result<()>) + Send>;

/// The driver and the monitor race for each function, and whoever takes it calls it. The driver
/// gets a key and not a pointer, as nothing tells when it has given up after a fault.
static WAITING: Mutex<Slab<Option<Function>>> = Mutex::new(Slab::new());

extern "C" fn trampoline(key: *mut c_void) {
    let function = WAITING.lock().get_mut(key.addr()).and_then(Option::take);
    if let Some(function) = function {
        run_guest(Guest::HostFunction, || function(Ok(())));
    }
}

impl Stream {
    /// Has the stream call `function` after the work queued so far and all that conflicts with
    /// `uses`, and wait for it. Does not block.
    ///
    /// If this returns `Ok`, the function is called exactly once: with the failure, if the context
    /// faults first. It must not call CUDA or curail, nor wait for GPU work, and it may hold up
    /// other streams' functions. A callback of [`Event::on_complete`](crate::Event::on_complete)
    /// holds up no stream and may call both, though it may not wait either.
    ///
    /// It reaches the buffers in `uses` through [`host_pointer`](crate::Buffer::host_pointer).
    #[track_caller]
    pub fn host_function(
        &self,
        uses: &[Use<'_>],
        function: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Result<()> {
        self.call(Call::new("queue a host function"), |call| {
            monitor::start()?;
            let key = WAITING.lock().insert(Some(Box::new(function)));
            let request = (call.to(Work::HostFunction).using(uses))
                .uncapturable("a host function runs once, and a graph may be replayed");
            let mut queued = false;
            let submitted = self.submit_for_ticket(request, |on| {
                let key = std::ptr::without_provenance_mut(key);
                // SAFETY: the stream is live, and the trampoline takes any key.
                let result = unsafe { on.gpu.cuLaunchHostFunc(on.stream, Some(trampoline), key) };
                on.gpu.check(result)?;
                queued = true;
                Ok(())
            });
            match submitted {
                Ok(ticket) => {
                    monitor::after(smallvec![ticket], move |outcome| finish(key, outcome))
                }
                Err(error) if queued => {
                    monitor::after(smallvec![], move |_| finish(key, Err(error)));
                }
                Err(error) => {
                    let unused = WAITING.lock().remove(key);
                    drop(unused);
                    return Err(error);
                }
            }
            Ok(())
        })
    }
}

fn finish(key: usize, outcome: Result<()>) {
    // After a failure the slot stays taken, so that a late call by the driver finds nothing.
    let function = match outcome {
        Ok(()) => WAITING.lock().remove(key),
        Err(_) => WAITING.lock()[key].take(),
    };
    if let Some(function) = function {
        let skipped = || Error::new(ErrorKind::Driver, "the driver passed over the function");
        let failure = outcome.err().unwrap_or_else(skipped).during("run the host function");
        run_guest(Guest::HostFunction, || function(Err(failure)));
    }
}
