//! Reads one kernel of a PTX module.

use rustc_hash::FxHashMap;

use crate::program::*;

/// A longer kernel would take longer to follow than to launch.
const MOST_INSTRUCTIONS: usize = 20_000;
const POSITIONS: [&str; 4] = ["%tid", "%ntid", "%ctaid", "%nctaid"];

/// The kernel called `name`, if the module has it and it can be understood.
pub fn entry(module: &str, name: &str) -> Option<Program> {
    let mut entries = module.split(".entry").skip(1);
    let text = entries.find_map(|text| {
        text.trim_start().strip_prefix(name).filter(|rest| rest.trim_start().starts_with('('))
    })?;
    // Neither a comment nor a `.loc` ends with a semicolon.
    let lines = text.lines().map(|line| line.split("//").next().unwrap_or_default().trim());
    let text = lines.filter(|line| !line.starts_with(".loc\t") && !line.starts_with(".loc "));
    let text = text.collect::<Vec<_>>().join(" ");
    let (parameters, rest) = text.split_once('(')?.1.split_once(')')?;

    let mut parser = Parser::default();
    for declaration in parameters.split(',').filter(|text| !text.trim().is_empty()) {
        parser.add_parameter(declaration)?;
    }
    parser.add_body(body(rest)?)?;
    Some(parser.program)
}

/// What is between the first brace and the one that closes it.
fn body(text: &str) -> Option<&str> {
    let (text, mut depth) = (text.split_once('{')?.1, 1);
    let end = text.find(|c| {
        depth += i32::from(c == '{') - i32::from(c == '}');
        depth == 0
    });
    Some(&text[..end?])
}

#[derive(Default)]
struct Parser<'a> {
    program: Program,
    parameters: FxHashMap<&'a str, usize>,
    registers: FxHashMap<&'a str, usize>,
    labels: FxHashMap<&'a str, usize>,
}

impl<'a> Parser<'a> {
    /// Takes a declaration such as `.param .align 8 .b8 name[24]`.
    fn add_parameter(&mut self, declaration: &'a str) -> Option<()> {
        let words: Vec<&str> = declaration.split_whitespace().collect();
        let element = words.iter().find_map(|word| type_size(word.strip_prefix('.')?))?;
        let last = *words.last()?;
        let (name, count) =
            last.strip_suffix(']').map_or(Some((last, "1")), |w| w.split_once('['))?;
        // After `.ptr`, an alignment is that of what the parameter points to.
        let own = words.split(|&word| word == ".ptr").next()?;
        let stated = own.windows(2).find(|pair| pair[0] == ".align");
        let alignment = stated.map_or(Some(element), |pair| pair[1].parse().ok())?;
        let end = self.program.parameters.last().map_or(0, |last| last.end);
        let start = end.checked_next_multiple_of(alignment)?;
        self.program.parameters.push(start..start + element * count.parse::<u16>().ok()? as usize);
        self.parameters.insert(name, start);
        Some(())
    }

    fn add_body(&mut self, body: &'a str) -> Option<()> {
        let mut statements = Vec::new();
        for mut statement in body.split(';') {
            loop {
                statement = statement.trim_start_matches([' ', '\t', '{', '}']);
                let is_label = |text: &str| text.trim_end().chars().all(is_name_character);
                match statement.split_once(':').filter(|&(label, _)| is_label(label)) {
                    // Inline assembly may use one label in several blocks.
                    Some((label, _)) if self.labels.contains_key(label) => return None,
                    Some((label, rest)) => {
                        self.labels.insert(label, statements.len());
                        statement = rest;
                    }
                    None => break,
                }
            }
            if !statement.is_empty() && !statement.starts_with('.') {
                statements.push(statement);
            }
        }
        (statements.len() <= MOST_INSTRUCTIONS).then_some(())?;
        for statement in statements {
            let instruction = self.instruction(statement)?;
            self.program.instructions.push(instruction);
        }
        self.program.registers = self.registers.len();
        Some(())
    }

    fn instruction(&mut self, statement: &'a str) -> Option<Instruction> {
        let first_word = |text: &'a str| text.split_once([' ', '\t']).unwrap_or((text, ""));
        let (guard, statement) = match statement.strip_prefix('@').map(first_word) {
            Some((predicate, rest)) => (self.operand(predicate), rest.trim_start()),
            None => (Operand::Number(1), statement),
        };
        let (opcode, operands) = first_word(statement);
        let (words, operands): (Vec<&str>, _) = (opcode.split('.').collect(), split(operands));
        let action = match words[0] {
            "bra" => Action::Jump(*self.labels.get(operands.first()?)?),
            // The targets of an indirect jump are not followed, so neither is the rest of the thread.
            "ret" | "exit" | "trap" | "brx" => Action::Return,
            "ld" | "ldu" | "st" | "atom" | "red" => self.access(&words, &operands)?,
            "call" | "cp" | "wmma" | "multimem" | "sust" => Action::Opaque,
            "membar" | "fence" => {
                self.program.signals |= words.contains(&"sys");
                Action::Other
            }
            _ => self.compute(&words, &operands).unwrap_or(Action::Other),
        };
        let sets_nothing = matches!(action, Action::Jump(_)) || words[0] == "nanosleep";
        let first = operands.first().filter(|first| !sets_nothing && !first.starts_with('['));
        let names = first.iter().flat_map(|first| first.split(['{', '}', '(', ')', ',', '|']));
        let names = names.map(str::trim).filter(|name| !name.is_empty());
        let targets = names.map(|name| self.register(name)).collect();
        Some(Instruction { guard, targets, action })
    }

    fn access(&mut self, words: &[&str], operands: &[&'a str]) -> Option<Action> {
        let has = |any: &[&str]| words.iter().any(|word| any.iter().any(|w| word.starts_with(w)));
        let text = operands.iter().find_map(|text| text.strip_prefix('[')?.split(']').next())?;
        let (base, offset) = text.split_once('+').unwrap_or((text, "0"));
        let address = Address { base: self.operand(base.trim()), offset: number(offset.trim())? };
        let element = words.iter().rev().find_map(|word| type_size(word))?;
        let count = words.iter().find_map(|word| word.strip_prefix('v')?.parse().ok()).unwrap_or(1);
        if has(&["param"]) && words[0] == "ld" {
            let is_signed = words.last()?.starts_with('s');
            let bits = 8 * element.min(8) as u32;
            return Some(Action::LoadParameter(Integer { bits, is_signed }, address));
        } else if has(&["param", "shared", "local", "const"]) {
            return Some(Action::Other);
        }
        let is_ordered = has(&["volatile", "relaxed", "acquire", "release", "mmio"]);
        let only_reads = operands.last() == Some(&"0");
        let kind = match words[0] {
            "st" => AccessKind::Store,
            "atom" if has(&["cas", "exch"]) || only_reads => AccessKind::Poll,
            "atom" | "red" => AccessKind::Atomic,
            _ if is_ordered || has(&["cv"]) => AccessKind::Poll,
            _ => AccessKind::Load,
        };
        self.program.has_atomics |= matches!(words[0], "atom" | "red");
        self.program.signals |= !words[0].starts_with("ld") && has(&["volatile", "mmio", "sys"]);
        Some(Action::Access(MemoryAccess { address, size: element * count, kind }))
    }

    /// `None` for an instruction whose result is not followed.
    fn compute(&mut self, words: &[&str], operands: &[&'a str]) -> Option<Action> {
        let integer = integer(words.last()?)?;
        if operands.first()?.contains(['{', '|']) {
            return None;
        }
        let mut sources = [Operand::Number(0); 3];
        for (source, text) in sources.iter_mut().zip(&operands[1..]) {
            *source = self.operand(text);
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

    /// A name that no instruction sets, such as a variable's or `%clock`, stays an unknown register.
    fn operand(&mut self, text: &'a str) -> Operand {
        let position = text.split_once('.').and_then(|(name, axis)| {
            let which = POSITIONS.iter().position(|&known| known == name)?;
            Some(Operand::Position(which, "xyz".find(axis)?))
        });
        match (position, number(text), self.parameters.get(text)) {
            (Some(position), ..) => position,
            (_, Some(number), _) => Operand::Number(number),
            (.., Some(&offset)) => Operand::Number(PARAMETER_BASE + offset as u64),
            _ if text.starts_with('!') => Operand::Not(self.register(&text[1..])),
            _ if text.chars().all(is_name_character) => Operand::Register(self.register(text)),
            _ => Operand::Unknown,
        }
    }

    fn register(&mut self, name: &'a str) -> usize {
        let next = self.registers.len();
        *self.registers.entry(name).or_insert(next)
    }
}

/// Splits at the commas that are in no brackets.
fn split(operands: &str) -> Vec<&str> {
    let mut depth = 0;
    let is_separator = |c| {
        depth += i32::from("{[(".contains(c)) - i32::from("}])".contains(c));
        c == ',' && depth == 0
    };
    operands.split(is_separator).map(str::trim).filter(|text| !text.is_empty()).collect()
}

fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_$%".contains(c)
}

fn number(text: &str) -> Option<u64> {
    let digits = text.trim_start_matches('-').trim_end_matches('U');
    let value = match digits.strip_prefix("0x").or(digits.strip_prefix("0X")) {
        Some(hexadecimal) => u64::from_str_radix(hexadecimal, 16).ok()?,
        None => digits.parse().ok()?,
    };
    Some(if text.starts_with('-') { value.wrapping_neg() } else { value })
}

fn integer(name: &str) -> Option<Integer> {
    if name == "pred" {
        return Some(Integer { bits: 1, is_signed: false });
    }
    let bits = name.strip_prefix(['b', 'u', 's'])?.parse().ok()?;
    [8, 16, 32, 64].contains(&bits).then_some(Integer { bits, is_signed: name.starts_with('s') })
}

/// The size in bytes of a type such as `u32`, `bf16` or `f16x2`.
fn type_size(name: &str) -> Option<usize> {
    let (name, count) = name.strip_suffix("x2").map_or((name, 1), |name| (name, 2));
    let bits: usize =
        name.strip_prefix("bf").or(name.strip_prefix(['b', 'u', 's', 'f']))?.parse().ok()?;
    [8, 16, 32, 64, 128].contains(&bits).then_some(count * bits / 8)
}
