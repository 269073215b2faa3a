//! Folds the repeats of a race, and words the report.

use std::collections::hash_map::Entry;
use std::fmt;
use std::hash::Hash;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use curail_order::{Access, ResourceId};
use rustc_hash::FxHashMap;

use super::{Origin, Unordered};

/// Beyond this many races on one buffer, their bytes no longer tell them apart. A loop that races on
/// ever new bytes would otherwise fill the memory.
const MOST_PER_BUFFER: usize = 1024;

/// A race, and how often it has happened.
#[derive(Debug)]
pub struct RaceReport<Site> {
    /// The name of the buffer.
    pub buffer: Arc<str>,
    /// The bytes that both sides touched, the first time.
    pub range: Range<usize>,
    /// The earlier side and the later one, each with what it did.
    pub sides: [(Arc<Origin<Site>>, Access); 2],
    count: AtomicU64,
}

impl<Site> RaceReport<Site> {
    /// How often it has happened so far.
    pub fn count(&self) -> u64 {
        self.count.load(Relaxed)
    }
}

impl<Site: fmt::Display> fmt::Display for RaceReport<Site> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "race on bytes {:?} of {:?}", self.range, self.buffer)?;
        if self.count() > 1 {
            write!(f, " ({} times)", self.count())?;
        }
        for (origin, access) in &self.sides {
            let verb = if *access == Access::Write { "written" } else { "read" };
            write!(f, "\n  {verb} by {}", origin.operation)?;
            if let Some(kernel) = &origin.kernel {
                write!(f, " of {kernel:?}")?;
            }
            match &origin.stream {
                Some(stream) => write!(f, " on {stream:?}")?,
                None => write!(f, " on the host")?,
            }
            match &origin.site {
                Some(site) => write!(f, " at {site}")?,
                None => write!(f, " at (unknown):0")?,
            }
        }
        let [first, second] = self.sides.each_ref().map(|(origin, _)| origin.stream.as_deref());
        write!(
            f,
            "\n  fix: record an event on {:?} after the first, and ",
            first.unwrap_or_default()
        )?;
        match second {
            Some(stream) => write!(f, "make {stream:?} wait for it before the second"),
            None => write!(f, "wait for it on the host before the second"),
        }
    }
}

#[derive(PartialEq, Eq, Hash)]
struct SideKey<Site> {
    operation: &'static str,
    kernel: Option<Arc<str>>,
    writes: bool,
    site: Option<Site>,
    /// Given only if a site is unknown.
    stream: Option<Arc<str>>,
}

/// Two races on a buffer are the same if the same two calls in the source made them. Where a call's
/// site is unknown, their streams and their bytes must be the same instead.
type RaceKey<Site> = ([SideKey<Site>; 2], Option<Range<usize>>);

/// The distinct races so far.
pub struct RaceLog<Site>(FxHashMap<ResourceId, FxHashMap<RaceKey<Site>, Arc<RaceReport<Site>>>>);

impl<Site> Default for RaceLog<Site> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<Site: Clone + Eq + Hash> RaceLog<Site> {
    /// Counts a race on the buffer with this number and name, and returns its report if it is new.
    pub fn add(
        &mut self,
        (buffer, name): (ResourceId, Arc<str>),
        race: Unordered<Arc<Origin<Site>>>,
        later: (Arc<Origin<Site>>, Access),
    ) -> Option<Arc<RaceReport<Site>>> {
        let (known, sides) = (self.0.entry(buffer).or_default(), [race.earlier, later]);
        let lacks_site = sides.iter().any(|(origin, _)| origin.site.is_none());
        let side_keys = sides.each_ref().map(|(origin, access)| SideKey {
            operation: origin.operation,
            kernel: origin.kernel.clone(),
            writes: *access == Access::Write,
            site: origin.site.clone(),
            stream: origin.stream.clone().filter(|_| lacks_site && known.len() < MOST_PER_BUFFER),
        });
        let bytes = (lacks_site && known.len() < MOST_PER_BUFFER).then(|| race.range.clone());
        match known.entry((side_keys, bytes)) {
            Entry::Occupied(repeat) => {
                repeat.get().count.fetch_add(1, Relaxed);
                None
            }
            Entry::Vacant(new) => {
                let report = RaceReport { buffer: name, range: race.range, sides, count: 1.into() };
                Some(new.insert(report.into()).clone())
            }
        }
    }

    /// Forgets the races of a buffer that will not be used again.
    pub fn remove_buffer(&mut self, buffer: ResourceId) {
        self.0.remove(&buffer);
    }
}
