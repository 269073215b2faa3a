//! The folder through which a program finds the interposer and the driver, and sends its findings.

use std::borrow::Cow;
use std::ffi::{CStr, OsStr, c_void};
use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, io};

use curail_protocol::{DRIVER_LINK, LOG_FILE, Log, SETTINGS_FILE, Settings};
use libloading::Library;
use memmap2::MmapRaw;
use tempfile::TempDir;

use crate::libraries::{self, INTERPOSER, RUNTIME, SIMULATOR};

/// The interposer knows the runtime API by how this name begins.
const RUNTIME_NAME: &str = "libcudart_sim.so";
/// The names by which programs ask for the driver. The first is its own.
const DRIVER_NAMES: [&str; 2] = ["libcuda.so.1", "libcuda.so"];
const PREFIX: &str = "curail-run-";
/// Where the folder may go. `TMPDIR` comes after these, as it is the program's to fill and to clean.
const PARENTS: [&str; 3] = ["/var/tmp", "/tmp", "/dev/shm"];
/// A folder that an earlier run has left is removed once it is this old, and no process names it.
const STALE: Duration = Duration::from_secs(24 * 60 * 60);

/// The program may switch to another user, so everything in the folder is open to all. What keeps others
/// out is the folder's random name, inside an outer folder that they cannot list.
pub struct Folder {
    outer: TempDir,
    path: PathBuf,
    log: MmapRaw,
}

/// The libraries that go into the folder. They are copied, since another user may not be able to
/// reach the originals.
struct Contents {
    files: Vec<(&'static str, Cow<'static, [u8]>)>,
    /// The driver's file, unless it is among those.
    driver: Option<PathBuf>,
}

impl Contents {
    fn find() -> Result<Self, String> {
        let read = |name| libraries::read(name).map_err(|why| why.to_string());
        let mut files = vec![(DRIVER_NAMES[0], read(INTERPOSER)?)];
        let chosen = env::var_os("CURAIL_DRIVER").filter(|name| !name.is_empty());
        let driver = match chosen.unwrap_or(DRIVER_NAMES[0].into()) {
            name if name == "sim" => None,
            name => Some(find_driver(&name)?),
        };
        match &driver {
            None => files.push((DRIVER_LINK, read(SIMULATOR)?)),
            Some(driver) if driver.with_file_name(DRIVER_LINK).exists() => {
                return Err(
                    "this is already running under `curail run`, which watches child processes too"
                        .into(),
                );
            }
            Some(_) => {}
        }
        if driver.as_ref().is_none_or(|driver| driver.ends_with(SIMULATOR)) {
            files.push((RUNTIME_NAME, read(RUNTIME)?));
            files.extend(libraries::runtime_names().map(|&(name, bytes)| (name, bytes.into())));
        }
        Ok(Self { files, driver })
    }
}

impl Folder {
    pub fn new(settings: &Settings) -> Result<Self, String> {
        let (contents, mut refusals) = (Contents::find()?, Vec::new());
        for parent in PARENTS.map(PathBuf::from).into_iter().chain([env::temp_dir()]) {
            match Self::fill(&parent, &contents, settings) {
                Ok(folder) => return Ok(folder),
                Err(why) => refusals.push(format!("{}: {why}", parent.display())),
            }
        }
        Err(format!(
            "cannot make a temporary folder ({}); set TMPDIR to a folder that has room",
            refusals.join("; ")
        ))
    }

    fn fill(parent: &Path, contents: &Contents, settings: &Settings) -> io::Result<Self> {
        let parent = std::path::absolute(parent)?;
        if parent.as_os_str().as_bytes().iter().any(|byte| b" :;$".contains(byte)) {
            return Err(io::Error::other("the loader cannot preload from a path like this"));
        }
        remove_stale(&parent);
        let outer = tempfile::Builder::new().prefix(PREFIX).tempdir_in(parent)?;
        let path = tempfile::Builder::new().prefix("").rand_bytes(20).tempdir_in(&outer)?.keep();
        let [library, other_name] = DRIVER_NAMES.map(|name| path.join(name));
        for (name, bytes) in &contents.files {
            fs::write(path.join(name), bytes)?;
            fs::set_permissions(path.join(name), Permissions::from_mode(0o755))?;
        }
        // SAFETY: nothing reads the mapping. It only shows that the file system lets code run.
        unsafe { memmap2::MmapOptions::new().map_exec(&File::open(&library)?) }?;
        symlink(&library, other_name)?;
        contents.driver.iter().try_for_each(|driver| symlink(driver, path.join(DRIVER_LINK)))?;
        let [settings_file, log_file] = [SETTINGS_FILE, LOG_FILE].map(|name| path.join(name));
        fs::write(&settings_file, serde_json::to_vec(settings)?)?;
        let log = File::create_new(&log_file)?;
        let size = Log::size_for(settings.timeline_records).try_into().map_err(io::Error::other)?;
        // SAFETY: the descriptor is open.
        if let code @ 1.. = unsafe { libc::posix_fallocate(log.as_raw_fd(), 0, size) } {
            return Err(io::Error::from_raw_os_error(code));
        }
        let modes =
            [(outer.path(), 0o711), (&path, 0o755), (&settings_file, 0o644), (&log_file, 0o666)];
        modes
            .iter()
            .try_for_each(|(at, mode)| fs::set_permissions(at, Permissions::from_mode(*mode)))?;
        Ok(Self { log: MmapRaw::map_raw(&log)?, outer, path })
    }

    pub fn log(&self) -> Log<'_> {
        // SAFETY: the mapping is page-aligned, that long, and only touched atomically.
        Log(unsafe { std::slice::from_raw_parts(self.log.as_ptr().cast(), self.log.len() / 8) })
    }

    /// Whether a process that started now would still be watched.
    pub fn is_intact(&self) -> bool {
        [DRIVER_NAMES[0], DRIVER_LINK, LOG_FILE].iter().all(|name| self.path.join(name).exists())
    }

    /// The ids of the running processes that the program has started.
    pub fn users(&self) -> Vec<u32> {
        users_of(self.outer.path())
    }

    /// Whether the process with this id is running and is watched. It may have overwritten its environment.
    pub fn is_mapped_by(&self, id: u32) -> bool {
        names(Path::new(&format!("/proc/{id}/maps")), &self.path)
    }

    /// Removes only the log. The processes that outlive the program still preload from the folder, and
    /// the loader would complain in each of their children if it were gone.
    pub fn leave_for_survivors(self) {
        _ = fs::remove_file(self.path.join(LOG_FILE));
        _ = self.outer.keep();
    }

    /// Has `program` load the interposer.
    pub fn set_environment(&self, program: &mut Command) {
        let before_own = |name, ours: &OsStr| {
            let parts = [Some(ours.to_owned()), env::var_os(name).filter(|own| !own.is_empty())];
            (name, parts.into_iter().flatten().collect::<Vec<_>>().join(OsStr::new(":")))
        };
        let preloaded = [DRIVER_NAMES[0], RUNTIME_NAME].map(|name| self.path.join(name));
        let preloaded = env::join_paths(preloaded.iter().filter(|library| library.exists()));
        program.envs([
            before_own("LD_PRELOAD", &preloaded.expect("the folder's name has no colon")),
            before_own("LD_LIBRARY_PATH", self.path.as_os_str()),
            // AddressSanitizer would refuse to start behind a preloaded library.
            before_own("ASAN_OPTIONS", "verify_asan_link_order=0".as_ref()),
        ]);
        // A program that uses curail must ask for the driver by its usual name too.
        program.env_remove("CURAIL_DRIVER");
    }
}

/// Whether the user has chosen the simulator as the driver.
pub fn is_simulated() -> bool {
    env::var_os("CURAIL_DRIVER")
        .is_some_and(|name| name == "sim" || Path::new(&name).ends_with(SIMULATOR))
}

/// The ids of the processes whose environment names `folder`.
fn users_of(folder: &Path) -> Vec<u32> {
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let users = processes.filter_map(|entry| {
        let id = entry.file_name().to_str()?.parse().ok()?;
        names(&entry.path().join("environ"), folder).then_some(id)
    });
    users.collect()
}

/// Whether `file` has the last part of `folder`'s name in it, which is random.
fn names(file: &Path, folder: &Path) -> bool {
    let name = folder.file_name().unwrap_or_default().as_bytes();
    fs::read(file).is_ok_and(|text| text.windows(name.len()).any(|part| part == name))
}

fn remove_stale(parent: &Path) {
    // SAFETY: this only asks.
    let user = unsafe { libc::geteuid() };
    let is_old = |about: fs::Metadata| {
        let age = about.modified().ok().and_then(|time| time.elapsed().ok());
        about.is_dir() && about.uid() == user && age > Some(STALE)
    };
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        if entry.file_name().as_bytes().starts_with(PREFIX.as_bytes())
            && entry.metadata().is_ok_and(is_old)
            && users_of(&entry.path()).is_empty()
        {
            _ = fs::remove_dir_all(entry.path());
        }
    }
}

/// The file that the loader finds for `name`. This does not start the driver.
fn find_driver(name: &OsStr) -> Result<PathBuf, String> {
    let refuse = |why: libloading::Error| {
        let cause = std::error::Error::source(&why).unwrap_or(&why);
        format!(
            "cannot load the driver ({cause}); install NVIDIA's, or set CURAIL_DRIVER=sim for the simulator"
        )
    };
    // SAFETY: the library is the system's driver, or the one that the user has named. `Dl_info` is
    // plain data, and for an address in a library its name is a C string.
    let path = unsafe {
        let library = std::mem::ManuallyDrop::new(Library::new(name).map_err(refuse)?);
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(*library.get::<*const c_void>("cuInit").map_err(refuse)?, &mut info);
        Path::new(OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()))
    };
    path.canonicalize().map_err(|why| format!("cannot find {}: {why}", path.display()))
}
