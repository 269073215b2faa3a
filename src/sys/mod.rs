//! Raw bindings to the CUDA driver API, loaded at run time.
//!
//! Names, types and values are those of `cuda.h`. Each entry point is looked up by its exact
//! versioned name, so its signature is the same on every driver. Results are plain integers,
//! because each driver release adds codes.
//!
//! ```no_run
//! let driver = curail::sys::driver()?;
//! let mut count = 0;
//! // SAFETY: the pointer is to a live integer.
//! let result = unsafe { driver.cuDeviceGetCount(&mut count) };
//! assert_eq!(result, curail::sys::CUDA_SUCCESS);
//! # Ok::<(), curail::Error>(())
//! ```

#![allow(non_camel_case_types, non_snake_case)]

pub(crate) mod constants;
#[cfg(feature = "cuda-driver-sys")]
mod convert;
mod functions;
mod loader;
mod types;

pub use constants::*;
#[cfg(feature = "cuda-driver-sys")]
pub use convert::Convert;
pub use functions::{ENTRY_POINTS, EntryPoint};
pub use loader::{Driver, driver};
pub use types::*;
