//! Streams.

use std::collections::VecDeque;

use crate::capture::Frontier;
use crate::clock::STREAM_CREATION_NS;
use crate::entry::*;
use crate::managed::Activity;
use crate::queue::{self, Operation, Point, Points, Work};
use crate::scheduler;
use crate::state::Sim;
use crate::table::Handle;
use crate::thread;
use curail_sys::*;

pub const GREATEST_PRIORITY: i32 = -5;

const NULL: Handle = 0;
const LEGACY: Handle = 1;
const PER_THREAD: Handle = 2;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Created,
    Legacy,
    PerThread(u64),
    /// Has no valid handle, and goes when its work is done: destroyed, or a branch of a graph.
    Finishing,
}

pub struct Stream {
    pub context: Handle,
    /// The green context that it was made in, whose parent `context` is.
    pub green: Option<Handle>,
    pub device: usize,
    pub role: Role,
    /// Whether it waits for the legacy stream, and that for it.
    pub is_blocking: bool,
    pub priority: i32,
    pub queue: VecDeque<Operation>,
    pub tail: Point,
    pub capture: Option<Frontier>,
    pub activity: Activity,
    /// How many threads are stuck in a call because the queue is full.
    pub held_back: usize,
    /// Its place among the scheduler's busy streams, while its queue is not empty.
    pub busy_index: usize,
}

impl Stream {
    pub fn new(context: Handle, device: usize, role: Role) -> Self {
        Self {
            context,
            green: None,
            device,
            role,
            is_blocking: false,
            priority: 0,
            queue: VecDeque::new(),
            tail: Point::default(),
            capture: None,
            activity: Activity::default(),
            held_back: 0,
            busy_index: 0,
        }
    }
}

impl Sim {
    /// The stream that a caller's handle means. Its context may have faulted.
    pub fn stream_even_if_faulted(&mut self, handle: Handle) -> Result<Handle> {
        match if handle == NULL && thread::NULL_IS_PER_THREAD.get() { PER_THREAD } else { handle } {
            NULL | LEGACY => Ok(self.contexts[self.current_even_if_faulted()?].legacy_stream),
            PER_THREAD => {
                let (context, role) =
                    (self.current_even_if_faulted()?, Role::PerThread(thread::id()));
                let mut known = self.contexts[context].blocking_streams.iter().copied();
                let found = known.find(|&stream| self.streams[stream].role == role);
                Ok(found.unwrap_or_else(|| self.add_stream(context, role, true)))
            }
            _ => match self.streams.get(handle) {
                Some(stream) if stream.role == Role::Created => Ok(handle),
                _ => Err(CUDA_ERROR_INVALID_HANDLE),
            },
        }
    }

    pub fn stream(&mut self, handle: Handle) -> Result<Handle> {
        let stream = self.stream_even_if_faulted(handle)?;
        self.healthy(self.streams[stream].context).map(|()| stream)
    }

    /// As [`Self::stream`], for the calls that also need a current context.
    pub fn stream_for_work(&mut self, handle: Handle) -> Result<Handle> {
        self.current()?;
        self.stream(handle)
    }

    pub fn add_stream(&mut self, context: Handle, role: Role, is_blocking: bool) -> Handle {
        let stream = Stream::new(context, self.contexts[context].device, role);
        let handle = self.streams.insert(Stream { is_blocking, ..stream });
        if is_blocking {
            self.contexts[context].blocking_streams.push(handle);
        }
        handle
    }

    pub fn remove_if_finished(&mut self, handle: Handle) {
        let stream = &self.streams[handle];
        if stream.role == Role::Finishing && stream.queue.is_empty() {
            self.contexts[stream.context].blocking_streams.retain(|&other| other != handle);
            self.detach_from(handle);
            self.streams.remove(handle);
        }
    }

    /// The context of `handle`, and the green context if it is of one.
    fn contexts_of(&mut self, handle: Handle) -> Result<(Handle, Option<Handle>)> {
        let stream = self.stream_even_if_faulted(handle)?;
        let Stream { context, green, .. } = self.streams[stream];
        Ok((context, if handle <= PER_THREAD { self.current_green() } else { green }))
    }

    /// The context of `handle`, and what has to be reached for the stream to count as idle.
    fn outstanding(&mut self, handle: Handle) -> Result<(Handle, Points)> {
        let stream = self.stream(handle)?;
        self.refuse_if_capturing(stream)?;
        let own = &self.streams[stream];
        let mut points =
            if own.role == Role::Legacy { self.implied_waits(stream) } else { Points::new() };
        points.push(self.tail(stream));
        Ok((own.context, points))
    }
}

entry_points! {
    fn cuStreamCreateWithPriority(sim, stream: Out<Handle>, flags: u32, priority: i32) {
        let context = sim.current()?;
        valid(stream.is_some() && flags <= CU_STREAM_NON_BLOCKING)?;
        let handle = sim.add_stream(context, Role::Created, flags == CU_STREAM_DEFAULT);
        sim.streams[handle].priority = priority.clamp(GREATEST_PRIORITY, 0);
        sim.streams[handle].green = sim.current_green();
        sim.spend(STREAM_CREATION_NS);
        put(stream, handle)
    }

    fn cuStreamDestroy_v2(sim, stream: Handle) {
        require(stream > PER_THREAD, CUDA_ERROR_INVALID_HANDLE)?;
        let stream = sim.stream_even_if_faulted(stream)?;
        let context = sim.streams[stream].context;
        sim.leave_capture(stream);
        sim.streams[stream].role = Role::Finishing;
        sim.remove_if_finished(stream);
        sim.healthy(context)
    }

    fn cuStreamQuery(sim, stream: Handle) {
        let resolved = sim.stream(stream)?;
        scheduler::wait_while_held_back(sim, resolved);
        let (context, points) = sim.outstanding(stream)?;
        sim.check_capture_safety()?;
        let is_idle = points.iter().all(|&point| scheduler::poll(sim, point));
        sim.healthy(context)?;
        require(is_idle, CUDA_ERROR_NOT_READY)
    }

    fn cuStreamSynchronize(sim, stream: Handle) {
        let (context, points) = sim.outstanding(stream)?;
        sim.check_capture_safety()?;
        for point in points {
            scheduler::wait_for(sim, point);
        }
        sim.healthy(context)
    }

    fn cuStreamGetCtx(sim, stream: Handle, context: Out<Handle>) {
        let (parent, green) = sim.contexts_of(stream)?;
        put(context, green.unwrap_or(parent))
    }

    fn cuStreamGetCtx_v2(sim, stream: Handle, context: Out<Handle>, green_context: Out<Handle>) {
        let (parent, green) = sim.contexts_of(stream)?;
        offer(context, parent);
        offer(green_context, green.unwrap_or(0));
        Ok(())
    }

    fn cuStreamGetFlags(sim, stream: Handle, flags: Out<u32>) {
        let stream = sim.stream(stream)?;
        let stream = &sim.streams[stream];
        put(flags, u32::from(stream.role == Role::Created && !stream.is_blocking))
    }

    fn cuStreamGetPriority(sim, stream: Handle, priority: Out<i32>) {
        let stream = sim.stream(stream)?;
        put(priority, sim.streams[stream].priority)
    }

    fn cuLaunchHostFunc(sim, stream: Handle, function: Option<unsafe extern "C" fn(usize)>, user: usize) {
        let stream = sim.stream(stream)?;
        let function = function.ok_or(CUDA_ERROR_INVALID_VALUE)?;
        queue::submit(sim, stream, Work::HostFunction { function, user })
    }

    fn cuStreamAddCallback(
        sim, named: Handle, function: Option<unsafe extern "C" fn(Handle, CUresult, usize)>, user: usize, flags: u32,
    ) {
        let stream = sim.stream(named)?;
        let function = function.filter(|_| flags == 0).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        sim.refuse_if_capturing(stream)?;
        let context = sim.streams[stream].context;
        queue::submit(sim, stream, Work::Callback { function, user, stream: named, context })
    }
}
