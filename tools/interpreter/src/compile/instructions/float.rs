//! Floating-point arithmetic, in every format.
//!
//! An approximate instruction gives the exact result, rounded, which is within the error that PTX allows.

use std::num::FpCategory;

use crate::compile::decoder::{Decoder, lanewise};
use crate::compile::types::{Type, array_of};
use crate::float::{Arithmetic, F32, F64};
use crate::run::program::Function;

/// `div.approx` takes the reciprocal of a larger divisor for zero.
const LARGEST_DIVISOR: f64 = (1_u128 << 126) as f64;

/// Applies `function` to the bits of the numbers of an instruction of type `of`.
///
/// The compiler makes a loop without any test of the modes for each of the most common kinds of arithmetic,
/// which is five times as fast.
pub fn map_bits<const N: usize>(
    of: Type,
    float: Arithmetic,
    function: impl Fn(Arithmetic, [u64; N]) -> u64 + Send + Sync + 'static,
) -> Function {
    const SINGLE: Arithmetic = Arithmetic::plain(F32);
    const FLUSHING: Arithmetic = Arithmetic { flushes: true, ..SINGLE };
    const DOUBLE: Arithmetic = Arithmetic::plain(F64);
    match float {
        _ if float == SINGLE => lanewise(move |operands| function(SINGLE, operands)),
        _ if float == FLUSHING => lanewise(move |operands| function(FLUSHING, operands)),
        _ if float == DOUBLE => lanewise(move |operands| function(DOUBLE, operands)),
        _ => lanewise(move |operands| of.each(operands, |operands| function(float, operands))),
    }
}

fn map<const N: usize>(
    decoder: &mut Decoder,
    of: Type,
    float: Arithmetic,
    function: impl Fn(Arithmetic, [f64; N]) -> f64 + Send + Sync + 'static,
) -> Option<()> {
    let (target, sources) = (decoder.target()?, decoder.sources::<N>(of)?);
    let function = map_bits(
        of,
        float,
        #[inline(always)]
        move |float, operands: [u64; N]| {
            float.write(function(
                float,
                array_of(
                    #[inline(always)]
                    |index| float.read(operands[index]),
                ),
            ))
        },
    );
    decoder.emit_function(target, sources, function);
    Some(())
}

pub fn compile(decoder: &mut Decoder) -> Option<()> {
    let of = decoder.next_type()?;
    let (float, is_approximate) = (decoder.arithmetic(of.format()?), decoder.has("approx"));
    let function: fn(f64) -> f64 = match decoder.name {
        // These two work on the upper 32 bits alone.
        "rcp" | "rsqrt" if is_approximate && float.flushes && float.format == F64 => {
            let (is_root, upper) = (decoder.name == "rsqrt", u64::MAX << 32);
            let reciprocal = move |a: f64| if is_root { a.sqrt().recip() } else { a.recip() };
            return decoder
                .map(of, move |[a]| float.write(reciprocal(float.read(a & upper))) & upper);
        }
        "add" => {
            return map(
                decoder,
                of,
                float,
                #[inline(always)]
                move |float, [a, b]| float.add(a, b),
            );
        }
        "sub" => {
            return map(
                decoder,
                of,
                float,
                #[inline(always)]
                move |float, [a, b]| float.add(a, -b),
            );
        }
        "mul" => {
            return map(
                decoder,
                of,
                float,
                #[inline(always)]
                move |float, [a, b]| float.multiply(a, b),
            );
        }
        "fma" | "mad" => {
            return map(
                decoder,
                of,
                float,
                #[inline(always)]
                move |float, [a, b, c]| float.multiply_add(a, b, c),
            );
        }
        "div" => {
            decoder.has("full");
            let vanishes = move |b: f64| is_approximate && b.abs() > LARGEST_DIVISOR;
            return map(
                decoder,
                of,
                float,
                #[inline(always)]
                move |float, [a, b]| {
                    if vanishes(b) { a * 0_f64.copysign(b) } else { float.divide(a, b) }
                },
            );
        }
        "rcp" => {
            return map(
                decoder,
                of,
                float,
                #[inline(always)]
                move |float, [a]| float.divide(1.0, a),
            );
        }
        "sqrt" => {
            return map(
                decoder,
                of,
                float,
                #[inline(always)]
                move |float, [a]| float.square_root(a),
            );
        }
        "min" | "max" => return extreme(decoder, of, float),
        "testp" => return classify(decoder, of, float),
        "copysign" => {
            return decoder
                .map(of, move |[sign, a]| sign & float.format.sign() | a & float.format.nan());
        }
        "abs" => f64::abs,
        "neg" => |a| -a,
        "rsqrt" => |a| a.sqrt().recip(),
        "sin" => f64::sin,
        "cos" => f64::cos,
        "lg2" => f64::log2,
        "ex2" => f64::exp2,
        _ => f64::tanh,
    };
    map(decoder, of, float, move |_, [a]| function(a))
}

fn extreme(decoder: &mut Decoder, of: Type, float: Arithmetic) -> Option<()> {
    let (is_min, keeps_nan) = (decoder.name == "min", decoder.has("NaN"));
    let multiplies_signs = decoder.has("xorsign") && decoder.has("abs");
    map(
        decoder,
        of,
        float,
        #[inline(always)]
        move |float, [a, b]| {
            let is_negative = a.is_sign_negative() != b.is_sign_negative();
            let [a, b] = if multiplies_signs { [a.abs(), b.abs()] } else { [a, b] };
            let chosen = match (a.is_nan(), b.is_nan()) {
                (false, false) => {
                    if a.total_cmp(&b).is_lt() == is_min {
                        a
                    } else {
                        b
                    }
                }
                (true, true) if float.format == F64 => b,
                _ if keeps_nan => f64::NAN,
                (true, _) => b,
                (_, true) => a,
            };
            if multiplies_signs && is_negative { -chosen } else { chosen }
        },
    )
}

fn classify(decoder: &mut Decoder, of: Type, float: Arithmetic) -> Option<()> {
    use FpCategory::*;
    let wanted: &[_] = decoder.take(|word| match word {
        "finite" => Some(&[Zero, Subnormal, Normal][..]),
        "infinite" => Some(&[Infinite]),
        "number" => Some(&[Zero, Subnormal, Normal, Infinite]),
        "notanumber" => Some(&[Nan]),
        "normal" => Some(&[Zero, Normal]),
        "subnormal" => Some(&[Subnormal]),
        _ => None,
    })?;
    decoder.map(of, move |[a]| {
        wanted
            .contains(&if float.format.is_subnormal(a) {
                Subnormal
            } else {
                float.read(a).classify()
            })
            .into()
    })
}
