//! What `curail explain` judges and what it leaves out, and the advice that it must not give.

use curail::{Use, Wait};
use serde_json::Value;

use crate::command::{Traced, codes, explain};
use crate::explain_causes::{MILLISECOND, stages};
use crate::explain_files::{chain, operations, report, run};
use crate::lab::{Lab, MIB};

const WHOLE_PROGRAM: &[(&str, &str)] = &[("CURAIL_TRACE", "{}")];

fn device_of(role: &str, settings: &[(&str, &str)], program: impl Fn(&Lab)) -> Option<Value> {
    Traced::run(role, settings, program).map(|run| explain(&run.path)["devices"][0].take())
}

#[test]
fn set_up_is_named_apart_and_only_the_loop_is_judged() {
    let program = |lab: &Lab| {
        let ([first, second], weights) = (lab.streams(), lab.device("weights", MIB));
        first.upload(&weights, &vec![1; MIB]).unwrap();
        let _pool: [_; 32] = lab.streams();
        let round = || [&first, &second].map(|stream| lab.spin(stream, 1, MILLISECOND));
        round();
        lab.context.synchronize(Wait::FOREVER).unwrap();
        let _results = [(); 8].map(|()| lab.pinned(8 * MIB));
        lab.keep_host_busy(80 * MILLISECOND);
        (0..12).for_each(|_| _ = round());
        lab.context.synchronize(Wait::FOREVER).unwrap();
        lab.keep_host_busy(30 * MILLISECOND);
        first.download(&mut vec![0; MIB], &weights).unwrap();
    };
    let Some(traced) = Traced::run("whole", WHOLE_PROGRAM, program) else { return };
    let explained = explain(&traced.path);
    let device = &explained["devices"][0];
    assert_eq!(
        (codes(&explained), &device["steady"]["operations"]),
        (vec![], &24.into()),
        "{device:#}"
    );
    assert!(device["overlap"].as_f64().unwrap() > 1.8, "{device:#}");
    let file = std::fs::read(&traced.path).unwrap();
    let printed = crate::command::text(&run(&file, &[]).stdout);
    for words in
        ["Left out as set-up", "allocations took", "creations took", "The steady part has 24"]
    {
        assert!(
            printed.split_whitespace().collect::<Vec<_>>().join(" ").contains(words),
            "{printed}"
        );
    }
    // A window is judged as it is.
    assert!(report(&file, &["--from", "0"])["devices"][0]["overlap"].as_f64().unwrap() < 0.5);
}

#[test]
fn a_run_without_a_loop_gets_no_advice_about_one() {
    let brief = device_of("brief", WHOLE_PROGRAM, |lab| {
        let ([stream], buffer) = (lab.streams(), lab.device("numbers", 16));
        stream.fill(&buffer, 1).unwrap();
        stream.download(&mut [0; 16], &buffer).unwrap();
    });
    let long = device_of("long", WHOLE_PROGRAM, |lab| {
        let [stream] = lab.streams();
        lab.spin(&stream, 1, 2 * MILLISECOND);
        let _late = lab.pinned(8 * MIB);
        lab.keep_host_busy(20 * MILLISECOND);
        lab.spin(&stream, 1, 2 * MILLISECOND);
        stream.synchronize(Wait::FOREVER).unwrap();
    });
    for (device, words) in
        brief.into_iter().zip(["too short"]).chain(long.map(|it| (it, "no loop")))
    {
        assert!(
            device["findings"] == Value::Array(vec![]) && device["steady"].is_null(),
            "{device:#}"
        );
        assert!(device["verdict"].as_str().unwrap().contains(words), "{device:#}");
    }
}

#[test]
fn kernels_that_depend_on_each_other_or_fill_the_gpu_are_not_called_independent() {
    let chain = device_of("chain", &[], |lab| {
        let ([stream], buffers) = (lab.streams(), [(); 9].map(|()| lab.device("link", 1)));
        let link = |pair: &[_]| {
            lab.work(&stream, &[Use::read(&pair[0]), Use::write(&pair[1])], MILLISECOND)
        };
        lab.trace(&[&stream], || buffers.windows(2).for_each(link));
    });
    let wide = device_of("wide", &[], |lab| {
        let ([stream], blocks) =
            (lab.streams(), lab.context.device().info().unwrap().multiprocessors);
        let launch = || (0..4).for_each(|_| lab.spin(&stream, blocks, MILLISECOND));
        lab.trace(&[&stream], || {
            std::thread::scope(|threads| _ = [threads.spawn(launch), threads.spawn(launch)])
        });
    });
    for device in chain.into_iter().chain(wide) {
        assert!(device["findings"] == Value::Array(vec![]), "{device:#}");
        assert!(
            device["best_speed_up"].as_f64() < Some(1.1) && device["overlap"].as_f64() <= Some(1.0),
            "{device:#}"
        );
    }
}

/// How many waits are called needless among kernels that each wait for the one before, on three streams in
/// turn. Each needs the kernel that is `distance` before it.
fn needless_waits(distance: u64) -> String {
    let mut trace: Value = serde_json::from_str(&chain(30, 3, 2)).unwrap();
    for (id, operation) in (0u64..).zip(operations(&mut trace)) {
        operation["args"]["needs"] = id.checked_sub(distance).into_iter().collect();
    }
    report(trace.to_string(), &[])["devices"][0]["findings"][0]["evidence"].to_string()
}

#[test]
fn a_wait_is_needless_only_if_nothing_relies_on_it_even_by_way_of_a_third_stream() {
    assert!(needless_waits(3).contains("29 guard nothing"), "{}", needless_waits(3));
    for distance in [1, 2] {
        assert!(
            !needless_waits(distance).contains("guard nothing"),
            "{}",
            needless_waits(distance)
        );
    }
}

#[test]
fn a_remedy_that_is_in_use_is_not_repeated() {
    let remedy = |role, streams: [usize; 3]| {
        let device = device_of(role, &[], |lab| {
            let all: [_; 3] = lab.streams();
            stages(lab, streams.map(|index| &all[index]), 3, || {
                (role == "three").then(|| lab.spin(&all[2], 1, MILLISECOND / 10));
            });
        });
        device.map(|device| device["findings"][0]["remedy"].as_str().unwrap().to_owned())
    };
    let (one, three) = (remedy("one", [0, 0, 0]), remedy("three", [0, 0, 1]));
    assert!(one.is_none_or(|remedy| remedy.contains("three or more streams")));
    assert!(
        three.is_none_or(
            |remedy| remedy.contains("a stream each") && !remedy.contains("three or more")
        )
    );
}
