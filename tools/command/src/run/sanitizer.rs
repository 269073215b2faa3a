//! Finds NVIDIA's Sanitizer library, through which the exact check records kernels on a GPU.

use std::env;
use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const LIBRARY: &str = "libsanitizer-public.so";
/// Where the wheels of various versions put it, below a Python installation or environment.
const IN_PYTHON: [&str; 3] = [
    "lib*/python3*/*-packages/nvidia/cu*/compute-sanitizer",
    "lib*/python3*/*-packages/nvidia/cu*/lib",
    "local/lib/python3*/*-packages/nvidia/cu*/compute-sanitizer",
];
/// Where NVIDIA's installer, conda and Debian put it, below a toolkit.
const IN_TOOLKIT: [&str; 3] =
    ["compute-sanitizer", "lib/nvidia-cuda-toolkit/compute-sanitizer", "lib/*-linux-gnu"];

/// Every copy that is installed. Those from wheels come first, as they tend to be newer.
pub fn find_all(program: &OsStr) -> Vec<PathBuf> {
    let commands = [program.into()].into_iter().chain(env::current_exe());
    let folders = commands.filter_map(|command: PathBuf| Some(command.parent()?.to_owned()));
    let path = env::var_os("PATH").unwrap_or_default();
    let installations =
        folders.chain(env::split_paths(&path)).filter_map(|bin| Some(bin.parent()?.to_owned()));
    let named = ["VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"]
        .into_iter()
        .filter_map(env::var_os);
    let usual = env::home_dir()
        .map(|home| home.join(".local"))
        .into_iter()
        .chain(["/usr/local/cuda".into()]);
    let prefixes = Vec::from_iter(named.map(PathBuf::from).chain(installations).chain(usual));

    let mut found = Vec::new();
    for places in [IN_PYTHON, IN_TOOLKIT] {
        for prefix in prefixes.iter().filter(|prefix| is_trusted(prefix)) {
            for library in places.iter().flat_map(|place| matches(prefix, place)) {
                if !found.contains(&library) {
                    found.push(library);
                }
            }
        }
    }
    found
}

/// Neither the working folder nor a user who can write to `/tmp` may decide which code is loaded.
fn is_trusted(prefix: &Path) -> bool {
    prefix.is_absolute() && prefix.metadata().is_ok_and(|about| about.mode() & libc::S_IWOTH == 0)
}

fn matches(prefix: &Path, place: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let pattern = format!("{}/{place}/{LIBRARY}", glob::Pattern::escape(&prefix.to_string_lossy()));
    glob::glob(&pattern).into_iter().flatten().filter_map(|path| path.ok()?.canonicalize().ok())
}
