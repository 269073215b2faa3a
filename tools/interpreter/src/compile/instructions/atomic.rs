//! Atomic operations. They are atomic for the host too, which may update the same managed or pinned memory.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};

use curail_ptx::tree::Operand;

use super::movement::{take_cache_policy, take_ordering};
use crate::compile::decoder::{Decoder, elements};
use crate::compile::types::Type;
use crate::device::Access;
use crate::float::{Arithmetic, F32};
use crate::run::memory::{SHARED, window_of};
use crate::run::threads::lanes;

/// Gives the new value from the old one, the two operands, and whether the memory is shared.
type Update = Box<dyn Fn(u64, [u64; 2], bool) -> u64 + Send + Sync>;

pub fn compile(decoder: &mut Decoder) -> Option<()> {
    take_ordering(decoder);
    let (window, of, length) = (decoder.window(), decoder.next_type()?, decoder.vector_length());
    let name =
        decoder.one_of(&["add", "min", "max", "inc", "dec", "and", "or", "xor", "exch", "cas"])?;
    let update = update_of(decoder, name, of)?;
    let targets = if decoder.name == "atom" { decoder.targets()? } else { Vec::new() };
    let (place, operands) = (decoder.place(window)?, decoder.operand()?);
    let second: &Operand =
        if name == "cas" { decoder.operand()? } else { elements(operands).first()? };
    let (second, operands) = (decoder.source_of(second, of)?, decoder.sources_of(operands, of)?);
    take_cache_policy(decoder);
    (operands.len() == length && of.size() > 1).then_some(())?;
    // Compilers emit `atom` for `atomicAdd` even if its result is dropped.
    let is_used = targets.iter().any(|target| decoder.scope.mentioned.contains(target));
    let access = if is_used { Access::AtomicUpdate } else { Access::AtomicWrite };
    decoder.effect(move |threads| {
        let addresses = threads.addresses(place);
        let pointers = threads.pointers(place, of.size() * length as u64, access)?;
        for (index, &operand) in operands.iter().enumerate() {
            for lane in lanes(threads.mask) {
                let (operands, is_shared) = (
                    [operand, second].map(|it| threads.read(it)[lane]),
                    window_of(addresses[lane]) == SHARED,
                );
                let pointer = pointers[lane].wrapping_add(index * of.size() as usize);
                // SAFETY: each active lane has an aligned pointer to all the elements.
                let old =
                    unsafe { apply(pointer, of.size(), |old| update(old, operands, is_shared)) };
                if let Some(&target) = targets.get(index) {
                    threads.register(target)[lane] = old;
                    threads.warp.spin.poll(old);
                }
            }
        }
        Ok(())
    });
    Some(())
}

fn update_of(decoder: &mut Decoder, name: &str, of: Type) -> Option<Update> {
    if let Some(format) = of.format() {
        decoder.has("noftz");
        let exact = decoder.arithmetic(format);
        let operation: fn(Arithmetic, f64, f64) -> f64 = match name {
            "add" => Arithmetic::add,
            "min" => |_, a, b| a.min(b),
            "max" => |_, a, b| a.max(b),
            _ => return None,
        };
        return Some(Box::new(move |old, [operand, _], is_shared| {
            let float = Arithmetic { flushes: format == F32 && !is_shared, ..exact };
            of.each([old, operand], |[a, b]| {
                float.write(operation(float, float.read(a), float.read(b)))
            })
        }));
    }
    let operation: fn(Type, u64, [u64; 2]) -> u64 = match name {
        "add" => |_, old, [a, _]| old.wrapping_add(a),
        "min" => |of, old, [a, _]| if of.rank(a) < of.rank(old) { a } else { old },
        "max" => |of, old, [a, _]| if of.rank(a) > of.rank(old) { a } else { old },
        "inc" => |of, old, [a, _]| if old >= a & of.mask() { 0 } else { old + 1 },
        "dec" => |of, old, [a, _]| if old == 0 || old > a & of.mask() { a } else { old - 1 },
        "and" => |_, old, [a, _]| old & a,
        "or" => |_, old, [a, _]| old | a,
        "xor" => |_, old, [a, _]| old ^ a,
        "exch" => |_, _, [a, _]| a,
        _ => |of, old, [expected, new]| if old == expected & of.mask() { new } else { old },
    };
    Some(Box::new(move |old, operands, _| operation(of, old, operands)))
}

/// Returns the old value.
///
/// # Safety
/// `pointer` must be aligned and writable for `size` bytes, which is 2, 4 or 8.
unsafe fn apply(pointer: *mut u8, size: u64, update: impl Fn(u64) -> u64) -> u64 {
    macro_rules! with {
        ($atomic:ty) => {{
            // SAFETY: the caller's promise.
            let word = unsafe { <$atomic>::from_ptr(pointer.cast()) };
            let (Ok(old) | Err(old)) =
                word.fetch_update(SeqCst, SeqCst, |old| Some(update(old as _) as _));
            old as _
        }};
    }
    match size {
        2 => with!(AtomicU16),
        4 => with!(AtomicU32),
        _ => with!(AtomicU64),
    }
}
