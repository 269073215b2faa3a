//! What every section needs: the context, kernels, large arrays and a stopwatch.

use std::ffi::c_void;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context as _, Result, ensure};
use curail::sys::{self, CUdeviceptr, CUfunction, CUstream, Driver};
use curail::{Buffer, Context, MemoryKind, Module, Stream};

pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;
pub const PTX: &str = include_str!("../../../kernels/testing.ptx");

/// Calls the driver. Every baseline passes its own live handles and memory.
macro_rules! cu {
    ($driver:expr, $function:ident($($argument:expr),*)) => {{
        let driver: &curail::sys::Driver = $driver;
        // SAFETY: see above.
        let result = unsafe { driver.$function($($argument),*) };
        anyhow::ensure!(result == 0, "{} gave {result}", stringify!($function));
    }};
}
pub(crate) use cu;

pub struct Rig {
    pub driver: &'static Driver,
    pub context: Context,
    pub module: Module,
    /// Pageable memory, far larger than the CPU's cache. Both have been written, so that no page
    /// fault is timed.
    pub source: Vec<u8>,
    pub target: Vec<u8>,
    pub device: Buffer,
    /// For the baselines, whose calls curail must not see.
    pub raw_streams: [CUstream; 3],
    pinned: [usize; 2],
    cursor: usize,
}

impl Rig {
    /// Each of the three arrays has `size` bytes.
    pub fn new(size: usize) -> Result<Self> {
        let driver = sys::driver()?;
        ensure!(!driver.is_simulator(), "the simulator's timings mean nothing; use a real GPU");
        let context = Context::primary(0)?;
        cu!(driver, cuCtxSetCurrent(context.as_raw()));
        let mut raw_streams = [std::ptr::null_mut(); 3];
        for stream in &mut raw_streams {
            cu!(driver, cuStreamCreateWithPriority(stream, sys::CU_STREAM_NON_BLOCKING, 0));
        }
        let mut source = vec![0; size];
        for (index, word) in (0u64..).zip(source.chunks_exact_mut(8)) {
            word.copy_from_slice(&index.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes());
        }
        // SAFETY: a CUDA compiler made the PTX.
        let module = unsafe { Module::load(&context, PTX.as_bytes()) }?;
        let device = Buffer::new(&context, MemoryKind::Device, size)?;
        device.synchronize(curail::Access::Write, curail::Wait::FOREVER)?;
        Ok(Self {
            driver,
            context,
            module,
            source,
            target: vec![1; size],
            device,
            raw_streams,
            pinned: [0; 2],
            cursor: 0,
        })
    }

    pub fn stream(&self) -> Result<Stream> {
        Ok(Stream::new(&self.context)?)
    }

    /// Two pinned arrays like `source` and `target`, for the baselines.
    pub fn pinned(&mut self) -> Result<[&'static mut [u8]; 2]> {
        if self.pinned[0] == 0 {
            for address in &mut self.pinned {
                let mut pointer: *mut c_void = std::ptr::null_mut();
                cu!(self.driver, cuMemHostAlloc(&mut pointer, GIB, 0));
                // SAFETY: both hold this many bytes.
                unsafe { pointer.copy_from(self.source.as_ptr().cast(), GIB) };
                *address = pointer.expose_provenance();
            }
        }
        let pointers = self.pinned.map(std::ptr::with_exposed_provenance_mut);
        // SAFETY: the memory is never freed, and each section drops its slices before the next.
        Ok(pointers.map(|pointer| unsafe { std::slice::from_raw_parts_mut(pointer, GIB) }))
    }

    /// The next `size` bytes of the arrays, which have left the CPU's cache since their last use.
    pub fn rotate(&mut self, size: usize) -> std::ops::Range<usize> {
        let start = if self.cursor + size <= GIB { self.cursor } else { 0 };
        self.cursor = (start + size).next_multiple_of(4096);
        start..start + size
    }

    /// What is on the device, read without curail.
    pub fn read_back(&self, address: CUdeviceptr, size: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0u8; size];
        cu!(
            self.driver,
            cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), address, size, self.raw_streams[0])
        );
        cu!(self.driver, cuStreamSynchronize(self.raw_streams[0]));
        Ok(bytes)
    }

    /// A bare launch. Each of `values` holds an argument in its low bytes.
    #[inline]
    pub fn launch_raw<const N: usize>(
        &self,
        function: CUfunction,
        stream: CUstream,
        shape: [u32; 2],
        mut values: [u64; N],
    ) -> Result<()> {
        let mut arguments = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
        let (arguments, extra) = (arguments.as_mut_ptr(), std::ptr::null_mut());
        cu!(
            self.driver,
            cuLaunchKernel(function, shape[0], 1, 1, shape[1], 1, 1, 0, stream, arguments, extra)
        );
        Ok(())
    }
}

/// The seconds that `work` takes.
pub fn time(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64())
}

/// The CPU time that all of the process's threads have taken.
pub fn cpu_seconds() -> f64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live local.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut now) };
    now.tv_sec as f64 + now.tv_nsec as f64 / 1e9
}

/// Runs a program that prints a name and some seconds on each line.
pub fn named_seconds(program: &mut Command) -> Result<Vec<(String, f64)>> {
    let name = program.get_program().display().to_string();
    let output = program.output().with_context(|| format!("cannot run {name}"))?;
    ensure!(output.status.success(), "{name} failed: {}", String::from_utf8_lossy(&output.stderr));
    let parse = |line: &str| {
        let (name, seconds) = line.split_once(' ').context("a name and its seconds")?;
        Ok((name.into(), seconds.parse()?))
    };
    String::from_utf8(output.stdout)?.lines().map(parse).collect()
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The median of `runs` measurements, after one more to warm up.
pub fn median_of(runs: usize, mut measure: impl FnMut() -> Result<f64>) -> Result<f64> {
    measure()?;
    Ok(median((0..runs).map(|_| measure()).collect::<Result<_>>()?))
}

/// The medians of several measurements that take turns, so that drift hits all alike.
pub fn in_turns<const N: usize>(
    rounds: usize,
    mut measure: impl FnMut(usize) -> Result<f64>,
) -> Result<[f64; N]> {
    let mut samples = [const { Vec::new() }; N];
    for _ in 0..rounds {
        for (which, samples) in samples.iter_mut().enumerate() {
            samples.push(measure(which)?);
        }
    }
    Ok(samples.map(median))
}

pub fn gb_per_second(bytes: usize, seconds: f64) -> f64 {
    bytes as f64 / seconds / 1e9
}
