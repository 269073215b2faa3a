//! What a trace holds. Times are nanoseconds.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::label::Label;
use crate::order::{Access, Role, Site};

#[derive(Default)]
pub(super) struct Records {
    /// The host's time when tracing began.
    pub(super) origin: u64,
    pub(super) run: Run,
    pub(super) devices: BTreeMap<usize, DeviceRecord>,
    pub(super) contexts: BTreeMap<u64, ContextRecord>,
    pub(super) streams: BTreeMap<u64, StreamRecord>,
    pub(super) operations: Vec<Timed>,
    pub(super) waits: Vec<WaitRecord>,
    pub(super) calls: Vec<CallRecord>,
}

#[derive(Default)]
pub(super) struct Run {
    pub(super) driver: i32,
    pub(super) simulated: bool,
    pub(super) connections: u32,
    pub(super) launch_blocking: bool,
    pub(super) dropped: u64,
    pub(super) unfinished: usize,
}

pub(super) struct DeviceRecord {
    pub(super) name: String,
    pub(super) multiprocessors: u32,
    pub(super) copy_engines: u32,
    pub(super) concurrent_kernels: bool,
    pub(super) primary_active: bool,
}

pub(super) struct ContextRecord {
    pub(super) label: Arc<str>,
    pub(super) device: usize,
    pub(super) primary: bool,
}

pub(super) struct StreamRecord {
    pub(super) label: Arc<Label>,
    pub(super) context: u64,
    pub(super) role: Role,
}

/// A place in a stream: the stream's serial number, and the operation's number on it.
pub(super) type Place = (u64, u64);

pub(super) struct OperationRecord {
    pub(super) place: Place,
    pub(super) title: Title,
    pub(super) thread: u64,
    pub(super) submitted: u64,
    pub(super) enqueued: u64,
    pub(super) bytes: usize,
    /// A kernel's blocks, and how many of them the GPU holds at once.
    pub(super) grid: Option<(u64, u64)>,
}

/// What an operation is called.
pub(super) struct Title {
    pub(super) category: &'static str,
    /// The label of the kernel, or of the buffer that is copied or filled.
    pub(super) subject: Option<Arc<str>>,
}

impl std::fmt::Display for Title {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self.category, &self.subject) {
            ("kernel", Some(kernel)) => f.write_str(kernel),
            (category, Some(buffer)) => write!(f, "{category} {buffer}"),
            (category, None) => f.write_str(category),
        }
    }
}

/// A finished operation, with its times on its context's own clock.
pub(super) struct Timed {
    pub(super) operation: OperationRecord,
    pub(super) start: f64,
    pub(super) end: f64,
}

/// Either end may be an operation that does no work, such as the recording of an event.
pub(super) struct WaitRecord {
    pub(super) waiter: Place,
    pub(super) awaited: Place,
    /// The buffer, and what the waiter does to it, unless the user asked to wait.
    pub(super) conflict: Option<(Arc<str>, Access)>,
}

/// Time that a host thread spent in the library.
pub(super) struct CallRecord {
    pub(super) category: &'static str,
    pub(super) name: &'static str,
    pub(super) site: Site,
    pub(super) thread: u64,
    pub(super) start: u64,
    pub(super) end: u64,
}
