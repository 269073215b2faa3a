//! Tells the compiler which way a branch goes.
//!
//! It takes each early return for a toss of a coin, so after a dozen of them it takes the usual path
//! for a cold one, and stops inlining there.

#[cold]
#[inline(never)]
fn rare() {}

#[inline(always)]
pub(crate) fn likely(condition: bool) -> bool {
    usually(condition).is_some()
}

/// Goes on with `?` if `condition` holds, as it nearly always does.
#[inline(always)]
pub(crate) fn usually(condition: bool) -> Option<()> {
    usually_some(condition.then_some(()))
}

#[inline(always)]
pub(crate) fn usually_some<T>(option: Option<T>) -> Option<T> {
    if option.is_none() {
        rare();
    }
    option
}
