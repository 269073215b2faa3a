//! Asynchronous copies, and the barriers in shared memory that wait for them.
//!
//! The bytes of a `cp.async` arrive only when its thread waits for them, so that a missing wait shows.

use super::movement::{take_cache_policy, take_ordering};
use crate::compile::decoder::Decoder;
use crate::compile::types::{U32, U64};
use crate::device::Access;
use crate::fault::{FaultKind, Result};
use crate::run::memory::Place;
use crate::run::threads::{PendingCopy, Threads, lanes};

/// The addresses and the size of a bulk copy are multiples of this.
const BULK_ALIGNMENT: u64 = 16;

pub fn copy(decoder: &mut Decoder) -> Option<()> {
    decoder.has("async").then_some(())?;
    if decoder.has("bulk") {
        return bulk_copy(decoder);
    }
    match decoder.one_of(&["commit_group", "wait_group", "wait_all", "mbarrier"]) {
        None => return start_copy(decoder),
        Some("commit_group") => decoder.effect(|threads| {
            threads
                .warp
                .copies
                .iter_mut()
                .for_each(|copy| copy.age += u64::from(threads.mask >> copy.lane & 1));
            Ok(())
        }),
        Some("wait_group") => decoder
            .literal()
            .map(|newest| decoder.effect(move |threads| land(threads, newest.saturating_add(1))))?,
        Some("wait_all") => decoder.effect(|threads| land(threads, 0)),
        Some(_) => {
            let (window, arrivals) = (decoder.window(), i64::from(decoder.has("noinc")));
            let place =
                decoder.place(window).filter(|_| decoder.has("arrive") && decoder.has("b64"))?;
            decoder.effect(move |threads| {
                land(threads, 0)?;
                update_each(threads, place, |barrier, _, _| barrier.pending -= arrivals)
            });
        }
    }
    Some(())
}

fn start_copy(decoder: &mut Decoder) -> Option<()> {
    take_ordering(decoder);
    let windows = [decoder.window(), decoder.window()];
    let (target, source) = (decoder.place(windows[0])?, decoder.place(windows[1])?);
    let size = decoder.literal().filter(|size| [4, 8, 16].contains(size))?;
    let has_policy = usize::from(decoder.has("L2::cache_hint"));
    let rest: Vec<_> = std::iter::from_fn(|| decoder.operand()).collect();
    let filled = match rest[..rest.len().checked_sub(has_policy)?] {
        [] => decoder.builder.constant(size),
        [ignores] if decoder.scope.is_predicate(ignores) => {
            let ignores = decoder.source_of(ignores, U32)?;
            decoder.temporary([ignores], move |[ignores]| (!ignores & 1) * size)
        }
        [filled] => decoder.source_of(filled, U32)?,
        _ => return None,
    };
    decoder.effect(move |threads| {
        threads.pointers(target, size, Access::Write)?;
        let (targets, sources) = (threads.addresses(target), threads.addresses(source));
        for lane in lanes(threads.mask) {
            let (mut bytes, filled) =
                ([0; 16], (threads.read(filled)[lane] as u32).min(size as u32) as usize);
            if filled > 0 && !sources[lane].is_multiple_of(size) {
                return Err(threads.misaligned(lane, sources[lane], size, Access::Read));
            }
            threads.read_bytes(lane, sources[lane], &mut bytes[..filled])?;
            threads.warp.copies.push(PendingCopy {
                lane,
                age: 0,
                target: targets[lane],
                bytes,
                size: size as usize,
            });
        }
        Ok(())
    });
    Some(())
}

/// Finishes the threads' copies that are at least `age` groups old.
fn land(threads: &mut Threads, age: u64) -> Result {
    let due: Vec<_> = threads
        .warp
        .copies
        .extract_if(.., |copy| threads.mask >> copy.lane & 1 == 1 && copy.age >= age)
        .collect();
    due.iter()
        .try_for_each(|copy| threads.write_bytes(copy.lane, copy.target, &copy.bytes[..copy.size]))
}

/// A bulk copy is over when its instruction is, so its groups are always complete.
fn bulk_copy(decoder: &mut Decoder) -> Option<()> {
    if decoder.one_of(&["commit_group", "wait_group", "prefetch"]).is_some() {
        decoder.ignore_all();
        return Some(());
    }
    let windows = [decoder.window(), decoder.window()];
    let (target, source, size) =
        (decoder.place(windows[0])?, decoder.place(windows[1])?, decoder.source(U32)?);
    let barrier = match decoder.one_of(&["mbarrier::complete_tx::bytes", "bulk_group"])? {
        "bulk_group" => None,
        _ => Some(decoder.place(windows[0])?),
    };
    take_cache_policy(decoder);
    decoder.effect(move |threads| {
        let (targets, sources, sizes) = (
            threads.addresses(target),
            threads.addresses(source),
            threads.read(size).map(|size| size as u32),
        );
        for lane in lanes(threads.mask) {
            let size = u64::from(sizes[lane]);
            if !(targets[lane] | sources[lane] | size).is_multiple_of(BULK_ALIGNMENT) {
                return Err(threads.fault(
                    lane,
                    FaultKind::MisalignedAddress,
                    "starts a bulk copy whose addresses or size are not multiples of 16",
                ));
            } else if size > 0 {
                let from = threads.pointer(lane, sources[lane], size, Access::Read)?;
                let to = threads.pointer(lane, targets[lane], size, Access::Write)?;
                // SAFETY: both ranges have just been checked.
                unsafe { from.copy_to(to, size as usize) };
            }
        }
        barrier.map_or(Ok(()), |place| {
            update_each(threads, place, |barrier, _, lane| barrier.bytes -= i64::from(sizes[lane]))
        })
    });
    Some(())
}

/// The eight bytes of an `mbarrier`, whose layout PTX leaves open.
#[derive(Clone, Copy)]
struct Counts {
    phase: u64,
    expected: i64,
    /// How many arrivals and how many bytes the phase still waits for.
    pending: i64,
    bytes: i64,
}

impl Counts {
    const BITS: u32 = 21;

    fn unpack(word: u64) -> Self {
        let [expected, pending, bytes] =
            [1, 2, 3].map(|field| (word << (64 - field * Self::BITS)) as i64 >> (64 - Self::BITS));
        Self { phase: word >> 63, expected, pending, bytes }
    }

    fn pack(self) -> u64 {
        [self.bytes, self.pending, self.expected].iter().fold(self.phase, |word, &field| {
            word << Self::BITS | field as u64 & ((1 << Self::BITS) - 1)
        })
    }
}

fn update_each(
    threads: &mut Threads,
    place: Place,
    mut update: impl FnMut(&mut Counts, &mut Threads, usize),
) -> Result {
    let pointers = threads.pointers(place, 8, Access::AtomicUpdate)?;
    for lane in lanes(threads.mask) {
        // SAFETY: the lane has an aligned pointer to eight bytes, and no update resizes any memory.
        let word = unsafe { &mut *pointers[lane].cast::<u64>() };
        let mut barrier = Counts::unpack(*word);
        update(&mut barrier, threads, lane);
        if (barrier.pending, barrier.bytes) == (0, 0) {
            (barrier.phase, barrier.pending) = (barrier.phase ^ 1, barrier.expected);
        }
        *word = barrier.pack();
    }
    Ok(())
}

pub fn barrier(decoder: &mut Decoder) -> Option<()> {
    const NAMES: [&str; 9] = [
        "init",
        "inval",
        "arrive",
        "arrive_drop",
        "expect_tx",
        "complete_tx",
        "test_wait",
        "try_wait",
        "pending_count",
    ];
    take_ordering(decoder);
    let (name, window) = (decoder.one_of(&NAMES).filter(|_| decoder.has("b64"))?, decoder.window());
    if name == "pending_count" {
        return decoder.map(U64, |[state]| Counts::unpack(state).pending as u64);
    }
    let (waits, arrives) = (name.ends_with("wait"), name.starts_with("arrive"));
    let target = if waits || arrives { decoder.target()? } else { decoder.scope.new_register() };
    let place = decoder.place(window)?;
    let operand =
        if decoder.peek().is_some() { decoder.source(U64)? } else { decoder.builder.constant(1) };
    decoder.has("noComplete");
    // The operand after that of a wait only suggests how long to try.
    waits.then(|| decoder.operand());
    let change: fn(&mut Counts, u64) = match name {
        "init" => |it, count| {
            *it = Counts {
                phase: 0,
                expected: count as u32 as i64,
                pending: count as u32 as i64,
                bytes: 0,
            }
        },
        "expect_tx" => |it, bytes| it.bytes += bytes as u32 as i64,
        "complete_tx" => |it, bytes| it.bytes -= bytes as u32 as i64,
        _ if !arrives => |_, _| {},
        _ => match (name == "arrive_drop", decoder.has("expect_tx")) {
            (false, false) => |it, count| it.pending -= count as u32 as i64,
            (false, true) => |it, bytes| {
                (it.pending, it.bytes) = (it.pending - 1, it.bytes + bytes as u32 as i64)
            },
            (true, false) => |it, count| {
                (it.pending, it.expected) =
                    (it.pending - count as u32 as i64, it.expected - count as u32 as i64)
            },
            (true, true) => |it, bytes| {
                (it.pending, it.expected, it.bytes) =
                    (it.pending - 1, it.expected - 1, it.bytes + bytes as u32 as i64)
            },
        },
    };
    let takes_parity = decoder.has("parity");
    decoder.effect(move |threads| {
        update_each(threads, place, |barrier, threads, lane| {
            let operand = threads.read(operand)[lane];
            let awaited = if takes_parity { operand & 1 } else { Counts::unpack(operand).phase };
            threads.register(target)[lane] =
                if waits { barrier.phase ^ awaited } else { barrier.pack() };
            waits.then(|| threads.warp.spin.poll(barrier.pack()));
            change(barrier, operand);
        })
    });
    Some(())
}
