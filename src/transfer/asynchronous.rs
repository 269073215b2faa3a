//! Uploads and downloads that do not block their caller.
//!
//! A stream must never wait for a host thread, and the caller must not wait for the stream. So the
//! bytes rest in a temporary buffer on the device: the user's stream makes one copy to or from that, and
//! a background thread moves it over the link on a stream that has nothing else to do.

use bytemuck::Pod;
use curail_order::Holder;
use futures_channel::oneshot;
use smallvec::smallvec;

use super::background::Background;
use super::engine::PAGEABLE;
use crate::base::call::Call;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::os;
use crate::driver::memory_kind::MemoryKind;
use crate::memory::place::Extent;
use crate::memory::staging::Direction;
use crate::objects::buffer::Buffer;
use crate::objects::stream::Stream;
use crate::objects::usage::Use;
use crate::operations::enqueue_copy::enqueue_copy;
use crate::operations::rect::CopyShape;
use crate::operations::submit::OperationKind;
use crate::schedule::backend::Fence;
use crate::schedule::monitor;

/// Gives the start and the size of the pageable memory that an `H` stands for.
pub(crate) type Locate<H> = fn(&mut H) -> (*mut u8, usize);

impl Stream {
    /// Starts to upload `source`, and never waits for GPU work. The future gives `source` back when an
    /// [`upload`](Self::upload) would have returned: it has been read, and all of the copy is queued.
    ///
    /// The upload has its place in the order from this call. Until the future is ready, a call that
    /// conflicts with it waits for the bytes to cross the link, and a wait for the stream does not cover
    /// it. Its last step is queued behind whatever the stream has been given by then. It takes as much
    /// device memory again while it is under way.
    ///
    /// The future works on any executor. Dropping it cancels nothing: the upload goes on, and a failure
    /// goes to [`Context::take_error`](crate::Context::take_error).
    ///
    /// ```no_run
    /// # async fn example(stream: &curail::Stream, buffer: &curail::Buffer<f32>, request: Vec<f32>) -> curail::Result<()> {
    /// let memory = stream.upload_async(buffer, request).await?;
    /// let reply = stream.download_async(memory, buffer).await?;
    /// # Ok(()) }
    /// ```
    #[track_caller]
    pub fn upload_async<T: Pod, H: AsRef<[T]> + Send + 'static>(
        &self,
        target: &Buffer<T>,
        source: H,
    ) -> impl Future<Output = Result<H>> + Send + use<T, H> {
        let locate: Locate<H> = |source| {
            let elements = (*source).as_ref();
            (elements.as_ptr().cast_mut().cast(), size_of_val(elements))
        };
        self.awaitable(Call::new("upload"), |call, done| {
            // SAFETY: the slice can be read, and an upload does no more.
            unsafe { self.begin_upload(call, Use::write(target), source, locate, done) }
        })
    }

    /// Starts to download into `target`, and never waits for GPU work. The future gives `target` back
    /// once the bytes have landed.
    ///
    /// The download stands in the order exactly as a [`copy`](Self::copy) made now would, so later work
    /// may overwrite `source` at once. Otherwise as [`upload_async`](Self::upload_async).
    #[track_caller]
    pub fn download_async<T: Pod, H: AsMut<[T]> + Send + 'static>(
        &self,
        target: H,
        source: &Buffer<T>,
    ) -> impl Future<Output = Result<H>> + Send + use<T, H> {
        let locate: Locate<H> = |target| {
            let elements = target.as_mut();
            (elements.as_mut_ptr().cast(), size_of_val(elements))
        };
        self.awaitable(Call::new("download"), |call, done| {
            // SAFETY: the slice can be written, and any bytes make a `T`.
            unsafe { self.begin_download(call, target, locate, Use::read(source), done) }
        })
    }

    fn awaitable<H: Send + 'static>(
        &self,
        call: Call,
        begin: impl FnOnce(Call, Box<dyn FnOnce(Result<H>) + Send>) -> Result<()>,
    ) -> std::pin::Pin<Box<dyn Future<Output = Result<H>> + Send>> {
        let ((sender, outcome), core) = (oneshot::channel(), self.core().clone());
        let done = move |outcome| {
            if let Err(Err(unheard)) = sender.send(outcome) {
                core.report(unheard);
            }
        };
        let begun = self.call(call, |call| begin(call, Box::new(done)));
        Box::pin(async move {
            begun.and_then(|()| os::refuse_after_fork())?;
            let panicked =
                |_| Error::invalid("the memory's own code has panicked").during(call.name);
            outcome.await.map_err(panicked)?
        })
    }

    /// Calls `done` on another thread, unless this fails.
    ///
    /// # Safety
    /// The memory that `locate` gives must be readable until `source` is next moved or used.
    pub(crate) unsafe fn begin_upload<H: Send + 'static>(
        &self,
        call: Call,
        target: Use,
        mut source: H,
        locate: Locate<H>,
        done: impl FnOnce(Result<H>) + Send + 'static,
    ) -> Result<()> {
        if self.state.is_per_thread() {
            let detail = "another thread could not finish the upload on this thread's own stream; \
                          use a stream that all threads share";
            return Err(Error::new(ErrorKind::WrongThread, detail));
        }
        CopyShape::whole(target.size, locate(&mut source).1)?;
        let (temporary, background) =
            (self.temporary_for(call, target)?, Background::for_direction(Direction::Up)?);
        let request = call.to(OperationKind::Order).uncapturable(PAGEABLE);
        let (hold, _) = self.open_hold(request.using(&[target]), Holder::Transfer)?;
        let (stream, target) = (self.clone(), target.owned());
        background.run(move || {
            let uploaded = stream.call(call, |call| {
                let rested = Use::read(&temporary);
                // SAFETY: the caller's promise.
                unsafe { cross_the_link(call, Direction::Up, &temporary, locate(&mut source)) }?;
                // SAFETY: the hold keeps the target alive, and stands for its use.
                unsafe { stream.copy_line(call, target.borrowed(), rested, &[rested]) }?;
                hold.close()
            });
            drop((stream, target, temporary));
            done(uploaded.map(|_| source));
        });
        Ok(())
    }

    /// Calls `done` on another thread, unless this fails.
    ///
    /// # Safety
    /// The memory that `locate` gives must be the download's alone to write, until `target` is next
    /// moved or used.
    pub(crate) unsafe fn begin_download<H: Send + 'static>(
        &self,
        call: Call,
        mut target: H,
        locate: Locate<H>,
        source: Use,
        done: impl FnOnce(Result<H>) + Send + 'static,
    ) -> Result<()> {
        CopyShape::whole(locate(&mut target).1, source.size)?;
        let (temporary, background) =
            (self.temporary_for(call, source)?, Background::for_direction(Direction::Down)?);
        monitor::start()?;
        let (resting, label) = (Use::write(&temporary), self.backend().label.clone());
        // SAFETY: both ends are declared.
        let copied = unsafe { self.copy_line(call, resting, source, &[source, resting]) }?;
        monitor::after(smallvec![copied], move |copied| {
            background.run(move || {
                let landed = call.on(&label, |call| {
                    copied?;
                    // SAFETY: the caller's promise.
                    unsafe {
                        cross_the_link(call, Direction::Down, &temporary, locate(&mut target))
                    }
                });
                drop(temporary);
                done(landed.map(|()| target));
            });
        });
        Ok(())
    }

    fn temporary_for(&self, call: Call, buffer: Use) -> Result<Buffer> {
        buffer.check_memory(self.core())?;
        buffer.endpoint().spaced([buffer.size, 0]).check_texels(Extent::line(buffer.size))?;
        let temporary =
            Buffer::allocate(call, self.context(), MemoryKind::Device.into(), buffer.size)?;
        temporary.set_label("an asynchronous transfer's temporary");
        Ok(temporary)
    }

    /// # Safety
    /// Both ends must have the same size, and live until the copy is done.
    unsafe fn copy_line(
        &self,
        call: Call,
        target: Use,
        source: Use,
        uses: &[Use],
    ) -> Result<Fence> {
        let [to, from] = [target, source].map(|end| end.endpoint().spaced([end.size, 0]));
        let request = call.to(OperationKind::copy(self.core(), to, from, target.size));
        // SAFETY: the caller's promise.
        self.submit_for_fence(request.using(uses).uncapturable(PAGEABLE), |on| unsafe {
            enqueue_copy(self.context(), on, to, from, Extent::line(target.size))
        })
    }
}

/// # Safety
/// As for [`Stream::transfer`], with `size` bytes at `host`.
unsafe fn cross_the_link(
    call: Call,
    direction: Direction,
    temporary: &Buffer,
    (host, size): (*mut u8, usize),
) -> Result<()> {
    let (idle, shape) =
        (Stream::new(temporary.context())?, CopyShape::whole(temporary.size, size)?);
    let on_gpu =
        if direction == Direction::Up { Use::write(temporary) } else { Use::read(temporary) };
    // SAFETY: the caller's promise.
    unsafe { idle.transfer(call, direction, on_gpu, host, shape) }
}
