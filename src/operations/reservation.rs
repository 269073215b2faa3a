//! A place in the order for a transfer that another thread will queue.

use curail_order::{AttachMode, HoldId, Holding, ToClaim};

use super::request::OperationKind;
use super::submit::cannot_be_captured;
use crate::base::call::Call;
use crate::base::error::Result;
use crate::base::os;
use crate::objects::give_back::{CountedUpload, PendingUploads};
use crate::objects::stream::Stream;
use crate::objects::usage::{OwnedUse, Use};
use crate::schedule::backend::TRACKER;

/// Keeps conflicting work waiting until it is dropped. Unlike a [`HoldGuard`](super::hold::HoldGuard), it
/// puts nothing on the stream, so taking one never blocks on a full queue.
pub(crate) struct Reservation {
    pub(crate) stream: Stream,
    pub(crate) reserved: OwnedUse,
    hold: HoldId,
    // This is dropped last, when the reservation no longer keeps the buffer alive.
    _counted: Option<CountedUpload>,
}

impl Stream {
    /// Fails with the reason `uncapturable` if the stream is being captured.
    pub(crate) fn reserve(
        &self,
        call: Call,
        wanted: Use,
        uncapturable: &str,
    ) -> Result<Reservation> {
        let gpu = self.core().enter()?;
        wanted.check_writable()?;
        wanted.check_alive(self.core())?;
        let uses = [wanted];
        let request = call.to(OperationKind::Order).using(&uses);
        let mut waiting = None;
        loop {
            let mut state = self.state.submit.lock();
            if state.capture.is_some() || self.state.is_exposed() && self.is_capturing(&gpu)? {
                return Err(cannot_be_captured(uncapturable));
            }
            let answer = TRACKER.lock().reserve(&wanted.claim());
            match answer {
                Ok(hold) => {
                    state.open_holds += 1;
                    let _counted = wanted.allocation.pending_uploads().map(PendingUploads::add);
                    let (stream, reserved) = (self.clone(), wanted.owned());
                    return Ok(Reservation { stream, reserved, hold, _counted });
                }
                Err(refusal) => {
                    drop(state);
                    self.overcome(refusal, &request, AttachMode::Suitable, &mut waiting)?;
                }
            }
        }
    }
}

impl Reservation {
    /// What lets an operation on the reserved bytes through.
    pub(crate) fn holding(&self) -> Holding {
        Holding::Within(self.hold)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if !os::threads_are_gone() {
            TRACKER.lock().release_hold(self.hold, &[self.reserved.borrowed()]);
            self.stream.state.submit.lock().open_holds -= 1;
        }
    }
}
