//! Twins: functions of the user's that run on the CPU in the place of a kernel. Each call has a stack of
//! its own, so that it can sleep without holding a thread.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};
use curail_sys::*;
use parking_lot::Mutex;

use crate::entry::{Result, require};
use crate::errors::complain;
use crate::kernel::Pause;
use crate::launch::Launch;
use crate::managed::with_access;
use crate::state::{self, Guard, Sim};
use crate::table::Handle;
use crate::thread;

const STACK_BYTES: usize = 1 << 20;
/// When a twin that only yielded goes on, if no call has continued it before.
const YIELD: Duration = Duration::from_millis(1);

pub type Twin = unsafe extern "C" fn(launch: &TwinLaunch) -> CUresult;

/// `curail_sim_launch`.
#[repr(C)]
pub struct TwinLaunch {
    arguments: *const *const c_void,
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    sleep: extern "C" fn(ns: u64),
    texel: extern "C" fn(object: u64, x: i32, y: i32, z: i32) -> usize,
    variable: unsafe extern "C" fn(name: *const c_char) -> usize,
}

thread_local! {
    /// The way out of the twin that this thread is running, and its kernel's module.
    static EXIT: Cell<*const Yielder<(), Duration>> = const { Cell::new(std::ptr::null()) };
    static MODULE: Cell<Handle> = const { Cell::new(0) };
}

static SPARE_STACKS: Mutex<Vec<DefaultStack>> = Mutex::new(Vec::new());

impl Sim {
    pub fn find_twin(&self, name: &CStr) -> Option<Twin> {
        self.controls.kernels.get(name).copied().or_else(|| {
            let symbol = [b"curail_sim_kernel_", name.to_bytes()].concat();
            // SAFETY: such a name has this type, and the library is never unloaded.
            unsafe { self.settings.kernels.as_ref()?.get(&symbol[..]) }.ok().map(|symbol| *symbol)
        })
    }

    /// The addresses among a launch's arguments, and those behind its textures.
    fn addresses_of(&self, launch: &Launch) -> impl Iterator<Item = usize> {
        launch
            .possible_addresses()
            .map(|word| self.textures.get(word).map_or(word, |texture| texture.image.address))
    }

    /// A twin's accesses cannot be seen, so it faults if its arguments point to memory that it may not use.
    fn check_arguments(&self, launch: &Launch, stream: Handle) -> Result {
        let is_ours =
            |&word: &usize| self.memory.heap.contains(word) || self.unaliased(word) != word;
        for address in self.addresses_of(launch).filter(is_ours) {
            let problem = match self.memory.find(address) {
                None if self.unaliased(address) != address => {
                    Some("is registered, by its host address")
                }
                // The end of a range is a fair argument.
                None if self.memory.find(address - 1).is_some() => None,
                None => Some("is not allocated"),
                Some(found) => self.obstacle_for_kernels(found, stream),
            };
            if let Some(problem) = problem {
                let (name, address) = (launch.kernel.name, self.unaliased(address));
                complain(format_args!(
                    "the kernel {name:?} is given memory at {address:#x} that {problem}"
                ));
                return Err(CUDA_ERROR_ILLEGAL_ADDRESS);
            }
        }
        Ok(())
    }
}

/// One that is given up in the middle cannot be unwound, so its stack is leaked.
pub struct Call {
    coroutine: Option<ManuallyDrop<Coroutine<(), Duration, CUresult>>>,
    launch: Arc<Launch>,
}

// SAFETY: our frames on the stack hold nothing tied to a thread, and the header tells the authors
// of twins that they may continue on another.
unsafe impl Send for Call {}

impl Call {
    pub fn new(sim: &Sim, twin: Twin, launch: Arc<Launch>, stream: Handle) -> Result<Self> {
        sim.check_arguments(&launch, stream)?;
        let spare = SPARE_STACKS.lock().pop();
        let stack = spare
            .or_else(|| DefaultStack::new(STACK_BYTES).ok())
            .ok_or(CUDA_ERROR_LAUNCH_FAILED)?;
        let running = launch.clone();
        let coroutine = Coroutine::with_stack(stack, move |exit, ()| {
            swap_exit(exit);
            let (arguments, shape, shared_bytes) =
                (running.arguments(), running.shape, running.shared_bytes);
            let (arguments, grid, block) = (arguments.as_ptr(), shape.grid, shape.block);
            // SAFETY: whoever launched the kernel vouched for its arguments, and its author for the twin.
            unsafe {
                twin(&TwinLaunch { arguments, grid, block, shared_bytes, sleep, texel, variable })
            }
        });
        Ok(Self { coroutine: Some(ManuallyDrop::new(coroutine)), launch })
    }

    pub fn resume(&mut self, sim: &mut Guard, stream: Handle) -> Result<Option<Pause>> {
        let mut coroutine = self.coroutine.take().ok_or(CUDA_ERROR_UNKNOWN)?;
        // It may follow pointers in memory to any managed allocation that is attached for its stream.
        let attached = sim
            .memory
            .guarded
            .iter()
            .filter(|start| sim.memory.allocations[start].is_attached_for(stream));
        let reach: Vec<_> = sim.addresses_of(&self.launch).chain(attached.copied()).collect();
        MODULE.set(self.launch.kernel.module);
        let result = with_access(sim, &reach, || thread::as_callback(|| coroutine.resume(())));
        swap_exit(std::ptr::null());
        match result {
            CoroutineResult::Return(code) => {
                SPARE_STACKS.lock().push(ManuallyDrop::into_inner(coroutine).into_stack());
                require(code == CUDA_SUCCESS, code).map(|()| None)
            }
            CoroutineResult::Yield(time) => {
                self.coroutine = Some(coroutine);
                Ok(Some(Pause::sleep(time, if time.is_zero() { YIELD } else { time })))
            }
        }
    }
}

/// Not inlined, because a twin's thread, and so the variable's address, can change under it.
#[inline(never)]
fn swap_exit(exit: *const Yielder<(), Duration>) -> *const Yielder<(), Duration> {
    EXIT.replace(exit)
}

extern "C" fn sleep(ns: u64) {
    // SAFETY: the pointer is set only while its twin runs on this thread.
    if let Some(exit) = unsafe { swap_exit(std::ptr::null()).as_ref() } {
        exit.suspend(Duration::from_nanos(ns));
        swap_exit(exit);
    }
}

extern "C" fn texel(object: u64, x: i32, y: i32, z: i32) -> usize {
    let sim = state::lock();
    let Some(image) = sim.live_texture(object).map(|texture| texture.image) else { return 0 };
    let [x, y, z] =
        [0, 1, 2].map(|axis| ([x, y, z][axis].max(0) as usize).min(image.size[axis] - 1));
    let address = image.address + (z * image.size[1] + y) * image.pitch + x * image.texel;
    if sim
        .memory
        .find(image.address)
        .is_some_and(|found| found.holds(image.address, address - image.address + image.texel))
    {
        address
    } else {
        0
    }
}

/// # Safety
/// `name` must be null or a C string.
unsafe extern "C" fn variable(name: *const c_char) -> usize {
    // SAFETY: the caller's promise.
    unsafe { state::lock().variable_named(MODULE.get(), name) }.map_or(0, |(address, _)| address)
}
