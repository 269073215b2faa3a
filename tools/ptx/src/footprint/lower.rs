//! Reduces a kernel's tree to a [`Program`]. The functions that it calls are inlined.

use std::collections::BTreeMap;

use super::program::*;
use crate::link::{Code, Item};
use crate::tree::{self, Space, Symbol, size_of_type};

/// A longer kernel would take longer to follow than to launch.
const MOST_INSTRUCTIONS: usize = 20_000;
/// Calls that are nested more deeply are not followed. That also ends a recursion.
const DEEPEST_CALL: usize = 4;
const POSITIONS: [&str; 4] = ["%tid", "%ntid", "%ctaid", "%nctaid"];
const CLOCKS: [&str; 4] = ["%clock", "%clock64", "%globaltimer", "%globaltimer_lo"];

impl Program {
    /// One of the module's kernels, if it can be understood.
    pub fn of(code: &Code, kernel: Item) -> Option<Self> {
        let parameters = code.function(kernel)?.parameter_layout();
        let program = Self { parameters, ..Self::default() };
        let mut lowering = Lowering { code, program, slots: BTreeMap::new(), variables: 0 };
        let body = lowering.body_of(kernel)?;
        lowering.function(kernel.file, &body, None)?;
        lowering.program.trace_roots();
        Some(lowering.program)
    }
}

struct Lowering<'a> {
    code: &'a Code,
    program: Program,
    /// A register for each piece of a call's arguments and results, by its variable, offset and size.
    slots: BTreeMap<(usize, u64, usize), usize>,
    /// How many variables the functions so far have declared.
    variables: usize,
}

/// The kernel, or one inlined call of a function.
struct Frame<'a> {
    file: usize,
    body: &'a tree::Body,
    /// What is added to the numbers of its registers, and to those of its variables.
    first_register: usize,
    first_variable: usize,
    /// `None` for the kernel.
    call: Option<Call>,
}

/// The caller's variables that a function's parameters and results stand for.
struct Call {
    arguments: Vec<usize>,
    results: Vec<usize>,
    depth: usize,
}

impl Frame<'_> {
    /// The number of a variable that passes a value between functions.
    fn variable(&self, operand: &tree::Operand) -> Option<usize> {
        match *operand {
            tree::Operand::Symbol(Symbol::Inner(index), 0) => Some(self.first_variable + index),
            tree::Operand::Symbol(Symbol::Parameter(index), 0) => {
                self.call.as_ref()?.arguments.get(index).copied()
            }
            tree::Operand::Symbol(Symbol::Result(index), 0) => {
                self.call.as_ref()?.results.get(index).copied()
            }
            _ => None,
        }
    }
}

impl Lowering<'_> {
    /// The function's body, if there is room for it.
    fn body_of(&self, item: Item) -> Option<tree::Body> {
        let body = self.code.files[item.file].body(self.code.function(item)?).ok()?;
        let room = MOST_INSTRUCTIONS.saturating_sub(self.program.instructions.len());
        (body.instructions.len() <= room).then_some(body)
    }

    fn function(&mut self, file: usize, body: &tree::Body, call: Option<Call>) -> Option<()> {
        let frame = Frame {
            file,
            body,
            first_register: self.program.registers,
            first_variable: self.variables,
            call,
        };
        self.program.registers += body.registers;
        self.variables += body.variables.len();
        // Until the function's end is known, its jumps name the instructions of its own body.
        let (mut starts, mut jumps) = (Vec::new(), Vec::new());
        for instruction in &body.instructions {
            starts.push(self.program.instructions.len());
            let words = Vec::from_iter(instruction.opcode.split('.'));
            let guard = match &instruction.guard {
                Some(guard) => self.operand(&frame, guard),
                None => Operand::Number(1),
            };
            let target = match (words[0], &instruction.operands[..]) {
                ("bra", &[tree::Operand::Label(target)]) => Some(target),
                ("ret", _) => frame.call.as_ref().map(|_| body.instructions.len()),
                _ => None,
            };
            if let Some(target) = target {
                jumps.push((self.program.instructions.len(), target));
                self.emit(guard, Vec::new(), Action::Jump(target), Vec::new());
            } else {
                self.instruction(&frame, guard, &words, &instruction.operands)?;
            }
        }
        starts.push(self.program.instructions.len());
        for (jump, target) in jumps {
            self.program.instructions[jump].action = Action::Jump(*starts.get(target)?);
        }
        Some(())
    }

    fn emit(&mut self, guard: Operand, targets: Vec<usize>, action: Action, leaks: Vec<Operand>) {
        self.program.may_idle |= matches!(action, Action::ReadClock | Action::Sleep(_));
        self.program.instructions.push(Instruction { guard, targets, action, leaks });
    }

    fn instruction(
        &mut self,
        frame: &Frame,
        guard: Operand,
        words: &[&str],
        operands: &[tree::Operand],
    ) -> Option<()> {
        let action = match (words[0], operands) {
            ("call", _) => return self.call(frame, guard, operands),
            ("ld" | "st", _) if self.pass_value(frame, guard, words, operands).is_some() => {
                return Some(());
            }
            // The targets of an indirect jump are not followed, so neither is the rest of the thread.
            ("bra" | "ret" | "exit" | "trap" | "brx", _) => Action::Return,
            ("ld" | "ldu" | "st" | "atom" | "red", _) => self.access(frame, words, operands)?,
            ("cp", _) => self.asynchronous_copy(frame, words, operands),
            ("tex" | "tld4" | "suld" | "sust" | "sured", _) => Action::Texture {
                handle: self.addresses(frame, operands).first()?.base,
                is_surface: words[0].starts_with("su"),
                writes: matches!(words[0], "sust" | "sured"),
            },
            ("wmma" | "multimem", _) => Action::Opaque,
            ("membar" | "fence", _) => {
                self.program.signals |= words.contains(&"sys");
                Action::Other
            }
            ("mov", [_, tree::Operand::Special(name)]) if CLOCKS.contains(&&**name) => {
                Action::ReadClock
            }
            ("nanosleep", [time]) => Action::Sleep(self.operand(frame, time)),
            _ => self.compute(frame, words, operands).unwrap_or(Action::Other),
        };
        let has_results = words[0] != "nanosleep"
            && !matches!(operands.first(), None | Some(tree::Operand::Address { .. }));
        let (results, sources) = operands.split_at(has_results.into());
        let targets = results.iter().flat_map(elements).filter_map(|it| self.target(frame, it));
        let targets = targets.collect();
        let leaks = sources.iter().flat_map(elements).map(|source| match (&action, source) {
            (Action::Compute(..), _) => Operand::Unknown,
            (Action::Opaque, tree::Operand::Address { base, .. }) => self.operand(frame, base),
            _ => self.operand(frame, source),
        });
        let leaks = leaks.filter(|leak| !matches!(leak, Operand::Unknown)).collect();
        self.emit(guard, targets, action, leaks);
        Some(())
    }

    fn call(&mut self, frame: &Frame, guard: Operand, operands: &[tree::Operand]) -> Option<()> {
        let at = operands.iter().position(|it| !matches!(it, tree::Operand::List(_)))?;
        let [results, arguments] = [&operands[..at], &operands[at + 1..]].map(|lists| {
            let list = lists.first().map_or(&[][..], elements);
            Vec::from_iter(list.iter().map_while(|operand| frame.variable(operand)))
        });
        let depth = frame.call.as_ref().map_or(1, |call| call.depth + 1);
        let callee = match (&operands[at], guard) {
            (tree::Operand::Symbol(Symbol::Outer(name), _), Operand::Number(_)) => {
                self.code.resolve(frame.file, name).filter(|_| depth <= DEEPEST_CALL)
            }
            _ => None,
        };
        if let Some((callee, body)) = callee.and_then(|it| Some((it, self.body_of(it)?))) {
            return self.function(callee.file, &body, Some(Call { arguments, results, depth }));
        }
        let passed = arguments.iter().flat_map(|&variable| self.slots_of(variable));
        let leaks = passed.map(Operand::Register).collect();
        self.emit(guard, Vec::new(), Action::Opaque, leaks);
        Some(())
    }

    fn slots_of(&self, variable: usize) -> impl Iterator<Item = usize> {
        let slots = self.slots.range((variable, 0, 0)..(variable + 1, 0, 0));
        slots.map(|(_, &register)| register)
    }

    /// Turns a load or a store of a call's argument or result into moves. `None` for any other access.
    fn pass_value(
        &mut self,
        frame: &Frame,
        guard: Operand,
        words: &[&str],
        operands: &[tree::Operand],
    ) -> Option<()> {
        let ([tree::Operand::Address { base, offset, .. }, data]
        | [data, tree::Operand::Address { base, offset, .. }]) = operands
        else {
            return None;
        };
        words.iter().any(|word| word.starts_with("param")).then_some(())?;
        let (variable, size) = (frame.variable(base)?, size_of_type(words.last()?)?);
        let of =
            Integer { bits: 8 * size.min(8) as u32, is_signed: words.last()?.starts_with('s') };
        for (index, element) in (0..).zip(elements(data)) {
            let key = (variable, offset.wrapping_add(index * size as u64), size);
            let slot = *self.slots.entry(key).or_insert_with(|| self.program.new_register());
            let (target, source) = match words[0] {
                "st" => (Some(slot), self.operand(frame, element)),
                _ => (self.target(frame, element), Operand::Register(slot)),
            };
            let sources = [source, Operand::Number(0), Operand::Number(0)];
            let action = Action::Compute(Operator::Move, of, sources);
            self.emit(guard, Vec::from_iter(target), action, Vec::new());
        }
        Some(())
    }

    fn access(
        &mut self,
        frame: &Frame,
        words: &[&str],
        operands: &[tree::Operand],
    ) -> Option<Action> {
        let has = |any: &[&str]| words.iter().any(|word| any.iter().any(|w| word.starts_with(w)));
        let address = *self.addresses(frame, operands).first()?;
        let element = words.iter().rev().find_map(|word| size_of_type(word))?;
        let count = words.iter().find_map(|word| word.strip_prefix('v')?.parse().ok()).unwrap_or(1);
        if has(&["param"]) && words[0] == "ld" && frame.call.is_none() {
            let is_signed = words.last()?.starts_with('s');
            let bits = 8 * element.min(8) as u32;
            return Some(Action::LoadParameter(Integer { bits, is_signed }, address));
        } else if has(&["param", "shared", "local"]) {
            return Some(Action::Other);
        }
        let is_ordered = has(&["volatile", "relaxed", "acquire", "release", "mmio"]);
        let only_reads = operands.last() == Some(&tree::Operand::Integer(0));
        let (access, polls) = match words[0] {
            "st" if !is_ordered => (Access::Write, false),
            "st" | "red" => (Access::AtomicWrite, false),
            "atom" => (Access::AtomicWrite, has(&["cas", "exch"]) || only_reads),
            _ => (Access::Read, is_ordered || has(&["cv"])),
        };
        self.program.may_poll |= polls;
        self.program.has_atomics |= matches!(words[0], "atom" | "red");
        self.program.signals |= !words[0].starts_with("ld") && has(&["volatile", "mmio", "sys"]);
        let size = Operand::Number((element as u64).checked_mul(count)?);
        Some(Action::Access(MemoryAccess { address, size, access, polls, roots: 0 }))
    }

    /// The access to global memory that `cp.async` or one of its relatives makes.
    fn asynchronous_copy(
        &mut self,
        frame: &Frame,
        words: &[&str],
        operands: &[tree::Operand],
    ) -> Action {
        let spaces = words.iter().filter(|word| **word == "global" || word.starts_with("shared"));
        let end = spaces.take(2).position(|&space| space == "global");
        let addresses = self.addresses(frame, operands);
        let address = match end.and_then(|end| addresses.get(end)) {
            _ if words.contains(&"prefetch") => return Action::Other,
            _ if words.contains(&"tensor") || words.contains(&"cp_mask") => return Action::Opaque,
            Some(&address) => address,
            None => return Action::Other,
        };
        // A fourth operand says how much of the source is read, or is a predicate that says to read none.
        let has_source_size = !words.contains(&"bulk")
            && operands.len() > 3 + usize::from(words.contains(&"L2::cache_hint"));
        let size = operands.get(2 + usize::from(has_source_size));
        let size = match size {
            Some(tree::Operand::Register(register)) if frame.body.predicates.contains(register) => {
                Operand::Unknown
            }
            Some(tree::Operand::Not(_)) | None => Operand::Unknown,
            Some(size) => self.operand(frame, size),
        };
        let access = match end {
            _ if words.contains(&"reduce") => Access::AtomicWrite,
            Some(0) => Access::Write,
            _ => Access::Read,
        };
        Action::Access(MemoryAccess { address, size, access, polls: false, roots: 0 })
    }

    /// `None` for an instruction whose result is not followed.
    fn compute(
        &mut self,
        frame: &Frame,
        words: &[&str],
        operands: &[tree::Operand],
    ) -> Option<Action> {
        let (integer, [tree::Operand::Register(_), rest @ ..]) =
            (integer(words.last()?)?, operands)
        else {
            return None;
        };
        // A `mov` that packs a vector has a list as its source.
        (!rest.iter().any(|source| matches!(source, tree::Operand::List(_)))).then_some(())?;
        let mut sources = [Operand::Number(0); 3];
        for (source, operand) in sources.iter_mut().zip(rest) {
            *source = self.operand(frame, operand);
        }
        let is_after = |less, equal, greater| Operator::Compare([less, equal, greater]);
        let operator = match words[..words.len() - 1] {
            ["mov"] | ["cvta", .., "global" | "const" | "param"] => Operator::Move,
            ["cvt", to] => Operator::Convert(self::integer(to)?),
            ["add"] => Operator::Add,
            ["sub"] => Operator::Subtract,
            ["neg"] => {
                sources.swap(0, 1);
                Operator::Subtract
            }
            ["not"] => {
                sources[1] = Operand::Number(u64::MAX);
                Operator::Xor
            }
            ["mul" | "mad", "lo"] => Operator::MultiplyLow,
            ["mul" | "mad", "wide"] => Operator::MultiplyWide,
            ["mul" | "mad", "hi"] => Operator::MultiplyHigh,
            ["div"] => Operator::Divide,
            ["rem"] => Operator::Remainder,
            ["min"] => Operator::Minimum,
            ["max"] => Operator::Maximum,
            ["and"] => Operator::And,
            ["or"] => Operator::Or,
            ["xor"] => Operator::Xor,
            ["shl"] => Operator::ShiftLeft,
            ["shr"] => Operator::ShiftRight,
            ["selp"] => Operator::Select,
            ["setp", "eq"] => is_after(false, true, false),
            ["setp", "ne"] => is_after(true, false, true),
            ["setp", "lt" | "lo"] => is_after(true, false, false),
            ["setp", "le" | "ls"] => is_after(true, true, false),
            ["setp", "gt" | "hi"] => is_after(false, false, true),
            ["setp", "ge" | "hs"] => is_after(false, true, true),
            _ => return None,
        };
        Some(Action::Compute(operator, integer, sources))
    }

    fn addresses(&mut self, frame: &Frame, operands: &[tree::Operand]) -> Vec<Address> {
        let address = |operand: &tree::Operand| match operand {
            tree::Operand::Address { base, offset, .. } => {
                Some(Address { base: self.operand(frame, base), offset: *offset })
            }
            _ => None,
        };
        operands.iter().filter_map(address).collect()
    }

    fn target(&mut self, frame: &Frame, result: &tree::Operand) -> Option<usize> {
        match *result {
            tree::Operand::Register(register) => Some(frame.first_register + register),
            // The other parts of a vector must keep their places.
            tree::Operand::Sink => Some(self.program.new_register()),
            _ => None,
        }
    }

    fn operand(&mut self, frame: &Frame, operand: &tree::Operand) -> Operand {
        let position = |name: &str| {
            let (name, axis) = name.split_once('.')?;
            let axis = ["x", "y", "z"].iter().position(|&known| known == axis)?;
            Some(Operand::Position(POSITIONS.iter().position(|&known| known == name)?, axis))
        };
        match *operand {
            tree::Operand::Register(register) => Operand::Register(frame.first_register + register),
            tree::Operand::Not(register) => Operand::Not(frame.first_register + register),
            tree::Operand::Integer(number) => Operand::Number(number),
            tree::Operand::Special(ref name) => position(name).unwrap_or(Operand::Unknown),
            tree::Operand::Symbol(Symbol::Parameter(index), offset) if frame.call.is_none() => {
                let start = PARAMETER_BASE + self.program.parameters[index].start as u64;
                Operand::Number(start.wrapping_add(offset))
            }
            tree::Operand::Symbol(Symbol::Outer(ref name), offset) => {
                self.variable(frame.file, name, offset).unwrap_or(Operand::Unknown)
            }
            _ => Operand::Unknown,
        }
    }

    /// An address in a variable, if the driver finds the same one by its name.
    fn variable(&mut self, file: usize, name: &str, offset: u64) -> Option<Operand> {
        let item = self.code.resolve(file, name).filter(|&it| self.code.find(name) == Some(it))?;
        let variable = self.code.variable(item)?;
        matches!(variable.space, Space::Global | Space::Constant).then_some(())?;
        // The CPU shares a managed variable, so its bytes are not claimed. It gets an address at which
        // there is no memory, so that a wait for a flag in it is still seen.
        if variable.is_managed {
            return Some(Operand::Number(offset));
        }
        let names = &mut self.program.variables;
        let index = names.iter().position(|known| known == name).unwrap_or_else(|| {
            names.push(name.into());
            names.len() - 1
        });
        Some(Operand::Variable(index, offset))
    }
}

fn elements(operand: &tree::Operand) -> &[tree::Operand] {
    if let tree::Operand::List(all) = operand { all } else { std::slice::from_ref(operand) }
}

fn integer(name: &str) -> Option<Integer> {
    if name == "pred" {
        return Some(Integer { bits: 1, is_signed: false });
    }
    let bits = name.strip_prefix(['b', 'u', 's'])?.parse().ok()?;
    [8, 16, 32, 64].contains(&bits).then_some(Integer { bits, is_signed: name.starts_with('s') })
}
