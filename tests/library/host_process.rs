//! The library's threads, and a kernel's output, as the rest of the process sees them.

#![cfg(target_os = "linux")]

use std::os::fd::AsRawFd;

use curail::MemoryKind::{Device, Pinned};
use curail::{Access, Arg, Buffer, Module, Stream, Use};
use curail_testing::*;

/// The line of each of the library's threads' status that starts with `key`, without that.
fn status_of_our_threads(key: &str) -> Vec<String> {
    let tasks = std::fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
    let statuses = tasks.filter_map(|task| std::fs::read_to_string(task.join("status")).ok());
    let ours = statuses.filter(|status| status.starts_with("Name:\tcurail-"));
    ours.filter_map(|status| {
        Some(status.lines().find_map(|line| line.strip_prefix(key))?.trim().into())
    })
    .collect()
}

/// Has the monitor, the reaper and the copy threads started, and returns how many that makes.
fn start_every_thread() -> usize {
    let stream = gpu().stream();
    holding(&stream, Device, &vec![0u8; 8 << 20]);
    stream.record().unwrap().on_complete(drop).unwrap();
    gpu().context.trim().unwrap();
    let count = 2 + curail::transfer_threads().unwrap();
    eventually("the threads have their names", || status_of_our_threads("Name:").len() == count);
    count
}

#[test]
fn our_threads_block_every_asynchronous_signal_and_the_callers_mask_stays() {
    in_own_process(|| {
        let own_mask = || {
            std::fs::read_to_string("/proc/thread-self/status")
                .unwrap()
                .lines()
                .find(|line| line.starts_with("SigBlk"))
                .map(String::from)
        };
        let before = own_mask();
        start_every_thread();
        assert_eq!(own_mask(), before);
        let masks = status_of_our_threads("SigBlk:");
        if masks.is_empty() || cfg!(target_arch = "aarch64") && sim::is_simulator() {
            return skip("this system, or its emulator, does not show the masks");
        }
        for mask in masks {
            let blocks =
                |signal: i32| u64::from_str_radix(&mask, 16).unwrap() >> (signal - 1) & 1 == 1;
            let asynchronous = [
                libc::SIGTERM,
                libc::SIGINT,
                libc::SIGHUP,
                libc::SIGCHLD,
                libc::SIGUSR1,
                libc::SIGRTMAX(),
            ];
            assert!(asynchronous.into_iter().all(blocks) && !blocks(libc::SIGSEGV), "{mask}");
        }
    });
}

#[test]
fn our_threads_take_their_number_and_cores_from_the_process_and_not_from_a_bound_caller() {
    in_own_process(|| {
        if std::thread::available_parallelism().unwrap().get() < 2 {
            return skip("there is one core");
        }
        let cores = |thread| {
            // SAFETY: the set is plain data of the size that is given.
            unsafe {
                let mut set = std::mem::zeroed();
                assert_eq!(libc::sched_getaffinity(thread, size_of_val(&set), &mut set), 0);
                libc::CPU_COUNT(&set)
            }
        };
        let all = cores(0);
        // SAFETY: as above.
        unsafe {
            let mut one = std::mem::zeroed();
            libc::CPU_SET(libc::sched_getcpu() as usize, &mut one);
            assert_eq!(libc::sched_setaffinity(0, size_of_val(&one), &one), 0);
        }
        assert!(start_every_thread() > 2, "there is no copy thread");
        let threads = || status_of_our_threads("Pid:").into_iter().map(|id| id.parse().unwrap());
        eventually("they have every core", || threads().all(|thread| cores(thread) == all));
        assert_eq!(cores(0), 1);
    });
}

/// A kernel that prints a full stop.
const PRINTING_PTX: &str = "
.version 3.2
.target sm_30
.address_size 64
.extern .func (.param .b32 result) vprintf(.param .b64 format, .param .b64 values);
.global .b8 text[2] = {46, 0};
.visible .entry nothing(.param .u64 a, .param .u64 b, .param .u64 c) {
    .reg .b64 address;
    .param .b64 format;
    .param .b64 values;
    .param .b32 result;
    cvta.global.u64 address, text;
    st.param.b64 [format], address;
    st.param.b64 [values], 0;
    call.uni (result), vprintf, (format, values);
    ret;
}";

#[test]
fn a_kernels_printf_has_appeared_when_any_wait_returns() {
    in_own_process(|| {
        // SAFETY: the PTX is valid.
        let module = unsafe { Module::load(&gpu().context, PRINTING_PTX.as_bytes()) }.unwrap();
        let (kernel, stream, folder) =
            (module.kernel("nothing").unwrap(), gpu().stream(), Scratch::new());
        let (buffer, file) = (
            gpu().buffer::<u8>(Pinned, 1 << 20),
            std::fs::File::create(folder.0.join("out")).unwrap(),
        );
        // A simulated kernel cannot print, so there the calls that would flush its text are counted.
        let printed = || match sim::is_simulator() {
            true => sim::calls(Some("cuEventSynchronize")),
            false => {
                // SAFETY: a null stream means all of them.
                (unsafe { libc::fflush(std::ptr::null_mut()) }, file.metadata().unwrap().len()).1
            }
        };
        let waits: [fn(&Stream, &Buffer); 7] = [
            |stream, _| stream.synchronize(PATIENCE).unwrap(),
            |stream, _| {
                eventually("it is idle", || stream.query().unwrap());
                stream.synchronize(PATIENCE).unwrap();
            },
            |stream, _| stream.record().unwrap().synchronize(PATIENCE).unwrap(),
            |_, buffer| buffer.synchronize(Access::Read, PATIENCE).unwrap(),
            |_, buffer| drop(buffer.map(PATIENCE).unwrap()),
            |stream, buffer| drop(download(stream, &buffer.slice(..4).unwrap())),
            |stream, buffer| drop(download(stream, buffer)),
        ];
        // SAFETY: the calls take descriptors that are open.
        let original = unsafe { (libc::dup(1), libc::dup2(file.as_raw_fd(), 1)).0 };
        let appeared = waits.map(|wait| {
            let (before, null) = (printed(), Arg::value(&0u64));
            let args = [null, null, null, Arg::indirect(Use::write(&buffer))];
            // SAFETY: the kernel touches no memory.
            unsafe { stream.launch(&kernel, one_thread(), &args) }.unwrap();
            wait(&stream, &buffer);
            printed() > before
        });
        // SAFETY: as above.
        unsafe { libc::dup2(original, 1) };
        assert_eq!(appeared, [true; 7]);
    });
}
