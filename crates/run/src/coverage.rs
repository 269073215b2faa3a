//! What was checked, and what could not be seen. A run without findings says no more than this.

use curail_analysis::text::count;
use curail_analysis::watch::Counter::{self, *};
use curail_analysis::watch::MOST_FINDINGS;
use serde::Serialize;

use crate::process::Process;

#[derive(Serialize)]
pub struct Coverage {
    pub checked: Checked,
    /// Each completes "Not seen:".
    pub blind_spots: Vec<String>,
}

#[derive(Serialize)]
pub struct Checked {
    pub processes: usize,
    pub driver_calls: u64,
    pub streams: u64,
    pub copies_and_fills: u64,
    pub launches_by_code: u64,
    pub launches_by_pointers: u64,
    pub graph_launches: u64,
    pub uses_of_host_memory: u64,
}

impl Coverage {
    pub fn of(processes: &[Process], doubtful: usize) -> Self {
        let sum = |counter: Counter| processes.iter().map(|process| process.count(counter)).sum();
        let some = |counter, noun: &str, rest: &str| {
            let number: u64 = sum(counter);
            (number > 0).then(|| format!("{} {rest}", count(number as usize, noun)))
        };
        let always = (sum(LaunchesByCode) + sum(LaunchesByPointers) > 0)
            .then(|| "what kernels reach through pointers in memory, textures or their data, and races within a kernel".into());
        let blind_spots = [
            (sum(GaveUp) > 0).then(|| "the rest of a process in which the interposer failed, or whose findings could not be written".into()),
            always,
            some(LaunchesByPointers, "kernel", "ran without PTX, so only the first byte behind each pointer was checked"),
            some(LaunchesUnseen, "kernel", "had unknown parameters, which a driver before CUDA 12.4 gives only through PTX"),
            some(Signalling, "kernel", "may have set a flag for the CPU, and so counted as waited for"),
            some(GraphsUnseen, "graph", "ran with nodes whose memory is not known"),
            some(Gated, "operation", "came behind a wait for a flag, a semaphore or another process"),
            some(Unguarded, "use", "of host memory could not be guarded against the CPU"),
            some(ManagedUnseen, "managed allocation", "could not be guarded against the CPU"),
            some(NewerFunctions, "function", "came in a version after CUDA 13.0, so a wait may have been missed and a finding be wrong"),
            some(FindingsDropped, "finding", &format!("came after a process's first {MOST_FINDINGS} distinct ones")),
            (doubtful > 0).then(|| format!("{} had a pointer whose first byte may not be touched; --json lists them", count(doubtful, "unordered pair"))),
        ];
        let checked = Checked {
            processes: processes.len(),
            driver_calls: sum(Calls),
            streams: sum(Streams),
            copies_and_fills: sum(CopiesAndFills),
            launches_by_code: sum(LaunchesByCode),
            launches_by_pointers: sum(LaunchesByPointers),
            graph_launches: sum(GraphLaunches),
            uses_of_host_memory: sum(Guarded),
        };
        Self { checked, blind_spots: blind_spots.into_iter().flatten().collect() }
    }
}

impl Checked {
    /// Completes "Checked:".
    pub fn sentence(&self) -> String {
        let parts = [
            (self.launches_by_code + self.launches_by_pointers, "kernel", "kernels"),
            (self.copies_and_fills, "copy or fill", "copies and fills"),
            (self.graph_launches, "graph launch", "graph launches"),
            (self.streams, "stream", "streams"),
            (self.driver_calls, "driver call", "driver calls"),
            (if self.processes > 1 { self.processes as u64 } else { 0 }, "process", "processes"),
        ];
        let parts = parts.iter().filter(|part| part.0 > 0).map(|&(number, one, many)| {
            format!("{number} {}", if number == 1 { one } else { many })
        });
        parts.collect::<Vec<_>>().join(", ")
    }
}
