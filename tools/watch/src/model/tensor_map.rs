//! Finds the tensor maps among a kernel's parameters.
//!
//! The Sanitizer API does not report a store through a tensor map, so the map itself has to show what may
//! be written. cuBLAS and cuDNN build their maps without any call of the driver. The layout here was found
//! by comparing what `cuTensorMapEncodeTiled` returns with its arguments.

use bytemuck::{Pod, Zeroable};
use curail_order::Access;

use super::memory::{Allocations, Evidence, PitchedBytes, Touch, Touches};

/// A map begins at a multiple of this among the parameters.
const ALIGNMENT: usize = 16;
/// By the code of the elements' type.
const ELEMENT_SIZES: [u64; 11] = [1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2];

/// The part of a map that has a meaning. `device/patch.cu` reads the same fields.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct TensorMap {
    address: u64,
    /// Bit 0 is set for `im2col`. Bits 4 to 6 have the rank less one, bits 7 to 10 the elements' type, and
    /// bits 11 and 12 the interleaving.
    format: u32,
    /// In units of 16 bytes, from the second dimension on.
    strides: [u32; 4],
    /// Four more bits of each stride.
    strides_high: u32,
    last_indices: [u32; 5],
    /// Three bits for each dimension's step less one. The top byte is the last index of a row in the box.
    steps: u32,
    rest_of_box: [u32; 2],
}

impl TensorMap {
    /// The tensor's bytes, if this is a map at all. Gaps in more than one dimension count as part of it.
    fn bytes(&self) -> Option<PitchedBytes> {
        let rank = (self.format >> 4 & 7) as usize + 1;
        let element = *ELEMENT_SIZES.get((self.format >> 7 & 15) as usize)?;
        let (used, unused) = self.last_indices.split_at_checked(rank)?;
        let box_row = element * u64::from((self.steps >> 24) + 1);
        let is_map = (self.address | box_row).is_multiple_of(16)
            && self.format >> 22 == 0
            && unused.iter().all(|&last| last == 0);
        is_map.then_some(())?;

        let stride = |at: usize| {
            16 * (u64::from(self.strides_high >> (4 * at) & 15) << 32 | u64::from(self.strides[at]))
        };
        let mut dimensions =
            Vec::from_iter((1..rank).map(|at| (stride(at - 1), u64::from(used[at]))));
        dimensions.retain(|&(_, last)| last > 0);
        dimensions.sort_unstable();
        let mut rows =
            PitchedBytes::line(self.address, (element * (u64::from(used[0]) + 1)) as usize);
        for (pitch, last) in dimensions {
            let width = rows.span().end - rows.start;
            rows = match pitch > width {
                true => PitchedBytes { width, pitch, count: last + 1, ..rows },
                false => PitchedBytes::line(
                    rows.start,
                    pitch.checked_mul(last)?.checked_add(width)? as usize,
                ),
            };
        }
        Some(rows)
    }

    /// Whether the patch can work out which rows a load takes.
    fn is_tiled(&self) -> bool {
        self.format & (1 | 3 << 11) == 0
    }
}

/// The tensor of each map in `block`, as a read. The recording will show which are written instead.
pub fn touches(block: &[u8], memory: &Allocations) -> Touches {
    let mut touches = Touches::new();
    for bytes in block.windows(size_of::<TensorMap>()).step_by(ALIGNMENT) {
        let map: TensorMap = bytemuck::pod_read_unaligned(bytes);
        let Some(rows) = memory.find(map.address).and_then(|_| map.bytes()) else { continue };
        let (span, mut found) = (rows.span(), Touches::new());
        if !span.is_empty() && memory.find(span.end - 1).is_some() {
            memory.touch(&mut found, rows, Access::Read);
        }
        let evidence = Evidence::TensorMap { address: map.address, is_tiled: map.is_tiled() };
        touches.extend(found.into_iter().map(|touch| Touch { evidence, ..touch }));
    }
    touches
}
