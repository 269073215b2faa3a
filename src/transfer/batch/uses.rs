//! The bytes that a batch declares: sorted, checked for overlap, and joined where they touch.

use curail_order::Access;

use crate::base::error::{Error, Result};
use crate::objects::usage::Use;

/// An address, and the index of its use.
type SortKey = (u64, usize);

/// The uses that are not empty, by address, as the tracker is quickest with them.
pub(super) fn in_order<'a>(count: usize, nth: impl Fn(usize) -> Use<'a>) -> Vec<Use<'a>> {
    let keys: Vec<SortKey> = (0..count).map(|index| (nth(index).address(), index)).collect();
    let mut uses: Vec<Use> = sorted(&keys).iter().map(|&(_, index)| nth(index)).collect();
    uses.retain(|declared| declared.size > 0);
    uses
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

/// Makes one use of neighbours that touch.
pub(super) fn joined(mut uses: Vec<Use>) -> Vec<Use> {
    uses.dedup_by(|next, kept| kept.absorb(next));
    uses
}

/// The same, unless a use that writes overlaps another.
pub(super) fn disjoint(sorted: Vec<Use>) -> Result<Vec<Use>> {
    let (mut touched_to, mut written_to) = (0, 0);
    for declared in &sorted {
        let writes = declared.access == Access::Write;
        let (start, end) = (declared.address(), declared.address() + declared.size as u64);
        if start < if writes { touched_to } else { written_to } {
            let detail = format!(
                "a target overlaps another item at byte {}; split the batch",
                declared.offset
            );
            return Err(declared.blame(Error::invalid(detail)));
        }
        touched_to = touched_to.max(end);
        written_to = if writes { end } else { written_to };
    }
    Ok(joined(sorted))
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
