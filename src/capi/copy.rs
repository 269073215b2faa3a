//! Uploads, downloads, copies and fills, one at a time and in batches.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use super::arguments::{array, give, memory, required, reserved};
use super::guard::guard;
use super::range::{Buffers, curail_range};
use super::status::curail_status;
use super::stream::{STREAMS, curail_stream};
use crate::Access::{Read, Write};
use crate::base::call::Call;
use crate::memory::staging::Direction;
use crate::transfer::batch::HostItem;
use crate::{Error, Rect, Result, Stream};

/// The shape of a 2D copy, in bytes. Each side starts at its first byte.
#[repr(C)]
pub struct curail_rect {
    /// The length of a row.
    pub width: usize,
    /// The number of rows.
    pub rows: usize,
    /// The distance from one of the target's rows to the next.
    pub target_pitch: usize,
    /// The distance from one of the source's rows to the next.
    pub source_pitch: usize,
    /// Zero.
    pub reserved: u64,
}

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

/// Runs the body of a function that queues work, and names the stream in its errors.
#[inline]
fn queue(
    operation: &'static str,
    stream: *mut curail_stream,
    body: impl FnOnce(Call, &Stream, &Buffers) -> Result<()>,
) -> curail_status {
    guard(operation, |call| {
        let stream = STREAMS.get(stream)?;
        stream.call(call, |call| body(call, &stream, &Buffers::default()))
    })
}

fn fit(rect: Option<&curail_rect>, target_size: usize, source_size: usize) -> Result<Rect> {
    let &curail_rect { width, rows, target_pitch, source_pitch, reserved: spare } =
        required(rect, "the rectangle")?;
    reserved(spare, "the rectangle")?;
    Rect { width, rows, target_pitch, source_pitch }.fit::<u8>(target_size, source_size)
}

/// Copies pageable memory into `target`, which must be as long, in stream order.
///
/// When it returns, `source` has been read and all of the copy is queued. Blocks while staging is
/// full; or, if `source` is pinned already and so skips staging, until the copy is done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_upload(
    stream: *mut curail_stream,
    target: curail_range,
    source: *const c_void,
    size: usize,
) -> curail_status {
    queue("upload", stream, |call, stream, buffers| {
        let (target, source) = (buffers.range(target, Write)?, memory(source, size, "the source")?);
        let rect = Rect::whole(target.size, size)?;
        // SAFETY: the rectangle is all of the caller's memory.
        unsafe { stream.transfer(call, Direction::Up, target, source, rect) }
    })
}

/// Copies `source` into pageable memory, which must be as long, in stream order. Blocks until the
/// bytes have landed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_download(
    stream: *mut curail_stream,
    target: *mut c_void,
    size: usize,
    source: curail_range,
) -> curail_status {
    queue("download", stream, |call, stream, buffers| {
        let (source, target) = (buffers.range(source, Read)?, memory(target, size, "the target")?);
        let rect = Rect::whole(size, source.size)?;
        // SAFETY: the rectangle is all of the caller's memory.
        unsafe { stream.transfer(call, Direction::Down, source, target, rect) }
    })
}

/// Copies `source` to `target`, which must be as long and not overlap it. They may be of any kinds
/// of memory, and on different devices.
#[unsafe(no_mangle)]
pub extern "C" fn curail_copy(
    stream: *mut curail_stream,
    target: curail_range,
    source: curail_range,
) -> curail_status {
    queue("copy", stream, |call, stream, buffers| {
        let (target, source) = (buffers.range(target, Write)?, buffers.range(source, Read)?);
        stream.copy_rect(call, target, source, Rect::whole(target.size, source.size)?)
    })
}

/// Copies `source` as it is when the stream gets there, without waiting for its writers or making
/// later ones wait: to watch a long kernel's progress. `target` is ordered as usual.
///
/// A map for writing still has the bytes to itself: it waits for a snapshot, and a snapshot under
/// it gets `CURAIL_ERROR_BUSY`.
#[unsafe(no_mangle)]
pub extern "C" fn curail_snapshot(
    stream: *mut curail_stream,
    target: curail_range,
    source: curail_range,
) -> curail_status {
    queue("take a snapshot", stream, |call, stream, buffers| {
        let target = buffers.range(target, Write)?;
        let source = buffers.range(source, Read)?.as_snapshot();
        stream.copy_rect(call, target, source, Rect::whole(target.size, source.size)?)
    })
}

/// Repeats the `size` bytes at `value` all over `target`, which must hold a whole number of them.
///
/// A value has up to 256 bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_fill(
    stream: *mut curail_stream,
    target: curail_range,
    value: *const c_void,
    size: usize,
) -> curail_status {
    queue("fill", stream, |call, stream, buffers| {
        let target = buffers.range(target, Write)?;
        if !target.size.is_multiple_of(size) {
            let detail = format!("{} bytes do not hold whole values of {size}", target.size);
            return Err(target.blame(Error::invalid(detail)));
        }
        if size > 0 {
            crate::transfer::host_memory::refuse_device_memory([value.cast()])?;
        }
        // SAFETY: the caller passes `size` bytes.
        let value = unsafe { array(value.cast(), size, "the value") }?;
        stream.fill_bytes(call, target, value).map(drop)
    })
}

/// Uploads rows, which must fit in `target` and in the `size` bytes at `source`. Blocks as
/// `curail_upload` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_upload_2d(
    stream: *mut curail_stream,
    target: curail_range,
    source: *const c_void,
    size: usize,
    rect: Option<&curail_rect>,
) -> curail_status {
    queue("upload", stream, |call, stream, buffers| {
        let (target, source) = (buffers.range(target, Write)?, memory(source, size, "the source")?);
        let rect = fit(rect, target.size, size)?;
        // SAFETY: the rectangle fits the caller's memory.
        unsafe { stream.transfer(call, Direction::Up, target, source, rect) }
    })
}

/// Downloads rows, which must fit in the `size` bytes at `target` and in `source`, and leaves the
/// bytes between them alone. Blocks until they have landed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_download_2d(
    stream: *mut curail_stream,
    target: *mut c_void,
    size: usize,
    source: curail_range,
    rect: Option<&curail_rect>,
) -> curail_status {
    queue("download", stream, |call, stream, buffers| {
        let (source, target) = (buffers.range(source, Read)?, memory(target, size, "the target")?);
        let rect = fit(rect, size, source.size)?;
        // SAFETY: the rectangle fits the caller's memory.
        unsafe { stream.transfer(call, Direction::Down, source, target, rect) }
    })
}

/// Copies rows, which must fit in both ranges. Otherwise as `curail_copy`.
///
/// In all 2D calls, a gap between rows that is narrower than 512 bytes and than the rows is taken
/// for padding, and counts as touched.
#[unsafe(no_mangle)]
pub extern "C" fn curail_copy_2d(
    stream: *mut curail_stream,
    target: curail_range,
    source: curail_range,
    rect: Option<&curail_rect>,
) -> curail_status {
    queue("copy", stream, |call, stream, buffers| {
        let (target, source) = (buffers.range(target, Write)?, buffers.range(source, Read)?);
        stream.copy_rect(call, target, source, fit(rect, target.size, source.size)?)
    })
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

/// Sets how many threads help with the process's uploads and downloads, up to 64.
///
/// They start on first use and sleep when idle. With zero, each transfer's own thread copies. The
/// default is `CURAIL_THREADS`, or else follows from the number of cores.
#[unsafe(no_mangle)]
pub extern "C" fn curail_set_transfer_threads(count: usize) -> curail_status {
    guard("set the transfer threads", |_| crate::set_transfer_threads(count))
}

/// How many threads help with uploads and downloads.
#[unsafe(no_mangle)]
pub extern "C" fn curail_get_transfer_threads(
    count: Option<&mut MaybeUninit<usize>>,
) -> curail_status {
    guard("count the transfer threads", |_| give(count, crate::transfer_threads))
}
