//! What the host's memory allows the transfers' threads, with curail left out.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Result;

use crate::report::Report;
use crate::rig::*;
use crate::transfer::{self, Mover, Way};

/// Times `work` while the threads copy their shares of `source`: once, or again and again until it ends.
fn while_copying(
    source: &[u8],
    target: &mut [u8],
    work: Option<&mut dyn FnMut() -> Result<f64>>,
) -> Result<f64> {
    let threads = curail::transfer_threads()? + usize::from(work.is_none());
    let (share, is_over) =
        (source.len().div_ceil(threads.max(1)), &AtomicBool::new(work.is_none()));
    let (shares, step) = (
        source.chunks(share).zip(target.chunks_mut(share)),
        &Barrier::new(source.len().div_ceil(share) + 1),
    );
    std::thread::scope(|scope| {
        for (source, target) in shares {
            scope.spawn(move || {
                step.wait();
                target.copy_from_slice(source);
                while !is_over.load(Relaxed) {
                    target.copy_from_slice(source);
                }
                step.wait();
            });
        }
        step.wait();
        let worked = work.map(|work| work());
        is_over.store(true, Relaxed);
        let copied = time(|| Ok(_ = step.wait()));
        worked.unwrap_or(copied)
    })
}

pub fn measure(rig: &mut Rig, report: &mut Report) -> Result<()> {
    let (stream, source, mut target) = (rig.stream()?, rig.source.clone(), vec![1; GIB]);
    let copy = median_of(5, || while_copying(&source, &mut target, None))?;
    report.figure("host_copy_gb_s", gb_per_second(GIB, copy));
    let mut upload = || transfer::measure(rig, &stream, Mover::Pinned, Way::Up, GIB / 4, 9);
    let beside = while_copying(&source, &mut target, Some(&mut upload))?;
    report.figure("pinned_upload_beside_host_copies_gb_s", gb_per_second(GIB / 4, beside));
    Ok(())
}
