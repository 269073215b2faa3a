//! A system call on a guarded page does not fault, but fails. So these stand in front of the C
//! library's functions that move data, and do first what the fault handler would have done.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::atomic::Ordering::Relaxed;

use libc::{FILE, iovec, mmsghdr, msghdr, off_t, sockaddr, socklen_t};

use super::fault;
use crate::guard;
use crate::process::{Hidden, IS_PASSIVE};
use crate::site::Registers;

const READS: bool = false;
const WRITES: bool = true;

/// Puts the thread's `errno` back when it is dropped.
pub(super) struct Errno(c_int);

impl Errno {
    pub(super) fn save() -> Self {
        // SAFETY: every thread has one.
        Self(unsafe { *libc::__errno_location() })
    }
}

impl Drop for Errno {
    fn drop(&mut self) {
        // SAFETY: as above.
        unsafe { *libc::__errno_location() = self.0 };
    }
}

#[inline]
fn touch(start: *const c_void, size: usize, writes: bool) {
    let bytes = start as u64..(start as u64).saturating_add(size as u64);
    if size > 0
        && guard::may_cover(&bytes)
        && !IS_PASSIVE.load(Relaxed)
        && guard::denies(&bytes, writes)
    {
        let _errno = Errno::save();
        fault::admit(bytes, writes, Registers::here());
    }
}

/// # Safety
/// Unless it is null, `parts` must point to `count` of them.
unsafe fn touch_parts(parts: *const iovec, count: usize, writes: bool) {
    if !parts.is_null() && count <= libc::UIO_MAXIOV as usize && guard::may_cover(&(0..u64::MAX)) {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(parts, count) }
            .iter()
            .for_each(|part| touch(part.iov_base, part.iov_len, writes));
    }
}

/// # Safety
/// Unless it is null, `message` must be valid.
unsafe fn touch_message(message: *const msghdr, writes: bool) {
    // SAFETY: the caller's promise.
    unsafe {
        message.as_ref().inspect(|message| touch_parts(message.msg_iov, message.msg_iovlen, writes))
    };
}

/// Defines functions that run `$first`, and then the C library's of the same name. A thread may be
/// cancelled in them, which unwinds.
macro_rules! in_front {
    ($($($name:ident)|+: $parameters:tt -> $result:ty => $first:expr;)*) => {
        $($(in_front!(@one $name $parameters -> $result => $first);)+)*
    };
    (@one $name:ident ($($parameter:ident: $type:ty),*) -> $result:ty => $first:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($parameter: $type),*) -> $result {
            static REAL: Hidden = Hidden::new(concat!(stringify!($name), "\0"));
            type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
            // SAFETY: that is the function's type, and the caller keeps its contract.
            unsafe {
                $first;
                std::mem::transmute::<*mut c_void, Function>(REAL.in_next_library())($($parameter),*)
            }
        }
    };
}

in_front! {
    read: (file: c_int, data: *mut c_void, size: usize) -> isize => touch(data, size, WRITES);
    __read_chk: (file: c_int, data: *mut c_void, size: usize, room: usize) -> isize => touch(data, size, WRITES);
    write: (file: c_int, data: *const c_void, size: usize) -> isize => touch(data, size, READS);
    pread | pread64: (file: c_int, data: *mut c_void, size: usize, at: off_t) -> isize => touch(data, size, WRITES);
    pwrite | pwrite64: (file: c_int, data: *const c_void, size: usize, at: off_t) -> isize => touch(data, size, READS);
    readv: (file: c_int, parts: *const iovec, count: c_int) -> isize => touch_parts(parts, count as usize, WRITES);
    writev: (file: c_int, parts: *const iovec, count: c_int) -> isize => touch_parts(parts, count as usize, READS);
    preadv | preadv64: (file: c_int, parts: *const iovec, count: c_int, at: off_t) -> isize => touch_parts(parts, count as usize, WRITES);
    pwritev | pwritev64: (file: c_int, parts: *const iovec, count: c_int, at: off_t) -> isize => touch_parts(parts, count as usize, READS);
    __pread_chk | __pread64_chk: (file: c_int, data: *mut c_void, size: usize, at: off_t, room: usize) -> isize => touch(data, size, WRITES);
    preadv2 | preadv64v2: (file: c_int, parts: *const iovec, count: c_int, at: off_t, flags: c_int) -> isize => touch_parts(parts, count as usize, WRITES);
    pwritev2 | pwritev64v2: (file: c_int, parts: *const iovec, count: c_int, at: off_t, flags: c_int) -> isize => touch_parts(parts, count as usize, READS);
    __recv_chk: (file: c_int, data: *mut c_void, size: usize, room: usize, flags: c_int) -> isize => touch(data, size, WRITES);
    recvmmsg: (file: c_int, all: *mut mmsghdr, count: c_uint, flags: c_int, limit: *mut c_void) -> c_int => (0..count as usize).for_each(|at| touch_message(all.wrapping_add(at).cast(), WRITES));
    sendmmsg: (file: c_int, all: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int => (0..count as usize).for_each(|at| touch_message(all.wrapping_add(at).cast(), READS));
    recv: (file: c_int, data: *mut c_void, size: usize, flags: c_int) -> isize => touch(data, size, WRITES);
    send: (file: c_int, data: *const c_void, size: usize, flags: c_int) -> isize => touch(data, size, READS);
    recvfrom: (file: c_int, data: *mut c_void, size: usize, flags: c_int, from: *mut sockaddr, length: *mut socklen_t) -> isize => touch(data, size, WRITES);
    sendto: (file: c_int, data: *const c_void, size: usize, flags: c_int, to: *const sockaddr, length: socklen_t) -> isize => touch(data, size, READS);
    recvmsg: (file: c_int, message: *mut msghdr, flags: c_int) -> isize => touch_message(message, WRITES);
    sendmsg: (file: c_int, message: *const msghdr, flags: c_int) -> isize => touch_message(message, READS);
    fread | fread_unlocked: (data: *mut c_void, size: usize, count: usize, file: *mut FILE) -> usize => touch(data, size.saturating_mul(count), WRITES);
    __fread_chk | __fread_unlocked_chk: (data: *mut c_void, room: usize, size: usize, count: usize, file: *mut FILE) -> usize => touch(data, size.saturating_mul(count), WRITES);
    fwrite | fwrite_unlocked: (data: *const c_void, size: usize, count: usize, file: *mut FILE) -> usize => touch(data, size.saturating_mul(count), READS);
}
