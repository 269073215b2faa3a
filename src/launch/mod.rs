//! Kernel launches, with the bytes that they read and write.

mod direct;
mod enqueue;

use std::ffi::c_void;

use bytemuck::NoUninit;
use smallvec::SmallVec;

#[cfg(feature = "capi")]
pub(crate) use self::direct::{Gathered, Launchable, MOST_ARGUMENTS};
use self::enqueue::{check_shape, enqueue};
use crate::call::Call;
use crate::error::{Error, Result};
use crate::memory::{Buffer, Use};
use crate::module::Kernel;
use crate::stream::{Stream, Work};
use crate::sys::CUdeviceptr;

/// The shape of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct LaunchConfig {
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    pub(crate) shared_bytes: u32,
}

impl LaunchConfig {
    /// A grid of this many blocks, each of this many threads.
    pub fn new(grid: [u32; 3], block: [u32; 3]) -> Self {
        Self { grid, block, shared_bytes: 0 }
    }

    /// A row of blocks of 256, with a thread for each of `threads` items as far as a grid goes.
    pub fn linear(threads: usize) -> Self {
        Self::new([threads.div_ceil(256).clamp(1, i32::MAX as usize) as u32, 1, 1], [256, 1, 1])
    }

    /// Gives each block this much dynamic shared memory.
    pub fn shared_bytes(self, shared_bytes: u32) -> Self {
        Self { shared_bytes, ..self }
    }
}

/// One argument of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Arg<'a>(ArgKind<'a>);

#[derive(Clone, Copy, Debug)]
enum ArgKind<'a> {
    /// With its address, for the driver to read the parameter from.
    Pointer(Use<'a>, CUdeviceptr),
    Value(&'a [u8]),
    Indirect(Use<'a>),
}

impl<'a> Arg<'a> {
    /// The address of a buffer that the kernel only reads.
    #[inline]
    pub fn input<T>(buffer: &'a Buffer<T>) -> Self {
        Self::pointer(Use::read(buffer))
    }

    /// The address of a buffer that the kernel writes, and may read too.
    #[inline]
    pub fn output<T>(buffer: &'a Buffer<T>) -> Self {
        Self::pointer(Use::write(buffer))
    }

    /// A value, which is copied at the launch.
    #[inline]
    pub fn value<T: NoUninit>(value: &'a T) -> Self {
        Self::bytes(bytemuck::bytes_of(value))
    }

    /// No parameter, but memory that the kernel reaches in another way: through a table of
    /// pointers, a structure or a texture.
    #[inline]
    pub fn indirect(declared: Use<'a>) -> Self {
        Self(ArgKind::Indirect(declared))
    }

    #[inline]
    pub(crate) fn pointer(declared: Use<'a>) -> Self {
        Self(ArgKind::Pointer(declared, declared.address()))
    }

    #[inline]
    pub(crate) fn bytes(bytes: &'a [u8]) -> Self {
        Self(ArgKind::Value(bytes))
    }

    #[inline]
    fn size(&self) -> Option<usize> {
        match self.0 {
            ArgKind::Pointer(..) => Some(size_of::<CUdeviceptr>()),
            ArgKind::Value(bytes) => Some(bytes.len()),
            ArgKind::Indirect(_) => None,
        }
    }
}

impl Stream {
    /// Queues `kernel` after all earlier work that conflicts with its arguments. Does not block.
    ///
    /// ```no_run
    /// # use curail::{Arg, Buffer, Kernel, LaunchConfig, Stream};
    /// # fn example(stream: &Stream, scale: &Kernel, x: &Buffer<f32>, y: &Buffer<f32>) -> curail::Result<()> {
    /// let n = x.len() as u64;
    /// let args = [Arg::input(x), Arg::output(y), Arg::value(&n)];
    /// // SAFETY: `scale` reads n floats and writes n floats.
    /// unsafe { stream.launch(scale, LaunchConfig::linear(x.len()), &args) }
    /// # }
    /// ```
    ///
    /// # Errors
    /// From CUDA 12.4, the number and sizes of the arguments are checked against the kernel's.
    ///
    /// # Safety
    /// The arguments must be what the kernel expects, and it must touch memory only as declared.
    #[track_caller]
    pub unsafe fn launch(
        &self,
        kernel: &Kernel,
        config: LaunchConfig,
        args: &[Arg<'_>],
    ) -> Result<()> {
        let call = Call::new("launch");
        // SAFETY: the caller's promise.
        match unsafe { self.launch_directly((kernel, &config, args)) } {
            Some(outcome) => {
                outcome.map_err(|error| error.during(call.name).on(kernel.shared_label()))
            }
            // SAFETY: as above.
            None => unsafe { self.launch_in_full(call, kernel, config, args) },
        }
    }

    /// Takes any launch, and explains one that is wrong.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch).
    #[cold]
    #[inline(never)]
    pub(crate) unsafe fn launch_in_full(
        &self,
        call: Call,
        kernel: &Kernel,
        config: LaunchConfig,
        args: &[Arg<'_>],
    ) -> Result<()> {
        call.on(&kernel.0.label, |call| {
            let core = self.core();
            core.accept("the kernel", kernel.0.context.core())?;
            check_arguments(kernel, args)?;

            let mut uses: SmallVec<[Use; 8]> = SmallVec::new();
            let mut parameters: SmallVec<[*mut c_void; 16]> = SmallVec::new();
            for Arg(kind) in args {
                let parameter = match kind {
                    ArgKind::Pointer(declared, address) => {
                        declared.check_reachable(core)?;
                        uses.push(*declared);
                        std::ptr::from_ref(address).cast()
                    }
                    ArgKind::Value(bytes) => bytes.as_ptr(),
                    ArgKind::Indirect(declared) => {
                        uses.push(*declared);
                        continue;
                    }
                };
                parameters.push(parameter.cast_mut().cast());
            }

            self.submit(call.to(Work::Launch(kernel, &config)).using(&uses), |on| {
                uses.iter().for_each(|declared| declared.prefetch_if_it_pays(on));
                if on.capture.is_some() {
                    check_shape(on.gpu, kernel.as_raw(), config)?;
                }
                // SAFETY: the caller vouches for the arguments, which outlive this call.
                unsafe {
                    enqueue(core, kernel.as_raw(), || config, on.stream, parameters.as_mut_ptr())
                }
            })
        })
    }
}

#[inline]
fn check_arguments(kernel: &Kernel, args: &[Arg]) -> Result<()> {
    let given = || args.iter().filter_map(Arg::size);
    match &kernel.0.parameters {
        Some(expected) if !given().eq(expected.iter().copied()) => {
            let wrong = given()
                .zip(expected.iter())
                .enumerate()
                .find(|(_, (given, expected))| given != *expected);
            Err(Error::invalid(match wrong {
                Some((index, (given_size, expected_size))) if given().count() == expected.len() => {
                    format!(
                        "argument {index} has {given_size} bytes, but the kernel's parameter has {expected_size}"
                    )
                }
                _ => format!(
                    "{} arguments are given, but the kernel takes {}",
                    given().count(),
                    expected.len()
                ),
            }))
        }
        _ => Ok(()),
    }
}
