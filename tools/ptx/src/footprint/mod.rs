//! Works out from a kernel's PTX which bytes a launch of it touches, without running it.
//!
//! A pointer among a kernel's parameters does not say whether it is read or written, or at which
//! offset. The kernel's code does. So this follows a few threads of the launch through its integer
//! arithmetic, with the real parameters, and joins their addresses into rectangles.
//!
//! It errs on one side only. Whatever depends on the contents of memory, on a clock or on an indirect
//! call is left out, so a [`Footprint`] may lack bytes that the kernel touches. It then names the
//! pointers behind which those bytes lie, as far as the code shows them.

mod idle;
mod lower;
mod program;
mod roots;
mod thread;

use rustc_hash::FxHashMap;

pub use self::program::{Access, Arguments, Program, Root, TextureUse};
use self::program::{Action, Roots};
use self::thread::{LocatedAccess, Path, RootsByAccess, Visit};
use crate::Shape;

/// Beyond this many threads, an access that is found stands for its own bytes alone.
const MOST_THREADS: usize = 256;
const MOST_TOUCHES: usize = 32;
/// A run of threads is believed if this many, from all over it, do as its ends do.
const SPOT_CHECKS: u64 = 8;

/// Rows of bytes that a launch reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Touch {
    /// What is done to them.
    pub access: Access,
    /// The address of the first row.
    pub start: u64,
    /// The length of a row.
    pub width: u64,
    /// The distance from one row to the next.
    pub pitch: u64,
    /// The number of rows.
    pub rows: u64,
}

/// What a launch does through a pointer, at offsets that are not known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PointerUse {
    /// It makes such accesses. A read may depend on a condition.
    Known(Access),
    /// It has a write that may never run, as one to an error flag does.
    MaybeWritten,
    /// It passes the pointer on to somewhere that is not followed.
    Unknown,
}

/// What a launch is sure to do.
#[derive(Debug, Default)]
pub struct Footprint {
    /// The bytes, with the writes first.
    pub touches: Vec<Touch>,
    /// The pointers through which it may touch bytes that are not known.
    pub unlocated: Vec<(Root, PointerUse)>,
    /// Whether it reads through a pointer to decide whether to make an atomic update there, as in
    /// `if (x > *most) atomicMax(most, x)`. Such a read is meant to run beside other streams' updates.
    pub peeks: bool,
    /// Whether it may also touch other memory.
    pub is_partial: bool,
    /// Whether it waits for something in memory, and so may be ordered in a way that no call shows.
    pub polls: bool,
}

impl Program {
    /// What a launch in this shape does. Unless it `is_thorough`, only three threads are followed,
    /// which takes a tenth of the time.
    pub fn footprint(&self, shape: Shape, arguments: Arguments, is_thorough: bool) -> Footprint {
        let size = [0, 1].map(|axis| u64::from(shape.grid[axis]) * u64::from(shape.block[axis]));
        if size.contains(&0) || !self.touches_memory() {
            return Footprint::default();
        }
        let mut launch =
            Launch { program: self, shape, arguments, size, paths: Default::default() };
        let (mut footprint, mut seen) = (Footprint::default(), Vec::new());
        let mut located = RootsByAccess::default();
        // A stencil leaves out the threads at the edges, and a reduction all but the first.
        let seeds = [[0, 0], size.map(|side| side / 2), size.map(|side| side - 1)];
        let paths = seeds.map(|seed| thread::follow(self, shape, arguments, seed));
        footprint.is_partial = paths.iter().any(|path| path.is_partial);
        footprint.polls = paths.iter().any(|path| path.polls);
        // If one thread waits for a flag, the others may wait for that thread at a barrier.
        for (seed, path) in seeds.into_iter().zip(&paths).filter(|it| it.1.polls == footprint.polls)
        {
            for &LocatedAccess { visit, address, size, .. } in &path.accesses {
                let Action::Access(made) = &self.instructions[visit.0].action else { continue };
                located[made.access as usize] |= made.roots;
                let is_known =
                    |&(known, touch): &(Visit, Touch)| known == visit && touch.spans(address);
                if !seen.iter().any(is_known) {
                    let access = made.access;
                    let one = Touch { access, start: address, width: size, pitch: size, rows: 1 };
                    seen.push((
                        visit,
                        if is_thorough { launch.widen(visit, seed, one) } else { one },
                    ));
                }
            }
        }
        footprint.touches = joined(seen.into_iter().map(|(_, touch)| touch).collect());
        footprint.touches.truncate(MOST_TOUCHES);
        if footprint.is_partial && !footprint.polls {
            self.add_unlocated(&mut footprint, &paths, located);
        }
        footprint
    }

    /// A use of a root is left out where some of its bytes are known, as the kernel may work at an
    /// offset from the root.
    fn add_unlocated(&self, footprint: &mut Footprint, paths: &[Path], located: RootsByAccess) {
        let any = |roots: &dyn Fn(&Path) -> Roots| paths.iter().fold(0, |all, it| all | roots(it));
        let [writes, atomic_writes, reads] =
            Access::ALL.map(|it| any(&|path| path.unlocated[it as usize]));
        let [maybe_writes, maybe_atomic_writes, maybe_reads] =
            Access::ALL.map(|it| any(&|path| path.conditional[it as usize]));
        let [located_writes, located_atomic_writes, located_reads] = located;
        footprint.peeks = (located_reads | reads | maybe_reads) & maybe_atomic_writes != 0;

        let is_written = located_writes | located_atomic_writes | writes | atomic_writes;
        let is_located = located_writes | located_atomic_writes | located_reads;
        let maybe_written = maybe_writes | maybe_atomic_writes | any(&|path| path.maybe_written);
        for (roots, used) in [
            (writes & !located_writes, PointerUse::Known(Access::Write)),
            (atomic_writes & !located_atomic_writes, PointerUse::Known(Access::AtomicWrite)),
            ((reads | maybe_reads) & !is_located & !atomic_writes, PointerUse::Known(Access::Read)),
            (maybe_written & !is_written, PointerUse::MaybeWritten),
        ] {
            footprint.unlocated.extend(self.each_root(roots).map(|root| (root, used)));
        }
        let escaped = self.escaped_roots(is_located).into_iter();
        footprint.unlocated.extend(escaped.map(|root| (root, PointerUse::Unknown)));
    }
}

impl Touch {
    /// The address after the last byte.
    pub fn end(self) -> u64 {
        self.start.wrapping_add((self.rows - 1).wrapping_mul(self.pitch)).wrapping_add(self.width)
    }

    fn spans(self, address: u64) -> bool {
        (self.start..self.end()).contains(&address)
    }
}

/// A visit, and how many bytes it touches. In a `cp.async`, that may differ between threads.
type SizedVisit = (Visit, u64);

struct Launch<'a> {
    program: &'a Program,
    shape: Shape,
    arguments: Arguments<'a>,
    /// The number of threads in x and in y.
    size: [u64; 2],
    paths: FxHashMap<[u64; 2], Path>,
}

impl Launch<'_> {
    /// Grows what the thread `seed` touches at `visit` by what its neighbours touch there.
    fn widen(&mut self, visit: Visit, seed: [u64; 2], one: Touch) -> Touch {
        let visit = (visit, one.width);
        let [(left, columns, step), (above, rows, pitch)] =
            [0, 1].map(|axis| self.run(visit, seed, axis).unwrap_or((0, 1, 0)));
        let start = one.start.wrapping_sub(left.wrapping_mul(step));
        if columns > 1 && step != one.width {
            // Each thread has a part of a structure or of a row, with gaps between them.
            return if step > one.width {
                Touch { start, pitch: step, rows: columns, ..one }
            } else {
                one
            };
        }
        let row = Touch { start, width: columns * one.width, pitch: columns * one.width, ..one };
        let start = start.wrapping_sub(above.wrapping_mul(pitch));
        let all = Touch { start, pitch, rows, ..row };
        // The far corners of a triangle are not touched.
        let [x, y] = [seed[0] - left, seed[1] - above];
        let is_whole = rows > 1
            && pitch >= row.width
            && [[0, 0], [columns - 1, 0], [0, rows - 1], [columns - 1, rows - 1]].iter().all(
                |&[i, j]| {
                    let expected =
                        start.wrapping_add(j.wrapping_mul(pitch)).wrapping_add(i * one.width);
                    self.access(visit, [x + i, y + j])
                        .is_some_and(|(address, _)| address == expected)
                },
            );
        match is_whole {
            true if pitch == row.width => {
                Touch { start, width: rows * pitch, pitch: rows * pitch, ..row }
            }
            true => all,
            false => row,
        }
    }

    /// The run of threads through `seed`, along `axis`, whose addresses rise in equal steps: how many
    /// come before the seed, how many there are, and the step.
    ///
    /// Most of its threads are not followed. One of those could skip the access only by a comparison
    /// that comes out otherwise. So the margin of each must change in equal steps too, and keep its
    /// sign. That of a remainder, as in a test for the edge of a row, fails this beyond one period.
    fn run(&mut self, visit: SizedVisit, seed: [u64; 2], axis: usize) -> Option<(u64, u64, u64)> {
        let (origin, last) = (seed[axis], self.size[axis] - 1);
        let mut numbers_of = |index| {
            let mut thread = seed;
            thread[axis] = index;
            let (address, margins) = self.access(visit, thread)?;
            Some([&[address.into()], margins].concat())
        };
        let own = numbers_of(origin)?;
        let slopes: Vec<i128> = [1, -1].into_iter().find_map(|way| {
            let next = numbers_of(origin.checked_add_signed(way).filter(|&next| next <= last)?)?;
            Some(next.iter().zip(&own).map(|(next, own)| (next - own) * i128::from(way)).collect())
        })?;
        let step = u32::try_from(slopes[0]).ok().filter(|&step| step > 0)?.into();
        let mut is_in_run = |index: u64| {
            let distance = i128::from(index) - i128::from(origin);
            let expected = own.iter().zip(&slopes).map(|(own, slope)| {
                Some(own + slope * distance).filter(|there| there.signum() == own.signum())
            });
            numbers_of(index).is_some_and(|found| found.into_iter().map(Some).eq(expected))
        };
        let before = furthest(origin, |distance| is_in_run(origin - distance));
        let count = before + 1 + furthest(last - origin, |distance| is_in_run(origin + distance));
        // Multiples of the golden ratio fall into step with no period that a kernel could have.
        let spot = |n: u64| {
            ((u128::from(n.wrapping_mul(0x9e37_79b9_7f4a_7c15)) * u128::from(count)) >> 64) as u64
        };
        let is_whole = (1..=SPOT_CHECKS).all(|n| is_in_run(origin - before + spot(n)));
        is_whole.then_some((before, count, step))
    }

    /// The thread's address at `visit`, and the margins of its comparisons until then.
    fn access(&mut self, visit: SizedVisit, thread: [u64; 2]) -> Option<(u64, &[i128])> {
        if self.paths.len() < MOST_THREADS {
            let follow = || thread::follow(self.program, self.shape, self.arguments, thread);
            self.paths.entry(thread).or_insert_with(follow);
        }
        let path = self.paths.get(&thread)?;
        let found = path.accesses.iter().find(|access| (access.visit, access.size) == visit)?;
        Some((found.address, &path.margins[..found.comparisons]))
    }
}

/// The largest distance up to `most` that `holds`, if it holds up to some distance and not beyond.
fn furthest(most: u64, mut holds: impl FnMut(u64) -> bool) -> u64 {
    let (mut good, mut bad) = if holds(most) { (most, most + 1) } else { (0, most) };
    while bad - good > 1 {
        let middle = good.midpoint(bad);
        *(if holds(middle) { &mut good } else { &mut bad }) = middle;
    }
    good
}

/// Makes one of lines that touch or overlap.
///
/// A load of bytes that the kernel also updates atomically is left out. It is meant to run beside
/// other streams' updates.
fn joined(mut touches: Vec<Touch>) -> Vec<Touch> {
    let atomic =
        Vec::from_iter(touches.iter().copied().filter(|it| it.access == Access::AtomicWrite));
    touches.retain(|it| it.access != Access::Read || !atomic.iter().any(|own| own.spans(it.start)));
    touches.sort_unstable();
    touches.dedup_by(|next, kept| {
        let are_lines = (kept.rows, next.rows) == (1, 1) && kept.access == next.access;
        if are_lines && next.start <= kept.end() {
            kept.width = kept.end().max(next.end()).wrapping_sub(kept.start);
            kept.pitch = kept.width;
        }
        are_lines && next.start <= kept.end() || next == kept
    });
    touches
}
