//! One trace: turns finished operations' events into times, and writes the file.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use curail_analysis::trace::format::{ContextFacts, DeviceFacts, RunFacts, StreamFacts};
use curail_analysis::trace::{Records, TimedOperation};

use super::file::TraceOutput;
use super::inbox;
use super::inbox::{BATCH, Inbox, PendingOperation};
use crate::base::call::CallSite;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::label::Label;
use crate::base::os;
use crate::driver::event::RawEvent;
use crate::driver::raw_context::ContextOwnership;
use crate::driver::sys;
use crate::driver::sys::Driver;
use crate::schedule::backend::DriverStream;

/// The driver gives intervals as `f32` milliseconds, which resolve 4 ns up to this many.
const PRECISE_MILLISECONDS: f32 = 50.0;

pub(super) struct Session {
    path: PathBuf,
    file: TraceOutput,
    records: Records<CallSite>,
    /// The labels of the streams, which may change until the file is written.
    labels: BTreeMap<u64, Arc<Label>>,
    /// By stream, oldest first.
    pending: BTreeMap<u64, VecDeque<PendingOperation>>,
    /// For each context, a recent event and its time, from which others are measured.
    references: BTreeMap<u64, (RawEvent, f64)>,
    untimed: u64,
}

impl Session {
    pub(super) fn new(path: &Path, driver: &Driver) -> Result<Self> {
        let file = TraceOutput::create(path).map_err(|error| unwritable(path, &error))?;
        let connections = std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").ok();
        let run = RunFacts {
            library: env!("CARGO_PKG_VERSION").into(),
            driver: driver.version(),
            simulated: driver.is_simulator(),
            connections: connections.and_then(|text| text.parse().ok()).unwrap_or(8).clamp(1, 32),
            launch_blocking: os::switch("CUDA_LAUNCH_BLOCKING"),
            ..RunFacts::default()
        };
        Ok(Self {
            path: path.into(),
            file,
            records: Records::new(inbox::now(), run),
            labels: BTreeMap::new(),
            pending: BTreeMap::new(),
            references: BTreeMap::new(),
            untimed: 0,
        })
    }

    pub(super) fn origin(&self) -> u64 {
        self.records.origin
    }

    /// Times some of the operations that are known to have finished. It takes more than have come in
    /// since the last call, so it keeps up.
    pub(super) fn collect(&mut self) {
        self.gather(2 * BATCH, |pending| pending.fence.is_finished());
    }

    /// Times the last work of a context, and drops the events that would keep the context alive.
    pub(super) fn let_go_of(&mut self, context: u64) {
        let is_its = |pending: &PendingOperation| pending.start.core.serial() == context;
        // A fault can leave a scope without an end.
        Inbox::with(u64::MAX, |inbox| inbox.scopes.retain(|_, scope| !is_its(scope)));
        self.gather(usize::MAX, is_its);
        self.references.remove(&context);
    }

    pub(super) fn write(&mut self) -> Result<()> {
        // Work that a fault or a reset ended is over too, though it cannot be timed.
        self.gather(usize::MAX, |pending| pending.fence.poll().unwrap_or(true));
        self.records.run.dropped = Inbox::refused() + self.untimed;
        self.records.run.unfinished = self.pending.values().map(|queue| queue.len() as u64).sum();
        for stream in self.records.streams.values_mut() {
            stream.label = self.labels[&stream.id].get().to_string();
        }
        let written = self.file.replace(&|out| self.records.write(out));
        written.map_err(|error| unwritable(&self.path, &error))
    }

    /// Times up to `most` operations of each stream.
    fn gather(&mut self, most: usize, is_over: impl Fn(&PendingOperation) -> bool) {
        let batch = Inbox::take_batch();
        self.untimed += batch.untimed;
        self.records.waits.extend(batch.waits);
        self.records.calls.extend(batch.calls);
        for pending in batch.operations {
            self.pending.entry(pending.record.id.stream).or_default().push_back(pending);
        }
        let mut queues = std::mem::take(&mut self.pending);
        queues.retain(|_, queue| {
            let over = queue.iter().take(most).take_while(|pending| is_over(pending)).count();
            if over > 0 {
                let core = queue[0].start.core.clone();
                self.describe(&queue[0].fence.progress.backend);
                // Saves a push and a pop for each event.
                let _current = core.enter();
                queue.drain(..over).for_each(|pending| self.finish(pending));
            }
            !queue.is_empty()
        });
        self.pending = queues;
    }

    /// Notes the facts of a stream, its context and its device.
    fn describe(&mut self, stream: &DriverStream) {
        let (id, core) = (stream.label.serial(), &stream.core);
        let (context, device, ordinal) = (core.serial(), core.device, core.device.ordinal() as u32);
        let Records { streams, contexts, devices, .. } = &mut self.records;
        self.labels.entry(id).or_insert_with(|| stream.label.clone());
        streams.insert(id, StreamFacts { id, label: String::new(), context, kind: stream.kind });
        let (label, primary) =
            (core.label.get().to_string(), core.ownership == ContextOwnership::Primary);
        if contexts
            .insert(context, ContextFacts { id: context, label, device: ordinal, primary })
            .is_none()
        {
            let concurrent_kernels = device.attribute(sys::CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS);
            let facts = DeviceFacts {
                ordinal,
                name: core.info.name.clone(),
                multiprocessors: core.info.multiprocessors,
                copy_engines: core.info.copy_engines,
                concurrent_kernels: !matches!(concurrent_kernels, Ok(0)),
                primary_active: device.primary_state().is_ok_and(|state| state.active),
            };
            devices.insert(ordinal, facts);
        }
    }

    fn finish(&mut self, PendingOperation { record, start, end, .. }: PendingOperation) {
        match self.times(start, &end) {
            Ok((start, end)) => {
                self.records.operations.push(TimedOperation { operation: record, start, end })
            }
            Err(_) => self.untimed += 1,
        }
    }

    fn times(&mut self, start: RawEvent, end: &RawEvent) -> Result<(f64, f64)> {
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
