//! Learns which bytes a launch touches as it runs. The simulator tells us, from `tools/sim/src/observer.rs`.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use curail_protocol::KernelLine;
use curail_sys::Driver;

type Subscribe = extern "C" fn(Option<&Callbacks>);
static SUBSCRIBE: OnceLock<Subscribe> = OnceLock::new();
static IS_EXACT: AtomicBool = AtomicBool::new(false);

/// Its methods may run inside a call of ours that holds the model, so they must not take that lock.
pub trait Observer: Send + Sync {
    /// `node` is the handle of a graph's node, or zero for a kernel that was launched by itself.
    fn on_touch(self: &Arc<Self>, node: usize, touched: &Touched);
    /// The kernel has ended, and all of its bytes have been told.
    fn on_end(&self, _node: usize) {}
    /// The launch can run no more, whether or not it has run.
    fn on_release(self: Arc<Self>);
}

/// A run of bytes that one instruction has touched.
#[repr(C)]
pub struct Touched {
    start: u64,
    end: u64,
    /// An atomic operation counts as reading only if the kernel uses its result.
    pub reads: bool,
    pub writes: bool,
    /// Whether it is an atomic operation, or a load or a store that is volatile or has a memory order.
    pub is_atomic: bool,
    line: u32,
    file: *const u8,
    file_length: usize,
}

#[repr(C)]
struct Callbacks {
    user: *mut c_void,
    tell: unsafe extern "C" fn(*mut c_void, usize, Option<&Touched>),
    release: unsafe extern "C" fn(*mut c_void),
}

impl Touched {
    pub fn bytes(&self) -> Range<u64> {
        self.start..self.end
    }

    pub fn line(&self) -> KernelLine {
        // SAFETY: the simulator gives a name of that length.
        let file = unsafe { std::slice::from_raw_parts(self.file, self.file_length) };
        let file = (!file.is_empty()).then(|| String::from_utf8_lossy(file).into());
        KernelLine { file, line: self.line }
    }
}

/// Finds out whether this driver lets launches be observed, and says so.
pub fn start(driver: &Driver) -> bool {
    // SAFETY: the simulator gives the function that type.
    let ask = |at| unsafe { std::mem::transmute::<*mut c_void, extern "C" fn() -> bool>(at) }();
    let records = driver.symbol("curail_sim_private_records").is_some_and(ask);
    if let Some(address) = driver.symbol("curail_sim_private_observe").filter(|_| records) {
        // SAFETY: the simulator gives the function that type.
        _ = SUBSCRIBE.set(unsafe { std::mem::transmute::<*mut c_void, Subscribe>(address) });
    }
    SUBSCRIBE.get().is_some()
}

/// Chooses the exact check, before any work has been queued.
pub fn choose_exact() {
    IS_EXACT.store(true, Relaxed);
}

/// Whether the race check goes by the bytes that kernels really touch.
pub fn is_exact() -> bool {
    IS_EXACT.load(Relaxed)
}

/// Has `observer` follow the kernel or the graph that `launch` launches, if the driver allows that.
pub fn observe<O: Observer, T>(observer: Arc<O>, launch: impl FnOnce() -> T) -> T {
    let Some(subscribe) = SUBSCRIBE.get() else {
        observer.on_release();
        return launch();
    };
    let user = Arc::into_raw(observer).cast_mut().cast();
    subscribe(Some(&Callbacks { user, tell: tell::<O>, release: release::<O> }));
    let result = launch();
    // A launch that has failed leaves its observers behind.
    subscribe(None);
    result
}

unsafe extern "C" fn tell<O: Observer>(user: *mut c_void, node: usize, touched: Option<&Touched>) {
    // SAFETY: the pointer is from an `Arc` that has not been released.
    let observer = ManuallyDrop::new(unsafe { Arc::from_raw(user.cast::<O>()) });
    match touched {
        Some(touched) => observer.on_touch(node, touched),
        None => observer.on_end(node),
    }
}

unsafe extern "C" fn release<O: Observer>(user: *mut c_void) {
    // SAFETY: the pointer is from an `Arc`, and is used no more.
    unsafe { Arc::from_raw(user.cast::<O>()) }.on_release();
}
