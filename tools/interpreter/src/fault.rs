//! The ways in which a kernel fails.

/// The kinds of failure that the driver has codes for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "these are the driver's names")]
pub enum FaultKind {
    IllegalAddress,
    MisalignedAddress,
    IllegalInstruction,
    Assert,
    LaunchFailed,
}

/// A kernel has failed.
#[derive(Debug)]
pub struct Fault {
    /// Which error the context gets.
    pub kind: FaultKind,
    /// What a thread did, in words that follow the thread's name.
    pub what: String,
    /// The thread's index in its block.
    pub thread: [u32; 3],
    /// The block's index in the grid.
    pub block: [u32; 3],
    /// The operation, which [`Program::site`](crate::Program::site) finds in the source.
    pub operation: usize,
}

/// It is boxed so that the result of every operation fits in a register.
pub type Result<T = ()> = std::result::Result<T, Box<Fault>>;
