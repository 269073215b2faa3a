//! Finds the wait that the program meant to prevent a race, if there is one.

use std::sync::Arc;

use curail_analysis::StreamKind;
use curail_protocol::WrongWait;

use super::step::Origin;
use super::streams::Stream;
use crate::site::Site;

/// A wait for a stream, or for an event that was recorded on it.
#[derive(Clone)]
pub struct Wait {
    pub stream: Arc<Stream>,
    /// Where the event was recorded, or else where the stream was waited for.
    pub site: Arc<Site>,
    pub is_for_event: bool,
    /// The number of the last operation of the process when that was done, and when the wait was.
    pub covers: u64,
    pub made: u64,
    /// The number of the last real work that it covers, and whether that had been waited for already.
    pub last_work: u64,
    pub is_pointless: bool,
    /// The thread that has recorded the event, or waited for the stream.
    pub thread: u64,
}

/// What is wrong with the latest of `waits`, if it was made after `missed` and seems meant for it.
///
/// Only a call by the thread that has queued the work is sure to come after it in every run. Changing
/// another thread's call would not fix the race.
pub fn wrong_wait(waits: &[Option<Wait>], missed: &Origin) -> Option<WrongWait> {
    let (thread, missed) = (missed.thread, missed.op);
    let wait = waits
        .iter()
        .flatten()
        .filter(|wait| wait.made >= missed.seq && wait.thread == thread)
        .max_by_key(|wait| wait.made)?;
    // A wait that covers other work may be right, and then it is a second one that is missing.
    let is_on_legacy = wait.stream.kind == StreamKind::Legacy && wait.last_work < missed.seq;
    let is_misplaced = wait.covers >= missed.seq && (wait.is_pointless || is_on_legacy);
    match (wait.stream.id == missed.stream, wait.is_for_event) {
        (true, true) => Some(WrongWait::EventTooEarly { recorded: wait.site.sent() }),
        (false, true) if is_misplaced => Some(WrongWait::EventOnOtherStream {
            recorded: wait.site.sent(),
            on: wait.stream.name(),
        }),
        (false, false) if is_misplaced => {
            Some(WrongWait::OtherStream { waited: wait.site.sent(), on: wait.stream.name() })
        }
        _ => None,
    }
}
