//! Every signal reaches the program once, as it would without the command in between.

use std::io::{BufRead, BufReader, Lines};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use curail_testing::PATIENCE;
use curail_testing::command::text;

use crate::watched::*;

/// Starts `inner` under the command, in a group of its own, and waits for its line "ready".
fn start(inner: &Command) -> (Child, i32, Lines<BufReader<ChildStdout>>) {
    let mut command = Program::default().command(inner);
    let mut child =
        command.process_group(0).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().ends_with("ready")));
    let id = child.id() as i32;
    (child, id, lines)
}

#[test]
fn a_signal_reaches_the_program_and_the_report_is_still_given() {
    let program = twins(|_, streams, _| {
        race(streams);
        println!("ready {}", std::process::id());
        std::thread::sleep(PATIENCE);
    });
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGKILL] {
        let mut command = program.command(&alone("racy"));
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        let own = lines.find_map(|line| line.split_once("ready ")?.1.parse().ok()).unwrap();
        unsafe {
            libc::kill(if signal == libc::SIGKILL { own } else { child.id() as i32 }, signal)
        };
        let output = child.wait_with_output().unwrap();
        assert_eq!(output.status.signal(), Some(signal));
        assert!(text(&output.stderr).contains("found 1 race"), "{output:?}");
    }
}

#[test]
fn a_signal_to_the_whole_group_arrives_once() {
    let script =
        shell("trap 'echo got' INT; echo ready; for round in 1 2 3 4 5 6 7 8; do sleep 0.1; done");
    for _ in 0..3 {
        let mut child = Program::default()
            .command(&script)
            .process_group(0)
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert_eq!(lines.next().unwrap(), "ready");
        unsafe { libc::killpg(child.id() as i32, libc::SIGINT) };
        assert_eq!(lines.collect::<Vec<_>>(), ["got"]);
        assert!(child.wait().unwrap().success());
    }
}

#[test]
fn every_signal_arrives_once_whether_it_is_sent_to_the_command_or_to_its_group() {
    extern "C" fn print(signal: i32, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
        let value = unsafe { (*info).si_value().sival_ptr as u8 };
        unsafe { libc::write(1, [b'0' + signal as u8, b'0' + value, b'\n'].as_ptr().cast(), 3) };
    }
    let catchable = (1..32).chain(libc::SIGRTMIN()..=libc::SIGRTMAX());
    // A signal to continue discards a pending one to stop, and the other way round.
    let left_out = [libc::SIGKILL, libc::SIGSTOP, libc::SIGCONT];
    let signals: Vec<_> = catchable.filter(|signal| !left_out.contains(signal)).collect();
    program(|_| {
        let mut action: libc::sigaction = unsafe { std::mem::zeroed() };
        (action.sa_sigaction, action.sa_flags) = (print as *const () as usize, libc::SA_SIGINFO);
        signals
            .iter()
            .for_each(|&at| _ = unsafe { libc::sigaction(at, &action, std::ptr::null_mut()) });
        println!("ready");
        std::thread::sleep(PATIENCE);
    });
    let line = |signal: i32, value: u8| text(&[b'0' + signal as u8, b'0' + value]);
    for sign in [1, -1] {
        let (mut child, id, lines) = start(&alone(""));
        let mut lines = lines.map(Result::unwrap);
        signals.iter().for_each(|&signal| _ = unsafe { libc::kill(sign * id, signal) });
        let mut got: Vec<_> = lines.by_ref().take(signals.len()).collect();
        got.sort();
        assert_eq!(got, Vec::from_iter(signals.iter().map(|&signal| line(signal, 0))));

        // Real-time signals queue up, each with its value.
        for value in [7, 8] {
            unsafe { libc::sigqueue(id, libc::SIGRTMAX(), libc::sigval { sival_ptr: value as _ }) };
        }
        let mut got: Vec<_> = lines.by_ref().take(2).collect();
        got.sort();
        assert_eq!(got, [7, 8].map(|value| line(libc::SIGRTMAX(), value)));
        std::thread::sleep(Duration::from_millis(100));
        unsafe { libc::killpg(id, libc::SIGKILL) };
        assert_eq!(lines.next(), None);
        child.wait().unwrap();
    }
}

#[test]
fn a_job_is_seen_to_stop_and_goes_on() {
    for whom in 0..3 {
        let (mut child, id, mut lines) = start(&shell("echo ready; echo $$; exec sleep 1"));
        let (program, mut status) = (lines.next().unwrap().unwrap().parse().unwrap(), 0);
        let target = [-id, id, program][whom];
        unsafe { libc::kill(target, libc::SIGTSTP) };
        unsafe { libc::waitpid(id, &mut status, libc::WUNTRACED) };
        assert_eq!(
            std::process::ExitStatus::from_raw(status).stopped_signal(),
            Some(libc::SIGTSTP)
        );
        unsafe { libc::kill(target, libc::SIGCONT) };
        assert!(child.wait().unwrap().success());
    }
}

#[test]
fn a_signal_to_the_command_is_not_taken_for_an_earlier_one_to_the_group() {
    let script =
        shell("trap 'echo got' USR1; echo ready; sleep 0.2; sleep 0.2; sleep 0.2; sleep 0.2");
    let (mut child, id, mut lines) = start(&script);
    for target in [-id, id] {
        std::thread::sleep(Duration::from_millis(100));
        unsafe { libc::kill(target, libc::SIGUSR1) };
        assert_eq!(lines.next().unwrap().unwrap(), "got");
    }
    child.wait().unwrap();
}

#[test]
fn the_reader_sees_the_end_of_the_output_when_the_program_closes_it() {
    let (mut child, id, mut lines) = start(&shell("echo ready; exec sleep 20 >&-"));
    assert!(lines.next().is_none() && child.try_wait().unwrap().is_none());
    unsafe { libc::kill(id, libc::SIGTERM) };
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGTERM));
}

#[test]
fn ignored_and_blocked_signals_are_inherited() {
    let mut inner = Command::new("grep");
    inner.args(["-E", "^Sig(Ign|Blk)", "/proc/self/status"]);
    let watched = Program::default().command(&inner);
    let [expected, got] = [inner, watched].map(|mut command| {
        let prepare = || unsafe {
            let mut some = std::mem::zeroed();
            for signal in [libc::SIGPIPE, libc::SIGHUP, libc::SIGCHLD, libc::SIGRTMIN()] {
                libc::signal(signal, libc::SIG_IGN);
                libc::sigaddset(&mut some, signal + 1);
            }
            libc::sigprocmask(libc::SIG_BLOCK, &some, std::ptr::null_mut());
            Ok(())
        };
        text(&unsafe { command.pre_exec(prepare) }.output().unwrap().stdout)
    });
    assert_eq!((got.lines().count(), got), (2, expected));
}

#[test]
fn a_signal_to_the_programs_parent_reaches_the_commands() {
    let inner = Program::default().command(&shell("kill -USR1 $PPID; sleep 0.3"));
    let mut parent = shell(r#"trap 'echo got' USR1; "$@"; echo $?"#);
    parent.arg("sh").arg(inner.get_program()).args(inner.get_args());
    assert_eq!(text(&parent.output().unwrap().stdout), "got\n0\n");
}
