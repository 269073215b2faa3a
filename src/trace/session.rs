//! One trace: turns finished operations' events into times, and writes the file.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::path::{Path, PathBuf};

use super::chrome;
use super::file::TraceFile;
use super::inbox::{self, BATCH, Inbox, Pending};
use super::record::{ContextRecord, DeviceRecord, Records, Run, StreamRecord, Timed};
use crate::context::Core;
use crate::context::binding::Ownership;
use crate::error::{Error, ErrorKind, Result};
use crate::event::marker::Marker;
use crate::os;
use crate::sys::{self, Driver};

/// The driver gives intervals as `f32` milliseconds, which resolve 4 ns up to this many.
const PRECISE_MILLISECONDS: f32 = 50.0;

pub(super) struct Session {
    path: PathBuf,
    file: TraceFile,
    records: Records,
    /// By stream, oldest first.
    pending: BTreeMap<u64, VecDeque<Pending>>,
    /// For each context, a recent event and its time, from which others are measured.
    references: BTreeMap<u64, (Marker, f64)>,
    untimed: u64,
}

impl Session {
    pub(super) fn new(path: &Path, driver: &Driver) -> Result<Self> {
        let file = TraceFile::create(path).map_err(|error| unwritable(path, &error))?;
        let connections = std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").ok();
        let run = Run {
            driver: driver.version(),
            simulated: driver.is_simulator(),
            connections: connections.and_then(|text| text.parse().ok()).unwrap_or(8).clamp(1, 32),
            launch_blocking: os::switch("CUDA_LAUNCH_BLOCKING"),
            ..Run::default()
        };
        Ok(Self {
            path: path.into(),
            file,
            records: Records { origin: inbox::now(), run, ..Records::default() },
            pending: BTreeMap::new(),
            references: BTreeMap::new(),
            untimed: 0,
        })
    }

    pub(super) fn origin(&self) -> u64 {
        self.records.origin
    }

    /// Times a little of what is known to have finished: more than has come in, so it keeps up.
    pub(super) fn collect(&mut self) {
        self.gather(2 * BATCH, |pending| pending.ticket.is_finished());
    }

    /// Times the work of a context that has no more, and keeps nothing that keeps it alive.
    pub(super) fn let_go_of(&mut self, context: u64) {
        let is_its = |pending: &Pending| pending.start.core.serial() == context;
        // A fault can leave a scope without an end.
        Inbox::with(u64::MAX, |inbox| inbox.scopes.retain(|_, scope| !is_its(scope)));
        self.gather(usize::MAX, is_its);
        self.references.remove(&context);
    }

    pub(super) fn write(&mut self) -> Result<()> {
        // Work that a fault or a reset ended is over too, though it cannot be timed.
        self.gather(usize::MAX, |pending| pending.ticket.poll().unwrap_or(true));
        self.records.run.dropped = Inbox::refused() + self.untimed;
        self.records.run.unfinished = self.pending.values().map(VecDeque::len).sum();
        let written = self.file.replace(&|out| chrome::write(&self.records, out));
        written.map_err(|error| unwritable(&self.path, &error))
    }

    /// Times up to `most` operations of each stream.
    fn gather(&mut self, most: usize, is_over: impl Fn(&Pending) -> bool) {
        let batch = Inbox::take_batch();
        self.untimed += batch.untimed;
        self.records.waits.extend(batch.waits);
        self.records.calls.extend(batch.calls);
        for pending in batch.operations {
            self.pending.entry(pending.record.place.0).or_default().push_back(pending);
        }
        let mut queues = std::mem::take(&mut self.pending);
        queues.retain(|&stream, queue| {
            let over = queue.iter().take(most).take_while(|pending| is_over(pending)).count();
            if over > 0 {
                let core = queue[0].start.core.clone();
                self.describe(stream, &queue[0], &core);
                // Saves a push and a pop for each event.
                let _current = core.enter();
                queue.drain(..over).for_each(|pending| self.finish(pending));
            }
            !queue.is_empty()
        });
        self.pending = queues;
    }

    fn describe(&mut self, stream: u64, pending: &Pending, core: &Core) {
        let (context, device) = (core.serial(), core.device);
        let label = pending.ticket.timeline.queue.label.clone();
        self.records.streams.insert(stream, StreamRecord { label, context, role: pending.role });
        let primary = core.ownership == Ownership::Primary;
        let record = ContextRecord { label: core.label.get(), device: device.ordinal(), primary };
        if self.records.contexts.insert(context, record).is_none() {
            let concurrent_kernels = device.attribute(sys::CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS);
            let record = DeviceRecord {
                name: core.info.name.clone(),
                multiprocessors: core.info.multiprocessors,
                copy_engines: core.info.copy_engines,
                concurrent_kernels: !matches!(concurrent_kernels, Ok(0)),
                primary_active: device.primary_state().is_ok_and(|state| state.active),
            };
            self.records.devices.insert(device.ordinal(), record);
        }
    }

    fn finish(&mut self, Pending { record, start, end, .. }: Pending) {
        match self.times(start, &end) {
            Ok((start, end)) => {
                self.records.operations.push(Timed { operation: record, start, end })
            }
            Err(_) => self.untimed += 1,
        }
    }

    fn times(&mut self, start: Marker, end: &Marker) -> Result<(f64, f64)> {
        let nanoseconds = |milliseconds: f32| f64::from(milliseconds) * 1e6;
        let length = nanoseconds(end.milliseconds_since(&start)?);
        let context = start.core.serial();
        let (offset, base) = match self.references.get(&context) {
            Some((reference, time)) => (start.milliseconds_since(reference)?, Some(*time)),
            None => (0.0, None),
        };
        let time = base.unwrap_or(0.0) + nanoseconds(offset);
        if base.is_none() || offset.abs() > PRECISE_MILLISECONDS {
            self.references.insert(context, (start, time));
        }
        Ok((time, time + length))
    }
}

fn unwritable(path: &Path, error: &io::Error) -> Error {
    Error::new(ErrorKind::Io, format!("{} cannot be written: {error}", path.display()))
}
