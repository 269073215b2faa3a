//! What a launch touches that its recording will not show, as far as the kernel's machine code tells.

use std::ffi::CString;
use std::ops::Range;
use std::sync::Arc;

use curail_order::Access;
use curail_protocol::Guess;
use curail_ptx::cubin::{Cubin, MachineCode, Variable};
use curail_sys::*;

use crate::call::Call;
use crate::model::kernel::Kernel;
use crate::model::memory::{Allocations, Evidence, PitchedBytes, Touches};
use crate::model::model;
use crate::model::tensor_map;
use crate::process::{ask, driver};
use crate::recorder::patching;

/// A kernel as the current context has loaded and patched it.
pub(super) struct PatchedKernel {
    module: CUmodule,
    cubin: Arc<Cubin>,
}

/// A constant of up to this many bytes is taken for a number, which no kernel indexes.
const LARGEST_NUMBER: usize = 8;

/// The address of each of a module's constants in one context, and where it lies among them.
pub(super) type Constants = Vec<(u64, Range<u32>)>;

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

    /// None if `code` reads none.
    pub(super) fn constants(&self, call: &Call, code: &MachineCode) -> Constants {
        let reads_any = code.indexes_constants || !code.constant_reads.is_empty();
        let locate = |it: &Variable| {
            it.in_bank.clone().and_then(|place| Some((self.address(call, &it.name)?, place)))
        };
        self.cubin.variables.iter().filter(|_| reads_any).filter_map(locate).collect()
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

/// Adds the tensors and the constants of a launch to `touches`, which has those that its PTX shows.
pub(super) fn add_touches(
    touches: &mut Touches,
    kernel: &Kernel,
    constants: &Constants,
    block: &[u8],
    memory: &Allocations,
) {
    let Some(code) = &kernel.machine_code else { return };
    if kernel.code.is_some() {
        // PTX names the variable that is indexed, and often shows the index too.
        let is_constant = |at: u64| {
            constants
                .iter()
                .any(|(start, place)| (*start..start + place.len() as u64).contains(&at))
        };
        for touch in touches.iter_mut().filter(|touch| is_constant(touch.span().start)) {
            touch.evidence = Evidence::Constant(
                (touch.evidence != Evidence::Exact).then_some(Guess::IndexedConstant),
            );
        }
    } else {
        for (address, guess) in constant_reads(code, constants) {
            let first = touches.len();
            memory.touch(touches, PitchedBytes::line(address, 1), Access::Read);
            touches[first..]
                .iter_mut()
                .for_each(|touch| touch.evidence = Evidence::Constant(guess));
        }
    }
    if code.loads_tensors || code.stores_tensors {
        touches.extend(tensor_map::touches(block, memory));
    }
}

/// The first byte of each read. For one at an index, that is the first byte of each array that it may be in.
fn constant_reads(code: &MachineCode, constants: &Constants) -> Vec<(u64, Option<Guess>)> {
    let address = |offset: &u32| {
        let (start, place) = constants.iter().find(|(_, place)| place.contains(offset))?;
        Some((start + u64::from(offset - place.start), None))
    };
    let arrays = constants
        .iter()
        .filter(|(_, place)| code.indexes_constants && place.len() > LARGEST_NUMBER);
    let guess =
        if arrays.clone().count() == 1 { Guess::IndexedConstant } else { Guess::WhichConstant };
    code.constant_reads
        .iter()
        .filter_map(address)
        .chain(arrays.map(|&(start, _)| (start, Some(guess))))
        .collect()
}
