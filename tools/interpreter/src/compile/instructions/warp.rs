//! The instructions by which the threads of a warp exchange values.

use crate::compile::decoder::Decoder;
use crate::compile::types::{Type, U32};
use crate::run::program::Action;
use crate::run::threads::{Lanes, Source, Threads, WARP, lanes, mask_of};

pub fn compile(decoder: &mut Decoder) -> Option<()> {
    let (of, targets) = (decoder.next_type(), decoder.targets()?);
    match decoder.name {
        "activemask" => decoder.fill(*targets.first()?, |threads| [threads.mask.into(); WARP]),
        "shfl" => shuffle(decoder, targets)?,
        "vote" => {
            let outcome: fn(u32, u32) -> u64 =
                match decoder.one_of(&["all", "any", "uni", "ballot"])? {
                    "all" => |votes, members| (votes == members).into(),
                    "any" => |votes, _| (votes != 0).into(),
                    "uni" => |votes, members| (votes == 0 || votes == members).into(),
                    _ => |votes, _| votes.into(),
                };
            let value = decoder.source(U32)?;
            for_each_group(decoder, targets, value, move |values, members| {
                outcome(mask_of(values) & members, members)
            })?;
        }
        "match" => {
            let (of, is_any) = (of?, decoder.one_of(&["any", "all"])? == "any");
            let value = decoder.source(of)?;
            for_each_lane(decoder, targets, value, move |threads, lane, members| {
                let values = &threads.warp.mailbox.values;
                let equal =
                    lanes(members).filter(|&other| (values[other] ^ values[lane]) & of.mask() == 0);
                let equal = equal.fold(0, |mask, other| mask | 1 << other);
                if is_any || equal == members { [equal.into(), 1] } else { [0, 0] }
            })?;
        }
        "redux" => {
            let combine: fn(Type, u64, u64) -> u64 =
                match decoder.one_of(&["add", "min", "max", "and", "or", "xor"])? {
                    "add" => |_, a, b| a.wrapping_add(b),
                    "min" => |of, a, b| if of.rank(a) < of.rank(b) { a } else { b },
                    "max" => |of, a, b| if of.rank(a) > of.rank(b) { a } else { b },
                    "and" => |_, a, b| a & b,
                    "or" => |_, a, b| a | b,
                    _ => |_, a, b| a ^ b,
                };
            let (of, value) = (of.filter(|of| of.format().is_none())?, decoder.source(U32)?);
            for_each_group(decoder, targets, value, move |values, members| {
                lanes(members)
                    .map(|lane| values[lane])
                    .reduce(|a, b| combine(of, a, b))
                    .unwrap_or(0)
            })?;
        }
        _ => {
            let nothing = decoder.builder.constant(0);
            for_each_lane(decoder, targets, nothing, |_, lane, members| {
                let leader = members.trailing_zeros();
                [leader.into(), (leader == lane as u32).into()]
            })?;
        }
    }
    Some(())
}

/// What a shuffle gets from a lane that takes no part in it. A stale value could pass for the right one.
const UNDEFINED: u64 = 0xcdcd_cdcd;

fn shuffle(decoder: &mut Decoder, targets: Vec<usize>) -> Option<()> {
    // The lane to read follows from the own lane, the operand, the segment's first lane, the bits that
    // number the segments, and the bound.
    let choose: fn(i32, i32, i32, i32, i32) -> Option<i32> =
        match decoder.one_of(&["up", "down", "bfly", "idx"])? {
            "up" => |lane, delta, _, _, bound| Some(lane - delta).filter(|&from| from >= bound),
            "down" => |lane, delta, _, _, bound| Some(lane + delta).filter(|&from| from <= bound),
            "bfly" => |lane, bits, _, _, bound| Some(lane ^ bits).filter(|&from| from <= bound),
            _ => |_, index, first, segments, bound| {
                Some(first | index & !segments).filter(|&from| from <= bound)
            },
        };
    let [value, operand, layout] = decoder.sources(U32)?;
    for_each_lane(decoder, targets, value, move |threads, lane, members| {
        let (operand, layout) =
            (threads.read(operand)[lane] as i32, threads.read(layout)[lane] as i32);
        let segments = layout >> 8 & 31;
        let first = lane as i32 & segments;
        let from =
            choose(lane as i32, operand & 31, first, segments, first | layout & 31 & !segments);
        let source = from.map_or(lane, |from| from as usize % WARP);
        let takes_part = members >> source & 1 == 1;
        let value = if takes_part { threads.warp.mailbox.values[source] } else { UNDEFINED };
        [value, from.is_some().into()]
    })
}

/// Without `.sync`, which GPUs before Volta leave out, the members are the threads that run together.
fn collective(
    decoder: &mut Decoder,
    value: Source,
    finish: impl Fn(&mut Threads) + Send + Sync + 'static,
) -> Option<()> {
    let members = if decoder.has("sync") { Some(decoder.source(U32)?) } else { None };
    let finish = Box::new(move |threads: &mut Threads| {
        finish(threads);
        Ok(())
    });
    decoder.emit(Action::Collective { members, value, finish });
    Some(())
}

pub fn synchronize(decoder: &mut Decoder) -> Option<()> {
    let nothing = decoder.builder.constant(0);
    collective(decoder, nothing, |_| {})
}

fn members_of(threads: &Threads, lane: usize) -> u32 {
    threads.warp.mailbox.members[lane] & threads.warp.alive
}

/// `results` gets a lane and its members, and gives a value for each of up to two targets.
fn for_each_lane(
    decoder: &mut Decoder,
    targets: Vec<usize>,
    value: Source,
    results: impl Fn(&Threads, usize, u32) -> [u64; 2] + Send + Sync + 'static,
) -> Option<()> {
    collective(decoder, value, move |threads| {
        for lane in lanes(threads.mask) {
            let results = results(threads, lane, members_of(threads, lane));
            targets
                .iter()
                .zip(results)
                .for_each(|(&target, result)| threads.register(target)[lane] = result);
        }
    })
}

/// The same, for one result that all the members share.
fn for_each_group(
    decoder: &mut Decoder,
    targets: Vec<usize>,
    value: Source,
    result: impl Fn(&Lanes, u32) -> u64 + Send + Sync + 'static,
) -> Option<()> {
    let [target] = targets[..] else { return None };
    collective(decoder, value, move |threads| {
        let mut last = None;
        for lane in lanes(threads.mask) {
            let members = members_of(threads, lane);
            let known = last.filter(|&(known, _)| known == members);
            let found =
                known.unwrap_or_else(|| (members, result(&threads.warp.mailbox.values, members)));
            threads.register(target)[lane] = last.insert(found).1;
        }
    })
}
