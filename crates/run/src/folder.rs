//! The folder through which a program finds the interposer and the driver, and sends its findings.

use std::env;
use std::ffi::{CStr, OsStr, OsString, c_void};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use curail_analysis::watch::{DRIVER_LINK, SETTINGS_FILE, Settings};
use libloading::Library;
use tempfile::TempDir;

const INTERPOSER: &str = "libcurail_watch.so";
const SIMULATOR: &str = "libcurail_sim.so";
/// The names by which programs ask for the driver. The first is its own.
const DRIVER_NAMES: [&str; 2] = ["libcuda.so.1", "libcuda.so"];

pub struct Folder(TempDir);

impl Folder {
    pub fn new(settings: &Settings) -> Result<Self, String> {
        let interposer = near_command(INTERPOSER).ok_or_else(|| {
            format!(
                "{INTERPOSER} is neither beside this command nor in ../lib/curail; `make install` \
                 puts it there, and `cargo build --release -p curail-watch` builds it"
            )
        })?;
        let driver = find_driver()?;
        if driver.ends_with(INTERPOSER) {
            return Err(
                "this is already running under `curail run`, which watches child processes too"
                    .into(),
            );
        }
        let fill = || {
            let folder = tempfile::Builder::new()
                .prefix("curail-run-")
                .tempdir_in(std::path::absolute(env::temp_dir())?)?;
            DRIVER_NAMES
                .iter()
                .try_for_each(|name| symlink(&interposer, folder.path().join(name)))?;
            symlink(&driver, folder.path().join(DRIVER_LINK))?;
            std::fs::write(folder.path().join(SETTINGS_FILE), serde_json::to_vec(settings)?)
                .map(|()| folder)
        };
        let folder =
            fill().map_err(|why| format!("cannot make a temporary folder: {why}; set TMPDIR"))?;
        if folder.path().as_os_str().as_bytes().iter().any(|byte| b" :;$".contains(byte)) {
            let path = folder.path().display();
            return Err(format!(
                "the loader cannot preload from {path}; set TMPDIR to a folder with a plainer name"
            ));
        }
        Ok(Self(folder))
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// The variables to set for the program, and to remove.
    pub fn environment(&self) -> Vec<(&'static str, Option<OsString>)> {
        let before_own = |name, ours: &OsStr| {
            let parts = [Some(ours.to_owned()), env::var_os(name).filter(|own| !own.is_empty())];
            (name, Some(parts.into_iter().flatten().collect::<Vec<_>>().join(OsStr::new(":"))))
        };
        vec![
            before_own("LD_PRELOAD", self.path().join(DRIVER_NAMES[0]).as_os_str()),
            before_own("LD_LIBRARY_PATH", self.path().as_os_str()),
            // AddressSanitizer would refuse to start behind a preloaded library.
            before_own("ASAN_OPTIONS", "verify_asan_link_order=0".as_ref()),
            // A program that uses curail must ask for the driver by its usual name too.
            ("CURAIL_DRIVER", None),
        ]
    }
}

/// Looks where cargo, an installed tree and the GPU bundle put a library.
fn near_command(name: &str) -> Option<PathBuf> {
    let command = env::current_exe().ok()?;
    let folders = [".", "../lib/curail", "../lib"].map(|near| command.with_file_name(near));
    folders.iter().find_map(|folder| folder.join(name).canonicalize().ok())
}

/// The file of the driver that curail itself would load. This does not start it.
fn find_driver() -> Result<PathBuf, String> {
    let name = match env::var_os("CURAIL_DRIVER").filter(|name| !name.is_empty()) {
        Some(name) if name == "sim" => {
            near_command(SIMULATOR).map_or(SIMULATOR.into(), OsString::from)
        }
        Some(name) => name,
        None => DRIVER_NAMES[0].into(),
    };
    let refuse = |why: libloading::Error| {
        let cause = std::error::Error::source(&why).unwrap_or(&why);
        format!(
            "cannot load the driver ({cause}); install NVIDIA's, or set CURAIL_DRIVER=sim for the simulator"
        )
    };
    // SAFETY: the library is the system's driver, or the one that the user has named. `Dl_info` is
    // plain data, and for an address in a library its name is a C string.
    let path = unsafe {
        let library = std::mem::ManuallyDrop::new(Library::new(&name).map_err(refuse)?);
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(*library.get::<*const c_void>("cuInit").map_err(refuse)?, &mut info);
        Path::new(OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()))
    };
    path.canonicalize().map_err(|why| format!("cannot find {}: {why}", path.display()))
}
