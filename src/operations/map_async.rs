//! Maps that do not block their caller.

use bytemuck::Pod;
use curail_order::{Access, Holder, Refusal, ToClaim};
use futures_channel::oneshot;

use super::map::{MapGuard, MapGuardMut, Mapping};
use crate::base::call::Call;
use crate::base::error::Result;
use crate::objects::buffer::Buffer;
use crate::objects::usage::{OwnedUse, Use};
use crate::schedule::backend::{Fences, TRACKER};
use crate::schedule::{deferred, monitor};

/// A map that has its place in the order, and may still have to wait. Dropping it ends it.
pub(crate) struct PendingMap {
    call: Call,
    mapping: Mapping,
    /// What it waited for when it was last tried, unless it was granted then.
    awaited: Option<Fences>,
}

impl PendingMap {
    pub(crate) fn begin(call: Call, wanted: Use) -> Result<Self> {
        call.on(&wanted.allocation.label, |call| {
            monitor::start()?;
            let mapping = Mapping::ungranted(wanted)?;
            let awaited = mapping.try_to_grant(call)?;
            Ok(Self { call, mapping, awaited })
        })
    }

    /// Calls `done` on the monitor.
    #[cfg(feature = "capi")]
    pub(crate) fn then(mut self, done: impl FnOnce(Result<Mapping>) + Send + 'static) {
        match self.awaited.take() {
            None => monitor::after(Fences::new(), move |_| done(Ok(self.mapping))),
            Some(work) => when_worth_trying(work, self.wanted(), move || match self.try_again() {
                Ok(()) => self.then(done),
                Err(error) => {
                    drop(self);
                    done(Err(error));
                }
            }),
        }
    }

    async fn granted(begun: Result<Self>) -> Result<Mapping> {
        let mut pending = begun?;
        while let Some(work) = pending.awaited.take() {
            let (wake, woken) = oneshot::channel();
            when_worth_trying(work, pending.wanted(), move || _ = wake.send(()));
            _ = woken.await;
            pending.try_again()?;
        }
        Ok(pending.mapping)
    }

    fn wanted(&self) -> OwnedUse {
        self.mapping.held().owned()
    }

    fn try_again(&mut self) -> Result<()> {
        let label = &self.mapping.held().allocation.label;
        self.awaited = self.call.on(label, |call| self.mapping.try_to_grant(call))?;
        Ok(())
    }
}

/// Runs `retry` on the monitor when `work` is over, or with no work, when no transfer holds `wanted`.
fn when_worth_trying(work: Fences, wanted: OwnedUse, retry: impl FnOnce() + Send + 'static) {
    if !work.is_empty() {
        return monitor::after(work, |_| retry());
    }
    let is_in_transfer = move || {
        let answer = TRACKER.lock().conflicts(&wanted.borrowed().claim());
        let Err(Refusal::Held(held)) = answer else { return false };
        deferred::ask_for(&held);
        held.by == Holder::Transfer
    };
    // The first round comes at once, so a retry in it could spin.
    let (mut retry, mut is_first_round) = (Some(retry), true);
    monitor::watch(move || {
        if !std::mem::take(&mut is_first_round) && !is_in_transfer() {
            retry.take().into_iter().for_each(|retry| retry());
        }
        retry.is_none()
    });
}

impl<T: Pod + Send> Buffer<T> {
    /// Starts to [`map`](Self::map) the buffer for reading, and does not block. The future gives
    /// the guard, and works on any executor. Dropping the future ends the map.
    ///
    /// The map is ordered against other work as of this call, and not as of the `await`. The guard
    /// shows the results of all earlier work, and later calls that conflict with the map return
    /// [`Busy`](crate::ErrorKind::Busy).
    ///
    /// # Errors
    /// `Busy` if the map conflicts with another map or an open scope, even if the buffer has a busy
    /// timeout.
    #[track_caller]
    pub fn map_async(&self) -> impl Future<Output = Result<MapGuard<T>>> + Send + use<T> {
        let begun = PendingMap::begin(Call::new("map"), self.all(Access::Read));
        async { PendingMap::granted(begun).await.map(MapGuard::over) }
    }

    /// Starts to map the buffer for reading and writing, like [`map_mut`](Self::map_mut), but does
    /// not block. The future gives the guard. The map is ordered, and fails, in the same way as
    /// [`map_async`](Self::map_async).
    #[track_caller]
    pub fn map_mut_async(&self) -> impl Future<Output = Result<MapGuardMut<T>>> + Send + use<T> {
        let begun = PendingMap::begin(Call::new("map"), self.all(Access::Write));
        async { PendingMap::granted(begun).await.map(MapGuardMut::over) }
    }
}
