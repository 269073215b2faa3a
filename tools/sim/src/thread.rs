//! What the driver keeps per thread. None of it has a destructor, so calls still work while a
//! thread or the process is ending.

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::table::Handle;

const MAX_CONTEXT_DEPTH: usize = 256;
const POLLED_STREAMS: usize = 64;

thread_local! {
    /// Set during a call of a variant to which a null stream is the thread's own.
    pub static NULL_IS_PER_THREAD: Cell<bool> = const { Cell::new(false) };
    static ID: Cell<u64> = const { Cell::new(0) };
    static CONTEXTS: RefCell<[Handle; MAX_CONTEXT_DEPTH]> =
        const { RefCell::new([0; MAX_CONTEXT_DEPTH]) };
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
    static POLLS: RefCell<[u8; POLLED_STREAMS]> = const { RefCell::new([0; POLLED_STREAMS]) };
    pub static CAPTURE_MODE: Cell<u32> = const { Cell::new(0) };
}

pub fn id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    if ID.get() == 0 {
        ID.set(NEXT.fetch_add(1, Ordering::Relaxed));
    }
    ID.get()
}

pub fn current_context() -> Option<Handle> {
    DEPTH.get().checked_sub(1).map(|top| CONTEXTS.with_borrow(|stack| stack[top]))
}

/// Returns `None` if the stack is full.
pub fn push_context(context: Handle) -> Option<()> {
    CONTEXTS.with_borrow_mut(|stack| stack.get_mut(DEPTH.get()).map(|top| *top = context))?;
    DEPTH.set(DEPTH.get() + 1);
    Some(())
}

pub fn pop_context() -> Option<Handle> {
    current_context().inspect(|_| DEPTH.set(DEPTH.get() - 1))
}

pub fn is_in_callback() -> bool {
    IN_CALLBACK.get()
}

/// Runs code of the user's that must not call the driver.
pub fn as_callback<T>(callback: impl FnOnce() -> T) -> T {
    IN_CALLBACK.set(true);
    let result = callback();
    IN_CALLBACK.set(false);
    result
}

/// Counts a poll of `stream`: how many this thread has made since [`forget_polls`].
pub fn count_poll(stream: Handle) -> u8 {
    POLLS.with_borrow_mut(|polls| {
        let count = &mut polls[stream / 64 % POLLED_STREAMS];
        *count = count.saturating_add(1);
        *count
    })
}

pub fn forget_polls() {
    POLLS.set([0; POLLED_STREAMS]);
}
