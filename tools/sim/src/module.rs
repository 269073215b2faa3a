//! Modules, libraries and their functions.

use std::ffi::{CStr, c_char, c_void};
use std::slice;
use std::sync::Arc;

use curail_ptx::link::Item;
use curail_sys::*;
use rustc_hash::FxHashMap;

use crate::device::{MAX_THREADS_PER_BLOCK, SHARED_BYTES_PER_BLOCK};
use crate::entry::*;
use crate::image::Image;
use crate::kernel::Kernel;
use crate::scheduler;
use crate::state::Sim;
use crate::table::Handle;

/// The number of the newest function attribute in CUDA 13.0.
const LAST_ATTRIBUTE: u32 = 15;
const FIRST_CLUSTER_SIDE: u32 = CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH;
const LAST_CLUSTER_SIDE: u32 = CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH;
/// PTX does not say how many registers a kernel needs. With this many, they limit no launch.
const REGISTERS: u32 = 32;

pub struct Module {
    pub context: Handle,
    pub image: Arc<Image>,
    /// The kernels that have been looked up.
    functions: FxHashMap<Item, Handle>,
    /// The address and the id of the memory of each variable that has some.
    pub variables: FxHashMap<Item, (usize, u64)>,
}

pub struct Function {
    pub context: Handle,
    pub kernel: Arc<Kernel>,
    pub max_shared_bytes: u32,
    pub allows_large_clusters: bool,
    /// The size of cluster that its code or the program requires.
    pub cluster: Option<[u32; 3]>,
    /// One that was only enumerated is not, and has no attributes yet.
    is_loaded: bool,
}

impl Function {
    pub fn most_threads(&self) -> u32 {
        self.kernel
            .most_threads
            .map_or(MAX_THREADS_PER_BLOCK, |most| most.min(MAX_THREADS_PER_BLOCK))
    }
}

/// Code of no context. It becomes a module of each one that uses it.
pub struct Library {
    image: Arc<Image>,
    /// By the ids of their contexts.
    modules: FxHashMap<u64, Handle>,
}

impl Sim {
    pub fn function(&self, handle: Handle) -> Result<&Function> {
        let function = self.functions.get(handle).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
        self.healthy(function.context).map(|()| function)
    }

    /// Loads a function, or a library's kernel in the current context. Returns the function.
    pub fn load(&mut self, handle: Handle) -> Result<Handle> {
        let handle = if self.kernels.get(handle).is_some() {
            self.function_of_kernel(handle)?
        } else {
            handle
        };
        self.function(handle)?;
        self.functions[handle].is_loaded = true;
        Ok(handle)
    }

    fn function_of_kernel(&mut self, kernel: Handle) -> Result<Handle> {
        let &(library, item) = self.kernels.get(kernel).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
        let module = self.module_of(library)?;
        self.function_of(module, item)
    }

    /// A library's module in the current context.
    fn module_of(&mut self, library: Handle) -> Result<Handle> {
        let (context, found) =
            (self.current()?, self.libraries.get(library).ok_or(CUDA_ERROR_INVALID_HANDLE)?);
        let id = self.contexts[context].id;
        let module = found
            .modules
            .get(&id)
            .copied()
            .unwrap_or_else(|| self.add_module(context, self.libraries[library].image.clone()));
        Ok(*self.libraries[library].modules.entry(id).or_insert(module))
    }

    fn add_module(&mut self, context: Handle, image: Arc<Image>) -> Handle {
        let (functions, variables) = Default::default();
        self.modules.insert(Module { context, image, functions, variables })
    }

    fn image_of(&self, module: Handle) -> Result<&Image> {
        Ok(&self.modules.get(module).ok_or(CUDA_ERROR_INVALID_HANDLE)?.image)
    }

    /// The function of a module's kernel, which may not be loaded yet.
    fn function_of(&mut self, module: Handle, item: Item) -> Result<Handle> {
        if let Some(&known) = self.modules[module].functions.get(&item) {
            return Ok(known);
        }
        let kernel = Arc::new(self.make_kernel(module, item)?);
        let handle = self.functions.insert(Function {
            context: self.modules[module].context,
            max_shared_bytes: SHARED_BYTES_PER_BLOCK.saturating_sub(kernel.static_shared_bytes()),
            cluster: kernel.cluster,
            kernel,
            allows_large_clusters: false,
            is_loaded: false,
        });
        self.modules[module].functions.insert(item, handle);
        Ok(handle)
    }
}

/// Puts `log` where the options of a load ask for it.
///
/// # Safety
/// The error log's buffer, if there is one, must have the size given with it.
unsafe fn report(options: &[u32], values: &mut [usize], log: &str) {
    let index_of = |wanted| options.iter().position(|&option| option == wanted);
    let (buffer, size) =
        (index_of(CU_JIT_ERROR_LOG_BUFFER), index_of(CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES));
    if let (Some(buffer), Some(size)) = (buffer, size) {
        // SAFETY: the caller vouches for the buffer.
        let written =
            unsafe { put_text(values[buffer] as *mut u8, values[size] as u32 as usize, log) };
        values[size] = written.saturating_sub(1);
    }
}

entry_points! {
    fn cuModuleLoadDataEx(
        sim, module: Out<Handle>, image: *const c_void, count: u32, options: *const u32,
        values: *mut usize,
    ) {
        let context = sim.current()?;
        valid(module.is_some() && !image.is_null())?;
        valid(count == 0 || !(options.is_null() || values.is_null()))?;
        // SAFETY: the caller gives a whole image.
        let compiled = unsafe { sim.read_image(image) };
        if count > 0 {
            let log = compiled.as_ref().err().map_or("", |rejection| &rejection.log);
            let count = count as usize;
            // SAFETY: the caller gives `count` options and values, and an honest buffer size.
            unsafe {
                let values = slice::from_raw_parts_mut(values, count);
                report(slice::from_raw_parts(options, count), values, log);
            }
        }
        put(module, sim.add_module(context, compiled.map_err(|rejection| rejection.code)?))
    }

    fn cuModuleUnload(sim, module: Handle) {
        sim.current_even_if_faulted()?;
        let context = sim.modules.get(module).ok_or(CUDA_ERROR_INVALID_HANDLE)?.context;
        scheduler::wait_for_streams(sim, |stream| stream.context == context);
        let Module { functions, variables, .. } = sim.modules.remove(module).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
        for function in functions.into_values() {
            sim.functions.remove(function);
        }
        for (address, id) in variables.into_values() {
            sim.finish_free(address, id);
        }
        sim.healthy(context)
    }

    fn cuModuleGetFunction(sim, function: Out<Handle>, module: Handle, name: *const c_char) {
        sim.current()?;
        valid(function.is_some() && !name.is_null())?;
        // SAFETY: the caller gives a C string.
        let name = unsafe { CStr::from_ptr(name) };
        valid(!name.is_empty())?;
        let item = sim.image_of(module)?.kernel(name.to_bytes()).ok_or(CUDA_ERROR_NOT_FOUND)?;
        let handle = sim.function_of(module, item)?;
        put(function, sim.load(handle)?)
    }

    fn cuModuleGetFunctionCount(sim, count: Out<u32>, module: Handle) {
        put(count, sim.image_of(module)?.kernels().count() as u32)
    }

    fn cuModuleEnumerateFunctions(sim, functions: *mut Handle, count: u32, module: Handle) {
        let kernels: Vec<_> = sim.image_of(module)?.kernels().take(count as usize).collect();
        valid(!functions.is_null())?;
        for (index, item) in kernels.into_iter().enumerate() {
            let function = sim.function_of(module, item)?;
            // SAFETY: the caller gives room for `count` functions.
            unsafe { functions.add(index).write(function) };
        }
        Ok(())
    }

    fn cuFuncGetName(sim, name: Out<*const c_char>, function: Handle) {
        put(name, sim.function(function)?.kernel.name.as_ptr())
    }

    fn cuLibraryLoadData(
        sim, library: Out<Handle>, image: *const c_void, _jit_options: usize, _jit_values: usize,
        _jit_count: u32, _options: usize, _values: usize, _count: u32,
    ) {
        valid(library.is_some() && !image.is_null())?;
        // SAFETY: the caller gives a whole image.
        let compiled = unsafe { sim.read_image(image) };
        let image = compiled.map_err(|rejection| rejection.code)?;
        put(library, sim.libraries.insert(Library { image, modules: FxHashMap::default() }))
    }

    fn cuLibraryGetKernel(sim, kernel: Out<Handle>, library: Handle, name: *const c_char) {
        valid(kernel.is_some() && !name.is_null())?;
        // SAFETY: the caller gives a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_bytes();
        let item = sim.libraries.get(library).ok_or(CUDA_ERROR_INVALID_HANDLE)?.image.kernel(name);
        put(kernel, sim.kernels.insert((library, item.ok_or(CUDA_ERROR_NOT_FOUND)?)))
    }

    fn cuLibraryGetGlobal(sim, address: Out<usize>, size: Out<usize>, library: Handle, name: *const c_char) {
        let module = sim.module_of(library)?;
        // SAFETY: the caller gives a C string.
        let found = unsafe { sim.variable_named(module, name) }?;
        offer(address, found.0);
        offer(size, found.1);
        Ok(())
    }

    fn cuKernelGetFunction(sim, function: Out<Handle>, kernel: Handle) {
        let handle = sim.function_of_kernel(kernel)?;
        put(function, sim.load(handle)?)
    }

    fn cuModuleGetLoadingMode(_sim, mode: Out<u32>) {
        put(mode, CU_MODULE_LAZY_LOADING)
    }

    fn cuFuncLoad(sim, function: Handle) {
        sim.function(function)?;
        sim.load(function).map(drop)
    }

    fn cuFuncGetParamInfo(sim, function: Handle, index: usize, offset: Out<usize>, size: Out<usize>) {
        let parameters = &sim.function(function)?.kernel.parameters;
        let parameter = parameters.get(index).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        offer(size, parameter.len());
        put(offset, parameter.start)
    }

    fn cuKernelGetParamInfo(sim, kernel: Handle, index: usize, offset: Out<usize>, size: Out<usize>) {
        let &(library, item) = sim.kernels.get(kernel).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
        let parameters = sim.libraries[library].image.code.function(item).ok_or(CUDA_ERROR_INVALID_HANDLE)?.parameter_layout();
        let parameter = parameters.get(index).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        offer(size, parameter.len());
        put(offset, parameter.start)
    }

    fn cuFuncGetAttribute(sim, value: Out<u32>, attribute: u32, function: Handle) {
        let function = sim.function(function)?;
        require(function.is_loaded, CUDA_ERROR_FUNCTION_NOT_LOADED)?;
        valid(attribute <= LAST_ATTRIBUTE)?;
        put(value, match attribute {
            CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK => function.most_threads(),
            CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES => function.kernel.static_shared_bytes(),
            CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES => function.kernel.program().map_or(0, |program| program.local_bytes() as u32),
            CU_FUNC_ATTRIBUTE_NUM_REGS => REGISTERS,
            CU_FUNC_ATTRIBUTE_PTX_VERSION => function.kernel.target,
            CU_FUNC_ATTRIBUTE_BINARY_VERSION => sim.settings.profile.architecture(),
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES => function.max_shared_bytes,
            CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED => function.allows_large_clusters.into(),
            FIRST_CLUSTER_SIDE..=LAST_CLUSTER_SIDE => function.cluster.unwrap_or_default()[(attribute - FIRST_CLUSTER_SIDE) as usize],
            _ => 0,
        })
    }

    fn cuFuncSetAttribute(sim, function: Handle, attribute: u32, value: u32) {
        let total = value.saturating_add(sim.function(function)?.kernel.static_shared_bytes());
        let fits = total <= sim.settings.profile.most_shared_bytes_per_block();
        let function = &mut sim.functions[function];
        match attribute {
            CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED => function.allows_large_clusters = value != 0,
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES if fits => function.max_shared_bytes = value,
            FIRST_CLUSTER_SIDE..=LAST_CLUSTER_SIDE => function.cluster.get_or_insert([1; 3])[(attribute - FIRST_CLUSTER_SIDE) as usize] = value,
            CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE => {}
            CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT if (-1..=100).contains(&(value as i32)) => {}
            _ => return Err(CUDA_ERROR_INVALID_VALUE),
        }
        Ok(())
    }

    fn cuFuncSetCacheConfig(sim, function: Handle, preference: u32) {
        sim.function(function).and(valid(preference <= CU_FUNC_CACHE_PREFER_EQUAL))
    }
}
