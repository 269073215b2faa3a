//! What a watched program tells `curail run`.
//!
//! The two share a folder. The command puts its [`Settings`] there. Each process appends
//! [`Message`]s to a file of its own, one line of JSON each, and keeps its [`Counter`]s in a second
//! file that it maps. So all that a process has found is there even if it is killed.
//!
//! Both sides are of one build, so none of this is a stored format.

#![allow(missing_docs, reason = "a field has a comment where its name does not say enough")]

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::trace::format::{ContextFacts, DeviceFacts, RunFacts, StreamFacts};

/// The name under which the folder has the real driver.
pub const DRIVER_LINK: &str = "libcurail_driver.so";
pub const SETTINGS_FILE: &str = "settings.json";
pub const MESSAGES_EXTENSION: &str = "messages";
pub const COUNTERS_EXTENSION: &str = "counters";
/// A process reports at most this many distinct findings.
pub const MOST_FINDINGS: usize = 1000;

#[derive(Default, Serialize, Deserialize)]
pub struct Settings {
    pub as_jetson: bool,
    /// How many records the timeline may have.
    pub timeline_records: u64,
}

/// An index into the counters. The repeats of finding `n` are counted at `FirstFinding + n`.
#[derive(Clone, Copy)]
pub enum Counter {
    Calls,
    Streams,
    CopiesAndFills,
    GraphLaunches,
    /// Launches whose bytes were worked out from their PTX.
    LaunchesByCode,
    /// Launches of which only the pointers are known.
    LaunchesByPointers,
    /// Launches whose parameters could not be read.
    LaunchesUnseen,
    /// Launches that may tell the CPU of their progress, and so count as waited for.
    Signalling,
    /// Graph launches with nodes whose memory is not known.
    GraphsUnseen,
    /// Operations behind a wait for a flag, a semaphore or another process.
    Gated,
    /// Operations on memory that the CPU can reach, whose pages were protected or could not be.
    Guarded,
    Unguarded,
    /// Managed allocations that were replaced by pinned memory, and those that were too large.
    ManagedReplaced,
    ManagedUnseen,
    /// Functions of which the program took a newer version than the ones that are watched.
    NewerFunctions,
    FindingsDropped,
    RecordsDropped,
    /// Operations that were given events.
    TimingsBegun,
    /// One if a bug in the interposer made it stop watching.
    GaveUp,
    FirstFinding,
}

/// How many counters a process has.
pub const COUNTERS: usize = Counter::FirstFinding as usize + MOST_FINDINGS;

/// Names a call stack that an earlier [`Message::Site`] has given.
pub type SiteId = u32;

#[derive(Serialize, Deserialize)]
pub enum Message {
    Process {
        id: u32,
        command: String,
        facts: RunFacts,
    },
    /// The innermost frame comes first.
    Site(SiteId, Vec<StackFrame>),
    /// They are numbered from zero, in this order.
    Finding(Box<Observed>),
    Device(DeviceFacts),
    Context(ContextFacts),
    Stream(StreamFacts),
    Operation(TimedWork),
    /// A stream and a place on it, twice.
    Wait {
        waiter: (u64, u64),
        awaited: (u64, u64),
    },
    Call {
        category: HostActivity,
        function: String,
        site: SiteId,
        thread: u64,
        time: Range<u64>,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub enum StackFrame {
    /// The address is one within the instruction, as the file's own tables count.
    Native {
        file: String,
        address: u64,
    },
    Python {
        file: String,
        line: u32,
        function: String,
    },
}

#[derive(Serialize, Deserialize)]
pub struct TimedWork {
    pub id: (u64, u64),
    pub deed: Deed,
    pub kernel: Option<String>,
    pub thread: u64,
    /// The host's times around the call.
    pub call: Range<u64>,
    /// The GPU's times, on its context's own clock.
    pub run: Range<f64>,
    pub bytes: usize,
    pub grid: Option<(u64, u64)>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum HostActivity {
    Wait,
    Stage,
    Allocate,
    CreateStream,
}

/// What an operation or the CPU does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Deed {
    Kernel,
    Upload,
    /// An upload by a call that looks as if it blocked, but returns once its source has been read.
    StagedUpload,
    Download,
    Copy,
    Fill,
    Graph,
    Allocate,
    Free,
    Prefetch,
    HostFunction,
    /// It only records or waits for an event, or the like.
    Order,
    Cpu,
}

/// A finding, as the watched process knows it.
#[derive(Serialize, Deserialize)]
pub enum Observed {
    Race {
        memory: Memory,
        bytes: Range<usize>,
        sides: [Party; 2],
        wrong_wait: Option<WrongWait>,
        /// Whether both sides are nodes of one graph.
        is_in_graph: bool,
        /// Whether one side may not touch the byte that its pointer is to.
        is_doubtful: bool,
    },
    SecondContext([ContextOrigin; 2]),
    WrongContext {
        function: String,
        site: SiteId,
        handle: String,
        contexts: [ContextOrigin; 2],
    },
    NeverRecorded {
        waiter: Party,
        event_made: SiteId,
    },
    FailedCall {
        function: String,
        site: SiteId,
        code: u32,
        name: String,
    },
    Jetson {
        memory: Memory,
        by: Party,
        breach: Breach,
    },
}

/// One side of a finding.
#[derive(Clone, Serialize, Deserialize)]
pub struct Party {
    pub deed: Deed,
    /// As it is mangled.
    pub kernel: Option<String>,
    /// `None` for the host.
    pub stream: Option<StreamName>,
    pub writes: bool,
    pub site: SiteId,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct StreamName {
    /// Such as "stream 2", or "the default stream".
    pub label: String,
    pub made: Option<SiteId>,
}

#[derive(Serialize, Deserialize)]
pub struct Memory {
    pub kind: AllocationKind,
    pub size: usize,
    pub made: SiteId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AllocationKind {
    Device,
    StreamOrdered,
    Virtual,
    /// Memory on the device that was not seen to be allocated, such as a module's variable.
    Foreign,
    Pinned,
    Registered,
    Managed,
}

#[derive(Serialize, Deserialize)]
pub struct ContextOrigin {
    pub device: u32,
    pub is_primary: bool,
    pub made: SiteId,
}

/// A wait that the program made between the two sides of a race, and that did not order them.
#[derive(Serialize, Deserialize)]
pub enum WrongWait {
    EventOnOtherStream { recorded: SiteId, on: StreamName },
    EventTooEarly { recorded: SiteId },
    OtherStream { waited: SiteId, on: StreamName },
}

/// A rule of managed memory without concurrent access that was broken.
#[derive(Serialize, Deserialize)]
pub enum Breach {
    /// The CPU touched memory while the GPU had this work, and the memory was attached globally or
    /// else to that work's stream.
    Busy {
        work: Party,
        is_global: bool,
        wrong_wait: Option<WrongWait>,
    },
    AttachedToHost,
    AttachedToOther(StreamName),
    Prefetched,
}
