//! A channel's path: how a publisher takes it and leaves it, and how a subscriber reaches it.

use std::fs::{self, File, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::Duration;

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix};

use super::socket::Socket;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::wait::Wait;

/// Another publisher has the folder's lock only for a few calls, unless it is stopped.
const LONGEST_LOCK: Duration = Duration::from_secs(1);
const BACKLOG: i32 = 128;

/// Listens at a path, and removes that when it is dropped.
pub(super) struct Listener {
    pub(super) socket: Socket,
    path: PathBuf,
    /// The device and the inode, which tell this socket from one that has been put in its place.
    identity: (u64, u64),
    leaving: Once,
}

impl Listener {
    pub(super) fn bind(given: &Path, permissions: u32) -> Result<Self> {
        let failed = |why: io::Error| unusable(given, &why);
        let (address, path) = (address_of(given)?, std::path::absolute(given).map_err(failed)?);
        // Without the lock, two publishers could each find the old socket dead, and remove the other's.
        let folder = File::open(path.parent().unwrap_or(&path)).map_err(failed)?;
        let lock = || match flock(&folder, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK | Errno::INTR) => Ok(false),
            locked => locked.map(|()| true).map_err(|why| failed(why.into())),
        };
        let stays_locked =
            |error: Error| error.if_out_of_time("another process keeps its folder locked");
        Wait::from(LONGEST_LOCK).sleeping().start().until(lock).map_err(stays_locked)?;

        match fs::symlink_metadata(&path) {
            Ok(found) if !found.file_type().is_socket() => {
                return Err(unusable(given, &"it exists, and is not a socket"));
            }
            Ok(_) => match connect_to(&address) {
                Err(Errno::CONNREFUSED) => fs::remove_file(&path).map_err(failed)?,
                Err(Errno::NOENT) => {}
                Ok(_) | Err(Errno::AGAIN | Errno::PROTOTYPE) => {
                    let detail = format!("{} belongs to a process that is alive", given.display());
                    return Err(Error::new(ErrorKind::Busy, detail));
                }
                Err(why) => return Err(failed(why.into())),
            },
            Err(_) => {}
        }
        // A subscriber that found the socket before it had its permissions would be refused. So it is made
        // under another name first. The folder's own path may leave no room for that in an address.
        let random = RandomState::new().hash_one(&path);
        let draft =
            PathBuf::from(format!("/proc/self/fd/{}/.curail-{random:x}", folder.as_raw_fd()));
        let listen = || {
            let socket = Socket::new()?;
            net::bind(&socket, &SocketAddrUnix::new(&draft)?)?;
            fs::set_permissions(&draft, Permissions::from_mode(permissions))?;
            net::listen(&socket, BACKLOG)?;
            let identity = identity_of(&draft)?;
            fs::rename(&draft, &path)?;
            Ok(Self { socket, identity, path, leaving: Once::new() })
        };
        let listener = listen().inspect_err(|_| drop(fs::remove_file(&draft))).map_err(failed);
        // Closing the folder would not unlock it, if another thread has forked meanwhile.
        _ = flock(&folder, FlockOperation::Unlock);
        listener
    }

    /// The socket is still open here, so no other publisher can be taking the path over.
    pub(super) fn leave_path(&self) {
        self.leaving.call_once(|| {
            if identity_of(&self.path).is_ok_and(|found| found == self.identity) {
                drop(fs::remove_file(&self.path));
            }
        });
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.leave_path();
    }
}

/// Gives `None` if no publisher is there just now, or it has not yet got round to earlier subscribers.
pub(super) fn connect(path: &Path) -> Result<Option<Socket>> {
    match connect_to(&address_of(path)?) {
        Ok(socket) => Ok(Some(socket)),
        Err(Errno::NOENT | Errno::CONNREFUSED | Errno::AGAIN) => Ok(None),
        Err(Errno::ACCESS) => {
            Err(unusable(path, &"this user has no permission; the publisher can give that"))
        }
        Err(Errno::PROTOTYPE) => Err(unusable(path, &"it is another program's socket")),
        Err(why) => Err(unusable(path, &why)),
    }
}

fn connect_to(address: &SocketAddrUnix) -> Result<Socket, Errno> {
    Socket::new().and_then(|socket| net::connect(&socket, address).map(|()| socket))
}

fn address_of(path: &Path) -> Result<SocketAddrUnix> {
    let fits = (1..=107).contains(&path.as_os_str().len());
    SocketAddrUnix::new(path).ok().filter(|_| fits).ok_or_else(|| {
        Error::invalid(format!("{path:?} cannot be a socket's path, which has from 1 to 107 bytes"))
    })
}

fn identity_of(path: &Path) -> io::Result<(u64, u64)> {
    fs::symlink_metadata(path).map(|found| (found.dev(), found.ino()))
}

fn unusable(path: &Path, why: &dyn std::fmt::Display) -> Error {
    Error::new(ErrorKind::Io, format!("{} cannot be used: {why}", path.display()))
}
