//! A compiled kernel, with the functions that it calls.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::threads::{Lanes, SharedArray, Source, Threads};
use crate::fault::Result;
use curail_ptx::link::Item;

/// Fills as many lanes as it is given, from the same lanes of its operands. It runs for inactive lanes too.
pub type Function = Box<dyn Fn([&Lanes; 4], &mut [u64]) + Send + Sync>;
pub type Effect = Box<dyn Fn(&mut Threads) -> Result + Send + Sync>;

pub enum Action {
    Compute {
        target: usize,
        sources: [Source; 4],
        function: Function,
    },
    Effect(Effect),
    Jump(usize),
    JumpByIndex {
        index: Source,
        targets: Vec<usize>,
    },
    Call(Call),
    Return,
    Exit,
    Barrier(Barrier),
    /// The threads put a value in the warp's mailbox, and `finish` runs when all their members have.
    Collective {
        members: Option<Source>,
        value: Source,
        finish: Effect,
    },
}

pub struct Call {
    /// The function's address.
    pub callee: Source,
    /// Their places in the caller's local memory.
    pub arguments: Vec<Range<usize>>,
    pub results: Vec<Range<usize>>,
}

pub struct Barrier {
    pub id: Source,
    /// How many threads it waits for, if not for the whole block.
    pub count: Option<Source>,
    /// Whether the threads wait, and do not merely arrive.
    pub waits: bool,
    pub reduction: Option<Reduction>,
}

pub struct Reduction {
    pub target: usize,
    pub predicate: Source,
    /// Gives the result from how many threads' predicates hold, and how many threads there are.
    pub result: fn(u32, u32) -> u64,
}

pub struct Operation {
    /// A predicate register, and whether it is negated.
    pub guard: Option<(usize, bool)>,
    pub action: Action,
}

/// A compiled function.
#[derive(Clone, Default)]
pub struct Routine {
    pub entry: usize,
    pub registers: usize,
    pub local_size: usize,
    pub local_alignment: usize,
    /// Their places in its local memory.
    pub parameters: Vec<Range<usize>>,
    pub results: Vec<Range<usize>>,
}

/// Where an operation comes from.
#[derive(Clone, Copy)]
pub struct Site {
    /// An index into the files of the [`Code`](curail_ptx::link::Code).
    pub file: usize,
    /// The line of that file's PTX.
    pub line: u32,
    /// The number of a source file in that PTX and a line of it, under `-lineinfo`.
    pub source: Option<(u32, u32)>,
}

/// A compiled kernel, with the functions that it calls. Any context can run it.
#[derive(Default)]
pub struct Program {
    pub(crate) operations: Vec<Operation>,
    pub(crate) sites: Vec<Site>,
    pub(crate) constants: Vec<Lanes>,
    pub(crate) kernel: Routine,
    /// By their addresses.
    pub(crate) routines: FxHashMap<u64, Routine>,
    pub(crate) shared_arrays: Vec<SharedArray>,
    /// The module's variables that it uses.
    pub variables: Vec<Item>,
    /// Whether it reads a clock or sleeps anywhere.
    pub may_idle: bool,
}

impl Program {
    /// Where an operation comes from.
    pub fn site(&self, operation: usize) -> Site {
        self.sites[operation]
    }

    /// The size of its static shared memory.
    pub fn shared_bytes(&self) -> usize {
        self.shared_arrays.iter().map(SharedArray::declared_size).sum()
    }

    /// The size of the kernel's own local memory.
    pub fn local_bytes(&self) -> usize {
        self.kernel.local_size
    }
}
