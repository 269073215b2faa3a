//! What is known of a managed allocation, to decide whether a prefetch would pay.

use std::ops::Range;
use std::sync::atomic::AtomicBool;

use crate::base::sync::Mutex;

/// The bytes that the host, and the GPU, have probably touched since the other last did.
#[derive(Default)]
pub(crate) struct Residence {
    on_host: Range<usize>,
    on_device: Range<usize>,
}

impl Residence {
    /// Notes that the GPU uses `wanted`, and returns the part that has to come from the host.
    pub(crate) fn move_to_device(&mut self, wanted: Range<usize>) -> Range<usize> {
        migrate(wanted, &mut self.on_host, &mut self.on_device)
    }

    /// The same, the other way.
    pub(crate) fn move_to_host(&mut self, wanted: Range<usize>) -> Range<usize> {
        migrate(wanted, &mut self.on_device, &mut self.on_host)
    }
}

/// Moves `wanted` from `from` to `to`, and returns the part that was in `from`.
fn migrate(wanted: Range<usize>, from: &mut Range<usize>, to: &mut Range<usize>) -> Range<usize> {
    let moving = wanted.start.max(from.start)..wanted.end.min(from.end);
    if moving.is_empty() {
    } else if moving.start == from.start {
        from.start = moving.end;
    } else if moving.end == from.end {
        from.end = moving.start;
    }
    *to = if Range::is_empty(to) {
        wanted
    } else {
        to.start.min(wanted.start)..to.end.max(wanted.end)
    };
    moving
}

#[derive(Default)]
pub(crate) struct ManagedState {
    pub(crate) needs_attaching: bool,
    /// Whether the user has advised or attached it. The library then leaves its placement alone.
    pub(crate) is_advised: AtomicBool,
    pub(crate) residence: Mutex<Residence>,
}
