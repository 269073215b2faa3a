//! The out-of-order stream, against a plain stream, streams placed by hand, CUDASTF and the pipeline.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};

use crate::cuda_program;
use crate::report::{Goal, Report};
use crate::rig::Rig;

macro_rules! sources {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../out_of_order/", $name)))),*] };
}

/// The jobs whose kernels take 30 us or more, and those that are replayed as graphs.
const AGAINST_HAND: [&str; 7] = [
    "frames",
    "cameras_30us",
    "cameras_30us_graph",
    "cameras_5us_graph",
    "tiles_30us",
    "network",
    "cholesky",
];
/// The jobs that can overlap.
const AGAINST_CUDASTF: [&str; 7] =
    ["frames", "cameras_30us", "cameras_5us", "tiles_30us", "tiles_5us", "network", "cholesky"];

pub fn measure(_: &mut Rig, report: &mut Report) -> Result<()> {
    let cccl = std::env::var("CURAIL_CCCL_INCLUDE").context(
        "set CURAIL_CCCL_INCLUDE to the folder of CCCL 3.2 that has cuda/experimental/stf.cuh",
    )?;
    let files = sources![
        "job.cuh",
        "jobs.cu",
        "on_stream.cu",
        "by_hand.cu",
        "in_cudastf.cu",
        "pageable.cu",
        "main.cu"
    ];
    let options = [
        "--expt-relaxed-constexpr",
        "--extended-lambda",
        "-lcublas",
        "-lcusolver",
        "-lcuda",
        "-I",
        &cccl,
    ];
    let text = cuda_program::output_of(&files, &options)?;

    let mut seconds = BTreeMap::new();
    for line in text.lines() {
        let [job, way, time] = line.split(' ').collect::<Vec<_>>()[..] else {
            bail!("the program printed {line:?}")
        };
        let time: f64 = time.parse()?;
        report.figure(format!("{job}_{way}_us"), time * 1e6);
        seconds.insert((job, way), time);
    }
    let time =
        |job, way| seconds.get(&(job, way)).with_context(|| format!("{job} has no time for {way}"));
    let gain = |job, over| anyhow::Ok(time(job, over)? / time(job, "auto")?);
    let gains = |jobs: [&'static str; 7], over| {
        jobs.into_iter().map(|job| gain(job, over)).collect::<Result<Vec<_>>>()
    };

    let worst = gains(AGAINST_HAND, "hand")?.into_iter().fold(f64::INFINITY, f64::min);
    let product: f64 = gains(AGAINST_CUDASTF, "cudastf")?.into_iter().product();
    report.ratio("auto_vs_hand", worst, Goal::AtLeast(0.9));
    report.ratio(
        "auto_vs_cudastf",
        product.powf(1.0 / AGAINST_CUDASTF.len() as f64),
        Goal::AtLeast(1.4),
    );
    report.ratio(
        "auto_cameras_vs_pipeline",
        gain("pageable_cameras", "pipeline")?,
        Goal::AtLeast(0.85),
    );
    report.ratio("auto_chain_vs_plain", 1.0 / gain("chain_5us", "plain")?, Goal::AtMost(1.1));
    report.ratio("auto_network_vs_plain", gain("network", "plain")?, Goal::None);
    report.ratio("auto_cholesky_vs_plain", gain("cholesky", "plain")?, Goal::None);
    Ok(())
}
