//! Copies to and from arrays.
//!
//! A buffer counts an array's bytes row by row, and the driver copies only boxes. So a range that
//! starts or ends inside a row or a slice is cut into a few boxes.

use super::enqueue_copy::enqueue_box;
use super::submit::Submission;
use crate::base::error::{Error, ErrorKind, Result};
use crate::memory::place::{Endpoint, Extent};

type Emit<'a> = dyn FnMut([Endpoint; 2], Extent) -> Result<()> + 'a;

impl Endpoint {
    /// Fails if this is in an array, and a copy of `extent` would cut through texels.
    #[inline]
    pub(crate) fn check_texels(self, extent: Extent) -> Result<()> {
        let Some(array) = self.array() else { return Ok(()) };
        let texel = usize::from(array.texel_bytes);
        let sizes = [self.address as usize, extent.width, self.pitch, self.slice_pitch];
        if sizes.iter().all(|size| size.is_multiple_of(texel)) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "an array is copied in whole texels, and this one's have {texel} bytes"
        )))
    }
}

/// # Safety
/// As for [`enqueue_copy`](super::enqueue_copy::enqueue_copy).
pub(super) unsafe fn enqueue_array_copy(
    on: &Submission,
    target: Endpoint,
    source: Endpoint,
    extent: Extent,
) -> Result<()> {
    if [target, source].iter().any(|end| end.pooled && end.is_foreign_to(on.gpu.core)) {
        let detail = "an array cannot reach another GPU's stream-ordered pool; copy through a \
                      buffer on the array's own GPU";
        return Err(Error::new(ErrorKind::Unsupported, detail));
    }
    // SAFETY: the boxes tile what the caller vouches for.
    cut([target, source], extent, &mut |[to, from], part| unsafe {
        enqueue_box(on, to, from, part)
    })
}

/// Calls `emit` with boxes that together make the copy.
fn cut(ends: [Endpoint; 2], extent: Extent, emit: &mut Emit) -> Result<()> {
    let Extent { width, rows, slices } = extent;
    if ends.iter().all(|end| end.is_box(extent)) {
        return emit(ends, extent);
    }
    if slices > 1 {
        let slice = |index| ends.map(|end| end.slice(index));
        return (0..slices).try_for_each(|index| cut(slice(index), extent.one_slice(), emit));
    }
    if rows == 1 {
        return cut_along(0, ends, extent, emit);
    }
    let keeps_to_rows = |end: &Endpoint| {
        end.is_box(Extent::line(width))
            && end.array().is_none_or(|array| end.pitch == array.row_bytes as usize)
    };
    if ends.iter().all(keeps_to_rows) && ends.iter().all(|end| end.has_usable_pitch()) {
        return cut_along(1, ends, extent, emit);
    }
    (0..rows).try_for_each(|row| cut(ends.map(|end| end.at(row, 0)), Extent::line(width), emit))
}

/// Cuts a line where the arrays' rows end, for `axis` 0, or rows where their slices end, for 1. Whole
/// rows or slices that follow each other stay together, as a copy with one more dimension.
fn cut_along(axis: usize, ends: [Endpoint; 2], extent: Extent, emit: &mut Emit) -> Result<()> {
    let (total, mut done) = ([extent.width, extent.rows][axis], 0);
    while done < total {
        let here = ends.map(|end| if axis == 0 { end.at(0, done) } else { end.at(done, 0) });
        let arrays = here.iter().filter_map(|end| {
            let array = end.array()?;
            let length = [array.row_bytes, array.rows][axis] as usize;
            Some((length, length - array.corner(end.address)[axis]))
        });
        let count = arrays.clone().map(|(_, left)| left).fold(total - done, usize::min);
        let is_whole = arrays.clone().all(|(length, _)| length == count);
        let repeats = if is_whole { (total - done) / count } else { 1 };
        if axis == 0 {
            cut(here.map(|end| end.pitched(count)), Extent::flat(count, repeats), emit)?;
        } else {
            let spaced = here.map(|end| end.spaced([end.pitch, end.pitch * count]));
            emit(spaced, Extent { rows: count, slices: repeats, ..extent })?;
        }
        done += count * repeats;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::memory::place::{ArrayPlace, EndpointKind};

    fn end(extent: Extent) -> impl Strategy<Value = Endpoint> {
        let array = prop::option::weighted(0.7, (1..7u32, 1..4u32));
        (array, 0..30u64, 0..4usize, 0..5usize, any::<bool>()).prop_map(
            move |(array, address, gap, slice_gap, has_own_pitches)| {
                let array = array.map(|(row_bytes, rows)| ArrayPlace {
                    raw: 1,
                    row_bytes,
                    rows,
                    texel_bytes: 1,
                });
                let pitch = extent.width + gap;
                let pitches = match array.filter(|_| has_own_pitches) {
                    Some(own) => [own.row_bytes, own.row_bytes * own.rows].map(|n| n as usize),
                    None => [pitch, pitch * extent.rows + slice_gap],
                };
                let memory = array.map_or(EndpointKind::Device, EndpointKind::Array);
                Endpoint::on_host(memory, address, 0).spaced(pitches)
            },
        )
    }

    fn copies() -> impl Strategy<Value = ([Endpoint; 2], Extent)> {
        (prop_oneof![1..5usize, 1..60usize], 1..9usize, 1..4usize).prop_flat_map(|size| {
            let extent = Extent { width: size.0, rows: size.1, slices: size.2 };
            ([end(extent), end(extent)], Just(extent))
        })
    }

    /// The target's and the source's address of each byte.
    fn pairs(ends: [Endpoint; 2], extent: Extent) -> impl Iterator<Item = [u64; 2]> {
        let Extent { width, rows, .. } = extent;
        (0..extent.bytes()).map(move |byte| {
            ends.map(|end| end.slice(byte / width / rows).at(byte / width % rows, byte % width))
                .map(|end| end.address)
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(5000))]
        #[test]
        fn the_pieces_are_boxes_and_move_the_same_bytes((ends, extent) in copies()) {
            let mut moved = Vec::new();
            cut(ends, extent, &mut |ends, part| {
                assert!(ends.iter().all(|end| end.is_box(part)));
                moved.extend(pairs(ends, part));
                Ok(())
            })
            .unwrap();
            prop_assert_eq!(moved, pairs(ends, extent).collect::<Vec<_>>());
        }
    }

    #[test]
    fn any_range_of_an_array_takes_at_most_five_boxes() {
        let array = ArrayPlace { raw: 1, row_bytes: 100, rows: 50, texel_bytes: 1 };
        let ends = [EndpointKind::Array(array), EndpointKind::Device]
            .map(|memory| Endpoint::on_host(memory, 7, 0));
        let mut boxes = 0;
        let mut count = |_, _| {
            boxes += 1;
            Ok(())
        };
        cut(ends, Extent::line(1_000_000 - 300), &mut count).unwrap();
        assert_eq!(boxes, 5);
    }
}
