//! Kernel launches.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use smallvec::SmallVec;

use self::curail_arg_kind::*;
use super::arguments::{array, decode, read_options, required, reserved};
use super::guard::guard;
use super::module::{KERNELS, curail_kernel};
use super::range::{Buffers, curail_use};
use super::status::curail_status;
use super::stream::{STREAMS, curail_stream};
use crate::{Arg, Error, LaunchConfig, Result};

/// No driver takes more bytes of arguments than this.
const LARGEST_VALUE: usize = 32 << 10;

/// The shape of a launch. `curail_linear` makes a simple one.
#[repr(C)]
pub struct curail_launch_config {
    /// Set this to the struct's `sizeof`.
    pub struct_size: usize,
    /// The number of blocks in x, y and z, each at least 1.
    pub grid: [u32; 3],
    /// The number of threads of a block in x, y and z, each at least 1.
    pub block: [u32; 3],
    /// Dynamic shared memory for each block.
    pub shared_bytes: u32,
    /// Zero.
    pub reserved: u32,
}

impl curail_launch_config {
    #[inline]
    fn shape(&self) -> LaunchConfig {
        LaunchConfig::new(self.grid, self.block).shared_bytes(self.shared_bytes)
    }
}

/// What an argument of a launch is.
#[repr(u32)]
#[derive(Clone, Copy)]
pub enum curail_arg_kind {
    /// The address of `memory`.
    CURAIL_ARG_POINTER = 1,
    /// The `size` bytes at `value`, which are copied at the launch.
    CURAIL_ARG_VALUE = 2,
    /// No parameter, but `memory` that the kernel reaches in another way: through a table of
    /// pointers, a structure or a texture.
    CURAIL_ARG_INDIRECT = 3,
}

/// One argument of a launch, from `curail_in`, `curail_out`, `CURAIL_VALUE` or `curail_indirect`.
#[repr(C)]
pub struct curail_arg {
    /// Which of the other fields count.
    pub kind: MaybeUninit<curail_arg_kind>,
    /// Zero.
    pub reserved: u32,
    /// The bytes that the kernel touches, and how.
    pub memory: curail_use,
    /// Where a value is.
    pub value: *const c_void,
    /// The size of a value.
    pub size: usize,
}

/// # Safety
/// A value must be as large as it says, and outlive the result.
#[inline(always)]
unsafe fn argument<'a>(buffers: &'a Buffers, arg: &curail_arg) -> Result<Arg<'a>> {
    reserved(arg.reserved, "a curail_arg")?;
    let kinds =
        [CURAIL_ARG_POINTER, CURAIL_ARG_VALUE, CURAIL_ARG_INDIRECT].map(|kind| (kind, kind));
    match decode(arg.kind, &kinds, "curail_arg_kind")? {
        CURAIL_ARG_POINTER => buffers.declared(&arg.memory).map(Arg::pointer),
        CURAIL_ARG_INDIRECT => buffers.declared(&arg.memory).map(Arg::indirect),
        CURAIL_ARG_VALUE if (1..=LARGEST_VALUE).contains(&arg.size) => {
            // SAFETY: the caller's promise. Only the driver reads the bytes.
            unsafe { array(arg.value.cast(), arg.size, "a value") }.map(Arg::bytes)
        }
        CURAIL_ARG_VALUE => Err(Error::invalid(format!("no value can have {} bytes", arg.size))),
    }
}

/// Queues `kernel` after all earlier work that conflicts with its arguments. It must touch memory
/// only as they declare.
///
/// From CUDA 12.4, the number and sizes of the arguments are checked against the kernel's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_launch(
    stream: *mut curail_stream,
    kernel: *mut curail_kernel,
    config: *const curail_launch_config,
    args: *const curail_arg,
    count: usize,
) -> curail_status {
    guard("launch", |_| {
        let (stream, kernel) = (STREAMS.get(stream)?, KERNELS.get(kernel)?);
        let buffers = Buffers::default();
        let mut checked: SmallVec<[Arg; 16]> = SmallVec::new();
        let mut check = || {
            required((!config.is_null()).then_some(()), "the launch's config")?;
            // SAFETY: the config is plain data as large as it says, and there are `count` arguments.
            let (config, args) =
                unsafe { (read_options(config)?, array(args, count, "the array of arguments")?) };
            reserved(config.reserved, "the launch's config")?;
            for arg in args {
                // SAFETY: the caller's values last for the call.
                checked.push(unsafe { argument(&buffers, arg) }?);
            }
            Ok(config.shape())
        };
        let config = check().map_err(|error: Error| kernel.0.label.name_in(error))?;
        // SAFETY: the caller vouches for the kernel and its arguments.
        unsafe { stream.launch(&kernel, config, &checked) }
    })
}
