//! A kernel, and what a launch of it touches: by its code if that is at hand, or else by its pointers.

use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use curail_order::Access;
use curail_protocol::Counter;
use curail_ptx::Shape;
use curail_ptx::cubin::MachineCode;
use curail_ptx::footprint::{self, Arguments, Footprint, PointerUse, Program, Root};
use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

use super::memory::{Allocations, Evidence, PitchedBytes, PointerPlace, Touch, Touches};
use super::textures::Textures;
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
    /// It is read only if the kernel has been patched.
    pub machine_code: Option<MachineCode>,
    history: Mutex<LaunchHistory>,
}

/// A launch's shape, its parameters, and the addresses of its variables.
type LaunchKey = (Shape, Box<[u8]>, Box<[Option<u64>]>);

/// What a kernel's launches have shown.
#[derive(Default)]
struct LaunchHistory {
    /// One for each word of the parameters.
    words: Vec<Word>,
    launches: u64,
    probes_by_stream: FxHashMap<u64, u8>,
    footprints: FxHashMap<LaunchKey, Arc<Footprint>>,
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
    pub fn new(
        name: String,
        parameters: Option<Vec<Range<usize>>>,
        code: Option<Program>,
        machine_code: Option<MachineCode>,
    ) -> Self {
        let parameters = parameters.or_else(|| Some(code.as_ref()?.parameters.clone()));
        // Code whose parameters are not the driver's is not the code that runs.
        let code = code.filter(|code| Some(&code.parameters) == parameters.as_ref());
        Self { name, parameters, code, machine_code, history: Mutex::default() }
    }

    /// How a launch of it counts in the report, unless the launch is recorded.
    pub fn counter(&self) -> Counter {
        match (&self.code, &self.parameters) {
            (Some(_), _) => Counter::LaunchesByCode,
            (None, Some(_)) => Counter::LaunchesByPointers,
            (None, None) => Counter::LaunchesUnseen,
        }
    }

    /// What its code says of a launch.
    pub fn footprint(&self, shape: Shape, arguments: Arguments) -> Option<Arc<Footprint>> {
        let (code, history) = (self.code.as_ref()?, &mut *lock(&self.history));
        if history.footprints.len() > MOST_REMEMBERED {
            history.footprints.clear();
        }
        let follow = || {
            history.followed += 1;
            code.footprint(shape, arguments, history.followed <= MOST_THOROUGH).into()
        };
        let key = (shape, arguments.parameters.into(), arguments.variables.into());
        Some(history.footprints.entry(key).or_insert_with(follow).clone())
    }

    /// What a launch with these arguments touches, as far as can be told before it runs.
    pub fn touches(
        &self,
        footprint: Option<&Footprint>,
        arguments: Arguments,
        stream: u64,
        memory: &Allocations,
    ) -> Touches {
        let (mut touches, block) = (Touches::new(), arguments.parameters);
        let Some(footprint) = footprint else {
            let words = self.words(block).map(|word| (word, PointerUse::Unknown));
            self.add_pointers(&mut touches, words, block, stream, memory);
            return touches;
        };
        for &footprint::Touch { access, start, width, pitch, rows: count } in &footprint.touches {
            let (first, (access, is_atomic)) = (touches.len(), access_of(access));
            memory.touch(&mut touches, PitchedBytes { start, width, pitch, count }, access);
            touches[first..].iter_mut().for_each(|touch| touch.is_atomic = is_atomic);
        }
        if footprint.unlocated.is_empty() {
            return touches;
        }
        let (words, mut pointers) = (Vec::from_iter(self.words(block)), Vec::new());
        for &(root, used) in &footprint.unlocated {
            match (root, used) {
                (Root::Word(index), _) => {
                    let found = words.binary_search_by_key(&index, |word| word.0);
                    pointers.extend(found.map(|at| (words[at].clone(), used)));
                }
                (Root::Variable(index), PointerUse::Known(access)) => {
                    let address = arguments.variables.get(index).copied().flatten();
                    let evidence = Evidence::Unlocated { word: None };
                    touches.extend(address.and_then(|at| first_byte(at, access, evidence, memory)));
                }
                (Root::Variable(_), _) => {}
            }
        }
        self.add_pointers(&mut touches, pointers.into_iter(), block, stream, memory);
        touches
    }

    /// The memory behind the texture and surface objects among a launch's parameters.
    pub fn texture_touches(
        &self,
        block: &[u8],
        textures: &Textures,
        memory: &Allocations,
    ) -> Touches {
        let mut touches = Touches::new();
        if textures.objects.is_empty() {
            return touches;
        }
        let mut add = |key, writes| {
            let access = if writes { Access::Write } else { Access::Read };
            let evidence = Evidence::Texture { is_handle_known: self.code.is_some() };
            let found = textures.touch_object(key, access, memory).into_iter();
            touches.extend(found.map(|touch| Touch { evidence, ..touch }));
        };
        for (index, handle, _) in self.words(block) {
            match &self.code {
                Some(code) => (code.textures.iter().filter(|used| used.word == index))
                    .for_each(|used| add((handle, used.is_surface), used.writes)),
                None => [false, true]
                    .into_iter()
                    .for_each(|is_surface| add((handle, is_surface), is_surface)),
            }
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

    /// Adds the first byte behind each of `words` that is a pointer.
    fn add_pointers(
        &self,
        touches: &mut Touches,
        words: impl Iterator<Item = ((usize, u64, Range<usize>), PointerUse)>,
        block: &[u8],
        stream: u64,
        memory: &Allocations,
    ) {
        let (history, known) = (&mut *lock(&self.history), memory.span());
        history.words.resize(history.words.len().max(block.len() / 8), Word::default());
        for ((index, address, parameter), used) in words {
            let word = &mut history.words[index];
            if !known.contains(&address) {
                word.has_been_number |= address != 0;
                continue;
            }
            let pointer = |place| Evidence::Pointer { word: index, place };
            let evidence = match parameter.len() {
                _ if matches!(used, PointerUse::Known(_)) => {
                    Evidence::Unlocated { word: Some(index) }
                }
                _ if used == PointerUse::MaybeWritten => pointer(PointerPlace::MaybeWritten),
                8 => pointer(PointerPlace::Plain),
                _ if word.has_been_number => continue,
                _ if is_padded_number(address) => pointer(PointerPlace::InStruct),
                size if size <= SMALL_PARAMETER || parameter.start == 8 * index => {
                    pointer(PointerPlace::Plain)
                }
                _ => pointer(PointerPlace::InStruct),
            };
            let access =
                if let PointerUse::Known(access) = used { access } else { footprint::Access::Read };
            let Some(touch) = first_byte(address, access, evidence, memory) else { continue };
            if parameter.len() == 8 {
                let now = (
                    address,
                    stream,
                    self.hash_of_offsets(block, touch.allocation.bytes.end - address),
                );
                let (was, on, with) = std::mem::replace(&mut word.last, now);
                let is_base = was == address && on != stream && with != now.2;
                if is_base && !word.bases.contains(&address) && word.bases.len() < MOST_REMEMBERED {
                    word.bases.push(address);
                }
            }
            touches.push(touch);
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
        let (word, place) = match touch.evidence {
            Evidence::Pointer { word, place } => (word, Some(place)),
            Evidence::Unlocated { word: Some(word) } => (word, None),
            _ => return Some(touch.claim.access),
        };
        let word = &lock(&self.history).words[word];
        match place {
            _ if word.bases.contains(&touch.span().start) => None,
            None => Some(touch.claim.access),
            _ if has_changed => Some(Access::Write),
            Some(PointerPlace::MaybeWritten) => None,
            Some(PointerPlace::InStruct) if word.has_been_number => None,
            _ => Some(if word.is_written { Access::Write } else { Access::Read }),
        }
    }
}

/// What the race check takes an access for, and whether it is atomic.
fn access_of(access: footprint::Access) -> (Access, bool) {
    match access {
        footprint::Access::Read => (Access::Read, false),
        footprint::Access::Write => (Access::Write, false),
        footprint::Access::AtomicWrite => (Access::Write, true),
    }
}

/// The one byte at `address`. Its whole allocation would be too much, as frameworks keep many tensors in one.
fn first_byte(
    address: u64,
    access: footprint::Access,
    evidence: Evidence,
    memory: &Allocations,
) -> Option<Touch> {
    let (allocation, (access, is_atomic)) = (memory.find(address)?, access_of(access));
    let claim = allocation.claim(address..address + 1, access);
    Some(Touch { is_atomic, ..memory.touch_of(allocation, claim, evidence) })
}
