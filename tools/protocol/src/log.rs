//! The layout of the log, a file that the command and all watched processes map.
//!
//! The command allocates the whole file before the program starts, and each process maps it before
//! `main`. To append therefore takes no disk space, no descriptor and no permission, and a record is
//! there even if its process is killed right afterwards.

use std::sync::atomic::{AtomicU64, Ordering::*};

/// The words at the start of the log.
const LAST_PROCESS: usize = 0;
const LOST: usize = 1;
const CURSORS: usize = 2;
const HEADER_WORDS: usize = 4;
/// The size of the section for findings, which is 24 MiB.
const FINDINGS_WORDS: usize = 3 << 20;
/// What a record of the timeline is taken to need. Most need half of this.
const WORDS_PER_TIMELINE_RECORD: usize = 64;
/// A record begins with its own length in words, its process, its number of counters and its
/// text's length in bytes.
const RECORD_HEADER_WORDS: usize = 4;

/// A part of the log. They fill up separately, so that a long timeline never costs a finding.
#[derive(Clone, Copy, PartialEq)]
pub enum LogSection {
    Findings,
    Timeline,
}

/// A mapping of the whole file, which starts out as zeros.
#[derive(Clone, Copy)]
pub struct Log<'a>(pub &'a [AtomicU64]);

pub struct LogRecord<'a> {
    pub process: u64,
    pub counters: &'a [AtomicU64],
    /// It is empty if its process was killed while writing it.
    pub text: Vec<u8>,
}

impl<'a> Log<'a> {
    /// The size of the file, in bytes.
    pub fn size_for(timeline_records: u64) -> u64 {
        let timeline = timeline_records.saturating_mul(WORDS_PER_TIMELINE_RECORD as u64);
        timeline.saturating_add((HEADER_WORDS + FINDINGS_WORDS) as u64).saturating_mul(8)
    }

    /// A number for a process. Its id would not do, as `exec` keeps that.
    pub fn add_process(self) -> u64 {
        self.0[LAST_PROCESS].fetch_add(1, Relaxed) + 1
    }

    /// How many records have found no room in the section for findings.
    pub fn lost(self) -> u64 {
        self.0[LOST].load(Relaxed)
    }

    /// Appends a record, and returns its counters, which are zero. Returns `None` if it does not fit.
    pub fn append(
        self,
        section: LogSection,
        process: u64,
        counters: usize,
        text: &[u8],
    ) -> Option<&'a [AtomicU64]> {
        let length = RECORD_HEADER_WORDS + counters + text.len().div_ceil(8);
        let Some(record) = self.reserve(section, length) else {
            self.0[LOST].fetch_add((section == LogSection::Findings).into(), Relaxed);
            return None;
        };
        let (header, rest) = record.split_at(RECORD_HEADER_WORDS);
        let (counters, words) = rest.split_at(counters);
        for (word, bytes) in words.iter().zip(text.chunks(8)) {
            let mut padded = [0; 8];
            padded[..bytes.len()].copy_from_slice(bytes);
            word.store(u64::from_ne_bytes(padded), Relaxed);
        }
        header[1].store(process, Relaxed);
        header[2].store(counters.len() as u64, Relaxed);
        header[3].store(text.len() as u64, Release);
        Some(counters)
    }

    /// The records of a section, in the order in which they were begun.
    pub fn records(self, section: LogSection) -> impl Iterator<Item = LogRecord<'a>> {
        let mut rest = self.words(section);
        std::iter::from_fn(move || {
            let (record, after) = rest.split_at_checked(rest.first()?.load(Relaxed) as usize)?;
            let (header, body) = record.split_at_checked(RECORD_HEADER_WORDS)?;
            rest = after;
            let text_length = header[3].load(Acquire) as usize;
            let (counters, words) = body.split_at_checked(header[2].load(Relaxed) as usize)?;
            let text = words.iter().flat_map(|word| word.load(Relaxed).to_ne_bytes());
            let text = text.take(text_length).collect();
            Some(LogRecord { process: header[1].load(Relaxed), counters, text })
        })
    }

    /// Storing the length is what claims the room. So a process that is killed at any point leaves no
    /// hole that would hide the records after it.
    fn reserve(self, section: LogSection, length: usize) -> Option<&'a [AtomicU64]> {
        let (words, cursor) = (self.words(section), &self.0[CURSORS + section as usize]);
        loop {
            let start = cursor.load(Relaxed) as usize;
            let record = words.get(start..start + length)?;
            let claim = record[0].compare_exchange(0, length as u64, Relaxed, Relaxed);
            cursor.fetch_max(start as u64 + claim.err().unwrap_or(length as u64), Relaxed);
            if claim.is_ok() {
                return Some(record);
            }
        }
    }

    fn words(self, section: LogSection) -> &'a [AtomicU64] {
        let (findings, timeline) = self.0[HEADER_WORDS..].split_at(FINDINGS_WORDS);
        if section == LogSection::Findings { findings } else { timeline }
    }
}
