//! A trace as plain records. Times are microseconds, and labels are safe to print.

use std::rc::Rc;

use serde::Deserialize;

pub struct Trace {
    pub run: Run,
    pub devices: Vec<Device>,
    pub contexts: Vec<Context>,
    pub streams: Vec<Stream>,
    /// In the order of submission.
    pub operations: Vec<Operation>,
    pub calls: Vec<Call>,
}

/// What holds for the whole process.
#[derive(Deserialize)]
pub struct Run {
    pub simulated: bool,
    pub connections: usize,
    pub launch_blocking: bool,
    pub dropped: u64,
    pub unfinished: u64,
}

#[derive(Deserialize)]
pub struct Device {
    pub ordinal: u32,
    pub name: String,
    pub multiprocessors: u32,
    pub copy_engines: u32,
    pub concurrent_kernels: bool,
    pub primary_active: bool,
}

pub struct Context {
    pub label: Rc<str>,
    pub device: usize,
    pub primary: bool,
}

pub struct Stream {
    pub label: Rc<str>,
    pub context: usize,
    pub kind: StreamKind,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum StreamKind {
    NonBlocking,
    Blocking,
    Legacy,
}

pub struct Operation {
    pub kind: Kind,
    pub name: Rc<str>,
    pub stream: usize,
    pub thread: u64,
    /// When the host began to hand it to the driver, and when it had done so.
    pub submitted: f64,
    pub enqueued: f64,
    /// When its stream reached it. It may then still have queued for an engine.
    pub start: f64,
    pub end: f64,
    pub bytes: u64,
    pub grid: Option<Grid>,
    pub waits: Vec<Wait>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Upload,
    Download,
    Kernel,
    /// A fill, or a copy within device memory.
    Memory,
    /// A graph, or another library's work: only its two ends are known.
    Opaque,
    /// Holds up its stream, but uses no engine.
    Other,
}

/// A kernel's blocks, and how many of them the GPU holds at once.
#[derive(Clone, Copy)]
pub struct Grid {
    pub blocks: u64,
    pub capacity: u64,
}

/// An operation on another stream that had to end first.
pub struct Wait {
    pub operation: usize,
    /// The buffer and what the waiting operation does to it, unless the program asked to wait.
    pub conflict: Option<(Rc<str>, Access)>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Access {
    Read,
    Write,
}

/// Time that a host thread spent inside the library.
pub struct Call {
    pub kind: CallKind,
    pub name: Rc<str>,
    /// The file and line of the call.
    pub site: Rc<str>,
    pub thread: u64,
    pub start: f64,
    pub end: f64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum CallKind {
    Wait,
    Stage,
    Allocate,
    CreateStream,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Engine {
    Upload,
    Compute,
    Download,
}

impl Trace {
    pub fn context_of(&self, operation: &Operation) -> usize {
        self.streams[operation.stream].context
    }

    pub fn device_of(&self, operation: &Operation) -> usize {
        self.contexts[self.context_of(operation)].device
    }

    /// The share of its GPU that an operation of the compute engine takes, as far as is known.
    pub fn share_of(&self, operation: &Operation) -> f64 {
        let device = &self.devices[self.device_of(operation)];
        match operation.grid {
            _ if !device.concurrent_kernels => 1.0,
            Some(grid) => (grid.blocks as f64 / grid.capacity as f64).min(1.0),
            // Any library's kernel fills a GPU this small.
            None if device.multiprocessors <= 2 => 1.0,
            None => 0.0,
        }
    }

    /// `"name" on stream "label"`.
    pub fn describe(&self, operation: usize) -> String {
        let operation = &self.operations[operation];
        format!("\"{}\" on stream \"{}\"", operation.name, self.streams[operation.stream].label)
    }
}

impl Operation {
    pub fn engine(&self) -> Option<Engine> {
        match self.kind {
            Kind::Upload => Some(Engine::Upload),
            Kind::Download => Some(Engine::Download),
            Kind::Kernel | Kind::Memory | Kind::Opaque => Some(Engine::Compute),
            Kind::Other => None,
        }
    }

    pub fn is_transfer(&self) -> bool {
        matches!(self.kind, Kind::Upload | Kind::Download)
    }
}

impl Engine {
    pub const ALL: [Self; 3] = [Self::Upload, Self::Compute, Self::Download];

    pub fn name(self) -> &'static str {
        match self {
            Self::Upload => "upload",
            Self::Compute => "compute",
            Self::Download => "download",
        }
    }
}
