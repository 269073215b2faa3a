//! The path by which work reaches a stream. Only an ordinary launch has a shorter one.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::lane::{Turn, is_default};
use super::queue::{Decision, LEDGER, Ticket};
use super::{Open, Stream, raw};
use crate::call::Call;
use crate::context::{Core, Entered};
use crate::error::{Error, ErrorKind, Result};
use crate::launch::LaunchConfig;
use crate::memory::{End, MANY_USES, Memory, OwnedUse, Use, condensed};
use crate::module::Kernel;
use crate::order::{Holder, Holding, Operation, Origin, Reach, Refusal, Stamp};
use crate::sys::CUstream;
use crate::wait::Backoff;
use crate::{check, trace};

/// What an operation is, for those who report on it.
#[derive(Clone, Copy)]
#[allow(dead_code)]
pub(crate) enum Work<'a> {
    /// Only waits, events, attachments, or the start of a scope or transfer.
    Order,
    /// Only attaches memory, for every stream.
    Attach,
    /// The end of a transfer, whose chunks were operations of their own.
    TransferEnd,
    /// The end of a scope, which stands for all the foreign work since its start.
    ScopeEnd,
    Launch(&'a Kernel, &'a LaunchConfig),
    Copy {
        from_host: bool,
        to_host: bool,
        bytes: usize,
    },
    Fill {
        bytes: usize,
    },
    Prefetch {
        bytes: usize,
    },
    HostFunction,
    Graph,
}

impl Work<'_> {
    pub(crate) fn copy(core: &Core, target: End, source: End, bytes: usize) -> Self {
        // On an integrated GPU, managed memory is the host's side of a copy with device memory.
        let is_hosts = |end: End, other: End| {
            end.is_on_host()
                || core.info.integrated
                    && (end.memory, other.memory) == (Memory::Managed, Memory::Device)
        };
        Self::Copy { from_host: is_hosts(source, target), to_host: is_hosts(target, source), bytes }
    }
}

/// An operation to queue.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub(crate) call: Call,
    pub(crate) work: Work<'a>,
    pub(crate) uses: &'a [Use<'a>],
    /// An operation to wait for. In a capture it must be one of the same capture.
    pub(crate) after: Option<&'a Ticket>,
    pub(crate) holding: Holding,
    pub(crate) attaches: Option<Reach>,
    /// Why the operation cannot be captured, if it cannot.
    pub(crate) uncapturable: Option<&'static str>,
    /// Whether the operation was begun in a capture, and so means nothing outside it.
    pub(crate) captured: bool,
    /// Whether to wait for another thread's transfer of the same bytes, or else to give "busy".
    pub(crate) patient: bool,
}

impl Call {
    #[inline]
    pub(crate) fn to(self, work: Work<'_>) -> Request<'_> {
        let holding = Holding::No;
        Request {
            call: self,
            work,
            uses: &[],
            after: None,
            holding,
            attaches: None,
            uncapturable: None,
            captured: false,
            patient: true,
        }
    }
}

impl<'a> Request<'a> {
    #[inline]
    pub(crate) fn using(self, uses: &'a [Use<'a>]) -> Self {
        Self { uses, ..self }
    }

    pub(crate) fn uncapturable(self, why: &'static str) -> Self {
        Self { uncapturable: Some(why), ..self }
    }

    /// How managed memory must be attached, on a device that needs it.
    fn required_attachment(&self, stream: CUstream) -> Reach {
        match (self.work, self.holding) {
            // Nothing can be attached to a default stream alone.
            (Work::HostFunction, _) if is_default(stream) => Reach::Host,
            (Work::HostFunction, _) => Reach::Stream,
            // A graph's branches, and those of a library in a scope, run on streams of their own.
            (Work::Graph | Work::Attach, _) | (_, Holding::Opens(Holder::Scope)) => Reach::Global,
            _ if is_default(stream) => Reach::Global,
            _ => Reach::Suitable,
        }
    }

    /// What a race report would say of this operation.
    #[inline(never)]
    fn origin(&self, stream: &Stream) -> Option<Arc<Origin>> {
        (!self.uses.is_empty()).then(|| {
            let kernel = if let Work::Launch(kernel, _) = self.work {
                Some(kernel.shared_label())
            } else {
                None
            };
            let stream = Some(stream.queue().label.get());
            Arc::new(Origin { operation: self.call.name, kernel, stream, site: self.call.site() })
        })
    }
}

/// Where an operation's work goes: its waits are queued, and its context is current.
pub(crate) struct Target<'a> {
    pub(crate) gpu: &'a Entered<'a>,
    pub(crate) stream: CUstream,
    pub(crate) decision: &'a Decision,
    pub(crate) capture: Option<&'a crate::graph::Recording>,
}

impl Stream {
    /// Queues `work` after all that conflicts with the request's uses.
    #[inline]
    pub(crate) fn submit(
        &self,
        request: Request,
        work: impl FnMut(&Target) -> Result<()>,
    ) -> Result<()> {
        self.submit_and(&request, work, |_, _| ())
    }

    pub(crate) fn submit_for_ticket(
        &self,
        request: Request,
        work: impl FnMut(&Target) -> Result<()>,
    ) -> Result<Ticket> {
        self.submit_and(&request, work, |pen, seq| pen.timeline().ticket(seq))
    }

    #[inline]
    fn submit_and<T>(
        &self,
        request: &Request,
        mut work: impl FnMut(&Target) -> Result<()>,
        result: impl FnOnce(&super::Pen, u64) -> T,
    ) -> Result<T> {
        self.lane.check_thread()?;
        let gpu = self.core().enter()?;
        let (owned, fewer): (Vec<OwnedUse>, Vec<Use>);
        let mut request = *request;
        // The uses of a hold have been condensed by its owner, who needs them again to end it.
        if request.uses.len() > MANY_USES && matches!(request.holding, Holding::No) {
            owned = condensed(request.uses.iter().copied());
            fewer = owned.iter().map(OwnedUse::borrowed).collect();
            request.uses = &fewer;
        }
        let request = &request;
        if !matches!(request.holding, Holding::Closes(_)) {
            let check = |declared: &Use| {
                declared.check_writable().and_then(|()| declared.check_alive(self.core()))
            };
            request.uses.iter().try_for_each(check)?;
        }
        let _attached = self.attach_for_capture(request)?;
        let stream = self.queue().handle.0;
        let after: Option<Stamp> = request.after.map(Ticket::stamp);
        let operation = Operation {
            claims: request.uses,
            after: after.as_slice(),
            holding: request.holding,
            attaches: request.attaches,
            requires: request.required_attachment(stream),
            origin: if check::is_on() { request.origin(self) } else { None },
        };
        let (mut decision, mut backoff) = (Decision::default(), Backoff::new());
        loop {
            let mut turn = self.lane.turn.lock();
            let marker_wanted = self.lane.is_marker_wanted(&turn);
            let Turn { pen, capture, open, marked } = &mut *turn;
            let (submitted, pen) = if let Some((recording, pen)) = capture {
                let captured = |decision: &_| {
                    work(&Target { gpu: &gpu, stream, decision, capture: Some(recording) })
                };
                (recording.submit(pen, request, &operation, &mut decision, captured)?, pen)
            } else {
                self.refuse_foreign_capture(&gpu, request)?;
                if marker_wanted {
                    self.lane.mark_for_waiters(pen, marked)?;
                }
                let traced = |decision: &_| {
                    let target = Target { gpu: &gpu, stream, decision, capture: None };
                    if matches!(request.work, Work::Copy { .. }) && target.decision.waits.is_empty()
                    {
                        self.lane.last_lone_copy.store(target.decision.seq, Relaxed);
                    }
                    trace::operation(self, request, &target, &mut work)
                };
                (pen.submit(&LEDGER, &operation, &mut decision, traced), pen)
            };
            let refusal = match submitted {
                Ok(outcome) => {
                    let value = outcome.map(|()| result(pen, decision.seq));
                    if value.is_ok() && matches!(request.holding, Holding::Opens(_)) {
                        *open += 1;
                    }
                    drop(turn);
                    if !decision.races.is_empty() {
                        check::report(decision.races, request.uses, operation.origin.as_ref());
                    }
                    return value;
                }
                Err(refusal) => refusal,
            };
            drop(turn);
            self.clear(refusal, request, operation.requires, &mut backoff)?;
        }
    }

    /// The driver decides how to make a fill or a copy when it is captured, and takes memory that is
    /// not attached then for the host's. So this attaches it globally, from outside the capture,
    /// and keeps it so for as long as the result lives.
    #[inline]
    fn attach_for_capture(&self, request: &Request) -> Result<Option<Open>> {
        let needs_attaching = |declared: &&Use| declared.allocation.needs_attaching();
        let copies = matches!(request.work, Work::Copy { .. } | Work::Fill { .. })
            || matches!(request.holding, Holding::Opens(Holder::Scope));
        if !copies
            || request.uncapturable.is_some()
            || !request.uses.iter().any(|declared| needs_attaching(&declared))
            || self.lane.turn.lock().capture.is_none()
        {
            return Ok(None);
        }
        let managed = request.uses.iter().filter(needs_attaching);
        let uses: Vec<Use> =
            managed.map(|declared| Use::keep_alive(declared.allocation).part(0, 0)).collect();
        let outside = Self::new(self.context())?;
        let attaching = request.call.to(Work::Attach).using(&uses);
        outside.open(attaching, Holder::Transfer).map(|(open, _)| Some(open))
    }

    #[inline]
    fn refuse_foreign_capture(&self, gpu: &Entered, request: &Request) -> Result<()> {
        if request.captured {
            return Err(Error::new(
                ErrorKind::Capture,
                "its capture has ended; end the scope first",
            ));
        }
        if request.after.is_some_and(|ticket| ticket.timeline.queue.capture.is_some()) {
            let detail = "what is waited for was captured, and this stream is not in that capture";
            return Err(Error::new(ErrorKind::Capture, detail));
        }
        if self.lane.is_exposed() && raw::is_capturing(gpu.core, self.queue().handle.0)? {
            return Err(Error::new(
                ErrorKind::Capture,
                "the stream's owner is capturing it, and curail could not order that graph's \
                 replays; use another stream, or capture through curail",
            ));
        }
        Ok(())
    }

    /// Removes the reason for a refusal, where that is the library's to do.
    #[cold]
    fn clear(
        &self,
        refusal: Refusal,
        request: &Request,
        required: Reach,
        backoff: &mut Backoff,
    ) -> Result<()> {
        match refusal {
            Refusal::Held { by: Holder::Transfer, .. } if request.patient => {
                backoff.pause();
                Ok(())
            }
            Refusal::Held { claim, by, range } => Err(request.uses[claim].held(by, range)),
            Refusal::Unattached { claim } => self
                .attach_allocation(
                    request.call,
                    request.uses[claim].allocation,
                    required,
                    Holding::No,
                )
                .map(drop),
        }
    }
}
