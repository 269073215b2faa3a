//! Kernel launches, with the bytes that they read and write.

use std::ffi::c_void;
use std::sync::Arc;

use bytemuck::NoUninit;
use curail_order::Access;
use smallvec::SmallVec;

use super::launch_config::{LaunchConfig, check_shape, enqueue_launch};
use super::submit::OperationKind;
use crate::base::call::Call;
use crate::base::error::{Error, Result};
use crate::driver::sys::CUdeviceptr;
use crate::objects::buffer::Buffer;
use crate::objects::kernel::{Kernel, KernelRef};
use crate::objects::recording::Recording;
use crate::objects::stream::Stream;
use crate::objects::texture::{Surface, Texture, TextureObject};
use crate::objects::usage::Use;

/// One argument of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Arg<'a>(ArgKind<'a>);

#[derive(Clone, Copy, Debug)]
#[repr(u8)]
enum ArgKind<'a> {
    /// With its address, for the driver to read the parameter from.
    Pointer(Use<'a>, CUdeviceptr),
    Value(&'a [u8]),
    /// The driver's own work leaves the CPU unable to predict a jump through a table. With only three
    /// kinds here, the compiler makes none.
    Rare(RareArg<'a>),
}

#[derive(Clone, Copy, Debug)]
enum RareArg<'a> {
    Indirect(Use<'a>),
    Texture(&'a Arc<TextureObject>, Access),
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

    /// A texture object, whose buffer the kernel reads.
    #[inline]
    pub fn texture(texture: &'a Texture) -> Self {
        Self(ArgKind::Rare(RareArg::Texture(&texture.0, Access::Read)))
    }

    /// A surface object, whose array the kernel reads or writes.
    #[inline]
    pub fn surface(surface: &'a Surface, access: Access) -> Self {
        Self(ArgKind::Rare(RareArg::Texture(&surface.0, access)))
    }

    /// No parameter, but memory that the kernel reaches in another way: through a table of
    /// pointers or a structure, or as a variable of its module.
    #[inline]
    pub fn indirect(declared: Use<'a>) -> Self {
        Self(ArgKind::Rare(RareArg::Indirect(declared)))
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
            ArgKind::Pointer(..) | ArgKind::Rare(RareArg::Texture(..)) => {
                Some(size_of::<CUdeviceptr>())
            }
            ArgKind::Value(bytes) => Some(bytes.len()),
            ArgKind::Rare(RareArg::Indirect(_)) => None,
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
        Call::new("launch").on(&kernel.0.label, |call| {
            self.core().accept("the kernel", kernel.0.context.core())?;
            check_arguments(kernel, args)?;
            // SAFETY: the caller's promise.
            unsafe { self.submit_launch(call, KernelRef::Loaded(kernel), &config, args) }
        })
    }

    /// # Safety
    /// As for [`launch`](Self::launch), and the kernel must work in the stream's context.
    pub(crate) unsafe fn submit_launch(
        &self,
        call: Call,
        kernel: KernelRef,
        config: &LaunchConfig,
        args: &[Arg<'_>],
    ) -> Result<()> {
        let core = self.core();
        let mut uses: SmallVec<[Use; 8]> = SmallVec::new();
        let mut parameters: SmallVec<[*const c_void; 16]> = SmallVec::new();
        for Arg(kind) in args {
            match kind {
                ArgKind::Pointer(declared, address) => {
                    declared.check_reachable(core)?;
                    uses.push(*declared);
                    parameters.push(std::ptr::from_ref(address).cast());
                }
                ArgKind::Value(bytes) => parameters.push(bytes.as_ptr().cast()),
                ArgKind::Rare(RareArg::Indirect(declared)) => uses.push(*declared),
                ArgKind::Rare(RareArg::Texture(object, access)) => {
                    core.accept("the texture or surface", object.buffer.context().core())?;
                    uses.push(object.buffer.all(*access));
                    parameters.push(std::ptr::from_ref(&object.raw).cast());
                }
            }
        }

        let parameters = parameters.as_mut_ptr().cast();
        self.submit(call.to(OperationKind::Launch(kernel, config)).using(&uses), |on| {
            uses.iter().for_each(|declared| declared.prefetch_if_it_pays(on));
            if let Some(recording) = on.capture {
                keep_for_replays(recording, kernel, args);
                // SAFETY: the kernel is live.
                unsafe { check_shape(on.gpu, kernel.function(on.gpu), config) }?;
            }
            // SAFETY: the caller vouches for the arguments, which outlive this call.
            unsafe { enqueue_launch(on.gpu, kernel, config, on.stream, parameters) }
        })
    }
}

#[cold]
fn keep_for_replays(recording: &Recording, kernel: KernelRef, args: &[Arg]) {
    if let KernelRef::Loaded(kernel) = kernel {
        recording.keep(kernel.0.clone());
    }
    for Arg(kind) in args {
        if let ArgKind::Rare(RareArg::Texture(object, _)) = *kind {
            recording.keep(object.clone());
        }
    }
}

#[inline]
fn check_arguments(kernel: &Kernel, args: &[Arg]) -> Result<()> {
    match &kernel.0.parameters {
        Some(expected) if !args.iter().filter_map(Arg::size).eq(expected.iter().copied()) => {
            Err(describe_mismatch(args, expected))
        }
        _ => Ok(()),
    }
}

#[cold]
fn describe_mismatch(args: &[Arg], expected: &[usize]) -> Error {
    let given: Vec<usize> = args.iter().filter_map(Arg::size).collect();
    let wrong = given.iter().zip(expected).position(|(given, expected)| given != expected);
    Error::invalid(match wrong.filter(|_| given.len() == expected.len()) {
        Some(index) => format!(
            "argument {index} has {} bytes, but the kernel's parameter has {}",
            given[index], expected[index]
        ),
        None => {
            format!("{} arguments are given, but the kernel takes {}", given.len(), expected.len())
        }
    })
}
