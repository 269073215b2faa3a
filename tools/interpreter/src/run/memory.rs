//! Turns a thread's addresses into the host's, and faults those that it may not use.
//!
//! Global and constant memory have the addresses that the driver gave out. Each other state space has a
//! window among the generic addresses, where the host has none.

use super::threads::{Source, Threads, WARP, lanes};
use crate::device::{Access, Region};
use crate::fault::{Fault, FaultKind, Result};

pub const SHARED: u64 = 0xf1 << 56;
pub const LOCAL: u64 = 0xf2 << 56;
pub const PARAMETERS: u64 = 0xf3 << 56;
/// The shared arrays lie this far apart, so that an overrun of one does not land in the next.
const SHARED_SPACING: u64 = 1 << 18;
/// An address this far before an array is described as outside that one.
const SHARED_MARGIN: u64 = 16 << 10;
/// The bits of a shared address from here up are zero, or one more than the rank of a block in the cluster.
pub const RANK_SHIFT: u32 = 27;
pub const MOST_SHARED_ARRAYS: usize = (1 << RANK_SHIFT) / SHARED_SPACING as usize - 1;
/// What shared and local memory hold before they are written.
pub const POISON: u128 = u128::from_ne_bytes([0xcd; 16]);
/// How many of the device's answers a slice remembers.
const KEPT_REGIONS: usize = 32;

pub fn window_of(address: u64) -> u64 {
    address & !u64::from(u32::MAX)
}

/// An array's address within shared memory.
pub fn shared_address(array: usize) -> u64 {
    (array as u64 + 1) * SHARED_SPACING
}

/// An operand such as `[%rd1+8]`, in the state space of its instruction.
#[derive(Clone, Copy)]
pub struct Place {
    pub base: Source,
    pub offset: u64,
    /// Zero for generic and global addresses.
    pub window: u64,
    /// Whether it counts from the start of the function's local memory.
    pub is_in_frame: bool,
}

pub type Pointers = [*mut u8; WARP];

impl Threads<'_, '_> {
    /// Each thread's generic address.
    #[inline]
    pub fn addresses(&self, place: Place) -> [u64; WARP] {
        let offset =
            place.offset.wrapping_add(if place.is_in_frame { self.frame.local as u64 } else { 0 });
        let kept = if place.window == 0 { u64::MAX } else { u32::MAX.into() };
        let mut addresses = *self.read(place.base);
        addresses
            .iter_mut()
            .for_each(|address| *address = address.wrapping_add(offset) & kept | place.window);
        addresses
    }

    /// Where each thread has `size` bytes, which is a power of two. The pointers last for this operation.
    #[inline]
    pub fn pointers(&mut self, place: Place, size: u64, access: Access) -> Result<Pointers> {
        let addresses = self.addresses(place);
        // An address that is less than `reach` past `start` needs no other region.
        let (mut pointers, mut start, mut reach, mut host) =
            ([std::ptr::null_mut(); WARP], 0, 0, std::ptr::null_mut::<u8>());
        for lane in lanes(self.mask) {
            let address = addresses[lane];
            if address & (size - 1) != 0 {
                return Err(self.misaligned(lane, address, size, access));
            } else if address.wrapping_sub(start) >= reach {
                let region = self.region(lane, address, size, access)?;
                // Each thread has local memory of its own at the same addresses.
                (start, reach, host) = (
                    region.start,
                    if region.start == LOCAL { 0 } else { region.size - size + 1 },
                    region.host,
                );
            }
            pointers[lane] = host.wrapping_add(address.wrapping_sub(start) as usize);
        }
        self.warp.spin.note(addresses[self.first_lane()]);
        if self.slice.launch.is_recorded {
            self.record(lanes(self.mask).map(|lane| addresses[lane]), size, access);
        }
        Ok(pointers)
    }

    /// Where one thread has `size` bytes, which need no alignment.
    pub fn pointer(
        &mut self,
        lane: usize,
        address: u64,
        size: u64,
        access: Access,
    ) -> Result<*mut u8> {
        let region = self.region(lane, address, size, access)?;
        if self.slice.launch.is_recorded {
            self.record([address].into_iter(), size, access);
        }
        Ok(region.host.wrapping_add((address - region.start) as usize))
    }

    pub fn read_bytes(&mut self, lane: usize, address: u64, bytes: &mut [u8]) -> Result {
        if !bytes.is_empty() {
            let pointer = self.pointer(lane, address, bytes.len() as u64, Access::Read)?;
            // SAFETY: the memory has just been checked.
            unsafe { pointer.copy_to(bytes.as_mut_ptr(), bytes.len()) };
        }
        Ok(())
    }

    pub fn write_bytes(&mut self, lane: usize, address: u64, bytes: &[u8]) -> Result {
        if !bytes.is_empty() {
            let pointer = self.pointer(lane, address, bytes.len() as u64, Access::Write)?;
            // SAFETY: the memory has just been checked.
            unsafe { pointer.copy_from(bytes.as_ptr(), bytes.len()) };
        }
        Ok(())
    }

    /// Reads a little-endian number of up to eight bytes.
    pub fn read_number(&mut self, lane: usize, address: u64, size: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.read_bytes(lane, address, &mut bytes[..size]).map(|()| u64::from_le_bytes(bytes))
    }

    fn record(&mut self, addresses: impl Iterator<Item = u64>, size: u64, access: Access) {
        let mut run = 0..0;
        for address in addresses.filter(|&address| address < SHARED) {
            if (run.start..=run.end).contains(&address) {
                run.end = run.end.max(address + size);
            } else {
                self.slice.touched.add(
                    self.operation,
                    access,
                    std::mem::replace(&mut run, address..address + size),
                );
            }
        }
        self.slice.touched.add(self.operation, access, run);
    }

    fn region(&mut self, lane: usize, address: u64, size: u64, access: Access) -> Result<Region> {
        let found = match window_of(address) {
            SHARED => self.shared_region(address, size),
            LOCAL => {
                let (host, end) =
                    (self.warp.local[lane].as_mut_ptr().cast(), self.frame.local_end as u64);
                let region = Region { start: LOCAL, size: end, host, is_writable: true };
                checked(region, address, size, || "the thread's local memory".into())
            }
            PARAMETERS => {
                let arguments = &self.slice.launch.arguments[..];
                let (host, end) =
                    (arguments.as_ptr().cast_mut().cast(), size_of_val(arguments) as u64);
                let region = Region { start: PARAMETERS, size: end, host, is_writable: false };
                checked(region, address, size, || "the kernel's parameters".into())
            }
            _ => self.global_region(address, size),
        };
        let problem = match found {
            Ok(region) if region.is_writable || !access.writes() => return Ok(region),
            Ok(_) => "is read-only".into(),
            Err(problem) => problem,
        };
        Err(self.fault(lane, FaultKind::IllegalAddress, describe(address, size, access, &problem)))
    }

    fn shared_region(&mut self, address: u64, size: u64) -> std::result::Result<Region, String> {
        let (offset, named) = (address % (1 << RANK_SHIFT), (address - SHARED) >> RANK_SHIFT);
        let index = ((offset + SHARED_MARGIN) / SHARED_SPACING).wrapping_sub(1) as usize;
        let rank = (named as usize).checked_sub(1).unwrap_or(self.warp.rank);
        let block = self.cluster.blocks.get_mut(rank).ok_or("is in no block of the cluster")?;
        let array = self.slice.shared_arrays.get(index).ok_or("is in no shared array")?;
        let length =
            if array.size == 0 { self.slice.launch.shared_bytes as usize } else { array.size };
        let memory = &mut block.shared[index];
        memory.resize(length.div_ceil(16), POISON);
        let (start, host) = (address - offset + shared_address(index), memory.as_mut_ptr().cast());
        checked(
            Region { start, size: length as u64, host, is_writable: true },
            address,
            size,
            || match array.size {
                0 => "the dynamic shared memory".into(),
                _ => format!("the shared array {}", array.name),
            },
        )
    }

    fn global_region(&mut self, address: u64, size: u64) -> std::result::Result<Region, String> {
        let regions = &mut self.slice.regions;
        if let Some(&known) = regions.iter().find(|region| region.holds(address, size)) {
            return Ok(known);
        }
        let region = self.slice.device.region(address..address.saturating_add(size))?;
        regions.truncate(KEPT_REGIONS - 1);
        regions.insert(0, region);
        checked(region, address, size, || "its allocation".into())
    }

    #[cold]
    pub fn misaligned(&self, lane: usize, address: u64, size: u64, access: Access) -> Box<Fault> {
        self.fault(
            lane,
            FaultKind::MisalignedAddress,
            describe(address, size, access, "is misaligned"),
        )
    }
}

fn checked(
    region: Region,
    address: u64,
    size: u64,
    name: impl FnOnce() -> String,
) -> std::result::Result<Region, String> {
    if region.holds(address, size) {
        return Ok(region);
    }
    let offset = address.wrapping_sub(region.start) as i64;
    Err(format!("is at offset {offset} of {}, whose size is {}", name(), region.size))
}

fn describe(address: u64, size: u64, access: Access, problem: &str) -> String {
    let verb = match access {
        Access::Read | Access::AtomicRead => "reads",
        Access::Write | Access::AtomicWrite => "writes",
        Access::AtomicUpdate => "atomically updates",
    };
    let place = match window_of(address) {
        SHARED => "a shared address".into(),
        LOCAL => "a local address".into(),
        PARAMETERS => "a parameter's address".into(),
        _ => format!("{address:#x}"),
    };
    format!("{verb} {size} byte{} at {place}, which {problem}", if size == 1 { "" } else { "s" })
}
