//! A trace as the analysis sees it. Times are microseconds, and labels are safe to print.

use std::rc::Rc;

pub use curail_analysis::StreamKind;
pub use curail_analysis::trace::format::{DeviceFacts, RunFacts, WaitAccess};

#[derive(Default)]
pub struct Trace {
    pub run: RunFacts,
    pub devices: Vec<DeviceFacts>,
    pub contexts: Vec<TracedContext>,
    pub streams: Vec<TracedStream>,
    /// In the order of submission.
    pub operations: Vec<TracedOperation>,
    pub calls: Vec<HostCall>,
    /// What the program was doing on the host, if the trace says.
    pub activities: Vec<HostActivitySpan>,
    /// Given if a profiler has made it, which knows when each operation really began.
    pub profiler: Option<Profiler>,
    /// Whether the run had operations that are not here, because of a window or because they were lost.
    pub is_partial: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Profiler {
    PyTorch,
    NsightSystems,
}

/// A part of the program's own work on the host, such as an operator of a framework.
pub struct HostActivitySpan {
    pub name: Rc<str>,
    pub thread: u64,
    pub span: std::ops::Range<f64>,
}

pub struct TracedContext {
    pub label: Rc<str>,
    pub device: usize,
    pub primary: bool,
}

pub struct TracedStream {
    pub label: Rc<str>,
    pub context: usize,
    pub kind: StreamKind,
    pub is_out_of_order: bool,
}

pub struct TracedOperation {
    pub kind: WorkKind,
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
    pub waits: Vec<TracedWait>,
    /// The earlier operations whose bytes it conflicts with, if the trace says.
    pub needs: Option<Vec<usize>>,
    /// Whether it may touch memory that the trace does not know of.
    pub may_need_more: bool,
    /// Whether it is a copy that the driver has made to or from pageable memory.
    pub is_pageable: bool,
    /// Whether it is a graph, or one of a graph's nodes.
    pub is_replayed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum WorkKind {
    Upload,
    Download,
    Kernel,
    /// A fill, or a copy within device memory.
    Memory,
    /// A graph, of which only the two ends are known.
    Graph,
    /// The same for another library's work.
    Scope,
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
pub struct TracedWait {
    pub operation: usize,
    /// The buffer and what the waiting operation does to it, unless the program asked to wait.
    pub conflict: Option<(Rc<str>, WaitAccess)>,
}

/// Time that a host thread spent inside the library.
pub struct HostCall {
    pub kind: CallKind,
    pub name: Rc<str>,
    /// The file and line of the call.
    pub site: Rc<str>,
    pub thread: u64,
    pub start: f64,
    pub end: f64,
    /// Whether it makes something once, and not again and again inside a loop.
    pub is_set_up: bool,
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
    pub fn context_of(&self, operation: &TracedOperation) -> usize {
        self.streams[operation.stream].context
    }

    pub fn device_of(&self, operation: &TracedOperation) -> usize {
        self.contexts[self.context_of(operation)].device
    }

    /// The share of its GPU that an operation of the compute engine takes, as far as is known.
    pub fn share_of(&self, operation: &TracedOperation) -> f64 {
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
        format!("\"{}\" on {}", operation.name, self.name_of(operation.stream))
    }

    /// `stream "label"`, unless the label says already that it is a stream's.
    pub fn name_of(&self, stream: usize) -> String {
        match &*self.streams[stream].label {
            label if label.starts_with("the ") && label.contains("stream") => label.into(),
            label => format!("stream \"{}\"", label.strip_prefix("stream ").unwrap_or(label)),
        }
    }
}

impl TracedOperation {
    pub fn engine(&self) -> Option<Engine> {
        match self.kind {
            WorkKind::Upload => Some(Engine::Upload),
            WorkKind::Download => Some(Engine::Download),
            WorkKind::Other => None,
            _ => Some(Engine::Compute),
        }
    }

    pub fn is_transfer(&self) -> bool {
        matches!(self.kind, WorkKind::Upload | WorkKind::Download)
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
