//! The host's time for a launch with three tracked buffers, and graphs.

use anyhow::{Context, Result, ensure};
use cudarc::driver::PushKernelArg;
use curail::sys::{CU_EVENT_DISABLE_TIMING, CUevent, CUstream};
use curail::{Arg, Buffer, Capture, Kernel, LaunchConfig, MemoryKind, Stream, Wait};

use crate::report::{Goal, Report};
use crate::rig::*;

/// Few enough that the driver's queue never fills, which would time the GPU instead.
pub const BURST: usize = 128;
pub const ROUNDS: usize = 301;
const TRACED_BURSTS: usize = 64;

/// The seconds that each of a burst of launches takes the host.
pub fn burst(
    count: usize,
    mut launch: impl FnMut() -> Result<()>,
    drain: impl FnOnce() -> Result<()>,
) -> Result<f64> {
    let seconds = time(|| (0..count).try_for_each(|_| launch()))?;
    drain()?;
    Ok(seconds / count as f64)
}

/// A kernel that does nothing, with two buffers to read and one to write.
pub struct Launcher {
    stream: Stream,
    kernel: Kernel,
    buffers: [Buffer; 3],
}

impl Launcher {
    pub fn new(rig: &Rig) -> Result<Self> {
        let buffer = || Buffer::new(&rig.context, MemoryKind::Device, 1024);
        let buffers = [buffer()?, buffer()?, buffer()?];
        Ok(Self { stream: rig.stream()?, kernel: rig.module.kernel("nothing")?, buffers })
    }

    fn tracked(&self) -> Result<f64> {
        let [a, b, c] = &self.buffers;
        let launch = || {
            let args = [Arg::input(a), Arg::input(b), Arg::output(c)];
            // SAFETY: the kernel touches nothing.
            Ok(unsafe {
                self.stream.launch(&self.kernel, LaunchConfig::new([1; 3], [32, 1, 1]), &args)
            }?)
        };
        burst(BURST, launch, || Ok(self.stream.synchronize(Wait::FOREVER)?))
    }

    /// With an event after each launch, if one is given.
    pub fn bare(&self, rig: &Rig, count: usize, event: Option<CUevent>) -> Result<f64> {
        let (function, stream) = (self.kernel.as_raw(), rig.raw_streams[0]);
        let addresses = self.buffers.each_ref().map(Buffer::as_raw);
        let drain = || {
            cu!(rig.driver, cuStreamSynchronize(stream));
            Ok(())
        };
        let launch = || {
            rig.launch_raw(function, stream, [1, 32], addresses)?;
            if let Some(event) = event {
                cu!(rig.driver, cuEventRecord(event, stream));
            }
            Ok(())
        };
        burst(count, launch, drain)
    }
}

/// The seconds for each launch of a burst in which the streams take turns, with one event that each
/// waits for and records again.
pub fn in_turn_by_hand(
    rig: &Rig,
    launcher: &Launcher,
    streams: &[CUstream],
    event: CUevent,
) -> Result<f64> {
    let (function, mut turns) = (launcher.kernel.as_raw(), streams.iter().copied().cycle());
    let addresses = launcher.buffers.each_ref().map(Buffer::as_raw);
    let launch = || {
        let stream = turns.next().context("a stream")?;
        cu!(rig.driver, cuStreamWaitEvent(stream, event, 0));
        rig.launch_raw(function, stream, [1, 32], addresses)?;
        cu!(rig.driver, cuEventRecord(event, stream));
        Ok(())
    };
    burst(BURST, launch, || {
        cu!(rig.driver, cuEventSynchronize(event));
        Ok(())
    })
}

pub fn measure(rig: &mut Rig, report: &mut Report) -> Result<()> {
    let launcher = Launcher::new(rig)?;
    let mut event = std::ptr::null_mut();
    cu!(rig.driver, cuEventCreate(&mut event, CU_EVENT_DISABLE_TIMING));
    let [bare, with_event, tracked] = in_turns(ROUNDS, |which| match which {
        0 => launcher.bare(rig, BURST, None),
        1 => launcher.bare(rig, BURST, Some(event)),
        _ => launcher.tracked(),
    })?;
    report.figure("launch_bare_ns", bare * 1e9);
    report.figure("launch_bare_with_event_ns", with_event * 1e9);
    report.figure("launch_rust_ns", tracked * 1e9);

    let manual = Launcher::new(rig)?;
    for buffer in &manual.buffers {
        // SAFETY: all of their work is on one stream.
        unsafe { buffer.set_policy(curail::Policy::Manual) }?;
    }
    let [off, on] = in_turns(ROUNDS, |which| {
        if which == 0 {
            curail::check::stop()
        } else {
            curail::check::start()
        }
        manual.tracked()
    })?;
    curail::check::stop();
    report.ratio("check_overhead", on / off, Goal::AtMost(1.25));

    // A trace runs for many bursts, so that its collecting thread is at work too.
    let file = std::env::temp_dir().join(format!("curail-bench-{}.json", std::process::id()));
    let [off, on] = in_turns(9, |which| {
        if which == 1 {
            curail::trace::start(&file)?;
        }
        let bursts = (0..TRACED_BURSTS).map(|_| launcher.tracked()).sum::<Result<f64>>()?;
        curail::trace::stop()?;
        Ok(bursts)
    })?;
    let traced = std::fs::read_to_string(&file)?.matches("\"nothing\"").count();
    std::fs::remove_file(&file)?;
    ensure!(traced >= TRACED_BURSTS * BURST, "the trace has only {traced} launches");
    report.ratio("trace_overhead", on / off, Goal::AtMost(2.0));
    Ok(())
}

pub fn against_cudarc(rig: &mut Rig, report: &mut Report) -> Result<()> {
    let context = cudarc::driver::CudaContext::new(0)?;
    let stream = context.new_stream()?;
    ensure!(
        context.is_event_tracking() && context.is_in_multi_stream_mode(),
        "cudarc is not tracking"
    );
    let function =
        context.load_module(cudarc::nvrtc::Ptx::from_src(PTX))?.load_function("nothing")?;
    let (a, b) = (stream.alloc_zeros::<u8>(1024)?, stream.alloc_zeros::<u8>(1024)?);
    let mut c = stream.alloc_zeros::<u8>(1024)?;
    let config = cudarc::driver::LaunchConfig {
        grid_dim: (1, 1, 1),
        block_dim: (32, 1, 1),
        shared_mem_bytes: 0,
    };
    let launcher = Launcher::new(rig)?;
    let [ours, theirs] = in_turns(ROUNDS, |which| {
        let launch = || {
            // SAFETY: the kernel touches nothing.
            unsafe { stream.launch_builder(&function).arg(&a).arg(&b).arg(&mut c).launch(config) }?;
            Ok(())
        };
        if which == 0 {
            launcher.tracked()
        } else {
            burst(BURST, launch, || Ok(stream.synchronize()?))
        }
    })?;
    report.figure("launch_cudarc_ns", theirs * 1e9);
    report.ratio("launch_vs_cudarc", ours / theirs, Goal::AtMost(0.75));
    Ok(())
}

/// A chain of 100 small kernels, replayed through curail against bare launches.
pub fn graph(rig: &mut Rig, report: &mut Report) -> Result<()> {
    const KERNELS: usize = 100;
    let (stream, raw) = (rig.stream()?, rig.raw_streams[0]);
    let kernel = rig.module.kernel("add_scalar")?;
    let counters = Buffer::<u32>::new(&rig.context, MemoryKind::Device, 32)?;
    let capture = Capture::begin(&[&stream])?;
    for _ in 0..KERNELS {
        let args =
            [Arg::input(&counters), Arg::output(&counters), Arg::value(&1u32), Arg::value(&32u64)];
        // SAFETY: the kernel reads and writes 32 elements.
        unsafe { stream.launch(&kernel, LaunchConfig::new([1; 3], [32, 1, 1]), &args) }?;
    }
    let graph = capture.end()?;
    let values = [counters.as_raw(), counters.as_raw(), 1, 32];
    let [replayed, launched, replayed_raw] = in_turns(ROUNDS, |which| {
        time(|| {
            if which == 0 {
                return Ok(stream
                    .replay(&graph)
                    .and_then(|()| stream.synchronize(Wait::FOREVER))?);
            }
            if which == 1 {
                (0..KERNELS)
                    .try_for_each(|_| rig.launch_raw(kernel.as_raw(), raw, [1, 32], values))?;
            } else {
                cu!(rig.driver, cuGraphLaunch(graph.as_raw(), raw));
            }
            cu!(rig.driver, cuStreamSynchronize(raw));
            Ok(())
        })
    })?;
    let mut counts = [0; 32];
    stream.download(&mut counts, &counters)?;
    ensure!(counts == [(3 * ROUNDS * KERNELS) as u32; 32], "some kernels did not run");
    report.figure("graph_replayed_us", replayed * 1e6);
    report.figure("graph_replayed_raw_us", replayed_raw * 1e6);
    report.figure("graph_launched_us", launched * 1e6);
    report.ratio("graph_vs_launches", launched / replayed, Goal::None);
    report.ratio("replay_vs_raw", replayed / replayed_raw, Goal::AtMost(1.02));
    Ok(())
}
