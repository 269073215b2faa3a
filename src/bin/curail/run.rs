//! `curail run`: the races, the misuse and the lost overlap of any CUDA program.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use curail_analysis::text;

#[derive(clap::Args)]
pub struct RunOptions {
    /// Show the program another kind of GPU, and report what would go wrong there
    #[arg(long = "as", value_name = "GPU")]
    pretend: Option<Pretence>,
    /// End with this status if there is a race or a misuse, or if the check is incomplete
    #[arg(long, value_name = "N")]
    error_exitcode: Option<u8>,
    /// Also save the report as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Time a long run too, and save its timeline
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Leave out the findings that this file lists, in lines such as `race: progress_kernel`
    #[arg(long, value_name = "FILE")]
    suppressions: Vec<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Pretence {
    /// One without concurrent managed access
    Jetson,
}

pub fn run(options: RunOptions) -> ExitCode {
    let RunOptions { pretend, error_exitcode, json, trace, suppressions, command } = options;
    let (as_jetson, error_status) =
        (pretend.is_some(), error_exitcode.filter(|&status| status != 0));
    let options =
        curail_run::Options { as_jetson, error_status, json, trace, suppressions, command };
    ExitCode::from(curail_run::run(&options).unwrap_or_else(|failure| {
        eprintln!("curail: {}", text::plain(&failure.message));
        failure.status
    }))
}
