//! The program's allocations, and the bytes of them that an operation touches.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use curail_analysis::watch::{AllocationKind, Memory};
use curail_order::{Access, Claim, Pattern, ResourceId};
use smallvec::SmallVec;

use super::streams::{Context, new_id};
use crate::guard::PAGE;
use crate::site::Site;

pub struct Allocation {
    pub bytes: Range<u64>,
    pub kind: AllocationKind,
    /// What the race check knows it as. Mappings of the same virtual memory share one.
    pub resource: ResourceId,
    /// Where in that resource it begins.
    pub offset: u64,
    /// `None` for memory that belongs to a device, and outlives its contexts.
    pub context: Option<Arc<Context>>,
    /// The GPU that was current when it was made.
    pub device: i32,
    pub made: Arc<Site>,
    /// The pages that hold nothing else, if the CPU can reach them and they may be protected.
    pub own_pages: Range<u64>,
    /// For managed memory that pinned memory stands in for: the real allocation, which takes its
    /// advice and is never touched.
    pub shadow: Option<u64>,
}

/// Rows of bytes.
#[derive(Clone, Copy)]
pub struct PitchedBytes {
    pub start: u64,
    pub width: u64,
    pub pitch: u64,
    pub count: u64,
}

/// Bytes of one allocation that an operation touches.
#[derive(Clone)]
pub struct Touch {
    pub allocation: Arc<Allocation>,
    pub claim: Claim,
    pub evidence: Evidence,
}

pub type Touches = SmallVec<[Touch; 4]>;

#[derive(Clone, Copy, PartialEq)]
pub enum Evidence {
    /// The call or the kernel's code says so.
    Exact,
    /// This word of a kernel's parameters points to the byte. Whether it is written is still open.
    Pointer { word: usize, place: PointerPlace },
}

#[derive(Clone, Copy, PartialEq)]
pub enum PointerPlace {
    /// It is a parameter, or is like a pointer and at the head of one or in a small one.
    Plain,
    /// It is in a structure, whose padding and unused parts may hold what earlier calls left there.
    Buried,
    /// The kernel's code is known, and is not sure to follow it.
    Unfollowed,
}

#[derive(Default)]
pub struct Allocations(BTreeMap<u64, Arc<Allocation>>);

impl Allocation {
    pub fn new(
        start: u64,
        size: usize,
        kind: AllocationKind,
        context: &Arc<Context>,
        made: &Arc<Site>,
    ) -> Self {
        let (bytes, resource, made) = (start..start + size as u64, new_id() as usize, made.clone());
        let outlives = matches!(kind, AllocationKind::StreamOrdered | AllocationKind::Virtual);
        let (device, context) = (context.device, (!outlives).then(|| context.clone()));
        Self {
            bytes,
            kind,
            resource,
            offset: 0,
            context,
            device,
            made,
            own_pages: 0..0,
            shadow: None,
        }
    }

    pub fn is_on_host(&self) -> bool {
        use AllocationKind::*;
        matches!(self.kind, Pinned | Registered | Managed)
    }

    /// Whether a kernel in `context` is sure to be able to read it. Foreign memory may go away unseen.
    pub fn is_reachable_from(&self, context: &Context) -> bool {
        self.kind != AllocationKind::Foreign
            && self
                .context
                .as_ref()
                .map_or(self.device == context.device, |own| own.id == context.id)
    }

    pub fn describe(&self) -> Memory {
        Memory {
            kind: self.kind,
            size: (self.bytes.end - self.bytes.start) as usize,
            made: self.made.sent(),
        }
    }

    /// A claim on the bytes between two addresses.
    pub fn claim(&self, bytes: Range<u64>, access: Access) -> Claim {
        let [start, end] =
            [bytes.start, bytes.end].map(|at| (at - self.bytes.start + self.offset) as usize);
        Claim::new(self.resource, start..end, access)
    }
}

impl PitchedBytes {
    pub fn line(start: u64, size: usize) -> Self {
        Self { start, width: size as u64, pitch: size as u64, count: 1 }
    }

    /// From the first byte to the last. It is empty if that is past the end of memory.
    pub fn span(self) -> Range<u64> {
        let last_row = self.count.checked_sub(1).and_then(|rows| rows.checked_mul(self.pitch));
        let size = last_row.and_then(|row| row.checked_add(self.width)).filter(|_| self.width > 0);
        self.start..size.and_then(|size| self.start.checked_add(size)).unwrap_or(self.start)
    }
}

impl Touch {
    /// The addresses from its first byte to its last.
    pub fn span(&self) -> Range<u64> {
        let address = |at: usize| at as u64 - self.allocation.offset + self.allocation.bytes.start;
        address(self.claim.range.start)..address(self.claim.range.end)
    }

    /// The pages to protect. A system call fails on a protected page, so those of pinned memory are
    /// taken only if all that the program has there is in flight.
    pub fn pages(&self) -> Range<u64> {
        let (Range { start, end }, Allocation { bytes, own_pages, kind, .. }) =
            (self.span(), &*self.allocation);
        let (down, up) = (|at: u64| at - at % *PAGE, |at: u64| at.next_multiple_of(*PAGE));
        let (start, end) = match kind {
            AllocationKind::Managed => (down(start), up(end)),
            _ => (up(start), if end == bytes.end { up(end) } else { down(end) }),
        };
        start.max(own_pages.start)..end.min(own_pages.end)
    }
}

impl Allocations {
    /// Adds one, and returns those that it has taken the place of.
    pub fn insert(&mut self, new: Arc<Allocation>) -> Vec<Arc<Allocation>> {
        let replaced = self.remove(&new.bytes);
        self.0.insert(new.bytes.start, new);
        replaced
    }

    /// Removes those that have any of `bytes`.
    pub fn remove(&mut self, bytes: &Range<u64>) -> Vec<Arc<Allocation>> {
        let removed: Vec<_> = self.overlapping(bytes).cloned().collect();
        removed.iter().for_each(|allocation| drop(self.0.remove(&allocation.bytes.start)));
        removed
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Allocation>> {
        self.0.values()
    }

    /// The lowest address of any, and the end of the highest.
    pub fn span(&self) -> Range<u64> {
        let ends = self.0.values().next().zip(self.0.values().next_back());
        ends.map_or(0..0, |(first, last)| first.bytes.start..last.bytes.end)
    }

    pub fn find(&self, address: u64) -> Option<&Arc<Allocation>> {
        let (_, before) = self.0.range(..=address).next_back()?;
        before.bytes.contains(&address).then_some(before)
    }

    pub fn overlapping(&self, bytes: &Range<u64>) -> impl Iterator<Item = &Arc<Allocation>> {
        let before = self.0.range(..bytes.end).rev().map(|(_, allocation)| allocation);
        before.take_while(|allocation| allocation.bytes.end > bytes.start && !bytes.is_empty())
    }

    /// Adds exactly `rows` to `touches`, as far as they are in known memory.
    pub fn touch(&self, touches: &mut Touches, rows: PitchedBytes, access: Access) {
        let (span, has_gaps) = (rows.span(), rows.count > 1 && rows.pitch > rows.width);
        for allocation in self.overlapping(&span) {
            let within = span.start.max(allocation.bytes.start)..span.end.min(allocation.bytes.end);
            // Only virtual memory lets rows run from one allocation into the next.
            if !has_gaps || within == span {
                let pattern =
                    Pattern::Rows { width: rows.width as usize, pitch: rows.pitch as usize };
                let claim = Claim {
                    pattern: has_gaps.then(|| pattern.into()),
                    ..allocation.claim(within, access)
                };
                touches.push(Touch {
                    allocation: allocation.clone(),
                    claim,
                    evidence: Evidence::Exact,
                });
            }
        }
    }
}
