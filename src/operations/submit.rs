//! The one path by which work reaches a stream.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use curail_order::{AttachMode, Holder, Holding, Operation, Refusal, SubmitError};

use super::hold::HoldGuard;
use super::request::{OperationKind, Request};
use super::{observe, owners_capture};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::os;
use crate::base::wait::Backoff;
use crate::driver::context::Entered;
use crate::driver::sys::CUstream;
use crate::objects::busy::BusyWait;
use crate::objects::recording::Recording;
use crate::objects::stream::Stream;
use crate::objects::stream_state::SubmitState;
use crate::objects::usage::{MANY_USES, OwnedUse, Use, condensed};
use crate::schedule::backend::{Decision, Fence, Progress, Submitter, TRACKER};
use crate::schedule::deferred;

/// Where an operation's work goes. Its waits have been queued, and its context is current.
pub(crate) struct Submission<'a> {
    pub(crate) gpu: &'a Entered<'a>,
    pub(crate) stream: CUstream,
    pub(crate) decision: &'a Decision,
    pub(crate) capture: Option<&'a Arc<Recording>>,
    progress: &'a Arc<Progress>,
}

impl Submission<'_> {
    /// The operation's fence.
    pub(crate) fn fence(&self) -> Fence {
        self.progress.fence(self.decision.seq)
    }

    /// Whether it is on an out-of-order stream, and may have to wait for other work before it starts.
    pub(super) fn is_queued_early(&self) -> bool {
        let previous = || self.progress.fence(self.decision.seq - 1);
        self.progress.backend.is_in_set
            && self.capture.is_none()
            && (!self.decision.waits.is_empty() || !matches!(previous().poll(), Ok(true)))
    }
}

type Enqueue<'a> = dyn FnMut(&Submission) -> Result<()> + 'a;

impl Stream {
    /// Has `work` queue an operation, after all that conflicts with the request's uses.
    #[inline(always)]
    pub(crate) fn submit(
        &self,
        request: Request,
        mut work: impl FnMut(&Submission) -> Result<()>,
    ) -> Result<()> {
        self.state.check_thread()?;
        let core = self.core();
        let is_plain = |declared: &Use| declared.allocation.is_plain_in(core);
        if self.set.is_some()
            || request.uses.len() > MANY_USES
            || !request.uses.iter().all(is_plain)
        {
            return self.prepare_and_enqueue(request, &mut work);
        }
        let is_launch = matches!(request.kind, OperationKind::Launch(..));
        let gpu = if is_launch { core.enter_to_launch() } else { core.enter() }?;
        self.enqueue(&gpu, &request, &mut work)
    }

    /// The same, and returns the operation's fence.
    pub(crate) fn submit_for_fence(
        &self,
        request: Request,
        mut work: impl FnMut(&Submission) -> Result<()>,
    ) -> Result<Fence> {
        let mut fence = None;
        self.submit(request, |on| work(on).inspect(|()| fence = Some(on.fence())))?;
        Ok(fence.expect("an operation that succeeds has run its work"))
    }

    /// Does what only some streams and some memory need, or an operation with very many uses, and then
    /// goes on.
    #[inline(never)]
    fn prepare_and_enqueue(&self, request: Request, work: &mut Enqueue) -> Result<()> {
        if let Some(member) = self.choose(&request)? {
            return member.submit(request, work);
        }
        let gpu = self.core().enter()?;
        // The owner of a hold has condensed its uses already, as it needs them again to end the hold.
        let is_long = request.uses.len() > MANY_USES && matches!(request.holding, Holding::No);
        let owned = if is_long { condensed(request.uses.iter().copied()) } else { Vec::new() };
        let fewer: Vec<Use> = owned.iter().map(OwnedUse::borrowed).collect();
        let request = if is_long { request.using(&fewer) } else { request };
        let checked =
            if matches!(request.holding, Holding::Closes(_)) { &[] } else { request.uses };
        let touched = if matches!(request.kind, OperationKind::Handover) { &[] } else { checked };
        touched.iter().try_for_each(Use::check_writable)?;
        checked.iter().try_for_each(|declared| declared.check_alive(self.core()))?;
        let _attached = self.attach_for_capture(&request)?;
        self.enqueue(&gpu, &request, &mut |on: &Submission| {
            // Only now is it certain which of another thread's acquires and releases come before this.
            // Captured work is checked at each replay.
            let check =
                if on.capture.is_none() { Use::check_acquired } else { Use::check_not_moved };
            touched.iter().try_for_each(check)?;
            work(on)
        })
    }

    #[inline(always)]
    fn enqueue(
        &self,
        gpu: &Entered,
        request: &Request,
        work: &mut impl FnMut(&Submission) -> Result<()>,
    ) -> Result<()> {
        let (stream, progress) = (self.backend().handle.0, &self.state.progress);
        let operation = Operation {
            claims: request.uses,
            after: request.after.map(Fence::id),
            holding: request.holding,
            attaches: request.attaches,
            requires: request.required_attachment(stream),
        };
        let mut waiting = None;
        loop {
            let mut state = self.state.submit.lock();
            let submitted = if let Some((recording, submitter)) = &mut state.capture {
                enqueue_captured(gpu, recording, submitter, request, &operation, work)
            } else {
                request.refuse_outside_capture()?;
                if self.state.is_exposed() {
                    if self.is_capturing(gpu)? {
                        return self.enqueue_for_owner(gpu, request, &mut state, work);
                    }
                    self.serve_fence_requests(&mut state)?;
                }
                state.submitter.submit(&TRACKER, &operation, |decision| {
                    if matches!(request.kind, OperationKind::Copy { .. })
                        && decision.waits.is_empty()
                    {
                        self.state.last_lone_copy.store(decision.seq, Relaxed);
                    }
                    let on = Submission { gpu, stream, decision, capture: None, progress };
                    if observe::is_on() {
                        observe::operation(request, &on, work)
                    } else {
                        work(&on)
                    }
                })
            };
            match submitted {
                Ok(()) => {
                    state.open_holds += usize::from(matches!(request.holding, Holding::Opens(_)));
                    return Ok(());
                }
                Err(SubmitError::Failed(error)) => return Err(error),
                Err(SubmitError::Refused(refusal)) => {
                    drop(state);
                    self.overcome(refusal, request, operation.requires, &mut waiting)?;
                }
            }
        }
    }

    /// Adds an operation to the capture that the stream's owner has begun. No tracker hears of it.
    #[cold]
    fn enqueue_for_owner(
        &self,
        gpu: &Entered,
        request: &Request,
        state: &mut SubmitState,
        work: &mut Enqueue,
    ) -> Result<()> {
        let (stream, progress) = (self.backend().handle.0, &self.state.progress);
        // SAFETY: the handle keeps the stream alive.
        let recording = unsafe { owners_capture::admit(gpu, stream, request) }?;
        let decision = &Decision::default();
        work(&Submission { gpu, stream, decision, capture: Some(&recording), progress })?;
        state.open_holds += usize::from(matches!(request.holding, Holding::Opens(_)));
        Ok(())
    }

    /// Records a fence if a waiter has asked for one. The context must be current, and the stream in
    /// no capture.
    #[inline(never)]
    pub(super) fn serve_fence_requests(&self, state: &mut SubmitState) -> Result<()> {
        let (requests, progress) = (&self.state.fence_requests, &self.state.progress);
        let count = requests.count();
        if count > state.served {
            let empty = |decision: &Decision| {
                observe::empty_operation(&progress.fence(decision.seq));
                Ok(())
            };
            // An operation without claims is never refused.
            let submitted = state.submitter.submit(&TRACKER, &Operation::<Use>::new(&[]), empty);
            if let Err(SubmitError::Failed(error)) = submitted {
                return Err(error);
            }
            requests.answer(state, count, progress.published());
        }
        Ok(())
    }

    /// The driver decides how to make a fill or a copy when it is captured, and takes managed memory that
    /// is not attached then for the host's. curail's own are therefore captured as kernels. For those of
    /// a scope, this attaches the memory globally from outside the capture, for as long as the result
    /// lives. Memory that is mapped stays as it is, since a scope that only launches needs nothing.
    fn attach_for_capture(&self, request: &Request) -> Result<Vec<HoldGuard>> {
        let is_copy =
            matches!(request.kind, OperationKind::Copy { .. } | OperationKind::Fill { .. });
        let may_use_driver = matches!(request.holding, Holding::Opens(Holder::Scope))
            || is_copy && self.context().copy_kernels().is_none();
        let mut managed =
            request.uses.iter().filter(|declared| declared.allocation.needs_attaching()).peekable();
        if !may_use_driver
            || request.uncapturable.is_some()
            || managed.peek().is_none()
            || !self.is_recording()
        {
            return Ok(Vec::new());
        }
        let outside = Self::new(self.context())?;
        let attach = |declared: &Use| {
            let uses = [Use::keep_alive(declared.allocation).part(0, 0)];
            let attaching = request.call.to(OperationKind::Attach).using(&uses);
            match outside
                .open_hold(Request { waits_for_holds: false, ..attaching }, Holder::Transfer)
            {
                Err(error) if error.kind() == ErrorKind::Busy => None,
                opened => Some(opened.map(|(hold, _)| hold)),
            }
        };
        managed.filter_map(attach).collect()
    }

    /// Whether the stream is in a capture of curail's.
    pub(super) fn is_recording(&self) -> bool {
        self.state.submit.lock().capture.is_some()
    }

    /// The capture of curail's that the stream is in.
    pub(super) fn recording(&self) -> Option<Arc<Recording>> {
        self.state.submit.lock().capture.as_ref().map(|(recording, _)| recording.clone())
    }

    /// The progress that the stream's next operation counts in. In a capture, that is the capture's own.
    pub(super) fn current_progress(&self) -> Arc<Progress> {
        let state = self.state.submit.lock();
        state.capture.as_ref().map_or(&state.submitter, |(_, captured)| captured).progress().clone()
    }

    /// Removes the reason for a refusal, or fails if that is for the user to do.
    #[cold]
    pub(super) fn overcome<'a>(
        &self,
        refusal: Refusal,
        request: &Request<'a>,
        required: AttachMode,
        waiting: &mut Option<(Backoff, Option<BusyWait<'a>>)>,
    ) -> Result<()> {
        match refusal {
            Refusal::Held(held) if request.waits_for_holds => {
                let (backoff, busy) = waiting.get_or_insert_with(|| (Backoff::new(), None));
                if held.by != Holder::Transfer {
                    return request.uses[held.claim].wait_out(&held, busy);
                }
                if os::is_exiting() {
                    return deferred::end_at_exit(&held);
                }
                deferred::ask_for(&held);
                backoff.pause();
                Ok(())
            }
            Refusal::Held(held) => Err(request.uses[held.claim].held(&held)),
            Refusal::Unattached { claim } => {
                let allocation = request.uses[claim].allocation;
                let holding = match request.holding {
                    within @ Holding::Within(_) => within,
                    _ => Holding::No,
                };
                self.attach_allocation(request.call, allocation, required, holding).map(drop)
            }
        }
    }
}

pub(super) fn cannot_be_captured(why: &str) -> Error {
    Error::new(ErrorKind::Capture, format!("it cannot be captured: {why}. The capture goes on"))
}

/// Submits an operation to a capture's own tracker, and notes what each replay will need for it.
#[inline(never)]
fn enqueue_captured(
    gpu: &Entered,
    recording: &Arc<Recording>,
    submitter: &mut Submitter,
    request: &Request,
    operation: &Operation<Use>,
    work: &mut Enqueue,
) -> Result<(), SubmitError<Error>> {
    if let Some(why) = request.uncapturable {
        return Err(cannot_be_captured(why).into());
    }
    let mut request = *request;
    match request.after.map(|fence| fence.progress.backend.capture) {
        Some(Some(capture)) if capture != recording.label.serial() => {
            let detail = "what is waited for is in another capture";
            return Err(Error::new(ErrorKind::Capture, detail).into());
        }
        Some(None) => recording.contents.lock().fences.extend(request.after.take().cloned()),
        _ => {}
    }
    let is_work = !matches!(request.kind, OperationKind::Order)
        || matches!(request.holding, Holding::Opens(_));
    recording.contents.lock().has_barrier |= is_work && request.is_barrier();
    let Operation { holding, attaches, requires, .. } = *operation;
    let (claims, after) = (&recording.add_uses(request.uses), request.after.map(Fence::id));
    let operation = Operation { claims, after, holding, attaches, requires };
    let progress = &submitter.progress().clone();
    submitter.submit(&recording.tracker, &operation, |decision| {
        let stream = progress.backend.handle.0;
        let on = Submission { gpu, stream, decision, capture: Some(recording), progress };
        observe::check_races(&recording.checker, &request, &on.fence());
        work(&on)
    })
}
