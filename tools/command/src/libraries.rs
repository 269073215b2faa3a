//! The shared libraries that come with the command.

use std::borrow::Cow;
use std::path::PathBuf;
use std::{env, fs, io};

pub const INTERPOSER: &str = "libcurail_watch.so";
pub const SIMULATOR: &str = "libcurail_sim.so";
pub const RUNTIME: &str = "libcurail_cudart.so";

/// Each with its name. `build.rs` says which are here.
const EMBEDDED: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/embedded.rs"));

/// The libraries that stand in under the names of NVIDIA's runtime.
pub fn runtime_names() -> impl Iterator<Item = &'static (&'static str, &'static [u8])> {
    EMBEDDED.iter().filter(|(name, _)| name.starts_with("libcudart"))
}

pub fn embedded(name: &str) -> Option<&'static [u8]> {
    EMBEDDED.iter().find(|file| file.0 == name).map(|file| file.1)
}

pub fn read(name: &str) -> io::Result<Cow<'static, [u8]>> {
    if let Some(bytes) = embedded(name) {
        return Ok(bytes.into());
    }
    let missing = || {
        let advice = "`make install` puts it there, and `cargo build --workspace` builds it";
        io::Error::other(format!(
            "{name} is neither beside this command nor in ../lib/curail; {advice}"
        ))
    };
    Ok(fs::read(near_command(name).ok_or_else(missing)?)?.into())
}

/// Looks where cargo, an installed tree and the GPU bundle put a library.
fn near_command(name: &str) -> Option<PathBuf> {
    let command = env::current_exe().ok()?;
    let folders = [".", "../lib/curail", "../lib"].map(|near| command.with_file_name(near));
    folders.iter().find_map(|folder| folder.join(name).canonicalize().ok())
}

/// Makes `CURAIL_DRIVER=sim` mean the embedded simulator, if there is one, for as long as the result lives.
///
/// # Safety
/// The process must have no other thread.
pub unsafe fn offer_simulator() -> Option<tempfile::NamedTempFile> {
    let bytes =
        embedded(SIMULATOR).filter(|_| env::var_os("CURAIL_DRIVER") == Some("sim".into()))?;
    let file = tempfile::Builder::new().suffix(SIMULATOR).tempfile().ok()?;
    fs::write(&file, bytes).ok()?;
    // SAFETY: the caller's promise.
    unsafe { env::set_var("CURAIL_DRIVER", file.path()) };
    Some(file)
}
