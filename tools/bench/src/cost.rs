//! What the speed costs.

use std::time::Duration;

use anyhow::Result;
use curail::{MemoryKind, UploadMethod, Wait};

use crate::report::Report;
use crate::rig::*;
use crate::transfer::{self, Mover, Way};

pub fn measure(rig: &mut Rig, report: &mut Report) -> Result<()> {
    const RUNS: usize = 8;
    let stream = rig.stream()?;
    let default = curail::transfer_threads()?;
    for (name, way) in [("upload", Way::Up), ("download", Way::Down)] {
        for threads in [0, 1, 2, 4, default] {
            curail::set_transfer_threads(threads)?;
            let seconds = transfer::measure(rig, &stream, Mover::Curail, way, GIB / 2, 3)?;
            report
                .figure(format!("{name}_{threads}_threads_gb_s"), gb_per_second(GIB / 2, seconds));
        }

        let mut run = |size| -> Result<()> {
            let (range, buffer) = (rig.rotate(size), rig.device.slice(..size)?);
            match way {
                Way::Up => stream.upload(&buffer, &rig.source[range])?,
                Way::Down => stream.download(&mut rig.target[range], &buffer)?,
            }
            Ok(stream.synchronize(Wait::FOREVER)?)
        };
        let before = cpu_seconds();
        (0..RUNS).try_for_each(|_| run(GIB))?;
        report.figure(
            format!("{name}_cpu_s_per_gb"),
            (cpu_seconds() - before) / (RUNS * GIB) as f64 * 1e9,
        );

        // The sweep's transfers follow each other, and so find the threads awake.
        let after_a_pause = median_of(31, || {
            std::thread::sleep(Duration::from_millis(5));
            time(|| run(8 * MIB))
        })?;
        report.figure(format!("{name}_8m_after_pause_gb_s"), gb_per_second(8 * MIB, after_a_pause));
    }
    for (name, method) in [("streaming", UploadMethod::Streaming), ("cached", UploadMethod::Cached)]
    {
        curail::set_upload_method(Some(method))?;
        let seconds = transfer::measure(rig, &stream, Mover::Curail, Way::Up, GIB, 5)?;
        report.figure(format!("upload_1g_{name}_gb_s"), gb_per_second(GIB, seconds));
    }
    curail::set_upload_method(None)?;
    let pool = rig.context.pool_stats(MemoryKind::Pinned)?;
    let held = rig.context.staging_stats()?.held + pool.in_use + pool.pending + pool.cached;
    report.figure("pinned_held_mib", held as f64 / MIB as f64);
    Ok(())
}
