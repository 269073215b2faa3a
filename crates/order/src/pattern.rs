//! Sets of bytes with gaps, and whether two of them meet.
//!
//! A pattern stands for any number of rows or ranges in one claim, so that neither the tracker's
//! memory nor its time under the lock grows with that number.

use std::ops::Range;

/// Which bytes of a span are touched. The span starts and ends with touched bytes.
#[derive(Debug, PartialEq, Eq)]
pub enum Pattern {
    /// `width` bytes at the span's start, and again after every `pitch`.
    Rows {
        /// The length of a row.
        width: usize,
        /// The distance from one row to the next.
        pitch: usize,
    },
    /// These, which are sorted, disjoint and not empty. They count from the resource's start.
    Ranges(Box<[Range<usize>]>),
}

/// All of a span, or the part of it that a pattern picks.
#[derive(Clone, Copy)]
pub struct ByteSet<'a> {
    /// The span's first byte.
    pub start: usize,
    /// The byte after its last.
    pub end: usize,
    /// Which of its bytes are in the set, unless all are.
    pub pattern: Option<&'a Pattern>,
}

impl ByteSet<'_> {
    /// Whether the two sets share a byte.
    pub fn overlaps(self, other: ByteSet) -> bool {
        let shared = self.start.max(other.start)..self.end.min(other.end);
        match (self.pattern, other.pattern) {
            _ if shared.is_empty() => false,
            (None, _) => other.touches(shared),
            (_, None) => self.touches(shared),
            (Some(Pattern::Ranges(ours)), Some(Pattern::Ranges(theirs))) => {
                ranges_meet(within(ours, &shared), within(theirs, &shared))
            }
            (Some(Pattern::Ranges(ranges)), _) => {
                within(ranges, &shared).iter().any(|range| other.touches(range.clone()))
            }
            (_, Some(Pattern::Ranges(_))) => other.overlaps(self),
            (
                Some(&Pattern::Rows { width, pitch }),
                Some(&Pattern::Rows { width: w, pitch: p }),
            ) => {
                // Only our rows that reach into the shared span can meet one of theirs.
                let first = (shared.start - self.start + pitch - width) / pitch;
                let count = (shared.end - self.start).div_ceil(pitch).saturating_sub(first);
                // A row meets one if its last byte is less than both widths past that one's start.
                let last_byte = self.start + first * pitch + width - 1;
                count > 0 && comes_below(last_byte - other.start, pitch, count, p, width + w - 1)
            }
        }
    }

    /// Whether any of the bytes is in `range`.
    pub(crate) fn touches(self, range: Range<usize>) -> bool {
        let range = range.start.max(self.start)..range.end.min(self.end);
        match self.pattern {
            _ if range.is_empty() => false,
            None => true,
            Some(&Pattern::Rows { width, pitch }) => {
                let column = (range.start - self.start) % pitch;
                column < width || pitch - column < range.len()
            }
            Some(Pattern::Ranges(ranges)) => !within(ranges, &range).is_empty(),
        }
    }
}

/// The ranges that have a byte in `span`.
fn within<'a>(ranges: &'a [Range<usize>], span: &Range<usize>) -> &'a [Range<usize>] {
    let rest = &ranges[ranges.partition_point(|range| range.end <= span.start)..];
    &rest[..rest.partition_point(|range| range.start < span.end)]
}

fn ranges_meet(mut ours: &[Range<usize>], mut theirs: &[Range<usize>]) -> bool {
    while let ([a, our_rest @ ..], [b, their_rest @ ..]) = (ours, theirs) {
        if a.end <= b.start {
            ours = our_rest;
        } else if b.end <= a.start {
            theirs = their_rest;
        } else {
            return true;
        }
    }
    false
}

/// Whether `(first + i * step) % modulus < limit` for any `i` below `count`.
///
/// Adding `modulus - limit` carries a term into the next multiple of `modulus` unless its remainder
/// is below the limit. So it is enough to count the carries, which two sums of quotients do.
fn comes_below(first: usize, step: usize, count: usize, modulus: usize, limit: usize) -> bool {
    if limit >= modulus {
        return true;
    }
    let [first, step, count, modulus, limit] =
        [first % modulus, step % modulus, count, modulus, limit].map(|number| number as u128);
    let quotients = |first| sum_of_quotients(first, step, count, modulus);
    quotients(first + modulus - limit) - quotients(first) < count
}

/// The sum of `(first + i * step) / modulus` over every `i` below `count`.
///
/// It counts the lattice points under a line. Swapping the axes gives the same problem with the
/// step and the modulus swapped, so it ends as soon as Euclid's algorithm does.
fn sum_of_quotients(first: u128, step: u128, count: u128, modulus: u128) -> u128 {
    if count == 0 {
        return 0;
    }
    let whole = count * (count - 1) / 2 * (step / modulus) + count * (first / modulus);
    let (step, top) = (step % modulus, first % modulus + count * (step % modulus));
    whole + sum_of_quotients(top % modulus, modulus, top / modulus, step)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// A span, its pattern, and each of its bytes.
    type Sample = (Range<usize>, Option<Pattern>, Vec<usize>);

    fn sample() -> impl Strategy<Value = Sample> {
        let span = (0..200usize, 0..30usize)
            .prop_map(|(start, len)| (start..start + len, None, (start..start + len).collect()));
        let rows = (0..100usize, 1..5usize, 0..25usize, 1..12usize).prop_map(
            |(start, width, gap, rows)| {
                let pitch = width + gap;
                let bytes = (0..rows).flat_map(|row| (start + row * pitch..).take(width));
                let span = start..start + (rows - 1) * pitch + width;
                (span, Some(Pattern::Rows { width, pitch }), bytes.collect())
            },
        );
        let ranges = prop::collection::vec((1..40usize, 1..4usize), 1..8).prop_map(|steps| {
            let mut end = 0;
            let next = |(gap, len)| {
                end += gap + len;
                end - len..end
            };
            let ranges: Vec<Range<usize>> = steps.into_iter().map(next).collect();
            let span = ranges[0].start..ranges[ranges.len() - 1].end;
            let bytes = ranges.iter().cloned().flatten().collect();
            (span, Some(Pattern::Ranges(ranges.into())), bytes)
        });
        prop_oneof![1 => span, 3 => rows, 1 => ranges]
    }

    fn bytes((span, pattern, _): &Sample) -> ByteSet<'_> {
        ByteSet { start: span.start, end: span.end, pattern: pattern.as_ref() }
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(20_000))]
        #[test]
        fn two_patterns_overlap_exactly_when_they_share_a_byte(a in sample(), b in sample()) {
            let share = a.2.iter().any(|byte| b.2.contains(byte));
            prop_assert_eq!(bytes(&a).overlaps(bytes(&b)), share);
        }
    }

    #[test]
    fn a_trillion_rows_are_compared_at_once() {
        let rows = |start, pitch| (start, Pattern::Rows { width: 1, pitch }, pitch << 40);
        let overlap = |(a, ours, a_len), (b, theirs, b_len)| {
            let bytes =
                |start, len: usize, pattern| ByteSet { start, end: start + len + 1, pattern };
            bytes(a, a_len, Some(&ours)).overlaps(bytes(b, b_len, Some(&theirs)))
        };
        assert!(!overlap(rows(0, 6), rows(1, 4)));
        assert!(overlap(rows(0, 1_000_003), rows(1, 1_000_033)));
    }
}
