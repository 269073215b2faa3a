//! A parsed module of PTX.
//!
//! A function's body is parsed only when it is asked for, since a module from CUB or a framework has
//! megabytes of kernels that a program never launches.

#![allow(missing_docs, reason = "a field has a comment where PTX's own name does not say enough")]

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Error, parse};

/// The most bytes of text that a module may have.
pub const LARGEST_MODULE: usize = 256 << 20;

#[derive(Default)]
pub struct Module {
    pub version: (u32, u32),
    /// Such as 90 for `sm_90a`.
    pub target: u32,
    pub functions: Vec<Function>,
    pub variables: Vec<Variable>,
    /// The paths of the sources, by the numbers that instructions know them by.
    pub files: FxHashMap<u32, String>,
    /// What it defines, by name. A mere declaration is not here.
    pub definitions: FxHashMap<String, Definition>,
    pub(crate) text: String,
}

/// An index into a module's functions or variables.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Definition {
    Function(usize),
    Variable(usize),
}

pub struct Function {
    pub name: String,
    pub is_kernel: bool,
    pub parameters: Vec<Variable>,
    pub results: Vec<Variable>,
    /// The most threads that a block may have, if the kernel states that.
    pub most_threads: Option<u32>,
    /// The number of blocks of a cluster in x, y and z, if the kernel states that.
    pub cluster: Option<[u32; 3]>,
    /// The line of its body's first brace, and where in the text the body is.
    pub(crate) body: (u32, Range<usize>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Register,
    Global,
    Constant,
    Shared,
    Local,
    Parameter,
}

#[derive(Clone, Debug)]
pub struct Variable {
    pub name: String,
    pub space: Space,
    /// Zero for an array without a length, such as dynamic shared memory.
    pub size: usize,
    pub alignment: usize,
    pub is_managed: bool,
    /// Whether the other files that its module is linked with mean the same variable by this name.
    pub is_visible: bool,
    /// The first bytes of its first value. The rest are zero.
    pub initial: Vec<u8>,
    pub relocations: Vec<Relocation>,
}

/// Bytes of a variable's first value that hold an address, or one byte of one.
#[derive(Clone, Debug)]
pub struct Relocation {
    pub bytes: Range<usize>,
    pub symbol: String,
    pub addend: u64,
    /// How many low bits of the address are left out.
    pub shift: u32,
}

#[derive(Default)]
pub struct Body {
    pub instructions: Vec<Instruction>,
    /// How many it uses. They are numbered from zero, whatever their names and scopes.
    pub registers: usize,
    /// The numbers of those that are predicates.
    pub predicates: FxHashSet<usize>,
    /// All that its scopes declare, other than registers.
    pub variables: Vec<Variable>,
}

pub struct Instruction {
    /// A predicate register, or its negation.
    pub guard: Option<Operand>,
    /// With its modifiers, as in `ld.global.u32`.
    pub opcode: String,
    pub operands: Vec<Operand>,
    /// Its line in the PTX.
    pub line: u32,
    /// Its file's number and its line in the source, under `-lineinfo`.
    pub source: Option<(u32, u32)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Operand {
    Register(usize),
    /// The negation of a predicate register.
    Not(usize),
    Integer(u64),
    /// The bits of a literal such as `0f3F800000`.
    Single(u32),
    Double(f64),
    /// A special register, such as `%tid.x`.
    Special(String),
    /// The address of a variable or a function, and what is added to it.
    Symbol(Symbol, u64),
    /// The index of an instruction.
    Label(usize),
    /// The targets of an indirect branch.
    Labels(Vec<usize>),
    /// As in `{a, b}`, `(a, b)` or `a|b`.
    List(Vec<Operand>),
    /// As in `[a+4]`. That of a texture or a surface has more operands after its base.
    Address {
        base: Box<Operand>,
        offset: u64,
        more: Vec<Operand>,
    },
    /// `_`, a result that is not wanted.
    Sink,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Symbol {
    /// An index into the function's parameters, its results, or its body's variables.
    Parameter(usize),
    Result(usize),
    Inner(usize),
    /// Something outside the function.
    Outer(String),
}

impl Module {
    /// Reads all but the functions' bodies.
    pub fn parse(text: String) -> Result<Self, Error> {
        parse::module(&text).map(|module| Self { text, ..module })
    }

    /// Reads the body of one of its functions.
    pub fn body(&self, function: &Function) -> Result<Body, Error> {
        let (line, bytes) = function.body.clone();
        parse::body(&self.text[bytes], line, function)
    }
}

impl Function {
    /// The line at which its body begins.
    pub fn line(&self) -> u32 {
        self.body.0
    }

    /// Where each parameter lies in the block of all of them.
    pub fn parameter_layout(&self) -> Vec<Range<usize>> {
        let mut end = 0_usize;
        let place = |parameter: &Variable| {
            let start = end.next_multiple_of(parameter.alignment);
            end = start + parameter.size;
            start..end
        };
        self.parameters.iter().map(place).collect()
    }
}

impl Body {
    /// The registers that are named anywhere but as the result of an atomic operation.
    pub fn mentioned_registers(&self) -> FxHashSet<usize> {
        let operands = self.instructions.iter().flat_map(|it| {
            it.operands.iter().skip(it.opcode.starts_with("atom").into()).chain(&it.guard)
        });
        let (mut open, mut found) = (Vec::from_iter(operands), FxHashSet::default());
        while let Some(operand) = open.pop() {
            match operand {
                &(Operand::Register(register) | Operand::Not(register)) => {
                    found.insert(register);
                }
                Operand::List(elements) => open.extend(elements),
                Operand::Address { base, more, .. } => open.extend(more.iter().chain([&**base])),
                _ => {}
            }
        }
        found
    }
}

/// The size in bytes of a type such as `u32`, `bf16` or `f16x2`.
pub fn size_of_type(name: &str) -> Option<usize> {
    let (name, count) = name.strip_suffix("x2").map_or((name, 1), |name| (name, 2));
    let bits: usize =
        name.strip_prefix("bf").or(name.strip_prefix(['b', 'u', 's', 'f']))?.parse().ok()?;
    [8, 16, 32, 64, 128].contains(&bits).then_some(count * bits / 8)
}
