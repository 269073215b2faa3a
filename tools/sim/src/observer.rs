//! Tells `curail run` which bytes a launch has touched. `tools/watch/src/observer.rs` is the other side.

use std::cell::RefCell;
use std::ffi::c_void;
use std::sync::Arc;

use curail_interpreter::{Access, Touch};

use crate::state;

/// A run of bytes that one instruction has touched.
#[repr(C)]
struct Touched {
    start: u64,
    end: u64,
    reads: bool,
    writes: bool,
    is_atomic: bool,
    /// The line in the source file, or without a file's name the line in the PTX.
    line: u32,
    file: *const u8,
    file_length: usize,
}

/// Neither of its functions may call the driver.
#[repr(C)]
#[derive(Clone, Copy)]
struct Callbacks {
    user: *mut c_void,
    /// It is called with a graph's node or zero: for each run of bytes, and then with none.
    tell: unsafe extern "C" fn(*mut c_void, usize, Option<&Touched>),
    /// It is called once, when the launch can run no more.
    release: unsafe extern "C" fn(*mut c_void),
}

struct Subscription(Callbacks);

// SAFETY: the interposer's functions can be called from any thread.
unsafe impl Send for Subscription {}
// SAFETY: as above.
unsafe impl Sync for Subscription {}

#[derive(Clone)]
pub struct Observer {
    subscription: Arc<Subscription>,
    /// The handle of the graph's node that it observes, or zero.
    node: usize,
}

thread_local! {
    static FOR_NEXT_LAUNCH: RefCell<Vec<Observer>> = const { RefCell::new(Vec::new()) };
}

impl Observer {
    /// Those that this thread has added since its last launch of a kernel or a graph.
    pub fn take_all() -> Vec<Self> {
        FOR_NEXT_LAUNCH.try_with(RefCell::take).unwrap_or_default()
    }

    pub fn for_node(&self, node: usize) -> Self {
        Self { node, ..self.clone() }
    }

    pub fn tell(&self, Touch { access, bytes, .. }: &Touch, (file, line): (Option<&str>, u32)) {
        let file = file.unwrap_or_default();
        self.call(Some(&Touched {
            start: bytes.start,
            end: bytes.end,
            reads: !matches!(access, Access::Write | Access::AtomicWrite),
            writes: access.writes(),
            is_atomic: !matches!(access, Access::Read | Access::Write),
            line,
            file: file.as_ptr(),
            file_length: file.len(),
        }));
    }

    /// Says that the kernel has ended, and that all of its bytes have been told.
    pub fn finish(&self) {
        self.call(None);
    }

    fn call(&self, touched: Option<&Touched>) {
        let Callbacks { user, tell, .. } = self.subscription.0;
        // SAFETY: the interposer vouched for the function.
        unsafe { tell(user, self.node, touched) }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        // SAFETY: the interposer vouched for the function.
        unsafe { (self.0.release)(self.0.user) }
    }
}

/// Whether launches are to be observed. If not, `curail run` treats the simulator like a GPU that it cannot patch.
#[unsafe(no_mangle)]
extern "C" fn curail_sim_private_records() -> bool {
    state::lock().settings.records
}

/// Adds an observer to this thread's next launch of a kernel or a graph. Null takes them all back.
#[unsafe(no_mangle)]
extern "C" fn curail_sim_private_observe(callbacks: Option<&Callbacks>) {
    match callbacks {
        Some(&callbacks) => {
            let observer = Observer { subscription: Subscription(callbacks).into(), node: 0 };
            _ = FOR_NEXT_LAUNCH.try_with(|next| next.borrow_mut().push(observer));
        }
        None => drop(Observer::take_all()),
    }
}
