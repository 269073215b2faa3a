//! Reads a module's header and declarations.

mod body;
mod tokens;

pub use body::body;
use tokens::{DEEPEST, Result, Tokens};

use crate::Error;
use crate::tree::*;

/// No GPU has room for a larger variable.
const LARGEST_VARIABLE: usize = 1 << 40;

pub fn module(text: &str) -> Result<Module> {
    if text.len() > LARGEST_MODULE {
        return Err(Error {
            line: 1,
            what: format!("the module is larger than {} MiB", LARGEST_MODULE >> 20),
        });
    }
    let tokens = &mut Tokens::new(text, 1);
    let (mut module, mut linkage) = (header(tokens)?, "");
    if !text.is_ascii() {
        let before = text.bytes().take_while(u8::is_ascii).filter(|&byte| byte == b'\n').count();
        return Err(Error {
            line: before as u32 + 1,
            what: "Unexpected non-ASCII character encountered".into(),
        });
    }
    loop {
        let line = tokens.line;
        match tokens.next {
            "" => return Ok(module),
            ".visible" | ".weak" | ".common" | ".extern" => {
                linkage = tokens.advance();
                continue;
            }
            ".address_size" => tokens.skip_line(line),
            ".pragma" => tokens.skip_through(";")?,
            ".file" => {
                tokens.advance();
                module.files.insert(tokens.count()?, unquoted(tokens.advance()));
                tokens.skip_line(line);
            }
            ".section" => {
                while !["{", ""].contains(&tokens.next) {
                    tokens.advance();
                }
                tokens.skip_braces()?;
            }
            ".alias" => {
                tokens.advance();
                let [alias, original] = tokens.list(";", Tokens::name)?[..] else {
                    return Err(tokens.syntax_error());
                };
                let definition = module.definitions.get(original).copied();
                module.definitions.extend(definition.map(|found| (alias.into(), found)));
            }
            ".entry" | ".func" => {
                if let Some(function) = function(tokens)? {
                    module.definitions.insert(
                        function.name.clone(),
                        Definition::Function(module.functions.len()),
                    );
                    module.functions.push(function);
                }
            }
            _ => {
                // Dynamic shared memory is declared as `extern`, and defined nowhere.
                let declared = variables(tokens)?.into_iter();
                for variable in declared
                    .filter(|it| linkage != ".extern" || it.space == Space::Shared && it.size == 0)
                {
                    module.definitions.insert(
                        variable.name.clone(),
                        Definition::Variable(module.variables.len()),
                    );
                    module.variables.push(Variable { is_visible: !linkage.is_empty(), ..variable });
                }
            }
        }
        linkage = "";
    }
}

/// nvcc writes each byte of a path that is not ASCII as a backslash and three octal digits.
fn unquoted(string: &str) -> String {
    let (mut rest, mut bytes) = (string.trim_matches('"').as_bytes(), Vec::new());
    loop {
        let (byte, length) = match *rest {
            [] => return String::from_utf8_lossy(&bytes).into(),
            [b'\\', high @ b'0'..=b'3', middle @ b'0'..=b'7', low @ b'0'..=b'7', ..] => {
                ((high & 7) << 6 | (middle & 7) << 3 | low & 7, 4)
            }
            [b'\\', escaped @ (b'\\' | b'"'), ..] => (escaped, 2),
            [plain, ..] => (plain, 1),
        };
        bytes.push(byte);
        rest = &rest[length..];
    }
}

fn header(tokens: &mut Tokens) -> Result<Module> {
    if !tokens.accept(".version") {
        return Err(Error { line: 0, what: "Binary format is not recognized".into() });
    }
    let numbers = tokens
        .next
        .split_once('.')
        .and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
    let version = numbers.ok_or_else(|| tokens.syntax_error())?;
    tokens.advance();
    if !tokens.accept(".target") {
        return Err(tokens.error("Missing .target directive at start of file"));
    }
    let number =
        tokens.next.strip_prefix("sm_").and_then(|it| it.trim_end_matches(['a', 'f']).parse().ok());
    let target = number.ok_or_else(|| tokens.syntax_error())?;
    tokens.advance();
    while tokens.accept(",") {
        tokens.name()?;
    }
    Ok(Module { version, target, ..Module::default() })
}

/// `None` for one that is only declared.
fn function(tokens: &mut Tokens) -> Result<Option<Function>> {
    let is_kernel = tokens.advance() == ".entry";
    let list = |tokens: &mut Tokens| {
        let parameter = |tokens: &mut Tokens| Declaration::read(tokens)?.variable(tokens);
        if tokens.accept("(") { tokens.list(")", parameter) } else { Ok(Vec::new()) }
    };
    let (results, name, parameters) = (list(tokens)?, tokens.name()?.into(), list(tokens)?);
    let (mut most_threads, mut cluster) = (None, None);
    while tokens.next.starts_with('.') {
        match tokens.advance() {
            ".pragma" => tokens.skip_through(";")?,
            directive => {
                let (mut sides, mut axis) = ([1; 3], 0);
                while tokens.next.starts_with(|c: char| c.is_ascii_digit()) || tokens.accept(",") {
                    (sides[axis % 3], axis) = (tokens.count()?, axis + 1);
                }
                match directive {
                    ".maxntid" | ".reqntid" => {
                        most_threads = sides.into_iter().reduce(u32::saturating_mul)
                    }
                    ".reqnctapercluster" => cluster = Some(sides),
                    _ => {}
                }
            }
        }
    }
    if tokens.accept(";") {
        return Ok(None);
    }
    let body = (tokens.line, tokens.start..tokens.skip_braces()?);
    Ok(Some(Function { name, is_kernel, parameters, results, most_threads, cluster, body }))
}

/// A whole statement that declares some.
fn variables(tokens: &mut Tokens) -> Result<Vec<Variable>> {
    let declaration = Declaration::read(tokens)?;
    tokens.list(";", |tokens| declaration.variable(tokens))
}

/// The directives before a variable's name.
#[derive(Clone, Copy)]
struct Declaration {
    space: Space,
    element: usize,
    is_float: bool,
    is_predicate: bool,
    vector: usize,
    alignment: usize,
    is_managed: bool,
}

impl Declaration {
    fn read(tokens: &mut Tokens) -> Result<Self> {
        let space = match tokens.next {
            ".reg" => Space::Register,
            ".global" | ".tex" => Space::Global,
            ".const" => Space::Constant,
            ".shared" => Space::Shared,
            ".local" => Space::Local,
            ".param" => Space::Parameter,
            _ => return Err(tokens.syntax_error()),
        };
        tokens.advance();
        let mut found = Self {
            space,
            element: 0,
            is_float: false,
            is_predicate: false,
            vector: 1,
            alignment: 1,
            is_managed: false,
        };
        // After `.ptr`, an alignment is that of what the parameter points to.
        let mut is_pointer = false;
        while let Some(word) = tokens.next.strip_prefix('.') {
            tokens.advance();
            match word {
                "align" => {
                    let alignment = tokens.count()? as usize;
                    found.alignment = if is_pointer { found.alignment } else { alignment };
                }
                "attribute" => {
                    tokens.expect("(")?;
                    found.is_managed = tokens.next == ".managed";
                    tokens.skip_through(")")?;
                }
                "ptr" => is_pointer = true,
                "v2" => found.vector = 2,
                "v4" => found.vector = 4,
                "pred" => (found.element, found.is_predicate) = (1, true),
                "texref" | "surfref" | "samplerref" => found.element = 8,
                _ => {
                    found.element = size_of_type(word).unwrap_or(found.element);
                    found.is_float |= ["f32", "f64"].contains(&word);
                }
            }
        }
        if found.element > 0 && found.alignment.is_power_of_two() {
            Ok(found)
        } else {
            Err(tokens.syntax_error())
        }
    }

    /// Reads a name, with its lengths and its first value.
    fn variable(&self, tokens: &mut Tokens) -> Result<Variable> {
        let (name, mut size) = (tokens.name()?.into(), self.element * self.vector);
        let (alignment, Self { space, is_managed, .. }) = (self.alignment.max(size), *self);
        while tokens.accept("[") {
            size = size.saturating_mul(if tokens.next == "]" {
                0
            } else {
                tokens.integer()? as usize
            });
            tokens.expect("]")?;
        }
        let (initial, relocations) = Default::default();
        let mut variable = Variable {
            name,
            space,
            size,
            alignment,
            is_managed,
            is_visible: false,
            initial,
            relocations,
        };
        if tokens.accept("=") {
            self.add_value(tokens, &mut variable, 0)?;
            variable.size = if size == 0 { variable.initial.len() } else { size };
        }
        match variable.size {
            size if size > LARGEST_VARIABLE => {
                Err(tokens.error("the variable is larger than 1 TiB"))
            }
            size if size < variable.initial.len() => {
                Err(tokens.error("the variable has too many values"))
            }
            _ => Ok(variable),
        }
    }

    fn add_value(&self, tokens: &mut Tokens, variable: &mut Variable, depth: usize) -> Result {
        if depth == DEEPEST {
            return Err(tokens.too_deep());
        } else if tokens.accept("{") {
            return tokens
                .list("}", |tokens| self.add_value(tokens, variable, depth + 1))
                .map(drop);
        }
        let bytes = variable.initial.len()..variable.initial.len() + self.element;
        let mut value = 0;
        if !tokens.is_at_name() {
            value = match (tokens.constant()?, self.element) {
                (Operand::Single(bits), 8) => f64::from(f32::from_bits(bits)).to_bits(),
                (Operand::Single(bits), _) => bits.into(),
                (Operand::Double(value), 4) => (value as f32).to_bits().into(),
                (Operand::Double(value), _) => value.to_bits(),
                (Operand::Integer(value), 4) if self.is_float => {
                    (value as i64 as f32).to_bits().into()
                }
                (Operand::Integer(value), _) if self.is_float => (value as i64 as f64).to_bits(),
                (Operand::Integer(value), _) => value,
                _ => unreachable!("a constant is one of those"),
            };
        }
        // In a packed structure, each byte of an address is written as in `0xFF00(name)`.
        let is_masked = tokens.accept("(");
        if tokens.is_at_name() {
            let is_generic = tokens.accept("generic") && tokens.accept("(");
            let symbol = tokens.name()?.into();
            is_generic.then(|| tokens.expect(")")).transpose()?;
            let (addend, shift) =
                (tokens.offset()?, if is_masked { value.trailing_zeros() % 64 } else { 0 });
            variable.relocations.push(Relocation { bytes: bytes.clone(), symbol, addend, shift });
        }
        is_masked.then(|| tokens.expect(")")).transpose()?;
        variable
            .initial
            .extend(u128::from(value).to_le_bytes().into_iter().cycle().take(bytes.len()));
        Ok(())
    }
}
