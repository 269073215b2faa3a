//! What one watched process has left in the folder.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use curail_analysis::trace::format::RunFacts;
use curail_analysis::watch::*;

#[derive(Default)]
pub struct Process {
    pub id: u32,
    pub command: String,
    pub facts: RunFacts,
    pub sites: HashMap<SiteId, Vec<StackFrame>>,
    /// Each with how often it has happened.
    pub findings: Vec<(Observed, u64)>,
    pub timeline: Vec<Message>,
    counters: Vec<u64>,
}

/// The processes that have used the driver, in the order in which they began to.
pub fn read_all(folder: &Path) -> io::Result<Vec<Process>> {
    let mut paths =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == MESSAGES_EXTENSION));
    paths.sort();
    paths.iter().map(|path| Process::read(path)).collect()
}

impl Process {
    pub fn count(&self, counter: Counter) -> u64 {
        self.counter(counter as usize)
    }

    pub fn has_whole_timeline(&self) -> bool {
        self.count(Counter::RecordsDropped) == 0
    }

    fn counter(&self, index: usize) -> u64 {
        self.counters.get(index).copied().unwrap_or(0)
    }

    fn read(path: &Path) -> io::Result<Self> {
        let counters = fs::read(path.with_extension(COUNTERS_EXTENSION)).unwrap_or_default();
        let counters = counters.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect();
        let mut process = Self { counters, ..Self::default() };
        for line in BufReader::new(File::open(path)?).split(b'\n') {
            // A process that was killed may have written only a part of its last line.
            let Ok(message) = serde_json::from_slice(&line?) else { break };
            match message {
                Message::Process { id, command, facts } => {
                    (process.id, process.command, process.facts) = (id, command, facts)
                }
                Message::Site(id, frames) => _ = process.sites.insert(id, frames),
                Message::Finding(finding) => {
                    let repeats =
                        process.counter(Counter::FirstFinding as usize + process.findings.len());
                    process.findings.push((*finding, repeats));
                }
                other => process.timeline.push(other),
            }
        }
        process.findings.retain(|&(_, repeats)| repeats > 0);
        Ok(process)
    }
}
