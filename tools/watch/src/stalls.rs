//! Keeps a blocking free from starting between a launch and the event that we record after it.
//!
//! Such a free waits for all running kernels, and blocks every record meanwhile. If the kernel that has just
//! been launched waits for its own thread, a blocked record would be a deadlock. So a free and a launch each
//! let the other get into the driver first. Both give up soon, since the other may be blocked there.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crate::process::lock;

const LONGEST_WAIT: Duration = Duration::from_millis(20);

static LAUNCHES: AtomicUsize = AtomicUsize::new(0);
static FREES: AtomicUsize = AtomicUsize::new(0);
/// When the newest free began.
static LAST_FREE: Mutex<Option<Instant>> = Mutex::new(None);

/// Counts a call until it is dropped.
pub struct UnderWay(&'static AtomicUsize);

impl UnderWay {
    /// It must last until our own calls that follow the launch have been made.
    pub fn launch() -> Self {
        let mut start = None;
        loop {
            let launch = Self::count(&LAUNCHES);
            // A free may first have waited for other launches.
            let is_old = |since: Instant| since.elapsed() > 2 * LONGEST_WAIT;
            if FREES.load(SeqCst) == 0
                || lock(&LAST_FREE).is_none_or(is_old)
                || is_old(*start.get_or_insert_with(Instant::now))
            {
                return launch;
            }
            drop(launch);
            std::thread::sleep(Duration::from_micros(20));
        }
    }

    pub fn free() -> Self {
        let start = *lock(&LAST_FREE).insert(Instant::now());
        let free = Self::count(&FREES);
        while LAUNCHES.load(SeqCst) > 0 && start.elapsed() < LONGEST_WAIT {
            std::thread::yield_now();
        }
        free
    }

    fn count(calls: &'static AtomicUsize) -> Self {
        calls.fetch_add(1, SeqCst);
        Self(calls)
    }
}

impl Drop for UnderWay {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}
