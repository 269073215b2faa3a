//! Sends messages to the command, and keeps the counters that it reads.

use std::fs::OpenOptions;
use std::hash::{BuildHasher, Hash};
use std::io::Write;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};
use std::time::SystemTime;

use curail_analysis::watch::*;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::process::{FOLDER, lock};

/// A process may replace itself with another program, so its id alone would not do.
static FILE_STEM: LazyLock<PathBuf> = LazyLock::new(|| {
    let started = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    FOLDER.join(format!("{started:024}-{}", std::process::id()))
});

static COUNTS: LazyLock<&[AtomicU64]> = LazyLock::new(|| {
    let map = || {
        let path = FILE_STEM.with_extension(COUNTERS_EXTENSION);
        let mut file = OpenOptions::new().read(true).write(true).create_new(true).open(path)?;
        // With the blocks written, a full disk cannot make a later count fault.
        file.write_all(&[0; COUNTERS * size_of::<u64>()])?;
        memmap2::MmapRaw::map_raw(&file)
    };
    match map() {
        // SAFETY: the mapping is page-aligned, that long, and never unmapped.
        Ok(map) => unsafe {
            std::slice::from_raw_parts(std::mem::ManuallyDrop::new(map).as_ptr().cast(), COUNTERS)
        },
        // A process that has outlived the command has nobody to tell.
        Err(_) => (0..COUNTERS).map(|_| AtomicU64::new(0)).collect::<Vec<_>>().leak(),
    }
});

static UNSENT: Mutex<Vec<u8>> = Mutex::new(Vec::new());
/// The number of each finding, by a hash of what makes it the same as another.
static FINDINGS: LazyLock<Mutex<FxHashMap<u64, usize>>> = LazyLock::new(Mutex::default);

pub fn count(counter: Counter) {
    COUNTS[counter as usize].fetch_add(1, Relaxed);
}

/// Queues a message, for the next [`flush`].
pub fn send(message: &Message) {
    let mut unsent = lock(&UNSENT);
    serde_json::to_writer(&mut *unsent, message).expect("a message is plain data");
    unsent.push(b'\n');
}

/// The file is opened afresh each time, because programs close descriptors that they do not know.
pub fn flush() {
    let mut unsent = lock(&UNSENT);
    if !unsent.is_empty() {
        let file = OpenOptions::new()
            .append(true)
            .create(true)
            .open(FILE_STEM.with_extension(MESSAGES_EXTENSION));
        if file.and_then(|mut file| file.write_all(&unsent)).is_err() {
            count(Counter::GaveUp);
        }
        unsent.clear();
    }
}

/// Counts a finding, and sends it at once if none with the same `key` has been sent.
pub fn report(key: impl Hash, describe: impl FnOnce() -> Observed) {
    let (mut findings, key) = (lock(&FINDINGS), FxBuildHasher.hash_one(key));
    let next = findings.len();
    if next == MOST_FINDINGS && !findings.contains_key(&key) {
        return count(Counter::FindingsDropped);
    }
    let number = *findings.entry(key).or_insert(next);
    COUNTS[Counter::FirstFinding as usize + number].fetch_add(1, Relaxed);
    if number == next {
        send(&Message::Finding(describe().into()));
        flush();
    }
}

/// Takes back one count of a finding. The command leaves out one that has none left.
pub fn withdraw(key: impl Hash) {
    if let Some(number) = lock(&FINDINGS).get(&FxBuildHasher.hash_one(key)) {
        COUNTS[Counter::FirstFinding as usize + number].fetch_sub(1, Relaxed);
    }
}
