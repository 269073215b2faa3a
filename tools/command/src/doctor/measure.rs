//! Link rates and the overlap that a GPU really achieves, by wall clock.

use std::fmt;
use std::time::{Duration, Instant};

use curail::{Arg, Buffer, Context, LaunchConfig, MemoryKind, Module, Result, Stream, Wait};
use serde::Serialize;

use super::facts::row;

const BYTES: usize = 64 << 20;
const ROUNDS: usize = 9;

/// Rates are in GB/s. An overlap is the speed-up of doing two things at once: at best 2.
#[derive(Serialize)]
pub struct Measured {
    pinned_upload: f64,
    pinned_download: f64,
    pageable_upload: f64,
    pageable_download: f64,
    upload_download_overlap: f64,
    copy_kernel_overlap: f64,
    kernel_kernel_overlap: f64,
}

/// The simulator is put through the same steps, but its figures would mean nothing.
pub fn measure(ordinal: usize, simulated: bool) -> Result<Option<Measured>> {
    eprintln!("GPU {ordinal}: starting the primary context");
    let context = Context::primary(ordinal)?;
    let streams = [Stream::new(&context)?, Stream::new(&context)?];
    let [first, second] = &streams;
    let bytes = if simulated { BYTES / 64 } else { BYTES };
    let buffer = |kind| Buffer::<u8>::new(&context, kind, bytes);
    let (source, input) = (buffer(MemoryKind::Pinned)?, buffer(MemoryKind::Device)?);
    let (target, output) = (buffer(MemoryKind::Pinned)?, buffer(MemoryKind::Device)?);
    let mut pageable = vec![1u8; bytes];
    // SAFETY: the project's own kernels.
    let module =
        unsafe { Module::load(&context, include_bytes!("../../../../kernels/testing.ptx")) };
    let spin = module?.kernel("spin")?;

    let time = |what: &str, work: &mut dyn FnMut() -> Result<()>| {
        eprintln!("GPU {ordinal}: timing {what}");
        median_seconds(&streams, work)
    };
    let upload = || first.copy(&input, &source);
    let download = || second.copy(&target, &output);
    let up = time("uploads", &mut { upload })?;
    let down = time("downloads", &mut { download })?;
    let both = time("both at once", &mut || upload().and_then(|()| download()))?;
    let staged_up = time("pageable uploads", &mut || first.upload(&input, &pageable))?;
    let staged_down = time("pageable downloads", &mut || first.download(&mut pageable, &input))?;

    // As long as an upload, so that perfect overlap doubles the speed.
    let nanoseconds = (up.min(0.1) * 1e9) as u64;
    // SAFETY: `spin` takes one integer, and touches no memory.
    let run = |on: &Stream| unsafe {
        on.launch(&spin, LaunchConfig::linear(1), &[Arg::value(&nanoseconds)])
    };
    let kernel = time("a small kernel", &mut || run(second))?;
    let mixed = time("a copy beside a kernel", &mut || upload().and_then(|()| run(second)))?;
    let kernels = time("two small kernels", &mut || run(first).and_then(|()| run(second)))?;

    let rate = |seconds: f64| bytes as f64 / seconds / 1e9;
    Ok((!simulated).then(|| Measured {
        pinned_upload: rate(up),
        pinned_download: rate(down),
        pageable_upload: rate(staged_up),
        pageable_download: rate(staged_down),
        upload_download_overlap: (up + down) / both,
        copy_kernel_overlap: (up + kernel) / mixed,
        kernel_kernel_overlap: 2.0 * kernel / kernels,
    }))
}

fn median_seconds(streams: &[Stream], work: &mut dyn FnMut() -> Result<()>) -> Result<f64> {
    let wait = Wait::from(Duration::from_secs(30)).spinning();
    let mut times = [Duration::ZERO; ROUNDS];
    for time in &mut times {
        let start = Instant::now();
        work()?;
        streams.iter().try_for_each(|stream| stream.synchronize(wait))?;
        *time = start.elapsed();
    }
    times.sort();
    Ok(times[ROUNDS / 2].as_secs_f64())
}

impl fmt::Display for Measured {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rates = |up: f64, down: f64| format!("{up:.1} GB/s up, {down:.1} GB/s down");
        row(f, "pinned memory", rates(self.pinned_upload, self.pinned_download))?;
        row(f, "pageable memory, staged", rates(self.pageable_upload, self.pageable_download))?;
        let overlaps = [
            ("upload beside download", self.upload_download_overlap),
            ("copy beside kernel", self.copy_kernel_overlap),
            ("two small kernels", self.kernel_kernel_overlap),
        ];
        overlaps.into_iter().try_for_each(|(name, overlap)| {
            row(
                f,
                name,
                format_args!("{overlap:.2}x the speed of one after the other (at best 2x)"),
            )
        })
    }
}
