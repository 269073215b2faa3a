//! What the tracker is asked, and what it answers.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::attachment::AttachMode;
use crate::clock::OpId;
use crate::pattern::{ByteSet, Pattern};
use crate::progress::{Fence, Fences, StreamBackend};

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
    /// The library inserts nothing, and a map does not wait. The race check reports
    /// what is missing. Releasing the buffer in flight is still safe.
    Manual,
}

/// Names something that operations read and write, such as an allocation.
pub type ResourceId = usize;
/// Names a hold. Zero is none.
pub type HoldId = u64;

/// How far a claim takes part in the ordering. A release waits for claims of every kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tracking {
    /// It waits for the work that conflicts with it, and later work waits for it.
    Ordered,
    /// A read that may race with the GPU's work, but not with a map for writing.
    Snapshot,
    /// The work touches none of the bytes, but needs the resource to exist.
    KeepAlive,
}

/// Some bytes of a resource that an operation touches.
#[derive(Clone, Debug)]
pub struct Claim {
    /// What the bytes are part of.
    pub resource: ResourceId,
    /// From the first byte to the last.
    pub range: Range<usize>,
    /// Which bytes of the range are touched, unless all are.
    pub pattern: Option<Arc<Pattern>>,
    /// What is done to them.
    pub access: Access,
    /// How far the claim is ordered.
    pub tracking: Tracking,
}

impl Claim {
    /// An ordered claim on all of `range`.
    pub fn new(resource: ResourceId, range: Range<usize>, access: Access) -> Self {
        Self { resource, range, pattern: None, access, tracking: Tracking::Ordered }
    }

    /// The same bytes as a claim on `resource`, where this claim's own resource starts at `offset`.
    #[inline]
    #[must_use]
    pub fn moved(mut self, resource: ResourceId, offset: usize) -> Self {
        let shift = |range: &Range<usize>| range.start + offset..range.end + offset;
        if let Some(Pattern::Ranges(ranges)) = self.pattern.as_deref().filter(|_| offset != 0) {
            self.pattern = Some(Arc::new(Pattern::Ranges(ranges.iter().map(shift).collect())));
        }
        Self { resource, range: shift(&self.range), ..self }
    }

    /// Whether two claims on one resource share a byte.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.bytes().overlaps(other.bytes())
    }

    pub(crate) fn bytes(&self) -> ByteSet<'_> {
        ByteSet { start: self.range.start, end: self.range.end, pattern: self.pattern.as_deref() }
    }
}

/// Something that stands for a claim, so that callers need not copy theirs into a list of claims.
pub trait ToClaim {
    /// The claim's resource.
    fn resource(&self) -> ResourceId;
    /// The whole claim.
    fn claim(&self) -> Claim;
    /// Whether `other`, which is on the same resource, is that claim.
    fn is_like(&self, other: &Claim) -> bool;
}

impl ToClaim for Claim {
    fn resource(&self) -> ResourceId {
        self.resource
    }

    fn claim(&self) -> Claim {
        self.clone()
    }

    fn is_like(&self, other: &Claim) -> bool {
        self.range == other.range
            && (self.access, self.tracking) == (other.access, other.tracking)
            && self.pattern == other.pattern
    }
}

/// What has a hold on some bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    /// The host is using them.
    Map,
    /// Another library is queuing work on them.
    Scope,
    /// An upload or download is queuing its chunks. It ends by itself, so others can wait for it.
    Transfer,
}

/// How an operation relates to holds.
#[derive(Clone, Copy, Debug)]
pub enum Holding {
    /// It has none.
    No,
    /// Its claims stay held after it.
    Opens(Holder),
    /// It stands for all the work since the hold was opened, and ends the hold.
    Closes(HoldId),
    /// It is made by the owner of this hold, and on the held bytes. Neither that hold nor a map that waits
    /// behind it keeps the operation out.
    Within(HoldId),
}

/// What the tracker needs to know of a piece of work.
pub struct Operation<'a, C = Claim> {
    /// The bytes that it touches.
    pub claims: &'a [C],
    /// An operation to wait for, whatever the claims.
    pub after: Option<OpId>,
    /// Whether it opens or closes a hold.
    pub holding: Holding,
    /// If it attaches the resource of its one claim, how.
    pub attaches: Option<AttachMode>,
    /// How managed memory must be attached for it.
    pub requires: AttachMode,
}

impl<'a, C> Operation<'a, C> {
    /// An operation that has claims and nothing else.
    pub fn new(claims: &'a [C]) -> Self {
        let (holding, requires) = (Holding::No, AttachMode::Suitable);
        Self { claims, after: None, holding, attaches: None, requires }
    }
}

/// Why an operation cannot begin yet. The tracker has recorded nothing of it.
#[derive(Debug, PartialEq, Eq)]
pub enum Refusal {
    /// A hold conflicts with it.
    Held(Held),
    /// A resource must be attached first.
    Unattached {
        /// The index of the operation's claim.
        claim: usize,
    },
}

/// A hold that keeps an operation out.
#[derive(Debug, PartialEq, Eq)]
pub struct Held {
    /// The index of the operation's claim.
    pub claim: usize,
    /// Which hold it is.
    pub id: HoldId,
    /// What has the hold.
    pub by: Holder,
    /// The bytes that are held.
    pub range: Range<usize>,
    /// Whether the thread that asks is the one that took the hold.
    pub is_own: bool,
}

/// An operation on another stream that must be waited for.
pub struct Dependency<S: StreamBackend> {
    /// That operation.
    pub fence: Fence<S>,
    /// The index of the claim that conflicts with it, unless the wait was asked for.
    pub claim: Option<usize>,
}

/// What the tracker has decided for an operation.
pub struct Decision<S: StreamBackend> {
    /// Its sequence number.
    pub seq: u64,
    /// The waits that its stream needs before it.
    pub waits: SmallVec<[Dependency<S>; 2]>,
    /// The hold that it has opened, if any.
    pub hold: HoldId,
    /// The attachment that it is to make. This is never [`AttachMode::Suitable`].
    pub attaches: Option<AttachMode>,
}

impl<S: StreamBackend> Default for Decision<S> {
    fn default() -> Self {
        Self { seq: 0, waits: SmallVec::new(), hold: 0, attaches: None }
    }
}

/// The answer to a request to map.
pub enum HostAccess<S: StreamBackend> {
    /// Ask again when these have finished.
    After(Fences<S>),
    /// The bytes are held for the host.
    Granted {
        /// Whether the resource must still be attached to the host.
        must_attach: bool,
    },
}
