//! Finds nvcc, runs it, and tells cargo what its output depends on.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use curail_ptx::image::find_ptx;
use curail_ptx::tree::Module;

use crate::Result;

/// Prints the path of each nvcc that pip has installed.
const FROM_PYPI: &str = "import glob, sys; [print(found) for folder in sys.path for found in glob.glob(glob.escape(folder) + '/nvidia/*/bin/nvcc')]";
const NOT_FOUND: &str = "nvcc was not found. Install a CUDA toolkit, or set NVCC to its path, or get it from PyPI:\n    \
    pip install nvidia-cuda-nvcc nvidia-cuda-runtime nvidia-cuda-cccl";

pub struct Nvcc<'a> {
    path: PathBuf,
    flags: &'a [OsString],
}

fn setting(name: &str) -> Option<PathBuf> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

impl<'a> Nvcc<'a> {
    pub fn find(flags: &'a [OsString]) -> Result<Self> {
        let name = format!("nvcc{}", env::consts::EXE_SUFFIX);
        let toolkits = ["CUDA_HOME", "CUDA_PATH"]
            .map(setting)
            .into_iter()
            .flatten()
            .map(|toolkit| toolkit.join("bin"));
        let on_path = Vec::from_iter(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
        let installed = toolkits
            .chain(on_path)
            .chain(["/usr/local/cuda/bin".into()])
            .map(|folder| folder.join(&name))
            .find(|path| path.is_file());
        let from_pypi = || {
            let output = Command::new("python3").args(["-c", FROM_PYPI]).output().ok()?;
            String::from_utf8_lossy(&output.stdout).lines().next().map(PathBuf::from)
        };
        Ok(Self { path: setting("NVCC").or(installed).or_else(from_pypi).ok_or(NOT_FOUND)?, flags })
    }

    pub fn compile(&self, source: &Path, fatbin: &Path) -> Result {
        let rule = fatbin.with_extension("d");
        let warnings =
            self.run(source, fatbin, ["-MD".as_ref(), "-MF".as_ref(), rule.as_os_str()])?;
        warnings.lines().for_each(|line| println!("cargo::warning={line}"));
        // It is a rule for make, with a file on each line and a backslash before each space in a name.
        let rule = fs::read_to_string(rule)?;
        for line in rule.split_once(" : ").map_or("", |(_, files)| files).lines() {
            println!(
                "cargo::rerun-if-changed={}",
                line.trim_end_matches('\\').trim().replace("\\ ", " ")
            );
        }
        Ok(())
    }

    /// Compiles `source` as if it followed the text of `first`.
    pub fn compile_after(&self, first: &Path, source: &Path, fatbin: &Path) -> Result {
        self.run(source, fatbin, ["-include".as_ref(), std::path::absolute(first)?.as_os_str()])
            .map(drop)
    }

    /// Returns the warnings.
    fn run<'b>(
        &self,
        source: &Path,
        fatbin: &Path,
        more: impl IntoIterator<Item = &'b OsStr>,
    ) -> Result<String> {
        let mut command = Command::new(&self.path);
        // With line numbers, the simulator and compute-sanitizer name the line of a fault.
        command
            .args(["-fatbin", "-lineinfo"])
            .args(self.flags)
            .args(more)
            .arg(source)
            .arg("-o")
            .arg(fatbin);
        let output =
            command.output().map_err(|why| format!("cannot run {}: {why}", self.path.display()))?;
        let messages =
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        if output.status.success() {
            Ok(messages)
        } else {
            Err(format!("nvcc cannot compile {}:\n{messages}", source.display()).into())
        }
    }
}

/// The symbol of each kernel, with the sizes of its parameters.
pub fn kernels_in(fatbin: &Path) -> Result<Vec<(String, Vec<usize>)>> {
    let ptx = find_ptx(&fs::read(fatbin)?, u32::MAX).first().and_then(|packed| packed.unpack());
    let ptx = ptx.ok_or("nvcc's flags leave out the PTX, which has the kernels' names; add a target such as -gencode=arch=compute_75,code=compute_75")?;
    let module = Module::parse(ptx).map_err(|error| {
        format!("cannot read line {} of nvcc's PTX: {}", error.line, error.what)
    })?;
    let kernels = module.functions.into_iter().filter(|function| function.is_kernel);
    Ok(kernels
        .map(|kernel| {
            (kernel.name, kernel.parameters.iter().map(|parameter| parameter.size).collect())
        })
        .collect())
}
