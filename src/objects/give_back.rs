//! Giving borrowed memory back to its owner, once its buffer is gone.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::alias::{Space, SpaceRoot};
use crate::base::error::Result;
use crate::base::label::Label;
use crate::base::os;
use crate::base::sync::Mutex;
use crate::base::thread::{self, UserCode, run_user_code};
use crate::driver::context::ContextCore;
use crate::driver::current::Current;
use crate::memory::managed::attach_globally;
use crate::memory::place::Place;
use crate::memory::registration;
use crate::schedule::backend::Fences;
use crate::schedule::monitor;
use crate::schedule::poll::PolledWork;

/// Called once, when the library has finished with something borrowed.
pub(crate) type ReleaseHook = Box<dyn FnOnce() + Send>;

/// Locked while the last buffer over some managed memory attaches that globally, and while a new buffer
/// joins such memory. Otherwise the attachment could change under the new buffer.
pub(super) static REATTACHING: Mutex<()> = Mutex::new(());

pub(crate) struct BorrowedMemory {
    /// Given if curail has pinned the memory, and so must unpin it.
    pub(super) registered: Option<PendingUploads>,
    /// Without a hook, the owner has no way to learn of anything that is put off.
    pub(super) hook: Option<ReleaseHook>,
}

/// Counts the asynchronous uploads that keep a buffer over registered memory alive. If that has no hook,
/// destroying it waits for them, because its owner may free the memory right afterwards.
#[derive(Clone, Default)]
pub(crate) struct PendingUploads(Arc<AtomicUsize>);

/// One of those uploads, until it is dropped.
pub(crate) struct CountedUpload(PendingUploads);

impl PendingUploads {
    pub(crate) fn add(self) -> CountedUpload {
        self.0.fetch_add(1, SeqCst);
        CountedUpload(self)
    }

    #[cfg(feature = "capi")]
    pub(crate) fn wait(&self) {
        crate::base::wait::poll_until(|| self.0.load(SeqCst) == 0 || !can_call_driver());
    }
}

impl Drop for CountedUpload {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, SeqCst);
    }
}

/// Whether a drop on this thread may call the driver, and wait for the GPU.
pub(super) fn can_call_driver() -> bool {
    thread::refuse_in_host_function().is_ok() && !os::is_exiting()
}

impl BorrowedMemory {
    /// For something that needs nothing undone.
    pub(crate) fn until(hook: impl FnOnce() + Send + 'static) -> Self {
        Self { registered: None, hook: Some(Box::new(hook)) }
    }

    /// Gives the memory back after the work in `uses`, and keeps its `space` until then.
    pub(super) fn end(
        self,
        core: &Arc<ContextCore>,
        place: Place,
        uses: Fences,
        label: Label,
        space: Option<Arc<SpaceRoot>>,
    ) {
        let report = {
            let core = core.clone();
            move |outcome: Result<()>| {
                if let Err(error) = outcome {
                    let error = error.during("finish the work on a released buffer");
                    core.report(label.name_in(error));
                }
            }
        };
        let core = core.clone();
        let undoes_now = self.hook.is_none() && can_call_driver();
        if self.registered.is_some() {
            if !uses.is_empty() {
                monitor::after(uses.clone(), report);
            }
            return match undoes_now {
                true => registration::unpin_now(&core, place, uses),
                false => registration::unpin_later(core.clone(), place, uses, move || {
                    self.call_hook(&core)
                }),
            };
        }
        let is_attached = space.as_ref().is_some_and(|it| matches!(it.space, Space::Attached(_)));
        let finish = move |outcome| {
            report(outcome);
            let alone = is_attached.then(|| REATTACHING.lock());
            if space.and_then(Arc::into_inner).is_some() && is_attached {
                // SAFETY: the lender keeps the memory until the hook, and all work on it is over.
                report(unsafe { attach_globally(&core, place.address) });
            }
            drop(alone);
            self.call_hook(&core);
        };
        if is_attached && undoes_now && PolledWork::of(uses.clone()).is_idle() {
            finish(Ok(()));
        } else {
            monitor::after(uses, finish);
        }
    }

    fn call_hook(self, core: &ContextCore) {
        if let Some(hook) = self.hook {
            let _current = Current::new(core);
            run_user_code(UserCode::Callback, hook);
        }
    }
}
