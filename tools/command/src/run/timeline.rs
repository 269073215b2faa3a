//! Makes one trace of the timelines of all the processes.

use std::collections::HashMap;
use std::sync::Arc;

use curail_analysis::trace::format::{ContextFacts, StreamFacts};
use curail_analysis::trace::{
    CallRecord, MemoryUse, OperationName, OperationRecord, Records, TimedOperation, TracedAccess,
    WaitRecord,
};
use curail_order::{Access, OpId};
use curail_protocol::{Counter, Message, StepKind, TimedAccess, TimedWork};

use crate::explain::{LARGE_COPY, REPEATS};
use crate::run::finding::Describer;
use crate::run::pinned_rate;
use crate::run::process::Process;
use crate::run::symbols::{Place, Symbols, demangled};

/// The trace file's bytes.
pub fn merge(processes: &[Process], symbols: &mut Symbols) -> Vec<u8> {
    let starts =
        processes.iter().flat_map(|process| &process.timeline).filter_map(
            |message| match message {
                Message::Operation(TimedWork { call: time, .. }) | Message::Call { time, .. } => {
                    Some(time.start)
                }
                _ => None,
            },
        );
    let facts = processes.iter().map(|process| &process.facts).max_by_key(|facts| facts.driver);
    let mut records =
        Records::<Place>::new(starts.min().unwrap_or(0), facts.cloned().unwrap_or_default());
    let (mut ids, mut names, mut places) = (HashMap::new(), HashMap::new(), HashMap::new());
    for (index, process) in processes.iter().enumerate() {
        records.run.dropped +=
            process.count(Counter::RecordsDropped) + process.count(Counter::Untimed);
        let mut unfinished = process.count(Counter::TimingsBegun);
        // Each process has numbered its contexts, streams and threads by itself.
        let mut id = |own: u64| {
            let next = ids.len() as u64 + 1;
            *ids.entry((index, own)).or_insert(next)
        };
        let whose = if processes.len() > 1 {
            format!(" of {} ({})", process.command, process.id)
        } else {
            String::new()
        };
        for message in &process.timeline {
            let mut op = |(stream, seq)| OpId { stream: id(stream), seq };
            match message {
                Message::Device(device) => {
                    _ = records.devices.insert(device.ordinal, device.clone())
                }
                Message::Context(context) => {
                    let (id, label) = (id(context.id), context.label.clone() + &whose);
                    records.contexts.insert(id, ContextFacts { id, label, ..context.clone() });
                }
                Message::Stream(stream) => {
                    let (context, id) = (id(stream.context), id(stream.id));
                    records.streams.insert(id, StreamFacts { id, context, ..stream.clone() });
                }
                &Message::Wait { waiter, awaited } => records.waits.push(WaitRecord {
                    waiter: op(waiter),
                    awaited: op(awaited),
                    conflict: None,
                }),
                Message::Operation(work) => {
                    unfinished = unfinished.saturating_sub(1);
                    let subject = work.kernel.as_ref().map(|name| {
                        names.entry(name).or_insert_with(|| demangled(name)).as_str().into()
                    });
                    let op = op(work.id);
                    let mut traced = |it: &TimedAccess| {
                        let place =
                            || Describer { process, symbols }.place(it.made).to_string().into();
                        TracedAccess {
                            memory: (index as u64) << 48 | it.memory,
                            label: Arc::clone(places.entry((index, it.made)).or_insert_with(place)),
                            range: it.range.clone(),
                            access: if it.writes { Access::Write } else { Access::Read },
                        }
                    };
                    let accesses = work.accesses.iter().map(&mut traced).collect();
                    let operation = OperationRecord {
                        id: op,
                        title: OperationName { category: category(work.kind), subject },
                        thread: id(work.thread),
                        submitted: work.call.start,
                        enqueued: work.call.end,
                        bytes: work.bytes,
                        grid: work.grid,
                        memory: MemoryUse {
                            accesses,
                            is_partial: work.is_partial,
                            is_pageable: work.is_pageable,
                        },
                    };
                    records.operations.push(TimedOperation {
                        operation,
                        start: work.run.start,
                        end: work.run.end,
                    });
                }
                Message::Call { category, function, site, thread, time } => {
                    records.calls.push(CallRecord {
                        category: category.name(),
                        name: function.clone().into(),
                        site: Some(Describer { process, symbols }.place(*site)),
                        thread: id(*thread),
                        start: time.start,
                        end: time.end,
                    })
                }
                Message::Process { .. } | Message::Site(..) | Message::Finding(_) => {}
            }
        }
        records.run.unfinished += unfinished;
    }
    // A full log may have lost the records of a stream or a context, and kept some of its work.
    let Records { contexts, streams, operations, .. } = &mut records;
    streams.retain(|_, stream| contexts.contains_key(&stream.context));
    operations.retain(|timed| streams.contains_key(&timed.operation.id.stream));
    add_pinned_rates(&mut records);
    let mut file = Vec::new();
    records.write(&mut file).expect("memory takes any write");
    file
}

/// Measures the devices that have copied pageable memory again and again.
fn add_pinned_rates(records: &mut Records<Place>) {
    let Records { run, devices, contexts, streams, operations, .. } = records;
    for device in devices.values_mut().filter(|_| !run.simulated) {
        let is_here = |work: &OperationRecord| {
            contexts[&streams[&work.id.stream].context].device == device.ordinal
        };
        let is_large_copy = |work: &OperationRecord| {
            matches!(work.title.category, "upload" | "download") && work.bytes as u64 >= LARGE_COPY
        };
        let copies = operations
            .iter()
            .map(|timed| &timed.operation)
            .filter(|it| is_large_copy(it) && is_here(it));
        if copies.filter(|copy| copy.memory.is_pageable).count() >= REPEATS {
            device.pinned_rate = pinned_rate::measure(device.ordinal);
        }
    }
}

fn category(kind: StepKind) -> &'static str {
    match kind {
        StepKind::Kernel => "kernel",
        StepKind::Upload | StepKind::StagedUpload => "upload",
        StepKind::Download => "download",
        StepKind::Copy => "copy",
        StepKind::Fill => "fill",
        StepKind::Graph => "graph",
        StepKind::Prefetch => "prefetch",
        _ => "host-function",
    }
}
