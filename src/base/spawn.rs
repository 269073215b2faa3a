//! Starts the library's threads, which take after the process and not after whoever needed them.

use super::error::{Error, ErrorKind, Result};

/// Starts a thread that takes no asynchronous signal, and may use all of the process's cores.
pub(crate) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    start(name, body).map(drop)
}

/// How many threads the process can run at once, even if the calling one is bound to a core.
pub(crate) fn cores() -> usize {
    let count = || std::thread::available_parallelism().map_or(1, usize::from);
    start("curail-cores", count).ok().and_then(|thread| thread.join().ok()).unwrap_or_else(count)
}

fn start<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> Result<std::thread::JoinHandle<T>> {
    // The mask is inherited, so there is no moment at which the new thread could take a signal.
    let _blocked = native::BlockedSignals::new();
    let settings = native::ProcessSettings::read();
    let spawned = std::thread::Builder::new().name(name.into()).spawn(move || {
        settings.adopt();
        body()
    });
    spawned.map_err(|error| Error::new(ErrorKind::Io, format!("no thread can be started: {error}")))
}

#[cfg(target_os = "linux")]
mod native {
    use std::mem::zeroed;

    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};

    /// Blocks every asynchronous signal on this thread, until dropped.
    pub(super) struct BlockedSignals(libc::sigset_t);

    impl BlockedSignals {
        pub(super) fn new() -> Self {
            // SAFETY: a signal set is plain data, and the pointers are to live locals.
            unsafe {
                let (mut blocked, mut before) = (zeroed(), zeroed());
                libc::sigfillset(&mut blocked);
                // A thread that faults with these blocked ends the process, past its handlers.
                for fault in [SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS, SIGABRT] {
                    libc::sigdelset(&mut blocked, fault);
                }
                libc::pthread_sigmask(libc::SIG_SETMASK, &blocked, &mut before);
                Self(before)
            }
        }
    }

    impl Drop for BlockedSignals {
        fn drop(&mut self) {
            // SAFETY: the pointer is to a live field.
            unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, std::ptr::null_mut()) };
        }
    }

    /// Linux keeps these for each thread, so the process's are taken from its threads.
    pub(super) struct ProcessSettings {
        /// The cores of the thread that has the most.
        cores: Option<libc::cpu_set_t>,
    }

    impl ProcessSettings {
        pub(super) fn read() -> Self {
            let tasks = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
            let others = tasks.filter_map(|task| task.file_name().to_str()?.parse().ok());
            let sets = others.chain([main_thread()]).filter_map(cores_of);
            // SAFETY: the call only reads the set.
            Self { cores: sets.max_by_key(|set| unsafe { libc::CPU_COUNT(set) }) }
        }

        /// Also takes the main thread's priority. What the system refuses stays as inherited.
        pub(super) fn adopt(self) {
            let main = main_thread();
            // SAFETY: the calls take integers, and pointers to live plain data of the right size.
            unsafe {
                if let Some(cores) = self.cores {
                    libc::sched_setaffinity(0, size_of_val(&cores), &cores);
                }
                let mut priority = zeroed();
                if libc::sched_getparam(main, &mut priority) == 0 {
                    libc::sched_setscheduler(0, libc::sched_getscheduler(main), &priority);
                    let nice = libc::getpriority(libc::PRIO_PROCESS, main as libc::id_t);
                    libc::setpriority(libc::PRIO_PROCESS, 0, nice);
                }
            }
        }
    }

    fn main_thread() -> libc::pid_t {
        std::process::id() as libc::pid_t
    }

    fn cores_of(thread: libc::pid_t) -> Option<libc::cpu_set_t> {
        // SAFETY: the set is plain data, and has the size that is given.
        unsafe {
            let mut set = zeroed();
            (libc::sched_getaffinity(thread, size_of_val(&set), &mut set) == 0).then_some(set)
        }
    }
}

/// Elsewhere a new thread inherits none of this from the one that starts it.
#[cfg(not(target_os = "linux"))]
mod native {
    pub(super) struct BlockedSignals;
    pub(super) struct ProcessSettings;

    impl BlockedSignals {
        pub(super) fn new() -> Self {
            Self
        }
    }

    impl ProcessSettings {
        pub(super) fn read() -> Self {
            Self
        }

        pub(super) fn adopt(self) {}
    }
}
