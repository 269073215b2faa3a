//! Modules and libraries: which kernel a handle names, and where its PTX is.

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use curail_ptx::footprint::Program;
use curail_ptx::image::{self, PackedPtx};
use curail_ptx::tree;
use curail_sys::*;
use rustc_hash::FxHashMap;

use crate::call::Call;
use crate::model::kernel::Kernel;
use crate::model::streams::{Context, attribute};
use crate::process::{ask, driver, lock};
use crate::site;
use crate::submit::current_context;

/// More PTX than this is a library's. It would take longer to unpack than its kernels take to run.
const LARGEST_PTX: usize = 8 << 20;

static LOADED: LazyLock<Mutex<Loaded>> = LazyLock::new(Mutex::default);

/// Modules and libraries, and functions and kernels, by their handles.
#[derive(Default)]
struct Loaded {
    modules: FxHashMap<usize, Arc<Module>>,
    functions: FxHashMap<usize, Function>,
}

#[derive(Default)]
struct Module {
    /// With `-rdc=true`, a module is linked from several files.
    packed: Vec<PackedPtx>,
    files: OnceLock<Vec<tree::Module>>,
}

#[derive(Clone)]
pub(super) struct Function {
    /// The handle of its module or library, or zero.
    owner: usize,
    /// A library's kernel has none, and runs in any.
    pub(super) context: Option<Arc<Context>>,
    pub(super) is_of_library: bool,
    source: Arc<Source>,
}

/// What a kernel and its functions in all contexts share.
struct Source {
    name: String,
    module: Arc<Module>,
    kernel: OnceLock<Arc<Kernel>>,
}

hooks! {
    cuModuleLoadData | cuModuleLoadDataEx => |call, it| it.forward(call).then(|| add_module((*it.module).addr(), || ptx_at(it.image)));
    cuModuleLoadFatBinary => |call, it| it.forward(call).then(|| add_module((*it.module).addr(), || ptx_at(it.fatCubin)));
    cuLibraryLoadData => |call, it| it.forward(call).then(|| add_module((*it.library).addr(), || ptx_at(it.code)));
    cuModuleLoad => |call, it| it.forward(call).then(|| add_module((*it.module).addr(), || ptx_in_file(it.fname)));
    cuLibraryLoadFromFile => |call, it| it.forward(call).then(|| add_module((*it.library).addr(), || ptx_in_file(it.fileName)));
    cuLibraryGetModule => |call, it| it.forward(call).then(|| {
        let modules = &mut lock(&LOADED).modules;
        modules.get(&it.library.addr()).cloned().map(|library| modules.insert((*it.pMod).addr(), library))
    });
    cuModuleUnload => |_call, it| unload(it.hmod.addr());
    cuLibraryUnload => |_call, it| unload(it.library.addr());
    cuModuleGetFunction => |call, it| {
        it.forward(call).then(|| add_function((*it.hfunc).addr(), it.hmod.addr(), CStr::from_ptr(it.name), Some(call)))
    };
    cuLibraryGetKernel => |call, it| {
        it.forward(call).then(|| add_function((*it.pKernel).expose_provenance(), it.library.addr(), CStr::from_ptr(it.name), None))
    };
    cuKernelGetFunction => |call, it| it.forward(call).then(|| {
        let (context, functions) = (current_context(call), &mut lock(&LOADED).functions);
        let function = Function { context, is_of_library: false, ..functions.get(&it.kernel.addr())?.clone() };
        functions.insert((*it.pFunc).addr(), function)
    });
}

/// NVIDIA's libraries have too much PTX to keep.
fn add_module(handle: usize, ptx: impl FnOnce() -> Vec<PackedPtx>) {
    let packed = (!site::is_called_by_vendor()).then(ptx).unwrap_or_default();
    lock(&LOADED).modules.insert(handle, Module { packed, ..Module::default() }.into());
}

/// A function whose owner is unknown may have been this one's, so it is forgotten too.
fn unload(handle: usize) {
    let mut loaded = lock(&LOADED);
    loaded.modules.remove(&handle);
    loaded.functions.retain(|_, function| ![0, handle].contains(&function.owner));
}

/// Forgets the functions of a context that has ended, whose handles may be used again.
pub(super) fn forget_functions_of(context: &Context) {
    let is_kept = |function: &Function| {
        function.context.as_ref().map_or(function.owner != 0, |own| own.id != context.id)
    };
    lock(&LOADED).functions.retain(|_, function| is_kept(function));
}

/// With a `call`, it is a function of the current context, and otherwise a library's kernel.
fn add_function(handle: usize, owner: usize, name: &CStr, call: Option<&Call>) {
    let (context, name, mut loaded) =
        (call.and_then(current_context), name.to_string_lossy(), lock(&LOADED));
    if !loaded
        .functions
        .get(&handle)
        .is_some_and(|known| known.owner == owner && known.source.name == name)
    {
        let module = loaded.modules.get(&owner).cloned().unwrap_or_default();
        let source = Source { name: name.into(), module, kernel: OnceLock::new() }.into();
        loaded
            .functions
            .insert(handle, Function { owner, context, is_of_library: call.is_none(), source });
    }
}

/// # Safety
/// `image` must be one that the driver has just loaded.
unsafe fn ptx_at(image: *const c_void) -> Vec<PackedPtx> {
    // SAFETY: the caller's promise.
    unsafe { image::images_at(image) }.into_iter().flat_map(ptx_in).collect()
}

/// # Safety
/// `path` must be a C string.
unsafe fn ptx_in_file(path: *const c_char) -> Vec<PackedPtx> {
    // SAFETY: the caller's promise.
    let path = OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes());
    std::fs::read(path).map(|image| ptx_in(&image)).unwrap_or_default()
}

fn ptx_in(image: &[u8]) -> Vec<PackedPtx> {
    let capability = [
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
    ];
    let [major, minor] = capability.map(|which| attribute(0, which) as u32);
    let mut found = image::find_ptx(image, 10 * major + minor);
    found.retain(|ptx| ptx.size <= LARGEST_PTX);
    found
}

/// The function or the library's kernel that `handle` names, and what is known of its code.
///
/// # Safety
/// The program must be about to give the driver the same handle.
pub(super) unsafe fn look_up(handle: CUfunction) -> Option<(Function, Arc<Kernel>)> {
    let known = lock(&LOADED).functions.get(&handle.addr()).cloned();
    let function = known.or_else(|| {
        (!handle.is_null()).then_some(())?;
        // SAFETY: the caller's promise. Each of the two calls refuses the other's kind of handle.
        let (name, is_of_library) = unsafe {
            let of_function = ask(|name| driver().cuFuncGetName(name, handle));
            let of_kernel = of_function
                .is_none()
                .then(|| ask(|name| driver().cuKernelGetName(name, handle.cast())))
                .flatten();
            (
                of_function.or(of_kernel).map_or(c"", |name| CStr::from_ptr(name)),
                of_kernel.is_some(),
            )
        };
        let name = name.to_string_lossy().into_owned();
        let source = source_in_library(handle, &name).unwrap_or_else(|| {
            Source { name, module: Arc::default(), kernel: OnceLock::new() }.into()
        });
        let function = Function { owner: 0, context: None, is_of_library, source };
        Some(lock(&LOADED).functions.entry(handle.addr()).or_insert(function).clone())
    })?;
    let Source { name, module, kernel } = &*function.source;
    let kernel = kernel.get_or_init(|| {
        let parse = |ptx: &PackedPtx| tree::Module::parse(ptx.unpack()?).ok();
        let files = module.files.get_or_init(|| module.packed.iter().filter_map(parse).collect());
        let code = files.iter().find_map(|file| Program::of(file, file.kernel(name)?));
        // SAFETY: the caller's promise.
        Kernel::new(name.clone(), unsafe { parameters(handle, function.is_of_library) }, code)
            .into()
    });
    let kernel = kernel.clone();
    Some((function, kernel))
}

/// A graph's node names a library's kernel by its function in the current context.
fn source_in_library(function: CUfunction, name: &str) -> Option<Arc<Source>> {
    let namesakes: Vec<_> = (lock(&LOADED).functions.iter())
        .filter(|(_, known)| known.is_of_library && known.source.name == name)
        .map(|(&kernel, known)| {
            (std::ptr::with_exposed_provenance_mut(kernel), known.source.clone())
        })
        .collect();
    // SAFETY: a kernel is forgotten when its library is unloaded, and the pointer is to a live local.
    let function_of = |kernel| ask(|found| unsafe { driver().cuKernelGetFunction(found, kernel) });
    namesakes
        .into_iter()
        .find(|&(kernel, _)| function_of(kernel) == Some(function))
        .map(|(_, source)| source)
}

/// Drivers can say from CUDA 12.4.
///
/// # Safety
/// As for [`look_up`].
unsafe fn parameters(handle: CUfunction, is_of_library: bool) -> Option<Vec<Range<usize>>> {
    let mut all = Vec::new();
    loop {
        let (mut offset, mut size) = (0, 0);
        // SAFETY: the caller's promise, and the pointers are to live locals.
        let result = unsafe {
            match is_of_library {
                true => {
                    driver().cuKernelGetParamInfo(handle.cast(), all.len(), &mut offset, &mut size)
                }
                false => driver().cuFuncGetParamInfo(handle, all.len(), &mut offset, &mut size),
            }
        };
        match result {
            CUDA_SUCCESS => all.push(offset..offset + size),
            CUDA_ERROR_INVALID_VALUE => return Some(all),
            _ => return None,
        }
    }
}
