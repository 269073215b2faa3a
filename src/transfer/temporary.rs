//! The device memory in which an asynchronous transfer's bytes rest.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::base::call::Call;
use crate::base::error::{ErrorKind, Result};
use crate::base::thread;
use crate::base::wait::poll_until;
use crate::driver::memory_kind::MemoryKind;
use crate::memory::staging::Direction;
use crate::objects::buffer::Buffer;
use crate::objects::context::Context;
use crate::objects::usage::Use;
use crate::operations::rect::CopyShape;

/// How many temporaries have been made, and how many of those have been released.
static MADE: AtomicU64 = AtomicU64::new(0);
static RELEASED: AtomicU64 = AtomicU64::new(0);

pub(super) struct Temporary {
    pub(super) buffer: Buffer,
    // The buffer is dropped first, so whoever sees the count finds the memory in its pool.
    _counted: CountedRelease,
}

struct CountedRelease;

impl Drop for CountedRelease {
    fn drop(&mut self) {
        RELEASED.fetch_add(1, SeqCst);
    }
}

impl Temporary {
    /// If memory has run out, this waits for the temporaries of other transfers to be released.
    pub(super) fn new(call: Call, context: &Context, size: usize) -> Result<Self> {
        loop {
            let released = RELEASED.load(SeqCst);
            match Buffer::allocate(call, context, MemoryKind::Device.into(), size) {
                Ok(buffer) => {
                    MADE.fetch_add(1, SeqCst);
                    buffer.set_label("an asynchronous transfer's temporary");
                    return Ok(Self { buffer, _counted: CountedRelease });
                }
                Err(error)
                    if error.kind() == ErrorKind::OutOfMemory
                        && MADE.load(SeqCst) > released
                        && thread::can_wait_for_monitor() =>
                {
                    poll_until(|| {
                        RELEASED.load(SeqCst) > released || !thread::can_wait_for_monitor()
                    });
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Moves all of its bytes from or to `host`, on a stream that never waits for a kernel.
    ///
    /// # Safety
    /// As for [`Stream::transfer`](crate::Stream::transfer), with as many bytes at `host`.
    pub(super) unsafe fn cross_the_link(
        &self,
        call: Call,
        direction: Direction,
        host: *mut u8,
    ) -> Result<()> {
        let buffer = &self.buffer;
        // A stream from the pool would be a new one whenever the last copy is still running. The driver has
        // only eight hardware queues, so one of many streams would soon be stuck behind the user's kernel.
        let link = buffer.context().link_stream(direction)?;
        let on_gpu =
            if direction == Direction::Up { Use::write(buffer) } else { Use::read(buffer) };
        let shape = CopyShape::whole(buffer.size, buffer.size)?;
        // SAFETY: the caller's promise.
        unsafe { link.transfer(call, direction, on_gpu, host, shape) }
    }
}
