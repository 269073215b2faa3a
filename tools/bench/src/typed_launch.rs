//! A launch of a `__global__` function through `curail.cuh`, in a program that nvcc compiles here.

use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::report::{Goal, Report};
use crate::rig::Rig;

pub fn measure(_: &mut Rig, report: &mut Report) -> Result<()> {
    let own = std::env::current_exe()?;
    let [include, lib] = ["../include", "../lib"].map(|folder| own.with_file_name(folder));
    let program = std::env::temp_dir().join(format!("curail-bench-{}", std::process::id()));
    let source = program.with_extension("cu");
    std::fs::write(&source, include_str!("../typed_launch.cu"))?;
    let mut nvcc = Command::new("nvcc");
    nvcc.args(["-std=c++17", "-O2", "-arch=native", "-lcurail", "-o"]).args([&program, &source]);
    let compiled = nvcc.arg("-I").arg(include).arg("-L").arg(&lib).output();
    std::fs::remove_file(&source)?;
    let compiled = compiled.context("cannot start nvcc")?;
    ensure!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));

    let mut path = vec![lib];
    path.extend(std::env::var_os("LD_LIBRARY_PATH").iter().flat_map(std::env::split_paths));
    let output =
        Command::new(&program).env("LD_LIBRARY_PATH", std::env::join_paths(path)?).output();
    std::fs::remove_file(&program)?;
    let output = output?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout)?;
    let [typed, chevrons] = text.lines().map(str::parse).collect::<Result<Vec<f64>, _>>()?[..]
    else {
        bail!("the program printed {text:?}");
    };
    report.figure("launch_typed_ns", typed * 1e9);
    report.figure("launch_chevrons_with_event_ns", chevrons * 1e9);
    report.ratio("typed_launch_vs_chevrons", typed / chevrons, Goal::AtMost(1.1));
    Ok(())
}
