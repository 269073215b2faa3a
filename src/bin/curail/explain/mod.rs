//! `curail explain`: why the streams in a trace did not overlap.

mod blame;
mod cause;
mod findings;
mod host;
mod load;
mod read;
mod report;
mod schedule;
mod spans;
mod svg;
mod trace;

use std::path::{Path, PathBuf};

use load::Load;
use report::Report;

#[derive(clap::Args)]
pub struct Options {
    /// A trace, as written under CURAIL_TRACE=file.json
    trace: PathBuf,
    /// Also draw the timeline into this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Leave out work that began before this time on the trace's axis
    #[arg(long, value_name = "MS")]
    from: Option<f64>,
    /// Leave out work that began after this time
    #[arg(long, value_name = "MS")]
    to: Option<f64>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<(), String> {
    let window = options.from.unwrap_or(0.0) * 1e3..options.to.unwrap_or(f64::INFINITY) * 1e3;
    if window.is_empty() {
        return Err("--from must be less than --to".into());
    }
    let trace = read::read(&options.trace, window)
        .map_err(|why| format!("cannot read {}: {why}", options.trace.display()))?;

    let steps = schedule::schedule(&trace);
    let mut by_device = vec![Vec::new(); trace.devices.len()];
    for (index, operation) in trace.operations.iter().enumerate() {
        by_device[trace.device_of(operation)].push(index);
    }
    by_device.retain(|operations| !operations.is_empty());
    let loads: Vec<_> =
        by_device.into_iter().map(|operations| Load::new(&trace, &steps, operations)).collect();
    let report = Report::new(&trace, &loads);

    if let Some(path) = &options.svg {
        save(path, &svg::draw(&trace, &loads, &report), &options.trace)
            .map_err(|why| format!("cannot write {}: {why}", path.display()))?;
    }
    crate::print(&report, options.json)
}

fn save(path: &Path, picture: &str, trace: &Path) -> std::io::Result<()> {
    if path.canonicalize().is_ok_and(|path| trace.canonicalize().is_ok_and(|trace| trace == path)) {
        return Err(std::io::Error::other("it is the trace itself; name another file"));
    }
    std::fs::write(path, picture)
}
