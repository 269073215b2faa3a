//! `curail explain` on traces in the two formats of PyTorch's profiler.

use serde_json::{Value, json};

use crate::command::{codes, text};
use crate::explain_files::{assert_refused, gzipped, report, run};

/// The profiler counts microseconds from 1970.
const ORIGIN: f64 = 1.7e15;

/// A trace that is being made up, in the old format or the new one.
struct Profile {
    is_old: bool,
    events: Vec<Value>,
}

impl Profile {
    fn host(&mut self, category: [&str; 2], name: &str, [start, length]: [f64; 2]) -> usize {
        let (number, tid) = (self.events.len(), if self.is_old { json!("77") } else { json!(77) });
        self.events.push(json!({"ph": "X", "cat": category[usize::from(!self.is_old)], "name": name,
            "pid": 77, "tid": tid, "ts": ORIGIN + start, "dur": length, "args": {"correlation": number}}));
        number
    }

    fn call(&mut self, name: &str, time: [f64; 2]) -> usize {
        self.host(["Runtime", "cuda_runtime"], name, time)
    }

    fn work(&mut self, call: usize, name: &str, stream: u32, [start, length]: [f64; 2]) {
        let category = if name.starts_with("Memcpy") {
            ["Memcpy", "gpu_memcpy"]
        } else {
            ["Kernel", "kernel"]
        };
        let tid = if self.is_old { json!(format!("stream {stream}")) } else { json!(stream) };
        self.events.push(json!({"ph": "X", "cat": category[usize::from(!self.is_old)], "name": name,
            "pid": 0, "tid": tid, "ts": ORIGIN + start, "dur": length,
            "args": {"device": 0, "stream": stream, "correlation": call, "grid": [1, 1, 1], "block": [32, 1, 1],
                "bytes": 8 << 20, "memory bandwidth (GB/s)": 8.25}}));
    }

    fn kernel(&mut self, stream: u32, start: f64) {
        let call = self.call("cudaLaunchKernel", [start, 4.0]);
        self.work(call, "gemm", stream, [start + 5.0, 1000.0]);
    }
}

/// Ten rounds of `length`, each of which `round` fills from its start.
fn rounds(length: f64, round: impl Fn(&mut Profile, u32, f64)) -> [String; 2] {
    [true, false].map(|is_old| {
        let mut profile = Profile { is_old, events: Vec::new() };
        (0..10).for_each(|number| round(&mut profile, 7 + number % 2, f64::from(number) * length));
        let device =
            json!({"id": 0, "name": "A100", "numSms": 108, "maxThreadsPerMultiprocessor": 2048});
        json!({"schemaVersion": 1, "deviceProperties": [device], "traceEvents": profile.events})
            .to_string()
    })
}

#[test]
fn both_formats_give_the_times_and_a_wait_of_the_host() {
    for trace in rounds(1010.0, |profile, stream, start| {
        profile.kernel(stream, start);
        profile.call("cudaStreamSynchronize", [start + 5.0, 1003.0]);
    }) {
        let explained = report(&trace, &[]);
        let figures = ["operations", "streams", "busy_us", "kernel_us"]
            .map(|key| explained["devices"][0][key].as_f64());
        assert_eq!(figures, [10.0, 2.0, 1e4, 1e4].map(Some));
        assert_eq!(codes(&explained), ["host-wait"]);
        assert_eq!(report(gzipped(&trace), &[]), explained);
        assert_eq!(report(format!("\u{feff}{trace}\r\n"), &[]), explained);
    }
}

#[test]
fn a_slow_loader_is_named() {
    for trace in rounds(9000.0, |profile, _, start| {
        profile.host(["Operator", "user_annotation"], "DataLoader.__next__", [start, 7900.0]);
        profile.kernel(7, start + 7900.0);
    }) {
        let explained = report(trace, &[]);
        assert_eq!(codes(&explained), ["slow-host"]);
        assert!(explained.to_string().contains("DataLoader.__next__"), "{explained}");
    }
}

#[test]
fn copies_to_pageable_memory_are_named() {
    for trace in rounds(2020.0, |profile, stream, start| {
        profile.kernel(stream, start);
        let call = profile.call("cudaMemcpyAsync", [start + 6.0, 2010.0]);
        profile.work(call, "Memcpy DtoH (Device -> Pageable)", stream, [start + 1006.0, 1000.0]);
    }) {
        assert_eq!(codes(&report(trace, &[])), ["pageable-memory"]);
    }
}

#[test]
fn pageable_uploads_between_kernels_are_blamed_on_their_memory_and_pinned_ones_are_not() {
    for (memory, length, expected) in
        [("Pageable", 900.0, Some("pageable-memory")), ("Pinned", 100.0, None)]
    {
        for trace in rounds(1002.0 + length, |profile, _, start| {
            let [copy, launch] = ["cudaMemcpyAsync", "cudaLaunchKernel"]
                .map(|name| profile.call(name, [start / 100.0, 1.0]));
            profile.work(
                copy,
                &format!("Memcpy HtoD ({memory} -> Device)"),
                7,
                [start + 500.0, length],
            );
            profile.work(launch, "gemm", 7, [start + 501.0 + length, 1000.0]);
        }) {
            let explained = report(trace, &[]);
            assert_eq!(codes(&explained).first().copied(), expected, "{explained:#}");
        }
    }
}

#[test]
fn older_and_sloppier_forms_read_the_same() {
    for trace in rounds(1010.0, |profile, stream, start| {
        profile.kernel(stream, start);
        profile.host(["Operator", "cpu_op"], r#"NaN \" inf \\"#, [start, 1.0]);
    }) {
        let parsed: Value = serde_json::from_str(&trace).unwrap();
        let unversioned = json!({"traceEvents": parsed["traceEvents"]}).to_string();
        let expected = report(&unversioned, &[]);
        assert_eq!(expected["devices"][0]["kernel_us"], 1e4);
        assert_eq!(report(parsed["traceEvents"].to_string(), &[]), expected);
        for non_number in ["NaN", "-nan", "inf", "-Infinity"] {
            assert_eq!(report(unversioned.replace("8.25", non_number), &[]), expected);
        }
    }
    let on_the_cpu = r#"[{"ph": "X", "cat": "Operator", "name": "aten::add", "ts": 1, "dur": 2}]"#;
    assert!(text(&run(on_the_cpu, &[]).stdout).contains("no GPU work"));
}

#[test]
fn a_profile_without_gpu_work_says_so() {
    for trace in rounds(10.0, |profile, _, start| {
        _ = profile.host(["Operator", "cpu_op"], "aten::add", [start, 5.0])
    }) {
        let output = run(trace, &[]);
        assert!(
            output.status.success() && text(&output.stdout).contains("no GPU work"),
            "{output:?}"
        );
    }
}

#[test]
fn a_damaged_profile_is_refused() {
    for trace in rounds(1010.0, |profile, stream, start| profile.kernel(stream, start)) {
        assert_refused(run(&trace[..trace.len() / 2], &[]), "truncated");
        assert_refused(run(trace.replace("\"dur\":1000.0", "\"dur\":-1"), &[]), "out of range");
    }
}
