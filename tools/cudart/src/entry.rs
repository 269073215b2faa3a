//! How the runtime's functions are defined.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub use curail_sys::*;

use crate::driver::IS_PER_THREAD;
pub(crate) use crate::driver::{self as cu, get};
pub use crate::error::*;

/// An output parameter.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// Exports functions, each under all its names. A name that ends in `_ptsz` or `_ptds` is the variant for the
/// per-thread stream. After `in_context:`, a context is made current first.
macro_rules! exports {
    (in_context: $(fn $($name:ident)|+ ($($parameters:tt)*) $body:block)*) => {
        exports! { $(fn $($name)|+ ($($parameters)*) { crate::context::current()?; $body })* }
    };
    ($(fn $($name:ident)|+ ($($parameters:tt)*) $body:block)*) => {
        $(exports! { @each ($($parameters)*) $body $($name)+ })*
    };
    (@each $parameters:tt $body:block $($name:ident)+) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        unsafe extern "C" fn $name $parameters -> CUresult {
            // SAFETY: the program keeps the function's contract, which gives those of the driver's functions.
            crate::entry::call(stringify!($name), || unsafe { $body })
        }
    )+};
}

/// Exports functions that take what a function of the driver takes.
macro_rules! forward {
    ($($($name:ident)|+ => $target:ident($($argument:ident: $type:ty),*);)*) => {
        exports! { in_context: $(fn $($name)|+ ($($argument: $type),*) { cu::$target($($argument),*) })* }
    };
}

pub fn call(name: &str, body: impl FnOnce() -> Result) -> CUresult {
    IS_PER_THREAD.set(name.ends_with("_ptsz") || name.ends_with("_ptds"));
    conclude(catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(CUDA_ERROR_UNKNOWN)))
}

pub fn valid(condition: bool) -> Result {
    require(condition, CUDA_ERROR_INVALID_VALUE)
}

pub fn given<T>(pointer: Option<T>) -> Result<T> {
    pointer.ok_or(CUDA_ERROR_INVALID_VALUE)
}

pub fn put<T>(out: Out<T>, value: T) -> Result {
    given(out).map(|out| _ = out.write(value))
}

/// The version of the toolkit that the program was built with, which some functions' parameters depend on.
pub fn major_version() -> u32 {
    let is_loaded = |name: &CStr| {
        // SAFETY: this only asks whether a library is loaded.
        !unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.is_null()
    };
    [(c"libcudart.so.11.0", 11), (c"libcudart.so.12", 12)]
        .iter()
        .find(|(name, _)| is_loaded(name))
        .map_or(13, |found| found.1)
}
