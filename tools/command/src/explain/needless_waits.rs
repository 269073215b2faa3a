//! Finds the waits between streams that guard nothing: all of them could go, and every operation would
//! still come after those whose bytes it conflicts with.
//!
//! Wherever the trace cannot tell, a wait counts as needed.

use std::collections::{HashMap, HashSet};

use super::model::{CallKind, Trace};

/// The operation that waits, and the one that it waits for.
pub type Wait = (usize, usize);

/// One stream's waits for another, each for later work than the one before.
type WaitsByStreams = HashMap<(usize, usize), Vec<Wait>>;

pub fn needless_waits(trace: &Trace) -> HashSet<Wait> {
    let (operations, mut needless) = (&trace.operations, HashSet::new());
    if operations.iter().any(|operation| operation.needs.is_none()) {
        return needless;
    }
    let host_waits = trace.calls.iter().filter(|call| call.kind == CallKind::Wait);
    let mut host_waits = Vec::from_iter(host_waits.map(|call| call.end));
    host_waits.sort_by(f64::total_cmp);
    let has_host_waited = |earlier: usize, later: usize| {
        let next = host_waits.partition_point(|&end| end < operations[earlier].end);
        host_waits.get(next).is_some_and(|&end| end <= operations[later].submitted)
    };

    let (mut waits, mut fresh) = (WaitsByStreams::new(), HashMap::<usize, Vec<Wait>>::new());
    // By stream, the operations that the CPU or unknown work may depend on.
    let mut open_ended = HashMap::<usize, Vec<usize>>::new();
    let mut candidates = Vec::new();
    for (index, operation) in operations.iter().enumerate() {
        for wait in operation.waits.iter().filter(|wait| wait.operation < index) {
            let (other, pair) = (operations[wait.operation].stream, (index, wait.operation));
            let earlier = waits.entry((operation.stream, other)).or_default();
            let covered = earlier.last().map_or(0, |&(_, awaited)| awaited + 1);
            let unknown = open_ended.get(&other).map_or(&[][..], Vec::as_slice);
            let first_unknown = unknown.get(unknown.partition_point(|&it| it < covered));
            if wait.conflict.is_none() && first_unknown.is_none_or(|&it| it > wait.operation) {
                needless.insert(pair);
                candidates.push(pair);
                fresh.entry(operation.stream).or_default().push(pair);
            }
            earlier.extend((wait.operation >= covered).then_some(pair));
        }
        if operation.may_need_more {
            fresh
                .remove(&operation.stream)
                .into_iter()
                .flatten()
                .for_each(|pair| _ = needless.remove(&pair));
        }
        for &needed in operation
            .needs
            .iter()
            .flatten()
            .filter(|&&it| operations[it].stream != operation.stream)
        {
            let direct = waits
                .get(&(operation.stream, operations[needed].stream))
                .map_or(&[][..], Vec::as_slice);
            if let Some(first) =
                direct.get(direct.partition_point(|&(_, awaited)| awaited < needed))
            {
                needless.remove(first);
            } else if !has_host_waited(needed, index) {
                // The order must come by way of other streams, and any wait since then may be a link in that.
                let since = candidates.partition_point(|&(waiter, _)| waiter <= needed);
                candidates.drain(since..).for_each(|pair| _ = needless.remove(&pair));
            }
        }
        if operation.may_need_more || operation.is_transfer() {
            open_ended.entry(operation.stream).or_default().push(index);
        }
    }
    needless
}
