//! Asking whether a stream is idle, and waiting until it is.
//!
//! Querying an event never blocks. Querying a stream does, while another thread is stuck in a
//! launch on it, and so does recording an event while anyone frees memory. So a wait with a timeout
//! keeps to the markers that are there, and turns to the stream only for work that has none.

use std::sync::atomic::Ordering::Relaxed;

use super::{LEDGER, Stream, Ticket, Turn, observe, raw};
use crate::background::stall::Stall;
use crate::call::Call;
use crate::error::{Error, ErrorKind, Result};
use crate::order::Role;
use crate::wait::{Backoff, Wait};
use crate::{check, trace};

impl Stream {
    /// Whether the stream is idle. Does not block.
    pub fn query(&self) -> Result<bool> {
        self.call(Call::new("query the stream"), |_| {
            let last = self.lane.timeline.latest();
            let idle = self.is_idle(&last, false)?;
            if idle {
                observe(last.stamp());
            }
            Ok(idle)
        })
    }

    /// Blocks until all that is queued so far, by anyone, is done, for as long as `wait` allows.
    #[track_caller]
    pub fn synchronize(&self, wait: impl Into<Wait>) -> Result<()> {
        self.call(Call::new("wait for the stream"), |call| {
            let (wait, mut last) = (wait.into(), self.lane.timeline.latest());
            let _span = trace::host(trace::Activity::Wait, call);
            let is_flushed = self.flush_printf_before(&last);
            if !self.is_idle(&last, false)? {
                let mut waiter = wait.start();
                waiter.time_left()?;
                // Polling the stream itself would also wait for work queued from now on.
                let mut request = self.lane.is_exposed().then(|| self.lane.request_marker());
                waiter.until(|| {
                    if let Some(marker) = request.and_then(|request| self.lane.marker_for(request))
                    {
                        (last, request) = (marker, None);
                    }
                    match request {
                        None => last.poll(),
                        Some(_) => self.is_idle(&last, wait.is_endless() || last.poll()?),
                    }
                })?;
            }
            observe(last.stamp());
            if !is_flushed {
                self.core().flush_printf();
            }
            Ok(())
        })
    }

    /// If nothing but one copy is left of the work up to `last`, every kernel before it has printed
    /// what it will. This then writes that out while the copy runs, and says that it has.
    pub(crate) fn flush_printf_before(&self, last: &Ticket) -> bool {
        let is_only_a_copy = self.lane.last_lone_copy.load(Relaxed) == last.seq
            && last.timeline.finished() + 1 >= last.seq
            && !self.lane.is_exposed()
            && self.lane.role == Role::Independent;
        is_only_a_copy.then(|| self.core().flush_printf()).is_some()
    }

    /// Waits for work on the caller's own memory. It returns only when the work can no longer touch
    /// that memory, however often the driver fails to say so.
    pub(crate) fn wait_until_over(&self, call: Call, work: &Ticket) -> Result<()> {
        let _span = trace::host(trace::Activity::Wait, call);
        let mut backoff = Backoff::new();
        loop {
            match work.poll() {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(error) if matches!(error.kind(), ErrorKind::Fatal | ErrorKind::ContextLost) => {
                    return Err(error);
                }
                // The work may have been left without a marker. An idle stream, or the marker of
                // later work, then shows that it is over.
                Err(_) => {
                    drop(self.is_idle(&work.timeline.ticket(0), false));
                    drop(work.timeline.refresh());
                }
            }
            backoff.pause();
        }
    }

    /// Whether nothing is left of the work up to `last`, nor of anyone else's. If there may be, and
    /// the caller wants to `mark` it, this serves the requests for a marker when it can.
    fn is_idle(&self, last: &Ticket, mark: bool) -> Result<bool> {
        self.lane.check_thread()?;
        let gpu = self.core().enter()?;
        let stream = self.queue().handle.0;
        let _not_capturing = self.lane.not_capturing.lock();
        if raw::is_capturing(gpu.core, stream)? {
            let detail = "the stream is being captured, so its work does not run; end the capture";
            return Err(Error::new(ErrorKind::Capture, detail));
        }
        let was_finished = last.is_finished();
        let is_finished = last.poll()?;
        if !self.lane.is_exposed() && !was_finished || !is_finished && !mark {
            return Ok(is_finished);
        }
        // A thread that has the turn is queuing work, and if that blocks, so would a query.
        let Some(mut turn) = self.lane.turn.try_lock() else { return Ok(!self.lane.is_exposed()) };
        // The legacy stream is idle only when the blocking streams are.
        let others = match self.lane.role {
            role @ Role::Legacy(_) if check::is_on() => LEDGER.lock().awaited_by(role),
            _ => Vec::new(),
        };
        // SAFETY: the stream is live and not capturing.
        let query = || gpu.is_ready(unsafe { gpu.cuStreamQuery(stream) });
        let idle = is_finished && self.lane.query(&mut turn, query)?;
        if idle {
            others.into_iter().for_each(observe);
        } else if mark && self.lane.is_marker_wanted(&turn) && !Stall::holds_up(gpu.core) {
            let Turn { pen, marked, .. } = &mut *turn;
            self.lane.mark_for_waiters(pen, marked)?;
        }
        Ok(idle)
    }
}
