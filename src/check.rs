//! The race check, for buffers under [`Policy::Manual`](crate::Policy::Manual).
//!
//! It reports conflicting accesses that nothing orders, whether or not this run's timing exposed
//! them. Order comes from streams, events, waits on the host, successful queries, downloads and
//! the legacy default stream. It sees only calls made through curail, so no report does not mean
//! no race: undeclared work, and waits made with raw handles, are unknown to it.
//!
//! `CURAIL_CHECK=1` turns it on without recompiling, and prints each new race to standard error.
//!
//! ```no_run
//! curail::check::start();
//! // ... the program's work ...
//! while let Some(race) = curail::check::take_race() {
//!     eprintln!("{race}");
//! }
//! ```

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::io::Write;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::memory::Use;
use crate::mode::Mode;
use crate::order::{Access, Conflict, Origin, Site};
use crate::os;
use crate::stream::LEDGER;
use crate::sync::Mutex;

static PRINTING: AtomicBool = AtomicBool::new(false);
static FOUND: Mutex<Option<Found>> = Mutex::new(None);

/// Races are one if they are between the same two calls in the source, so both are bounded.
#[derive(Default)]
struct Found {
    counts: HashMap<[(Site, &'static str, bool); 2], Arc<AtomicU64>>,
    untaken: VecDeque<Race>,
}

/// Two conflicting accesses that nothing orders. Its text names both, and the wait that is missing.
#[derive(Clone, Debug)]
pub struct Race {
    buffer: Arc<str>,
    range: Range<usize>,
    earlier: (Arc<Origin>, Access),
    later: (Arc<Origin>, Access),
    count: Arc<AtomicU64>,
}

impl Race {
    /// The label of the buffer.
    pub fn buffer(&self) -> &str {
        &self.buffer
    }

    /// The bytes that both touched, from the start of the whole buffer.
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    /// How often these two calls have raced so far. Only the first time is reported.
    pub fn count(&self) -> u64 {
        self.count.load(Relaxed)
    }
}

impl fmt::Display for Race {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "race on bytes {:?} of {:?}", self.range, self.buffer)?;
        if self.count() > 1 {
            write!(f, " ({} times)", self.count())?;
        }
        for (origin, access) in [&self.earlier, &self.later] {
            let verb = if *access == Access::Write { "written" } else { "read" };
            write!(f, "\n  {verb} by {}", origin.operation.rsplit(' ').next().unwrap_or_default())?;
            if let Some(kernel) = &origin.kernel {
                write!(f, " of {kernel:?}")?;
            }
            match &origin.stream {
                Some(stream) => write!(f, " on {stream:?}")?,
                None => write!(f, " on the host")?,
            }
            write!(f, " at {}:{}", origin.site.file, origin.site.line)?;
        }
        let first = self.earlier.0.stream.as_deref().unwrap_or_default();
        write!(f, "\n  fix: record an event on {first:?} after the first, and ")?;
        match &self.later.0.stream {
            Some(stream) => write!(f, "make {stream:?} wait for it before the second"),
            None => write!(f, "wait for it on the host before the second"),
        }
    }
}

/// Turns the check on, for work queued from now on.
pub fn start() {
    set(true);
}

/// Turns the check off. Races found so far can still be taken.
pub fn stop() {
    set(false);
}

/// The oldest race that has not been taken.
pub fn take_race() -> Option<Race> {
    if os::is_forked() { None } else { FOUND.lock().as_mut()?.untaken.pop_front() }
}

fn set(on: bool) {
    if !os::is_forked() {
        let mut ledger = LEDGER.lock();
        ledger.set_checking(on);
        Mode::Check.set(on);
    }
}

#[inline]
pub(crate) fn is_on() -> bool {
    Mode::Check.is_on()
}

/// Obeys `CURAIL_CHECK`.
pub(crate) fn start_if_asked() {
    if os::switch("CURAIL_CHECK") {
        PRINTING.store(true, Relaxed);
        start();
    }
}

/// `later` is the operation whose `uses` the conflicts are about.
#[cold]
pub(crate) fn report(conflicts: Vec<Conflict>, uses: &[Use], later: Option<&Arc<Origin>>) {
    let Some(later) = later else { return };
    for Conflict { claim, range, earlier, earlier_access } in conflicts {
        let sides = [(earlier, earlier_access), (later.clone(), uses[claim].access)];
        let key = sides
            .each_ref()
            .map(|(origin, access)| (origin.site, origin.operation, *access == Access::Write));
        let buffer = uses[claim].allocation.label.get();
        let mut guard = FOUND.lock();
        let found = guard.get_or_insert_default();
        let count = found.counts.entry(key).or_default().clone();
        if count.fetch_add(1, Relaxed) == 0 {
            let [earlier, later] = sides;
            let race = Race { buffer, range, earlier, later, count };
            found.untaken.push_back(race.clone());
            drop(guard);
            if PRINTING.load(Relaxed) {
                // Unlike `eprintln!`, this does not panic when standard error is closed.
                let _ = std::io::stderr().write_all(format!("curail: {race}\n").as_bytes());
            }
        }
    }
}
