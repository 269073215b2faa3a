//! Formats a kernel's `printf`. The host's C library formats each value, as it does for a GPU.

use std::ffi::CString;

use crate::fault::Result;
use crate::run::threads::Threads;

/// A longer conversion is cut short.
const LONGEST_CONVERSION: usize = 1 << 16;

pub fn read_string(
    threads: &mut Threads,
    lane: usize,
    address: u64,
    most: usize,
) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    while text.len() < most {
        match threads.read_number(lane, address.wrapping_add(text.len() as u64), 1)? {
            0 => break,
            byte => text.push(byte as u8),
        }
    }
    Ok(text)
}

/// The values lie one after another, each aligned to its size.
struct Values {
    next: u64,
    count: u64,
}

impl Values {
    fn take(&mut self, threads: &mut Threads, lane: usize, size: usize) -> Result<u64> {
        let address = self.next.wrapping_add(self.next.wrapping_neg() % size as u64);
        (self.next, self.count) = (address.wrapping_add(size as u64), self.count + 1);
        threads.read_number(lane, address, size)
    }
}

/// Returns the text, and how many values it has.
pub fn format(
    threads: &mut Threads,
    lane: usize,
    template: u64,
    values: u64,
) -> Result<(Vec<u8>, u64)> {
    let template = read_string(threads, lane, template, usize::MAX)?;
    let (mut rest, mut text, mut values) =
        (&template[..], Vec::new(), Values { next: values, count: 0 });
    while let Some(&byte) = rest.split_off_first() {
        let length = rest.iter().take_while(|byte| b"#0- +.*123456789".contains(byte)).count();
        let size_length = rest[length..].iter().take_while(|byte| b"hlzjt".contains(byte)).count();
        let conversion = rest
            .get(length + size_length)
            .filter(|it| byte == b'%' && b"%cdiouxXpeEfFgGaAs".contains(it));
        let Some(&conversion) = conversion else {
            text.push(byte);
            continue;
        };
        let (options, size) = rest[..length + size_length].split_at(length);
        rest = &rest[length + size_length + 1..];
        let mut start = String::from("%");
        for &option in options {
            start += &if option == b'*' {
                (values.take(threads, lane, 4)? as i32).to_string()
            } else {
                char::from(option).into()
            };
        }
        let value = match conversion {
            b'%' => Value::Text(c"%".into()),
            b's' => {
                let precision = start.split_once('.').and_then(|(_, digits)| digits.parse().ok());
                let address = values.take(threads, lane, 8)?;
                let bytes = if address == 0 {
                    b"(null)".into()
                } else {
                    read_string(threads, lane, address, precision.unwrap_or(usize::MAX))?
                };
                Value::Text(CString::new(bytes).unwrap_or_default())
            }
            b'p' => Value::Long(values.take(threads, lane, 8)?),
            _ if b"eEfFgGaA".contains(&conversion) => {
                Value::Double(f64::from_bits(values.take(threads, lane, 8)?))
            }
            _ if conversion != b'c' && size.iter().any(|&letter| letter != b'h') => {
                Value::Long(values.take(threads, lane, 8)?)
            }
            _ => Value::Int(
                values.take(threads, lane, 4)? as u32,
                size.len().min(if conversion == b'c' { 0 } else { 2 }),
            ),
        };
        text.extend(value.format(start, conversion.into()));
    }
    Ok((text, values.count))
}

enum Value {
    /// With how many times `h` shortens it.
    Int(u32, usize),
    Long(u64),
    Double(f64),
    Text(CString),
}

impl Value {
    fn format(self, start: String, conversion: char) -> Vec<u8> {
        let end = match self {
            Self::Int(_, halvings) => format!("{}{conversion}", "h".repeat(halvings)),
            Self::Long(_) if conversion != 'p' => format!("ll{conversion}"),
            Self::Text(_) => "s".into(),
            _ => conversion.into(),
        };
        let (template, mut text) =
            (CString::new(start + &end).unwrap_or_default(), vec![0; LONGEST_CONVERSION]);
        let (buffer, size, template) = (text.as_mut_ptr().cast(), text.len(), template.as_ptr());
        // SAFETY: the template has one conversion, of the value's type, and the buffer has the stated size.
        let length = unsafe {
            match &self {
                Self::Int(value, _) => libc::snprintf(buffer, size, template, *value),
                Self::Long(value) => libc::snprintf(buffer, size, template, *value),
                Self::Double(value) => libc::snprintf(buffer, size, template, *value),
                Self::Text(value) => libc::snprintf(buffer, size, template, value.as_ptr()),
            }
        };
        text.truncate((length.max(0) as usize).min(size - 1));
        text
    }
}
