//! Races with the CPU, and what a program may still do while its pages are guarded.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use curail_testing::command::Scratch;
use curail_testing::raw::*;
use curail_testing::{cu, get, needs, ok};

use crate::watched::*;

const RACE: &[&str] = &["cpu-race"];

fn bytes(address: u64) -> &'static mut [u8] {
    unsafe { std::slice::from_raw_parts_mut(address as *mut u8, PAGES) }
}

/// Starts a download into new pinned memory.
fn downloading(stream: CUstream) -> u64 {
    let (host, x) = (pinned_memory(PAGES), device_memory(PAGES));
    copy(host, x, PAGES, stream);
    host
}

#[test]
fn a_result_is_read_too_early_in_each_kind_of_memory() {
    let program = program(|argument| {
        let (_gpu, stream) = (Gpu::take(), stream());
        let host = host_memory(argument.split(' ').next().unwrap(), PAGES);
        copy(host, upload(&[7; PAGES], stream), PAGES, stream);
        argument.ends_with("fixed").then(|| ok!(cuStreamSynchronize(stream)));
        word(host + 8192).load(SeqCst);
        ok!(cuStreamSynchronize(stream));
        assert_eq!(bytes(host), [7; PAGES]);
    });
    for kind in ["pinned", "registered", "managed"] {
        program.run(&format!("{kind} fixed")).has(&[]);
        program.run(kind).has(RACE).says(&[
            &format!("{kind} memory"),
            "read by the CPU",
            "Wait for stream 1",
        ]);
    }
}

#[test]
fn a_small_result_with_an_allocation_to_itself_is_read_too_early() {
    let program = program(|argument| {
        let (gpu, one, kind) = (Gpu::take(), stream(), argument.split(' ').next().unwrap());
        let [before, result, after] = [4; 3].map(|size| host_memory(kind, size));
        gpu.add(one, upload(&[0; 4], one), result, 1);
        assert_eq!(
            unsafe { libc::getrandom(before as _, 4, 0) + libc::getrandom(after as _, 4, 0) },
            8
        );
        argument.ends_with("fixed").then(|| ok!(cuStreamSynchronize(one)));
        on_another_thread(|| word(result).load(SeqCst));
        ok!(cuCtxSynchronize());
    });
    for kind in ["pinned", "managed"] {
        program.run(&format!("{kind} fixed")).has(&[]);
        program.run(kind).has(RACE).says(&[&format!("4 B of {kind} memory"), "read by the CPU"]);
    }
}

#[test]
fn a_source_that_is_part_of_a_page_is_refilled_too_early() {
    let program = twins(|gpu, [one, _], fixed| {
        let (table, x) = (pinned_memory(PAGES), device_memory(2048));
        for round in 0..4 {
            fixed.then(|| ok!(cuStreamSynchronize(one)));
            // No watchpoint sees another thread, or a byte this far in.
            on_another_thread(|| word(table + 1000).store(round, SeqCst));
            word(table + 2048).store(round, SeqCst);
            copy(x, table, 2048, one);
            gpu.add(one, x, x, 1);
        }
    });
    let run =
        program.finds(RACE).says(&["byte 1000 of", "read by an upload", "written by the CPU"]);
    assert_eq!(run.findings()[0]["count"], 3);
}

#[test]
fn the_gpus_own_writes_to_a_source_are_not_taken_for_the_cpus() {
    let program = twins(|gpu, [one, _], _| {
        let (host, x) = (pinned_memory(PAGES), upload(&[1; 256], one));
        for at in [host, host + 1024] {
            for by_kernel in [false, true] {
                let write =
                    || if by_kernel { gpu.add(one, x, at, 1) } else { copy(at, x, 256, one) };
                gpu.add(one, x, x, 1);
                write();
                copy(x + 128, at, 128, one);
                ok!(cuStreamSynchronize(one));
                copy(x + 128, at, 128, one);
                gpu.add(one, x, x, 1);
                write();
                ok!(cuStreamSynchronize(one));
            }
        }
    });
    program.run("fixed").has(&[]);
}

#[test]
fn a_kernels_unknown_write_to_a_source_is_not_taken_for_the_cpus() {
    let program = twins(|gpu, [one, _], _| {
        let host = pinned_memory(PAGES);
        copy(device_memory(4), host, 4, one);
        launch(function(gpu.testing, c"count_atomically"), one, &[host, 100]);
    });
    program.run("fixed").has(&[]);
}

#[test]
fn text_beside_a_result_may_be_printed() {
    let program = twins(|_, [one, _], _| {
        let record = pinned_memory(64);
        word(record).store(u32::from_ne_bytes(*b"abc\0"), SeqCst);
        copy(record + 8, upload(&[0; 4], one), 4, one);
        assert_eq!(unsafe { libc::strlen(record as _) }, 3);
    });
    program.run("fixed").has(&[]);
}

#[test]
fn a_thread_that_blocked_all_signals_before_cuda_began_survives_its_race() {
    let program = program(|_| {
        let (sender, receiver) = std::sync::mpsc::channel();
        let mut all = unsafe { std::mem::zeroed() };
        unsafe { libc::sigfillset(&mut all) };
        unsafe { libc::pthread_sigmask(libc::SIG_BLOCK, &all, null_mut()) };
        let worker = std::thread::spawn(move || word(receiver.recv().unwrap()).load(SeqCst));
        let _gpu = Gpu::take();
        sender.send(downloading(stream())).unwrap();
        worker.join().unwrap();
        ok!(cuCtxSynchronize());
    });
    program.run("racy").has(RACE);
}

/// Whether this process may set hardware watchpoints, as a container often may not.
fn has_watchpoints() -> bool {
    static WATCHED: AtomicU32 = AtomicU32::new(0);
    // The words of a `perf_event_attr` for a watchpoint on writes, outside the kernel.
    let mut event = [0_u64; 12];
    (event[0], event[5], event[6]) = (5 | 96 << 32, 0b110_0001, 2 << 32);
    (event[7], event[8]) = (WATCHED.as_ptr() as u64, 4);
    let file = unsafe { libc::syscall(libc::SYS_perf_event_open, &event, 0, -1, -1, 0) };
    cfg!(target_arch = "x86_64") && file >= 0 && unsafe { libc::close(file as c_int) } == 0
}

#[test]
fn a_result_that_shares_its_page_is_read_too_early() {
    needs!(has_watchpoints());
    let program = twins(|_, [one, _], fixed| {
        let (state, x) = (pinned_memory(12), upload(&[0; 4], one));
        for _ in 0..3 {
            copy(state + 4, x, 4, one);
            [0, 8].into_iter().for_each(|field| word(state + field).store(1, SeqCst));
            fixed.then(|| ok!(cuStreamSynchronize(one)));
            word(state + 4).load(SeqCst);
            ok!(cuStreamSynchronize(one));
        }
    });
    program.finds(RACE).says(&["bytes 4..8 of", "read or written by the CPU", "3 times"]);
}

#[test]
fn a_closed_kernels_result_is_read_too_early_unless_both_sides_may_be_atomic() {
    needs!(has_watchpoints());
    let program = twins(|_, [one, _], is_atomic| {
        let (count, counter) = (closed(c"count_atomically"), host_memory("managed", 4));
        word(counter).store(0, SeqCst);
        launch(count, one, &[counter, 100]);
        if is_atomic {
            word(counter).fetch_add(1, SeqCst)
        } else {
            word(counter).load(SeqCst)
        };
    });
    program.finds(RACE).says(&["by the kernel count_atomically"]);
}

#[test]
fn a_counter_that_the_cpu_polls_is_only_doubted() {
    needs!(has_watchpoints());
    let program = twins(|gpu, [one, _], _| {
        let counter = host_memory("managed", 4);
        word(counter).store(0, SeqCst);
        launch(function(gpu.testing, c"count_atomically"), one, &[counter, 100]);
        word(counter).load(SeqCst);
    });
    program.in_both_ways("fixed", |run| run.has(&[]).says(&["reading a progress counter"]));
}

#[test]
fn a_source_may_be_read_but_not_written() {
    let program = twins(|_, [one, _], fixed| {
        let host = pinned_memory(PAGES);
        copy(device_memory(PAGES), host, PAGES, one);
        word(host).load(SeqCst);
        fixed.then(|| ok!(cuStreamSynchronize(one)));
        word(host).store(1, SeqCst);
    });
    program.finds(RACE).says(&["read by an upload", "written by the CPU"]);
}

/// The founding case of an event that is polled on the wrong stream.
#[test]
fn just_two_of_the_eight_mixes_of_a_polled_event_are_faulty() {
    let program = program(|argument| {
        let [is_managed, is_non_blocking, polls] =
            [1, 2, 4].map(|bit| argument.parse::<u8>().unwrap() & bit != 0);
        let (_gpu, _unused) = (Gpu::take(), stream());
        let stream = get!(cuStreamCreate(is_non_blocking.into()));
        let host = if is_managed {
            get!(cuMemAllocManaged(PAGES, CU_MEM_ATTACH_GLOBAL))
        } else {
            pinned_memory(PAGES)
        };
        copy(host, device_memory(PAGES), PAGES, stream);
        let done = event_on(null_mut());
        (!polls).then(|| ok!(cuStreamSynchronize(stream)));
        while polls && cu!(cuEventQuery(done)) == CUDA_ERROR_NOT_READY {}
        word(host).load(SeqCst);
        ok!(cuCtxSynchronize());
    });
    for mix in 0..6 {
        program.run(&mix.to_string()).has(&[]);
    }
    for mix in ["6", "7"] {
        program
            .run(mix)
            .has(RACE)
            .says(&["this event was recorded on the default stream; record it on stream 2"]);
    }
}

#[test]
fn a_host_function_knows_that_the_work_before_it_is_done() {
    static SEEN: AtomicU32 = AtomicU32::new(0);
    unsafe extern "C" fn look(host: *mut c_void) {
        SEEN.store(word(host as u64).load(SeqCst) | 1, SeqCst);
    }
    let program = twins(|_, [one, two], fixed| {
        let host = downloading(one);
        // The simulator copies with the CPU, and the pages are open to all for that moment.
        std::thread::sleep(std::time::Duration::from_millis(200));
        ok!(cuLaunchHostFunc(if fixed { one } else { two }, Some(look), host as *mut c_void));
        curail_testing::eventually("the function has run", || SEEN.load(SeqCst) != 0);
        word(host + 4).load(SeqCst);
    });
    program.finds(RACE);
}

#[test]
fn a_system_call_on_memory_in_flight_is_a_race_and_still_works() {
    let program = twins(|_, [one, _], fixed| {
        let (folder, host) = (Scratch::new("saved"), downloading(one));
        fixed.then(|| ok!(cuStreamSynchronize(one)));
        assert_eq!(File::create(folder.join("result")).unwrap().write(bytes(host)).unwrap(), PAGES);
    });
    program.finds(RACE);
}

#[test]
fn system_calls_work_on_the_part_that_is_not_in_flight() {
    let program = twins(|_, [one, _], _| {
        let host = pinned_memory(3 * PAGES);
        copy(host + 100, device_memory(2 * PAGES), 2 * PAGES - 200, one);
        let mut zeros = File::open("/dev/zero").unwrap();
        assert_eq!(zeros.read(bytes(host + 2 * PAGES as u64 - 100)).unwrap(), PAGES);
        // This goes past the C library.
        let read = unsafe {
            libc::syscall(libc::SYS_read, std::os::fd::AsRawFd::as_raw_fd(&zeros), host, 100)
        };
        assert_eq!(read, 100);
    });
    assert!(program.run("fixed").has(&[]).checked("uses_of_host_memory") > 0);
}

#[test]
fn a_programs_own_fault_handler_gets_its_own_faults_alone() {
    static FAULTS: AtomicU32 = AtomicU32::new(0);
    extern "C" fn open_page(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
        FAULTS.fetch_add(1, SeqCst);
        assert_eq!(unsafe { libc::mprotect((*info).si_addr(), 4, libc::PROT_READ) }, 0);
    }
    let program = program(|when| {
        let install = || unsafe {
            let (mut new, mut now): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
            (new.sa_sigaction, new.sa_flags) = (open_page as *const () as usize, libc::SA_SIGINFO);
            libc::sigaction(libc::SIGSEGV, &new, null_mut());
            libc::sigaction(libc::SIGSEGV, std::ptr::null(), &mut now);
            assert_eq!(now.sa_sigaction, new.sa_sigaction);
        };
        (when == "first").then(install);
        let (_gpu, host) = (Gpu::take(), downloading(stream()));
        (when == "later").then(install);
        word(map(PAGES, libc::PROT_NONE)).load(SeqCst);
        word(host).load(SeqCst);
        assert_eq!(FAULTS.load(SeqCst), 1);
        ok!(cuCtxSynchronize());
    });
    for when in ["first", "later"] {
        program.run(when).has(RACE);
    }
}

#[test]
fn a_thread_that_blocks_all_signals_survives_its_race() {
    let program = twins(|_, [one, _], _| {
        let host = downloading(one);
        on_another_thread(|| unsafe {
            let mut all = std::mem::zeroed();
            libc::sigfillset(&mut all);
            libc::pthread_sigmask(libc::SIG_BLOCK, &all, null_mut());
            word(host).load(SeqCst)
        });
    });
    program.run("racy").has(RACE);
}

#[test]
fn a_real_fault_still_ends_the_program_and_the_report_survives() {
    let program = twins(|_, [one, _], _| {
        word(downloading(one)).load(SeqCst);
        word(map(PAGES, libc::PROT_NONE)).load(SeqCst);
    });
    let run = program.watch(&alone("racy")).has(RACE).says(&["which signal 11 ended"]);
    assert_eq!(run.output.status.signal(), Some(libc::SIGSEGV));
}

#[test]
fn the_child_of_a_fork_has_its_pages() {
    let program = twins(|_, [one, _], _| {
        let (host, mut status) = (map(PAGES, libc::PROT_READ | libc::PROT_WRITE), -1);
        ok!(cuMemHostRegister_v2(host as *mut c_void, PAGES, 0));
        copy(device_memory(PAGES), host, PAGES, one);
        unsafe {
            match libc::fork() {
                0 => libc::_exit(word(host).swap(1, SeqCst) as c_int),
                child => libc::waitpid(child, &mut status, 0),
            }
        };
        assert_eq!(status, 0);
    });
    program.on_simulator("discrete").run("fixed").has(&[]);
}

#[test]
fn a_reference_that_is_given_back_hides_no_race() {
    let program = twins(|_, [one, _], _| {
        let host = downloading(one);
        let _: CUcontext = get!(cuDevicePrimaryCtxRetain(0));
        ok!(cuDevicePrimaryCtxRelease_v2(0));
        word(host).load(SeqCst);
    });
    program.run("racy").has(RACE);
}

#[test]
fn a_copy_into_managed_memory_still_does_not_block() {
    let program = program(|kind| {
        let (gpu, one) = (Gpu::take(), stream());
        let [x, y] = [kind, "managed"].map(|kind| host_memory(kind, PAGES));
        bytes(x).fill(9);
        let (gate, start) = (gpu.gate(one), std::time::Instant::now());
        copy(y, x, PAGES - 3, one);
        assert!(start.elapsed().as_secs() < 10);
        gate.open();
        ok!(cuStreamSynchronize(one));
        assert_eq!(bytes(y).iter().position(|&byte| byte != 9), Some(PAGES - 3));
    });
    for kind in ["managed", "pinned", "registered"] {
        program.run(kind).has(&[]);
        program.clone().with(&["--as", "jetson"]).run(kind).has(&[]);
    }
}

#[test]
fn a_signal_handler_may_write_while_pages_are_being_guarded() {
    static BETWEEN: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
    extern "C" fn write_a_byte(_: c_int) {
        unsafe { libc::write(-1, BETWEEN.load(SeqCst) as *const c_void, 1) };
    }
    let program = twins(|_, [one, _], _| {
        let (host, x, thread) =
            (pinned_memory(3 * PAGES), device_memory(PAGES), unsafe { libc::pthread_self() });
        BETWEEN.store(host + PAGES as u64, SeqCst);
        unsafe { libc::signal(libc::SIGUSR1, write_a_byte as *const () as usize) };
        let interrupter = std::thread::spawn(move || {
            for _ in 0..10_000 {
                unsafe { libc::pthread_kill(thread, libc::SIGUSR1) };
                std::thread::sleep(std::time::Duration::from_micros(20));
            }
        });
        while !interrupter.is_finished() {
            [0, 2].into_iter().for_each(|part| copy(x, host + part * PAGES as u64, PAGES, one));
            ok!(cuStreamSynchronize(one));
        }
    });
    program.on_simulator("discrete").run("fixed").has(&[]);
}
