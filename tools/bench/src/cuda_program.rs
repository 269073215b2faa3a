//! Compiles a CUDA C++ program against the bundle's library, and runs it.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// `files` are names with their text, and `options` go to nvcc. Returns what the program prints.
pub fn output_of(files: &[(&str, &str)], options: &[&str]) -> Result<String> {
    let own = std::env::current_exe()?;
    let [include, lib] = ["../include", "../lib"].map(|folder| own.with_file_name(folder));
    let folder = tempfile::tempdir()?;
    let program = folder.path().join("program");
    let mut nvcc = Command::new("nvcc");
    nvcc.args(["-std=c++17", "-O2", "-arch=native", "-lcurail"]).args(options);
    nvcc.arg("-I").arg(include).arg("-L").arg(&lib).arg("-o").arg(&program);
    for (name, text) in files {
        let path = folder.path().join(name);
        std::fs::write(&path, text)?;
        nvcc.args(name.ends_with(".cu").then_some(path));
    }
    succeed(&mut nvcc)?;

    let inherited = std::env::var_os("LD_LIBRARY_PATH");
    let path: Vec<PathBuf> =
        [lib].into_iter().chain(inherited.iter().flat_map(std::env::split_paths)).collect();
    succeed(Command::new(&program).env("LD_LIBRARY_PATH", std::env::join_paths(path)?))
}

fn succeed(command: &mut Command) -> Result<String> {
    let output =
        command.output().with_context(|| format!("cannot start {:?}", command.get_program()))?;
    ensure!(
        output.status.success(),
        "{}: {}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}
