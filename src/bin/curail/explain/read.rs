//! Reads a trace file, and checks everything that the analysis relies on.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use serde::Deserialize;
use serde_json::error::Category;

use super::trace::*;
use crate::text;

const FORMAT_VERSION: u64 = 1;
const LARGEST_FILE: u64 = 512 << 20;
const CHORES: &str = "curail chores";
/// Three years, in microseconds.
const LATEST_TIME: f64 = 1e14;

/// Keeps what began within `window`. An error completes the sentence "cannot read FILE: ".
pub fn read(path: &Path, window: Range<f64>) -> Result<Trace, String> {
    let json = decode(load(path)?)?;
    let json = json.trim_start_matches('\u{feff}').trim_start();
    check_version(json)?;
    let file: TraceFile = serde_json::from_str(json).map_err(|error| damaged(&error))?;
    link(file, window).map_err(|why| damaged(&why))
}

fn load(path: &Path) -> Result<Vec<u8>, String> {
    let file = File::open(path).map_err(|error| error.to_string())?;
    let mut bytes = Vec::new();
    let stated_size = file.metadata().map_or(0, |metadata| metadata.len());
    if stated_size <= LARGEST_FILE {
        // A pipe states no size.
        file.take(LARGEST_FILE + 1).read_to_end(&mut bytes).map_err(|error| error.to_string())?;
    }
    if stated_size.max(bytes.len() as u64) > LARGEST_FILE {
        return Err(format!(
            "it is larger than the limit of {} MiB; trace a shorter run, or lower \
             CURAIL_TRACE_RECORDS",
            LARGEST_FILE >> 20
        ));
    }
    Ok(bytes)
}

/// Windows PowerShell saves text as UTF-16.
fn decode(bytes: Vec<u8>) -> Result<String, String> {
    let unit = match bytes[..] {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        [0x1f, 0x8b, ..] => return Err("it is compressed; unpack it with gunzip".into()),
        // Bytes of another encoding can only be in labels, or the JSON is broken anyway.
        _ => {
            return Ok(String::from_utf8(bytes)
                .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()));
        }
    };
    let units = bytes.chunks_exact(2).map(|pair| unit([pair[0], pair[1]]));
    Ok(char::decode_utf16(units).map(|c| c.unwrap_or(char::REPLACEMENT_CHARACTER)).collect())
}

/// A pass of its own, since the version may come last and decides how to read the rest.
fn check_version(json: &str) -> Result<(), String> {
    #[derive(Deserialize)]
    struct Marked {
        curail: Option<Mark>,
    }
    #[derive(Deserialize)]
    struct Mark {
        format: u64,
    }
    const FOREIGN: &str = "it is not a curail trace; make one with CURAIL_TRACE=file.json";

    if json.is_empty() {
        return Err("it is empty; a trace is written when the program exits or flushes it".into());
    }
    if !json.starts_with('{') {
        return Err(FOREIGN.into());
    }
    match serde_json::from_str(json) {
        Ok(Marked { curail: Some(Mark { format: FORMAT_VERSION }) }) => Ok(()),
        Ok(Marked { curail: Some(Mark { format }) }) => Err(format!(
            "it has format version {format}, and this command reads version {FORMAT_VERSION}; use \
             the curail that wrote it, or a newer one"
        )),
        Ok(Marked { curail: None }) => Err(FOREIGN.into()),
        Err(error) if error.classify() == Category::Eof => Err(format!(
            "it is truncated at line {}; copy it again, or let the program finish writing it",
            error.line()
        )),
        Err(error) => Err(damaged(&error)),
    }
}

fn damaged(why: &dyn std::fmt::Display) -> String {
    format!("it is damaged: {}", text::shorten(&why.to_string(), 300))
}

#[derive(Deserialize)]
struct TraceFile<'a> {
    curail: Facts,
    #[serde(rename = "traceEvents", borrow)]
    events: Vec<Event<'a>>,
}

#[derive(Deserialize)]
struct Facts {
    run: Run,
    devices: Vec<Device>,
    contexts: Vec<ContextFacts>,
    streams: Vec<StreamFacts>,
}

#[derive(Deserialize)]
struct ContextFacts {
    id: u64,
    label: String,
    device: u64,
    primary: bool,
}

#[derive(Deserialize)]
struct StreamFacts {
    id: u64,
    label: String,
    context: u64,
    kind: StreamKind,
}

#[derive(Deserialize)]
struct Event<'a> {
    #[serde(borrow)]
    ph: Cow<'a, str>,
    #[serde(borrow, default)]
    cat: Cow<'a, str>,
    #[serde(borrow, default)]
    name: Cow<'a, str>,
    tid: Option<u64>,
    ts: Option<f64>,
    dur: Option<f64>,
    args: Option<Box<Arguments>>,
}

#[derive(Deserialize)]
struct Arguments {
    id: Option<u64>,
    site: Option<String>,
    thread: Option<u64>,
    submitted: Option<f64>,
    enqueued: Option<f64>,
    bytes: Option<u64>,
    blocks: Option<u64>,
    capacity: Option<u64>,
    #[serde(default)]
    waits: Vec<WaitFacts>,
}

#[derive(Deserialize)]
struct WaitFacts {
    id: u64,
    buffer: Option<String>,
    access: Option<Access>,
}

/// Turns ids into indices.
fn link(file: TraceFile, window: Range<f64>) -> Result<Trace, String> {
    let Facts { run, mut devices, contexts, streams } = file.curail;
    let mut labels = Labels::default();
    devices.iter_mut().for_each(|device| device.name = text::label(&device.name));
    let device_ids = Ids::new("device", devices.iter().map(|device| device.ordinal.into()))?;
    let context_ids = Ids::new("context", contexts.iter().map(|context| context.id))?;
    let stream_ids = Ids::new("stream", streams.iter().map(|stream| stream.id))?;
    let mut trace = Trace {
        run,
        devices,
        contexts: vec![],
        streams: vec![],
        operations: vec![],
        calls: vec![],
    };
    for ContextFacts { label, device, primary, .. } in contexts {
        let device = device_ids.find(device)?;
        trace.contexts.push(Context { label: labels.get(&label), device, primary });
    }
    for StreamFacts { label, context, kind, .. } in streams {
        let context = context_ids.find(context)?;
        trace.streams.push(Stream { label: labels.get(&label), context, kind });
    }

    let mut numbered = Vec::new();
    for event in file.events.into_iter().filter(|event| event.ph == "X") {
        let start = time("ts", event.ts)?;
        let end = start + time("dur", event.dur)?;
        let row = required("tid", event.tid)?;
        let name = labels.get(&event.name);
        if let Some(kind) = call_kind(&event.cat) {
            let site = labels.get(&required("site", event.args.and_then(|args| args.site))?);
            trace.calls.push(Call { kind, name, site, thread: row, start, end });
        } else if window.contains(&start) {
            let arguments = required("args", event.args)?;
            let grid = arguments.blocks.zip(arguments.capacity.filter(|&blocks| blocks > 0));
            let operation = Operation {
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
            };
            numbered.push((required("id", arguments.id)?, operation, arguments.waits));
        }
    }

    numbered.sort_by_key(|&(id, ..)| id);
    // The library zeroes new buffers, and a program's set-up is no part of its run.
    let is_chore = |operation: &Operation| &*trace.streams[operation.stream].label == CHORES;
    let set_up = numbered.iter().take_while(|(_, operation, _)| is_chore(operation)).count();
    numbered.drain(..set_up);
    let operation_ids = Ids::new("operation", numbered.iter().map(|&(id, ..)| id))?;
    for (_, mut operation, waits) in numbered {
        // What was waited for may lie outside the window.
        operation.waits.extend(waits.into_iter().filter_map(|wait| {
            let conflict = wait.buffer.map(|buffer| labels.get(&buffer)).zip(wait.access);
            Some(Wait { operation: *operation_ids.indices.get(&wait.id)?, conflict })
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

fn operation_kind(category: &str) -> Kind {
    match category {
        "upload" => Kind::Upload,
        "download" => Kind::Download,
        "kernel" => Kind::Kernel,
        "copy" | "fill" => Kind::Memory,
        "graph" | "scope" => Kind::Opaque,
        _ => Kind::Other,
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
struct Labels(HashSet<Rc<str>>);

impl Labels {
    fn get(&mut self, raw: &str) -> Rc<str> {
        let label = text::label(raw);
        self.0.get(label.as_str()).cloned().unwrap_or_else(|| {
            let label = Rc::<str>::from(label);
            self.0.insert(label.clone());
            label
        })
    }
}
