//! The driver's functions, each returning a `Result`.
//!
//! They take no account of the driver's version. A program that was built with a new toolkit is to run on
//! the simulator's older profiles too, and the simulator decides what those allow.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_uchar, c_uint, c_ushort, c_void};
use std::sync::LazyLock;

use curail_sys::*;

use crate::error::{INSUFFICIENT_DRIVER, Result, require};

thread_local! {
    /// Set during a call of a variant to which a null stream is the thread's own.
    pub static IS_PER_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// The handle of the started driver.
static DRIVER: LazyLock<Result<usize>> = LazyLock::new(|| {
    // SAFETY: that library is the driver, and `cuInit` has this type.
    unsafe {
        let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY);
        require(!library.is_null(), INSUFFICIENT_DRIVER)?;
        let init: extern "C" fn(c_uint) -> CUresult =
            std::mem::transmute(symbol(library.addr(), "cuInit\0")?);
        check(init(0)).map(|()| library.expose_provenance())
    }
});

fn check(code: CUresult) -> Result {
    require(code == CUDA_SUCCESS, code)
}

fn symbol(library: usize, name: &str) -> Result<*mut c_void> {
    let name = CStr::from_bytes_with_nul(name.as_bytes()).or(Err(CUDA_ERROR_UNKNOWN))?;
    // SAFETY: the library is loaded, and the name is a C string.
    let address = unsafe { libc::dlsym(library as *mut c_void, name.as_ptr()) };
    require(!address.is_null(), INSUFFICIENT_DRIVER).map(|()| address)
}

macro_rules! variants {
    ($($variant:ident fn $name:ident($($argument:ident: $type:ty),*);)*) => {
        /// Each function that has a variant for the per-thread stream, with that variant.
        const VARIANTS: &[(&str, &str)] = &[$((concat!(stringify!($name), "\0"), concat!(stringify!($variant), "\0"))),*];
    };
}

for_each_per_thread_function!(variants);

fn find(name: &str) -> Result<*mut c_void> {
    let variant =
        IS_PER_THREAD.get().then(|| VARIANTS.iter().find(|pair| pair.0 == name)).flatten();
    symbol((*DRIVER)?, variant.map_or(name, |pair| pair.1))
}

macro_rules! functions {
    ($($since:literal fn $name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[allow(dead_code, clippy::too_many_arguments)]
        pub unsafe fn $name($($argument: $type),*) -> Result {
            type Function = unsafe extern "C" fn($($type),*) -> CUresult;
            let address = find(concat!(stringify!($name), "\0"))?;
            // SAFETY: the function has that type, and the caller keeps its contract.
            check(unsafe { std::mem::transmute::<*mut c_void, Function>(address)($($argument),*) })
        }
    )*};
}

for_each_function!(functions);

/// The value that a call stores through its one output.
pub fn get<T: Default>(call: impl FnOnce(*mut T) -> Result) -> Result<T> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}
