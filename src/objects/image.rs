//! Turns the bytes of a module into what the driver accepts.
//!
//! The driver takes no length: it reads text up to a NUL, and believes a binary's own headers.

use std::borrow::Cow;

use crate::base::error::{Error, ErrorKind, Result};

const ELF_MAGIC: &[u8] = b"\x7fELF";
const FATBIN_MAGIC: &[u8] = &[0x50, 0xed, 0x55, 0xba];

/// An aligned and terminated copy of the image.
pub(super) fn prepare(bytes: &[u8]) -> Result<Vec<u64>> {
    let image = if bytes.starts_with(ELF_MAGIC) {
        check_length("cubin", bytes, cubin_length(bytes))?
    } else if bytes.starts_with(FATBIN_MAGIC) {
        check_length("fatbin", bytes, fatbin_length(bytes))?
    } else {
        ptx(bytes)?
    };
    let mut words = vec![0; image.len() / 8 + 1];
    bytemuck::cast_slice_mut(&mut words)[..image.len()].copy_from_slice(&image);
    Ok(words)
}

fn invalid(detail: impl Into<Cow<'static, str>>) -> Error {
    Error::new(ErrorKind::InvalidCode, detail)
}

fn check_length<'a>(format: &str, bytes: &'a [u8], needed: Option<u64>) -> Result<Cow<'a, [u8]>> {
    if needed.is_none_or(|needed| needed > bytes.len() as u64) {
        return Err(invalid(format!(
            "the {format} is cut short at {} bytes; copy or build it again",
            bytes.len()
        )));
    }
    Ok(bytes.into())
}

fn field(bytes: &[u8], at: usize, size: usize) -> Option<u64> {
    Some(
        bytes.get(at..at + size)?.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)),
    )
}

/// The end of the later of the program and section header tables, which follow all else.
fn cubin_length(bytes: &[u8]) -> Option<u64> {
    let table_end = |offset, entry_size, count| {
        field(bytes, offset, 8)?.checked_add(field(bytes, entry_size, 2)? * field(bytes, count, 2)?)
    };
    Some(table_end(0x20, 0x36, 0x38)?.max(table_end(0x28, 0x3a, 0x3c)?))
}

fn fatbin_length(bytes: &[u8]) -> Option<u64> {
    field(bytes, 6, 2)?.checked_add(field(bytes, 8, 8)?)
}

/// The text as the driver's compiler wants it: ASCII, with Unix line ends.
fn ptx(bytes: &[u8]) -> Result<Cow<'static, [u8]>> {
    let utf16 = |units: &[u8], decode: fn([u8; 2]) -> u16| -> Vec<u8> {
        let units = units.chunks_exact(2).map(|pair| decode([pair[0], pair[1]]));
        units.map(|unit| u8::try_from(unit).unwrap_or(b'?')).collect()
    };
    let mut text = match bytes {
        [0xff, 0xfe, units @ ..] => utf16(units, u16::from_le_bytes),
        [0xfe, 0xff, units @ ..] => utf16(units, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, text @ ..] | text => text.to_vec(),
    };
    text.truncate(text.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1));
    if text.trim_ascii().is_empty() {
        return Err(invalid("the image is empty"));
    }
    if text.contains(&0) {
        return Err(invalid(
            "the image is not PTX text, a cubin or a fatbin; compile with nvcc -ptx, -cubin or -fatbin",
        ));
    }
    if text.is_ascii() && !text.contains(&b'\r') {
        return Ok(text.into());
    }
    let followed_by_newline = |at: usize| text.get(at + 1) == Some(&b'\n');
    // Other bytes can only be in comments and file names, yet the compiler refuses them there too.
    let plain = text.iter().enumerate().filter_map(|(at, &byte)| match byte {
        b'\r' if followed_by_newline(at) => None,
        b'\r' => Some(b'\n'),
        0x80.. => Some(b'?'),
        _ => Some(byte),
    });
    Ok(plain.collect::<Vec<u8>>().into())
}
