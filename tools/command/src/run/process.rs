//! What one watched process has left in the log.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::Relaxed;

use curail_analysis::trace::format::RunFacts;
use curail_protocol::*;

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

/// The processes that have used the driver, in the order in which they began to. Also returns how many
/// records that may have been findings are lost.
pub fn read_all(log: Log) -> (Vec<Process>, u64) {
    let (mut processes, mut lost) = (BTreeMap::<u64, Process>::new(), log.lost());
    for section in [LogSection::Findings, LogSection::Timeline] {
        for record in log.records(section) {
            let Ok(message) = serde_json::from_slice(&record.text) else {
                lost += u64::from(section == LogSection::Findings);
                continue;
            };
            let mut counters = record.counters.iter().map(|counter| counter.load(Relaxed));
            let process = processes.entry(record.process).or_default();
            match message {
                Message::Process { id, command, facts } => {
                    (process.id, process.command, process.facts) = (id, command, facts);
                    process.counters = counters.collect();
                }
                Message::Site(id, frames) => _ = process.sites.insert(id, frames),
                Message::Finding(finding) => {
                    let repeats = counters.next().filter(|&repeats| repeats > 0);
                    process.findings.extend(repeats.map(|repeats| (*finding, repeats)));
                }
                other => process.timeline.push(other),
            }
        }
    }
    (processes.into_values().collect(), lost)
}

impl Process {
    pub fn count(&self, counter: Counter) -> u64 {
        self.counters.get(counter as usize).copied().unwrap_or(0)
    }

    pub fn has_whole_timeline(&self) -> bool {
        self.count(Counter::RecordsDropped) == 0
    }
}
