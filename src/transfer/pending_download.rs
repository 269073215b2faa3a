//! Downloads that a plain loop starts now, and waits for later.

use std::sync::Arc;

use bytemuck::Pod;
use futures_channel::oneshot;

use super::asynchronous::{Locate, locate_mut, panicked};
use crate::base::call::Call;
use crate::base::error::Result;
use crate::base::os;
use crate::base::sync::Mutex;
use crate::base::wait::Wait;
use crate::diagnostics::trace::timing::{self, HostActivity};
use crate::driver::context::ContextCore;
use crate::objects::buffer::Buffer;
use crate::objects::stream::Stream;
use crate::objects::usage::Use;

/// A download from [`Stream::download_later`], which owns its target until the bytes have landed.
///
/// Dropping it cancels nothing and never blocks. If the download fails and nobody waits for it, the
/// failure goes to [`Context::take_error`](crate::Context::take_error).
#[must_use = "the downloaded elements come from `wait`"]
pub struct PendingDownload<H> {
    core: Arc<ContextCore>,
    outcome: Mutex<Outcome<H>>,
}

struct Outcome<H> {
    arriving: oneshot::Receiver<Result<H>>,
    arrived: Option<Result<H>>,
}

impl Stream {
    /// Starts to download `source` into `target`, and lets the calling thread go on to its next frame.
    ///
    /// The download sees `source` as a [`copy`](Self::copy) made now would, so later work may overwrite or
    /// drop `source` at once. To allow that, the bytes rest in temporary device memory of the same size.
    ///
    /// It blocks only if the thread is far ahead of the GPU. That is when this stream's unfinished downloads
    /// add up to four times the largest of them, and to at least 16 MiB. It then waits until one has
    /// landed, or for 2 seconds.
    ///
    /// ```no_run
    /// # use curail::{Buffer, Stream};
    /// # fn example(stream: &Stream, frames: &[Vec<u8>]) -> curail::Result<()> {
    /// let mut results = Vec::new();
    /// for frame in frames {
    ///     let image = Buffer::new(stream.context(), curail::MemoryKind::Device, frame.len())?;
    ///     stream.upload(&image, frame)?;
    ///     results.push(stream.download_later(vec![0; frame.len()], &image)?);
    /// }
    /// for result in results {
    ///     let pixels: Vec<u8> = result.wait()?;
    /// }
    /// # Ok(()) }
    /// ```
    #[track_caller]
    pub fn download_later<T: Pod, H: AsMut<[T]> + Send + 'static>(
        &self,
        target: H,
        source: &Buffer<T>,
    ) -> Result<PendingDownload<H>> {
        // SAFETY: the slice can be written, and any bytes make a `T`.
        self.call(Call::new("download"), |call| unsafe {
            self.begin_pending_download(call, target, locate_mut, Use::read(source))
        })
    }

    /// # Safety
    /// As for [`begin_download`](Self::begin_download).
    pub(crate) unsafe fn begin_pending_download<H: Send + 'static>(
        &self,
        call: Call,
        target: H,
        locate: Locate<H>,
        source: Use,
    ) -> Result<PendingDownload<H>> {
        let (counted, (send, arriving)) =
            (self.state.downloads.add(source.size), self.outcome_channel());
        // Whoever has waited for the stream must find the outcome there.
        let done = move |outcome| {
            send(outcome);
            drop(counted);
        };
        // SAFETY: the caller's promise.
        unsafe { self.begin_download(call, target, locate, source, done) }?;
        let outcome = Mutex::new(Outcome { arriving, arrived: None });
        Ok(PendingDownload { core: self.core().clone(), outcome })
    }
}

impl<H> PendingDownload<H> {
    /// Blocks until the bytes have landed, and gives the target back.
    #[track_caller]
    pub fn wait(mut self) -> Result<H> {
        self.synchronize(Wait::FOREVER)?;
        self.outcome
            .get_mut()
            .arrived
            .take()
            .expect("a wait succeeds only once the outcome is there")
    }

    /// Blocks until the bytes have landed, for as long as `wait` allows. With [`Wait::TRY`] it only asks.
    #[track_caller]
    pub fn synchronize(&self, wait: impl Into<Wait>) -> Result<()> {
        Call::new("wait for the download").run(|call| {
            let _span = timing::host_span(HostActivity::Wait, call);
            wait.into().start().until(|| match self.outcome.lock().poll() {
                Some(outcome) => outcome.as_ref().map(|_| true).map_err(Clone::clone),
                None => os::refuse_waiting_at_exit().map(|()| false),
            })
        })
    }
}

impl<H> Outcome<H> {
    fn poll(&mut self) -> &Option<Result<H>> {
        if self.arrived.is_none() {
            self.arrived =
                self.arriving.try_recv().unwrap_or_else(|_| Some(Err(panicked("download"))));
        }
        &self.arrived
    }
}

impl<H> Drop for PendingDownload<H> {
    fn drop(&mut self) {
        let arriving = &mut self.outcome.get_mut().arriving;
        arriving.close();
        if let Ok(Some(Err(unheard))) = arriving.try_recv()
            && !os::is_forked()
        {
            self.core.report(unheard);
        }
    }
}

impl<H> std::fmt::Debug for PendingDownload<H> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PendingDownload").finish_non_exhaustive()
    }
}
