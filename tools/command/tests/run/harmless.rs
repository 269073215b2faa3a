//! A program without races does just what it does alone.

use std::ffi::{c_int, c_void};
use std::mem::zeroed;
use std::ops::Range;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use curail_testing::raw::*;
use curail_testing::{Random, cu, get, ok};
use libc::{PROT_READ, PROT_WRITE, SIG_BLOCK, SIG_SETMASK, SIGSEGV, SIGUSR1, sigset_t};

use crate::watched::*;

const KINDS: [&str; 3] = ["pinned", "managed", "registered"];
const SIZES: [usize; 5] = [256, 1024, 4096, 12_032, 70_144];
/// Everything is cut at multiples of this, which any of the CPU's actions has room in.
const CELL: usize = 256;
const ROUNDS: usize = 40;

/// What the handler of `SIGUSR1` writes to.
static TARGET: AtomicU64 = AtomicU64::new(0);

fn set_of(signals: &[c_int]) -> sigset_t {
    let mut set = unsafe { zeroed() };
    signals.iter().for_each(|&signal| _ = unsafe { libc::sigaddset(&mut set, signal) });
    set
}

fn all_signals() -> sigset_t {
    set_of(&Vec::from_iter(1..=libc::SIGRTMAX()))
}

fn members(set: &sigset_t) -> Vec<c_int> {
    (1..32).filter(|&signal| unsafe { libc::sigismember(set, signal) } == 1).collect()
}

fn mask(how: c_int, new: sigset_t) -> sigset_t {
    let mut old = set_of(&[]);
    assert_eq!(unsafe { libc::pthread_sigmask(how, &new, &mut old) }, 0);
    old
}

fn blocked() -> Vec<c_int> {
    members(&mask(SIG_BLOCK, set_of(&[])))
}

fn handle(signal: c_int, handler: extern "C" fn(c_int)) {
    let mut action: libc::sigaction = unsafe { zeroed() };
    (action.sa_sigaction, action.sa_mask) = (handler as usize, all_signals());
    unsafe { libc::sigaction(signal, &action, null_mut()) };
}

/// A system call's result, or its negated error.
fn outcome(result: i64) -> i64 {
    if result < 0 {
        -i64::from(std::io::Error::last_os_error().raw_os_error().unwrap())
    } else {
        result
    }
}

/// Queues work on some cells of a buffer, and returns those cells and whether they are written.
fn start_work(
    random: &mut Random,
    gpu: &Gpu,
    stream: CUstream,
    host: u64,
    cells: usize,
    device: u64,
) -> (Vec<usize>, bool) {
    let Range { start, end } = random.range(cells);
    let (at, size) = (host + (start * CELL) as u64, (end - start) * CELL);
    let kind = random.below(4);
    match kind {
        0 => copy(device, at, size, stream),
        1 => copy(at, device, size, stream),
        2 => {
            let add = function(gpu.testing, c"add_scalar");
            launch(add, stream, &[device, at, 1, size as u64 / 4]);
        }
        _ => {
            let width = 1 + random.below(end - start);
            let pitch = width + random.below(20);
            let rows = (end - start - width) / pitch + 1;
            let tile = CUDA_MEMCPY2D {
                srcMemoryType: CU_MEMORYTYPE_DEVICE,
                srcDevice: device,
                srcPitch: width * CELL,
                dstMemoryType: CU_MEMORYTYPE_UNIFIED,
                dstDevice: at,
                dstPitch: pitch * CELL,
                WidthInBytes: width * CELL,
                Height: rows,
                ..Default::default()
            };
            ok!(cuMemcpy2DAsync_v2(&tile, stream));
            let is_in_row =
                |cell: &usize| (cell - start) % pitch < width && (cell - start) / pitch < rows;
            return ((start..end).filter(is_in_row).collect(), true);
        }
    }
    ((start..end).collect(), kind != 0)
}

/// Does something that writes to the cell at `at`, and returns what came of it.
fn write_somehow(random: &mut Random, at: u64) -> i64 {
    extern "C" fn count(_: c_int) {
        word(TARGET.load(SeqCst)).fetch_add(1, SeqCst);
    }
    let pointer = at as *mut c_void;
    let result = unsafe {
        match random.below(7) {
            0 => outcome(libc::getrandom(pointer, 16, 0) as i64),
            1 => outcome(libc::stat(c"/".as_ptr(), pointer.cast()).into()),
            2 => {
                pointer.cast::<[u8; 2]>().write(*b"/\0");
                outcome(libc::access(pointer.cast(), libc::R_OK).into())
            }
            3 => {
                libc::sem_init(pointer.cast(), 0, 0);
                let waiter = std::thread::spawn(move || libc::sem_wait(at as _));
                std::thread::sleep(std::time::Duration::from_millis(1));
                (libc::sem_post(pointer.cast()) + waiter.join().unwrap()).into()
            }
            4 => {
                TARGET.store(at, SeqCst);
                handle(SIGUSR1, count);
                word(at).store(0, SeqCst);
                libc::raise(SIGUSR1);
                word(at).load(SeqCst).into()
            }
            5 => on_another_thread(|| {
                mask(SIG_BLOCK, all_signals());
                word(at).store(5, SeqCst);
                blocked().len() as i64
            }),
            _ => {
                let part = libc::iovec { iov_base: pointer, iov_len: 8 };
                let zeros = libc::open(c"/dev/zero".as_ptr(), libc::O_RDONLY);
                let read =
                    [&raw const part, 8 as _].map(|it| outcome(libc::readv(zeros, it, 1) as i64));
                libc::close(zeros);
                // The number of the descriptor shows that none is kept from the program.
                100 * (read[0] + read[1]) + i64::from(zeros)
            }
        }
    };
    unsafe { pointer.write_bytes(result as u8, CELL) };
    result
}

/// Has the kernel read the cell at `at`, by a call that goes past the C library.
fn read_by_kernel(at: u64) -> i64 {
    let mut ends = [0; 2];
    unsafe {
        libc::pipe(ends.as_mut_ptr());
        let written = outcome(libc::syscall(libc::SYS_write, ends[1], at, CELL));
        ends.into_iter().for_each(|end| _ = libc::close(end));
        written
    }
}

fn perform(seed: u64) {
    let (mut random, gpu, one) = (Random::new(seed), Gpu::take(), stream());
    let mut buffers = Vec::new();
    for size in [(); 6].map(|()| SIZES[random.below(SIZES.len())]) {
        let host = host_memory(KINDS[random.below(KINDS.len())], size);
        unsafe { (host as *mut u8).write_bytes(seed as u8, size) };
        buffers.push((host, size / CELL, upload(&vec![3; size], one)));
    }
    for round in 0..ROUNDS {
        let in_flight = buffers.iter().map(|&(host, cells, device)| match random.below(2) {
            0 => (Vec::new(), false),
            _ => start_work(&mut random, &gpu, one, host, cells, device),
        });
        let in_flight: Vec<_> = in_flight.collect();
        for (&(host, cells, _), (busy, is_written)) in buffers.iter().zip(in_flight) {
            // The cells beside those in flight are the ones that a guard could get wrong.
            let beside = busy.iter().flat_map(|&cell| [cell.wrapping_sub(1), cell + 1]);
            let free: Vec<_> =
                beside.chain([0]).filter(|cell| *cell < cells && !busy.contains(cell)).collect();
            let at = |cell: usize| host + (cell * CELL) as u64;
            if !free.is_empty() {
                let cell = free[random.below(free.len())];
                println!("{round}: wrote {}", write_somehow(&mut random, at(cell)));
            }
            if !busy.is_empty() && !is_written {
                println!("{round}: read {}", read_by_kernel(at(busy[random.below(busy.len())])));
            }
        }
        ok!(cuStreamSynchronize(one));
    }
    for (host, cells, _) in buffers {
        println!(
            "{:?}",
            Vec::from_iter((0..cells).map(|cell| word(host + (cell * CELL) as u64).load(SeqCst)))
        );
    }
}

#[test]
fn random_correct_programs_print_the_same_watched_as_alone() {
    let program = program(|seed| perform(seed.parse().unwrap()));
    // A process takes far longer to start on a real GPU.
    for seed in 0..if curail_testing::sim::is_simulator() { 30 } else { 5 } {
        let run = program.runs_as_alone(&seed.to_string()).has(&[]);
        assert!(run.checked("uses_of_host_memory") > 0);
    }
}

#[test]
fn sizes_and_overruns_are_as_they_are_alone() {
    let program = program(|kind| {
        let (_gpu, one, x) = (Gpu::take(), stream(), device_memory(PAGES));
        let host = host_memory(kind, 1000);
        let (mut start, mut size) = (0, 0);
        let found = cu!(cuMemGetAddressRange_v2(&mut start, &mut size, host + 8));
        println!("{found} {size} {}", pointer_attribute(CU_POINTER_ATTRIBUTE_RANGE_SIZE, host));
        println!("{}", cu!(cuMemsetD8Async(host + 1000, 0, 4, one)));
        for size in [1000, 1001, 4096] {
            let down = cu!(cuMemcpyAsync(host, x, size, one));
            let up = cu!(cuMemcpyAsync(x, host + 1, size - 1, one));
            let filled = cu!(cuMemsetD8Async(host, 0, size, one));
            println!("{size}: {down} {up} {filled}");
            assert_eq!(down == CUDA_SUCCESS, size == 1000);
            if kind == "managed" {
                let attached = cu!(cuStreamAttachMemAsync(one, host, size, CU_MEM_ATTACH_GLOBAL));
                let advised = cu!(cuMemAdvise(host, size, CU_MEM_ADVISE_SET_READ_MOSTLY, 0));
                println!(
                    "{size}: {attached} {advised} {}",
                    cu!(cuMemPrefetchAsync(host, size, 0, one))
                );
            }
        }
        ok!(cuCtxSynchronize());
    });
    for kind in ["pinned", "managed"] {
        let phrase = format!("1000 B of {kind} memory");
        program.runs_as_alone(kind).has(&["failed-call"]).says(&[&phrase, "it needs 1001 bytes"]);
    }
}

#[test]
fn pages_keep_the_protection_that_the_program_has_given_them() {
    fn rights(address: u64) -> String {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let start = |line: &&str| u64::from_str_radix(line.split('-').next().unwrap(), 16).unwrap();
        let line = maps.lines().rfind(|line| start(line) <= address).unwrap();
        line.split(' ').nth(1).unwrap().into()
    }
    let program = twins(|_, [one, _], _| {
        let x = device_memory(PAGES);
        let protect = |host: u64| unsafe { libc::mprotect(host as _, PAGES, PROT_READ) };
        for is_in_flight in [false, true] {
            let host = host_memory("registered", PAGES);
            (!is_in_flight).then(|| protect(host));
            copy(x, host, PAGES, one);
            is_in_flight.then(|| protect(host));
            ok!(cuStreamSynchronize(one));
            assert_eq!(rights(host), "r--p");
        }
        let code = map(PAGES, PROT_READ | PROT_WRITE | libc::PROT_EXEC);
        ok!(cuMemHostRegister_v2(code as _, PAGES, 0));
        copy(x, code, PAGES, one);
        ok!(cuStreamSynchronize(one));
        assert_eq!(rights(code), "rwxp");
    });
    program.runs_as_alone("fixed").has(&[]);
}

#[test]
fn a_blocked_fault_signal_is_seen_as_blocked_and_stays_pending() {
    static SENT: AtomicU32 = AtomicU32::new(0);
    extern "C" fn count(_: c_int) {
        SENT.fetch_add(1, SeqCst);
    }
    let program = twins(|_, [one, _], _| {
        let ([host, other], x) = ([PAGES; 2].map(pinned_memory), device_memory(PAGES));
        let mut all_others = all_signals();
        unsafe { libc::sigdelset(&mut all_others, SIGSEGV) };
        handle(SIGSEGV, count);
        for set in [all_signals(), set_of(&[SIGSEGV]), all_others] {
            let before = mask(SIG_SETMASK, set);
            // The driver makes the second copy with the CPU, into pages that are guarded.
            copy(x, host, PAGES, one);
            copy(host, other, PAGES, one);
            unsafe { libc::raise(SIGSEGV) };
            ok!(cuStreamSynchronize(one));
            let mut pending = set_of(&[]);
            unsafe { libc::sigpending(&mut pending) };
            println!("{:?} {:?} {SENT:?}", blocked(), members(&pending));
            mask(SIG_SETMASK, before);
            println!("{:?} {SENT:?}", blocked());
        }
        for set in [all_signals(), all_others] {
            mask(SIG_SETMASK, set);
            println!("{:?}", std::thread::spawn(blocked).join().unwrap());
        }
    });
    program.runs_as_alone("fixed").has(&[]);
}

#[test]
fn the_loaders_last_error_survives_a_first_call_of_the_c_library() {
    let program = twins(|_, [one, _], _| {
        fill(device_memory(4), 4, one);
        assert!(unsafe { libc::dlopen(c"absent.so".as_ptr(), libc::RTLD_NOW) }.is_null());
        unsafe { libc::pwritev(-1, null(), 0, 0) };
        assert!(!unsafe { libc::dlerror() }.is_null());
    });
    program.runs_as_alone("fixed");
}

#[test]
fn a_seccomp_filter_that_kills_for_unexpected_calls_is_not_tripped() {
    let program = twins(|_, [one, _], _| {
        let step = |code: u32, k, jt, jf| libc::sock_filter { code: code as u16, jt, jf, k };
        let mut steps = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0, 0)];
        for call in [libc::SYS_perf_event_open, libc::SYS_process_vm_readv, libc::SYS_pkey_alloc] {
            steps.push(step(libc::BPF_JMP | libc::BPF_JEQ, call as u32, 0, 1));
            steps.push(step(libc::BPF_RET, libc::SECCOMP_RET_KILL_PROCESS, 0, 0));
        }
        steps.push(step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0));
        let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
        assert_eq!(unsafe { libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) }, 0);
        assert_eq!(
            unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter) },
            0
        );
        let managed: u64 = get!(cuMemAllocManaged(64, CU_MEM_ATTACH_GLOBAL));
        copy(managed, pinned_memory(PAGES), 64, one);
    });
    program.runs_as_alone("fixed").has(&[]).says(&["could not be checked against the CPU"]);
}
