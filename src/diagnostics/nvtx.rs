//! Gives labels to Nsight Systems, or to any other tool that attaches through NVTX.
//!
//! NVTX has no library to call. A tool names its own in an environment variable, and when that is
//! initialised it fills the client's tables with the functions that it wants to receive.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::ptr::{self, null_mut};
use std::sync::Arc;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::base::mode::Mode;
use crate::base::os;
use crate::base::sync::Mutex;
use crate::driver::sys::CUstream;

const VERSION: u32 = 3;

// The tool's functions, by their index in a module.
const RANGE_PUSH: usize = 9;
const RANGE_POP: usize = 11;
const NAME_STREAM: usize = 5;

/// The core, CUDA, OpenCL, CUDA runtime, domain and synchronisation modules. A tool may expect all.
static MODULES: [NvtxModule; 6] = [const { NvtxModule::new() }; 6];
const CORE: usize = 0;
const CUDA: usize = 1;
const SLOTS: usize = 32;

struct NvtxModule {
    functions: [AtomicPtr<c_void>; SLOTS],
    /// The address of each function's slot, and a terminating null.
    table: [AtomicPtr<AtomicPtr<c_void>>; SLOTS + 1],
}

impl NvtxModule {
    const fn new() -> Self {
        Self {
            functions: [const { AtomicPtr::new(null_mut()) }; SLOTS],
            table: [const { AtomicPtr::new(null_mut()) }; SLOTS + 1],
        }
    }

    fn function(&self, index: usize) -> Option<*mut c_void> {
        Some(self.functions[index].load(Acquire)).filter(|function| !function.is_null())
    }
}

/// Loads the tool that the environment names, if there is one.
pub(crate) fn start_if_asked() {
    Mode::Nvtx.set(attach());
}

fn attach() -> bool {
    type Initialize = unsafe extern "system" fn(extern "system" fn(u32) -> *const c_void) -> c_int;

    let Some(path) = os::setting("NVTX_INJECTION64_PATH") else { return false };
    for module in &MODULES {
        for (entry, slot) in module.table.iter().zip(&module.functions).skip(1) {
            entry.store(ptr::from_ref(slot).cast_mut(), Release);
        }
    }
    // SAFETY: whoever set the variable asked for this library to be run as an NVTX tool.
    let Ok(tool) = (unsafe { libloading::Library::new(path) }) else { return false };
    // SAFETY: this is the name and signature of every tool's entry point.
    let attached = unsafe {
        let initialize = tool.get::<Initialize>("InitializeInjectionNvtx2");
        initialize.is_ok_and(|initialize| initialize(export_table) != 0)
    };
    std::mem::forget(tool);
    attached
}

/// A named range on the calling thread, which the tool projects onto the GPU work queued within.
pub(crate) struct NvtxRange(std::marker::PhantomData<*const ()>);

impl NvtxRange {
    pub(crate) fn open(name: &str) -> Option<Self> {
        let push = MODULES[CORE].function(RANGE_PUSH)?;
        // SAFETY: the slot holds `nvtxRangePushA`, and the string outlives the call.
        unsafe {
            let push: unsafe extern "system" fn(*const c_char) -> c_int = std::mem::transmute(push);
            push(c_string(name).as_ptr());
        }
        Some(Self(std::marker::PhantomData))
    }
}

impl Drop for NvtxRange {
    fn drop(&mut self) {
        let Some(pop) = MODULES[CORE].function(RANGE_POP) else { return };
        // SAFETY: the slot holds `nvtxRangePop`.
        unsafe { std::mem::transmute::<*mut c_void, unsafe extern "system" fn() -> c_int>(pop)() };
    }
}

pub(crate) fn name_stream(stream: CUstream, name: Arc<str>) {
    static NAMES: Mutex<BTreeMap<usize, Arc<str>>> = Mutex::new(BTreeMap::new());

    let Some(function) = MODULES[CUDA].function(NAME_STREAM) else { return };
    if NAMES.lock().insert(stream.addr(), name.clone()).is_some_and(|known| known == name) {
        return;
    }
    // SAFETY: the slot holds `nvtxNameCuStreamA`, and the string outlives the call.
    unsafe {
        let function: unsafe extern "system" fn(CUstream, *const c_char) =
            std::mem::transmute(function);
        function(stream, c_string(&name).as_ptr());
    }
}

fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

extern "system" fn export_table(id: u32) -> *const c_void {
    #[repr(C)]
    struct Callbacks {
        size: usize,
        function_table:
            extern "system" fn(c_uint, Option<&mut *const c_void>, Option<&mut c_uint>) -> c_int,
    }
    #[repr(C)]
    struct VersionInfo {
        size: usize,
        version: u32,
        reserved: u32,
        set_tool_version: extern "system" fn(u32),
    }
    extern "system" fn set_tool_version(_: u32) {}

    static CALLBACKS: Callbacks = Callbacks { size: size_of::<Callbacks>(), function_table };
    static VERSION_INFO: VersionInfo = VersionInfo {
        size: size_of::<VersionInfo>(),
        version: VERSION,
        reserved: 0,
        set_tool_version,
    };
    match id {
        1 => (&raw const CALLBACKS).cast(),
        3 => (&raw const VERSION_INFO).cast(),
        _ => ptr::null(),
    }
}

/// Modules are numbered from one.
extern "system" fn function_table(
    module: c_uint,
    table: Option<&mut *const c_void>,
    length: Option<&mut c_uint>,
) -> c_int {
    let Some(module) = MODULES.get((module as usize).wrapping_sub(1)) else { return 0 };
    if let Some(table) = table {
        *table = module.table.as_ptr().cast();
    }
    if let Some(length) = length {
        *length = SLOTS as c_uint;
    }
    1
}
