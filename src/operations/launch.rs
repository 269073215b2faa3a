//! Kernel launches, with the bytes that they read and write.

use super::capture;
use super::launch_arguments::{self, Arg, Arguments, CheckedArguments};
use super::launch_config::{LaunchConfig, check_shape, enqueue_launch};
use super::request::{OperationKind, Request};
use crate::base::call::Call;
use crate::base::error::Result;
use crate::base::watcher;
use crate::objects::kernel::{Kernel, KernelRef};
use crate::objects::recording::Recording;
use crate::objects::stream::Stream;
use crate::objects::usage::Use;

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
        // SAFETY: the caller's promise.
        Call::new("launch").on(&kernel.0.label, |call| unsafe {
            self.launch_with(call, KernelRef::Loaded(kernel), &config, args, |&arg, list| {
                list.add(arg)
            })
        })
    }

    /// Launches with the argument that `add` gives for each of `given`.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch), and a raw kernel must work in the stream's context.
    #[inline(always)]
    pub(crate) unsafe fn launch_with<'a, T>(
        &self,
        call: Call,
        kernel: KernelRef,
        config: &LaunchConfig,
        given: &[T],
        add: impl Fn(&T, &mut Arguments<'_, 'a>) -> Result<()>,
    ) -> Result<()> {
        let (core, mut expected) = (self.core(), None);
        if let KernelRef::Loaded(Kernel(kernel)) = kernel {
            core.accept("the kernel", kernel.context.core())?;
            expected = kernel.parameters.as_deref();
        }
        // A graph may later be replayed on an out-of-order stream, whichever stream it is captured on.
        let seeks_undeclared = self.set.is_some() || capture::is_any_open();
        // SAFETY: the caller's promise.
        launch_arguments::check(core, seeks_undeclared, expected, given, add, |arguments| unsafe {
            self.submit_launch(call, &kernel, config, arguments)
        })
    }

    /// # Safety
    /// As for [`launch_with`](Self::launch_with).
    #[inline(never)]
    unsafe fn submit_launch(
        &self,
        call: Call,
        kernel: &KernelRef,
        config: &LaunchConfig,
        arguments: &CheckedArguments,
    ) -> Result<()> {
        let request = call.to(OperationKind::Launch(kernel, config)).using(arguments.uses);
        self.submit(
            Request { has_undeclared_memory: arguments.has_undeclared_memory, ..request },
            #[inline(always)]
            move |on| {
                arguments.uses.iter().for_each(|declared| declared.prefetch_if_it_pays(on));
                if let Some(recording) = on.capture {
                    keep_for_replays(recording, *kernel, arguments);
                    // SAFETY: the kernel is live.
                    unsafe { check_shape(on.gpu, kernel.function(on.gpu), config) }?;
                }
                let declare = || arguments.uses.iter().filter_map(Use::declaration).collect();
                // SAFETY: the caller vouches for the arguments, which outlive this call.
                watcher::with_declarations(declare, || unsafe {
                    enqueue_launch(on.gpu, *kernel, config, on.stream, arguments.parameters)
                })
            },
        )
    }
}

#[cold]
fn keep_for_replays(recording: &Recording, kernel: KernelRef, arguments: &CheckedArguments) {
    if let KernelRef::Loaded(kernel) = kernel {
        recording.keep(kernel.0.clone());
    }
    for &object in arguments.textures {
        recording.keep(object.clone());
    }
}
