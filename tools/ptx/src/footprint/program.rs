//! A kernel's code, reduced to what decides its addresses.

use std::ops::Range;

/// Where the parameters seem to lie, for code that takes the address of one.
pub(crate) const PARAMETER_BASE: u64 = 1 << 60;

/// A kernel, reduced to what decides its addresses.
#[derive(Debug, Default)]
pub struct Program {
    /// Where each parameter lies in the block of all of them.
    pub parameters: Vec<Range<usize>>,
    /// The names of the global and constant variables that it refers to.
    pub variables: Vec<String>,
    /// The texture and surface objects among its parameters.
    pub textures: Vec<TextureUse>,
    /// Whether it has atomic operations, by which several streams may rightly share memory.
    pub has_atomics: bool,
    /// Whether any of its instructions may wait for a flag or a lock.
    pub may_poll: bool,
    /// Whether it may publish writes to the CPU while it runs, by a system-wide fence or a volatile store.
    pub signals: bool,
    pub(crate) instructions: Vec<Instruction>,
    pub(crate) registers: usize,
    /// The values that may be pointers. Each has a bit in a set of [`Roots`].
    pub(crate) roots: Vec<Root>,
    /// The roots that it uses in ways that are not followed, as by storing them.
    pub(crate) escaped: Roots,
    /// Whether it reads a clock or sleeps.
    pub(crate) may_idle: bool,
}

/// What a launch gives a kernel.
#[derive(Clone, Copy)]
pub struct Arguments<'a> {
    /// The block of all its parameters.
    pub parameters: &'a [u8],
    /// The address of each of [`Program::variables`], where that is known.
    pub variables: &'a [Option<u64>],
}

/// A parameter that a kernel uses as a texture or a surface object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TextureUse {
    /// The index of its eight bytes in the block of parameters.
    pub word: usize,
    /// Whether it is a surface. A texture and a surface may have the same handle.
    pub is_surface: bool,
    /// Whether the kernel writes to it.
    pub writes: bool,
}

/// A value from which a kernel may compute addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Root {
    /// The index of eight bytes in the block of parameters.
    Word(usize),
    /// The address of one of [`Program::variables`].
    Variable(usize),
}

/// A bit for each of [`Program::roots`].
pub(crate) type Roots = u128;

#[derive(Debug)]
pub(crate) struct Instruction {
    /// It runs only if this is not zero.
    pub(crate) guard: Operand,
    /// The registers that it sets. Only the first gets a known value, except from a parameter.
    pub(crate) targets: Vec<usize>,
    pub(crate) action: Action,
    /// What it passes on to somewhere that is not followed, such as the value of a store.
    pub(crate) leaks: Vec<Operand>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Operand {
    Register(usize),
    /// The opposite of a predicate.
    Not(usize),
    Number(u64),
    /// One of `%tid`, `%ntid`, `%ctaid` and `%nctaid`, by that order, and its axis.
    Position(usize, usize),
    /// The address of one of [`Program::variables`], and what is added to it.
    Variable(usize, u64),
    Unknown,
}

#[derive(Debug)]
pub(crate) enum Action {
    Compute(Operator, Integer, [Operand; 3]),
    LoadParameter(Integer, Address),
    Access(MemoryAccess),
    Texture {
        handle: Operand,
        is_surface: bool,
        writes: bool,
    },
    Jump(usize),
    Return,
    /// It gives the time in nanoseconds. A cycle is taken to last one.
    ReadClock,
    Sleep(Operand),
    /// It may touch memory in a way that is not followed, as an indirect call does.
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
    pub(crate) size: Operand,
    pub(crate) access: Access,
    /// Whether it expects another to write meanwhile, as a wait for a flag or a lock does.
    pub(crate) polls: bool,
    /// What its address is computed from.
    pub(crate) roots: Roots,
}

/// What a kernel does to some bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// A plain store.
    Write,
    /// An atomic operation, or a store that is volatile or has a memory order.
    AtomicWrite,
    /// A plain load.
    Read,
}

impl Access {
    pub(crate) const ALL: [Self; 3] = [Self::Write, Self::AtomicWrite, Self::Read];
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
    pub(crate) fn new_register(&mut self) -> usize {
        self.registers += 1;
        self.registers - 1
    }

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
