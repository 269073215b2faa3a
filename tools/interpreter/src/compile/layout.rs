//! Gives constants, variables and functions their places in a program.

use std::ops::Range;

use curail_ptx::tree::{Body, Function, Operand, Space, Symbol, Variable};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::addresses::function_address;
use crate::run::memory::{MOST_SHARED_ARRAYS, shared_address};
use crate::run::program::{Program, Routine};
use crate::run::threads::{SharedArray, Source, WARP};
use curail_ptx::link::{Code, Item};

/// What a symbol's address is.
#[derive(Clone, Copy)]
pub enum Location {
    /// A number, within its state space.
    Fixed(Space, u64),
    Variable(Source),
    /// An offset in the function's local memory.
    InFrame(u64),
}

/// A program that is being compiled.
pub struct Builder<'a> {
    pub code: &'a Code,
    pub program: Program,
    constants: FxHashMap<u64, usize>,
    locations: FxHashMap<Item, Location>,
    /// The functions that are still to be compiled, and all that were ever among them.
    queue: Vec<Item>,
    queued: FxHashSet<Item>,
    has_all_functions: bool,
}

impl<'a> Builder<'a> {
    pub fn new(code: &'a Code) -> Self {
        let (program, constants, locations, queue, queued) = Default::default();
        Self { code, program, constants, locations, queue, queued, has_all_functions: false }
    }

    pub fn constant(&mut self, value: u64) -> Source {
        let constants = &mut self.program.constants;
        Source::Constant(*self.constants.entry(value).or_insert_with(|| {
            constants.push([value; WARP]);
            constants.len() - 1
        }))
    }

    fn include(&mut self, function: Item) {
        if self.code.function(function).is_some_and(|found| !found.is_kernel)
            && self.queued.insert(function)
        {
            self.queue.push(function);
        }
    }

    /// For an indirect call, whose address may have come from another kernel or from the host.
    pub fn include_all_functions(&mut self) {
        if !std::mem::replace(&mut self.has_all_functions, true) {
            self.code.functions().for_each(|(function, _)| self.include(function));
        }
    }

    /// The next to compile, with its address.
    pub fn next_function(&mut self) -> Option<(u64, Item)> {
        self.queue.pop().and_then(|function| Some((function_address(function)?, function)))
    }

    /// All the arrays without a length are the same memory.
    fn shared_array(&mut self, name: &str, size: usize) -> Option<u64> {
        let arrays = &mut self.program.shared_arrays;
        let is_same = |array: &SharedArray| {
            (size, array.size) == (0, 0) || [name, &array.name] == [SharedArray::RESERVED; 2]
        };
        let index = arrays.iter().position(is_same).unwrap_or_else(|| {
            arrays.push(SharedArray { name: name.into(), size });
            arrays.len() - 1
        });
        (index < MOST_SHARED_ARRAYS).then(|| shared_address(index))
    }

    pub fn reserved_shared(&mut self) -> Option<u64> {
        self.shared_array(SharedArray::RESERVED, 1 << 10)
    }

    fn place_shared(&mut self, variable: &Variable) -> Option<Location> {
        self.shared_array(&variable.name, variable.size)
            .map(|address| Location::Fixed(Space::Shared, address))
    }

    fn locate(&mut self, item: Item) -> Option<Location> {
        if let Some(&known) = self.locations.get(&item) {
            return Some(known);
        }
        let location = match self.code.variable(item) {
            Some(variable) if variable.space == Space::Shared => self.place_shared(variable)?,
            Some(_) => {
                self.program.variables.push(item);
                Location::Variable(Source::Variable(self.program.variables.len() - 1))
            }
            None => {
                self.include(item);
                Location::Fixed(Space::Global, function_address(item)?)
            }
        };
        Some(*self.locations.entry(item).or_insert(location))
    }
}

/// A function that is being compiled.
pub struct Scope {
    file: usize,
    pub is_kernel: bool,
    pub routine: Routine,
    /// The places of the kernel's parameters, and of the body's variables that are in local memory.
    kernel_parameters: Vec<Range<usize>>,
    pub locals: Vec<Option<Range<usize>>>,
    shared: Vec<Option<Location>>,
    predicates: FxHashSet<usize>,
    /// The registers that are named anywhere but as the result of an atomic operation.
    pub mentioned: FxHashSet<usize>,
    /// The register for the carry flag, and those for the upper halves of 128-bit registers.
    carry: Option<usize>,
    upper_halves: FxHashMap<usize, usize>,
}

impl Scope {
    pub fn new(builder: &mut Builder, file: usize, function: &Function, body: &Body) -> Self {
        let (mut local_size, mut local_alignment) = (0_usize, 1);
        let mut place = |variable: &Variable| {
            let start = local_size.next_multiple_of(variable.alignment);
            // The limit is far above any stack, and only keeps the sum from overflowing.
            (local_size, local_alignment) =
                ((start + variable.size).min(1 << 48), variable.alignment.max(local_alignment));
            start..local_size
        };
        let parameters =
            function.parameters.iter().filter(|_| !function.is_kernel).map(&mut place).collect();
        let results = function.results.iter().map(&mut place).collect();
        let locals = body
            .variables
            .iter()
            .map(|it| matches!(it.space, Space::Local | Space::Parameter).then(|| place(it)))
            .collect();
        let shared = body
            .variables
            .iter()
            .map(|it| (it.space == Space::Shared).then(|| builder.place_shared(it))?)
            .collect();
        let (entry, registers) = (builder.program.operations.len(), body.registers);
        Self {
            file,
            is_kernel: function.is_kernel,
            routine: Routine { entry, registers, local_size, local_alignment, parameters, results },
            kernel_parameters: function.parameter_layout(),
            locals,
            shared,
            predicates: body.predicates.clone(),
            mentioned: body.mentioned_registers(),
            carry: None,
            upper_halves: FxHashMap::default(),
        }
    }

    pub fn is_predicate(&self, operand: &Operand) -> bool {
        matches!(operand, Operand::Register(register) | Operand::Not(register) if self.predicates.contains(register))
    }

    pub fn new_register(&mut self) -> usize {
        self.routine.registers += 1;
        self.routine.registers - 1
    }

    pub fn carry(&mut self) -> usize {
        let register = self.carry.unwrap_or_else(|| self.new_register());
        *self.carry.insert(register)
    }

    pub fn upper_half(&mut self, register: usize) -> usize {
        let upper =
            self.upper_halves.get(&register).copied().unwrap_or_else(|| self.new_register());
        *self.upper_halves.entry(register).or_insert(upper)
    }

    pub fn locate(&self, builder: &mut Builder, symbol: &Symbol) -> Option<Location> {
        let in_frame = |place: &Range<usize>| Location::InFrame(place.start as u64);
        match *symbol {
            Symbol::Parameter(index) if self.is_kernel => {
                Some(Location::Fixed(Space::Parameter, self.kernel_parameters[index].start as u64))
            }
            Symbol::Parameter(index) => Some(in_frame(&self.routine.parameters[index])),
            Symbol::Result(index) => Some(in_frame(&self.routine.results[index])),
            Symbol::Inner(index) => {
                self.locals[index].as_ref().map(in_frame).or(self.shared[index])
            }
            Symbol::Outer(ref name) => builder.locate(builder.code.resolve(self.file, name)?),
        }
    }
}
