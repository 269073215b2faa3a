//! Many scattered copies in one call, also to and from a file.

use std::ffi::{c_char, c_void};

use super::arguments::{self, array, memory, reserved};
use super::copy::queue;
use super::range::curail_range;
use super::status::curail_status;
use super::stream::curail_stream;
use crate::Access::{Read, Write};
use crate::memory::staging::Direction;
use crate::transfer::batch::HostItem;
use crate::{Error, Result};

/// One upload of a batch.
#[repr(C)]
pub struct curail_upload_item {
    /// Where the bytes go.
    pub target: curail_range,
    /// Pageable memory.
    pub source: *const c_void,
    /// The size of both.
    pub size: usize,
    /// Zero.
    pub reserved: u64,
}

/// One download of a batch.
#[repr(C)]
pub struct curail_download_item {
    /// Pageable memory.
    pub target: *mut c_void,
    /// The size of both.
    pub size: usize,
    /// Where the bytes come from.
    pub source: curail_range,
    /// Zero.
    pub reserved: u64,
}

/// One copy of a batch.
#[repr(C)]
pub struct curail_copy_item {
    /// Where the bytes go.
    pub target: curail_range,
    /// Where they come from. It is as long.
    pub source: curail_range,
    /// Zero.
    pub reserved: u64,
}

/// Some bytes of a buffer, and as many of a file.
#[repr(C)]
pub struct curail_file_item {
    /// The buffer's bytes.
    pub range: curail_range,
    /// Where the file's begin. Any offset will do.
    pub offset: u64,
    /// Zero.
    pub reserved: u64,
}

/// # Safety
/// Unless it is null, `items` must point to `count` of them.
unsafe fn check_items<T, U>(
    items: *const T,
    count: usize,
    check: impl Fn(usize, &T) -> Result<U>,
) -> Result<Vec<U>> {
    // SAFETY: the caller's promise.
    let items = unsafe { array(items, count, "the array of items") }?;
    let mut checked = Vec::new();
    checked
        .try_reserve_exact(count)
        .map_err(|_| Error::invalid(format!("{count} items are too many")))?;
    for (index, item) in items.iter().enumerate() {
        checked.push(check(index, item)?);
    }
    Ok(checked)
}

/// Makes many uploads, much faster than one by one. Blocks as `curail_upload` does.
///
/// If two targets overlap, nothing is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_upload_batch(
    stream: *mut curail_stream,
    items: *const curail_upload_item,
    count: usize,
) -> curail_status {
    queue("upload", stream, |call, stream, buffers| {
        let check = |index, item: &curail_upload_item| {
            reserved(item.reserved, "an item")?;
            let source = memory(item.source, item.size, "an item's source")?;
            HostItem::new(index, buffers.range(item.target, Write)?, source, item.size)
        };
        // SAFETY: the caller passes `count` items, each with the memory that it says.
        unsafe { stream.transfer_batch(call, Direction::Up, &check_items(items, count, check)?) }
    })
}

/// Makes many downloads, much faster than one by one. Blocks until all the bytes have landed.
///
/// If two targets overlap, nothing is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_download_batch(
    stream: *mut curail_stream,
    items: *const curail_download_item,
    count: usize,
) -> curail_status {
    queue("download", stream, |call, stream, buffers| {
        let check = |index, item: &curail_download_item| {
            reserved(item.reserved, "an item")?;
            let target = memory(item.target, item.size, "an item's target")?;
            HostItem::new(index, buffers.range(item.source, Read)?, target, item.size)
        };
        // SAFETY: the caller passes `count` items, each with the memory that it says.
        unsafe { stream.transfer_batch(call, Direction::Down, &check_items(items, count, check)?) }
    })
}

/// Makes many copies. Blocks only while staging, which holds the table of copies, is full.
///
/// If a target overlaps another target or any source, nothing is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_copy_batch(
    stream: *mut curail_stream,
    items: *const curail_copy_item,
    count: usize,
) -> curail_status {
    queue("copy", stream, |call, stream, buffers| {
        let check = |_, item: &curail_copy_item| {
            reserved(item.reserved, "an item")?;
            Ok((buffers.range(item.target, Write)?, buffers.range(item.source, Read)?))
        };
        // SAFETY: the caller passes `count` items.
        stream.copy_items(call, &unsafe { check_items(items, count, check) }?)
    })
}

/// # Safety
/// Unless they are null, `path` must be a C string, and `items` point to `count` of them.
unsafe fn transfer_file(
    direction: Direction,
    stream: *mut curail_stream,
    path: *const c_char,
    (items, count): (*const curail_file_item, usize),
) -> curail_status {
    let (operation, access) = match direction {
        Direction::Up => ("upload a file", Write),
        Direction::Down => ("download to a file", Read),
    };
    queue(operation, stream, |call, stream, buffers| {
        let check = |_, item: &curail_file_item| {
            reserved(item.reserved, "an item")?;
            Ok((buffers.range(item.range, access)?, item.offset))
        };
        // SAFETY: the caller's promise.
        let (path, items) = unsafe { (arguments::path(path)?, check_items(items, count, check)?) };
        stream.transfer_file(call, direction, &path, &items)
    })
}

/// Fills each range from the file. Blocks until the file has been read, and as `curail_upload` does. It
/// takes no memory but staging.
///
/// If the file is too short, or two ranges overlap, nothing is copied. If reading fails on the way, the
/// ranges are partly written. The message of a `CURAIL_ERROR_IO` names the file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_upload_file(
    stream: *mut curail_stream,
    path: *const c_char,
    items: *const curail_file_item,
    count: usize,
) -> curail_status {
    // SAFETY: the caller passes a C string, and `count` items.
    unsafe { transfer_file(Direction::Up, stream, path, (items, count)) }
}

/// Writes each range to the file, which is made if it is missing, and whose other bytes stay as they
/// are. Blocks until the system has all the bytes, but not until they are on the disk.
///
/// If two items overlap in the file, nothing is written. If writing fails on the way, as on a full disk,
/// the file is partly written. The message of a `CURAIL_ERROR_IO` names the file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_download_file(
    stream: *mut curail_stream,
    path: *const c_char,
    items: *const curail_file_item,
    count: usize,
) -> curail_status {
    // SAFETY: the caller passes a C string, and `count` items.
    unsafe { transfer_file(Direction::Down, stream, path, (items, count)) }
}
