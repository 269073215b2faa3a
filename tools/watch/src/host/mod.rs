//! The process around the driver: its start, its forks and its exit, its faults and its system calls.

/// Has the loader run `$function` before `main`.
macro_rules! at_load {
    ($function:expr) => {
        #[used]
        #[unsafe(link_section = ".init_array")]
        static AT_LOAD: extern "C" fn() = $function;
    };
}

/// The address of the C library's function that one of ours stands in front of. It is looked up before
/// `main`, since `dlsym` is not safe in a signal handler, and clears the program's `dlerror`.
macro_rules! next_function {
    ($name:ident) => {{
        static NEXT: crate::process::RealFunction =
            crate::process::RealFunction::new(concat!(stringify!($name), "\0"));
        extern "C" fn look_up() {
            NEXT.in_next_library();
        }
        at_load!(look_up);
        NEXT.in_next_library()
    }};
}

mod destructors;
mod fault;
mod mask;
mod profiler;
mod system_calls;

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{LazyLock, Once, OnceLock};
use std::thread::Thread;
use std::time::Duration;

use curail_analysis::trace::format::RunFacts;
use curail_protocol::{Counter, DRIVER_LINK};
use curail_sys::{CUDA_SUCCESS, Driver};
pub use fault::explain_drivers_faults;
pub use mask::unblock_for_driver;

use crate::cpu::guard;
use crate::log;
use crate::model::model;
use crate::process::{DRIVER, Errno, IS_PASSIVE, PAGE, RealFunction, ReentrancyGuard, SETTINGS};
use crate::recorder::{self, patching};
use crate::{observer, own_stream, probing, timeline};

/// How often the work that has finished meanwhile is checked and timed.
const CHECKING_INTERVAL: Duration = Duration::from_millis(20);
/// The same while kernels are patched. Until then, their recordings take room in the table, and whatever has
/// not been checked when the program waits for them delays the end of that wait.
const RECORDING_INTERVAL: Duration = Duration::from_millis(1);
/// How long the driver may have guarded pages before they are closed again.
const OPEN_FOR: Duration = Duration::from_millis(1);

/// The id of the process that has started the driver.
static STARTED_IN: AtomicU32 = AtomicU32::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);
static BACKGROUND: OnceLock<Thread> = OnceLock::new();

at_load!(prepare);

/// Takes what is needed from the command's folder. Later the program may have no descriptor to spare,
/// or no right to open the files.
extern "C" fn prepare() {
    let _errno = Errno::save();
    LazyLock::force(&SETTINGS);
    LazyLock::force(&log::LOG);
    LazyLock::force(&PAGE);
    // SAFETY: the handler only changes the signal mask, and the library is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(mask::leave_alone)) };
}

/// Whether the program has started the driver. We never do that for it, as it may still want to fork.
#[inline]
pub fn is_started() -> bool {
    DRIVER.get().is_some() || start()
}

#[cold]
fn start() -> bool {
    static DEVICE_COUNT: RealFunction = RealFunction::new("cuDeviceGetCount\0");
    static ONCE: Once = Once::new();
    // SAFETY: that is the function's type, and the pointer is to a live temporary.
    let has_started = unsafe {
        let count: Option<unsafe extern "C" fn(*mut i32) -> u32> =
            std::mem::transmute(DEVICE_COUNT.in_driver());
        count.is_some_and(|count| count(&mut 0) == CUDA_SUCCESS)
    };
    if has_started {
        ONCE.call_once(|| {
            // SAFETY: the driver has been loaded by that name, as we depend on it.
            if let Ok(driver) = unsafe { Driver::load_from(DRIVER_LINK) } {
                introduce(Some(&driver));
                choose_check(&driver);
                let has_real_gpu = !driver.is_simulator();
                // SAFETY: the handlers only take and give back locks. The allocator's is taken last.
                unsafe {
                    dlmalloc::enable_alloc_after_fork();
                    libc::pthread_atfork(
                        Some(guard::fork::before),
                        Some(guard::fork::in_parent),
                        Some(in_child),
                    )
                };
                DRIVER.get_or_init(|| driver);
                STARTED_IN.store(std::process::id(), Relaxed);
                spawn_background();
                spawn_launcher();
                has_real_gpu.then(spawn_collector);
            }
        });
    }
    DRIVER.get().is_some()
}

fn choose_check(driver: &Driver) {
    // SAFETY: the command has tried the library.
    let start_patching = |library| unsafe { patching::start(library) };
    let can_record =
        observer::start(driver) || SETTINGS.sanitizer.as_deref().is_some_and(start_patching);
    if can_record && !SETTINGS.is_timed {
        observer::choose_exact();
        log::set(Counter::IsExact, 1);
    }
}

/// Tells the command of this process.
pub fn introduce(driver: Option<&Driver>) {
    let (version, is_simulated) = driver.map_or((0, false), |it| (it.version(), it.is_simulator()));
    log::introduce(RunFacts::of_this_process(version, is_simulated));
}

/// Has the program's exit bring the report up to date. Handlers run last to first, so this is for
/// when there is work, by which time the runtime API has added its own that ends the contexts.
#[inline]
pub fn watch_exit() {
    static ONCE: Once = Once::new();
    extern "C" fn at_exit() {
        if let Some(_inside) = ReentrancyGuard::enter().filter(|_| !IS_PASSIVE.load(Relaxed)) {
            timeline::close();
            finish();
        }
    }
    // SAFETY: the library is never unloaded.
    ONCE.call_once(|| _ = unsafe { libc::atexit(at_exit) });
}

fn finish() {
    IS_EXITING.store(true, Relaxed);
    recorder::check_ended();
    probing::end_finished();
    model().finish();
}

/// Python's worker processes end by this, which runs no handlers.
#[unsafe(no_mangle)]
unsafe extern "C" fn _exit(status: c_int) -> ! {
    // The child of a `vfork` shares our memory, and must leave it alone.
    if STARTED_IN.load(Relaxed) == std::process::id()
        && let Some(_inside) = ReentrancyGuard::enter().filter(|_| !IS_PASSIVE.load(Relaxed))
    {
        _ = std::panic::catch_unwind(finish);
    }
    type Exit = unsafe extern "C" fn(c_int) -> !;
    // SAFETY: that is the function's type.
    unsafe { std::mem::transmute::<*mut c_void, Exit>(next_function!(_exit))(status) }
}

extern "C" fn in_child() {
    IS_PASSIVE.store(true, Relaxed);
    guard::fork::in_child();
}

fn spawn_background() {
    let serve = || {
        let _inside = ReentrancyGuard::enter();
        while !IS_PASSIVE.load(Relaxed) {
            std::thread::park_timeout(interval());
            if guard::is_any_open() {
                std::thread::sleep(OPEN_FOR);
                guard::close_again();
            }
            model().check_watchpoints();
            recorder::complete_all();
            model().backlog.catch_up(false);
            // An exact run has no timeline, whose lock could keep this thread from emptying the rings.
            if !observer::is_exact() {
                timeline::harvest_observed();
            }
        }
    };
    spawn("curail-watch", serve).into_iter().for_each(|thread| _ = BACKGROUND.set(thread));
}

fn spawn_launcher() {
    let serve = own_stream::launcher();
    spawn("curail-launch", || {
        // The simulator may run any of the program's kernels in a launch, and those may touch guarded pages.
        let (_inside, _unblocked) = (ReentrancyGuard::enter(), unblock_for_driver());
        serve();
    });
}

/// Collects the recordings and ends the probes of launches that have ended. That may wait for room on the GPU,
/// so it has its own thread. On the simulator it would change the order of the work.
fn spawn_collector() {
    spawn("curail-collect", || {
        let _inside = ReentrancyGuard::enter();
        while !IS_PASSIVE.load(Relaxed) && !IS_EXITING.load(Relaxed) {
            recorder::collect_ended();
            probing::end_finished();
            std::thread::sleep(interval());
        }
    });
}

fn interval() -> Duration {
    if patching::is_active() { RECORDING_INTERVAL } else { CHECKING_INTERVAL }
}

fn spawn(name: &str, serve: impl FnOnce() + Send + 'static) -> Option<Thread> {
    // The program's signals are not for this thread, and it inherits the mask.
    let spawned =
        mask::with_signals_blocked(|| std::thread::Builder::new().name(name.into()).spawn(serve));
    Some(spawned.ok()?.thread().clone())
}

/// Has the guards that the driver has opened closed again soon.
fn close_guards_soon() {
    BACKGROUND.get().into_iter().for_each(Thread::unpark);
}
