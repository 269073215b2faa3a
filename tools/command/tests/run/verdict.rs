//! A clean verdict means that the program was checked, and findings survive what a program does.

use std::process::Command;

use curail_testing::command::{Scratch, text};
use curail_testing::raw::*;
use curail_testing::{needs, ok};

use crate::watched::*;

const STRICT: &[&str] = &["--error-exitcode", "9"];

#[track_caller]
fn is_refused(run: Run, reason: &str) {
    let first = run.text().lines().find(|line| line.starts_with("curail:")).unwrap().to_owned();
    assert!(first.contains(reason) && !first.contains("no race"), "{}", run.text());
    assert_eq!(run.output.status.code(), Some(9));
    assert!(run.report["incomplete"].to_string().contains(reason));
}

#[test]
fn a_program_that_gave_the_gpu_no_work_is_not_passed() {
    let program = twins(|_, _, _| _ = device_memory(64)).with(STRICT);
    is_refused(program.watch(&alone("fixed")), "no kernel, copy, fill or graph was seen");
    is_refused(program.watch(&shell("true")), "no CUDA call was seen");
}

#[test]
fn findings_survive_a_lack_of_descriptors_of_room_and_of_rights() {
    let program = twins(|_, streams, _| {
        let x = device_memory(64);
        let none = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        unsafe {
            libc::setrlimit(libc::RLIMIT_NOFILE, &none);
            libc::setrlimit(libc::RLIMIT_FSIZE, &none);
            libc::setuid(65534);
        }
        streams.into_iter().for_each(|stream| fill(x, 64, stream));
    });
    program.on_simulator("discrete").run("racy").has(&["stream-race"]);
}

#[test]
fn a_child_of_another_user_is_watched() {
    let program = twins(|_, streams, _| race(streams));
    needs!(unsafe { libc::geteuid() } == 0);
    let (folder, inner) = (Scratch::new("other-user"), alone("racy"));
    // That user may not be able to reach the build's own folder.
    std::fs::copy(std::env::current_exe().unwrap(), folder.join("test")).unwrap();
    let mut service = Command::new("setpriv");
    service.args(["--reuid=65534", "--regid=65534", "--clear-groups"]).arg(folder.join("test"));
    service
        .args(inner.get_args())
        .envs(inner.get_envs().filter_map(|(name, it)| Some((name, it?))));
    program.on_simulator("discrete").watch(&service).has(&["stream-race"]);
}

#[test]
fn the_programs_temporary_folder_may_be_odd_or_be_cleaned() {
    let program = twins(|_, streams, _| race(streams));
    let (folder, inner) = (Scratch::new("a b"), alone("racy"));
    for temporary in ["".into(), folder.join(""), folder.join("absent")] {
        let mut cleaner = shell(r#"rm -rf "$0"/*; exec "$@""#);
        cleaner.arg(folder.join("")).arg(inner.get_program()).args(inner.get_args());
        cleaner.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
        program.watch(cleaner.env("TMPDIR", temporary)).has(&["stream-race"]);
    }
}

#[test]
fn a_run_whose_folder_is_removed_is_not_passed() {
    let program = twins(|_, [one, _], _| {
        fill(device_memory(64), 64, one);
        let folder = std::env::var("LD_LIBRARY_PATH").unwrap();
        std::fs::remove_dir_all(folder.split(':').next().unwrap()).unwrap();
    });
    is_refused(program.with(STRICT).watch(&alone("fixed")), "temporary folder was removed");
}

#[test]
fn a_process_that_ends_before_its_work_is_checked_is_not_passed() {
    let program = twins(|gpu, [one, _], _| {
        let (add, x) = (closed(c"add_scalar"), device_memory(64));
        launch(gpu.spin, one, &[2_000_000_000]);
        launch(add, one, &[x, x, 1, 1]);
        unsafe { libc::raise(libc::SIGKILL) };
    });
    is_refused(program.with(STRICT).watch(&alone("fixed")), "ended abruptly");
}

#[test]
fn a_process_that_dies_of_a_guard_is_not_passed() {
    let program = twins(|_, [one, _], _| unsafe {
        let (host, mut faults) = (pinned_memory(PAGES), std::mem::zeroed());
        libc::sigaddset(&mut faults, libc::SIGSEGV);
        copy(host, device_memory(PAGES), PAGES, one);
        libc::pthread_sigmask(libc::SIG_BLOCK, &faults, std::ptr::null_mut());
        (host as *const u8).read_volatile();
    });
    is_refused(program.with(STRICT).watch(&alone("racy")), "ended abruptly");
}

#[test]
fn a_process_that_calls_exit_without_handlers_is_checked_to_its_end() {
    let program = twins(|_, [one, _], fixed| {
        let host = pinned_memory(PAGES);
        copy(device_memory(64), host, 64, one);
        (!fixed).then(|| unsafe { ((host + 32) as *mut u8).write(!*((host + 32) as *const u8)) });
        unsafe { libc::_exit(0) };
    });
    assert!(program.clone().with(STRICT).run("fixed").text().contains("found no race"));
    program.run("racy").has(&["cpu-race"]);
}

#[test]
fn a_survivor_that_uses_cuda_is_not_passed_and_can_still_start_programs() {
    let program = program(|argument| {
        let (role, folder) = argument.split_once(' ').unwrap();
        let [started, ended, said] =
            ["started", "ended", "said"].map(|name| format!("{folder}/{name}"));
        let exists = |path: &str| std::path::Path::new(path).exists();
        if role == "parent" {
            let mut daemon = alone(&format!("daemon {folder}"));
            drop(
                daemon
                    .stdout(std::process::Stdio::null())
                    .stderr(std::process::Stdio::null())
                    .spawn(),
            );
            return curail_testing::eventually("the daemon has started", || exists(&started));
        }
        let _gpu = Gpu::take();
        fill(device_memory(64), 64, stream());
        ok!(cuCtxSynchronize());
        std::fs::write(started, "").unwrap();
        curail_testing::eventually("the command has ended", || exists(&ended));
        let complaint = text(&shell("true").output().unwrap().stderr);
        std::fs::write(said, format!("[{complaint}]")).unwrap();
        let left = std::env::var("LD_LIBRARY_PATH").unwrap();
        _ = std::fs::remove_dir_all(
            std::path::Path::new(left.split(':').next().unwrap()).parent().unwrap(),
        );
    });
    let folder = Scratch::new("survivor");
    let run = program.with(STRICT).watch(&alone(&format!("parent {}", folder.join("").display())));
    std::fs::write(folder.join("ended"), "").unwrap();
    is_refused(run, "a process that uses CUDA is still running");
    let said = || std::fs::read_to_string(folder.join("said")).unwrap_or_default();
    curail_testing::eventually("the daemon has run a program", || !said().is_empty());
    assert_eq!(said(), "[]");
}
