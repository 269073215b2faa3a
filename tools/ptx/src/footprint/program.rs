//! A kernel's code, reduced to what decides its addresses.

use std::ops::Range;

/// Where the parameters seem to lie, for code that takes the address of one.
pub(crate) const PARAMETER_BASE: u64 = 1 << 60;

/// A kernel, reduced to what decides its addresses.
#[derive(Debug, Default)]
pub struct Program {
    /// Where each parameter lies in the block of all of them.
    pub parameters: Vec<Range<usize>>,
    /// Whether it has atomic operations, by which several streams may rightly share memory.
    pub has_atomics: bool,
    /// Whether it may publish writes to the CPU while it runs, by a system-wide fence or a volatile store.
    pub signals: bool,
    pub(crate) instructions: Vec<Instruction>,
    pub(crate) registers: usize,
    /// Whether it reads a clock or sleeps.
    pub(crate) may_idle: bool,
}

#[derive(Debug)]
pub(crate) struct Instruction {
    /// It runs only if this is not zero.
    pub(crate) guard: Operand,
    /// The registers that it sets. Only the first gets a known value, except from a parameter.
    pub(crate) targets: Vec<usize>,
    pub(crate) action: Action,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Operand {
    Register(usize),
    /// The opposite of a predicate.
    Not(usize),
    Number(u64),
    /// One of `%tid`, `%ntid`, `%ctaid` and `%nctaid`, by that order, and its axis.
    Position(usize, usize),
    Unknown,
}

#[derive(Debug)]
pub(crate) enum Action {
    Compute(Operator, Integer, [Operand; 3]),
    LoadParameter(Integer, Address),
    Access(MemoryAccess),
    Jump(usize),
    Return,
    /// It gives the time in nanoseconds. A cycle is taken to last one.
    ReadClock,
    Sleep(Operand),
    /// It may touch memory in a way that is not followed, as a call does.
    Opaque,
    /// Its results are not followed, and it touches no global memory.
    Other,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Address {
    pub(crate) base: Operand,
    pub(crate) offset: u64,
}

#[derive(Debug)]
pub(crate) struct MemoryAccess {
    pub(crate) address: Address,
    pub(crate) size: usize,
    pub(crate) kind: AccessKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum AccessKind {
    Load,
    Store,
    /// A read that expects another to write meanwhile, as a wait for a flag or a lock does.
    Poll,
    Atomic,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Operator {
    Move,
    Add,
    Subtract,
    /// The first two operands are multiplied, and the third is added.
    MultiplyLow,
    MultiplyWide,
    MultiplyHigh,
    Divide,
    Remainder,
    Minimum,
    Maximum,
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
    Select,
    /// Says whether the result is true if the first operand is less, equal or greater.
    Compare([bool; 3]),
    /// To the given type.
    Convert(Integer),
}

/// The type of an integer or of a predicate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Integer {
    pub(crate) bits: u32,
    pub(crate) is_signed: bool,
}

impl Integer {
    /// The value that the low bits of `raw` stand for.
    pub(crate) fn value(self, raw: u64) -> i128 {
        let (unused, raised) = (64 - self.bits, raw << (64 - self.bits));
        if self.is_signed { (raised as i64 >> unused).into() } else { (raised >> unused).into() }
    }
}

impl Program {
    /// Whether any instruction could touch global memory.
    pub(crate) fn touches_memory(&self) -> bool {
        self.instructions.iter().any(Instruction::may_touch_memory)
    }

    /// The shortest run of instructions around `jump` that control can leave only at its end.
    pub(crate) fn region_around(&self, jump: usize) -> Range<usize> {
        let mut region = jump..jump + 1;
        loop {
            let before = region.clone();
            for instruction in &self.instructions[before.clone()] {
                if let Action::Jump(target) = instruction.action {
                    region = region.start.min(target)..region.end.max(target);
                }
            }
            if region == before {
                return region;
            }
        }
    }
}

impl Instruction {
    pub(crate) fn may_touch_memory(&self) -> bool {
        matches!(self.action, Action::Access(_) | Action::Opaque)
    }
}
