//! Seeing, behind a closed gate, what waits and what does not.

use std::time::Duration;

use curail::{Buffer, Context, ErrorKind, Policy, Stream, sys};

use super::assert_fails;

/// Far longer than unhindered work takes, and shorter than a gate stays closed.
pub const SOON: Duration = Duration::from_secs(5);
/// Long enough for unhindered work to show that it is.
pub const A_WHILE: Duration = Duration::from_millis(30);

#[track_caller]
pub fn assert_held_up(stream: &Stream) {
    assert_fails(stream.synchronize(A_WHILE), ErrorKind::Timeout, &[]);
}

/// Asserts that `stream` gets through its work while `gated` does not.
#[track_caller]
pub fn assert_overtakes(stream: &Stream, gated: &Stream) {
    stream.synchronize(SOON).unwrap();
    assert!(!gated.query().unwrap(), "the gate did not hold");
}

pub fn manual<T: curail::Pod>(buffer: Buffer<T>) -> Buffer<T> {
    // SAFETY: tests race on purpose, but look at no bytes through a map while they do.
    unsafe { buffer.set_policy(Policy::Manual) }.unwrap();
    buffer
}

/// Lends `body` a stream that curail did not make, and then destroys it, busy or not.
pub fn with_foreign_stream<R>(context: &Context, body: impl FnOnce(&Stream) -> R) -> R {
    let (driver, mut raw) = (sys::driver().unwrap(), std::ptr::null_mut());
    // SAFETY: the pointer is to a live local.
    let create =
        || unsafe { driver.cuStreamCreateWithPriority(&mut raw, sys::CU_STREAM_NON_BLOCKING, 0) };
    assert_eq!(context.with_current(create).unwrap(), sys::CUDA_SUCCESS);
    // SAFETY: the stream outlives its handle.
    let result = body(&unsafe { Stream::borrow(context, raw) }.unwrap());
    // SAFETY: the stream is ours, and the handle is gone.
    let destroy = || unsafe { driver.cuStreamDestroy_v2(raw) };
    assert_eq!(context.with_current(destroy).unwrap(), sys::CUDA_SUCCESS);
    result
}
