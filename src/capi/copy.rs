//! Uploads, downloads, copies and fills.

use std::ffi::c_void;

use super::arguments::{array, memory, required, reserved};
use super::guard::guard;
use super::range::{Buffers, curail_range};
use super::status::curail_status;
use super::stream::{STREAMS, curail_stream};
use crate::Access::{Read, Write};
use crate::base::call::Call;
use crate::memory::staging::Direction;
use crate::operations::rect::{CopyShape, Room};
use crate::{Error, Rect, Result, Stream, Volume};

/// The shape of a 2D copy, in bytes. Each side starts at its first byte.
///
/// A pitch of zero is that of a pitched buffer or an array, and otherwise the width.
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

/// The shape of a 3D copy, in bytes: slices, each of which is a rectangle.
///
/// A slice pitch of zero is an array's own. In other memory, the slices' rows then follow each other.
#[repr(C)]
pub struct curail_volume {
    /// The shape of each slice.
    pub rect: curail_rect,
    /// The number of slices.
    pub slices: usize,
    /// The distance from one of the target's slices to the next.
    pub target_slice_pitch: usize,
    /// The distance from one of the source's slices to the next.
    pub source_slice_pitch: usize,
    /// Zero.
    pub reserved: u64,
}

/// Runs the body of a function that queues work, and names the stream in its errors.
#[inline]
pub(super) fn queue(
    operation: &'static str,
    stream: *mut curail_stream,
    body: impl FnOnce(Call, &Stream, &Buffers) -> Result<()>,
) -> curail_status {
    guard(operation, |call| {
        let stream = STREAMS.get(stream)?;
        stream.call(call, |call| body(call, &stream, &Buffers::default()))
    })
}

impl curail_rect {
    pub(super) fn checked(&self) -> Result<Rect> {
        let &Self { width, rows, target_pitch, source_pitch, reserved: spare } = self;
        reserved(spare, "the rectangle").map(|()| Rect { width, rows, target_pitch, source_pitch })
    }
}

fn flat(rect: Option<&curail_rect>) -> Result<Volume> {
    required(rect, "the rectangle")?.checked().map(Volume::from)
}

fn deep(volume: Option<&curail_volume>) -> Result<Volume> {
    let &curail_volume {
        ref rect,
        slices,
        target_slice_pitch,
        source_slice_pitch,
        reserved: spare,
    } = required(volume, "the volume")?;
    reserved(spare, "the volume")?;
    Ok(Volume { rect: rect.checked()?, slices, target_slice_pitch, source_slice_pitch })
}

/// # Safety
/// There must be `size` bytes at `host`, which a download may write.
unsafe fn transfer_volume(
    direction: Direction,
    stream: *mut curail_stream,
    range: curail_range,
    (host, size): (*const c_void, usize),
    volume: impl FnOnce() -> Result<Volume>,
) -> curail_status {
    let (operation, access, side) = match direction {
        Direction::Up => ("upload", Write, "the source"),
        Direction::Down => ("download", Read, "the target"),
    };
    queue(operation, stream, |call, stream, buffers| {
        let (buffer, host) = (buffers.range(range, access)?, memory(host, size, side)?);
        let shape = match direction {
            Direction::Up => volume()?.fit::<u8>(Room::of(buffer), Room::pageable(size)),
            Direction::Down => volume()?.fit::<u8>(Room::pageable(size), Room::of(buffer)),
        };
        // SAFETY: the shape fits the caller's memory.
        unsafe { stream.transfer(call, direction, buffer, host, shape?) }
    })
}

fn copy_volume(
    stream: *mut curail_stream,
    target: curail_range,
    source: curail_range,
    volume: impl FnOnce() -> Result<Volume>,
) -> curail_status {
    queue("copy", stream, |call, stream, buffers| {
        let (target, source) = (buffers.range(target, Write)?, buffers.range(source, Read)?);
        let shape = volume()?.fit::<u8>(Room::of(target), Room::of(source))?;
        stream.copy_shape(call, target, source, shape)
    })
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
        let shape = CopyShape::whole(target.size, size)?;
        // SAFETY: the shape is all of the caller's memory.
        unsafe { stream.transfer(call, Direction::Up, target, source, shape) }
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
        let shape = CopyShape::whole(size, source.size)?;
        // SAFETY: the shape is all of the caller's memory.
        unsafe { stream.transfer(call, Direction::Down, source, target, shape) }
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
        stream.copy_shape(call, target, source, CopyShape::whole(target.size, source.size)?)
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
        stream.copy_shape(call, target, source, CopyShape::whole(target.size, source.size)?)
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
    // SAFETY: the caller passes `size` bytes.
    unsafe { transfer_volume(Direction::Up, stream, target, (source, size), || flat(rect)) }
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
    // SAFETY: the caller passes `size` bytes.
    unsafe { transfer_volume(Direction::Down, stream, source, (target, size), || flat(rect)) }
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
    copy_volume(stream, target, source, || flat(rect))
}

/// Uploads slices of rows. Otherwise as `curail_upload_2d`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_upload_3d(
    stream: *mut curail_stream,
    target: curail_range,
    source: *const c_void,
    size: usize,
    volume: Option<&curail_volume>,
) -> curail_status {
    // SAFETY: the caller passes `size` bytes.
    unsafe { transfer_volume(Direction::Up, stream, target, (source, size), || deep(volume)) }
}

/// Downloads slices of rows. Otherwise as `curail_download_2d`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_download_3d(
    stream: *mut curail_stream,
    target: *mut c_void,
    size: usize,
    source: curail_range,
    volume: Option<&curail_volume>,
) -> curail_status {
    // SAFETY: the caller passes `size` bytes.
    unsafe { transfer_volume(Direction::Down, stream, source, (target, size), || deep(volume)) }
}

/// Copies slices of rows. Otherwise as `curail_copy_2d`.
///
/// In all 3D calls, more than 1,024 slices with gaps count as touching all that lies between them.
#[unsafe(no_mangle)]
pub extern "C" fn curail_copy_3d(
    stream: *mut curail_stream,
    target: curail_range,
    source: curail_range,
    volume: Option<&curail_volume>,
) -> curail_status {
    copy_volume(stream, target, source, || deep(volume))
}
