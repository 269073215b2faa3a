//! The kernels that this library adds to the program's.

use std::ffi::{CStr, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut};

use curail_sys::*;

use crate::process::{ask, driver};

/// The handle of a kernel, which lasts as long as its context.
#[derive(Clone, Copy)]
pub struct OwnKernel(usize);

impl OwnKernel {
    /// Loads kernels into the current context. That may wait for the kernels that run, so it is for
    /// before a context's first work.
    pub fn load<const N: usize>(ptx: &str, names: [&CStr; N]) -> Option<[Self; N]> {
        let (driver, ptx) = (driver(), std::ffi::CString::new(ptx).ok()?);
        // SAFETY: the PTX is a C string, and the pointer is to a live local.
        let module = ask(|module| unsafe { driver.cuModuleLoadData(module, ptx.as_ptr().cast()) })?;
        // SAFETY: the module has just been loaded, and the name is a C string.
        let kernels = names.map(|name| unsafe {
            let function = ask(|found| driver.cuModuleGetFunction(found, module, name.as_ptr()))?;
            driver.cuFuncLoad(function);
            Some(Self(function.expose_provenance()))
        });
        Vec::from_iter(kernels.into_iter().flatten()).try_into().ok()
    }

    /// # Safety
    /// The kernel and the stream must be live. Each value has a parameter in its low bytes, except that
    /// the last parameter may be a structure that takes all the remaining values.
    pub unsafe fn launch<const N: usize>(
        self,
        [columns, rows, threads]: [u32; 3],
        stream: CUstream,
        mut values: [u64; N],
    ) -> CUresult {
        let first = values.as_mut_ptr();
        let mut parameters: [*mut c_void; N] =
            std::array::from_fn(|at| first.wrapping_add(at).cast());
        let (kernel, all) = (with_exposed_provenance_mut(self.0), parameters.as_mut_ptr());
        let (driver, extra) = (driver(), null_mut());
        // SAFETY: the caller's promise.
        unsafe {
            driver.cuLaunchKernel(kernel, columns, rows, 1, threads, 1, 1, 0, stream, all, extra)
        }
    }
}
