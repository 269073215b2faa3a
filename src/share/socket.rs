//! Sockets that a forked child does not keep open.
//!
//! Each end of a channel learns of the other's death when the other's socket closes. A child that has
//! inherited the descriptor would keep a dead process's slots, or its path, for as long as it lived.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Once;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::base::sync::{Mutex, MutexGuard};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    /// A thread that forks holds the lock meanwhile, so that the child's copy of the set is complete.
    static FORKING: Cell<Option<ManuallyDrop<MutexGuard<'static, BTreeSet<RawFd>>>>> = const { Cell::new(None) };
}

/// A Unix socket for packets, which never blocks.
pub(super) struct Socket(ManuallyDrop<OwnedFd>);

impl Socket {
    pub(super) fn new() -> Result<Self, Errno> {
        Self::listed(unconnected)
    }

    pub(super) fn accept(&self) -> Result<Self, Errno> {
        Self::listed(|| net::accept_with(self, FLAGS))
    }

    /// The id of the user at the other end.
    pub(super) fn peer_user(&self) -> Result<u32, Errno> {
        net::sockopt::socket_peercred(self).map(|peer| peer.uid.as_raw())
    }

    fn listed(open: impl FnOnce() -> Result<OwnedFd, Errno>) -> Result<Self, Errno> {
        static WATCHING_FORKS: Once = Once::new();
        // SAFETY: the handlers' code stays loaded, and the child's makes only system calls.
        WATCHING_FORKS.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(in_child));
        });
        let mut listed = OPEN.lock();
        let descriptor = open()?;
        listed.insert(descriptor.as_raw_fd());
        Ok(Self(ManuallyDrop::new(descriptor)))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let mut listed = OPEN.lock();
        listed.remove(&self.0.as_raw_fd());
        // SAFETY: the descriptor is not used again. It is closed here so that no fork comes in between.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}

fn unconnected() -> Result<OwnedFd, Errno> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
}

extern "C" fn before_fork() {
    FORKING.set(Some(ManuallyDrop::new(OPEN.lock())));
}

extern "C" fn after_fork() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

/// Puts an unconnected socket in the place of each, so that the child's handles still own their numbers.
extern "C" fn in_child() {
    let Some(mut listed) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
    for &descriptor in listed.iter() {
        if let Ok(stand_in) = unconnected() {
            // SAFETY: the descriptor is one of ours, and it stays open.
            unsafe { libc::dup3(stand_in.as_raw_fd(), descriptor, libc::O_CLOEXEC) };
        }
    }
    // The child may close them all and reuse the numbers before it forks again.
    std::mem::forget(std::mem::take(&mut *listed));
}
