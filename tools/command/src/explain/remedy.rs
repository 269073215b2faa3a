//! What to do about each cause. A step that the trace shows to have been taken already is left out.

use std::collections::HashSet;

use super::cause::Cause;
use super::evidence::Evidence;
use super::load::LARGE_COPY;
use super::model::{Engine, StreamKind, TracedStream};

/// An operation that is shorter than this many microseconds takes the host about as long to queue.
const SHORT_OPERATION: f64 = 50.0;
const MOST_CONNECTIONS: usize = 32;

pub fn remedy(cause: Cause, evidence: &Evidence) -> String {
    let (load, trace) = (evidence.load, evidence.load.trace);
    let streams: HashSet<usize> = load.each().map(|(_, operation, _)| operation.stream).collect();
    let any_stream = |is_so: fn(&TracedStream) -> bool| {
        streams.iter().any(|&stream| is_so(&trace.streams[stream]))
    };
    let has_pipeline = any_stream(|stream| stream.label.starts_with("pipeline "));
    let is_out_of_order = any_stream(|stream| stream.is_out_of_order);
    let could_choose_streams = !has_pipeline && !is_out_of_order;
    let compute =
        || load.each().filter(|(_, operation, _)| operation.engine() == Some(Engine::Compute));
    let has_graphs = 2 * compute().filter(|(_, it, _)| it.is_replayed).count() > compute().count();
    let is_fine_grained = load.serial < SHORT_OPERATION * load.operations.len() as f64;
    let copies = || load.each().filter(|(_, operation, _)| operation.is_transfer());
    let has_small_copies =
        2 * copies().filter(|(_, it, _)| it.bytes < LARGE_COPY).count() > copies().count();
    let has_needless_waits = evidence.needless_waits().next().is_some();

    let steps: &[(bool, &str)] = match cause {
        Cause::SecondContext => &[(
            true,
            "Use the primary context everywhere, and hand it to any library that would create its own.",
        )],
        Cause::LegacyStream => &[
            (true, "Move work off the legacy default stream, onto streams that you create."),
            (
                any_stream(|it| it.kind == StreamKind::Blocking),
                "Or create the other streams as non-blocking.",
            ),
        ],
        Cause::OneCopyEngine => &[
            (evidence.has_blames(), "Queue the next upload before the current download."),
            (
                true,
                "On this GPU, uploads and downloads can overlap kernels but never each other, so copy less. If the GPU is integrated, use mapped or managed memory to avoid the copy.",
            ),
        ],
        Cause::KernelFillsGpu => &[(
            true,
            "More streams cannot help, since the GPU is fully used. Make the kernel faster, or give it fewer blocks to leave room for other kernels.",
        )],
        Cause::CopyBound => &[
            (true, "Move fewer bytes: keep data on the GPU between steps, and use smaller types."),
            (has_small_copies, "Batch the small copies."),
            (true, "`curail doctor --measure` gives the bandwidth between the host and the GPU."),
        ],
        Cause::HostWait => &[
            (
                !load.has_real_overlap(),
                "Queue the next item before waiting for this one, or wait once after the loop.",
            ),
            (load.has_real_overlap(), "Keep more items in flight before waiting for the oldest."),
            (
                evidence.waits_in("download"),
                "`download_later` starts a download without waiting for it.",
            ),
        ],
        Cause::Staging => &[
            (true, "Keep the data in pinned buffers, or pin its memory with cudaHostRegister."),
            (
                !has_pipeline && copies().any(|(_, it, _)| it.is_pageable),
                "Failing that, curail's uploads and downloads move pageable memory faster than the driver does.",
            ),
        ],
        Cause::SharedBuffer => &[(
            true,
            "Give each item in flight its own buffer, or its own part of one, so that items do not wait for each other.",
        )],
        Cause::EventWait => &[
            (
                has_needless_waits,
                "Remove the unnecessary waits, unless the CPU relies on them, and check the result with `curail run`.",
            ),
            (
                !has_needless_waits,
                "An event covers all that was queued before it, so record it right after the work that is needed.",
            ),
        ],
        Cause::StreamOrder => &[
            (
                streams.len() < 3,
                "A stream does one thing at a time. Split the work into pieces, and spread them over three or more streams.",
            ),
            (
                streams.len() >= 3,
                "A stream does one thing at a time. Use one stream for uploads, one for kernels and one for downloads.",
            ),
            (could_choose_streams, "curail's out-of-order stream chooses the streams for you."),
        ],
        Cause::IndependentWork => &[
            (!is_out_of_order, "Give each independent chain of kernels a stream of its own."),
            (
                is_out_of_order,
                "An out-of-order stream runs work in turn if it has undeclared memory, or once its raw stream has been taken outside a scope. Look for those.",
            ),
            (could_choose_streams, "curail's out-of-order stream does that for you."),
        ],
        Cause::Allocation => &[(
            true,
            "Allocate before the loop, or take buffers from a pool, and release each one when you are done with it.",
        )],
        Cause::StreamCreation => {
            &[(true, "Create a few streams before the loop, and use them again.")]
        }
        Cause::Connections => &[
            (true, "Use fewer streams."),
            (
                trace.run.connections < MOST_CONNECTIONS,
                "Or raise CUDA_DEVICE_MAX_CONNECTIONS, up to 32, before the program starts.",
            ),
        ],
        Cause::SlowHost => &[
            (is_fine_grained, "Give each operation more to do."),
            (is_fine_grained && !has_graphs, "Replay the launches as a graph."),
            (is_fine_grained && has_small_copies, "Batch the small copies."),
            (true, "Move other work off the thread that submits."),
        ],
        Cause::Unknown => {
            &[(true, "Look for what the trace cannot show, such as another process on the GPU.")]
        }
    };
    Vec::from_iter(steps.iter().filter(|(is_open, _)| *is_open).map(|&(_, step)| step)).join(" ")
}
