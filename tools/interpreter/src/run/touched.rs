//! Records which bytes of global memory each operation touches.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::device::Access;

/// The bytes are kept as one bit each, in pieces for this many.
const PIECE: u64 = 512;

/// Bytes that one operation has touched, in any of the launch's threads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Touch {
    /// The operation, which [`Program::site`](crate::Program::site) finds in the source.
    pub operation: usize,
    /// What it did to them.
    pub access: Access,
    /// Their addresses.
    pub bytes: Range<u64>,
}

#[derive(Default)]
pub struct Touched(FxHashMap<(usize, Access, u64), [u64; PIECE as usize / 64]>);

impl Touched {
    pub fn add(&mut self, operation: usize, access: Access, mut bytes: Range<u64>) {
        while !bytes.is_empty() {
            let count = (bytes.end - bytes.start).min(64 - bytes.start % 64);
            let piece = self.0.entry((operation, access, bytes.start / PIECE)).or_default();
            piece[(bytes.start % PIECE / 64) as usize] |=
                u64::MAX >> (64 - count) << (bytes.start % 64);
            bytes.start += count;
        }
    }

    /// Gives each longest run of bytes, by operation and then by address.
    pub fn for_each(&self, mut visit: impl FnMut(Touch)) {
        let mut pieces = Vec::from_iter(&self.0);
        pieces.sort_unstable_by_key(|piece| piece.0);
        let mut open: Option<Touch> = None;
        for (&(operation, access, piece), words) in pieces {
            for (index, mut word) in (0..).zip(*words) {
                while word != 0 {
                    let first = word.trailing_zeros();
                    let start = piece * PIECE + index * 64 + u64::from(first);
                    let end = start + u64::from((word >> first).trailing_ones());
                    word &= word.wrapping_add(1 << first);
                    match &mut open {
                        Some(run)
                            if (run.operation, run.access, run.bytes.end)
                                == (operation, access, start) =>
                        {
                            run.bytes.end = end
                        }
                        _ => open
                            .replace(Touch { operation, access, bytes: start..end })
                            .into_iter()
                            .for_each(&mut visit),
                    }
                }
            }
        }
        open.into_iter().for_each(visit);
    }
}
