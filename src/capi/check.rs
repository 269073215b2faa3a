//! The race check.

use std::ffi::c_char;

use super::arguments::{give_info, text_array};
use super::guard::guard;
use super::status::curail_status;
use crate::check::{self, Race};

/// A data race: two conflicting accesses with nothing to order them. Strings that do not fit are
/// truncated.
#[repr(C)]
pub struct curail_race {
    /// Set this to the struct's `sizeof`.
    pub struct_size: usize,
    /// How often these two calls have raced so far. If there is no race to report, this field and
    /// all of the fields below are zero.
    pub count: u64,
    /// The first byte that both touched.
    pub offset: usize,
    /// The number of bytes that both touched.
    pub size: usize,
    /// The label of the buffer.
    pub buffer: [c_char; 256],
    /// Names both operations, their streams and call sites, and the wait that is missing.
    pub text: [c_char; 4096],
}

/// Turns the race check on, for work queued from now on. The environment variable `CURAIL_CHECK=1`
/// turns it on too, and also prints each new race to standard error.
///
/// The check looks at buffers under the manual policy. It reports conflicting accesses that have
/// nothing to order them, even if they did not overlap in this run. It sees only calls made through
/// curail, so a program can have a race that the check does not report.
#[unsafe(no_mangle)]
pub extern "C" fn curail_check_start() -> curail_status {
    guard("start the race check", |_| {
        check::start();
        Ok(())
    })
}

/// Turns the race check off. `curail_check_take_race` still returns the races found so far.
#[unsafe(no_mangle)]
pub extern "C" fn curail_check_stop() -> curail_status {
    guard("stop the race check", |_| {
        check::stop();
        Ok(())
    })
}

/// Removes the oldest race from the queue of races found, and writes it to `race`. If the queue is
/// empty, `race->count` is zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_check_take_race(race: *mut curail_race) -> curail_status {
    let take = || {
        let race = check::take_race();
        let (race, range) = (race.as_ref(), race.as_ref().map_or(0..0, Race::range));
        Ok(curail_race {
            struct_size: 0,
            count: race.map_or(0, Race::count),
            offset: range.start,
            size: range.len(),
            buffer: text_array(race.map_or("", Race::buffer)),
            text: text_array(&race.map(Race::to_string).unwrap_or_default()),
        })
    };
    // SAFETY: the struct is as large as it says.
    guard("take a race", |_| unsafe { give_info(race, take) })
}
