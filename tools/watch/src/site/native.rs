//! Walks a thread's stack. It is done at every operation, so the rule for each frame is cached.

use std::arch::asm;
use std::cell::{Cell, RefCell};

use framehop::{CacheNative, MayAllocateDuringUnwind, UnwindRegsNative, Unwinder};
use smallvec::SmallVec;

use super::libraries::Libraries;

/// Enough to get past the runtime API and Thrust, even without optimisation.
pub type Addresses = SmallVec<[u64; 64]>;
const DEEPEST: usize = 96;

thread_local! {
    static RULES: RefCell<CacheNative<MayAllocateDuringUnwind>> = RefCell::default();
    static STACK: Cell<(u64, u64)> = const { Cell::new((0, 0)) };
}

/// The registers that a walk starts from.
#[derive(Clone, Copy)]
pub struct Registers {
    instruction: u64,
    stack: u64,
    frame: u64,
    /// The link register, on the processors that have one.
    link: u64,
}

/// A thread's registers and its stack, as they are now or as they were.
pub struct ThreadState {
    registers: Registers,
    /// A copy of the top of the stack. Without one, the stack is the calling thread's own.
    saved_stack: Option<Box<[u64]>>,
}

impl ThreadState {
    pub fn saved(registers: Registers, stack: Box<[u64]>) -> Self {
        Self { registers, saved_stack: Some(stack) }
    }

    pub fn is_current(&self) -> bool {
        self.saved_stack.is_none()
    }

    pub fn instruction(&self) -> u64 {
        self.registers.instruction
    }
}

impl From<Registers> for ThreadState {
    fn from(registers: Registers) -> Self {
        Self { registers, saved_stack: None }
    }
}

impl Registers {
    pub fn new(instruction: u64, stack: u64, frame: u64) -> Self {
        Self { instruction, stack, frame, link: 0 }
    }

    /// The caller's. They hold for as long as its frame does.
    #[inline(always)]
    pub fn here() -> Self {
        let (instruction, stack, frame, link);
        // SAFETY: this only reads registers.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            asm!("lea rax, [rip]", "mov rcx, rsp", "mov rdx, rbp", out("rax") instruction, out("rcx") stack, out("rdx") frame);
            link = 0;
        }
        // SAFETY: this only reads registers.
        #[cfg(target_arch = "aarch64")]
        unsafe {
            asm!("adr x0, .", "mov x1, sp", "mov x2, x29", "mov x3, x30", out("x0") instruction, out("x1") stack, out("x2") frame, out("x3") link);
        }
        Self { instruction, stack, frame, link }
    }

    /// Those of a thread that a signal has interrupted.
    pub fn at_signal(context: &libc::mcontext_t) -> Self {
        #[cfg(target_arch = "x86_64")]
        let ([instruction, stack, frame], link) = (
            [libc::REG_RIP, libc::REG_RSP, libc::REG_RBP]
                .map(|at| context.gregs[at as usize] as u64),
            0,
        );
        #[cfg(target_arch = "aarch64")]
        let [instruction, stack, frame, link] =
            [context.pc, context.sp, context.regs[29], context.regs[30]];
        Self { instruction, stack, frame, link }
    }
}

/// Calls `visit` with an address in each frame's instruction, innermost first, until it returns false.
pub fn unwind(libraries: &Libraries, from: &ThreadState, mut visit: impl FnMut(u64) -> bool) {
    let Registers { instruction, stack, frame, link } = from.registers;
    let first = if cfg!(target_arch = "aarch64") { link } else { instruction };
    // A wrong table must not make us read outside the stack. A coroutine's is not walked at all.
    let (lowest, end) = if from.is_current() { own_stack() } else { (0, 0) };
    let readable =
        if (lowest..end).contains(&stack) { stack.saturating_sub(128)..end - 7 } else { 0..0 };
    let mut read = |at: u64| match &from.saved_stack {
        Some(words) => words.get(at.wrapping_sub(stack) as usize / 8).copied().ok_or(()),
        // SAFETY: that part of the thread's stack is in use, or is its red zone.
        None if readable.contains(&at) => Ok(unsafe { (at as *const u64).read_unaligned() }),
        None => Err(()),
    };
    let mut walk = |rules: &mut _| {
        let registers = UnwindRegsNative::new(first, stack, frame);
        let mut frames = libraries.unwinder.iter_frames(instruction, registers, rules, &mut read);
        for _ in 0..DEEPEST {
            match frames.next() {
                Ok(Some(frame)) if visit(frame.address_for_lookup()) => {}
                _ => break,
            }
        }
    };
    // Static destructors run after the main thread's own have.
    if RULES.try_with(|rules| walk(&mut rules.borrow_mut())).is_err() {
        walk(&mut Default::default());
    }
}

/// The lowest address of the thread's stack, and its end.
fn own_stack() -> (u64, u64) {
    if STACK.get() == (0, 0) {
        let (mut start, mut size) = (std::ptr::null_mut(), 0);
        // SAFETY: the attributes are plain data, and are read and destroyed only once they are set.
        unsafe {
            let mut attributes = std::mem::zeroed();
            if libc::pthread_getattr_np(libc::pthread_self(), &mut attributes) == 0 {
                libc::pthread_attr_getstack(&attributes, &mut start, &mut size);
                libc::pthread_attr_destroy(&mut attributes);
            }
        }
        STACK.set((start as u64, start as u64 + size as u64));
    }
    STACK.get()
}
