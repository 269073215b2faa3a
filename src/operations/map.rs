//! The host's access to buffers.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytemuck::Pod;
use curail_order::{Access, HoldId, Holder, HostAccess, Refusal, ToClaim};

use super::capture::refuse_on_capturing_thread;
use super::observe;
use crate::base::call::Call;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::os;
use crate::base::wait::{Wait, Waiter};
use crate::diagnostics::check;
use crate::diagnostics::trace::timing;
use crate::diagnostics::trace::timing::HostActivity;
use crate::objects::buffer::Buffer;
use crate::objects::busy::BusyWait;
use crate::objects::usage::{OwnedUse, Use};
use crate::schedule::backend::{Fence, Fences, TRACKER};
use crate::schedule::deferred;

/// Bytes that are the host's until this is dropped. It owns the memory, so forgetting it is safe.
pub(crate) struct Mapping {
    held: OwnedUse,
    hold: HoldId,
}

impl Mapping {
    /// A map that must not be used until it has been granted.
    pub(super) fn ungranted(wanted: Use) -> Result<Self> {
        let allocation = wanted.allocation;
        wanted.check_writable()?;
        if allocation.place.host == 0 && allocation.place.size > 0 {
            return Err(Error::invalid(format!(
                "the host cannot touch {:?} memory; download it, or copy it to a pinned buffer",
                allocation.place.kind
            )));
        }
        refuse_on_capturing_thread("captured work has not run, so there is nothing to wait for")?;
        allocation.context.core().check_fault()?;
        allocation.context.core().check_alive()?;
        Ok(Self { held: wanted.owned(), hold: TRACKER.lock().new_hold() })
    }

    pub(crate) fn new(call: Call, wanted: Use, wait: Wait) -> Result<Self> {
        let mapping = Self::ungranted(wanted)?;
        let (mut waiter, mut awaited, mut busy) = (wait.start(), Fences::new(), None);
        if !wait.is_try() {
            wanted.allocation.busy.give_way();
        }
        loop {
            // A map that may give up must not turn others away meanwhile.
            let answer = TRACKER.lock().map(&wanted.claim(), mapping.hold, wait.is_endless());
            match answer {
                Ok(HostAccess::After(work)) => {
                    busy = None;
                    wait_for(call, &work, &mut waiter)?;
                    awaited = work;
                }
                Ok(HostAccess::Granted { must_attach }) => {
                    mapping.grant(call, must_attach, &awaited, &mut waiter)?;
                    return Ok(mapping);
                }
                Err(refusal) => wait_out(refusal, wanted, &mut waiter, &mut busy)?,
            }
        }
    }

    /// Holds the bytes, and grants the map if that takes no wait. Otherwise it returns the work to wait
    /// for, which is none if only another thread is in the way.
    pub(super) fn try_to_grant(&self, call: Call) -> Result<Option<Fences>> {
        let (wanted, mut awaited) = (self.held(), Fences::new());
        loop {
            let answer = TRACKER.lock().map(&wanted.claim(), self.hold, true);
            match answer {
                Ok(HostAccess::After(work)) => {
                    if !work
                        .iter()
                        .try_fold(true, |all, fence| fence.poll().map(|done| all && done))?
                    {
                        return Ok(Some(work));
                    }
                    awaited = work;
                }
                Ok(HostAccess::Granted { must_attach }) => {
                    return match self.grant(call, must_attach, &awaited, &mut Wait::TRY.start()) {
                        Err(error) if error.kind() == ErrorKind::Busy => Ok(Some(Fences::new())),
                        granted => granted.map(|()| None),
                    };
                }
                Err(Refusal::Held(held)) if held.by != Holder::Transfer => {
                    return Err(wanted.held(&held));
                }
                Err(Refusal::Held(held)) => {
                    deferred::ask_for(&held);
                    return Ok(Some(Fences::new()));
                }
                Err(Refusal::Unattached { .. }) => return Ok(Some(Fences::new())),
            }
        }
    }

    fn grant(
        &self,
        call: Call,
        attach: bool,
        awaited: &[Fence],
        waiter: &mut Waiter,
    ) -> Result<()> {
        observe::host_access(call, self.held());
        self.held().bring_to_host(call, attach.then_some(self.hold), waiter)?;
        self.held().flush_printf(awaited);
        Ok(())
    }

    pub(super) fn held(&self) -> Use<'_> {
        self.held.borrowed()
    }

    pub(crate) fn pointer(&self) -> *mut u8 {
        let held = self.held.borrowed();
        // An empty buffer may have no address, and even an empty slice needs an aligned one.
        let start =
            if held.allocation.place.host == 0 { 1 << 30 } else { held.allocation.place.host };
        std::ptr::with_exposed_provenance_mut(start + held.offset)
    }

    pub(crate) fn size(&self) -> usize {
        self.held.borrowed().size
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if !os::threads_are_gone() {
            // Write-combined stores must land before a copy engine reads them.
            std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
            TRACKER.lock().release_hold(self.hold, &[self.held.borrowed().claim()]);
        }
    }
}

fn wait_for(call: Call, work: &Fences, waiter: &mut Waiter) -> Result<()> {
    let _span = timing::host_span(HostActivity::Wait, call);
    work.iter().try_for_each(|fence| waiter.until(|| fence.poll()))
}

/// Pauses if the refusal will end by itself or may be waited for, and fails otherwise.
fn wait_out<'a>(
    refusal: Refusal,
    wanted: Use<'a>,
    waiter: &mut Waiter,
    busy: &mut Option<BusyWait<'a>>,
) -> Result<()> {
    match refusal {
        Refusal::Held(held) if held.by != Holder::Transfer => {
            if waiter.is_try() {
                return Err(wanted.held(&held));
            }
            wanted.wait_out(&held, busy)?;
            let outlasted = "another thread's scope or map held the bytes for all of the wait";
            waiter.time_left().map(drop).map_err(|error| error.if_out_of_time(outlasted))
        }
        Refusal::Held(held) if os::is_exiting() => deferred::end_at_exit(&held),
        Refusal::Held(held) => {
            deferred::ask_for(&held);
            waiter.pause()
        }
        Refusal::Unattached { .. } => waiter.pause(),
    }
}

impl Use<'_> {
    /// Flushes the contexts of `work`, and always the buffer's own. Work there may have been seen to
    /// end by a poll, which flushes nothing.
    fn flush_printf(&self, work: &[Fence]) {
        let own = self.allocation.context.core();
        let others = work.iter().map(|fence| &fence.progress.backend.core);
        others
            .filter(|core| !Arc::ptr_eq(core, own))
            .chain([own])
            .for_each(|core| core.flush_printf());
    }

    /// Waits for the work that conflicts with this use.
    pub(crate) fn synchronize(self, call: Call, wait: Wait) -> Result<()> {
        self.allocation.context.core().check_alive()?;
        let (mut waiter, mut busy) = (wait.start(), None);
        loop {
            // These are asked for first, so that they hold no work that the wait does not cover.
            let checked = observe::conflicts(self);
            let answer = TRACKER.lock().conflicts(&self.claim());
            match answer {
                Ok(work) => {
                    drop(busy);
                    wait_for(call, &work, &mut waiter)?;
                    check::PROCESS
                        .with(|check| checked.into_iter().for_each(|op| check.observe(op)));
                    self.flush_printf(&work);
                    return Ok(());
                }
                Err(refusal) => wait_out(refusal, self, &mut waiter, &mut busy)?,
            }
        }
    }
}

impl<T: Pod> Buffer<T> {
    /// Maps the buffer, so that the host can read it as a slice.
    ///
    /// Blocks until earlier work that writes the buffer has finished, for as long as `wait` allows,
    /// and does not wait for any other work. Until the guard is dropped, calls that would write
    /// these bytes return [`Busy`](crate::ErrorKind::Busy).
    ///
    /// On a device without concurrent managed access, a map of managed memory counts as a map of
    /// the whole allocation, and waits for all work on that allocation.
    ///
    /// ```no_run
    /// # fn example(scores: &curail::Buffer<f32>) -> curail::Result<()> {
    /// let total: f32 = scores.map(curail::Wait::FOREVER)?.iter().sum();
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// Returns `Busy` at once if the map conflicts with another map or an open
    /// [scope](crate::Stream::scope). To make the call wait instead, give the buffer a
    /// [busy timeout](Self::set_busy_timeout). Device memory cannot be mapped.
    #[track_caller]
    pub fn map(&self, wait: impl Into<Wait>) -> Result<MapGuard<T>> {
        self.guard(Call::new("map"), Access::Read, wait.into())
    }

    /// Maps the buffer, so that the host can read and write it as a slice.
    ///
    /// Blocks until all earlier work on the buffer has finished, for as long as `wait` allows.
    /// Until the guard is dropped, calls that would read or write these bytes return
    /// [`Busy`](crate::ErrorKind::Busy). The errors and the rule for managed memory are those of
    /// [`map`](Self::map).
    #[track_caller]
    pub fn map_mut(&self, wait: impl Into<Wait>) -> Result<MapGuardMut<T>> {
        self.guard(Call::new("map"), Access::Write, wait.into()).map(MapGuardMut)
    }

    /// Blocks until the work queued so far that conflicts with `access` has finished, for as long
    /// as `wait` allows.
    ///
    /// With [`Access::Read`] the call waits for the work that writes the buffer, and with
    /// [`Access::Write`] it waits for all work on the buffer. It waits even if the buffer is under
    /// the [manual policy](crate::Policy::Manual).
    ///
    /// # Errors
    /// If an open [scope](crate::Stream::scope) conflicts with `access`, the call returns
    /// [`Busy`](crate::ErrorKind::Busy) at once, whatever `wait` is. To make the call wait instead,
    /// give the buffer a [busy timeout](Self::set_busy_timeout).
    #[track_caller]
    pub fn synchronize(&self, access: Access, wait: impl Into<Wait>) -> Result<()> {
        Call::new("wait for the buffer")
            .on(&self.allocation.label, |call| self.all(access).synchronize(call, wait.into()))
    }

    fn guard(&self, call: Call, access: Access, wait: Wait) -> Result<MapGuard<T>> {
        call.on(&self.allocation.label, |call| Mapping::new(call, self.all(access), wait))
            .map(MapGuard::over)
    }
}

/// The host's view of a buffer, from [`Buffer::map`]. Dropping it ends the map.
pub struct MapGuard<T> {
    mapping: Mapping,
    elements: PhantomData<T>,
}

/// The host's exclusive view of a buffer, from [`Buffer::map_mut`]. Dropping it ends the map.
pub struct MapGuardMut<T>(MapGuard<T>);

impl<T: Pod> MapGuardMut<T> {
    /// `mapping` must be for writing, and as for [`MapGuard::over`].
    pub(crate) fn over(mapping: Mapping) -> Self {
        Self(MapGuard::over(mapping))
    }
}

impl<T: Pod> MapGuard<T> {
    /// `mapping` must be of a buffer of `T`s.
    pub(crate) fn over(mapping: Mapping) -> Self {
        Self { mapping, elements: PhantomData }
    }

    fn elements(&self) -> *mut [T] {
        let len = self.mapping.size() / size_of::<T>();
        std::ptr::slice_from_raw_parts_mut(self.mapping.pointer().cast(), len)
    }
}

impl<T: Pod> Deref for MapGuard<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: a buffer is aligned and initialised, and the mapping keeps every writer out.
        unsafe { &*self.elements() }
    }
}

impl<T: Pod> Deref for MapGuardMut<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T: Pod> DerefMut for MapGuardMut<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for reading, and a mapping for writing keeps every reader out too.
        unsafe { &mut *self.0.elements() }
    }
}

impl<T: Pod + std::fmt::Debug> std::fmt::Debug for MapGuard<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        (**self).fmt(f)
    }
}

impl<T: Pod + std::fmt::Debug> std::fmt::Debug for MapGuardMut<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
