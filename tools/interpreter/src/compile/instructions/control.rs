//! Branches, calls and barriers.

use std::ops::Range;

use curail_ptx::tree::{Operand, Symbol};

use super::{cluster, system_calls, warp};
use crate::compile::decoder::Decoder;
use crate::compile::types::{U32, U64};
use crate::fault::FaultKind;
use crate::run::program::{Action, Barrier, Call, Reduction};

/// PTX lets no `nanosleep` take longer.
const LONGEST_SLEEP_NS: u32 = 1_000_000;

pub fn compile(decoder: &mut Decoder) -> Option<()> {
    decoder.has("uni");
    let name = decoder.name;
    let action = match name {
        "bra" => {
            if let &Operand::Label(target) = decoder.operand()? {
                Action::Jump(target)
            } else {
                return None;
            }
        }
        "brx" => {
            let index = decoder.source(U32).filter(|_| decoder.has("idx"))?;
            let Operand::Labels(targets) = decoder.operand()? else { return None };
            Action::JumpByIndex { index, targets: targets.clone() }
        }
        "call" => return call(decoder),
        "ret" => Action::Return,
        "exit" => Action::Exit,
        "nanosleep" => {
            let time = decoder.next_type().and_then(|of| decoder.source(of))?;
            decoder.builder.program.may_idle = true;
            Action::Effect(Box::new(move |threads| {
                threads
                    .warp
                    .spin
                    .sleep((threads.uniform(time) as u32).min(LONGEST_SLEEP_NS).into());
                Ok(())
            }))
        }
        "trap" | "brkpt" => Action::Effect(Box::new(|threads| {
            Err(threads.fault(threads.first_lane(), FaultKind::LaunchFailed, "traps"))
        })),
        _ if decoder.has("cluster") => return cluster::barrier(decoder),
        _ if decoder.has("warp") => return warp::synchronize(decoder),
        _ => Action::Barrier(barrier(decoder)?),
    };
    decoder.emit(action);
    Some(())
}

fn barrier(decoder: &mut Decoder) -> Option<Barrier> {
    decoder.ignore(|word| ["cta", "aligned"].contains(&word));
    let kind = decoder.one_of(&["sync", "arrive", "red"])?;
    let target = if kind == "red" { decoder.next_type().and(decoder.target()) } else { None };
    let id = decoder.source(U32)?;
    let mut rest = Vec::new();
    while decoder.peek().is_some() {
        rest.push(decoder.source(U32)?);
    }
    let reduction = match target {
        None => None,
        Some(target) => Some(Reduction {
            target,
            predicate: rest.pop()?,
            result: match decoder.one_of(&["popc", "and", "or"])? {
                "popc" => |votes, _| votes.into(),
                "and" => |votes, threads| (votes == threads).into(),
                _ => |votes, _| (votes > 0).into(),
            },
        }),
    };
    Some(Barrier { id, count: rest.pop(), waits: kind != "arrive", reduction })
}

fn call(decoder: &mut Decoder) -> Option<()> {
    let (results, callee, arguments) =
        (parameters(decoder)?, decoder.operand()?, parameters(decoder)?);
    match callee {
        Operand::Symbol(Symbol::Outer(name), _)
            if decoder.builder.code.find(name).is_none() && system_calls::is_defined(name) =>
        {
            return system_calls::compile(decoder, name, arguments, results);
        }
        Operand::Symbol(..) => {}
        _ => {
            // The last operand is the function's prototype.
            decoder.operand();
            decoder.builder.include_all_functions();
        }
    }
    let callee = decoder.source_of(callee, U64)?;
    decoder.emit(Action::Call(Call { callee, arguments, results }));
    Some(())
}

/// Takes a list of `.param` variables if one comes next, and gives their places in local memory.
fn parameters(decoder: &mut Decoder) -> Option<Vec<Range<usize>>> {
    let Some(Operand::List(list)) = decoder.peek() else { return Some(Vec::new()) };
    decoder.operand();
    let place = |operand: &Operand| match *operand {
        Operand::Symbol(Symbol::Inner(index), 0) => decoder.scope.locals[index].clone(),
        _ => None,
    };
    list.iter().map(place).collect()
}
