//! The explanation of a trace, as data and as text.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;

use super::findings::{Finding, findings};
use super::host::Host;
use super::load::Load;
use super::model::{Engine, Trace, WorkKind};
use super::spans::Cover;
use crate::text::{count, duration, percent, wrap};

/// Operations shorter than this many microseconds are slowed noticeably by being timed.
const SHORT_OPERATION: f64 = 20.0;

/// The explanation of a trace. It prints as text, and serialises as data.
#[derive(Serialize)]
pub struct Report {
    pub(super) notes: Vec<String>,
    pub(super) devices: Vec<DeviceReport>,
}

#[derive(Serialize)]
pub struct DeviceReport {
    pub ordinal: u32,
    pub name: String,
    operations: usize,
    streams: usize,
    run_us: f64,
    /// When any engine was.
    busy_us: f64,
    /// The sum of the kernels' times.
    kernel_us: f64,
    upload_busy_us: f64,
    compute_busy_us: f64,
    download_busy_us: f64,
    pub overlap: f64,
    pub best_speed_up: f64,
    pub verdict: String,
    findings: Vec<Finding>,
    notes: Vec<String>,
}

impl Report {
    /// Whether any device had several streams, or lost time for a reason.
    pub fn has_news(&self) -> bool {
        self.devices.iter().any(|device| device.streams > 1 || !device.findings.is_empty())
    }

    pub(super) fn new(trace: &Trace, loads: &[Load]) -> Self {
        let host = Host::new(trace);
        let mut passed = vec![false; trace.operations.len()];
        let devices =
            loads.iter().map(|load| DeviceReport::new(load, findings(load, &host, &mut passed)));
        Self { notes: run_notes(trace), devices: devices.collect() }
    }
}

impl DeviceReport {
    fn new(load: &Load, findings: Vec<Finding>) -> Self {
        let bottleneck = load.bottleneck.describe(load.trace);
        let verdict = match findings.first() {
            Some(finding) => format!("{}.", finding.title),
            None if load.has_real_overlap() => {
                format!("Well overlapped: {bottleneck} sets the pace.")
            }
            None => format!("There is little to overlap: {bottleneck} sets the pace."),
        };
        let work = || load.each().filter(|(_, operation, _)| operation.engine().is_some());
        let kernels = work().filter(|(_, operation, _)| operation.kind == WorkKind::Kernel);
        Self {
            ordinal: load.device.ordinal,
            name: load.device.name.clone(),
            operations: load.operations.len(),
            streams: load.each().map(|(_, op, _)| op.stream).collect::<BTreeSet<_>>().len(),
            run_us: load.run.length(),
            busy_us: work().map(|(_, _, step)| step.running).collect::<Cover>().total(),
            kernel_us: kernels.map(|(_, _, step)| step.running.length()).sum(),
            upload_busy_us: load.busy(Engine::Upload).total(),
            compute_busy_us: load.busy(Engine::Compute).total(),
            download_busy_us: load.busy(Engine::Download).total(),
            overlap: load.overlap(),
            best_speed_up: load.best_speed_up(),
            verdict,
            findings,
            notes: device_notes(load),
        }
    }
}

fn run_notes(trace: &Trace) -> Vec<String> {
    let run = &trace.run;
    let notes = [
        trace.operations.is_empty().then(|| match trace.is_profiled {
            true => "The trace holds no GPU work here. Profile with ProfilerActivity.CUDA.".into(),
            false => "The trace holds no finished GPU work here.".into(),
        }),
        (trace.is_profiled && !trace.operations.is_empty()).then(|| {
            "A profiler's trace does not show shared buffers, the legacy stream's waits, copy \
             engines or connections, and without cuda_sync records its waits are inferred. \
             `curail run --trace` shows more."
                .into()
        }),
        run.simulated.then(|| "This ran on the simulator: its times are a model's.".into()),
        run.launch_blocking.then(|| {
            "CUDA_LAUNCH_BLOCKING was set, so the host waited inside every launch. Unset it.".into()
        }),
        (run.dropped > 0).then(|| {
            format!(
                "The trace lacks {} that found no room or could not be timed; see \
                 CURAIL_TRACE_RECORDS.",
                count(run.dropped as usize, "record")
            )
        }),
        (run.unfinished > 0).then(|| {
            format!(
                "The trace lacks {} that had not finished when it was written.",
                count(run.unfinished as usize, "operation")
            )
        }),
    ];
    notes.into_iter().flatten().collect()
}

/// What the trace cannot show.
fn device_notes(load: &Load) -> Vec<String> {
    let trace = load.trace;
    let opaque = load.each().filter(|(_, op, _)| op.kind == WorkKind::Opaque).count();
    let uses_primary = load.each().any(|(_, op, _)| trace.contexts[trace.context_of(op)].primary);
    let notes = [
        (load.device.primary_active && !uses_primary).then(|| {
            "The primary context was active too. Any work in it is not in the trace, and took \
             turns with this."
                .into()
        }),
        (opaque > 0).then(|| {
            format!(
                "Scopes and graphs ({opaque} here) count as compute from end to end. Whether \
                 their kernels really ran beside others is unknown."
            )
        }),
        (!trace.is_profiled && load.serial < SHORT_OPERATION * load.operations.len() as f64).then(
            || "The operations are so short that timing them slowed the run noticeably.".into(),
        ),
    ];
    notes.into_iter().flatten().collect()
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.devices.iter().try_for_each(|device| writeln!(f, "{device}"))?;
        self.notes.iter().try_for_each(|note| writeln!(f, "{}", wrap("Note: ", note)))
    }
}

impl fmt::Display for DeviceReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ordinal, name, run_us, overlap, best_speed_up, .. } = self;
        let (operations, streams) =
            (count(self.operations, "operation"), count(self.streams, "stream"));
        writeln!(f, "GPU {ordinal}, {name}: {operations} on {streams} in {}", duration(*run_us))?;
        let busy = [self.upload_busy_us, self.compute_busy_us, self.download_busy_us];
        for (engine, busy) in Engine::ALL.into_iter().zip(busy) {
            let (name, share) = (engine.name(), percent(busy, *run_us));
            writeln!(f, "  {name:<9} busy {share:>4}  {:>8}", duration(busy))?;
        }
        let share = percent(self.busy_us, *run_us);
        writeln!(f, "  {:<9} busy {share:>4}  {:>8}", "any", duration(self.busy_us))?;
        writeln!(f, "  overlap achieved: {overlap:.2}x the speed of one operation at a time")?;
        writeln!(f, "  perfect overlap:  at most {best_speed_up:.2}x faster than this run")?;
        if self.findings.is_empty() {
            writeln!(f, "\n{}", wrap("", &self.verdict))?;
        }
        for (rank, finding) in (1..).zip(&self.findings) {
            let Finding { code, title, lost_us, evidence, remedy } = finding;
            let (lost, share) = (duration(*lost_us), percent(*lost_us, *run_us));
            writeln!(f, "\n{rank}. {title} [{code}]: {lost} lost, {share} of the run")?;
            writeln!(f, "{}\n{}", wrap("   Evidence: ", evidence), wrap("   Remedy:   ", remedy))?;
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "\n{}", wrap("Note: ", note)))
    }
}
