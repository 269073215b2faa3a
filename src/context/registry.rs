//! One [`Context`] for each driver context, however it is reached.

use std::sync::{Arc, Weak};

use super::binding::{self, Binding, Ownership, Pushed};
use super::{Context, Shared};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result, check};
use crate::sync::Mutex;
use crate::sys::{self, CUcontext};

struct Entry {
    shared: Weak<Shared>,
    /// Its owner may destroy a borrowed context just after releasing our handle, under a clean-up
    /// in the background. So what we cached in it stays until `close`, or dies with the context.
    parked: Option<Context>,
}

static CONTEXTS: Mutex<Vec<Entry>> = Mutex::new(Vec::new());

/// Every context that is open.
pub(super) fn all() -> Vec<Context> {
    let mut entries = CONTEXTS.lock();
    entries.retain(|entry| entry.shared.strong_count() > 0);
    entries.iter().filter_map(|entry| entry.shared.upgrade()).map(Context).collect()
}

fn find(wanted: impl Fn(&Binding) -> bool) -> Option<Context> {
    let mut matching = all().into_iter().filter(|context| wanted(context.core()));
    matching.find(|context| {
        let lost = context.core().is_lost();
        if lost {
            unpark(context);
        }
        !lost
    })
}

/// Starting a context takes long, so it is done outside the lock, and the loser of a race yields.
fn register(binding: Binding) -> Result<Context> {
    let context = Context::start(binding)?;
    let core = context.core();
    let mut entries = CONTEXTS.lock();
    let open = entries.iter().filter_map(|entry| entry.shared.upgrade()).map(Context);
    let mut same = open.filter(|other| other.core().raw == core.raw);
    if let Some(winner) = same.find(|other| !other.core().is_lost()) {
        return Ok(winner);
    }
    let parked = (core.ownership == Ownership::Borrowed).then(|| context.clone());
    entries.push(Entry { shared: Arc::downgrade(&context.0), parked });
    Ok(context)
}

pub(super) fn unpark(context: &Context) -> Option<Context> {
    let mut entries = CONTEXTS.lock();
    entries.iter_mut().find(|entry| entry.parked.as_ref() == Some(context))?.parked.take()
}

pub(super) fn primary(device: Device, flags: Option<u32>) -> Result<Context> {
    if let Some(flags) = flags {
        choose_primary_flags(device, flags)?;
    }
    match find(|open| open.ownership == Ownership::Primary && open.device == device) {
        Some(context) => Ok(context),
        None => {
            let raw = binding::retain_primary(sys::driver()?, device)?;
            register(Binding::new(raw, device, Ownership::Primary)?)
        }
    }
}

pub(super) fn separate(device: Device, flags: u32) -> Result<Context> {
    let driver = sys::driver()?;
    let mut raw = std::ptr::null_mut();
    // SAFETY: the pointer is to a live local.
    check(unsafe { driver.cuCtxCreate_v2(&mut raw, flags, device.as_raw()) })?;
    drop(Pushed::adopt(driver));
    register(Binding::new(raw, device, Ownership::Separate)?)
}

pub(super) fn borrow(raw: CUcontext) -> Result<Context> {
    if let Some(context) = find(|open| open.raw == raw) {
        return Ok(context);
    }
    match binding::identify(raw)? {
        (device, true) => primary(device, None),
        (device, false) => register(Binding::new(raw, device, Ownership::Borrowed)?),
    }
}

fn choose_primary_flags(device: Device, wanted: u32) -> Result<()> {
    let state = device.primary_state()?;
    // The driver turns this flag on by itself, and refuses it here.
    let [wanted, actual] = [wanted, state.flags].map(|flags| flags & !sys::CU_CTX_MAP_HOST);
    if wanted == actual {
        return Ok(());
    }
    if state.active {
        let detail = format!(
            "flags {} are wanted, but the primary context of device {} is already active with {}; \
             choose the flags before anything else in the process uses CUDA",
            describe_flags(wanted),
            device.ordinal(),
            describe_flags(actual),
        );
        return Err(Error::new(ErrorKind::WrongContext, detail));
    }
    let driver = sys::driver()?;
    // SAFETY: both take plain integers.
    check(unsafe {
        if driver.has("cuDevicePrimaryCtxSetFlags_v2") {
            driver.cuDevicePrimaryCtxSetFlags_v2(device.as_raw(), wanted)
        } else {
            driver.cuDevicePrimaryCtxSetFlags(device.as_raw(), wanted)
        }
    })
}

fn describe_flags(flags: u32) -> String {
    let scheduling = match flags & sys::CU_CTX_SCHED_MASK {
        sys::CU_CTX_SCHED_AUTO => "auto",
        sys::CU_CTX_SCHED_SPIN => "spin",
        sys::CU_CTX_SCHED_YIELD => "yield",
        sys::CU_CTX_SCHED_BLOCKING_SYNC => "blocking-sync",
        _ => "invalid",
    };
    format!("{flags:#x} ({scheduling} scheduling)")
}
