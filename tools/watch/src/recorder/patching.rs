//! The Sanitizer API's callbacks. They patch each module as it is loaded, and tell each kernel where to
//! mark its accesses.
//!
//! A callback runs inside a call of the driver's, and must not call the driver itself.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_void};
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use curail_ptx::cubin::{Cubin, MachineCode};
use curail_sys::{CU_GRAPH_NODE_TYPE_KERNEL, CUcontext, CUmodule};
use rustc_hash::{FxHashMap, FxHashSet};

use super::sanitizer::*;
use crate::process::lock;

static SANITIZER: OnceLock<Sanitizer> = OnceLock::new();
static IS_STOPPED: AtomicBool = AtomicBool::new(false);
static PATCHED: LazyLock<Mutex<Patched>> = LazyLock::new(Mutex::default);
/// The memory that the driver keeps for itself, with its context's handle.
static DRIVERS_MEMORY: Mutex<Vec<(usize, Range<u64>)>> = Mutex::new(Vec::new());

thread_local! {
    static IS_LOADING_OURS: Cell<bool> = const { Cell::new(false) };
    static LAUNCHING: RefCell<Option<Launching>> = const { RefCell::new(None) };
}

/// Contexts and modules are known by their handles.
#[derive(Default)]
struct Patched {
    /// Whether each context has taken our functions.
    contexts: FxHashMap<usize, bool>,
    modules: FxHashMap<usize, Arc<Cubin>>,
    /// The modules from which no kernel has been launched.
    unused: FxHashSet<usize>,
}

/// The launch that this thread is making, if that is being recorded.
struct Launching {
    data: u64,
    context: usize,
    grids: Vec<Grid>,
}

/// One kernel of a launch.
pub struct Grid {
    pub id: u64,
    /// The handle of its graph's node, or zero.
    pub node: usize,
    /// Whether all of its accesses will be marked.
    pub is_recorded: bool,
    pub uses_atomic_results: bool,
}

/// # Safety
/// The file must be NVIDIA's Sanitizer library.
pub unsafe fn start(library: &Path) -> bool {
    // SAFETY: the caller's promise.
    let subscribe = || unsafe { Sanitizer::subscribe(library, on_event) };
    !is_stopped() && subscribe().is_some_and(|it| SANITIZER.set(it).is_ok())
}

pub fn is_active() -> bool {
    SANITIZER.get().is_some()
}

/// Undoes all patches for good, so that another of NVIDIA's tools can start. It waits for running kernels.
///
/// # Safety
/// No kernel may be launched meanwhile, and this must be called only once.
pub(super) unsafe fn stop() {
    IS_STOPPED.store(true, Relaxed);
    let modules = std::mem::take(&mut lock(&PATCHED).modules).into_keys();
    // SAFETY: the caller's promise, and a module is forgotten when it is unloaded.
    SANITIZER
        .get()
        .inspect(|it| unsafe { it.leave(modules.map(std::ptr::with_exposed_provenance_mut)) });
}

pub fn is_stopped() -> bool {
    IS_STOPPED.load(Relaxed)
}

/// The machine code of `module`, if that has been patched.
pub fn cubin_of(module: CUmodule) -> Option<Arc<Cubin>> {
    lock(&PATCHED).modules.get(&module.addr()).cloned()
}

/// Returns true only once for each module that is patched.
pub fn is_first_use(module: CUmodule) -> bool {
    lock(&PATCHED).unused.remove(&module.addr())
}

/// Whether the library reports all that `code` does. Without scopes, a kernel's flags would look like
/// data, and be reported as races.
pub fn can_record(code: &MachineCode) -> bool {
    SANITIZER.get().filter(|_| !is_stopped()).is_some_and(|it| {
        let misses_scopes = code.has_strong_accesses && !it.reports_scopes;
        let misses_copies = code.copies_in_bulk && it.misses_bulk_copies.load(Relaxed);
        !misses_scopes && !misses_copies
    })
}

/// Kernels use this memory to wait for their own blocks, which says nothing about other streams.
pub fn drivers_memory() -> Vec<Range<u64>> {
    lock(&DRIVERS_MEMORY).iter().map(|(_, bytes)| bytes.clone()).collect()
}

/// Leaves the modules that `load` loads as they are.
pub fn without_patches<T>(load: impl FnOnce() -> T) -> T {
    IS_LOADING_OURS.set(true);
    let loaded = load();
    IS_LOADING_OURS.set(false);
    loaded
}

/// Gives `data` to the kernels that `launch` launches in `context`, and returns them.
pub fn with_data<T>(data: u64, context: usize, launch: impl FnOnce() -> T) -> (T, Vec<Grid>) {
    // A thread that is ending has lost its variables, and its launches are not recorded.
    _ = LAUNCHING.try_with(|it| it.replace(Some(Launching { data, context, grids: Vec::new() })));
    let result = launch();
    let launched = LAUNCHING.try_with(RefCell::take).ok().flatten();
    (result, launched.map(|it| it.grids).unwrap_or_default())
}

unsafe extern "C" fn on_event(_: *mut c_void, domain: u32, id: u32, data: *const c_void) {
    let Some(sanitizer) = SANITIZER.get().filter(|_| !is_stopped()) else { return };
    // SAFETY: each event comes with the structure that is named here, and this is its callback.
    let handle = || unsafe {
        match (domain, id) {
            MODULE_LOADED if !IS_LOADING_OURS.get() => _ = patch(sanitizer, &*data.cast()),
            MODULE_UNLOADING => {
                lock(&PATCHED).modules.remove(&(*data.cast::<ModuleData>()).module.addr());
            }
            CONTEXT_ENDING => forget_context(*data.cast()),
            MEMORY_ALLOCATED => note_memory(&*data.cast()),
            MEMORY_FREED => {
                let freed = (*data.cast::<MemoryData>()).address;
                lock(&DRIVERS_MEMORY).retain(|(_, bytes)| bytes.start != freed);
            }
            LAUNCH_BEGINNING => begin(sanitizer, &*data.cast(), 0),
            NODE_BEGINNING if (*data.cast::<NodeData>()).kind == CU_GRAPH_NODE_TYPE_KERNEL => {
                let NodeData { node, launch, .. } = &*data.cast();
                begin(sanitizer, launch, node.addr());
            }
            _ => {}
        }
    };
    // After a panic here, the module or the launch is only left unrecorded.
    _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(handle));
}

/// # Safety
/// This must be called from the callback that has been given `loaded`.
unsafe fn patch(sanitizer: &Sanitizer, loaded: &ModuleData) -> Option<()> {
    let &ModuleData { context, module, cubin_size, cubin } = loaded;
    // SAFETY: the driver gives an image of that size.
    let cubin = Cubin::read(unsafe { std::slice::from_raw_parts(cubin.as_ref()?, cubin_size) })?;
    // The library does not allow two threads to add patches at once, and may call back while it does.
    static ADDING: Mutex<()> = Mutex::new(());
    let adding = lock(&ADDING);
    let known = lock(&PATCHED).contexts.get(&context.addr()).copied();
    // SAFETY: the context is loading a module.
    let has_patches =
        known.unwrap_or_else(|| without_patches(|| unsafe { sanitizer.add_patches(context) }));
    lock(&PATCHED).contexts.insert(context.addr(), has_patches);
    drop(adding);
    // SAFETY: the module has just been loaded.
    (has_patches && unsafe { sanitizer.patch(module) }).then_some(())?;
    let mut patched = lock(&PATCHED);
    patched.modules.insert(module.expose_provenance(), cubin.into());
    patched.unused.insert(module.addr());
    Some(())
}

fn forget_context(context: CUcontext) {
    lock(&PATCHED).contexts.remove(&context.addr());
    lock(&DRIVERS_MEMORY).retain(|&(owner, _)| owner != context.addr());
}

fn note_memory(&MemoryData { address, size, context, flags, .. }: &MemoryData) {
    if flags & DRIVERS_OWN_MEMORY != 0 {
        lock(&DRIVERS_MEMORY).push((context.addr(), address..address + size));
    }
}

/// # Safety
/// This must be called from the callback that has been given `launch`.
unsafe fn begin(sanitizer: &Sanitizer, launch: &LaunchData, node: usize) {
    let Some(cubin) = cubin_of(launch.module) else { return };
    // A graph may have nodes on other GPUs, which cannot reach the table.
    let own_data = |launching: &RefCell<Option<Launching>>| {
        launching
            .borrow()
            .as_ref()
            .filter(|it| it.context == launch.context.addr())
            .map(|it| it.data)
    };
    let data = LAUNCHING.try_with(own_data).ok().flatten();
    // Even a launch that is not recorded gets its data, or it would keep that of an earlier one.
    // SAFETY: the caller's promise.
    let is_set = unsafe { sanitizer.set_data(launch, data.unwrap_or(0)) };
    if data.is_some() {
        // SAFETY: the driver gives a C string.
        let code = cubin.kernels.get(&*unsafe { CStr::from_ptr(launch.name) }.to_string_lossy());
        let grid = Grid {
            id: launch.grid_id,
            node,
            is_recorded: is_set && code.is_some_and(can_record),
            uses_atomic_results: code.is_some_and(|code| code.uses_atomic_results),
        };
        LAUNCHING.with_borrow_mut(|it| it.as_mut().map(|it| it.grids.push(grid)));
    }
}
