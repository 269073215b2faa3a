//! Graphs. A replay gives each branch a stream of its own, so only the edges order its nodes.

use std::mem::discriminant;
use std::sync::Arc;

use smallvec::smallvec;

use crate::entry::*;
use crate::observer::Observer;
use crate::queue::{self, Point, Points, Work};
use crate::state::Sim;
use crate::stream::Role;
use crate::table::Handle;
use crate::user_object::UserObject;
use curail_sys::*;

#[derive(Clone)]
pub struct Node {
    /// Its handle, which no other node has.
    pub id: usize,
    pub work: Work,
    /// Only an executable graph has nodes that are not.
    pub is_enabled: bool,
    /// Which of the capture's streams it came from.
    pub branch: usize,
    /// The indices of the nodes that it depends on. In an executable graph, those come before it.
    pub after: Vec<usize>,
}

#[derive(Clone)]
pub struct Graph {
    pub device: usize,
    pub nodes: Vec<Node>,
    pub objects: Vec<Arc<UserObject>>,
}

impl Graph {
    pub fn empty(device: usize) -> Self {
        Self { device, nodes: Vec::new(), objects: Vec::new() }
    }

    /// The nodes, each after those that it depends on. Fails if they form a cycle.
    fn sorted(&self) -> Result<Arc<[Node]>> {
        let (mut places, mut sorted) = (vec![None; self.nodes.len()], Vec::new());
        while sorted.len() < self.nodes.len() {
            let placed = sorted.len();
            for (index, node) in self.nodes.iter().enumerate() {
                if let (None, Some(after)) =
                    (places[index], node.after.iter().map(|&earlier| places[earlier]).collect())
                {
                    places[index] = Some(sorted.len());
                    sorted.push(Node { after, ..node.clone() });
                }
            }
            valid(sorted.len() > placed)?;
        }
        Ok(sorted.into())
    }
}

pub struct Executable {
    pub context: Handle,
    pub nodes: Arc<[Node]>,
    objects: Arc<[Arc<UserObject>]>,
    /// Replays of one executable never overlap.
    last_replay: Point,
}

impl Sim {
    fn instantiate(&mut self, executable: Out<Handle>, graph: Handle) -> Result {
        let context = self.current()?;
        let graph = self.graphs.get(graph).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        let (nodes, objects) = (graph.sorted()?, graph.objects[..].into());
        valid(executable.is_some())?;
        let last_replay = Point::default();
        put(
            executable,
            self.executables.insert(Executable { context, nodes, objects, last_replay }),
        )
    }

    /// The nodes must pair up in their kinds and their edges. Launches that are queued keep theirs.
    fn update(&mut self, executable: Handle, graph: Handle, result: &mut u32) -> Result {
        *result = CU_GRAPH_EXEC_UPDATE_ERROR;
        self.current()?;
        let graph = self.graphs.get(graph).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        let executable = self.executables.get_mut(executable).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        let mut nodes = graph.sorted()?;
        let pairs = || executable.nodes.iter().zip(nodes.iter());
        *result = if executable.nodes.len() != graph.nodes.len()
            || pairs().any(|(old, new)| old.after != new.after)
        {
            CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED
        } else if pairs().any(|(old, new)| discriminant(&old.work) != discriminant(&new.work)) {
            CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED
        } else if pairs().any(|(old, new)| {
            matches!((&old.work, &new.work), (Work::Transfer(old), Work::Transfer(new)) if !old.can_be_updated_to(new))
        }) {
            CU_GRAPH_EXEC_UPDATE_ERROR_PARAMETERS_CHANGED
        } else {
            CU_GRAPH_EXEC_UPDATE_SUCCESS
        };
        require(*result == CU_GRAPH_EXEC_UPDATE_SUCCESS, CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE)?;
        // Its nodes are still known by the handles of the graph that it was made from, and stay disabled.
        Arc::make_mut(&mut nodes)
            .iter_mut()
            .zip(executable.nodes.iter())
            .for_each(|(new, old)| (new.id, new.is_enabled) = (old.id, old.is_enabled));
        (executable.nodes, executable.objects) = (nodes, graph.objects[..].into());
        Ok(())
    }

    fn replay(&mut self, executable: Handle, stream: Handle) {
        let Executable { context, ref nodes, ref objects, last_replay } =
            self.executables[executable];
        let (nodes, objects) = (nodes.clone(), objects.clone());
        self.spend_submission();
        let start = self.enqueue(stream, stream, Work::Empty, smallvec![last_replay]);

        let mut branches = vec![None; nodes.iter().map(|node| node.branch + 1).max().unwrap_or(0)];
        let mut ends: Vec<Point> = Vec::with_capacity(nodes.len());
        let observers = Observer::take_all();
        for node in nodes.iter() {
            let mut work = if node.is_enabled { node.work.clone() } else { Work::Empty };
            if let (Work::Kernel(launch), [_, ..]) = (&mut work, &observers[..]) {
                let of_node = observers.iter().map(|observer| observer.for_node(node.id));
                Arc::make_mut(launch).observers.extend(of_node);
            }
            let branch = match node.branch {
                0 => stream,
                other => *branches[other]
                    .get_or_insert_with(|| self.add_stream(context, Role::Finishing, false)),
            };
            let after = node.after.iter().map(|&earlier| ends[earlier]).chain([start]).collect();
            ends.push(self.enqueue(branch, stream, work, after));
        }

        let joins: Points = branches.iter().flatten().map(|&branch| self.tail(branch)).collect();
        let end = self.enqueue(stream, stream, Work::Keep(objects), joins);
        self.note_device_work(end);
        self.executables[executable].last_replay = end;
    }
}

entry_points! {
    fn cuGraphInstantiate(
        sim, executable: Out<Handle>, graph: Handle, _failed_node: Out<Handle>, log: *mut u8,
        log_size: usize,
    ) {
        // SAFETY: the caller gives a buffer of this size, or none.
        unsafe { put_text(log, log_size, "") };
        sim.instantiate(executable, graph)
    }

    fn cuGraphInstantiateWithFlags(sim, executable: Out<Handle>, graph: Handle, flags: u64) {
        valid(flags < 16)?;
        sim.instantiate(executable, graph)
    }

    fn cuGraphExecUpdate(sim, executable: Handle, graph: Handle, _failed_node: Out<Handle>, result: Option<&mut u32>) {
        sim.update(executable, graph, result.ok_or(CUDA_ERROR_INVALID_VALUE)?)
    }

    fn cuGraphExecUpdate_v2(sim, executable: Handle, graph: Handle, info: Option<&mut CUgraphExecUpdateResultInfo>) {
        sim.update(executable, graph, &mut info.ok_or(CUDA_ERROR_INVALID_VALUE)?.result)
    }

    fn cuGraphUpload(sim, executable: Handle, stream: Handle) {
        let stream = sim.stream_for_work(stream)?;
        valid(sim.executables.get(executable).is_some())?;
        sim.refuse_if_capturing(stream)
    }

    fn cuGraphLaunch(sim, executable: Handle, stream: Handle) {
        let stream = sim.stream_for_work(stream)?;
        sim.healthy(sim.executables.get(executable).ok_or(CUDA_ERROR_INVALID_VALUE)?.context)?;
        sim.refuse_if_capturing(stream)?;
        let before = sim.streams[stream].queue.len();
        sim.replay(executable, stream);
        let queued = sim.streams[stream].queue.len() - before;
        queue::hold_back_batch(sim, stream, queued);
        Ok(())
    }

    fn cuGraphDestroy(sim, graph: Handle) {
        valid(sim.graphs.remove(graph).is_some())
    }

    fn cuGraphExecDestroy(sim, executable: Handle) {
        valid(sim.executables.remove(executable).is_some())
    }
}
