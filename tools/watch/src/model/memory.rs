//! The program's allocations, and the bytes of them that an operation touches.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use curail_order::{Access, Claim, Pattern, ResourceId};
use curail_protocol::{AllocationKind, Guess, Memory, SiteId};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::streams::{Context, new_id};
use crate::cpu::protection::Protection;
use crate::process::{PAGE, lock};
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
    /// Whether it is a block of a caching allocator, which keeps many arrays in it over time.
    pub is_cached: bool,
    /// Whether it is a graphics resource's, which cannot be read while that is unmapped.
    pub can_be_unmapped: bool,
    /// Whether the program has asked to free it. A stream-ordered free may not have happened yet.
    pub is_freed: AtomicBool,
    /// Whether the driver was asked for whole pages, which is more than the program has asked for.
    pub is_rounded: bool,
    /// How its [own pages](Self::own_pages) are guarded, if they can be.
    pub protection: Option<Protection>,
    /// For managed memory that pinned memory stands in for: the real allocation, which takes its
    /// advice and is never touched.
    pub shadow: Option<u64>,
}

/// A buffer of curail's own library, which is a part of some allocation.
pub struct LibraryBuffer {
    pub bytes: Range<u64>,
    pub made: Arc<Site>,
    pub label: Mutex<Option<String>>,
    /// Two of the ids that are given out in order: one from when it was made, and one from when it was
    /// destroyed or left to the program to order.
    pub id: u64,
    pub ordered_until: AtomicU64,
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
    pub buffer: Option<Arc<LibraryBuffer>>,
    pub claim: Claim,
    pub evidence: Evidence,
    pub is_atomic: bool,
}

pub type Touches = SmallVec<[Touch; 4]>;

#[derive(Clone, Copy, PartialEq)]
pub enum Evidence {
    /// The call, the kernel's code or its recording says so.
    Exact,
    /// The kernel's recording has too many pieces to list, or too few bits for them. These are their span.
    SomeBytes,
    /// The kernel's code reads a constant here, which no recording shows. It may be a guess.
    Constant(Option<Guess>),
    /// The kernel is given a map of the tensor at this address. Only loads of plain tiles are recorded.
    TensorMap { address: u64, is_tiled: bool },
    /// The kernel uses a texture or a surface over the bytes. Without its PTX, a parameter only has the
    /// same value as the handle.
    Texture { is_handle_known: bool },
    /// The kernel's code uses a pointer to the byte in this way, at offsets that are not known. The
    /// pointer is this word of the parameters, or else a variable's address.
    Unlocated { word: Option<usize> },
    /// This word of a kernel's parameters points to the byte. Whether it is written is still open.
    Pointer { word: usize, place: PointerPlace },
}

#[derive(Clone, Copy, PartialEq)]
pub enum PointerPlace {
    /// It is a parameter, or is like a pointer and at the head of one or in a small one.
    Plain,
    /// It is in a structure, whose padding and unused parts may hold what earlier calls left there.
    InStruct,
    /// The kernel's code has a write through it that may never run.
    MaybeWritten,
}

#[derive(Default)]
pub struct Allocations {
    by_address: BTreeMap<u64, Arc<Allocation>>,
    /// By address, each with the number that the library knows it by.
    buffers: BTreeMap<u64, (u64, Arc<LibraryBuffer>)>,
    buffers_by_number: FxHashMap<u64, Arc<LibraryBuffer>>,
}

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
            is_cached: false,
            can_be_unmapped: false,
            is_freed: false.into(),
            is_rounded: false,
            protection: None,
            shadow: None,
        }
    }

    pub fn is_on_host(&self) -> bool {
        use AllocationKind::*;
        matches!(self.kind, Pinned | Registered | Managed)
    }

    pub fn is_pinned(&self) -> bool {
        matches!(self.kind, AllocationKind::Pinned | AllocationKind::Registered)
    }

    /// Whether a kernel in `context` is sure to be able to read it. Foreign memory may go away unseen.
    pub fn is_reachable_from(&self, context: &Context) -> bool {
        self.kind != AllocationKind::Foreign
            && !self.can_be_unmapped
            && self
                .context
                .as_ref()
                .map_or(self.device == context.device, |own| own.id == context.id)
    }

    pub fn describe(&self) -> Memory {
        Memory {
            kind: self.kind,
            size: (self.bytes.end - self.bytes.start) as usize,
            made: (!self.is_cached).then(|| self.made.sent()),
            label: None,
        }
    }

    /// The pages that hold nothing else.
    pub fn own_pages(&self) -> Range<u64> {
        let Range { start, end } = self.bytes;
        let end = if self.is_rounded { start + (end - start).next_multiple_of(*PAGE) } else { end };
        start.next_multiple_of(*PAGE)..end - end % *PAGE
    }

    /// A claim on the bytes between two addresses.
    pub fn claim(&self, bytes: Range<u64>, access: Access) -> Claim {
        let [start, end] =
            [bytes.start, bytes.end].map(|at| (at - self.bytes.start + self.offset) as usize);
        Claim::new(self.resource, start..end, access)
    }

    /// A claim on the part of `rows` that is in it. Rows with gaps must lie wholly inside.
    pub fn claim_rows(&self, rows: PitchedBytes, access: Access) -> Option<Claim> {
        let (span, has_gaps) = (rows.span(), rows.count > 1 && rows.pitch > rows.width);
        let within = span.start.max(self.bytes.start)..span.end.min(self.bytes.end);
        let pattern = Pattern::Rows { width: rows.width as usize, pitch: rows.pitch as usize };
        // Only virtual memory lets rows run from one allocation into the next.
        (!within.is_empty() && (!has_gaps || within == span)).then(|| Claim {
            pattern: has_gaps.then(|| pattern.into()),
            ..self.claim(within, access)
        })
    }
}

impl PitchedBytes {
    pub fn line(start: u64, size: usize) -> Self {
        Self { start, width: size as u64, pitch: size as u64, count: 1 }
    }

    pub fn row(self, index: u64) -> Range<u64> {
        let start = self.start + index * self.pitch;
        start..start + self.width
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

    /// The addresses of each of its rows. Bytes without gaps are one row.
    pub fn rows(&self) -> impl Iterator<Item = Range<u64>> {
        let span = self.span();
        let (width, pitch) = match self.claim.pattern.as_deref() {
            Some(&Pattern::Rows { width, pitch }) => (width as u64, pitch),
            _ => (span.end - span.start, usize::MAX),
        };
        span.step_by(pitch).map(move |start| start..start + width)
    }

    /// The fewest bytes that it has between two gaps.
    pub fn shortest_run(&self) -> usize {
        match self.claim.pattern.as_deref() {
            None => self.claim.range.len(),
            Some(&Pattern::Rows { width, .. }) => width,
            Some(Pattern::Ranges(ranges)) => ranges.iter().map(Range::len).min().unwrap_or(0),
        }
    }

    /// The pages on which the program has nothing but bytes of `row`.
    pub fn pages_within(&self, row: &Range<u64>) -> Range<u64> {
        let own = self.allocation.own_pages();
        let is_last = row.end == self.allocation.bytes.end;
        row.start.next_multiple_of(*PAGE)..if is_last { own.end } else { row.end - row.end % *PAGE }
    }

    /// Whether the bytes are sure to be touched, and not atomically. Any access by the CPU that
    /// conflicts with that is a race.
    pub fn is_sure_and_plain(&self) -> bool {
        self.evidence == Evidence::Exact && !self.is_atomic
    }

    /// Whether it takes a probe to learn what the operation does to the bytes.
    pub fn needs_probe(&self) -> bool {
        matches!(self.evidence, Evidence::Pointer { .. })
    }

    /// Whether the operation may change the bytes.
    pub fn may_write(&self) -> bool {
        self.claim.access == Access::Write || self.needs_probe()
    }

    /// Whether the two have a byte in common, even at different addresses.
    pub fn meets(&self, other: &Self) -> bool {
        self.claim.resource == other.claim.resource && self.claim.overlaps(&other.claim)
    }

    /// The bytes that the operation may reach. From a pointer it may reach all of the allocation.
    pub fn reach(&self) -> Range<u64> {
        match self.evidence {
            Evidence::Unlocated { .. } | Evidence::Pointer { .. } => self.allocation.bytes.clone(),
            _ => self.span(),
        }
    }

    /// The same allocation's `bytes`, as the CPU has touched them.
    pub fn narrowed(&self, bytes: Range<u64>, access: Access) -> Self {
        Self {
            claim: self.allocation.claim(bytes, access),
            evidence: Evidence::Exact,
            is_atomic: false,
            ..self.clone()
        }
    }

    /// What tells its memory from other memory, for the folding of findings.
    pub fn memory_key(&self) -> Option<SiteId> {
        let made = self.buffer.as_ref().map(|buffer| &buffer.made);
        made.or((!self.allocation.is_cached).then_some(&self.allocation.made)).map(|site| site.id)
    }

    /// Its memory as the user knows it, and where in that these bytes of the resource are.
    pub fn describe(&self, bytes: &Range<usize>) -> (Memory, Range<usize>) {
        let (mut memory, mut start) = (self.allocation.describe(), self.allocation.offset);
        if let Some(buffer) = &self.buffer {
            memory.size = (buffer.bytes.end - buffer.bytes.start) as usize;
            (memory.made, memory.label) = (Some(buffer.made.sent()), lock(&buffer.label).clone());
            start += buffer.bytes.start.saturating_sub(self.allocation.bytes.start);
        }
        let [start, end] = [bytes.start, bytes.end].map(|at| at.saturating_sub(start as usize));
        (memory, start..end)
    }
}

impl Allocations {
    /// Adds one, and returns those that it has taken the place of.
    pub fn insert(&mut self, new: Arc<Allocation>) -> Vec<Arc<Allocation>> {
        let replaced = self.remove(&new.bytes);
        self.by_address.insert(new.bytes.start, new);
        replaced
    }

    /// Removes those that have any of `bytes`.
    pub fn remove(&mut self, bytes: &Range<u64>) -> Vec<Arc<Allocation>> {
        let removed: Vec<_> = self.overlapping(bytes).cloned().collect();
        for allocation in &removed {
            self.by_address.remove(&allocation.bytes.start);
            self.remove_buffers(&allocation.bytes);
        }
        removed
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Allocation>> {
        self.by_address.values()
    }

    /// The lowest address of any, and the end of the highest.
    pub fn span(&self) -> Range<u64> {
        let ends = self.by_address.values().next().zip(self.by_address.values().next_back());
        ends.map_or(0..0, |(first, last)| first.bytes.start..last.bytes.end)
    }

    pub fn find(&self, address: u64) -> Option<&Arc<Allocation>> {
        let (_, before) = self.by_address.range(..=address).next_back()?;
        before.bytes.contains(&address).then_some(before)
    }

    /// The same, but an allocation also has the bytes that rounding has added to it.
    pub fn find_rounded(&self, address: u64) -> Option<&Arc<Allocation>> {
        let (_, before) = self.by_address.range(..=address).next_back()?;
        (address < before.bytes.end.max(before.own_pages().end)).then_some(before)
    }

    pub fn overlapping(&self, bytes: &Range<u64>) -> impl Iterator<Item = &Arc<Allocation>> {
        let before = self.by_address.range(..bytes.end).rev().map(|(_, allocation)| allocation);
        before.take_while(|allocation| allocation.bytes.end > bytes.start && !bytes.is_empty())
    }

    /// Adds exactly `rows` to `touches`, as far as they are in known memory.
    pub fn touch(&self, touches: &mut Touches, rows: PitchedBytes, access: Access) {
        for allocation in self.overlapping(&rows.span()) {
            let claim = allocation.claim_rows(rows, access);
            touches.extend(claim.map(|claim| self.touch_of(allocation, claim, Evidence::Exact)));
        }
    }

    pub fn touch_of(
        &self,
        allocation: &Arc<Allocation>,
        claim: Claim,
        evidence: Evidence,
    ) -> Touch {
        let touch = Touch {
            allocation: allocation.clone(),
            buffer: None,
            claim,
            evidence,
            is_atomic: false,
        };
        let first = touch.span().start;
        let buffer = self.buffers.range(..=first).next_back().map(|(_, (_, buffer))| buffer);
        Touch { buffer: buffer.filter(|buffer| buffer.bytes.contains(&first)).cloned(), ..touch }
    }

    /// Adds a buffer of curail's, in the place of those that had its bytes before.
    pub fn add_buffer(&mut self, number: u64, buffer: Arc<LibraryBuffer>) {
        self.remove_buffers(&buffer.bytes);
        self.buffers.insert(buffer.bytes.start, (number, buffer.clone()));
        self.buffers_by_number.insert(number, buffer);
    }

    /// The allocation at `address` if there is one, and the next address at which an allocation or a
    /// buffer begins or ends.
    pub fn region_at(&self, address: u64) -> (Option<&Arc<Allocation>>, u64) {
        let Some(allocation) = self.find(address) else {
            let next = self.by_address.range(address..).next();
            return (None, next.map_or(u64::MAX, |(&start, _)| start));
        };
        let before = self.buffers.range(..=address).next_back().map(|(_, (_, it))| it.bytes.end);
        let next = || Some(*self.buffers.range(address + 1..).next()?.0);
        let end = before.filter(|&end| end > address).or_else(next).unwrap_or(u64::MAX);
        (Some(allocation), end.min(allocation.bytes.end))
    }

    pub fn buffer(&self, number: u64) -> Option<&LibraryBuffer> {
        self.buffers_by_number.get(&number).map(Arc::as_ref)
    }

    fn remove_buffers(&mut self, bytes: &Range<u64>) {
        while let Some((&start, (number, buffer))) = self.buffers.range(..bytes.end).next_back()
            && bytes.start < buffer.bytes.end
        {
            self.buffers_by_number.remove(number);
            self.buffers.remove(&start);
        }
    }
}
