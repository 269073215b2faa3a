//! Transfers and maps that end after their call has returned.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use smallvec::smallvec;

use super::arguments::{UserData, memory, required};
use super::copy::queue;
use super::event::{callback, curail_callback};
use super::guard::{destroy, guard, remember};
use super::map::curail_view;
use super::range::{self, Buffers, curail_access, curail_range};
use super::status::curail_status;
use super::stream::curail_stream;
use super::table::{Kind, Table};
use super::wait::timeout;
use crate::Access::{Read, Write};
use crate::base::thread::{UserCode, run_user_code};
use crate::operations::map_async::PendingMap;
use crate::schedule::monitor;
use crate::transfer::host_memory::refuse_device_memory;
use crate::{PendingDownload, Result};

/// The callback of `curail_map_async`. It receives the view, and must call `curail_unmap` on it. After a
/// failure the view is all zero, and `curail_error_message` has the text.
pub type curail_view_callback =
    Option<unsafe extern "C" fn(status: curail_status, view: curail_view, user_data: *mut c_void)>;

/// The caller's memory, by its exposed address.
struct LentMemory(usize, usize);

impl LentMemory {
    fn new(start: *const c_void, size: usize, what: &str) -> Result<Self> {
        let start = memory(start, size, what)?;
        refuse_device_memory((size > 0).then_some(start.cast_const()))?;
        Ok(Self(start.expose_provenance(), size))
    }

    fn locate(&mut self) -> (*mut u8, usize) {
        (std::ptr::with_exposed_provenance_mut(self.0), self.1)
    }
}

/// Has `function` run where the other callbacks do.
fn on_the_monitor(
    function: impl FnOnce(Result<()>) + Send + 'static,
) -> Result<impl FnOnce(Result<LentMemory>) + Send + 'static> {
    monitor::start()?;
    Ok(|outcome: Result<LentMemory>| {
        let call = |_| run_user_code(UserCode::Callback, || function(outcome.map(drop)));
        monitor::after(smallvec![], call);
    })
}

/// Starts an upload, and does not wait for GPU work. `function` is called at the point where
/// `curail_upload` would have returned: `source` has been read, and the whole copy is queued. Until
/// then you must not change or free `source`, and a borrowed stream must stay alive. `function`
/// follows the same rules as a callback of `curail_event_on_complete`.
///
/// The upload is ordered against other work as of this call, and not as of the callback. Until the
/// callback, a call that conflicts with the upload waits for the data to reach the GPU, and
/// synchronizing the stream does not wait for the upload.
///
/// The data is held in temporary device memory until the stream copies it to `target`. If device
/// memory runs out, or the stream has several hundred unfinished operations, the upload pauses
/// until the stream has caught up.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_upload_async(
    stream: *mut curail_stream,
    target: curail_range,
    source: *const c_void,
    size: usize,
    function: curail_callback,
    user_data: *mut c_void,
) -> curail_status {
    queue("upload", stream, |call, stream, buffers| {
        let (target, source) =
            (buffers.range(target, Write)?, LentMemory::new(source, size, "the source")?);
        // SAFETY: the caller passes a function that takes its data.
        let done = on_the_monitor(unsafe { callback(function, user_data) }?)?;
        // SAFETY: the caller keeps the memory until the callback.
        unsafe { stream.begin_upload(call, target, source, LentMemory::locate, done) }
    })
}

/// Starts a download, and does not wait for GPU work. `function` is called once the data is in
/// `target`, which you must not touch until then. `function` follows the same rules as a callback
/// of `curail_event_on_complete`.
///
/// The download is ordered exactly like a `curail_copy` called at this point, so you can queue work
/// that overwrites `source` right away. To allow that, curail first copies `source` to temporary
/// device memory of the same size. If there is no room for that copy, the call blocks until earlier
/// transfers have released their temporary memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_download_async(
    stream: *mut curail_stream,
    target: *mut c_void,
    size: usize,
    source: curail_range,
    function: curail_callback,
    user_data: *mut c_void,
) -> curail_status {
    queue("download", stream, |call, stream, buffers| {
        let (source, target) =
            (buffers.range(source, Read)?, LentMemory::new(target, size, "the target")?);
        // SAFETY: the caller passes a function that takes its data.
        let done = on_the_monitor(unsafe { callback(function, user_data) }?)?;
        // SAFETY: the caller leaves the memory alone until the callback.
        unsafe { stream.begin_download(call, target, LentMemory::locate, source, done) }
    })
}

/// A download from `curail_download_later`, which you can wait for by itself.
pub struct curail_pending_download;

static PENDING_DOWNLOADS: Table<curail_pending_download, PendingDownload<LentMemory>> =
    Table::new(Kind::PendingDownload);

/// Starts a download, and returns without waiting for it. You must not touch or free `target` until
/// the data has arrived.
///
/// There are two ways to wait for that. `curail_pending_download_wait` waits for this download alone,
/// by the handle that is stored in `pending`. Or pass NULL for `pending`, and use one of curail's calls
/// to wait for the stream, for a later event on it, or for the context. A raw CUDA wait does not cover
/// the download, and a later host function may run before the data has arrived.
///
/// curail first queues a copy of `source` to temporary device memory of the same size, so you can
/// overwrite or destroy `source` right away. If there is no room for that copy, the call blocks until
/// earlier transfers have released their temporary memory.
///
/// The call also blocks while this stream's unfinished downloads total at least 16 MiB, and four
/// times the size of the largest of them. If none finishes for 2 seconds, the limit doubles, so that the
/// wait cannot deadlock.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_download_later(
    stream: *mut curail_stream,
    target: *mut c_void,
    size: usize,
    source: curail_range,
    pending: Option<&mut MaybeUninit<*mut curail_pending_download>>,
) -> curail_status {
    queue("download", stream, |call, stream, buffers| {
        let (source, target) =
            (buffers.range(source, Read)?, LentMemory::new(target, size, "the target")?);
        // SAFETY: the caller leaves the memory alone until the data has landed.
        let download =
            unsafe { stream.begin_pending_download(call, target, LentMemory::locate, source) }?;
        pending.map(|pending| pending.write(PENDING_DOWNLOADS.insert(download)));
        Ok(())
    })
}

/// Blocks until the data of a `curail_download_later` has arrived, and returns that download's status.
#[unsafe(no_mangle)]
pub extern "C" fn curail_pending_download_wait(
    pending: *mut curail_pending_download,
    timeout_ns: u64,
) -> curail_status {
    guard("wait for the download", |_| {
        PENDING_DOWNLOADS.get(pending)?.synchronize(timeout(timeout_ns))
    })
}

/// Releases the handle, and does not block. An unfinished download goes on, and still writes to its
/// target. If the download has failed, or fails later, `curail_context_take_error` reports that.
#[unsafe(no_mangle)]
pub extern "C" fn curail_pending_download_destroy(
    pending: *mut curail_pending_download,
) -> curail_status {
    destroy("destroy the pending download", &PENDING_DOWNLOADS, pending)
}

/// Starts a `curail_map`, and does not block. `function` receives the view, and follows the same
/// rules as a callback of `curail_event_on_complete`.
///
/// The map is ordered against other work as of this call: the view shows the results of all earlier
/// work, and later calls that conflict with the map get `CURAIL_ERROR_BUSY`. This call itself
/// returns `CURAIL_ERROR_BUSY` if it conflicts with another map or an open scope, even if the
/// buffer has a busy timeout.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_map_async(
    range: curail_range,
    access: MaybeUninit<curail_access>,
    function: curail_view_callback,
    user_data: *mut c_void,
) -> curail_status {
    guard("map", |call| {
        let (buffers, user_data) = (Buffers::default(), UserData::new(user_data));
        let (wanted, function) =
            (buffers.range(range, range::access(access)?)?, required(function, "the function")?);
        PendingMap::begin(call, wanted)?.then(move |mapped| {
            let (status, view) = match mapped {
                Ok(mapping) => (curail_status::CURAIL_OK, curail_view::of(mapping, None)),
                Err(error) => (remember(&error), curail_view::default()),
            };
            // SAFETY: the caller passes a function that takes its data.
            run_user_code(UserCode::Callback, || unsafe {
                function(status, view, user_data.pointer())
            });
        });
        Ok(())
    })
}
