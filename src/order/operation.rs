//! What the tracker is asked, and what it answers.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::attachment::Reach;
use super::clock::Stamp;
use super::pattern::{Bytes, Pattern};
use super::timeline::{Queue, Ticket, Tickets};

/// What a piece of work does to some bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Only reads them. Readers run together.
    Read,
    /// Writes them, and may read them too.
    Write,
}

/// Who orders the work on a buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Policy {
    /// The library inserts the waits and attachments that are needed, and no others.
    #[default]
    Automatic,
    /// The library inserts nothing, and a map does not wait. The [race check](crate::check)
    /// reports what is missing. Releasing the buffer in flight is still safe.
    Manual,
}

pub(crate) type ResourceId = usize;
pub(crate) type HoldId = u64;

/// How far a claim takes part in the ordering. Each kind keeps its resource alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Tracking {
    Ordered,
    /// A read that may race with the GPU's work, but not with a map for writing.
    Snapshot,
    /// The work touches none of the bytes.
    KeepAlive,
}

/// Some bytes of a resource that an operation touches.
#[derive(Clone, Debug)]
pub(crate) struct Claim {
    pub(crate) resource: ResourceId,
    pub(crate) range: Range<usize>,
    /// Which bytes of the range, unless it is all of them.
    pub(crate) pattern: Option<Arc<Pattern>>,
    pub(crate) access: Access,
    pub(crate) tracking: Tracking,
}

impl Claim {
    /// Whether two claims on one resource are the same.
    #[inline]
    pub(super) fn is_like(&self, other: &Self) -> bool {
        self.range == other.range
            && (self.access, self.tracking) == (other.access, other.tracking)
            && self.pattern == other.pattern
    }

    /// Whether two claims on one resource share a byte.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.bytes().overlaps(other.bytes())
    }

    pub(super) fn bytes(&self) -> Bytes<'_> {
        Bytes { start: self.range.start, end: self.range.end, pattern: self.pattern.as_deref() }
    }
}

/// What a claim can be read from, so that callers need not copy theirs into a list.
pub(crate) trait Claiming {
    fn claim(&self) -> Claim;
}

impl Claiming for Claim {
    #[inline]
    fn claim(&self) -> Claim {
        self.clone()
    }
}

/// What keeps conflicting work off some bytes while it is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Holder {
    Map,
    Scope,
    /// Ends by itself, so a conflicting call waits for it instead of failing.
    Transfer,
}

/// How an operation relates to holds.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Holding {
    No,
    /// The claims stay held after the operation.
    Opens(Holder),
    /// The operation stands for all the work since the hold was opened, and ends it.
    Closes(HoldId),
    /// The operation is made by the owner of this hold.
    Within(HoldId),
}

/// A line of the user's source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Site {
    pub(crate) file: &'static str,
    pub(crate) line: u32,
}

/// What a race report says of an operation.
#[derive(Debug)]
pub(crate) struct Origin {
    pub(crate) operation: &'static str,
    pub(crate) kernel: Option<Arc<str>>,
    /// `None` on the host.
    pub(crate) stream: Option<Arc<str>>,
    pub(crate) site: Site,
}

pub(crate) struct Operation<'a, C = Claim> {
    pub(crate) claims: &'a [C],
    /// Operations to wait for, whatever the claims.
    pub(crate) after: &'a [Stamp],
    pub(crate) holding: Holding,
    /// The operation changes the attachment of its one claim's resource to this.
    pub(crate) attaches: Option<Reach>,
    /// How managed memory must be attached for the work.
    pub(crate) requires: Reach,
    /// Given while the race check is on.
    pub(crate) origin: Option<Arc<Origin>>,
}

impl Default for Operation<'_> {
    fn default() -> Self {
        let (holding, requires) = (Holding::No, Reach::Suitable);
        Self { claims: &[], after: &[], holding, attaches: None, requires, origin: None }
    }
}

/// Why an operation cannot begin yet. Nothing has been recorded.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Held {
        claim: usize,
        by: Holder,
        range: Range<usize>,
    },
    /// The claim's resource must be attached first.
    Unattached {
        claim: usize,
    },
}

/// A wait that the queue needs.
pub(crate) struct Dependency<Q: Queue> {
    pub(crate) ticket: Ticket<Q>,
    /// The claim that conflicts, unless the wait was asked for.
    pub(crate) claim: Option<usize>,
}

/// A conflict that nothing orders.
#[derive(Debug)]
pub(crate) struct Conflict {
    pub(crate) claim: usize,
    pub(crate) range: Range<usize>,
    pub(crate) earlier: Arc<Origin>,
    pub(crate) earlier_access: Access,
}

/// An operation that has its place in the serial order.
pub(crate) struct Decision<Q: Queue> {
    pub(crate) seq: u64,
    pub(crate) waits: SmallVec<[Dependency<Q>; 2]>,
    /// The hold that the operation opened, if it opens one.
    pub(crate) hold: HoldId,
    /// The attachment to make. [`Reach::Suitable`] has been settled.
    pub(crate) attaches: Option<Reach>,
    pub(crate) races: Vec<Conflict>,
}

impl<Q: Queue> Default for Decision<Q> {
    #[inline]
    fn default() -> Self {
        Self { seq: 0, waits: SmallVec::new(), hold: 0, attaches: None, races: Vec::new() }
    }
}

/// The answer to a request to map.
pub(crate) enum HostAccess<Q: Queue> {
    /// Ask again once these are done.
    After(Tickets<Q>),
    Granted {
        must_attach: bool,
        races: Vec<Conflict>,
    },
}
