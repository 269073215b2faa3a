//! Reads what a program gives the driver to load, and refuses what the driver would.

use std::ffi::c_void;
use std::sync::Arc;

use curail_interpreter::Program;
use curail_ptx::image::{find_ptx, images_at, is_text};
use curail_ptx::link::{Code, Item};
use curail_ptx::tree::Module;
use curail_sys::*;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::errors::complain;
use crate::settings::Profile;
use crate::state::Sim;

const MAX_ARGUMENT_BYTES: usize = 32764;
const NO_PTX: &str = "this module has only machine code, and the simulator runs PTX. Embed PTX in it: give \
    nvcc -arch=sm_75 or -gencode arch=compute_75,code=compute_75, and in CMake leave `-real` out of \
    CMAKE_CUDA_ARCHITECTURES. A closed library such as cuBLAS cannot run on the simulator";

/// The code of a module or a library. Every context that loads the same bytes shares it.
pub struct Image {
    pub code: Code,
    programs: Mutex<FxHashMap<Item, Arc<Program>>>,
}

pub struct Rejection {
    pub code: CUresult,
    /// Worded like the compiler's.
    pub log: String,
}

impl From<curail_ptx::Error> for Rejection {
    fn from(curail_ptx::Error { line, what }: curail_ptx::Error) -> Self {
        if line == 0 {
            return Self { code: CUDA_ERROR_INVALID_IMAGE, log: format!("error   : {what}") };
        }
        let log = format!(
            "ptxas application ptx input, line {line}; fatal   : {what}\n\
             ptxas fatal   : Ptx assembly aborted due to errors"
        );
        Self { code: CUDA_ERROR_INVALID_PTX, log }
    }
}

impl Image {
    pub fn program(&self, kernel: Item) -> Result<Arc<Program>, Rejection> {
        let mut programs = self.programs.lock();
        if let Some(program) = programs.get(&kernel) {
            return Ok(program.clone());
        }
        let program = Program::compile(&self.code, kernel)?;
        Ok(programs.entry(kernel).or_insert(program.into()).clone())
    }

    pub fn kernel(&self, name: &[u8]) -> Option<Item> {
        self.code.kernel(str::from_utf8(name).ok()?)
    }

    pub fn kernels(&self) -> impl Iterator<Item = Item> {
        self.code.functions().filter(|(_, function)| function.is_kernel).map(|(item, _)| item)
    }
}

impl Sim {
    /// # Safety
    /// `pointer` must be to PTX with a terminator, or to a whole cubin, fatbin or wrapper.
    pub unsafe fn read_image(&mut self, pointer: *const c_void) -> Result<Arc<Image>, Rejection> {
        // SAFETY: the caller's promise.
        let parts = unsafe { images_at(pointer) };
        let key = parts.concat();
        if let Some(known) = self.images.get(&key) {
            return Ok(known.clone());
        }
        let (profile, mut files) = (&self.settings.profile, Vec::new());
        for part in parts {
            for packed in find_ptx(part, profile.architecture()) {
                if !self.settings.compiles_ptx {
                    return Err(Rejection {
                        code: CUDA_ERROR_JIT_COMPILATION_DISABLED,
                        log: String::new(),
                    });
                }
                let damaged = || Rejection {
                    code: CUDA_ERROR_INVALID_IMAGE,
                    log: "error   : the PTX is damaged, or larger than 256 MiB".into(),
                };
                let module = Module::parse(packed.unpack().ok_or_else(damaged)?)?;
                check_parameters(&module)?;
                // One build of a program is to be tested on every profile, so a fatbin's PTX may be newer.
                is_text(part).then(|| check_versions(&module, profile)).transpose()?;
                files.push(module);
            }
        }
        if files.is_empty() {
            complain(NO_PTX);
            return Err(Rejection { code: CUDA_ERROR_NO_BINARY_FOR_GPU, log: NO_PTX.into() });
        }
        let image = Image { code: Code { files }, programs: Mutex::default() };
        Ok(self.images.entry(key).or_insert(image.into()).clone())
    }
}

fn check_parameters(module: &Module) -> Result<(), curail_ptx::Error> {
    let is_too_large = |kernel: &&_| {
        curail_ptx::tree::Function::parameter_layout(kernel)
            .last()
            .is_some_and(|last| last.end > MAX_ARGUMENT_BYTES)
    };
    module.functions.iter().filter(|function| function.is_kernel).find(is_too_large).map_or(
        Ok(()),
        |kernel| {
            Err(curail_ptx::Error {
                line: kernel.line(),
                what: format!("Entry function '{}' uses too much parameter space", kernel.name),
            })
        },
    )
}

fn check_versions(module: &Module, profile: &Profile) -> Result<(), Rejection> {
    let rejection = |what: String| Rejection::from(curail_ptx::Error { line: 1, what });
    let newest = match profile.driver_version {
        ..11000 => (6, 5),
        11000..13000 => (8, 5),
        _ => (9, 0),
    };
    if module.version > newest {
        let [given, known] =
            [module.version, newest].map(|(major, minor)| format!("{major}.{minor}"));
        // The code of its own came with CUDA 11.1.
        let code = if newest > (7, 0) {
            CUDA_ERROR_UNSUPPORTED_PTX_VERSION
        } else {
            CUDA_ERROR_INVALID_PTX
        };
        return Err(Rejection {
            code,
            ..rejection(format!("Unsupported .version {given}; current version is '{known}'"))
        });
    }
    match module.target > profile.architecture() {
        true => Err(rejection(
            "SM version specified by .target is higher than default SM version assumed".into(),
        )),
        false => Ok(()),
    }
}
