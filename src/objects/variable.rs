//! Buffers over `__device__` and `__constant__` variables.
//!
//! A variable outlives its buffers, and a program may ask for a new one at each use. So the context
//! remembers the variable's work, and each buffer over it is ordered against all the earlier ones.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use bytemuck::Pod;
use curail_order::{Policy, ResourceId};

use super::allocation::{Allocation, Backing};
use super::buffer::Buffer;
use super::context::Context;
use crate::base::call::Call;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::label::Label;
use crate::base::os;
use crate::base::sync::Mutex;
use crate::diagnostics::check;
use crate::driver::memory_kind::MemoryKind;
use crate::driver::sys::CUdeviceptr;
use crate::schedule::backend::TRACKER;

struct Variable {
    resource: ResourceId,
    label: Label,
    allocation: Weak<Allocation>,
}

/// A context's variables, by address and size.
#[derive(Default)]
pub(crate) struct Variables(Mutex<BTreeMap<(CUdeviceptr, usize), Variable>>);

impl Drop for Variables {
    fn drop(&mut self) {
        for variable in self.0.get_mut().values().filter(|_| !os::is_forked()) {
            drop(TRACKER.lock().remove_resource(variable.resource));
            check::forget_buffer(&variable.label);
        }
    }
}

impl<T: Pod> Buffer<T> {
    /// A buffer over a `__device__` or `__constant__` variable of `len` elements, at an address from
    /// `cudaGetSymbolAddress`. Unlike with [`borrow`](Self::borrow), all buffers over one variable are
    /// ordered against each other. Does not block.
    ///
    /// # Safety
    /// The variable's module must stay loaded while the buffer is in use, and all other access to the
    /// variable must be declared through such a buffer.
    pub unsafe fn borrow_variable(
        context: &Context,
        address: CUdeviceptr,
        len: usize,
    ) -> Result<Self> {
        Call::new("borrow a variable")
            .run(|_| Self::over_variable(context, address, Self::size_of(len)?, None))
    }

    /// The buffer keeps `module` alive.
    pub(super) fn over_variable(
        context: &Context,
        address: CUdeviceptr,
        size: usize,
        module: Option<Box<dyn Any + Send>>,
    ) -> Result<Self> {
        let place = Self::locate(context, address, size)?;
        if place.kind == MemoryKind::Managed && !context.core().info.concurrent_managed_access {
            let detail = "this device could not attach a __managed__ variable by itself; use a \
                          __device__ variable, or a managed buffer";
            return Err(Error::new(ErrorKind::Unsupported, detail));
        }
        let mut variables = context.variables().0.lock();
        let variable = variables.entry((address, size)).or_insert_with(|| Variable {
            resource: TRACKER.lock().add_resource(None),
            label: Label::new("variable"),
            allocation: Weak::new(),
        });
        let allocation = variable.allocation.upgrade().unwrap_or_else(|| {
            TRACKER.lock().set_policy(variable.resource, Policy::Automatic);
            let (label, backing) = (variable.label.duplicate(), Backing::Variable { module: None });
            Arc::new(Allocation::with_resource(context, place, variable.resource, label, backing))
        });
        variable.allocation = Arc::downgrade(&allocation);
        drop(variables);
        module.into_iter().for_each(|module| allocation.keep_module(module));
        Ok(Self::all_of(allocation))
    }
}
