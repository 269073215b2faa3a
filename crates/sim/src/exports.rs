//! Exports every function of the driver, from the same list that the bindings are made of.

use std::ffi::{c_char, c_int, c_uchar, c_uint, c_ushort, c_void};

use curail_sys::*;

use crate::entry::{Simulated, call};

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

        $(
            #[unsafe(no_mangle)]
            #[allow(unused_unsafe, clippy::missing_transmute_annotations, clippy::useless_transmute)]
            #[allow(clippy::transmutes_expressible_as_ptr_casts, unnecessary_transmutes)]
            unsafe extern "C" fn $name($($arg: $type),*) -> CUresult {
                // SAFETY: the caller keeps the driver's contract. A simulated function may take a
                // handle as an integer, or a pointer as a reference. The compiler checks the number
                // and the sizes of its parameters against the header's.
                unsafe { Simulated::$name($(std::mem::transmute($arg)),*) }
            }
        )*
    };
}

for_each_function!(export);
