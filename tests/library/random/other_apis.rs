//! The parts of the random programs that involve another API's memory or tensors.

use std::sync::{LazyLock, Mutex};

use curail::dlpack::{DLDataType, DLManagedTensorVersioned, TensorLayout};
use curail::external::{ExternalMemory, MemoryHandleType, MemoryImport, OsHandle};
use curail::{Buffer, Stream};
use curail_testing::{gpu, is_child, skip};

const PART: usize = 512 << 10;
const PARTS: usize = 16;

/// The descriptor and the size of some Vulkan memory.
static MEMORY: LazyLock<Option<(OsHandle, usize)>> = LazyLock::new(|| {
    vulkan_memory().inspect_err(|lack| skip(&format!("imported memory: {lack}"))).ok()?
});
static UNUSED: LazyLock<Mutex<Vec<usize>>> = LazyLock::new(|| Vec::from_iter(0..PARTS).into());

#[cfg(target_os = "linux")]
fn vulkan_memory() -> Result<Option<(OsHandle<'static>, usize)>, String> {
    use curail_renderer::{Storage, new_frame};

    let frame =
        new_frame(&gpu().context, Storage::VulkanBuffer, [PART as u32 / 4, PARTS as u32], false);
    Ok(Box::leak(frame.map_err(|lack| lack.to_string())?).memory())
}

#[cfg(windows)]
fn vulkan_memory() -> Result<Option<(OsHandle<'static>, usize)>, String> {
    Err("the tests' renderer needs Linux".into())
}

/// An acquired import of a part of that memory. The part is imported again while its work is still queued.
pub struct ImportedPart {
    memory: ExternalMemory,
    index: usize,
}

impl ImportedPart {
    /// With a buffer of zeros over it.
    pub fn new(size: usize) -> Option<(Self, Buffer)> {
        let ((descriptor, whole), index) = (MEMORY.as_ref()?, UNUSED.lock().unwrap().pop()?);
        let import = MemoryImport::new(MemoryHandleType::OpaqueFd, *descriptor, *whole);
        // SAFETY: it is a part of the renderer's buffer, which the renderer never uses.
        let memory = unsafe {
            ExternalMemory::import(&gpu().context, &import.offset(index * PART).length(size))
        }
        .unwrap();
        let (stream, buffer) = (gpu().stream(), memory.buffer(0).unwrap());
        stream.acquire(&[&memory], None).unwrap();
        stream.fill(&buffer, 0).unwrap();
        Some((Self { memory, index }, buffer))
    }

    pub fn release_and_acquire(&self, [releasing, acquiring]: [&Stream; 2]) {
        releasing.release(&[&self.memory], None).unwrap();
        acquiring.acquire(&[&self.memory], None).unwrap();
    }
}

impl Drop for ImportedPart {
    fn drop(&mut self) {
        UNUSED.lock().unwrap().push(self.index);
    }
}

/// A buffer over the same device memory, which has been out to a tensor and back.
pub fn through_a_tensor(stream: &Stream, bytes: &Buffer) -> Buffer {
    let mut layout =
        TensorLayout::new(DLDataType { code: 1, bits: 8, lanes: 1 }, &[bytes.len() as i64]);
    // A wait for the whole context would also wait for the gates of other tests in this process.
    layout.single_stream = !is_child() || bytes.len().is_multiple_of(2);
    let never_captured = Stream::new(stream.context()).unwrap();
    let consumer = if is_child() { stream } else { &never_captured };
    // SAFETY: the tensor's only consumer is curail, which orders it as an alias.
    unsafe {
        let tensor = consumer.export_tensor::<DLManagedTensorVersioned, _>(bytes, layout).unwrap();
        stream.import_tensor(tensor).unwrap().0
    }
}
