//! The kernels and variables that nvcc's start-up code registers, by their addresses on the host.
//!
//! Each fatbin becomes a library of the driver when something of it is first used.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::Mutex;

use crate::context::{current, lock};
use crate::entry::*;
use crate::memory::is_managed;

static REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { fatbins: BTreeMap::new(), symbols: BTreeMap::new() });

struct Registry {
    /// By the address of each one's wrapper, which is also its handle.
    fatbins: BTreeMap<usize, Option<CUlibrary>>,
    symbols: BTreeMap<usize, Symbol>,
}

// SAFETY: the driver's handles can be used from any thread.
unsafe impl Send for Registry {}

struct Symbol {
    fatbin: usize,
    name: CString,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// With its handle, once that has been looked up.
    Kernel(Option<CUkernel>),
    Variable,
    /// The host has a pointer to it, which is set when its module is loaded.
    Managed,
}

impl Registry {
    fn library(&mut self, fatbin: usize) -> Result<CUlibrary> {
        let known = self.fatbins.get_mut(&fatbin).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
        let (options, values) = (std::ptr::null_mut(), std::ptr::null_mut());
        // SAFETY: a registered wrapper stays until it is unregistered, and there are no options.
        let load = |library| unsafe {
            cu::cuLibraryLoadData(library, fatbin as _, options, values, 0, options, values, 0)
        };
        Ok(*known.insert(known.map_or_else(|| get(load), Ok)?))
    }

    fn variable(&mut self, host: usize) -> Result<(CUdeviceptr, usize)> {
        let symbol = self
            .symbols
            .get(&host)
            .filter(|symbol| !matches!(symbol.kind, Kind::Kernel(_)))
            .ok_or(INVALID_SYMBOL)?;
        let (name, mut address, mut size) = (symbol.name.clone(), 0, 0);
        let library = self.library(symbol.fatbin)?;
        // SAFETY: the library is loaded, and the pointers are to live locals.
        unsafe { cu::cuLibraryGetGlobal(&mut address, &mut size, library, name.as_ptr()) }
            .map(|()| (address, size))
    }
}

/// The kernel that a `__global__` function stands for. A kernel's own handle stands for itself.
pub fn kernel(host: *const c_void) -> Result<CUkernel> {
    let registry = &mut lock(&REGISTRY);
    match registry.symbols.get(&host.addr()) {
        Some(&Symbol { kind: Kind::Kernel(Some(known)), .. }) => Ok(known),
        Some(&Symbol { kind: Kind::Kernel(None), fatbin, .. }) => {
            let (library, symbol) =
                (registry.library(fatbin)?, given(registry.symbols.get_mut(&host.addr()))?);
            // SAFETY: the library is loaded, and the pointer is to a live local.
            let kernel = get(|kernel| unsafe {
                cu::cuLibraryGetKernel(kernel, library, symbol.name.as_ptr())
            })?;
            symbol.kind = Kind::Kernel(Some(kernel));
            Ok(kernel)
        }
        _ if registry
            .symbols
            .values()
            .any(|symbol| symbol.kind == Kind::Kernel(Some(host as _))) =>
        {
            Ok(host as _)
        }
        _ => Err(INVALID_DEVICE_FUNCTION),
    }
}

/// The same kernel's function in the current context.
pub fn function(host: *const c_void) -> Result<CUfunction> {
    let kernel = kernel(host)?;
    // SAFETY: the kernel's library is loaded, and the pointer is to a live local.
    get(|function| unsafe { cu::cuKernelGetFunction(function, kernel) })
}

/// The address and the size of a variable in the current context.
pub fn variable(host: *const c_void) -> Result<(CUdeviceptr, usize)> {
    let registry = &mut lock(&REGISTRY);
    // A program names a managed variable by its real address, since it knows it only through the pointer.
    let is_pointer = |(&key, symbol): (&usize, &Symbol)| {
        // SAFETY: such a key is the address of that pointer.
        (symbol.kind == Kind::Managed && unsafe { *(key as *const usize) } == host.addr())
            .then_some(key)
    };
    let key = if registry.symbols.contains_key(&host.addr()) {
        None
    } else {
        registry.symbols.iter().find_map(is_pointer)
    };
    registry.variable(key.unwrap_or(host.addr()))
}

/// # Safety
/// `name` must be a C string.
unsafe fn register(fatbin: usize, host: usize, name: *const c_char, kind: Kind) {
    // SAFETY: the caller's promise.
    let name = unsafe { CStr::from_ptr(name) }.into();
    lock(&REGISTRY).symbols.insert(host, Symbol { fatbin, name, kind });
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinary(wrapper: usize) -> usize {
    lock(&REGISTRY).fatbins.insert(wrapper, None);
    wrapper
}

/// The library stays loaded, since this is also called while the process exits, with kernels still queued.
#[unsafe(no_mangle)]
extern "C" fn __cudaUnregisterFatBinary(fatbin: usize) {
    let registry = &mut lock(&REGISTRY);
    registry.fatbins.remove(&fatbin);
    registry.symbols.retain(|_, symbol| symbol.fatbin != fatbin);
}

/// A reset frees the device's managed variables. The host reads their pointers without asking again, so
/// those that have been set are made to point to new ones.
pub fn renew_managed_variables() -> Result {
    let registry = &mut lock(&REGISTRY);
    let managed = registry.symbols.iter().filter(|(_, symbol)| symbol.kind == Kind::Managed);
    // SAFETY: nvcc's code has registered each key as the place of a variable's address.
    let pointers = managed.map(|(&key, _)| (key, unsafe { &mut *(key as *mut CUdeviceptr) }));
    // All are sorted out first, because a new variable may get the address of another's old one.
    let freed =
        pointers.filter(|(_, pointer)| **pointer != 0 && is_managed(**pointer) == Ok(false));
    for (key, pointer) in Vec::from_iter(freed) {
        current()?;
        *pointer = registry.variable(key)?.0;
    }
    Ok(())
}

/// The host calls this before it first uses a managed variable.
#[unsafe(no_mangle)]
extern "C" fn __cudaInitModule(fatbin: usize) -> bool {
    let set_pointers = || {
        current()?;
        let registry = &mut lock(&REGISTRY);
        let managed = registry
            .symbols
            .iter()
            .filter(|(_, symbol)| (symbol.fatbin, symbol.kind) == (fatbin, Kind::Managed));
        for pointer in Vec::from_iter(managed.map(|(&pointer, _)| pointer)) {
            // SAFETY: nvcc's code has registered this as the place of the variable's address.
            unsafe { *(pointer as *mut CUdeviceptr) = registry.variable(pointer)?.0 };
        }
        Ok(())
    };
    call("", set_pointers) == CUDA_SUCCESS
}

// Each has more parameters than are named here. None of them says anything that the PTX does not.
exports! {
    fn __cudaRegisterFatBinaryEnd | __cudaRegisterHostVar() { Ok(()) }
    fn __cudaRegisterFunction(fatbin: usize, host: usize, _device: usize, name: *const c_char) { register(fatbin, host, name, Kind::Kernel(None)); Ok(()) }
    fn __cudaRegisterVar(fatbin: usize, host: usize, _device: usize, name: *const c_char) { register(fatbin, host, name, Kind::Variable); Ok(()) }
    fn __cudaRegisterManagedVar(fatbin: usize, pointer: usize, _device: usize, name: *const c_char) { register(fatbin, pointer, name, Kind::Managed); Ok(()) }
    fn cudaGetKernel(out: Out<CUkernel>, host: *const c_void) { put(out, kernel(host)?) }
}

exports! { in_context:
    fn cudaGetFuncBySymbol(out: Out<CUfunction>, host: *const c_void) { put(out, function(host)?) }
    fn cudaGetSymbolAddress(address: Out<CUdeviceptr>, host: *const c_void) { put(address, variable(host)?.0) }
    fn cudaGetSymbolSize(size: Out<usize>, host: *const c_void) { put(size, variable(host)?.1) }
}
