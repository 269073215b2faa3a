//! `curail run`: runs a program with the interposer in front of its driver, and reports what that saw.
//!
//! `docs/run.md` is the manual.

mod child;
mod coverage;
mod declaration;
mod descriptors;
mod finding;
mod fix;
mod folder;
mod guess;
mod method;
mod pinned_rate;
mod process;
mod relay;
mod report;
mod repository;
mod sanitizer;
mod sarif;
mod seccomp;
mod signals;
mod suppress;
mod symbols;
mod timeline;
mod trial;
mod witness;

use std::ffi::OsString;
use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use curail_protocol::Settings;

use self::coverage::Losses;
use self::folder::Folder;
use self::method::Plan;
use self::relay::Relay;
use self::report::Report;
use self::suppress::Suppressions;
use self::symbols::Symbols;

/// Unless a trace is asked for, timing stops after this many records, since it slows the program.
const BRIEF_TIMELINE: u64 = 4000;
const TRACE_RECORDS: u64 = 500_000;
/// The status for a failure of the command's own, as `env` and `timeout` have it.
const OWN_FAILURE: u8 = 125;

#[derive(clap::Args)]
pub struct Options {
    /// Estimate what kernels touch instead of recording it, and give advice on speed
    #[arg(long)]
    fast: bool,
    /// Record kernels with this copy of NVIDIA's libsanitizer-public.so, instead of looking for one
    #[arg(long, value_name = "FILE")]
    sanitizer: Option<PathBuf>,
    /// Show the program another kind of GPU, and report what would go wrong there
    #[arg(long = "as", value_name = "GPU")]
    pretend: Option<EmulatedGpu>,
    /// End with this status if there is a race or a misuse, or if the check is incomplete
    #[arg(long, value_name = "N")]
    error_exitcode: Option<u8>,
    /// Also save the report as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Also save the findings as SARIF, for a code review tool
    #[arg(long, value_name = "FILE")]
    sarif: Option<PathBuf>,
    /// Time a long run too, and save its timeline. This implies --fast
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Leave out the findings that this file lists, in lines such as `race: progress_kernel`
    #[arg(long, value_name = "FILE")]
    suppressions: Vec<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Options {
    /// Recording slows kernels, so a run that is timed is not recorded.
    fn is_fast(&self) -> bool {
        self.fast || self.trace.is_some()
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum EmulatedGpu {
    /// One without concurrent managed access
    Jetson,
}

/// Why the program could not be run, or its report not be saved.
pub struct Failure {
    /// A sentence for the user.
    pub message: String,
    /// The status to end with.
    pub status: u8,
}

impl From<String> for Failure {
    fn from(message: String) -> Self {
        Self { message, status: OWN_FAILURE }
    }
}

/// The command starts copies of itself as helpers. If this process is one, does its job and exits.
pub fn serve_if_helper() {
    witness::serve_if_witness();
    trial::serve_if_trial();
}

/// Runs the program and prints the report. Returns the status to end with, unless a signal has ended
/// the program: then the same one ends this process.
pub fn run(options: &Options) -> ExitCode {
    ExitCode::from(watch(options).unwrap_or_else(|failure| {
        eprintln!("curail: {}", crate::text::plain(&failure.message));
        failure.status
    }))
}

fn watch(options: &Options) -> Result<u8, Failure> {
    let suppressions = Suppressions::read(&options.suppressions)?;
    let timeline_records =
        match std::env::var_os("CURAIL_TRACE_RECORDS").filter(|text| !text.is_empty()) {
            _ if options.trace.is_none() => BRIEF_TIMELINE,
            None => TRACE_RECORDS,
            Some(text) => {
                (text.to_str().and_then(|text| text.trim().parse().ok())).ok_or_else(|| {
                    format!("CURAIL_TRACE_RECORDS is {text:?}, but must be a whole number")
                })?
            }
        };
    let [json, sarif, trace] = [&options.json, &options.sarif, &options.trace]
        .map(|path| path.as_deref().map(Output::open).transpose());
    let (json, sarif, trace) = (json?, sarif?, trace?);
    let plan = Plan::choose(options)?;

    // They stay blocked afterwards, so that a late one does not cost the report.
    let mask = signals::block_all();
    let folder = Folder::new(&Settings {
        command: std::process::id() as i32,
        as_jetson: options.pretend.is_some(),
        is_timed: options.is_fast(),
        sanitizer: plan.library(),
        timeline_records,
        permissive_seccomp_mode: seccomp::permissive_mode(),
    })?;
    let mut relay = Relay::new();
    let status = child::run(&options.command, &folder, mask, &mut relay)?;
    let (processes, records) = process::read_all(folder.log());
    let losses = Losses {
        records,
        is_log_closed: relay.is_log_closed,
        is_folder_gone: !folder.is_intact(),
        has_cuda_survivor: processes.iter().any(|process| folder.is_mapped_by(process.id)),
        survivors: folder.users().len(),
    };
    drop(relay);
    match losses.has_cuda_survivor || losses.survivors > 0 {
        true => folder.leave_for_survivors(),
        false => drop(folder),
    }

    let mut symbols = Symbols::default();
    let is_whole = processes.iter().all(process::Process::has_whole_timeline);
    let is_timed = options.is_fast() && is_whole || trace.is_some();
    let timeline = is_timed.then(|| timeline::merge(&processes, &mut symbols));
    let report = Report::new(
        (options, &plan),
        status,
        (&processes, &losses),
        timeline.as_deref(),
        &suppressions,
        &mut symbols,
    );
    // The program may have closed the other end, and that is no reason to lose its status.
    _ = io::stderr().write_all(report.to_string().as_bytes());
    let saved = [
        json.map(|file| {
            file.save(&serde_json::to_vec_pretty(&report).expect("a report is plain data"))
        }),
        sarif.map(|file| file.save(format!("{:#}\n", sarif::log_of(&report)).as_bytes())),
        trace.zip(timeline).map(|(file, timeline)| file.save(&timeline)),
    ];
    saved.into_iter().flatten().collect::<Result<(), _>>()?;
    Ok(options
        .error_exitcode
        .filter(|&status| status != 0 && !report.is_clean())
        .unwrap_or_else(|| child::end_as(status)))
}

/// A file that is opened before the run, so that a bad path costs no time, and emptied only after it.
struct Output<'a>(&'a Path, File);

impl<'a> Output<'a> {
    fn open(path: &'a Path) -> Result<Self, String> {
        let file = OpenOptions::new().write(true).create(true).truncate(false).open(path);
        Ok(Self(path, file.map_err(|why| unwritable(path, &why))?))
    }

    fn save(mut self, bytes: &[u8]) -> Result<(), String> {
        // A pipe or a terminal cannot be emptied, and need not be.
        _ = self.1.set_len(0);
        self.1.write_all(bytes).map_err(|why| unwritable(self.0, &why))
    }
}

fn unwritable(path: &Path, why: &io::Error) -> String {
    format!("cannot write {}: {why}", path.display())
}
