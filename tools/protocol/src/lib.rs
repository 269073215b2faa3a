//! What a watched program tells `curail run`.
//!
//! The two share a folder. The command puts its [`Settings`] there, and a [`Log`] that every process
//! maps. A process appends its [`Message`]s to the log, and keeps its [`Counter`]s in it.
//!
//! Both sides are of one build, so none of this is a stored format.

#![forbid(unsafe_code)]
#![allow(missing_docs, reason = "a field has a comment where its name does not say enough")]

mod log;

use std::ops::Range;

pub use log::{Log, LogRecord, LogSection};
use serde::{Deserialize, Serialize};

use curail_analysis::trace::HostActivity;
use curail_analysis::trace::format::{ContextFacts, DeviceFacts, RunFacts, StreamFacts};

/// The name under which the folder has the real driver.
pub const DRIVER_LINK: &str = "libcurail_driver.so";
pub const SETTINGS_FILE: &str = "settings.json";
pub const LOG_FILE: &str = "log";
/// A process that may not write to the log sends the command `SIGURG` with this value.
pub const LOG_IS_CLOSED: usize = 0x6375_7261;
/// A process reports at most this many distinct findings.
pub const MOST_FINDINGS: usize = 1000;

#[derive(Default, Serialize, Deserialize)]
pub struct Settings {
    /// The command's process id.
    pub command: i32,
    pub as_jetson: bool,
    /// Whether the run is to be timed, which takes the fast check even where the exact one is possible.
    pub is_timed: bool,
    /// NVIDIA's Sanitizer library, if kernels are to be recorded with it.
    pub sanitizer: Option<std::path::PathBuf>,
    /// How many records the timeline may have.
    pub timeline_records: u64,
    /// What `PR_GET_SECCOMP` gives in the command, if its filter lets a process survive the uncommon
    /// system calls that the interposer would like to make.
    pub permissive_seccomp_mode: Option<i32>,
}

/// An index into the counters of a [`Message::Process`].
#[derive(Clone, Copy)]
pub enum Counter {
    Calls,
    Streams,
    CopiesAndFills,
    GraphLaunches,
    /// One if the process has the exact check.
    IsExact,
    /// One if it has stopped recording, so that CUPTI could start.
    GaveWayToProfiler,
    /// Launches whose bytes were recorded as they ran.
    LaunchesRecorded,
    /// Launches whose bytes were worked out from their PTX.
    LaunchesByCode,
    /// Launches of which only the pointers are known.
    LaunchesByPointers,
    /// Probes that were given up, because a wait took too long or another thread was using the stream.
    ProbesGivenUp,
    /// Launches whose parameters could not be read.
    LaunchesUnseen,
    /// Recorded launches that can store through a tensor map, without a map that is known to be for that.
    TensorStoresUnseen,
    /// Launches that may tell the CPU of their progress, and so count as waited for.
    Signalling,
    /// Graph launches with nodes whose memory is not known.
    GraphsUnseen,
    /// Operations behind a wait for a flag, a semaphore or another process.
    Gated,
    /// Conflicts that count as ordered, because a kernel has read a flag that was set meanwhile.
    OrderedByFlag,
    /// Uses of the host's memory in which every access by the CPU would have been seen.
    Guarded,
    /// Those in which only some accesses would have been seen.
    PartlyGuarded,
    /// Those in which none would have been seen.
    Unguarded,
    /// Those of managed memory, on a machine that has no protection keys.
    ManagedUnguarded,
    /// Guards that were left out, because they would have slowed the program too much.
    OverBudget,
    /// Changes of the GPU's work after which only some of a Jetson's forbidden memory was guarded.
    AttachmentsUnguarded,
    /// Managed allocations that pinned memory stood in for, and those for which it could not.
    ManagedReplaced,
    ManagedUnseen,
    /// Functions of which the program took a newer version than the ones that are watched.
    NewerFunctions,
    FindingsDropped,
    RecordsDropped,
    /// Operations that were given events.
    TimingsBegun,
    /// Operations that were given none, because of a persistent kernel.
    Untimed,
    /// How many operations are waiting to be checked.
    Backlog,
    /// One while the CPU is being kept from memory that is in flight.
    IsGuarding,
    /// One if a bug in the interposer made it stop watching.
    GaveUp,
}

/// How many counters a process has.
pub const COUNTERS: usize = Counter::GaveUp as usize + 1;

/// Names a call stack that an earlier [`Message::Site`] has given.
pub type SiteId = u32;

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// Its record has the process's counters.
    Process {
        id: u32,
        command: String,
        facts: RunFacts,
    },
    /// The innermost frame comes first.
    Site(SiteId, Vec<StackFrame>),
    /// Its record has one counter, for how often it has happened.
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
    pub kind: StepKind,
    pub kernel: Option<String>,
    pub thread: u64,
    /// The host's times around the call.
    pub call: Range<u64>,
    /// The GPU's times, on its context's own clock.
    pub run: Range<f64>,
    pub bytes: usize,
    pub grid: Option<(u64, u64)>,
    pub accesses: Vec<TimedAccess>,
    /// Whether it may touch other memory too.
    pub is_partial: bool,
    pub is_pageable: bool,
}

/// Bytes that a timed operation may touch.
#[derive(Serialize, Deserialize)]
pub struct TimedAccess {
    /// The id of their allocation, and where that was made.
    pub memory: u64,
    pub made: SiteId,
    pub range: Range<usize>,
    pub writes: bool,
}

/// What an operation or the CPU does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum StepKind {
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
    /// The map and the unmap of a graphics resource.
    Map,
    Unmap,
    Prefetch,
    HostFunction,
    /// It only records or waits for an event, or the like.
    Order,
    Cpu,
    /// An access by the CPU that is not known to be a write, and so is checked as a read.
    CpuReadOrWrite,
}

/// A finding, as the watched process knows it.
#[derive(Serialize, Deserialize)]
pub enum Observed {
    Race {
        memory: Memory,
        bytes: Range<usize>,
        sides: [Accessor; 2],
        wrong_wait: Option<WrongWait>,
        /// Whether both sides are nodes of one graph.
        is_in_graph: bool,
        guess: Option<Guess>,
    },
    SecondContext([ContextOrigin; 2]),
    WrongContext {
        function: String,
        site: SiteId,
        handle: String,
        contexts: [ContextOrigin; 2],
    },
    NeverRecorded {
        waiter: Accessor,
        event_made: SiteId,
    },
    FailedCall {
        function: String,
        site: SiteId,
        code: u32,
        name: String,
        /// The memory whose end the call would have gone past, and how many bytes it needed of it.
        overrun: Option<(Memory, usize)>,
    },
    Jetson {
        memory: Memory,
        by: Accessor,
        violation: ManagedViolation,
    },
    Misdeclared {
        memory: Memory,
        bytes: Range<usize>,
        by: Accessor,
        line: Option<KernelLine>,
        mistake: Misdeclaration,
    },
}

/// Why two operations may not race after all. The later ones are the weaker evidence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Guess {
    /// A kernel uses a texture or a surface, and counts as touching all of it.
    WholeTexture,
    /// A kernel is given a tensor map, and counts as touching all of the tensor.
    WholeTensor,
    /// A kernel reads an array of constants at an index, and counts as reading its first byte.
    IndexedConstant,
    /// A kernel's PTX uses a pointer at offsets that are not known before it runs.
    UnknownOffset,
    /// Nothing is known of a kernel but that it is given a pointer.
    Pointer,
    /// The pointer is in a structure, where it may be left over in the padding.
    Padding,
    /// The kernel is never seen to write at its pointers.
    NeverWrites,
    /// A small blocking upload comes before a kernel of which only a pointer is known.
    SmallUpload,
    /// A parameter of a kernel without PTX has the value of a texture's handle.
    TextureHandle,
    /// A kernel without PTX indexes one of several arrays of constants.
    WhichConstant,
    /// One side only reads, and does so atomically.
    Flag,
    /// The CPU reads bytes that a kernel's PTX updates atomically, as it would a progress counter.
    PolledCounter,
    /// Only the spans of the two sides were compared.
    TooManyRanges,
    /// Bytes have changed while a kernel ran whose writes are not all known.
    UnknownWriter,
    /// The CPU's access is a read by the C library.
    StringFunction,
}

impl Guess {
    /// Whether it is too weak for the race to count as a finding.
    pub fn is_doubtful(self) -> bool {
        self > Self::Pointer
    }
}

/// A line of a kernel's source file, or without a file a line of its PTX.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KernelLine {
    pub file: Option<String>,
    pub line: u32,
}

/// How a kernel has gone beyond what its launch declares. Two have the index of the argument concerned.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Misdeclaration {
    DeclaredAsRead(Option<usize>),
    Outside(Option<usize>),
    Undeclared,
}

/// One side of a finding.
#[derive(Clone, Serialize, Deserialize)]
pub struct Accessor {
    pub kind: StepKind,
    /// As it is mangled.
    pub kernel: Option<String>,
    /// `None` for the host.
    pub stream: Option<StreamName>,
    pub writes: bool,
    pub is_atomic: bool,
    pub site: SiteId,
    /// Where its graph was launched, if it is a node of one.
    pub launch: Option<SiteId>,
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
    /// `None` for a block of a caching allocator. The call that first needed the block may have
    /// nothing to do with the array that is in it now.
    pub made: Option<SiteId>,
    /// The label of a buffer of curail's.
    pub label: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AllocationKind {
    Device,
    StreamOrdered,
    Virtual,
    /// Memory on the device that was not seen to be allocated, such as a module's variable.
    Foreign,
    /// Linear memory of Vulkan, OpenGL or the like.
    External,
    Pinned,
    Registered,
    Managed,
    /// A CUDA array. It has no address, so its bytes are numbered row by row from zero.
    Array,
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
pub enum ManagedViolation {
    /// The CPU touched memory while the GPU had this work, and the memory was attached globally or
    /// else to that work's stream.
    Busy {
        work: Accessor,
        is_global: bool,
        wrong_wait: Option<WrongWait>,
    },
    AttachedToHost,
    AttachedToOther(StreamName),
    Prefetched,
}
