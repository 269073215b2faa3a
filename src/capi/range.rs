//! Ranges of buffers, and declarations of how they are used.

use std::any::Any;
use std::cell::{OnceCell, RefCell};
use std::mem::MaybeUninit;

use smallvec::SmallVec;

use self::curail_access::*;
use super::arguments::{array, decode, reserved};
use super::buffer::{BUFFERS, curail_buffer};
use super::guard::guard;
use super::status::curail_status;
use super::table::{InUse, Table};
use super::wait::{curail_wait_mode, wait};
use crate::{Access, Buffer, Error, Result, Use};

/// A bit in `curail_range.flags`, which makes the range cover its whole buffer.
pub const CURAIL_RANGE_WHOLE: u64 = 1;

/// A range of bytes in a buffer. Make one with `curail_whole` or `curail_part`. Work on disjoint
/// ranges can run concurrently.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct curail_range {
    /// The buffer.
    pub buffer: *mut curail_buffer,
    /// The first byte.
    pub offset: usize,
    /// The number of bytes.
    pub size: usize,
    /// Either zero or `CURAIL_RANGE_WHOLE`. With `CURAIL_RANGE_WHOLE`, `offset` and `size` must be
    /// zero. Other bits are reserved.
    pub flags: u64,
}

/// What a piece of work does to some bytes.
#[repr(u32)]
#[derive(Clone, Copy)]
pub enum curail_access {
    /// The work only reads the bytes. Several readers can run concurrently.
    CURAIL_READ = 1,
    /// Writes them, and may read them too.
    CURAIL_WRITE = 2,
}

/// Declares that some work reads or writes a range. Make one with `curail_reads` or
/// `curail_writes`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct curail_use {
    /// The bytes.
    pub range: curail_range,
    /// What is done to them.
    pub access: MaybeUninit<curail_access>,
    /// Zero.
    pub reserved: u32,
}

#[inline]
pub(super) fn access(access: MaybeUninit<curail_access>) -> Result<Access> {
    decode(access, &[(CURAIL_READ, Access::Read), (CURAIL_WRITE, Access::Write)], "curail_access")
}

type HeldBuffer = InUse<'static, Buffer>;

/// Keeps the buffers that one call names alive until it ends, and the textures over them.
#[derive(Default)]
pub(super) struct Buffers {
    held: RefCell<SmallVec<[(usize, HeldBuffer); 16]>>,
    others: OnceCell<RefCell<Vec<Box<dyn Any>>>>,
}

impl Buffers {
    /// The items of a long batch mostly name the same few buffers, which are then not held again.
    const RECENT: usize = 4;

    // Runs for each item of a batch, as its callers do.
    #[inline(always)]
    fn get(&self, handle: *mut curail_buffer) -> Result<&Buffer> {
        let mut held = self.held.borrow_mut();
        let recent = held.last_chunk::<{ Self::RECENT }>();
        let known = recent.and_then(|recent| recent.iter().find(|(at, _)| *at == handle.addr()));
        let buffer: *const Buffer = match known {
            Some((_, buffer)) => &raw const **buffer,
            None => {
                let buffer = BUFFERS.get(handle)?;
                let place = &raw const *buffer;
                held.push((handle.addr(), buffer));
                place
            }
        };
        // SAFETY: the buffer is in its table, where it stays put for as long as `self` holds it.
        Ok(unsafe { &*buffer })
    }

    /// An object of another type.
    pub(super) fn other<H, T>(&self, table: &'static Table<H, T>, handle: *const H) -> Result<&T> {
        let object = table.get(handle)?;
        let place = &raw const *object;
        self.others.get_or_init(RefCell::default).borrow_mut().push(Box::new(object));
        // SAFETY: the object is in its table, where it stays put for as long as `self` holds it.
        Ok(unsafe { &*place })
    }

    #[inline(always)]
    pub(super) fn range(&self, range: curail_range, access: Access) -> Result<Use<'_>> {
        let buffer = self.get(range.buffer)?;
        match (range.flags, range.offset, range.size) {
            (0, offset, size) => buffer.bytes(offset, size, access),
            (CURAIL_RANGE_WHOLE, 0, 0) => Ok(buffer.all(access)),
            _ => Err(Error::invalid(
                "a range has unknown flags, or is both whole and a part; make it with \
                 curail_whole or curail_part",
            )),
        }
    }

    /// The range as a buffer of its own.
    pub(super) fn slice(&self, range: curail_range) -> Result<Buffer> {
        let size = self.range(range, Access::Read)?.size;
        self.get(range.buffer)?.slice(range.offset..range.offset + size)
    }

    #[inline(always)]
    pub(super) fn declared(&self, declared: &curail_use) -> Result<Use<'_>> {
        reserved(declared.reserved, "a curail_use")?;
        self.range(declared.range, access(declared.access)?)
    }

    /// # Safety
    /// Unless it is null, `uses` must point to `count` of them.
    pub(super) unsafe fn uses(
        &self,
        uses: *const curail_use,
        count: usize,
    ) -> Result<SmallVec<[Use<'_>; 8]>> {
        // SAFETY: the caller's promise.
        let uses = unsafe { array(uses, count, "the array of uses") }?;
        uses.iter().map(|declared| self.declared(declared)).collect()
    }
}

/// Blocks until the work queued so far that conflicts with `access` has finished. With
/// `CURAIL_READ` the call waits for the work that writes the range, and with `CURAIL_WRITE` it
/// waits for all work on the range. It waits even if the buffer is under the manual policy.
///
/// If an open scope conflicts with `access`, the call returns `CURAIL_ERROR_BUSY` at once, whatever
/// `timeout_ns` is. To make it wait instead, see `curail_buffer_set_busy_timeout`.
#[unsafe(no_mangle)]
pub extern "C" fn curail_range_synchronize(
    range: curail_range,
    access: MaybeUninit<curail_access>,
    timeout_ns: u64,
    mode: MaybeUninit<curail_wait_mode>,
) -> curail_status {
    guard("wait for the buffer", |call| {
        let buffers = Buffers::default();
        let (wanted, wait) =
            (buffers.range(range, self::access(access)?)?, wait(timeout_ns, mode)?);
        call.on(&wanted.allocation.label, |call| wanted.synchronize(call, wait))
    })
}
