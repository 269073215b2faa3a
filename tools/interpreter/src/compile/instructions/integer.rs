//! Integer arithmetic.

use crate::compile::decoder::Decoder;
use crate::compile::types::{Kind, Type};
use crate::run::threads::Source;

pub fn compile(decoder: &mut Decoder) -> Option<()> {
    let of = decoder.next_type().filter(|of| of.format().is_none())?;
    if decoder.has("cc") {
        return with_carry(decoder, of, true);
    }
    let name = decoder.name;
    match name {
        "add" if of.is_pair => {
            decoder.map(of, move |pairs| of.each(pairs, |[a, b]| a.wrapping_add(b)))
        }
        "min" | "max" => {
            let (is_min, rectifies) = (decoder.name == "min", decoder.has("relu"));
            let choose = move |[a, b]: [u64; 2]| {
                let chosen = if (of.rank(a) < of.rank(b)) == is_min { a } else { b };
                if rectifies && of.value(chosen) < 0 { 0 } else { chosen }
            };
            decoder.map(of, move |operands| of.each(operands, choose))
        }
        _ if of.is_pair => None,
        "add" if decoder.has("sat") => {
            decoder.map(of, move |[a, b]| of.saturate(of.value(a) + of.value(b)))
        }
        "sub" if decoder.has("sat") => {
            decoder.map(of, move |[a, b]| of.saturate(of.value(a) - of.value(b)))
        }
        "add" => decoder.map(of, |[a, b]| a.wrapping_add(b)),
        "sub" => decoder.map(of, |[a, b]| a.wrapping_sub(b)),
        "neg" => decoder.map(of, |[a]| a.wrapping_neg()),
        "abs" => decoder.map(of, move |[a]| (of.extend(a) as i64).unsigned_abs()),
        "div" => decoder.map(of, move |[a, b]| divide(of, a, b)[0]),
        "rem" => decoder.map(of, move |[a, b]| divide(of, a, b)[1]),
        "sad" => decoder.map(of, move |[a, b, c]| of.rank(a).abs_diff(of.rank(b)).wrapping_add(c)),
        "mul" | "mad" | "mul24" | "mad24" => multiply(decoder, of),
        "dp2a" | "dp4a" => dot_product(decoder, of),
        _ => with_carry(decoder, of, false),
    }
}

/// The quotient and the remainder. A GPU gives all ones for a division by zero.
fn divide(of: Type, a: u64, b: u64) -> [u64; 2] {
    match (of.extend(a), of.extend(b)) {
        (_, 0) => [u64::MAX; 2],
        (a, b) if of.kind == Kind::Signed => {
            [(a as i64).wrapping_div(b as i64) as u64, (a as i64).wrapping_rem(b as i64) as u64]
        }
        (a, b) => [a / b, a % b],
    }
}

fn high_half(of: Type, a: u64, b: u64) -> u64 {
    (of.value(a).wrapping_mul(of.value(b)) >> of.bits) as u64
}

fn multiply(decoder: &mut Decoder, of: Type) -> Option<()> {
    let (target, [a, b]) = (decoder.target()?, decoder.sources(of)?);
    let addend = if decoder.name.starts_with("mad") {
        decoder.source(of)?
    } else {
        decoder.builder.constant(0)
    };
    let (part, is_24_bits) = (decoder.one_of(&["lo", "hi", "wide"])?, decoder.name.ends_with("24"));
    let factor = if is_24_bits { Type { bits: 24, ..of } } else { of };
    match part {
        "hi" => {
            let (shift, saturates) = (if is_24_bits { 16 } else { of.bits }, decoder.has("sat"));
            decoder.compute(target, [a, b, addend], move |[a, b, c]| {
                let sum = (factor.value(a).wrapping_mul(factor.value(b)) >> shift) + of.value(c);
                if saturates { of.saturate(sum) } else { sum as u64 }
            });
        }
        "lo" if !is_24_bits => {
            decoder.compute(target, [a, b, addend], |[a, b, c]| a.wrapping_mul(b).wrapping_add(c))
        }
        _ => decoder.compute(target, [a, b, addend], move |[a, b, c]| {
            factor.extend(a).wrapping_mul(factor.extend(b)).wrapping_add(c)
        }),
    }
    Some(())
}

fn dot_product(decoder: &mut Decoder, of: Type) -> Option<()> {
    let count = if decoder.name == "dp4a" { 4 } else { 2 };
    let (left, right) = (Type { bits: 32 / count, ..of }, Type { bits: 8, ..decoder.next_type()? });
    let first = if decoder.one_of(&["lo", "hi"]) == Some("hi") { 2 } else { 0 };
    decoder.map(of, move |[a, b, c]| {
        let product = |index| {
            left.extend(a >> (index * left.bits))
                .wrapping_mul(right.extend(b >> ((first + index) * 8)))
        };
        (0..count).map(product).fold(c, u64::wrapping_add)
    })
}

/// The instructions that read or set the carry flag. After a subtraction a GPU's flag means "no borrow".
fn with_carry(decoder: &mut Decoder, of: Type, sets_carry: bool) -> Option<()> {
    let (name, carry) = (decoder.name.trim_end_matches('c'), decoder.scope.carry());
    let (target, [a, b]) = (decoder.target()?, decoder.sources(of)?);
    let [a, b] = match name {
        "add" => [a, b],
        "sub" => [a, decoder.temporary([b], |[b]| !b)],
        "mad" if decoder.has("lo") => {
            [decoder.temporary([a, b], |[a, b]| a.wrapping_mul(b)), decoder.source(of)?]
        }
        "mad" if decoder.has("hi") => {
            [decoder.temporary([a, b], move |[a, b]| high_half(of, a, b)), decoder.source(of)?]
        }
        _ => return None,
    };
    let carried = if name == decoder.name {
        decoder.builder.constant((name == "sub").into())
    } else {
        Source::Register(carry)
    };
    let targets = [target].into_iter().chain(sets_carry.then_some(carry)).collect();
    decoder.compute_many(targets, [a, b, carried], move |[a, b, carried]| {
        let sum = u128::from(a & of.mask()) + u128::from(b & of.mask()) + u128::from(carried & 1);
        [sum as u64, (sum >> of.bits) as u64]
    })
}
