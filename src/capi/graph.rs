//! Captures and graphs.

use std::mem::MaybeUninit;

use super::arguments::{array, give};
use super::context::{CONTEXTS, curail_context};
use super::guard::{destroy, guard};
use super::range::{Buffers, curail_use};
use super::status::curail_status;
use super::stream::{STREAMS, curail_stream};
use super::table::{Kind, Table};
use crate::base::sync::Mutex;
use crate::sys::{CUgraph_st, CUgraphExec_st};
use crate::{Capture, Error, Graph, Result, Stream};

/// Records the calls made on some streams into a graph, instead of running them.
///
/// Copies, fills, launches, scopes and events can be captured, and the waits between them become
/// edges. Uploads, downloads, host functions and prefetches give `CURAIL_ERROR_CAPTURE`, as do maps
/// and allocations on the thread that began the capture; it stays usable.
pub struct curail_capture;

/// Captured work, ready to replay. It keeps its buffers, textures and kernels alive.
pub struct curail_graph;

static CAPTURES: Table<curail_capture, Mutex<Option<Capture>>> = Table::new(Kind::Capture);
pub(super) static GRAPHS: Table<curail_graph, Graph> = Table::new(Kind::Graph);

/// Starts to capture `streams`, which must be of one context, and not default streams.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_capture_begin(
    streams: *const *mut curail_stream,
    count: usize,
    capture: Option<&mut MaybeUninit<*mut curail_capture>>,
) -> curail_status {
    guard("begin a capture", |_| {
        // SAFETY: the caller passes `count` handles.
        let handles = unsafe { array(streams, count, "the array of streams") }?;
        let held = handles.iter().map(|&stream| STREAMS.get(stream)).collect::<Result<Vec<_>>>()?;
        let streams: Vec<&Stream> = held.iter().map(|stream| &**stream).collect();
        give(capture, || Ok(CAPTURES.insert(Mutex::new(Some(Capture::begin(&streams)?)))))
    })
}

/// Ends a capture, on any thread, and makes a graph of it. Blocks while the driver instantiates
/// the graph, but not for GPU work.
///
/// Unless a handle or a pointer is refused, the capture's handle is released even on failure.
#[unsafe(no_mangle)]
pub extern "C" fn curail_capture_end(
    capture: *mut curail_capture,
    graph: Option<&mut MaybeUninit<*mut curail_graph>>,
) -> curail_status {
    guard("end the capture", |call| {
        let held = call.run(|_| CAPTURES.get(capture))?;
        give(graph, || {
            let ending = held.lock().take().ok_or_else(|| CAPTURES.refuse(capture))?;
            CAPTURES.revoke(capture);
            Ok(GRAPHS.insert(ending.end()?))
        })
    })
}

/// Ends a capture, and makes later replays of `graph` do its work instead. Replays that are queued
/// already keep the old work. The capture's handle is released as by `curail_capture_end`.
///
/// If the same kinds of call were made in the same order and wait for the same ones, the graph is
/// updated in place, at a fraction of the cost of making one. Values, buffers, sizes and launch shapes
/// may all differ. Otherwise the graph is rebuilt. It may also be rebuilt if a copy or a fill of an array
/// changes, if a buffer is of another kind of memory, if a copy changes between one row and several, or if
/// a scope makes a raw 2D or 3D copy.
///
/// `in_place`, which may be NULL, is set to whether the update was in place. The graph must be of the same
/// context, and not borrowed. After a failure the graph is unchanged.
#[unsafe(no_mangle)]
pub extern "C" fn curail_capture_update(
    capture: *mut curail_capture,
    graph: *mut curail_graph,
    in_place: Option<&mut MaybeUninit<bool>>,
) -> curail_status {
    guard("update the graph", |call| {
        let (held, graph) = (call.run(|_| CAPTURES.get(capture))?, GRAPHS.get(graph)?);
        let ending = held.lock().take().ok_or_else(|| CAPTURES.refuse(capture))?;
        CAPTURES.revoke(capture);
        let updated = ending.update(&graph)?;
        in_place.into_iter().for_each(|in_place| _ = in_place.write(updated));
        Ok(())
    })
}

/// Ends a capture, and discards what it has recorded. NULL is passed over.
#[unsafe(no_mangle)]
pub extern "C" fn curail_capture_cancel(capture: *mut curail_capture) -> curail_status {
    destroy("cancel the capture", &CAPTURES, capture)
}

/// Wraps someone else's executable graph of `context`, which must live until the handle is destroyed.
/// Each replay is ordered by `uses`, and the graph keeps those buffers alive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_graph_borrow(
    context: *mut curail_context,
    raw: *mut CUgraphExec_st,
    uses: *const curail_use,
    count: usize,
    graph: Option<&mut MaybeUninit<*mut curail_graph>>,
) -> curail_status {
    guard("borrow a graph", |_| {
        let (context, buffers) = (CONTEXTS.get(context)?, Buffers::default());
        // SAFETY: the caller passes `count` uses, and vouches for the graph.
        let borrow = || unsafe { Graph::borrow(&context, raw, &buffers.uses(uses, count)?) };
        give(graph, || Ok(GRAPHS.insert(borrow()?)))
    })
}

/// Queues all of a graph's work, ordered against other work by the bytes that it touches. Replays
/// of one graph run one after another.
#[unsafe(no_mangle)]
pub extern "C" fn curail_replay(
    stream: *mut curail_stream,
    graph: *mut curail_graph,
) -> curail_status {
    guard("replay", |_| STREAMS.get(stream)?.replay(&*GRAPHS.get(graph)?))
}

/// Releases the handle. Replays that are queued go on.
#[unsafe(no_mangle)]
pub extern "C" fn curail_graph_destroy(graph: *mut curail_graph) -> curail_status {
    destroy("destroy the graph", &GRAPHS, graph)
}

/// The driver's `CUgraphExec`, valid until the handle is destroyed, or an update rebuilds the graph.
#[unsafe(no_mangle)]
pub extern "C" fn curail_graph_get_raw(
    graph: *mut curail_graph,
    raw: Option<&mut MaybeUninit<*mut CUgraphExec_st>>,
) -> curail_status {
    guard("get the raw graph", |_| give(raw, || Ok(GRAPHS.get(graph)?.as_raw())))
}

/// The `CUgraph` that the graph was instantiated from, to clone, to print, or to add to another as a
/// child. It is valid until the handle is destroyed or the graph updated. A borrowed graph has none.
#[unsafe(no_mangle)]
pub extern "C" fn curail_graph_get_raw_template(
    graph: *mut curail_graph,
    raw: Option<&mut MaybeUninit<*mut CUgraph_st>>,
) -> curail_status {
    guard("get the raw graph", |_| {
        let borrowed = || Error::invalid("curail has only the executable form of a borrowed graph");
        give(raw, || GRAPHS.get(graph)?.as_raw_template().ok_or_else(borrowed))
    })
}
