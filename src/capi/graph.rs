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

/// A stream capture: it records the calls made on some streams into a CUDA graph, instead of
/// running them.
///
/// Copies, fills, launches, scopes and events can be captured, and the waits between them become
/// the graph's edges. Uploads, downloads, host functions and prefetches return
/// `CURAIL_ERROR_CAPTURE`. So do maps and allocations on the thread that began the capture. The
/// capture stays usable after such an error.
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

/// Ends a capture, and makes a graph of it. Any thread may call this. Blocks while the driver
/// instantiates the graph, but does not wait for GPU work.
///
/// The capture's handle is released even if the call fails, unless the cause is an invalid handle
/// or a NULL pointer among the arguments.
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

/// Ends a capture, and replaces the work of `graph` with the captured work. Replays that are
/// already queued still run the old work. The capture's handle is released as by
/// `curail_capture_end`.
///
/// If the capture has the same kinds of call in the same order and with the same dependencies, the
/// graph is updated in place, which costs a fraction of making a new graph. Argument values,
/// buffers, sizes and launch shapes may all differ. If the calls or their dependencies differ, the
/// graph is rebuilt.
///
/// The graph may also be rebuilt if a copy or a fill of a CUDA array changes, if a buffer is in
/// another kind of memory than before, if a copy changes between one row and several rows, or if a
/// scope contains a 2D or 3D copy made directly with CUDA.
///
/// `in_place`, which may be NULL, receives whether the update was in place. `graph` must belong to
/// the same context as the capture, and must not be borrowed. If the call fails, `graph` is
/// unchanged.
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

/// Ends a capture, and discards what it has recorded. Does nothing if `capture` is NULL.
#[unsafe(no_mangle)]
pub extern "C" fn curail_capture_cancel(capture: *mut curail_capture) -> curail_status {
    destroy("cancel the capture", &CAPTURES, capture)
}

/// Wraps an executable graph that someone else owns in `context`. `raw` must stay alive until the
/// handle is destroyed. `uses` lists the memory that the graph reads and writes. curail orders each
/// replay by that list, and keeps those buffers alive.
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

/// Launches a graph on `stream`. The replay is ordered against other work by the bytes that the
/// graph reads and writes. Replays of one graph run one after another.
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
