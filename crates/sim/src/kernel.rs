//! The CPU versions of kernels. Each run has a stack of its own, so that it can sleep without
//! holding a thread.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::array::curail_sim_private_texel;
use crate::context::Context;
use crate::entry::Result;
use crate::errors::complain;
use crate::launch::Launch;
use crate::managed::with_access;
use crate::memory::{Allocation, Kind};
use crate::ptx::Parameter;
use crate::state::{Guard, Sim};
use crate::table::Handle;
use crate::thread;
use crate::variable::{RUNNING_MODULE, curail_sim_private_variable};
use curail_sys::*;

const STACK_BYTES: usize = 1 << 20;
/// When a kernel that only yielded goes on, if no call has continued it before.
const YIELD: Duration = Duration::from_millis(1);
/// The virtual time of a user's kernel, for each time that its grid fills the device.
const WAVE_NS: f64 = 20_000.0;

type Arguments = *const *const c_void;
pub type UserKernel = unsafe extern "C" fn(launch: &UserLaunch) -> CUresult;

/// `curail_sim_launch`.
#[repr(C)]
pub struct UserLaunch {
    arguments: Arguments,
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    sleep: extern "C" fn(ns: u64),
    texel: extern "C" fn(object: u64, x: i32, y: i32, z: i32) -> usize,
    variable: unsafe extern "C" fn(name: *const c_char) -> usize,
}

/// A kernel from the `kernels` folder.
struct Builtin {
    name: &'static str,
    run: unsafe extern "C" fn(Arguments),
    duration: unsafe extern "C" fn(Arguments) -> u64,
    parameters: usize,
    follows_pointers: bool,
}

include!(concat!(env!("OUT_DIR"), "/builtins.rs"));

enum Body {
    Builtin(&'static Builtin),
    User(UserKernel),
}

pub struct Kernel {
    pub name: &'static CStr,
    pub parameters: Vec<Parameter>,
    module: Handle,
    body: Body,
}

impl Sim {
    /// The user's version of a kernel comes before a built-in one of the same name.
    pub fn find_kernel(
        &mut self,
        module: Handle,
        name: &CStr,
        parameters: Vec<Parameter>,
    ) -> Option<Kernel> {
        let text = name.to_str().ok()?;
        let exported = || {
            let library = self.settings.kernels.as_ref()?;
            // SAFETY: such a name has this type, and the library is never unloaded.
            unsafe { library.get(format!("curail_sim_kernel_{text}")) }.ok().map(|symbol| *symbol)
        };
        let matches =
            |builtin: &&Builtin| builtin.name == text && builtin.parameters == parameters.len();
        let body = match self.controls.kernels.get(name).copied().or_else(exported) {
            Some(function) => Body::User(function),
            None => Body::Builtin(BUILTINS.iter().find(matches)?),
        };
        Some(Kernel { name: self.controls.intern(name), parameters, module, body })
    }

    /// Faults a launch whose arguments point to memory that it may not use.
    fn check_arguments(&self, launch: &Launch, stream: Handle) -> Result {
        let is_ours =
            |&word: &usize| self.memory.heap.contains(word) || self.unaliased(word) != word;
        let behind = |word| self.textures.get(word).map_or(word, |texture| texture.image.address);
        for address in launch.possible_addresses().map(behind).filter(is_ours) {
            let problem = match self.memory.find(address) {
                None if self.unaliased(address) != address => "is registered, by its host address",
                // The end of a range is a fair argument.
                None if self.memory.find(address - 1).is_some() => continue,
                None => "is not allocated",
                Some(found) if !self.is_reached(found.valid_from) => "is not yet allocated",
                Some(found) if !found.is_attached_for(stream) => {
                    "is managed, and not attached for its stream"
                }
                Some(found) if !self.is_open_to(found, stream) => {
                    "is on another device, without peer access"
                }
                Some(_) => continue,
            };
            let (name, address) = (launch.kernel.name, self.unaliased(address));
            complain(format_args!(
                "the kernel {name:?} is given memory at {address:#x} that {problem}"
            ));
            return Err(CUDA_ERROR_ILLEGAL_ADDRESS);
        }
        Ok(())
    }

    /// Whether kernels on `stream` can reach an allocation.
    fn is_open_to(&self, allocation: &Allocation, stream: Handle) -> bool {
        let own = &self.contexts[self.streams[stream].context];
        let is_peer = |home: &Context| own.peers.contains(&home.id);
        !matches!(allocation.kind, Kind::Device | Kind::Pooled | Kind::Mapped | Kind::Opened)
            || allocation.device == own.device
            || self.contexts.get(allocation.context).is_some_and(is_peer)
    }

    /// Addresses in all the guarded managed memory that a launch might touch.
    fn reach_of(&self, launch: &Launch, stream: Handle) -> SmallVec<[usize; 8]> {
        if !self.guards_managed_memory() {
            return SmallVec::new();
        }
        let mut addresses: SmallVec<_> = launch.possible_addresses().collect();
        let textures = launch.possible_addresses().filter_map(|word| self.textures.get(word));
        addresses.extend(textures.map(|texture| texture.image.address));
        if !matches!(launch.kernel.body, Body::Builtin(Builtin { follows_pointers: false, .. })) {
            let guarded = self.memory.guarded.iter().copied();
            addresses.extend(
                guarded.filter(|start| self.memory.allocations[start].is_attached_for(stream)),
            );
        }
        addresses
    }
}

impl Launch {
    /// Its time on the virtual clock, given how many times its grid fills the device.
    pub fn duration(&self, waves: f64) -> u64 {
        match self.kernel.body {
            // SAFETY: there is an argument for each parameter.
            Body::Builtin(builtin) => unsafe { (builtin.duration)(self.arguments().as_ptr()) },
            Body::User(_) => (waves.ceil() * WAVE_NS) as u64,
        }
    }

    fn call(&self) -> CUresult {
        let Self { grid, block, shared_bytes, .. } = *self;
        let arguments = self.arguments();
        let arguments = arguments.as_ptr();
        match self.kernel.body {
            Body::Builtin(builtin) => {
                // SAFETY: whoever launched the kernel vouched for its arguments.
                unsafe { (builtin.run)(arguments) };
                CUDA_SUCCESS
            }
            // SAFETY: as above, and whoever registered the function vouched for it.
            Body::User(function) => unsafe {
                function(&UserLaunch {
                    arguments,
                    grid,
                    block,
                    shared_bytes,
                    sleep: curail_sim_private_sleep,
                    texel: curail_sim_private_texel,
                    variable: curail_sim_private_variable,
                })
            },
        }
    }
}

/// Why a kernel has left its stack before its end.
enum Pause {
    Sleep(Duration),
    Trap(CUresult),
}

thread_local! {
    /// The way out of the kernel that this thread is running.
    static EXIT: Cell<*const Yielder<(), Pause>> = const { Cell::new(std::ptr::null()) };
}

static SPARE_STACKS: Mutex<Vec<DefaultStack>> = Mutex::new(Vec::new());

/// A kernel that has begun.
pub struct Run {
    coroutine: Coroutine<(), Pause, CUresult>,
    launch: Arc<Launch>,
    pub may_continue_at: Instant,
    /// When to wake a thread for it.
    pub due_at: Instant,
}

// SAFETY: our frames on the stack hold nothing tied to a thread, and the header tells the authors
// of kernels that they may continue on another.
unsafe impl Send for Run {}

pub enum Outcome {
    Done,
    Faulted(CUresult),
    Asleep(Run),
}

impl From<Result> for Outcome {
    fn from(result: Result) -> Self {
        result.map_or_else(Self::Faulted, |()| Self::Done)
    }
}

impl Run {
    pub fn start(sim: &mut Guard, launch: Arc<Launch>, stream: Handle) -> Outcome {
        if let Err(code) = sim.check_arguments(&launch, stream) {
            return Outcome::Faulted(code);
        }
        let spare = SPARE_STACKS.lock().pop();
        let Some(stack) = spare.or_else(|| DefaultStack::new(STACK_BYTES).ok()) else {
            return Outcome::Faulted(CUDA_ERROR_LAUNCH_FAILED);
        };
        let running = launch.clone();
        let coroutine = Coroutine::with_stack(stack, move |exit, ()| {
            swap_exit(exit);
            running.call()
        });
        Self { coroutine, launch, may_continue_at: *EPOCH, due_at: *EPOCH }.resume(sim, stream)
    }

    pub fn resume(mut self, sim: &mut Guard, stream: Handle) -> Outcome {
        let reach = sim.reach_of(&self.launch, stream);
        RUNNING_MODULE.set(self.launch.kernel.module);
        let result = with_access(sim, &reach, || thread::as_callback(|| self.coroutine.resume(())));
        swap_exit(std::ptr::null());
        match result {
            CoroutineResult::Return(code) => {
                SPARE_STACKS.lock().push(self.coroutine.into_stack());
                if code == CUDA_SUCCESS { Outcome::Done } else { Outcome::Faulted(code) }
            }
            CoroutineResult::Yield(Pause::Trap(code)) => {
                self.abandon();
                Outcome::Faulted(code)
            }
            CoroutineResult::Yield(Pause::Sleep(time)) => {
                self.may_continue_at = Instant::now() + time;
                self.due_at =
                    self.may_continue_at + if time.is_zero() { YIELD } else { Duration::ZERO };
                Outcome::Asleep(self)
            }
        }
    }

    /// Gives up a kernel in the middle. Its frames cannot be unwound, so its stack is leaked.
    pub fn abandon(self) {
        std::mem::forget(self.coroutine);
    }
}

/// Not inlined, because a kernel's thread, and so the variable's address, can change under it.
#[inline(never)]
fn swap_exit(exit: *const Yielder<(), Pause>) -> *const Yielder<(), Pause> {
    EXIT.replace(exit)
}

fn pause(reason: Pause) {
    // SAFETY: the pointer is set only while its kernel runs on this thread.
    if let Some(exit) = unsafe { swap_exit(std::ptr::null()).as_ref() } {
        exit.suspend(reason);
        swap_exit(exit);
    }
}

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

// What `kernels/portable.h` asks of the simulator.

#[unsafe(no_mangle)]
extern "C" fn curail_sim_private_now() -> u64 {
    EPOCH.elapsed().as_nanos() as u64
}

#[unsafe(no_mangle)]
extern "C" fn curail_sim_private_sleep(ns: u64) {
    pause(Pause::Sleep(Duration::from_nanos(ns)));
}

#[unsafe(no_mangle)]
extern "C" fn curail_sim_private_trap(code: CUresult) {
    pause(Pause::Trap(code));
}
