//! 1 GiB up, through a light kernel, and down.

use anyhow::{Result, ensure};
use bytemuck::{cast_slice, cast_slice_mut};
use curail::{Arg, Buffer, Kernel, LaunchConfig, Pipeline, PipelineOptions, Stream, Wait};

use crate::report::{Goal, Report};
use crate::rig::*;

/// The baselines get whichever of these suits them best.
const CHUNKS: [usize; 4] = [2 * MIB, 8 * MIB, 16 * MIB, 64 * MIB];
const FRAME: usize = 1920 * 1080 * 3;
const GRID: [u32; 2] = [1024, 256];

pub fn measure(rig: &mut Rig, report: &mut Report) -> Result<()> {
    let kernel = rig.module.kernel("add_scalar")?;
    let [pinned_source, pinned_target] = rig.pinned()?;
    let (source, mut target) = (std::mem::take(&mut rig.source), std::mem::take(&mut rig.target));
    let measured = (|| -> Result<[f64; 3]> {
        let manual = |runs, chunk, source: &[u8], target: &mut [u8]| {
            verified(runs, source, target, |target, add| {
                by_hand(rig, &kernel, source, target, chunk, add)
            })
        };
        let (mut naive, mut best_pinned) = (f64::INFINITY, (f64::INFINITY, 0));
        for chunk in CHUNKS {
            naive = naive.min(manual(1, chunk, &source, &mut target)?);
            let seconds = manual(3, chunk, pinned_source, pinned_target)?;
            if seconds < best_pinned.0 {
                best_pinned = (seconds, chunk);
            }
        }
        let [ours, pinned] = in_turns(5, |which| {
            if which == 1 {
                return manual(3, best_pinned.1, pinned_source, pinned_target);
            }
            verified(3, &source, &mut target, |target, add| {
                let (input, output) =
                    (cast_slice::<u8, u32>(&source), cast_slice_mut::<u8, u32>(target));
                Ok(curail::process(&rig.context, input, output, input.len(), |chunk| {
                    launch(chunk.stream, &kernel, &chunk.input, &chunk.output, add)
                })?)
            })
        })?;
        Ok([ours, naive, pinned])
    })();
    (rig.source, rig.target) = (source, target);

    let [ours, naive, pinned] = measured?;
    for (name, seconds) in [("curail", ours), ("naive", naive), ("pinned", pinned)] {
        report.figure(format!("pipeline_{name}_gb_s"), gb_per_second(GIB, seconds));
    }
    report.ratio("pipeline_vs_naive", naive / ours, Goal::AtLeast(5.0));
    report.ratio("pipeline_vs_pinned", pinned / ours, Goal::AtLeast(0.85));
    frames(rig, report, &kernel)
}

/// Times `run`, which adds a number that no earlier run has, and checks the last result.
fn verified(
    runs: usize,
    source: &[u8],
    target: &mut [u8],
    mut run: impl FnMut(&mut [u8], u32) -> Result<()>,
) -> Result<f64> {
    static NEXT: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(1);
    let mut add = 0;
    let seconds = median_of(runs, || {
        add = NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        time(|| run(target, add))
    })?;
    let mut pairs = cast_slice::<u8, u32>(source).iter().zip(cast_slice::<u8, u32>(target));
    ensure!(
        pairs.all(|(before, &after)| before.wrapping_add(add) == after),
        "the pipeline went wrong"
    );
    Ok(seconds)
}

fn launch(
    stream: &Stream,
    kernel: &Kernel,
    input: &Buffer<u32>,
    output: &Buffer<u32>,
    add: u32,
) -> curail::Result<()> {
    let n = input.len() as u64;
    let args = [Arg::input(input), Arg::output(output), Arg::value(&add), Arg::value(&n)];
    // SAFETY: the kernel reads and writes n elements.
    unsafe { stream.launch(kernel, LaunchConfig::new([GRID[0], 1, 1], [GRID[1], 1, 1]), &args) }
}

/// Chunks dealt to three streams in turn, each with its upload, kernel and download.
pub fn by_hand(
    rig: &Rig,
    kernel: &Kernel,
    source: &[u8],
    target: &mut [u8],
    chunk: usize,
    add: u32,
) -> Result<()> {
    for (index, (source, target)) in source.chunks(chunk).zip(target.chunks_mut(chunk)).enumerate()
    {
        let stream = rig.raw_streams[index % 3];
        let input = rig.device.as_raw() + (index % 3 * 2 * chunk) as u64;
        let output = input + chunk as u64;
        cu!(
            rig.driver,
            cuMemcpyAsync(input, source.as_ptr().expose_provenance() as u64, chunk, stream)
        );
        rig.launch_raw(
            kernel.as_raw(),
            stream,
            GRID,
            [input, output, add.into(), chunk as u64 / 4],
        )?;
        cu!(
            rig.driver,
            cuMemcpyAsync(target.as_mut_ptr().expose_provenance() as u64, output, chunk, stream)
        );
    }
    for stream in rig.raw_streams {
        cu!(rig.driver, cuStreamSynchronize(stream));
    }
    Ok(())
}

/// 1080p RGB frames through the ring of slots, on one thread: all in a row, and one at a time.
fn frames(rig: &mut Rig, report: &mut Report, kernel: &Kernel) -> Result<()> {
    let pipeline =
        Pipeline::<u32, u32>::new(&rig.context, PipelineOptions::new(FRAME / 4, FRAME / 4))?;
    let send = |frame: &[u8], add| -> Result<()> {
        let slot = pipeline.acquire(Wait::TRY)?;
        slot.upload(cast_slice(frame))?;
        launch(slot.stream(), kernel, slot.input(), slot.output(), add)?;
        Ok(slot.submit(FRAME / 4)?)
    };
    let size = GIB / FRAME * FRAME;
    for (in_flight, key) in [(3, "frames_1080p_per_s"), (1, "frame_1080p_latency_us")] {
        let source = &rig.source[..size];
        let seconds = verified(3, source, &mut rig.target[..size], |target, add| {
            let mut frames = source.chunks(FRAME);
            frames.by_ref().take(in_flight).try_for_each(|frame| send(frame, add))?;
            target.chunks_mut(FRAME).try_for_each(|result| {
                pipeline.receive(cast_slice_mut(result), Wait::FOREVER)?;
                frames.next().map_or(Ok(()), |frame| send(frame, add))
            })
        })?;
        let each = seconds / (size / FRAME) as f64;
        report.figure(key, if in_flight == 1 { each * 1e6 } else { 1.0 / each });
    }
    Ok(())
}
