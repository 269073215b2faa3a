//! A launch of a `__global__` function through `curail.cuh`, in a program that nvcc compiles here.

use anyhow::{Result, bail};

use crate::cuda_program;
use crate::report::{Goal, Report};
use crate::rig::Rig;

pub fn measure(_: &mut Rig, report: &mut Report) -> Result<()> {
    let text =
        cuda_program::output_of(&[("typed_launch.cu", include_str!("../typed_launch.cu"))], &[])?;
    let [typed, chevrons] = text.lines().map(str::parse).collect::<Result<Vec<f64>, _>>()?[..]
    else {
        bail!("the program printed {text:?}");
    };
    report.figure("launch_typed_ns", typed * 1e9);
    report.figure("launch_chevrons_with_event_ns", chevrons * 1e9);
    report.ratio("typed_launch_vs_chevrons", typed / chevrons, Goal::AtMost(1.1));
    Ok(())
}
