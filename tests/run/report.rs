//! What the report says: places in the source, folding, suppressions and the timeline.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use curail_testing::command::{Scratch, curail, text};
use curail_testing::raw::*;
use curail_testing::{ok, skip};
use serde_json::Value;

use crate::watched::*;

const C_SOURCE: &str = include_str!("racy.cpp");
const PYTHON_SOURCE: &str = include_str!("racy.py");

/// The number of the line of `source` that ends with `mark`.
fn line(source: &str, mark: &str) -> usize {
    source.lines().position(|line| line.ends_with(mark)).unwrap() + 1
}

/// Builds `racy.cpp` as a program that is linked to `libcuda.so.1`, if there is a compiler.
fn build(folder: &Scratch, flags: &[&str]) -> Option<PathBuf> {
    let [source, stub, library, program] =
        ["racy é.cpp", "stub.c", "libcuda.so", "racy"].map(|name| folder.join(name));
    fs::write(&source, C_SOURCE).unwrap();
    let names = C_SOURCE.lines().filter_map(|line| line.strip_prefix("int cu")?.split('(').next());
    fs::write(&stub, names.map(|name| format!("void cu{name}(void) {{}}\n")).collect::<String>())
        .unwrap();
    let compiler = || Command::new(env::var_os("CXX").unwrap_or("c++".into()));
    let Ok(made) = compiler()
        .args(["-xc", "-shared", "-Wl,-soname,libcuda.so.1", "-o"])
        .args([&library, &stub])
        .status()
    else {
        skip("there is no C++ compiler");
        return None;
    };
    let built = compiler()
        .args(["-Wall", "-Wextra", "-Werror"])
        .args(flags)
        .args([&source, &library])
        .arg("-o")
        .arg(&program)
        .status();
    assert!(made.success() && built.unwrap().success());
    Some(program)
}

#[test]
fn a_finding_names_its_lines_and_folds_its_repeats() {
    let folder = Scratch::new("lines");
    for optimisation in ["-O0", "-O2"] {
        let Some(program) = build(&folder, &["-g", optimisation]) else { return };
        let run = Program::default().watch(&Command::new(program));
        let at = |what, mark| {
            format!("{what} at {}:{}", folder.join("racy é.cpp").display(), line(C_SOURCE, mark))
        };
        let run = run.has(&["stream-race", "cpu-race"]).says(&[
            &at("device memory, allocated", "allocated"),
            &at("a fill on stream 1", "filled"),
            &at("a download on stream 2", "downloaded"),
            &at("read by the CPU", "read"),
            &at("stream 1 was made", "made"),
            "found 2 races",
            "[stream-race], 10 times",
        ]);
        assert_eq!(run.findings()[0]["operations"][0]["place"]["function"], "camera::clear");
    }
}

#[test]
fn without_debug_information_it_names_the_function_or_the_file() {
    let folder = Scratch::new("bare");
    for (flag, place) in [("-g0", "at camera::clear in racy"), ("-s", "at racy+0x")] {
        let Some(program) = build(&folder, &[flag]) else { return };
        Program::default().watch(&Command::new(program)).says(&["found 2 races", place]);
    }
}

/// `CURAIL_TEST_PYTHONS` may list other interpreters, as `PATH` lists folders.
#[test]
fn a_finding_in_python_names_the_users_line() {
    let folder = Scratch::new("python");
    let script = folder.join("racy.py");
    fs::write(&script, PYTHON_SOURCE).unwrap();
    for python in env::split_paths(&env::var_os("CURAIL_TEST_PYTHONS").unwrap_or("python3".into()))
    {
        if Command::new(&python).arg("--version").output().is_err() {
            return skip("there is no Python");
        }
        let [first, second] =
            ["first", "second"].map(|mark| format!("racy.py:{} ", line(PYTHON_SOURCE, mark)));
        let run =
            Program::default().watch(Command::new(python).arg(&script)).says(&[&first, &second]);
        assert_eq!(run.findings()[0]["operations"][0]["place"]["function"], "clear");
    }
}

#[test]
fn a_suppression_names_a_function_a_file_or_a_line() {
    let folder = Scratch::new("suppressions");
    let Some(program) = build(&folder, &["-g"]) else { return };
    let rules = folder.join("rules.txt");
    let watched = Program::default().with(&[
        "--error-exitcode",
        "9",
        "--suppressions",
        rules.to_str().unwrap(),
    ]);
    let by_line = format!("race: racy é.cpp:{}", line(C_SOURCE, "read"));
    let saved_on_windows = "\u{feff}# On purpose.\r\n\r\n  race :\tclear \r\n";
    let cases: [(Vec<u8>, &[&str]); 8] = [
        ("race: camera::clear".into(), &["cpu-race"]),
        (saved_on_windows.into(), &["cpu-race"]),
        (saved_on_windows.encode_utf16().flat_map(u16::to_le_bytes).collect(), &["cpu-race"]),
        (by_line.into(), &["stream-race"]),
        ("cpu-race: *".into(), &["stream-race"]),
        ("race: *.cpp".into(), &[]),
        ("misuse: *\nrace: lear".into(), &["cpu-race", "stream-race"]),
        ("".into(), &["cpu-race", "stream-race"]),
    ];
    for (content, left) in cases {
        fs::write(&rules, content).unwrap();
        let run = watched.watch(&Command::new(&program)).has(left);
        assert_eq!(run.report["suppressed"], 2 - left.len());
        assert_eq!(run.output.status.code(), Some(if left.is_empty() { 0 } else { 9 }));
    }
    for (content, words) in
        [("#\r\nraces: clear".into(), "rules.txt:2: a rule is"), ("#".repeat(2 << 20), "1 MiB")]
    {
        fs::write(&rules, content).unwrap();
        let output = watched.command(&Command::new(&program)).output().unwrap();
        assert!(
            output.status.code() == Some(125) && text(&output.stderr).contains(words),
            "{output:?}"
        );
    }
}

#[test]
fn a_programs_name_stays_text() {
    let folder = Scratch::new("name");
    let Some(program) = build(&folder, &[]) else { return };
    let renamed = folder.join("\u{1b}[2J\nracy");
    fs::rename(program, &renamed).unwrap();
    let run = Program::default().watch(&Command::new(renamed)).says(&[r"\u{1b}[2J\nracy"]);
    assert!(!run.text().contains('\u{1b}'));
}

fn causes(overlap: &Value) -> String {
    overlap["devices"][0]["findings"].to_string()
}

#[test]
fn a_hidden_wait_is_named_and_the_saved_trace_says_the_same() {
    let program = twins(|gpu, streams, fixed| {
        for (round, temporary) in [4096; 12].map(device_memory).into_iter().enumerate() {
            launch(gpu.spin, streams[round % 2], &[3_000_000]);
            (!fixed).then(|| ok!(cuMemFree_v2(temporary)));
        }
    });
    let (program, folder) = (program.on_simulator("discrete"), Scratch::new("trace"));
    assert!(!causes(&program.run("fixed").report["overlap"]).contains("host-wait"));
    let trace = folder.join("trace.json");
    let run = program
        .with(&["--trace", trace.to_str().unwrap()])
        .run("racy")
        .says(&["[host-wait]", "cuMemFree"]);
    let saved = curail().args(["explain", "--json"]).arg(trace).output().unwrap();
    assert_eq!(
        causes(&serde_json::from_slice(&saved.stdout).unwrap()),
        causes(&run.report["overlap"])
    );
}

#[test]
fn copies_to_pageable_memory_are_named() {
    let program = twins(|gpu, streams, _| {
        let (x, mut pageable) = (streams.map(|_| device_memory(8 << 20)), vec![0_u8; 8 << 20]);
        for round in 0..12 {
            launch(gpu.spin, streams[round % 2], &[400_000]);
            ok!(cuMemcpyDtoHAsync_v2(
                pageable.as_mut_ptr().cast(),
                x[round % 2],
                8 << 20,
                streams[round % 2]
            ));
        }
    });
    program.on_simulator("discrete").run("racy").has(&[]).says(&["[pageable-memory]"]);
}

#[test]
fn a_long_run_is_timed_only_if_that_is_asked_for() {
    let program = twins(|gpu, [one, _], _| (0..5000).for_each(|_| launch(gpu.spin, one, &[0])));
    assert!(program.run("fixed").says(&["add --trace FILE"]).report["overlap"].is_null());
    let run = program.with(&["--trace", "/dev/null"]).run("fixed");
    assert_eq!(run.report["overlap"]["devices"][0]["operations"], 5000);
}
