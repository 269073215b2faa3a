//! The bytes that a batch declares: sorted, checked for overlap, and joined where they touch.

use std::ops::Range;
use std::sync::Arc;

use curail_order::{Access, Pattern};

use crate::base::error::{Error, Result};
use crate::objects::usage::Use;

/// More ranges of one buffer than this are quicker to declare as one pattern.
const FEW_RANGES: usize = 256;

/// An address, and the index of its use.
type SortKey = (u64, usize);

/// The same bytes as `count` uses, by address, as the tracker is quickest with them. Their patterns are
/// kept in `patterns`. Fails if a use that writes overlaps another.
pub(super) fn declare<'a>(
    count: usize,
    nth: impl Fn(usize) -> Use<'a>,
    patterns: &'a mut Vec<(usize, Arc<Pattern>)>,
) -> Result<Vec<Use<'a>>> {
    let keys: Vec<SortKey> = (0..count).map(|index| (nth(index).address(), index)).collect();
    let (mut uses, mut ranges) = (Vec::new(), Vec::<Range<usize>>::with_capacity(count));
    let mut add = |model: Use<'a>, ranges: &mut Vec<Range<usize>>| {
        let over = |range: Range<usize>| Use { offset: range.start, size: range.len(), ..model };
        if ranges.len() > FEW_RANGES {
            patterns.push((uses.len(), Arc::new(Pattern::Ranges(ranges[..].into()))));
            uses.push(over(ranges[0].start..ranges[ranges.len() - 1].end));
            ranges.clear();
        }
        uses.extend(ranges.drain(..).map(over));
    };
    let (mut touched_to, mut written_to, mut model) = (0, 0, None::<Use>);
    for (start, index) in sorted(&keys) {
        let declared = nth(index);
        let (writes, end) = (declared.access == Access::Write, start + declared.size as u64);
        if declared.size == 0 {
            continue;
        } else if start < if writes { touched_to } else { written_to } {
            return Err(overlap_at(declared));
        }
        touched_to = touched_to.max(end);
        written_to = if writes { end } else { written_to };

        let first = model.get_or_insert(declared);
        if first.access != declared.access || !Arc::ptr_eq(first.allocation, declared.allocation) {
            add(std::mem::replace(first, declared), &mut ranges);
        }
        match ranges.last_mut() {
            Some(last) if declared.offset <= last.end => {
                last.end = last.end.max(declared.range().end)
            }
            _ => ranges.push(declared.range()),
        }
    }
    model.into_iter().for_each(|model| add(model, &mut ranges));
    for (index, pattern) in &*patterns {
        uses[*index].pattern = Some(pattern);
    }
    Ok(uses)
}

#[cold]
fn overlap_at(declared: Use) -> Error {
    let at = declared.offset;
    declared.blame(Error::invalid(format!(
        "a target overlaps another item at byte {at}; split the batch"
    )))
}

/// Spreads the keys over as many buckets before it sorts them. Items tend to be spread over one buffer, and then
/// little is left to sort.
fn sorted(keys: &[SortKey]) -> Vec<SortKey> {
    let (lowest, highest) =
        keys.iter().fold((u64::MAX, 0), |(low, high), key| (low.min(key.0), high.max(key.0)));
    let buckets = keys.len().next_power_of_two().max(2);
    let span_bits = u64::BITS - highest.saturating_sub(lowest).leading_zeros();
    let shift = span_bits.saturating_sub(buckets.ilog2());
    let bucket = |key: &SortKey| ((key.0 - lowest) >> shift) as usize;

    // Each bucket's end, which moves down to its start.
    let mut bounds = vec![0; buckets + 1];
    keys.iter().for_each(|key| bounds[bucket(key)] += 1);
    let mut total = 0;
    for bound in &mut bounds {
        total += *bound;
        *bound = total;
    }
    let mut spread = vec![(0, 0); keys.len()];
    for key in keys {
        let bound = &mut bounds[bucket(key)];
        *bound -= 1;
        spread[*bound] = *key;
    }
    for crowded in bounds.windows(2).filter(|pair| pair[1] - pair[0] > 1) {
        spread[crowded[0]..crowded[1]].sort_unstable_by_key(|key| key.0);
    }
    spread
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn keys_of_any_spread_come_out_sorted(
            addresses in prop::collection::vec(prop_oneof![0..9u64, 0..1u64 << 20, any::<u64>()], 0..200),
        ) {
            let mut keys: Vec<SortKey> = addresses.into_iter().zip(0..).collect();
            let mut spread = sorted(&keys);
            prop_assert!(spread.is_sorted_by_key(|key| key.0));
            keys.sort_unstable();
            spread.sort_unstable();
            prop_assert_eq!(spread, keys);
        }
    }
}
