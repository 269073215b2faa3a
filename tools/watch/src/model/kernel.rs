//! A kernel, and what a launch of it touches: by its code if that is at hand, or else by its pointers.

use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use curail_order::Access;
use curail_ptx::Shape;
use curail_ptx::footprint::{Footprint, Program};
use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

use super::memory::{Allocations, Evidence, PitchedBytes, PointerPlace, Touch, Touches};
use crate::process::lock;

/// A parameter of at most this many bytes is taken to have no unused parts.
const SMALL_PARAMETER: usize = 64;
/// So many of a kernel's launches on each stream are probed, and ever fewer of the later ones.
const FIRST_PROBES: u8 = 3;
/// This bounds each of the things that are remembered of a kernel.
const MOST_REMEMBERED: usize = 64;
/// A kernel whose parameters are always new is followed with fewer threads after this many launches.
const MOST_THOROUGH: u64 = 4096;

pub struct Kernel {
    /// As it is mangled.
    pub name: String,
    /// Where each parameter lies in the block of all of them, if that is known.
    pub parameters: Option<Vec<Range<usize>>>,
    pub code: Option<Program>,
    history: Mutex<LaunchHistory>,
}

/// What a kernel's launches have shown.
#[derive(Default)]
struct LaunchHistory {
    /// One for each word of the parameters.
    words: Vec<Word>,
    launches: u64,
    probes_by_stream: FxHashMap<u64, u8>,
    footprints: FxHashMap<(Shape, Box<[u8]>), Arc<Footprint>>,
    followed: u64,
    /// Whether any probe has seen a change, once there has been one.
    has_written: Option<bool>,
}

#[derive(Clone, Default)]
struct Word {
    is_written: bool,
    /// Whether it has been something other than a pointer or null.
    has_been_number: bool,
    /// Its last address, with that launch's stream and a hash of its numbers that could be offsets.
    last: (u64, u64, u64),
    /// The addresses that several streams have passed with different numbers. Each of those launches
    /// probably works at an offset of its own.
    bases: Vec<u64>,
}

/// Whether a word may be a usual number of four bytes, followed by padding that still holds the upper
/// half of some pointer.
fn is_padded_number(word: u64) -> bool {
    (-1 << 16..1 << 24).contains(&(word as i32))
        || [0.5, 1.0, 2.0].contains(&f32::from_bits(word as u32).abs())
}

impl Kernel {
    pub fn new(name: String, parameters: Option<Vec<Range<usize>>>, code: Option<Program>) -> Self {
        let parameters = parameters.or_else(|| Some(code.as_ref()?.parameters.clone()));
        // Code whose parameters are not the driver's is not the code that runs.
        let code = code.filter(|code| Some(&code.parameters) == parameters.as_ref());
        Self { name, parameters, code, history: Mutex::default() }
    }

    /// What its code says of a launch.
    pub fn footprint(&self, shape: Shape, block: &[u8]) -> Option<Arc<Footprint>> {
        let (code, history) = (self.code.as_ref()?, &mut *lock(&self.history));
        if history.footprints.len() > MOST_REMEMBERED {
            history.footprints.clear();
        }
        let follow = || {
            history.followed += 1;
            code.footprint(shape, block, history.followed <= MOST_THOROUGH).into()
        };
        Some(history.footprints.entry((shape, block.into())).or_insert_with(follow).clone())
    }

    /// What a launch with this `block` of parameters touches.
    pub fn touches(
        &self,
        footprint: Option<&Footprint>,
        block: &[u8],
        stream: u64,
        memory: &Allocations,
    ) -> Touches {
        let mut touches = Touches::new();
        for touch in footprint.iter().flat_map(|footprint| &footprint.touches) {
            let rows = PitchedBytes {
                start: touch.start,
                width: touch.width,
                pitch: touch.pitch,
                count: touch.rows,
            };
            memory.touch(
                &mut touches,
                rows,
                if touch.writes { Access::Write } else { Access::Read },
            );
        }
        // A probe would take an atomic operation for a write, and so find races where there are none.
        let may_write_unseen = |code: &Program| {
            !code.has_atomics && footprint.is_some_and(|it| it.is_partial && !it.polls)
        };
        if self.code.as_ref().is_none_or(may_write_unseen) {
            self.add_pointers(&mut touches, block, stream, memory);
        }
        touches
    }

    /// Each aligned word of the parameters, with its index and the parameter that it is in.
    pub fn words<'a>(
        &'a self,
        block: &'a [u8],
    ) -> impl Iterator<Item = (usize, u64, Range<usize>)> {
        let whole = self.parameters.is_none().then_some(0..block.len());
        self.parameters.iter().flatten().cloned().chain(whole).flat_map(move |parameter| {
            (parameter.start.div_ceil(8)..parameter.end / 8).filter_map(move |word| {
                Some((
                    word,
                    u64::from_ne_bytes(*block.get(8 * word..)?.first_chunk()?),
                    parameter.clone(),
                ))
            })
        })
    }

    fn add_pointers(&self, touches: &mut Touches, block: &[u8], stream: u64, memory: &Allocations) {
        let (history, known, followed) = (&mut *lock(&self.history), memory.span(), touches.len());
        history.words.resize(history.words.len().max(block.len() / 8), Word::default());
        for (index, address, parameter) in self.words(block) {
            let word = &mut history.words[index];
            if !known.contains(&address) {
                word.has_been_number |= address != 0;
                continue;
            }
            let Some(allocation) = memory.find(address) else { continue };
            let place = match parameter.len() {
                _ if touches[..followed]
                    .iter()
                    .any(|touch| Arc::ptr_eq(&touch.allocation, allocation)) =>
                {
                    continue;
                }
                _ if self.code.is_some() => PointerPlace::Unfollowed,
                8 => PointerPlace::Plain,
                _ if word.has_been_number => continue,
                _ if is_padded_number(address) => PointerPlace::InStruct,
                size if size <= SMALL_PARAMETER || parameter.start == 8 * index => {
                    PointerPlace::Plain
                }
                _ => PointerPlace::InStruct,
            };
            if parameter.len() == 8 {
                let now =
                    (address, stream, self.hash_of_offsets(block, allocation.bytes.end - address));
                let (was, on, with) = std::mem::replace(&mut word.last, now);
                let is_base = was == address && on != stream && with != now.2;
                if is_base && !word.bases.contains(&address) && word.bases.len() < MOST_REMEMBERED {
                    word.bases.push(address);
                }
            }
            let (claim, evidence) = (
                allocation.claim(address..address + 1, Access::Read),
                Evidence::Pointer { word: index, place },
            );
            touches.push(memory.touch_of(allocation, claim, evidence));
        }
    }

    /// A hash of the plain integers among the parameters that are at most `size`.
    fn hash_of_offsets(&self, block: &[u8], size: u64) -> u64 {
        let numbers = self.parameters.iter().flatten().filter_map(|parameter| {
            match *block.get(parameter.clone())? {
                [a, b, c, d] => Some(u32::from_ne_bytes([a, b, c, d]).into()),
                ref bytes => Some(u64::from_ne_bytes(bytes.try_into().ok()?)),
            }
        });
        FxBuildHasher
            .hash_one(numbers.filter(|&number| number <= size).collect::<SmallVec<[u64; 16]>>())
    }

    /// Counts a launch on `stream`, and says whether to probe it.
    pub fn wants_probe(&self, stream: u64) -> bool {
        let history = &mut *lock(&self.history);
        history.launches += 1;
        if history.probes_by_stream.len() < MOST_REMEMBERED {
            history.probes_by_stream.entry(stream).or_insert(FIRST_PROBES);
        }
        let left = history.probes_by_stream.get_mut(&stream).filter(|left| **left > 0);
        left.map(|left| *left -= 1).is_some() || history.launches.is_power_of_two()
    }

    pub fn note_probe(&self, has_changed: bool) {
        *lock(&self.history).has_written.get_or_insert(false) |= has_changed;
    }

    /// Every kernel writes something. One that never does so at its pointers works at offsets from
    /// them, as the one for a grid's interior does, and may not read the first bytes either.
    ///
    /// It may also have written what was there already, as it does when a race feeds it zeros. So this
    /// is only said of plain parameters: frameworks pack their pointers, with the offsets added.
    pub fn works_at_offset(&self, touch: &Touch) -> bool {
        let Evidence::Pointer { word, .. } = touch.evidence else { return false };
        let is_plain = |parameters: &Vec<_>| parameters.contains(&(8 * word..8 * word + 8));
        self.parameters.as_ref().is_none_or(is_plain)
            && lock(&self.history).has_written == Some(false)
    }

    /// Notes that a launch has been seen to write through this word, and only through it.
    pub fn learn_write(&self, word: usize) {
        lock(&self.history).words[word].is_written = true;
    }

    /// What a launch does to the byte that `touch` points to, if it is fair to say that it touches it.
    pub fn direction(&self, touch: &Touch, has_changed: bool) -> Option<Access> {
        let Evidence::Pointer { word, place } = touch.evidence else {
            return Some(touch.claim.access);
        };
        let word = &lock(&self.history).words[word];
        match place {
            _ if word.bases.contains(&touch.span().start) => None,
            _ if has_changed => Some(Access::Write),
            PointerPlace::Unfollowed => None,
            PointerPlace::InStruct if word.has_been_number => None,
            _ => Some(if word.is_written { Access::Write } else { Access::Read }),
        }
    }
}
