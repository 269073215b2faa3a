//! Comparison and selection.

use std::cmp::Ordering;

use super::float::map_bits;
use crate::compile::decoder::Decoder;
use crate::compile::types::{Type, U32};
use crate::float::Rounding;
use crate::run::threads::Source;

/// Whether a comparison holds for less, equal, greater and unordered operands, from the lowest bit up.
#[derive(Clone, Copy)]
pub struct Relation(u8);

impl Relation {
    #[inline]
    pub fn of(self, ordering: Option<Ordering>) -> bool {
        self.0 >> ordering.map_or(3, |ordering| ordering as i8 + 1) & 1 == 1
    }
}

pub fn relation(decoder: &mut Decoder) -> Option<Relation> {
    decoder.take(|word| {
        let (word, unordered) = word.strip_suffix('u').map_or((word, 0), |word| (word, 0b1000));
        Some(Relation(
            unordered
                | match word {
                    "lt" | "lo" => 0b001,
                    "eq" => 0b010,
                    "le" | "ls" => 0b011,
                    "gt" | "hi" => 0b100,
                    "ne" => 0b101,
                    "ge" | "hs" => 0b110,
                    "num" => 0b111,
                    "nan" => 0b1000,
                    _ => return None,
                },
        ))
    })
}

pub fn compile(decoder: &mut Decoder) -> Option<()> {
    let first = decoder.next_type()?;
    match decoder.name {
        "selp" => {
            let (target, [a, b], predicate) =
                (decoder.target()?, decoder.sources(first)?, decoder.source(U32)?);
            select(decoder, target, [a, b, predicate]);
        }
        "slct" => {
            let (of, target, [a, b]) =
                (decoder.next_type()?, decoder.target()?, decoder.sources(first)?);
            let (operands, holds) =
                ([decoder.source(of)?, decoder.builder.constant(0)], decoder.scope.new_register());
            compare(decoder, holds, operands, of, Relation(0b110));
            select(decoder, target, [a, b, Source::Register(holds)]);
        }
        "set" => {
            let (of, target, holds) =
                (decoder.next_type()?, decoder.target()?, decoder.scope.new_register());
            predicates(decoder, vec![holds], of, move |holds| holds)?;
            let part = Type {
                bits: if of.is_pair { 16 } else { first.bits },
                is_pair: of.is_pair,
                ..first
            };
            let yes = part
                .format()
                .map_or(part.mask(), |format| format.encode(1.0, Rounding::NearestEven, false));
            decoder.compute(target, [Source::Register(holds)], move |[holds]| {
                part.each([holds], |[holds]| (holds & 1) * yes)
            });
        }
        _ => {
            let targets = decoder.targets()?;
            // The second predicate is for the upper half of a pair, or else the opposite of the first.
            predicates(decoder, targets, first, move |holds| {
                if first.is_pair { holds >> first.bits } else { !holds }
            })?;
        }
    }
    Some(())
}

fn select(decoder: &mut Decoder, target: usize, sources: [Source; 3]) {
    decoder.compute(target, sources, |[a, b, predicate]| if predicate & 1 == 1 { a } else { b });
}

fn compare(decoder: &mut Decoder, target: usize, operands: [Source; 2], of: Type, holds: Relation) {
    match of.format().map(|format| decoder.arithmetic(format)) {
        Some(float) => {
            let function = map_bits(
                of,
                float,
                #[inline(always)]
                move |float, [a, b]| holds.of(float.read(a).partial_cmp(&float.read(b))).into(),
            );
            decoder.emit_function(target, operands, function);
        }
        None => decoder.compute(target, operands, move |[a, b]| {
            holds.of(Some(of.rank(a).cmp(&of.rank(b)))).into()
        }),
    }
}

/// Compares the next two operands, and combines the outcome with a predicate if the instruction has one.
fn predicates(
    decoder: &mut Decoder,
    targets: Vec<usize>,
    of: Type,
    second: impl Fn(u64) -> u64 + Send + Sync + 'static,
) -> Option<()> {
    let (holds, operands) = (relation(decoder)?, decoder.sources(of)?);
    let operator = decoder.one_of(&["and", "or", "xor"]);
    let is_plain = targets.len() == 1 && operator.is_none();
    let outcome = if is_plain { targets[0] } else { decoder.scope.new_register() };
    compare(decoder, outcome, operands, of, holds);
    if is_plain {
        return Some(());
    }
    let other = if operator.is_some() { decoder.source(U32)? } else { decoder.builder.constant(0) };
    let combine: fn(u64, u64) -> u64 = match operator {
        Some("and") => |a, b| a & b,
        Some("or") => |a, b| a | b,
        _ => |a, b| a ^ b,
    };
    decoder.compute_many(targets, [Source::Register(outcome), other], move |[holds, other]| {
        [holds, second(holds)].map(|holds| combine(holds, (other & 1).wrapping_neg()))
    })
}
