//! Modules, libraries and their functions.

use std::ffi::{CStr, CString, c_char};
use std::slice;
use std::sync::Arc;

use crate::device::{MAX_THREADS_PER_BLOCK, SHARED_BYTES_PER_BLOCK};
use crate::entry::*;
use crate::errors::complain;
use crate::kernel::Kernel;
use crate::ptx::{self, Code, Entry, Rejection, Variable};
use crate::scheduler;
use crate::state::Sim;
use crate::table::Handle;
use curail_sys::*;

const CUBIN_MAGIC: &[u8] = b"\x7fELF";
const FATBIN_MAGIC: &[u8] = b"\x50\xed\x55\xba";
/// The number of the newest function attribute in CUDA 13.0.
const LAST_ATTRIBUTE: u32 = 15;

pub struct Module {
    pub context: Handle,
    /// Each with its function, once that has been looked up.
    entries: Vec<(Entry, Option<Handle>)>,
    /// Each with the address and the id of its memory, once it has some.
    pub variables: Vec<(Variable, Option<(usize, u64)>)>,
}

pub struct Function {
    pub context: Handle,
    pub kernel: Arc<Kernel>,
    pub max_shared_bytes: u32,
    pub allows_large_clusters: bool,
    /// One that was only enumerated is not, and has no attributes yet.
    is_loaded: bool,
}

/// Code of no context. It becomes a module of each one that uses it.
pub struct Library {
    code: Code,
    modules: Vec<Handle>,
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
        let &(library, index) = self.kernels.get(kernel).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
        let context = self.current()?;
        let is_here = |module: &Handle| {
            self.modules.get(*module).is_some_and(|module| module.context == context)
        };
        let module =
            self.libraries[library].modules.iter().copied().find(is_here).unwrap_or_else(|| {
                let module = self.add_module(context, self.libraries[library].code.clone());
                self.libraries[library].modules.push(module);
                module
            });
        self.function_at(module, index)
    }

    fn add_module(&mut self, context: Handle, code: Code) -> Handle {
        let entries = code.entries.into_iter().map(|entry| (entry, None)).collect();
        let variables = code.variables.into_iter().map(|variable| (variable, None)).collect();
        self.modules.insert(Module { context, entries, variables })
    }

    /// The function of a module's entry, which may not be loaded yet.
    fn function_at(&mut self, module: Handle, index: usize) -> Result<Handle> {
        let Module { context, ref entries, .. } = self.modules[module];
        let (Entry { name, parameters }, None) = entries[index].clone() else {
            return Ok(entries[index].1.unwrap_or_default());
        };
        let name = CString::new(name).or(Err(CUDA_ERROR_INVALID_VALUE))?;
        let kernel = self.find_kernel(module, &name, parameters).ok_or_else(|| {
            complain(format_args!(
                "the kernel {name:?} has no CPU version; give it one with \
                 curail_sim_register_kernel or CURAIL_SIM_KERNELS"
            ));
            CUDA_ERROR_NO_BINARY_FOR_GPU
        })?;
        let (kernel, max_shared_bytes) = (kernel.into(), SHARED_BYTES_PER_BLOCK);
        let handle = self.functions.insert(Function {
            context,
            kernel,
            max_shared_bytes,
            allows_large_clusters: false,
            is_loaded: false,
        });
        self.modules[module].entries[index].1 = Some(handle);
        Ok(handle)
    }

    fn compile(&mut self, image: &[u8]) -> std::result::Result<Code, Rejection> {
        if image.starts_with(CUBIN_MAGIC) || image.starts_with(FATBIN_MAGIC) {
            let log = "the simulator loads PTX only, not a cubin or fatbin".into();
            return Err(Rejection { code: CUDA_ERROR_NO_BINARY_FOR_GPU, log });
        }
        if !self.settings.compiles_ptx {
            return Err(Rejection {
                code: CUDA_ERROR_JIT_COMPILATION_DISABLED,
                log: String::new(),
            });
        }
        if let Some(code) = self.compiled.get(image) {
            return Ok(code.clone());
        }
        let profile = &self.settings.profile;
        let newest = match profile.driver_version {
            ..11000 => (6, 5),
            11000..13000 => (8, 5),
            _ => (9, 0),
        };
        let capability = (profile.capability.0 * 10 + profile.capability.1) as u32;
        let code = ptx::parse(image, newest, capability)?;
        self.compiled.insert(image.into(), code.clone());
        Ok(code)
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
        sim, module: Out<Handle>, image: *const c_char, count: u32, options: *const u32,
        values: *mut usize,
    ) {
        let context = sim.current()?;
        valid(module.is_some() && !image.is_null())?;
        valid(count == 0 || !(options.is_null() || values.is_null()))?;
        // SAFETY: PTX ends with a zero, and a binary's header has one.
        let compiled = sim.compile(unsafe { CStr::from_ptr(image) }.to_bytes());
        if count > 0 {
            let log = compiled.as_ref().err().map_or("", |rejection| &rejection.log);
            let count = count as usize;
            // SAFETY: the caller gives `count` options and values, and an honest buffer size.
            unsafe {
                let values = slice::from_raw_parts_mut(values, count);
                report(slice::from_raw_parts(options, count), values, log);
            }
        }
        let code = compiled.map_err(|rejection| rejection.code)?;
        put(module, sim.add_module(context, code))
    }

    fn cuModuleUnload(sim, module: Handle) {
        sim.current_even_if_faulted()?;
        let Module { context, entries, variables } = sim.modules.remove(module).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
        for function in entries.into_iter().filter_map(|(_, function)| function) {
            sim.functions.remove(function);
        }
        scheduler::wait_for_streams(sim, |stream| stream.context == context);
        for (address, id) in variables.into_iter().filter_map(|(_, memory)| memory) {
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
        let entries = &sim.modules.get(module).ok_or(CUDA_ERROR_INVALID_HANDLE)?.entries;
        let index = entries.iter().position(|(entry, _)| entry.name.as_bytes() == name.to_bytes());
        let handle = sim.function_at(module, index.ok_or(CUDA_ERROR_NOT_FOUND)?)?;
        put(function, sim.load(handle)?)
    }

    fn cuModuleGetFunctionCount(sim, count: Out<u32>, module: Handle) {
        put(count, sim.modules.get(module).ok_or(CUDA_ERROR_INVALID_HANDLE)?.entries.len() as u32)
    }

    fn cuModuleEnumerateFunctions(sim, functions: *mut Handle, count: u32, module: Handle) {
        let entries = sim.modules.get(module).ok_or(CUDA_ERROR_INVALID_HANDLE)?.entries.len();
        valid(!functions.is_null())?;
        for index in 0..entries.min(count as usize) {
            let function = sim.function_at(module, index)?;
            // SAFETY: the caller gives room for `count` functions.
            unsafe { functions.add(index).write(function) };
        }
        Ok(())
    }

    fn cuFuncGetName(sim, name: Out<*const c_char>, function: Handle) {
        put(name, sim.function(function)?.kernel.name.as_ptr())
    }

    fn cuLibraryLoadData(
        sim, library: Out<Handle>, image: *const c_char, _jit_options: usize, _jit_values: usize,
        _jit_count: u32, _options: usize, _values: usize, _count: u32,
    ) {
        valid(library.is_some() && !image.is_null())?;
        // SAFETY: PTX ends with a zero, and a binary's header has one.
        let compiled = sim.compile(unsafe { CStr::from_ptr(image) }.to_bytes());
        let code = compiled.map_err(|rejection| rejection.code)?;
        put(library, sim.libraries.insert(Library { code, modules: Vec::new() }))
    }

    fn cuLibraryGetKernel(sim, kernel: Out<Handle>, library: Handle, name: *const c_char) {
        valid(kernel.is_some() && !name.is_null())?;
        // SAFETY: the caller gives a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_bytes();
        let entries = &sim.libraries.get(library).ok_or(CUDA_ERROR_INVALID_HANDLE)?.code.entries;
        let index = entries.iter().position(|entry| entry.name.as_bytes() == name);
        put(kernel, sim.kernels.insert((library, index.ok_or(CUDA_ERROR_NOT_FOUND)?)))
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
        offer(size, parameter.size);
        put(offset, parameter.offset)
    }

    fn cuKernelGetParamInfo(sim, kernel: Handle, index: usize, offset: Out<usize>, size: Out<usize>) {
        let &(library, entry) = sim.kernels.get(kernel).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
        let parameters = &sim.libraries[library].code.entries[entry].parameters;
        let parameter = parameters.get(index).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        offer(size, parameter.size);
        put(offset, parameter.offset)
    }

    fn cuFuncGetAttribute(sim, value: Out<u32>, attribute: u32, function: Handle) {
        let function = sim.function(function)?;
        require(function.is_loaded, CUDA_ERROR_FUNCTION_NOT_LOADED)?;
        valid(attribute <= LAST_ATTRIBUTE)?;
        put(value, match attribute {
            CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK => MAX_THREADS_PER_BLOCK,
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES => function.max_shared_bytes,
            CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED => function.allows_large_clusters.into(),
            _ => 0,
        })
    }

    fn cuFuncSetAttribute(sim, function: Handle, attribute: u32, value: u32) {
        sim.function(function)?;
        if attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED {
            sim.functions[function].allows_large_clusters = value != 0;
            return Ok(());
        }
        valid(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)?;
        valid(value <= sim.settings.profile.most_shared_bytes_per_block())?;
        sim.functions[function].max_shared_bytes = value;
        Ok(())
    }
}
