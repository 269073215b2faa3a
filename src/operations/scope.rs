//! How other libraries' work joins in the ordering.

use curail_order::Holder;

use super::hold::HoldGuard;
use super::out_of_order::ChosenMember;
use super::request::OperationKind;
use crate::base::call::Call;
use crate::base::error::Result;
use crate::driver::current::Current;
use crate::driver::sys::CUstream;
use crate::objects::stream::Stream;
use crate::objects::usage::Use;

/// A scope between its beginning and its end.
pub(crate) struct Scope {
    // The end is queued first, and the caller's context restored after.
    hold: HoldGuard,
    member: Option<ChosenMember>,
    pub(crate) current: Current,
}

impl Scope {
    pub(crate) fn end(self) -> Result<()> {
        let Self { hold, member, current: _current } = self;
        Call::new("end the scope").run(|call| {
            let followed = member.as_ref().map_or(Ok(()), |member| member.follow_raw_work(call));
            hold.close().and(followed)
        })
    }
}

impl Stream {
    /// Orders the work that `enqueue` puts on the raw stream, such as TensorRT's, cuBLAS's or a
    /// runtime-API launch, by the `uses` that it declares. Does not block.
    ///
    /// The context is current inside. Until `enqueue` returns, conflicting calls get
    /// [`Busy`](crate::ErrorKind::Busy), or wait if the buffer has a
    /// [busy timeout](crate::Buffer::set_busy_timeout). In a [capture](crate::Capture) the work is
    /// captured. An [out-of-order](Self::out_of_order) stream may pass each scope another raw stream.
    ///
    /// ```no_run
    /// # use curail::{Buffer, Stream, Use};
    /// # fn infer(_: curail::sys::CUstream, _: u64, _: u64) {}
    /// # fn example(stream: &Stream, image: &Buffer, scores: &Buffer<f32>) -> curail::Result<()> {
    /// // SAFETY: the inference touches these two buffers only.
    /// unsafe {
    ///     stream.scope(&[Use::read(image), Use::write(scores)], |raw| {
    ///         infer(raw, image.as_raw(), scores.as_raw())
    ///     })
    /// }
    /// # }
    /// ```
    ///
    /// # Safety
    /// The work must touch curail's buffers only as declared, and be queued on this stream or
    /// joined back to it before `enqueue` returns. A capture that it begins, it must also end.
    #[track_caller]
    pub unsafe fn scope<R>(
        &self,
        uses: &[Use<'_>],
        enqueue: impl FnOnce(CUstream) -> R,
    ) -> Result<R> {
        let scope = self.begin_scope(uses)?;
        let result = enqueue(self.as_raw());
        scope.end().map(|()| result)
    }

    #[track_caller]
    pub(crate) fn begin_scope(&self, uses: &[Use<'_>]) -> Result<Scope> {
        self.call(Call::new("run a scope"), |call| {
            uses.iter().for_each(|declared| declared.allocation.busy.give_way());
            let current = Current::new(self.core())?;
            let request = call.to(OperationKind::Order).using(uses);
            let member = self.choose(&request)?.map(ChosenMember::for_scope);
            let (hold, _) = member.as_deref().unwrap_or(self).open_hold(request, Holder::Scope)?;
            Ok(Scope { hold, member, current })
        })
    }
}
