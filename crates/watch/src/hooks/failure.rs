//! Calls that fail.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use curail_analysis::watch::Observed;
use curail_sys::*;

use crate::call::Call;
use crate::model::model;
use crate::process::DRIVER;
use crate::{host, log, site};

/// A function with one of these in its name is a question, to which a failure is an answer.
const QUESTIONS: [&str; 6] = ["Get", "Can", "Occupancy", "ExecUpdate", "IsCapturing", "cuPointer"];
/// After one of these, every later call in the context gives the same.
const STICKY: [CUresult; 11] = [214, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719];

#[cold]
pub fn note_failure(call: &Call, code: CUresult) {
    static LAST_STICKY: AtomicU32 = AtomicU32::new(CUDA_SUCCESS);
    let function = call.function();
    let is_answer = match code {
        CUDA_ERROR_NOT_READY => function.ends_with("Query"),
        CUDA_ERROR_DEINITIALIZED | CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => true,
        // To try is the only way to learn whether a kind of shareable handle may be used.
        CUDA_ERROR_NOT_PERMITTED | CUDA_ERROR_NOT_SUPPORTED if function == "cuMemCreate" => true,
        _ => QUESTIONS.iter().any(|word| function.contains(word)),
    };
    if is_answer || call.is_explained.get() {
        return;
    }
    if STICKY.contains(&code) {
        // The probes that are out will never run.
        model().races.catch_up(true);
        if LAST_STICKY.swap(code, Relaxed) == code {
            return;
        }
    } else if site::is_called_by_vendor() {
        return;
    }
    let (driver, site) = (DRIVER.get(), call.site());
    log::report(("failed call", site.id, function, code), || {
        driver.is_none().then(|| host::introduce(None));
        let name = driver.and_then(|driver| driver.error_name(code)).unwrap_or("an error").into();
        Observed::FailedCall { function: function.into(), site: site.sent(), code, name }
    });
}
