//! The memory that a publisher shares with one subscriber.
//!
//! The other process may write anything here at any time. So all of it is atomic, each value is read
//! once and then checked, and the file is sealed, so that it cannot shrink under its mappings.

use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::*};

use rustix::fs::{
    MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, ftruncate, memfd_create,
};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use smallvec::SmallVec;

use super::handshake::broken;
use super::shareable::system;
use crate::base::error::Result;

pub(super) const MOST_SLOTS: usize = 64;
pub(crate) const MOST_METADATA: usize = 256;

// A slot's states. The publisher offers it and may withdraw that; the subscriber takes it and gives it back.
const FREE: u64 = 0;
const OFFERED: u64 = 1;
const TAKEN: u64 = 2;

/// Why the publisher has gone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    /// It has not said, so it has died.
    Unknown,
    Closed,
    Failed,
}

/// What is said of a frame.
#[derive(Clone)]
pub(super) struct FrameHeader {
    pub(super) number: u64,
    pub(super) size: usize,
    pub(super) timestamp: u64,
    pub(super) metadata: SmallVec<[u8; MOST_METADATA]>,
}

#[repr(C)]
struct Offer {
    state: AtomicU64,
    number: AtomicU64,
    size: AtomicU64,
    timestamp: AtomicU64,
    metadata_size: AtomicU64,
    metadata: [AtomicU8; MOST_METADATA],
}

/// A change here needs a new version of the protocol.
#[repr(C)]
struct MailboxLayout {
    ending: AtomicU64,
    /// Not zero once the subscriber wants no more frames. It may still hold some.
    has_left: AtomicU64,
    offers: [Offer; MOST_SLOTS],
}

const SIZE: usize = size_of::<MailboxLayout>();

pub(super) struct Mailbox(NonNull<MailboxLayout>);

// SAFETY: it owns its mapping, which holds only atomics.
unsafe impl Send for Mailbox {}
// SAFETY: as above.
unsafe impl Sync for Mailbox {}

impl Mailbox {
    /// An empty mailbox, and its descriptor for the subscriber.
    pub(super) fn new() -> Result<(Self, OwnedFd)> {
        let create = || {
            let file =
                memfd_create("curail-mailbox", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            ftruncate(&file, SIZE as u64)?;
            fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
                .map(|()| file)
        };
        let file = create().map_err(system("make shared memory"))?;
        Ok((Self::open(&file)?, file))
    }

    pub(super) fn open(file: &OwnedFd) -> Result<Self> {
        let is_sealed = fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !is_sealed || !fstat(file).is_ok_and(|file| file.st_size == SIZE as i64) {
            return Err(broken("its shared memory is not sealed, or of another size"));
        }
        let (anywhere, rights) = (std::ptr::null_mut(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new mapping touches no existing memory.
        let start = unsafe { mmap(anywhere, SIZE, rights, MapFlags::SHARED, file, 0) };
        let start = start.map_err(system("map shared memory"))?;
        Ok(Self(NonNull::new(start.cast()).expect("nothing is mapped at zero")))
    }

    fn shared(&self) -> &MailboxLayout {
        // SAFETY: the mapping is whole for as long as this lives, and any bytes make these atomics.
        unsafe { self.0.as_ref() }
    }

    pub(super) fn offer(&self, slot: usize, frame: &FrameHeader) {
        let offer = &self.shared().offers[slot];
        offer.number.store(frame.number, Relaxed);
        offer.size.store(frame.size as u64, Relaxed);
        offer.timestamp.store(frame.timestamp, Relaxed);
        offer.metadata_size.store(frame.metadata.len() as u64, Relaxed);
        offer.metadata.iter().zip(&frame.metadata).for_each(|(to, &byte)| to.store(byte, Relaxed));
        offer.state.store(OFFERED, Release);
    }

    /// Does nothing if the subscriber has taken the slot.
    pub(super) fn withdraw(&self, slot: usize) {
        _ = self.shared().offers[slot].state.compare_exchange(OFFERED, FREE, AcqRel, Acquire);
    }

    pub(super) fn is_free(&self, slot: usize) -> bool {
        self.shared().offers[slot].state.load(Acquire) == FREE
    }

    /// The number of the frame that is on offer in the slot, if one is.
    pub(super) fn offered(&self, slot: usize) -> Option<u64> {
        let offer = &self.shared().offers[slot];
        (offer.state.load(Acquire) == OFFERED).then(|| offer.number.load(Relaxed))
    }

    /// Gives `None` if the offer has been withdrawn.
    pub(super) fn take(&self, slot: usize) -> Result<Option<FrameHeader>> {
        let offer = &self.shared().offers[slot];
        if offer.state.compare_exchange(OFFERED, TAKEN, AcqRel, Acquire).is_err() {
            return Ok(None);
        }
        let metadata = offer.metadata.get(..offer.metadata_size.load(Relaxed) as usize);
        let metadata = metadata.ok_or_else(|| broken("a frame has too much metadata"))?;
        Ok(Some(FrameHeader {
            number: offer.number.load(Relaxed),
            size: offer.size.load(Relaxed) as usize,
            timestamp: offer.timestamp.load(Relaxed),
            metadata: metadata.iter().map(|byte| byte.load(Relaxed)).collect(),
        }))
    }

    pub(super) fn give_back(&self, slot: usize) {
        self.shared().offers[slot].state.store(FREE, Release);
    }

    pub(super) fn leave(&self) {
        self.shared().has_left.store(1, Release);
    }

    pub(super) fn has_left(&self) -> bool {
        self.shared().has_left.load(Acquire) != 0
    }

    pub(super) fn end(&self, ending: Ending) {
        self.shared().ending.store(ending as u64, Release);
    }

    pub(super) fn ending(&self) -> Ending {
        let said = self.shared().ending.load(Acquire);
        [Ending::Closed, Ending::Failed]
            .into_iter()
            .find(|&known| known as u64 == said)
            .unwrap_or(Ending::Unknown)
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no reference to it is left.
        _ = unsafe { munmap(self.0.as_ptr().cast(), SIZE) };
    }
}
