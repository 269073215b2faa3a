//! What `curail run` costs a program.

use std::ffi::OsStr;
use std::process::Command;
use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};
use curail::sys::{CU_EVENT_DISABLE_TIMING, CU_MEM_ATTACH_GLOBAL, CU_STREAM_NON_BLOCKING, Driver};
use curail::{Access, Buffer, MemoryKind, Wait};

use crate::launch::{BURST, Launcher, ROUNDS, burst};
use crate::report::{Goal, Report};
use crate::rig::*;

/// The argument by which the benchmark is the program that is watched.
pub const CHILD: &str = "--launch-loops";
/// The same, for the patterns that are hard on the check.
pub const PATTERNS_CHILD: &str = "--hard-patterns";

/// Prints the seconds of a bare launch of an empty kernel, and of one that reads and writes.
pub fn launch_loops() -> Result<()> {
    let rig = Rig::new(MIB)?;
    let (launcher, stream) = (Launcher::new(&rig)?, rig.raw_streams[0]);
    let add = rig.module.kernel("add_scalar")?;
    let new = || Buffer::<u32>::new(&rig.context, MemoryKind::Device, 32);
    let (input, output) = (new()?, new()?);
    [&input, &output].iter().try_for_each(|new| new.synchronize(Access::Write, Wait::FOREVER))?;
    let drain = || {
        cu!(rig.driver, cuStreamSynchronize(stream));
        Ok(())
    };
    let adding =
        || rig.launch_raw(add.as_raw(), stream, [1, 32], [input.as_raw(), output.as_raw(), 1, 32]);
    println!("{}", median_of(ROUNDS, || launcher.bare(&rig, BURST, None))?);
    println!("{}", median_of(ROUNDS, || burst(BURST, adding, drain))?);
    Ok(())
}

/// Prints the seconds that each of the three patterns takes.
pub fn hard_patterns() -> Result<()> {
    let rig = Rig::new(MIB)?;
    println!("{}\n{}\n{}", round_trips(&rig)?, forks_and_joins(&rig)?, managed_loop(&rig)?);
    Ok(())
}

/// Each of 64 threads sends 64 KiB of pinned memory up and down, and waits for it, 1,000 times.
fn round_trips(rig: &Rig) -> Result<f64> {
    const SIZE: usize = 64 << 10;
    let (driver, context): (&Driver, _) = (rig.driver, &rig.context);
    let work = || {
        let (mut stream, mut host, mut device) = (null_mut(), null_mut(), 0);
        cu!(driver, cuCtxSetCurrent(context.as_raw()));
        cu!(driver, cuStreamCreate(&mut stream, CU_STREAM_NON_BLOCKING));
        cu!(driver, cuMemHostAlloc(&mut host, SIZE, 0));
        cu!(driver, cuMemAlloc_v2(&mut device, SIZE));
        for round in 0..1000_u32 {
            // SAFETY: the memory is this thread's, and its work is over.
            unsafe { host.cast::<u32>().write_volatile(round) };
            cu!(driver, cuMemcpyHtoDAsync_v2(device, host, SIZE, stream));
            cu!(driver, cuMemcpyDtoHAsync_v2(host, device, SIZE, stream));
            cu!(driver, cuStreamSynchronize(stream));
        }
        Ok(())
    };
    time(|| {
        std::thread::scope(|scope| {
            let threads = [(); 64].map(|()| scope.spawn(work));
            threads.into_iter().try_for_each(|thread| thread.join().expect("no thread panics"))
        })
    })
}

/// One stream forks a fill to each of 1,000 others and joins it, 20 times.
fn forks_and_joins(rig: &Rig) -> Result<f64> {
    let (driver, main, all) = (rig.driver, rig.raw_streams[0], rig.device.as_raw());
    let (mut branches, [mut fork, mut join]) = ([null_mut(); 1000], [null_mut(); 2]);
    for branch in &mut branches {
        cu!(driver, cuStreamCreate(branch, CU_STREAM_NON_BLOCKING));
    }
    for event in [&mut fork, &mut join] {
        cu!(driver, cuEventCreate(event, CU_EVENT_DISABLE_TIMING));
    }
    time(|| {
        for _ in 0..20 {
            cu!(driver, cuMemsetD8Async(all, 0, MIB, main));
            cu!(driver, cuEventRecord(fork, main));
            for (part, branch) in (all..).step_by(256).zip(branches) {
                cu!(driver, cuStreamWaitEvent(branch, fork, 0));
                cu!(driver, cuMemsetD8Async(part, 1, 256, branch));
                cu!(driver, cuEventRecord(join, branch));
                cu!(driver, cuStreamWaitEvent(main, join, 0));
            }
        }
        cu!(driver, cuStreamSynchronize(main));
        Ok(())
    })
}

/// 1,000 kernels add to 32 MiB of managed memory, which is on the GPU already.
fn managed_loop(rig: &Rig) -> Result<f64> {
    const WORDS: usize = 8 * MIB;
    let (add, stream, mut x) = (rig.module.kernel("add_scalar")?, rig.raw_streams[0], 0);
    cu!(rig.driver, cuMemAllocManaged(&mut x, 4 * WORDS, CU_MEM_ATTACH_GLOBAL));
    let run = |kernels| {
        for _ in 0..kernels {
            rig.launch_raw(
                add.as_raw(),
                stream,
                [WORDS as u32 / 256, 256],
                [x, x, 1, WORDS as u64],
            )?;
        }
        cu!(rig.driver, cuStreamSynchronize(stream));
        Ok(())
    };
    run(2)?;
    time(|| run(1000))
}

pub fn measure(_: &mut Rig, report: &mut Report) -> Result<()> {
    let own = std::env::current_exe()?;
    let launches = [own.as_os_str(), CHILD.as_ref()];
    let [alone, watched, traced] = [None, Some(&["--fast"][..]), Some(&["--trace", "/dev/null"])]
        .map(|options| seconds(options, &launches));
    let (alone, watched, traced) = (alone?, watched?, traced?);
    report.figure("run_launch_alone_ns", alone[0] * 1e9);
    report.figure("run_overhead_launch_with_memory", watched[1] / alone[1]);
    report.figure("run_overhead_launch_traced", traced[0] / alone[0]);
    report.ratio("run_overhead_launch", watched[0] / alone[0], Goal::AtMost(2.5));

    let patterns = [own.as_os_str(), PATTERNS_CHILD.as_ref()];
    let (alone, watched) = (seconds(None, &patterns)?, seconds(Some(&["--fast"]), &patterns)?);
    for (at, name) in ["round_trips", "forks_and_joins", "managed"].into_iter().enumerate() {
        report.ratio(format!("run_overhead_{name}"), watched[at] / alone[at], Goal::AtMost(3.0));
    }

    let training = ["python3", "-c", include_str!("../torch_training.py")].map(OsStr::new);
    let (alone, watched) = (seconds(None, &training)?, seconds(Some(&["--fast"]), &training)?);
    report.figure("run_training_alone_ms", alone[0] * 1e3);
    report.ratio("run_overhead_training", watched[0] / alone[0], Goal::AtMost(1.5));
    let exact = seconds(Some(&[]), &training)?;
    report.ratio("run_overhead_exact_training", exact[0] / alone[0], Goal::AtMost(8.0));
    Ok(())
}

/// The times that a program prints: under `curail run` with these options, or alone.
fn seconds(options: Option<&[&str]>, program: &[&OsStr]) -> Result<Vec<f64>> {
    let mut command = Command::new(program[0]);
    if let Some(options) = options {
        command = Command::new(std::env::current_exe()?.with_file_name("curail"));
        command.arg("run").args(options).arg("--").arg(program[0]);
    }
    let output = command.args(&program[1..]).output().context("cannot start the program")?;
    let report = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "the program failed: {report}");
    ensure!(options.is_none() || report.contains("found no race"), "{report}");
    ensure!(options != Some(&[]) || report.contains("(exact check)"), "{report}");
    String::from_utf8(output.stdout)?.lines().map(|line| Ok(line.parse()?)).collect()
}
