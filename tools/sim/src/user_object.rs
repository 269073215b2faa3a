//! User objects: things that a graph keeps alive.

use std::sync::Arc;

use curail_sys::*;

use crate::entry::*;
use crate::table::Handle;
use crate::thread;

/// Its graphs, their executables and their launches share it.
pub struct UserObject {
    destroy: unsafe extern "C" fn(usize),
    user: usize,
}

impl Drop for UserObject {
    /// The driver calls the destructor on a thread of its own, where CUDA calls are forbidden.
    fn drop(&mut self) {
        let Self { destroy, user } = *self;
        // SAFETY: the caller of `cuUserObjectCreate` vouched for the function and its argument.
        std::thread::spawn(move || thread::as_callback(|| unsafe { destroy(user) }));
    }
}

// Only objects with one reference are simulated.
entry_points! {
    fn cuUserObjectCreate(
        sim, object: Out<Handle>, user: usize, destroy: Option<unsafe extern "C" fn(usize)>,
        references: u32, flags: u32,
    ) {
        valid(object.is_some() && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)?;
        require(references == 1, CUDA_ERROR_NOT_SUPPORTED)?;
        let destroy = destroy.ok_or(CUDA_ERROR_INVALID_VALUE)?;
        put(object, sim.user_objects.insert(Arc::new(UserObject { destroy, user })))
    }

    fn cuUserObjectRelease(sim, object: Handle, count: u32) {
        valid(count == 1 && sim.user_objects.remove(object).is_some())
    }

    fn cuGraphRetainUserObject(sim, graph: Handle, object: Handle, count: u32, flags: u32) {
        let kept = sim.user_objects.get(object).ok_or(CUDA_ERROR_INVALID_VALUE)?.clone();
        require(count == 1, CUDA_ERROR_NOT_SUPPORTED)?;
        sim.graphs.get_mut(graph).ok_or(CUDA_ERROR_INVALID_VALUE)?.objects.push(kept);
        if flags & CU_GRAPH_USER_OBJECT_MOVE != 0 {
            sim.user_objects.remove(object);
        }
        Ok(())
    }
}
