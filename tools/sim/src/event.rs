//! Events. One holds a point of a stream; recording it queues nothing.

use smallvec::smallvec;

use crate::capture::Frontier;
use crate::entry::*;
use crate::errors::complain;
use crate::queue::{self, Point, Points, Work};
use crate::state::{Guard, Sim};
use crate::stream::Role;
use crate::table::Handle;
use crate::{scheduler, thread};
use curail_sys::*;

pub struct Event {
    pub context: Handle,
    is_timed: bool,
    record: Record,
}

#[derive(Clone)]
enum Record {
    Never,
    At(Point),
    /// With the thread that recorded it.
    Captured(Frontier, u64),
}

impl Sim {
    fn event(&self, handle: Handle) -> Result<&Event> {
        let event = self.events.get(handle).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
        self.healthy(event.context).map(|()| event)
    }

    /// The event's context and point, for the calls in which the host looks at it.
    fn examine(&mut self, handle: Handle) -> Result<(Handle, Option<Point>)> {
        let event = self.event(handle)?;
        match event.record {
            Record::Never => Ok((event.context, None)),
            Record::At(point) => Ok((event.context, Some(point))),
            Record::Captured(Frontier { capture, .. }, _) => match self.invalidate(capture) {
                true => Err(CUDA_ERROR_CAPTURED_EVENT),
                false => Err(CUDA_ERROR_INVALID_VALUE),
            },
        }
    }

    fn mark(&mut self, stream: Handle, is_timed: bool) -> Point {
        if !self.implied_waits(stream).is_empty() {
            self.enqueue(stream, stream, Work::Empty, Points::new());
        }
        let mut point = self.tail(stream);
        if is_timed {
            let connected = self.devices[self.streams[stream].device].engines.connected_at(stream);
            point.time = point.time.max(self.host_time).max(connected);
            self.streams[stream].tail = point;
        }
        point
    }
}

fn elapsed(sim: &mut Guard, milliseconds: Out<f32>, start: Handle, end: Handle) -> Result {
    let ((first_context, Some(first)), (last_context, Some(last))) =
        (sim.examine(start)?, sim.examine(end)?)
    else {
        return Err(CUDA_ERROR_INVALID_HANDLE);
    };
    let are_timed = sim.events[start].is_timed && sim.events[end].is_timed;
    require(are_timed && first_context == last_context, CUDA_ERROR_INVALID_HANDLE)?;
    let has_run = sim.is_reached(first) && sim.is_reached(last);
    let are_reached = has_run || (scheduler::poll(sim, last) && scheduler::poll(sim, first));
    require(are_reached, CUDA_ERROR_NOT_READY)?;
    put(milliseconds, ((last.time as f64 - first.time as f64) / 1e6) as f32)
}

entry_points! {
    fn cuEventCreate(sim, event: Out<Handle>, flags: u32) {
        let context = sim.current()?;
        valid(event.is_some() && flags <= CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING)?;
        let is_timed = flags & CU_EVENT_DISABLE_TIMING == 0;
        put(event, sim.events.insert(Event { context, is_timed, record: Record::Never }))
    }

    fn cuEventDestroy_v2(sim, event: Handle) {
        let event = sim.events.remove(event).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
        sim.healthy(event.context)
    }

    fn cuEventRecord(sim, event: Handle, stream: Handle) {
        let &Event { context, is_timed, .. } = sim.event(event)?;
        let stream = sim.stream(stream)?;
        require(sim.streams[stream].context == context, CUDA_ERROR_INVALID_HANDLE)?;
        sim.is_capturing(stream)?;
        if let Record::Captured(Frontier { capture, .. }, by) = sim.events[event].record
            && by != thread::id()
            && sim.invalidate(capture)
        {
            complain("an event of an open capture is recorded by another thread, which crashes the driver");
            sim.fault(context, CUDA_ERROR_UNKNOWN);
            return Err(CUDA_ERROR_UNKNOWN);
        }
        sim.events[event].record = match sim.streams[stream].capture.clone() {
            Some(frontier) => Record::Captured(frontier, thread::id()),
            None => Record::At(sim.mark(stream, is_timed)),
        };
        Ok(())
    }

    fn cuCtxRecordEvent(sim, context: Handle, event: Handle) {
        let context = sim.parent_of_green(context).unwrap_or(context);
        require(sim.event(event)?.context == context, CUDA_ERROR_INVALID_HANDLE)?;
        sim.break_captures_in(context)?;
        let streams = sim.streams.find_all(|stream| stream.context == context && !stream.queue.is_empty());
        let tails: Points = streams.into_iter().map(|stream| sim.tail(stream)).collect();
        sim.events[event].record = if tails.is_empty() { Record::Never } else {
            let joining = sim.add_stream(context, Role::Finishing, false);
            Record::At(sim.enqueue(joining, joining, Work::Empty, tails))
        };
        Ok(())
    }

    fn cuEventQuery(sim, event: Handle) {
        let (context, point) = sim.examine(event)?;
        sim.check_capture_safety()?;
        let is_reached = point.is_none_or(|point| scheduler::poll(sim, point));
        sim.healthy(context)?;
        require(is_reached, CUDA_ERROR_NOT_READY)
    }

    fn cuEventSynchronize(sim, event: Handle) {
        let (context, point) = sim.examine(event)?;
        sim.check_capture_safety()?;
        if let Some(point) = point {
            scheduler::wait_for(sim, point);
        }
        sim.healthy(context)
    }

    fn cuEventElapsedTime(sim, milliseconds: Out<f32>, start: Handle, end: Handle) {
        elapsed(sim, milliseconds, start, end)
    }

    fn cuEventElapsedTime_v2(sim, milliseconds: Out<f32>, start: Handle, end: Handle) {
        elapsed(sim, milliseconds, start, end)
    }

    fn cuStreamWaitEvent(sim, stream: Handle, event: Handle, flags: u32) {
        let stream = sim.stream(stream)?;
        let record = sim.event(event)?.record.clone();
        valid(flags == 0)?;
        let is_capturing = sim.is_capturing(stream)?;
        match record {
            Record::Never => Ok(()),
            Record::Captured(frontier, _) => sim.join_capture(stream, frontier),
            Record::At(_) if is_capturing => {
                sim.invalidate_capture_of(stream);
                Err(CUDA_ERROR_STREAM_CAPTURE_ISOLATION)
            }
            Record::At(point) => {
                sim.enqueue(stream, stream, Work::Empty, smallvec![point]);
                queue::hold_back(sim, stream);
                Ok(())
            }
        }
    }
}
