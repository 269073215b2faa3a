//! How an exported tensor's bytes come back when the consumer deletes it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use curail_order::ToClaim;

use crate::base::call::Call;
use crate::base::error::Result;
use crate::base::thread;
use crate::objects::allocation::Allocation;
use crate::objects::stream::Stream;
use crate::objects::usage::OwnedUse;
use crate::operations::request::Request;
use crate::operations::reservation::Reservation;
use crate::schedule::deferred;
use crate::schedule::loans::Loan;

/// Bytes that a consumer may be using.
pub(super) struct TensorLoan {
    pub(super) bytes: OwnedUse,
    /// The consumer's stream, if it is known to have all of that work.
    pub(super) only_stream: Option<Stream>,
    /// The handover stream of the consumer's context.
    pub(super) handover: Stream,
}

/// Keeps conflicting work from the bytes of a deleted tensor.
struct DeletedTensor(Reservation);

/// Waits for the work on an allocation's deleted tensors, if they must not keep the allocation past the drop of
/// the program's last handle to it. A callback cannot wait, and leaves that to the handle's destruction.
pub(crate) fn end_if_urgent(allocation: &Allocation) {
    let is_urgent =
        || [allocation, allocation.owner()].into_iter().any(Allocation::is_given_back_in_drop);
    if allocation.loans.load(Relaxed) > 0 && is_urgent() && thread::can_wait_for_monitor() {
        // The consumer may be in any context that can reach the memory.
        deferred::run_now(|_| true);
    }
}

impl TensorLoan {
    pub(super) fn end(self) {
        if self.only_stream.as_ref().is_some_and(|stream| self.follow(stream).is_ok()) {
            return;
        }
        let (bytes, core) = (self.bytes.borrowed(), self.handover.core());
        let deleted = DeletedTensor(self.handover.reserve_at_once(bytes));
        bytes.allocation.loans.fetch_add(1, Relaxed);
        deferred::after_all_work(core, deleted);
        end_if_urgent(bytes.allocation);
    }

    /// Makes later work on the bytes wait for the stream's work so far. That fails during a capture of the
    /// stream, in a host function, and while a map, a scope or a transfer has the bytes.
    fn follow(&self, stream: &Stream) -> Result<()> {
        thread::refuse_in_host_function()?;
        let uses = [self.bytes.borrowed()];
        let request = Call::new("take back a tensor").to_hand_over(&uses);
        stream.submit(Request { waits_for_holds: false, ..request }, |_| Ok(()))
    }
}

impl Loan for DeletedTensor {
    fn size(&self) -> usize {
        self.0.reserved.borrowed().claim().range.len()
    }

    /// The lender of a destroyed buffer may be waiting for it too, as a decoder does for its few surfaces.
    fn is_wanted(&self) -> bool {
        let allocation = self.0.reserved.borrowed().allocation;
        let is_destroyed = Arc::strong_count(allocation) == allocation.loans.load(Relaxed);
        self.0.is_contended() || is_destroyed && allocation.is_borrowed()
    }
}

impl Drop for DeletedTensor {
    fn drop(&mut self) {
        self.0.reserved.borrowed().allocation.loans.fetch_sub(1, Relaxed);
    }
}
