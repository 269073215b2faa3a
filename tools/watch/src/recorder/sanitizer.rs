//! The part of NVIDIA's Sanitizer API that is used here. These declarations hold from its version 12.0.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};
use std::path::Path;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use curail_sys::{CUcontext, CUfunction, CUgraphNode, CUgraphNodeType, CUmodule};
use libloading::Library;

type Status = u32;
type Handle = *mut c_void;
pub type Callback = unsafe extern "C" fn(*mut c_void, u32, u32, *const c_void);

/// A callback's domain, and its number in that domain.
pub type Event = (u32, u32);
pub const CONTEXT_ENDING: Event = (3, 4);
pub const MODULE_LOADED: Event = (3, 9);
pub const MODULE_UNLOADING: Event = (3, 10);
pub const MEMORY_ALLOCATED: Event = (3, 11);
pub const MEMORY_FREED: Event = (3, 12);
pub const LAUNCH_BEGINNING: Event = (5, 1);
pub const NODE_BEGINNING: Event = (10, 4);
const EVENTS: [Event; 7] = [
    CONTEXT_ENDING,
    MODULE_LOADED,
    MODULE_UNLOADING,
    MEMORY_ALLOCATED,
    MEMORY_FREED,
    LAUNCH_BEGINNING,
    NODE_BEGINNING,
];

/// The flags of memory that the driver keeps for cooperative launches, and for launches from kernels.
pub const DRIVERS_OWN_MEMORY: u32 = 0x40 | 0x80;

/// The library has no call that gives its version, so these stand for the two that matter.
const FUNCTION_SINCE_13_2: &str = "sanitizerIsInsideRecursiveCallback";
const EVENT_SINCE_13_5: Event = (1, 872);

thread_local! {
    static IS_LOADING: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is running the library's constructors.
pub fn is_loading_sanitizer() -> bool {
    IS_LOADING.get()
}

// Each of these is the leading part of a larger structure.

#[repr(C)]
pub struct ModuleData {
    pub context: CUcontext,
    pub module: CUmodule,
    pub cubin_size: usize,
    pub cubin: *const u8,
}

#[repr(C)]
pub struct MemoryData {
    pub address: u64,
    pub size: u64,
    pub context: CUcontext,
    _device: i32,
    _streams_and_pool: [Handle; 3],
    pub flags: u32,
}

#[repr(C)]
pub struct LaunchData {
    pub context: CUcontext,
    _public_stream: Handle,
    stream: Handle,
    pub module: CUmodule,
    function: CUfunction,
    pub name: *const c_char,
    _shape: [u32; 9],
    /// What the kernel reads as `%gridid`.
    pub grid_id: u64,
    launch: Handle,
}

#[repr(C)]
pub struct NodeData {
    _executable: Handle,
    _launch_id: u32,
    pub node: CUgraphNode,
    pub kind: CUgraphNodeType,
    /// It is set only for a kernel's node.
    pub launch: LaunchData,
}

pub struct Sanitizer {
    /// Whether it says which loads and stores are volatile, or have a memory order.
    pub reports_scopes: bool,
    /// Whether it has refused to patch any kind of bulk copy, as those before 12.8 do.
    pub misses_bulk_copies: AtomicBool,
    /// Whether it says how many bytes of a `cp.async` are zeros instead of being read.
    reports_zeros: bool,
    add_patches: unsafe extern "C" fn(*const u8, CUcontext) -> Status,
    patch_instructions: unsafe extern "C" fn(u32, CUmodule, *const c_char) -> Status,
    patch_module: unsafe extern "C" fn(CUmodule) -> Status,
    unpatch_module: unsafe extern "C" fn(CUmodule) -> Status,
    /// The address of our subscription's handle.
    subscriber: usize,
    unsubscribe: unsafe extern "C" fn(Handle) -> Status,
    /// Every version exports this, although no header declares it.
    detach: unsafe extern "C" fn(),
    set_launch_data: unsafe extern "C" fn(Handle, CUfunction, Handle, u64) -> Status,
}

impl Sanitizer {
    /// Loads the library for good, and has it call `callback`. This fails if another of NVIDIA's tools,
    /// such as CUPTI, is using the driver.
    ///
    /// # Safety
    /// The file must be that library.
    pub unsafe fn subscribe(path: &Path, callback: Callback) -> Option<Self> {
        type Subscribe = unsafe extern "C" fn(&mut Handle, Callback, *mut c_void) -> Status;
        type Enable = unsafe extern "C" fn(u32, Handle, u32, u32) -> Status;
        type GetState = unsafe extern "C" fn(&mut u32, Handle, u32, u32) -> Status;
        IS_LOADING.set(true);
        // SAFETY: the caller's promise.
        let library = unsafe { Library::new(path) };
        IS_LOADING.set(false);
        let library = std::mem::ManuallyDrop::new(library.ok()?);
        // SAFETY: the caller's promise. Each function gets the type that the library's header gives it.
        unsafe {
            let subscribe = library.get::<Subscribe>("sanitizerSubscribe").ok()?;
            let enable = library.get::<Enable>("sanitizerEnableCallback").ok()?;
            let get_state = library.get::<GetState>("sanitizerGetCallbackState").ok()?;
            let mut subscriber = null_mut();
            (subscribe(&mut subscriber, callback, null_mut()) == 0).then_some(())?;
            EVENTS
                .iter()
                .all(|&(domain, id)| enable(1, subscriber, domain, id) == 0)
                .then_some(())?;
            let (domain, id) = EVENT_SINCE_13_5;
            Some(Self {
                reports_scopes: library.get::<Handle>(FUNCTION_SINCE_13_2).is_ok(),
                misses_bulk_copies: AtomicBool::new(false),
                reports_zeros: get_state(&mut 0, subscriber, domain, id) == 0,
                add_patches: *library.get("sanitizerAddPatches").ok()?,
                patch_instructions: *library.get("sanitizerPatchInstructions").ok()?,
                patch_module: *library.get("sanitizerPatchModule").ok()?,
                unpatch_module: *library.get("sanitizerUnpatchModule").ok()?,
                subscriber: subscriber.expose_provenance(),
                unsubscribe: *library.get("sanitizerUnsubscribe").ok()?,
                detach: *library.get("SanitizerDetach").ok()?,
                set_launch_data: *library.get("sanitizerSetLaunchCallbackData").ok()?,
            })
        }
    }

    /// Loads the functions of `device/patch.cu`. This fails on a GPU that they were not compiled for.
    ///
    /// # Safety
    /// `context` must be live.
    pub unsafe fn add_patches(&self, context: CUcontext) -> bool {
        #[repr(align(8))]
        struct Aligned<T: ?Sized>(T);
        static FATBIN: &Aligned<[u8]> = &Aligned(*include_bytes!("../../device/patch.fatbin"));
        // SAFETY: the caller's promise, and the image is a whole fatbin.
        unsafe { (self.add_patches)(FATBIN.0.as_ptr(), context) == 0 }
    }

    /// Has the kernels of `module` call those functions.
    ///
    /// # Safety
    /// The module must be live, and in a context that has the functions.
    pub unsafe fn patch(&self, module: CUmodule) -> bool {
        // SAFETY: the caller's promise, and the name is a C string.
        let patch =
            |id, name: &CStr| unsafe { (self.patch_instructions)(id, module, name.as_ptr()) == 0 };
        let has_patched = patch(3, c"curail_on_access");
        // An older library does not know all of these instructions.
        match self.reports_zeros {
            true => patch(14, c"curail_on_async_copy_with_zeros"),
            false => patch(14, c"curail_on_async_copy"),
        };
        let has_patched_bulk_copies = patch(30, c"curail_on_bulk_load")
            && patch(35, c"curail_on_bulk_store")
            && patch(37, c"curail_on_bulk_reduction");
        self.misses_bulk_copies.fetch_or(has_patched && !has_patched_bulk_copies, Relaxed);
        patch(43, c"curail_on_tensor_load");
        // SAFETY: the caller's promise.
        has_patched && unsafe { (self.patch_module)(module) == 0 }
    }

    /// Waits for the kernels that are running, restores the code of `modules`, and leaves the driver to
    /// another tool. To unsubscribe is not enough for that.
    ///
    /// # Safety
    /// The modules must be live. The library must not be used again.
    pub unsafe fn leave(&self, modules: impl Iterator<Item = CUmodule>) {
        // SAFETY: the caller's promise.
        unsafe {
            modules.for_each(|module| _ = (self.unpatch_module)(module));
            (self.unsubscribe)(std::ptr::with_exposed_provenance_mut(self.subscriber));
            (self.detach)();
        }
    }

    /// Sets the first argument that those functions get in a launch.
    ///
    /// # Safety
    /// This must be called from the callback that has been given `launch`.
    pub unsafe fn set_data(&self, launch: &LaunchData, data: u64) -> bool {
        // SAFETY: the caller's promise.
        unsafe { (self.set_launch_data)(launch.launch, launch.function, launch.stream, data) == 0 }
    }
}
