//! What can be known without a context.

use std::fmt;

use curail::{Device, DeviceInfo, Result, sys};
use serde::Serialize;

use super::measure::Measured;
use crate::text::{count, plain, size, wrap};

#[derive(Serialize)]
pub struct Machine {
    pub driver: DriverFacts,
    pub devices: Vec<Gpu>,
}

#[derive(Serialize)]
pub struct DriverFacts {
    path: String,
    version: String,
    pub simulated: bool,
    connections: u32,
    lazy_loading: bool,
    consequences: Vec<String>,
}

#[derive(Serialize)]
pub struct Gpu {
    pub ordinal: usize,
    name: String,
    capability: String,
    memory_bytes: usize,
    multiprocessors: u32,
    copy_engines: u32,
    integrated: bool,
    concurrent_managed_access: bool,
    host_atomics: bool,
    host_registration: bool,
    memory_pools: bool,
    primary_active: bool,
    primary_flags: u32,
    consequences: Vec<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub measured: Option<Measured>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl Machine {
    pub fn survey() -> Result<Self> {
        let driver = DriverFacts::new(sys::driver()?);
        let devices = (0..Device::count()?).map(|ordinal| Gpu::new(Device::get(ordinal)?));
        Ok(Self { driver, devices: devices.collect::<Result<_>>()? })
    }
}

impl DriverFacts {
    fn new(driver: &sys::Driver) -> Self {
        let setting = |name| std::env::var(name).ok()?.parse::<u32>().ok();
        let connections = setting("CUDA_DEVICE_MAX_CONNECTIONS").unwrap_or(8).clamp(1, 32);
        let mut mode = sys::CU_MODULE_EAGER_LOADING;
        // SAFETY: the pointer is to a live local. A driver without this call loads eagerly.
        unsafe { driver.cuModuleGetLoadingMode(&mut mode) };
        let lazy_loading = mode == sys::CU_MODULE_LAZY_LOADING;

        let consequences = [
            driver.is_simulator().then(|| {
                "This is curail's simulator: its devices are models, and no speed is shown.".into()
            }),
            Some(format!(
                "{}: busy streams beyond that wait for each other. CUDA_DEVICE_MAX_CONNECTIONS \
                 allows up to 32.",
                count(connections as usize, "connection")
            )),
            lazy_loading.then(|| {
                "Kernels load lazily: the first launch of one can wait for all that are running. \
                 curail loads its kernels when you look them up."
                    .into()
            }),
            setting("CUDA_LAUNCH_BLOCKING").filter(|&value| value != 0).map(|_| {
                "CUDA_LAUNCH_BLOCKING is set: each launch waits for its kernel, so nothing \
                 overlaps. Unset it."
                    .into()
            }),
        ];
        Self {
            path: driver.path().display().to_string(),
            version: format!("{}.{}", driver.version() / 1000, driver.version() % 1000 / 10),
            simulated: driver.is_simulator(),
            connections,
            lazy_loading,
            consequences: consequences.into_iter().flatten().collect(),
        }
    }
}

impl Gpu {
    fn new(device: Device) -> Result<Self> {
        let (info, primary) = (device.info()?, device.primary_state()?);
        let has_watchdog = device.attribute(sys::CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT)? != 0;
        Ok(Self {
            ordinal: device.ordinal(),
            consequences: consequences(&info, has_watchdog),
            name: info.name,
            capability: format!("{}.{}", info.capability.0, info.capability.1),
            memory_bytes: info.total_memory,
            multiprocessors: info.multiprocessors,
            copy_engines: info.copy_engines,
            integrated: info.integrated,
            concurrent_managed_access: info.concurrent_managed_access,
            host_atomics: info.host_atomics,
            host_registration: info.host_registration,
            memory_pools: info.memory_pools,
            primary_active: primary.active,
            primary_flags: primary.flags,
            measured: None,
            error: None,
        })
    }
}

fn consequences(info: &DeviceInfo, has_watchdog: bool) -> Vec<&'static str> {
    let engines = match info.copy_engines {
        0 => "No copy engine: copies overlap nothing.",
        1 => "One copy engine: uploads and downloads cannot overlap each other, only kernels.",
        _ => "Several copy engines: an upload, a download and kernels can all run at once.",
    };
    let conditional = [
        (true, engines),
        (
            info.multiprocessors <= 2,
            "Few multiprocessors: almost any kernel fills the GPU, so kernels on different streams \
             take turns.",
        ),
        (info.integrated, "The GPU shares the CPU's memory: a shared buffer needs no copy."),
        (
            !info.pinned_memory_cached,
            "The CPU does not cache pinned memory, so reading it is slow. Allocate by purpose.",
        ),
        (
            info.managed_memory && !info.concurrent_managed_access,
            "No concurrent managed access: touching managed memory while any kernel runs crashes, \
             unless it is attached to the host. Mapping a buffer does that for you.",
        ),
        (
            !info.host_atomics,
            "No host atomics: the CPU and the GPU must not use atomics on the same memory at once.",
        ),
        (
            !info.host_registration,
            "No registration: existing memory cannot be pinned, so its transfers are staged.",
        ),
        (!info.memory_pools, "No stream-ordered pools: curail pools plain allocations instead."),
        (has_watchdog, "A watchdog ends long kernels: keep each under a second or two."),
    ];
    conditional.into_iter().filter_map(|(holds, text)| holds.then_some(text)).collect()
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let driver = &self.driver;
        writeln!(f, "Driver: {}", plain(&driver.path))?;
        row(f, "CUDA version", &driver.version)?;
        row(f, "connections", driver.connections)?;
        row(f, "lazy loading", yes_or_no(driver.lazy_loading))?;
        driver.consequences.iter().try_for_each(|text| writeln!(f, "{}", wrap("  - ", text)))?;
        self.devices.iter().try_for_each(|gpu| write!(f, "\n{gpu}"))
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "GPU {}: {}", self.ordinal, plain(&self.name))?;
        row(f, "compute capability", &self.capability)?;
        row(f, "memory", size(self.memory_bytes as f64))?;
        row(f, "multiprocessors", self.multiprocessors)?;
        row(f, "copy engines", self.copy_engines)?;
        row(f, "concurrent managed access", yes_or_no(self.concurrent_managed_access))?;
        row(f, "host atomics", yes_or_no(self.host_atomics))?;
        row(f, "host registration", yes_or_no(self.host_registration))?;
        row(f, "stream-ordered pools", yes_or_no(self.memory_pools))?;
        let state = if self.primary_active { "active" } else { "not active in this process" };
        row(f, "primary context", format_args!("{state}, flags {:#x}", self.primary_flags))?;
        if let Some(measured) = &self.measured {
            write!(f, "{measured}")?;
        }
        self.consequences.iter().try_for_each(|text| writeln!(f, "{}", wrap("  - ", text)))
    }
}

pub fn row(f: &mut fmt::Formatter<'_>, name: &str, value: impl fmt::Display) -> fmt::Result {
    writeln!(f, "  {name:<27}{value}")
}

fn yes_or_no(fact: bool) -> &'static str {
    if fact { "yes" } else { "no" }
}
