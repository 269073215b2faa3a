//! The pipeline in one call, over one large array.

use std::ops::Range;

use bytemuck::Pod;

use super::{Pipeline, PipelineOptions, Streams, unless_out_of_memory};
use crate::call::Call;
use crate::context::Context;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Buffer, Mapping, MemoryKind, Purpose, Rect};
use crate::order::Access;
use crate::stream::Stream;
use crate::thread;
use crate::transfer::host_memory::refuse_device_memory;
use crate::transfer::workers::{self, Counter, Job, Rows, Style};
use crate::wait::{Backoff, Wait};

/// The part of an array that [`process`] has on the GPU for its caller.
#[derive(Debug)]
#[non_exhaustive]
pub struct Chunk<'a, I = u8, O = u8> {
    /// The stream for the chunk's work.
    pub stream: &'a Stream,
    /// The chunk's items, on the device.
    pub input: Buffer<I>,
    /// Where the work must put all of their results.
    pub output: Buffer<O>,
    /// Which of the array's items these are.
    pub items: Range<usize>,
}

/// Runs `work` over `input` a chunk at a time, into `output`, with the uploads, the work and the
/// downloads overlapped. Blocks until all of `output` has landed.
///
/// Both arrays hold `items` items, such as elements, rows or frames, and a chunk is whole items.
/// `work` is called in order, on this thread, and should only queue work. Its first error, which may be
/// of your own type, ends the call with `output` partly written.
///
/// ```no_run
/// # use curail::{Arg, Context, Kernel, LaunchConfig};
/// # fn example(context: &Context, square: &Kernel, x: &[f32], y: &mut [f32]) -> curail::Result<()> {
/// curail::process(context, x, y, x.len(), |chunk| {
///     let n = chunk.items.len() as u64;
///     let args = [Arg::input(&chunk.input), Arg::output(&chunk.output), Arg::value(&n)];
///     // SAFETY: `square` reads n floats and writes n floats.
///     unsafe { chunk.stream.launch(square, LaunchConfig::linear(chunk.items.len()), &args) }
/// })
/// # }
/// ```
#[track_caller]
pub fn process<I: Pod, O: Pod, E: From<Error>>(
    context: &Context,
    input: &[I],
    output: &mut [O],
    items: usize,
    mut work: impl FnMut(&Chunk<'_, I, O>) -> Result<(), E>,
) -> Result<(), E> {
    let mut failed_work = None;
    let processed = Call::new("process the array").run(|call| {
        thread::refuse_waiting_in_callback()?;
        let _span = crate::trace::host(crate::trace::Activity::Stage, call);
        if !input.len().is_multiple_of(items) || !output.len().is_multiple_of(items) {
            let detail = format!(
                "arrays of {} and {} do not both divide into {items} items",
                input.len(),
                output.len()
            );
            return Err(Error::invalid(detail));
        }
        if items == 0 {
            return Ok(());
        }
        let arrays = [bytemuck::cast_slice::<I, u8>(input), bytemuck::cast_slice(output)];
        refuse_device_memory(
            arrays.into_iter().filter(|array| !array.is_empty()).map(<[u8]>::as_ptr),
        )?;
        let mut array = Array { call, context, input, output, items, per_chunk: 1 };
        let mut work = |chunk: &Chunk<I, O>| {
            work(chunk).map_err(|error| {
                failed_work = Some(error);
                Error::invalid("the work failed")
            })
        };
        let largest_item = (size_of_val(input).max(size_of_val(array.output)) / items).max(1);
        if largest_item > HOST_BUFFER {
            return array.through_ring(&mut work);
        }
        let chunk_size = (largest_item * items / 16).clamp(256 << 10, HOST_BUFFER);
        array.per_chunk = (chunk_size / largest_item).clamp(1, items);
        array.through_stations(&mut work)
    });
    failed_work.map_or_else(|| processed.map_err(E::from), Err)
}

/// One size for all arrays, so that the pool holds one set.
const HOST_BUFFER: usize = 4 << 20;
/// Enough that both directions have a chunk with the workers and one on the link, and some slack.
const STATIONS: usize = 6;

type Work<'w, I, O> = dyn FnMut(&Chunk<I, O>) -> Result<()> + 'w;

struct Array<'a, I, O> {
    call: Call,
    context: &'a Context,
    input: &'a [I],
    output: &'a mut [O],
    items: usize,
    per_chunk: usize,
}

/// Host memory that the workers copy into or out of while it is mapped.
struct Dock<'a> {
    // Dropped first, which waits for the workers to let go of the mapping.
    job: Job<'a>,
    mapping: Option<Mapping>,
    buffer: Buffer,
}

impl<'a> Dock<'a> {
    fn new(context: &Context, purpose: Purpose, counter: &'a Counter) -> Result<Self> {
        // SAFETY: only bytes that have been copied in are read.
        let buffer = unsafe { Buffer::uninit(context, purpose, HOST_BUFFER) }?;
        Ok(Self { job: Job::new(counter), mapping: None, buffer })
    }

    /// Maps the first `size` bytes, if the GPU has finished with them.
    fn try_map(&mut self, call: Call, size: usize, access: Access) -> Result<Option<*mut u8>> {
        match Mapping::new(call, self.buffer.bytes(0, size, access)?, Wait::TRY) {
            Ok(mapping) => Ok(Some(self.mapping.insert(mapping).pointer())),
            Err(error) if error.kind() == ErrorKind::Busy => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Unmaps the memory, if the workers have finished with it.
    fn try_unmap(&mut self) -> bool {
        let done = self.job.is_done();
        if done {
            self.mapping = None;
        }
        done
    }
}

/// What one chunk passes through.
struct Station<'a, I, O> {
    inbound: Dock<'a>,
    input: Buffer<I>,
    output: Buffer<O>,
    outbound: Dock<'a>,
}

impl<I: Pod, O: Pod> Array<'_, I, O> {
    fn chunks(&self) -> usize {
        self.items.div_ceil(self.per_chunk)
    }

    fn items_of(&self, chunk: usize) -> Range<usize> {
        chunk * self.per_chunk..self.items.min((chunk + 1) * self.per_chunk)
    }

    /// The chunk's elements, in an array of `len`.
    fn part(&self, chunk: usize, len: usize) -> Range<usize> {
        let Range { start, end } = self.items_of(chunk);
        start * (len / self.items)..end * (len / self.items)
    }

    /// For items too large to hold in pinned memory several at a time, or if there is none.
    fn through_ring(&mut self, work: &mut Work<I, O>) -> Result<()> {
        let (input_len, output_len, total) = (self.input.len(), self.output.len(), self.chunks());
        let depth = super::DEFAULT_DEPTH.min(total);
        let options =
            PipelineOptions::new(self.part(0, input_len).len(), self.part(0, output_len).len());
        let pipeline = Pipeline::new(self.context, options.depth(depth))?;
        for chunk in 0..total + depth {
            if let Some(done) = chunk.checked_sub(depth) {
                let results = self.part(done, output_len);
                pipeline.receive(&mut self.output[results], Wait::FOREVER)?;
            }
            if chunk < total {
                let (slot, source) = (pipeline.acquire(Wait::TRY)?, self.part(chunk, input_len));
                let input = slot.input().slice(..source.len())?;
                let output = slot.output().slice(..self.part(chunk, output_len).len())?;
                let results = output.len();
                slot.upload(&self.input[source])?;
                work(&Chunk { stream: slot.stream(), input, output, items: self.items_of(chunk) })?;
                slot.submit(results)?;
            }
        }
        Ok(())
    }

    /// Keeps the workers supplied in both directions at once, which a ring's blocking calls cannot.
    fn through_stations(&mut self, work: &mut Work<I, O>) -> Result<()> {
        let (call, context, total) = (self.call, self.context, self.chunks());
        let (input_len, output_len) = (self.input.len(), self.output.len());
        let depth = STATIONS.min(total);
        let streams = Streams::new(context)?;
        let counters: Vec<[Counter; 2]> = (0..depth).map(|_| Default::default()).collect();
        let station = |index: usize| {
            Ok(Station {
                inbound: Dock::new(context, Purpose::Upload, &counters[index][0])?,
                // Zeroed too, as a snapshot of it does not wait for the upload.
                input: Buffer::<I>::new(
                    context,
                    MemoryKind::Device,
                    self.part(0, input_len).len(),
                )?,
                output: Buffer::<O>::new(
                    context,
                    MemoryKind::Device,
                    self.part(0, output_len).len(),
                )?,
                outbound: Dock::new(context, Purpose::Readback, &counters[index][1])?,
            })
        };
        let stations: Result<Vec<Station<I, O>>> = (0..depth).map(station).collect();
        let Some(mut stations) = unless_out_of_memory(stations)? else {
            return self.through_ring(work);
        };
        let style = Style::of(size_of_val(self.input).max(size_of_val(self.output)), HOST_BUFFER)?;
        // One pointer for all chunks: the workers write through it while later ones are posted.
        let results = self.output.as_mut_ptr();

        // The number of chunks that have passed each step. A step may take a station only when the
        // step after it has finished with that station's last chunk.
        let (mut filling, mut launched, mut returning, mut emptying, mut done) = (0, 0, 0, 0, 0);
        let mut backoff = Backoff::new();
        while done < total {
            let before = filling + launched + returning + emptying + done;
            if launched < filling.min(returning + depth)
                && stations[launched % depth].inbound.try_unmap()
            {
                let Station { inbound, input, output, .. } = &stations[launched % depth];
                let input = input.slice(..self.part(launched, input_len).len())?;
                let output = output.slice(..self.part(launched, output_len).len())?;
                let source = inbound.buffer.bytes(0, input.size, Access::Read)?;
                streams.up.copy_rect(
                    call,
                    input.all(Access::Write),
                    source,
                    Rect::line(input.size),
                )?;
                work(&Chunk {
                    stream: &streams.work,
                    input,
                    output,
                    items: self.items_of(launched),
                })?;
                launched += 1;
            }
            let held_back = usize::from(streams.downloads_wait && launched < total);
            if returning + held_back < launched && returning < done + depth {
                let Station { output, outbound, .. } = &stations[returning % depth];
                let size = self.part(returning, output_len).len() * size_of::<O>();
                let (target, source) = (
                    outbound.buffer.bytes(0, size, Access::Write)?,
                    output.bytes(0, size, Access::Read)?,
                );
                streams.down.copy_rect(call, target, source, Rect::line(size))?;
                returning += 1;
            }
            if emptying < returning {
                let (dock, part) =
                    (&mut stations[emptying % depth].outbound, self.part(emptying, output_len));
                let size = part.len() * size_of::<O>();
                if let Some(source) = dock.try_map(call, size, Access::Read)? {
                    let rows = Rows::line(results.wrapping_add(part.start).cast(), source, size);
                    // SAFETY: the part is this chunk's alone; the dock stays mapped.
                    unsafe { dock.job.post_rows(rows, style) };
                    emptying += 1;
                }
            }
            if done < emptying && stations[done % depth].outbound.try_unmap() {
                done += 1;
            }
            if filling < total.min(launched + depth.min(2)) {
                let source = &self.input[self.part(filling, input_len)];
                let dock = &mut stations[filling % depth].inbound;
                if let Some(target) = dock.try_map(call, size_of_val(source), Access::Write)? {
                    // SAFETY: the input outlives the dock, which stays mapped.
                    unsafe {
                        dock.job.post_rows(
                            Rows::line(target, source.as_ptr().cast(), size_of_val(source)),
                            style,
                        )
                    };
                    filling += 1;
                }
            }
            if before == filling + launched + returning + emptying + done {
                workers::help_or_pause(&mut backoff);
            } else {
                backoff = Backoff::new();
            }
        }
        Ok(())
    }
}
