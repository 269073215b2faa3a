//! Runs a part of a test as a program of its own, under `curail run`.

use std::collections::BTreeSet;
use std::process::{Command, Output};
use std::{env, fs};

use curail_testing::command::{Scratch, curail, text};
use curail_testing::raw::*;
use curail_testing::{get, ok, this_program};
use serde_json::Value;

const ARGUMENT: &str = "CURAIL_TEST_ARGUMENT";
/// A whole number of pages on every system.
pub const PAGES: usize = 64 << 10;

/// The watched part of the running test.
#[derive(Clone, Default)]
pub struct Program {
    options: Vec<String>,
    settings: Vec<(&'static str, String)>,
}

pub struct Run {
    pub output: Output,
    pub report: Value,
}

/// In the watched process, this runs `body` with the argument of [`Program::run`], and exits.
pub fn program(body: impl FnOnce(&str)) -> Program {
    if let Ok(argument) = env::var(ARGUMENT) {
        body(&argument);
        std::process::exit(0);
    }
    Program::default()
}

/// A program that has two non-blocking streams, and that is told whether it is its own corrected twin.
pub fn twins(body: impl FnOnce(&Gpu, [CUstream; 2], bool)) -> Program {
    program(|argument| {
        body(&Gpu::take(), [stream(), stream()], argument == "fixed");
        ok!(cuCtxSynchronize());
    })
}

/// Makes `later` wait for the work that `earlier` has now.
pub fn order(earlier: CUstream, later: CUstream) {
    ok!(cuStreamWaitEvent(later, event_on(earlier), 0));
}

pub fn fill(address: u64, size: usize, stream: CUstream) {
    ok!(cuMemsetD8Async(address, 1, size, stream));
}

pub fn copy(target: u64, source: u64, size: usize, stream: CUstream) {
    ok!(cuMemcpyAsync(target, source, size, stream));
}

pub fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script]);
    command
}

/// Makes a race between two streams.
pub fn race([one, two]: [CUstream; 2]) {
    let x = device_memory(64);
    [one, two].into_iter().for_each(|stream| fill(x, 64, stream));
}

/// New pageable memory.
pub fn map(size: usize, rights: i32) -> u64 {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_POPULATE;
    unsafe { libc::mmap(std::ptr::null_mut(), size, rights, flags, -1, 0) as u64 }
}

/// New memory that the CPU can reach: "pinned", "managed" or "registered".
pub fn host_memory(kind: &str, size: usize) -> u64 {
    match kind {
        "pinned" => pinned_memory(size),
        "managed" => get!(cuMemAllocManaged(size, CU_MEM_ATTACH_GLOBAL)),
        _ => {
            let host = map(size, libc::PROT_READ | libc::PROT_WRITE);
            ok!(cuMemHostRegister_v2(host as _, size, 0));
            host
        }
    }
}

/// A kernel of `testing.cu` whose PTX is too long to be read, so that it is as closed as a library's.
pub fn closed(name: &std::ffi::CStr) -> CUfunction {
    function(load(&format!("{TESTING_PTX}{}", "\n".repeat(9 << 20))).unwrap(), name)
}

/// The watched part of the running test, without `curail run`.
pub fn alone(argument: &str) -> Command {
    let (mut command, thread) = (this_program(), std::thread::current());
    command.args([thread.name().unwrap(), "--exact", "--include-ignored", "--nocapture"]);
    command.env(ARGUMENT, argument);
    command
}

impl Program {
    pub fn with(mut self, options: &[&str]) -> Self {
        self.options.extend(options.iter().map(|&option| option.into()));
        self
    }

    pub fn fast(self) -> Self {
        self.with(&["--fast"])
    }

    /// The fast check without timing, which a run gets where kernels cannot be recorded.
    pub fn falling_back(mut self) -> Self {
        self.settings.push(("CURAIL_SIM_RECORDING", "0".into()));
        self.with(&["--sanitizer", "/proc/self/exe"])
    }

    /// The fast check with and without timing, which place their probes differently.
    pub fn in_both_fast_ways(self) -> [Self; 2] {
        [self.clone().fast(), self.falling_back()]
    }

    pub fn on_simulator(mut self, profile: &str) -> Self {
        self.settings
            .extend([("CURAIL_DRIVER", "sim".into()), ("CURAIL_SIM_PROFILE", profile.into())]);
        self
    }

    /// Keeps the GPU if the exact check works on it, and otherwise takes the simulator. It runs the program
    /// with this argument to find out.
    pub fn exact(self, argument: &str) -> Self {
        if self.run(argument).is_exact() { self } else { self.on_simulator("discrete") }
    }

    /// `curail run` of `inner`.
    pub fn command(&self, inner: &Command) -> Command {
        let mut command = curail();
        command
            .arg("run")
            .args(&self.options)
            .arg("--")
            .arg(inner.get_program())
            .args(inner.get_args());
        command.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.env_remove("CURAIL_SIM_PROFILE").envs(self.settings.iter().cloned());
        command
    }

    /// Runs `inner`, however it ends.
    pub fn watch(&self, inner: &Command) -> Run {
        let folder = Scratch::new("watched");
        let path = folder.join("report.json");
        let output =
            self.clone().with(&["--json", path.to_str().unwrap()]).command(inner).output().unwrap();
        let report = serde_json::from_slice(&fs::read(path).unwrap_or_default());
        Run { report: report.unwrap_or_else(|_| panic!("{}", text(&output.stderr))), output }
    }

    #[track_caller]
    pub fn run(&self, argument: &str) -> Run {
        let run = self.watch(&alone(argument));
        assert!(run.output.status.success(), "{argument}: {}", run.text());
        assert!(
            run.checked("driver_calls") > 0 && !run.text().contains("interposer failed"),
            "{}",
            run.text()
        );
        run
    }

    /// The program must print the same watched as alone, and end well both times.
    #[track_caller]
    pub fn runs_as_alone(&self, argument: &str) -> Run {
        let mut unwatched = alone(argument);
        unwatched.env_remove("CURAIL_SIM_PROFILE").envs(self.settings.iter().cloned());
        let unwatched = unwatched.output().unwrap();
        assert!(unwatched.status.success(), "{argument}: {}", text(&unwatched.stderr));
        self.in_both_ways(argument, |run| {
            let [expected, got] = [&unwatched, &run.output].map(|output| text(&output.stdout));
            let difference = expected.lines().zip(got.lines()).find(|(one, other)| one != other);
            assert_eq!((difference, expected.len()), (None, got.len()), "{argument}");
            run
        })
    }

    /// The program must get findings with just these codes, and its corrected twin none.
    #[track_caller]
    pub fn finds(&self, codes: &[&str]) -> Run {
        self.in_both_ways("fixed", |run| run.has(&[]));
        self.in_both_ways("racy", |run| run.has(codes))
    }

    /// Checks a run, and if it was exact also one with `--fast`. Returns the first.
    #[track_caller]
    pub fn in_both_ways(&self, argument: &str, check: impl Fn(Run) -> Run) -> Run {
        let run = check(self.run(argument));
        if run.is_exact() {
            assert_eq!(check(self.clone().fast().run(argument)).codes(), run.codes());
        }
        run
    }
}

impl Run {
    pub fn text(&self) -> String {
        text(&self.output.stderr)
    }

    pub fn findings(&self) -> &[Value] {
        self.report["findings"].as_array().unwrap()
    }

    pub fn is_exact(&self) -> bool {
        self.report["method"]["name"] == "exact"
    }

    pub fn doubtful(&self) -> &[Value] {
        self.report["doubtful"].as_array().unwrap()
    }

    pub fn checked(&self, what: &str) -> u64 {
        self.report["checked"][what].as_u64().unwrap()
    }

    pub fn codes(&self) -> BTreeSet<&str> {
        self.findings().iter().map(|finding| finding["code"].as_str().unwrap()).collect()
    }

    #[track_caller]
    pub fn has(self, codes: &[&str]) -> Self {
        assert_eq!(self.codes(), codes.iter().copied().collect(), "{}", self.text());
        self
    }

    /// The report must have each of these phrases, wherever its lines are broken.
    #[track_caller]
    pub fn says(self, phrases: &[&str]) -> Self {
        let words = self.text().split_whitespace().collect::<Vec<_>>().join(" ");
        for phrase in phrases {
            assert!(words.contains(phrase), "{phrase:?} is not in:\n{}", self.text());
        }
        self
    }
}
