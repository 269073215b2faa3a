//! Tries a Sanitizer library on a small program of our own.
//!
//! On a GPU or a driver that the library does not support, it may make every later CUDA call fail. So the
//! user's program gets it only after the exact check has found a known race with it.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use curail::sys::{CU_STREAM_NON_BLOCKING, CUDA_SUCCESS, Driver};
use curail_protocol::{Counter, Settings};

use crate::run::folder::Folder;
use crate::run::{descriptors, process};

/// The trial is this same program under another name.
const NAME: &str = "curail-recording-trial";
const LONGEST_TRIAL: Duration = Duration::from_secs(30);
const POLLING_INTERVAL: Duration = Duration::from_millis(5);
/// Only a recording shows where this kernel writes, since it takes the address from memory.
const PTX: &str = ".version 6.3\n.target sm_75\n.address_size 64
    .global .u32 target;
    .global .u64 pointer = generic(target);
    .visible .entry write_through_pointer() {
        .reg .u64 address;
        ld.global.u64 address, [pointer];
        st.u32 [address], 1;
    }\0";

/// Whether kernels are recorded when the interposer is given `library`.
pub fn passes(library: &Path) -> Result<bool, String> {
    let folder = Folder::new(&Settings { sanitizer: Some(library.into()), ..Settings::default() })?;
    let mut trial = Command::new("/proc/self/exe");
    trial.arg0(NAME).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    folder.set_environment(&mut trial);
    let mut trial =
        trial.spawn().map_err(|why| format!("cannot try {}: {why}", library.display()))?;
    let start = Instant::now();
    while matches!(trial.try_wait(), Ok(None)) && start.elapsed() < LONGEST_TRIAL {
        std::thread::sleep(POLLING_INTERVAL);
    }
    _ = trial.kill();
    let has_ended_well = trial.wait().is_ok_and(|status| status.success());
    let (processes, _) = process::read_all(folder.log());
    let has_found_race =
        |it: &process::Process| it.count(Counter::LaunchesRecorded) == 2 && it.findings.len() == 1;
    Ok(has_ended_well && processes.iter().any(has_found_race))
}

/// If this process was started as a trial, this does that job and exits.
pub fn serve_if_trial() {
    if std::env::args_os().next().is_some_and(|name| name == NAME) {
        descriptors::close_inherited();
        std::process::exit(Driver::load().ok().and_then(race).is_none().into());
    }
}

/// Launches the kernel on two streams that nothing orders.
fn race(driver: Driver) -> Option<()> {
    let check = |result| (result == CUDA_SUCCESS).then_some(());
    let (mut context, mut module, mut kernel, mut stream) = Default::default();
    // SAFETY: the texts are C strings, the pointers are to live locals, and the kernel has no parameters.
    unsafe {
        check(driver.cuInit(0))?;
        check(driver.cuDevicePrimaryCtxRetain(&mut context, 0))?;
        check(driver.cuCtxSetCurrent(context))?;
        check(driver.cuModuleLoadData(&mut module, PTX.as_ptr().cast()))?;
        check(driver.cuModuleGetFunction(&mut kernel, module, c"write_through_pointer".as_ptr()))?;
        for _ in 0..2 {
            check(driver.cuStreamCreate(&mut stream, CU_STREAM_NON_BLOCKING))?;
            check(driver.cuLaunchKernel(
                kernel,
                1,
                1,
                1,
                1,
                1,
                1,
                0,
                stream,
                null_mut(),
                null_mut(),
            ))?;
        }
        check(driver.cuCtxSynchronize())
    }
}
