//! Graphs: captured work that is replayed as one operation.

mod capture;
mod recording;

use std::sync::Arc;

pub use self::capture::Capture;
use self::capture::CapturedGraph;
pub(crate) use self::capture::refuse_on_capturing_thread;
use self::recording::Contents;
pub(crate) use self::recording::Recording;
use crate::background::reaper;
use crate::call::Call;
use crate::context::Context;
use crate::error::Result;
use crate::label::{Label, labelled};
use crate::memory::{Buffer, MemoryKind, OwnedUse, Use, condensed};
use crate::stream::{Request, Stream, Work};
use crate::sys::CUgraphExec;

/// Work from a [`Capture`], ready to [replay](Stream::replay).
///
/// It keeps its buffers and kernels alive. Clones share it, and dropping it never blocks.
#[derive(Clone)]
pub struct Graph(Arc<Inner>);

struct Inner {
    /// The executable graph's handle, exposed.
    raw: usize,
    /// Stands for the executable graph, which runs one replay at a time and goes after the last.
    itself: Buffer,
    contents: Contents,
    label: Label,
}

labelled!(Graph, 0.label);

impl Graph {
    /// The driver's executable graph, valid while this `Graph` lives.
    pub fn as_raw(&self) -> CUgraphExec {
        std::ptr::with_exposed_provenance_mut(self.0.raw)
    }

    fn instantiate(
        context: &Context,
        captured: &CapturedGraph,
        mut contents: Contents,
    ) -> Result<Self> {
        let gpu = context.core().enter()?;
        let mut raw = std::ptr::null_mut();
        // SAFETY: the graph is live, the pointer is to a live local, and no log is asked for.
        let mut instantiate = || unsafe {
            if gpu.has("cuGraphInstantiateWithFlags") {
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
        context.with_recovery(MemoryKind::Device, |_| gpu.check(instantiate()))?;
        let (raw, core) = (raw.expose_provenance(), context.core().clone());
        let destroy = move || {
            reaper::soon(core.serial(), move || {
                let raw = std::ptr::with_exposed_provenance_mut(raw);
                // SAFETY: the executable graph is ours, and its replays are over.
                core.release("destroy a graph", |gpu| unsafe { gpu.cuGraphExecDestroy(raw) });
            });
        };
        let itself = Buffer::opaque(context, 1, destroy.clone()).inspect_err(|_| destroy())?;
        itself.set_label("the graph itself");
        contents.uses = condensed(contents.uses.iter().map(OwnedUse::borrowed));
        Ok(Self(Arc::new(Inner { raw, itself, contents, label: Label::new("graph") })))
    }
}

impl Stream {
    /// Queues all of a graph's work, ordered against other work by the bytes that it touches.
    /// Replays of one graph run one after another. Does not block.
    #[track_caller]
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        let Inner { itself, contents, label, .. } = &*graph.0;
        Call::new("replay").on(label, |call| {
            self.core().accept("the graph", itself.context().core())?;
            let why = "graphs do not nest; capture the calls themselves";
            for ticket in contents.tickets.iter().filter(|ticket| !ticket.is_finished()) {
                let request = Request { after: Some(ticket), ..call.to(Work::Order) };
                self.submit(request.uncapturable(why), |_| Ok(()))?;
            }
            contents.events.iter().try_for_each(|event| self.wait_event(event))?;
            let uses = contents.uses.iter().map(OwnedUse::borrowed).chain([Use::write(itself)]);
            let uses: smallvec::SmallVec<[Use; 8]> = uses.collect();
            self.submit(call.to(Work::Graph).using(&uses).uncapturable(why), |on| {
                uses.iter().for_each(|declared| declared.prefetch_if_it_pays(on));
                // SAFETY: the graph and the stream are live, and the uses keep its memory so.
                on.gpu.check(unsafe { on.gpu.cuGraphLaunch(graph.as_raw(), on.stream) })
            })
        })
    }
}
