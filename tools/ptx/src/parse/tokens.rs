//! The words, strings and punctuation of PTX, and its constant expressions.

use crate::Error;
use crate::tree::Operand;

/// How deep brackets of any kind may nest.
pub const DEEPEST: usize = 64;
/// The binary operators, from the one that binds least.
const OPERATORS: [&[&str]; 6] = [&["|"], &["^"], &["&"], &["<<", ">>"], &["+", "-"], &["*", "/"]];

pub type Result<T = ()> = std::result::Result<T, Error>;

pub struct Tokens<'a> {
    text: &'a str,
    /// The next token, which is empty at the end, with its line and where it starts.
    pub next: &'a str,
    pub line: u32,
    pub start: usize,
}

impl<'a> Tokens<'a> {
    pub fn new(text: &'a str, line: u32) -> Self {
        let mut tokens = Self { text, next: "", line, start: 0 };
        tokens.advance();
        tokens
    }

    /// Takes the next token.
    pub fn advance(&mut self) -> &'a str {
        let (taken, mut passed) = (self.next, self.next);
        loop {
            self.line += passed.bytes().filter(|&byte| byte == b'\n').count() as u32;
            self.start += passed.len();
            let rest = &self.text[self.start..];
            let through = |start: usize, end: &str| {
                rest[start..].find(end).map_or(rest.len(), |at| start + at + end.len())
            };
            let (length, is_token) = match rest.as_bytes() {
                [] => (0, true),
                [b'/', b'/', ..] => (through(2, "\n"), false),
                [b'/', b'*', ..] => (through(2, "*/"), false),
                [b'"', ..] => (through(1, "\""), true),
                [b'<', b'<', ..] | [b'>', b'>', ..] => (2, true),
                [first, ..] if first.is_ascii_whitespace() => {
                    (rest.len() - rest.trim_ascii_start().len(), false)
                }
                bytes => {
                    (word_length(bytes).max(rest.chars().next().map_or(1, char::len_utf8)), true)
                }
            };
            passed = &rest[..length];
            if is_token {
                self.next = passed;
                return taken;
            }
        }
    }

    pub fn accept(&mut self, wanted: &str) -> bool {
        self.next == wanted && !self.advance().is_empty()
    }

    pub fn expect(&mut self, wanted: &str) -> Result {
        if self.accept(wanted) { Ok(()) } else { Err(self.syntax_error()) }
    }

    pub fn error(&self, what: impl Into<String>) -> Error {
        Error { line: self.line, what: what.into() }
    }

    /// It is worded as NVIDIA's assembler words it.
    pub fn syntax_error(&self) -> Error {
        let near: String = self.next.chars().take(100).collect();
        self.error(format!("Parsing error near '{near}': syntax error"))
    }

    pub fn is_at_name(&self) -> bool {
        self.next.starts_with(|c: char| c.is_ascii_alphabetic() || "_$%".contains(c))
    }

    pub fn name(&mut self) -> Result<&'a str> {
        if self.is_at_name() { Ok(self.advance()) } else { Err(self.syntax_error()) }
    }

    /// A plain number, such as a length.
    pub fn count(&mut self) -> Result<u32> {
        let count = integer(self.next).and_then(|count| count.try_into().ok());
        count.inspect(|_| _ = self.advance()).ok_or_else(|| self.syntax_error())
    }

    /// Passes over what is left of `line`.
    pub fn skip_line(&mut self, line: u32) {
        while self.line == line && !self.advance().is_empty() {}
    }

    /// Passes over all up to `end`, and over that.
    pub fn skip_through(&mut self, end: &str) -> Result {
        while self.next != end && !self.advance().is_empty() {}
        self.expect(end)
    }

    /// Passes over a pair of braces and all that is between them. Returns where that ends.
    pub fn skip_braces(&mut self) -> Result<usize> {
        self.expect("{")?;
        let mut depth = 1;
        loop {
            match self.next {
                "" | ".entry" => return Err(self.syntax_error()),
                "{" if depth == DEEPEST => return Err(self.too_deep()),
                "{" => depth += 1,
                "}" => depth -= 1,
                _ => {}
            }
            let end = self.start + 1;
            self.advance();
            if depth == 0 {
                return Ok(end);
            }
        }
    }

    pub fn too_deep(&self) -> Error {
        self.error(format!("brackets are nested more than {DEEPEST} deep"))
    }

    /// Items with commas between them, up to and with the `end`.
    pub fn list<T>(
        &mut self,
        end: &str,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.accept(end) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// A floating-point literal, or an expression of integers.
    pub fn constant(&mut self) -> Result<Operand> {
        let is_negative = self.next == "-" && {
            let after = Tokens::new(&self.text[self.start + 1..], 0);
            float(after.next).is_some() && self.accept("-")
        };
        match float(self.next).inspect(|_| _ = self.advance()) {
            Some(Operand::Single(bits)) if is_negative => Ok(Operand::Single(bits ^ 1 << 31)),
            Some(Operand::Double(value)) if is_negative => Ok(Operand::Double(-value)),
            Some(literal) => Ok(literal),
            None => self.integer().map(Operand::Integer),
        }
    }

    pub fn integer(&mut self) -> Result<u64> {
        self.expression(0, 0)
    }

    /// What is added to an address, if a sign follows it.
    pub fn offset(&mut self) -> Result<u64> {
        if self.accept("+") || self.next == "-" { self.integer() } else { Ok(0) }
    }

    fn expression(&mut self, level: usize, depth: usize) -> Result<u64> {
        let Some(operators) = OPERATORS.get(level) else { return self.unary(depth) };
        let mut left = self.expression(level + 1, depth)?;
        while operators.contains(&self.next) {
            let (operator, right) = (self.advance(), self.expression(level + 1, depth)?);
            left = match operator {
                "|" => left | right,
                "^" => left ^ right,
                "&" => left & right,
                "<<" => left.wrapping_shl(right as u32),
                ">>" => (left as i64).wrapping_shr(right as u32) as u64,
                "+" => left.wrapping_add(right),
                "-" => left.wrapping_sub(right),
                "*" => left.wrapping_mul(right),
                _ => (left as i64).checked_div(right as i64).ok_or_else(|| self.syntax_error())?
                    as u64,
            };
        }
        Ok(left)
    }

    fn unary(&mut self, depth: usize) -> Result<u64> {
        if depth == DEEPEST {
            Err(self.too_deep())
        } else if self.accept("-") {
            self.unary(depth + 1).map(u64::wrapping_neg)
        } else if self.accept("~") {
            self.unary(depth + 1).map(|value| !value)
        } else if self.accept("(") {
            self.expression(0, depth + 1).and_then(|value| self.expect(")").map(|()| value))
        } else {
            integer(self.next).inspect(|_| _ = self.advance()).ok_or_else(|| self.syntax_error())
        }
    }
}

/// A directive ends at the next dot, since inline assembly writes `.reg.b32`. Other words have their
/// dots in them, and an opcode's modifiers may have `::`.
fn word_length(bytes: &[u8]) -> usize {
    let mut length = 0;
    loop {
        length += match bytes[length..] {
            [b'.', ..] if length == 0 || bytes[0] != b'.' => 1,
            [b':', b':', ..] if length > 0 => 2,
            [b'e' | b'E', b'+' | b'-', ..]
                if length > 0
                    && bytes[..length].iter().all(|&it| it == b'.' || it.is_ascii_digit()) =>
            {
                2
            }
            [byte, ..] if byte.is_ascii_alphanumeric() || b"_$%".contains(&byte) => 1,
            _ => return length,
        };
    }
}

fn integer(word: &str) -> Option<u64> {
    let digits = word.strip_suffix('U').unwrap_or(word);
    match digits.as_bytes() {
        b"WARP_SZ" => Some(32),
        [b'0', b'x' | b'X', ..] => u64::from_str_radix(&digits[2..], 16).ok(),
        [b'0', b'b' | b'B', ..] => u64::from_str_radix(&digits[2..], 2).ok(),
        [b'0', ..] => u64::from_str_radix(digits, 8).ok(),
        _ => digits.parse().ok(),
    }
}

fn float(word: &str) -> Option<Operand> {
    match word.as_bytes() {
        [b'0', b'f' | b'F', ..] => u32::from_str_radix(&word[2..], 16).ok().map(Operand::Single),
        [b'0', b'd' | b'D', ..] => {
            Some(Operand::Double(f64::from_bits(u64::from_str_radix(&word[2..], 16).ok()?)))
        }
        [b'0'..=b'9' | b'.', ..] if integer(word).is_none() => {
            word.parse().ok().map(Operand::Double)
        }
        _ => None,
    }
}
