//! The means to see what the CPU does to memory that the GPU is using.
//!
//! They only raise the alarm. Whether an access is a race is for the model to say.

pub mod budget;
pub mod guard;
pub mod protection;
pub mod watchpoint;

use std::ops::Range;

pub fn overlap(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start < other.end && other.start < one.end
}
