//! Reads the entries and variables of a PTX text. Instructions are not looked at.

use std::iter::Peekable;

use curail_sys::*;

#[derive(Clone)]
pub struct Entry {
    pub name: String,
    pub parameters: Vec<Parameter>,
}

#[derive(Clone)]
pub struct Variable {
    pub name: String,
    pub size: usize,
    /// Its first value, as far as that is given in plain numbers.
    pub first_bytes: Vec<u8>,
}

#[derive(Clone, Default)]
pub struct Code {
    pub entries: Vec<Entry>,
    pub variables: Vec<Variable>,
}

/// A parameter's place in the kernel's argument block.
#[derive(Clone, Copy)]
pub struct Parameter {
    pub offset: usize,
    pub size: usize,
}

pub struct Rejection {
    pub code: CUresult,
    /// Worded like the compiler's.
    pub log: String,
}

const MAX_ARGUMENT_BYTES: usize = 32764;
const DECLARATIONS: [&str; 13] = [
    ".address_size",
    ".visible",
    ".weak",
    ".extern",
    ".common",
    ".func",
    ".global",
    ".const",
    ".shared",
    ".file",
    ".section",
    ".pragma",
    ".alias",
];

/// `newest` is the highest PTX version that the driver knows, and `capability` the device's.
pub fn parse(text: &[u8], newest: (u32, u32), capability: u32) -> Result<Code, Rejection> {
    let text = String::from_utf8_lossy(text);
    // The driver tells PTX from other formats by how it begins.
    if Tokens::of(&text).next().is_none_or(|(_, first)| first != ".version") {
        let log = "error   : Binary format is not recognized".into();
        return Err(Rejection { code: CUDA_ERROR_INVALID_IMAGE, log });
    }
    if let Some(at) = text.bytes().position(|byte| !byte.is_ascii()) {
        let line = 1 + text[..at].matches('\n').count();
        return Err(rejection(line, "Unexpected non-ASCII character encountered"));
    }
    let mut parser = Parser { tokens: Tokens::of(&text).peekable(), line: 1 };
    parser.header(newest, capability)?;
    let mut code = Code::default();
    while let Some(token) = parser.next() {
        match token {
            ".entry" => code.entries.push(parser.entry()?),
            ".visible" | ".weak" | ".extern" | ".common" => {}
            ".address_size" | ".file" => parser.skip_line(),
            ".global" | ".const" => code.variables.extend(variable(&parser.declaration()?)),
            _ if DECLARATIONS.contains(&token) => drop(parser.declaration()?),
            _ => return Err(parser.syntax_error(token)),
        }
    }
    Ok(code)
}

/// The variable that `words` declare, such as `.align 4 .b8 name [ 2 ] = { 1 , 2 }`.
fn variable(words: &[&str]) -> Option<Variable> {
    let bits = |word: &&str| word.strip_prefix('.')?.get(1..)?.parse::<usize>().ok();
    let at = words.iter().position(|word| bits(word).is_some())?;
    let (element, name) = (bits(&words[at])? / 8, words.get(at + 1)?);
    let (shape, values) =
        words[at + 2..].split_at(words[at + 2..].iter().take_while(|&&word| word != "=").count());
    let count: usize = shape.iter().filter_map(|word| word.parse::<usize>().ok()).product();
    let number = |(before, word): (&&str, &&str)| {
        let hex = word.strip_prefix("0f").or(word.strip_prefix("0d"));
        let value = hex.map_or(word.parse().ok(), |digits| u64::from_str_radix(digits, 16).ok())?;
        Some(if *before == "-" { value.wrapping_neg() } else { value })
    };
    let numbers = values.iter().zip(values.iter().skip(1)).filter_map(number);
    let first_bytes = numbers.flat_map(|value| value.to_le_bytes().into_iter().take(element));
    Some(Variable {
        name: (*name).into(),
        size: element * count,
        first_bytes: first_bytes.collect(),
    })
}

fn rejection(line: usize, what: &str) -> Rejection {
    let log = format!(
        "ptxas application ptx input, line {line}; fatal   : {what}\n\
         ptxas fatal   : Ptx assembly aborted due to errors"
    );
    Rejection { code: CUDA_ERROR_INVALID_PTX, log }
}

/// The words, strings and punctuation of a text, with their lines.
struct Tokens<'a> {
    rest: &'a str,
    line: usize,
}

impl<'a> Tokens<'a> {
    fn of(text: &'a str) -> Self {
        Self { rest: text, line: 1 }
    }
}

impl<'a> Iterator for Tokens<'a> {
    type Item = (usize, &'a str);

    fn next(&mut self) -> Option<Self::Item> {
        let is_in_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"_$%.".contains(byte);
        loop {
            let Self { rest, line } = *self;
            let through = |start: usize, end: &str| {
                rest[start..].find(end).map_or(rest.len(), |at| start + at + end.len())
            };
            let (length, is_token) = match rest.as_bytes() {
                [b'/', b'/', ..] => (through(2, "\n"), false),
                [b'/', b'*', ..] => (through(2, "*/"), false),
                [b'"', ..] => (through(1, "\""), true),
                bytes @ [first, ..] if is_in_word(first) => {
                    (bytes.iter().take_while(|byte| is_in_word(byte)).count(), true)
                }
                _ => rest.chars().next().map(|c| (c.len_utf8(), !c.is_ascii_whitespace()))?,
            };
            let (token, rest) = rest.split_at(length);
            *self = Self { rest, line: line + token.bytes().filter(|&byte| byte == b'\n').count() };
            if is_token {
                return Some((line, token));
            }
        }
    }
}

struct Parser<'a> {
    tokens: Peekable<Tokens<'a>>,
    line: usize,
}

impl<'a> Parser<'a> {
    fn next(&mut self) -> Option<&'a str> {
        let (line, token) = self.tokens.next()?;
        self.line = line;
        Some(token)
    }

    fn take(&mut self) -> Result<&'a str, Rejection> {
        self.next().ok_or_else(|| self.syntax_error(""))
    }

    fn accept(&mut self, wanted: &str) -> bool {
        self.tokens.peek().is_some_and(|&(_, token)| token == wanted) && self.next().is_some()
    }

    fn number(&mut self) -> Result<usize, Rejection> {
        let token = self.take()?;
        token.parse::<u16>().map(usize::from).map_err(|_| self.syntax_error(token))
    }

    fn syntax_error(&self, near: &str) -> Rejection {
        rejection(self.line, &format!("Parsing error near '{near}': syntax error"))
    }

    fn skip_line(&mut self) {
        while self.tokens.next_if(|&(line, _)| line == self.line).is_some() {}
    }

    fn header(&mut self, newest: (u32, u32), capability: u32) -> Result<(), Rejection> {
        self.accept(".version");
        let text = self.take()?;
        let version = text
            .split_once('.')
            .and_then(|(major, minor)| Some((major.parse().ok()?, minor.parse().ok()?)));
        if version.ok_or_else(|| self.syntax_error(text))? > newest {
            let (major, minor) = newest;
            let what = format!("Unsupported .version {text}; current version is '{major}.{minor}'");
            // The code of its own came with CUDA 11.1.
            let code = if newest > (7, 0) {
                CUDA_ERROR_UNSUPPORTED_PTX_VERSION
            } else {
                CUDA_ERROR_INVALID_PTX
            };
            return Err(Rejection { code, ..rejection(self.line, &what) });
        }
        if !self.accept(".target") {
            return Err(rejection(self.line, "Missing .target directive at start of file"));
        }
        let text = self.take()?;
        let target = text
            .strip_prefix("sm_")
            .and_then(|number| number.trim_end_matches(['a', 'f']).parse::<u32>().ok());
        if target.ok_or_else(|| self.syntax_error(text))? > capability {
            return Err(rejection(
                self.line,
                "SM version specified by .target is higher than default SM version assumed",
            ));
        }
        self.skip_line();
        Ok(())
    }

    /// The words up to the end of a declaration: a semicolon, or the brace that closes its body.
    fn declaration(&mut self) -> Result<Vec<&'a str>, Rejection> {
        let (mut depth, mut words) = (0_usize, Vec::new());
        loop {
            let word = self.take()?;
            words.push(word);
            match word {
                ";" if depth == 0 => return Ok(words),
                "{" => depth += 1,
                "}" if depth == 1 => {
                    self.accept(";");
                    return Ok(words);
                }
                "}" => depth = depth.checked_sub(1).ok_or_else(|| self.syntax_error("}"))?,
                ".entry" => return Err(self.syntax_error(".entry")),
                _ => {}
            }
        }
    }

    fn entry(&mut self) -> Result<Entry, Rejection> {
        let name = self.take()?;
        if !name.starts_with(|c: char| c.is_ascii_alphabetic() || "_$%".contains(c)) {
            return Err(self.syntax_error(name));
        }
        let (mut parameters, mut end) = (Vec::new(), 0_usize);
        let mut has_more = self.accept("(") && !self.accept(")");
        while has_more {
            let (size, alignment) = self.parameter()?;
            let offset = end.next_multiple_of(alignment);
            parameters.push(Parameter { offset, size });
            end = offset + size;
            has_more = match self.take()? {
                "," => true,
                ")" => false,
                other => return Err(self.syntax_error(other)),
            };
        }
        if end > MAX_ARGUMENT_BYTES {
            return Err(rejection(
                self.line,
                &format!("Entry function '{name}' uses too much parameter space"),
            ));
        }
        self.declaration()?;
        Ok(Entry { name: name.into(), parameters })
    }

    /// The size and alignment of one `.param`.
    fn parameter(&mut self) -> Result<(usize, usize), Rejection> {
        let (mut element, mut alignment) = (None, 1);
        let mut token = self.take()?;
        if token != ".param" {
            return Err(self.syntax_error(token));
        }
        while token.starts_with('.') {
            match token.get(2..).and_then(|bits| bits.parse::<usize>().ok()) {
                Some(bits @ (8 | 16 | 32 | 64 | 128)) => element = Some(bits / 8),
                // After the type, it is the alignment of what a pointer points to.
                _ if token.ends_with(".align") && element.is_some() => drop(self.number()?),
                _ if token == ".align" => alignment = self.number()?,
                _ => {}
            }
            token = self.take()?;
        }
        let element = element.ok_or_else(|| self.syntax_error(token))?;
        let mut count = 1;
        if self.accept("[") {
            count = self.number()?;
            if !self.accept("]") {
                return Err(self.syntax_error(token));
            }
        }
        Ok((element * count, alignment.max(element)))
    }
}
