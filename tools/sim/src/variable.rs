//! A module's variables. Each gets its memory when it is first used or asked for.

use std::ffi::{CStr, c_char};

use curail_ptx::link::Item;
use curail_ptx::tree::Space;
use curail_sys::*;

use crate::entry::*;
use crate::managed::Attachment;
use crate::memory::Kind;
use crate::state::Sim;
use crate::table::Handle;

impl Sim {
    /// The address of a variable.
    pub fn variable(&mut self, module: Handle, item: Item) -> Result<usize> {
        let image = self.modules.get(module).ok_or(CUDA_ERROR_INVALID_HANDLE)?.image.clone();
        // A first value may hold the addresses of other variables, which then need theirs.
        let mut new = Vec::new();
        let address = self.place_variable(module, item, &mut new)?;
        while let Some((item, start)) = new.pop() {
            let bytes = curail_interpreter::initial_bytes(&image.code, item, |other| {
                self.place_variable(module, other, &mut new).map(|at| at as u64)
            })?;
            // SAFETY: the memory is new and still open, and has the variable's size.
            unsafe { bytes.as_ptr().copy_to(start as *mut u8, bytes.len()) };
            if image.code.variable(item).is_some_and(|variable| variable.is_managed) {
                self.manage(start, Attachment::Global);
            }
        }
        Ok(address)
    }

    /// Gives a variable zeroed memory, and adds it to `new`, unless it has some.
    fn place_variable(
        &mut self,
        module: Handle,
        item: Item,
        new: &mut Vec<(Item, usize)>,
    ) -> Result<usize> {
        let found = &self.modules[module];
        if let Some(&(address, _)) = found.variables.get(&item) {
            return Ok(address);
        }
        let variable = found.image.code.variable(item).ok_or(CUDA_ERROR_NOT_FOUND)?;
        let (kind, size) =
            (if variable.is_managed { Kind::Managed } else { Kind::Device }, variable.size.max(1));
        let memory =
            self.allocate(kind, found.context, self.contexts[found.context].device, 0, size)?;
        let (address, id) = (memory.address, memory.id);
        // SAFETY: the memory is new, and has that size.
        unsafe { (address as *mut u8).write_bytes(0, size) };
        self.modules[module].variables.insert(item, (address, id));
        new.push((item, address));
        Ok(address)
    }

    /// The address and the size of a variable.
    ///
    /// # Safety
    /// Unless it is null, `name` must be a C string.
    pub unsafe fn variable_named(
        &mut self,
        module: Handle,
        name: *const c_char,
    ) -> Result<(usize, usize)> {
        valid(!name.is_null())?;
        // SAFETY: the caller's promise.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let code = &self.modules.get(module).ok_or(CUDA_ERROR_INVALID_HANDLE)?.image.code;
        let found = code.find(&name).and_then(|item| Some((item, code.variable(item)?)));
        let (item, variable) = found
            .filter(|(_, variable)| variable.space != Space::Shared)
            .ok_or(CUDA_ERROR_NOT_FOUND)?;
        let size = variable.size;
        Ok((self.variable(module, item)?, size))
    }
}

entry_points! {
    fn cuModuleGetGlobal_v2(sim, address: Out<usize>, size: Out<usize>, module: Handle, name: *const c_char) {
        sim.current()?;
        // SAFETY: the caller gives a C string.
        let found = unsafe { sim.variable_named(module, name) }?;
        offer(address, found.0);
        offer(size, found.1);
        Ok(())
    }
}
