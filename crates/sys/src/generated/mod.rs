//! The declarations that `generate_bindings.py` writes, and the macros that keep them short.

#![allow(missing_docs, reason = "NVIDIA's manual describes each, under the same name")]

use core::ffi::{c_char, c_int, c_uchar, c_uint, c_ushort, c_void};

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*
        /// The name and value of every integer constant.
        pub const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $name as i64)),*];
    };
}

/// What a handle points to.
macro_rules! opaque {
    ($name:ident) => {
        #[repr(C)]
        pub struct $name {
            _opaque: [u8; 0],
        }
    };
}

/// `$size` is the size that a C compiler gives the type on a 64-bit platform.
macro_rules! plain_struct {
    ($name:ident, $size:literal) => {
        const _: () = assert!(usize::BITS != 64 || size_of::<$name>() == $size);

        impl Default for $name {
            fn default() -> Self {
                // SAFETY: every field is a number, a raw pointer or an optional function.
                unsafe { core::mem::zeroed() }
            }
        }
    };
}

macro_rules! plain_union {
    ($name:ident, $size:literal) => {
        plain_struct!($name, $size);

        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    };
}

mod constants;
mod functions;
mod types;

pub use constants::*;
pub use types::*;
