//! Finds, loads and initialises the driver, once per process.

use std::ffi::{CStr, OsString};
use std::fmt;
use std::path::{Path, PathBuf};

use libloading::Library;
use once_cell::sync::OnceCell;

use super::constants::*;
use super::functions::Table;
use super::types::CUresult;
use crate::error::{Error, ErrorKind, Result};
use crate::os;

const SYSTEM_DRIVER: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
/// Only the simulator exports this.
const SIMULATOR_MARK: &str = "curail_sim_version";

static DRIVER: OnceCell<Driver> = OnceCell::new();

/// The loaded and initialised driver. Its methods are the [entry points](super::ENTRY_POINTS).
pub struct Driver {
    pub(super) table: Table,
    library: Library,
    path: PathBuf,
    version: i32,
}

/// Loads the driver and calls `cuInit`, unless an earlier call has. Creates no context.
///
/// `CURAIL_DRIVER` names another library to load, or the simulator as `sim`. A setuid program
/// ignores it. The first call blocks while the driver starts.
///
/// # Errors
/// [`ErrorKind::NoDriver`] or [`ErrorKind::NoDevice`], which a later call tries afresh, and
/// [`ErrorKind::Forked`] in the child of a process that had loaded the driver.
pub fn driver() -> Result<&'static Driver> {
    os::refuse_after_fork()?;
    DRIVER.get_or_try_init(load).map_err(|error| error.during("load the driver"))
}

impl Driver {
    /// The file that was loaded.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The newest CUDA version that the driver supports, as 1000 × major + 10 × minor.
    pub fn version(&self) -> i32 {
        self.version
    }

    /// Whether this is curail's simulator, whose timings mean nothing.
    pub fn is_simulator(&self) -> bool {
        self.symbol(SIMULATOR_MARK).is_some()
    }

    /// The address of any exported symbol, for entry points that this crate does not declare.
    pub fn symbol(&self, name: &str) -> Option<*mut std::ffi::c_void> {
        address_of(&self.library, name)
    }

    /// The driver's name for `result`, if it has one.
    pub fn error_name(&self, result: CUresult) -> Option<&'static str> {
        let mut name = std::ptr::null();
        // SAFETY: the pointer is to a live local.
        let status = unsafe { self.cuGetErrorName(result, &mut name) };
        if status != CUDA_SUCCESS || name.is_null() {
            return None;
        }
        // SAFETY: the name is a constant of a library that is never unloaded.
        unsafe { CStr::from_ptr(name) }.to_str().ok()
    }

    pub(crate) fn loaded() -> Option<&'static Self> {
        DRIVER.get()
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Driver({}, version {})", self.path.display(), self.version)
    }
}

fn address_of(library: &Library, name: &str) -> Option<*mut std::ffi::c_void> {
    // SAFETY: the symbol is only taken as an address.
    unsafe { library.get(name) }.ok().map(|symbol| *symbol)
}

fn load() -> Result<Driver> {
    let (library, asked_for) = open_chosen(os::setting("CURAIL_DRIVER"))?;
    let path = address_of(&library, "cuInit").and_then(os::file_of).unwrap_or(asked_for);
    // SAFETY: the library is the system's driver or the one that the user named as a driver, and
    // `Driver` owns it beside the table.
    let table = unsafe { Table::resolve(&library) }.map_err(|missing| {
        no_driver(format!(
            "{} has no {missing}, so it is not a driver for CUDA 10.2 or later; update the NVIDIA \
             driver, or correct CURAIL_DRIVER",
            path.display()
        ))
    })?;
    let mut driver = Driver { table, library, path, version: 0 };
    let mut version = 0;
    // SAFETY: zero is the only valid flag value, and the pointer is to a live local.
    let result = unsafe {
        match driver.cuInit(0) {
            CUDA_SUCCESS => driver.cuDriverGetVersion(&mut version),
            failure => failure,
        }
    };
    if result != CUDA_SUCCESS {
        let error = start_failure(&driver, result);
        // A driver that has begun to start may have threads running in its code.
        std::mem::forget(driver);
        return Err(error);
    }
    driver.version = version;
    driver.table.limit_to(version);
    os::watch_fork_and_exit();
    Ok(driver)
}

fn open_chosen(choice: Option<OsString>) -> Result<(Library, PathBuf)> {
    match choice {
        None => open(SYSTEM_DRIVER.into()).map_err(|why| {
            no_driver(format!(
                "{why}; install the NVIDIA driver (in a container, pass the GPU in), or set \
                 CURAIL_DRIVER=sim to run on the simulator"
            ))
        }),
        Some(name) if name == "sim" => open(simulator_path()).map_err(|why| {
            no_driver(format!(
                "CURAIL_DRIVER is sim, but {why}; put the simulator beside the program or on the \
                 library path, or set CURAIL_DRIVER to its path"
            ))
        }),
        Some(path) => open(path.into())
            .map_err(|why| no_driver(format!("{why}; correct or unset CURAIL_DRIVER"))),
    }
}

fn open(path: PathBuf) -> Result<(Library, PathBuf), String> {
    // SAFETY: running the driver's initialisers is what the caller asked for.
    match unsafe { Library::new(&path) } {
        Ok(library) => Ok((library, path)),
        Err(error) => {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            Err(format!("{} cannot be loaded ({cause})", path.display()))
        }
    }
}

/// Looks where an installed tree and cargo put the simulator, then leaves it to the loader.
fn simulator_path() -> PathBuf {
    let name = libloading::library_filename("curail_sim");
    let ours = os::file_of((&raw const DRIVER).cast_mut().cast());
    [ours, std::env::current_exe().ok()]
        .iter()
        .flatten()
        .filter_map(|file| file.parent())
        .flat_map(|folder| [".", "..", "../lib"].map(|near| folder.join(near).join(&name)))
        .find(|candidate| candidate.is_file())
        .unwrap_or_else(|| name.into())
}

fn start_failure(driver: &Driver, result: CUresult) -> Error {
    let path = driver.path.display();
    let (kind, remedy) = match result {
        CUDA_ERROR_INVALID_VALUE if driver.is_simulator() => {
            (ErrorKind::NoDriver, "correct the CURAIL_SIM_ setting that it has printed")
        }
        CUDA_ERROR_NO_DEVICE => {
            (ErrorKind::NoDevice, "it finds no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES")
        }
        CUDA_ERROR_INVALID_VALUE | CUDA_ERROR_UNKNOWN => (
            ErrorKind::NoDriver,
            "check that nvidia-smi works for this user, and that the nvidia_uvm module is loaded",
        ),
        _ => (ErrorKind::NoDriver, crate::remedy::explain(result).1),
    };
    let detail = format!("{path} did not start: {remedy}");
    // The stub refuses to name even its own result.
    let stub = (result == CUDA_ERROR_STUB_LIBRARY).then_some("CUDA_ERROR_STUB_LIBRARY");
    Error::new(kind, detail).with_code(result, driver.error_name(result).or(stub))
}

fn no_driver(detail: String) -> Error {
    Error::new(ErrorKind::NoDriver, detail)
}
