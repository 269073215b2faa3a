//! Downloads into memory that has never been touched, against the rate at which the machine can fault
//! it in.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Barrier, OnceLock};
use std::time::Instant;

use anyhow::{Result, ensure};
use curail::Wait;

use crate::report::{Goal, Report};
use crate::rig::*;

const REGION: usize = 2 * MIB;

/// A new mapping of 1 GiB. It starts a page after a region does, as a large allocation may.
struct Untouched(usize);

impl Untouched {
    const MAPPED: usize = GIB + 2 * REGION;

    fn new(advice: i32) -> Result<Self> {
        let (access, kind) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the mapping is a new one.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), Self::MAPPED, access, kind, -1, 0) };
        ensure!(start != libc::MAP_FAILED, "the host's memory ran out");
        // SAFETY: the advice is on that mapping.
        ensure!(unsafe { libc::madvise(start, Self::MAPPED, advice) } == 0, "no huge pages");
        Ok(Self(start.expose_provenance()))
    }

    fn first_region(&self) -> usize {
        self.0.next_multiple_of(REGION)
    }

    fn bytes(&mut self) -> &mut [u8] {
        let start = std::ptr::with_exposed_provenance_mut(self.first_region() + 4096);
        // SAFETY: the bytes are within the mapping, and read as zero.
        unsafe { std::slice::from_raw_parts_mut(start, GIB) }
    }

    /// The seconds in which `threads`, once started, fill it a whole region at a time: with a constant,
    /// or with the bytes of `source`.
    fn fill(&mut self, threads: usize, populates: bool, source: Option<&[u8]>) -> f64 {
        let (next, ready, start) = (AtomicUsize::new(0), Barrier::new(threads), OnceLock::new());
        let fill = || {
            ready.wait();
            start.get_or_init(Instant::now);
            while let offset @ 0..GIB = next.fetch_add(REGION, Relaxed) {
                let region =
                    std::ptr::with_exposed_provenance_mut::<u8>(self.first_region() + offset);
                // SAFETY: the region is within the mapping, and this thread's alone.
                unsafe {
                    if populates {
                        libc::madvise(region.cast(), REGION, libc::MADV_POPULATE_WRITE);
                    }
                    match source {
                        Some(source) => {
                            region.copy_from(source[offset..][..REGION].as_ptr(), REGION)
                        }
                        None => region.write_bytes(1, REGION),
                    }
                }
            }
            start.wait().elapsed().as_secs_f64()
        };
        std::thread::scope(|scope| {
            let all: Vec<_> = (0..threads).map(|_| scope.spawn(fill)).collect();
            all.into_iter().filter_map(|thread| thread.join().ok()).fold(0.0, f64::max)
        })
    }
}

impl Drop for Untouched {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no slice of it is left.
        unsafe { libc::munmap(std::ptr::with_exposed_provenance_mut(self.0), Self::MAPPED) };
    }
}

pub fn measure(rig: &mut Rig, report: &mut Report) -> Result<()> {
    let (stream, threads) = (rig.stream()?, curail::transfer_threads()? + 1);
    stream.upload(&rig.device, &rig.source)?;
    stream.synchronize(Wait::FOREVER)?;
    let mut worst = f64::INFINITY;
    for (pages, advice) in [("small", libc::MADV_NOHUGEPAGE), ("huge", libc::MADV_HUGEPAGE)] {
        let [ours, written, populated, copied] = in_turns(5, |which| {
            let mut memory = Untouched::new(advice)?;
            if which > 0 {
                return Ok(memory.fill(threads, which >= 2, (which == 3).then_some(&rig.source)));
            }
            let seconds = time(|| Ok(stream.download(memory.bytes(), &rig.device)?))?;
            ensure!(memory.bytes() == rig.source, "the download went wrong");
            Ok(seconds)
        })?;
        let limit = written.min(populated);
        report.figure(format!("download_fresh_{pages}_gb_s"), gb_per_second(GIB, ours));
        report.figure(format!("fill_fresh_{pages}_gb_s"), gb_per_second(GIB, limit));
        report.figure(format!("copy_fresh_{pages}_gb_s"), gb_per_second(GIB, copied));
        worst = worst.min(limit / ours);
    }
    report.ratio("download_fresh_vs_limit", worst, Goal::AtLeast(0.85));
    Ok(())
}
