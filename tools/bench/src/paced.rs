//! The CPU time and the latency of 1080p frames that come 60 times a second.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use curail::Wait;

use crate::report::{Goal, Report};
use crate::rig::*;

const FRAME: usize = 1920 * 1080 * 3;
const FRAMES: u32 = 15;
const PERIOD: Duration = Duration::from_micros(16_667);

pub fn measure(rig: &mut Rig, report: &mut Report) -> Result<()> {
    let (stream, raw, buffer) = (rig.stream()?, rig.raw_streams[0], rig.device.slice(..FRAME)?);
    let mut latencies = [Vec::new(), Vec::new()];
    let cpu: [f64; 2] = in_turns(5, |which| {
        let (start, before, mut last) = (Instant::now(), cpu_seconds(), 0..0);
        for number in 1..=FRAMES {
            last = rig.rotate(FRAME);
            let frame = &rig.source[last.clone()];
            latencies[which].push(time(|| {
                if which == 0 {
                    stream.upload(&buffer, frame)?;
                    return Ok(stream.synchronize(Wait::FOREVER)?);
                }
                let source = frame.as_ptr().cast();
                cu!(rig.driver, cuMemcpyHtoDAsync_v2(buffer.as_raw(), source, FRAME, raw));
                cu!(rig.driver, cuStreamSynchronize(raw));
                Ok(())
            })?);
            std::thread::sleep((number * PERIOD).saturating_sub(start.elapsed()));
        }
        let each = (cpu_seconds() - before) / f64::from(FRAMES);
        ensure!(rig.read_back(buffer.as_raw(), FRAME)? == rig.source[last], "a frame went wrong");
        Ok(each)
    })?;
    let latency = latencies.map(median);
    for (which, name) in ["curail", "driver"].into_iter().enumerate() {
        report.figure(format!("paced_frame_cpu_{name}_us"), cpu[which] * 1e6);
        report.figure(format!("paced_frame_latency_{name}_us"), latency[which] * 1e6);
    }
    report.ratio("paced_frame_cpu_vs_driver", cpu[0] / cpu[1], Goal::AtMost(1.25));
    report.ratio("paced_frame_latency_vs_driver", latency[0] / latency[1], Goal::AtMost(1.0));
    Ok(())
}
