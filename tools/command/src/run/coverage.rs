//! What was checked, and what could not be seen. A run without findings says no more than this.

use crate::text::count;
use curail_protocol::Counter::{self, *};
use curail_protocol::MOST_FINDINGS;
use serde::Serialize;

use crate::run::process::Process;

#[derive(Serialize)]
pub struct Coverage {
    pub checked: Checked,
    /// Why the run may have findings that the report lacks. Each completes "the check is incomplete, as".
    pub incomplete: Vec<String>,
    /// Each completes "Not seen:".
    pub blind_spots: Vec<String>,
}

/// What has gone wrong between the program and the command.
pub struct Losses {
    pub records: u64,
    /// Whether a process was not allowed to write to the log.
    pub is_log_closed: bool,
    /// Whether a process that uses CUDA has outlived the program.
    pub has_cuda_survivor: bool,
    /// How many processes have outlived it.
    pub survivors: usize,
    pub is_folder_gone: bool,
}

#[derive(Serialize)]
pub struct Checked {
    pub processes: usize,
    pub driver_calls: u64,
    pub streams: u64,
    pub copies_and_fills: u64,
    pub launches_recorded: u64,
    pub launches_by_code: u64,
    pub launches_by_pointers: u64,
    pub launches_by_order: u64,
    pub graph_launches: u64,
    pub uses_of_host_memory: u64,
}

impl Coverage {
    pub fn of(processes: &[Process], losses: &Losses) -> Self {
        let sum = |counter: Counter| processes.iter().map(|process| process.count(counter)).sum();
        let some = |counter, noun: &str, rest: &str| {
            let number: u64 = sum(counter);
            (number > 0).then(|| format!("{} {rest}", count(number as usize, noun)))
        };
        let estimated: u64 = sum(LaunchesByCode) + sum(LaunchesByPointers);
        let blind_spots = [
            (estimated + sum(LaunchesRecorded) > 0).then(|| "races within a kernel".into()),
            (estimated > 0).then(|| {
                let kernels = count(estimated as usize, "kernel");
                format!("{kernels} ran unrecorded, so memory that was reached through pointers in memory, or at offsets read from memory, was mostly not checked")
            }),
            (sum(GaveWayToProfiler) > 0).then(|| {
                "the exact bytes of kernels after the program started a profiler, because CUPTI cannot run beside the Sanitizer library".into()
            }),
            (losses.survivors > 0).then(|| {
                format!(
                    "the later work of {} that the program has left running",
                    count(losses.survivors, "child program")
                )
            }),
            some(
                LaunchesByPointers,
                "kernel",
                "ran without PTX, so only the first byte behind each pointer was checked",
            ),
            some(
                ProbesGivenUp,
                "kernel",
                "could not be probed for writes, because the GPU stayed busy for too long or another thread was using the stream",
            ),
            some(
                LaunchesUnseen,
                "kernel",
                "had unknown parameters, which a driver before CUDA 12.4 gives only through PTX",
            ),
            some(
                Signalling,
                "kernel",
                "may have set a flag for the CPU, and so counted as waited for",
            ),
            some(TensorStoresUnseen, "kernel", "may have stored through a tensor map to bytes that are not known"),
            some(GraphsUnseen, "graph", "ran with nodes whose memory is not known"),
            some(
                Gated,
                "operation",
                "came behind a wait for a flag, a semaphore or another process",
            ),
            some(
                OrderedByFlag,
                "conflict",
                "counted as ordered, because a kernel read a flag that another stream or the CPU may have set",
            ),
            some(
                PartlyGuarded,
                "use",
                "of host memory did not fill whole pages, so only some accesses by the CPU were checked",
            ),
            some(Unguarded, "use", "of host memory could not be checked against the CPU"),
            some(
                ManagedUnguarded,
                "use",
                "of managed memory could not be guarded against the CPU, which takes a processor with protection keys",
            ),
            some(
                OverBudget,
                "use",
                "of host memory went unchecked against the CPU, because guarding all would have slowed the program too much",
            ),
            some(
                AttachmentsUnguarded,
                "time",
                "only the managed allocations that were used last were guarded, because guarding all would have slowed the program too much",
            ),
            some(ManagedUnseen, "managed allocation", "could not be guarded as on a Jetson"),
            some(
                NewerFunctions,
                "function",
                "came in a version after CUDA 13.0, so a wait may have been missed and a finding be wrong",
            ),
        ];
        let checked = Checked {
            processes: processes.len(),
            driver_calls: sum(Calls),
            streams: sum(Streams),
            copies_and_fills: sum(CopiesAndFills),
            launches_recorded: sum(LaunchesRecorded),
            launches_by_code: sum(LaunchesByCode),
            launches_by_pointers: sum(LaunchesByPointers),
            launches_by_order: sum(LaunchesUnseen),
            graph_launches: sum(GraphLaunches),
            uses_of_host_memory: sum(Guarded) + sum(PartlyGuarded),
        };
        let incomplete = [
            (checked.processes == 0).then(|| "no CUDA call was seen".into()),
            (checked.processes > 0 && !checked.has_work()).then(|| "no kernel, copy, fill or graph was seen".into()),
            (sum(GaveUp) > 0).then(|| "the interposer failed, and stopped watching a process".into()),
            (losses.records > 0).then(|| format!("{} could not be saved", count(losses.records as usize, "record"))),
            some(FindingsDropped, "finding", &format!("came after a process's first {MOST_FINDINGS} distinct ones")),
            (sum(Backlog) + sum(IsGuarding) > 0 && !losses.has_cuda_survivor).then(|| "a process ended abruptly before its last operations had been checked".into()),
            losses.is_log_closed.then(|| "a sandbox kept a process from saving its findings".into()),
            losses.has_cuda_survivor.then(|| "a process that uses CUDA is still running".into()),
            losses.is_folder_gone.then(|| "the command's temporary folder was removed, so later processes were not watched".into()),
        ];
        let incomplete = incomplete.into_iter().flatten().collect();
        Self { checked, incomplete, blind_spots: blind_spots.into_iter().flatten().collect() }
    }
}

impl Checked {
    fn launches(&self) -> u64 {
        self.launches_recorded
            + self.launches_by_code
            + self.launches_by_pointers
            + self.launches_by_order
    }

    pub fn has_work(&self) -> bool {
        self.launches() + self.copies_and_fills + self.graph_launches > 0
    }

    /// Completes "Checked:".
    pub fn sentence(&self) -> String {
        let parts = [
            (self.launches(), "kernel", "kernels"),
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
