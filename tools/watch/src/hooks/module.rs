//! Modules and libraries: which kernel a handle names, and where its PTX is.

use std::ffi::{CStr, CString, OsStr, c_char, c_void};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use curail_ptx::footprint::Program;
use curail_ptx::image::{self, PackedPtx};
use curail_ptx::link::Code;
use curail_ptx::tree::{self, Space};
use curail_sys::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::machine_code::{Constants, PatchedKernel};
use crate::call::Call;
use crate::lookup::current_context;
use crate::model::kernel::Kernel;
use crate::model::model;
use crate::model::streams::{Context, attribute};
use crate::process::{ask, driver, in_context, lock};
use crate::{observer, site};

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
    handle: usize,
    is_library: bool,
    /// With `-rdc=true`, a module is linked from several files.
    packed: Vec<PackedPtx>,
    code: OnceLock<Code>,
    /// The ids of the contexts in which all of its variables have joined the model.
    contexts: Mutex<FxHashSet<u64>>,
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
    /// The addresses of the kernel's variables, by the id of the context.
    variables: Mutex<FxHashMap<u64, Arc<[Option<u64>]>>>,
    /// The same for the constants that its machine code reads.
    constants: Mutex<FxHashMap<u64, Arc<Constants>>>,
}

impl Source {
    fn new(name: String, module: Arc<Module>) -> Arc<Self> {
        let (kernel, variables, constants) = Default::default();
        Self { name, module, kernel, variables, constants }.into()
    }
}

impl Function {
    /// The addresses in `context` of the variables that its code refers to. Their memory joins the model.
    ///
    /// # Safety
    /// The program must be about to use the function in that context.
    pub(super) unsafe fn variables(
        &self,
        call: &Call,
        context: &Context,
    ) -> Option<Arc<[Option<u64>]>> {
        let Source { module, kernel, variables, .. } = &*self.source;
        let find = |name: &String| {
            // SAFETY: the caller's promise, so the module is loaded.
            let address = unsafe { module.variable(&CString::new(name.as_str()).ok()?) }?;
            let is_known = model().memory.find(address).is_some();
            (is_known || super::memory::adopt(call, address).is_some()).then_some(address)
        };
        // A recording also shows the variables that a kernel reaches through pointers.
        if observer::is_exact() && lock(&module.contexts).insert(context.id) {
            let all = module
                .code
                .get()
                .into_iter()
                .flat_map(|code| &code.files)
                .flat_map(|it| &it.variables);
            let plain = all
                .filter(|it| matches!(it.space, Space::Global | Space::Constant) && !it.is_managed);
            // SAFETY: the caller's promise.
            unsafe { in_context(context.handle(), |_| plain.for_each(|it| _ = find(&it.name))) };
        }
        let names =
            Some(&kernel.get()?.code.as_ref()?.variables).filter(|names| !names.is_empty())?;
        if let Some(known) = lock(variables).get(&context.id) {
            return Some(known.clone());
        }
        // SAFETY: the caller's promise.
        let found: Arc<[_]> =
            unsafe { in_context(context.handle(), |_| names.iter().map(find).collect()) }?;
        lock(variables).insert(context.id, found.clone());
        Some(found)
    }

    /// The constants that its machine code reads in `context`. All of its module's variables join the model.
    ///
    /// # Safety
    /// The program must be about to use the function, by this `handle`, in that context.
    pub(super) unsafe fn constants(
        &self,
        call: &Call,
        handle: CUfunction,
        context: &Context,
    ) -> Option<Arc<Constants>> {
        let code = self.source.kernel.get()?.machine_code.as_ref()?;
        if let Some(known) = lock(&self.source.constants).get(&context.id) {
            return Some(known.clone());
        }
        let find = |_: &Driver| {
            // SAFETY: the caller's promise.
            let patched = unsafe { PatchedKernel::find(handle, self.is_of_library) }?;
            patched.adopt_variables(call);
            Some(Arc::new(patched.constants(call, code)))
        };
        // SAFETY: the caller's promise.
        let found = unsafe { in_context(context.handle(), find) }??;
        lock(&self.source.constants).insert(context.id, found.clone());
        Some(found)
    }
}

impl Module {
    /// The address of a variable in the current context.
    ///
    /// # Safety
    /// The module must be loaded.
    unsafe fn variable(&self, name: &CStr) -> Option<u64> {
        let (handle, name) =
            (std::ptr::with_exposed_provenance_mut::<c_void>(self.handle), name.as_ptr());
        // SAFETY: the caller's promise, and the pointers are to live locals.
        ask(|address| unsafe {
            match self.is_library {
                true => driver().cuLibraryGetGlobal(address, &mut 0, handle.cast(), name),
                false => driver().cuModuleGetGlobal_v2(address, &mut 0, handle.cast(), name),
            }
        })
    }
}

hooks! {
    cuModuleLoadData | cuModuleLoadDataEx => |call, it| it.forward(call).then(|| add_module((*it.module).cast(), false, || ptx_at(it.image)));
    cuModuleLoadFatBinary => |call, it| it.forward(call).then(|| add_module((*it.module).cast(), false, || ptx_at(it.fatCubin)));
    cuLibraryLoadData => |call, it| it.forward(call).then(|| add_module((*it.library).cast(), true, || ptx_at(it.code)));
    cuModuleLoad => |call, it| it.forward(call).then(|| add_module((*it.module).cast(), false, || ptx_in_file(it.fname)));
    cuLibraryLoadFromFile => |call, it| it.forward(call).then(|| add_module((*it.library).cast(), true, || ptx_in_file(it.fileName)));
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
fn add_module(handle: *mut c_void, is_library: bool, ptx: impl FnOnce() -> Vec<PackedPtx>) {
    let packed = (!site::is_called_by_vendor()).then(ptx).unwrap_or_default();
    let module =
        Module { handle: handle.expose_provenance(), is_library, packed, ..Module::default() };
    lock(&LOADED).modules.insert(handle.addr(), module.into());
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
        let source = Source::new(name.into(), module);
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
        let source =
            source_in_library(handle, &name).unwrap_or_else(|| Source::new(name, Arc::default()));
        let function = Function { owner: 0, context: None, is_of_library, source };
        Some(lock(&LOADED).functions.entry(handle.addr()).or_insert(function).clone())
    })?;
    let Source { name, module, kernel, .. } = &*function.source;
    let kernel = kernel.get_or_init(|| {
        let parse = |ptx: &PackedPtx| tree::Module::parse(ptx.unpack()?).ok();
        let link = || Code { files: module.packed.iter().filter_map(parse).collect() };
        let linked = module.code.get_or_init(link);
        let code = linked.kernel(name).and_then(|kernel| Program::of(linked, kernel));
        // SAFETY: the caller's promise.
        let (parameters, patched) = unsafe {
            (
                parameters(handle, function.is_of_library),
                PatchedKernel::find(handle, function.is_of_library),
            )
        };
        let machine_code = patched.and_then(|patched| patched.code(name).cloned());
        Kernel::new(name.clone(), parameters, code, machine_code).into()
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
