//! Allocating and releasing.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, ensure};
use curail::{Arg, Buffer, LaunchConfig, MemoryKind, Use, Wait};

use crate::report::{Goal, Report};
use crate::rig::*;

const KERNEL_TIME: Duration = Duration::from_millis(100);
const KINDS: [MemoryKind; 4] =
    [MemoryKind::Device, MemoryKind::Pinned, MemoryKind::WriteCombined, MemoryKind::Managed];

pub fn measure(rig: &mut Rig, report: &mut Report) -> Result<()> {
    const REPEATS: usize = 1000;
    let ours = median_of(21, || {
        let allocate = |_| {
            // SAFETY: nothing reads it. The driver does not promise zeroes either.
            drop(unsafe { Buffer::<u8>::uninit(&rig.context, MemoryKind::Pinned, 8 * MIB) }?);
            Ok(())
        };
        Ok(time(|| (0..REPEATS).try_for_each(allocate))? / REPEATS as f64)
    })?;
    let theirs = median_of(21, || {
        time(|| {
            let mut pointer = std::ptr::null_mut();
            cu!(rig.driver, cuMemHostAlloc(&mut pointer, 8 * MIB, 0));
            cu!(rig.driver, cuMemFreeHost(pointer));
            Ok(())
        })
    })?;
    report.figure("pinned_alloc_curail_us", ours * 1e6);
    report.figure("pinned_alloc_driver_us", theirs * 1e6);
    report.ratio("pinned_alloc_speedup", theirs / ours, Goal::AtLeast(1000.0));

    // With nothing allowed to stay cached, every release ends in one of the driver's frees.
    KINDS.into_iter().try_for_each(|kind| rig.context.set_pool_cap(kind, 0))?;
    let stall = median_of(5, || slowest_call_during_a_kernel(rig))?;
    report.ratio("release_stall", stall / KERNEL_TIME.as_secs_f64(), Goal::AtMost(0.01));
    Ok(())
}

/// Releases buffers of every kind, idle and in flight, while another thread launches.
fn slowest_call_during_a_kernel(rig: &mut Rig) -> Result<f64> {
    let context = &rig.context;
    context.trim()?;
    let (busy, other) = (rig.stream()?, rig.stream()?);
    let spin = rig.module.kernel("spin")?;
    let launch_spin = |stream: &curail::Stream, time: Duration| {
        let nanoseconds = time.as_nanos() as u64;
        // SAFETY: the kernel touches no memory.
        unsafe {
            stream.launch(&spin, LaunchConfig::new([1; 3], [1; 3]), &[Arg::value(&nanoseconds)])
        }
    };
    let one_of_each = || -> Result<Vec<Buffer>> {
        let mut buffers: Vec<Buffer> = KINDS
            .iter()
            .map(|&kind| Buffer::new(context, kind, 4 * MIB))
            .collect::<Result<_, _>>()?;
        let mut pageable = vec![1u8; 4 * MIB];
        // SAFETY: the hook owns the memory.
        buffers.push(unsafe {
            Buffer::register(context, pageable.as_mut_ptr(), 4 * MIB, move || drop(pageable))
        }?);
        Ok(buffers)
    };
    let (idle, in_flight) = (one_of_each()?, one_of_each()?);
    launch_spin(&other, Duration::ZERO)?;
    let uses: Vec<Use> = in_flight.iter().map(Use::write).collect();
    launch_spin(&busy, KERNEL_TIME)?;
    // SAFETY: the scope queues nothing.
    unsafe { busy.scope(&uses, |_| ()) }?;

    let stop = AtomicBool::new(false);
    let slowest = std::thread::scope(|threads| {
        let launcher = threads.spawn(|| -> Result<f64> {
            let mut slowest = 0f64;
            while !stop.load(Relaxed) {
                slowest = slowest.max(time(|| Ok(launch_spin(&other, Duration::ZERO)?))?);
                std::thread::sleep(Duration::from_micros(100));
            }
            Ok(slowest)
        });
        let mut slowest = 0f64;
        for buffer in idle.into_iter().chain(in_flight) {
            std::thread::sleep(KERNEL_TIME / 16);
            let start = std::time::Instant::now();
            drop(buffer);
            slowest = slowest.max(start.elapsed().as_secs_f64());
        }
        std::thread::sleep(KERNEL_TIME / 16);
        stop.store(true, Relaxed);
        launcher.join().expect("the thread does not panic").map(|launch| launch.max(slowest))
    })?;
    ensure!(slowest > 0.01 || !busy.query()?, "the kernel ended before the releases did");
    busy.synchronize(Wait::FOREVER)?;
    // Lets the releases that were in flight reach the pools, for the next run's trim.
    std::thread::sleep(KERNEL_TIME);
    Ok(slowest)
}
