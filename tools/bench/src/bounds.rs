//! What the host's memory allows the transfers' threads, with curail left out.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;

use crate::pipeline;
use crate::report::Report;
use crate::rig::*;

/// It takes the system a while to give each new thread a core of its own.
const SETTLING: Duration = Duration::from_millis(100);

/// The median seconds of `work` while as many threads as a transfer has copy `source` again and again,
/// and the rate of their copies meanwhile.
fn while_copying(
    source: &[u8],
    target: &mut [u8],
    mut work: impl FnMut() -> Result<()>,
) -> Result<(f64, f64)> {
    let share = source.len().div_ceil(curail::transfer_threads()? + 1);
    let (is_over, copied) = (&AtomicBool::new(false), &AtomicUsize::new(0));
    std::thread::scope(|scope| {
        for (source, target) in source.chunks(share).zip(target.chunks_mut(share)) {
            scope.spawn(move || {
                while !is_over.load(Relaxed) {
                    for (source, target) in source.chunks(MIB).zip(target.chunks_mut(MIB)) {
                        target.copy_from_slice(source);
                        copied.fetch_add(source.len(), Relaxed);
                    }
                }
            });
        }
        std::thread::sleep(SETTLING);
        let (before, mut each) = (copied.load(Relaxed), 0.0);
        let all = time(|| median_of(7, || time(&mut work)).map(|median| each = median));
        let bytes = copied.load(Relaxed) - before;
        is_over.store(true, Relaxed);
        Ok((each, gb_per_second(bytes, all?)))
    })
}

pub fn measure(rig: &mut Rig, report: &mut Report) -> Result<()> {
    let ([pinned_source, pinned_target], mut target) = (rig.pinned()?, vec![1; GIB]);
    let (raw, kernel) = (rig.raw_streams[0], rig.module.kernel("add_scalar")?);

    let nothing = || {
        std::thread::sleep(SETTLING / 4);
        Ok(())
    };
    report.figure("host_copy_gb_s", while_copying(&rig.source, &mut target, nothing)?.1);

    let upload = || {
        let source = pinned_source.as_ptr().cast();
        cu!(rig.driver, cuMemcpyHtoDAsync_v2(rig.device.as_raw(), source, GIB, raw));
        cu!(rig.driver, cuStreamSynchronize(raw));
        Ok(())
    };
    let (seconds, _) = while_copying(&rig.source, &mut target, upload)?;
    report.figure("pinned_upload_beside_host_copies_gb_s", gb_per_second(GIB, seconds));

    let there_and_back =
        || pipeline::by_hand(rig, &kernel, pinned_source, pinned_target, 16 * MIB, 0);
    let (seconds, copies) = while_copying(&rig.source, &mut target, there_and_back)?;
    report.figure("pinned_pipeline_beside_host_copies_gb_s", gb_per_second(GIB, seconds));
    report.figure("host_copy_beside_pinned_pipeline_gb_s", copies);
    Ok(())
}
