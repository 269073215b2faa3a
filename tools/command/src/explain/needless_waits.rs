//! Finds the waits between streams that are unnecessary: all of them could go, and every operation would
//! still come after those whose bytes it conflicts with.
//!
//! Wherever the trace cannot tell, a wait counts as needed.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::model::Trace;

/// The operation that waits, and the one that it waits for.
pub type Wait = (usize, usize);

/// The CPU may depend on a transfer, and any later work may depend on an operation whose memory is not all
/// known. Such operations are *open-ended*. This has the last one of each stream that something comes after.
type OpenEnded = BTreeMap<usize, usize>;
/// With open-ended work on more streams than this, following it would take too long.
const MOST_STREAMS: usize = 64;

/// What orders one stream after another.
#[derive(Default)]
struct StreamPair {
    /// Each is for later work than the one before.
    waits: Vec<Wait>,
    /// The other stream's operations before this index come first, by waits that are known to be needed.
    ordered_until: usize,
}

pub fn needless_waits(trace: &Trace) -> HashSet<Wait> {
    let (operations, mut needless) = (&trace.operations, HashSet::new());
    if trace.is_partial || operations.iter().any(|operation| operation.needs.is_none()) {
        return needless;
    }
    let mut pairs = HashMap::<(usize, usize), StreamPair>::new();
    // For each stream, the operations at which it came to follow more open-ended work.
    let mut followed = vec![Vec::<(usize, OpenEnded)>::new(); trace.streams.len()];
    let mut candidates = Vec::<Wait>::new();
    for (index, operation) in operations.iter().enumerate() {
        let before =
            followed[operation.stream].last().map(|(_, it)| it.clone()).unwrap_or_default();
        let mut follows = before.clone();
        for wait in operation.waits.iter().filter(|wait| wait.operation < index) {
            let (other, this) = (operations[wait.operation].stream, (index, wait.operation));
            let earlier = &mut pairs.entry((operation.stream, other)).or_default().waits;
            let covered = earlier.last().map_or(0, |&(_, awaited)| awaited + 1);
            let known = followed[other].partition_point(|&(since, _)| since <= wait.operation);
            let theirs = followed[other][..known].last().into_iter().flat_map(|(_, it)| it);
            let news =
                Vec::from_iter(theirs.filter(|&(stream, last)| follows.get(stream) < Some(last)));
            if !news.is_empty() {
                follows.extend(news);
            } else if wait.conflict.is_none() {
                needless.insert(this);
                candidates.push(this);
            }
            earlier.extend((wait.operation >= covered).then_some(this));
        }
        if operation.may_need_more {
            candidates.drain(..).for_each(|wait| _ = needless.remove(&wait));
        }
        for &needed in operation.needs.iter().flatten() {
            let other = operations[needed].stream;
            let StreamPair { waits, ordered_until } =
                pairs.entry((operation.stream, other)).or_default();
            if other == operation.stream || needed < *ordered_until {
                continue;
            }
            *ordered_until = needed + 1;
            match waits.get(waits.partition_point(|&(_, awaited)| awaited < needed)) {
                Some(first) => _ = needless.remove(first),
                // The order comes by way of other streams or the CPU, and any wait since then may be a link.
                None => {
                    let since = candidates.partition_point(|&(waiter, _)| waiter <= needed);
                    candidates.drain(since..).for_each(|wait| _ = needless.remove(&wait));
                }
            }
        }
        if operation.may_need_more || operation.is_transfer() {
            follows.insert(operation.stream, index);
        }
        if follows.len() > MOST_STREAMS {
            return HashSet::new();
        } else if follows != before {
            followed[operation.stream].push((index, follows));
        }
    }
    needless
}
