//! `curail explain`: why the streams in a trace did not overlap.

use std::path::{Path, PathBuf};

use super::profiler::nsight;
use super::{ProfilerTrace, explain, explain_profile};

use crate::explain::trace_text::{self, TraceText, damaged};

#[derive(clap::Args)]
pub struct ExplainOptions {
    /// A trace of curail's or of PyTorch's profiler, or an SQLite export of Nsight Systems. It may be gzipped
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

pub fn run(options: &ExplainOptions) -> Result<(), String> {
    let window = options.from.unwrap_or(0.0) * 1e3..options.to.unwrap_or(f64::INFINITY) * 1e3;
    if window.is_empty() {
        return Err("--from must be less than --to".into());
    }
    let window = options.from.or(options.to).map(|_| window);
    let draws = options.svg.is_some();
    let explained = trace_text::read(&options.trace).and_then(|text| match text {
        TraceText::Ours(json) => {
            let file = serde_json::from_str(&json).map_err(|error| damaged(&error))?;
            explain(file, window, draws).map_err(|why| damaged(&why))
        }
        TraceText::Other(json) => {
            let file = ProfilerTrace::parse(&json).map_err(|error| damaged(&error))?;
            file.is_genuine().then_some(()).ok_or(trace_text::FOREIGN)?;
            explain_profile(&file, window, draws).map_err(|why| damaged(&why))
        }
        TraceText::Database(bytes) => {
            let file =
                nsight::read(bytes).map_err(|error| damaged(&error))?.ok_or(trace_text::FOREIGN)?;
            explain_profile(&file, window, draws).map_err(|why| damaged(&why))
        }
    });
    let (report, picture) =
        explained.map_err(|why| format!("cannot read {}: {why}", options.trace.display()))?;

    if let Some((path, picture)) = options.svg.as_ref().zip(picture) {
        save(path, &picture, &options.trace)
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
