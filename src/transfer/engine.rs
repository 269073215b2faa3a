//! Moves a plan's chunks through staging, with the CPU's copies and the GPU's overlapped.

use std::ops::Deref;
use std::time::{Duration, Instant};

use super::staging::Lease;
use super::workers::{self, Counter, Job};
use crate::call::Call;
use crate::error::{ErrorKind, Result};
use crate::memory::Use;
use crate::order::Holder;
use crate::stream::{Request, Stream, Target, Ticket, Work, observe};
use crate::wait::Backoff;
use crate::{thread, trace};

/// The chunks that one transfer has under way, which also bounds its share of staging.
const WINDOW: usize = 8;
/// The chunks being filled at once: enough that no worker idles while a copy is queued.
const FILLING: usize = 3;
/// A transfer that could move, and has had no staging for this long, does without.
const STARVED_AFTER: Duration = Duration::from_millis(5);
const SMALLEST_CHUNK: usize = 128 << 10;
pub(super) const LARGEST_CHUNK: usize = 4 << 20;

const PAGEABLE: &str =
    "a replay could not read or write ordinary memory again; copy a pinned buffer instead";

/// The size of chunk for a transfer. Small chunks overlap sooner, and large ones cost less each.
pub(super) fn chunk_size(total: usize) -> usize {
    (total / WINDOW).next_power_of_two().clamp(SMALLEST_CHUNK, LARGEST_CHUNK)
}

/// A transfer, cut into chunks. Whoever makes a plan vouches for the memory that it names.
pub(super) trait Plan {
    fn chunks(&self) -> usize;
    fn staging_size(&self, chunk: usize) -> usize;
    fn work(&self, chunk: usize) -> Work<'static>;
    /// Has the CPU fetch the ordinary memory of a short download, while it waits for the GPU.
    fn prefetch(&self) {}
    /// Has the CPU copy the chunk into `lease`, or out of it.
    ///
    /// # Safety
    /// The lease must be the chunk's, and outlive the job's work.
    unsafe fn post(&self, chunk: usize, lease: &Lease, job: &Job);
    /// Has the GPU copy the chunk out of `lease`, or into it.
    ///
    /// # Safety
    /// The lease must be the chunk's, and not be reused before that work is over.
    unsafe fn enqueue(&self, chunk: usize, lease: &Lease, on: &Target) -> Result<()>;
}

struct Stage<'a> {
    // Dropped first, which waits for the workers to let go of the lease.
    job: Job<'a>,
    lease: Option<Lease<'a>>,
    /// The GPU's work on the stage's last chunk.
    ticket: Option<Ticket>,
}

pub(super) struct Transfer<'a, P> {
    pub(super) stream: &'a Stream,
    pub(super) call: Call,
    pub(super) plan: &'a P,
}

impl<'a, P: Plan> Transfer<'a, P> {
    /// Returns once the source has been read and every chunk is queued. `declare` gives the uses.
    pub(super) fn upload<'u, U: Deref<Target = [Use<'u>]>>(
        &self,
        declare: impl FnOnce() -> Result<U>,
    ) -> Result<()> {
        let _span = trace::host(trace::Activity::Stage, self.call);
        let staging = self.stream.context().staging();
        let lease = match self.lease_alone()? {
            // The driver's own upload does not wait for the stream either, if it is small.
            None if self.plan.chunks() == 1 && staging.is_refused() => {
                staging.lease_pageable(self.plan.staging_size(0))?
            }
            None => return self.upload_chunks(&declare()?),
            Some(lease) => lease,
        };
        let counter = Counter::default();
        let mut stage = Stage::new(&counter, Some(lease));
        self.post(0, &stage);
        // The uses and their ordering are worked out while the workers fill the chunk.
        let uses = declare()?;
        if self.enqueue_alone(&mut stage, &uses)? {
            return Ok(());
        }
        drop(stage);
        self.upload_chunks(&uses)
    }

    fn upload_chunks(&self, uses: &[Use]) -> Result<()> {
        let total = self.plan.chunks();
        let (open, start) = self.stream.open(self.request(Work::Order, uses), Holder::Transfer)?;
        let counters: [Counter; WINDOW] = Default::default();
        let mut stages = counters.each_ref().map(|counter| Stage::new(counter, None));
        let (mut filling, mut queued, mut starved) = (0, 0, false);
        let (mut backoff, mut idle_since) = (Backoff::new(), None);
        while queued < total {
            if queued < filling && stages[queued % WINDOW].job.is_done() {
                let stage = &mut stages[queued % WINDOW];
                self.enqueue(queued, stage, &[])?;
                // Staging takes it back once it is sent: with little of it, a later chunk needs it.
                stage.lease = None;
                queued += 1;
            } else if filling < total.min(queued + FILLING)
                && self.refill(filling, &mut stages[filling % WINDOW], &start, starved)?
            {
                self.post(filling, &stages[filling % WINDOW]);
                filling += 1;
            } else {
                starved |= filling == queued && is_starved(&stages, &start, &mut idle_since);
                workers::help_or_pause(&mut backoff);
                continue;
            }
            (backoff, idle_since) = (Backoff::new(), None);
        }
        open.close().map(drop)
    }

    /// Returns once the bytes have landed.
    pub(super) fn download(&self, uses: &[Use]) -> Result<()> {
        thread::refuse_waiting_in_callback()?;
        if let Some(lease) = self.lease_alone()? {
            let counter = Counter::default();
            let mut stage = Stage::new(&counter, Some(lease));
            if self.enqueue_alone(&mut stage, uses)? {
                self.plan.prefetch();
                let mut is_flushed = false;
                if let Some(ticket) = &stage.ticket {
                    is_flushed = self.stream.flush_printf_before(ticket);
                    self.stream.wait_until_over(self.call, ticket)?;
                    observe(ticket.stamp());
                }
                self.post(0, &stage);
                if !is_flushed {
                    self.stream.core().flush_printf();
                }
                stage.job.finish();
                return Ok(());
            }
        }
        self.download_chunks(uses)
    }

    fn download_chunks(&self, uses: &[Use]) -> Result<()> {
        let total = self.plan.chunks();
        let (open, start) = self.stream.open(self.request(Work::Order, uses), Holder::Transfer)?;
        let _span = trace::host(trace::Activity::Wait, self.call);
        let (mut open, mut end) = (Some(open), None);
        let counters: [Counter; WINDOW] = Default::default();
        let mut stages = counters.each_ref().map(|counter| Stage::new(counter, None));
        let (mut queued, mut landed, mut starved) = (0, 0, false);
        let (mut backoff, mut idle_since) = (Backoff::new(), None);
        while landed < total {
            let has_room =
                queued < total.min(landed + WINDOW) && stages[queued % WINDOW].job.is_done();
            if landed < queued && stages[landed % WINDOW].is_gpu_done()? {
                self.post(landed, &stages[landed % WINDOW]);
                landed += 1;
            } else if has_room
                && self.refill(queued, &mut stages[queued % WINDOW], &start, starved)?
            {
                self.enqueue(queued, &mut stages[queued % WINDOW], &[])?;
                queued += 1;
                if let Some(open) = open.take_if(|_| queued == total) {
                    end = open.close()?;
                }
            } else {
                // Staging that has been copied out of may be what this transfer is waiting for.
                let copied = (queued.saturating_sub(WINDOW)..landed).map(|chunk| chunk % WINDOW);
                copied.for_each(|at| stages[at].release_if_copied());
                starved |= landed == queued && is_starved(&stages, &start, &mut idle_since);
                workers::help_or_pause(&mut backoff);
                continue;
            }
            (backoff, idle_since) = (Backoff::new(), None);
        }
        self.stream.core().flush_printf();
        stages.iter().for_each(|stage| stage.job.finish());
        // The end stands for the whole transfer, so it must be seen to be over too.
        end.map_or(Ok(()), |end| {
            self.stream.wait_until_over(self.call, &end).map(|()| observe(end.stamp()))
        })
    }

    fn request<'r>(&self, work: Work<'r>, uses: &'r [Use<'r>]) -> Request<'r> {
        self.call.to(work).using(uses).uncapturable(PAGEABLE)
    }

    /// Staging for the whole transfer, if that is one chunk and there is some to spare.
    fn lease_alone(&self) -> Result<Option<Lease<'a>>> {
        if self.plan.chunks() > 1 {
            return Ok(None);
        }
        let (context, size) = (self.stream.context(), self.plan.staging_size(0));
        match context.staging().lease(context, size, false)? {
            // A small transfer on an idle stream is not made to wait, though it may not move.
            None if self.stream.lane.timeline.latest().poll()? => {
                context.staging().lease(context, size, true)
            }
            lease => Ok(lease),
        }
    }

    /// Gives a stage fresh staging for `chunk`, if its last chunk is done and there is some.
    fn refill<'s>(
        &self,
        chunk: usize,
        stage: &mut Stage<'s>,
        start: &Ticket,
        starved: bool,
    ) -> Result<bool>
    where
        'a: 's,
    {
        if !stage.is_gpu_done()? {
            return Ok(false);
        }
        stage.lease = None;
        let (context, size) = (self.stream.context(), self.plan.staging_size(chunk));
        let staging = context.staging();
        stage.lease = staging.lease(context, size, start.is_finished())?;
        // The driver blocks in a pageable copy until the stream gets there, so that comes first.
        if stage.lease.is_none() && start.poll()? && (starved || staging.is_refused()) {
            stage.lease = Some(staging.lease_pageable(size)?);
        }
        Ok(stage.lease.is_some())
    }

    fn post(&self, chunk: usize, stage: &Stage) {
        if let Some(lease) = &stage.lease {
            // SAFETY: a stage keeps its lease until its job is done.
            unsafe { self.plan.post(chunk, lease, &stage.job) };
        }
    }

    /// Queues the only chunk, unless its bytes are held. To wait for another transfer now would
    /// keep staging from it.
    fn enqueue_alone(&self, stage: &mut Stage, uses: &[Use]) -> Result<bool> {
        match self.enqueue(0, stage, uses) {
            Err(error) if error.kind() == ErrorKind::Busy => Ok(false),
            queued => queued.map(|()| true),
        }
    }

    fn enqueue(&self, chunk: usize, stage: &mut Stage, uses: &[Use]) -> Result<()> {
        let Stage { job, lease: Some(lease), ticket } = stage else { return Ok(()) };
        let request = Request { patient: false, ..self.request(self.plan.work(chunk), uses) };
        let queued = self.stream.submit_for_ticket(request, |on| {
            job.finish();
            // SAFETY: the lease gets a ticket for this work, below.
            unsafe { self.plan.enqueue(chunk, lease, on) }
        });
        // Even a failure may have queued a part.
        lease.user = Some(queued.clone().unwrap_or_else(|_| self.stream.lane.timeline.latest()));
        ticket.clone_from(&lease.user);
        queued.map(drop)
    }
}

impl<'a> Stage<'a> {
    fn new(counter: &'a Counter, lease: Option<Lease<'a>>) -> Self {
        Self { job: Job::new(counter), lease, ticket: None }
    }

    fn is_gpu_done(&self) -> Result<bool> {
        self.ticket.as_ref().map_or(Ok(true), Ticket::poll)
    }

    fn is_in_flight(&self) -> bool {
        matches!(self.is_gpu_done(), Ok(false))
    }

    fn release_if_copied(&mut self) {
        if self.job.is_done() {
            self.lease = None;
        }
    }
}

/// Whether a transfer that has no chunk in hand has waited long for nothing but staging.
fn is_starved(stages: &[Stage], start: &Ticket, since: &mut Option<Instant>) -> bool {
    if !start.is_finished() || stages.iter().any(Stage::is_in_flight) {
        // Time spent waiting for the GPU does not count.
        *since = None;
    }
    since.get_or_insert_with(Instant::now).elapsed() >= STARVED_AFTER
}
