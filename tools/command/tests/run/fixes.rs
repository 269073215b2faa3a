//! Each kind of advised fix works. A program reads the advice that it got, and follows it.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use curail_testing::raw::*;
use curail_testing::{get, ok};

use crate::watched::*;

/// Runs `body` with no advice, and then with the advice of its one finding, which must be gone then.
#[track_caller]
fn following_advice(body: impl FnOnce(&Gpu, [CUstream; 2], &dyn Fn(&str) -> bool)) -> Run {
    let program = program(|advice| {
        body(&Gpu::take(), [stream(), stream()], &|words| advice.contains(words));
        ok!(cuCtxSynchronize());
    });
    let run = program.run("");
    let [finding] = run.findings() else { panic!("{}", run.text()) };
    let advice = finding["fix"].as_str().unwrap();
    assert_eq!(program.run(advice).findings().len(), 0, "after following: {advice}");
    run
}

#[test]
fn an_event_between_two_streams() {
    following_advice(|_, [one, two], says| {
        let x = device_memory(64);
        fill(x, 64, one);
        (says("Record an event on stream 1 after") && says("make stream 2 wait"))
            .then(|| order(one, two));
        fill(x, 64, two);
    });
}

#[test]
fn an_event_that_is_moved_to_the_right_stream() {
    following_advice(|_, [one, two], says| {
        let (x, idle) = (device_memory(64), stream());
        fill(x, 64, one);
        order(if says("recorded on stream 3; record it on stream 1") { one } else { idle }, two);
        fill(x, 64, two);
    });
}

#[test]
fn an_event_that_is_recorded_later() {
    following_advice(|_, [one, two], says| {
        let x = device_memory(64);
        let early = (!says("record it after")).then(|| event_on(one));
        fill(x, 64, one);
        ok!(cuStreamWaitEvent(two, early.unwrap_or_else(|| event_on(one)), 0));
        fill(x, 64, two);
    });
}

#[test]
fn a_wait_for_the_right_stream() {
    following_advice(|_, [one, two], says| {
        let host = pinned_memory(PAGES);
        copy(host, device_memory(PAGES), PAGES, one);
        ok!(cuStreamSynchronize(if says("waited for stream 2; wait for stream 1") {
            one
        } else {
            two
        }));
        word(host).load(SeqCst);
    });
}

#[test]
fn a_wait_before_a_refill_whose_place_is_unknown() {
    following_advice(|_, [one, _], says| {
        let host = pinned_memory(PAGES);
        copy(device_memory(PAGES), host, 1000, one);
        says("Wait for stream 1").then(|| ok!(cuStreamSynchronize(one)));
        on_another_thread(|| word(host + 500).fetch_add(1, SeqCst));
    });
}

#[test]
fn a_third_threads_correct_wait_is_not_blamed() {
    following_advice(|_, [one, two], says| {
        let (x, third) = (device_memory(64), stream() as usize);
        fill(x, 64, one);
        on_another_thread(|| ok!(cuStreamSynchronize(third as CUstream)));
        says("Record an event on stream 1 after").then(|| order(one, two));
        fill(x, 64, two);
    });
}

#[test]
fn a_blocking_upload_that_is_moved_to_the_readers_stream() {
    following_advice(|gpu, [one, _], says| {
        let (x, source) = (device_memory(64), [1_u32]);
        match says("Make that copy on stream 1") {
            true => ok!(cuMemcpyHtoDAsync_v2(x, source.as_ptr().cast(), 4, one)),
            false => ok!(cuMemcpyHtoD_v2(x, source.as_ptr().cast(), 4)),
        }
        gpu.add(one, x, x + 4, 1);
    });
}

#[test]
fn a_free_on_the_users_stream() {
    following_advice(|_, [one, two], says| {
        let x = get!(cuMemAllocAsync(4096, one));
        fill(x, 4096, one);
        // The fill gets time to run, since a use after the free would end the context.
        std::thread::sleep(Duration::from_millis(300));
        ok!(cuMemFreeAsync(x, if says("Free the memory on stream 1") { one } else { two }));
    });
}

#[test]
fn an_edge_in_a_capture() {
    following_advice(|_, [one, two], says| {
        let (x, mut graph) = (device_memory(64), std::ptr::null_mut());
        ok!(cuStreamBeginCapture_v2(one, CU_STREAM_CAPTURE_MODE_GLOBAL));
        order(one, two);
        fill(x, 4, one);
        says("In a capture, an event does that").then(|| order(one, two));
        fill(x, 4, two);
        order(two, one);
        ok!(cuStreamEndCapture(one, &mut graph));
        ok!(cuGraphLaunch(get!(cuGraphInstantiateWithFlags(graph, 0)), one));
    });
}

#[test]
fn an_event_after_a_graphs_launch() {
    let run = following_advice(|_, [one, two], says| {
        let (x, mut graph) = (device_memory(64), std::ptr::null_mut());
        ok!(cuStreamBeginCapture_v2(one, CU_STREAM_CAPTURE_MODE_GLOBAL));
        fill(x, 4, one);
        ok!(cuStreamEndCapture(one, &mut graph));
        ok!(cuGraphLaunch(get!(cuGraphInstantiateWithFlags(graph, 0)), one));
        says("Record an event on stream 1 after").then(|| order(one, two));
        fill(x, 4, two);
    });
    let text = run.text();
    let launch =
        text.lines().find_map(|line| line.split_once("in the graph that was launched at "));
    run.says(&[&format!("Record an event on stream 1 after {},", launch.unwrap().1)]);
}

#[test]
fn a_smaller_size() {
    following_advice(|_, [one, _], says| {
        let size = if says("there are 64. Pass a smaller size") { 64 } else { 65 };
        curail_testing::cu!(cuMemsetD8Async(device_memory(64), 0, size, one));
    });
}
