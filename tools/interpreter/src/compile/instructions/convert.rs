//! Conversions between types.

use crate::compile::decoder::Decoder;
use crate::compile::types::{Kind, Type, U32};
use crate::float::{Arithmetic, F32, F64, Rounding, TF32};

/// A `tf32` lies in the upper bits of its register.
const TF32_SHIFT: u32 = 13;

pub fn compile(decoder: &mut Decoder) -> Option<()> {
    if decoder.has("pack") {
        return pack(decoder);
    }
    let (to, from, to_integer) =
        (decoder.next_type()?, decoder.next_type()?, decoder.rounding("i"));
    let modes = decoder.arithmetic(F32);
    // Only single precision is flushed.
    let [result, operand] = [to, from].map(|of| {
        of.format().map(|format| Arithmetic {
            format,
            flushes: modes.flushes && format == F32,
            ..modes
        })
    });
    match (result, operand) {
        (None, None) if modes.saturates => decoder.map(from, move |[a]| to.saturate(from.value(a))),
        (None, None) => decoder.map(from, move |[a]| to.extend(from.extend(a))),
        (Some(result), None) => {
            decoder.map(from, move |[a]| result.write(result.integer(from.value(a))))
        }
        (None, Some(operand)) => {
            let rounding = to_integer?;
            let of_nan = if operand.format == F64 || to.bits == 64 {
                to.extend(1 << (to.bits - 1))
            } else {
                0
            };
            decoder.map(from, move |[a]| match rounding.to_integer(operand.read(a)) {
                value if value.is_nan() => of_nan,
                value => to.saturate(value as i128),
            })
        }
        (Some(result), Some(operand)) => {
            let shift = if result.format == TF32 { TF32_SHIFT } else { 0 };
            let convert = move |a| {
                let value = operand.read(a);
                // In this mode a GPU only drops a NaN's low bits, which may leave a number.
                if value.is_nan() && result.rounding == Rounding::NearestAway {
                    return (a >> shift).wrapping_sub(result.is_finite.into()) << shift;
                }
                result.write(to_integer.map_or(value, |rounding| rounding.to_integer(value)))
                    << shift
            };
            match (to.is_pair, from.is_pair) {
                (false, _) => decoder.map(from, move |[a]| convert(a)),
                (true, false) => decoder
                    .map(from, move |[upper, lower]| convert(upper) << to.bits | convert(lower)),
                (true, true) => {
                    decoder.map(from, move |[a]| convert(a >> from.bits) << to.bits | convert(a))
                }
            }
        }
    }
}

/// Saturates two integers, and puts them below what is left of a third.
fn pack(decoder: &mut Decoder) -> Option<()> {
    let to = decoder.take(|word| {
        let bits = word
            .strip_prefix(['u', 's'])?
            .parse()
            .ok()
            .filter(|bits| [2, 4, 8, 16].contains(bits))?;
        Some(Type {
            kind: if word.starts_with('s') { Kind::Signed } else { Kind::Unsigned },
            bits,
            ..U32
        })
    })?;
    let from = decoder.next_type().filter(|_| decoder.has("sat"))?;
    let both = move |upper, lower| {
        (to.saturate(from.value(upper)) & to.mask()) << to.bits
            | to.saturate(from.value(lower)) & to.mask()
    };
    match decoder.has("b32") {
        true => decoder
            .map(from, move |[upper, lower, rest]| rest << (2 * to.bits) | both(upper, lower)),
        false => decoder.map(from, move |[upper, lower]| both(upper, lower)),
    }
}
