//! The probes by which the fast check sees that a kernel without PTX writes. A probe's second half runs some
//! time after its kernel, and must not be misled by what happens in between.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use curail_testing::command::text;
use curail_testing::raw::*;
use curail_testing::{cu, eventually, get, ok};

use crate::watched::*;

const RACE: &[&str] = &["stream-race"];
/// A kernel that is queued behind a spin of this length is unfinished while the test queues more work.
const BUSY_NS: u64 = 50_000_000;

fn zeroed<const N: usize>() -> [u64; N] {
    let all = [4096; N].map(device_memory);
    all.iter().for_each(|&memory| ok!(cuMemsetD8_v2(memory, 0, 4096)));
    ok!(cuCtxSynchronize());
    all
}

/// This is a race only if `add` has been taken to write its source.
fn read_on_two_streams(add: CUfunction, [one, two]: [CUstream; 2]) {
    ok!(cuCtxSynchronize());
    let [source, y, z] = zeroed();
    launch(add, one, &[source, y, 1, 32]);
    launch(add, two, &[source, z, 1, 32]);
}

unsafe extern "C" fn overwrite(address: *mut c_void) {
    word(address.addr() as u64).store(7, SeqCst);
}

#[test]
fn a_later_write_of_a_kernels_source_is_not_taken_for_its_own() {
    let program = program(|writer| {
        let (gpu, [one, two, three]) = (Gpu::take(), [(); 3].map(|()| stream()));
        let (add, [x, y, z]) = (closed(c"add_scalar"), zeroed());
        let source = if writer.starts_with("the CPU") { host_memory("managed", PAGES) } else { x };
        let mut graph = std::ptr::null_mut();
        ok!(cuStreamBeginCapture_v2(two, CU_STREAM_CAPTURE_MODE_GLOBAL));
        launch(add, two, &[z, source, 7, 32]);
        ok!(cuStreamEndCapture(two, &mut graph));
        let graph = get!(cuGraphInstantiateWithFlags(graph, 0));

        if writer == "a fill behind a flag" {
            ok!(cuStreamWaitValue32_v2(two, z + 2048, 1, CU_STREAM_WAIT_VALUE_EQ));
            fill(source, 4, two);
        }
        launch(gpu.spin, one, &[BUSY_NS]);
        launch(add, one, &[source, y, 1, 32]);
        [two, three].into_iter().for_each(|later| order(one, later));
        match writer {
            "a fill" => fill(source, 4, two),
            "a graph" => ok!(cuGraphLaunch(graph, two)),
            // The first kernel that follows is slow to start, so the writer cannot rely on its second half.
            "the second of two kernels" => {
                ok!(cuStreamWaitValue32_v2(two, z + 2048, 1, CU_STREAM_WAIT_VALUE_EQ));
                launch(gpu.spin, two, &[0]);
                gpu.add(three, z, source, 7);
                ok!(cuStreamWriteValue32_v2(three, z + 2048, 1, 0));
            }
            "a fill behind a flag" => ok!(cuStreamWriteValue32_v2(one, z + 2048, 1, 0)),
            "the CPU after a wait" => {
                ok!(cuStreamSynchronize(two));
                word(source).store(7, SeqCst);
            }
            _ => ok!(cuLaunchHostFunc(two, Some(overwrite), source as _)),
        }
        read_on_two_streams(add, [one, two]);
        ok!(cuCtxSynchronize());
    });
    let ways = program.in_both_fast_ways();
    for writer in [
        "a fill",
        "a fill behind a flag",
        "a graph",
        "the second of two kernels",
        "the CPU after a wait",
        "the CPU in a host function",
    ] {
        for run in ways.iter().map(|way| way.run(writer)) {
            let is_clean = run.findings().is_empty() && run.doubtful().is_empty();
            assert!(is_clean, "{writer}: {}", run.text());
        }
    }
}

#[test]
fn a_write_is_seen_whatever_follows_the_kernel() {
    let program = program(|follower| {
        let (gpu, [one, two, three]) = (Gpu::take(), [(); 3].map(|()| stream()));
        let (add, [x, y, z]) = (closed(c"add_scalar"), zeroed());
        launch(gpu.spin, one, &[BUSY_NS]);
        launch(add, one, &[x, y, 1, 32]);
        copy(z, y, 4, two);
        order(one, three);
        match follower {
            "a kernel" => gpu.add(three, x, y, 9),
            "a fill of its source" => fill(x, 4, one),
            "a host function" => ok!(cuLaunchHostFunc(one, Some(overwrite), pinned_memory(4) as _)),
            "a free" => ok!(cuMemFree_v2(y)),
            _ => {}
        }
        ok!(cuStreamSynchronize(three));
    });
    for follower in ["a kernel", "a fill of its source", "a host function", "a free", "nothing"] {
        for run in program.clone().in_both_fast_ways().map(|way| way.run(follower)) {
            let is_seen = |it: &serde_json::Value| it.to_string().contains("read by a copy");
            assert!(run.findings().iter().any(is_seen), "{follower}: {}", run.text());
            run.has(RACE);
        }
    }
}

#[test]
fn a_probe_does_not_read_memory_that_has_been_freed_on_a_stream() {
    let program = twins(|gpu, [one, _], _| {
        let (add, [y], pool) = (closed(c"add_scalar"), zeroed(), pool());
        let x = get!(cuMemAllocFromPoolAsync(4096, pool, one));
        fill(x, 4096, one);
        launch(gpu.spin, one, &[BUSY_NS]);
        launch(add, one, &[x, y, 1, 32]);
        ok!(cuMemFreeAsync(x, one));
        gpu.add(one, y, y, 1);
        // With a count of zero, this kernel never follows its stale pointer.
        launch(add, one, &[x, y, 1, 0]);
    });
    for way in program.in_both_fast_ways() {
        assert_eq!(way.run("fixed").checked("launches_by_pointers"), 2);
    }
}

#[test]
fn on_a_jetson_a_probe_leaves_managed_memory_to_the_cpu() {
    let program = twins(|_, [one, two], _| {
        let (add, [x, y]) = (closed(c"add_scalar"), zeroed());
        let global = host_memory("managed", PAGES);
        let single = get!(cuMemAllocManaged(PAGES, CU_MEM_ATTACH_HOST));
        word(global).store(0, SeqCst);
        ok!(cuStreamAttachMemAsync(one, single, 0, CU_MEM_ATTACH_SINGLE));
        for [source, target] in [[global, single], [single, global], [x, y]] {
            launch(add, one, &[source, target, 1, 32]);
            ok!(cuStreamSynchronize(one));
            word(global).load(SeqCst);
            ok!(cuStreamSynchronize(two));
            word(single).load(SeqCst);
        }
        assert_eq!(word(global).load(SeqCst), 2);
    });
    for way in program.on_simulator("jetson-orin").in_both_fast_ways() {
        assert_eq!(way.run("fixed").has(&[]).checked("launches_by_pointers"), 3);
    }
}

/// Each thread's last kernel is probed between two others, and races with a copy of that thread's.
#[test]
fn probes_on_many_threads_all_see_their_writes() {
    const THREADS: usize = 12;
    let program = twins(|_, _, is_fixed| {
        let context = current().expose_provenance();
        // Each thread has a module of its own, so that it cannot learn from another's probe.
        let all = [(); THREADS].map(|()| (closed(c"add_scalar").expose_provenance(), zeroed()));
        std::thread::scope(|scope| {
            for (add, [x, y, z]) in all {
                scope.spawn(move || {
                    ok!(cuCtxSetCurrent(std::ptr::with_exposed_provenance_mut(context)));
                    let (add, one, two) =
                        (std::ptr::with_exposed_provenance_mut(add), stream(), stream());
                    launch(add, one, &[x, y, 1, 32]);
                    launch(add, one, &[y, z, 1, 32]);
                    copy(x + 2048, z, 4, if is_fixed { one } else { two });
                    launch(add, one, &[y, x, 1, 32]);
                });
            }
        });
    });
    for way in program.in_both_fast_ways() {
        way.run("fixed").has(&[]);
        let run = way.run("racy").has(RACE);
        let races: u64 = run.findings().iter().map(|it| it["count"].as_u64().unwrap()).sum();
        assert_eq!(races, THREADS as u64, "{}", run.text());
    }
}

/// The other thread queues its fill while the launch waits for the earlier work. So the fill runs before the
/// kernel, but after the first half.
#[test]
fn another_threads_write_on_a_shared_stream_is_not_taken_for_the_kernels_own() {
    let program = program(|kinds| {
        let (gpu, [one, two]) = (Gpu::take(), [stream(), stream()]);
        let (add, [x, y]) = (closed(c"add_scalar"), zeroed());
        let (legacy, blocking) = (std::ptr::null_mut(), get!(cuStreamCreate(CU_STREAM_DEFAULT)));
        let [ours, theirs] = match kinds {
            "the same" => [one, one],
            "legacy and blocking" => [legacy, blocking],
            _ => [blocking, legacy],
        };
        let (context, spin, theirs) = (current() as usize, gpu.spin as usize, theirs as usize);
        launch(gpu.spin, ours, &[10 * BUSY_NS]);
        let other = std::thread::spawn(move || {
            ok!(cuCtxSetCurrent(context as CUcontext));
            std::thread::sleep(Duration::from_nanos(2 * BUSY_NS));
            launch(spin as CUfunction, theirs as CUstream, &[2 * BUSY_NS]);
            fill(x, 4, theirs as CUstream);
        });
        launch(add, ours, &[x, y, 1, 32]);
        other.join().unwrap();
        read_on_two_streams(add, [one, two]);
        ok!(cuCtxSynchronize());
    });
    for kinds in ["the same", "legacy and blocking", "blocking and legacy"] {
        program.clone().falling_back().run(kinds).has(&[]);
    }
}

/// A kernel on a stream of the program's could block a hardware queue, which the simulator does not imitate.
#[test]
fn only_a_timed_run_puts_probes_on_the_programs_streams() {
    let program = twins(|_, [one, _], _| {
        let (add, [x, y]) = (closed(c"add_scalar"), zeroed());
        (0..3).for_each(|_| launch(add, one, &[x, y, 1, 32]));
        ok!(cuStreamSynchronize(one));
        let log = curail_testing::sim::take_log();
        let halves = log.iter().filter(|record| record.name().ends_with("_probe"));
        let on_stream = halves.clone().filter(|record| record.stream == one);
        print!("[{} of {} halves]", on_stream.count(), halves.count());
    });
    let ways = program.on_simulator("discrete").in_both_fast_ways();
    for (way, halves) in ways.iter().zip(["[5 of 6 halves]", "[0 of 6 halves]"]) {
        let output = text(&way.run("fixed").output.stdout);
        assert!(output.contains(halves), "{output}");
    }
}

/// The first kernel of each round waits for the very thread that would wait for it. With a flag in device
/// memory, nothing shows that it does.
#[test]
fn waits_for_a_probe_are_given_up_and_do_not_add_up() {
    let program = program(|memory| {
        let (_gpu, [one, two]) = (Gpu::take(), [stream(), stream()]);
        let (wait, add, [x, y, z]) = (closed(c"wait_for_flag"), closed(c"add_scalar"), zeroed());
        let followers = [(); 48].map(|()| stream());
        let flags = if memory == "pinned" { pinned_memory(4096) } else { z };
        let mut delay = Duration::ZERO;
        for flag in (0..4).map(|round| flags + 512 * round) {
            ok!(cuStreamWriteValue32_v2(one, flag, 0, 0));
            ok!(cuStreamSynchronize(one));
            launch(wait, one, &[flag, 200 * BUSY_NS]);
            let start = Instant::now();
            for &follower in &followers {
                order(one, follower);
                launch(add, follower, &[x, y, 1, 0]);
            }
            delay += start.elapsed();
            ok!(cuStreamWriteValue32_v2(two, flag, 1, 0));
            ok!(cuCtxSynchronize());
        }
        let longest = Duration::from_millis(if memory == "pinned" { 900 } else { 3000 });
        assert!(delay < longest, "{delay:?}");
    });
    // On a GPU, so many waiting streams would block the hardware queue of the one that sets the flag.
    let program = program.on_simulator("discrete").falling_back();
    for memory in ["pinned", "device"] {
        program.run(memory).says(&["could not be probed for writes"]);
    }
}

/// On a GPU, a launch of curail's own would block until the free has returned.
#[test]
fn a_wait_returns_while_another_thread_is_blocked_in_a_free() {
    let program = twins(|gpu, [one, two], _| {
        let (add, [x, y, freed]) = (closed(c"add_scalar"), zeroed());
        launch(gpu.spin, two, &[4 * BUSY_NS]);
        launch(add, two, &[x, y, 1, 32]);
        let (done, gate, context) = (event_on(two), gpu.gate(one), current().expose_provenance());
        let freeing = std::thread::spawn(move || {
            ok!(cuCtxSetCurrent(std::ptr::with_exposed_provenance_mut(context)));
            ok!(cuMemFree_v2(freed));
        });
        std::thread::sleep(Duration::from_millis(50));
        eventually("the kernel has ended", || cu!(cuEventQuery(done)) == CUDA_SUCCESS);
        assert!(!freeing.is_finished(), "the gate has timed out");
        gate.open();
        freeing.join().unwrap();
    });
    program.in_both_ways("fixed", |run| run.has(&[]));
    program.falling_back().run("fixed").has(&[]);
}

/// On a GPU, the event that curail records after a launch would block until the free has returned.
#[test]
fn a_launch_returns_while_another_thread_keeps_freeing() {
    let program = twins(|gpu, [one, _], _| {
        let (context, is_over) = (current().expose_provenance(), AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                ok!(cuCtxSetCurrent(std::ptr::with_exposed_provenance_mut(context)));
                while !is_over.load(SeqCst) {
                    ok!(cuMemFree_v2(device_memory(4)));
                    std::thread::sleep(Duration::from_micros(10));
                }
            });
            let is_prompt = |_| {
                let start = Instant::now();
                gpu.gate(one).open();
                ok!(cuStreamSynchronize(one));
                start.elapsed() < Duration::from_secs(10)
            };
            let are_all_prompt = (0..300).all(is_prompt);
            is_over.store(true, SeqCst);
            assert!(are_all_prompt, "a gate has timed out");
        });
    });
    program.in_both_ways("fixed", |run| run.has(&[]));
}
