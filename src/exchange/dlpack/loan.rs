//! How an exported tensor's bytes come back when the consumer deletes it.

use std::sync::atomic::Ordering::Relaxed;

use curail_order::ToClaim;

use crate::base::call::Call;
use crate::base::error::Result;
use crate::base::{os, thread};
use crate::objects::context::Context;
use crate::objects::stream::Stream;
use crate::objects::usage::OwnedUse;
use crate::operations::request::Request;
use crate::schedule::loans;

/// Bytes that a consumer may be using.
pub(super) struct TensorLoan {
    pub(super) bytes: OwnedUse,
    /// The consumer's stream, if it is known to have all of that work.
    pub(super) only_stream: Option<Stream>,
    /// The consumer's context.
    pub(super) context: Context,
}

impl TensorLoan {
    pub(super) fn end(self) {
        // At exit, the consumer's own destructors may have destroyed its stream already.
        let only_stream = self.only_stream.as_ref().filter(|_| !os::is_exiting());
        if only_stream.is_none_or(|stream| self.follow(stream).is_err()) {
            let bytes = self.bytes.borrowed();
            bytes.allocation.may_have_loans.store(true, Relaxed);
            loans::add(self.context.core(), bytes.claim());
        }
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
