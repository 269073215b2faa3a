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
    ordering: OrderingHook,
    declarations: DeclarationsHook,
}

type FailureHook = extern "C" fn(CUresult, bool);
type BufferHook = extern "C" fn(u64, CUdeviceptr, CUdeviceptr);
type LabelHook = unsafe extern "C" fn(u64, *const u8, usize);
type OrderingHook = extern "C" fn(u64, bool);
type DeclarationsHook = unsafe extern "C" fn(*const Declaration, usize);

/// Rows of bytes that a launch declares.
#[repr(C)]
pub(crate) struct Declaration {
    pub(crate) start: CUdeviceptr,
    pub(crate) end: CUdeviceptr,
    pub(crate) width: u64,
    pub(crate) pitch: u64,
    pub(crate) writes: bool,
}

static WATCHER: OnceLock<Watcher> = OnceLock::new();

/// Looks for the interposer in the library that has been loaded as the driver.
pub(crate) fn find_in(driver: &Driver) {
    let names = ["failure", "buffer", "label", "ordering", "declarations"];
    let symbols = names.map(|name| driver.symbol(&format!("curail_watch_{name}")));
    if let [Some(failure), Some(buffer), Some(label), Some(ordering), Some(declarations)] = symbols
    {
        // SAFETY: the interposer gives the functions those types.
        WATCHER.get_or_init(|| unsafe {
            Watcher {
                failure: transmute::<*mut c_void, FailureHook>(failure),
                buffer: transmute::<*mut c_void, BufferHook>(buffer),
                label: transmute::<*mut c_void, LabelHook>(label),
                ordering: transmute::<*mut c_void, OrderingHook>(ordering),
                declarations: transmute::<*mut c_void, DeclarationsHook>(declarations),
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

/// Says whether curail orders the work on a buffer. It does not once the buffer is manual or destroyed.
#[inline]
pub(crate) fn note_ordering(serial: u64, is_ordered: bool) {
    WATCHER.get().inspect(|watcher| (watcher.ordering)(serial, is_ordered));
}

/// Runs `launch`, whose kernel is to touch no more than what `declare` gives.
#[inline(always)]
pub(crate) fn with_declarations<T>(
    declare: impl FnOnce() -> Vec<Declaration>,
    launch: impl FnOnce() -> T,
) -> T {
    let watched = WATCHER.get().map(|watcher| (watcher.declarations, declare()));
    // SAFETY: the list lives until it is taken back.
    watched.as_ref().inspect(|(hook, list)| unsafe { hook(list.as_ptr(), list.len()) });
    let result = launch();
    // SAFETY: a null list takes it back.
    watched.inspect(|(hook, _)| unsafe { hook(std::ptr::null(), 0) });
    result
}
