//! Reduces a kernel's tree to a [`Program`].

use super::program::*;
use crate::tree::{self, Function, Module, Symbol, size_of_type};

/// A longer kernel would take longer to follow than to launch.
const MOST_INSTRUCTIONS: usize = 20_000;
const POSITIONS: [&str; 4] = ["%tid", "%ntid", "%ctaid", "%nctaid"];
const CLOCKS: [&str; 4] = ["%clock", "%clock64", "%globaltimer", "%globaltimer_lo"];

impl Program {
    /// One of the module's kernels, if it can be understood.
    pub fn of(module: &Module, kernel: &Function) -> Option<Self> {
        let body =
            module.body(kernel).ok().filter(|it| it.instructions.len() <= MOST_INSTRUCTIONS)?;
        let (parameters, registers) = (kernel.parameter_layout(), body.registers);
        let mut program = Self { parameters, registers, ..Self::default() };
        for instruction in &body.instructions {
            let instruction = program.lower(instruction)?;
            program.may_idle |= matches!(instruction.action, Action::ReadClock | Action::Sleep(_));
            program.instructions.push(instruction);
        }
        Some(program)
    }

    fn lower(&mut self, instruction: &tree::Instruction) -> Option<Instruction> {
        let (words, operands) =
            (Vec::from_iter(instruction.opcode.split('.')), &instruction.operands[..]);
        let action = match (words[0], operands) {
            ("bra", &[tree::Operand::Label(target)]) => Action::Jump(target),
            // The targets of an indirect jump are not followed, so neither is the rest of the thread.
            ("bra" | "ret" | "exit" | "trap" | "brx", _) => Action::Return,
            ("ld" | "ldu" | "st" | "atom" | "red", _) => self.access(&words, operands)?,
            ("call" | "cp" | "wmma" | "multimem" | "sust", _) => Action::Opaque,
            ("membar" | "fence", _) => {
                self.signals |= words.contains(&"sys");
                Action::Other
            }
            ("mov", [_, tree::Operand::Special(name)]) if CLOCKS.contains(&&**name) => {
                Action::ReadClock
            }
            ("nanosleep", [time]) => Action::Sleep(self.operand(time)),
            _ => self.compute(&words, operands).unwrap_or(Action::Other),
        };
        let results = match operands.first().filter(|_| words[0] != "nanosleep") {
            Some(tree::Operand::List(parts)) => parts,
            first => first.map_or(&[][..], std::slice::from_ref),
        };
        let target = |result: &tree::Operand| match *result {
            tree::Operand::Register(register) => Some(register),
            // The other parts of a vector must keep their places.
            tree::Operand::Sink => {
                self.registers += 1;
                Some(self.registers - 1)
            }
            _ => None,
        };
        let targets = results.iter().filter_map(target).collect();
        let guard = instruction.guard.as_ref().map_or(Operand::Number(1), |it| self.operand(it));
        Some(Instruction { guard, targets, action })
    }

    fn access(&mut self, words: &[&str], operands: &[tree::Operand]) -> Option<Action> {
        let has = |any: &[&str]| words.iter().any(|word| any.iter().any(|w| word.starts_with(w)));
        let address = operands.iter().find_map(|operand| match operand {
            tree::Operand::Address { base, offset, .. } => {
                Some(Address { base: self.operand(base), offset: *offset })
            }
            _ => None,
        })?;
        let element = words.iter().rev().find_map(|word| size_of_type(word))?;
        let count = words.iter().find_map(|word| word.strip_prefix('v')?.parse().ok()).unwrap_or(1);
        if has(&["param"]) && words[0] == "ld" {
            let is_signed = words.last()?.starts_with('s');
            let bits = 8 * element.min(8) as u32;
            return Some(Action::LoadParameter(Integer { bits, is_signed }, address));
        } else if has(&["param", "shared", "local", "const"]) {
            return Some(Action::Other);
        }
        let is_ordered = has(&["volatile", "relaxed", "acquire", "release", "mmio"]);
        let only_reads = operands.last() == Some(&tree::Operand::Integer(0));
        let kind = match words[0] {
            "st" => AccessKind::Store,
            "atom" if has(&["cas", "exch"]) || only_reads => AccessKind::Poll,
            "atom" | "red" => AccessKind::Atomic,
            _ if is_ordered || has(&["cv"]) => AccessKind::Poll,
            _ => AccessKind::Load,
        };
        self.has_atomics |= matches!(words[0], "atom" | "red");
        self.signals |= !words[0].starts_with("ld") && has(&["volatile", "mmio", "sys"]);
        Some(Action::Access(MemoryAccess { address, size: element * count, kind }))
    }

    /// `None` for an instruction whose result is not followed.
    fn compute(&self, words: &[&str], operands: &[tree::Operand]) -> Option<Action> {
        let (integer, [tree::Operand::Register(_), rest @ ..]) =
            (integer(words.last()?)?, operands)
        else {
            return None;
        };
        let mut sources = [Operand::Number(0); 3];
        for (source, operand) in sources.iter_mut().zip(rest) {
            *source = self.operand(operand);
        }
        let is_after = |less, equal, greater| Operator::Compare([less, equal, greater]);
        let operator = match words[..words.len() - 1] {
            ["mov"] | ["cvta", "global"] | ["cvta", "to", "global"] => Operator::Move,
            ["cvta", "param"] | ["cvta", "to", "param"] => Operator::Move,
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

    fn operand(&self, operand: &tree::Operand) -> Operand {
        let position = |name: &str| {
            let (name, axis) = name.split_once('.')?;
            let axis = ["x", "y", "z"].iter().position(|&known| known == axis)?;
            Some(Operand::Position(POSITIONS.iter().position(|&known| known == name)?, axis))
        };
        match *operand {
            tree::Operand::Register(register) => Operand::Register(register),
            tree::Operand::Not(register) => Operand::Not(register),
            tree::Operand::Integer(number) => Operand::Number(number),
            tree::Operand::Special(ref name) => position(name).unwrap_or(Operand::Unknown),
            tree::Operand::Symbol(Symbol::Parameter(index), offset) => Operand::Number(
                (PARAMETER_BASE + self.parameters[index].start as u64).wrapping_add(offset),
            ),
            _ => Operand::Unknown,
        }
    }
}

fn integer(name: &str) -> Option<Integer> {
    if name == "pred" {
        return Some(Integer { bits: 1, is_signed: false });
    }
    let bits = name.strip_prefix(['b', 'u', 's'])?.parse().ok()?;
    [8, 16, 32, 64].contains(&bits).then_some(Integer { bits, is_signed: name.starts_with('s') })
}
