//! `--as jetson`, and the same rules on a GPU that really has them.

use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::Ordering::SeqCst;

use curail_testing::raw::*;
use curail_testing::{get, ok};

use crate::watched::*;

const JETSON: &[&str] = &["jetson"];
const AS_JETSON: &[&str] = &["--as", "jetson"];

fn managed(attachment: u32) -> u64 {
    get!(cuMemAllocManaged(PAGES, attachment))
}

#[test]
fn the_program_sees_no_concurrent_managed_access() {
    let program = twins(|_, _, _| {
        println!("access: {}", attribute(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS))
    });
    for (options, seen) in [(&[][..], "access: 1"), (AS_JETSON, "access: 0")] {
        let run = program.clone().on_simulator("discrete").with(options).run("fixed");
        assert!(String::from_utf8_lossy(&run.output.stdout).contains(seen));
    }
}

#[test]
fn unrelated_work_makes_global_memory_a_segfault() {
    let program = twins(|gpu, [one, _], fixed| {
        let memory = managed(if fixed { CU_MEM_ATTACH_HOST } else { CU_MEM_ATTACH_GLOBAL });
        launch(gpu.spin, one, &[1_000_000]);
        word(memory).store(5, SeqCst);
        assert_eq!(word(memory).load(SeqCst), 5);
    });
    program.clone().with(AS_JETSON).finds(JETSON).says(&[
        "is a segfault",
        "spin",
        "cudaStreamAttachMemAsync",
    ]);
    program.clone().on_simulator("discrete").run("racy").has(&[]);

    // On the board itself, the program dies unless it is watched.
    let mut unwatched = alone("racy");
    unwatched.env("CURAIL_DRIVER", "sim").env("CURAIL_SIM_PROFILE", "jetson-nano");
    assert_eq!(unwatched.output().unwrap().status.signal(), Some(libc::SIGSEGV));
    program.on_simulator("jetson-nano").finds(JETSON);
}

#[test]
fn memory_that_is_attached_to_a_stream_needs_a_wait_for_that_one() {
    let program = twins(|gpu, [one, two], fixed| {
        let memory = managed(CU_MEM_ATTACH_HOST);
        ok!(cuStreamAttachMemAsync(one, memory, 0, CU_MEM_ATTACH_SINGLE));
        [one, two].into_iter().for_each(|stream| launch(gpu.spin, stream, &[1_000_000]));
        ok!(cuStreamSynchronize(if fixed { one } else { two }));
        word(memory).load(SeqCst);
    });
    program.with(AS_JETSON).finds(JETSON).says(&["since the memory is attached to that stream"]);
}

/// The founding case of inference on two streams.
#[test]
fn the_gpu_may_use_memory_only_from_where_it_is_attached() {
    let program = twins(|gpu, [one, two], fixed| {
        let input = managed(CU_MEM_ATTACH_HOST);
        let output = managed(CU_MEM_ATTACH_HOST);
        fixed.then(|| ok!(cuStreamAttachMemAsync(one, input, 0, CU_MEM_ATTACH_SINGLE)));
        ok!(cuStreamAttachMemAsync(if fixed { one } else { two }, output, 0, CU_MEM_ATTACH_SINGLE));
        gpu.add(one, input, output, 1);
    });
    let phrases = ["attached to the host; attach it to stream 1", "attached to stream 2"];
    program.clone().with(AS_JETSON).finds(JETSON).says(&phrases);

    // On the board itself, the kernel faults as it does alone.
    let on_board = program.on_simulator("jetson-nano");
    on_board.run("fixed").has(&[]);
    on_board.watch(&alone("racy")).has(&["jetson", "failed-call"]).says(&phrases);
}

#[test]
fn each_of_several_neighbours_is_reported() {
    let program = twins(|gpu, [one, _], _| {
        let first = managed(CU_MEM_ATTACH_GLOBAL);
        let second = managed(CU_MEM_ATTACH_GLOBAL);
        launch(gpu.spin, one, &[1_000_000]);
        word(first).load(SeqCst);
        word(second).load(SeqCst);
    });
    assert_eq!(program.with(AS_JETSON).run("racy").has(JETSON).findings().len(), 2);
}

#[test]
fn an_idle_one_of_many_allocations_is_guarded_too() {
    let program = twins(|gpu, [one, _], _| {
        let all: Vec<_> = (0..200).map(|_| managed(CU_MEM_ATTACH_GLOBAL)).collect();
        // On a GPU they are neighbours, and share one guard. The simulator leaves a gap after each, so
        // there each needs its own, and the budget for guards lasts for fewer rounds.
        let rounds = if curail_testing::sim::is_simulator() { 50 } else { 100 };
        for round in 1..=rounds {
            gpu.add(one, all[199], all[199], 1);
            (round == rounds).then(|| word(all[0]).load(SeqCst));
            ok!(cuStreamSynchronize(one));
        }
    });
    program.with(AS_JETSON).run("racy").has(JETSON);
}

#[test]
fn a_prefetch_is_reported() {
    let program = twins(|_, [one, _], fixed| {
        let memory = managed(CU_MEM_ATTACH_GLOBAL);
        (!fixed).then(|| ok!(cuMemPrefetchAsync(memory, PAGES, 0, one)));
    });
    program.with(AS_JETSON).finds(JETSON).says(&["a prefetch fails"]);
}

/// The founding case of a board with one copy engine.
#[test]
fn one_copy_engine_is_named_when_depth_first_order_blocks_it() {
    const SIZE: usize = 10 << 20;
    let program = twins(|gpu, _, fixed| {
        let lanes = [(); 4].map(|()| (stream(), pinned_memory(SIZE), device_memory(SIZE)));
        let step = |stage: usize, lane: usize| match (stage, lanes[lane]) {
            (0, (stream, host, x)) => copy(x, host, SIZE, stream),
            (1, (stream, ..)) => launch(gpu.spin, stream, &[2_000_000]),
            (_, (stream, host, x)) => copy(host, x, SIZE, stream),
        };
        (0..12).for_each(|at| if fixed { step(at / 4, at % 4) } else { step(at % 3, at / 3) });
    });
    let program = program.on_simulator("jetson-nano").fast();
    let [racy, fixed] = ["racy", "fixed"]
        .map(|twin| program.run(twin).has(&[]).report["overlap"]["devices"][0].take());
    assert_eq!(racy["findings"][0]["code"], "one-copy-engine");
    assert!(
        racy["overlap"].as_f64() < Some(1.05) && fixed["overlap"].as_f64() > Some(1.4),
        "{racy}{fixed}"
    );
}
