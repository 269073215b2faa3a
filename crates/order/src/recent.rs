//! The claims that one stream has made while it had a resource to itself.
//!
//! Most of them finish before another stream or the host comes to the resource. Keeping them in a
//! plain list until then saves finding each a place in the [`History`].

use std::collections::VecDeque;

use crate::clock::OpId;
use crate::history::{History, Record};
use crate::operation::{Claim, ToClaim};

#[derive(Default)]
pub(crate) struct RecentClaims {
    /// Oldest first.
    older: VecDeque<(OpId, Claim)>,
    /// The last two, newest first. A loop tends to write and read the same range again and again,
    /// and then only the sequence numbers here change.
    newest: [Option<(OpId, Claim)>; 2],
}

impl RecentClaims {
    /// Adds claims that are known to need no wait.
    #[inline(always)]
    pub(crate) fn add(
        &mut self,
        claims: &[impl ToClaim],
        op: OpId,
        is_over: impl Fn(OpId) -> bool,
    ) {
        if let [only] = claims {
            let [last, before] = &mut self.newest;
            if renew(last, op, only) {
                return;
            }
            if renew(before, op, only) {
                return std::mem::swap(last, before);
            }
        }
        self.append(claims, op, is_over);
    }

    #[inline(never)]
    fn append(&mut self, claims: &[impl ToClaim], op: OpId, is_over: impl Fn(OpId) -> bool) {
        let over = self.older.iter().take_while(|&&(old, _)| is_over(old)).count();
        self.older.drain(..over);
        let (most, last_two) = claims.split_at(claims.len().saturating_sub(2));
        let displaced = self.newest[2 - last_two.len()..].iter_mut().rev().filter_map(Option::take);
        self.older.extend(displaced.filter(|&(old, _)| old == op || !is_over(old)));
        self.older.extend(most.iter().map(|claim| (op, claim.claim())));
        for claim in last_two {
            self.newest.swap(0, 1);
            self.newest[0] = Some((op, claim.claim()));
        }
    }

    /// Empties the list into `history`, which is then complete.
    pub(crate) fn move_to(&mut self, history: &mut History<()>, is_over: impl Fn(OpId) -> bool) {
        if self.newest[0].is_some() {
            let newest = self.newest.iter_mut().rev().filter_map(Option::take);
            for (op, claim) in self.older.drain(..).chain(newest).filter(|&(op, _)| !is_over(op)) {
                history.record(&claim, &Record { op, note: () }, |_| false, |_| {});
            }
        }
        history.tidy(is_over);
    }

    pub(crate) fn len(&self) -> usize {
        self.older.len()
    }
}

/// Gives an entry to `op`, if it is the same claim on the same stream. Whatever conflicts with the
/// earlier claim does so with the later one too.
#[inline(always)]
fn renew(entry: &mut Option<(OpId, Claim)>, op: OpId, claim: &impl ToClaim) -> bool {
    match entry {
        Some((was, same)) if was.stream == op.stream && claim.is_like(same) => {
            was.seq = op.seq;
            true
        }
        _ => false,
    }
}
