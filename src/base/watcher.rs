//! Tells `curail run` what no driver call shows. Without it, these functions do nothing.

use std::ffi::c_void;
use std::mem::transmute;
use std::ops::Range;
use std::sync::OnceLock;

use curail_sys::{CUdeviceptr, CUresult, Driver};

/// The functions that the interposer exports beside the driver's.
struct Watcher {
    failure: FailureHook,
    buffer: BufferHook,
    label: LabelHook,
}

type FailureHook = extern "C" fn(CUresult, bool);
type BufferHook = extern "C" fn(u64, CUdeviceptr, CUdeviceptr);
type LabelHook = unsafe extern "C" fn(u64, *const u8, usize);

static WATCHER: OnceLock<Watcher> = OnceLock::new();

/// Looks for the interposer in the library that has been loaded as the driver.
pub(crate) fn find_in(driver: &Driver) {
    let symbols = ["curail_watch_failure", "curail_watch_buffer", "curail_watch_label"];
    if let [Some(failure), Some(buffer), Some(label)] = symbols.map(|name| driver.symbol(name)) {
        // SAFETY: the interposer gives the functions those types.
        WATCHER.get_or_init(|| unsafe {
            Watcher {
                failure: transmute::<*mut c_void, FailureHook>(failure),
                buffer: transmute::<*mut c_void, BufferHook>(buffer),
                label: transmute::<*mut c_void, LabelHook>(label),
            }
        });
    }
}

/// Says that curail is dealing with the failure of this thread's last driver call. It is then no
/// finding, unless it is [passed on](note_failure_passed_on).
pub(crate) fn note_failure_handled(code: CUresult) {
    WATCHER.get().inspect(|watcher| (watcher.failure)(code, false));
}

pub(crate) fn note_failure_passed_on(code: CUresult) {
    WATCHER.get().inspect(|watcher| (watcher.failure)(code, true));
}

/// Says that the running call is making a buffer, whose label has the number `serial`.
#[inline]
pub(crate) fn note_buffer(serial: u64, addresses: Range<CUdeviceptr>) {
    let watcher = WATCHER.get().filter(|_| !addresses.is_empty());
    watcher.inspect(|watcher| (watcher.buffer)(serial, addresses.start, addresses.end));
}

pub(crate) fn note_label(serial: u64, text: &str) {
    // SAFETY: the text is that long.
    WATCHER.get().inspect(|watcher| unsafe { (watcher.label)(serial, text.as_ptr(), text.len()) });
}
