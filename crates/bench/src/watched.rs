//! What `curail run` costs a program.

use std::ffi::OsStr;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use curail::{Access, Buffer, MemoryKind, Wait};

use crate::launch::{BURST, Launcher, ROUNDS, burst};
use crate::report::{Goal, Report};
use crate::rig::*;

/// The argument by which the benchmark is the program that is watched.
pub const CHILD: &str = "--launch-loops";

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

pub fn measure(_: &mut Rig, report: &mut Report) -> Result<()> {
    let own = std::env::current_exe()?;
    let launches = [own.as_os_str(), CHILD.as_ref()];
    let [alone, watched, traced] = [None, Some(&[][..]), Some(&["--trace", "/dev/null"])]
        .map(|options| seconds(options, &launches));
    let (alone, watched, traced) = (alone?, watched?, traced?);
    report.figure("run_launch_alone_ns", alone[0] * 1e9);
    report.figure("run_overhead_launch_with_memory", watched[1] / alone[1]);
    report.figure("run_overhead_launch_traced", traced[0] / alone[0]);
    report.ratio("run_overhead_launch", watched[0] / alone[0], Goal::AtMost(2.5));

    let training = ["python3", "-c", include_str!("../torch_training.py")].map(OsStr::new);
    let (alone, watched) = (seconds(None, &training)?, seconds(Some(&[]), &training)?);
    report.figure("run_training_alone_ms", alone[0] * 1e3);
    report.ratio("run_overhead_training", watched[0] / alone[0], Goal::AtMost(1.5));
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
    ensure!(
        options.is_none()
            || report.contains("found no race") && !report.contains("interposer failed"),
        "{report}"
    );
    String::from_utf8(output.stdout)?.lines().map(|line| Ok(line.parse()?)).collect()
}
