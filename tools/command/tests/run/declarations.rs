//! Launches of curail's library whose kernels touch more than they declare.

use curail::{Arg, Buffer, Capture, LaunchConfig, MemoryKind, Policy, Stream, Use};
use curail_testing::{download, gpu, holding};

use crate::watched::*;

const WRONG: &[&str] = &["wrong-declaration"];

fn launch(stream: &Stream, kernel: &str, arguments: &[Arg]) -> curail::Result<()> {
    unsafe { stream.launch(gpu().kernel(kernel), LaunchConfig::linear(4), arguments) }
}

fn labelled(stream: &Stream, label: &str) -> Buffer<u32> {
    let buffer = holding(stream, MemoryKind::Device, &[1, 2, 3, 4]);
    buffer.set_label(label);
    buffer
}

/// Sums a table of one plane into `sums`. The plane is reached only through that table.
fn sum_through_table(stream: &Stream, plane: &Buffer<u32>, more: &[Arg]) {
    let (table, sums) =
        (holding(stream, MemoryKind::Device, &[plane.as_raw()]), labelled(stream, "sums"));
    let arguments =
        [Arg::input(&table), Arg::value(&1_u32), Arg::output(&sums), Arg::value(&4_u64)];
    launch(stream, "sum_planes", &[&arguments, more].concat()).unwrap();
    download(stream, &sums);
}

#[test]
fn a_write_to_what_is_declared_as_read_is_named_and_no_event_is_advised() {
    let program = program(|argument| {
        let (one, other) = (gpu().stream(), gpu().stream());
        let (x, y) = (labelled(&one, "x"), labelled(&one, "y"));
        let output = if argument == "fixed" { Arg::output(&y) } else { Arg::input(&y) };
        launch(
            &one,
            "add_scalar",
            &[Arg::input(&x), output, Arg::value(&1_u32), Arg::value(&4_u64)],
        )
        .unwrap();
        download(if argument == "one stream" { &one } else { &other }, &y);
        one.synchronize(curail::Wait::FOREVER).unwrap();
    });
    let phrases = [
        "the buffer y, 16 B",
        "written by the kernel add_scalar",
        "Argument 1 is declared in(), but the kernel writes it",
    ];
    let place = program.finds(WRONG).says(&phrases).findings()[0]["operations"][0]["place"].clone();
    // A build without line numbers names only the function, and a stripped one only the program.
    assert!(place["file"].as_str().is_none_or(|file| file.ends_with(file!())), "{place}");
    match place["function"].as_str() {
        Some(name) => assert!(name.ends_with("launch"), "{place}"),
        None => assert_eq!(place["library"].as_str(), std::env::current_exe().unwrap().to_str()),
    }
    program.run("one stream").has(WRONG).says(&phrases);
    program
        .on_simulator("jetson-nano")
        .run("racy")
        .has(WRONG)
        .says(&["the kernel writes it at PTX:"]);
}

#[test]
fn going_past_a_slice_is_named_by_its_argument_also_in_a_graph() {
    let program = program(|argument| {
        let (stream, count) = (gpu().stream(), if argument == "fixed" { 3_u64 } else { 4 });
        let (x, y) = (labelled(&stream, "x"), labelled(&stream, "y"));
        let part = x.slice(..3).unwrap();
        let capture = Capture::begin(&[&stream]).unwrap();
        let arguments =
            [Arg::input(&part), Arg::output(&y), Arg::value(&1_u32), Arg::value(&count)];
        launch(&stream, "add_scalar", &arguments).unwrap();
        stream.replay(&capture.end().unwrap()).unwrap();
        download(&stream, &y);
    });
    program.finds(WRONG).says(&["bytes 12..16 of the buffer x", "Argument 0 declares other bytes"]);
}

#[test]
fn the_simulator_sees_a_buffer_that_is_reached_through_a_table() {
    let program = program(|argument| {
        let stream = gpu().stream();
        let plane = labelled(&stream, "plane");
        sum_through_table(
            &stream,
            &plane,
            &[Arg::indirect(Use::read(&plane))][..usize::from(argument == "fixed")],
        );
    });
    program
        .on_simulator("discrete")
        .finds(WRONG)
        .says(&["the buffer plane", "Add an indirect read"]);
}

#[test]
fn memory_that_the_program_orders_itself_needs_no_declaration() {
    let program = program(|_| {
        let stream = gpu().stream();
        let (manual, unordered, y) =
            (labelled(&stream, "manual"), labelled(&stream, "unordered"), labelled(&stream, "y"));
        unsafe { manual.set_policy(Policy::Manual) }.unwrap();
        sum_through_table(&stream, &manual, &[]);
        launch(
            &stream,
            "add_scalar",
            &[
                Arg::unordered(&unordered.as_raw()),
                Arg::output(&y),
                Arg::value(&1_u32),
                Arg::value(&4_u64),
            ],
        )
        .unwrap();
        // A variable has no buffer unless the program asks for one.
        launch(&stream, "advance_totals", &[]).unwrap();
        download(&stream, &y);
    });
    program.on_simulator("discrete").run("fixed").has(&[]);
}
