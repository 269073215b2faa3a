//! The check's time and memory grow with the job.

use std::time::Instant;

use curail_testing::command::text;
use curail_testing::raw::*;
use curail_testing::{Random, get, ok};

use crate::watched::*;

/// A figure of this process from `/proc`, in KiB.
fn memory(field: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

/// How many times as long a job takes at ten times the size.
fn growth(program: &Program, size: usize) -> f64 {
    let [small, large] = [size, 10 * size].map(|size| {
        let start = Instant::now();
        program.run(&size.to_string()).has(&[]);
        start.elapsed().as_secs_f64()
    });
    println!("measured: {small:.2} s for {size}, and {large:.2} s for ten times that");
    large / small
}

#[test]
#[ignore = "it measures time"]
fn forks_and_joins_over_a_thousand_streams_take_linear_time_and_little_memory() {
    let program = program(|count| {
        let (_gpu, main, count) = (Gpu::take(), stream(), count.parse().unwrap());
        let (x, branches) =
            (device_memory(256 * count), Vec::from_iter((0..count).map(|_| stream())));
        let [fork, join] = [main; 2].map(event_on);
        for _ in 0..20 {
            fill(x, 256 * count, main);
            ok!(cuEventRecord(fork, main));
            for (at, &branch) in (x..).step_by(256).zip(&branches) {
                ok!(cuStreamWaitEvent(branch, fork, 0));
                fill(at, 256, branch);
                ok!(cuEventRecord(join, branch));
                ok!(cuStreamWaitEvent(main, join, 0));
            }
        }
        ok!(cuCtxSynchronize());
        assert!(memory("VmHWM:") < 300 << 10, "{} KiB", memory("VmHWM:"));
    });
    assert!(growth(&program, 100) < 20.0);
}

#[test]
#[ignore = "it measures time"]
fn jetsons_rules_take_linear_time_in_the_allocations() {
    let program = program(|count| {
        let (gpu, one) = (Gpu::take(), stream());
        let managed = |_| get!(cuMemAllocManaged(256, CU_MEM_ATTACH_GLOBAL));
        for x in Vec::<u64>::from_iter((0..count.parse().unwrap()).map(managed)) {
            gpu.add(one, x, x, 1);
            ok!(cuStreamSynchronize(one));
        }
    });
    assert!(growth(&program.on_simulator("discrete").with(&["--as", "jetson"]), 1000) < 20.0);
}

#[test]
#[ignore = "it takes a minute"]
fn memory_stays_flat_over_ten_million_calls() {
    // The host never waits, so nothing tells the check that old work is over.
    let program = twins(|gpu, [one, two], _| {
        let (x, events) = (device_memory(1 << 20), [one, two].map(event_on));
        let run = |rounds: u64| {
            for round in 0..rounds {
                let (at, this, other) =
                    (x + round % 100_000 * 4, round as usize % 2, 1 - round as usize % 2);
                ok!(cuStreamWaitEvent([one, two][this], events[other], 0));
                if round % 8 < 2 {
                    gpu.add([one, two][this], at, at, 1)
                } else {
                    fill(at, 4, [one, two][this])
                }
                ok!(cuEventRecord(events[this], [one, two][this]));
                current();
                current();
            }
            memory("VmRSS:")
        };
        let (early, late) = (run(400_000), run(1_600_000));
        println!("measured: {early} KiB after two million calls, {late} KiB after ten");
        assert!(late < early + 4096, "{early} KiB grew to {late}");
    });
    let run = program.fast().run("fixed").has(&[]);
    assert!(run.checked("driver_calls") >= 10_000_000);
    print_figure(&run);
}

#[test]
#[ignore = "it takes a minute"]
fn memory_stays_flat_over_a_million_recorded_launches() {
    // The host never waits. Each thousandth launch touches scattered words, and others each time.
    let program = twins(|gpu, [one, _], is_wanted| {
        if !is_wanted {
            return;
        }
        let (visit, x) = (function(gpu.testing, c"visit"), device_memory(4 << 20));
        let random = &mut Random::new(0);
        let indices = (0..20_000).flat_map(|_| (random.below(1 << 20) as u32).to_ne_bytes());
        let [table, indices] =
            [x.to_ne_bytes().into(), Vec::from_iter(indices)].map(|it| upload(&it, one));
        let run = |launches: std::ops::Range<u64>| {
            for launch_number in launches {
                match launch_number % 1000 {
                    0 => launch(visit, one, &[table, indices + launch_number / 250, 0, 0, 2000, 0]),
                    _ => gpu.add(one, x, x + launch_number % 100_000 * 4, 1),
                }
            }
            memory("VmRSS:")
        };
        let (early, late) = (run(0..300_000), run(300_000..1_000_000));
        println!("measured: {early} KiB after 300,000 launches, {late} KiB after a million");
        assert!(late < early + 8192, "{early} KiB grew to {late}");
    });
    let run = program.exact("empty").run("fixed").has(&[]);
    assert_eq!(run.checked("launches_recorded"), 1_000_000);
    print_figure(&run);
}

fn print_figure(run: &Run) {
    let output = text(&run.output.stdout);
    println!("{}", &output[output.find("measured").unwrap()..].lines().next().unwrap());
}
