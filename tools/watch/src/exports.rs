//! Exports every function of the driver, and hands out the same ones through `cuGetProcAddress`, from
//! which the runtime API takes them.

#![allow(non_snake_case, clippy::too_many_arguments)]

use std::ffi::{CStr, c_char, c_int, c_uchar, c_uint, c_ushort, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;

use curail_protocol::Counter;
use curail_sys::*;

use crate::call::Call;
use crate::cpu::guard;
use crate::hooks::functions::{self, DefaultHook};
use crate::hooks::{note_failure, report_suspects};
use crate::process::{HAS_WAITED, IS_PASSIVE, RealFunction, ReentrancyGuard};
use crate::{host, log, probing, recorder};

/// Runs a call through its hook. `forward` passes it on unchanged.
#[inline(never)]
fn intercept(call: &Call, watch: &dyn Fn(), forward: &dyn Fn()) -> CUresult {
    if call.real.is_null() {
        return CUDA_ERROR_NOT_SUPPORTED;
    }
    let inside = ReentrancyGuard::enter().filter(|_| !IS_PASSIVE.load(Relaxed));
    let _unblocked = inside.as_ref().and_then(|_| host::unblock_for_driver());
    let watched = catch_unwind(AssertUnwindSafe(|| {
        let is_watched = inside.is_some() && host::is_started();
        if is_watched {
            log::count(Counter::Calls);
        }
        // The runtime API takes its functions before it starts the driver.
        if is_watched || inside.is_some() && call.name.starts_with("cuGetProcAddress") {
            watch();
        }
        call.result.get().is_none().then(forward);
        match call.result.get() {
            Some(code @ 1..) if is_watched || inside.is_some() && call.name == "cuInit" => {
                note_failure(call, code)
            }
            _ => {}
        }
        is_watched.then(report_suspects);
        // A program that has waited for a race's wrong result may abort at once.
        if HAS_WAITED.take() {
            recorder::check_ended();
            probing::end_finished();
        }
        is_watched.then(recorder::catch_up);
        if inside.is_some() && guard::is_any_open() {
            guard::close_again();
        }
    }));
    if watched.is_err() {
        log::count(Counter::GaveUp);
        guard::forbid(&(0..u64::MAX));
        IS_PASSIVE.store(true, Relaxed);
        call.result.get().is_none().then(forward);
    }
    call.result.get().unwrap_or(CUDA_ERROR_UNKNOWN)
}

/// Exports `$symbol`, which stands for the function `$name`.
macro_rules! export {
    ($symbol:ident, $name:ident, $is_per_thread:literal, $($argument:ident: $type:ty),*) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $symbol($($argument: $type),*) -> CUresult {
            static REAL: RealFunction = RealFunction::new(concat!(stringify!($symbol), "\0"));
            let call = Call::new(stringify!($name), $is_per_thread, REAL.in_driver());
            let arguments = functions::$name { $($argument),* };
            // SAFETY: the program keeps the function's contract.
            unsafe { intercept(&call, &|| arguments.watch(&call), &|| _ = arguments.forward(&call)) }
        }
    };
}

macro_rules! export_functions {
    ($($since:literal fn $name:ident($($argument:ident: $type:ty),*);)*) => {
        $(export!($name, $name, false, $($argument: $type),*);)*
        /// Each with the first driver that has it. A function's later versions come after it.
        const FUNCTIONS: &[(&str, c_int, *mut c_void)] = &[$((stringify!($name), $since, $name as _)),*];
    };
}

macro_rules! export_variants {
    ($($variant:ident fn $name:ident($($argument:ident: $type:ty),*);)*) => {
        $(export!($variant, $name, true, $($argument: $type),*);)*
        const PER_THREAD: &[(&str, *mut c_void)] = &[$((stringify!($name), $variant as _)),*];
    };
}

for_each_function!(export_functions);
for_each_per_thread_function!(export_variants);

hooks! {
    cuGetProcAddress => |call, it| it.forward(call).then(|| {
        let ask_again = |cudaVersion, pfn| Self { cudaVersion, pfn, ..it }.forward(&Call::new(call.name, false, call.real));
        hand_out_ours(CStr::from_ptr(it.symbol), it.cudaVersion, it.flags, &mut *it.pfn, ask_again)
    });
    cuGetProcAddress_v2 => |call, it| it.forward(call).then(|| {
        let again = Self { symbolStatus: std::ptr::null_mut(), ..it };
        let ask_again = |cudaVersion, pfn| Self { cudaVersion, pfn, ..again }.forward(&Call::new(call.name, false, call.real));
        hand_out_ours(CStr::from_ptr(it.symbol), it.cudaVersion, it.flags, &mut *it.pfn, ask_again)
    });
}

/// Replaces the function that the driver has `found` with the one of ours that stands for it.
fn hand_out_ours(
    symbol: &CStr,
    version: c_int,
    flags: u64,
    found: &mut *mut c_void,
    ask_again: impl Fn(c_int, *mut *mut c_void) -> bool,
) -> Option<()> {
    let symbol = symbol.to_str().ok().filter(|_| !found.is_null())?;
    let is_version = |name: &str| {
        name.strip_prefix(symbol).is_some_and(|rest| rest.is_empty() || rest.starts_with("_v"))
    };
    let &(name, since, ours) =
        FUNCTIONS.iter().rfind(|&&(name, since, _)| is_version(name) && since <= version)?;
    // A newer driver may have a later version of the function, with other parameters.
    let mut known = std::ptr::null_mut();
    if version > CUDA_VERSION as c_int && !(ask_again(since, &mut known) && known == *found) {
        log::count(Counter::NewerFunctions);
        return None;
    }
    // From CUDA 12 the headers make that name mean a function with other parameters.
    (name != "cuGraphInstantiate_v2" || version < 12000).then_some(())?;
    let is_per_thread = flags & u64::from(CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) != 0;
    let variant = PER_THREAD.iter().find(|&&(of, _)| is_per_thread && of == name);
    *found = variant.map_or(ours, |&(_, variant)| variant);
    Some(())
}
