//! Builds the files that the command carries in itself, and lists them in `embedded.rs`.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// The names of NVIDIA's runtime in CUDA 11 to 13. Each is also the version of its symbols.
const RUNTIMES: [&str; 3] = ["libcudart.so.11.0", "libcudart.so.12", "libcudart.so.13"];
const LIBRARIES: [&str; 3] = ["watch", "sim", "cudart"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    let (out, mut files) = (PathBuf::from(env::var("OUT_DIR")?), Vec::new());
    if env::var("CARGO_CFG_TARGET_OS")? == "linux" {
        for name in RUNTIMES {
            files.push(stand_in(&out, name)?);
        }
        if cfg!(feature = "embed") && env::var("PROFILE")? == "release" {
            files.extend(libraries(&out)?);
        }
    }
    let entry = |path: &PathBuf| {
        format!("({:?}, include_bytes!({path:?})),", path.file_name().unwrap_or_default())
    };
    Ok(fs::write(
        out.join("embedded.rs"),
        format!("&[{}]", String::from_iter(files.iter().map(entry))),
    )?)
}

/// A library that stands in for NVIDIA's runtime. The loader takes each function from the simulator's
/// runtime if that has it. The stand-in's own only say that they are missing.
fn stand_in(out: &Path, name: &str) -> Result<PathBuf, Box<dyn Error>> {
    let define =
        |function| format!("int {function}(void) {{ return curail_runtime_lacks(__func__); }}\n");
    let functions = String::from_iter(include_str!("../cudart/names.txt").lines().map(define));
    fs::write(
        out.join("stand_in.c"),
        format!("int curail_runtime_lacks(const char *);\n{functions}"),
    )?;
    fs::write(out.join("versions"), format!("{name} {{ *; }};\n"))?;
    let mut compiler = cc::Build::new().opt_level(0).debug(false).get_compiler().to_command();
    compiler.current_dir(out).args(["-shared", "-nostdlib", "-s", "stand_in.c", "-o", name]);
    run(compiler.arg(format!("-Wl,-soname,{name},--version-script,versions,-f,libcudart_sim.so")))?;
    Ok(out.join(name))
}

/// Stable cargo cannot depend on a shared library's file, so a second cargo builds them.
fn libraries(out: &Path) -> Result<Vec<PathBuf>, Box<dyn Error>> {
    ["..", "../../crates", "../../kernels"]
        .iter()
        .for_each(|at| println!("cargo::rerun-if-changed={at}"));
    let target = env::var("TARGET")?;
    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.args(["build", "--locked", "--release", "--target", &target, "--target-dir"]).arg(out);
    cargo.args(LIBRARIES.map(|name| format!("--package=curail-{name}")));
    run(cargo.env("CARGO_PROFILE_RELEASE_STRIP", "symbols"))?;
    Ok(LIBRARIES.map(|name| out.join(format!("{target}/release/libcurail_{name}.so"))).into())
}

fn run(command: &mut Command) -> Result<(), Box<dyn Error>> {
    if command.status()?.success() { Ok(()) } else { Err(format!("{command:?} has failed").into()) }
}
