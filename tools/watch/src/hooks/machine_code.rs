//! What a launch touches that its recording will not show, as far as the kernel's machine code tells.

use std::ffi::CString;
use std::sync::Arc;

use curail_order::Access;
use curail_ptx::cubin::{ConstantRead, Cubin, MachineCode};
use curail_sys::*;

use crate::call::Call;
use crate::model::memory::{Allocations, Evidence, PitchedBytes, Touch, Touches};
use crate::model::model;
use crate::model::tensor_map;
use crate::process::{ask, driver};
use crate::recorder::patching;

/// A kernel as the current context has loaded and patched it.
pub(super) struct PatchedKernel {
    module: CUmodule,
    cubin: Arc<Cubin>,
}

/// The addresses at which a kernel reads constants in one context, and whether it adds an index to each.
pub(super) type Constants = Vec<(u64, bool)>;

impl PatchedKernel {
    /// # Safety
    /// The program must be about to use the function, or the library's kernel, in the current context.
    pub(super) unsafe fn find(handle: CUfunction, is_of_library: bool) -> Option<Self> {
        patching::is_active().then_some(())?;
        // SAFETY: the caller's promise, and the pointers are to live locals.
        let module = unsafe {
            let function = match is_of_library {
                true => ask(|function| driver().cuKernelGetFunction(function, handle.cast()))?,
                false => handle,
            };
            ask(|module| driver().cuFuncGetModule(module, function))?
        };
        Some(Self { module, cubin: patching::cubin_of(module)? })
    }

    pub(super) fn code(&self, name: &str) -> Option<&MachineCode> {
        self.cubin.kernels.get(name)
    }

    /// Has all variables of its module join the model, unless that has been done.
    pub(super) fn adopt_variables(&self, call: &Call) {
        if patching::is_first_use(self.module) {
            self.cubin.variables.iter().for_each(|variable| _ = self.address(call, &variable.name));
        }
    }

    pub(super) fn constants(&self, call: &Call, code: &MachineCode) -> Constants {
        let mut constants = Constants::new();
        for variable in &self.cubin.variables {
            let Some(in_bank) = &variable.in_bank else { continue };
            let reads = code.constant_reads.iter().filter(|read| in_bank.contains(&read.offset));
            let mut address = None;
            for &ConstantRead { offset, is_indexed } in reads {
                let Some(start) =
                    *address.get_or_insert_with(|| self.address(call, &variable.name))
                else {
                    break;
                };
                constants.push((start + u64::from(offset - in_bank.start), is_indexed));
            }
        }
        constants
    }

    fn address(&self, call: &Call, name: &str) -> Option<u64> {
        let name = CString::new(name).ok()?;
        // SAFETY: the module is about to be used, and the pointers are to live locals.
        let address = ask(|it| unsafe {
            driver().cuModuleGetGlobal_v2(it, &mut 0, self.module, name.as_ptr())
        })?;
        let is_known = model().memory.find(address).is_some();
        (is_known || super::memory::adopt(call, address).is_some()).then_some(address)
    }
}

/// The constants and the tensors of a launch whose parameters are `block`.
pub(super) fn touches(
    code: &MachineCode,
    constants: &Constants,
    block: &[u8],
    memory: &Allocations,
) -> Touches {
    let mut touches = match code.loads_tensors || code.stores_tensors {
        true => tensor_map::touches(block, memory),
        false => Touches::new(),
    };
    for &(address, is_indexed) in constants {
        let mut found = Touches::new();
        memory.touch(&mut found, PitchedBytes::line(address, 1), Access::Read);
        let evidence = Evidence::Constant { is_indexed };
        touches.extend(found.into_iter().map(|touch| Touch { evidence, ..touch }));
    }
    touches
}
