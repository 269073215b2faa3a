//! Chooses the launches that the fast check probes, and begins their probes.
//!
//! Each half of a probe is a kernel, so it finds no room while a persistent kernel fills the GPU. Work that
//! is queued behind it then blocks a hardware queue, and the persistent kernel may be waiting for another
//! stream on that queue. So the halves run on our own stream, and the launching thread waits for them. That
//! wait can be given up, whereas a queued kernel cannot be taken back.
//!
//! A timed run must not hold up the launching thread, because the timeline would then show gaps that the
//! program does not have. It queues a half directly before the program's kernel instead, and relies on
//! [`persistent`](crate::persistent) to tell when that is unsafe.

mod ending;
mod open;
mod patience;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use curail_order::Access;
use curail_protocol::AllocationKind;

pub use self::ending::{
    before_free, before_operation, before_teardown, end_finished, give_up_on,
    has_half_on_other_stream,
};
use self::open::{OPEN, OpenProbe};
use crate::model::kernel::Kernel;
use crate::model::memory::{Allocation, Touch, Touches};
use crate::model::pointers::{OtherWriter, Probed, Window};
use crate::model::probe::{MOST_WINDOWS, Prober, WINDOW_SIZE};
use crate::model::streams::Stream;
use crate::model::{Gate, model};
use crate::process::{IS_PROFILED, SETTINGS, lock};

/// Pinned memory often holds small slots, one of which the CPU fills while a kernel reads another.
const PINNED_WINDOW_SIZE: u64 = 4;

/// Begins a probe, if this launch of `kernel` is to get one.
///
/// # Safety
/// The program must be about to use the stream and the memory of `touches`, in the prober's context.
pub unsafe fn begin(
    prober: &Prober,
    stream: &Stream,
    kernel: &Kernel,
    touches: &Touches,
) -> Option<(Probed, Arc<OpenProbe>)> {
    let pointers = touches.iter().filter(|touch| touch.needs_probe());
    (!IS_PROFILED.load(Relaxed) && pointers.clone().next().is_some()).then_some(())?;
    kernel.wants_probe(stream.id).then_some(())?;
    // A free marks its memory before it takes this lock, so it either finds this probe or prevents it.
    let (mut open, model) = (lock(&OPEN), model());
    // A probe behind a gate might not run for a long time, and its launch is not checked anyway.
    (model.gate_before(model.tail(stream)) != Some(Gate::Any)).then_some(())?;
    // A pointer that the kernel never follows may be to memory that is gone, or that this context cannot reach.
    let context = &stream.context;
    let is_readable = |it: &Allocation| it.is_reachable_from(context) && !it.is_freed.load(Relaxed);
    pointers.clone().all(|touch| is_readable(&touch.allocation)).then_some(())?;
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
    (!probe.is_over()).then_some(())?;
    let (launch, second_halves, is_on_own_stream) = Default::default();
    let new = OpenProbe {
        context: context.clone(),
        probe: probe.clone(),
        windows: bytes,
        launch,
        second_halves,
        is_on_own_stream,
    };
    let new = Arc::new(new);
    open.push(new.clone());
    drop((model, open));
    if SETTINGS.is_timed {
        // SAFETY: the caller's promise.
        unsafe { new.begin_on(stream.handle()) };
    } else {
        // SAFETY: the caller's promise.
        unsafe { new.begin_on_own_stream(stream) };
    }
    Some((Probed { probe, windows }, new))
}

/// The window behind a pointer, and a read of its bytes. It ends before the next of the launch's `touches`.
fn window_of(pointer: &Touch, touches: &Touches) -> (Window, Touch) {
    let start = pointer.span().start;
    let size = if pointer.allocation.is_pinned() { PINNED_WINDOW_SIZE } else { WINDOW_SIZE };
    let others = || touches.iter().map(|other| other.span().start);
    let end = others()
        .filter(|&other| other > start)
        .fold(pointer.allocation.bytes.end.min(start + size), u64::min);
    let is_aliased =
        others().filter(|&other| other <= start && start - other < WINDOW_SIZE).count() > 1;
    let other_writer = if is_aliased { OtherWriter::Alias } else { OtherWriter::None };
    (Window { bytes: start..end, other_writer }, pointer.narrowed(start..end, Access::Read))
}
