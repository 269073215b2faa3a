//! Logic, shifts and the instructions on single bits.

use crate::compile::decoder::Decoder;
use crate::compile::types::{Kind, Type};
use crate::run::threads::lanes;

/// What `bfind` and `fns` give when there is no such bit.
const NOT_FOUND: u64 = u32::MAX as u64;

/// The lowest `count` bits.
fn ones(count: u64) -> u64 {
    if count < 64 { (1 << count) - 1 } else { u64::MAX }
}

fn shift_left(value: u64, count: u64) -> u64 {
    value.checked_shl(count as u32).unwrap_or(0)
}

fn shift_right(of: Type, value: u64, count: u64) -> u64 {
    match of.kind {
        Kind::Signed => (of.extend(value) as i64 >> (count as u32).min(63)) as u64,
        _ => of.extend(value).checked_shr(count as u32).unwrap_or(0),
    }
}

/// Takes `.clamp` or `.wrap`, which say what a count above 31 means.
pub fn count_limit(decoder: &mut Decoder) -> Option<fn(u64) -> u64> {
    Some(match decoder.one_of(&["clamp", "wrap"])? {
        "clamp" => |count| (count as u32).min(32).into(),
        _ => |count| count % 32,
    })
}

pub fn compile(decoder: &mut Decoder) -> Option<()> {
    let of = decoder.next_type()?;
    let width = u64::from(of.bits);
    match decoder.name {
        "and" => decoder.map(of, |[a, b]| a & b),
        "or" => decoder.map(of, |[a, b]| a | b),
        "xor" => decoder.map(of, |[a, b]| a ^ b),
        "not" => decoder.map(of, |[a]| !a),
        "cnot" => decoder.map(of, move |[a]| (a & of.mask() == 0).into()),
        "lop3" => decoder.map(of, |[a, b, c, table]| {
            let term = |row: u64| {
                [(4, a), (2, b), (1, c)].iter().fold(u64::MAX, |all, &(bit, value)| {
                    all & if row & bit == 0 { !value } else { value }
                })
            };
            (0..8).filter(|row| table >> row & 1 == 1).fold(0, |any, row| any | term(row))
        }),
        "shl" => decoder.map(of, |[a, count]| shift_left(a, count)),
        "shr" => decoder.map(of, move |[a, count]| shift_right(of, a, count)),
        "shf" => {
            let (is_left, limit) = (decoder.one_of(&["l", "r"])? == "l", count_limit(decoder)?);
            decoder.map(of, move |[low, high, count]| {
                (high << 32 | low & ones(32))
                    >> if is_left { 32 - limit(count) } else { limit(count) }
            })
        }
        "popc" => decoder.map(of, move |[a]| (a & of.mask()).count_ones().into()),
        "clz" => {
            decoder.map(of, move |[a]| u64::from((a & of.mask()).leading_zeros()) + width - 64)
        }
        "brev" => decoder.map(of, move |[a]| a.reverse_bits() >> (64 - width)),
        "bfind" => {
            let counts_from_top = decoder.has("shiftamt");
            decoder.map(of, move |[a]| {
                match (if of.value(a) < 0 { !a } else { a } & of.mask()).checked_ilog2() {
                    Some(bit) if counts_from_top => width - 1 - u64::from(bit),
                    bit => bit.map_or(NOT_FOUND, u64::from),
                }
            })
        }
        "fns" => decoder.map(of, |[mask, base, offset]| {
            find_nth_set(mask as u32, base as u32 % 32, offset as i32)
        }),
        "bfe" => decoder.map(of, move |[a, start, length]| match length as u8 {
            0 => 0,
            length => {
                Type { bits: length.min(64).into(), ..of }.extend(shift_right(of, a, start & 0xff))
            }
        }),
        "bfi" => decoder.map(of, |[new, old, start, length]| {
            let field = shift_left(ones(length & 0xff), start & 0xff);
            old & !field | shift_left(new, start & 0xff) & field
        }),
        "bmsk" => count_limit(decoder).and_then(|limit| {
            decoder.map(of, move |[start, length]| ones(limit(length)) << limit(start))
        }),
        "szext" => count_limit(decoder).and_then(|limit| {
            decoder.map(of, move |[a, length]| {
                if limit(length) == 0 {
                    0
                } else {
                    Type { bits: limit(length) as u32, ..of }.extend(a)
                }
            })
        }),
        _ => permute(decoder, of),
    }
}

fn find_nth_set(mask: u32, base: u32, offset: i32) -> u64 {
    let skipped = offset.unsigned_abs().saturating_sub(1) as usize;
    let found = match offset {
        0 => lanes(mask & 1 << base).next(),
        1.. => lanes(mask & u32::MAX << base).nth(skipped),
        _ => {
            lanes((mask & u32::MAX >> (31 - base)).reverse_bits()).nth(skipped).map(|bit| 31 - bit)
        }
    };
    found.map_or(NOT_FOUND, |bit| bit as u64)
}

fn permute(decoder: &mut Decoder, of: Type) -> Option<()> {
    // Each mode stands for four selectors of the general form.
    let selectors: Option<[u64; 4]> = decoder.take(|mode| match mode {
        "f4e" => Some([0x3210, 0x4321, 0x5432, 0x6543]),
        "b4e" => Some([0x5670, 0x6701, 0x7012, 0x0123]),
        "rc8" => Some([0x0000, 0x1111, 0x2222, 0x3333]),
        "ecl" => Some([0x3210, 0x3211, 0x3222, 0x3333]),
        "ecr" => Some([0x0000, 0x1110, 0x2210, 0x3210]),
        "rc16" => Some([0x1010, 0x3232, 0x1010, 0x3232]),
        _ => None,
    });
    decoder.map(of, move |[low, high, selector]| {
        let bytes = (high << 32 | low & ones(32)).to_le_bytes();
        let selector = selectors.map_or(selector, |selectors| selectors[selector as usize % 4]);
        let byte = |choice: u64| match bytes[choice as usize % 8] {
            byte if choice & 8 == 0 => byte,
            byte => (byte as i8 >> 7) as u8,
        };
        u32::from_le_bytes([0, 4, 8, 12].map(|shift| byte(selector >> shift))).into()
    })
}
