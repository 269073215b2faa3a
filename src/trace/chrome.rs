//! Writes records in the Chrome trace event format. docs/diagnostics.md specifies the keys.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::{self, Display, Write as _};
use std::io::{self, Write};

use super::align::Alignment;
use super::record::{CallRecord, OperationRecord, Records, Run, WaitRecord};
use crate::order::{Access, Role};

const FORMAT_VERSION: u32 = 1;
/// The host's group of rows. Each context's is its serial number above this.
const HOST: u64 = 1;
/// Keeps the size of a trace in line with its number of records.
const LONGEST_LABEL: usize = 256;
/// The driver's single-precision times can make neighbours overlap by this many nanoseconds.
const ROUNDING: u64 = 1000;

pub(super) fn write(records: &Records, out: &mut impl Write) -> io::Result<()> {
    // Some viewers stop reading at the first key that they do not know.
    write!(out, "{{\"traceEvents\":[\n{}", RowName("process_name", HOST, 0, "host"))?;
    write_rows(records, out)?;
    for &CallRecord { category, name, site, thread, start, end } in &records.calls {
        let (length, start) = (Micros(end - start), Micros(start - records.origin));
        write!(out, ",\n{{\"ph\":\"X\",\"cat\":\"{category}\",\"name\":{}", Text(name))?;
        write!(out, r#","pid":{HOST},"tid":{thread},"ts":{start},"dur":{length}"#)?;
        write!(out, r#","args":{{"site":{}}}}}"#, Text(&format!("{}:{}", site.file, site.line)))?;
    }
    write_operations(records, out)?;
    write!(out, "\n],\n\"displayTimeUnit\":\"ns\",\n\"curail\":{{\"format\":{FORMAT_VERSION},")?;
    write_facts(records, out)?;
    writeln!(out, "}}}}")
}

fn write_rows(records: &Records, out: &mut impl Write) -> io::Result<()> {
    for thread in records.calls.iter().map(|call| call.thread).collect::<BTreeSet<_>>() {
        write!(out, ",\n{}", RowName("thread_name", HOST, thread, "thread"))?;
    }
    for (id, context) in &records.contexts {
        let name = format!("GPU {}: {}", context.device, context.label);
        write!(out, ",\n{}", RowName("process_name", HOST + id, 0, &name))?;
    }
    for (&id, stream) in &records.streams {
        let label = stream.label.get();
        write!(out, ",\n{}", RowName("thread_name", HOST + stream.context, id, &label))?;
    }
    Ok(())
}

/// An operation's box.
struct Slice<'a> {
    operation: &'a OperationRecord,
    group: u64,
    start: u64,
    end: u64,
    /// Each with the index of the slice that was waited for.
    waits: Vec<(usize, &'a WaitRecord)>,
}

/// The operations on the host's clock, in the order of submission.
fn slices(records: &Records) -> Vec<Slice<'_>> {
    let mut by_context = BTreeMap::<_, Vec<_>>::new();
    for timed in &records.operations {
        let (stream, _) = timed.operation.place;
        by_context.entry(records.streams[&stream].context).or_default().push(timed);
    }
    let mut slices = Vec::with_capacity(records.operations.len());
    for (context, all) in by_context {
        let submitted = |operation: &OperationRecord| (operation.submitted - records.origin) as f64;
        let clock =
            Alignment::new(all.iter().map(|timed| (timed.start, submitted(&timed.operation))));
        slices.extend(all.iter().map(|timed| Slice {
            operation: &timed.operation,
            group: HOST + context,
            start: clock.host_time(timed.start),
            end: clock.host_time(timed.end.max(timed.start)),
            waits: Vec::new(),
        }));
    }
    slices.sort_by_key(|slice| (slice.operation.submitted, slice.operation.place));

    // A viewer drops a box that begins inside another and ends outside it.
    let mut ends = HashMap::new();
    for slice in &mut slices {
        let previous = ends.entry(slice.operation.place.0).or_insert(0);
        if (slice.start..slice.start + ROUNDING).contains(previous) {
            (slice.start, slice.end) = (*previous, slice.end.max(*previous));
        }
        *previous = slice.end.max(*previous);
    }
    slices
}

/// A wait holds up the next work on its stream, until the last work before the awaited place ends.
fn attach_waits<'a>(slices: &mut [Slice<'a>], waits: &'a [WaitRecord]) {
    let places: BTreeMap<_, _> =
        slices.iter().map(|slice| slice.operation.place).zip(0..).collect();
    for wait in waits {
        let waiter = places.range(wait.waiter..=(wait.waiter.0, u64::MAX)).next();
        let awaited = places.range((wait.awaited.0, 0)..=wait.awaited).next_back();
        if let Some(((_, &waiter), (_, &awaited))) = waiter.zip(awaited) {
            slices[waiter].waits.push((awaited, wait));
        }
    }
}

fn write_operations(records: &Records, out: &mut impl Write) -> io::Result<()> {
    let mut slices = slices(records);
    attach_waits(&mut slices, &records.waits);
    let mut arrows = 0..;
    for (id, slice) in slices.iter().enumerate() {
        let Slice { operation, group, waits, .. } = slice;
        let OperationRecord { place: (stream, _), title, thread, bytes, .. } = operation;
        let (category, name) = (title.category, title.to_string());
        let (start, length) = (Micros(slice.start), Micros(slice.end - slice.start));
        let [submitted, enqueued] =
            [operation.submitted, operation.enqueued].map(|time| Micros(time - records.origin));
        write!(out, ",\n{{\"ph\":\"X\",\"cat\":\"{category}\",\"name\":{}", Text(&name))?;
        write!(out, r#","pid":{group},"tid":{stream},"ts":{start},"dur":{length}"#)?;
        write!(out, r#","args":{{"id":{id},"thread":{thread}"#)?;
        write!(out, r#","submitted":{submitted},"enqueued":{enqueued}"#)?;
        if *bytes > 0 {
            write!(out, r#","bytes":{bytes}"#)?;
        }
        if let Some((blocks, capacity)) = operation.grid {
            write!(out, r#","blocks":{blocks},"capacity":{capacity}"#)?;
        }
        if !waits.is_empty() {
            write_list(out, "waits", waits, |out, (awaited, wait)| {
                write!(out, r#""id":{awaited}"#)?;
                let Some((buffer, access)) = &wait.conflict else { return Ok(()) };
                let access = if *access == Access::Read { "read" } else { "write" };
                write!(out, r#","buffer":{},"access":"{access}""#, Text(buffer))
            })?;
        }
        write!(out, "}}}}")?;
        for (&(awaited, _), arrow) in waits.iter().zip(&mut arrows) {
            write_arrow(out, arrow, &slices[awaited], slice)?;
        }
    }
    Ok(())
}

/// A viewer ties each end of an arrow to the box that encloses its time.
fn write_arrow(out: &mut impl Write, id: u64, from: &Slice, to: &Slice) -> io::Result<()> {
    for (phase, slice) in [("s", from), ("f", to)] {
        let (group, stream) = (slice.group, slice.operation.place.0);
        let time = Micros(slice.start.midpoint(slice.end));
        write!(out, ",\n{{\"ph\":\"{phase}\",\"bp\":\"e\",\"cat\":\"order\",\"name\":\"wait\"")?;
        write!(out, r#","id":{id},"pid":{group},"tid":{stream},"ts":{time}}}"#)?;
    }
    Ok(())
}

fn write_facts(records: &Records, out: &mut impl Write) -> io::Result<()> {
    let Run { driver, simulated, connections, launch_blocking, dropped, unfinished } = records.run;
    write!(out, r#""run":{{"library":"{}","driver":{driver}"#, env!("CARGO_PKG_VERSION"))?;
    write!(out, r#","simulated":{simulated},"connections":{connections}"#)?;
    write!(out, r#","launch_blocking":{launch_blocking},"dropped":{dropped}"#)?;
    write!(out, r#","unfinished":{unfinished}}}"#)?;
    write_list(out, "devices", &records.devices, |out, (ordinal, device)| {
        write!(out, r#""ordinal":{ordinal},"name":{}"#, Text(&device.name))?;
        write!(out, r#","multiprocessors":{}"#, device.multiprocessors)?;
        write!(out, r#","copy_engines":{}"#, device.copy_engines)?;
        write!(out, r#","concurrent_kernels":{}"#, device.concurrent_kernels)?;
        write!(out, r#","primary_active":{}"#, device.primary_active)
    })?;
    write_list(out, "contexts", &records.contexts, |out, (id, context)| {
        write!(out, r#""id":{id},"label":{}"#, Text(&context.label))?;
        write!(out, r#","device":{},"primary":{}"#, context.device, context.primary)
    })?;
    write_list(out, "streams", &records.streams, |out, (id, stream)| {
        let kind = match stream.role {
            Role::Independent => "non-blocking",
            Role::Blocking(_) => "blocking",
            Role::Legacy(_) => "legacy",
        };
        write!(out, r#""id":{id},"label":{}"#, Text(&stream.label.get()))?;
        write!(out, r#","context":{},"kind":"{kind}""#, stream.context)
    })
}

/// Adds a list of objects to an object that has a key already.
fn write_list<W: Write, T>(
    out: &mut W,
    key: &str,
    items: impl IntoIterator<Item = T>,
    mut write_keys: impl FnMut(&mut W, T) -> io::Result<()>,
) -> io::Result<()> {
    write!(out, ",\"{key}\":[")?;
    for (index, item) in items.into_iter().enumerate() {
        write!(out, "{}{{", if index > 0 { "," } else { "" })?;
        write_keys(out, item)?;
        write!(out, "}}")?;
    }
    write!(out, "]")
}

/// The event that names a row, or a group of rows.
struct RowName<'a>(&'static str, u64, u64, &'a str);

impl Display for RowName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let &Self(what, group, row, name) = self;
        write!(f, r#"{{"ph":"M","name":"{what}","pid":{group},"tid":{row}"#)?;
        write!(f, r#","args":{{"name":{}}}}}"#, Text(name))
    }
}

/// Nanoseconds, written exactly as microseconds.
struct Micros(u64);

impl Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}

/// A JSON string that is also safe to print on a terminal.
struct Text<'a>(&'a str);

impl Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        for c in self.0.chars().take(LONGEST_LABEL) {
            match c {
                '"' | '\\' => write!(f, "\\{c}")?,
                _ if c.is_control() => write!(f, "\\u{:04x}", u32::from(c))?,
                _ => f.write_char(c)?,
            }
        }
        f.write_char('"')
    }
}
