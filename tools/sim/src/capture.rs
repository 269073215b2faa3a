//! Stream capture, and the ways to break one.

use crate::entry::*;
use crate::graph::{Graph, Node};
use crate::queue::Work;
use crate::state::Sim;
use crate::stream::Role;
use crate::table::Handle;
use crate::thread::{self, CAPTURE_MODE};
use curail_sys::*;

pub struct Capture {
    id: u64,
    context: Handle,
    mode: u32,
    thread: u64,
    /// The streams that take part. The first began it.
    streams: Vec<Handle>,
    nodes: Vec<Node>,
    /// The nodes that a stream has been told to depend on no longer. They need not be joined.
    released: Vec<usize>,
    /// Its graph, if that has been asked for before the end. It has no nodes until then.
    graph: Option<Handle>,
    is_invalidated: bool,
}

/// The nodes of a capture that a stream's next node, or an event's waiter, comes after.
#[derive(Clone)]
pub struct Frontier {
    pub capture: u64,
    nodes: Vec<usize>,
}

impl Capture {
    /// Whether every node leads to one of `ends`.
    fn is_joined(&self, ends: &[usize]) -> bool {
        let mut is_followed = vec![false; self.nodes.len()];
        for &node in
            self.nodes.iter().flat_map(|node| &node.after).chain(ends).chain(&self.released)
        {
            is_followed[node] = true;
        }
        !is_followed.contains(&false)
    }
}

impl Sim {
    fn find_capture(&mut self, id: u64) -> Option<&mut Capture> {
        self.captures.iter_mut().find(|capture| capture.id == id)
    }

    fn capture_of(&mut self, stream: Handle) -> Option<&mut Capture> {
        self.find_capture(self.streams[stream].capture.as_ref()?.capture)
    }

    /// The captures that make `stream` unusable, if it is a legacy stream.
    fn captures_blocking(&self, stream: Handle) -> Vec<u64> {
        let own = &self.streams[stream];
        if own.role != Role::Legacy || self.captures.is_empty() {
            return Vec::new();
        }
        let blocking = self.contexts[own.context].blocking_streams.iter();
        blocking.filter_map(|&other| Some(self.streams[other].capture.as_ref()?.capture)).collect()
    }

    /// Whether work for `stream` is captured. Fails if it can be neither captured nor queued.
    pub fn is_capturing(&mut self, stream: Handle) -> Result<bool> {
        let blockers = self.captures_blocking(stream);
        for &capture in &blockers {
            self.invalidate(capture);
        }
        require(blockers.is_empty(), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)?;
        match self.capture_of(stream) {
            Some(capture) if capture.is_invalidated => Err(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED),
            capture => Ok(capture.is_some()),
        }
    }

    /// For calls that cannot be captured.
    pub fn refuse_if_capturing(&mut self, stream: Handle) -> Result {
        let is_capturing = self.is_capturing(stream)?;
        self.invalidate_capture_of(stream);
        require(!is_capturing, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
    }

    /// For the calls that a capture's mode forbids, on whichever stream.
    pub fn check_capture_safety(&mut self) -> Result {
        let own_mode = CAPTURE_MODE.get();
        self.break_captures(|capture| match (own_mode, capture.mode) {
            (CU_STREAM_CAPTURE_MODE_RELAXED, _) | (_, CU_STREAM_CAPTURE_MODE_RELAXED) => false,
            (CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_GLOBAL) => true,
            _ => capture.thread == thread::id(),
        })
    }

    /// For a wait on a whole context, which no mode permits.
    pub fn break_captures_in(&mut self, context: Handle) -> Result {
        self.break_captures(|capture| capture.context == context)
    }

    fn break_captures(&mut self, is_affected: impl Fn(&Capture) -> bool) -> Result {
        let mut result = Ok(());
        for capture in self.captures.iter_mut().filter(|capture| is_affected(capture)) {
            capture.is_invalidated = true;
            result = Err(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        }
        result
    }

    /// Returns whether the capture is still open.
    pub fn invalidate(&mut self, id: u64) -> bool {
        self.find_capture(id).map(|capture| capture.is_invalidated = true).is_some()
    }

    pub fn invalidate_capture_of(&mut self, stream: Handle) {
        if let Some(capture) = self.capture_of(stream) {
            capture.is_invalidated = true;
        }
    }

    /// Adds a node to the capture of `stream`.
    pub fn capture(&mut self, stream: Handle, work: Work) {
        let id = self.new_id() as usize;
        let Some(frontier) = &mut self.streams[stream].capture else { return };
        let Some(capture) = self.captures.iter_mut().find(|open| open.id == frontier.capture)
        else {
            return;
        };
        let branch = capture.streams.iter().position(|&member| member == stream).unwrap_or(0);
        let after = std::mem::replace(&mut frontier.nodes, vec![capture.nodes.len()]);
        capture.nodes.push(Node { id, work, is_enabled: true, branch, after });
    }

    /// Makes `stream` wait for a captured event.
    pub fn join_capture(&mut self, stream: Handle, event: Frontier) -> Result {
        let is_legacy = self.streams[stream].role == Role::Legacy;
        let own = self.streams[stream].capture.as_ref().map(|frontier| frontier.capture);
        let capture = self.find_capture(event.capture).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        require(!capture.is_invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)?;
        if is_legacy {
            capture.is_invalidated = true;
            return Err(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
        }
        match own {
            None => capture.streams.push(stream),
            Some(own) if own == event.capture => {}
            Some(own) => {
                capture.is_invalidated = true;
                self.invalidate(own);
                return Err(CUDA_ERROR_STREAM_CAPTURE_MERGE);
            }
        }
        let empty = Frontier { capture: event.capture, nodes: Vec::new() };
        let nodes = &mut self.streams[stream].capture.get_or_insert(empty).nodes;
        nodes.extend(event.nodes);
        nodes.sort_unstable();
        nodes.dedup();
        Ok(())
    }

    /// For a stream that is being destroyed: a capture does not outlive the stream that began it.
    pub fn leave_capture(&mut self, stream: Handle) {
        let began = self.capture_of(stream).filter(|capture| capture.streams[0] == stream);
        if let Some(id) = began.map(|capture| capture.id) {
            self.close_capture(id);
        }
        self.streams[stream].capture = None;
    }

    pub fn drop_captures_of(&mut self, context: Handle) {
        while let Some(capture) = self.captures.iter().find(|capture| capture.context == context) {
            self.close_capture(capture.id);
        }
    }

    fn close_capture(&mut self, id: u64) -> Option<Capture> {
        let capture = self.captures.remove(self.captures.iter().position(|open| open.id == id)?);
        for &member in &capture.streams {
            if let Some(stream) = self.streams.get_mut(member) {
                stream.capture.take_if(|frontier| frontier.capture == id);
            }
        }
        Some(capture)
    }
}

entry_points! {
    fn cuStreamBeginCapture_v2(sim, stream: Handle, mode: u32) {
        let stream = sim.stream(stream)?;
        valid(mode <= CU_STREAM_CAPTURE_MODE_RELAXED)?;
        let id = sim.new_id();
        let own = &mut sim.streams[stream];
        require(own.role != Role::Legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)?;
        require(own.capture.is_none(), CUDA_ERROR_ILLEGAL_STATE)?;
        own.capture = Some(Frontier { capture: id, nodes: Vec::new() });
        let context = own.context;
        sim.captures.push(Capture {
            id,
            context,
            mode,
            thread: thread::id(),
            streams: vec![stream],
            nodes: Vec::new(),
            released: Vec::new(),
            graph: None,
            is_invalidated: false,
        });
        Ok(())
    }

    fn cuStreamEndCapture(sim, stream: Handle, graph: Out<Handle>) {
        let stream = sim.stream_even_if_faulted(stream)?;
        let mut unwanted = std::mem::MaybeUninit::uninit();
        let is_wanted = graph.is_some();
        let graph = graph.unwrap_or(&mut unwanted).write(0);
        let ends = sim.streams[stream].capture.clone().ok_or(CUDA_ERROR_ILLEGAL_STATE)?;
        if sim.capture_of(stream).is_some_and(|capture| capture.streams[0] != stream) {
            sim.invalidate(ends.capture);
            return Err(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
        }
        let capture = sim.close_capture(ends.capture).ok_or(CUDA_ERROR_ILLEGAL_STATE)?;
        // The table gives the handle out again at once, so the finished graph has the same one.
        let early = capture.graph.and_then(|graph| sim.graphs.remove(graph));
        let objects = early.map(|early| early.objects).unwrap_or_default();
        sim.healthy(capture.context)?;
        let may_end = capture.mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture.thread == thread::id();
        require(may_end, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD)?;
        require(!capture.is_invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)?;
        require(capture.is_joined(&ends.nodes), CUDA_ERROR_STREAM_CAPTURE_UNJOINED)?;
        if is_wanted && !sim.controls.is_failing_this_call {
            let device = sim.streams[stream].device;
            *graph = sim.graphs.insert(Graph { device, nodes: capture.nodes, objects });
        }
        Ok(())
    }

    /// It gives only the last of the nodes that the stream's next would follow.
    fn cuStreamGetCaptureInfo_v2(
        sim, stream: Handle, status: Out<u32>, id: Out<u64>, graph: Out<Handle>,
        nodes: Out<*const usize>, count: Out<usize>,
    ) {
        let stream = sim.stream(stream)?;
        let last = sim.streams[stream].capture.as_ref().and_then(|frontier| frontier.nodes.last().copied());
        let needs_graph = graph.is_some() && sim.capture_of(stream).is_some_and(|capture| capture.graph.is_none());
        let empty = Graph::empty(sim.streams[stream].device);
        let made = needs_graph.then(|| sim.graphs.insert(empty));
        let Some(capture) = sim.capture_of(stream) else { return put(status, CU_STREAM_CAPTURE_STATUS_NONE) };
        capture.graph = capture.graph.or(made);
        offer(id, capture.id);
        offer(graph, capture.graph.unwrap_or(0));
        offer(nodes, last.map_or(std::ptr::null(), |last| &raw const capture.nodes[last].id));
        offer(count, last.iter().len());
        put(status, if capture.is_invalidated { CU_STREAM_CAPTURE_STATUS_INVALIDATED } else { CU_STREAM_CAPTURE_STATUS_ACTIVE })
    }

    fn cuStreamUpdateCaptureDependencies(sim, stream: Handle, nodes: *const usize, count: usize, flags: u32) {
        let stream = sim.stream(stream)?;
        valid(flags <= CU_STREAM_SET_CAPTURE_DEPENDENCIES && (count == 0 || !nodes.is_null()))?;
        require(sim.is_capturing(stream)?, CUDA_ERROR_ILLEGAL_STATE)?;
        let mut frontier = sim.streams[stream].capture.clone().ok_or(CUDA_ERROR_ILLEGAL_STATE)?;
        let capture = sim.capture_of(stream).ok_or(CUDA_ERROR_ILLEGAL_STATE)?;
        // SAFETY: the caller passes `count` nodes.
        let ids = (0..count).map(|index| unsafe { nodes.add(index).read() });
        let named = ids.map(|id| capture.nodes.binary_search_by_key(&id, |node| node.id).ok());
        let named: Vec<usize> = named.collect::<Option<_>>().ok_or(CUDA_ERROR_INVALID_VALUE)?;
        if flags == CU_STREAM_SET_CAPTURE_DEPENDENCIES {
            capture.released.append(&mut frontier.nodes);
        }
        let added = Frontier { capture: frontier.capture, nodes: named };
        sim.streams[stream].capture = Some(frontier);
        sim.join_capture(stream, added)
    }

    fn cuStreamIsCapturing(sim, stream: Handle, status: Out<u32>) {
        let stream = sim.stream(stream)?;
        require(sim.captures_blocking(stream).is_empty(), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)?;
        put(status, match sim.capture_of(stream) {
            None => CU_STREAM_CAPTURE_STATUS_NONE,
            Some(capture) if capture.is_invalidated => CU_STREAM_CAPTURE_STATUS_INVALIDATED,
            Some(_) => CU_STREAM_CAPTURE_STATUS_ACTIVE,
        })
    }

    fn cuThreadExchangeStreamCaptureMode(_sim, mode: Option<&mut u32>) {
        let mode = mode.ok_or(CUDA_ERROR_INVALID_VALUE)?;
        valid(*mode <= CU_STREAM_CAPTURE_MODE_RELAXED)?;
        *mode = CAPTURE_MODE.replace(*mode);
        Ok(())
    }
}
