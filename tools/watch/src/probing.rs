//! Chooses the launches that the fast check probes, and keeps the probes from harming the program.
//!
//! A probe's second half is a kernel, and the stream's later work is queued behind it. A persistent
//! kernel on another stream could take all the room on the GPU, and then wait for that later work
//! forever. Two rules make that rare. A launch that may be such a kernel is held back until the
//! probes that have begun have ended, for up to a second. And a launch that is known to wait is never
//! probed, since it may be waiting for the very kernel that the first rule would hold back.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use crate::model::kernel::Kernel;
use crate::model::memory::Touches;
use crate::model::pointers::{OtherWriter, Probed, Window};
use crate::model::probe::{MOST_WINDOWS, Prober, WINDOW_SIZE};
use crate::model::streams::Stream;
use crate::model::{Gate, model};
use crate::process::IS_PROFILED;

/// A kernel without PTX may be waiting although nothing shows it. So one that has run for this long
/// no longer holds back other launches.
const LONGEST_HOLD: Duration = Duration::from_secs(1);
const LONGEST_PROBE_WAIT: Duration = Duration::from_secs(10);

/// Queues the first half of a probe, if this launch of `kernel` is to get one.
///
/// # Safety
/// The program must be about to use the stream and the memory of `touches`, in the prober's context.
pub unsafe fn begin(
    prober: &Prober,
    stream: &Stream,
    kernel: &Kernel,
    touches: &Touches,
) -> Option<Probed> {
    let windows = windows(stream, kernel, touches)?;
    let probe = prober.prepare(&Vec::from_iter(windows.iter().map(|it| it.bytes.clone())))?;
    // SAFETY: the caller's promise, and a free waits for probes.
    unsafe { prober.queue(&probe, stream.handle(), false) }.then_some(Probed { probe, windows })
}

/// Holds back the stream's next launch while other streams' probes are under way, if that launch
/// `may_be_persistent`.
///
/// # Safety
/// The stream must be live, and of the prober's context.
pub unsafe fn keep_room(
    prober: &Prober,
    stream: &Stream,
    may_be_persistent: impl FnOnce() -> bool,
) {
    if has_probes_elsewhere(stream) && may_be_persistent() {
        // SAFETY: the caller's promise.
        unsafe { prober.queue_wait(stream.handle(), LONGEST_HOLD) };
    }
}

/// The model's order is not asked, because it takes a kernel to have ended once it has signalled its start.
fn has_probes_elsewhere(stream: &Stream) -> bool {
    let mut has_any = false;
    model().backlog.each_probed(|op, probed| {
        has_any = has_any || op.stream != stream.id && !probed.probe.is_done();
    });
    has_any
}

/// The bytes behind a launch's first pointers, if it is to be probed.
fn windows(stream: &Stream, kernel: &Kernel, touches: &Touches) -> Option<SmallVec<[Window; 4]>> {
    let pointers = || touches.iter().filter(|touch| touch.needs_probe());
    (!IS_PROFILED.load(Relaxed) && pointers().next().is_some() && kernel.wants_probe(stream.id))
        .then_some(())?;
    let model = model();
    // A probe behind a gate might not run for a long time, and its launch is not checked anyway.
    (model.gate_before(model.tail(stream)) != Some(Gate::Any)).then_some(())?;
    // A pointer that the kernel never follows may be to memory that this context cannot reach.
    pointers().all(|touch| touch.allocation.is_reachable_from(&stream.context)).then_some(())?;
    let windows = pointers().take(MOST_WINDOWS).map(|touch| {
        let start = touch.span().start;
        let others = || touches.iter().map(|other| other.span().start);
        let end = others()
            .filter(|&other| other > start)
            .fold(touch.allocation.bytes.end.min(start + WINDOW_SIZE), u64::min);
        let is_aliased =
            others().filter(|&other| other <= start && start - other < WINDOW_SIZE).count() > 1;
        Window {
            bytes: start..end,
            other_writer: if is_aliased { OtherWriter::Alias } else { OtherWriter::None },
        }
    });
    Some(windows.collect())
}

/// Waits for the probes that are still to read any of `bytes`, which are about to go away. `after` is
/// the stream that they go away on, if any.
pub fn wait_for_probes(bytes: &Range<u64>, after: Option<&Stream>) {
    let is_awaited = || {
        let (model, mut is_awaited) = (&mut *model(), false);
        let last = after.map(|stream| model.tail(stream));
        model.backlog.each_probed(|op, probed| {
            is_awaited |= probed.windows.iter().any(|window| bytes.contains(&window.bytes.start))
                && !last.is_some_and(|last| model.order.precedes(op, last))
                && !probed.probe.is_done();
        });
        is_awaited
    };
    // After a fault, a probe never runs.
    let start = Instant::now();
    while is_awaited() && start.elapsed() < LONGEST_PROBE_WAIT {
        std::thread::sleep(Duration::from_micros(100));
    }
}
