//! Finds the buffers that a launch reaches through addresses among its values, as inside a struct.

use std::ops::Range;
use std::sync::Arc;

use curail_order::{Access, Policy};
use smallvec::SmallVec;

use crate::base::error::{Error, ErrorKind, Result};
use crate::driver::sys::CUdeviceptr;
use crate::objects::address_index;
use crate::objects::allocation::Allocation;
use crate::objects::usage::Use;

/// The numbers in `value` that could be a buffer's address. A packed struct may have one at any byte.
#[inline(always)]
pub(super) fn possible_addresses(value: &[u8]) -> impl Iterator<Item = CUdeviceptr> {
    let words = value.windows(size_of::<CUdeviceptr>()).map(bytemuck::pod_read_unaligned);
    words.filter(|&word| address_index::may_hold(word))
}

#[derive(Default)]
pub(super) struct PointersInValues {
    found: SmallVec<[Arc<Allocation>; 4]>,
    /// The addresses of the launch's indirect uses.
    declared: SmallVec<[Range<CUdeviceptr>; 4]>,
}

impl PointersInValues {
    #[inline(never)]
    pub(super) fn search(&mut self, value: &[u8]) {
        self.found.extend(possible_addresses(value).flat_map(address_index::buffers_at));
    }

    #[inline(never)]
    pub(super) fn note_indirect(&mut self, declared: Use) {
        if !declared.allocation.addresses().is_empty() {
            // Even an empty range says that the caller has thought of its buffer.
            let start = declared.address().min(declared.allocation.addresses().end - 1);
            self.declared.push(start..start + declared.size.max(1) as u64);
        }
    }

    /// Calls `launch` with the declared `uses`, and one more for each buffer that was found and has no
    /// indirect use. A pointer argument does not stand in for one, since the kernel may read through that
    /// pointer and write through the one in the value.
    #[inline(never)]
    pub(super) fn with_all_uses(
        &mut self,
        uses: &[Use],
        launch: impl FnOnce(&[Use]) -> Result<()>,
    ) -> Result<()> {
        self.drop_declared();
        if self.found.is_empty() {
            return launch(uses);
        }
        let all: SmallVec<[Use; 8]> =
            uses.iter().copied().chain(self.found.iter().map(assumed_use)).collect();
        launch(&all).map_err(|error| self.explain(error))
    }

    fn drop_declared(&mut self) {
        let Self { found, declared } = self;
        if found.is_empty() {
            return;
        }
        found.sort_unstable_by_key(|buffer| buffer.resource);
        found.dedup_by_key(|buffer| buffer.resource);
        // Once each range reaches as far as any before it, one search tells whether a buffer meets any.
        declared.sort_unstable_by_key(|range| range.start);
        for index in 1..declared.len() {
            declared[index].end = declared[index].end.max(declared[index - 1].end);
        }
        found.retain(|buffer| {
            let Range { start, end } = buffer.addresses();
            let before_end = &declared[..declared.partition_point(|range| range.start < end)];
            before_end.last().is_none_or(|range| range.end <= start)
        });
    }

    /// A value may look like an address by chance, and then the refusal would be a riddle.
    #[cold]
    fn explain(&self, error: Error) -> Error {
        use ErrorKind::*;
        if !matches!(error.kind(), Busy | Timeout | WrongThread | Capture) {
            return error;
        }
        let labels: Vec<_> = self.found.iter().take(4).map(|buffer| buffer.label.get()).collect();
        error.adding(&format!(
            "The launch's values hold addresses in {labels:?}, so it counts as writing there. To say \
             otherwise, add an indirect use, or pass the value as unordered"
        ))
    }
}

fn assumed_use(buffer: &Arc<Allocation>) -> Use<'_> {
    let access = if buffer.place.read_only { Access::Read } else { Access::Write };
    match buffer.policy() {
        // The race check must not report a write that is only assumed.
        Policy::Manual => Use::keep_alive(buffer),
        _ => Use::new(buffer, 0, buffer.place.size, access),
    }
}
