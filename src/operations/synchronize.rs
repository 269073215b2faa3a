//! Asking whether a stream or a context is idle, and waiting until it is.
//!
//! Querying an event never blocks. Querying a stream does, while another thread is stuck in a
//! launch on it, and so does recording an event while anyone frees memory. So a wait with a timeout
//! polls the events that are there, and asks the stream only about work that has none.

use std::sync::atomic::Ordering::Relaxed;

use curail_analysis::StreamKind;
use smallvec::SmallVec;

use super::all_work::capture_is_open;
use super::capture::is_any_open_in;
use crate::base::call::Call;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::wait::{Backoff, Wait};
use crate::diagnostics::check;
use crate::diagnostics::trace::timing;
use crate::diagnostics::trace::timing::HostActivity;
use crate::objects::context::Context;
use crate::objects::stream::Stream;
use crate::schedule::backend::{Fence, busy_on};
use crate::schedule::outstanding::EarlierItems;
use crate::schedule::stall::{Stall, wait_until_clear};

impl Stream {
    /// Whether the stream is idle. Does not block.
    pub fn query(&self) -> Result<bool> {
        self.call(Call::new("query the stream"), |_| {
            let last = self.state.progress.latest();
            let elsewhere = WorkElsewhere::of(self);
            let idle = self.is_idle(&last, false)?;
            if idle {
                check::observe(&last);
            }
            // Under WDDM a query also starts batched work, so every member gets one.
            Ok(idle & elsewhere.is_over()? & elsewhere.scope.map_or(Ok(true), Self::query)?)
        })
    }

    /// Blocks until all work queued on the stream so far has finished, for as long as `wait`
    /// allows. That includes other libraries' work, and the downloads of
    /// [`download_later`](Self::download_later).
    #[track_caller]
    pub fn synchronize(&self, wait: impl Into<Wait>) -> Result<()> {
        self.call(Call::new("wait for the stream"), |call| {
            let (wait, mut last) = (wait.into(), self.state.progress.latest());
            let _span = timing::host_span(HostActivity::Wait, call);
            if self.set.is_some() {
                // Under WDDM, this member's batched work must not lie while the others are waited for.
                last.poll()?;
            }
            let wait = WorkElsewhere::of(self).wait(wait)?;
            let is_flushed = self.flush_printf_before(&last);
            if !self.is_idle(&last, false)? {
                let mut waiter = wait.start();
                waiter.time_left()?;
                let requests = &self.state.fence_requests;
                // Polling the stream itself would also wait for work queued from now on.
                let mut request = self.state.is_exposed().then(|| requests.add());
                waiter.until(|| {
                    if let Some(seq) = request.and_then(|request| requests.answer_to(request)) {
                        (last.seq, request) = (seq, None);
                    }
                    match request {
                        None => last.poll(),
                        Some(_) => self.is_idle(&last, wait.is_endless() || last.poll()?),
                    }
                })?;
            }
            check::observe(&last);
            if !is_flushed {
                self.core().flush_printf();
            }
            Ok(())
        })
    }

    /// If nothing but one copy is left of the work up to `last`, every kernel before it has printed
    /// what it will. This then writes that out while the copy runs, and says that it has.
    pub(crate) fn flush_printf_before(&self, last: &Fence) -> bool {
        let is_only_a_copy = self.state.last_lone_copy.load(Relaxed) == last.seq
            && last.progress.finished() + 1 >= last.seq
            && !self.state.is_exposed()
            && self.backend().kind == StreamKind::NonBlocking;
        is_only_a_copy.then(|| self.core().flush_printf()).is_some()
    }

    /// Waits for work on the caller's own memory. It returns only when the work can no longer touch
    /// that memory, however often the driver fails to say so.
    pub(crate) fn wait_until_over(&self, call: Call, work: &Fence) -> Result<()> {
        let _span = timing::host_span(HostActivity::Wait, call);
        let mut backoff = Backoff::new();
        loop {
            match work.poll() {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(error) if matches!(error.kind(), ErrorKind::Fatal | ErrorKind::ContextLost) => {
                    return Err(error);
                }
                // The work may have been left without its event. An idle stream, or the event of
                // later work, then shows that it is over.
                Err(_) => {
                    drop(self.is_idle(&work.progress.fence(0), false));
                    drop(work.progress.refresh());
                }
            }
            backoff.pause();
        }
    }

    /// Whether the work up to `last` is over, and all that others have queued on the raw stream. If
    /// it may not be, and the caller lets this `record`, it serves the requests for a fence.
    fn is_idle(&self, last: &Fence, record: bool) -> Result<bool> {
        self.state.check_thread()?;
        let gpu = self.core().enter()?;
        let stream = self.backend().handle.0;
        let not_capturing = self.state.not_capturing.lock();
        if self.is_capturing(&gpu)? {
            let detail = "the stream is being captured, so its work does not run; end the capture";
            return Err(Error::new(ErrorKind::Capture, detail));
        }
        let was_finished = last.is_finished();
        let is_finished = last.poll()?;
        if !self.state.is_exposed() && !was_finished || !is_finished && !record {
            return Ok(is_finished);
        }
        // A thread that has the submit lock is queuing work, and if that blocks, so would a query.
        let Some(mut state) = self.state.submit.try_lock() else {
            return Ok(!self.state.is_exposed());
        };
        // No capture can begin now, and what follows may block.
        drop(not_capturing);
        let (requests, progress) = (&self.state.fence_requests, &self.state.progress);
        let count = requests.count();
        // The legacy stream is idle only when the blocking streams are.
        let implied = (self.backend().kind == StreamKind::Legacy).then(|| {
            check::PROCESS.with(|check| check.implied(StreamKind::Legacy, gpu.core.serial()))
        });
        // SAFETY: the stream is live and not capturing.
        let idle = is_finished && gpu.is_ready(unsafe { gpu.cuStreamQuery(stream) })?;
        if idle {
            progress.finish(progress.published());
            requests.answer(&mut state, count, progress.published());
            for op in implied.flatten().into_iter().flatten() {
                check::PROCESS.with(|check| check.observe(op));
            }
        } else if record && count > state.served && !Stall::holds_up(gpu.core) {
            self.serve_fence_requests(&mut state)?;
        }
        Ok(idle)
    }
}

/// The part of a stream's work so far that is not on its own CUDA stream.
struct WorkElsewhere<'a> {
    /// The last operation of each other member, if it is an out-of-order stream.
    ends: SmallVec<[Fence; 10]>,
    /// The member of this thread's open scope, whose raw work has no fence yet.
    scope: Option<&'a Stream>,
    downloads: Option<EarlierItems>,
}

impl<'a> WorkElsewhere<'a> {
    fn of(stream: &'a Stream) -> Self {
        let ends =
            stream.members()[1..].iter().map(|member| member.state.progress.latest()).collect();
        let scope = stream.set.as_ref().and_then(|set| Some(&set.members[set.scope_member()?]));
        Self { ends, scope, downloads: stream.state.downloads.so_far() }
    }

    /// This leaves out the scope.
    fn is_over(&self) -> Result<bool> {
        let mut are_over = true;
        for end in &self.ends {
            are_over &= end.poll()?;
        }
        if !are_over {
            return Ok(false);
        }
        self.ends.iter().for_each(check::observe);
        self.downloads.as_ref().map_or(Ok(true), EarlierItems::are_over)
    }

    /// Returns what is left of `wait`.
    fn wait(self, wait: Wait) -> Result<Wait> {
        if self.ends.is_empty() && self.downloads.is_none() {
            return Ok(wait);
        }
        let mut waiter = wait.start();
        waiter.until(|| self.is_over())?;
        self.scope.map_or(Ok(()), |member| member.synchronize(waiter.rest()))?;
        Ok(waiter.rest())
    }
}

impl Context {
    /// Blocks until all work queued in the context so far has finished, including other libraries'
    /// work, for as long as `wait` allows.
    ///
    /// Before CUDA 12.5, the timeout applies only to work that curail knows of, and the wait for
    /// other work has no limit. On those drivers, a capture that begins during that wait blocks
    /// until the wait ends.
    ///
    /// Like `cudaDeviceSynchronize`, this call invalidates a stream capture in the context, unless
    /// curail can see that capture. Waiting for a stream or a buffer instead leaves every capture
    /// valid, and lets the other work go on.
    ///
    /// # Errors
    /// Returns [`ErrorKind::Capture`] if curail can see an open capture in the context. That capture
    /// stays valid. curail sees the captures of its own streams, of [borrowed](Stream::borrow)
    /// streams, and of streams that were created without `cudaStreamNonBlocking`.
    #[track_caller]
    pub fn synchronize(&self, wait: impl Into<Wait>) -> Result<()> {
        let core = self.core();
        Call::new("wait for the context").on(&core.label, |call| {
            let (mut waiter, _span) =
                (wait.into().start(), timing::host_span(HostActivity::Wait, call));
            if is_any_open_in(core) {
                return Err(capture_is_open());
            }
            let _gpu = core.enter()?;
            let checked = check::PROCESS.with(|check| check.unobserved(|of| of == core.serial()));
            let downloads = self.downloads().so_far();
            let known = busy_on(|other| other.raw == core.raw || other.parent == core.raw);
            known.iter().try_for_each(|fence| waiter.until(|| fence.poll()))?;
            downloads.iter().try_for_each(|downloads| waiter.until(|| downloads.are_over()))?;

            // What is left is the work that only the driver knows of.
            wait_until_clear(core, &mut waiter)?;
            if let Some(event) = self.record_all_work()? {
                waiter.until(|| event.is_done())?;
                core.flush_printf();
            }
            for op in checked.into_iter().flatten() {
                check::PROCESS.with(|check| check.observe(op));
            }
            Ok(())
        })
    }

    /// Asks the driver whether the context still works. Never waits for GPU work.
    ///
    /// # Errors
    /// Returns [`ErrorKind::Fatal`] after a fault, and the error describes the first fault. Returns
    /// [`ErrorKind::ContextLost`] after a reset.
    pub fn check_health(&self) -> Result<()> {
        Call::new("use the context")
            .on(&self.core().label, |_| self.attach_stream()?.query().map(drop))
    }
}
