//! The context that a call works in: the thread's current one, or else its device's primary context.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use curail_sys::*;

use crate::driver::{self as cu, get};
use crate::error::Result;

/// The handle of each primary context that has been used, and whether it is retained.
static PRIMARIES: Mutex<BTreeMap<CUdevice, (usize, bool)>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// The device that the thread has chosen, for when it has no context.
    static DEVICE: Cell<CUdevice> = const { Cell::new(0) };
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn primary(device: CUdevice) -> Result<CUcontext> {
    let primaries = &mut lock(&PRIMARIES);
    if let Some(&(handle, true)) = primaries.get(&device) {
        return Ok(handle as CUcontext);
    }
    // SAFETY: the pointer is to a live local.
    let context = get(|context| unsafe { cu::cuDevicePrimaryCtxRetain(context, device) })?;
    primaries.insert(device, (context as usize, true));
    Ok(context)
}

pub fn set_device(device: CUdevice) -> Result<CUcontext> {
    let context = primary(device)?;
    DEVICE.set(device);
    // SAFETY: the context is retained.
    unsafe { cu::cuCtxSetCurrent(context) }.map(|()| context)
}

/// The thread's context. If it has none that works, the error is the device whose primary context it needs.
fn find_current() -> Result<std::result::Result<CUcontext, CUdevice>> {
    // SAFETY: the pointer is to a live local.
    let context = get(|context| unsafe { cu::cuCtxGetCurrent(context) })?;
    let was_reset = lock(&PRIMARIES)
        .iter()
        .find(|(_, state)| **state == (context as usize, false))
        .map(|(&device, _)| device);
    Ok(if context.is_null() { Err(DEVICE.get()) } else { was_reset.map_or(Ok(context), Err) })
}

pub fn current() -> Result<CUcontext> {
    find_current()?.or_else(set_device)
}

/// This makes no context.
pub fn current_device() -> Result<CUdevice> {
    // SAFETY: the pointer is to a live local.
    find_current()?.map_or_else(Ok, |_| get(|device| unsafe { cu::cuCtxGetDevice(device) }))
}

pub fn reset_device() -> Result {
    let device = current_device()?;
    let was_retained =
        lock(&PRIMARIES).get_mut(&device).is_some_and(|state| std::mem::take(&mut state.1));
    // SAFETY: the program has asked for the reset, and the reference is ours.
    unsafe {
        cu::cuDevicePrimaryCtxReset(device)?;
        if was_retained { cu::cuDevicePrimaryCtxRelease(device) } else { Ok(()) }
    }
}
