//! The video instructions, on whole operands. Those that select a byte or a half are left out.

use super::bits::count_limit;
use super::compare::relation;
use crate::compile::decoder::Decoder;
use crate::compile::types::{Kind, Type, U32};

pub fn compile(decoder: &mut Decoder) -> Option<()> {
    let name = decoder.name.strip_prefix('v')?;
    let (name, count) = [("2", 2), ("4", 4), ("", 1)]
        .iter()
        .find_map(|&(suffix, count)| Some((name.strip_suffix(suffix)?, count)))?;
    let part = |of: Type| Type { bits: 32 / count, ..of };
    let result = part(if name == "set" { U32 } else { decoder.next_type()? });
    let (left, right) = (part(decoder.next_type()?), part(decoder.next_type()?));
    let operation: Box<dyn Fn(i128, i128) -> i128 + Send + Sync> = match name {
        "add" => Box::new(|a, b| a + b),
        "sub" => Box::new(|a, b| a - b),
        "absdiff" => Box::new(|a, b| (a - b).abs()),
        "min" => Box::new(i128::min),
        "max" => Box::new(i128::max),
        "avrg" => Box::new(|a, b| (a + b + i128::from(a + b >= 0)) >> 1),
        "shl" => count_limit(decoder).map(|limit| Box::new(move |a, b| a << limit(b as u64)))?,
        "shr" => count_limit(decoder).map(|limit| Box::new(move |a, b| a >> limit(b as u64)))?,
        "set" => relation(decoder)
            .map(|holds| Box::new(move |a: i128, b| holds.of(Some(a.cmp(&b))).into()))?,
        _ => return None,
    };
    let (saturates, merge) =
        (decoder.has("sat"), decoder.one_of(&["add", "min", "max"]).map(str::to_owned));
    // An H200 lets this one sum wrap around, although PTX says that it saturates.
    let saturates = saturates && (name, count, result.kind) != ("add", 1, Kind::Unsigned);
    let (target, [a, b]) = (decoder.target()?, decoder.sources(U32)?);
    let c = if decoder.peek().is_some() { decoder.source(U32)? } else { a };
    let whole = Type {
        kind: if result.kind == Kind::Signed { Kind::Signed } else { Kind::Unsigned },
        ..U32
    };
    decoder.compute(target, [a, b, c], move |[a, b, c]| {
        let shifts = (0..count).map(|index| index * result.bits);
        let values =
            shifts.clone().map(|shift| operation(left.value(a >> shift), right.value(b >> shift)));
        let values = values
            .map(|value| if saturates { result.value(result.saturate(value)) } else { value });
        match merge.as_deref() {
            Some("add") => values.fold(whole.value(c), |sum, value| sum + value) as u64,
            Some("min") => values.fold(whole.value(c), i128::min) as u64,
            Some(_) => values.fold(whole.value(c), i128::max) as u64,
            None => values
                .zip(shifts)
                .fold(0, |all, (value, shift)| all | (value as u64 & result.mask()) << shift),
        }
    });
    Some(())
}
