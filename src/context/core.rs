//! The part of a context that every object, also an internal one, needs to call the driver.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use super::binding::{AnyCallAllowed, Binding, Pushed};
use crate::background::reaper;
use crate::device::DeviceInfo;
use crate::error::{Error, ErrorKind, Result, check};
use crate::event::marker::EventPool;
use crate::label::Label;
use crate::memory::Backlog;
use crate::stream::raw::StreamPool;
use crate::sync::Mutex;
use crate::sys::{self, CUresult, Driver};

/// The first errors say the most, so it is later ones that an unread queue loses.
const ERROR_QUEUE_LIMIT: usize = 64;

pub(crate) struct Core {
    binding: ManuallyDrop<Binding>,
    pub(crate) info: DeviceInfo,
    pub(crate) label: Label,
    pub(crate) events: EventPool,
    pub(crate) streams: StreamPool,
    pub(crate) backlog: Backlog,
    fault: OnceLock<Error>,
    late_errors: Mutex<VecDeque<Error>>,
    /// Lives until the binding has been given up.
    pub(super) remains: Arc<()>,
}

impl Core {
    pub(super) fn new(binding: Binding) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            info: binding.device.info()?,
            binding: ManuallyDrop::new(binding),
            label: Label::new("context"),
            events: EventPool::default(),
            streams: StreamPool::default(),
            backlog: Backlog::default(),
            fault: OnceLock::new(),
            late_errors: Mutex::default(),
            remains: Arc::new(()),
        }))
    }

    /// A number that no other context of the process has had.
    pub(crate) fn serial(&self) -> u64 {
        self.label.serial()
    }

    /// Fails unless `thing`, which was made in `home`, works in this context, where the stream is.
    pub(crate) fn accept(&self, thing: &str, home: &Self) -> Result<()> {
        if std::ptr::eq(home, self) {
            return Ok(());
        }
        home.check_alive()?;
        self.check_alive()?;
        if home.parent != self.parent {
            return Err(crate::inspect::mismatch(thing, home.raw, "the stream is in", self.raw));
        }
        Ok(())
    }

    /// Has the driver write out what kernels have printed, which polling does not make it do.
    pub(crate) fn flush_printf(&self) {
        // Any synchronising call does it, even for an event that was never recorded. The work has
        // been seen to end well, so a failure here is for a later call to find.
        if let Ok(gpu) = self.enter()
            && let Ok(event) = self.events.never_recorded(&gpu)
        {
            // SAFETY: the event lives as long as its context.
            unsafe { gpu.cuEventSynchronize(event) };
        }
    }

    /// Makes the context current, unless it has been lost or has faulted.
    #[inline]
    pub(crate) fn enter(&self) -> Result<Entered<'_>> {
        self.check_fault()?;
        self.enter_to_clean_up()
    }

    /// The same, also after a fault.
    #[inline]
    pub(crate) fn enter_to_clean_up(&self) -> Result<Entered<'_>> {
        let pushed = self.make_current()?;
        Ok(Entered { core: self, _allowed: AnyCallAllowed::new(self.driver)?, _pushed: pushed })
    }

    /// Enough for a launch, a wait or a record, which harm no capture of another stream.
    #[inline(always)]
    pub(crate) fn enter_to_queue(&self) -> Result<Option<Pushed>> {
        self.check_fault()?;
        self.make_current()
    }

    #[inline(always)]
    fn make_current(&self) -> Result<Option<Pushed>> {
        self.check_alive().map_err(|error| self.note(error))?;
        let mut current = std::ptr::null_mut();
        // SAFETY: the pointer is to a live local.
        check(unsafe { self.driver.cuCtxGetCurrent(&mut current) })?;
        if current == self.raw { Ok(None) } else { Pushed::new(self.driver, self.raw).map(Some) }
    }

    /// Turns a result into a [`Result`], and remembers the first fatal one.
    #[inline(always)]
    pub(crate) fn check(&self, result: CUresult) -> Result<()> {
        check(result).map_err(|error| self.note(error))
    }

    #[inline]
    pub(crate) fn check_fault(&self) -> Result<()> {
        match self.fault.get() {
            None => Ok(()),
            // `note` changes nothing here, but marks the branch as cold.
            Some(first) => Err(self.note(first.clone())),
        }
    }

    /// Fails if the context has been found faulted or lost, without asking the driver.
    pub(crate) fn check_known_state(&self) -> Result<()> {
        self.check_fault()?;
        if self.is_known_lost() { self.check_alive() } else { Ok(()) }
    }

    /// Keeps an error that no call of the user's is there to return.
    pub(crate) fn report(&self, error: Error) {
        let mut errors = self.late_errors.lock();
        if errors.len() < ERROR_QUEUE_LIMIT {
            errors.push_back(error);
        }
    }

    pub(super) fn take_error(&self) -> Option<Error> {
        self.late_errors.lock().pop_front()
    }

    /// Frees something of the context's, and says whether it is gone. If the context is lost, so is
    /// the thing already.
    pub(crate) fn release(
        &self,
        what: &'static str,
        free: impl FnOnce(&Entered) -> CUresult,
    ) -> bool {
        let freed = self.enter_to_clean_up().or_else(|_| self.enter_to_clean_up());
        let failure = freed.and_then(|gpu| gpu.check(free(&gpu))).err();
        let failure = failure.filter(|error| error.kind() != ErrorKind::ContextLost);
        failure.map(|error| self.report(error.during(what))).is_none()
    }

    #[cold]
    fn note(&self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::Fatal => self.fault.get_or_init(|| error).clone(),
            ErrorKind::ContextLost => error,
            _ if error.driver_code().is_some_and(|code| self.is_sticky(code)) => {
                let detail = "every call in the context now fails this way; look for an Xid in the \
                              kernel's log, and restart the process";
                self.note(error.because(ErrorKind::Fatal, detail))
            }
            _ => error,
        }
    }

    /// Whether a call that has no other reason to fail gives `code` too. New codes keep appearing,
    /// and no list says which of them end a context.
    fn is_sticky(&self, code: CUresult) -> bool {
        // In someone else's host function, every call is refused.
        let possible = code != sys::CUDA_ERROR_NOT_PERMITTED;
        let Some(_pushed) = possible.then(|| self.push_to_clean_up()).flatten() else {
            return false;
        };
        // SAFETY: the pointers are to live temporaries.
        code == unsafe { self.driver.cuCtxGetStreamPriorityRange(&mut 0, &mut 0) }
    }
}

impl Deref for Core {
    type Target = Binding;

    #[inline]
    fn deref(&self) -> &Binding {
        &self.binding
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let binding = unsafe { ManuallyDrop::take(&mut self.binding) };
        let (events, streams) =
            (std::mem::take(&mut self.events), std::mem::take(&mut self.streams));
        let remains = self.remains.clone();
        reaper::soon(self.serial(), move || {
            if let Some(_pushed) = binding.push_to_clean_up() {
                events.destroy(binding.driver);
                streams.destroy(binding.driver);
            }
            drop(binding);
            drop(remains);
        });
    }
}

/// The driver, with the context current. Dropping it puts the thread back as it was.
pub(crate) struct Entered<'a> {
    pub(crate) core: &'a Core,
    _allowed: AnyCallAllowed,
    _pushed: Option<Pushed>,
}

impl Entered<'_> {
    #[inline(always)]
    pub(crate) fn check(&self, result: CUresult) -> Result<()> {
        self.core.check(result)
    }

    /// The same for a query: `false` means "not ready".
    #[inline]
    pub(crate) fn is_ready(&self, result: CUresult) -> Result<bool> {
        if result == sys::CUDA_ERROR_NOT_READY {
            Ok(false)
        } else {
            self.check(result).map(|()| true)
        }
    }
}

impl Deref for Entered<'_> {
    type Target = Driver;

    #[inline]
    fn deref(&self) -> &Driver {
        self.core.driver
    }
}
