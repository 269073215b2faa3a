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
    /// The size of `source`, which must equal the size of `target`.
    pub size: usize,
    /// Zero.
    pub reserved: u64,
}

/// One download of a batch.
#[repr(C)]
pub struct curail_download_item {
    /// Pageable memory.
    pub target: *mut c_void,
    /// The size of `target`, which must equal the size of `source`.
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
    /// Where the bytes come from. It must have the same size as `target`.
    pub source: curail_range,
    /// Zero.
    pub reserved: u64,
}

/// A range of a buffer, and the part of a file that it is read from or written to.
#[repr(C)]
pub struct curail_file_item {
    /// The buffer's bytes.
    pub range: curail_range,
    /// The offset in the file of the range's first byte. It needs no alignment.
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

/// Makes many downloads, much faster than one by one. Blocks until all the data is in the targets.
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

/// Queues many copies in one call. The list of copies goes to the GPU through staging memory, so
/// the call blocks only while staging memory is full.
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

/// Reads each item's range from the file at `path`. Blocks until the file has been read, and also
/// whenever `curail_upload` would. The only extra memory that it uses is staging memory.
///
/// If the file is too short, or two ranges overlap, nothing is copied. If a read fails midway, the
/// ranges are left partly written. The message of a `CURAIL_ERROR_IO` names the file.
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

/// Writes each item's range to the file at `path`. The file is created if it is missing, and its
/// other bytes stay as they are. Blocks until the operating system has all the data, but does not
/// wait for the data to reach the disk.
///
/// If two items overlap in the file, nothing is written. If a write fails midway, as on a full
/// disk, the file is left partly written. The message of a `CURAIL_ERROR_IO` names the file.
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
