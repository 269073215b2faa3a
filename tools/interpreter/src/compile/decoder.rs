//! Takes an instruction apart, and emits its operations.
//!
//! `None` means that the interpreter lacks the instruction. So does any modifier or operand that is left
//! over, which is why none can be passed over in silence.

use curail_ptx::tree::{Instruction, Operand, Space, Symbol};

use super::layout::{Builder, Location, Scope};
use super::types::{Kind, Type, U64, array_of};
use crate::fault::Result;
use crate::float::{Arithmetic, F32, F64, Format, Rounding};
use crate::run::memory::{LOCAL, PARAMETERS, Place, SHARED};
use crate::run::program::{Action, Function, Operation};
use crate::run::threads::{Source, Threads, WARP, lanes};

pub struct Decoder<'a, 'b> {
    pub builder: &'a mut Builder<'b>,
    pub scope: &'a mut Scope,
    /// The opcode's first word.
    pub name: &'a str,
    /// Why the instruction cannot run, if there is more to say than that the interpreter lacks it.
    pub problem: Option<String>,
    /// The instruction's index in its function, which is what a jump to it names.
    pub index: usize,
    instruction: &'a Instruction,
    guard: Option<(usize, bool)>,
    /// Those that have not been taken.
    modifiers: Vec<&'a str>,
    operands: &'a [Operand],
}

pub fn elements(operand: &Operand) -> &[Operand] {
    if let Operand::List(elements) = operand { elements } else { std::slice::from_ref(operand) }
}

pub fn lanewise<const N: usize>(
    function: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
) -> Function {
    Box::new(move |operands, results| {
        for (lane, result) in (0..WARP).zip(results) {
            *result = function(array_of(|index| operands[index][lane]));
        }
    })
}

impl<'a, 'b> Decoder<'a, 'b> {
    pub fn new(
        builder: &'a mut Builder<'b>,
        scope: &'a mut Scope,
        index: usize,
        instruction: &'a Instruction,
    ) -> Self {
        let mut words = instruction.opcode.split('.');
        let (name, operands) = (words.next().unwrap_or_default(), &instruction.operands);
        Self {
            builder,
            scope,
            name,
            problem: None,
            index,
            instruction,
            guard: None,
            modifiers: words.collect(),
            operands,
        }
    }

    pub fn guard(&mut self) -> Option<()> {
        self.guard = match self.instruction.guard {
            Some(Operand::Register(register)) => Some((register, false)),
            Some(Operand::Not(register)) => Some((register, true)),
            Some(_) => return None,
            None => None,
        };
        Some(())
    }

    pub fn is_finished(&self) -> bool {
        self.modifiers.is_empty() && self.operands.is_empty()
    }

    /// Takes the first modifier that `read` makes something of.
    pub fn take<T>(&mut self, read: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let (index, found) = self
            .modifiers
            .iter()
            .enumerate()
            .find_map(|(index, word)| Some((index, read(word)?)))?;
        self.modifiers.remove(index);
        Some(found)
    }

    pub fn one_of(&mut self, words: &[&str]) -> Option<&'a str> {
        self.take(|word| words.contains(&word).then_some(word))
    }

    pub fn has(&mut self, word: &str) -> bool {
        self.one_of(&[word]).is_some()
    }

    /// Takes the modifiers that make no difference to the interpreter.
    pub fn ignore(&mut self, is_ignored: impl Fn(&str) -> bool) {
        self.modifiers.retain(|word| !is_ignored(word));
    }

    /// For a hint, which makes no difference at all.
    pub fn ignore_all(&mut self) {
        (self.modifiers, self.operands) = Default::default();
    }

    pub fn next_type(&mut self) -> Option<Type> {
        self.take(Type::parse)
    }

    pub fn last_type(&self) -> Option<Type> {
        self.modifiers.iter().rev().find_map(|word| Type::parse(word))
    }

    pub fn vector_length(&mut self) -> usize {
        self.take(|word| {
            word.strip_prefix('v')?.parse().ok().filter(|length| [2, 4, 8].contains(length))
        })
        .unwrap_or(1)
    }

    /// Takes a rounding mode with this suffix, which is "i" for rounding to an integer.
    pub fn rounding(&mut self, suffix: &str) -> Option<Rounding> {
        self.take(|word| match word.strip_suffix(suffix)? {
            "rn" => Some(Rounding::NearestEven),
            "rna" => Some(Rounding::NearestAway),
            "rz" => Some(Rounding::Zero),
            "rm" => Some(Rounding::Down),
            "rp" => Some(Rounding::Up),
            _ => None,
        })
    }

    pub fn arithmetic(&mut self, format: Format) -> Arithmetic {
        Arithmetic {
            format,
            rounding: self.rounding("").unwrap_or(Rounding::NearestEven),
            flushes: self.has("ftz"),
            saturates: self.has("sat"),
            rectifies: self.has("relu"),
            is_finite: self.has("satfinite"),
        }
    }

    /// Takes a state space, and gives its window among the generic addresses. `None` means generic.
    pub fn window(&mut self) -> Option<u64> {
        let parameters = if self.scope.is_kernel { PARAMETERS } else { LOCAL };
        self.take(|word| match word {
            "global" | "const" => Some(0),
            "shared" | "shared::cta" | "shared::cluster" => Some(SHARED),
            "local" | "param::func" => Some(LOCAL),
            "param" | "param::entry" => Some(parameters),
            _ => None,
        })
    }

    pub fn peek(&self) -> Option<&'a Operand> {
        self.operands.first()
    }

    pub fn operand(&mut self) -> Option<&'a Operand> {
        self.operands.split_off_first()
    }

    pub fn target_of(&mut self, operand: &Operand) -> Option<usize> {
        match elements(operand) {
            &[Operand::Register(register)] => Some(register),
            [Operand::Sink] => Some(self.scope.new_register()),
            _ => None,
        }
    }

    pub fn target(&mut self) -> Option<usize> {
        self.operand().and_then(|operand| self.target_of(operand))
    }

    /// Takes one register, or a list such as `{a, b}` or `a|b`.
    pub fn targets(&mut self) -> Option<Vec<usize>> {
        elements(self.operand()?).iter().map(|element| self.target_of(element)).collect()
    }

    /// A literal becomes a number of type `of`.
    pub fn source_of(&mut self, operand: &Operand, of: Type) -> Option<Source> {
        let format = of.format().unwrap_or(if of.bits == 64 { F64 } else { F32 });
        let encode = |value| format.encode(value, Rounding::NearestEven, false);
        let value = match *operand {
            Operand::Register(register) => return Some(Source::Register(register)),
            Operand::Not(register) => {
                return Some(self.temporary([Source::Register(register)], |[a]| !a));
            }
            Operand::Symbol(ref symbol, offset) => return self.address_of(symbol, offset),
            Operand::Special(ref name) => {
                let target = self.scope.new_register();
                return self.read_special(target, name).map(|()| Source::Register(target));
            }
            Operand::Integer(value) if matches!(of.kind, Kind::Float(F32 | F64)) => {
                encode(value as i64 as f64)
            }
            Operand::Integer(value) => value,
            Operand::Single(bits) if format == F32 => bits.into(),
            Operand::Single(bits) => encode(f32::from_bits(bits).into()),
            Operand::Double(value) => encode(value),
            _ => return None,
        };
        Some(self.builder.constant(value))
    }

    pub fn source(&mut self, of: Type) -> Option<Source> {
        self.operand().and_then(|operand| self.source_of(operand, of))
    }

    pub fn sources<const N: usize>(&mut self, of: Type) -> Option<[Source; N]> {
        (0..N).map(|_| self.source(of)).collect::<Option<Vec<_>>>()?.try_into().ok()
    }

    pub fn sources_of(&mut self, list: &Operand, of: Type) -> Option<Vec<Source>> {
        elements(list).iter().map(|element| self.source_of(element, of)).collect()
    }

    pub fn literal(&mut self) -> Option<u64> {
        if let &Operand::Integer(value) = self.operand()? { Some(value) } else { None }
    }

    fn locate(&mut self, symbol: &Symbol) -> Option<Location> {
        let location = self.scope.locate(self.builder, symbol);
        if let (None, Symbol::Outer(name)) = (location, symbol) {
            self.problem =
                Some(format!("uses {name}, which neither its module nor the simulator defines"));
        }
        location
    }

    /// The address within the symbol's own state space.
    fn address_of(&mut self, symbol: &Symbol, offset: u64) -> Option<Source> {
        Some(match self.locate(symbol)? {
            Location::Fixed(_, address) => self.builder.constant(address.wrapping_add(offset)),
            Location::Variable(address) if offset == 0 => address,
            Location::Variable(address) => {
                self.temporary([address], move |[a]| a.wrapping_add(offset))
            }
            Location::InFrame(start) => {
                let target = self.scope.new_register();
                self.fill(target, move |threads| {
                    [(threads.frame.local as u64 + start).wrapping_add(offset); WARP]
                });
                Source::Register(target)
            }
        })
    }

    /// Takes an address in brackets, in the state space of `window`.
    pub fn place(&mut self, window: Option<u64>) -> Option<Place> {
        let Operand::Address { base, offset, more } = self.operand()? else { return None };
        more.is_empty().then_some(())?;
        let mut place = Place {
            base: self.builder.constant(0),
            offset: *offset,
            window: window.unwrap_or(0),
            is_in_frame: false,
        };
        let start = match &**base {
            Operand::Symbol(symbol, start) => {
                self.locate(symbol)?.apply_to(&mut place).wrapping_add(*start)
            }
            other => self.source_of(other, U64).map(|base| place.base = base).map(|()| 0)?,
        };
        Some(Place { offset: offset.wrapping_add(start), ..place })
    }

    pub fn emit(&mut self, action: Action) {
        self.builder.program.operations.push(Operation { guard: self.guard, action });
    }

    /// Emits a jump back to this instruction, for the threads in which `predicate` holds.
    pub fn repeat_while(&mut self, predicate: usize) {
        self.builder
            .program
            .operations
            .push(Operation { guard: Some((predicate, false)), action: Action::Jump(self.index) });
    }

    pub fn effect(&mut self, effect: impl Fn(&mut Threads) -> Result + Send + Sync + 'static) {
        self.emit(Action::Effect(Box::new(effect)));
    }

    /// Emits the writing of values that depend on more than operands.
    pub fn fill(
        &mut self,
        target: usize,
        values: impl Fn(&mut Threads) -> [u64; WARP] + Send + Sync + 'static,
    ) {
        self.effect(move |threads| {
            let values = values(threads);
            threads.write(target, &values);
            Ok(())
        });
    }

    /// Emits `target = function(sources)`. It is also called for inactive lanes, with any values.
    pub fn compute<const N: usize>(
        &mut self,
        target: usize,
        sources: [Source; N],
        function: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
    ) {
        self.emit_function(target, sources, lanewise(function));
    }

    pub fn emit_function<const N: usize>(
        &mut self,
        target: usize,
        sources: [Source; N],
        function: Function,
    ) {
        self.emit(Action::Compute {
            target,
            sources: std::array::from_fn(|index| sources[index % N]),
            function,
        });
    }

    pub fn temporary<const N: usize>(
        &mut self,
        sources: [Source; N],
        function: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
    ) -> Source {
        let target = self.scope.new_register();
        self.compute(target, sources, function);
        Source::Register(target)
    }

    /// For the usual instruction, whose operands are a target and `N` sources of one type.
    pub fn map<const N: usize>(
        &mut self,
        of: Type,
        function: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
    ) -> Option<()> {
        let (target, sources) = (self.target()?, self.sources(of)?);
        self.compute(target, sources, function);
        Some(())
    }

    /// As [`Self::compute`], with several results. Those that have no target are dropped.
    pub fn compute_many<const N: usize, const M: usize>(
        &mut self,
        targets: Vec<usize>,
        sources: [Source; N],
        function: impl Fn([u64; N]) -> [u64; M] + Send + Sync + 'static,
    ) -> Option<()> {
        (targets.len() <= M).then(|| {
            self.effect(move |threads| {
                for lane in lanes(threads.mask) {
                    let results = function(array_of(|index| threads.read(sources[index])[lane]));
                    targets
                        .iter()
                        .zip(results)
                        .for_each(|(&target, result)| threads.register(target)[lane] = result);
                }
                Ok(())
            })
        })
    }
}

impl Location {
    /// A symbol is in its own state space, even where the instruction's is generic. Returns its offset.
    fn apply_to(self, place: &mut Place) -> u64 {
        let start;
        (start, place.base, place.window, place.is_in_frame) = match self {
            Self::Fixed(Space::Shared, start) => (start, place.base, SHARED, false),
            Self::Fixed(Space::Parameter, start) => (start, place.base, PARAMETERS, false),
            Self::Fixed(_, start) => (start, place.base, 0, false),
            Self::Variable(address) => (0, address, 0, false),
            Self::InFrame(start) => (start, place.base, LOCAL, true),
        };
        start
    }
}
