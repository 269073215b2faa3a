//! Polls some streams once, and then answers questions about their work.

use super::backend::{Fence, Fences, busy_on};
use crate::base::error::{ErrorKind, Result};
use crate::driver::context::ContextCore;

/// It polls only when it is made, so it can be asked under a lock.
pub(crate) struct PolledWork(Fences);

impl PolledWork {
    /// Looks at the streams of `work`.
    pub(crate) fn of(work: Fences) -> Self {
        // A failure that ends the work stays with its context, where `outcome` finds it. After any
        // other, the next poll tries again.
        for fence in &work {
            drop(fence.progress.refresh().or_else(|_| fence.progress.refresh()));
        }
        Self(work)
    }

    /// Looks at every stream that may be busy, in the contexts that are `wanted`.
    pub(crate) fn of_contexts(wanted: impl Fn(&ContextCore) -> bool) -> Self {
        Self::of(busy_on(wanted))
    }

    /// The work that was polled.
    pub(crate) fn work(&self) -> impl Iterator<Item = &Fence> {
        self.0.iter()
    }

    /// The part of the polled work that is not over.
    pub(crate) fn unfinished(&self) -> impl Iterator<Item = &Fence> {
        self.0.iter().filter(|fence| !self.is_over(fence))
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.unfinished().next().is_none()
    }

    /// Whether the work can no longer touch memory: it has finished, or its context is dead.
    pub(crate) fn is_over(&self, fence: &Fence) -> bool {
        self.outcome(fence).is_some()
    }

    /// `None` while the work goes on, and then the failure that ended it, if any.
    pub(crate) fn outcome(&self, fence: &Fence) -> Option<Result<()>> {
        if fence.is_finished() {
            return Some(Ok(()));
        }
        let failure = fence.progress.backend.core.check_known_state().err()?;
        // Until it is published, its thread may yet hand the driver what it uses.
        (matches!(failure.kind(), ErrorKind::Fatal | ErrorKind::ContextLost)
            && fence.seq <= fence.progress.published())
        .then_some(Err(failure))
    }
}
