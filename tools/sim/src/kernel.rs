//! Kernels, and the runs of them that have begun.

use std::ffi::CStr;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use curail_interpreter::Program;
use curail_ptx::footprint;
use curail_ptx::link::Item;
use curail_sys::*;

use crate::entry::Result;
use crate::errors::complain;
use crate::execution::Execution;
use crate::image::Image;
use crate::launch::Launch;
use crate::state::{Guard, Sim};
use crate::table::Handle;
use crate::twin::{self, Twin};

/// The virtual time of a kernel, for each time that its grid fills the device.
const WAVE_NS: f64 = 20_000.0;

pub enum Body {
    /// With the form of it that tells how long it waits on purpose.
    Ptx(Arc<Program>, Option<footprint::Program>),
    Twin(Twin),
}

pub struct Kernel {
    pub name: &'static CStr,
    /// The place of each in the block of arguments.
    pub parameters: Vec<Range<usize>>,
    pub module: Handle,
    pub image: Arc<Image>,
    pub body: Body,
    /// The architecture that its PTX is for, such as 75.
    pub target: u32,
    pub most_threads: Option<u32>,
    pub cluster: Option<[u32; 3]>,
}

impl Sim {
    /// A twin takes the place of the kernel's PTX.
    pub fn make_kernel(&mut self, module: Handle, item: Item) -> Result<Kernel> {
        let image = self.modules[module].image.clone();
        let (file, function) =
            (&image.code.files[item.file], image.code.function(item).ok_or(CUDA_ERROR_NOT_FOUND)?);
        let name = self
            .controls
            .intern(&std::ffi::CString::new(&*function.name).or(Err(CUDA_ERROR_INVALID_VALUE))?);
        let body = match self.find_twin(name) {
            Some(twin) => Body::Twin(twin),
            None => {
                let program = image.program(item).map_err(|rejection| {
                    complain(format_args!(
                        "the kernel {} cannot be read: {}",
                        readable(name),
                        rejection.log
                    ));
                    rejection.code
                })?;
                let timing =
                    program.may_idle.then(|| footprint::Program::of(&image.code, item)).flatten();
                Body::Ptx(program, timing)
            }
        };
        let (parameters, target, most_threads, cluster) =
            (function.parameter_layout(), file.target, function.most_threads, function.cluster);
        Ok(Kernel { name, parameters, module, image, body, target, most_threads, cluster })
    }
}

/// A name as its source has it.
pub fn readable(name: &CStr) -> String {
    let demangled =
        cpp_demangle::Symbol::new(name.to_bytes()).ok().and_then(|symbol| symbol.demangle().ok());
    demangled
        .filter(|_| name.to_bytes().starts_with(b"_Z"))
        .unwrap_or_else(|| name.to_string_lossy().into())
}

impl Kernel {
    pub fn program(&self) -> Option<&Program> {
        if let Body::Ptx(program, _) = &self.body { Some(program) } else { None }
    }

    pub fn static_shared_bytes(&self) -> u32 {
        self.program().map_or(0, |program| program.shared_bytes().try_into().unwrap_or(u32::MAX))
    }
}

impl Launch {
    /// Its time on the virtual clock, given how many times its grid fills the device.
    pub fn duration(&self, waves: f64) -> u64 {
        match &self.kernel.body {
            Body::Twin(_) => (waves.ceil() * WAVE_NS) as u64,
            Body::Ptx(_, timing) => {
                let idle = timing
                    .as_ref()
                    .map_or(0, |timing| timing.idle_time(self.shape, self.argument_bytes()));
                idle.saturating_add((waves * WAVE_NS) as u64)
            }
        }
    }
}

/// When a kernel that has not ended goes on.
#[derive(Clone, Copy)]
pub struct Pause {
    pub may_continue_at: Instant,
    /// When to wake a thread for it. `None` if it is not waiting, and was only preempted.
    pub due_at: Option<Instant>,
}

impl Pause {
    /// It may continue after `least`, and a thread is woken for it after `most`.
    pub fn sleep(least: Duration, most: Duration) -> Self {
        let now = Instant::now();
        Self { may_continue_at: now + least, due_at: Some(now + most) }
    }
}

/// A kernel that has begun.
pub enum Run {
    Ptx(Box<Execution>),
    Twin(Box<twin::Call>),
}

pub enum Outcome {
    Done,
    Faulted(CUresult),
    Paused(Run, Pause),
}

impl From<Result> for Outcome {
    fn from(result: Result) -> Self {
        result.map_or_else(Self::Faulted, |()| Self::Done)
    }
}

impl Run {
    pub fn start(sim: &mut Guard, launch: Arc<Launch>, stream: Handle) -> Outcome {
        let run = match &launch.kernel.body {
            Body::Ptx(program, _) => {
                Execution::new(sim, program.clone(), launch.clone()).map(|it| Self::Ptx(it.into()))
            }
            &Body::Twin(twin) => {
                twin::Call::new(sim, twin, launch, stream).map(|it| Self::Twin(it.into()))
            }
        };
        run.map_or_else(Outcome::Faulted, |run| run.resume(sim, stream))
    }

    pub fn resume(mut self, sim: &mut Guard, stream: Handle) -> Outcome {
        let result = match &mut self {
            Self::Ptx(execution) => execution.resume(sim, stream),
            Self::Twin(call) => call.resume(sim, stream),
        };
        match result {
            Ok(None) => Outcome::Done,
            Ok(Some(pause)) => Outcome::Paused(self, pause),
            Err(code) => Outcome::Faulted(code),
        }
    }
}
