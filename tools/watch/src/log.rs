//! Sends messages to the command, and keeps the counters that it reads.

use std::fs::OpenOptions;
use std::hash::{BuildHasher, Hash};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, OnceLock};

use curail_analysis::trace::format::RunFacts;
use curail_protocol::*;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::process::{FOLDER, SETTINGS, lock};

/// A process that has outlived the command has none, and nobody to tell.
pub static LOG: LazyLock<Option<Log>> = LazyLock::new(open);
/// The process's number in the log, and its counters.
static PROCESS: OnceLock<(u64, &[AtomicU64])> = OnceLock::new();
/// The count of each finding, by a hash of what makes it the same as another.
static FINDINGS: LazyLock<Mutex<FxHashMap<u64, Option<&AtomicU64>>>> =
    LazyLock::new(Mutex::default);

fn open() -> Option<Log<'static>> {
    let file = OpenOptions::new().read(true).write(true).open(FOLDER.join(LOG_FILE)).ok()?;
    let map = std::mem::ManuallyDrop::new(memmap2::MmapRaw::map_raw(&file).ok()?);
    // A core dump of the program has no use for it.
    _ = map.advise(memmap2::Advice::DontDump);
    // SAFETY: the mapping is page-aligned, that long, never unmapped, and only touched atomically.
    Some(Log(unsafe { std::slice::from_raw_parts(map.as_ptr().cast(), map.len() / 8) }))
}

/// Tells the command of this process, unless that has been done. Nothing is logged before it.
pub fn introduce(facts: RunFacts) {
    let Some(log) = *LOG else {
        // A sandbox may forbid the writing. Once the command has ended, the file is gone.
        if SETTINGS.command > 0 && FOLDER.join(LOG_FILE).exists() {
            let value = libc::sigval { sival_ptr: std::ptr::without_provenance_mut(LOG_IS_CLOSED) };
            // SAFETY: any other process would ignore this signal.
            unsafe { libc::sigqueue(SETTINGS.command, libc::SIGURG, value) };
        }
        return;
    };
    PROCESS.get_or_init(|| {
        let program = std::env::current_exe().unwrap_or_default();
        let command = program.file_name().unwrap_or_default().to_string_lossy().into();
        let (message, number) =
            (Message::Process { id: std::process::id(), command, facts }, log.add_process());
        let counters = log.append(LogSection::Findings, number, COUNTERS, &json(&message));
        (number, counters.unwrap_or_default())
    });
}

fn counter(counter: Counter) -> Option<&'static AtomicU64> {
    PROCESS.get()?.1.get(counter as usize)
}

pub fn count(which: Counter) {
    add(which, 1);
}

pub fn add(which: Counter, change: i64) {
    counter(which).map(|counter| counter.fetch_add(change.cast_unsigned(), Relaxed));
}

pub fn set(which: Counter, value: usize) {
    counter(which).inspect(|counter| counter.store(value as u64, Relaxed));
}

/// Sends a message, and returns the `counters` that go with it, unless the log is full.
fn append(section: LogSection, counters: usize, message: &Message) -> Option<&'static [AtomicU64]> {
    (*LOG)?.append(section, PROCESS.get()?.0, counters, &json(message))
}

fn json(message: &Message) -> Vec<u8> {
    serde_json::to_vec(message).expect("a message is plain data")
}

/// Sends a call stack, which findings and the timeline both refer to.
pub fn send_site(id: SiteId, frames: Vec<StackFrame>) {
    append(LogSection::Findings, 0, &Message::Site(id, frames));
}

pub fn send_to_timeline(message: &Message) {
    if append(LogSection::Timeline, 0, message).is_none() {
        count(Counter::RecordsDropped);
    }
}

/// Counts a finding, and sends it if none with the same `key` has been sent. Returns its count, from
/// which the caller may take this one back. The command leaves out a finding whose count is zero.
pub fn report(key: impl Hash, describe: impl FnOnce() -> Observed) -> Option<&'static AtomicU64> {
    let (mut findings, key) = (lock(&FINDINGS), FxBuildHasher.hash_one(key));
    if findings.len() == MOST_FINDINGS && !findings.contains_key(&key) {
        count(Counter::FindingsDropped);
        return None;
    }
    let send = || append(LogSection::Findings, 1, &Message::Finding(describe().into()))?.first();
    findings.entry(key).or_insert_with(send).inspect(|count| _ = count.fetch_add(1, Relaxed))
}
