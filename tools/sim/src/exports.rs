//! Exports every function of the driver, from the same list that the bindings are made of.

use std::ffi::{c_char, c_int, c_uchar, c_uint, c_ushort, c_void};

use curail_sys::*;

use crate::entry::{Simulated, call};
use crate::thread::NULL_IS_PER_THREAD;

macro_rules! export {
    ($($since:literal fn $name:ident($($arg:ident: $type:ty),*);)*) => {
        /// Stands in for each function that [`Simulated`] lacks. Rust prefers a type's own function
        /// to a trait's of the same name.
        #[allow(dead_code, unused_variables, clippy::too_many_arguments)]
        trait NotSimulated {$(
            unsafe fn $name($($arg: $type),*) -> CUresult {
                call(stringify!($name), 0, |_| Err(CUDA_ERROR_NOT_SUPPORTED))
            }
        )*}

        impl NotSimulated for Simulated {}

        /// The exported names may be taken by a library in front of this one, and these cannot.
        mod plain {
            use super::*;

            $(
                #[allow(unused_unsafe, clippy::missing_transmute_annotations, clippy::useless_transmute)]
                #[allow(clippy::transmutes_expressible_as_ptr_casts, unnecessary_transmutes)]
                #[allow(clippy::too_many_arguments)]
                pub unsafe fn $name($($arg: $type),*) -> CUresult {
                    // SAFETY: the caller keeps the driver's contract. A simulated function may take a
                    // handle as an integer, or a pointer as a reference. The compiler checks the number
                    // and the sizes of its parameters against the header's.
                    unsafe { Simulated::$name($(std::mem::transmute($arg)),*) }
                }
            )*
        }

        $(
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($arg: $type),*) -> CUresult {
                // SAFETY: the caller keeps the driver's contract.
                unsafe { plain::$name($($arg),*) }
            }
        )*
    };
}

macro_rules! export_per_thread {
    ($($variant:ident fn $name:ident($($arg:ident: $type:ty),*);)*) => {
        $(
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $variant($($arg: $type),*) -> CUresult {
                NULL_IS_PER_THREAD.set(true);
                // SAFETY: the caller keeps the driver's contract.
                let result = unsafe { plain::$name($($arg),*) };
                NULL_IS_PER_THREAD.set(false);
                result
            }
        )*

        /// Each variant by the name of its function.
        pub fn per_thread_variant(name: &str) -> Option<&'static std::ffi::CStr> {
            let variant = match name {
                $(stringify!($name) => concat!(stringify!($variant), "\0"),)*
                _ => return None,
            };
            std::ffi::CStr::from_bytes_with_nul(variant.as_bytes()).ok()
        }
    };
}

for_each_function!(export);
for_each_per_thread_function!(export_per_thread);
