//! The handler of faults on guarded pages. It stays in front of the program's own, which gets every
//! other fault as if ours were not there.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::{transmute, zeroed};
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};

use corosensei::stack::DefaultStack;
use libc::{
    SA_RESETHAND, SA_SIGINFO, SIG_DFL, SIG_IGN, SIGSEGV, sighandler_t, siginfo_t, sigset_t,
};

use crate::guard;
use crate::model::model;
use crate::process::{Hidden, IS_IN_CALLBACK, IS_PASSIVE, Inside, lock};
use crate::site::{self, Registers, Site};

/// The program's alternate stack for signals may be too small for a report.
const STACK_SIZE: usize = 512 << 10;

static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
/// The program's own action, while ours stands in for it. A handler cannot take a lock.
static THEIR_HANDLER: AtomicUsize = AtomicUsize::new(SIG_DFL);
static THEIR_FLAGS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// How often guards had changed at the thread's last fault that no guard explained.
    static LAST_UNEXPLAINED: Cell<Option<(u64, u64)>> = const { Cell::new(None) };
}

/// This must come before the first guard.
pub fn install_handler() {
    static INSTALLING: Mutex<()> = Mutex::new(());
    let _installing = lock(&INSTALLING);
    if !IS_INSTALLED.load(Acquire) {
        // SAFETY: an action is plain data, and the one that is read is valid.
        unsafe {
            let mut theirs = zeroed();
            real_sigaction(SIGSEGV, std::ptr::null(), &mut theirs);
            stand_in_for(&theirs);
        }
        IS_INSTALLED.store(true, Release);
    }
}

/// Deals with an access by this thread to `bytes`, and says whether a guard was in its way.
pub(super) fn admit(bytes: Range<u64>, writes: bool, registers: Registers) -> bool {
    let open = || guard::open(&bytes).then(super::close_guards_soon).is_some();
    let Some(_inside) = Inside::enter() else { return open() };
    if !IS_IN_CALLBACK.get() && site::is_in_driver(registers) {
        return open();
    }
    let (reasons, writes) = guard::let_through(&bytes, writes);
    if !reasons.is_empty() {
        let site = Site::of(registers);
        model().touch_from_cpu(bytes, writes, site);
    }
    !reasons.is_empty()
}

unsafe extern "C" fn on_fault(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes both, and a positive code means a fault, which has an address.
    let (address, machine) = unsafe {
        (
            ((*info).si_code > 0).then(|| (*info).si_addr() as u64),
            &(*context.cast::<libc::ucontext_t>()).uc_mcontext,
        )
    };
    if let Some(address) =
        address.filter(|&at| guard::may_cover(&(at..at + 1)) && !IS_PASSIVE.load(Relaxed))
    {
        let errno = super::system_calls::Errno::save();
        let admit =
            || admit(address..address + 1, is_write(machine), Registers::at_signal(machine));
        let is_ours =
            DefaultStack::new(STACK_SIZE).is_ok_and(|stack| corosensei::on_stack(stack, admit));
        drop(errno);
        // Another thread may have lifted the guard meanwhile, so the access is tried once more.
        let now = Some((address, guard::changes()));
        if is_ours || LAST_UNEXPLAINED.replace(now) != now {
            return;
        }
    }
    let (handler, flags) = (THEIR_HANDLER.load(Relaxed), THEIR_FLAGS.load(Relaxed) as c_int);
    if flags & SA_RESETHAND != 0 {
        THEIR_HANDLER.store(SIG_DFL, Relaxed);
    }
    // SAFETY: the program has given that handler with those flags.
    unsafe {
        match handler {
            SIG_IGN if address.is_none() => {}
            // When this returns, the fault comes again and ends the process.
            SIG_DFL | SIG_IGN => {
                real_sigaction(signal, &zeroed(), null_mut());
                address.is_none().then(|| libc::raise(signal));
            }
            _ if flags & SA_SIGINFO != 0 => {
                transmute::<usize, unsafe extern "C" fn(c_int, *mut siginfo_t, *mut c_void)>(
                    handler,
                )(signal, info, context);
            }
            _ => transmute::<usize, unsafe extern "C" fn(c_int)>(handler)(signal),
        }
    }
}

/// A system that does not say gives false.
fn is_write(machine: &libc::mcontext_t) -> bool {
    #[cfg(target_arch = "x86_64")]
    return machine.gregs[libc::REG_ERR as usize] & 2 != 0;
    #[cfg(target_arch = "aarch64")]
    {
        // Records follow the registers, each with a tag and a size. One has the fault's syndrome.
        const FIRST_RECORD: usize = 288;
        const SYNDROME: u64 = 0x4553_5201;
        // SAFETY: the context is plain data, and aligned for words.
        let words = unsafe {
            std::slice::from_raw_parts(
                std::ptr::from_ref(machine).cast::<u64>(),
                size_of_val(machine) / 8,
            )
        };
        let next =
            |&at: &usize| Some(at + (*words.get(at)? >> 32) as usize / 8).filter(|&next| next > at);
        let mut records = std::iter::successors(Some(FIRST_RECORD / 8), next);
        records.any(|at| matches!(words.get(at..at + 2), Some(&[head, syndrome]) if head as u32 as u64 == SYNDROME && syndrome & 1 << 6 != 0))
    }
}

/// Installs our handler with the program's mask and flags, so that the kernel applies those.
unsafe fn stand_in_for(theirs: &libc::sigaction) -> c_int {
    THEIR_HANDLER.store(theirs.sa_sigaction, Relaxed);
    THEIR_FLAGS.store(theirs.sa_flags as usize, Relaxed);
    let mut ours = *theirs;
    (ours.sa_sigaction, ours.sa_flags) =
        (on_fault as *const () as usize, theirs.sa_flags & !SA_RESETHAND | SA_SIGINFO);
    // SAFETY: the action is valid.
    unsafe { real_sigaction(SIGSEGV, &ours, null_mut()) }
}

unsafe fn real_sigaction(
    signal: c_int,
    new: *const libc::sigaction,
    old: *mut libc::sigaction,
) -> c_int {
    static REAL: Hidden = Hidden::new("sigaction\0");
    type Function =
        unsafe extern "C" fn(c_int, *const libc::sigaction, *mut libc::sigaction) -> c_int;
    // SAFETY: that is the function's type, and the caller keeps its contract.
    unsafe { transmute::<*mut c_void, Function>(REAL.in_next_library())(signal, new, old) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sigaction(
    signal: c_int,
    new: *const libc::sigaction,
    old: *mut libc::sigaction,
) -> c_int {
    // SAFETY: the caller keeps the function's contract, which lets the two pointers be the same.
    unsafe {
        if signal != SIGSEGV || !IS_INSTALLED.load(Acquire) {
            return real_sigaction(signal, new, old);
        }
        let new = new.as_ref().copied();
        if real_sigaction(signal, std::ptr::null(), old) == 0
            && let Some(old) = old.as_mut()
        {
            (old.sa_sigaction, old.sa_flags) =
                (THEIR_HANDLER.load(Relaxed), THEIR_FLAGS.load(Relaxed) as c_int);
        }
        new.map_or(0, |new| stand_in_for(&new))
    }
}

/// Defines the functions that set a plain handler, each with the flags that the C library gives it.
macro_rules! signal_functions {
    ($($name:ident: $flags:expr),*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(signal: c_int, handler: sighandler_t) -> sighandler_t {
            static REAL: Hidden = Hidden::new(concat!(stringify!($name), "\0"));
            // SAFETY: that is the function's type, an action is plain data, and the caller vouches
            // for the handler.
            unsafe {
                if signal != SIGSEGV || !IS_INSTALLED.load(Acquire) {
                    return transmute::<*mut c_void, unsafe extern "C" fn(c_int, sighandler_t) -> sighandler_t>(REAL.in_next_library())(signal, handler);
                }
                let (mut new, old): (libc::sigaction, _) = (zeroed(), THEIR_HANDLER.load(Relaxed));
                (new.sa_sigaction, new.sa_flags) = (handler, $flags);
                if stand_in_for(&new) == 0 { old } else { libc::SIG_ERR }
            }
        }
    )*};
}
signal_functions!(signal: libc::SA_RESTART, __sysv_signal: SA_RESETHAND | libc::SA_NODEFER);

/// A thread that has the signal blocked would be killed by a fault on a guard.
macro_rules! mask_functions {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(how: c_int, new: *const sigset_t, old: *mut sigset_t) -> c_int {
            static REAL: Hidden = Hidden::new(concat!(stringify!($name), "\0"));
            type Function = unsafe extern "C" fn(c_int, *const sigset_t, *mut sigset_t) -> c_int;
            // SAFETY: that is the function's type, and the caller keeps its contract.
            unsafe {
                let mut new = new.as_ref().copied();
                new.iter_mut().filter(|_| how != libc::SIG_UNBLOCK).for_each(|set| _ = libc::sigdelset(set, SIGSEGV));
                transmute::<*mut c_void, Function>(REAL.in_next_library())(how, new.as_ref().map_or(std::ptr::null(), |set| set), old)
            }
        }
    )*};
}
mask_functions!(pthread_sigmask, sigprocmask);

pub(super) fn with_signals_blocked<T>(body: impl FnOnce() -> T) -> T {
    // SAFETY: a set is plain data, and both are live.
    unsafe {
        let (mut all, mut before) = (zeroed(), zeroed());
        libc::sigfillset(&mut all);
        pthread_sigmask(libc::SIG_BLOCK, &all, &mut before);
        let result = body();
        pthread_sigmask(libc::SIG_SETMASK, &before, null_mut());
        result
    }
}
