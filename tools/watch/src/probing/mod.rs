//! Chooses the launches that the fast check probes, and begins their probes.

mod ending;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use curail_order::Access;
use curail_protocol::AllocationKind;

pub use self::ending::{
    OpenProbe, around_teardown, before_free, before_operation, end_finished, give_up_on,
};
use crate::model::kernel::Kernel;
use crate::model::memory::{Touch, Touches};
use crate::model::pointers::{OtherWriter, Probed, Window};
use crate::model::probe::{MOST_WINDOWS, Prober, WINDOW_SIZE};
use crate::model::streams::Stream;
use crate::model::{Gate, model};
use crate::process::IS_PROFILED;

/// Queues the first half of a probe, if this launch of `kernel` is to get one.
///
/// # Safety
/// The program must be about to use the stream and the memory of `touches`, in the prober's context.
pub unsafe fn begin(
    prober: &Prober,
    stream: &Stream,
    kernel: &Kernel,
    touches: &Touches,
) -> Option<(Probed, OpenProbe)> {
    let pointers = touches.iter().filter(|touch| touch.needs_probe());
    (!IS_PROFILED.load(Relaxed) && pointers.clone().next().is_some()).then_some(())?;
    kernel.wants_probe(stream.id).then_some(())?;
    let model = model();
    // A probe behind a gate might not run for a long time, and its launch is not checked anyway.
    (model.gate_before(model.tail(stream)) != Some(Gate::Any)).then_some(())?;
    // A pointer that the kernel never follows may be to memory that this context cannot reach.
    let context = &stream.context;
    pointers.clone().all(|touch| touch.allocation.is_reachable_from(context)).then_some(())?;
    let (windows, bytes): (_, Vec<_>) =
        pointers.take(MOST_WINDOWS).map(|touch| window_of(touch, touches)).unzip();
    let probe = Arc::new(prober.prepare(bytes.iter().map(Touch::span))?);
    // Without concurrent managed access, only global memory may be read from whichever stream ends the probe.
    for (window, Touch { allocation, .. }) in bytes.iter().enumerate() {
        let is_restricted =
            allocation.kind == AllocationKind::Managed && !context.has_concurrent_managed_access;
        if is_restricted && !model.jetson.is_global(allocation) {
            probe.close(window);
        }
    }
    drop(model);
    // SAFETY: the caller's promise, and a free closes the windows in its memory.
    unsafe { prober.queue_first_half(&probe, stream.handle()) }.then_some(())?;
    Some((Probed { probe: probe.clone(), windows }, OpenProbe::new(context.clone(), probe, bytes)))
}

/// The window behind a pointer, and a read of its bytes. It ends before the next of the launch's `touches`.
fn window_of(pointer: &Touch, touches: &Touches) -> (Window, Touch) {
    let start = pointer.span().start;
    let others = || touches.iter().map(|other| other.span().start);
    let end = others()
        .filter(|&other| other > start)
        .fold(pointer.allocation.bytes.end.min(start + WINDOW_SIZE), u64::min);
    let is_aliased =
        others().filter(|&other| other <= start && start - other < WINDOW_SIZE).count() > 1;
    let other_writer = if is_aliased { OtherWriter::Alias } else { OtherWriter::None };
    (Window { bytes: start..end, other_writer }, pointer.narrowed(start..end, Access::Read))
}
