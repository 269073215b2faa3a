//! Moves, loads, stores and the conversion of addresses.

use std::sync::atomic::{Ordering, fence};

use curail_ptx::tree::Operand;

use crate::compile::decoder::{Decoder, elements};
use crate::compile::types::{Type, U64};
use crate::device::Access;
use crate::run::memory::{PARAMETERS, Pointers, SHARED, window_of};
use crate::run::threads::{Lanes, Source, WARP, lanes};

pub fn compile(decoder: &mut Decoder) -> Option<()> {
    match decoder.name {
        "mov" => return move_value(decoder),
        "ld" | "ldu" => return load(decoder),
        "st" => return store(decoder),
        "cvta" => {
            let (window, is_to_space) = (decoder.window()?, decoder.has("to"));
            let change = if is_to_space { window.wrapping_neg() } else { window };
            let kept = if window == 0 || is_to_space { u64::MAX } else { u32::MAX.into() };
            decoder.has("u64").then(|| {
                decoder.map(U64, move |[address]| (address & kept).wrapping_add(change))
            })??;
        }
        "isspacep" => match (decoder.has("const"), decoder.window()) {
            (false, Some(0)) => decoder.map(U64, |[address]| {
                (address < SHARED || window_of(address) == PARAMETERS).into()
            })?,
            (false, Some(window)) => {
                decoder.map(U64, move |[address]| (window_of(address) == window).into())?
            }
            _ => return None,
        },
        "createpolicy" => {
            let target = decoder.target()?;
            decoder.fill(target, |_| [0; WARP]);
            decoder.ignore_all();
        }
        _ => {
            emit_fence(decoder);
            decoder.ignore_all();
        }
    }
    Some(())
}

/// Other grids and the program's own threads run at the same time as this one.
fn emit_fence(decoder: &mut Decoder) {
    decoder.effect(|_| {
        fence(Ordering::SeqCst);
        Ok(())
    });
}

/// Takes the modifiers about caches, scopes and order. Returns whether the access synchronises.
pub fn take_ordering(decoder: &mut Decoder) -> bool {
    const HINTS: [&str; 12] =
        ["weak", "nc", "ca", "cg", "cs", "lu", "wb", "wt", "cta", "cluster", "gpu", "sys"];
    decoder.ignore(|word| {
        HINTS.contains(&word)
            || word.starts_with("L1::")
            || word.starts_with("L2::") && word != "L2::cache_hint"
    });
    decoder.has("mmio");
    decoder.one_of(&["volatile", "cv", "relaxed", "acquire", "release", "acq_rel"]).is_some()
}

/// Takes the last operand if it is a policy for the cache.
pub fn take_cache_policy(decoder: &mut Decoder) {
    if decoder.has("L2::cache_hint") {
        decoder.operand();
    }
}

/// A 128-bit register is a pair of 64-bit ones.
fn halves(decoder: &mut Decoder, operand: &Operand) -> Operand {
    match *operand {
        Operand::Register(lower) => {
            Operand::List([lower, decoder.scope.upper_half(lower)].map(Operand::Register).into())
        }
        _ => operand.clone(),
    }
}

fn move_value(decoder: &mut Decoder) -> Option<()> {
    let (mut to, mut from) = (decoder.operand()?.clone(), decoder.operand()?.clone());
    let of = if decoder.has("b128") {
        (to, from) = (halves(decoder, &to), halves(decoder, &from));
        U64
    } else {
        decoder.next_type()?
    };
    decoder.vector_length();
    let targets: Vec<_> =
        elements(&to).iter().map(|element| decoder.target_of(element)).collect::<Option<_>>()?;
    if let (&[target], Operand::Special(name)) = (&targets[..], &from) {
        return decoder.read_special(target, name);
    }
    let part = Type {
        bits: (of.bits / targets.len().max(elements(&from).len()).max(1) as u32).max(1),
        ..of
    };
    let sources = decoder.sources_of(&from, if targets.len() == 1 { part } else { of })?;
    let pack = move |parts: &[u64]| {
        parts.iter().rev().fold(0, |whole, value| whole << part.bits | value & part.mask())
    };
    match (&targets[..], &sources[..]) {
        (&[target], &[a, b]) => decoder.compute(target, [a, b], move |parts| pack(&parts)),
        (&[target], &[a, b, c, d]) => {
            decoder.compute(target, [a, b, c, d], move |parts| pack(&parts))
        }
        ([_, _] | [_, _, _, _], &[whole]) => {
            decoder.compute_many(targets, [whole], move |[whole]| {
                [0, 1, 2, 3].map(|index| whole.wrapping_shr(index * part.bits))
            })?;
        }
        _ if targets.len() != sources.len() => return None,
        _ => targets
            .iter()
            .zip(sources)
            .for_each(|(&target, source)| decoder.compute(target, [source], |[value]| value)),
    }
    Some(())
}

/// Takes the type of an access, and the operand that has a register for each of its elements.
fn take_data(decoder: &mut Decoder) -> Option<(Type, Operand)> {
    let data = decoder.operand()?;
    if decoder.has("b128") {
        return Some((U64, halves(decoder, data)));
    }
    let of = decoder.next_type().filter(|_| decoder.vector_length() == elements(data).len())?;
    Some((
        if of.is_pair { Type { bits: 2 * of.bits, is_pair: false, ..of } } else { of },
        data.clone(),
    ))
}

fn load(decoder: &mut Decoder) -> Option<()> {
    let (polls, window, (of, data)) =
        (take_ordering(decoder), decoder.window(), take_data(decoder)?);
    let targets: Vec<_> =
        elements(&data).iter().map(|element| decoder.target_of(element)).collect::<Option<_>>()?;
    let (place, size) = (decoder.place(window)?, of.size() * targets.len() as u64);
    let is_uniform = !matches!(place.base, Source::Register(_))
        && !place.is_in_frame
        && window != Some(crate::run::memory::LOCAL);
    take_cache_policy(decoder);
    size.is_power_of_two().then_some(())?;
    let access = if polls { Access::AtomicRead } else { Access::Read };
    decoder.effect(move |threads| {
        // One thread loads for all where they have the same address, as they do for a kernel's parameters.
        let (mask, first) = (threads.mask, threads.first_lane());
        threads.mask = if is_uniform { 1 << first } else { mask };
        let pointers = threads.pointers(place, size, access)?;
        let loading = std::mem::replace(&mut threads.mask, mask);
        for (index, &target) in targets.iter().enumerate() {
            let register = threads.register(target);
            // SAFETY: each of those lanes has an aligned pointer to all the elements.
            unsafe { read_lanes(register, loading, &pointers, index, of) };
            let value = register[first];
            if is_uniform {
                threads.write(target, &[value; WARP]);
            }
            if polls {
                threads.warp.spin.poll(value);
            }
        }
        Ok(())
    });
    polls.then(|| emit_fence(decoder));
    Some(())
}

fn store(decoder: &mut Decoder) -> Option<()> {
    let (synchronises, window) = (take_ordering(decoder), decoder.window());
    let (place, (of, data)) = (decoder.place(window)?, take_data(decoder)?);
    let sources = decoder.sources_of(&data, of)?;
    let size = Some(of.size() * sources.len() as u64).filter(|size| size.is_power_of_two())?;
    take_cache_policy(decoder);
    synchronises.then(|| emit_fence(decoder));
    let access = if synchronises { Access::AtomicWrite } else { Access::Write };
    decoder.effect(move |threads| {
        let pointers = threads.pointers(place, size, access)?;
        for (index, &source) in sources.iter().enumerate() {
            // SAFETY: each active lane has an aligned pointer to all the elements.
            unsafe { write_lanes(threads.read(source), threads.mask, &pointers, index, of) };
        }
        Ok(())
    });
    Some(())
}

/// The accesses are volatile, since a program may race with them on purpose or by mistake.
///
/// # Safety
/// Each lane of `mask` must point to aligned elements of type `of`, more than `index` of them.
unsafe fn read_lanes(register: &mut Lanes, mask: u32, pointers: &Pointers, index: usize, of: Type) {
    macro_rules! read {
        ($type:ty) => {
            lanes(mask).for_each(|lane| {
                // SAFETY: the caller's promise.
                let value = unsafe { pointers[lane].cast::<$type>().add(index).read_volatile() };
                register[lane] = of.extend(value as u64)
            })
        };
    }
    match of.bits {
        64 => read!(u64),
        32 => read!(u32),
        16 => read!(u16),
        _ => read!(u8),
    }
}

/// # Safety
/// As for [`read_lanes`], and the elements must be writable.
unsafe fn write_lanes(register: &Lanes, mask: u32, pointers: &Pointers, index: usize, of: Type) {
    macro_rules! write {
        ($type:ty) => {
            // SAFETY: the caller's promise.
            lanes(mask).for_each(|lane| unsafe {
                pointers[lane].cast::<$type>().add(index).write_volatile(register[lane] as $type)
            })
        };
    }
    match of.bits {
        64 => write!(u64),
        32 => write!(u32),
        16 => write!(u16),
        _ => write!(u8),
    }
}
