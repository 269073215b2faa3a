//! Graphs: captured work that is replayed as one operation.

use std::sync::Arc;

use super::capture::CapturedGraph;
use super::submit::{OperationKind, Request};
use crate::base::call::Call;
use crate::base::error::Result;
use crate::base::label::{Label, labelled};
use crate::driver::memory_kind::MemoryKind;
use crate::driver::reaper;
use crate::driver::sys::{CUgraphExec, FunctionId};
use crate::memory::recovery::with_recovery;
use crate::objects::buffer::Buffer;
use crate::objects::context::Context;
use crate::objects::recording::GraphContents;
use crate::objects::stream::Stream;
use crate::objects::usage::{OwnedUse, Use, condensed};

/// Work from a [`Capture`](crate::Capture), ready to [replay](Stream::replay).
///
/// It keeps its buffers and kernels alive. Clones share it, and dropping it never blocks.
#[derive(Clone)]
pub struct Graph(Arc<SharedGraph>);

struct SharedGraph {
    /// The executable graph's handle, exposed.
    raw: usize,
    /// Each replay writes this opaque buffer. So replays run one at a time, and the executable graph
    /// is destroyed after the last.
    itself: Buffer,
    contents: GraphContents,
    label: Label,
}

labelled!(Graph, 0.label);

impl Graph {
    /// The driver's executable graph, valid while this `Graph` lives.
    pub fn as_raw(&self) -> CUgraphExec {
        std::ptr::with_exposed_provenance_mut(self.0.raw)
    }

    pub(super) fn instantiate(
        context: &Context,
        captured: &CapturedGraph,
        mut contents: GraphContents,
    ) -> Result<Self> {
        let gpu = context.core().enter()?;
        let mut raw = std::ptr::null_mut();
        // SAFETY: the graph is live, the pointer is to a live local, and no log is asked for.
        let mut instantiate = || unsafe {
            if gpu.supports(FunctionId::cuGraphInstantiateWithFlags) {
                gpu.cuGraphInstantiateWithFlags(&mut raw, captured.raw, 0)
            } else {
                gpu.cuGraphInstantiate(
                    &mut raw,
                    captured.raw,
                    std::ptr::null_mut(),
                    std::ptr::null_mut(),
                    0,
                )
            }
        };
        with_recovery(context.core(), MemoryKind::Device, |_| gpu.check(instantiate()))?;
        let (raw, core) = (raw.expose_provenance(), context.core().clone());
        let destroy = move || {
            reaper::soon(core.job_owner(), move || {
                let raw = std::ptr::with_exposed_provenance_mut(raw);
                // SAFETY: the executable graph is ours, and its replays are over.
                core.release("destroy a graph", |gpu| unsafe { gpu.cuGraphExecDestroy(raw) });
            });
        };
        let itself = Buffer::opaque(context, 1, destroy.clone()).inspect_err(|_| destroy())?;
        itself.set_label("the graph itself");
        contents.uses = condensed(contents.uses.iter().map(OwnedUse::borrowed));
        Ok(Self(Arc::new(SharedGraph { raw, itself, contents, label: Label::new("graph") })))
    }
}

impl Stream {
    /// Queues all of a graph's work, ordered against other work by the bytes that it touches.
    /// Replays of one graph run one after another. Does not block.
    #[track_caller]
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        let SharedGraph { itself, contents, label, .. } = &*graph.0;
        Call::new("replay").on(label, |call| {
            self.core().accept("the graph", itself.context().core())?;
            let why = "graphs do not nest; capture the calls themselves";
            for fence in contents.fences.iter().filter(|fence| !fence.is_finished()) {
                let request = Request { after: Some(fence), ..call.to(OperationKind::Order) };
                self.submit(request.uncapturable(why), |_| Ok(()))?;
            }
            contents.events.iter().try_for_each(|event| self.wait_event(event))?;
            let uses = contents.uses.iter().map(OwnedUse::borrowed).chain([Use::write(itself)]);
            let uses: smallvec::SmallVec<[Use; 8]> = uses.collect();
            self.submit(call.to(OperationKind::Graph).using(&uses).uncapturable(why), |on| {
                uses.iter().for_each(|declared| declared.prefetch_if_it_pays(on));
                // SAFETY: the graph and the stream are live, and the uses keep its memory so.
                on.gpu.check(unsafe { on.gpu.cuGraphLaunch(graph.as_raw(), on.stream) })
            })
        })
    }
}
