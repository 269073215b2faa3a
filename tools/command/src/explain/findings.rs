//! Ranks the causes of lost time, and gives the evidence for each.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::blame::{Blame, Blamer};
use super::cause::{Cause, Remedy};
use super::host::Host;
use super::load::{Bottleneck, Load};
use super::model::{CallKind, Engine, TracedOperation, WaitAccess};
use super::schedule::{FILLS_GPU, Reason};
use crate::text::{count, duration, percent, size};

/// A cause is worth reporting if it cost this share of the run.
const NOTABLE: f64 = 0.1;
/// Work is copy-bound if one direction takes this share of all of it.
const COPY_BOUND: f64 = 0.75;

#[derive(Serialize)]
pub struct Finding {
    pub code: &'static str,
    pub title: &'static str,
    pub lost_us: f64,
    pub evidence: String,
    pub remedy: &'static str,
}

/// The causes that matter, the costliest first.
pub fn findings(load: &Load, host: &Host, passed: &mut [bool]) -> Vec<Finding> {
    let mut blamer = Blamer::new(load, host, passed);
    let mut by_cause = BTreeMap::<Cause, (f64, Vec<Blame>)>::new();
    for blame in blamer.blame() {
        let (lost, blames) = by_cause.entry(blame.cause).or_default();
        *lost += blame.time;
        blames.push(blame);
    }
    for (cause, time) in limits(load) {
        by_cause.entry(cause).or_default().0 += time.max(0.0);
    }

    let run = load.run.length();
    let mut ranked = Vec::from_iter(by_cause);
    ranked.sort_by(|(_, a), (_, b)| b.0.total_cmp(&a.0));
    let notable = ranked.iter().take_while(|(_, (lost, _))| *lost > NOTABLE * run).count();
    // Many small losses are not a well-overlapped run.
    let in_all: f64 = ranked.iter().map(|(_, (lost, _))| lost).sum();
    ranked.truncate(notable.max(usize::from(in_all > 2.0 * NOTABLE * run)));
    let findings = ranked.into_iter().map(|(cause, (lost, blames))| {
        let Remedy { code, title, remedy } = cause.advice();
        let witness = Witness { load, blames: &blames, busy_streams: blamer.most_busy_streams };
        Finding { code, title, lost_us: lost.min(run), evidence: witness.evidence(cause), remedy }
    });
    findings.collect()
}

/// Time lost while the bottleneck was busy: it had work that other hardware would have shared.
fn limits(load: &Load) -> Vec<(Cause, f64)> {
    let [upload, compute, download] = Engine::ALL.map(|engine| load.busy(engine).total());
    let copies = upload.max(download);
    let mut limits = vec![(Cause::SecondContext, load.time_sliced)];
    if load.bottleneck == Bottleneck::OnlyCopyEngine {
        let queued = load.each().filter_map(|(_, _, step)| {
            let link = step.after.filter(|link| link.reason == Reason::OtherDirection)?;
            Some((link.end - step.ready).max(0.0))
        });
        let with_two_engines = copies.max(compute);
        limits
            .push((Cause::OneCopyEngine, (upload + download - with_two_engines).min(queued.sum())));
    }
    // Some resource bounds every run. That is only news when it leaves no overlap to be had.
    if !load.has_real_overlap() {
        if load.bottleneck == Bottleneck::Engine(Engine::Compute) {
            limits.push((Cause::KernelFillsGpu, compute - load.longest_stream.max(copies)));
        }
        if copies >= COPY_BOUND * load.serial {
            limits.push((Cause::CopyBound, copies - compute));
        }
    }
    limits
}

struct Witness<'a> {
    load: &'a Load<'a>,
    blames: &'a [Blame],
    busy_streams: usize,
}

impl Witness<'_> {
    fn evidence(&self, cause: Cause) -> String {
        let load = self.load;
        match cause {
            Cause::SecondContext => self.contexts(),
            Cause::KernelFillsGpu => self.largest_kernel(),
            Cause::CopyBound => self.copies(),
            Cause::SharedBuffer => self.buffer(),
            Cause::HostWait => self.calls(CallKind::Wait, "wait"),
            Cause::Staging => self.calls(CallKind::Stage, "staged transfer"),
            Cause::Allocation => self.calls(CallKind::Allocate, "allocation"),
            Cause::StreamCreation => self.calls(CallKind::CreateStream, "stream creation"),
            Cause::LegacyStream | Cause::EventWait | Cause::StreamOrder => self.worst("held up"),
            Cause::SlowHost => {
                self.worst("submitted late by a thread that was not waiting") + &self.activity()
            }
            Cause::Unknown => self.worst("held up by nothing that the trace shows"),
            Cause::OneCopyEngine => format!(
                "{} has one copy engine, which serves copies in the order queued: {} of uploads \
                 and {} of downloads.",
                load.device.name,
                duration(load.busy(Engine::Upload).total()),
                duration(load.busy(Engine::Download).total()),
            ),
            Cause::Connections => format!(
                "Up to {} streams had work at once, over {}. {}",
                self.busy_streams,
                count(load.trace.run.connections, "connection"),
                self.worst("held up behind other streams' work"),
            ),
        }
    }

    fn worst(&self, how: &str) -> String {
        let trace = self.load.trace;
        let Some(worst) = costliest(self.blames.iter()) else { return String::new() };
        let behind = worst.behind.map(|link| format!(" behind {}", trace.describe(link.operation)));
        format!(
            "At worst, {} was {how}{}, which cost {}.",
            trace.describe(worst.operation),
            behind.unwrap_or_default(),
            duration(worst.time),
        )
    }

    /// The innermost activity that the host was in for most of its worst delay, if the trace says.
    fn activity(&self) -> String {
        let Load { trace, steps, .. } = *self.load;
        let Some(worst) = costliest(self.blames.iter()) else { return String::new() };
        let (thread, end) =
            (trace.operations[worst.operation].thread, steps[worst.operation].issued);
        let during = trace.activities.iter().filter(|activity| {
            let shared = activity.span.end.min(end) - activity.span.start.max(end - worst.time);
            activity.thread == thread && shared > worst.time / 2.0
        });
        let innermost = during
            .min_by(|a, b| (a.span.end - a.span.start).total_cmp(&(b.span.end - b.span.start)));
        innermost
            .map(|activity| format!(" The thread was in \"{}\".", activity.name))
            .unwrap_or_default()
    }

    fn buffer(&self) -> String {
        let trace = self.load.trace;
        let conflict = |blame: &Blame| match blame.behind?.reason {
            Reason::Wait(wait) => trace.operations[blame.operation].waits[wait].conflict.as_ref(),
            _ => None,
        };
        let costs = self.blames.iter().filter_map(|blame| Some((&conflict(blame)?.0, blame.time)));
        let (buffer, cost) = heaviest(costs).expect("a shared buffer is blamed for a wait");
        let on_buffer = |blame: &&Blame| conflict(blame).is_some_and(|(name, _)| name == buffer);
        let worst = costliest(self.blames.iter().filter(on_buffer)).expect("the buffer has a wait");
        let reads = matches!(conflict(worst), Some((_, WaitAccess::Read)));
        let wanted = if reads { "read" } else { "write" };
        format!(
            "Buffer \"{buffer}\" cost {} in all: {} could not {wanted} it until {} was done with it.",
            duration(cost),
            trace.describe(worst.operation),
            worst.behind.map(|link| trace.describe(link.operation)).unwrap_or_default(),
        )
    }

    fn calls(&self, kind: CallKind, noun: &str) -> String {
        let Load { trace, run, .. } = *self.load;
        let last_submission = self.load.each().map(|(_, op, _)| op.submitted).fold(0.0, f64::max);
        let calls = || {
            let of_kind = trace.calls.iter().filter(|call| call.kind == kind);
            let in_loop =
                of_kind.filter(|call| call.end > run.start && call.start < last_submission);
            in_loop.map(|call| ((&call.name, &call.site), call.end - call.start))
        };
        let Some(((name, site), time)) = heaviest(calls()) else {
            return self.worst("submitted late");
        };
        format!(
            "Between submissions the host spent {} in {}; \"{name}\" at {site} took {} of that.",
            duration(calls().map(|call| call.1).sum()),
            count(calls().count(), noun),
            duration(time),
        )
    }

    fn contexts(&self) -> String {
        let trace = self.load.trace;
        let used: BTreeSet<_> = self.load.each().map(|(_, op, _)| trace.context_of(op)).collect();
        let names = used.iter().take(4).map(|&context| {
            let context = &trace.contexts[context];
            format!("\"{}\"{}", context.label, if context.primary { " (the primary)" } else { "" })
        });
        format!(
            "Contexts {} had kernels to run at the same time for {}, and a GPU runs one context's \
             at a time.",
            names.collect::<Vec<_>>().join(" and "),
            duration(self.load.contested.total()),
        )
    }

    fn largest_kernel(&self) -> String {
        let Load { trace, device, .. } = *self.load;
        let kernels = || self.load.each().filter(|(_, op, _)| op.engine() == Some(Engine::Compute));
        let fills = |operation: &TracedOperation| trace.share_of(operation) >= FILLS_GPU;
        let weights = kernels().map(|(_, op, step)| {
            ((fills(op), &op.name), step.running.length() * trace.share_of(op))
        });
        let name = heaviest(weights).map(|(key, _)| key);
        let kernel = kernels().find(|(_, op, _)| Some((fills(op), &op.name)) == name);
        let Some((_, kernel, _)) = kernel else { return String::new() };
        let room = count(device.multiprocessors as usize, "multiprocessor");
        let size = match kernel.grid {
            _ if !device.concurrent_kernels => {
                "runs on a GPU that takes one kernel at a time".into()
            }
            Some(grid) => format!(
                "has {}, and this GPU ({room}) holds {} at once",
                count(grid.blocks as usize, "block"),
                grid.capacity
            ),
            None => format!("runs on a GPU with only {room}"),
        };
        format!(
            "\"{}\" {size}. Kernels kept the GPU busy for {} of the run.",
            kernel.name,
            percent(self.load.busy(Engine::Compute).total(), self.load.run.length()),
        )
    }

    fn copies(&self) -> String {
        let busy = |engine| self.load.busy(engine).total();
        let upward = busy(Engine::Upload) >= busy(Engine::Download);
        let engine = if upward { Engine::Upload } else { Engine::Download };
        let copies = || self.load.each().filter(|(_, op, _)| op.engine() == Some(engine));
        format!(
            "{} moved {} in {}, against {} of kernels.",
            count(copies().count(), engine.name()),
            size(copies().map(|(_, operation, _)| operation.bytes as f64).sum()),
            duration(busy(engine)),
            duration(busy(Engine::Compute)),
        )
    }
}

fn costliest<'a>(blames: impl Iterator<Item = &'a Blame>) -> Option<&'a Blame> {
    blames.max_by(|a, b| a.time.total_cmp(&b.time))
}

/// The key with the most time in all, and that time.
fn heaviest<K: Ord>(items: impl Iterator<Item = (K, f64)>) -> Option<(K, f64)> {
    let mut totals = BTreeMap::<K, f64>::new();
    items.for_each(|(key, time)| *totals.entry(key).or_default() += time);
    totals.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))
}
