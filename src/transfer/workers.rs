//! The threads that copy between pageable and pinned memory. They never call the driver.
//!
//! All transfers feed one queue, each a bounded number of pieces at a time, so they share the
//! threads fairly. A transfer's own thread works on the queue too, and so never waits for a worker
//! to wake.

use std::sync::atomic::{AtomicUsize, Ordering::*, fence};
use std::time::{Duration, Instant};

use crossbeam_queue::ArrayQueue;
use once_cell::sync::Lazy;

use super::host_copy;
use crate::base::call::Call;
use crate::base::error::{Error, Result};
use crate::base::sync::{Condvar, Mutex};
use crate::base::wait::Backoff;
use crate::base::{os, spawn};

const MOST_THREADS: usize = 64;
/// Together with the calling thread, these outrun a PCIe 5 link in both directions.
const MOST_BY_DEFAULT: usize = 11;
/// How long a worker looks for more work before it sleeps. That bridges the gap between two chunks,
/// and waking takes about as long.
const LINGER: Duration = Duration::from_micros(200);
/// A smaller transfer is over before another thread could help.
const WORTH_SHARING: usize = 128 << 10;
/// A smaller one stays in the cache: the driver copies it on, or its caller reads it.
const WORTH_STREAMING: usize = 32 << 10;
const SMALLEST_PIECE: usize = 16 << 10;
const LARGEST_PIECE: usize = 128 << 10;
const UNSET: usize = usize::MAX;

static QUEUE: Lazy<ArrayQueue<Piece>> = Lazy::new(|| ArrayQueue::new(1024));
static WANTED: AtomicUsize = AtomicUsize::new(UNSET);
static RUNNING: AtomicUsize = AtomicUsize::new(0);
static ASLEEP: AtomicUsize = AtomicUsize::new(0);
static SLEEP_LOCK: Mutex<()> = Mutex::new(());
static WAKE_UP: Condvar = Condvar::new();

/// Sets how many threads help with uploads and downloads of pageable memory, up to 64.
///
/// They start on first use and sleep when idle. With zero, each transfer's own thread copies. The
/// default is `CURAIL_THREADS`, or else one less than three quarters of the cores, from 1 to 11.
pub fn set_transfer_threads(count: usize) -> Result<()> {
    Call::new("set the transfer threads").run(|_| {
        if count > MOST_THREADS {
            return Err(Error::invalid(format!(
                "{count} is more than the limit of {MOST_THREADS}"
            )));
        }
        let _lock = SLEEP_LOCK.lock();
        WANTED.store(count, Relaxed);
        WAKE_UP.notify_all();
        Ok(())
    })
}

/// How many threads help with uploads and downloads.
///
/// # Errors
/// If `CURAIL_THREADS` is not a number from 0 to 64.
pub fn transfer_threads() -> Result<usize> {
    if WANTED.load(Relaxed) == UNSET {
        let _ = WANTED.compare_exchange(UNSET, default_count()?, Relaxed, Relaxed);
    }
    Ok(WANTED.load(Relaxed))
}

fn default_count() -> Result<usize> {
    let Some(setting) = os::setting("CURAIL_THREADS") else {
        let cores = spawn::cores();
        return Ok(if cores == 1 { 0 } else { (cores * 3 / 4 - 1).clamp(1, MOST_BY_DEFAULT) });
    };
    let count = setting.to_str().and_then(|text| text.trim().parse().ok());
    count.filter(|&count| count <= MOST_THREADS).ok_or_else(|| {
        Error::invalid(format!(
            "CURAIL_THREADS is {setting:?}, but must be a number from 0 to {MOST_THREADS}"
        ))
    })
}

/// Rows to copy.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub(super) target: *mut u8,
    pub(super) target_pitch: usize,
    pub(super) source: *const u8,
    pub(super) source_pitch: usize,
    pub(super) width: usize,
    pub(super) count: usize,
}

/// One item of a batch: where it is in pageable memory, and where in its chunk of staging.
#[derive(Clone, Copy)]
pub(super) struct PackedItem {
    pub(super) host: *mut u8,
    pub(super) offset: usize,
    pub(super) size: usize,
}

#[derive(Clone, Copy)]
pub(super) enum CopyTask {
    Rows(Rows),
    Pack(*const [PackedItem], *mut u8),
    Unpack(*const [PackedItem], *const u8),
}

impl CopyTask {
    /// # Safety
    /// All the memory that the task names must be valid, and nobody else's to write or read.
    unsafe fn run(self, streaming: bool) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Rows(rows) => (0..rows.count).for_each(|row| {
                    let (to, from) = (row * rows.target_pitch, row * rows.source_pitch);
                    host_copy::copy(
                        rows.target.add(to),
                        rows.source.add(from),
                        rows.width,
                        streaming,
                    );
                }),
                Self::Pack(items, staging) => prefetching(&*items, |item| {
                    host_copy::copy(staging.add(item.offset), item.host, item.size, streaming);
                }),
                Self::Unpack(items, staging) => prefetching(&*items, |item| {
                    host_copy::copy(item.host, staging.add(item.offset), item.size, streaming);
                }),
            }
        }
        host_copy::fence();
    }
}

/// Scattered items each start with a cache miss, unless it was taken ahead.
fn prefetching(items: &[PackedItem], mut copy: impl FnMut(&PackedItem)) {
    const AHEAD: usize = 8;
    for (index, item) in items.iter().enumerate() {
        if let Some(later) = items.get(index + AHEAD) {
            host_copy::prefetch(later.host, later.size.min(256));
        }
        copy(item);
    }
}

struct Piece {
    task: CopyTask,
    streaming: bool,
    unfinished: *const AtomicUsize,
}

// SAFETY: whoever posts a piece keeps its memory, and its counter, valid until it is done.
unsafe impl Send for Piece {}

impl Piece {
    fn run(self) {
        // SAFETY: the promise of `CopyJob::post`. The counter is not touched after its decrement.
        unsafe {
            self.task.run(self.streaming);
            (*self.unfinished).fetch_sub(1, Release);
        }
    }
}

/// How a transfer's copies are cut up and made.
#[derive(Clone, Copy)]
pub(super) struct CopyMethod {
    /// The size of a piece; `None` keeps the work on the calling thread.
    pub(super) piece: Option<usize>,
    pub(super) streaming: bool,
}

impl CopyMethod {
    /// For a transfer of `total` bytes, in chunks of `chunk`. Starts the threads if it needs them.
    pub(super) fn of(total: usize, chunk: usize) -> Result<Self> {
        let threads = if total >= WORTH_SHARING { start()? } else { 0 };
        // Two for each thread, so that a late one holds the chunk up less.
        let piece =
            || (chunk / (2 * threads + 2)).next_power_of_two().clamp(SMALLEST_PIECE, LARGEST_PIECE);
        Ok(Self { piece: (threads > 0).then(piece), streaming: total >= WORTH_STREAMING })
    }
}

/// A job's unfinished pieces. It stands apart, so that the job may move while workers count.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct PieceCounter(AtomicUsize);

/// Copies in progress. Dropping it waits for them.
pub(super) struct CopyJob<'a> {
    unfinished: &'a AtomicUsize,
}

impl<'a> CopyJob<'a> {
    pub(super) fn new(counter: &'a PieceCounter) -> Self {
        Self { unfinished: &counter.0 }
    }

    /// Has the task done, by any thread. Call [`wake`] after the last.
    ///
    /// # Safety
    /// As for `CopyTask::run`, until the job is done.
    pub(super) unsafe fn post(&self, task: CopyTask, method: CopyMethod) {
        if method.piece.is_none() {
            // SAFETY: the caller's promise.
            return unsafe { task.run(method.streaming) };
        }
        self.unfinished.fetch_add(1, Relaxed);
        let piece = Piece { task, streaming: method.streaming, unfinished: self.unfinished };
        QUEUE.push(piece).unwrap_or_else(Piece::run);
    }

    /// Cuts `rows` into pieces, and has them done.
    ///
    /// # Safety
    /// As for [`post`](Self::post).
    pub(super) unsafe fn post_rows(&self, rows: Rows, method: CopyMethod) {
        let Some(piece) = method.piece else {
            // SAFETY: the caller's promise.
            return unsafe { self.post(CopyTask::Rows(rows), method) };
        };
        let together = (piece / rows.width.max(1)).max(1);
        for row in (0..rows.count).step_by(together) {
            for column in (0..rows.width).step_by(piece) {
                let part = Rows {
                    target: rows.target.wrapping_add(row * rows.target_pitch + column),
                    source: rows.source.wrapping_add(row * rows.source_pitch + column),
                    width: piece.min(rows.width - column),
                    count: together.min(rows.count - row),
                    ..rows
                };
                // SAFETY: the parts tile what the caller vouches for.
                unsafe { self.post(CopyTask::Rows(part), method) };
            }
        }
        wake();
    }

    pub(super) fn is_done(&self) -> bool {
        self.unfinished.load(Acquire) == 0
    }

    pub(super) fn finish(&self) {
        let mut backoff = Backoff::new();
        while !self.is_done() {
            help_unless(false, &mut backoff);
        }
    }
}

impl Drop for CopyJob<'_> {
    fn drop(&mut self) {
        self.finish();
    }
}

/// For a loop that moves transfers along. Unless it has just made `progress`, this does one piece of
/// anyone's copies, or pauses if there is none.
pub(super) fn help_unless(progress: bool, backoff: &mut Backoff) {
    if progress || QUEUE.pop().map(Piece::run).is_some() {
        *backoff = Backoff::new();
    } else {
        backoff.pause();
    }
}

/// Copies `size` bytes with the workers' help, and returns when that is done.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
pub(super) unsafe fn copy(target: *mut u8, source: *const u8, size: usize) -> Result<()> {
    let rows =
        Rows { target, target_pitch: size, source, source_pitch: size, width: size, count: 1 };
    // SAFETY: the caller's promise, and dropping the job waits for it.
    unsafe { CopyJob::new(&PieceCounter::default()).post_rows(rows, CopyMethod::of(size, size)?) };
    Ok(())
}

/// Wakes one worker, which wakes more while there is work. Each wake-up costs its caller microseconds.
pub(super) fn wake() {
    // Pairs with the fence in `sleep`: either it sees the piece, or this sees the sleeper.
    fence(SeqCst);
    if ASLEEP.load(Relaxed) > 0 {
        drop(SLEEP_LOCK.lock());
        WAKE_UP.notify_one();
    }
}

/// Brings the threads up to the number wanted, as far as the system allows.
fn start() -> Result<usize> {
    let wanted = transfer_threads()?;
    while RUNNING
        .fetch_update(Relaxed, Relaxed, |running| (running < wanted).then_some(running + 1))
        .is_ok()
    {
        if spawn::spawn("curail-copy", serve).is_err() {
            RUNNING.fetch_sub(1, Relaxed);
            break;
        }
    }
    Ok(RUNNING.load(Relaxed).min(wanted))
}

fn serve() {
    let surplus = |running| (running > WANTED.load(Relaxed)).then(|| running - 1);
    while RUNNING.fetch_update(Relaxed, Relaxed, surplus).is_err() {
        let (mut last_work, mut misses) = (Instant::now(), 0u32);
        while last_work.elapsed() < LINGER {
            match QUEUE.pop() {
                Some(piece) => {
                    if ASLEEP.load(Relaxed) > 0 && !QUEUE.is_empty() {
                        wake();
                        wake();
                    }
                    piece.run();
                    last_work = Instant::now();
                }
                None => {
                    misses = misses.wrapping_add(1);
                    idle(misses);
                }
            }
            if RUNNING.load(Relaxed) > WANTED.load(Relaxed) {
                break;
            }
        }
        sleep();
    }
}

/// A thread that has just been woken often shares a core with its waker, who must get to run.
fn idle(misses: u32) {
    if misses.is_multiple_of(4) {
        std::thread::yield_now();
    } else {
        (0..16).for_each(|_| std::hint::spin_loop());
    }
}

fn sleep() {
    let lock = SLEEP_LOCK.lock();
    ASLEEP.fetch_add(1, Relaxed);
    fence(SeqCst);
    if QUEUE.is_empty() && RUNNING.load(Relaxed) <= WANTED.load(Relaxed) {
        drop(WAKE_UP.wait(lock, None));
    }
    ASLEEP.fetch_sub(1, Relaxed);
}
