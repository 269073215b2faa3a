//! Kernel launches.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use curail_protocol::{AllocationKind, Counter, StepKind};
use curail_ptx::Shape;
use curail_ptx::footprint::Arguments;
use curail_sys::*;
use smallvec::SmallVec;

use super::module::{self, Function};
use super::{declarations, event, machine_code};
use crate::call::Call;
use crate::lookup::{check_context, stream_of};
use crate::model::kernel::Kernel;
use crate::model::memory::{Allocation, Evidence, PointerPlace, Touch};
use crate::model::streams::{Context, Stream, attribute};
use crate::model::{Gate, Model, is_like_jetson, model};
use crate::process::{ask, driver, in_context};
use crate::submit::{CompleteOnReturn, Request, is_recordable, submit_sized};
use crate::{log, observer};

/// No driver takes more bytes of parameters than this.
const LARGEST_BLOCK: usize = 32 << 10;

/// A launch as the driver takes it.
#[derive(Clone, Copy)]
pub(super) struct Launch {
    pub(super) function: CUfunction,
    pub(super) shape: Shape,
    pub(super) shared_bytes: u32,
    pub(super) values: *mut *mut c_void,
    pub(super) extra: *mut *mut c_void,
}

/// The launch whose shape is in the fields of `$it` that every such structure has.
macro_rules! launch_of {
    ($it:expr, $function:expr, $values:expr, $extra:expr) => {
        crate::hooks::launch::Launch {
            function: $function,
            shape: curail_ptx::Shape {
                grid: [$it.gridDimX, $it.gridDimY, $it.gridDimZ],
                block: [$it.blockDimX, $it.blockDimY, $it.blockDimZ],
            },
            shared_bytes: $it.sharedMemBytes,
            values: $values,
            extra: $extra,
        }
    };
}
pub(super) use launch_of;

hooks! {
    cuLaunchKernel => |call, it| launch_of!(it, it.f, it.kernelParams, it.extra).submit(call, it.hStream, &[], || it.forward(call));
    cuLaunchCooperativeKernel => |call, it| {
        launch_of!(it, it.f, it.kernelParams, std::ptr::null_mut()).submit(call, it.hStream, &[], || it.forward(call))
    };
    cuLaunchKernelEx => |call, it| it.config.as_ref().map(|config| {
        let attributes = if config.attrs.is_null() { &[] } else { std::slice::from_raw_parts(config.attrs, config.numAttrs as usize) };
        launch_of!(config, it.f, it.kernelParams, it.extra).submit(call, config.hStream, attributes, || it.forward(call))
    });
}

impl Launch {
    /// # Safety
    /// It must be a launch that the program is making, with these attributes.
    unsafe fn submit(
        self,
        call: &Call,
        handle: CUstream,
        attributes: &[CUlaunchAttribute],
        forward: impl FnOnce() -> bool,
    ) -> Option<()> {
        // SAFETY: the caller's promise.
        let (function, kernel) = unsafe { module::look_up(self.function) }?;
        let forward = || match declarations::DECLARED.get().and_then(|_| {
            // SAFETY: the caller's promise.
            stream_of(call, handle).zip(unsafe { self.block(&kernel) })
        }) {
            Some((stream, block)) => {
                // SAFETY: the caller's promise.
                let variables = unsafe { function.variables(call, &stream.context) };
                let variables = variables.as_deref().unwrap_or_default();
                let footprint =
                    kernel.footprint(self.shape, Arguments { parameters: &block, variables });
                declarations::check(
                    call.site(),
                    &kernel,
                    &stream,
                    footprint.as_deref(),
                    &block,
                    forward,
                )
            }
            None => forward(),
        };
        let describe = |stream: &Arc<Stream>| {
            // SAFETY: the caller's promise.
            let request =
                unsafe { self.request(call, (&function, &kernel), &stream.context, stream.id) };
            check_memory_context(call, &request, stream);
            request
        };
        let Some((_, op)) =
            submit_sized(call, handle, forward, describe, |stream| self.grid(&function, stream))
        else {
            if let (Some(CUDA_ERROR_INVALID_HANDLE | CUDA_ERROR_INVALID_CONTEXT), Some(home)) =
                (call.result.get(), &function.context)
            {
                check_context(call, "kernel", home, &stream_of(call, handle)?.context);
            }
            return None;
        };
        for attribute in attributes {
            // SAFETY: the id says which member is set. Such an event completes before its kernel does,
            // so this claims more order than there is.
            unsafe {
                match attribute.id {
                    CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT => {
                        event::complete_with(attribute.value.programmaticEvent.event, op)
                    }
                    CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT => {
                        event::complete_with(attribute.value.launchCompletionEvent.event, op)
                    }
                    _ => {}
                }
            }
        }
        Some(())
    }

    /// What it asks of the stream with this id.
    ///
    /// # Safety
    /// Its parameters must be those of `kernel`.
    pub(super) unsafe fn request(
        self,
        call: &Call,
        (function, kernel): (&Function, &Arc<Kernel>),
        context: &Context,
        stream: u64,
    ) -> Request {
        let mut request =
            Request { kernel: Some(kernel.clone()), ..Request::new(StepKind::Kernel) };
        request.operation.has_unknown_writes = true;
        // SAFETY: the caller's promise.
        let (block, variables) = unsafe { (self.block(kernel), function.variables(call, context)) };
        // SAFETY: the caller's promise.
        let constants = unsafe { function.constants(call, self.function, context) };
        if !observer::is_exact() {
            log::count(match (&block, &kernel.code) {
                (None, _) => Counter::LaunchesUnseen,
                (_, Some(_)) => Counter::LaunchesByCode,
                (_, None) => Counter::LaunchesByPointers,
            });
        }
        let Some(block) = block else { return request };
        let variables = variables.as_deref().unwrap_or_default();
        let arguments = Arguments { parameters: &block, variables };
        let footprint = kernel.footprint(self.shape, arguments);
        if let (Some(code), Some(footprint)) = (&kernel.code, &footprint) {
            request.peeks = footprint.peeks;
            request.operation.has_unknown_writes =
                code.has_atomics || footprint.is_partial || footprint.polls;
        }
        let Model { memory, textures, .. } = &*model();
        request.touches = kernel.touches(footprint.as_deref(), arguments, stream, memory);
        request.touches.extend(kernel.texture_touches(&block, textures, memory));
        if let Some(constants) = constants {
            machine_code::add_touches(&mut request.touches, kernel, &constants, &block, memory);
        }

        // A kernel and the CPU may hand work to each other through flags in memory that both reach.
        let points_to_pinned =
            |it: &Touch| it.evidence != Evidence::Exact && it.allocation.is_pinned();
        let can_hold_flag = |found: &Arc<Allocation>| {
            found.is_on_host()
                && !(found.kind == AllocationKind::Managed && is_like_jetson(context))
        };
        let reaches_host = || {
            kernel.words(&block).any(|(_, word, _)| memory.find(word).is_some_and(can_hold_flag))
        };
        match (&kernel.code, footprint) {
            (_, Some(footprint)) if footprint.polls => {
                request.operation.gate =
                    Some(if is_recordable(kernel) { Gate::Flag } else { Gate::Any })
            }
            (Some(code), _) if code.signals && reaches_host() => {
                log::count(Counter::Signalling);
                request.returns = CompleteOnReturn::WhenDone
            }
            (code, _)
                if code.as_ref().is_none_or(|code| code.may_poll)
                    && request.touches.iter().any(points_to_pinned) =>
            {
                request.operation.gate = Some(Gate::Host)
            }
            _ => {}
        }
        request
    }

    /// All of its parameters as the kernel gets them, if their sizes are known.
    ///
    /// # Safety
    /// As for [`request`](Self::request).
    unsafe fn block(self, kernel: &Kernel) -> Option<SmallVec<[u8; 1024]>> {
        // SAFETY: the caller's promise. `extra` has pairs of a key and a value, up to a null key.
        unsafe {
            if self.values.is_null() && !self.extra.is_null() {
                let pairs = (0..)
                    .map(|pair| self.extra.add(2 * pair))
                    .take_while(|key| **key != CU_LAUNCH_PARAM_END);
                let value = |wanted| {
                    pairs
                        .clone()
                        .find(|key| **key == wanted)
                        .map(|key| *key.add(1))
                        .filter(|value| !value.is_null())
                };
                let (start, size) = (
                    value(CU_LAUNCH_PARAM_BUFFER_POINTER)?,
                    *value(CU_LAUNCH_PARAM_BUFFER_SIZE)?.cast::<usize>(),
                );
                return (size <= LARGEST_BLOCK)
                    .then(|| SmallVec::from_slice(std::slice::from_raw_parts(start.cast(), size)));
            }
            let parameters = kernel
                .parameters
                .as_ref()
                .filter(|all| all.is_empty() || !self.values.is_null())?;
            let mut block = SmallVec::from_elem(
                0,
                parameters.iter().map(|parameter| parameter.end).max().unwrap_or(0),
            );
            for (index, parameter) in parameters.iter().enumerate() {
                let value = Some(*self.values.add(index)).filter(|value| !value.is_null())?;
                block[parameter.clone()]
                    .copy_from_slice(std::slice::from_raw_parts(value.cast(), parameter.len()));
            }
            Some(block)
        }
    }

    /// Its blocks, and how many of them the GPU holds at once.
    fn grid(self, function: &Function, stream: &Stream) -> Option<(u64, u64)> {
        let (threads, shared_bytes) =
            (self.shape.block.iter().product::<u32>() as i32, self.shared_bytes as usize);
        // SAFETY: the program is launching the kernel in the context, and the pointers are to live locals.
        let ask_driver = |_: &Driver| unsafe {
            let handle = match function.is_of_library {
                true => ask(|handle| driver().cuKernelGetFunction(handle, self.function.cast()))?,
                false => self.function,
            };
            ask(|blocks| {
                driver().cuOccupancyMaxActiveBlocksPerMultiprocessor(
                    blocks,
                    handle,
                    threads,
                    shared_bytes,
                )
            })
        };
        // SAFETY: as above.
        let on_each = unsafe { in_context(stream.context.handle(), ask_driver) }??;
        let multiprocessors =
            attribute(stream.context.device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
        Some((self.shape.grid.map(u64::from).iter().product(), (on_each * multiprocessors) as u64))
    }
}

/// A kernel cannot reach what another context of the same GPU has allocated.
fn check_memory_context(call: &Call, request: &Request, stream: &Stream) {
    for Touch { allocation, evidence, .. } in &request.touches {
        let is_sure = matches!(
            evidence,
            Evidence::Exact | Evidence::Pointer { place: PointerPlace::Plain, .. }
        );
        let home = allocation
            .context
            .as_ref()
            .filter(|home| home.device == stream.context.device && !home.has_aliases.load(Relaxed));
        if let Some(home) = home.filter(|_| is_sure && allocation.kind == AllocationKind::Device) {
            check_context(call, "allocation", home, &stream.context);
        }
    }
}
