//! Calls that fail, and calls that go past the end of their memory.

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use curail_protocol::Observed;
use curail_sys::*;

use crate::call::Call;
use crate::model::memory::Allocation;
use crate::model::model;
use crate::process::DRIVER;
use crate::{host, log, site};

/// A function with one of these in its name is a question, to which a failure is an answer.
const QUESTIONS: [&str; 6] = ["Get", "Can", "Occupancy", "ExecUpdate", "IsCapturing", "cuPointer"];
/// After one of these, every later call in the context gives the same.
const STICKY: [CUresult; 11] = [214, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719];

/// A failed call's code, and the count of its finding.
type Counted = Cell<Option<(CUresult, &'static AtomicU64)>>;

thread_local! {
    static LAST_REPORTED: Counted = const { Cell::new(None) };
    static LAST_WITHDRAWN: Counted = const { Cell::new(None) };
}

/// Passes on a call that uses `spans` of memory, and says whether it has succeeded. If one goes past
/// the end of an allocation that we have made larger, the call fails as the driver would have had it.
pub(super) fn within_bounds(
    call: &Call,
    spans: impl IntoIterator<Item = Range<u64>>,
    forward: impl FnOnce() -> bool,
) -> bool {
    let model = model();
    let overrun = spans.into_iter().find_map(|span| {
        let allocation = model
            .memory
            .find_rounded(span.start)
            .filter(|found| found.bytes.end < span.end && !span.is_empty())?;
        Some((allocation.clone(), span.end - allocation.bytes.start))
    });
    drop(model);
    let Some((allocation, needed)) = overrun else { return forward() };
    if allocation.is_rounded {
        call.result.set(Some(CUDA_ERROR_INVALID_VALUE));
    } else if forward() {
        return true;
    }
    if call.result.get() == Some(CUDA_ERROR_INVALID_VALUE) {
        report(call, CUDA_ERROR_INVALID_VALUE, Some((&allocation, needed as usize)));
        call.is_explained.set(true);
    }
    false
}

/// curail's library has seen the thread's last failure. That is no finding, unless the library goes on
/// to say that it `is_passed_on` to the program.
pub(super) fn note_librarys_failure(code: CUresult, is_passed_on: bool) {
    let last = if is_passed_on { LAST_WITHDRAWN.take() } else { LAST_REPORTED.take() };
    match last.filter(|&(failed, _)| failed == code && !STICKY.contains(&code)) {
        Some((_, count)) if is_passed_on => _ = count.fetch_add(1, Relaxed),
        Some((_, count)) => {
            count.fetch_sub(1, Relaxed);
            LAST_WITHDRAWN.set(last);
        }
        None => {}
    }
}

#[cold]
pub fn note_failure(call: &Call, code: CUresult) {
    if !call.is_explained.get() {
        report(call, code, None);
    }
}

fn report(call: &Call, code: CUresult, overrun: Option<(&Allocation, usize)>) {
    static LAST_STICKY: AtomicU32 = AtomicU32::new(CUDA_SUCCESS);
    let function = call.function();
    let is_answer = match code {
        CUDA_ERROR_NOT_READY => function.ends_with("Query"),
        CUDA_ERROR_DEINITIALIZED | CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => true,
        // To try is the only way to learn whether a kind of shareable handle may be used.
        CUDA_ERROR_NOT_PERMITTED | CUDA_ERROR_NOT_SUPPORTED if function == "cuMemCreate" => true,
        _ => QUESTIONS.iter().any(|word| function.contains(word)),
    };
    if is_answer {
        return;
    }
    if STICKY.contains(&code) {
        // The probes that are out will never run.
        model().backlog.catch_up(true);
        if LAST_STICKY.swap(code, Relaxed) == code {
            return;
        }
    } else if site::is_called_by_vendor() {
        return;
    }
    let (driver, site) = (DRIVER.get(), call.site());
    driver.is_none().then(|| host::introduce(None));
    let count = log::report(("failed call", site.id, function, code), || {
        let name = driver.and_then(|driver| driver.error_name(code)).unwrap_or("an error").into();
        let overrun = overrun.map(|(allocation, needed)| (allocation.describe(), needed));
        Observed::FailedCall { function: function.into(), site: site.sent(), code, name, overrun }
    });
    LAST_REPORTED.set(count.map(|count| (code, count)));
}
