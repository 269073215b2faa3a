//! Steering managed memory by hand.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use self::curail_advice::*;
use self::curail_attachment::*;
use super::arguments::decode;
use super::buffer::{BUFFERS, curail_buffer};
use super::device::ordinal;
use super::guard::guard;
use super::range::{Buffers, curail_range};
use super::status::curail_status;
use super::stream::{STREAMS, curail_stream};
use crate::{Advice, Attachment, Device, Location, Result};

/// Pass this as a `location`, in place of a device's ordinal, to mean host memory.
pub const CURAIL_HOST: c_int = -1;

/// Who may touch managed memory on a device without concurrent managed access.
#[repr(u32)]
#[derive(Clone, Copy)]
pub enum curail_attachment {
    /// Only the host.
    CURAIL_ATTACH_HOST = 1,
    /// The stream that attaches it, and the host while that stream is idle.
    CURAIL_ATTACH_STREAM = 2,
    /// Every stream, and the host while the whole device is idle.
    CURAIL_ATTACH_GLOBAL = 3,
}

/// A hint about how managed memory will be used, as for `cuMemAdvise`.
#[repr(u32)]
#[derive(Clone, Copy)]
pub enum curail_advice {
    /// The memory is mostly read, so each processor that reads it may keep a copy.
    CURAIL_ADVICE_READ_MOSTLY = 1,
    /// Undoes `CURAIL_ADVICE_READ_MOSTLY`.
    CURAIL_ADVICE_UNSET_READ_MOSTLY = 2,
    /// The memory should stay at `location`.
    CURAIL_ADVICE_PREFERRED_LOCATION = 3,
    /// Undoes `CURAIL_ADVICE_PREFERRED_LOCATION`.
    CURAIL_ADVICE_UNSET_PREFERRED_LOCATION = 4,
    /// The memory should always be accessible from `location` without a page fault.
    CURAIL_ADVICE_ACCESSED_BY = 5,
    /// Undoes `CURAIL_ADVICE_ACCESSED_BY` for `location`.
    CURAIL_ADVICE_UNSET_ACCESSED_BY = 6,
}

fn place(location: c_int) -> Result<Location> {
    match location {
        CURAIL_HOST => Ok(Location::Host),
        device => Device::get(ordinal(device)?).map(Location::Device),
    }
}

fn tell(applied: Option<&mut MaybeUninit<bool>>, whether: bool) {
    if let Some(applied) = applied {
        applied.write(whether);
    }
}

/// Attaches a managed buffer in stream order, like `cudaStreamAttachMemAsync`.
///
/// You do not need this call under the automatic policy, where curail attaches the buffer whenever
/// work or a map requires it.
#[unsafe(no_mangle)]
pub extern "C" fn curail_attach(
    stream: *mut curail_stream,
    buffer: *mut curail_buffer,
    to: MaybeUninit<curail_attachment>,
) -> curail_status {
    const ATTACHMENTS: [(curail_attachment, Attachment); 3] = [
        (CURAIL_ATTACH_HOST, Attachment::Host),
        (CURAIL_ATTACH_STREAM, Attachment::Stream),
        (CURAIL_ATTACH_GLOBAL, Attachment::Global),
    ];
    guard("attach", |_| {
        let (stream, buffer) = (STREAMS.get(stream)?, BUFFERS.get(buffer)?);
        stream.attach(&buffer, decode(to, &ATTACHMENTS, "curail_attachment")?)
    })
}

/// Starts to migrate managed memory to `location`, which is a device's ordinal or `CURAIL_HOST`.
/// The prefetch runs after earlier work that writes the range. Launches and maps already prefetch
/// automatically where that helps.
///
/// On a device without concurrent managed access, the call does nothing. `applied`, which may be
/// NULL, receives false in that case and true otherwise.
#[unsafe(no_mangle)]
pub extern "C" fn curail_prefetch(
    stream: *mut curail_stream,
    range: curail_range,
    location: c_int,
    applied: Option<&mut MaybeUninit<bool>>,
) -> curail_status {
    guard("prefetch", |_| {
        let (stream, part) = (STREAMS.get(stream)?, Buffers::default().slice(range)?);
        stream.prefetch(&part, place(location)?).map(|whether| tell(applied, whether))
    })
}

/// Advises the driver about managed memory, like `cudaMemAdvise`. From then on, curail no longer
/// prefetches that buffer automatically. `location` must be a device's ordinal or `CURAIL_HOST`,
/// even if the advice does not use a location.
///
/// On a device without concurrent managed access, the call does nothing. `applied`, which may be
/// NULL, receives false in that case and true otherwise.
#[unsafe(no_mangle)]
pub extern "C" fn curail_advise(
    range: curail_range,
    advice: MaybeUninit<curail_advice>,
    location: c_int,
    applied: Option<&mut MaybeUninit<bool>>,
) -> curail_status {
    guard("advise", |_| {
        let (part, location) = (Buffers::default().slice(range)?, place(location)?);
        let meanings = [
            (CURAIL_ADVICE_READ_MOSTLY, Advice::ReadMostly),
            (CURAIL_ADVICE_UNSET_READ_MOSTLY, Advice::UnsetReadMostly),
            (CURAIL_ADVICE_PREFERRED_LOCATION, Advice::PreferredLocation(location)),
            (CURAIL_ADVICE_UNSET_PREFERRED_LOCATION, Advice::UnsetPreferredLocation),
            (CURAIL_ADVICE_ACCESSED_BY, Advice::AccessedBy(location)),
            (CURAIL_ADVICE_UNSET_ACCESSED_BY, Advice::UnsetAccessedBy(location)),
        ];
        part.advise(decode(advice, &meanings, "curail_advice")?)
            .map(|whether| tell(applied, whether))
    })
}
