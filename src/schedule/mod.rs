//! The tracker bound to real streams, and all that waits in the background for work to finish.

pub(crate) mod backend;
pub(crate) mod deferred;
pub(crate) mod external_waits;
pub(crate) mod loans;
pub(crate) mod monitor;
pub(crate) mod outstanding;
pub(crate) mod poll;
pub(crate) mod run_ahead;
pub(crate) mod stall;
pub(crate) mod waitlist;
