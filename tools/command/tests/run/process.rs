//! The program runs as it would alone: its streams, its children and its end.

use std::io::Write;
use std::process::Stdio;

use curail_testing::command::{Scratch, curail, text};
use curail_testing::ok;
use curail_testing::raw::*;

use crate::watched::*;

#[test]
fn input_output_arguments_and_status_pass_through() {
    let mut script = shell(r#"cat; printf '[%s]' "$@"; echo own >&2; exit 7"#);
    script.args(["sh", "--json", "", "a b"]);
    let mut command = Program::default().command(&script);
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(b"\xff\0in").unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!(
        (output.status.code(), &output.stdout[..]),
        (Some(7), &b"\xff\0in[--json][][a b]"[..])
    );
    assert!(text(&output.stderr).starts_with("own\ncurail: nothing was checked"), "{output:?}");
}

#[test]
fn the_error_status_is_for_findings_alone() {
    let program = twins(|_, [one, two], fixed| {
        race([one, if fixed { one } else { two }]);
        // This gives advice on speed.
        (0..20).for_each(|_| drop(download(device_memory(1 << 20), 1 << 20, two)));
        ok!(cuCtxSynchronize());
        std::process::exit(3);
    });
    let status =
        |options, twin| program.clone().with(options).watch(&alone(twin)).output.status.code();
    assert_eq!(status(&["--error-exitcode", "9"], "racy"), Some(9));
    assert_eq!(status(&["--error-exitcode", "9"], "fixed"), Some(3));
    assert_eq!(status(&[], "racy"), Some(3));
}

#[test]
fn children_are_watched_and_their_repeats_folded() {
    let program = program(|role| {
        if role == "parent" {
            let children = [(); 2].map(|()| alone("child").spawn().unwrap());
            return children
                .into_iter()
                .for_each(|mut child| assert!(child.wait().unwrap().success()));
        }
        let _gpu = Gpu::take();
        race([stream(), stream()]);
        ok!(cuCtxSynchronize());
    });
    let run = program.run("parent").has(&["stream-race"]).says(&["found 1 race", "2 times"]);
    assert_eq!(run.checked("processes"), 2);
}

#[test]
fn many_threads_get_their_results_and_no_finding() {
    const ROUNDS: u32 = 150;
    let program = program(|_| {
        let gpu = Gpu::take();
        let (context, add) = (gpu.context as usize, function(gpu.testing, c"add_scalar") as usize);
        let work = move || {
            ok!(cuCtxSetCurrent(context as CUcontext));
            let (host, x) = (pinned_memory(PAGES), device_memory(PAGES));
            word(host).store(0, std::sync::atomic::Ordering::SeqCst);
            for round in 0..ROUNDS {
                let [one, two] = [stream(), stream()];
                copy(x, host, PAGES, one);
                order(one, two);
                launch(add as CUfunction, two, &[x, x, 1, 1]);
                copy(host, x, PAGES, two);
                ok!(cuStreamSynchronize(two));
                assert_eq!(
                    word(host).fetch_add(1, std::sync::atomic::Ordering::SeqCst),
                    2 * round + 1
                );
                [one, two].into_iter().for_each(|stream| ok!(cuStreamDestroy_v2(stream)));
            }
        };
        [(); 12]
            .map(|()| std::thread::spawn(work))
            .into_iter()
            .for_each(|thread| thread.join().unwrap());
    });
    program.in_both_ways("fixed", |run| {
        let launches = if run.is_exact() { "launches_recorded" } else { "launches_by_code" };
        assert_eq!(run.checked(launches), 12 * u64::from(ROUNDS));
        run.has(&[])
    });
}

#[test]
fn a_program_that_uses_curail_has_no_finding() {
    let program = program(|_| {
        let gpu = curail_testing::gpu();
        let streams = [gpu.stream(), gpu.stream(), gpu.stream()];
        for kind in
            [curail::MemoryKind::Device, curail::MemoryKind::Pinned, curail::MemoryKind::Managed]
        {
            let [x, y] = [(); 2].map(|()| gpu.buffer::<u32>(kind, 1 << 20));
            for round in 0..3 {
                streams[round].upload(&x, &vec![5; 1 << 20]).unwrap();
                gpu.add(&streams[(round + 1) % 3], &x, &y, round as u32).unwrap();
                assert_eq!(
                    curail_testing::download(&streams[(round + 2) % 3], &y)[99],
                    5 + round as u32
                );
            }
        }
    });
    program.run("fixed").has(&[]);
    program.clone().with(&["--as", "jetson"]).run("fixed").has(&[]);
    program.on_simulator("jetson-nano").run("fixed").has(&[]);
}

#[test]
fn a_call_that_curail_recovers_from_is_no_finding_but_one_that_it_passes_on_is() {
    let program = program(|twin| {
        let gpu = curail_testing::gpu();
        // The driver refuses these pages until curail asks for them as read-only.
        let table = std::ptr::with_exposed_provenance_mut(map(PAGES, libc::PROT_READ) as usize);
        let table =
            unsafe { curail::Buffer::<u32>::register(&gpu.context, table, PAGES / 4, || ()) };
        assert_eq!(curail_testing::download(&gpu.stream(), &table.unwrap())[0], 0);
        if twin == "racy" {
            unsafe { curail::Module::load(&gpu.context, b".version 6.5 nonsense") }.unwrap_err();
        }
    });
    let run = program.on_simulator("discrete").finds(&["failed-call"]);
    assert_eq!(run.says(&["cuModuleLoadDataEx failed"]).findings().len(), 1);
}

#[test]
fn a_closed_standard_stream_stays_closed() {
    let inner = shell("test -e /proc/$$/fd/0 && echo open || echo closed");
    let mut command = Program::default().command(&inner);
    unsafe {
        std::os::unix::process::CommandExt::pre_exec(&mut command, || {
            libc::close(0);
            Ok(())
        })
    };
    assert_eq!(text(&command.output().unwrap().stdout), "closed\n");
}

#[test]
fn what_cannot_be_run_is_refused_before_it_starts() {
    let folder = Scratch::new("refused");
    let (mark, nowhere) = (folder.join("ran"), folder.join("absent/report.json"));
    let (mark, nowhere) = (mark.to_str().unwrap(), nowhere.to_str().unwrap());
    let cases: [(&[&str], _, _); 6] = [
        (&["--", "no-such-program"], 127, "cannot run no-such-program"),
        (&["--", "/"], 126, "cannot run /"),
        (&["--json", nowhere, "--", "touch", mark], 125, "cannot write"),
        (&["--suppressions", nowhere, "--", "touch", mark], 125, "cannot read"),
        (&["--as", "toaster", "--", "touch", mark], 2, "jetson"),
        (&[], 2, "COMMAND"),
    ];
    for (arguments, status, words) in cases {
        let output = curail().arg("run").args(arguments).output().unwrap();
        assert_eq!(output.status.code(), Some(status), "{output:?}");
        assert!(text(&output.stderr).contains(words), "{output:?}");
    }
    let output =
        curail().args(["run", "touch", mark]).env("CURAIL_DRIVER", nowhere).output().unwrap();
    assert!(text(&output.stderr).contains("cannot load the driver"), "{output:?}");
    assert!(!std::path::Path::new(mark).exists());
}
