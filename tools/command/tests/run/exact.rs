//! The exact check, which goes by the bytes that kernels really touch.

use std::fs::File;
use std::io::Read;
use std::os::fd::FromRawFd;
use std::process::Stdio;
use std::ptr::{null, null_mut};
use std::sync::atomic::Ordering::SeqCst;

use curail_testing::command::text;
use curail_testing::raw::*;
use curail_testing::{Random, eventually, get, ok};
use serde_json::json;

use crate::watched::*;

const RACE: &[&str] = &["stream-race"];

fn first_line(run: &Run) -> String {
    run.text().lines().find(|line| line.starts_with("curail:")).unwrap().into()
}

#[test]
fn the_first_line_and_the_data_say_which_check_was_used() {
    let program = twins(|gpu, [one, _], _| launch(gpu.spin, one, &[0]));
    let simulated = program.clone().on_simulator("discrete");
    let exact = simulated.run("fixed").says(&["An exact run gives no advice on speed"]);
    assert!(first_line(&exact).ends_with("(exact check)"), "{}", exact.text());
    assert_eq!(exact.report["method"], json!({"name": "exact", "reason": null, "remedy": null}));
    assert!(exact.report["overlap"].is_null() && exact.checked("launches_recorded") == 1);

    for options in [&["--fast"][..], &["--trace", "/dev/null"]] {
        let fast = simulated.clone().with(options).run("fixed");
        assert!(first_line(&fast).ends_with("(fast check)"), "{}", fast.text());
        assert_eq!(fast.report["method"], json!({"name": "fast", "reason": null, "remedy": null}));
        assert!(fast.report["overlap"].is_object() && fast.checked("launches_recorded") == 0);
    }

    let is_simulated = curail_testing::sim::is_simulator();
    let why = if is_simulated { "told not to record" } else { "cannot record kernels here" };
    let unasked = program.falling_back().run("fixed").says(&[why, "This run was not timed"]);
    assert!(unasked.report["overlap"].is_null());
    let [reason, remedy] = ["reason", "remedy"].map(|key| &unasked.report["method"][key]);
    let ending = format!("because {}; {})", reason.as_str().unwrap(), remedy.as_str().unwrap());
    assert!(first_line(&unasked).ends_with(&ending), "{}", unasked.text());
}

#[test]
fn a_sanitizer_library_that_is_no_file_is_refused() {
    for path in ["/nonexistent.so", "/"] {
        let output = Program::default()
            .with(&["--sanitizer", path])
            .command(&shell("true"))
            .output()
            .unwrap();
        let refusal = format!("cannot use {path} as the Sanitizer library");
        assert!(output.status.code() == Some(125) && text(&output.stderr).contains(&refusal));
    }
}

#[test]
fn a_kernel_without_ptx_is_seen_by_its_bytes() {
    let program = twins(|_, [one, two], fixed| {
        let (visit, x) = (closed(c"visit"), device_memory(4096));
        let table = upload(&x.to_ne_bytes(), one);
        launch(visit, one, &[table, 0, 1, 2, 100, 1]);
        fill(x + if fixed { 400 } else { 404 }, 4, two);
    });
    let program = program.exact("fixed");
    program.run("fixed").has(&[]);
    let run = program.run("racy").has(RACE).says(&["1. Race between", "bytes 404..408 of"]);
    assert!(run.findings()[0]["guess"].is_null() && !run.text().contains("without PTX"));
}

/// The gate keeps the check behind the program while the memory is freed and its address is reused.
#[test]
fn a_recording_is_read_by_the_memory_that_there_was_at_its_launch() {
    let program = twins(|gpu, [one, two], fixed| {
        let (visit, table) = (function(gpu.testing, c"visit"), device_memory(8));
        let gate = gpu.gate(stream());
        let x: u64 = get!(cuMemAllocAsync(4000, one));
        ok!(cuMemcpyHtoDAsync_v2(table, (&raw const x).cast(), 8, one));
        ok!(cuStreamSynchronize(one));
        launch(visit, one, &[table, 0, 0, 1, 10, 1]);
        fill(x, 4, if fixed { one } else { two });
        order(two, one);
        ok!(cuMemFreeAsync(x, one));
        ok!(cuStreamSynchronize(one));
        let y: u64 = get!(cuMemAllocAsync(3000, one));
        fill(y, 3000, one);
        gate.open();
    });
    let program = program.exact("fixed");
    program.run("fixed").has(&[]);
    assert_eq!(program.run("racy").has(RACE).findings()[0]["memory"]["size"], 4000);
}

#[test]
fn a_kernel_that_never_ends_is_checked_in_the_fast_way_and_counted() {
    let program = program(|_| {
        let (gpu, [one, two], x) = (Gpu::take(), [stream(), stream()], device_memory(4));
        launch(gpu.spin, one, &[20_000_000_000]);
        gpu.add(one, x, x, 1);
        fill(x, 4, two);
    });
    let run = program.on_simulator("discrete").run("racy").has(RACE);
    assert_eq!((run.checked("launches_recorded"), run.checked("launches_by_code")), (0, 2));
    assert!(run.says(&["2 kernels ran unrecorded"]).is_exact());
}

#[test]
fn an_early_read_is_reported_even_if_the_program_then_dies() {
    let program = program(|argument| {
        let (gpu, one, result) = (Gpu::take(), stream(), pinned_memory(4));
        let x = device_memory(4);
        launch(gpu.spin, one, &[300_000_000]);
        match argument {
            "kernel" | "lives" => gpu.add(one, x, result, 1),
            _ => copy(result, x, 4, one),
        }
        word(result).load(SeqCst);
        if argument != "lives" {
            unsafe { libc::raise(libc::SIGKILL) };
        }
        ok!(cuCtxSynchronize());
    });
    for argument in ["kernel", "copy", "lives"] {
        let run = program.clone().on_simulator("discrete").watch(&alone(argument));
        assert_eq!(run.has(&["cpu-race"]).findings()[0]["count"], 1, "{argument}");
    }
}

#[test]
fn a_graph_is_checked_as_its_nodes_are_changed_and_disabled() {
    let program = program(|steps| {
        let (gpu, [one, two]) = (Gpu::take(), [stream(), stream()]);
        let [x, y] = [64; 2].map(device_memory);
        let fill_of = |dst| CUDA_MEMSET_NODE_PARAMS {
            dst,
            pitch: 0,
            value: 1,
            elementSize: 4,
            width: 16,
            height: 1,
        };
        let graph_that_fills = |target| {
            let graph = get!(cuGraphCreate(0));
            (graph, get!(cuGraphAddMemsetNode(graph, null(), 0, &fill_of(target), gpu.context)))
        };
        let (graph, node): (CUgraph, CUgraphNode) = graph_that_fills(x);
        let executable: CUgraphExec = get!(cuGraphInstantiateWithFlags(graph, 0));
        for step in steps.split(' ') {
            match step {
                "set" => {
                    ok!(cuGraphExecMemsetNodeSetParams(executable, node, &fill_of(y), gpu.context))
                }
                "update" => ok!(cuGraphExecUpdate_v2(
                    executable,
                    graph_that_fills(y).0,
                    &mut Default::default()
                )),
                _ => ok!(cuGraphNodeSetEnabled(executable, node, (step == "enable").into())),
            }
        }
        ok!(cuGraphLaunch(executable, one));
        fill(y, 64, two);
        ok!(cuCtxSynchronize());
    });
    for steps in ["set", "update", "disable set enable", "disable update enable"] {
        program.in_both_ways(steps, |run| run.has(RACE));
    }
    for steps in ["enable", "set disable", "disable set", "disable update", "update disable"] {
        program.in_both_ways(steps, |run| run.has(&[]));
    }
}

#[test]
fn a_flag_that_a_fill_sets_is_only_doubted_and_what_it_orders_is_counted() {
    let program = twins(|gpu, [one, two], _| {
        let [flag, x] = [0_u32; 2].map(|zero| upload(&zero.to_ne_bytes(), one));
        launch(function(gpu.testing, c"wait_for_flag"), two, &[flag, 10_000_000_000]);
        fill(x, 4, two);
        fill(x, 4, one);
        fill(flag, 4, one);
    });
    let run = program.exact("fixed").run("fixed").has(&[]).says(&[
        "read atomically by the kernel wait_for_flag",
        "may be waiting for the other operation to set a flag",
        "1 conflict counted as ordered",
    ]);
    assert_eq!(run.doubtful().len(), 1);
}

#[test]
fn a_race_behind_a_kernel_that_polls_is_reported_though_the_host_never_waits_for_it() {
    let program = program(|_| {
        let (gpu, [one, two]) = (Gpu::take(), [stream(), stream()]);
        let [flag, x] = [1_u32; 2].map(|set| upload(&set.to_ne_bytes(), one));
        launch(function(gpu.testing, c"wait_for_flag"), two, &[flag, 0]);
        fill(x, 4, two);
        fill(x, 4, one);
        // A call that asks whether the kernel has ended would count as a wait.
        let has_ended = pinned_memory(4);
        word(has_ended).store(0, SeqCst);
        copy(has_ended, flag, 4, two);
        eventually("the kernel ends", || word(has_ended).load(SeqCst) == 1);
    });
    program.exact("fixed").run("racy").has(RACE);
}

#[test]
fn a_long_kernel_is_given_up_before_the_recordings_behind_it_fill_the_memory() {
    let program = twins(|gpu, [one, two], _| {
        let (visit, x) = (function(gpu.testing, c"visit"), device_memory(16 << 20));
        let random = &mut Random::new(0);
        let indices = (0..1 << 16).flat_map(|_| (random.below(1 << 22) as u32).to_ne_bytes());
        let [table, indices] =
            [x.to_ne_bytes().into(), Vec::from_iter(indices)].map(|it| upload(&it, one));
        let gate = gpu.gate(two);
        // Each launch has about 65,000 scattered runs of bytes, which take 1 MiB or more.
        for _ in 0..80 {
            assert_eq!(launch_as(visit, (256, 256), one, &[table, indices, 0, 0, 1 << 16, 1]), 0);
        }
        ok!(cuStreamSynchronize(one));
        current();
        gate.open();
    });
    let run = program.on_simulator("discrete").run("fixed").has(&[]);
    assert_eq!((run.checked("launches_recorded"), run.checked("launches_by_code")), (80, 1));
}

/// The kernel that never ends keeps all later work from being checked until the exit.
#[test]
fn a_terminal_shows_the_progress_of_a_check_that_outlasts_the_program() {
    let program = program(|_| {
        let (gpu, random) = (Gpu::take(), &mut Random::new(0));
        let (visit, x, streams) = (
            function(gpu.testing, c"visit"),
            device_memory(32 << 20),
            [(); 120].map(|()| stream()),
        );
        let table = upload(&x.to_ne_bytes(), streams[0]);
        // The streams write interleaved words, so each pair of their long lists has to be compared.
        let indices = std::array::from_fn::<_, 120, _>(|own| {
            let words = (0..1 << 12).map(|_| (random.below(1 << 16) * 128 + own) as u32);
            upload(&Vec::from_iter(words.flat_map(u32::to_ne_bytes)), streams[0])
        });
        std::mem::forget(gpu.gate(stream()));
        for (stream, indices) in streams.into_iter().zip(indices).cycle().take(480) {
            assert_eq!(launch_as(visit, (16, 256), stream, &[table, indices, 0, 0, 1 << 12, 1]), 0);
        }
        streams.into_iter().for_each(|stream| ok!(cuStreamSynchronize(stream)));
    });
    let mut command = program.on_simulator("discrete").command(&alone(""));
    let (mut screen, mut terminal) = (0, 0);
    assert_eq!(unsafe { libc::openpty(&mut screen, &mut terminal, null_mut(), null(), null()) }, 0);
    let [mut screen, terminal] = [screen, terminal].map(|it| unsafe { File::from_raw_fd(it) });
    let mut child = command.stdout(Stdio::null()).stderr(terminal).spawn().unwrap();
    drop(command);
    let mut shown = Vec::new();
    // Reading a terminal that has been closed ends with an error.
    _ = screen.read_to_end(&mut shown);
    let shown = text(&shown);
    println!("{shown:?}");
    assert!(child.wait().unwrap().success(), "{shown}");
    assert!(shown.contains("the program has ended; operations left to check: "), "{shown}");
    assert!(shown.contains("\x1b[Kcurail: found no race"), "{shown}");
}

#[test]
fn a_race_is_reported_however_the_program_ends_right_after_it() {
    let program = program(|ending| {
        let (gpu, [one, two], x) = (Gpu::take(), [stream(), stream()], device_memory(64));
        for stream in [one, two] {
            launch(gpu.spin, stream, &[50_000_000]);
            gpu.add(stream, x, x, 1);
        }
        if ending == "abort" {
            ok!(cuCtxSynchronize());
            std::process::abort();
        }
        ok!(cuDevicePrimaryCtxReset_v2(0));
    });
    let program = program.exact("reset");
    for ending in ["abort", "reset"] {
        let run = program.watch(&alone(ending)).has(RACE);
        assert_eq!(run.checked("launches_recorded"), 4, "{ending}: {}", run.text());
    }
}
