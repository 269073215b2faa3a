//! Why the streams in a trace did not overlap. `docs/diagnostics.md` says how it decides.

mod blame;
mod cause;
mod command;
mod findings;
mod host;
mod link;
mod load;
mod model;
mod profiler;
mod report;
mod schedule;
mod spans;
mod svg;
mod trace_text;

use std::ops::Range;

pub use command::{ExplainOptions, run};
use load::Load;
use profiler::ProfilerTrace;
pub use report::Report;

use curail_analysis::trace::format::TraceFile;

/// Explains the work that began within `window`, in microseconds. With `draw`, it also gives a
/// picture of the timeline, as SVG.
///
/// # Errors
/// A phrase that says how the file is damaged.
pub fn explain(
    file: TraceFile,
    window: Range<f64>,
    draw: bool,
) -> Result<(Report, Option<String>), String> {
    link::link(file, window).map(|trace| analyse(&trace, draw))
}

/// The same for a trace of PyTorch's profiler, whose window counts from its first event.
///
/// # Errors
/// As for [`explain`].
fn explain_profile(
    file: &ProfilerTrace,
    window: Range<f64>,
    draw: bool,
) -> Result<(Report, Option<String>), String> {
    file.link(window).map(|trace| analyse(&trace, draw))
}

fn analyse(trace: &model::Trace, draw: bool) -> (Report, Option<String>) {
    let steps = schedule::schedule(trace);
    let mut by_device = vec![Vec::new(); trace.devices.len()];
    for (index, operation) in trace.operations.iter().enumerate() {
        by_device[trace.device_of(operation)].push(index);
    }
    by_device.retain(|operations| !operations.is_empty());
    let loads: Vec<_> =
        by_device.into_iter().map(|operations| Load::new(trace, &steps, operations)).collect();
    let report = Report::new(trace, &loads);
    let picture = draw.then(|| svg::draw(trace, &loads, &report));
    (report, picture)
}
