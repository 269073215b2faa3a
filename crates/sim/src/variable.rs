//! A module's variables. Each gets its memory when it is first asked for.

use std::cell::Cell;
use std::ffi::{CStr, c_char};

use curail_sys::*;

use crate::entry::*;
use crate::memory::Kind;
use crate::state::{self, Sim};
use crate::table::Handle;

thread_local! {
    /// The module of the kernel that this thread is running.
    pub static RUNNING_MODULE: Cell<Handle> = const { Cell::new(0) };
}

impl Sim {
    /// The address and the size of a variable.
    ///
    /// # Safety
    /// Unless it is null, `name` must be a C string.
    unsafe fn variable(&mut self, module: Handle, name: *const c_char) -> Result<(usize, usize)> {
        valid(!name.is_null())?;
        // SAFETY: the caller's promise.
        let name = unsafe { CStr::from_ptr(name) }.to_bytes();
        let found = self.modules.get(module).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
        let index = found.variables.iter().position(|(known, _)| known.name.as_bytes() == name);
        let (context, index) = (found.context, index.ok_or(CUDA_ERROR_NOT_FOUND)?);
        let (variable, address) = found.variables[index].clone();
        if let Some((address, _)) = address {
            return Ok((address, variable.size));
        }
        let device = self.contexts[context].device;
        let memory = self.allocate(Kind::Device, context, device, 0, variable.size)?;
        let (address, id) = (memory.address, memory.id);
        // SAFETY: the memory is new, and has the variable's size.
        let bytes = unsafe { std::slice::from_raw_parts_mut(address as *mut u8, variable.size) };
        bytes.fill(0);
        bytes.iter_mut().zip(variable.first_bytes).for_each(|(byte, value)| *byte = value);
        self.modules[module].variables[index].1 = Some((address, id));
        Ok((address, variable.size))
    }
}

/// The address of a variable of the running kernel's module, or null.
///
/// # Safety
/// `name` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_sim_private_variable(name: *const c_char) -> usize {
    // SAFETY: the caller gives a C string.
    unsafe { state::lock().variable(RUNNING_MODULE.get(), name) }.map_or(0, |(address, _)| address)
}

entry_points! {
    fn cuModuleGetGlobal_v2(sim, address: Out<usize>, size: Out<usize>, module: Handle, name: *const c_char) {
        sim.current()?;
        // SAFETY: the caller gives a C string.
        let found = unsafe { sim.variable(module, name) }?;
        offer(address, found.0);
        offer(size, found.1);
        Ok(())
    }
}
