//! Kernel launches.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use self::curail_arg_kind::*;
use super::arguments::{array, decode, give_info, is, required, reserved, with_options};
use super::guard::guard;
use super::module::{KERNELS, curail_kernel};
use super::range::{self, Buffers, curail_use};
use super::status::curail_status;
use super::stream::{STREAMS, curail_stream};
use super::texture::{SURFACES, TEXTURES};
use crate::base::call::Call;
use crate::objects::kernel::KernelRef;
use crate::operations::launch_arguments::Arguments;
use crate::sys::CUfunc_st;
use crate::{Arg, Error, LaunchConfig, Occupancy, Result, Stream};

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
    /// Groups the blocks into clusters of this many, which must divide the grid. It needs compute
    /// capability 9.0. All zeros leave it to the kernel, and otherwise a zero counts as 1.
    pub cluster: [u32; 3],
    /// Not zero: all the blocks run at once, so that they can wait for each other. There may be as
    /// many as `curail_kernel_get_occupancy` says.
    pub cooperative: u32,
}

/// How well a launch's blocks fit the device.
#[repr(C)]
pub struct curail_occupancy {
    /// Set this to the struct's `sizeof`.
    pub struct_size: usize,
    /// How many of the blocks one multiprocessor holds. It is zero if the kernel cannot have them.
    pub blocks_per_multiprocessor: u32,
    /// How many the whole device holds, in the launch's clusters if it has any. This is the largest
    /// cooperative grid.
    pub blocks: u32,
    /// The number of threads in a block that would fill the device best, with as much shared memory.
    pub best_block_size: u32,
}

/// # Safety
/// Unless it is null, `config` must be as large as it says.
#[inline(always)]
unsafe fn shape(config: *const curail_launch_config) -> Result<LaunchConfig> {
    required((!config.is_null()).then_some(()), "the launch's config")?;
    let convert = |given: &curail_launch_config| {
        reserved(given.reserved, "the launch's config")?;
        let plain = LaunchConfig::new(given.grid, given.block).shared_bytes(given.shared_bytes);
        Ok(plain.cluster(given.cluster).cooperative(given.cooperative != 0))
    };
    // SAFETY: the caller's promise, and the struct is plain data.
    unsafe { with_options(config, convert) }
}

/// What an argument of a launch is.
#[repr(u32)]
#[derive(Clone, Copy)]
pub enum curail_arg_kind {
    /// The address of `memory`.
    CURAIL_ARG_POINTER = 1,
    /// The `size` bytes at `value`, which are copied at the launch. If they hold an address within a
    /// live buffer, as a struct with a pointer does, the launch counts as writing all of that buffer.
    /// To declare less, add a `CURAIL_ARG_INDIRECT` for the buffer, which then counts instead.
    CURAIL_ARG_VALUE = 2,
    /// No parameter, but `memory` that the kernel reaches in another way: through a table of
    /// pointers or a structure, or as a variable of its module.
    CURAIL_ARG_INDIRECT = 3,
    /// The texture object of the `curail_texture` in `value`.
    CURAIL_ARG_TEXTURE = 4,
    /// The surface object of the `curail_surface` in `value`. Of `memory`, only the access counts.
    CURAIL_ARG_SURFACE = 5,
    /// The `size` bytes at `value`, which are copied but not searched for addresses. You order the
    /// memory that they point to, and keep it alive.
    CURAIL_ARG_UNORDERED = 6,
}

/// One argument of a launch, from `curail_in`, `curail_out`, `CURAIL_VALUE` or their like.
#[repr(C)]
pub struct curail_arg {
    /// Which of the other fields count.
    pub kind: MaybeUninit<curail_arg_kind>,
    /// Zero.
    pub reserved: u32,
    /// The bytes that the kernel touches, and how.
    pub memory: curail_use,
    /// Where a value is, or the handle of a texture or a surface.
    pub value: *const c_void,
    /// The size of a value.
    pub size: usize,
}

/// # Safety
/// A value must be as large as it says, and outlive the result.
#[inline(always)]
unsafe fn add_argument<'a>(
    buffers: &'a Buffers,
    arg: &curail_arg,
    list: &mut Arguments<'_, 'a>,
) -> Result<()> {
    reserved(arg.reserved, "a curail_arg")?;
    if is(arg.kind, CURAIL_ARG_POINTER) {
        list.add(Arg::pointer(buffers.declared(&arg.memory)?))
    } else if is(arg.kind, CURAIL_ARG_VALUE) && (1..=LARGEST_VALUE).contains(&arg.size) {
        // SAFETY: the caller's promise.
        list.add(Arg::bytes(unsafe { array(arg.value.cast(), arg.size, "a value") }?))
    } else {
        // SAFETY: the caller's promise.
        list.add(unsafe { rare_argument(buffers, arg) }?)
    }
}

/// # Safety
/// As for [`add_argument`].
#[inline(never)]
unsafe fn rare_argument<'a>(buffers: &'a Buffers, arg: &curail_arg) -> Result<Arg<'a>> {
    let kinds = [
        CURAIL_ARG_VALUE,
        CURAIL_ARG_INDIRECT,
        CURAIL_ARG_TEXTURE,
        CURAIL_ARG_SURFACE,
        CURAIL_ARG_UNORDERED,
    ];
    match decode(arg.kind, &kinds.map(|kind| (kind, kind)), "curail_arg_kind")? {
        CURAIL_ARG_INDIRECT => buffers.declared(&arg.memory).map(Arg::indirect),
        CURAIL_ARG_TEXTURE => buffers.other(&TEXTURES, arg.value.cast()).map(Arg::texture),
        CURAIL_ARG_SURFACE => {
            let surface = buffers.other(&SURFACES, arg.value.cast())?;
            Ok(Arg::surface(surface, range::access(arg.memory.access)?))
        }
        CURAIL_ARG_UNORDERED if (1..=LARGEST_VALUE).contains(&arg.size) => {
            // SAFETY: the caller's promise.
            unsafe { array(arg.value.cast(), arg.size, "a value") }.map(Arg::unordered_bytes)
        }
        _ => Err(Error::invalid(format!("no value can have {} bytes", arg.size))),
    }
}

/// # Safety
/// The config must be as large as it says. Unless it is null, `args` must point to `count` of them,
/// each as for [`add_argument`], and they must be what the kernel expects.
#[inline(always)]
unsafe fn launch(
    call: Call,
    stream: &Stream,
    kernel: KernelRef,
    config: *const curail_launch_config,
    (args, count): (*const curail_arg, usize),
) -> Result<()> {
    // SAFETY: the caller's promise.
    let (config, args) = unsafe { (shape(config)?, array(args, count, "the array of arguments")?) };
    let buffers = Buffers::default();
    // SAFETY: the caller's promise.
    unsafe {
        stream.launch_with(
            call,
            kernel,
            &config,
            args,
            #[inline(always)]
            |arg, list| add_argument(&buffers, arg, list),
        )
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
    guard("launch", |call| {
        let (stream, kernel) = (STREAMS.get(stream)?, KERNELS.get(kernel)?);
        // SAFETY: the caller vouches for the kernel, the config and the arguments.
        call.on(&kernel.0.label, |call| unsafe {
            launch(call, &stream, KernelRef::Loaded(&kernel), config, (args, count))
        })
    })
}

/// Launches a `CUfunction` of the stream's context, or a `CUkernel` cast to one, without a handle of
/// curail's for it. `curail.cuh` launches `__global__` functions this way.
///
/// The arguments are not checked against the kernel's, and its first launch may block while the driver
/// loads it. Otherwise as `curail_launch`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_launch_raw(
    stream: *mut curail_stream,
    raw: *mut CUfunc_st,
    config: *const curail_launch_config,
    args: *const curail_arg,
    count: usize,
) -> curail_status {
    guard("launch", |call| {
        let stream = STREAMS.get(stream)?;
        required((!raw.is_null()).then_some(()), "the function")?;
        let kernel = KernelRef::Raw(raw, stream.core());
        call.run(|call| {
            // SAFETY: the caller vouches for the kernel, the config and the arguments.
            unsafe { launch(call, &stream, kernel, config, (args, count)) }
                .map_err(|error| error.on(kernel.name()))
        })
    })
}

/// The occupancy for the block, the shared memory and the clusters of `config`, whatever its grid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_kernel_get_occupancy(
    kernel: *mut curail_kernel,
    config: *const curail_launch_config,
    occupancy: *mut curail_occupancy,
) -> curail_status {
    let work_out = || {
        // SAFETY: the config is as large as it says.
        let Occupancy { blocks_per_multiprocessor, blocks, best_block_size } =
            KERNELS.get(kernel)?.occupancy(unsafe { shape(config) }?)?;
        Ok(curail_occupancy { struct_size: 0, blocks_per_multiprocessor, blocks, best_block_size })
    };
    // SAFETY: the struct is as large as it says.
    guard("work out the occupancy", |_| unsafe { give_info(occupancy, work_out) })
}
