//! Tells `curail run` which bytes a launch has touched. `tools/watch/src/hooks/declarations.rs` is the
//! other side.

use std::cell::Cell;
use std::ffi::c_void;

use curail_interpreter::{Access, Touch};

/// It gets `user`, the bytes, whether they were written, and a source file's name with its length and a line.
/// Without a name, the line is that of the PTX.
type Tell = unsafe extern "C" fn(*mut c_void, u64, u64, bool, *const u8, usize, u32);

/// Neither of its functions may call the driver.
#[repr(C)]
#[derive(Clone, Copy)]
struct Callbacks {
    user: *mut c_void,
    tell: Tell,
    /// It is called once, when the launch can run no more.
    release: unsafe extern "C" fn(*mut c_void),
}

pub struct Observer(Callbacks);

// SAFETY: the interposer's functions can be called from any thread.
unsafe impl Send for Observer {}
// SAFETY: as above.
unsafe impl Sync for Observer {}

thread_local! {
    static FOR_NEXT_LAUNCH: Cell<Option<Callbacks>> = const { Cell::new(None) };
}

impl Observer {
    /// The one that this thread has set since its last launch.
    pub fn take() -> Option<Self> {
        FOR_NEXT_LAUNCH.take().map(Self)
    }

    pub fn tell(&self, Touch { access, bytes, .. }: &Touch, (file, line): (Option<&str>, u32)) {
        let (file, writes) = (file.unwrap_or_default(), *access != Access::Read);
        // SAFETY: the interposer vouched for the function, and the name is that long.
        unsafe {
            (self.0.tell)(
                self.0.user,
                bytes.start,
                bytes.end,
                writes,
                file.as_ptr(),
                file.len(),
                line,
            )
        }
    }
}

impl Drop for Observer {
    fn drop(&mut self) {
        // SAFETY: the interposer vouched for the function.
        unsafe { (self.0.release)(self.0.user) }
    }
}

/// Sets the observer of this thread's next launch, or with null takes it back.
#[unsafe(no_mangle)]
extern "C" fn curail_sim_private_observe(callbacks: Option<&Callbacks>) {
    drop(FOR_NEXT_LAUNCH.replace(callbacks.copied()).map(Observer));
}
