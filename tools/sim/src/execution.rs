//! Runs a kernel's PTX in the interpreter, and is the device that the interpreter asks for memory.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use curail_interpreter::{Device, Fault, FaultKind, Grid, Program, Region, Status, Texture};
use curail_sys::*;
use parking_lot::RwLock;

use crate::entry::Result;
use crate::errors::complain;
use crate::kernel::{Pause, readable};
use crate::launch::Launch;
use crate::memory::{ALIAS, Kind};
use crate::observer::Observer;
use crate::state::{self, Guard, Sim};
use crate::table::Handle;

/// A kernel that waits is looked at again after an eighth of the time that it has waited, within these bounds.
const NAP: Range<Duration> = Duration::from_micros(20)..Duration::from_millis(1);
/// An access this far past an allocation is described as an overrun of it.
const NEARBY: usize = 1 << 20;

/// Each slice holds this for reading, since it keeps pointers to the memory that it has used.
static SLICES: RwLock<()> = RwLock::new(());

/// Returns when no kernel can still be using memory that has been freed by now.
pub fn wait_for_running_slices(sim: &mut Guard) {
    Guard::unlocked(sim, || drop(SLICES.write()));
}

pub struct Execution {
    grid: Grid,
    program: Arc<Program>,
    launch: Arc<Launch>,
    /// Where the blocks of a cooperative launch meet.
    workspace: Option<Box<AtomicU64>>,
    waiting_since: Option<Instant>,
}

impl Execution {
    pub fn new(sim: &mut Sim, program: Arc<Program>, launch: Arc<Launch>) -> Result<Self> {
        let variables = program
            .variables
            .iter()
            .map(|&item| sim.variable(launch.kernel.module, item).map(|at| at as u64));
        let variables = variables.collect::<Result<_>>().inspect_err(|_| {
            complain(format_args!(
                "there is no memory for the variables of the kernel {}",
                readable(launch.kernel.name)
            ))
        })?;
        let workspace = launch.is_cooperative.then(Box::<AtomicU64>::default);
        let grid = Grid::new(
            program.clone(),
            curail_interpreter::Launch {
                shape: launch.shape,
                cluster: launch.cluster,
                shared_bytes: launch.shared_bytes,
                arguments: launch.arguments.to_vec(),
                variables,
                workspace: workspace.as_ref().map_or(0, |word| word.as_ptr() as u64),
                multiprocessors: sim.settings.profile.multiprocessors,
                resident_blocks: launch.resident_blocks,
                seed: sim.scheduler.random.u64(..),
                is_recorded: !launch.observers.is_empty(),
            },
        );
        Ok(Self { grid, program, launch, workspace, waiting_since: None })
    }

    pub fn resume(&mut self, sim: &mut Guard, stream: Handle) -> Result<Option<Pause>> {
        let workspace = self.workspace.as_deref();
        let mut gpu = Gpu {
            stream,
            function: self.launch.function,
            workspace,
            opened: Vec::new(),
            printed: Vec::new(),
        };
        let status = Guard::unlocked(sim, || {
            let _running = SLICES.read();
            // A bug in the interpreter must not take the program down with it.
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.grid.run(&mut gpu)))
        });
        sim.count_users(&gpu.opened, -1);
        sim.printed.append(&mut gpu.printed);
        match status.or(Err(CUDA_ERROR_UNKNOWN))?.map_err(|fault| self.report(sim, &fault))? {
            Status::Done => {
                if !self.launch.observers.is_empty() {
                    Guard::unlocked(sim, || self.tell_observers());
                }
                Ok(None)
            }
            Status::Preempted => {
                self.waiting_since = None;
                Ok(Some(Pause { may_continue_at: Instant::now(), due_at: None }))
            }
            Status::Waiting => {
                let waited = self.waiting_since.get_or_insert_with(Instant::now).elapsed();
                Ok(Some(Pause::sleep(Duration::ZERO, (waited / 8).clamp(NAP.start, NAP.end))))
            }
        }
    }

    fn tell_observers(&self) {
        let observers = &self.launch.observers;
        let workspace = self.workspace.as_ref().map(|word| word.as_ptr() as u64);
        self.grid.for_each_touch(|touch| {
            // That word is the driver's own, and no flag of the program's.
            if workspace == Some(touch.bytes.start & !7) {
                return;
            }
            let source = self.source_of(touch.operation);
            observers.iter().for_each(|observer| observer.tell(&touch, source));
        });
        observers.iter().for_each(Observer::finish);
    }

    /// An operation's source file, if the PTX names it, and its line there or else in the PTX.
    fn source_of(&self, operation: usize) -> (Option<&str>, u32) {
        let site = self.program.site(operation);
        let files = &self.launch.kernel.image.code.files[site.file].files;
        site.source
            .and_then(|(file, line)| Some((Some(&**files.get(&file)?), line)))
            .unwrap_or((None, site.line))
    }

    fn report(&self, sim: &mut Sim, fault: &Fault) -> CUresult {
        let [thread, block] =
            [fault.thread, fault.block].map(|[x, y, z]| format!("({x}, {y}, {z})"));
        let place = match self.source_of(fault.operation) {
            (Some(file), line) => format!("{file}:{line}"),
            (None, line) => format!(
                "line {line} of its PTX; compile with -lineinfo to get the line of the source"
            ),
        };
        sim.flush_printed();
        complain(format_args!(
            "the kernel {} has faulted\n  thread {thread} of block {block} {}\n  at {place}",
            readable(self.launch.kernel.name),
            fault.what
        ));
        match fault.kind {
            FaultKind::IllegalAddress => CUDA_ERROR_ILLEGAL_ADDRESS,
            FaultKind::MisalignedAddress => CUDA_ERROR_MISALIGNED_ADDRESS,
            FaultKind::IllegalInstruction => CUDA_ERROR_ILLEGAL_INSTRUCTION,
            FaultKind::Assert => CUDA_ERROR_ASSERT,
            FaultKind::LaunchFailed => CUDA_ERROR_LAUNCH_FAILED,
        }
    }
}

/// The device as one slice sees it. The simulator is not locked while a slice runs.
struct Gpu<'a> {
    stream: Handle,
    function: Handle,
    workspace: Option<&'a AtomicU64>,
    /// The managed allocations whose pages it keeps open, each with its id.
    opened: Vec<(usize, u64)>,
    printed: Vec<u8>,
}

// SAFETY: the heap is never unmapped, and whatever unmaps other memory waits for the running slices.
// Managed memory stays open until the slice's end.
unsafe impl Device for Gpu<'_> {
    fn region(&mut self, bytes: Range<u64>) -> std::result::Result<Region, String> {
        if let Some(host) =
            self.workspace.map(AtomicU64::as_ptr).filter(|&word| bytes.start & !7 == word as u64)
        {
            return Ok(Region {
                start: host as u64,
                size: 8,
                host: host.cast(),
                is_writable: true,
            });
        }
        let mut sim = state::lock();
        let address = sim.unaliased(bytes.start as usize);
        let found = sim.memory.find(address).ok_or_else(|| describe_unallocated(&sim, address))?;
        let alias = if sim.is_aliased(found) { ALIAS } else { 0 };
        if address | alias != bytes.start as usize {
            return Err(
                "is the host's address for registered memory, and this device has another".into()
            );
        }
        sim.obstacle_for_kernels(found, self.stream).map_or(Ok(()), Err)?;
        let (start, size, is_writable) =
            ((found.address | alias) as u64, found.size as u64, !found.is_read_only);
        let (region, key) = (
            Region { start, size, host: found.address as *mut u8, is_writable },
            (found.address, found.id),
        );
        if found.managed.is_some() {
            self.opened.push(key);
            sim.count_users(&[key], 1);
        }
        Ok(region)
    }

    fn texture(&mut self, handle: u64) -> Option<Texture> {
        state::lock().live_texture(handle).map(|texture| texture.sampler)
    }

    fn print(&mut self, text: &[u8]) {
        self.printed.extend(text);
    }

    fn allocate(&mut self, size: u64) -> u64 {
        let sim = &mut *state::lock();
        let Ok(context) = sim.function(self.function).map(|function| function.context) else {
            return 0;
        };
        let home = &sim.contexts[context];
        if size == 0 || size > home.limits.kernel_heap.saturating_sub(home.kernel_heap_used) {
            return 0;
        }
        let Ok(address) = sim
            .allocate(Kind::KernelHeap, context, home.device, 0, size as usize)
            .map(|new| new.address)
        else {
            return 0;
        };
        sim.contexts[context].kernel_heap_used += size;
        address as u64
    }

    fn free(&mut self, address: u64) -> bool {
        let sim = &mut *state::lock();
        let Some(found) = sim
            .memory
            .allocations
            .get(&(address as usize))
            .filter(|found| found.kind == Kind::KernelHeap)
        else {
            return false;
        };
        sim.contexts[found.context].kernel_heap_used -= found.size as u64;
        sim.finish_free(found.address, found.id);
        true
    }
}

fn describe_unallocated(sim: &Sim, address: usize) -> String {
    let before = sim.memory.allocations.range(..address).next_back().map(|(_, found)| found);
    match before.filter(|found| {
        found.block.is_none_or(|block| block.holds(address))
            && address - found.address - found.size < NEARBY
    }) {
        Some(found) => format!(
            "is at offset {} of its allocation, whose size is {}",
            address - found.address,
            found.size
        ),
        None if sim.memory.heap.contains(address) => {
            "is not allocated: it may have been freed, or lie outside an allocation".into()
        }
        None => "is not memory that the GPU can reach".into(),
    }
}
