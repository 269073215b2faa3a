//! Device profiles, and the environment variables that choose among them.

use std::env;
use std::str::FromStr;

use libloading::Library;

use curail_sys::CUresult;

use crate::system::HAS_MEMORY_FILES;

const GIB: u64 = 1 << 30;

#[derive(Clone, Copy)]
pub struct Profile {
    pub name: &'static str,
    pub devices: usize,
    pub driver_version: i32,
    pub capability: (i32, i32),
    pub multiprocessors: u32,
    pub threads_per_multiprocessor: u32,
    pub shared_bytes_per_multiprocessor: u32,
    pub copy_engines: usize,
    /// Between host and device, on the virtual clock.
    pub link_bytes_per_ns: u64,
    pub memory_bytes: u64,
    pub integrated: bool,
    pub concurrent_managed_access: bool,
    pub host_registration: bool,
    /// Whether the device knows registered memory by the host's address.
    pub same_address_when_registered: bool,
    pub pools: bool,
    /// Whether the system ends a kernel that runs for long. Only the attribute is simulated.
    pub has_watchdog: bool,
    /// Whether work stays in the driver until the host queries it or waits for it, as under WDDM.
    pub batches_work: bool,
}

const DISCRETE: Profile = Profile {
    name: "discrete",
    devices: 1,
    driver_version: 13000,
    capability: (9, 0),
    multiprocessors: 32,
    threads_per_multiprocessor: 2048,
    shared_bytes_per_multiprocessor: 228 << 10,
    copy_engines: 3,
    link_bytes_per_ns: 25,
    memory_bytes: 16 * GIB,
    integrated: false,
    concurrent_managed_access: true,
    host_registration: true,
    same_address_when_registered: true,
    pools: true,
    has_watchdog: false,
    batches_work: false,
};

const PROFILES: [Profile; 7] = [
    DISCRETE,
    Profile { name: "two-gpus", devices: 2, ..DISCRETE },
    Profile {
        name: "jetson-nano",
        devices: 1,
        driver_version: 10020,
        capability: (5, 3),
        multiprocessors: 1,
        threads_per_multiprocessor: 2048,
        shared_bytes_per_multiprocessor: 64 << 10,
        copy_engines: 1,
        link_bytes_per_ns: 10,
        memory_bytes: 4 * GIB,
        integrated: true,
        concurrent_managed_access: false,
        host_registration: false,
        has_watchdog: true,
        pools: false,
        ..DISCRETE
    },
    Profile {
        name: "jetson-orin",
        driver_version: 12060,
        capability: (8, 7),
        multiprocessors: 8,
        threads_per_multiprocessor: 1536,
        shared_bytes_per_multiprocessor: 164 << 10,
        copy_engines: 2,
        memory_bytes: 8 * GIB,
        integrated: true,
        concurrent_managed_access: false,
        ..DISCRETE
    },
    Profile {
        name: "wsl",
        concurrent_managed_access: false,
        same_address_when_registered: false,
        ..DISCRETE
    },
    Profile {
        name: "wddm",
        copy_engines: 2,
        concurrent_managed_access: false,
        same_address_when_registered: false,
        has_watchdog: true,
        batches_work: true,
        ..DISCRETE
    },
    Profile {
        name: "kepler",
        driver_version: 10020,
        capability: (3, 0),
        multiprocessors: 8,
        shared_bytes_per_multiprocessor: 48 << 10,
        copy_engines: 1,
        link_bytes_per_ns: 10,
        memory_bytes: 4 * GIB,
        concurrent_managed_access: false,
        pools: false,
        ..DISCRETE
    },
];

pub struct Settings {
    pub profile: Profile,
    pub seed: u64,
    pub connections: usize,
    pub compiles_ptx: bool,
    /// Whether `curail run` is told which bytes each launch touches.
    pub records: bool,
    pub init_result: CUresult,
    pub kernels: Option<Library>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            profile: DISCRETE,
            seed: 0,
            connections: 8,
            compiles_ptx: true,
            records: true,
            init_result: 0,
            kernels: None,
        }
    }
}

impl Settings {
    /// The error is a sentence for the user.
    pub fn from_environment() -> Result<Self, String> {
        let default = Self::default();
        let mut profile = Profile::from_environment()?;
        profile.pools &= is_on("CURAIL_SIM_POOLS")?;
        let connections = read("CUDA_DEVICE_MAX_CONNECTIONS", "a number", number::<usize>);
        Ok(Self {
            profile,
            seed: read("CURAIL_SIM_SEED", "a whole number below 2^64", number)?.unwrap_or(0),
            // The driver's own variable: it overlooks nonsense there.
            connections: connections.ok().flatten().unwrap_or(default.connections).clamp(1, 32),
            compiles_ptx: env::var_os("CUDA_DISABLE_PTX_JIT").is_none_or(|value| value != "1"),
            records: is_on("CURAIL_SIM_RECORDING")?,
            init_result: read("CURAIL_SIM_INIT", "a driver result code", number)?.unwrap_or(0),
            kernels: load_kernels()?,
        })
    }
}

impl Profile {
    /// Such as 87 for capability 8.7.
    pub fn architecture(&self) -> u32 {
        (self.capability.0 * 10 + self.capability.1) as u32
    }

    pub fn registers_read_only(&self) -> bool {
        self.driver_version >= 11010 && !self.integrated
    }

    pub fn exports_memory(&self) -> bool {
        HAS_MEMORY_FILES && self.driver_version >= 11000 && self.same_address_when_registered
    }

    pub fn from_environment() -> Result<Self, String> {
        let names = PROFILES.map(|profile| profile.name).join(", ");
        let named = |name: &str| PROFILES.into_iter().find(|profile| profile.name == name);
        Ok(read("CURAIL_SIM_PROFILE", &format!("one of {names}"), named)?.unwrap_or(DISCRETE))
    }
}

/// Reads a switch that is on by default.
fn is_on(name: &str) -> Result<bool, String> {
    let switch = |text: &str| ["0", "1"].contains(&text).then_some(text == "1");
    Ok(read(name, "0 or 1", switch)?.unwrap_or(true))
}

fn load_kernels() -> Result<Option<Library>, String> {
    let Some(path) = env::var_os("CURAIL_SIM_KERNELS").filter(|path| !path.is_empty()) else {
        return Ok(None);
    };
    // The loader would search its own folders for a bare name.
    let file = std::path::Path::new(".").join(&path);
    // SAFETY: running this library's code is what the user asked for.
    unsafe { Library::new(file.as_os_str()) }.map(Some).map_err(|error| {
        let cause = std::error::Error::source(&error).unwrap_or(&error);
        format!("CURAIL_SIM_KERNELS is {path:?}, which cannot be loaded ({cause})")
    })
}

fn number<T: FromStr>(text: &str) -> Option<T> {
    text.parse().ok()
}

/// An empty variable counts as unset.
fn read<T>(
    name: &str,
    expected: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>, String> {
    let Some(value) = env::var_os(name).filter(|value| !value.is_empty()) else { return Ok(None) };
    let parsed = value.to_str().and_then(parse);
    parsed.map(Some).ok_or_else(|| format!("{name} is {value:?}, but must be {expected}"))
}
