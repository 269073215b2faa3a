//! The host's access to buffers.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use super::arguments::give;
use super::guard::{destroy, guard};
use super::range::{self, Buffers, curail_access, curail_range};
use super::status::curail_status;
use super::table::{Kind, Table};
use super::wait::timeout;
use crate::operations::map::Mapping;
use crate::transfer::pipeline::in_place::ReceivedSlot;

/// A map, and after it the slot of a pipeline that it keeps out of use.
static VIEWS: Table<c_void, (Mapping, Option<ReceivedSlot>)> = Table::new(Kind::View);

/// A mapped range of a buffer, which the host may access until `curail_unmap`.
#[repr(C)]
#[derive(Default)]
pub struct curail_view {
    /// The first byte.
    pub data: *mut c_void,
    /// The number of bytes.
    pub size: usize,
    /// Identifies the map.
    pub token: *mut c_void,
    /// For later versions.
    pub reserved: u64,
}

impl curail_view {
    pub(super) fn of(mapping: Mapping, slot: Option<ReceivedSlot>) -> Self {
        let (data, size) = (mapping.pointer().cast(), mapping.size());
        Self { data, size, token: VIEWS.insert((mapping, slot)), reserved: 0 }
    }
}

/// Maps a range, so that the host can read or write it. Blocks until earlier work that conflicts
/// with `access` has finished, and does not wait for any other work. Device memory cannot be
/// mapped.
///
/// Until the view is unmapped, work and maps that conflict with it get `CURAIL_ERROR_BUSY`.
/// Likewise, this call returns `CURAIL_ERROR_BUSY` at once if it conflicts with another map or an
/// open scope. To make such calls wait instead, see `curail_buffer_set_busy_timeout`.
///
/// On a device without concurrent managed access, a map of managed memory counts as a map of the
/// whole buffer, and waits for all work on that buffer.
#[unsafe(no_mangle)]
pub extern "C" fn curail_map(
    range: curail_range,
    access: MaybeUninit<curail_access>,
    timeout_ns: u64,
    view: Option<&mut MaybeUninit<curail_view>>,
) -> curail_status {
    guard("map", |call| {
        let buffers = Buffers::default();
        let wanted = buffers.range(range, range::access(access)?)?;
        call.on(&wanted.allocation.label, |call| {
            give(view, || {
                Ok(curail_view::of(Mapping::new(call, wanted, timeout(timeout_ns))?, None))
            })
        })
    })
}

/// Ends a map. Any thread may call this. Does nothing if `view` is all zero.
#[unsafe(no_mangle)]
pub extern "C" fn curail_unmap(view: curail_view) -> curail_status {
    destroy("unmap", &VIEWS, view.token)
}
