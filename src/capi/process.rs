//! The pipeline in one call.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use super::arguments::{decode, memory, required};
use super::buffer::{BUFFERS, curail_buffer};
use super::context::{CONTEXTS, curail_context};
use super::guard::{self, guard};
use super::status::{KINDS, curail_status};
use super::stream::{STREAMS, curail_stream};
use crate::driver::remedy::driver_error;
use crate::{Chunk, Error, ErrorKind, Result};

/// The part of the input that `curail_process` currently has on the GPU. curail owns this struct
/// and its handles, which are valid until the work function returns. Later versions may add fields.
#[repr(C)]
pub struct curail_chunk {
    /// The struct's size in this version of the library.
    pub struct_size: usize,
    /// The stream for the chunk's work.
    pub stream: *mut curail_stream,
    /// A device buffer that holds exactly the chunk's items.
    pub input: *mut curail_buffer,
    /// The device buffer into which the work must write the results of all of the chunk's items.
    pub output: *mut curail_buffer,
    /// The index of the chunk's first item in the whole input.
    pub first: usize,
    /// The number of items in the chunk.
    pub count: usize,
}

/// Queues the work on one chunk, and returns `CURAIL_OK`. Any other status stops `curail_process`,
/// which then fails.
pub type curail_chunk_function = Option<
    unsafe extern "C" fn(
        chunk: *const curail_chunk,
        user_data: *mut c_void,
    ) -> MaybeUninit<curail_status>,
>;

/// Runs `work` with handles to the chunk's parts, and makes an error of its failure.
fn run(
    chunk: &Chunk,
    work: impl FnOnce(&curail_chunk) -> MaybeUninit<curail_status>,
) -> Result<()> {
    let stream = STREAMS.lend(chunk.stream.clone());
    let (input, output) = (BUFFERS.lend(chunk.input.clone()), BUFFERS.lend(chunk.output.clone()));
    guard::forget();
    let status = work(&curail_chunk {
        struct_size: size_of::<curail_chunk>(),
        stream: stream.handle(),
        input: input.handle(),
        output: output.handle(),
        first: chunk.items.start,
        count: chunk.items.len(),
    });
    decode(status, &[(curail_status::CURAIL_OK, ())], "status").map_err(|_| {
        let kind = decode(status, KINDS, "status").unwrap_or(ErrorKind::InvalidArgument);
        let (items, cause) = (&chunk.items, guard::message_text());
        let detail = match cause.as_str() {
            "" => format!("the work on items {items:?} failed"),
            _ => format!("the work on items {items:?} failed: {cause}"),
        };
        driver_error(guard::driver_code()).because(kind, detail)
    })
}

/// Processes `input` into `output` one chunk at a time, and overlaps the chunks' uploads, GPU work
/// and downloads. Blocks until all of `output` has been written.
///
/// `input` and `output` are pageable memory, and must not overlap. Each holds `items` items, such
/// as elements, rows or frames. An item is never split between chunks. `work` is called for each
/// chunk in order, on the calling thread, and should only queue work. If `work` fails, this call
/// returns that failure, and leaves `output` partly written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_process(
    context: *mut curail_context,
    input: *const c_void,
    input_size: usize,
    output: *mut c_void,
    output_size: usize,
    items: usize,
    work: curail_chunk_function,
    user_data: *mut c_void,
) -> curail_status {
    guard("process the array", |_| {
        let (context, work) = (CONTEXTS.get(context)?, required(work, "the work function")?);
        let input = memory(input, input_size, "the input")?;
        let output = memory(output, output_size, "the output")?;
        let end = (input.addr() + input_size).min(output.addr() + output_size);
        if input.addr().max(output.addr()) < end {
            return Err(Error::invalid("the input and the output overlap; use two arrays"));
        }
        // SAFETY: the arrays are the caller's and disjoint, and their bytes are only copied.
        let (input, output) = unsafe {
            (
                std::slice::from_raw_parts(input, input_size),
                std::slice::from_raw_parts_mut(output, output_size),
            )
        };
        // SAFETY: the caller passes a function that takes its data.
        let call = |chunk: &curail_chunk| unsafe { work(chunk, user_data) };
        crate::process(&context, input, output, items, |chunk| run(chunk, call))
    })
}
