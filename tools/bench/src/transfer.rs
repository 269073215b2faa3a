//! Uploads and downloads at every size, until done.

use std::process::Command;

use anyhow::{Result, ensure};
use curail::{Stream, Wait};

use crate::report::{Goal, Report, SweepRow};
use crate::rig::*;

#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Up,
    Down,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Mover {
    Curail,
    Driver,
    Pinned,
}

/// The median seconds of `runs` transfers in a row, the last of which is verified.
pub fn measure(
    rig: &mut Rig,
    stream: &Stream,
    mover: Mover,
    way: Way,
    size: usize,
    runs: usize,
) -> Result<f64> {
    let [pinned_source, pinned_target] =
        if mover == Mover::Pinned { rig.pinned()? } else { Default::default() };
    let (driver, raw) = (rig.driver, rig.raw_streams[0]);
    let buffer = rig.device.slice(..size)?;
    // A stale result must not pass for a right one.
    let stale = rig.rotate(size);
    stream.upload(&buffer, &rig.source[stale.clone()])?;
    stream.fill(&buffer.slice(..size / 2)?, (stale.start >> 12) as u8 ^ mover as u8)?;
    stream.synchronize(Wait::FOREVER)?;

    let mut last = 0..0;
    let seconds = median_of(runs, || {
        last = rig.rotate(size);
        let (source, target) = match mover {
            Mover::Pinned => (&pinned_source[last.clone()], &mut pinned_target[last.clone()]),
            _ => (&rig.source[last.clone()], &mut rig.target[last.clone()]),
        };
        time(|| {
            match (mover, way) {
                (Mover::Curail, Way::Up) => {
                    return Ok(stream
                        .upload(&buffer, source)
                        .and_then(|()| stream.synchronize(Wait::FOREVER))?);
                }
                (Mover::Curail, Way::Down) => return Ok(stream.download(target, &buffer)?),
                (_, Way::Up) => cu!(
                    driver,
                    cuMemcpyHtoDAsync_v2(buffer.as_raw(), source.as_ptr().cast(), size, raw)
                ),
                (_, Way::Down) => cu!(
                    driver,
                    cuMemcpyDtoHAsync_v2(target.as_mut_ptr().cast(), buffer.as_raw(), size, raw)
                ),
            }
            cu!(driver, cuStreamSynchronize(raw));
            Ok(())
        })
    })?;
    let on_host = match (way, mover) {
        (Way::Up, _) => &rig.source[last],
        (Way::Down, Mover::Pinned) => &pinned_target[last],
        (Way::Down, _) => &rig.target[last],
    };
    ensure!(
        rig.read_back(buffer.as_raw(), size)? == on_host,
        "a transfer of {size} bytes went wrong"
    );
    Ok(seconds)
}

pub fn sweep(rig: &mut Rig, report: &mut Report) -> Result<()> {
    let stream = rig.stream()?;
    let movers = [Mover::Curail, Mover::Driver, Mover::Pinned];
    // A stream's first few MiB of small uploads are slow. The baselines share one, and would get past them
    // sooner.
    for mover in movers {
        measure(rig, &stream, mover, Way::Up, 16 << 10, 2048)?;
    }
    for size in (6..=30)
        .filter(|&bits| bits % 2 == 0 || (14..=25).contains(&bits))
        .map(|bits| 1usize << bits)
    {
        let (rounds, runs) =
            if size <= 32 * MIB { (5, (64 * MIB / size).clamp(7, 41)) } else { (1, 7) };
        let mut rates = |way| -> Result<[f64; 3]> {
            let seconds =
                in_turns(rounds, |which| measure(rig, &stream, movers[which], way, size, runs))?;
            Ok(seconds.map(|seconds| gb_per_second(size, seconds)))
        };
        let (up, down) = (rates(Way::Up)?, rates(Way::Down)?);
        let [curail, driver, pinned] = [0, 1, 2].map(|which| [up[which], down[which]]);
        if size == 8 * MIB {
            report.ratio("upload_8m_vs_driver", curail[0] / driver[0], Goal::AtLeast(3.0));
            report.ratio("download_8m_vs_driver", curail[1] / driver[1], Goal::AtLeast(2.0));
        } else if size == GIB {
            report.ratio("upload_1g_vs_pinned", curail[0] / pinned[0], Goal::AtLeast(0.9));
            report.ratio("download_1g_vs_pinned", curail[1] / pinned[1], Goal::AtLeast(0.85));
        }
        report.sweep.push(SweepRow { size, curail, driver, pinned });
    }
    let ratios =
        report.sweep.iter().flat_map(|row| [0, 1].map(|way| row.curail[way] / row.driver[way]));
    report.ratio("worst_size_vs_driver", ratios.fold(f64::INFINITY, f64::min), Goal::AtLeast(0.9));
    Ok(())
}

pub fn against_torch(rig: &mut Rig, report: &mut Report) -> Result<()> {
    let script = include_str!("../torch_upload.py");
    let mut best = f64::INFINITY;
    for (path, seconds) in named_seconds(Command::new("python3").args(["-c", script]))? {
        best = best.min(seconds);
        report.figure(format!("torch_{path}_gb_s"), gb_per_second(GIB, seconds));
    }
    let stream = rig.stream()?;
    let ours = measure(rig, &stream, Mover::Curail, Way::Up, GIB, 7)?;
    report.ratio("upload_1g_vs_torch", best / ours, Goal::AtLeast(2.0));
    Ok(())
}
