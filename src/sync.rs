//! Locks that do not poison. The model checker's test puts its own in their place.

use std::sync::{self as native, PoisonError, TryLockError};
pub(crate) use std::sync::{MutexGuard, atomic};

/// For the two locks that every operation takes: it has no poisoning to check for, which is most of
/// the standard lock's code. The others are the standard's, as this allocates when it first blocks.
pub(crate) use parking_lot::{Mutex as HotMutex, MutexGuard as HotGuard};

/// No user code runs under these locks, so a panic elsewhere cannot have broken what they guard.
#[derive(Default)]
pub(crate) struct Mutex<T>(native::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(native::Mutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.0.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) struct Condvar(native::Condvar);

impl Condvar {
    pub(crate) const fn new() -> Self {
        Self(native::Condvar::new())
    }

    /// Sleeps until notified, or for `limit` if there is one.
    pub(crate) fn wait<'a, T>(
        &self,
        guard: MutexGuard<'a, T>,
        limit: Option<std::time::Duration>,
    ) -> MutexGuard<'a, T> {
        match limit {
            None => self.0.wait(guard).unwrap_or_else(PoisonError::into_inner),
            Some(limit) => {
                self.0.wait_timeout(guard, limit).unwrap_or_else(PoisonError::into_inner).0
            }
        }
    }

    pub(crate) fn notify_one(&self) {
        self.0.notify_one();
    }

    pub(crate) fn notify_all(&self) {
        self.0.notify_all();
    }
}
