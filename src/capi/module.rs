//! Modules and their kernels and variables.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use super::arguments::{self, array, give, text};
use super::buffer::{BUFFERS, curail_buffer};
use super::context::{CONTEXTS, curail_context};
use super::guard::{destroy, guard};
use super::status::curail_status;
use super::table::{Kind, Table};
use crate::sys::{CUfunc_st, CUmod_st};
use crate::{Kernel, Module};

/// Loaded GPU code.
pub struct curail_module;

/// A kernel, ready to launch. Its default label (see `curail_set_label`) is the kernel's name.
pub struct curail_kernel;

pub(super) static MODULES: Table<curail_module, Module> = Table::new(Kind::Module);
pub(super) static KERNELS: Table<curail_kernel, Kernel> = Table::new(Kind::Kernel);

/// Loads PTX, a cubin or a fatbin from memory. PTX need not be NUL-terminated, and may have been
/// saved on Windows. Broken code returns `CURAIL_ERROR_INVALID_CODE`, and the error message
/// includes the compiler's log.
///
/// Blocks while the driver compiles, and until running kernels finish. Other threads' launches
/// stall meanwhile, so load modules at start-up.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_module_load(
    context: *mut curail_context,
    image: *const c_void,
    size: usize,
    module: Option<&mut MaybeUninit<*mut curail_module>>,
) -> curail_status {
    guard("load a module", |_| {
        let context = CONTEXTS.get(context)?;
        // SAFETY: the caller passes `size` bytes from a CUDA compiler.
        let load = || unsafe { Module::load(&context, array(image.cast(), size, "the image")?) };
        give(module, || Ok(MODULES.insert(load()?)))
    })
}

/// Like `curail_module_load`, and blocks in the same way, but reads the code from a file. The
/// module's label is set to `path`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_module_load_file(
    context: *mut curail_context,
    path: *const c_char,
    module: Option<&mut MaybeUninit<*mut curail_module>>,
) -> curail_status {
    guard("load a module", |_| {
        let context = CONTEXTS.get(context)?;
        // SAFETY: the caller passes a C string, which names a file from a CUDA compiler.
        let load = || unsafe { Module::load_file(&context, arguments::path(path)?) };
        give(module, || Ok(MODULES.insert(load()?)))
    })
}

/// Wraps someone else's module of `context`, which must stay loaded while its kernels are in use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_module_borrow(
    context: *mut curail_context,
    raw: *mut CUmod_st,
    module: Option<&mut MaybeUninit<*mut curail_module>>,
) -> curail_status {
    guard("borrow a module", |_| {
        let context = CONTEXTS.get(context)?;
        // SAFETY: the caller's promise.
        give(module, || Ok(MODULES.insert(unsafe { Module::borrow(&context, raw) }?)))
    })
}

/// Releases the handle. The module stays loaded while any of its kernels or variables has a handle,
/// or is used by unfinished work.
#[unsafe(no_mangle)]
pub extern "C" fn curail_module_destroy(module: *mut curail_module) -> curail_status {
    destroy("destroy the module", &MODULES, module)
}

/// The driver's `CUmodule`, valid while the handle lives.
#[unsafe(no_mangle)]
pub extern "C" fn curail_module_get_raw(
    module: *mut curail_module,
    raw: Option<&mut MaybeUninit<*mut CUmod_st>>,
) -> curail_status {
    guard("get the raw module", |_| give(raw, || Ok(MODULES.get(module)?.as_raw())))
}

/// Makes a buffer over the `__device__` or `__constant__` variable called `name`, or returns
/// `CURAIL_ERROR_NOT_FOUND`. Loading the variable may block until running kernels finish.
///
/// Work on all buffers over one variable is ordered together. When you launch a kernel that uses
/// the variable, declare the buffer with `curail_indirect`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_module_get_global(
    module: *mut curail_module,
    name: *const c_char,
    buffer: Option<&mut MaybeUninit<*mut curail_buffer>>,
) -> curail_status {
    guard("look up a variable", |_| {
        // SAFETY: the caller passes a C string.
        let (module, name) = (MODULES.get(module)?, unsafe { text(name, "the name") }?);
        give(buffer, || Ok(BUFFERS.insert(module.global(&name.to_string_lossy())?)))
    })
}

/// Finds the kernel called `name`, or returns `CURAIL_ERROR_NOT_FOUND`.
///
/// The kernel is loaded right away, which may block until running kernels finish. Its first launch
/// then does not have to block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_kernel_load(
    module: *mut curail_module,
    name: *const c_char,
    kernel: Option<&mut MaybeUninit<*mut curail_kernel>>,
) -> curail_status {
    guard("look up a kernel", |_| {
        // SAFETY: the caller passes a C string.
        let (module, name) = (MODULES.get(module)?, unsafe { text(name, "the name") }?);
        give(kernel, || Ok(KERNELS.insert(module.kernel(&name.to_string_lossy())?)))
    })
}

/// Wraps a kernel that someone else has loaded in `context`, such as one from
/// `cudaGetFuncBySymbol`. `raw` may also be a `CUkernel`, cast as for `cuLaunchKernel`. The kernel
/// must stay loaded while it is in use.
///
/// If the driver has not loaded the kernel yet, this call loads it, and may block until running
/// kernels finish.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_kernel_borrow(
    context: *mut curail_context,
    raw: *mut CUfunc_st,
    kernel: Option<&mut MaybeUninit<*mut curail_kernel>>,
) -> curail_status {
    guard("borrow a kernel", |_| {
        let context = CONTEXTS.get(context)?;
        // SAFETY: the caller's promise.
        give(kernel, || Ok(KERNELS.insert(unsafe { Kernel::borrow(&context, raw) }?)))
    })
}

/// Releases the handle. Launches that are queued go on.
#[unsafe(no_mangle)]
pub extern "C" fn curail_kernel_destroy(kernel: *mut curail_kernel) -> curail_status {
    destroy("destroy the kernel", &KERNELS, kernel)
}

/// The driver's `CUfunction`, valid while the handle lives.
#[unsafe(no_mangle)]
pub extern "C" fn curail_kernel_get_raw(
    kernel: *mut curail_kernel,
    raw: Option<&mut MaybeUninit<*mut CUfunc_st>>,
) -> curail_status {
    guard("get the raw kernel", |_| give(raw, || Ok(KERNELS.get(kernel)?.as_raw())))
}
