//! Error codes, their names, and each thread's last error.
//!
//! A code means the same as the driver's of that number. The runtime has a few more of its own.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::io::Write;
use std::sync::LazyLock;

use curail_sys::*;

pub type Result<T = ()> = std::result::Result<T, CUresult>;

pub const INVALID_CONFIGURATION: CUresult = 9;
pub const INVALID_PITCH: CUresult = 12;
pub const INVALID_SYMBOL: CUresult = 13;
pub const INVALID_CHANNEL_DESCRIPTOR: CUresult = 20;
pub const INVALID_DIRECTION: CUresult = 21;
pub const INVALID_FILTER_SETTING: CUresult = 26;
pub const INSUFFICIENT_DRIVER: CUresult = 35;
pub const MISSING_CONFIGURATION: CUresult = 52;
pub const INVALID_DEVICE_FUNCTION: CUresult = 98;

/// The names that the driver lacks, or words otherwise.
const OWN_NAMES: [(CUresult, &str); 24] = [
    (CUDA_ERROR_OUT_OF_MEMORY, "MEMORY_ALLOCATION"),
    (CUDA_ERROR_NOT_INITIALIZED, "INITIALIZATION_ERROR"),
    (CUDA_ERROR_DEINITIALIZED, "CUDART_UNLOADING"),
    (INVALID_CONFIGURATION, "INVALID_CONFIGURATION"),
    (INVALID_PITCH, "INVALID_PITCH_VALUE"),
    (INVALID_SYMBOL, "INVALID_SYMBOL"),
    (INVALID_CHANNEL_DESCRIPTOR, "INVALID_CHANNEL_DESCRIPTOR"),
    (INVALID_DIRECTION, "INVALID_MEMCPY_DIRECTION"),
    (INVALID_FILTER_SETTING, "INVALID_FILTER_SETTING"),
    (INSUFFICIENT_DRIVER, "INSUFFICIENT_DRIVER"),
    (CUDA_ERROR_DEVICE_UNAVAILABLE, "DEVICES_UNAVAILABLE"),
    (MISSING_CONFIGURATION, "MISSING_CONFIGURATION"),
    (INVALID_DEVICE_FUNCTION, "INVALID_DEVICE_FUNCTION"),
    (CUDA_ERROR_INVALID_IMAGE, "INVALID_KERNEL_IMAGE"),
    (CUDA_ERROR_INVALID_CONTEXT, "DEVICE_UNINITIALIZED"),
    (CUDA_ERROR_MAP_FAILED, "MAP_BUFFER_OBJECT_FAILED"),
    (CUDA_ERROR_UNMAP_FAILED, "UNMAP_BUFFER_OBJECT_FAILED"),
    (CUDA_ERROR_NO_BINARY_FOR_GPU, "NO_KERNEL_IMAGE_FOR_DEVICE"),
    (CUDA_ERROR_CONTEXT_ALREADY_IN_USE, "DEVICE_ALREADY_IN_USE"),
    (CUDA_ERROR_INVALID_HANDLE, "INVALID_RESOURCE_HANDLE"),
    (CUDA_ERROR_NOT_FOUND, "SYMBOL_NOT_FOUND"),
    (CUDA_ERROR_PRIMARY_CONTEXT_ACTIVE, "SET_ON_ACTIVE_PROCESS"),
    (CUDA_ERROR_LAUNCH_FAILED, "LAUNCH_FAILURE"),
    (CUDA_SUCCESS, "NO_ERROR"),
];

/// The name and the description of each code.
static TEXTS: LazyLock<BTreeMap<CUresult, [CString; 2]>> = LazyLock::new(|| {
    let drivers = CONSTANTS
        .iter()
        .filter_map(|&(name, code)| Some((code as CUresult, name.strip_prefix("CUDA_ERROR_")?)));
    let describe = |(code, words): (CUresult, &str)| {
        let capitalised =
            words.split('_').map(|word| word[..1].to_owned() + &word[1..].to_lowercase());
        let name = if code == CUDA_SUCCESS {
            "cudaSuccess".into()
        } else {
            format!("cudaError{}", String::from_iter(capitalised))
        };
        (
            code,
            [name, words.replace('_', " ").to_lowercase()]
                .map(|text| CString::new(text).unwrap_or_default()),
        )
    };
    drivers.chain(OWN_NAMES).map(describe).collect()
});

thread_local! {
    static LAST_ERROR: Cell<CUresult> = const { Cell::new(CUDA_SUCCESS) };
}

pub fn require(condition: bool, otherwise: CUresult) -> Result {
    if condition { Ok(()) } else { Err(otherwise) }
}

/// Turns a result into a code, and makes a failure the thread's last error.
pub fn conclude(result: Result) -> CUresult {
    let code = result.err().unwrap_or(CUDA_SUCCESS);
    if ![CUDA_SUCCESS, CUDA_ERROR_NOT_READY].contains(&code) {
        LAST_ERROR.set(code);
    }
    code
}

fn text_of(code: CUresult, which: usize) -> *const c_char {
    TEXTS.get(&code).map_or(c"unrecognized error code", |texts| &texts[which]).as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorName(code: CUresult) -> *const c_char {
    text_of(code, 0)
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorString(code: CUresult) -> *const c_char {
    text_of(code, 1)
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetLastError() -> CUresult {
    LAST_ERROR.take()
}

#[unsafe(no_mangle)]
extern "C" fn cudaPeekAtLastError() -> CUresult {
    LAST_ERROR.get()
}

/// The answer of every function of the runtime that is not simulated.
///
/// # Safety
/// `name` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_runtime_lacks(name: *const c_char) -> CUresult {
    // SAFETY: the caller's promise.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    // With standard error closed there is nobody to tell.
    _ = writeln!(
        std::io::stderr(),
        "curail-sim: the simulator's runtime does not have {name}, so this call fails with cudaErrorNotSupported"
    );
    conclude(Err(CUDA_ERROR_NOT_SUPPORTED))
}
