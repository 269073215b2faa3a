//! Managed memory, and who may touch it on a device without concurrent managed access.
//!
//! There the CPU's right depends on what the host has *observed* to be finished, not on what has
//! run. Pages that it may not touch are protected, so a mistake is a real segmentation fault.

use std::collections::VecDeque;
use std::ops::Range;

use crate::entry::*;
use crate::memory::{Allocation, Kind};
use crate::queue::{self, Point, Points, Work};
use crate::state::{Guard, Sim};
use crate::stream::Role;
use crate::table::Handle;
use curail_sys::*;

/// Beyond this many waits or attaches that the host has not observed, the oldest are forgiven.
const HISTORY: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub enum Attachment {
    Global,
    Host,
    Single(Handle),
}

impl Attachment {
    fn admits(self, stream: Handle) -> bool {
        self == Self::Global || self == Self::Single(stream)
    }
}

pub struct Managed {
    at_allocation: Attachment,
    /// As of the last attach that has run.
    for_device: Attachment,
    /// As of the last attach that the host has observed.
    for_host: Attachment,
    unobserved: VecDeque<(Point, Attachment)>,
    /// How many operations are working on it now, for which the pages must be open.
    users: usize,
    host_may_touch: bool,
    is_open: bool,
}

/// What the host knows of a stream's progress.
#[derive(Default)]
pub struct Activity {
    last_device_work: u64,
    observed: u64,
    /// Observing the sequence number also observes the point that it waited for.
    waits: VecDeque<(u64, Point)>,
    is_in_host_function: bool,
}

impl Activity {
    fn is_idle(&self) -> bool {
        self.observed >= self.last_device_work || self.is_in_host_function
    }
}

impl Allocation {
    /// Whether work that is submitted to `stream` now will find it attached.
    pub fn will_be_attached_for(&self, stream: Handle) -> bool {
        self.managed.as_ref().is_none_or(|managed| {
            managed.unobserved.back().map_or(managed.for_host, |&(_, to)| to).admits(stream)
        })
    }

    /// Whether all of these bytes have been advised to prefer the host.
    pub fn stays_on_host(&self, address: usize, size: usize) -> bool {
        let shared =
            |range: &Range<usize>| (range.start.max(address)..range.end.min(address + size)).len();
        self.prefers_host.iter().map(shared).sum::<usize>() == size
    }

    pub fn is_attached_for(&self, stream: Handle) -> bool {
        self.managed.as_ref().is_none_or(|managed| managed.for_device.admits(stream))
    }

    pub fn host_may_touch(&self) -> bool {
        self.managed
            .as_ref()
            .is_none_or(|managed| managed.host_may_touch || managed.for_device == Attachment::Host)
    }

    fn change(&mut self, change: impl FnOnce(&mut Managed)) {
        let (Some(managed), Some(block)) = (&mut self.managed, self.block) else { return };
        change(managed);
        let is_open = managed.host_may_touch || managed.users > 0;
        if std::mem::replace(&mut managed.is_open, is_open) != is_open {
            block.set_accessible(is_open);
        }
    }
}

/// Runs `work` without the lock, and with the managed allocations among `addresses` open to it.
pub fn with_access<T>(sim: &mut Guard, addresses: &[usize], work: impl FnOnce() -> T) -> T {
    let mut opened = Vec::new();
    if sim.guards_managed_memory() {
        let found = addresses.iter().filter_map(|&address| sim.memory.find(address));
        opened.extend(
            found.filter(|found| found.managed.is_some()).map(|found| (found.address, found.id)),
        );
    }
    sim.count_users(&opened, 1);
    let result = Guard::unlocked(sim, work);
    sim.count_users(&opened, -1);
    result
}

impl Sim {
    /// An allocation's pages are open while it has users. Each is given by its address and its id.
    pub fn count_users(&mut self, allocations: &[(usize, u64)], change: isize) {
        for &(address, id) in allocations {
            if let Some(allocation) = self.memory.same(address, id) {
                allocation
                    .change(|managed| managed.users = managed.users.saturating_add_signed(change));
            }
        }
    }

    /// Puts a new managed allocation under the rules of this device.
    pub fn manage(&mut self, start: usize, attachment: Attachment) {
        if !self.guards_managed_memory() {
            return;
        }
        self.memory.allocations.entry(start).and_modify(|allocation| {
            allocation.managed = Some(Box::new(Managed {
                at_allocation: attachment,
                for_device: attachment,
                for_host: attachment,
                unobserved: VecDeque::new(),
                users: 0,
                host_may_touch: true,
                is_open: true,
            }));
        });
        if attachment == Attachment::Global {
            self.memory.guarded.insert(start);
            self.update_protection();
        }
    }

    pub fn guards_managed_memory(&self) -> bool {
        !self.settings.profile.concurrent_managed_access
    }

    pub fn note_device_work(&mut self, point: Point) {
        let activity = &mut self.streams[point.stream].activity;
        let was_idle = activity.is_idle();
        activity.last_device_work = point.seq;
        if was_idle {
            self.update_protection();
        }
    }

    pub fn note_waits(&mut self, point: Point, after: &[Point]) {
        if !self.guards_managed_memory() {
            return;
        }
        let waits = &mut self.streams[point.stream].activity.waits;
        let others = after.iter().filter(|earlier| earlier.stream != point.stream);
        waits.extend(others.map(|&earlier| (point.seq, earlier)));
        if waits.len() > HISTORY {
            let seq = waits[0].0;
            self.observe(Point { seq, ..point });
        }
    }

    pub fn observe(&mut self, point: Point) {
        if !self.guards_managed_memory() {
            return;
        }
        let (mut points, mut is_news) = (Points::from_slice(&[point]), false);
        while let Some(point) = points.pop() {
            let Some(stream) = self.streams.get_mut(point.stream) else { continue };
            let activity = &mut stream.activity;
            is_news |= point.seq > activity.observed;
            activity.observed = activity.observed.max(point.seq);
            let covered = activity.waits.partition_point(|&(seq, _)| seq <= point.seq);
            points.extend(activity.waits.drain(..covered).map(|(_, earlier)| earlier));
        }
        if is_news {
            self.update_protection();
        }
    }

    /// A stream counts as idle while its host function runs.
    pub fn set_in_host_function(&mut self, point: Point, is_inside: bool) {
        self.streams[point.stream].activity.is_in_host_function = is_inside;
        self.observe(point);
        self.update_protection();
    }

    /// For a destroyed stream whose work is over.
    pub fn detach_from(&mut self, stream: Handle) {
        self.observe(self.tail(stream));
        for address in &self.memory.guarded {
            let allocation = self.memory.allocations.get_mut(address);
            let Some(managed) = allocation.and_then(|found| found.managed.as_mut()) else {
                continue;
            };
            let pending = managed.unobserved.iter_mut().map(|(_, to)| to);
            for attachment in pending.chain([&mut managed.for_device, &mut managed.for_host]) {
                if *attachment == Attachment::Single(stream) {
                    *attachment = managed.at_allocation;
                }
            }
        }
        self.update_protection();
    }

    pub fn finish_attach(&mut self, address: usize, id: u64, to: Attachment) {
        if let Some(allocation) = self.memory.same(address, id) {
            allocation.change(|managed| managed.for_device = to);
        }
        self.update_protection();
    }

    pub fn update_protection(&mut self) {
        let Self { memory, streams, .. } = self;
        if memory.guarded.is_empty() {
            return;
        }
        let device_is_idle = streams.values().all(|stream| stream.activity.is_idle());
        let in_host_function =
            streams.iter().find(|(_, stream)| stream.activity.is_in_host_function);
        let in_host_function = in_host_function.map(|(handle, _)| handle);
        let permits = |attachment| match attachment {
            Attachment::Host => true,
            Attachment::Global => device_is_idle,
            Attachment::Single(stream) => {
                streams.get(stream).is_none_or(|stream| stream.activity.is_idle())
            }
        };
        let is_observed = |point: Point| {
            streams.get(point.stream).is_none_or(|stream| stream.activity.observed >= point.seq)
        };
        memory.guarded.retain(|address| {
            let Some(allocation) = memory.allocations.get_mut(address) else { return false };
            let mut is_the_hosts = false;
            allocation.change(|managed| {
                let pending = &mut managed.unobserved;
                let known = pending.iter().rposition(|&(point, _)| is_observed(point));
                let known = known.map_or(pending.len().saturating_sub(HISTORY), |last| last + 1);
                if let Some((_, to)) = pending.drain(..known).next_back() {
                    managed.for_host = to;
                }
                // Any of the pending attaches may have run by now, or none.
                let is_permitted =
                    permits(managed.for_host) && pending.iter().all(|&(_, to)| permits(to));
                // A host function runs in stream order, so it knows which have.
                let is_for_function = in_host_function.is_some_and(|stream| {
                    [Attachment::Host, Attachment::Single(stream)].contains(&managed.for_device)
                });
                managed.host_may_touch = is_permitted || is_for_function;
                is_the_hosts = pending.is_empty() && managed.for_host == Attachment::Host;
            });
            !is_the_hosts
        });
    }

    /// Checks the arguments that prefetching and advice share.
    fn check_hint(&self, address: usize, size: usize, device: Option<CUdevice>) -> Result {
        let found = self.memory.find(address).filter(|found| found.kind == Kind::Managed);
        valid(size > 0 && found.is_some_and(|found| found.holds(address, size)))?;
        require(!self.guards_managed_memory(), CUDA_ERROR_INVALID_DEVICE)?;
        device
            .filter(|&device| device != CU_DEVICE_CPU)
            .map_or(Ok(()), |device| self.device(device).map(drop))
    }
}

entry_points! {
    fn cuMemAllocManaged(sim, address: Out<usize>, size: usize, flags: u32) {
        let attachment = match flags {
            CU_MEM_ATTACH_GLOBAL => Attachment::Global,
            CU_MEM_ATTACH_HOST => Attachment::Host,
            _ => return Err(CUDA_ERROR_INVALID_VALUE),
        };
        valid(address.is_some())?;
        let start = sim.allocate_now(Kind::Managed, 0, size)?;
        sim.manage(start, attachment);
        put(address, start)
    }

    fn cuStreamAttachMemAsync(sim, stream: Handle, address: usize, length: usize, flags: u32) {
        let stream = sim.stream_for_work(stream)?;
        let to = match flags {
            CU_MEM_ATTACH_GLOBAL => Attachment::Global,
            CU_MEM_ATTACH_HOST => Attachment::Host,
            CU_MEM_ATTACH_SINGLE if sim.streams[stream].role != Role::Legacy => Attachment::Single(stream),
            _ => return Err(CUDA_ERROR_INVALID_VALUE),
        };
        let found = sim.memory.allocations.get(&address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        valid(found.kind == Kind::Managed && (length == 0 || length == found.size))?;
        let id = found.id;
        sim.refuse_if_capturing(stream)?;
        let point = sim.enqueue(stream, stream, Work::Attach { address, id, to }, Points::new());
        if let Some(managed) = sim.memory.same(address, id).and_then(|found| found.managed.as_mut()) {
            managed.unobserved.push_back((point, to));
            sim.memory.guarded.insert(address);
            sim.update_protection();
        }
        queue::hold_back(sim, stream);
        Ok(())
    }

    fn cuMemPrefetchAsync(sim, address: usize, size: usize, device: CUdevice, stream: Handle) {
        let stream = sim.stream_for_work(stream)?;
        sim.check_hint(address, size, Some(device))?;
        sim.refuse_if_capturing(stream)?;
        queue::submit(sim, stream, Work::Empty)
    }

    fn cuMemAdvise(sim, address: usize, size: usize, advice: u32, device: CUdevice) {
        sim.current()?;
        valid((CU_MEM_ADVISE_SET_READ_MOSTLY..=CU_MEM_ADVISE_UNSET_ACCESSED_BY).contains(&advice))?;
        let names_a_device = matches!(
            advice,
            CU_MEM_ADVISE_SET_PREFERRED_LOCATION | CU_MEM_ADVISE_SET_ACCESSED_BY | CU_MEM_ADVISE_UNSET_ACCESSED_BY
        );
        sim.check_hint(address, size, names_a_device.then_some(device))?;
        if let Some((_, found)) = sim.memory.allocations.range_mut(..=address).next_back()
            && matches!(advice, CU_MEM_ADVISE_SET_PREFERRED_LOCATION | CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION)
        {
            let end = address + size;
            let rest = |was: Range<usize>| [was.start..was.end.min(address), was.start.max(end)..was.end];
            let ranges = &mut found.prefers_host;
            *ranges = ranges.drain(..).flat_map(rest).filter(|range| !range.is_empty()).collect();
            if (advice, device) == (CU_MEM_ADVISE_SET_PREFERRED_LOCATION, CU_DEVICE_CPU) {
                ranges.push(address..end);
            }
        }
        Ok(())
    }

    fn cuMemRangeGetAttribute(
        sim, location: Out<CUdevice>, value_size: usize, attribute: u32, address: usize, size: usize,
    ) {
        const NO_PREFERENCE: CUdevice = -2;
        sim.check_hint(address, size, None)?;
        require(attribute == CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION, CUDA_ERROR_NOT_SUPPORTED)?;
        valid(value_size == size_of::<CUdevice>())?;
        let on_host = sim.memory.find(address).is_some_and(|found| found.stays_on_host(address, size));
        put(location, if on_host { CU_DEVICE_CPU } else { NO_PREFERENCE })
    }
}
