//! The cudarc recipe of docs/interop.md. It is here because only this crate depends on cudarc.

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtrMut};
use curail::{Buffer, Context, Stream};

fn fill_with_ones(theirs: &CudaStream, slice: &mut CudaSlice<f32>) -> curail::Result<()> {
    let context = Context::primary(0)?;
    let len = slice.len();
    let (address, _records_the_write) = slice.device_ptr_mut(theirs);
    // SAFETY: the stream outlives this handle.
    let stream = unsafe { Stream::borrow(&context, theirs.cu_stream().cast()) }?;
    // SAFETY: cudarc orders its later uses of the memory, and its free, after that write.
    let buffer = unsafe { Buffer::<f32>::borrow(&context, address, len, || ()) }?;
    stream.fill(&buffer, 1.0)
}

fn main() -> anyhow::Result<()> {
    let stream = CudaContext::new(0)?.new_stream()?;
    let mut slice = stream.alloc_zeros::<f32>(1024)?;
    fill_with_ones(&stream, &mut slice)?;
    anyhow::ensure!(stream.clone_dtoh(&slice)? == [1.0; 1024], "the fill is missing");
    Ok(())
}
