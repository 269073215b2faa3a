//! The race check reports the conflicts that nothing orders, and only those.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use curail::MemoryKind::{Device, Pinned};
use curail::check::{self, Race};
use curail::{Access, Buffer, Capture, Event, MemoryKind, Stream, StreamOptions, Use, Wait};
use curail_testing::order::*;
use curail_testing::*;

const LEN: usize = 64;

/// The check belongs to the process, so its tests take turns.
struct Checking(#[expect(dead_code)] MutexGuard<'static, ()>);

impl Checking {
    fn start() -> Self {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let alone = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
        check::start();
        Self(alone)
    }
}

impl Drop for Checking {
    fn drop(&mut self) {
        check::stop();
        races();
    }
}

fn races() -> Vec<Race> {
    std::iter::from_fn(check::take_race).collect()
}

#[track_caller]
fn the_race() -> Race {
    let [race] = races().try_into().expect("exactly one race");
    race
}

#[track_caller]
fn assert_no_race() {
    assert_eq!(races().iter().map(Race::to_string).collect::<Vec<_>>(), [""; 0]);
}

fn streams() -> [Stream; 2] {
    ["first", "second"].map(|label| {
        let stream = gpu().stream();
        stream.set_label(label);
        stream
    })
}

fn frame(kind: MemoryKind) -> Buffer<u32> {
    let buffer = manual(gpu().buffer(kind, LEN));
    buffer.set_label("frame");
    buffer
}

fn legacy_stream() -> Stream {
    // SAFETY: the legacy stream lives as long as its context.
    unsafe { Stream::borrow(&gpu().context, std::ptr::null_mut()) }.unwrap()
}

fn blocking_stream() -> Stream {
    Stream::with_options(&gpu().context, StreamOptions::new().blocking(true)).unwrap()
}

/// Lets the stream's work finish, and has the library find that out without the user's asking.
fn let_finish(stream: &Stream) {
    let (sender, finished) = std::sync::mpsc::channel();
    let witness = Buffer::opaque(&gpu().context, 1, move || sender.send(()).unwrap()).unwrap();
    // SAFETY: there is no work.
    unsafe { stream.scope(&[Use::read(&witness)], |_| ()) }.unwrap();
    drop(witness);
    finished.recv_timeout(PATIENCE).unwrap();
}

#[test]
fn a_report_names_both_operations_their_streams_the_bytes_the_call_sites_and_the_fix() {
    let _checking = Checking::start();
    let ([a, b], x, y) = (streams(), frame(Device), gpu().buffer(Device, LEN));
    let line = line!();
    a.fill(&x.slice(..10).unwrap(), 1).unwrap();
    gpu().add(&b, &x.slice(4..).unwrap(), &y, 1).unwrap();
    let (race, file) = (the_race(), file!());
    assert_eq!((race.buffer(), race.range(), race.count()), ("frame", 16..40, 1));
    let wanted = format!(
        "race on bytes 16..40 of \"frame\"
  written by fill on \"first\" at {file}:{}
  read by launch of \"add_scalar\" on \"second\" at {file}:{}
  fix: record an event on \"first\" after the first, and make \"second\" wait for it before the second",
        line + 1,
        line + 2
    );
    assert_eq!(race.to_string(), wanted);
}

#[test]
fn a_map_races_with_work_that_the_host_has_not_waited_for() {
    let _checking = Checking::start();
    let ([a, _], x, y) = (streams(), frame(Pinned), gpu().buffer(Device, LEN));
    a.copy(&y, &x).unwrap();
    drop(x.map(Wait::TRY).unwrap());
    assert_no_race();
    drop(x.map_mut(Wait::TRY).unwrap());
    let line = line!() - 1;
    let report = the_race().to_string();
    let map = format!("written by map on the host at {}:{line}", file!());
    for part in ["read by copy on \"first\"", &map, "wait for it on the host"] {
        assert!(report.contains(part), "{part:?} is not in: {report}");
    }
}

#[test]
fn scopes_transfers_and_replays_race_like_any_work() {
    let _checking = Checking::start();
    let [a, b] = streams();
    let replay = |x: &Buffer<u32>| {
        let capture = Capture::begin(&[&a]).unwrap();
        a.fill(x, 1).unwrap();
        a.replay(&capture.end().unwrap()).unwrap();
    };
    type Write<'a> = &'a dyn Fn(&Buffer<u32>);
    let writes: [(&str, Write); 3] = [
        // SAFETY: there is no work.
        ("scope", &|x| unsafe { a.scope(&[Use::write(x)], |_| ()) }.unwrap()),
        ("upload", &|x| a.upload(x, &[1; LEN]).unwrap()),
        ("replay", &replay),
    ];
    for (name, write) in writes {
        let x = frame(Device);
        write(&x);
        b.download(&mut [0; LEN], &x).unwrap();
        let race = the_race();
        let report = race.to_string();
        assert!(report.contains(&format!("written by {name}")), "{report}");
        assert!(report.contains("read by download") && race.count() == 1, "{report}");
    }
}

#[test]
fn a_race_inside_a_capture_is_reported() {
    let _checking = Checking::start();
    let ([a, b], x) = (streams(), frame(Device));
    let _capture = Capture::begin(&[&a, &b]).unwrap();
    a.fill(&x, 1).unwrap();
    b.wait_stream(&a).unwrap();
    b.fill(&x, 2).unwrap();
    assert_no_race();
    a.fill(&x, 3).unwrap();
    assert_eq!(the_race().range(), 0..4 * LEN);
}

#[test]
fn a_race_is_reported_though_the_timing_hid_it() {
    let _checking = Checking::start();
    let ([a, b], x, y) = (streams(), frame(Pinned), frame(Pinned));
    a.fill(&x, 1).unwrap();
    a.fill(&y, 1).unwrap();
    let_finish(&a);
    b.fill(&x, 2).unwrap();
    assert_eq!(*y.map(Wait::TRY).unwrap(), [1; LEN]);
    assert_eq!(races().len(), 2);
}

#[test]
fn every_source_of_order_is_known_however_far_the_work_has_got() {
    let _checking = Checking::start();
    let ([a, b], between) = (streams(), gpu().stream());
    let [device, pinned] = [Device, Pinned].map(|kind| gpu().buffer::<u32>(kind, LEN));
    let record = || a.record().unwrap();
    let sources: [(&str, &dyn Fn()); 12] = [
        ("an event", &|| b.wait_event(&record()).unwrap()),
        ("a stream", &|| b.wait_stream(&a).unwrap()),
        ("a third stream", &|| between.wait_stream(&a).and(b.wait_stream(&between)).unwrap()),
        ("waiting for the stream", &|| a.synchronize(PATIENCE).unwrap()),
        ("waiting for an event", &|| record().synchronize(PATIENCE).unwrap()),
        ("waiting for a third stream", &|| {
            between.wait_stream(&a).and(between.synchronize(PATIENCE)).unwrap();
        }),
        ("querying the stream", &|| eventually("idle", || a.query().unwrap())),
        ("querying an event", &|| {
            let event = record();
            eventually("complete", || event.query().unwrap());
        }),
        ("a callback", &|| {
            let (sender, called) = std::sync::mpsc::channel();
            record().on_complete(move |status| sender.send(status).unwrap()).unwrap();
            called.recv_timeout(PATIENCE).unwrap().unwrap();
        }),
        ("a download", &|| drop(download(&a, &device))),
        ("an automatic buffer", &|| a.fill(&device, 1).and(b.fill(&device, 2)).unwrap()),
        ("an automatic map", &|| drop(a.fill(&pinned, 1).and(pinned.map(PATIENCE)).unwrap())),
    ];
    for (source, order) in sources {
        for finished in [false, true] {
            let x = frame(Device);
            a.fill(&x, 1).unwrap();
            if finished {
                let_finish(&a);
            }
            order();
            b.fill(&x, 2).unwrap();
            assert!(races().is_empty(), "{source} gave no order");
        }
    }
}

#[test]
fn waiting_for_a_manual_buffer_orders_its_map() {
    let _checking = Checking::start();
    let ([a, _], x) = (streams(), frame(Pinned));
    a.fill(&x, 1).unwrap();
    x.synchronize(Access::Read, PATIENCE).unwrap();
    assert_eq!(*x.map(Wait::TRY).unwrap(), [1; LEN]);
    assert_no_race();
}

#[test]
fn an_early_event_a_failed_query_and_a_timed_out_wait_order_nothing() {
    let _checking = Checking::start();
    let ([a, b], x) = (streams(), frame(Device));
    let early = a.record().unwrap();
    let _gate = gpu().gate(&a);
    a.fill(&x, 1).unwrap();
    b.wait_event(&early).unwrap();
    assert!(!a.query().unwrap() && !a.record().unwrap().query().unwrap());
    assert_held_up(&a);
    b.fill(&x, 2).unwrap();
    the_race();
}

#[test]
fn the_legacy_stream_orders_blocking_streams_and_no_others() {
    let _checking = Checking::start();
    let (legacy, [a, b], x) = (legacy_stream(), [0; 2].map(|_| blocking_stream()), frame(Device));
    for stream in [&a, &legacy, &b, &legacy, &a] {
        stream.fill(&x, 1).unwrap();
    }
    legacy.record().unwrap();
    b.fill(&x, 2).unwrap();
    assert_no_race();
    a.fill(&x, 3).unwrap();
    the_race();
    legacy.fill(&x, 4).unwrap();
    assert_no_race();
    gpu().stream().fill(&x, 5).unwrap();
    the_race();
}

#[test]
fn waiting_for_the_legacy_stream_waits_for_blocking_streams_however_far_they_have_got() {
    let _checking = Checking::start();
    let (legacy, blocking, x) = (legacy_stream(), blocking_stream(), frame(Pinned));
    for finished in [false, true] {
        gpu().spin(&blocking, A_WHILE);
        blocking.fill(&x, 1 + u32::from(finished)).unwrap();
        if finished {
            let_finish(&blocking);
        }
        legacy.synchronize(PATIENCE).unwrap();
        assert_eq!(*x.map(Wait::TRY).unwrap(), [1 + u32::from(finished); LEN]);
        assert_no_race();
    }
}

#[test]
fn a_race_with_the_work_of_a_released_stream_is_reported() {
    let _checking = Checking::start();
    let x = frame(Device);
    {
        let [a, _] = streams();
        a.fill(&x, 1).unwrap();
        let_finish(&a);
    }
    gpu().stream().fill(&x, 2).unwrap();
    assert!(the_race().to_string().contains("on \"first\""));
}

#[test]
fn repeats_are_folded_but_not_across_buffers() {
    let _checking = Checking::start();
    let [a, b] = streams();
    for x in [frame(Device), frame(Device)] {
        for _ in 0..50 {
            a.fill(&x, 1).unwrap();
            b.fill(&x, 2).unwrap();
            b.synchronize(PATIENCE).and(a.synchronize(PATIENCE)).unwrap();
        }
    }
    let races = races();
    assert_eq!(races.iter().map(Race::count).collect::<Vec<_>>(), [50, 50]);
    assert!(races[0].to_string().contains("(50 times)"), "{}", races[0]);
}

#[test]
fn readers_disjoint_ranges_snapshots_and_automatic_buffers_get_no_report() {
    let _checking = Checking::start();
    let ([a, b], x, y) = (streams(), frame(Device), gpu().buffer(Device, LEN));
    a.copy(&y, &x).unwrap();
    b.copy(&frame(Device), &x).unwrap();
    let x = frame(Device);
    a.fill(&x.slice(..10).unwrap(), 1).unwrap();
    b.fill(&x.slice(10..).unwrap(), 2).unwrap();
    gpu().stream().snapshot(&y, &x).unwrap();
    a.fill(&x.slice(..10).unwrap(), 3).unwrap();
    b.fill(&y, 4).unwrap();
    assert_no_race();
}

#[test]
fn nothing_is_reported_while_the_check_is_off() {
    let _checking = Checking::start();
    check::stop();
    let ([a, b], x) = (streams(), frame(Device));
    a.fill(&x, 1).unwrap();
    b.fill(&x, 2).unwrap();
    assert_no_race();
}

#[test]
fn the_setting_turns_the_check_on_and_prints_each_race_once() {
    if std::env::var_os("RACE_NOW").is_some() {
        let [a, b] = streams();
        let x = frame(Device);
        for _ in 0..2 {
            a.fill(&x, 1).unwrap();
            b.fill(&x, 2).unwrap();
            b.synchronize(PATIENCE).and(a.synchronize(PATIENCE)).unwrap();
        }
        return;
    }
    for (setting, reports) in [("1", 1), ("0", 0)] {
        let mut child = this_program();
        child.args([std::thread::current().name().unwrap(), "--exact"]);
        let output = child.env("RACE_NOW", "1").env("CURAIL_CHECK", setting).output().unwrap();
        let printed = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{printed}");
        assert_eq!(printed.matches("curail: race on bytes 0..256 of \"frame\"").count(), reports);
    }
}

/// Where a step of a random program runs. The host is one more queue, which every later step follows.
const HOST: usize = 4;

#[derive(Clone)]
enum Step {
    Touch {
        queue: usize,
        range: Range<usize>,
        write: bool,
    },
    /// Waits for the step with the index `on`.
    Wait {
        queue: usize,
        on: usize,
    },
    Removed,
}

/// For each step, a bit for each step that is over when it begins.
fn predecessors(program: &[Step]) -> Vec<u128> {
    let (mut known, mut before) = ([0u128; HOST + 1], Vec::new());
    for (index, step) in program.iter().enumerate() {
        let (queue, learnt) = match *step {
            Step::Touch { queue, .. } => (queue, 0),
            Step::Wait { queue, on } => (queue, before[on] | 1 << on),
            Step::Removed => (HOST, 0),
        };
        before.push(known[queue] | known[HOST] | learnt);
        known[queue] = before[index] | 1 << index;
    }
    before
}

/// The earlier steps that conflict with the last one, and that nothing orders before it.
fn unordered(program: &[Step]) -> Vec<usize> {
    let Some(Step::Touch { range, write, .. }) = program.last() else { return Vec::new() };
    let before = predecessors(program)[program.len() - 1];
    let conflicts = |&index: &usize| match &program[index] {
        Step::Touch { range: other, write: writes, .. } => {
            (*write || *writes) && range.start < other.end && other.start < range.end
        }
        _ => false,
    };
    (0..program.len() - 1).filter(conflicts).filter(|index| before >> index & 1 == 0).collect()
}

/// A program with a wait for each conflict. Some of its waits are implied by others.
fn correct_program(random: &mut Random) -> Vec<Step> {
    let mut program = Vec::new();
    while program.len() < 40 {
        let (queue, start) = (random.below(3 * HOST + 1) / 3, random.below(LEN - 16));
        let range = start..start + 1 + random.below(16);
        let touch = Step::Touch { queue, range, write: random.below(2) == 0 };
        let conflicts = unordered(&[&program[..], std::slice::from_ref(&touch)].concat());
        program.extend(conflicts.into_iter().map(|on| Step::Wait { queue, on }));
        program.push(touch);
    }
    program
}

/// Runs the program, and returns the index of the first step at which a race was found.
fn first_report(program: &[Step], random: &mut Random, seen: &mut Vec<Race>) -> Option<usize> {
    let mut races_so_far = || {
        seen.extend(races());
        seen.iter().map(Race::count).sum::<u64>()
    };
    let (streams, x) = ([0; HOST].map(|_| gpu().stream()), frame(Pinned));
    let (mut events, before) = (Vec::<Option<Event>>::new(), races_so_far());
    program.iter().position(|step| {
        let mut event = None;
        match step.clone() {
            Step::Touch { queue: HOST, range, write } => {
                let part = x.slice(range).unwrap();
                let mapped =
                    if write { part.map_mut(Wait::TRY).err() } else { part.map(Wait::TRY).err() };
                assert!(mapped.is_none(), "{mapped:?}");
            }
            Step::Touch { queue, range, write } => {
                let (part, stream) = (x.slice(range).unwrap(), &streams[queue]);
                let aside = || gpu().buffer(Pinned, part.len());
                if write { stream.fill(&part, 1) } else { stream.copy(&aside(), &part) }.unwrap();
                event = Some(stream.record().unwrap());
                if random.below(16) == 0 {
                    let_finish(stream);
                }
            }
            Step::Wait { queue, on } => match (queue, events[on].as_ref().unwrap()) {
                (HOST, event) => event.synchronize(PATIENCE).unwrap(),
                (_, event) => streams[queue].wait_event(event).unwrap(),
            },
            Step::Removed => {}
        }
        events.push(event);
        races_so_far() > before
    })
}

#[test]
fn removing_a_wait_is_reported_exactly_when_a_conflict_has_become_unordered() {
    let _checking = Checking::start();
    let (mut seen, mut verdicts) = (Vec::new(), [0; 2]);
    for seed in 0..40 {
        let random = &mut Random::new(seed);
        let correct = correct_program(random);
        assert_eq!(first_report(&correct, random, &mut seen), None, "seed {seed}");
        for removed in (0..correct.len()).filter(|&at| matches!(correct[at], Step::Wait { .. })) {
            let mut program = correct.clone();
            program[removed] = Step::Removed;
            let wanted = (0..program.len()).find(|&at| !unordered(&program[..=at]).is_empty());
            let reported = first_report(&program, random, &mut seen);
            assert_eq!(reported, wanted, "seed {seed} without step {removed}");
            verdicts[usize::from(wanted.is_some())] += 1;
        }
    }
    assert!(verdicts.iter().all(|&count| count >= 40), "{verdicts:?}");
}
