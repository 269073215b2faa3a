//! Keeps the static destructors of NVIDIA's Sanitizer library from running at exit.
//!
//! One of them waits for all running kernels. A program may exit while a persistent kernel runs, and would
//! then never end. The library only holds memory and driver objects, which go with the process anyway.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use crate::recorder::is_loading_sanitizer;

/// The handle by which the library registers its destructors. It registers some as it is loaded, and others later.
static SANITIZER: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());

#[unsafe(no_mangle)]
unsafe extern "C" fn __cxa_atexit(
    destructor: *mut c_void,
    object: *mut c_void,
    library: *mut c_void,
) -> c_int {
    if is_loading_sanitizer() {
        SANITIZER.store(library, Relaxed);
    }
    if !library.is_null() && library == SANITIZER.load(Relaxed) {
        return 0;
    }
    type Register = unsafe extern "C" fn(*mut c_void, *mut c_void, *mut c_void) -> c_int;
    // SAFETY: that is the function's type.
    let next =
        unsafe { std::mem::transmute::<*mut c_void, Register>(next_function!(__cxa_atexit)) };
    // SAFETY: the caller keeps the function's contract.
    unsafe { next(destructor, object, library) }
}
