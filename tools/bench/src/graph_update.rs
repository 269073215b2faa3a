//! Updating a graph from a new capture, against instantiating that capture.

use anyhow::{Result, ensure};
use curail::{Arg, Buffer, Capture, LaunchConfig, MemoryKind, Wait};

use crate::launch::ROUNDS;
use crate::report::{Goal, Report};
use crate::rig::*;

const KERNELS: u32 = 20;

/// Each graph copies numbers up, runs the kernels and copies the numbers down. Its buffers, its
/// length and its value differ from those of the last.
pub fn measure(rig: &mut Rig, report: &mut Report) -> Result<()> {
    let (stream, kernel, mut value) = (rig.stream()?, rig.module.kernel("add_scalar")?, 0);
    let (graph, mut capturing) = (Capture::begin(&[&stream])?.end()?, Vec::new());
    let [updated, instantiated] = in_turns(ROUNDS, |which| {
        value += 1;
        let len = 1000 + value as usize * 37 % 5000;
        let on_host = Buffer::<u32>::new(&rig.context, MemoryKind::Pinned, len)?;
        let (on_gpu, n) = (Buffer::new(&rig.context, MemoryKind::Device, len)?, len as u64);
        let capture = Capture::begin(&[&stream])?;
        capturing.push(time(|| {
            stream.copy(&on_gpu, &on_host)?;
            for _ in 0..KERNELS {
                let args =
                    [Arg::input(&on_gpu), Arg::output(&on_gpu), Arg::value(&value), Arg::value(&n)];
                // SAFETY: the kernel reads and writes n numbers.
                unsafe { stream.launch(&kernel, LaunchConfig::linear(len), &args) }?;
            }
            Ok(stream.copy(&on_host, &on_gpu)?)
        })?);

        // The first replay is timed too, as the driver could put work off until then.
        let mut new = None;
        let seconds = time(|| {
            match which {
                0 => ensure!(capture.update(&graph)? || value <= 2, "the graph was rebuilt"),
                _ => new = Some(capture.end()?),
            }
            Ok(stream.replay(new.as_ref().unwrap_or(&graph))?)
        })?;
        let is_right = on_host.map(Wait::FOREVER)?.iter().all(|&sum| sum == KERNELS * value);
        ensure!(is_right, "a graph gave a wrong result");
        // The graph is destroyed in the background, which must not slow the next round.
        drop(new);
        std::thread::sleep(std::time::Duration::from_millis(1));
        Ok(seconds)
    })?;
    report.figure("graph_capture_us", median(capturing) * 1e6);
    report.figure("graph_update_us", updated * 1e6);
    report.figure("graph_instantiate_us", instantiated * 1e6);
    report.ratio("graph_update_vs_instantiate", updated / instantiated, Goal::AtMost(0.5));
    Ok(())
}
