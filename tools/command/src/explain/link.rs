//! Checks everything in a trace file that the analysis relies on, and turns its ids into indices.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::rc::Rc;

use super::model::*;
use crate::text;
use curail_analysis::trace::format::{ContextFacts, Facts, StreamFacts, TraceFile};

/// The label of the stream on which curail zeroes new buffers. Stored traces may have the second.
const INTERNAL_STREAM: [&str; 2] = ["curail internal", "curail chores"];
/// Three years, in microseconds.
pub(super) const LATEST_TIME: f64 = 1e14;

/// Keeps the work that began within `window`.
pub(super) fn link(file: TraceFile, window: Range<f64>) -> Result<Trace, String> {
    let Facts { run, mut devices, contexts, streams, .. } = file.curail;
    let mut labels = Labels::default();
    devices.iter_mut().for_each(|device| device.name = text::label(&device.name));
    let device_ids = Ids::new("device", devices.iter().map(|device| device.ordinal.into()))?;
    let context_ids = Ids::new("context", contexts.iter().map(|context| context.id))?;
    let stream_ids = Ids::new("stream", streams.iter().map(|stream| stream.id))?;
    let is_partial = run.dropped > 0 || run.unfinished > 0;
    let mut trace = Trace { run, devices, is_partial, ..Trace::default() };
    for ContextFacts { label, device, primary, .. } in contexts {
        let device = device_ids.find(device.into())?;
        trace.contexts.push(TracedContext { label: labels.get(&label), device, primary });
    }
    for StreamFacts { label, context, kind, out_of_order, .. } in streams {
        let context = context_ids.find(context)?;
        trace.streams.push(TracedStream {
            label: labels.get(&label),
            context,
            kind,
            is_out_of_order: out_of_order,
        });
    }

    let mut numbered = Vec::new();
    for event in file.events.into_iter().filter(|event| event.ph == "X") {
        let start = time("ts", event.ts)?;
        let end = start + time("dur", event.dur)?;
        let row = required("tid", event.tid)?;
        let name = labels.get(&event.name);
        if let Some(kind) = call_kind(&event.cat) {
            let site = labels.get(&required("site", event.args.and_then(|args| args.site))?);
            trace.calls.push(HostCall {
                kind,
                name,
                site,
                thread: row,
                start,
                end,
                is_set_up: false,
            });
        } else if !window.contains(&start) {
            trace.is_partial = true;
        } else {
            let arguments = required("args", event.args)?;
            let grid = arguments.blocks.zip(arguments.capacity.filter(|&blocks| blocks > 0));
            let operation = TracedOperation {
                kind: operation_kind(&event.cat),
                name,
                stream: stream_ids.find(row)?,
                thread: required("thread", arguments.thread)?,
                submitted: time("submitted", arguments.submitted)?,
                enqueued: time("enqueued", arguments.enqueued)?,
                start,
                end,
                bytes: arguments.bytes.unwrap_or(0),
                grid: grid.map(|(blocks, capacity)| Grid { blocks, capacity }),
                waits: Vec::new(),
                needs: None,
                may_need_more: arguments.may_need_more,
                is_pageable: arguments.pageable,
                is_replayed: event.cat == "graph",
            };
            numbered.push((
                required("id", arguments.id)?,
                operation,
                (arguments.waits, arguments.needs),
            ));
        }
    }

    numbered.sort_by_key(|&(id, ..)| id);
    // The library zeroes new buffers, and a program's set-up is no part of its run.
    let is_internal = |operation: &TracedOperation| {
        INTERNAL_STREAM.contains(&&*trace.streams[operation.stream].label)
    };
    let set_up = numbered.iter().take_while(|(_, operation, _)| is_internal(operation)).count();
    numbered.drain(..set_up);
    let operation_ids = Ids::new("operation", numbered.iter().map(|&(id, ..)| id))?;
    for (_, mut operation, (waits, needs)) in numbered {
        let earlier = |id: u64| {
            operation_ids.indices.get(&id).copied().filter(|&it| it < trace.operations.len())
        };
        operation.needs = needs.map(|ids| ids.into_iter().filter_map(earlier).collect());
        // What was waited for may lie outside the window.
        operation.waits.extend(waits.into_iter().filter_map(|wait| {
            let conflict = wait.buffer.map(|buffer| labels.get(&buffer)).zip(wait.access);
            Some(TracedWait { operation: *operation_ids.indices.get(&wait.id)?, conflict })
        }));
        trace.operations.push(operation);
    }
    Ok(trace)
}

fn call_kind(category: &str) -> Option<CallKind> {
    match category {
        "wait" => Some(CallKind::Wait),
        "stage" => Some(CallKind::Stage),
        "allocate" => Some(CallKind::Allocate),
        "create-stream" => Some(CallKind::CreateStream),
        _ => None,
    }
}

fn operation_kind(category: &str) -> WorkKind {
    match category {
        "upload" => WorkKind::Upload,
        "download" => WorkKind::Download,
        "kernel" => WorkKind::Kernel,
        "copy" | "fill" => WorkKind::Memory,
        "graph" => WorkKind::Graph,
        "scope" => WorkKind::Scope,
        _ => WorkKind::Other,
    }
}

fn required<T>(key: &str, value: Option<T>) -> Result<T, String> {
    value.ok_or_else(|| format!("an event has no \"{key}\""))
}

fn time(key: &str, value: Option<f64>) -> Result<f64, String> {
    match required(key, value)? {
        micros @ 0.0..=LATEST_TIME => Ok(micros),
        micros => Err(format!("an event's \"{key}\" is {micros:e}, which is out of range")),
    }
}

struct Ids {
    noun: &'static str,
    indices: HashMap<u64, usize>,
}

impl Ids {
    fn new(noun: &'static str, ids: impl Iterator<Item = u64>) -> Result<Self, String> {
        let mut indices = HashMap::new();
        for (index, id) in ids.enumerate() {
            if indices.insert(id, index).is_some() {
                return Err(format!("{noun} {id} appears twice"));
            }
        }
        Ok(Self { noun, indices })
    }

    fn find(&self, id: u64) -> Result<usize, String> {
        self.indices.get(&id).copied().ok_or_else(|| format!("{} {id} is not listed", self.noun))
    }
}

/// Holds each distinct label once.
#[derive(Default)]
pub(super) struct Labels(HashSet<Rc<str>>);

impl Labels {
    pub(super) fn get(&mut self, raw: &str) -> Rc<str> {
        let label = text::label(raw);
        self.0.get(label.as_str()).cloned().unwrap_or_else(|| {
            let label = Rc::<str>::from(label);
            self.0.insert(label.clone());
            label
        })
    }
}
